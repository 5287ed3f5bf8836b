"""ConvNeXt (Liu et al., 2022). Layer names match timm's, so that its weights load."""

from collections.abc import Sequence

import jax.numpy as jnp
from flax import linen as nn
from jax import Array, lax

from sevjax.models.backbones import layers

# With this LayerScale, every block is initialized close to the identity.
INITIAL_LAYER_SCALE = 1e-6


def _convnext_stage(
    module: nn.Module, x: Array, index: int, features: int, rates: Sequence[float], train: bool
) -> Array:
    """Applies one block per drop rate in `rates`. All stages but the first downsample by 2."""
    if index:
        x = layers.layer_norm(x, f"stages.{index}.downsample.0")
        x = layers.embed_patches(x, features, 2, f"stages.{index}.downsample.1")
    for block, rate in enumerate(rates):
        name = f"stages.{index}.blocks.{block}"
        branch = layers.conv(x, features, 7, groups=features, bias=True, name=f"{name}.conv_dw")
        branch = layers.mlp(layers.layer_norm(branch, f"{name}.norm"), f"{name}.mlp")
        branch = layers.scale_channels(module, branch, f"{name}.gamma", INITIAL_LAYER_SCALE)
        x = x + layers.DropBranch(rate)(branch, train)
    return x


class PooledNorm(nn.Module):
    """Normalizes the map by its pooled LayerNorm statistics, keeping it for activation maps."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        scale = self.param("scale", nn.initializers.ones, x.shape[-1:])
        bias = self.param("bias", nn.initializers.zeros, x.shape[-1:])
        pooled = x.astype(jnp.float32).mean((1, 2), keepdims=True)
        mean, variance = pooled.mean(-1, keepdims=True), pooled.var(-1, keepdims=True)
        normalized = (x - mean) * lax.rsqrt(variance + layers.NORM_EPSILON)
        return (normalized * scale[None, None, None] + bias[None, None, None]).astype(x.dtype)


class Trunk(nn.Module):
    width: int
    rates: Sequence[Sequence[float]]

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        x = layers.layer_norm(layers.embed_patches(x, self.width, 4, "stem.0"), "stem.1")
        for index, rates in enumerate(self.rates):
            x = _convnext_stage(self, x, index, self.width * 2**index, rates, train)
        return x


class LastBlock(nn.Module):
    number: int
    rates: Sequence[float]

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        x = _convnext_stage(self, x, self.number, 2 * x.shape[-1], self.rates, train)
        return PooledNorm(name="head.norm")(x)


def convnext(
    blocks: Sequence[int], width: int, stochastic_depth: float = 0.0
) -> tuple[nn.Module, nn.Module]:
    rates = layers.compute_drop_rates(blocks, stochastic_depth)
    return Trunk(width, rates[:-1]), LastBlock(len(blocks) - 1, rates[-1])
