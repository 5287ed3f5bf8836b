"""Bootstrap confidence intervals that keep their nominal coverage with few patients.

Plain percentile intervals undercover in small samples: four positives that outrank all negatives
give an AUROC of 1 in every resample. `benchmarks/coverage.py` measures each method's coverage.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from sevjax.schemas.report import MIN_PATIENTS, NO_VARIATION, TOO_FEW_PATIENTS, Interval

CONFIDENCE_LEVEL = 0.95
# At this event count, the bootstrap variance and the conservative variance have equal weight.
_PRIOR_EVENT_COUNT = 3
# Resamples are computed in float32, so a constant statistic varies by about this much.
_FLOAT32_TOLERANCE = 1e-5
# Two models may disagree on about this many patients per sample even if none is observed.
_UNOBSERVED_DISAGREEMENTS = 3


@dataclasses.dataclass(frozen=True)
class Estimate:
    """A statistic and its bootstrap draws. Its interval is the expanded percentile interval.

    Attributes:
      value: The value on the original data, or NaN if it is undefined.
      draws: The value in each resample [R].
      patient_count: The number of patients that drive its variance, such as those with an error.
      bounds: The smallest and largest possible values.
      lower_draws: Separate draws [R] for the lower limit, if noise biases the statistic upward.
      margin: Added in quadrature to each half-width, for uncertainty that resampling cannot reveal.
    """

    value: float
    draws: np.ndarray
    patient_count: float
    bounds: tuple[float, float] = (-math.inf, math.inf)
    lower_draws: np.ndarray | None = None
    margin: float = 0.0

    @functools.cached_property
    def finite_draws(self) -> np.ndarray:
        return self.draws[np.isfinite(self.draws)]

    @property
    def withheld_reason(self) -> str | None:
        """The reason that a defined statistic has no interval, or None if it has one."""
        if not math.isfinite(self.value):
            return None
        if self.patient_count < MIN_PATIENTS or not len(self.finite_draws):
            return TOO_FEW_PATIENTS
        is_constant = np.ptp(self.finite_draws) <= _FLOAT32_TOLERANCE * max(abs(self.value), 1)
        return NO_VARIATION if is_constant and not self.margin else None

    def compute_interval(self, level: float = CONFIDENCE_LEVEL) -> Interval:
        if not math.isfinite(self.value) or self.withheld_reason:
            return None
        tail, expansion = (1 - level) / 2, _compute_expansion(self.patient_count, level)
        low, high = np.quantile(self.finite_draws, [tail, 1 - tail])
        if self.lower_draws is not None:
            low = np.nanquantile(self.lower_draws, tail)
        half_widths = expansion * np.maximum([self.value - low, high - self.value], 0)
        below, above = np.hypot(half_widths, self.margin * expansion)
        lower, upper = self.bounds
        return [float(max(self.value - below, lower)), float(min(self.value + above, upper))]


@dataclasses.dataclass(frozen=True)
class Proportion(Estimate):
    """A statistic in [0, 1], such as a sensitivity or an AUROC.

    Its interval is the Clopper-Pearson interval at the effective sample size implied by the
    bootstrap variance (Korn and Graubard, 1998). With few events, that size shrinks to `trials`.

    Attributes:
      trials: A conservative number of independent trials. The default is one per patient.
    """

    trials: float | None = None

    @property
    def withheld_reason(self) -> str | None:
        return None

    @functools.cached_property
    def effective_trials(self) -> float:
        variance = self.value * (1 - self.value)
        conservative = 1 / (self.trials or self.patient_count)
        if variance <= _FLOAT32_TOLERANCE or len(self.finite_draws) < 2:
            return 1 / conservative
        measured = self.finite_draws.var(ddof=1) / variance
        return 1 / shrink_variance(measured, conservative, events=self.patient_count * variance)

    def compute_interval(self, level: float = CONFIDENCE_LEVEL) -> Interval:
        from scipy.special import betaincinv

        if not (math.isfinite(self.value) and self.patient_count):
            return None
        hits, tail = self.value * self.effective_trials, (1 - level) / 2
        misses = self.effective_trials - hits
        return [
            float(betaincinv(hits, misses + 1, tail)) if hits > 0 else 0.0,
            float(betaincinv(hits + 1, misses, 1 - tail)) if misses > 0 else 1.0,
        ]


def shrink_variance(measured: float, conservative: float, events: float) -> float:
    """Raises the `measured` variance toward `conservative`, by more when `events` is small."""
    weight = events / (events + _PRIOR_EVENT_COUNT)
    return max(measured, weight * measured + (1 - weight) * conservative)


def compute_student_quantile(patient_count: float, level: float = CONFIDENCE_LEVEL) -> float:
    """Returns an interval's half-width in standard errors, for `patient_count` clusters."""
    from scipy.special import stdtrit

    degrees = patient_count - 1
    return float(stdtrit(degrees, (1 + level) / 2)) * math.sqrt(patient_count / degrees)


