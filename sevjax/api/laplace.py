"""`sevjax.laplace` and `sevjax.load_laplace`."""

import dataclasses
import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from sevjax.bayes import laplace as bayes_laplace
from sevjax.bayes.curvature import STRUCTURES, RegressionData
from sevjax.config.options import EvaluationOptions
from sevjax.core.heads import LossOptions, make_head
from sevjax.core.severity import DEFAULT_MISS_COST
from sevjax.errors import InputError, validate_choice
from sevjax.evaluation.validation import build_array_split, fit_on_validation
from sevjax.experiment.policies import build_base_policy
from sevjax.prediction.laplace_posterior import LaplacePosterior
from sevjax.schemas.examples import MULTI_LABEL, SINGLE_LABEL
from sevjax.tables import features as arrays
from sevjax.tables.hierarchies import HierarchySource, load_hierarchy
from sevjax.tables.labeled_table import encode_patient_ids
from sevjax.tables.table import BLANK_CHOICES, ReadOptions, Table

_MIN_SAMPLES, _MANY_CLASS_SAMPLES, _EXACT_LOGIT_BUDGET = 64, 256, 3072


def laplace(
    features: Any,
    truth: Any,
    hierarchy: HierarchySource = None,
    *,
    labels: Sequence[str] | None = None,
    task: str | None = None,
    prior_sigma: float | None = None,
    head: Any = None,
    logits: Any = None,
    average: bool = False,
    validation: tuple[Any, ...] | None = None,
    patients: Any = None,
    blank: str | None = None,
    structure: str = "auto",
    miss_cost: float = DEFAULT_MISS_COST,
    referral_share: float = EvaluationOptions.referral_share,
    unfamiliar_share: float = EvaluationOptions.unfamiliar_share,
) -> LaplacePosterior:
    """Makes any model's last layer Bayesian, by the Laplace approximation (MacKay, 1992).

    Args:
      features: [N, C] inputs of the head, as a NumPy, JAX or torch array, or a DataFrame.
      truth: [N, L] of 1, 0 and -1 for unknown; or [N] of class indices, names or `A|B`.
      hierarchy: Any source that `load_hierarchy` accepts; flat by default.
      labels: The labels' names, in the order of the truth's and the head's columns.
      task: "multi-label" for sigmoids, or "single-label" for a softmax. By default it is
        single-label if every example has exactly one of several labels.
      prior_sigma: The standard deviation of the zero-mean prior on each weight. By default it
        maximizes the evidence (the marginal likelihood).
      head: Your trained last layer, kept as the posterior mean: a `torch.nn.Linear`, a Flax
        `Dense`'s parameters, a scikit-learn model or (weights, bias). By default one is fitted.
      logits: [N, L], your model's outputs, instead of `head`.
      average: With `head` or `logits`, predicts the posterior predictive probabilities instead of
        your model's own. That reduces overconfidence, and changes the ranking of examples.
      validation: (features, truth) or (features, truth, logits) of held-out examples, on which the
        recalibration and the flags' thresholds are fitted. By default the thresholds are fitted on
        leave-one-patient-out predictions.
      patients: [N] patient ids. By default each example is a separate patient.
      blank: What NaN means in a table of truth: "negative" or "unknown".
      structure: The Hessian's structure: "exact", "kronecker", or "auto" for exact where fast.
      miss_cost: The cost of a miss, relative to a false alarm.
      referral_share: The fraction of in-distribution examples that `refer` flags.
      unfamiliar_share: The same fraction for `unfamiliar`, the out-of-distribution (OOD) flag.

    Returns:
      The posterior, with `predict`, `logits` and `save`.

    Example:
      >>> x = np.random.default_rng(0).normal(size=(500, 8))
      >>> posterior = laplace(x, x[:, :2] > 0, labels=["Edema", "Mass"])
      >>> posterior.predict([[3, -3, 0, 0, 0, 0, 0, 0]]).decision[0]
      'Edema'
    """
    validate_choice("task", task or MULTI_LABEL, (MULTI_LABEL, SINGLE_LABEL))
    validate_choice("blank", blank or "unknown", BLANK_CHOICES)
    validate_choice("structure", structure, STRUCTURES)
    if prior_sigma is not None and not 1e-15 < prior_sigma < math.inf:
        raise InputError(f"`prior_sigma` is {prior_sigma!r}; pass a number above 0, or None.")
    if head is not None and logits is not None:
        raise InputError("`head` and `logits` are mutually exclusive. Pass only one.")
    is_sequence = isinstance(validation, tuple | list)
    if validation is not None and not (is_sequence and len(validation) in (2, 3)):
        raise InputError("`validation` must be (features, truth) or (features, truth, logits).")
    options = EvaluationOptions(
        miss_cost=miss_cost, referral_share=referral_share, unfamiliar_share=unfamiliar_share
    )

    examples = arrays.read_features(features, "features")
    truth_table = arrays.load_truth_table(truth, "truth", examples)
    has_user_head = head is not None or logits is not None
    labels = _resolve_label_names(labels, truth_table, head, has_user_head)
    labeled = arrays.read_array_labels(truth_table, labels, ReadOptions(task=task, blank=blank))
    targets, multi_label = labeled.to_truth(), labeled.task == MULTI_LABEL
    if not (is_known := (targets >= 0).any(axis=0)).all():
        raise InputError(f"`truth` has no known value for {labels[is_known.argmin()]!r}. Omit it.")
    patient_indices = _index_patients(patients, examples)
    output_head = make_head(LossOptions(), load_hierarchy(hierarchy, labels), multi_label, targets)

    data = RegressionData.from_features(
        examples.values, targets == 1, targets >= 0, softmax=not multi_label
    )
    is_linear = True
    if logits is not None:
        logits = arrays.read_logits(logits, "logits", examples, labels, data.softmax)
        kernel, bias, is_linear = bayes_laplace.recover_head(data, logits)
        fit = bayes_laplace.fit_covariance(data, kernel, bias, prior_sigma, structure, logits)
    elif head is not None:
        kernel, bias = arrays.read_head(head, examples.values.shape[1], len(labels), data.softmax)
        fit = bayes_laplace.fit_covariance(data, kernel, bias, prior_sigma, structure)
    else:
        fit = bayes_laplace.fit_head(data, prior_sigma, structure)

    noise = np.zeros(0, np.float32) if multi_label else _sample_noise(len(labels), fit.structure)
    posterior = LaplacePosterior(
        kernel=fit.kernel,
        bias=fit.bias,
        prior_sigma=float(fit.prior_sigma),
        structure=fit.structure,
        policy=build_base_policy(output_head, miss_cost),
        head=output_head,
        feature_mean=data.feature_mean,
        covariance=fit.covariance,
        noise=noise,
        feature_names=examples.columns,
        needs_logits=not is_linear,
        keeps_probabilities=has_user_head and not average,
    )
    if not has_user_head and fit.structure == "kronecker":
        shift = _compute_bias_correction(posterior, data)
        fit = fit._replace(logits=fit.logits + shift)
        posterior = dataclasses.replace(posterior, bias=fit.bias + shift)
    if validation is None:
        # The features may have been trained on this truth, which would bias a recalibration.
        gaussians = bayes_laplace.compute_leave_out_logits(data, fit, patient_indices)
        targets = np.full(gaussians.means.shape, -1)
        # The test for dataset shift needs only each patient's number of examples.
        patient_indices = np.sort(patient_indices)[: len(targets)]
    else:
        examples = posterior.read_inputs(validation[0], "the validation features")
        logits = validation[2] if len(validation) == 3 else None
        gaussians = posterior.compute_gaussians(examples, logits)
        truth_table = arrays.load_truth_table(validation[1], "the validation truth", examples)
        read_options = ReadOptions(task=labeled.task, blank=blank)
        targets = arrays.read_array_labels(truth_table, labels, read_options).to_truth()
        patient_indices = np.arange(len(targets))
    split = build_array_split(targets, patient_indices, pixels=np.empty(0))
    prediction = posterior.integrate_logits(gaussians)
    policy = fit_on_validation(posterior.policy, prediction, split, options)
    return dataclasses.replace(posterior, policy=policy)


