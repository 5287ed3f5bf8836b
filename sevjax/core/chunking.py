"""Applies a function of a hierarchy to rows in fixed-shape chunks, so that it compiles once."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from sevjax.core.hierarchy import Hierarchy

_CHUNK_ELEMENTS = 1 << 18
# A small input uses small chunks, because a full-size chunk would be mostly padding.
_SMALL_CHUNK_ROWS = 2048
# Below this number of elements, XLA's optimization takes longer than it saves.
_MIN_ELEMENTS_TO_OPTIMIZE = 3_000_000


@functools.cache
def _jit_function(
    function: Callable[..., Any], optimize: bool, static_names: tuple[str, ...]
) -> Callable[..., Any]:
    options = None if optimize else {"xla_backend_optimization_level": 0}
    return jax.jit(function, static_argnames=("hierarchy", *static_names), compiler_options=options)


def iterate_chunks(
    function: Callable[..., Any],
    arrays: Sequence[np.ndarray],
    hierarchy: Hierarchy,
    full_row_count: int = 0,
    **kwargs: Any,
) -> Iterator[tuple[slice, Any]]:
    """Yields each chunk's row slice and `function(*chunk, hierarchy, **kwargs)` as NumPy arrays.

    If `arrays` are a subsample, pass the original size as `full_row_count` to reuse the program
    compiled for it. Values in `kwargs` of type str, bool or tuple are static arguments.
    """
    row_count, node_count = len(arrays[0]), len(hierarchy.nodes)
    static = tuple(name for name, value in kwargs.items() if isinstance(value, str | bool | tuple))
    total_rows = full_row_count or row_count
    compiled = _jit_function(function, total_rows * node_count >= _MIN_ELEMENTS_TO_OPTIMIZE, static)
    chunk_size = 1 << max((_CHUNK_ELEMENTS // node_count).bit_length() - 1, 4)
    if total_rows <= _SMALL_CHUNK_ROWS * 2:
        chunk_size = min(chunk_size, _SMALL_CHUNK_ROWS)
    for start in range(0, row_count, chunk_size):
        count = min(chunk_size, row_count - start)
        padded = []
        for array in arrays:
            dtype = np.float32 if array.dtype.kind == "f" else array.dtype
            padded.append(np.zeros((chunk_size, *array.shape[1:]), dtype))
            padded[-1][:count] = array[start : start + count]
        results = compiled(*padded, hierarchy=hierarchy, **kwargs)
        results = jax.tree.map(lambda leaf, stop=count: np.asarray(leaf)[:stop], results)
        yield slice(start, start + count), results


def map_rows(
    function: Callable[..., Any], arrays: Sequence[np.ndarray], hierarchy: Hierarchy, **kwargs: Any
) -> Any:
    """Returns `function`'s results for all rows, column-major because metrics iterate by label."""
    outputs, row_count = None, len(arrays[0])
    for rows, results in iterate_chunks(function, arrays, hierarchy, **kwargs):
        if outputs is None:
            outputs = jax.tree.map(
                lambda leaf: np.empty((row_count, *leaf.shape[1:]), leaf.dtype, order="F"), results
            )
        for target, part in zip(jax.tree.leaves(outputs), jax.tree.leaves(results), strict=True):
            target[rows] = part
    return outputs
