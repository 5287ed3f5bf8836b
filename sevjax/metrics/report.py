"""Builds the report of an evaluation as strict JSON, with None for undefined values."""

import itertools
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from sevjax.core.hierarchy import ROOT
from sevjax.core.metrics import f_score, safe_divide
from sevjax.files.storage import FORMAT_VERSION
from sevjax.metrics import bootstrap, outcomes, subgroups
from sevjax.metrics.bootstrap import MetricGroup, Statistics, map_statistics, to_number
from sevjax.metrics.calibration import CalibrationLines, CalibrationScores
from sevjax.metrics.classification import ConfusionMatrix, DiagnosticAccuracy, RuleMetrics
from sevjax.metrics.curves import DecisionCurves, describe_curves
from sevjax.metrics.guarantee_checks import check_guarantees
from sevjax.metrics.intervals import Estimate, subtract_estimates
from sevjax.metrics.outcomes import Evaluation, Outcome, get_finding_label_mask
from sevjax.metrics.referral import Referral, compare_rankings
from sevjax.schemas import report as schema
from sevjax.schemas.comparison import Comparison
from sevjax.schemas.examples import MULTI_LABEL, SINGLE_LABEL, get_patient_indices
from sevjax.schemas.report import TOO_FEW_PATIENTS, Number, Report

_MAX_LISTED = 10
_MAX_DENSE_LABELS = 32
_LINE_KEYS = "calibration_slope", "calibration_intercept"
_PROBABILITY_METRICS = {
    *("auroc", "auprc", "calibration", "distance_at", "referral", "referral_against"),
    *_LINE_KEYS,
}
_HARD_LABELS_NOTE = (
    "Predictions that are classes are scored as they are. Without probabilities "
    "there is no AUROC, calibration or referral."
)
_GRADES_NOTE = "If the classes are ordered grades, --grades adds kappa."


class ModelMetrics:
    """The `MetricGroup` with the keys of `ModelStatistics` and "rules".

    Attributes:
      findings: The evaluation restricted to findings.
    """

    def __init__(self, evaluation: Evaluation) -> None:
        self.findings = outcomes.restrict_to_findings(evaluation)
        self.rules = RuleMetrics(evaluation)
        self.calibration = CalibrationScores(evaluation.examples)
        self.referral = Referral(self.findings)
        self._groups: dict[str, MetricGroup] = {
            "calibration": self.calibration,
            "referral": self.referral,
            "clinical": DiagnosticAccuracy(evaluation),
        }
        if self.findings is not evaluation:
            scored_rows = np.flatnonzero(self.findings.is_scored)
            self._groups["findings"] = subgroups.Subgroup(self.findings, scored_rows)
        self.point_estimates = self.rules.point_estimates | {
            key: group.point_estimates for key, group in self._groups.items()
        }

    def build_metric_fn(self) -> bootstrap.MetricFn:
        rules_fn = self.rules.build_metric_fn()
        fns = {key: group.build_metric_fn() for key, group in self._groups.items()}
        return lambda weights: rules_fn(weights) | {key: fn(weights) for key, fn in fns.items()}

    def build_estimators(self, patients: np.ndarray) -> Statistics:
        nested = {key: group.build_estimators(patients) for key, group in self._groups.items()}
        return self.rules.build_estimators(patients) | nested


def describe_task(evaluation: Evaluation) -> schema.TaskSummary:
    """Returns the report fields that describe the scored data and the costs."""
    examples, costs = evaluation.examples, evaluation.policy.costs
    return {
        "format": FORMAT_VERSION,
        "task": MULTI_LABEL if examples.multi_label else SINGLE_LABEL,
        "examples": len(examples),
        "labels": list(examples.hierarchy.labels),
        "miss_cost": costs.miss_cost,
        "costs": "hierarchy" if costs.matrix is None else "matrix",
        "height": examples.hierarchy.height,
        "default_rule": evaluation.default_rule,
        "normal_labels": list(evaluation.policy.normal_labels),
        "asymmetric_costs": evaluation.policy.is_asymmetric,
        "unit": examples.unit,
        "group_by": list(examples.group_by),
    }


