"""LeNet-5 (LeCun et al., 1998), modernized with ReLU, max pooling and padded convolutions."""

import jax
from flax import linen as nn
from jax import Array

from sevjax.models.backbones.layers import conv
from sevjax.models.lowering.primitives import max_pool

MAP_SIZE = 7


class Trunk(nn.Module):
    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        x = max_pool(nn.relu(conv(x, 6, 5, bias=True, name="conv1")), 2, 2)
        x = max_pool(nn.relu(conv(x, 16, 5, bias=True, name="conv2")), 2, 2)
        # 28 px images give this map size. Resizing others keeps the parameter count constant.
        return jax.image.resize(x, (len(x), MAP_SIZE, MAP_SIZE, x.shape[-1]), "linear")


class LastBlock(nn.Module):
    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        x = x.reshape(len(x), -1)
        for name, features in (("dense1", 120), ("dense2", 84)):
            initializer = nn.initializers.he_normal()
            x = nn.relu(nn.Dense(features, dtype=x.dtype, kernel_init=initializer, name=name)(x))
        return x


def lenet5() -> tuple[nn.Module, nn.Module]:
    return Trunk(), LastBlock()
