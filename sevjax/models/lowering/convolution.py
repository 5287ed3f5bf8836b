"""CPU convolutions with custom gradients: as one matmul (im2col), direct, and depthwise.

In the matmul form, the taps of each spatial axis are either gathered before the matmul, which
widens its input, or summed after it, which widens its output. Memory traffic dominates the
overhead, so a `ConvPlan` widens whichever has fewer channels.
"""

import functools
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sevjax.models.lowering import matmul, windows
from sevjax.models.lowering.matmul import Gradients, cast_bits, define_lowering, get_operand_dtype
from sevjax.models.lowering.windows import (
    ZERO_ROW,
    Axes,
    WindowAxis,
    build_window_table,
    gather_sum,
)

WINDOWS_PER_SUM = 14


class ConvPlan(NamedTuple):
    """The taps of the first `gathered_axes` of the two `axes` are gathered before the matmul."""

    axes: Axes
    gathered_axes: int
    dtype: Any

    def build_input_table(self) -> np.ndarray:
        """Returns the [1, positions × taps] pixel index of each row of the matmul's input."""
        later = (WindowAxis.pointwise(axis.pixels) for axis in self.axes[self.gathered_axes :])
        return build_window_table(*self.axes[: self.gathered_axes], *later).reshape(1, -1)

    def build_output_table(self) -> np.ndarray:
        """Returns the [taps, H' × W'] rows of the matmul's result that sum to each output."""
        gathered, summed = self.axes[: self.gathered_axes], self.axes[self.gathered_axes :]
        reduced = (WindowAxis.pointwise(axis.output_size) for axis in gathered)
        table = build_window_table(*reduced, *summed)
        taps = table.shape[1]
        return np.where(table == ZERO_ROW, ZERO_ROW, table * taps + np.arange(taps)).T

    def to_matrix(self, kernel: Array) -> Array:
        """Reshapes `kernel` to [gathered taps × inputs, summed taps × outputs]."""
        moved = jnp.moveaxis(cast_bits(kernel, self.dtype), 2, self.gathered_axes)
        columns = math.prod(moved.shape[self.gathered_axes + 1 :])
        return lax.optimization_barrier(moved.reshape(-1, columns))

    def to_kernel(self, matrix: Array, shape: tuple[int, ...]) -> Array:
        """Inverts `to_matrix`."""
        count = self.gathered_axes
        moved = (*shape[:count], shape[2], *shape[count:2], shape[3])
        return jnp.moveaxis(matrix.reshape(moved), count, 2)


def _build_operands(plan: ConvPlan, images: Array, kernel: Array) -> tuple[Array, Array]:
    matrix, table = plan.to_matrix(kernel), plan.build_input_table()
    unfolded = gather_sum(cast_bits(images, plan.dtype), len(images), images.shape[-1], table)
    return unfolded.reshape(-1, len(matrix)), matrix


def _matmul_conv_fwd(plan: ConvPlan, images: Array, kernel: Array) -> Array:
    batch, outputs = len(images), kernel.shape[-1]
    product = matmul.multiply(*_build_operands(plan, images, kernel))
    summed = gather_sum(product, batch, outputs, plan.build_output_table())
    return summed.reshape(batch, *(axis.output_size for axis in plan.axes), outputs)


def _matmul_conv_bwd(plan: ConvPlan, images: Array, kernel: Array, gradient: Array) -> Gradients:
    (batch, height, width, inputs), outputs = images.shape, kernel.shape[-1]
    unfolded, matrix = _build_operands(plan, images, kernel)
    row_count = len(unfolded) // batch * matrix.shape[1] // outputs
    table = windows.invert_table(plan.build_output_table(), row_count)
    gradient = gather_sum(cast_bits(gradient, plan.dtype), batch, outputs, table)
    gradient = gradient.reshape(len(unfolded), -1)
    table = windows.invert_table(plan.build_input_table(), height * width)
    d_images = gather_sum(matmul.multiply(gradient, matrix, -1), batch, inputs, table)
    d_kernel = plan.to_kernel(matmul.multiply_transposed(unfolded, gradient), kernel.shape)
    return d_images.reshape(images.shape), d_kernel


matmul_conv = define_lowering(_matmul_conv_fwd, _matmul_conv_bwd)