def build_report(evaluation: Evaluation, replicates: int = 0, seed: int = 0) -> Report:
    """Returns the report, with intervals if `replicates` > 0. The manual documents its keys."""
    examples, model = evaluation.examples, ModelMetrics(evaluation)
    report = _describe_model(evaluation, model)
    groups, matrix = subgroups.SubgroupAnalysis(model.findings), ConfusionMatrix(evaluation)
    benefit = DecisionCurves(examples, _list_curve_labels(evaluation, report))
    lines = CalibrationLines(examples.probabilities, examples.truth)
    estimates: Statistics = {}
    if replicates:
        resampling = bootstrap.describe_resampling(examples, replicates, seed)
        patients = get_patient_indices(examples)
        metric_groups: dict[str, MetricGroup] = {"model": model, "groups": groups}
        metric_groups |= {"matrix": matrix, "benefit": benefit}
        estimates = bootstrap.bootstrap_estimates(patients, metric_groups, replicates, seed)
        _add_intervals(report, resampling, estimates)
        _add_line_intervals(report, lines, patients)
    _add_calibration_lines(report, lines)
    report["groups"] = groups.build_section(estimates.get("groups"))
    report["notes"] += groups.notes
    report["curves"]["net_benefit"] = benefit.build_section(estimates.get("benefit"))
    if matrix.counts:
        report["confusion_matrix"] = matrix.counts
    return report


def _describe_model(evaluation: Evaluation, model: ModelMetrics) -> Report:
    examples, labels = evaluation.examples, evaluation.examples.hierarchy.labels
    metrics: schema.ModelStatistics[Number] = map_statistics(to_number, model.point_estimates)
    metrics["referral"] = model.referral.build_table()
    rules, totals = map_statistics(to_number, model.point_estimates["rules"]), model.rules.totals
    for rule, outcome in evaluation.outcomes.items():
        rule_totals = totals | totals["rules"][rule]
        rules[rule]["per_label"] = _describe_label_outcomes(labels, outcome, rule_totals)
    image_count = len(examples if examples.study_indices is None else examples.study_indices)
    cohort = subgroups.describe_cohort(
        labels, examples.truth, examples.patient_ids, examples.metadata, image_count
    )
    unknown = {label: len(examples) - known for label, known in cohort["known"].items()}
    curves: schema.Curves = {"reliability": model.calibration.build_reliability_curve()}
    curves["referral"] = model.referral.build_curves()
    curves |= describe_curves(evaluation, metrics["auroc"]["per_label"])
    if examples.multi_label and model.findings is not evaluation:
        calibration = CalibrationScores(model.findings.examples)
        curves["findings_reliability"] = calibration.build_reliability_curve()
    report: Report = {
        **describe_task(evaluation),
        **metrics,
        "rules": rules,
        "positives": dict(cohort["positives"]),
        "unknown": {
            "cells": sum(unknown.values()),
            "examples": int(np.sum(~evaluation.is_scored)),
            "per_label": unknown,
        },
        "cohort": {"scored": cohort},
        "nodes": _describe_nodes(evaluation),
        "confusions": _list_costliest_confusions(evaluation),
        "worst_cases": _list_worst_cases(evaluation),
        "recalibration": evaluation.policy.recalibration.to_json(),
        "notes": list(examples.notes),
        "withheld": {},
        "curves": curves,
        "groups": {},
    }
    if (thresholds := evaluation.policy.tuned_thresholds) is not None:
        report["tuned_thresholds"] = dict(zip(labels, thresholds.tolist(), strict=True))
    if examples.hierarchy.harms:
        report["harms"] = dict(examples.hierarchy.harms)
    if evaluation.policy.guarantees:
        report["promise"] = check_guarantees(examples, evaluation.policy, evaluation.marginals)
    return report


def _describe_nodes(evaluation: Evaluation) -> list[schema.Node]:
    tree = evaluation.examples.hierarchy
    error_counts = outcomes.count_node_errors(evaluation).tolist()
    columns = tree.nodes, tree.parents, tree.heights, *error_counts
    return [
        {
            "name": name,
            "parent": None if parent == ROOT else tree.nodes[parent],
            "height": int(height),
            "positives": positives,
            "misses": misses,
            "false_alarms": false_alarms,
        }
        for name, parent, height, positives, misses, false_alarms in zip(*columns, strict=True)
    ]


