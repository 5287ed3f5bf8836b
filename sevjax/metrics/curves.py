"""ROC curves, miss-cost trade-off curves and decision curves, downsampled to fit in a report."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from sevjax.core.metrics import safe_divide, select_labels_by_auroc
from sevjax.metrics import intervals
from sevjax.metrics.bootstrap import MetricFn, Statistics, build_binning_matrix, map_statistics
from sevjax.metrics.intervals import Proportion, count_patients
from sevjax.metrics.outcomes import MARGINALS, Evaluation, get_finding_label_mask
from sevjax.policy.rules import CRM
from sevjax.schemas import report as schema
from sevjax.schemas.examples import Examples
from sevjax.schemas.report import Curves, Interval, MissCostCurves, NetBenefit

MAX_ROC_CURVES = 100
MISS_COSTS = (0.5, 1.0, 2.0, 3.0, 5.0, 10.0, 20.0)
# The grid is denser at low rates, where an ROC curve is steep.
_FALSE_POSITIVE_RATES = np.linspace(0, 1, 41) ** 2
_MAX_SAMPLE_ELEMENTS, _MIN_SAMPLE_ROWS = 500_000, 500

_LOW_THRESHOLDS = 0.01, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.2, 0.25
NET_BENEFIT_THRESHOLDS = (*_LOW_THRESHOLDS, *(step / 10 for step in range(3, 10)))
_ODDS = np.array([threshold / (1 - threshold) for threshold in NET_BENEFIT_THRESHOLDS])
_OUTCOMES = "hits", "false_alarms"
_BIN_COUNT = 2 * (len(NET_BENEFIT_THRESHOLDS) + 1) + 1


def describe_curves(evaluation: Evaluation, auroc: dict[str, float | None]) -> Curves:
    """Returns the report's "roc" curves and, for multi-label data, its "miss_cost" curves."""
    examples, labels = evaluation.examples, evaluation.examples.hierarchy.labels
    scores = dict(zip(labels, examples.ranking_scores.T, strict=True))
    truth = dict(zip(labels, examples.truth.T, strict=True))
    selected = select_labels_by_auroc(auroc, MAX_ROC_CURVES)
    recall = {label: _compute_roc_curve(scores[label], truth[label]) for label in selected}
    rates = _FALSE_POSITIVE_RATES.round(6).tolist()
    curves: Curves = {"roc": {"false_alarm_rate": rates, "recall": recall}}
    if examples.multi_label:
        curves["miss_cost"] = _compute_miss_cost_curves(evaluation)
    return curves


def _compute_roc_curve(scores: np.ndarray, truth: np.ndarray) -> list[float]:
    """Returns the recall at `_FALSE_POSITIVE_RATES`, interpolating ties as the AUROC does."""
    positives, negatives = (np.sort(-scores[truth == value]) for value in (1, 0))
    target_counts = _FALSE_POSITIVE_RATES * len(negatives)
    thresholds = negatives[np.minimum(target_counts.astype(int), len(negatives) - 1)]
    (alarms, alarms_with_tie), (hits, hits_with_tie) = (
        [np.searchsorted(values, thresholds, side) for side in ("left", "right")]
        for values in (negatives, positives)
    )
    fraction = (target_counts - alarms) / (alarms_with_tie - alarms)
    recall = (hits + fraction * (hits_with_tie - hits)) / len(positives)
    return [*recall[:-1].round(4).tolist(), 1.0]


