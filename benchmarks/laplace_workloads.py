"""The workloads that `laplace.py` times, each in its own process on the same synthetic features."""

import sys
import time
from pathlib import Path

import numpy as np
from worker import serve_workloads

TEST_EXAMPLE_COUNT = 10_000


def generate_problem(examples, width, labels, multi_label):
    """Returns nonnegative features with a decaying spectrum, truth, a head and test features."""
    rng = np.random.default_rng(0)
    spectrum = np.arange(1, 129, dtype=np.float32)[:, None] ** -0.5
    mixing = spectrum * rng.standard_normal((128, width), np.float32) / 2
    features = np.empty((examples + TEST_EXAMPLE_COUNT, width), np.float32)
    for chunk in np.array_split(features, 100):
        latents = rng.standard_normal((len(chunk), 128), np.float32)
        chunk[:] = np.maximum(latents @ mixing + rng.random(chunk.shape, np.float32) - 0.5, 0)
    kernel = rng.standard_normal((width, labels), np.float32)
    kernel *= 1.5 / (features[:5000] @ kernel).std()
    bias = np.linspace(-5, -2, labels, dtype=np.float32) - features[:5000].mean(0) @ kernel
    logits = features[:examples] @ kernel + bias
    if multi_label:
        truth = (logits + rng.logistic(size=logits.shape) > 0).astype(np.int8)
    else:
        truth = (logits + rng.gumbel(size=logits.shape)).argmax(1)
    return features[:examples], truth, kernel, bias, features[examples:]


def make_timer(function):
    def measure_seconds():
        start_time = time.perf_counter()
        function()
        return time.perf_counter() - start_time

    return measure_seconds


def prepare_multi_label_fit(**size):
    """Fits the head, the prior, every label's exact Hessian and both thresholds."""
    from sevjax import laplace

    features, truth, *_ = generate_problem(**size, multi_label=True)
    return make_timer(lambda: laplace(features, truth, task="multi-label"))


def prepare_sevjax(**size):
    from sevjax import laplace

    features, truth, kernel, bias, test_features = generate_problem(**size, multi_label=False)
    return make_timer(lambda: laplace(features, truth, head=(kernel, bias)).predict(test_features))


def prepare_laplace_torch(structure, backend, batch_size, **size):
    """Uses its fastest settings: prebuilt batches, and sampled heads, not the GLM predictive."""
    sys.path.remove(str(Path(__file__).resolve().parent))  # `laplace.py` shadows the package.
    import torch
    from laplace import Laplace, curvature

    features, truth, kernel, bias, test_features = map(
        torch.from_numpy, generate_problem(**size, multi_label=False)
    )
    model = torch.nn.Sequential(torch.nn.Identity(), torch.nn.Linear(*kernel.shape))
    model[1].load_state_dict({"weight": kernel.T, "bias": bias})

    class Batches(list):
        dataset = features

    batches = Batches(zip(features.split(batch_size), truth.split(batch_size), strict=True))

    def fit_and_predict():
        posterior = Laplace(
            model, "classification", "last_layer", structure, backend=getattr(curvature, backend)
        )
        posterior.fit(batches)
        posterior.optimize_prior_precision(pred_type="nn", link_approx="mc", method="marglik")
        posterior(test_features, pred_type="nn", link_approx="mc", n_samples=64)

    return make_timer(fit_and_predict)


if __name__ == "__main__":
    serve_workloads(prepare_multi_label_fit, prepare_sevjax, prepare_laplace_torch)
