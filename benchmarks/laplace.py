"""Compares `sevjax.laplace` with NUTS for accuracy, and with laplace-torch for speed.

    python benchmarks/laplace.py accuracy RUN_DIR...           # results/laplace.json
    python benchmarks/laplace.py speed [--peers PYTHON]        # results/laplace_speed.json

`accuracy` uses the features and heads of finished ChestX-ray14 runs, in about three minutes each.
`speed` takes two minutes on two idle cores. It requires Linux and laplace-torch, which may be
installed in another environment.
"""

import argparse
import statistics
import sys
from pathlib import Path

import numpy as np
from timing import describe_machine
from worker import Worker

SCRIPT_DIRECTORY = Path(__file__).parent
RESULTS_DIRECTORY = SCRIPT_DIRECTORY.parent / "results"
PROBLEM_SIZE = {"examples": 100_000, "width": 1024, "labels": 14}
ROUNDS = 3
# The fastest backend and batch size for each laplace-torch Hessian structure that fits in memory.
PEER_SETTINGS = {
    "laplace-torch, kron": {"structure": "kron", "backend": "CurvlinopsEF", "batch_size": 5000},
    "laplace-torch, diag": {"structure": "diag", "backend": "BackPackEF", "batch_size": 2000},
}
WARM_UP_STEPS, DRAWS = 120, 800


def extract_run_features(run_directory):
    """Returns (features, truth, patients) for train and test, the head, and the model's name."""
    import sevjax
    from sevjax.data.dataset import load_dataset
    from sevjax.models.network import HEAD_BIAS, HEAD_KERNEL
    from sevjax.runtime.devices import DeviceMesh
    from sevjax.runtime.sampling import Sampler

    run = sevjax.load_run(run_directory)
    weights = run.saved_model.posterior.weights
    sampler = Sampler(run.network, DeviceMesh.from_batch_size(1), 0)
    dataset = load_dataset(run.experiment.data)
    train, test = (
        (
            sampler.extract_features(weights, sampler.load_batches(split))[: len(split)],
            split.truth,
            split.patients,
        )
        for split in (dataset.train, dataset.test)
    )
    name = f"{run.experiment.model.name}, {run.experiment.data.image_size} px"
    return train, test, (weights[HEAD_KERNEL], weights[HEAD_BIAS]), name


def to_single_label(features, truth, patients):
    """Keeps the images with at most one finding, and adds a class for no finding."""
    mask = truth.sum(1) <= 1
    return features[mask], np.c_[truth, 1 - truth.sum(1)][mask], patients[mask]


def sample_with_nuts(train, test_features, posterior):
    """Returns [draws, M, L] probabilities from the exact posterior, and NUTS diagnostics."""
    import jax
    import jax.numpy as jnp
    import optax
    from numpyro import diagnostics, infer

    from sevjax.bayes.curvature import BIAS_PRIOR_SIGMA

    features, truth, _ = train
    feature_mean, multi_label = features.mean(0), posterior.head.multi_label
    axes = np.linalg.eigh(np.cov(features.T))[1]
    x, test_features = (
        np.float32((array - feature_mean) @ axes) for array in (features, test_features)
    )
    link = jax.nn.sigmoid if multi_label else jax.nn.softmax
    loss = optax.sigmoid_binary_cross_entropy if multi_label else optax.softmax_cross_entropy

    # A linear reparameterization, which improves mixing and preserves the target distribution.
    p = np.asarray(link(features @ posterior.kernel + posterior.bias))
    logit_hessian = np.diag(p.sum(0)) - (np.diag(np.square(p).sum(0)) if multi_label else p.T @ p)
    rotation = np.linalg.eigh(logit_hessian)[1]
    weights = (p - p**2) @ rotation**2 if multi_label else p @ rotation**2 - (p @ rotation) ** 2
    weights = weights.clip(1e-9)
    pivots = x.T @ weights / weights.sum(0)
    curvatures = np.square(x).T @ weights - weights.sum(0) * pivots**2
    kernel_scales = (curvatures + posterior.prior_sigma**-2) ** -0.5
    bias_scales = (weights.sum(0) + BIAS_PRIOR_SIGMA**-2) ** -0.5
    mode = np.float32(axes.T @ posterior.kernel), posterior.bias + feature_mean @ posterior.kernel

    def unpack_head(position):
        kernel = kernel_scales * position[:-1]
        bias = bias_scales * position[-1] - (pivots * kernel).sum(0)
        return mode[0] + kernel @ rotation.T, mode[1] + bias @ rotation.T

    def compute_potential(position):
        kernel, bias = unpack_head(position)
        prior = (
            jnp.square(kernel / posterior.prior_sigma).sum()
            + jnp.square(bias / BIAS_PRIOR_SIGMA).sum()
        )
        return loss(x @ kernel + bias, np.float32(truth)).sum() + prior / 2

    initial_position = jax.random.normal(jax.random.key(0), (len(axes) + 1, len(rotation)))
    sampler = infer.NUTS(potential_fn=compute_potential, adapt_mass_matrix=False, max_tree_depth=4)
    chain = infer.MCMC(sampler, num_warmup=WARM_UP_STEPS, num_samples=DRAWS, progress_bar=False)
    chain.run(jax.random.key(1), init_params=initial_position)
    kernels, biases = map(np.asarray, jax.vmap(unpack_head)(chain.get_samples()))
    logits = test_features @ kernels + biases[:, None]
    probabilities = np.asarray(link(logits))
    return probabilities, {
        "draws": DRAWS,
        "divergences": int(chain.get_extra_fields()["diverging"].sum()),
        "largest_split_r_hat": float(diagnostics.split_gelman_rubin(logits[None]).max()),
        "median_effective_draws": float(
            np.median(diagnostics.effective_sample_size(logits[None, :, :50]))
        ),
    }


