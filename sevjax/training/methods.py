"""The inference methods. Each uses the shared training loop and returns a `Posterior`."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
import scipy

from sevjax.bayes import posteriors
from sevjax.bayes.curvature import RegressionData, covariance_to_arrays
from sevjax.bayes.laplace import fit_covariance
from sevjax.bayes.variational import Prior
from sevjax.core.heads import SoftmaxHead
from sevjax.data.decoding import Split
from sevjax.errors import InputError
from sevjax.experiment.leakage import validate_no_leakage
from sevjax.models.backbones.linear import LINEAR, compute_standardization_weights
from sevjax.models.network import HEAD_BIAS, HEAD_KERNEL, Weights
from sevjax.runtime.hosts import is_primary
from sevjax.training.checkpoints import read_stochastic_kernels
from sevjax.training.context import TrainContext
from sevjax.training.initialization import MIN_STD, init_weights, load_member_weights, make_prior
from sevjax.training.last_layer import LastLayer
from sevjax.training.loop import Phase, Progress, run_phase
from sevjax.training.steps import VarianceFitter, make_weight_fitter

# This many examples suffice to estimate the principal axes of DenseNet's 1,024 features.
PCA_EXAMPLE_COUNT = 4096


class InferenceResult(NamedTuple):
    """A posterior, its entries in the report's `inference` section, and each phase's progress."""

    posterior: posteriors.Posterior
    details: dict[str, Any]
    phases: Sequence[Progress] = ()


def run_inference(context: TrainContext) -> InferenceResult:
    """Runs the configured method, after checking the runs that it builds on for data leakage."""
    inference = context.experiment.inference
    member_runs = inference.member_runs if inference.method == "ensemble" else ()
    for run_directory in filter(None, (context.experiment.train.start_from, *member_runs)):
        validate_no_leakage(run_directory, context.dataset)
        if context.calibration is not None:
            calibration_data = dataclasses.replace(context.dataset, test=context.calibration)
            validate_no_leakage(run_directory, calibration_data, "calibration")
    return METHODS[inference.method](context)


def _fit_two_stages(second_stage: Callable, context: TrainContext) -> InferenceResult:
    """Trains the weights, and then calls `second_stage(context, weights)`."""
    first = _fit_weights(context)
    second = second_stage(context, first.posterior.weights)
    return second._replace(phases=[*first.phases, *second.phases])


def _fit_mean_field(context: TrainContext) -> InferenceResult:
    if context.experiment.inference.is_joint:
        return _fit_weights(context)
    return _fit_two_stages(_fit_variances, context)


def _get_stochastic_kernels(context: TrainContext, phase: Phase) -> list[str]:
    """Returns the kernels in scope, or those of a resumed checkpoint (fewer in format 1)."""
    kernels = context.network.get_kernel_paths(context.experiment.inference.scope)
    checkpointed = read_stochastic_kernels(phase.get_directory(context))
    return [path for path in kernels if path in checkpointed or not checkpointed]


def _fit_weights(context: TrainContext, name: str = "weights") -> InferenceResult:
    experiment, weights = context.experiment, init_weights(context)
    inference, has_features = experiment.inference, experiment.data.has_features
    if has_features and experiment.model.name == LINEAR and not experiment.train.start_from:
        weights |= compute_standardization_weights(context.dataset.train.get_images(slice(None)))
    phase = Phase(name=name, epochs=experiment.train.epochs)
    kernels = _get_stochastic_kernels(context, phase)
    prior = make_prior(context, weights, kernels if inference.is_joint else ())
    # Dropout does not apply to the first layer's input if that is the image itself.
    excluded = () if has_features else context.network.get_kernel_paths()[:1]
    dropout_kernels = set(kernels) - set(excluded) if inference.method == "dropout" else ()
    fitter = make_weight_fitter(context, dropout_kernels)
    state, details = fitter.init_state(weights, prior), {}
    if not phase.epochs:
        return InferenceResult(fitter.get_posterior(state), details={})
    posterior, progress = run_phase(context, fitter, state, phase)
    if isinstance(posterior, posteriors.MeanField):
        details = _describe_mean_field(context, posterior, prior, progress)
        details["estimator"] = inference.estimator
    return InferenceResult(posterior, details, phases=[progress])


def _fit_variances(context: TrainContext, weights: Weights) -> InferenceResult:
    inference = context.experiment.inference
    train, fitter = context.dataset.train, VarianceFitter(context)
    train = train.take(slice(None, None, math.ceil(len(train) / PCA_EXAMPLE_COUNT)))
    layer = _build_last_layer(context, weights, train, inference.rotate)
    # An extended run has new means, so its variances restart in another checkpoint directory.
    epochs, suffix = inference.variance_epochs, f"_after_{context.experiment.train.epochs}_epochs"
    phase = Phase(name="variances", epochs=epochs, keep_best=False, suffix=suffix)
    prior = make_prior(context, weights, _get_stochastic_kernels(context, phase))
    bases = {HEAD_KERNEL: layer.basis} if inference.rotate else {}
    state = fitter.init_state(weights, bases, prior)
    posterior, progress = run_phase(context, fitter, state, phase)
    assert isinstance(posterior, posteriors.MeanField)
    head_sigma = np.asarray(posterior.sigmas[HEAD_KERNEL])
    bias = layer.correct_bias(context.derive_key("inference"), head_sigma)
    posterior = posterior.replace(weights=posterior.weights | {HEAD_BIAS: bias})
    details = _describe_mean_field(context, posterior, prior, progress)
    details |= {"extra_epochs": phase.epochs, "rotated_head": inference.rotate}
    return InferenceResult(posterior, details, phases=[progress])


def _describe_mean_field(
    context: TrainContext, posterior: posteriors.MeanField, prior: Prior, progress: Progress
) -> dict[str, Any]:
    """Returns β, the KL and the change in σ. A σ that never changed reflects no evidence."""
    inference = context.experiment.inference
    sigmas = posterior.sigmas
    ratios = np.concatenate([np.ravel(sigmas[path] / prior.sigmas[path]) for path in sigmas])
    quantiles = np.quantile(ratios, (0.01, 0.1, 0.5, 0.9, 0.99)).tolist()
    return {
        "fit": inference.fit,
        "scope": inference.scope,
        "beta": inference.beta,
        "head_beta": inference.get_beta(HEAD_KERNEL),
        "kl_per_image": progress.history[progress.best_epoch - 1]["kl"],
        "extra_epochs": 0,
        "sigma": {
            "count": ratios.size,
            "start_over_prior": inference.initial_sigma,
            "over_prior": dict(zip(("1%", "10%", "50%", "90%", "99%"), quantiles, strict=True)),
            "mean_log_move": float(np.abs(np.log(ratios / inference.initial_sigma)).mean()),
        },
    }


def _extract_features(context: TrainContext, weights: Weights, split: Split) -> np.ndarray:
    batches = context.sampler.load_batches(split)
    return context.sampler.extract_features(weights, batches)[: len(split)]


def _build_last_layer(
    context: TrainContext, weights: Weights, split: Split, rotate: bool
) -> LastLayer:
    """Returns the head as a standalone model over the features of `split` under `weights`."""
    features, kernel = _extract_features(context, weights, split), np.asarray(weights[HEAD_KERNEL])
    moments = features.T.astype(np.float64) @ features
    axes = np.linalg.eigh(moments)[1] if rotate else np.eye(len(moments))
    kernel_rms = float(np.sqrt(np.square(kernel).mean()))
    return LastLayer(
        features=features,
        targets=split.targets,
        loss=context.head.loss,
        kernel=kernel,
        bias=np.asarray(weights[HEAD_BIAS]),
        prior_sigma=context.experiment.inference.prior_sigma or max(kernel_rms, MIN_STD),
        basis=axes.astype(np.float32),
    )


def _fit_temperature(context: TrainContext, weights: Weights) -> InferenceResult:
    """Applies temperature scaling to minimize the validation loss (Guo et al., 2017)."""
    split, loss = context.dataset.validation, jax.jit(context.head.loss)
    logits = context.sampler.sample_logits(posteriors.Posterior(weights), split, samples=1)[0]
    optimum = scipy.optimize.minimize_scalar(
        lambda log_t: float(np.mean(loss(logits / np.exp(log_t), split.targets))), bounds=(-3, 3)
    )
    temperature = float(np.exp(optimum.x))
    scaled = weights | {path: weights[path] / temperature for path in (HEAD_KERNEL, HEAD_BIAS)}
    return InferenceResult(posteriors.Posterior(scaled), {"temperature": temperature})


def _fit_last_layer(context: TrainContext, weights: Weights) -> InferenceResult:
    inference, key = context.experiment.inference, context.derive_key("inference")
    # NUTS targets the same posterior in any basis, and mixes fastest along the principal axes.
    rotate = inference.rotate or inference.method == "nuts"
    layer = _build_last_layer(context, weights, context.dataset.train, rotate)
    details: dict[str, Any] = {"scope": "head", "beta": 1.0}
    if inference.method == "svi":
        mean, sigma = layer.run_svi(key, inference.svi_steps)
        sigmas, bases = {HEAD_KERNEL: sigma}, {HEAD_KERNEL: layer.basis}
        posterior = posteriors.MeanField(weights | {HEAD_KERNEL: mean}, sigmas=sigmas, bases=bases)
        return InferenceResult(posterior, details | {"rotated_head": rotate})
    draws, diagnostics = layer.run_nuts(key, inference.chains, inference.chain_draws, is_primary())
    thinned = np.unique(np.linspace(0, len(draws) - 1, inference.samples).astype(int))
    means = weights | {HEAD_KERNEL: draws.mean(0)}
    chain = posteriors.StoredSamples(means, {HEAD_KERNEL: draws[thinned]})
    return InferenceResult(chain, details | diagnostics)


def _fit_laplace(context: TrainContext, weights: Weights) -> InferenceResult:
    """Fits a Laplace approximation around the trained head, as `sevjax.laplace` does."""
    split, head = context.dataset.train, context.head
    features = _extract_features(context, weights, split)
    successes, trials = head.count_events(split.targets)
    data = RegressionData.from_features(features, successes, trials, isinstance(head, SoftmaxHead))
    kernel, bias = np.asarray(weights[HEAD_KERNEL]), np.asarray(weights[HEAD_BIAS])
    fitted = fit_covariance(data, kernel, bias, context.experiment.inference.prior_sigma or None)
    details = {"prior_sigma": fitted.prior_sigma, "structure": fitted.structure}
    covariance = covariance_to_arrays(fitted.covariance)
    posterior = posteriors.Laplace(weights, centre=data.feature_mean, covariance=covariance)
    return InferenceResult(posterior, {"scope": "head", "beta": 1.0} | details)


def _fit_ensemble(context: TrainContext) -> InferenceResult:
    """Builds a deep ensemble (Lakshminarayanan et al., 2017), with one sample per member."""
    experiment = context.experiment
    runs = zip(experiment.inference.member_runs, itertools.cycle(context.model_specs))
    members = [load_member_weights(context, directory, spec) for directory, spec in runs]
    _validate_distinct_members(members, context)
    if len(context.model_specs) > 1:
        merged = posteriors.merge_ensemble_members(members)
        return InferenceResult(merged, {"members": len(members)})
    phases: list[Progress] = []
    for index in range(0 if members else experiment.inference.members):
        reseeded = dataclasses.replace(experiment, seed=experiment.seed + index)
        member_context = dataclasses.replace(context, experiment=reseeded)
        result = _fit_weights(member_context, f"member_{index + 1}")
        members.append(result.posterior.weights)
        phases += result.phases
    stacked = jax.tree.map(lambda *weights: np.stack(weights), *members)
    posterior = posteriors.StoredSamples(members[0], stacked)
    return InferenceResult(posterior, {"members": len(members)}, phases=phases)


def _validate_distinct_members(members: list[Weights], context: TrainContext) -> None:
    """Rejects identical members, which would report a misleading epistemic uncertainty of 0."""
    runs = context.experiment.inference.member_runs
    if not runs and not context.experiment.train.epochs:
        raise InputError(
            "train.epochs is 0, so every member of the ensemble would be the same network. Name "
            "finished runs in inference.member_runs, or train for 1 epoch or more."
        )
    pairs = itertools.combinations(zip(runs, members, strict=True), 2)
    for (run, weights), (other_run, other) in pairs:
        has_same_paths = weights.keys() == other.keys()
        if has_same_paths and all(np.array_equal(weights[path], other[path]) for path in weights):
            raise InputError(
                f"inference.member_runs names {run} and {other_run}, which have the same weights. "
                "Name runs that were trained separately, such as with different seeds."
            )


METHODS: dict[str, Callable[[TrainContext], InferenceResult]] = {
    "deterministic": _fit_weights,
    "mean_field": _fit_mean_field,
    "nuts": partial(_fit_two_stages, _fit_last_layer),
    "svi": partial(_fit_two_stages, _fit_last_layer),
    "laplace": partial(_fit_two_stages, _fit_laplace),
    "temperature": partial(_fit_two_stages, _fit_temperature),
    "dropout": _fit_weights,
    "ensemble": _fit_ensemble,
}
