"""Conformal risk control: fits a policy's guarantees by Learn then Test (Angelopoulos et al.)."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sevjax.core.bounds import compute_max_certified_loss, compute_min_sample_size
from sevjax.core.chunking import map_rows
from sevjax.core.severity import missed_fraction
from sevjax.core.tree_ops import get_active_nodes
from sevjax.errors import InputError
from sevjax.policy.guarantees import Guarantee, RiskBound
from sevjax.policy.policy import Policy
from sevjax.policy.rules import compute_finding_marginals, get_finding_node_mask

# Learn then Test requires the candidate grid to be independent of the data.
MISS_COST_GRID = np.geomspace(1, 1e7, 701)


class RiskSet(NamedTuple):
    """The M examples on which a bound's loss is defined.

    Attributes:
      rows: Their row indices [M].
      weights: Their weights [M], which sum to 1 for each patient.
      patient_count: The number of distinct patients among them.
    """

    rows: np.ndarray
    weights: np.ndarray
    patient_count: int


def build_risk_set(
    bound: RiskBound, policy: Policy, truth: np.ndarray, patients: np.ndarray
) -> RiskSet:
    """Returns the risk set of `bound`, given `truth` [N, L] and integer patient codes [N]."""
    labels = policy.hierarchy.labels
    if bound.label is None:
        rows = np.flatnonzero((_mask_normal_labels(policy, truth) == 1).any(axis=1))
    else:
        rows = np.flatnonzero(truth[:, labels.index(bound.label)] == 1)
    _, codes, counts = np.unique(patients[rows], return_inverse=True, return_counts=True)
    return RiskSet(rows=rows, weights=1 / counts[codes], patient_count=len(counts))


def _mask_normal_labels(policy: Policy, truth: np.ndarray) -> np.ndarray:
    """Returns `truth` with labels such as `No Finding` set to unknown, as they cannot be missed."""
    return np.where(get_finding_node_mask(policy.hierarchy)[: truth.shape[1]], truth, np.int8(-1))


def compute_losses(
    bound: RiskBound, policy: Policy, marginals: np.ndarray, truth: np.ndarray
) -> np.ndarray:
    """Returns the losses [M], in [0, 1], of `policy` on the M examples of the bound's risk set."""
    decisions, _ = policy.decide(marginals)
    if bound.label is not None:
        return 1.0 - decisions.predicted_mask[:, policy.hierarchy.labels.index(bound.label)]
    if bound.kind == "rule_out":
        return np.asarray(policy.compute_rule_out_mask(marginals, decisions), float)
    arrays = [decisions.predicted_mask, _mask_normal_labels(policy, truth)]
    return map_rows(missed_fraction, arrays, policy.hierarchy)


def compute_threshold_scores(bound: RiskBound, policy: Policy, marginals: np.ndarray) -> np.ndarray:
    """Returns the scores [N] that a "recall" or "rule_out" guarantee applies its threshold to."""
    if bound.label is None:
        return policy.compute_finding_probability(marginals)
    return marginals[:, policy.hierarchy.labels.index(bound.label)]


def validate_patient_count(
    bounds: Sequence[RiskBound],
    confidence: float,
    policy: Policy,
    truth: np.ndarray,
    patients: np.ndarray,
) -> None:
    """Raises InputError if even a perfect model could not certify a bound on these patients."""
    cohort_size = len(np.unique(patients))
    for bound in bounds:
        count = build_risk_set(bound, policy, truth, patients).patient_count
        required = compute_min_sample_size(bound.max_risk, (1 - confidence) / len(bounds))
        if count < required:
            target = "a finding" if bound.label is None else bound.label
            required_total = math.ceil(required * cohort_size / count) if count else 0
            total = f", or about {required_total:,} in total" if count else ""
            raise InputError(
                f"{count:,} of {cohort_size:,} calibration patients have {target}. To guarantee "
                f"a miss rate of at most {100 * bound.max_risk:g}% with {100 * confidence:g}% "
                f"confidence takes at least {required:,} patients with {target}{total}, and "
                "several times as many for small prediction sets. Add patients, or relax the bound."
            )


