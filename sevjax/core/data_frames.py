"""Matches the column names and the index of DataFrame arguments, without importing pandas."""

import re
from collections.abc import Sequence
from typing import Any

from sevjax.core.value_checks import convert_to_numeric
from sevjax.errors import InputError, suggest_closest_match


def get_column_names(values: Any) -> list[Any] | None:
    """Returns the names on the last axis: a DataFrame's columns, or a Series' index."""
    names = getattr(values, "column_names", getattr(values, "columns", None))
    names = _get_index(values) if names is None else names
    return None if names is None else list(names)


def align_columns(name: str, values: Any, expected: Sequence[Any], source: str) -> Any:
    """Returns `values` with its columns in the order `expected`, which `source` describes.

    Values without column names are returned unchanged. The default names 0, 1, … are positions.
    """
    columns = get_column_names(values)
    if columns is None:
        return values
    order = _match_names(columns, expected)
    is_positional = _is_default(columns) or _is_default(expected)
    if order is not None and is_positional and not _is_default(order):
        raise InputError(
            f"`{name}` and {source} have the same integer names in different orders, so these may "
            "be positions or names. Put the columns in the same order, and pass `.to_numpy()`."
        )
    if order is None and not is_positional:
        raise InputError(
            f"`{name}` {_describe_mismatch(columns, expected)} It needs exactly one column for "
            f"each of {source}: select or rename its columns."
        )
    array = convert_to_numeric(name, values)
    return array if order is None or _is_default(order) else array[..., order]


def align_to_argument(name: str, values: Any, reference_name: str, reference: Any) -> Any:
    """Returns `values` with its columns in the order of those of `reference`, if it has any."""
    expected = get_column_names(reference)
    if expected is None or len(expected) == 1:
        return values
    return align_columns(name, values, expected, f"the columns of `{reference_name}`")


def validate_same_index(name: str, values: Any, reference_name: str, reference: Any) -> None:
    """Rejects two DataFrames or Series whose indices show that their rows do not correspond."""
    index, expected = _get_index(values), _get_index(reference)
    if index is None or expected is None or index.equals(expected):
        return
    # A default index identifies no row, unless the other index is a permutation of it.
    if (_is_default(index) or _is_default(expected)) and set(index) != set(expected):
        return
    raise InputError(
        f"`{name}` and `{reference_name}` have different indices. Match their rows with "
        f"`{name}.loc[{reference_name}.index]`, or pass `.to_numpy()` if they already correspond."
    )


def _get_index(values: Any) -> Any:
    index = getattr(values, "index", None)
    return None if callable(index) else index  # A list has an `index` method.


def _is_default(names: Sequence[Any]) -> bool:
    return list(names) == list(range(len(names)))


def _normalize_column(name: Any) -> str:
    """Ignores case, spacing and the prefix of the node columns of a predictions table."""
    return re.sub(r"^node:|[\s_]+", "", str(name).casefold())


def _match_names(columns: Sequence[Any], expected: Sequence[Any]) -> list[int] | None:
    """Returns the index in `columns` of each name in `expected`, or None unless one-to-one."""
    if list(columns) == list(expected):
        return list(range(len(columns)))
    for get_key in str, _normalize_column:
        indices = {get_key(column): index for index, column in enumerate(columns)}
        order = [indices.get(get_key(column), -1) for column in expected]
        if sorted(order) == list(range(len(columns))):
            return order
    return None


def _describe_mismatch(columns: Sequence[Any], expected: Sequence[Any]) -> str:
    keys, expected_keys = (set(map(_normalize_column, names)) for names in (columns, expected))
    extra = [str(column) for column in columns if _normalize_column(column) not in expected_keys]
    if missing := [str(column) for column in expected if _normalize_column(column) not in keys]:
        return f"has no column {missing[0]!r}.{suggest_closest_match(missing[0], extra)}"
    return f"has the extra column {extra[0]!r}." if extra else "has duplicate column names."