def compute_macro_auroc(probabilities, truth):
    from sevjax.core.metrics import auroc, macro_mean

    return float(macro_mean(auroc(np.asarray(probabilities), truth)))


def evaluate_posterior(posterior, test):
    """Returns the posterior's [M, L] epistemic variances and its metrics on `test`."""
    table, labels = posterior.predict(test[0]), list(posterior.head.hierarchy.labels)
    return table.filter(like="epistemic:").to_numpy(), {
        "structure": posterior.structure,
        "prior_sigma": posterior.prior_sigma,
        "auroc": compute_macro_auroc(table[labels], test[1]),
        "referred": float(table.refer.mean()),
        "unfamiliar": float(table.unfamiliar.mean()),
    }


def compare_with_nuts(train, test):
    """Compares variances with NUTS, by the median relative error over test images and labels."""
    import sevjax

    posterior = sevjax.laplace(*train[:2], patients=train[2])
    variances, metrics = evaluate_posterior(posterior, test)
    draws, diagnostics = sample_with_nuts(train, test[0], posterior)
    halves = [half.var(0) for half in np.split(draws, 2)]
    return metrics | {
        "training_images": len(train[0]),
        "median_variance_error": float(np.median(abs(variances / draws.var(0) - 1))),
        "median_variance_ratio": float(np.median(variances / draws.var(0))),
        "nuts": diagnostics
        | {
            "auroc": compute_macro_auroc(draws.mean(0), test[1]),
            "median_variance_error_between_halves": float(
                np.median(abs(halves[0] / halves[1] - 1))
            ),
        },
    }


def evaluate_fixed_head(train, test, head):
    import sevjax

    # Without `average` the probabilities equal the head's, so the AUROC cannot change.
    posterior = sevjax.laplace(*train[:2], head=head, average=True, patients=train[2])
    _, metrics = evaluate_posterior(posterior, test)
    head_auroc = compute_macro_auroc(test[0] @ head[0] + head[1], test[1])
    return metrics | {"head_auroc": head_auroc, "auroc_change": metrics["auroc"] - head_auroc}


def measure_accuracy(run_directories):
    results = {}
    for train, test, head, name in map(extract_run_features, run_directories):
        results[name] = {
            "features": train[0].shape[1],
            "own head": evaluate_fixed_head(train, test, head),
            "multi-label": compare_with_nuts(train, test),
            "single-label": compare_with_nuts(to_single_label(*train), to_single_label(*test)),
        }
        print(name, results[name])
    return {"data": "A subset of ChestX-ray14 (NIH Clinical Center)", "runs": results}


def time_workers(workers, rounds):
    """Times each worker's first call, which compiles, and the median of alternating rounds."""
    for worker in workers.values():
        worker.warm_up()
    responses = [
        {name: worker.measure_round() for name, worker in workers.items()}
        for _ in range(1 + rounds)
    ]
    results = {}
    for name, worker in workers.items():
        worker.close()
        first, *later = (response[name]["value"] for response in responses)
        results[name] = {
            "first_call_seconds": first,
            "peak_memory_mb": responses[-1][name]["peak_memory_mb"],
        }
        if later:
            results[name]["seconds"] = statistics.median(later)
        print(name, results[name])
    return results


def measure_speed(peer_python):
    script = SCRIPT_DIRECTORY / "laplace_workloads.py"
    fit_timings = time_workers(
        {"sevjax": Worker(script, "prepare_multi_label_fit", **PROBLEM_SIZE)}, rounds=0
    )
    workers = {"sevjax": Worker(script, "prepare_sevjax", **PROBLEM_SIZE)} | {
        name: Worker(
            script, "prepare_laplace_torch", python=peer_python, **settings, **PROBLEM_SIZE
        )
        for name, settings in PEER_SETTINGS.items()
    }
    timings = time_workers(workers, ROUNDS)
    for name, settings in PEER_SETTINGS.items():
        timings[name] |= settings | {
            "times_ours": timings[name]["seconds"] / timings["sevjax"]["seconds"]
        }
    return {
        "machine": describe_machine("numpy", "scipy", "jax"),
        "size": PROBLEM_SIZE,
        "multi-label: fitting the head, the prior and the posterior": fit_timings["sevjax"],
        "single-label: the prior and the posterior around a head, and 10,000 predictions": timings,
    }


def main():
    from sevjax.files.storage import write_json

    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    subparsers = parser.add_subparsers(dest="part", required=True)
    subparsers.add_parser("accuracy").add_argument("runs", nargs="+", type=Path, metavar="RUN_DIR")
    subparsers.add_parser("speed").add_argument("--peers", default=sys.executable, metavar="PYTHON")
    arguments = parser.parse_args()
    if arguments.part == "accuracy":
        write_json(RESULTS_DIRECTORY / "laplace.json", measure_accuracy(arguments.runs))
    else:
        write_json(RESULTS_DIRECTORY / "laplace_speed.json", measure_speed(arguments.peers))


if __name__ == "__main__":
    main()
