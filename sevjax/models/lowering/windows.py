"""Sliding windows over [B, H, W, C] images on CPU, as slices or index-table gathers, and pooling.

A tap is one position within a window. XLA's window reductions and their gradients are slow on CPU.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sevjax.models.lowering.matmul import apply_as_uint16

DIMENSION_NUMBERS = ("NHWC", "HWIO", "NHWC")
Padding = Sequence[tuple[int, int]]

# The index that selects a row of zeros in an index table.
ZERO_ROW = -1
_GATHER_DIMS = lax.GatherDimensionNumbers(
    offset_dims=(2,), collapsed_slice_dims=(0,), start_index_map=(0,)
)


class WindowAxis(NamedTuple):
    """A window's geometry along one spatial axis of `pixels`, padded by `before` and `after`."""

    pixels: int
    size: int
    stride: int
    before: int
    after: int

    @classmethod
    def pointwise(cls, pixels: int) -> Self:
        return cls(pixels=pixels, size=1, stride=1, before=0, after=0)

    @property
    def padded_size(self) -> int:
        return self.before + self.pixels + self.after

    @property
    def output_size(self) -> int:
        return (self.padded_size - self.size) // self.stride + 1

    def trim_taps(self) -> tuple[Self, slice]:
        """Returns the axis without the taps that only ever read padding, and the kept taps."""
        last_start = (self.output_size - 1) * self.stride
        first, stop = max(self.before - last_start, 0), min(self.before + self.pixels, self.size)
        after = max(last_start + stop - self.before - self.pixels, 0)
        trimmed = self._replace(size=stop - first, before=self.before - first, after=after)
        return trimmed, slice(first, stop)

    def transpose(self) -> tuple["WindowAxis", np.ndarray]:
        """Returns the transposed window, over the outputs that read each run of `stride` pixels.

        The [window, stride] array has the tap by which an output reads a pixel, or `size` if none.
        """
        run_count, ahead = -(-self.pixels // self.stride), -(-self.before // self.stride)
        behind = (self.size - 1 - self.before) // self.stride
        starts = self.before + self.stride * np.arange(behind, -ahead - 1, -1)
        taps = starts[:, None] + np.arange(self.stride)
        pixels, after = self.output_size, run_count + ahead - self.output_size
        window = WindowAxis(pixels=pixels, size=len(taps), stride=1, before=behind, after=after)
        return window, np.where((taps >= 0) & (taps < self.size), taps, self.size)


Axes = tuple[WindowAxis, WindowAxis]


def get_axes(images: Array, size: Sequence[int], strides: Sequence[int], padding: Padding) -> Axes:
    rows, columns = (
        WindowAxis(pixels=pixels, size=size[i], stride=strides[i], before=low, after=high)
        for i, (pixels, (low, high)) in enumerate(zip(images.shape[1:3], padding, strict=True))
    )
    return rows, columns


def pad_images(images: Array, axes: Axes, fill: float = 0) -> Array:
    edges = [(0, 0, 0), *((axis.before, axis.after, 0) for axis in axes), (0, 0, 0)]
    if not np.any(edges):
        return images
    # If fused into its consumers, the padding would be recomputed for each one, unvectorized.
    return lax.optimization_barrier(lax.pad(images, np.array(fill, images.dtype), edges))


def iterate_taps(images: Array, axes: Axes, fill: float = 0) -> Iterator[Array]:
    """Yields the [B, H', W', C] pixels that each tap of the window reads, in row-major order."""
    padded, strides = pad_images(images, axes, fill), (1, axes[0].stride, axes[1].stride, 1)
    height, width = ((axis.output_size - 1) * axis.stride + 1 for axis in axes)
    for top, left in itertools.product(range(axes[0].size), range(axes[1].size)):
        limits = (len(images), top + height, left + width, images.shape[-1])
        yield lax.slice(padded, (0, top, left, 0), limits, strides)


def sum_over_windows(outputs: Sequence[Array], axes: Axes, term_fn: Callable[..., Array]) -> Array:
    """Sums `term_fn(taps, *outputs)` at each pixel over the windows that contain it.

    The gradient of a strided slice is a slow scatter, so this gathers instead. Pixels have the
    layout [B, H / stride, stride, W / stride, stride, C]. `taps` broadcasts to that shape and holds
    the index of the tap that reads each pixel, or the tap count if none does.
    """
    rows, columns = axes
    (output_rows, row_taps), (output_columns, column_taps) = rows.transpose(), columns.transpose()
    terms = []
    for (row, column), *shifted in zip(
        itertools.product(row_taps, column_taps),
        *(iterate_taps(output, (output_rows, output_columns)) for output in outputs),
        strict=True,
    ):
        taps = row[:, None] * columns.size + column
        taps[row == rows.size] = taps[:, column == columns.size] = rows.size * columns.size
        shifted = [output[:, :, None, :, None] for output in shifted]
        terms.append(term_fn(taps[None, None, :, None], *shifted))
    summed = lax.optimization_barrier(functools.reduce(lax.add, terms))
    height = output_rows.output_size * rows.stride
    images = summed.reshape(len(summed), height, -1, summed.shape[-1])
    return images[:, : rows.pixels, : columns.pixels]


def build_window_table(rows: WindowAxis, columns: WindowAxis) -> np.ndarray:
    """Returns the [windows, taps] table of the flat pixel index under each tap."""
    indices = np.arange(rows.pixels * columns.pixels).reshape(rows.pixels, columns.pixels)
    edges = [(axis.before, axis.after) for axis in (rows, columns)]
    padded = np.pad(indices, edges, constant_values=ZERO_ROW)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (rows.size, columns.size))
    return windows[:: rows.stride, :: columns.stride].reshape(-1, rows.size * columns.size)


