"""MobileNetV2 (Sandler et al., 2018) and EfficientNet (Tan and Le, 2019), with timm's layer names.

Both consist of inverted residual blocks. EfficientNet adds SiLU and squeeze-and-excitation, and
follows timm's `efficientnet_b4`, which pads symmetrically.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from flax import linen as nn
from jax import Array

from sevjax.models.backbones.layers import BatchNorm, DropBranch, compute_drop_rates, conv


class StageConfig(NamedTuple):
    """A stage of blocks with the same width. Only the first block applies `stride`."""

    blocks: int
    features: int
    kernel_size: int
    stride: int
    expansion: int = 6


class MobileNetConfig(NamedTuple):
    """A network of inverted residual blocks.

    `stem` and `top` are the widths before and after them. `use_se` adds squeeze-and-excitation.
    """

    stem: int
    stages: tuple[StageConfig, ...]
    top: int
    activation: Callable[[Array], Array]
    use_se: bool = False
    stochastic_depth: float = 0.0


def _squeeze_and_excite(x: Array, features: int, name: str) -> Array:
    """Gates each channel by a function of the globally pooled map (Hu et al., 2018)."""
    pooled = jnp.mean(x, (1, 2), keepdims=True)
    pooled = nn.silu(conv(pooled, features, bias=True, name=f"{name}.conv_reduce"))
    return x * nn.sigmoid(conv(pooled, x.shape[-1], bias=True, name=f"{name}.conv_expand"))


def _inverted_residual(
    x: Array, config: MobileNetConfig, stage: StageConfig, name: str, drop_rate: float, train: bool
) -> Array:
    expands, channels = stage.expansion > 1, x.shape[-1] * stage.expansion
    has_skip = stage.stride == 1 and x.shape[-1] == stage.features
    norms = (f"{name}.bn{number}" for number in (1, 2, 3))
    y = x
    if expands:
        y = conv(y, channels, name=f"{name}.conv_pw")
        y = config.activation(BatchNorm(train, name=next(norms))(y))
    size, stride = stage.kernel_size, stage.stride
    y = conv(y, channels, size, stride, groups=channels, name=f"{name}.conv_dw")
    y = config.activation(BatchNorm(train, name=next(norms))(y))
    if config.use_se:
        y = _squeeze_and_excite(y, x.shape[-1] // 4, f"{name}.se")
    y = conv(y, stage.features, name=f"{name}.conv_pwl" if expands else f"{name}.conv_pw")
    y = BatchNorm(train, starts_silent=has_skip, name=next(norms))(y)
    return x + DropBranch(drop_rate)(y, train) if has_skip else y


def mobilenet_stage(x: Array, config: MobileNetConfig, index: int, train: bool) -> Array:
    stage, block_counts = config.stages[index], [stage.blocks for stage in config.stages]
    rates = compute_drop_rates(block_counts, config.stochastic_depth)[index]
    for block, rate in enumerate(rates):
        x = _inverted_residual(x, config, stage, f"blocks.{index}.{block}", rate, train)
        stage = stage._replace(stride=1)
    return x


class Trunk(nn.Module):
    plan: MobileNetConfig

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        x = conv(x, self.plan.stem, 3, 2, name="conv_stem")
        x = self.plan.activation(BatchNorm(train, name="bn1")(x))
        for index in range(len(self.plan.stages) - 1):
            x = mobilenet_stage(x, self.plan, index, train)
        return x


class LastBlock(nn.Module):
    plan: MobileNetConfig

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        x = mobilenet_stage(x, self.plan, len(self.plan.stages) - 1, train)
        x = conv(x, self.plan.top, name="conv_head")
        return self.plan.activation(BatchNorm(train, name="bn2")(x))


def mobilenet_v2(stochastic_depth: float = 0.0) -> tuple[nn.Module, nn.Module]:
    stages = (
        StageConfig(blocks=1, features=16, kernel_size=3, stride=1, expansion=1),
        StageConfig(blocks=2, features=24, kernel_size=3, stride=2),
        StageConfig(blocks=3, features=32, kernel_size=3, stride=2),
        StageConfig(blocks=4, features=64, kernel_size=3, stride=2),
        StageConfig(blocks=3, features=96, kernel_size=3, stride=1),
        StageConfig(blocks=3, features=160, kernel_size=3, stride=2),
        StageConfig(blocks=1, features=320, kernel_size=3, stride=1),
    )
    config = MobileNetConfig(stem=32, stages=stages, top=1280, activation=nn.relu6)
    config = config._replace(stochastic_depth=stochastic_depth)
    return Trunk(config), LastBlock(config)


def efficientnet_b4(stochastic_depth: float = 0.0) -> tuple[nn.Module, nn.Module]:
    stages = (
        StageConfig(blocks=2, features=24, kernel_size=3, stride=1, expansion=1),
        StageConfig(blocks=4, features=32, kernel_size=3, stride=2),
        StageConfig(blocks=4, features=56, kernel_size=5, stride=2),
        StageConfig(blocks=6, features=112, kernel_size=3, stride=2),
        StageConfig(blocks=6, features=160, kernel_size=5, stride=1),
        StageConfig(blocks=8, features=272, kernel_size=5, stride=2),
        StageConfig(blocks=2, features=448, kernel_size=3, stride=1),
    )
    config = MobileNetConfig(stem=48, stages=stages, top=1792, activation=nn.silu, use_se=True)
    config = config._replace(stochastic_depth=stochastic_depth)
    return Trunk(config), LastBlock(config)
