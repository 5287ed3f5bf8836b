"""Classification metrics by rule, diagnostic accuracy by label, and the confusion matrix."""

import numpy as np

from sevjax.core import metrics
from sevjax.core.metrics import compute_curve_areas, macro_mean, safe_divide, sum_examples
from sevjax.metrics import bootstrap, intervals
from sevjax.metrics.bootstrap import MetricFn, Statistics, WeightedAreas, map_statistics
from sevjax.metrics.intervals import LabelPatientCounts, build_rate_estimator, count_patients
from sevjax.metrics.outcomes import PROBABILITIES, Evaluation
from sevjax.policy.rules import TOP_K

MAX_CLASSES, MAX_CLASSES_WITH_INTERVALS = 100, 20


class DiagnosticAccuracy:
    """Each label's prevalence, sensitivity, specificity, PPV and NPV under the default rule."""

    def __init__(self, evaluation: Evaluation) -> None:
        self._labels = evaluation.examples.hierarchy.labels
        true, decided = evaluation.is_true, evaluation.default_outcome.predicted_mask
        known = evaluation.examples.truth >= 0
        self._masks = {"known": known, "true": true, "decided": decided, "hits": true & decided}
        self.point_estimates = self._compute_metrics(map_statistics(sum_examples, self._masks))

    def _compute_metrics(self, totals: Statistics) -> Statistics:
        known, true, decided, hits = (totals[name].T for name in self._masks)
        true_negatives = known - true - decided + hits
        return self._index_by_label(
            prevalence=safe_divide(true, known),
            sensitivity=safe_divide(hits, true),
            specificity=safe_divide(true_negatives, known - true),
            ppv=safe_divide(hits, decided),
            npv=safe_divide(true_negatives, known - decided),
        )

    def _index_by_label(self, **columns: np.ndarray) -> Statistics:
        return {
            label: {name: values[index] for name, values in columns.items()}
            for index, label in enumerate(self._labels)
        }

    def build_metric_fn(self) -> MetricFn:
        return lambda weights: self._compute_metrics(bootstrap.sum_weighted(weights, self._masks))

    def build_estimators(self, patients: np.ndarray) -> Statistics:
        known, true, decided, _ = self._masks.values()
        counts = self._index_by_label(
            prevalence=count_patients(patients, known),
            sensitivity=count_patients(patients, true),
            specificity=count_patients(patients, known & ~true),
            ppv=count_patients(patients, decided),
            npv=count_patients(patients, known & ~decided),
        )
        return map_statistics(build_rate_estimator, counts)


class ConfusionMatrix:
    """The confusion matrix of the default rule, for single-label data.

    Attributes:
      counts: {true: {predicted: count}}; empty for multi-label data or above `MAX_CLASSES`.
      point_estimates: The row-normalized counts; empty above `MAX_CLASSES_WITH_INTERVALS`.
    """

    def __init__(self, evaluation: Evaluation) -> None:
        examples, self._true = evaluation.examples, evaluation.is_true
        self._labels = examples.hierarchy.labels
        self._decided = evaluation.default_outcome.predicted_mask
        self.counts: dict[str, dict[str, int]] = {}
        self.point_estimates: Statistics = {}
        if examples.multi_label or len(self._labels) > MAX_CLASSES:
            return
        counts = np.array([self._decided[rows].sum(axis=0) for rows in self._true.T])
        self.counts = map_statistics(int, self._index_by_class(counts))
        if len(self._labels) <= MAX_CLASSES_WITH_INTERVALS:
            rates = safe_divide(counts, sum_examples(self._true)[:, None])
            self.point_estimates = self._index_by_class(rates)

    def _index_by_class(self, matrix: np.ndarray) -> Statistics:
        rows = zip(self._labels, matrix, strict=True)
        return {true: dict(zip(self._labels, row, strict=True)) for true, row in rows}

    def build_metric_fn(self) -> MetricFn:
        def compute_rates(weights: np.ndarray) -> Statistics:
            by_class = ((self._decided[rows].T, weights[rows]) for rows in self._true.T)
            rates = [safe_divide(predicted @ w, w.sum(axis=0)) for predicted, w in by_class]
            return self._index_by_class(np.array(rates))

        return compute_rates if self.point_estimates else lambda _: {}

    def build_estimators(self, patients: np.ndarray) -> Statistics:
        if not self.point_estimates:
            return {}
        counts = count_patients(patients, self._true)
        matrix = counts[:, None].repeat(len(counts), axis=1)
        return map_statistics(build_rate_estimator, self._index_by_class(matrix))


