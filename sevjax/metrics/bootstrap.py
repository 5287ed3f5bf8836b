"""The cluster bootstrap by patient, and the `Estimate`s that it produces.

A resample is represented as a vector of example weights, so scores are sorted only once.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

import jax
import numpy as np
import threadpoolctl

from sevjax.core import metrics
from sevjax.core.parallel import count_usable_cores, map_in_threads
from sevjax.errors import InputError
from sevjax.metrics import intervals
from sevjax.metrics.intervals import CONFIDENCE_LEVEL, Estimate, Estimator, count_patients
from sevjax.schemas.examples import Examples, get_patient_indices
from sevjax.schemas.report import Difference, Interval, Rate, Resampling

if TYPE_CHECKING:
    import scipy.sparse


DEFAULT_REPLICATES = 1000
MIN_REPLICATES, MAX_REPLICATES = 20, 100_000
_BLOCK_ELEMENTS = 1 << 21
_BATCH_ROWS = 2048
# Each thread holds blocks of weights that take at least 200 bytes per example.
_MAX_THREADS = 4

Statistics = dict[str, Any]
"""Nested dicts of arrays. The arrays have a leading axis R if there is one value per resample."""
MetricFn = Callable[[np.ndarray], Statistics]
"""Maps resampling weights [N, R] to statistics that each have a leading axis R."""


def map_statistics(function: Callable[..., Any], first: Any, *others: Any) -> Any:
    """Applies `jax.tree.map` semantics to nested dicts, preserving key order for display."""
    if isinstance(first, dict):
        columns = ((key, [tree[key] for tree in (first, *others)]) for key in first)
        return {key: map_statistics(function, *values) for key, values in columns}
    return function(first, *others)


def to_number(value: Any) -> float | None:
    """Returns `value` as a float for strict JSON, or None if it is not finite."""
    return float(value) if np.isfinite(value) else None


def describe_resampling(examples: Examples, replicates: int, seed: int) -> Resampling:
    """Returns the report's bootstrap settings. Raises InputError if they are invalid."""
    if not MIN_REPLICATES <= replicates <= MAX_REPLICATES or seed < 0:
        raise InputError(
            f"`bootstrap` (--bootstrap) must be {MIN_REPLICATES} to {MAX_REPLICATES:,} replicates, "
            f"and `seed` (--seed) at least 0; got {replicates} and {seed}."
        )
    if examples.patient_ids is None and examples.patient_column_error:
        raise InputError(examples.patient_column_error)
    unit, unit_count = "example", len(examples)
    if examples.patient_ids is not None:
        unit, unit_count = "patient", int(get_patient_indices(examples).max()) + 1
    return {
        "level": CONFIDENCE_LEVEL,
        "replicates": replicates,
        "seed": seed,
        "resampled_by": unit,
        "units": unit_count,
    }


