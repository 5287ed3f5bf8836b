"""Calibration metrics: NLL, Brier score, expected calibration error, slope and intercept."""

import functools
from collections.abc import Iterator

import numpy as np

from sevjax.core.metrics import safe_divide
from sevjax.metrics import intervals
from sevjax.metrics.bootstrap import MetricFn, Statistics, map_statistics, sum_weighted, to_number
from sevjax.metrics.intervals import Estimate, build_estimator, count_patients
from sevjax.schemas import report as schema
from sevjax.schemas.examples import Examples
from sevjax.schemas.report import Interval, ReliabilityCurve

ECE_BIN_COUNT = 15
# Probabilities are clipped to this, because an error at exactly 0 or 1 has infinite NLL.
MIN_PROBABILITY = 1e-7
# A bin's calibration gap has a known sign if it exceeds this many standard errors.
_SIGNIFICANT_Z = 3
_CHUNK_ELEMENTS = 1 << 17

# Logits are binned for the fit, which changes a slope by less than 1e-4 with up to 128 labels.
_TABLE_ELEMENTS, _MIN_BINS, _MAX_BINS = 1 << 18, 256, 2048
_MAX_ITERATIONS, _MAX_STEP_SIZE = 100, 2.0


class CalibrationScores:
    """The NLL and Brier score, summed over each example's known labels, and the ECE.

    A forecast is each known label's probability for multi-label data, or the top-class probability
    for single-label data. All forecasts are pooled into the bins [k / 15, (k + 1) / 15), the last
    one closed, and ece = Σ_bins |Σ (outcome − forecast)| / forecast count (Naeini et al., 2015).
    """

    def __init__(self, examples: Examples) -> None:
        count, label_count = examples.truth.shape
        self._summands = {name: np.empty(count) for name in ("scored", "count", "nll", "brier")}
        self._summands["gaps"] = np.empty((count, ECE_BIN_COUNT), np.float32)
        self._bins = np.zeros((3, ECE_BIN_COUNT))
        step = max(_CHUNK_ELEMENTS // label_count, 256)
        for rows in (slice(start, start + step) for start in range(0, count, step)):
            self._accumulate_rows(examples, rows)
        totals = map_statistics(lambda array: array.sum(axis=0, dtype=np.float64), self._summands)
        self.point_estimates = _average_totals(totals)
        self._gaps = self.point_estimates["ece"]
        self.point_estimates["ece"] = np.abs(self._gaps).sum()

    def _accumulate_rows(self, examples: Examples, rows: slice) -> None:
        p, truth = examples.probabilities[rows], examples.truth[rows]
        is_known, is_true = truth >= 0, truth == 1
        if examples.multi_label:
            forecasts, outcomes, is_counted = p, is_true, is_known
            likelihood = np.where(is_true, p, 1 - p)
        else:
            p = p / np.maximum(p.sum(axis=1, keepdims=True), 1e-30)
            forecasts, is_counted = p.max(axis=1, keepdims=True), is_known[:, :1]
            likelihood = np.sum(p * is_true, axis=1, keepdims=True)
            # Tied top classes count fractionally, so the order of the columns has no effect.
            outcomes = (likelihood == forecasts) / np.sum(p == forecasts, axis=1, keepdims=True)
        bins = np.minimum((forecasts * ECE_BIN_COUNT).astype(np.intp), ECE_BIN_COUNT - 1)
        size = ECE_BIN_COUNT * len(p)
        indices = (bins + ECE_BIN_COUNT * np.arange(len(p))[:, None]).ravel("F")
        counts, predicted, observed = (
            np.bincount(indices, (values * is_counted).ravel("F"), size).reshape(-1, ECE_BIN_COUNT)
            for values in (1.0, forecasts, outcomes)
        )
        self._bins += [sums.sum(axis=0) for sums in (counts, predicted, observed)]
        nll = -np.log(np.maximum(likelihood, MIN_PROBABILITY))
        self._summands["scored"][rows] = is_counted.any(axis=1)
        self._summands["count"][rows] = is_counted.sum(axis=1)
        self._summands["nll"][rows] = np.sum(nll * is_counted, axis=1)
        self._summands["brier"][rows] = np.sum((p - is_true) ** 2 * is_known, axis=1)
        self._summands["gaps"][rows] = observed - predicted

    def build_metric_fn(self) -> MetricFn:
        """Returns the metric function. Its "ece" holds each bin's signed gap, for the interval."""
        return lambda weights: _average_totals(sum_weighted(weights, self._summands))

    def build_estimators(self, patients: np.ndarray) -> Statistics:
        count = float(count_patients(patients, self._summands["scored"]))
        ece = functools.partial(self._estimate_ece, patient_count=count)
        return {"nll": build_estimator(count), "brier": build_estimator(count), "ece": ece}

    def _estimate_ece(self, value: float, gap_draws: np.ndarray, patient_count: float) -> Estimate:
        """Returns the ECE's estimate, with an interval derived from the errors of the bins' gaps.

        Resampled ECEs are biased upward, because noise in a bin whose true gap is near 0 always
        adds to the absolute value. For a bin whose gap is not significant, the lower limit
        therefore assumes that its entire error inflates the ECE (Fang and Santos, 2019).
        """
        errors, (counts, predicted, _) = gap_draws - self._gaps, self._bins
        bootstrap_std = np.sqrt(np.nanmean(errors**2, axis=0))
        # A bin with identical outcomes barely varies in resamples, so binomial noise is the floor.
        binomial_variance = np.maximum(predicted - predicted**2 / np.maximum(counts, 1), 0)
        std = np.maximum(bootstrap_std, np.sqrt(binomial_variance) / counts.sum())
        normal = np.random.default_rng(0).standard_normal(errors.shape)
        errors = errors + normal * np.sqrt(std**2 - bootstrap_std**2)
        signed = np.where(self._gaps < 0, -errors, errors)
        excess = np.where(np.abs(self._gaps) > _SIGNIFICANT_Z * std, signed, np.abs(errors))
        draws, lower_draws = value - signed.sum(axis=1), value - excess.sum(axis=1)
        return Estimate(
            value=value,
            draws=draws,
            patient_count=patient_count,
            bounds=(0, 1),
            lower_draws=lower_draws,
        )

    def build_reliability_curve(self) -> ReliabilityCurve:
        """Returns each bin's forecast count, mean forecast and observed frequency."""
        counts, predicted, observed = self._bins
        return {
            "count": counts.astype(int).tolist(),
            "predicted": list(map(to_number, safe_divide(predicted, counts))),
            "observed": list(map(to_number, safe_divide(observed, counts))),
        }


def _average_totals(totals: Statistics) -> Statistics:
    return {
        "nll": safe_divide(totals["nll"], totals["scored"]),
        "brier": safe_divide(totals["brier"], totals["scored"]),
        "ece": safe_divide(totals["gaps"], totals["count"][..., None]),
    }


class CalibrationLines:
    """Each label's calibration slope and intercept (Cox, 1958), which TRIPOD requires.

    The slope is b in logit P(label) = a + b · logit p. The intercept is a with b fixed at 1, also
    called calibration-in-the-large. A calibrated model has slope 1 and intercept 0.

    Attributes:
      slopes: The slopes [L], NaN where withheld.
      intercepts: The intercepts [L], NaN where withheld.
      withheld: The reason that a label has no fit, by label index.
    """

    def __init__(self, probabilities: np.ndarray, truth: np.ndarray) -> None:
        self._columns = probabilities.T, truth.T
        label_count = truth.shape[1]
        self.withheld: dict[int, str] = {}
        self._offsets, self.slopes, self.intercepts = np.full((3, label_count), np.nan)
        bin_count = int(np.clip(_TABLE_ELEMENTS // label_count, _MIN_BINS, _MAX_BINS))
        if tables := list(self._bin_logits(min(bin_count, 8 * len(truth)))):
            fitted, logits, counts, positives, moments = map(np.array, zip(*tables, strict=True))
            self.intercepts[fitted] = _fit_intercepts(logits, counts, positives)
            lines = _fit_lines(logits, counts, positives, moments)
            self._offsets[fitted], self.slopes[fitted] = lines

    def _select_known(self, label: int) -> tuple[np.ndarray, np.ndarray, np.ndarray | slice]:
        """Returns the label's logits, outcomes and row indices, where its truth is known."""
        p, truth = (columns[label] for columns in self._columns)
        rows = slice(None) if truth.min() >= 0 else np.flatnonzero(truth >= 0)
        p = np.clip(p[rows], MIN_PROBABILITY, 1 - MIN_PROBABILITY)
        return np.log(p / (1 - p)), truth[rows] == 1, rows

    def _bin_logits(self, bins: int) -> Iterator[tuple[int, np.ndarray, np.ndarray, int, float]]:
        """Yields (label, mean logits [B], counts [B], positive count, sum of positive logits)."""
        for label, truth in enumerate(self._columns[1]):
            if min(np.count_nonzero(truth == 1), np.count_nonzero(truth == 0)) < schema.MIN_EVENTS:
                self.withheld[label] = schema.TOO_FEW_EVENTS
                continue
            x, y, _ = self._select_known(label)
            positives, negatives = x[y], x[~y]
            overlap = min(positives.max(), negatives.max()) - max(positives.min(), negatives.min())
            low, high = x.min(), x.max()
            if overlap <= 0 or (_are_hard_labels(positives) and _are_hard_labels(negatives)):
                self.withheld[label] = schema.NO_CALIBRATION_LINE
                continue
            indices = ((x - low) * ((bins - 0.5) / (high - low))).astype(np.intp)
            counts = np.bincount(indices, minlength=bins)
            means = np.bincount(indices, x, bins) / np.maximum(counts, 1)
            yield label, means, counts, len(positives), positives.sum()

    def compute_intervals(self, label: int, patients: np.ndarray) -> tuple[Interval, Interval]:
        """Returns the slope's and intercept's Wald intervals, with patient-clustered variance."""
        if label in self.withheld:
            return None, None
        x, y, rows = self._select_known(label)
        patients = patients[rows]
        minority_count = min(float(count_patients(patients, mask)) for mask in (y, ~y))
        if minority_count < schema.MIN_PATIENTS:
            return None, None

        def compute_interval(value: float, fitted: np.ndarray, feature: np.ndarray) -> Interval:
            information = np.sum(fitted * (1 - fitted) * feature**2)
            scores = np.bincount(patients, (y - fitted) * feature)
            variance = intervals.shrink_variance(
                scores @ scores / information**2, 1 / information, minority_count / 4
            )
            half_width = intervals.compute_student_quantile(minority_count) * np.sqrt(variance)
            return [float(value - half_width), float(value + half_width)]

        slope, intercept = self.slopes[label], self.intercepts[label]
        line = _sigmoid(self._offsets[label] + slope * x)
        centered = x - np.average(x, weights=line * (1 - line))
        shifted = _sigmoid(intercept + x)
        slope_interval = compute_interval(slope, line, centered)
        return slope_interval, compute_interval(intercept, shifted, 0 * x + 1)


def _are_hard_labels(logits: np.ndarray) -> bool:
    """Returns whether all probabilities are 0 or 1, so that a slope only reflects the clipping."""
    return bool(np.all(np.abs(logits) > -np.log(2 * MIN_PROBABILITY)))


def _sigmoid(logits: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-np.maximum(logits, -500)))


def _fit_intercepts(logits: np.ndarray, counts: np.ndarray, positives: np.ndarray) -> np.ndarray:
    """Returns the logit shifts [L] that equate expected and observed positives, for B bins."""
    shifts, step_limit = np.zeros(len(logits)), np.full(len(logits), _MAX_STEP_SIZE)
    step: np.ndarray = np.zeros(len(logits))
    for _ in range(_MAX_ITERATIONS):
        p = _sigmoid(logits + shifts[:, None])
        expected, variance = np.sum(counts * p, axis=1), np.sum(counts * p * (1 - p), axis=1)
        newton_step: np.ndarray = (positives - expected) / variance
        # Halving the step limit at each change of direction stops Newton's method from oscillating.
        is_reversed: np.ndarray = newton_step * step < 0
        step_limit[is_reversed] /= 2
        step = np.clip(newton_step, -step_limit, step_limit)
        shifts += step
        if np.abs(step).max() < 1e-6:
            break
    return shifts


def _fit_lines(
    logits: np.ndarray, counts: np.ndarray, positives: np.ndarray, moments: np.ndarray
) -> np.ndarray:
    """Returns (a, b) [2, L] by Newton's method from a constant fit. `moments` is Σ y · logit."""
    observed = np.stack([positives, moments], axis=1)

    def compute_fit(line: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        eta = line[:, :1] + line[:, 1:] * logits
        p = _sigmoid(eta)
        softplus = np.maximum(eta, 0) - np.log(np.maximum(p, 1 - p))
        return p, np.sum(counts * softplus, axis=1) - np.sum(observed * line, axis=1)

    powers = np.stack([counts, counts * logits, counts * logits**2], axis=1)
    line = np.stack([np.log(positives / (counts.sum(axis=1) - positives)), 0 * positives], axis=1)
    p, loss = compute_fit(line)
    for _ in range(_MAX_ITERATIONS):
        gradient = observed - (powers[:, :2] @ p[..., None])[..., 0]
        hessian = (powers @ (p * (1 - p))[..., None])[:, [[0, 1], [1, 2]], 0]
        step = (np.linalg.pinv(hessian) @ gradient[..., None])[..., 0]
        if np.sum(step * gradient, axis=1).max() < 1e-8:
            break
        while (is_worse := (trial := compute_fit(line + step))[1] > loss * (1 + 1e-9) + 1e-9).any():
            step[is_worse] /= 2
        line, (p, loss) = line + step, trial
    return line.T
