"""Reads probabilities and logits, and infers whether a task is single-label or multi-label."""

from collections.abc import Sequence

import numpy as np

from sevjax.errors import InputError
from sevjax.schemas.examples import MULTI_LABEL, SINGLE_LABEL
from sevjax.tables.io import format_location, parse_numeric_columns
from sevjax.tables.labeled_table import LabeledTable, validate_single_label
from sevjax.tables.table import ReadOptions, Table

# Rounded or truncated softmax outputs do not sum to exactly 1.
_SUM_TOLERANCE = 0.1
# Fewer logits may all lie in [0, 1] by chance.
_MIN_VALUES_TO_INFER_RANGE = 10


def read_scores(table: Table, columns: Sequence[str], are_logits: bool = False) -> np.ndarray:
    """Returns `columns` as float64 [N, L] of probabilities, or of finite logits."""
    scores = parse_numeric_columns(table.frame, columns)
    for column, values in zip(columns, scores.T, strict=True):
        # Sums of float32 probabilities can exceed 1 by a rounding error.
        is_valid = np.isfinite(values) if are_logits else (values >= 0) & (values <= 1 + 1e-6)
        if not is_valid.all():
            row = int(is_valid.argmin())
            location = format_location(table.frame, row, column)
            if not np.isfinite(values[row]):
                raise InputError(f"{location}: the probability is empty or not finite. Fill it in.")
            raise InputError(
                f"{location}: {values[row]:g} is outside [0, 1]. If these are logits, set `logits` "
                "(--logits); if they are percentages, divide them by 100."
            )
    can_infer_range = are_logits and scores.size >= _MIN_VALUES_TO_INFER_RANGE
    if can_infer_range and scores.min() >= 0 and 0 < scores.max() <= 1 + 1e-6:
        raise InputError(
            f"{table.source} holds only values from 0 to 1, which are probabilities and not "
            "logits. If a policy was calibrated with --logits on such values, refit it first. "
            "Leave out --logits (`logits`)."
        )
    return scores if are_logits else np.minimum(scores, 1, out=scores)


def convert_logits(logits: np.ndarray, multi_label: bool) -> tuple[np.ndarray, np.ndarray]:
    """Returns [N, L] probabilities and log-odds. The log-odds still rank saturated scores."""
    from scipy.special import expit, logsumexp

    if multi_label:
        return expit(logits), logits
    shifted = logits - logits.max(axis=1, keepdims=True)
    weights = np.exp(shifted)
    totals = weights.sum(axis=1, keepdims=True)
    top = np.arange(len(logits)), logits.argmax(axis=1)
    complements = totals - weights
    # For the top class that subtraction cancels catastrophically, so sum the other classes.
    complements[top], shifted[top] = 1, -np.inf
    log_odds = shifted - np.log(complements)
    log_odds[top] = -logsumexp(shifted, axis=1)
    return weights / totals, log_odds


def infer_task(
    predictions: Table,
    truth: Table,
    scores: np.ndarray,
    labeled: LabeledTable,
    options: ReadOptions,
    has_class_column: bool,
) -> str:
    """Returns `labeled.task`, unless one-hot targets come with the [N, L] `scores` of sigmoids."""
    if options.task:
        return options.task
    if options.logits and labeled.excludes_classes and scores.shape[1] > 1:
        _validate_log_softmax(predictions, scores)
        validate_single_label(truth, labeled.targets)
    if labeled.task == MULTI_LABEL:
        return MULTI_LABEL
    if options.logits:
        _validate_log_softmax(predictions, scores)
        return SINGLE_LABEL
    is_unnormalized = ~sums_to_one(scores)
    if is_unnormalized.any() and (has_class_column or is_unnormalized.mean() < 0.5):
        row = int(is_unnormalized.argmax())
        raise InputError(
            f"{truth.source} has one label per row, but the probabilities in "
            f"{format_location(predictions.frame, row)} sum to {scores[row].sum():.3g}. If no "
            "column is missing, set `task` (--task) to single-label or multi-label."
        )
    return MULTI_LABEL if is_unnormalized.any() else SINGLE_LABEL


def sums_to_one(probabilities: np.ndarray) -> np.ndarray:
    """Returns bool [N]: whether each row of [N, L] `probabilities` could be a softmax output."""
    return np.abs(probabilities.sum(axis=1) - 1) <= _SUM_TOLERANCE


def _validate_log_softmax(predictions: Table, logits: np.ndarray) -> None:
    """Raises `InputError` unless all rows of `logits` have the same log-sum-exp."""
    from scipy.special import logsumexp

    if len(logits) < 2 or np.ptp(logsumexp(logits, axis=1)) > _SUM_TOLERANCE / 5:
        raise InputError(
            f"The logits in {predictions.source} may be inputs to a softmax or to sigmoids, and "
            "the truth fits both. Set `task` (--task) to single-label for a softmax, or to "
            "multi-label for sigmoids."
        )
