"""Layers that the architectures share, with PyTorch's padding and momentum."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jax import Array, lax

from sevjax.models.lowering.channels import scale_and_shift
from sevjax.models.lowering.primitives import convolve, dense_matmul, gelu

NORM_EPSILON = 1e-6


def conv(
    images: Array,
    features: int,
    size: int = 1,
    stride: int = 1,
    *,
    name: str,
    groups: int = 1,
    bias: bool = False,
    padding: int | None = None,
) -> Array:
    """Applies a new `nn.Conv` in the dtype of `images`. `padding` defaults to `size // 2`."""
    return nn.Conv(
        features,
        (size, size),
        (stride, stride),
        padding=size // 2 if padding is None else padding,
        feature_group_count=groups,
        use_bias=bias,
        dtype=images.dtype,
        kernel_init=nn.initializers.he_normal(),
        conv_general_dilated=convolve,
        name=name,
    )(images)


def embed_patches(images: Array, features: int, size: int, name: str) -> Array:
    """Embeds each complete `size` × `size` patch. A map smaller than one patch is zero-padded."""
    padding = [(0, max(size - length, 0)) for length in images.shape[1:3]]
    images = jnp.pad(images, [(0, 0), *padding, (0, 0)])
    return conv(images, features, size, size, bias=True, padding=0, name=name)


def dense(x: Array, features: int, name: str) -> Array:
    """Applies a new `nn.Dense` in the dtype of `x`."""
    return nn.Dense(features, dtype=x.dtype, dot_general=dense_matmul, name=name)(x)


def mlp(x: Array, name: str) -> Array:
    """Applies the two-layer MLP of a transformer or ConvNeXt block."""
    hidden = gelu(dense(x, 4 * x.shape[-1], f"{name}.fc1"))
    return dense(hidden, x.shape[-1], f"{name}.fc2")


def layer_norm(x: Array, name: str) -> Array:
    return nn.LayerNorm(NORM_EPSILON, dtype=x.dtype, name=name)(x)


def scale_channels(module: nn.Module, x: Array, name: str, initial_value: float) -> Array:
    """Applies LayerScale (Touvron et al., 2021): per-channel gains that `module` learns."""
    gains = module.param(name, nn.initializers.constant(initial_value), x.shape[-1:])
    return x * lax.expand_dims(gains.astype(x.dtype), range(x.ndim - 1))


class DropBranch(nn.Module):
    """Stochastic depth (Huang et al., 2016): in training, zeroes a branch for random examples."""

    rate: float

    def __call__(self, branch: Array, train: bool) -> Array:
        if not (train and self.rate):
            return branch
        shape = (len(branch), *(1,) * (branch.ndim - 1))
        keep_mask = jax.random.bernoulli(self.make_rng("dropout"), 1 - self.rate, shape)
        return jnp.where(keep_mask, branch / (1 - self.rate), 0)


def compute_drop_rates(blocks: Sequence[int], max_rate: float) -> tuple[tuple[float, ...], ...]:
    """Returns the drop rates of stages with `blocks` blocks, rising linearly to `max_rate`."""
    stages = np.split(np.linspace(0, max_rate, sum(blocks)), np.cumsum(blocks)[:-1])
    return tuple(tuple(rates.tolist()) for rates in stages)


class Moments(NamedTuple):
    """Each channel's mean and variance over a batch."""

    mean: Array
    variance: Array

    @classmethod
    def from_images(cls, images: Array) -> "Moments":
        pixels = images.reshape(-1, images.shape[-1]).astype(jnp.float32)
        mean = pixels.mean(0)
        return cls(mean, nn.relu(jnp.square(pixels).mean(0) - jnp.square(mean)))


class BatchNorm(nn.Module):
    """Batch normalization that accepts precomputed batch `moments`.

    `starts_silent` initializes the scale to zero. At the end of a residual branch, this makes a new
    block the identity, which helps a deep network train from scratch (Goyal et al., 2017). See
    `scale_and_shift` for `bf16_copy`.
    """

    train: bool
    starts_silent: bool = False
    momentum: float = 0.9
    epsilon: float = 1e-5

    @nn.compact
    def __call__(
        self, images: Array, moments: Moments | None = None, bf16_copy: Array | None = None
    ) -> Array:
        shape = images.shape[-1:]
        scale = self.param("scale", nn.initializers.constant(0 if self.starts_silent else 1), shape)
        bias = self.param("bias", nn.initializers.zeros, shape)
        running = (
            self.variable("batch_stats", "mean", jnp.zeros, shape),
            self.variable("batch_stats", "var", jnp.ones, shape),
        )
        if self.train:
            moments = moments or Moments.from_images(images)
            for average, value in zip(running, moments, strict=True):
                average.value = self.momentum * average.value + (1 - self.momentum) * value
        else:
            moments = Moments(running[0].value, running[1].value)
        gain = scale * lax.rsqrt(moments.variance + self.epsilon)
        shift = bias - moments.mean * gain
        return scale_and_shift(images, gain, shift, bf16_copy)
