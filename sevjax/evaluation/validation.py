"""Fits the policy on the validation split, and computes the metrics for model selection."""

import numpy as np
import pandas as pd

from sevjax.config.options import EvaluationOptions
from sevjax.core.metrics import compute_curve_areas, macro_mean, safe_divide
from sevjax.data.decoding import Split
from sevjax.errors import InputError
from sevjax.experiment.run_tables import build_examples
from sevjax.files.names import STUDY
from sevjax.metrics.bootstrap import to_number
from sevjax.metrics.outcomes import compute_outcome
from sevjax.policy.guarantees import validate_normal_class
from sevjax.policy.ood_reference import OodReference
from sevjax.policy.policy import Policy, fit_flag_threshold, fit_policy
from sevjax.policy.risk_control import fit_guarantees, validate_patient_count
from sevjax.schemas.examples import get_patient_indices
from sevjax.schemas.prediction import Prediction
from sevjax.schemas.report import ValidationMetrics

CROSS_FIT_FOLD_COUNT = 4


def fit_on_validation(
    base_policy: Policy,
    prediction: Prediction,
    split: Split,
    options: EvaluationOptions,
    calibration: tuple[Prediction, Split] | None = None,
) -> Policy:
    """Returns `base_policy` with a recalibration, and referral and out-of-distribution thresholds.

    The guarantees that `options` request are fitted on `calibration`, which holds other patients.
    """
    policy = _fit_recalibration(base_policy, prediction, split)
    if calibration is not None:
        requested, (outputs, held_out) = options.get_guarantee_targets(), calibration
        bounds = requested.resolve_bounds(policy.hierarchy, policy.multi_label)
        marginals = policy.recalibrate(outputs.node_marginals)
        truth, patients = held_out.truth, pd.factorize(held_out.patients)[0]
        if policy.unit == STUDY:
            studies = build_examples(outputs, held_out, policy, unit=STUDY)
            marginals = policy.compute_marginals(studies.probabilities, studies.node_marginals)
            truth, patients = studies.truth, get_patient_indices(studies)
        policy = fit_guarantees(policy, bounds, requested.confidence, marginals, truth, patients)
    _, risks = policy.decide(policy.recalibrate(prediction.node_marginals))
    # A posterior from `sevjax.laplace` has no network, and therefore no feature distance.
    name = "mutual_information" if prediction.feature_distance is None else "feature_distance"
    reference = OodReference.from_scores(
        getattr(prediction, name), split.patients, options.unfamiliar_share
    )
    return policy.replace(
        refer_above=fit_flag_threshold(risks, options.referral_share),
        unfamiliar_signal=name,
        unfamiliar_above=reference.compute_threshold(options.unfamiliar_share),
        familiar=reference,
    )


def validate_calibration_split(
    policy: Policy, calibration: Split, options: EvaluationOptions
) -> None:
    """Rejects, before training, guarantees for which `calibration` has too few patients."""
    requested, patients = options.get_guarantee_targets(), pd.factorize(calibration.patients)[0]
    if policy.asymmetric_costs:  # Otherwise an earlier release started the run, and it resumes.
        validate_normal_class(policy.hierarchy, policy.multi_label, "A guarantee")
    bounds = requested.resolve_bounds(policy.hierarchy, policy.multi_label)
    try:
        validate_patient_count(bounds, requested.confidence, policy, calibration.truth, patients)
    except InputError as error:
        raise InputError(f"{error} Increase evaluation.calibration_fraction.") from None


def compute_validation_metrics(
    base_policy: Policy, prediction: Prediction, split: Split
) -> ValidationMetrics:
    """Returns the macro AUROC, and the severity with a recalibration cross-fitted by patient.

    A recalibration scored on the images that it was fitted on would favor the runs that need one.
    """
    truth, marginals = split.truth, prediction.node_marginals.copy()
    folds = np.unique(split.patients, return_inverse=True)[1] % CROSS_FIT_FOLD_COUNT
    for fold in np.unique(folds):
        fit_rows = np.flatnonzero(folds != fold)
        policy = _fit_recalibration(base_policy, prediction.take(fit_rows), split.take(fit_rows))
        marginals[folds == fold] = policy.recalibrate(prediction.node_marginals[folds == fold])
    decisions, _ = base_policy.decide(marginals)
    costs = compute_outcome(decisions, truth, base_policy).per_example["severity"]
    return {
        "auroc": to_number(macro_mean(compute_curve_areas(prediction.probabilities, truth)[0])),
        "severity": to_number(safe_divide(costs.sum(), np.sum(truth.max(axis=1) >= 0))),
    }


def build_array_split(truth: np.ndarray, patients: np.ndarray, pixels: np.ndarray) -> Split:
    """Returns a split of in-memory arrays, with row numbers as ids and no metadata."""
    rows, targets = np.arange(len(truth)), truth.astype(np.float32)
    metadata = pd.DataFrame(index=rows)
    return Split(
        ids=rows, patients=patients, targets=targets, metadata=metadata, _pixels=pixels, _rows=rows
    )


def _fit_recalibration(policy: Policy, prediction: Prediction, split: Split) -> Policy:
    probabilities, marginals = prediction.probabilities, prediction.node_marginals
    return fit_policy(policy, probabilities, split.truth, split.patients, marginals)
