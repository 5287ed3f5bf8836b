"""DenseNet-BC (Huang et al., 2017). Layer names match torchvision's, so that its weights load."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax import Array

from sevjax.models.backbones.layers import BatchNorm, Moments, conv
from sevjax.models.lowering.channels import ConcatBuffer
from sevjax.models.lowering.primitives import avg_pool_2x2, max_pool


def _dense_block(
    x: Array, number: int, layer_count: int, growth: int, norm_name: str, train: bool
) -> Array:
    """Applies a dense block, followed by the BatchNorm `norm_name` and a ReLU."""
    # Every layer normalizes all earlier channels, so compute each channel's moments only once.
    moments = Moments.from_images(x) if train else None
    features = ConcatBuffer.from_images(x, layer_count * growth)
    for layer in range(1, layer_count + 1):
        name = f"features.denseblock{number}.denselayer{layer}"
        y = features.read()
        y = BatchNorm(train, name=f"{name}.norm1")(y, moments, features.bf16_copy)
        y = conv(nn.relu(y), 4 * growth, name=f"{name}.conv1")
        y = nn.relu(BatchNorm(train, name=f"{name}.norm2")(y))
        y = conv(y, growth, 3, name=f"{name}.conv2")
        features = features.append(y)
        if train:
            moments = jax.tree.map(jnp.append, moments, Moments.from_images(y))
    y = BatchNorm(train, name=norm_name)(features.read(), moments, features.bf16_copy)
    return nn.relu(y)


class Trunk(nn.Module):
    blocks: Sequence[int]
    growth: int

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        x = conv(x, 2 * self.growth, 7, 2, name="features.conv0")
        x = max_pool(nn.relu(BatchNorm(train, name="features.norm0")(x)), 3, 2, 1)
        for number, layer_count in enumerate(self.blocks, 1):
            name = f"features.transition{number}"
            x = _dense_block(x, number, layer_count, self.growth, f"{name}.norm", train)
            # Pooling commutes with a pointwise convolution, which is 4 times cheaper after it.
            x = conv(avg_pool_2x2(x), x.shape[-1] // 2, name=f"{name}.conv")
        return x


class LastBlock(nn.Module):
    number: int
    layers: int
    growth: int

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        return _dense_block(x, self.number, self.layers, self.growth, "features.norm5", train)


def densenet(blocks: Sequence[int], growth: int) -> tuple[nn.Module, nn.Module]:
    return Trunk(tuple(blocks[:-1]), growth), LastBlock(len(blocks), blocks[-1], growth)
