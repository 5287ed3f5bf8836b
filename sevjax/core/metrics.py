"""Dataset-level metrics, in NumPy, whose sort is many times faster than XLA's on a CPU.

Undefined values are NaN. Functions of counts take any batch axes, such as bootstrap replicates.
"""

import numpy as np
from numpy.typing import ArrayLike

from sevjax.core import data_frames, value_checks
from sevjax.errors import InputError

_BLOCK_SIZE = 16


def safe_divide(numerator: ArrayLike, denominator: ArrayLike) -> np.ndarray:
    """Returns the quotient in float64, or NaN where `denominator` is 0."""
    divisor = np.asarray(denominator, np.float64)
    return np.asarray(numerator) / np.where(divisor == 0, np.nan, divisor)


def sum_examples(values: np.ndarray) -> np.ndarray:
    """Returns the float64 sum over axis 0. Counting boolean columns is ten times faster."""
    if values.dtype == bool and values.ndim == 2 and values.flags.f_contiguous:
        return np.array([np.count_nonzero(column) for column in values.T], np.float64)
    return values.sum(axis=0, dtype=np.float64)


def binarize_targets(targets: ArrayLike) -> np.ndarray:
    """Returns `targets` as int8, with -1 for values other than 0 and 1, such as smoothed labels."""
    return np.where(np.isin(targets, (0, 1)), targets, -1).astype(np.int8)


def macro_mean(values: np.ndarray) -> np.ndarray:
    """Returns the mean [...] of `values` [..., L] over the labels whose value is not NaN."""
    return safe_divide(np.nansum(values, axis=-1), np.sum(~np.isnan(values), axis=-1))