class RuleMetrics:
    """The `MetricGroup` of the report's "auroc", "auprc" and "rules" sections.

    Attributes:
      totals: The sums of `_build_summands` over the original data.
    """

    def __init__(self, evaluation: Evaluation) -> None:
        self._evaluation, self._summands = evaluation, _build_summands(evaluation)
        truth = evaluation.examples.truth
        areas = map_statistics(lambda scores: compute_curve_areas(scores, truth), evaluation.scores)
        self.totals = map_statistics(sum_examples, self._summands)
        self.point_estimates = _compute_model_metrics(evaluation, self.totals, areas)

    def build_metric_fn(self) -> MetricFn:
        evaluation, truth = self._evaluation, self._evaluation.examples.truth
        area_fns = map_statistics(lambda scores: WeightedAreas(scores, truth), evaluation.scores)

        def compute_draws(weights: np.ndarray) -> Statistics:
            totals = bootstrap.sum_weighted(weights, self._summands)
            areas = {name: area_fn(weights) for name, area_fn in area_fns.items()}
            return _compute_model_metrics(evaluation, totals, areas)

        return compute_draws

    def build_estimators(self, patients: np.ndarray) -> Statistics:
        examples, outcomes, estimators = self._evaluation.examples, self._evaluation.outcomes, {}
        counts, labels = LabelPatientCounts(patients, examples.truth), examples.hierarchy.labels
        for name in "auroc", "auprc":
            per_label = dict(zip(labels, counts.build_label_estimators(name), strict=True))
            estimators[name] = {"macro": counts.build_macro_estimator(name), "per_label": per_label}
        rules = {rule: self._build_rule_estimators(rule, patients, counts) for rule in outcomes}
        return estimators | {"rules": rules}

    def _build_rule_estimators(
        self, rule: str, patients: np.ndarray, counts: LabelPatientCounts
    ) -> Statistics:
        evaluation, outcome = self._evaluation, self._evaluation.outcomes[rule]
        positive_count = count_patients(patients, evaluation.is_true.any(axis=1))
        predicted_count = count_patients(patients, outcome.predicted_mask.any(axis=1))
        error_count = count_patients(patients, outcome.per_example["severity"])
        confusion_count = count_patients(patients, outcome.per_example["soe"])
        macro = intervals.build_mean_estimator(counts.positives, counts.positives)
        rate = build_rate_estimator(positive_count)
        overrides = {
            **dict.fromkeys(["recall", "accuracy", "micro_f1", "micro_f2"], rate),
            **dict.fromkeys(["macro_f1", "macro_f2"], macro),
            **dict.fromkeys(["soe", "soe_std"], intervals.build_estimator(confusion_count)),
            **{name: counts.build_macro_estimator(name) for name in ("auroc", "auprc")},
            "precision": build_rate_estimator(predicted_count),
            "labels_per_example": intervals.build_estimator(predicted_count),
            "kappa": intervals.build_estimator(error_count, lower=-1, upper=1),
        }
        # The other metrics are mean costs, whose variance comes from the patients with an error.
        default = intervals.build_estimator(error_count)
        defaults = map_statistics(lambda _: default, self.point_estimates["rules"][rule])
        return {key: overrides.get(key, defaults[key]) for key in defaults}


def _build_summands(evaluation: Evaluation) -> Statistics:
    """Returns the arrays, [N] or [N, K], whose sums determine all but the ranking metrics."""
    rules = {
        rule: outcome.per_example
        | {
            "soe_squared": outcome.per_example["soe"] ** 2,
            "decided": outcome.predicted_mask,
            "hits": outcome.predicted_mask & evaluation.is_true,
        }
        for rule, outcome in evaluation.outcomes.items()
    }
    return {"examples": evaluation.is_scored, "true": evaluation.is_true, "rules": rules}


def _compute_model_metrics(
    evaluation: Evaluation, totals: Statistics, areas: Statistics
) -> Statistics:
    """Returns the report's "auroc", "auprc" and "rules" sections.

    `totals` holds the sums of `_build_summands`, and `areas` an array [2, ..., L] per score type.
    """
    labels, multi_label = evaluation.examples.hierarchy.labels, evaluation.examples.multi_label
    statistics: Statistics = {
        name: {
            "macro": macro_mean(values),
            "per_label": dict(zip(labels, np.moveaxis(values, -1, 0), strict=True)),
        }
        for name, values in zip(("auroc", "auprc"), areas[PROBABILITIES], strict=True)
    }
    rules = statistics["rules"] = {}
    for rule, outcome in evaluation.outcomes.items():
        rule_totals = totals | totals["rules"][rule]
        rules[rule] = _compute_rule_metrics(rule_totals, areas[outcome.ranked_by], multi_label)
    return statistics


def _compute_rule_metrics(totals: Statistics, areas: np.ndarray, multi_label: bool) -> Statistics:
    count = totals["examples"]

    def compute_mean(name: str) -> np.ndarray:
        return safe_divide(totals[name], count)

    by_label = totals["hits"], totals["decided"], totals["true"]
    hits, decided, true = (counts.sum(axis=-1) for counts in by_label)
    statistics: Statistics = {
        "severity": compute_mean("severity"),
        "soe": compute_mean("soe"),
        "soe_std": np.sqrt(np.maximum(compute_mean("soe_squared") - compute_mean("soe") ** 2, 0)),
    }
    for beta in 1, 2:
        scores = metrics.f_score(*by_label, beta)
        statistics[f"micro_f{beta}"] = metrics.f_score(hits, decided, true, beta)
        # As in scikit-learn, a label never true or predicted scores 0, but such a class is omitted.
        statistics[f"macro_f{beta}"] = macro_mean(np.nan_to_num(scores) if multi_label else scores)
    statistics["recall"] = safe_divide(hits, true)
    statistics["precision"] = safe_divide(hits, decided)
    statistics["labels_per_example"] = safe_divide(decided, count)
    statistics["auroc"], statistics["auprc"] = macro_mean(areas)
    if not multi_label:
        statistics["accuracy"] = safe_divide(hits, count)
        statistics["mistake_severity"] = safe_divide(totals["mistake"], count - hits)
        statistics["distance_at"] = {str(k): compute_mean(f"distance@{k}") for k in TOP_K}
    if "kappa_moments" in totals:
        moments = safe_divide(totals["kappa_moments"], count[..., None])
        statistics["kappa"] = metrics.kappa_from_moments(moments)
    return statistics