def fit_guarantees(
    policy: Policy,
    bounds: Sequence[RiskBound],
    confidence: float,
    marginals: np.ndarray,
    truth: np.ndarray,
    patients: np.ndarray,
) -> Policy:
    """Returns `policy` with the least conservative operating points that satisfy all `bounds`.

    Args:
      policy: A policy that is unfitted, or was fitted on other patients.
      bounds: The bounds, which split the failure probability equally (Bonferroni). Each is fitted
        separately, since another bound can only add predicted labels or dismiss fewer examples.
      confidence: The probability that all bounds hold simultaneously.
      marginals: The recalibrated node marginals [N, V].
      truth: The labels [N, L]: 1, 0, or -1 for unknown.
      patients: The integer patient codes [N].
    """
    policy, guarantees = policy.replace(guarantees=()), []
    validate_patient_count(bounds, confidence, policy, truth, patients)
    for bound in bounds:
        rows, weights, patient_count = build_risk_set(bound, policy, truth, patients)
        delta = (1 - confidence) / len(bounds)
        budget = compute_max_certified_loss(patient_count, bound.max_risk, delta)
        q = marginals[rows]
        if bound.kind == "missed_share":
            value = _fit_miss_cost(bound, policy, q, truth[rows], weights, budget)
        else:
            scores = compute_threshold_scores(bound, policy, q)
            value = _find_max_threshold(scores, weights, budget)
        guarantee = Guarantee(bound=bound, operating_point=value, patient_count=patient_count)
        guarantees.append(guarantee)
    return policy.replace(guarantees=tuple(guarantees), confidence=confidence)


def _fit_miss_cost(
    bound: RiskBound,
    policy: Policy,
    q: np.ndarray,
    truth: np.ndarray,
    weights: np.ndarray,
    budget: float,
) -> float:
    """Tests miss costs in descending order, and returns the last one before the first failure.

    Fixed-sequence testing is valid even if the loss is not monotone in the miss cost.
    """
    # A node with harm h is predicted at miss cost r if q > 1 / (1 + r h), so each example has no
    # misses above some r. Costs that pass even if all other examples have loss 1 need no test.
    findings = _mask_normal_labels(policy, truth) == 1
    is_true = map_rows(get_active_nodes, [findings], policy.hierarchy)
    rule_q = (
        map_rows(compute_finding_marginals, [q], policy.hierarchy) if policy.is_asymmetric else q
    )
    weighted_q = np.maximum(rule_q.astype(np.float64) * policy.hierarchy.node_harms, 1e-30)
    no_miss_costs = np.max(is_true * (1 - rule_q) / weighted_q, axis=1) * 1.001
    safe_cost = -_find_max_threshold(-no_miss_costs, weights, budget)
    stop = np.searchsorted(MISS_COST_GRID, safe_cost, side="right")
    accepted = MISS_COST_GRID[stop] if stop < len(MISS_COST_GRID) else None
    for cost in MISS_COST_GRID[:stop][::-1]:
        guarantee = Guarantee(bound=bound, operating_point=float(cost), patient_count=0)
        candidate, at_risk = policy.replace(guarantees=(guarantee,)), no_miss_costs >= cost
        if weights[at_risk] @ compute_losses(bound, candidate, q[at_risk], truth[at_risk]) > budget:
            break
        accepted = cost
    if accepted is None:
        raise InputError(
            f"No miss cost satisfies `max_missed` (--max-missed) of {bound.max_risk:g}: too many "
            "true findings have a probability at or near 0. Pass probabilities that are neither "
            "rounded nor thresholded, or relax the bound."
        )
    return float(accepted)


def _find_max_threshold(scores: np.ndarray, weights: np.ndarray, budget: float) -> float:
    """Returns the highest score such that the total weight of lower scores is at most `budget`."""
    order = np.argsort(scores)
    return float(scores[order[np.searchsorted(np.cumsum(weights[order]), budget, side="right")]])
