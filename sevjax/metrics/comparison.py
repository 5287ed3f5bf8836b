"""Paired comparisons of models, and reports pooled over cross-validation folds."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from statistics import NormalDist
from typing import Any, cast

import numpy as np
import pandas as pd

from sevjax.metrics import bootstrap
from sevjax.metrics.bootstrap import MetricGroup, Statistics, map_statistics, to_number
from sevjax.metrics.intervals import CONFIDENCE_LEVEL, Estimate, subtract_estimates
from sevjax.metrics.outcomes import Evaluation, Outcome
from sevjax.metrics.report import ModelMetrics, describe_task
from sevjax.metrics.subgroups import SubgroupAnalysis, describe_disparities
from sevjax.policy.rules import Decisions
from sevjax.schemas.comparison import Comparison, PairedMetric
from sevjax.schemas.examples import get_patient_indices
from sevjax.schemas.report import Interval

# The key, next to "rules", of the metrics under each model's own default rule.
OWN_RULE = "own_rule"


def build_comparison(models: Mapping[str, Evaluation], replicates: int, seed: int) -> Comparison:
    """Compares every pair of `models`, with confidence intervals for second minus first.

    All models use the same resamples. For each metric, the pairs' intervals hold simultaneously.
    """
    first = next(iter(models.values()))
    resampling = bootstrap.describe_resampling(first.examples, replicates, seed)
    estimates = {name: estimate_model(model, replicates, seed) for name, model in models.items()}
    pair_count, pairs = math.comb(len(models), 2), []
    for (first_name, left), (second_name, right) in itertools.combinations(estimates.items(), 2):
        differences = _diff_trees(left, right, pair_count, _are_identical(left, right))
        pairs.append({"first": first_name, "second": second_name} | differences)
    notes = [note for model in models.values() for note in model.examples.notes]
    comparison = {
        **describe_task(first),
        "intervals": resampling,
        "notes": list(dict.fromkeys(notes)),
        "models": [
            {"name": name, "default_rule": models[name].default_rule}
            | map_statistics(lambda metric: to_number(metric.value), metrics)
            | ({"gaps": describe_disparities(metrics["groups"])} if "groups" in metrics else {})
            for name, metrics in estimates.items()
        ],
        "pairs": pairs,
        **(differences if pair_count == 1 else {}),
    }
    return cast(Comparison, comparison)


def apply_bonferroni(interval: Interval, value: float, comparisons: int) -> Interval:
    """Widens `interval` around `value` so that `comparisons` intervals hold simultaneously.

    Half-widths are scaled by the ratio of the normal quantiles. Bootstrap percentiles would be too
    noisy: with ten models, only one in 1,800 resamples lies beyond the corrected quantile.

    >>> [round(end, 2) for end in apply_bonferroni([-1.96, 1.96], 0.0, comparisons=10)]
    [-2.81, 2.81]
    """
    if interval is None or comparisons == 1:
        return interval
    tail, quantile = (1 - CONFIDENCE_LEVEL) / 2, NormalDist().inv_cdf
    scale = quantile(tail / comparisons) / quantile(tail)
    center = min(max(value, interval[0]), interval[1])
    return [center + scale * (end - center) for end in interval]


def estimate_model(model: Evaluation, replicates: int, seed: int) -> Statistics:
    """Returns the model's metrics as `Estimate`s. Equal ids and `seed` give equal resamples."""
    model_metrics = ModelMetrics(model)
    groups: dict[str, MetricGroup] = {"model": model_metrics}
    if model.examples.group_by:
        groups["groups"] = SubgroupAnalysis(model_metrics.findings, model.examples.group_by)
    patients = get_patient_indices(model.examples)
    estimates = bootstrap.bootstrap_estimates(patients, groups, replicates, seed)
    metrics = estimates.pop("model") | estimates
    return metrics | {OWN_RULE: metrics["rules"][model.default_rule]}


def _are_identical(first: Statistics, second: Statistics) -> bool:
    """Returns whether two models are identical, judged by their calibration and severity."""
    pairs = list(zip(first["calibration"].values(), second["calibration"].values(), strict=True))
    pairs.append((first[OWN_RULE]["severity"], second[OWN_RULE]["severity"]))
    return all(abs(right.value - left.value) < 1e-7 for left, right in pairs)


def _diff_trees(first: Any, second: Any, comparisons: int, is_identical: bool) -> Any:
    """Pairs the metrics that both models have. One may lack a rule or a referral ranking."""
    if not isinstance(first, dict):
        return _describe_pair(first, second, comparisons, is_identical)
    keys = [key for key in first if key in second]
    return {key: _diff_trees(first[key], second[key], comparisons, is_identical) for key in keys}


