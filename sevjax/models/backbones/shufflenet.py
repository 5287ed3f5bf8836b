"""ShuffleNetV2 1.0× (Ma et al., 2018). Layer names match torchvision's, so its weights load."""

import jax.numpy as jnp
from flax import linen as nn
from jax import Array

from sevjax.models.backbones.layers import BatchNorm, conv
from sevjax.models.lowering.primitives import max_pool


def _pointwise_conv(x: Array, features: int, name: str, index: int, train: bool) -> Array:
    x = conv(x, features, name=f"{name}.{index}")
    return nn.relu(BatchNorm(train, name=f"{name}.{index + 1}")(x))


def _separable_conv(x: Array, width: int, stride: int, name: str, index: int, train: bool) -> Array:
    x = conv(x, x.shape[-1], 3, stride, groups=x.shape[-1], name=f"{name}.{index}")
    x = BatchNorm(train, name=f"{name}.{index + 1}")(x)
    return _pointwise_conv(x, width, name, index + 2, train)


def _shuffle_stage(x: Array, number: int, units: int, features: int, train: bool) -> Array:
    """Applies `units` units. The first downsamples by 2; the others transform half the channels."""
    half = features // 2
    for unit in range(units):
        name = f"stage{number}.{unit}"
        if unit == 0:
            shortcut, y, stride = _separable_conv(x, half, 2, f"{name}.branch1", 0, train), x, 2
        else:
            (shortcut, y), stride = jnp.split(x, 2, -1), 1
        y = _pointwise_conv(y, half, f"{name}.branch2", 0, train)
        y = _separable_conv(y, half, stride, f"{name}.branch2", 3, train)
        # The channel shuffle interleaves the two halves.
        x = jnp.stack([shortcut, y], -1).reshape(*y.shape[:-1], features)
    return x


class Trunk(nn.Module):
    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        x = BatchNorm(train, name="conv1.1")(conv(x, 24, 3, 2, name="conv1.0"))
        x = nn.relu(max_pool(x, 3, 2, 1))
        return _shuffle_stage(_shuffle_stage(x, 2, 4, 116, train), 3, 8, 232, train)


class LastBlock(nn.Module):
    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        return _pointwise_conv(_shuffle_stage(x, 4, 4, 464, train), 1024, "conv5", 0, train)


def shufflenet_v2() -> tuple[nn.Module, nn.Module]:
    return Trunk(), LastBlock()