def generate_resampling_weights(
    patients: np.ndarray, replicates: int, seed: int
) -> Iterator[np.ndarray]:
    """Yields float32 blocks [N, R] of each example's multiplicity in each replicate."""
    rng, count = np.random.default_rng(seed), patients.max() + 1
    block_size = max(_BLOCK_ELEMENTS // len(patients), 50)
    for start in range(0, replicates, block_size):
        counts = np.empty((min(block_size, replicates - start), count), np.float32)
        for row in counts:
            row[:] = np.bincount(rng.integers(count, size=count), minlength=count)
        yield np.ascontiguousarray(counts.T).take(patients, axis=0)


def sum_weighted(weights: np.ndarray, arrays: Statistics) -> Statistics:
    """Returns the sums [R, ...] of `arrays` [N, ...] under `weights` [N, R], by batched matmul."""
    leaves, structure = jax.tree.flatten(arrays)
    ends = np.cumsum([leaf[0].size for leaf in leaves])
    total = np.zeros((ends[-1], weights.shape[1]))
    for start in range(0, len(weights), _BATCH_ROWS):
        rows = slice(start, start + _BATCH_ROWS)
        total += np.vstack([leaf[rows].T for leaf in leaves], dtype=np.float32) @ weights[rows]
    pairs = zip(np.split(total, ends[:-1]), leaves, strict=True)
    totals = [sums.T.reshape(-1, *leaf.shape[1:]) for sums, leaf in pairs]
    return jax.tree.unflatten(structure, totals)


class WeightedAreas:
    """Computes the AUROC and AUPRC of scores [N, L] under arbitrary example weights.

    For each label, examples are binned once by their position among the distinct positive scores.
    The counts of a resample are then one sparse matrix product.
    """

    def __init__(self, scores: np.ndarray, truth: np.ndarray) -> None:
        self._binning_matrices = []
        ones = np.ones((len(truth), 1), np.float32)
        for values, labels in zip(scores.T, truth.T, strict=True):
            thresholds = np.unique(values[labels == 1])
            index = np.searchsorted(thresholds, values)
            is_tied = np.append(thresholds, np.float32(np.nan))[index] == values
            # Four blocks of bins: negatives just below a threshold (or above all), negatives tied
            # with it, positives tied with it, and a last bin for unknown labels.
            bins = index + (len(thresholds) + 1) * (is_tied.astype(int) + (labels == 1))
            size = 3 * (len(thresholds) + 1)
            bins = np.where(labels < 0, size - 1, bins)[:, None]
            self._binning_matrices.append(build_binning_matrix(ones, bins, size))

    def __call__(self, weights: np.ndarray) -> np.ndarray:
        """Returns the AUROC and AUPRC, stacked as [2, R, L], under `weights` [N, R]."""
        areas = []
        for matrix in self._binning_matrices:
            between, tied, positives = (matrix @ weights).reshape(3, -1, weights.shape[1])
            cumulative = metrics.cumulative_sum(between + tied)
            below = cumulative[:-1] - tied[:-1]
            counts = positives[:-1], below, tied[:-1], cumulative[-1]
            areas.append(metrics.compute_areas_from_counts(*counts))
        return np.stack(areas, axis=-1)


def build_binning_matrix(
    values: np.ndarray, bins: np.ndarray, size: int
) -> "scipy.sparse.csc_array":
    """Returns the matrix [size, N] that adds each row of `values` [N, K] to its `bins` [N, K]."""
    import scipy.sparse  # Deferred, because a report without intervals does not need it.

    column_starts = np.arange(0, bins.size + 1, bins.shape[1], dtype=np.int32)
    csc_arrays = values.ravel(), bins.astype(np.int32).ravel(), column_starts
    return scipy.sparse.csc_array(csc_arrays, (size, len(bins)))


@functools.cache
def _get_threadpool_controller() -> threadpoolctl.ThreadpoolController:
    """Cached, because scanning the loaded libraries is slower than resampling a small table."""
    return threadpoolctl.ThreadpoolController()


def _run_bootstrap(
    patients: np.ndarray, metric_fns: Sequence[MetricFn], replicates: int, seed: int
) -> list[Statistics]:
    """Returns each function's statistics for all replicates, given patient codes [N] from 0."""
    weights = generate_resampling_weights(patients, replicates, seed)
    threads = min(count_usable_cores(), _MAX_THREADS)
    with _get_threadpool_controller().limit(limits=1, user_api="blas"):
        blocks = list(map_in_threads(lambda w: [fn(w) for fn in metric_fns], weights, threads))
    by_metric = zip(*blocks, strict=True)
    return [map_statistics(lambda *draws: np.concatenate(draws), *chunks) for chunks in by_metric]


def compute_percentile_interval(draws: np.ndarray) -> Interval:
    """Returns the plain percentile interval of `draws`, which suits thousands of patients."""
    finite = draws[np.isfinite(draws)]
    tails = (1 - CONFIDENCE_LEVEL) / 2, (1 + CONFIDENCE_LEVEL) / 2
    return np.quantile(finite, tails).tolist() if len(finite) else None


class MetricGroup(Protocol):
    """Related metrics of one model. All three members produce nested dicts with the same keys."""

    @property
    def point_estimates(self) -> Statistics:
        """The metrics on the original data."""

    def build_metric_fn(self) -> MetricFn:
        """Returns the function that computes the metrics on resamples."""

    def build_estimators(self, patients: np.ndarray) -> Statistics:
        """Returns each metric's `Estimator`, given the examples' patient codes [N]."""


def bootstrap_estimates(
    patients: np.ndarray, groups: Mapping[str, MetricGroup], replicates: int, seed: int
) -> dict[str, Statistics]:
    """Returns each group's metrics as `Estimate`s, given `patients` from `get_patient_indices`."""
    metric_fns = [group.build_metric_fn() for group in groups.values()]
    results = _run_bootstrap(patients, metric_fns, replicates, seed)
    return {
        name: map_statistics(
            _run_estimator, group.build_estimators(patients), group.point_estimates, draws
        )
        for (name, group), draws in zip(groups.items(), results, strict=True)
    }


def _run_estimator(estimator: Estimator, value: float, draws: np.ndarray) -> Estimate:
    return estimator(float(value), draws)


def estimate_auroc(scores: np.ndarray, is_positive: np.ndarray, patients: np.ndarray) -> Estimate:
    """Returns the AUROC of `scores` [N], bootstrapped by the patient codes `patients` [N]."""
    columns = scores[:, None], is_positive[:, None].astype(np.int8)
    areas = WeightedAreas(*columns)
    metric_fns = [lambda weights: {"auroc": areas(weights)[0, :, 0]}]
    (draws,) = _run_bootstrap(patients, metric_fns, DEFAULT_REPLICATES, seed=0)
    counts = intervals.LabelPatientCounts(patients, columns[1])
    (estimator,) = counts.build_label_estimators("auroc")
    return _run_estimator(estimator, metrics.compute_curve_areas(*columns)[0, 0], draws["auroc"])


def compute_intervals(estimates: Statistics) -> Any:
    """Returns the nested dicts `estimates` with each `Estimate` replaced by its interval."""
    return map_statistics(lambda estimate: estimate.compute_interval(), estimates)


def describe_difference(delta: Estimate) -> Difference:
    return {"difference": to_number(delta.value), "interval": delta.compute_interval()}


def list_withheld_intervals(estimates: Statistics, prefix: str = "") -> dict[str, list[str]]:
    """Returns the dotted key paths of the `estimates` that have no interval, by reason."""
    paths_by_reason: dict[str, list[str]] = {}
    for key, value in estimates.items():
        if isinstance(value, dict):
            for reason, paths in list_withheld_intervals(value, f"{prefix}{key}.").items():
                paths_by_reason.setdefault(reason, []).extend(paths)
        elif reason := value.withheld_reason:
            paths_by_reason.setdefault(reason, []).append(prefix + key)
    return paths_by_reason


def describe_rates(
    events: Mapping[str, tuple[np.ndarray, np.ndarray]], patients: np.ndarray
) -> dict[str, Rate]:
    """Returns the count, rate and interval of each event.

    Args:
      events: By name, two masks [N]: where the event occurs, and the examples in its denominator.
      patients: The patient codes [N], from 0.
    """
    masks = {name: np.stack([hit & base, base], axis=1) for name, (hit, base) in events.items()}
    metric_fn = functools.partial(sum_weighted, arrays=masks)
    (draws,) = _run_bootstrap(patients, [metric_fn], DEFAULT_REPLICATES, seed=0)
    rates: dict[str, Rate] = {}
    for name, mask in masks.items():
        count, size = mask.sum(axis=0).tolist()
        estimator = intervals.build_rate_estimator(count_patients(patients, mask[:, 1]))
        rate_draws = metrics.safe_divide(*draws[name].T)
        rate = estimator(float(metrics.safe_divide(count, size)), rate_draws)
        value, interval = to_number(rate.value), rate.compute_interval()
        rates[name] = {"count": count, "of": size, "share": value, "interval": interval}
    return rates