def _describe_pair(
    first: Estimate, second: Estimate, comparisons: int, is_identical: bool
) -> PairedMetric:
    delta = subtract_estimates(first, second)
    paired: PairedMetric = {
        "first": to_number(first.value),
        "second": to_number(second.value),
        "difference": to_number(delta.value),
        "interval": apply_bonferroni(delta.compute_interval(), delta.value, comparisons),
    }
    if is_identical and abs(delta.value) < 1e-7:
        paired["interval"] = [0.0, 0.0]
    elif delta.withheld_reason:
        paired["withheld"] = delta.withheld_reason
    return paired


def build_pooled_report(
    seeds: Sequence[Sequence[Evaluation]], replicates: int = bootstrap.DEFAULT_REPLICATES
) -> dict[str, Any]:
    """Returns each metric on the pooled folds, averaged over seeds, with confidence intervals.

    A resample draws each patient once for all seeds, so extra seeds do not count as extra patients.

    Args:
      seeds: For each seed, each fold's evaluation under its own policy. All seeds have the same
        examples in the same order.
      replicates: The number of bootstrap resamples.

    Returns:
      The task fields, metrics and "intervals" of a report, under the same keys.
    """
    pooled = [_concatenate_folds(folds) for folds in seeds]
    examples, mean = pooled[0].examples, _MeanOverSeeds(list(map(ModelMetrics, pooled)))
    resampling = bootstrap.describe_resampling(examples, replicates, seed=0)
    patients = get_patient_indices(examples)
    estimates = bootstrap.bootstrap_estimates(patients, {"mean": mean}, replicates, seed=0)["mean"]
    positives = pooled[0].is_true.sum(axis=0).tolist()
    return {
        **describe_task(pooled[0]),
        "positives": dict(zip(examples.hierarchy.labels, positives, strict=True)),
        **map_statistics(to_number, mean.point_estimates),
        "intervals": {**resampling, **bootstrap.compute_intervals(estimates)},
    }


class _MeanOverSeeds:
    """The `MetricGroup` that averages several groups computed on the same examples."""

    def __init__(self, groups: Sequence[MetricGroup]) -> None:
        self._groups = groups
        self.point_estimates = _average_trees([group.point_estimates for group in groups])

    def build_metric_fn(self) -> bootstrap.MetricFn:
        metric_fns = [group.build_metric_fn() for group in self._groups]
        return lambda weights: _average_trees([metric_fn(weights) for metric_fn in metric_fns])

    def build_estimators(self, patients: np.ndarray) -> Statistics:
        """Returns the first seed's estimators, because repeating patients adds no information."""
        return self._groups[0].build_estimators(patients)


def _average_trees(statistics: Sequence[Statistics]) -> Statistics:
    return map_statistics(lambda *values: np.mean(values, axis=0), *statistics)


def _concatenate_folds(folds: Sequence[Evaluation]) -> Evaluation:
    """Concatenates the folds' examples, each with the decisions of its own fold's policy.

    The result holds the first fold's policy only for its costs. Do not make decisions with it.
    """
    first, examples = folds[0], [fold.examples for fold in folds]
    decision_fields = zip(*(fold.decisions for fold in folds), strict=True)
    pooled_examples = dataclasses.replace(
        first.examples,
        ids=_concatenate_values(item.ids for item in examples),
        patient_ids=_concatenate_values(item.patient_ids for item in examples),
        probabilities=_concatenate_values(item.probabilities for item in examples),
        truth=_concatenate_values(item.truth for item in examples),
        node_marginals=_concatenate_values(item.node_marginals for item in examples),
        metadata=_concatenate_values(item.metadata for item in examples),
        epistemic=_concatenate_values(item.epistemic for item in examples),
    )
    return dataclasses.replace(
        first,
        examples=pooled_examples,
        marginals=_concatenate_values(fold.marginals for fold in folds),
        scores=_concatenate_values(fold.scores for fold in folds),
        outcomes=map_statistics(_concatenate_outcomes, *(fold.outcomes for fold in folds)),
        decisions=Decisions(*map(_concatenate_values, decision_fields)),
        uncertainty_scores=_concatenate_values(fold.uncertainty_scores for fold in folds),
    )


def _concatenate_outcomes(*outcomes: Outcome) -> Outcome:
    return Outcome(
        predicted_mask=_concatenate_values(outcome.predicted_mask for outcome in outcomes),
        ranked_by=outcomes[0].ranked_by,
        per_example=_concatenate_values(outcome.per_example for outcome in outcomes),
        label_severity=np.sum([outcome.label_severity for outcome in outcomes], axis=0),
        label_distance=np.sum([outcome.label_distance for outcome in outcomes], axis=0),
        label_pairs=np.sum([outcome.label_pairs for outcome in outcomes], axis=0),
    )


def _concatenate_values(values: Iterable[Any]) -> Any:
    """Concatenates arrays, tables or dicts of them. Returns None if any of `values` is None."""
    parts = list(values)
    if any(part is None for part in parts):
        return None
    if isinstance(parts[0], dict):
        return {key: _concatenate_values(part[key] for part in parts) for key in parts[0]}
    if isinstance(parts[0], pd.Series | pd.DataFrame):
        return pd.concat(parts, ignore_index=True)
    return np.concatenate(parts)