def load_laplace(file: str | os.PathLike[str]) -> LaplacePosterior:
    """Loads the file that a posterior's `save` wrote. Nothing in it is executed.

    Args:
      file: The path of the safetensors file.

    Returns:
      The posterior, which makes the same predictions as the saved one.

    Example:
      >>> features = np.random.default_rng(0).normal(size=(60, 2))
      >>> sevjax.laplace(features, features > 0, labels=["a", "b"]).save("head.safetensors")
      >>> len(sevjax.load_laplace("head.safetensors").predict(features))
      60
    """
    return LaplacePosterior.load(file)


def _sample_noise(class_count: int, structure: str) -> np.ndarray:
    """Returns an even number of Monte Carlo samples. Only an exact Hessian benefits from many."""
    exact_count = _EXACT_LOGIT_BUDGET // class_count // 2 * 2 if structure == "exact" else 0
    sample_count = max(_MIN_SAMPLES, exact_count, min(2 * class_count, _MANY_CLASS_SAMPLES))
    return bayes_laplace.sample_moment_matched_noise(sample_count, class_count - 1)


def _compute_bias_correction(posterior: LaplacePosterior, data: RegressionData) -> np.ndarray:
    """Returns the [L] bias shift under which averaging preserves each label's mean probability.

    The true posterior's mean lies in that direction from its mode. Without the shift, the
    probabilities and variances of rare labels are too large.
    """
    subsample = data.features[:: len(data.features) // bayes_laplace.LEAVE_OUT_EXAMPLE_COUNT + 1]
    gaussians = posterior.compute_gaussians(arrays.Features(subsample), None)

    def compute_mean_logit(probabilities: np.ndarray) -> np.ndarray:
        rates = probabilities.mean(axis=0).clip(1e-7, 1 - 1e-7)
        return np.log(rates if data.softmax else rates / (1 - rates))

    target = compute_mean_logit(data.compute_probabilities(gaussians.means))
    shift = np.zeros_like(posterior.bias)
    for _ in range(3):
        shifted = gaussians._replace(means=gaussians.means + shift)
        shift += target - compute_mean_logit(posterior.integrate_logits(shifted).probabilities)
    return shift


def _resolve_label_names(
    labels: Sequence[str] | None, truth: Table, head: Any, has_head: bool
) -> list[str]:
    """Returns `labels`, or else the classes of a scikit-learn `head`, or else those of `truth`."""
    values = np.asarray(getattr(head, "classes_", ()))
    classes = list(map(str, values.astype(int) if values.dtype.kind in "bf" else values))
    if labels is None:
        return classes or arrays.infer_array_labels(truth, has_head=has_head)
    names = list(map(str, labels))
    if names != classes and sorted(names) == sorted(classes):
        raise InputError(f"`labels` must be in the order of the head's classes: {classes}.")
    return names


def _index_patients(patients: Any, examples: arrays.Features) -> np.ndarray:
    if patients is None:
        return np.arange(len(examples.values))
    ids = pd.Series(arrays.read_row_values(patients, "patients", examples))
    if ids.hasnans:
        raise InputError(f"`patients` is missing in row {ids.isna().argmax()}. Pass every id.")
    return encode_patient_ids(ids)
