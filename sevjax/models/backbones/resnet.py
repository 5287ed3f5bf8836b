"""ResNet (He et al., 2016) and Wide ResNet (Zagoruyko and Komodakis, 2016), with timm's names."""

from collections.abc import Sequence

from flax import linen as nn
from jax import Array

from sevjax.models.backbones.layers import BatchNorm, DropBranch, compute_drop_rates, conv
from sevjax.models.lowering.primitives import max_pool

# A residual branch: each convolution's kernel size, and its channel count in the first stage.
Branch = tuple[tuple[int, int], ...]
BASIC: Branch = ((3, 64), (3, 64))
BOTTLENECK: Branch = ((1, 64), (3, 64), (1, 256))
WIDE_BOTTLENECK: Branch = ((1, 128), (3, 128), (1, 256))


def _residual_block(
    x: Array, branch: Branch, stride: int, name: str, drop_rate: float, train: bool
) -> Array:
    y = x
    strided_layer = [size for size, _ in branch].index(3) + 1
    for number, (size, features) in enumerate(branch, 1):
        is_last = number == len(branch)
        conv_stride = stride if number == strided_layer else 1
        y = conv(y, features, size, conv_stride, name=f"{name}.conv{number}")
        y = BatchNorm(train, starts_silent=is_last, name=f"{name}.bn{number}")(y)
        y = y if is_last else nn.relu(y)
    if y.shape != x.shape:
        x = conv(x, y.shape[-1], 1, stride, name=f"{name}.downsample.0")
        x = BatchNorm(train, name=f"{name}.downsample.1")(x)
    return nn.relu(x + DropBranch(drop_rate)(y, train))


def resnet_stage(
    x: Array, index: int, rates: Sequence[float], branch: Branch, train: bool
) -> Array:
    """Applies one block per drop rate. Later stages downsample by 2 and double the channels."""
    branch = tuple((size, features * 2 ** (index - 1)) for size, features in branch)
    for block, rate in enumerate(rates):
        stride = 2 if index > 1 and block == 0 else 1
        x = _residual_block(x, branch, stride, f"layer{index}.{block}", rate, train)
    return x


class Trunk(nn.Module):
    rates: Sequence[Sequence[float]]
    branch: Branch

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        x = BatchNorm(train, name="bn1")(conv(x, 64, 7, 2, name="conv1"))
        x = nn.relu(max_pool(x, 3, 2, 1))  # These commute, and pooling first is cheaper.
        for index, rates in enumerate(self.rates, 1):
            x = resnet_stage(x, index, rates, self.branch, train)
        return x


class LastBlock(nn.Module):
    number: int
    rates: Sequence[float]
    branch: Branch

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        return resnet_stage(x, self.number, self.rates, self.branch, train)


def resnet(
    block_counts: Sequence[int], branch: Branch, stochastic_depth: float = 0.0
) -> tuple[nn.Module, nn.Module]:
    rates = compute_drop_rates(block_counts, stochastic_depth)
    return Trunk(rates[:-1], branch), LastBlock(len(block_counts), rates[-1], branch)
