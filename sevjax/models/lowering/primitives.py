"""Dispatches each layer operation to its fastest lowering on the current backend.

Images are [B, H, W, C] and kernels [height, width, inputs, outputs]. The CPU lowerings define
custom VJPs, so they support `jax.grad` and `jax.hessian`, but not `jax.jvp` alone. They take and
return float32, and round their matmul operands to the dtype from `get_operand_dtype`.
"""

import contextvars
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jax import Array, lax

from sevjax.models.lowering import convolution, matmul, windows
from sevjax.models.lowering.matmul import Gradients, get_operand_dtype, is_bf16_matmul
from sevjax.models.lowering.windows import DIMENSION_NUMBERS, Axes, Padding, WindowAxis, get_axes

MAX_BANDED_CHANNELS, MAX_BANDED_WIDTH, PACK_SIZE = 16, 64, 8
NO_PADDING = ((0, 0), (0, 0))
# Whether GPU compilation may take minutes in exchange for a faster step.
FULL_AUTOTUNING = contextvars.ContextVar("FULL_AUTOTUNING", default=False)


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def on_gpu() -> bool:
    return jax.default_backend() == "gpu"


def _is_cpu_float32(x: Array) -> bool:
    return on_cpu() and x.dtype == jnp.float32


@jax.custom_vjp
def add_broadcast(images: Array, shared: Array) -> Array:
    """Adds the [1, H, W, C] map `shared` to every image. Only for a single CPU device."""
    return images + shared


def _add_broadcast_bwd(_: None, gradient: Array) -> Gradients:
    # Adding the images one by one is several times faster than XLA's reduction.
    gradient = lax.optimization_barrier(gradient)
    return gradient, functools.reduce(lax.add, jnp.unstack(gradient))[None]


add_broadcast.defvjp(lambda images, shared: (images + shared, None), _add_broadcast_bwd)


def _build_band_matrix(kernel: Array, columns: WindowAxis) -> Array:
    """Returns the kernel placed at each window, as [height, pixels, inputs, windows, outputs]."""
    starts = columns.stride * np.arange(columns.output_size) - columns.before
    mask = np.arange(columns.pixels)[:, None] - starts == np.arange(columns.size)[:, None, None]
    return jnp.einsum("rcio,cxy->rxiyo", kernel, mask.astype(kernel.dtype), precision="highest")