def _list_costliest_confusions(evaluation: Evaluation) -> list[schema.ConfusionPair]:
    """Returns the (miss, false alarm) label pairs within an example that cost the most in total."""
    hierarchy = evaluation.examples.hierarchy
    decided, true = evaluation.default_outcome.predicted_mask, evaluation.is_true
    missed, predicted, counts = _count_pairs(true & ~decided, decided & ~true)
    cost = evaluation.policy.compute_confusion_cost(missed, predicted)
    return [
        {
            "true": hierarchy.labels[missed[pair]],
            "decided": hierarchy.labels[predicted[pair]],
            "count": int(counts[pair]),
            "cost": float(cost[pair]),
        }
        for pair in np.lexsort((predicted, missed, -cost * counts))[:_MAX_LISTED]
    ]


def _count_pairs(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, ...]:
    """Returns the label indices and counts of the pairs that co-occur in two masks [N, L]."""
    if first.shape[1] <= _MAX_DENSE_LABELS:
        rows = first.any(axis=1) & second.any(axis=1)
        counts = first[rows].T.astype(np.float64) @ second[rows]
        return *np.nonzero(counts), counts[counts > 0]
    import scipy.sparse  # Deferred, because the import is slower than a small dense product.

    left, right = (scipy.sparse.csr_array(mask.T, dtype=np.int32) for mask in (first, second))
    pairs = (left @ right.T).tocoo()
    return pairs.row, pairs.col, pairs.data


def _list_worst_cases(evaluation: Evaluation) -> list[schema.WorstCase]:
    examples, outcome = evaluation.examples, evaluation.default_outcome
    labels, cost = np.array(examples.hierarchy.labels), outcome.per_example["severity"]
    worst = np.flatnonzero((cost > 0) & (cost >= np.sort(cost)[-_MAX_LISTED:][0]))
    by_id = worst[examples.ids.iloc[worst].argsort().to_numpy()]
    return [
        {
            "id": examples.ids.iloc[row],
            "severity": float(cost[row]),
            "soe": float(outcome.per_example["soe"][row]),
            "true": labels[evaluation.is_true[row]].tolist(),
            "decided": labels[outcome.predicted_mask[row]].tolist(),
        }
        for row in by_id[np.argsort(-cost[by_id], kind="stable")[:_MAX_LISTED]]
    ]


def _list_curve_labels(evaluation: Evaluation, report: Report) -> list[str]:
    """Returns the findings with an ROC curve. Hard-label predictions have no decision curve."""
    if evaluation.examples.has_hard_predictions:
        return []
    labels = itertools.compress(report["labels"], get_finding_label_mask(evaluation))
    return [label for label in labels if label in report["curves"]["roc"]["recall"]]


def _add_intervals(report: Report, resampling: schema.Resampling, estimates: Statistics) -> None:
    model, groups = estimates["model"], estimates["groups"]
    severities = {rule: metrics["severity"] for rule, metrics in model["rules"].items()}
    default = severities.pop(report["default_rule"])
    ranking_gains = compare_rankings(model["referral"])
    intervals: schema.ModelStatistics[schema.Interval] = bootstrap.compute_intervals(model)
    report["intervals"] = {
        **resampling,
        **intervals,
        "rules": bootstrap.compute_intervals(model["rules"]),
        "referral_against": map_statistics(bootstrap.describe_difference, ranking_gains),
        "crm_against": {rule: _compare_rules(default, other) for rule, other in severities.items()},
    }
    if estimates["matrix"]:
        report["intervals"]["confusion_matrix"] = bootstrap.compute_intervals(estimates["matrix"])
    report["gaps"] = subgroups.describe_disparities(groups)
    rule_deltas = {rule: subtract_estimates(other, default) for rule, other in severities.items()}
    nested = model | {"crm_against": rule_deltas, "referral_against": ranking_gains}
    report["withheld"] = bootstrap.list_withheld_intervals({"intervals": nested, "groups": groups})
    for column, disparities in report["gaps"].items():
        by_path = {f"sensitivity.{key}": item for key, item in disparities["sensitivity"].items()}
        for key, disparity in ({"recall": disparities["recall"]} | by_path).items():
            if disparity is None:
                _record_withheld(report, TOO_FEW_PATIENTS, f"gaps.{column}.{key}")


