"""Validates the values of an array argument, in NumPy, so that `metrics` need not import JAX.

Each `validate_*` function takes the parameter's name and its values.
"""

from typing import Any

import numpy as np

from sevjax.errors import InputError

# A probability may be this far outside [0, 1], from rounding in float32.
_RANGE_TOLERANCE = 1e-4
# Class probabilities may sum to this much above 1, from rounding to two decimals.
_SUM_TOLERANCE = 0.05
# With fewer examples, valid labels may have no known negative by chance.
_MIN_EXAMPLES_TO_REQUIRE_NEGATIVE = 10
ONE_HOT_HINT = "Convert class indices with `jax.nn.one_hot(indices, class_count)`."
_ORDER_HINT = "Check the order of the arguments."


def convert_to_numeric(name: str, values: Any) -> np.ndarray:
    """Returns `values` as a boolean, integer or float array, without a copy where possible."""
    if isinstance(values, np.ma.MaskedArray):
        values = values.astype(float).filled(np.nan)
    try:
        array = np.asarray(values)
        return array if array.dtype.kind in "biuf" else array.astype(float)
    except (TypeError, ValueError) as error:
        raise InputError(f"`{name}` must be a rectangular array of numbers: {error}.") from error


def validate_elements(name: str, values: np.ndarray, is_valid: Any, expected: str) -> None:
    """Raises InputError for the first element of `values` at which `is_valid` is false."""
    if not np.all(is_valid):
        index = np.unravel_index(np.argmin(is_valid), values.shape)
        subscript = f"[{', '.join(map(str, index))}]" if index else ""
        raise InputError(f"`{name}{subscript}` is {values[index]!s}; expected {expected}")


def validate_decisions(name: str, values: np.ndarray) -> None:
    if values.dtype != bool:
        expected = "0 or 1. Convert probabilities with `decide(node_marginals(p, tree), tree)`."
        is_valid = (values == 0) | (values == 1)
        validate_elements(name, values, is_valid, f"{expected} {ONE_HOT_HINT} {_ORDER_HINT}")


def validate_truth(name: str, values: np.ndarray) -> None:
    is_valid = (values == 0) | (values == 1) | (values == -1)
    expected = f"1, 0, or -1 for unknown. {_ORDER_HINT} {ONE_HOT_HINT}"
    validate_elements(name, values, is_valid, expected)
    _validate_batch_has_negative(name, values)


def validate_targets(name: str, values: np.ndarray) -> None:
    is_valid = ((values >= 0) & (values <= 1 + _RANGE_TOLERANCE)) | (values == -1)
    expected = f"a value in [0, 1], or -1 for unknown. {_ORDER_HINT} {ONE_HOT_HINT}"
    validate_elements(name, values, is_valid, expected)
    _validate_batch_has_negative(name, values)


def validate_class_targets(name: str, values: np.ndarray) -> None:
    validate_targets(name, values)
    _validate_class_sums(name, values, "For multi-label targets, use `bce` or `tree_bce`.")


def validate_probabilities(name: str, values: np.ndarray) -> None:
    is_valid = (values >= -_RANGE_TOLERANCE) & (values <= 1 + _RANGE_TOLERANCE)
    expected = "a probability in [0, 1]. Convert logits with a sigmoid or a softmax."
    validate_elements(name, values, is_valid, expected)


def validate_class_probabilities(name: str, values: np.ndarray) -> None:
    validate_probabilities(name, values)
    _validate_class_sums(name, values, "If labels can occur together, pass `multi_label=True`.")


def validate_logits(name: str, values: np.ndarray) -> None:
    validate_elements(name, values, ~np.isnan(values), "a number. Check the model's output.")


def validate_nonnegative(name: str, values: np.ndarray) -> None:
    is_valid = np.isfinite(values) & (values >= 0)
    validate_elements(name, values, is_valid, "a finite number, 0 or more.")


def validate_grades(name: str, values: np.ndarray) -> None:
    if values.ndim != 1:
        raise InputError(
            f"`{name}` has shape {values.shape}; expected one grade per example, [N]. Convert "
            "one-hot rows or class probabilities with `argmax(axis=1)`."
        )
    is_integer = np.isfinite(values) & (values == np.floor(values))
    expected = "an integer grade. Convert scores to grades, and drop examples without a grade."
    validate_elements(name, values, is_integer, expected)


def validate_has_negative(name: str, values: np.ndarray) -> None:
    """Rejects labels of +1 and −1, whose negatives would all be ignored as unknown."""
    if (values == -1).any() and (values == 1).any() and not (np.abs(values) < 1).any():
        raise InputError(
            f"`{name}` has only 1 and -1, and -1 means unknown, so no label is negative. If -1 "
            f"means negative, pass `{name} > 0`."
        )


def _validate_batch_has_negative(name: str, values: np.ndarray) -> None:
    if np.prod(values.shape[:-1]) >= _MIN_EXAMPLES_TO_REQUIRE_NEGATIVE:
        validate_has_negative(name, values)


def _validate_class_sums(name: str, values: np.ndarray, fix: str) -> None:
    sums = np.asarray(values.sum(axis=-1, dtype=np.float32, where=values > 0))
    expected = f"at most 1, because each example has one class. {fix}"
    validate_elements(f"{name}.sum(-1)", sums, sums <= 1 + _SUM_TOLERANCE, expected)