def _packed_conv(axes: Axes, images: Array, kernel: Array) -> Array:
    """Convolves with each `PACK_SIZE` pixels of a row packed into channels, to fill a vector."""
    (rows, columns), (_, size, inputs, outputs) = axes, kernel.shape
    per_pack = PACK_SIZE // columns.stride
    pack_count = -(-columns.output_size // per_pack)
    taps = -(-(PACK_SIZE - columns.stride + size) // PACK_SIZE)
    after = (pack_count + taps - 1) * PACK_SIZE - columns.before - columns.pixels
    padded = windows.pad_images(images, (rows, columns._replace(after=after)))
    axis = columns._replace(pixels=taps * PACK_SIZE, size=size, before=0, after=0)
    band = _build_band_matrix(kernel, axis)[:, :, :, :per_pack]
    packed = convolve(
        padded.reshape(*padded.shape[:2], -1, PACK_SIZE * inputs),
        band.reshape(rows.size, taps, PACK_SIZE * inputs, -1),
        (rows.stride, 1),
        NO_PADDING,
        dimension_numbers=DIMENSION_NUMBERS,
    )
    return packed.reshape(*packed.shape[:2], -1, outputs)[:, :, : columns.output_size]


def _banded_conv(axes: Axes, images: Array, kernel: Array) -> Array:
    """Multiplies whole rows by a band matrix, which is mostly zeros but fills vector registers."""
    rows, band = axes[0], _build_band_matrix(kernel, axes[1])
    whole_rows = images.reshape(len(images), rows.pixels, 1, -1)
    row_axes = rows, WindowAxis.pointwise(1)
    plan = convolution.ConvPlan(axes=row_axes, gathered_axes=2, dtype=get_operand_dtype())
    row_kernel = band.reshape(rows.size, 1, whole_rows.shape[-1], -1)
    return convolution.matmul_conv(plan, whole_rows, row_kernel)


def convolve(
    images: Array, kernel: Array, strides: Sequence[int], padding: Padding, **options: Any
) -> Array:
    """Computes `lax.conv_general_dilated` for NHWC images and HWIO kernels without dilation.

    On CPU, XLA's convolution has no bfloat16 kernels. It is also tens of times slower than a matmul
    or shifted multiply-adds for depthwise kernels, pointwise gradients and small maps.
    """
    height, width, inputs, outputs = kernel.shape
    groups = options.get("feature_group_count", 1)
    is_depthwise = inputs == 1 and groups == outputs > 1
    axes = get_axes(images, (height, width), strides, padding)
    is_packable = inputs < PACK_SIZE and PACK_SIZE % strides[1] == 0
    if on_gpu() and groups == 1 and width > 1 and is_packable:
        return _packed_conv(axes, images, kernel)
    if on_gpu() and groups == height == width == 1 and not FULL_AUTOTUNING.get():
        # XLA autotunes cuDNN for each convolution shape, and most shapes are pointwise.
        pixels = windows.pad_images(images, axes)[:, :: strides[0], :: strides[1]]
        return (pixels.reshape(-1, inputs) @ kernel[0, 0]).reshape(*pixels.shape[:3], outputs)
    if not (_is_cpu_float32(images) and (is_depthwise or groups == 1)):
        return lax.conv_general_dilated(images, kernel, strides, padding, **options)
    (rows, columns), taps = zip(*(axis.trim_taps() for axis in axes), strict=True)
    axes, kernel = (rows, columns), kernel[taps]
    if is_depthwise:
        return convolution.depthwise_conv(axes, images, kernel.reshape(-1, outputs))
    return _convolve_on_cpu(axes, images, kernel)


def _convolve_on_cpu(axes: Axes, images: Array, kernel: Array) -> Array:
    (rows, columns), (inputs, outputs) = axes, kernel.shape[2:]
    has_few_channels = max(inputs, outputs) <= MAX_BANDED_CHANNELS
    if has_few_channels and 1 < columns.size <= columns.pixels <= MAX_BANDED_WIDTH:
        shape = -1, rows.output_size, columns.output_size, outputs
        return _banded_conv(axes, images, kernel).reshape(shape)
    overlaps = columns.stride < columns.size
    if is_bf16_matmul() and inputs < PACK_SIZE and overlaps and PACK_SIZE % columns.stride == 0:
        # The barrier keeps the gradient's reshape out of the loop that rounds it.
        return lax.optimization_barrier(_packed_conv(axes, images, kernel))
    plan = convolution.choose_conv_plan(axes, len(images), inputs, outputs)
    is_direct = all(1 < axis.size <= min(axis.pixels, axis.output_size) for axis in axes)
    if plan.gathered_axes == 1 and is_direct and not is_bf16_matmul():
        # With many channels, a direct convolution has less memory traffic.
        return convolution.direct_conv(axes, images, kernel)
    return convolution.matmul_conv(plan, images, kernel)


def max_pool(images: Array, size: int, stride: int, padding: int = 0) -> Array:
    geometry = (size, size), (stride, stride), ((padding, padding),) * 2
    if not on_cpu():
        return nn.max_pool(images, *geometry)
    if size == stride and not padding:
        return windows.tiled_max_pool(images, size)
    return windows.window_max_pool(images, get_axes(images, *geometry))


def avg_pool_2x2(images: Array) -> Array:
    """Applies 2 × 2 average pooling, dropping an odd edge. A one-pixel map passes through."""
    batch, height, width, channels = images.shape
    if min(height, width) < 2:
        return images
    if on_cpu():
        return windows.window_avg_pool(images, get_axes(images, (2, 2), (2, 2), NO_PADDING))
    even = images[:, : height // 2 * 2, : width // 2 * 2]
    return even.reshape(batch, height // 2, 2, width // 2, 2, channels).mean((2, 4))


def dense_matmul(x: Array, kernel: Array, *dimensions: Any, **options: Any) -> Array:
    """Computes a dense layer's `lax.dot_general` of [..., I] inputs and an [I, O] kernel."""
    if not _is_cpu_float32(x):
        return lax.dot_general(x, kernel, *dimensions, **options)
    product = matmul.multiply_rounded(get_operand_dtype(), x.reshape(-1, len(kernel)), kernel)
    return product.reshape(*x.shape[:-1], -1)


def dot_product_attention(queries: Array, keys: Array, values: Array) -> Array:
    """Computes softmax attention on [B, N, heads, C] tokens."""
    scale = queries.shape[-1] ** -0.5
    if not _is_cpu_float32(queries):
        scores = jnp.einsum("bqhc,bkhc->bhqk", queries, keys).astype(jnp.float32)
        weights = nn.softmax(scores * scale).astype(values.dtype)
        return jnp.einsum("bhqk,bkhc->bqhc", weights, values)
    return matmul.cpu_attention(get_operand_dtype(), queries * scale, keys, values)


def _exact_gelu(x: Array) -> Array:
    return x * (0.5 + 0.5 * lax.erf(x * 0.5**0.5))


def _gelu_bwd(x: Array, gradient: Array) -> tuple[Array]:
    # The barrier makes XLA recompute the derivative from x instead of storing two more arrays.
    return jax.vjp(_exact_gelu, lax.optimization_barrier(x))[1](gradient)


_recomputed_gelu = jax.custom_vjp(_exact_gelu)
_recomputed_gelu.defvjp(lambda x: (_exact_gelu(x), x), _gelu_bwd)


def gelu(x: Array) -> Array:
    """Computes the exact GELU. JAX's is more precise in the tail, but twice as slow on CPU."""
    return _recomputed_gelu(x) if on_cpu() else nn.gelu(x, approximate=False)
