"""Checks a policy's guarantees on scored examples, and measures their cost in false alarms."""

import numpy as np
import pandas as pd

from sevjax.core.bounds import compute_max_certified_loss
from sevjax.core.chunking import map_rows
from sevjax.core.marginals import node_targets
from sevjax.core.metrics import safe_divide
from sevjax.metrics.bootstrap import to_number
from sevjax.policy.guarantees import Guarantee, RiskBound
from sevjax.policy.policy import Policy
from sevjax.policy.risk_control import build_risk_set, compute_losses, compute_threshold_scores
from sevjax.policy.rules import get_finding_node_mask, list_finding_labels
from sevjax.schemas.examples import Examples, get_patient_indices
from sevjax.schemas.report import CheckedBound, GuaranteeCheck, TradeOff

_MAX_HASH_COUNT = 256
_MAX_CURVE_ROWS = 20_000
_CURVE_MISS_COSTS = np.geomspace(0.5, 2000, 13)
_CURVE_LOSSES = (0.005, 0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.7)


def hash_examples(examples: Examples) -> tuple[int, ...]:
    """Returns the smallest hashes of id and probabilities, enough to detect a 2% overlap."""
    return tuple(np.sort(_hash_rows(examples))[:_MAX_HASH_COUNT].tolist())


def _hash_rows(examples: Examples) -> np.ndarray:
    rows = pd.DataFrame(examples.probabilities.astype(np.float32))
    rows = rows.assign(id=examples.ids.to_numpy())
    # JSON parsers preserve only 53 bits of an integer.
    return pd.util.hash_pandas_object(rows, index=False).to_numpy() >> 11


def check_guarantees(
    examples: Examples, policy: Policy, marginals: np.ndarray, curves: bool = True
) -> GuaranteeCheck:
    """Returns the report's "promise" section, given the recalibrated `marginals` [N, V]."""
    truth, patients = examples.truth, get_patient_indices(examples)
    decisions, _ = policy.decide(marginals)
    is_finding = get_finding_node_mask(policy.hierarchy)[: decisions.predicted_mask.shape[1]]
    dismissed = policy.compute_rule_out_mask(marginals, decisions)
    findings = decisions.predicted_mask[:, is_finding]
    in_sample = bool(np.isin(_hash_rows(examples), np.array(policy.calibrated_on, np.uint64)).any())
    inputs = policy, marginals, truth, patients
    bounds = [_check_guarantee(guarantee, *inputs, in_sample) for guarantee in policy.guarantees]
    if curves:
        for checked, guarantee in zip(bounds, policy.guarantees, strict=True):
            checked["curve"] = _compute_trade_off(guarantee, *inputs)
    return {
        "confidence": policy.confidence,
        "in_sample": in_sample,
        "bounds": bounds,
        "labels_per_example": float(findings.sum(axis=1).mean()),
        "false_alarms_per_example": _count_false_alarms(policy, decisions.predicted_mask, truth),
        "work_saved": float(np.mean(~findings.any(axis=1) if dismissed is None else dismissed)),
        "findings": list_finding_labels(policy.hierarchy),
        "unit": examples.unit,
    }


def _count_false_alarms(policy: Policy, predicted_mask: np.ndarray, truth: np.ndarray) -> float:
    """Returns the mean number per example of predicted findings that are known to be absent."""
    if predicted_mask.shape != truth.shape:
        truth = map_rows(node_targets, [truth], policy.hierarchy)
    is_finding = get_finding_node_mask(policy.hierarchy)[: predicted_mask.shape[1]]
    return float((predicted_mask & (truth == 0))[:, is_finding].sum(axis=1).mean())


def _check_guarantee(
    guarantee: Guarantee,
    policy: Policy,
    q: np.ndarray,
    truth: np.ndarray,
    patients: np.ndarray,
    in_sample: bool,
) -> CheckedBound:
    bound = guarantee.bound
    patient_count = build_risk_set(bound, policy, truth, patients).patient_count
    observed, cost = _compute_risk_and_cost(bound, policy, q, truth, patients)
    # The calibration test, reversed, checks whether the loss is significantly above the bound.
    delta = 1 - policy.confidence
    critical_total = compute_max_certified_loss(patient_count, 1 - bound.max_risk, delta)
    return {
        "kind": bound.kind,
        "label": bound.label,
        "allowed": bound.max_risk,
        "calibration_patients": guarantee.patient_count,
        "patients": patient_count,
        "observed": to_number(observed),
        "held": None if in_sample or not patient_count else observed <= bound.max_risk,
        "clearly_broken": (1 - observed) * patient_count <= critical_total,
        "price": cost,
    }


def _compute_risk_and_cost(
    bound: RiskBound, policy: Policy, q: np.ndarray, truth: np.ndarray, patients: np.ndarray
) -> tuple[float, float]:
    """Returns the empirical risk, and the false alarms per example or the fraction retained."""
    rows, weights, count = build_risk_set(bound, policy, truth, patients)
    total_loss = weights @ compute_losses(bound, policy, q[rows], truth[rows]) if count else 0
    decisions, _ = policy.decide(q)
    if bound.kind == "rule_out":
        cost = 1 - float(np.mean(np.asarray(policy.compute_rule_out_mask(q, decisions))))
    else:
        cost = _count_false_alarms(policy, decisions.predicted_mask, truth)
    return float(safe_divide(total_loss, count)), cost


def _compute_trade_off(
    guarantee: Guarantee, policy: Policy, q: np.ndarray, truth: np.ndarray, patients: np.ndarray
) -> TradeOff:
    """Returns risk and cost over a grid of operating points. Large sets are subsampled."""
    rows = np.flatnonzero(patients % (len(patients) // _MAX_CURVE_ROWS + 1) == 0)
    q, truth, patients, bound = q[rows], truth[rows], patients[rows], guarantee.bound
    risk_set = build_risk_set(bound, policy, truth, patients)
    if not risk_set.patient_count:
        return {"loss": [], "price": []}
    if bound.kind == "missed_share":
        grid = _CURVE_MISS_COSTS
    else:
        grid = np.quantile(compute_threshold_scores(bound, policy, q[risk_set.rows]), _CURVE_LOSSES)
    curve: TradeOff = {"loss": [], "price": []}
    for value in sorted([*grid.tolist(), guarantee.operating_point]):
        varied = guarantee._replace(operating_point=value)
        guarantees = tuple(varied if item is guarantee else item for item in policy.guarantees)
        candidate = policy.replace(guarantees=guarantees)
        risk, cost = _compute_risk_and_cost(bound, candidate, q, truth, patients)
        curve["loss"].append(round(risk, 5))
        curve["price"].append(round(cost, 5))
    return curve
