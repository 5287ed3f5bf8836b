"""Selective prediction: the errors that remain after referring the highest-risk examples."""

import itertools
from collections.abc import Sequence

import numpy as np

from sevjax.core.metrics import cumulative_sum, safe_divide
from sevjax.metrics import bootstrap
from sevjax.metrics.bootstrap import MetricFn, Statistics, map_statistics, to_number
from sevjax.metrics.intervals import build_estimator, count_patients, subtract_estimates
from sevjax.metrics.outcomes import Evaluation
from sevjax.schemas.report import DEFAULT_REFERRAL_KEY, DEFAULT_REFERRAL_RATE, ReferralCurves

DEFAULT_RANKING = "expected_severity"
_COARSE_BIN_COUNT = 256
_CURVE_RATES = tuple(step / 50 for step in range(51))


def get_referral_scores(evaluation: Evaluation) -> dict[str, np.ndarray]:
    """Returns each ranking's scores [N]. The highest is referred first, and "random" ties all."""
    examples = evaluation.examples
    scores = {name: evaluation.uncertainty_scores[name] for name in (DEFAULT_RANKING, "entropy")}
    if examples.epistemic is not None:
        scores["epistemic"] = examples.epistemic
    return scores | {"random": np.zeros(len(examples))}


class Referral:
    """The default rule's errors among the examples that are not referred.

    If a referral rate ends within a tie, each tied example is weighted by its probability of being
    selected, so row order has no effect. Examples without a known label are excluded. Only findings
    count, so pass an evaluation from `restrict_to_findings`.
    """

    def __init__(self, evaluation: Evaluation) -> None:
        outcome, true = evaluation.default_outcome, evaluation.is_true
        counts = (mask.sum(axis=1) for mask in (true, true & ~outcome.predicted_mask))
        summands = evaluation.is_scored, outcome.per_example["severity"], *counts
        self._summands = np.stack(summands, axis=1)
        self._ranks = {
            name: np.unique(-scores, return_inverse=True)[1]
            for name, scores in get_referral_scores(evaluation).items()
        }
        self._curves = self.compute_metrics(_CURVE_RATES)
        self.point_estimates = _select_rates(self._curves, _CURVE_RATES, [DEFAULT_REFERRAL_RATE])

    def compute_metrics(
        self, rates: Sequence[float], weights: np.ndarray | None = None
    ) -> Statistics:
        """Returns each ranking's metrics [S] at S referral `rates`; [R, S] given `weights`."""
        row_weights = np.ones((len(self._summands), 1)) if weights is None else weights
        summands, statistics = self._summands.astype(row_weights.dtype), {}
        for name, ranks in self._ranks.items():
            merged = _merge_outer_ranks(summands, ranks, rates, row_weights)
            cumulative = _accumulate_by_rank(summands, merged, row_weights)
            referred = np.stack([_interpolate_totals(cumulative, rate) for rate in rates], axis=-1)
            replicates = 0 if weights is None else slice(None)
            _, severity, positives, misses = referred[:, replicates]
            examples, all_severity, all_positives, all_misses = cumulative[-1][:, replicates, None]
            statistics[name] = {
                "severity_removed": safe_divide(severity, all_severity),
                "severity_remaining": safe_divide(all_severity - severity, examples),
                "positives_referred": safe_divide(positives, all_positives),
                "misses_left": all_misses - misses,
            }
        return statistics

    def build_metric_fn(self) -> MetricFn:
        rates = [DEFAULT_REFERRAL_RATE]
        return lambda weights: _select_rates(self.compute_metrics(rates, weights), rates, rates)

    def build_estimators(self, patients: np.ndarray) -> Statistics:
        _, error_count, positive_count, miss_count = count_patients(patients, self._summands)
        estimators = {
            "severity_removed": build_estimator(error_count, upper=1),
            "severity_remaining": build_estimator(error_count),
            "positives_referred": build_estimator(positive_count, upper=1),
            "misses_left": build_estimator(miss_count),
        }
        return {ranking: {DEFAULT_REFERRAL_KEY: estimators} for ranking in self._ranks}

    def build_table(self) -> Statistics:
        """Returns the report's "referral" section, at rates of 0.1 to 0.9."""
        rates = [step / 10 for step in range(1, 10)]
        return map_statistics(to_number, _select_rates(self._curves, _CURVE_RATES, rates))

    def build_curves(self) -> ReferralCurves:
        rankings = map_statistics(lambda curve: list(map(to_number, curve.round(5))), self._curves)
        return {"share": list(_CURVE_RATES), "rankings": rankings}


def compare_rankings(estimates: Statistics) -> Statistics:
    """Returns the default ranking's gain in "severity_removed" over each other ranking."""
    key = DEFAULT_REFERRAL_KEY
    removed = {name: by_rate[key]["severity_removed"] for name, by_rate in estimates.items()}
    default = removed.pop(DEFAULT_RANKING)
    return {name: subtract_estimates(other, default) for name, other in removed.items()}


def _select_rates(curves: Statistics, grid: Sequence[float], rates: Sequence[float]) -> Statistics:
    """Returns {ranking: {rate: metrics}} at `rates`, from `curves` evaluated on `grid`."""
    table: Statistics = {ranking: {} for ranking in curves}
    for (ranking, metrics), rate in itertools.product(curves.items(), rates):
        table[ranking][str(rate)] = {name: metrics[name][..., grid.index(rate)] for name in metrics}
    return table


def _accumulate_by_rank(summands: np.ndarray, ranks: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Returns the cumulative sums [G + 1, K, R] over G ranks of `summands` [N, K], from zero."""
    width = summands.shape[1]
    bins = (ranks[:, None] + 1) * width + np.arange(width)
    size = (ranks.max() + 2) * width
    if weights.shape[1] == 1:
        sums = np.bincount(bins.ravel(), (summands * weights).ravel(), size)
    else:
        sums = bootstrap.build_binning_matrix(summands, bins, size) @ weights
    return cumulative_sum(sums.reshape(-1, width, weights.shape[1]).astype(np.float64))


def _merge_outer_ranks(
    summands: np.ndarray, ranks: np.ndarray, rates: Sequence[float], weights: np.ndarray
) -> np.ndarray:
    """Merges the ranks that all resamples refer, and those that none does. No metric changes."""
    bin_width = ranks.max() // _COARSE_BIN_COUNT + 1
    examples = _accumulate_by_rank(summands[:, :1], ranks // bin_width, weights)[:, 0]
    first = np.sum(examples[1:] < min(rates) * examples[-1], axis=0).min() * bin_width
    stop = np.sum(examples <= max(rates) * examples[-1], axis=0).max() * bin_width
    return np.clip(ranks, first - 1, stop) - (first - 1)


def _interpolate_totals(cumulative: np.ndarray, rate: float) -> np.ndarray:
    """Returns the sums [K, R] at which the example count, column 0, reaches `rate` of its total."""
    examples, columns = cumulative[:, 0], np.arange(cumulative.shape[2])
    target = rate * examples[-1]
    rank = np.sum(examples[1:] < target, axis=0)
    before, after = (cumulative[index, :, columns].T for index in (rank, rank + 1))
    return before + (after - before) * (target - before[0]) / np.maximum(after[0] - before[0], 1)