def cumulative_sum(values: np.ndarray) -> np.ndarray:
    """Returns `np.cumsum(values, axis=0)` of finite values, by a much faster matrix product."""
    if values.ndim == 1 or len(values) <= _BLOCK_SIZE:
        return np.cumsum(values, axis=0)
    block_count, width = -(-len(values) // _BLOCK_SIZE), values[0].size
    padded = np.zeros((block_count * _BLOCK_SIZE, width), values.dtype)
    padded[: len(values)] = values.reshape(len(values), -1)
    blocks = np.tri(_BLOCK_SIZE, dtype=values.dtype) @ padded.reshape(-1, _BLOCK_SIZE, width)
    blocks[1:] += np.cumsum(blocks[:-1, -1:], axis=0)
    return blocks.reshape(-1, *values.shape[1:])[: len(values)]


def auroc(scores: ArrayLike, truth: ArrayLike) -> np.ndarray:
    """Computes the area under the ROC curve: the probability that a positive outranks a negative.

    Ties count as one half (Hanley and McNeil, 1982).

    Args:
      scores: The scores [N, L], or [N] for one label.
      truth: The labels, of the same shape: 1, 0, or -1 or NaN for unknown.

    Returns:
      The AUROC [L] of each label, or NaN for a label with only one class.

    Example:
      >>> sevjax.auroc([[0.9], [0.4], [0.4]], [[1], [1], [0]]).tolist()
      [0.75]
    """
    labels, values = _parse_pair("truth", truth, "scores", scores)
    is_known = (labels == 0) | (labels == 1)
    is_valid = is_known | (labels == -1) | np.isnan(labels)
    expected = f"1, 0, or -1 for unknown. The order is (scores, truth). {value_checks.ONE_HOT_HINT}"
    value_checks.validate_elements("truth", labels, is_valid, expected)
    value_checks.validate_has_negative("truth", labels)
    expected = "a number. To exclude it, set its `truth` to -1."
    value_checks.validate_elements("scores", values, ~(np.isnan(values) & is_known), expected)
    return compute_curve_areas(values, labels)[0]


def compute_curve_areas(scores: ArrayLike, truth: ArrayLike) -> np.ndarray:
    """Returns AUROC and average precision (AUPRC), [2, L] for [N, L] inputs or [2] for [N]."""
    values, labels = np.asarray(scores), np.asarray(truth)
    if values.ndim > 1:
        columns = zip(values.T, labels.T, strict=True)
        return np.stack([compute_curve_areas(*column) for column in columns], 1)
    thresholds, positives = np.unique(values[labels == 1], return_counts=True)
    negatives = np.sort(values[labels == 0])
    below, not_above = (np.searchsorted(negatives, thresholds, side) for side in ("left", "right"))
    tied = not_above - below
    return compute_areas_from_counts(positives, below, tied, np.asarray(len(negatives)))


def compute_areas_from_counts(
    positives: np.ndarray, below: np.ndarray, tied: np.ndarray, negatives: np.ndarray
) -> np.ndarray:
    """Returns AUROC and average precision, [2, ...], from counts at U distinct positive scores.

    Args:
      positives: The number of positives [U, ...] at each score, in ascending order.
      below: The number of negatives [U, ...] with a lower score.
      tied: The number of negatives [U, ...] with the same score.
      negatives: The total number of negatives [...].
    """
    true_positives = cumulative_sum(positives[::-1])[::-1]
    positive_count = true_positives[:1].sum(axis=0, dtype=np.float64) * (negatives > 0)
    concordant = np.sum(positives * (below + tied / 2), axis=0, dtype=np.float64)
    precision = true_positives / np.maximum(true_positives + negatives - below, 1)
    precision_sum = np.sum(positives * precision, axis=0, dtype=np.float64)
    roc_area = safe_divide(concordant, positive_count * negatives)
    return np.stack([roc_area, safe_divide(precision_sum, positive_count)])


def f_score(tp: ArrayLike, predicted: ArrayLike, true: ArrayLike, beta: float = 1.0) -> np.ndarray:
    """Returns F_β from the counts of true positives `tp`, and of predicted and true labels."""
    return safe_divide((1 + beta**2) * np.asarray(tp), beta**2 * np.asarray(true) + predicted)


def find_best_f1_thresholds(scores: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Returns the threshold t [L] of each label at which `scores > t` has the highest F1.

    Each threshold lies midway between two scores. A label without positives gets 0.5.
    """
    thresholds = np.full(scores.shape[1], 0.5)
    for label, (values, labels) in enumerate(zip(scores.T, truth.T, strict=True)):
        positives, known = np.sort(values[labels == 1]), np.sort(values[labels >= 0])
        if len(positives):
            ranks = np.searchsorted(known, positives)
            true_positives = len(positives) - np.searchsorted(positives, positives)
            first = ranks[np.argmax(f_score(true_positives, len(known) - ranks, len(positives)))]
            lower = known[first - 1] if first else -float(known[0] == 0)
            thresholds[label] = (known[first] + lower) / 2
    return thresholds


def quadratic_kappa(decided: ArrayLike, true: ArrayLike) -> np.ndarray:
    """Computes quadratic weighted kappa (Cohen, 1968): 1 for perfect agreement, 0 for chance.

    Args:
      decided: The predicted integer grades [N].
      true: The true integer grades [N].

    Returns:
      A scalar.

    Example:
      >>> float(sevjax.quadratic_kappa([0, 1, 1, 2], [0, 0, 2, 2]))
      0.6666666666666667
    """
    true, decided = _parse_pair("true", true, "decided", decided)
    value_checks.validate_grades("decided", decided)
    value_checks.validate_grades("true", true)
    if min(decided.min(initial=0), true.min(initial=0)) == -1:
        raise InputError(
            "the lowest grade in `decided` and `true` is -1, which means unknown. Drop those "
            "examples, or add 1 to both arguments if -1 is a grade."
        )
    return kappa_from_moments(kappa_moments(decided, true).mean(axis=0))


def kappa_moments(decided: ArrayLike, true: ArrayLike) -> np.ndarray:
    """Returns d, t, d² + t² and d · t, [N, 4], whose means are sufficient statistics for kappa."""
    d, t = np.asarray(decided, np.float64), np.asarray(true, np.float64)
    return np.stack([d, t, d**2 + t**2, d * t], axis=-1)


def kappa_from_moments(means: np.ndarray) -> np.ndarray:
    """Returns κ = 1 − E(d − t)² / E(d − t′)² from `means` [..., 4], for an independent grade t′."""
    d, t, squares, product = np.moveaxis(means, -1, 0)
    return 1 - safe_divide(squares - 2 * product, squares - 2 * d * t)


def select_labels_by_auroc(auroc: dict[str, float | None], max_count: int) -> list[str]:
    """Returns up to `max_count` labels with an AUROC, evenly spaced in rank from best to worst."""
    ranked = sorted((-area, label) for label, area in auroc.items() if area is not None)
    count = min(max_count, len(ranked))
    step = (len(ranked) - 1) / max(count - 1, 1)
    return [ranked[round(index * step)][1] for index in range(count)]


def _parse_pair(
    name: str, values: ArrayLike, reference_name: str, reference: ArrayLike
) -> tuple[np.ndarray, np.ndarray]:
    """Returns both as arrays of one shape, with the columns in the order of `reference`."""
    data_frames.validate_same_index(name, values, reference_name, reference)
    reference_array = value_checks.convert_to_numeric(reference_name, reference)
    if reference_array.ndim > 1:
        values = data_frames.align_to_argument(name, values, reference_name, reference)
    array = value_checks.convert_to_numeric(name, values)
    if array.shape != reference_array.shape:
        raise InputError(
            f"`{name}` has shape {array.shape}; expected the shape {reference_array.shape} of "
            f"`{reference_name}`."
        )
    return array, reference_array