def _compute_miss_cost_curves(evaluation: Evaluation) -> MissCostCurves:
    """Returns misses and false alarms per example at each miss cost. Large sets are subsampled."""
    examples, rows = evaluation.examples, np.flatnonzero(evaluation.is_scored)
    max_rows = max(_MAX_SAMPLE_ELEMENTS // examples.truth.shape[1], _MIN_SAMPLE_ROWS)
    if (step := math.ceil(len(rows) / max_rows)) > 1:
        rows = rows[np.argsort(examples.probabilities.sum(axis=1)[rows])[step // 2 :: step]]
    p = evaluation.scores.get(MARGINALS, examples.probabilities)[rows]
    q = evaluation.marginals[rows]
    truth = np.where(get_finding_label_mask(evaluation), examples.truth[rows], -1)
    policy = evaluation.policy.replace(rule=CRM, guarantees=())
    miss_costs = sorted({*MISS_COSTS, policy.costs.miss_cost})
    rules: dict[str, schema.ErrorCounts] = {
        rule: {"misses": [], "false_alarms": []} for rule in (CRM, "flat_threshold")
    }
    present, absent = truth == 1, truth == 0
    for miss_cost in miss_costs:
        variant = policy.replace(costs=dataclasses.replace(policy.costs, miss_cost=miss_cost))
        # Matches the baseline's float32 comparison. Rerunning all baselines would be much slower.
        above = p.astype(np.float32) > np.float32(1) / np.float32(1 + miss_cost)
        decisions, _ = variant.decide(q, full_row_count=len(examples))
        decided = {CRM: decisions.predicted_mask, "flat_threshold": above}
        for rule, counts in rules.items():
            counts["misses"].append(int(np.count_nonzero(present & ~decided[rule])) / len(rows))
            counts["false_alarms"].append(int(np.count_nonzero(absent & decided[rule])) / len(rows))
    return {"miss_cost": miss_costs, "examples": len(rows), "rules": rules}


class DecisionCurves:
    """The net benefit of treating at each probability threshold (Vickers and Elkin, 2006).

    A threshold t values one true positive as (1 − t) / t false positives, so net benefit = (true
    positives − false positives · t / (1 − t)) / examples. Treating nobody gives 0. The statistics
    are {label: {"hits" or "false_alarms": {threshold: fraction of examples}}}.
    """

    def __init__(self, examples: Examples, labels: Sequence[str]) -> None:
        indices = {label: index for index, label in enumerate(examples.hierarchy.labels)}
        self._truth, self._bins = {}, {}
        for label in labels:
            p, truth = examples.probabilities[:, indices[label]], examples.truth[:, indices[label]]
            rank = np.zeros(len(p), np.int8)
            for threshold in NET_BENEFIT_THRESHOLDS:
                rank += (p >= threshold).view(np.int8)
            # The bins of the negatives, then those of the positives, then one for unknown labels.
            size = np.int8(len(NET_BENEFIT_THRESHOLDS) + 1)
            self._bins[label] = np.where(truth < 0, 2 * size, rank + size * truth)
            self._truth[label] = truth
        self.point_estimates = {
            label: _compute_rates(np.bincount(bins, minlength=_BIN_COUNT))
            for label, bins in self._bins.items()
        }

    def build_metric_fn(self) -> MetricFn:
        matrices = map_statistics(_build_count_matrix, self._bins)
        return lambda weights: {key: _compute_rates(matrices[key] @ weights) for key in matrices}

    def build_estimators(self, patients: np.ndarray) -> Statistics:
        estimators = {}
        for label, truth in self._truth.items():
            estimator = intervals.build_rate_estimator(count_patients(patients, truth >= 0))
            by_threshold = dict.fromkeys(NET_BENEFIT_THRESHOLDS, estimator)
            estimators[label] = dict.fromkeys(_OUTCOMES, by_threshold)
        return estimators

    def build_section(self, estimates: Statistics | None = None) -> NetBenefit:
        """Returns the report's "net_benefit" curves, with intervals if `estimates` is given."""
        curves: dict[str, schema.DecisionCurve] = {}
        for label, point in self.point_estimates.items():
            hits, alarms = (np.array(list(point[outcome].values())) for outcome in _OUTCOMES)
            truth = self._truth[label]
            prevalence = np.count_nonzero(truth == 1) / np.count_nonzero(truth >= 0)
            curves[label] = {
                "model": (hits - _ODDS * alarms).tolist(),
                "treat_all": (prevalence - _ODDS * (1 - prevalence)).tolist(),
            }
            if estimates:
                rates = (estimates[label][outcome].values() for outcome in _OUTCOMES)
                curves[label]["intervals"] = list(map(_compute_net_interval, *rates, _ODDS))
        return {"threshold": list(NET_BENEFIT_THRESHOLDS), "labels": curves}


def _build_count_matrix(bins: np.ndarray) -> Any:
    return build_binning_matrix(np.ones((len(bins), 1), np.float32), bins[:, None], _BIN_COUNT)


def _compute_rates(counts: np.ndarray) -> Statistics:
    """Returns each outcome's fraction of known examples at or above each threshold."""
    by_outcome = counts[:-1].reshape(2, -1, *counts.shape[1:])
    alarms, hits = np.cumsum(by_outcome[:, ::-1], axis=1)[:, ::-1]
    rates = safe_divide([hits[1:], alarms[1:]], hits[0] + alarms[0])
    return {
        outcome: dict(zip(NET_BENEFIT_THRESHOLDS, values, strict=True))
        for outcome, values in zip(_OUTCOMES, rates, strict=True)
    }


def _compute_net_interval(hits: Proportion, false_alarms: Proportion, odds: float) -> Interval:
    lows = intervals.compute_difference_bounds([hits, false_alarms], scales=[1, odds])
    return [float(lows[0, 1]), float(-lows[1, 0])]