def invert_table(table: np.ndarray, row_count: int) -> np.ndarray:
    """Returns the backward table, whose column r lists the columns of `table` that read row r."""
    entries = table.ravel()
    order = np.argsort(entries, kind="stable")[np.count_nonzero(entries == ZERO_ROW) :]
    row = entries[order]
    rank = np.arange(len(row)) - np.searchsorted(row, row)
    inverse = np.full((rank.max() + 1, row_count), ZERO_ROW)
    inverse[rank, row] = order % table.shape[1]
    return inverse


def gather_sum(source: Array, batch: int, channels: int, table: np.ndarray) -> Array:
    """Sums, for each image and each column of `table`, the rows that the column indexes.

    `source` and the result hold `batch` images with `channels` values per row, in any shape.
    """
    row_count = source.size // (batch * channels)
    if np.array_equal(table, np.arange(row_count)[None]):
        return source
    # The barriers keep other operations out of the gather's loop, so that it vectorizes.
    source = lax.optimization_barrier(source.reshape(-1, channels))

    def gather_rows(indices: np.ndarray, source: Array) -> Array:
        # Index rows across the whole batch, since a batched gather would put the batch axis second.
        offsets = row_count * lax.iota(np.int32, batch)[:, None, None]
        indices = indices[None, :, None].astype(np.int32)
        starts = offsets + indices.clip(0)
        gathered = lax.gather(source, starts, _GATHER_DIMS, (1, channels), mode="promise_in_bounds")
        if ZERO_ROW in indices:
            gathered *= (indices != ZERO_ROW).astype(gathered.dtype)
        return gathered

    terms = (apply_as_uint16(functools.partial(gather_rows, indices), source) for indices in table)
    return lax.optimization_barrier(functools.reduce(lax.add, terms))


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def window_max_pool(images: Array, axes: Axes) -> Array:
    return functools.reduce(lax.max, iterate_taps(images, axes, -np.inf))


def _max_pool_fwd(images: Array, axes: Axes) -> tuple[Array, Array]:
    pixels = list(iterate_taps(images, axes, -np.inf))
    maximum = lax.optimization_barrier(functools.reduce(lax.max, pixels))
    # Ties go to the first tap, as in XLA and PyTorch.
    argmax = jnp.zeros_like(maximum, jnp.float32)
    for tap in reversed(range(len(pixels))):
        argmax = jnp.where(pixels[tap] == maximum, tap, argmax)
    return maximum, argmax


def _max_pool_bwd(axes: Axes, argmax: Array, gradient: Array) -> tuple[Array]:
    def route_gradient(taps: np.ndarray, argmax: Array, gradient: Array) -> Array:
        return jnp.where(argmax == taps[..., None], gradient, 0)

    return (sum_over_windows([argmax, gradient], axes, route_gradient),)


window_max_pool.defvjp(_max_pool_fwd, _max_pool_bwd)


def tiled_max_pool(images: Array, size: int) -> Array:
    """Pools non-overlapping windows by reshaping, which is fast even with few channels."""
    for axis in (2, 1):
        cropped = lax.slice_in_dim(images, 0, images.shape[axis] // size * size, axis=axis)
        tiles = cropped.reshape(*cropped.shape[:axis], -1, size, *cropped.shape[axis + 1 :])
        images, *others = jnp.unstack(lax.optimization_barrier(tiles), axis=axis + 1)
        for pixels in others:
            images = jnp.where(pixels > images, pixels, images)
    return images


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def window_avg_pool(images: Array, axes: Axes) -> Array:
    batch, channels, table = len(images), images.shape[-1], build_window_table(*axes).T
    total = gather_sum(images, batch, channels, table)
    return total.reshape(batch, axes[0].output_size, axes[1].output_size, channels) / len(table)


def _avg_pool_bwd(axes: Axes, _: None, gradient: Array) -> tuple[Array]:
    batch, channels, table = len(gradient), gradient.shape[-1], build_window_table(*axes).T
    height, width = (axis.pixels for axis in axes)
    inverse = invert_table(table, height * width)
    d_images = gather_sum(gradient / len(table), batch, channels, inverse)
    return (d_images.reshape(batch, height, width, channels),)


window_avg_pool.defvjp(lambda x, axes: (window_avg_pool(x, axes), None), _avg_pool_bwd)
