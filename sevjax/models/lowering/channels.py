"""Channel-wise operations: BatchNorm's affine transform, and DenseNet's copy-free concatenation."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from sevjax.models.lowering.matmul import apply_as_uint16, cast_bits, is_bf16_matmul


def scale_and_shift(
    images: Array, gain: Array, shift: Array, bf16_copy: Array | None = None
) -> Array:
    """Returns `images * gain + shift`. The backward pass saves `bf16_copy`, if given."""
    pixels = images.reshape(-1, len(gain))
    if not is_bf16_matmul() or images.dtype != jnp.float32:
        return _apply_affine(pixels, gain, shift).astype(images.dtype).reshape(images.shape)
    bf16_copy = None if bf16_copy is None else bf16_copy.reshape(pixels.shape)
    return _bfloat16_affine(pixels, bf16_copy, gain, shift).reshape(images.shape)


def _apply_affine(pixels: Array, gain: Array, shift: Array) -> Array:
    return pixels * gain[None] + shift[None]


@jax.custom_vjp
def _bfloat16_affine(pixels: Array, bf16_copy: Array | None, gain: Array, shift: Array) -> Array:
    """Applies the transform, with the gradient stored in bfloat16 since it is read three times."""
    return _apply_affine(pixels, gain, shift)


@jax.jit
def _affine_fwd(
    pixels: Array, bf16_copy: Array | None, gain: Array, shift: Array
) -> tuple[Array, tuple[Array, Array]]:
    saved_pixels = pixels if bf16_copy is None else bf16_copy
    return _apply_affine(cast_bits(saved_pixels, jnp.float32), gain, shift), (saved_pixels, gain)


@jax.jit
def _affine_bwd(saved: tuple[Array, Array], gradient: Array) -> tuple[Array, None, Array, Array]:
    pixels, gain = saved
    rounded = lax.optimization_barrier(cast_bits(gradient, jnp.bfloat16))
    # XLA fuses a cast into a sum only if nothing else reads it, so each sum reads a separate view.
    left, right = (view.astype(jnp.float32) for view in lax.optimization_barrier((rounded, pixels)))
    d_gain, d_shift = (left * right).sum(0), rounded.astype(jnp.float32).sum(0)
    return cast_bits(rounded, jnp.float32) * gain[None], None, d_gain, d_shift


_bfloat16_affine.defvjp(_affine_fwd, _affine_bwd)


@jax.custom_jvp
def _select_unless_differentiated(fast: Array, differentiable: Array) -> Array:
    """Selects one of two equal arrays. The compiler eliminates the other one's computation."""
    return fast


_select_unless_differentiated.defjvp(lambda values, tangents: (values[1], tangents[1]))


class ConcatBuffer(NamedTuple):
    """A feature map that gains channels, both `concatenated` and written in place into `buffer`.

    The backward pass needs every earlier map, so under differentiation only `concatenated` is
    computed. With bfloat16 matmuls on CPU, BatchNorm saves `bf16_copy` instead.
    """

    concatenated: Array
    buffer: Array
    bf16_copy: Array | None

    @classmethod
    def from_images(cls, images: Array, extra_channels: int) -> Self:
        buffer = _pad_channels(lax.stop_gradient(images), 0, extra_channels)
        copy = _to_bfloat16(images) if is_bf16_matmul() else None
        return cls(concatenated=images, buffer=buffer, bf16_copy=copy)

    def append(self, new: Array) -> "ConcatBuffer":
        start = self.concatenated.shape[-1]
        buffer = lax.dynamic_update_slice_in_dim(self.buffer, lax.stop_gradient(new), start, -1)
        copy = None if self.bf16_copy is None else _append_bfloat16(self.bf16_copy, new)
        # Without the barrier, a GPU fuses all earlier writes into each read.
        buffer = lax.optimization_barrier(buffer)
        concatenated = jnp.concatenate([self.concatenated, new], -1)
        return ConcatBuffer(concatenated=concatenated, buffer=buffer, bf16_copy=copy)

    def read(self) -> Array:
        channel_count = self.concatenated.shape[-1]
        return _select_unless_differentiated(self.buffer[..., :channel_count], self.concatenated)


def _pad_channels(images: Array, before: int, after: int) -> Array:
    return jnp.pad(images, ((0, 0), (0, 0), (0, 0), (before, after)))


def _to_bfloat16(images: Array) -> Array:
    return cast_bits(lax.stop_gradient(images), jnp.bfloat16)


@jax.jit
def _append_bfloat16(old: Array, new: Array) -> Array:
    return lax.optimization_barrier(apply_as_uint16(_concat_by_padding, old, _to_bfloat16(new)))


def _concat_by_padding(old: Array, new: Array) -> Array:
    """Concatenates on all cores. XLA's concatenate copies each layer's few channels separately."""
    return _pad_channels(old, 0, new.shape[-1]) + _pad_channels(new, old.shape[-1], 0)
