"""Simulates each guarantee on single-label and binary data, whose population risk is known."""

import numpy as np
import pytest
from scipy.stats import binom

import sevjax
from sevjax.policy.guarantees import RequestedBounds
from sevjax.policy.risk_control import fit_guarantees

TRIAL_COUNT, PATIENT_COUNT, POPULATION_SIZE = 40, 250, 1000
MAX_RISK, CONFIDENCE = 0.2, 0.9


@pytest.mark.parametrize(
    "requested",
    [{"max_missed": MAX_RISK}, {"rule_out": 1 - MAX_RISK}, {"min_recall": {"TB": 1 - MAX_RISK}}],
    ids=lambda requested: next(iter(requested)),
)
@pytest.mark.parametrize("labels", [["TB"], ["healthy", "TB"], ["healthy", "COVID", "TB"]], ids=str)
def test_guarantee_holds_at_its_confidence(labels, requested):
    rng, classes = np.random.default_rng(0), labels if len(labels) > 1 else ["healthy", "TB"]
    true_p = rng.dirichlet([3, 1, 1][: len(classes)], POPULATION_SIZE)
    true_classes = np.take(classes, rng.multinomial(1, true_p).argmax(axis=1))
    # The model is overconfident, so its own probabilities give no guarantee.
    p = (true_p**3 / np.sum(true_p**3, axis=1, keepdims=True))[:, -len(labels) :]
    truth = (true_classes[:, None] == np.array(labels)).astype(np.int8)
    base_policy = sevjax.Policy(sevjax.Hierarchy.flat(labels), multi_label=len(labels) == 1)
    bounds = RequestedBounds(**requested).resolve_bounds(base_policy.hierarchy, len(labels) == 1)
    marginals = base_policy.compute_raw_marginals(p)
    is_at_risk = true_classes == "TB" if "min_recall" in requested else true_classes != "healthy"

    risks = []
    for _ in range(TRIAL_COUNT):
        # Each patient has two identical images, which must count once.
        rows = rng.integers(POPULATION_SIZE, size=PATIENT_COUNT).repeat(2)
        arrays = marginals[rows], truth[rows], np.arange(len(rows)) // 2
        policy = fit_guarantees(base_policy, bounds, CONFIDENCE, *arrays)
        decisions, _ = policy.decide(marginals)
        is_missed = policy.compute_rule_out_mask(marginals, decisions)
        if is_missed is None:
            is_missed = ~(decisions.predicted_mask & (truth == 1)).any(axis=1)
        risks.append(is_missed[is_at_risk].mean())
    assert np.sum(np.array(risks) > MAX_RISK) <= binom.ppf(0.95, TRIAL_COUNT, 1 - CONFIDENCE)
    assert np.mean(risks) > MAX_RISK / 3  # Predicting every label would also pass.