def choose_conv_plan(axes: Axes, batch: int, inputs: int, outputs: int) -> ConvPlan:
    # The kernel needs no transpose only if all taps are gathered first.
    is_mostly_kernel = batch * axes[0].output_size * axes[1].output_size <= 2 * outputs
    if is_mostly_kernel or 2 * inputs <= outputs or any(axis.stride > 1 for axis in axes):
        return ConvPlan(axes=axes, gathered_axes=2, dtype=get_operand_dtype())
    return ConvPlan(axes=axes, gathered_axes=int(inputs < 2 * outputs), dtype=get_operand_dtype())


def _direct_fwd(axes: Axes, images: Array, kernel: Array) -> Array:
    """Convolves at stride 1. XLA's default gradients for this are 30 times slower inside a loop."""
    padding = [(axis.before, axis.after) for axis in axes]
    return lax.conv_general_dilated(
        images, kernel, (1, 1), padding, dimension_numbers=windows.DIMENSION_NUMBERS
    )


def _direct_bwd(axes: Axes, images: Array, kernel: Array, gradient: Array) -> Gradients:
    def compute_kernel_gradient(axes: Axes, images: Array, gradient: Array) -> Array:
        """Convolves with the batch as channels. The cost grows with the channels of `images`."""
        # Anything that is fused into a transpose runs unvectorized.
        images, gradient = map(lax.optimization_barrier, (images, gradient))
        sums = _direct_fwd(axes, images.transpose(3, 1, 2, 0), gradient.transpose(1, 2, 0, 3))
        return sums.transpose(1, 2, 0, 3)

    def flip_kernel(kernel: Array) -> Array:
        return kernel[::-1, ::-1].swapaxes(2, 3)

    transposed = axes[0].transpose()[0], axes[1].transpose()[0]
    if images.shape[-1] <= gradient.shape[-1]:
        d_kernel = compute_kernel_gradient(axes, images, gradient)
    else:
        d_kernel = flip_kernel(compute_kernel_gradient(transposed, gradient, images))
    return _direct_fwd(transposed, gradient, flip_kernel(kernel)), d_kernel


direct_conv = define_lowering(_direct_fwd, _direct_bwd)


def _depthwise_fwd(axes: Axes, images: Array, matrix: Array) -> Array:
    """Convolves each channel with its column of the [taps, C] `matrix`."""
    taps = jnp.unstack(matrix[:, None, None, None])
    products = map(jnp.multiply, windows.iterate_taps(images, axes), taps)
    # Without the barrier, XLA would recompute the sum in each loop that reads it.
    return lax.optimization_barrier(functools.reduce(lax.add, products))


def _depthwise_bwd(axes: Axes, images: Array, matrix: Array, gradient: Array) -> Gradients:
    weights = jnp.pad(matrix, ((0, 1), (0, 0)))
    d_images = windows.sum_over_windows([gradient], axes, lambda taps, grad: grad * weights[taps])
    padded_axes = [axis._replace(pixels=axis.padded_size, before=0, after=0) for axis in axes]
    pixels = windows.pad_images(images, axes).reshape(len(images), -1, images.shape[-1])
    gradient = gradient.reshape(len(images), -1, len(matrix.T))
    return d_images, _sum_tap_products(pixels, build_window_table(*padded_axes), gradient)


def _gather_pixels(pixels: Array, indices: np.ndarray) -> Array:
    return pixels.at[:, indices].get(mode="promise_in_bounds")


def _sum_tap_products(pixels: Array, table: np.ndarray, gradient: Array) -> Array:
    """Returns the [taps, C] sum over images and windows w of pixels[table[w]] × gradient[w].

    One reduction per tap would read both arrays from memory each time. Adding a few windows
    elementwise first serves all taps from the cache, and leaves little to reduce.
    """
    run_count = -(-len(table) // WINDOWS_PER_SUM)
    indices = np.arange(run_count * -(-len(table) // run_count)).reshape(run_count, -1).T
    products = (
        _gather_pixels(pixels, table[window % len(table)])
        * _gather_pixels(gradient, window[:, None] % len(table))
        * (window < len(table))[None, :, None, None].astype(np.float32)
        for window in indices
    )
    return lax.optimization_barrier(functools.reduce(lax.add, products)).sum((0, 1))


depthwise_conv = define_lowering(_depthwise_fwd, _depthwise_bwd)