def _compute_expansion(patient_count: float, level: float) -> float:
    """Returns the percentile interval's expansion factor (Hesterberg, 2015): 1.6 for 5 patients."""
    from scipy.special import ndtri

    return compute_student_quantile(patient_count, level) / float(ndtri((1 + level) / 2))


def subtract_estimates(first: Estimate, second: Estimate) -> Estimate:
    """Returns the paired estimate of `second` minus `first`, which must share their resamples."""
    first_lower = first.draws if first.lower_draws is None else first.lower_draws
    second_lower = second.draws if second.lower_draws is None else second.lower_draws
    is_biased = first.lower_draws is not None or second.lower_draws is not None
    patient_count = min(first.patient_count, second.patient_count)
    # Paired proportions differ only by their few discordant pairs (Agresti and Min, 2005).
    is_binomial = isinstance(first, Proportion) and first.trials is None
    return Estimate(
        value=second.value - first.value,
        draws=second.draws - first_lower,
        patient_count=patient_count,
        lower_draws=second_lower - first.draws if is_biased else None,
        margin=_UNOBSERVED_DISAGREEMENTS / max(patient_count, 1) if is_binomial else 0.0,
    )


def compute_difference_bounds(
    proportions: Sequence[Proportion],
    level: float = CONFIDENCE_LEVEL,
    scales: Sequence[float] | None = None,
) -> np.ndarray:
    """Returns the lower confidence limits [S, S] of scaled proportion i minus scaled proportion j.

    The upper limit of i − j is minus the lower limit of j − i. Each combines the two proportions'
    intervals with their bootstrap correlation (Newcombe, 1998).
    """
    scale = np.ones(len(proportions)) if scales is None else np.array(scales)
    values = scale * [item.value for item in proportions]
    limits = [item.compute_interval(level) or [0.0, 1.0] for item in proportions]
    lows, highs = scale * np.transpose(limits)
    errors = np.nan_to_num(np.array([item.draws - item.value for item in proportions]))
    errors -= errors.mean(axis=1, keepdims=True)
    errors /= np.maximum(np.linalg.norm(errors, axis=1, keepdims=True), 1e-30)
    below, above = (values - lows)[:, None], highs - values
    squared = below**2 + above**2 - 2 * (errors @ errors.T) * below * above
    return values[:, None] - values - np.sqrt(np.maximum(squared, 0))


Estimator = Callable[[float, np.ndarray], Estimate]
"""Maps a statistic's value and its bootstrap draws to an `Estimate`."""


def count_patients(patients: np.ndarray, values: ArrayLike) -> np.ndarray:
    """Counts the patient codes with a nonzero entry in `values` [N], or by column of [N, L]."""
    values = np.asarray(values)
    if values.ndim > 1:
        return np.array([count_patients(patients, column) for column in values.T])
    return np.asarray(np.count_nonzero(np.bincount(patients[values != 0])))


def build_estimator(
    count: np.ndarray | float, lower: float = 0, upper: float = np.inf
) -> Estimator:
    """Returns the estimator of a statistic, such as a mean cost, that `count` patients drive."""
    return functools.partial(Estimate, patient_count=float(count), bounds=(lower, upper))


def build_rate_estimator(count: np.ndarray | float, trials: float | None = None) -> Estimator:
    """Returns the estimator of a proportion of the cases that belong to `count` patients."""
    return functools.partial(Proportion, patient_count=float(count), trials=trials)


def build_mean_estimator(counts: np.ndarray, trials: np.ndarray) -> Estimator:
    """Returns the estimator of a mean over labels with patients (Satterthwaite, 1946)."""
    counts, trials = counts[counts > 0], trials[counts > 0]
    if not len(counts):
        return build_rate_estimator(0)
    variances = 1 / trials
    effective_count = variances.sum() ** 2 / np.sum(variances**2 / counts)
    return build_rate_estimator(effective_count, len(trials) ** 2 / variances.sum())


class LabelPatientCounts:
    """Counts the positive and negative patients of each label, and builds estimators from them."""

    def __init__(self, patients: np.ndarray, truth: np.ndarray) -> None:
        self.positives = count_patients(patients, truth == 1)
        negatives = count_patients(patients, truth == 0)
        self._minority_counts = np.minimum(self.positives, negatives)
        # The variance of this many Bernoulli trials bounds the AUROC's (Hanley and McNeil, 1982),
        # except for very unusual score distributions.
        auroc_trials = 2 * self.positives * negatives / np.maximum(self.positives + negatives, 1)
        self._trials = {"auroc": auroc_trials, "auprc": self.positives.astype(float)}
        self._is_binary = truth.shape[1] == 2 and np.array_equal(truth == 1, truth[:, ::-1] == 0)

    def build_label_estimators(self, name: str) -> list[Estimator]:
        """Returns each label's estimator for the metric `name`, "auroc" or "auprc"."""
        return list(map(build_rate_estimator, self._minority_counts, self._trials[name]))

    def build_macro_estimator(self, name: str) -> Estimator:
        if name == "auroc" and self._is_binary:
            # Complementary classes have one AUROC, so their mean has the variance of either.
            return self.build_label_estimators(name)[0]
        return build_mean_estimator(self._minority_counts, self._trials[name])