def _compare_rules(default: Estimate, other: Estimate) -> schema.RuleDifference:
    """Returns the `default` rule's severity minus the `other`'s, absolute and relative."""
    delta = subtract_estimates(other, default)
    value, draws = safe_divide(delta.value, other.value), safe_divide(delta.draws, other.draws)
    relative = Estimate(value=float(value), draws=draws, patient_count=delta.patient_count)
    return {
        **bootstrap.describe_difference(delta),
        "relative": to_number(relative.value),
        "relative_interval": relative.compute_interval(),
    }


def _add_calibration_lines(report: Report, lines: CalibrationLines) -> None:
    """Adds the AUROC, calibration slope and intercept to each label's row of "clinical"."""
    for index, (label, row) in enumerate(report["clinical"].items()):
        row["auroc"] = report["auroc"]["per_label"][label]
        row["calibration_slope"] = to_number(lines.slopes[index])
        row["calibration_intercept"] = to_number(lines.intercepts[index])
        if reason := lines.withheld.get(index):
            _record_withheld(report, reason, *(f"clinical.{label}.{key}" for key in _LINE_KEYS))


def _add_line_intervals(report: Report, lines: CalibrationLines, patients: np.ndarray) -> None:
    intervals = report["intervals"]
    for index, (label, row) in enumerate(intervals["clinical"].items()):
        row["auroc"] = intervals["auroc"]["per_label"][label]
        slope, intercept = lines.compute_intervals(index, patients)
        row["calibration_slope"], row["calibration_intercept"] = slope, intercept
        if index not in lines.withheld and not slope:
            paths = (f"intervals.clinical.{label}.{key}" for key in _LINE_KEYS)
            _record_withheld(report, TOO_FEW_PATIENTS, *paths)


def _record_withheld(report: Report, reason: str, *paths: str) -> None:
    report["withheld"].setdefault(reason, []).extend(paths)


def _describe_label_outcomes(
    labels: Sequence[str], outcome: Outcome, totals: Statistics
) -> dict[str, schema.LabelOutcome]:
    hits, decided, true = totals["hits"], totals["decided"], totals["true"]
    soe = safe_divide(outcome.label_distance, outcome.label_pairs)
    f1, recall = f_score(hits, decided, true), safe_divide(hits, true)
    return {
        label: {
            "severity": float(outcome.label_severity[index] / totals["examples"]),
            "soe": to_number(soe[index]),
            "f1": to_number(f1[index]),
            "recall": to_number(recall[index]),
            "misses": int(true[index] - hits[index]),
            "false_alarms": int(decided[index] - hits[index]),
        }
        for index, label in enumerate(labels)
    }


def strip_probability_metrics(report: Report) -> Report:
    """Returns `report` without the metrics that need probabilities, for hard-label predictions.

    AUROC, calibration and referral computed from 0 and 1 would look valid but be meaningless.
    """
    stripped = _nullify_probability_metrics(report)
    stripped |= {"curves": {}, "referral": {}, "notes": [*report["notes"], _HARD_LABELS_NOTE]}
    stripped["withheld"] = {}
    for reason, paths in report["withheld"].items():
        if retained := [path for path in paths if _PROBABILITY_METRICS.isdisjoint(path.split("."))]:
            stripped["withheld"][reason] = retained
    rule_metrics, labels = report["rules"][report["default_rule"]], report["labels"]
    if "accuracy" in rule_metrics and "kappa" not in rule_metrics and all(map(str.isdigit, labels)):
        stripped["notes"] += [_GRADES_NOTE] * (len(labels) > 2)
    return cast(Report, stripped)


def strip_comparison_metrics(comparison: Comparison, names: Sequence[str]) -> Comparison:
    """Sets the metrics that need probabilities to None for the models `names` and their pairs."""
    strip = _nullify_probability_metrics
    models = [strip(model) if model["name"] in names else model for model in comparison["models"]]
    pairs = [
        strip(pair) if {pair["first"], pair["second"]} & set(names) else pair
        for pair in comparison["pairs"]
    ]
    changes = {"models": models, "pairs": pairs, "notes": [*comparison["notes"], _HARD_LABELS_NOTE]}
    return cast(Comparison, strip(comparison) | changes)


def _nullify_probability_metrics(content: Any, is_null: bool = False) -> Any:
    if not isinstance(content, dict):
        return None if is_null else content
    return {
        key: _nullify_probability_metrics(value, is_null or key in _PROBABILITY_METRICS)
        for key, value in content.items()
        if not (is_null and key == "withheld")
    }
