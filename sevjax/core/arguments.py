"""Converts the arguments of the public JAX functions to arrays, and validates them.

Shapes are always validated. Values are validated on the host if they are concrete, so validation
adds no operation to a traced program.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Set
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from sevjax.core import data_frames, value_checks
from sevjax.core.hierarchy import Hierarchy
from sevjax.errors import InputError

type Validator = Callable[[str, np.ndarray], None]

_PROBABILITY_VALIDATORS = (
    value_checks.validate_probabilities,
    value_checks.validate_class_probabilities,
)
_skips_values = contextvars.ContextVar("skips_values", default=False)


@contextlib.contextmanager
def skip_value_validation() -> Iterator[None]:
    """Validates only shapes, as under `jit`, for arrays that were validated when they were read."""
    token = _skips_values.set(True)
    try:
        yield
    finally:
        _skips_values.reset(token)


def parse_label_array(
    name: str, values: ArrayLike, hierarchy: Hierarchy, validate: Validator
) -> jax.Array:
    """Returns `values` as an array [..., L], in the order of `hierarchy.labels`."""
    _validate_hierarchy(hierarchy)
    values = data_frames.align_columns(name, values, hierarchy.labels, "`hierarchy.labels`")
    return _parse_array(name, values, validate, {len(hierarchy.labels)}, "label")


def parse_node_array(
    name: str, values: ArrayLike, hierarchy: Hierarchy, validate: Validator
) -> jax.Array:
    """Returns `values` as an array [..., V], in the order of `hierarchy.nodes`."""
    _validate_hierarchy(hierarchy)
    values = data_frames.align_columns(name, values, hierarchy.nodes, "`hierarchy.nodes`")
    return _parse_array(name, values, validate, {len(hierarchy.nodes)}, "node of `hierarchy.nodes`")


def parse_marginals(marginals: ArrayLike, hierarchy: Hierarchy) -> jax.Array:
    return parse_node_array("marginals", marginals, hierarchy, value_checks.validate_probabilities)


def parse_decisions(decided: ArrayLike, hierarchy: Hierarchy) -> jax.Array:
    """Returns the mask `decided` as an array [..., L], or [..., V] for a hedged decision."""
    _validate_hierarchy(hierarchy)
    label_count, node_count = len(hierarchy.labels), len(hierarchy.nodes)
    if columns := data_frames.get_column_names(decided):
        parse = parse_node_array if len(columns) == node_count else parse_label_array
        return parse("decided", decided, hierarchy, value_checks.validate_decisions)
    sizes, unit = {label_count, node_count}, "label, or each node"
    return _parse_array("decided", decided, value_checks.validate_decisions, sizes, unit)


def parse_logits_and_targets(
    logits: ArrayLike, targets: ArrayLike, validate: Validator
) -> tuple[jax.Array, jax.Array]:
    """Returns `logits` and float `targets` [..., L], both in the column order of `logits`."""
    x = _parse_array("logits", logits, value_checks.validate_logits)
    aligned = data_frames.align_to_argument("targets", targets, "logits", logits)
    y = _parse_array("targets", aligned, validate, set(x.shape[-1:]), "logit", float)
    validate_same_examples(logits=(logits, x), targets=(targets, y))
    return x, y


def validate_same_examples(**arguments: tuple[Any, jax.Array]) -> None:
    """Validates the batch axes of two arguments, each given as (original value, parsed array)."""
    (first_name, (first, first_array)), (second_name, (second, second_array)) = arguments.items()
    shapes = {first_name: first_array.shape, second_name: second_array.shape}
    description = " and ".join(f"`{name}` has shape {shape}" for name, shape in shapes.items())
    batch_shapes = [shape[:-1] for shape in shapes.values()]
    try:
        jnp.broadcast_shapes(*batch_shapes)
    except ValueError:
        raise InputError(f"{description}; they need the same number of examples.") from None
    for name, shape in shapes.items():
        if name in ("decided", "truth", "targets") and shape in batch_shapes:
            raise InputError(
                f"{description}, so `{name}` may be class indices or one row for all examples. "
                f"{value_checks.ONE_HOT_HINT} Pass one row as `{name}[None]`."
            )
    if first_array.ndim == second_array.ndim == 2:
        data_frames.validate_same_index(second_name, second, first_name, first)


def validate_nonnegative(name: str, values: ArrayLike) -> None:
    """Rejects a concrete cost, weight or rate that is negative or not finite."""
    if _should_validate(values):
        value_checks.validate_nonnegative(name, value_checks.convert_to_numeric(name, values))


def validate_multi_label(multi_label: bool) -> None:
    if multi_label not in (True, False):
        raise InputError(
            f"`multi_label` is {multi_label!r}; expected True or False. Pass the other options by "
            "keyword."
        )


def _validate_hierarchy(hierarchy: Hierarchy) -> None:
    if not isinstance(hierarchy, Hierarchy):
        raise InputError(
            f"`hierarchy` has type {type(hierarchy).__name__}; expected the result of "
            "`sevjax.load_hierarchy`. Check the order of the arguments."
        )


def _should_validate(values: Any) -> bool:
    """Returns False if validation is skipped, or if an element is traced or on another host."""
    return not _skips_values.get() and not any(
        isinstance(leaf, jax.core.Tracer) or not getattr(leaf, "is_fully_addressable", True)
        for leaf in jax.tree.leaves(values)
    )


def _parse_array(
    name: str,
    values: Any,
    validate: Validator,
    sizes: Set[int] | None = None,
    unit: str = "",
    dtype: type | None = None,
) -> jax.Array:
    """Returns `values` as an array. If `sizes` is given, the last axis must have one of them."""
    host_values = (
        value_checks.convert_to_numeric(name, values) if _should_validate(values) else None
    )
    # A JAX array keeps its device and dtype.
    is_jax_input = host_values is None or isinstance(values, jax.Array)
    array = jnp.asarray(values if is_jax_input else host_values, dtype)
    if sizes is not None:
        _validate_last_axis(name, array, sizes, unit)
    if host_values is None:
        return array
    validate(name, host_values)
    if validate in _PROBABILITY_VALIDATORS and ((host_values < 0) | (host_values > 1)).any():
        return array.clip(0, 1)  # A rounding error above 1 would make log(1 − p) NaN.
    return array


def _validate_last_axis(name: str, array: jax.Array, sizes: Set[int], unit: str) -> None:
    try:
        chex.assert_shape(array, (..., sizes))
    except AssertionError:
        expected = " or ".join(map(str, sorted(sizes)))
        has_indices = array.ndim == 1 and jnp.issubdtype(array.dtype, jnp.integer)
        hint = f" {value_checks.ONE_HOT_HINT}" if has_indices else ""
        raise InputError(
            f"`{name}` has shape {array.shape}. Its last axis needs {expected} entries, one for "
            f"each {unit}.{hint}"
        ) from None
