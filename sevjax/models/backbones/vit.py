"""Vision transformers (Dosovitskiy et al., 2021), in the layouts of timm and of DINOv2.

Layer names match those libraries', so that their weights load. Attention consists of `nn.Dense`
layers, so that every inference method can intercept its kernels.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jax import Array

from sevjax.models.backbones import layers
from sevjax.models.lowering.primitives import dot_product_attention


class VitLayout(NamedTuple):
    """One library's layer names, and the options in which its architecture differs.

    Attributes:
      qkv: The name of one fused query, key and value projection, or the names of three.
      layer_scale: Whether each branch ends with LayerScale.
      pools_patches: Whether the head reads the mean patch token in addition to the class token.
    """

    patches: str
    class_token: str
    positions: str
    blocks: str
    qkv: tuple[str, ...]
    attention_output: str
    last_norm: str
    layer_scale: bool = False
    pools_patches: bool = False


TIMM = VitLayout(
    patches="patch_embed.proj",
    class_token="cls_token",
    positions="pos_embed",
    blocks="blocks",
    qkv=("attn.qkv",),
    attention_output="attn.proj",
    last_norm="norm",
)
DINOV2 = VitLayout(
    patches="embeddings.patch_embeddings.projection",
    class_token="embeddings.cls_token",
    positions="embeddings.position_embeddings",
    blocks="encoder.layer",
    qkv=tuple(f"attention.attention.{part}" for part in ("query", "key", "value")),
    attention_output="attention.output.dense",
    last_norm="layernorm",
    layer_scale=True,
    pools_patches=True,
)
CHANNELS_PER_HEAD = 64


class VitConfig(NamedTuple):
    layout: VitLayout
    patch: int
    width: int
    depth: int
    stochastic_depth: float = 0.0


def self_attention(x: Array, layout: VitLayout, name: str) -> Array:
    """Applies multi-head self-attention to [B, N, C] tokens."""
    width, names = x.shape[-1], layout.qkv
    projected = [layers.dense(x, 3 * width // len(names), f"{name}.{part}") for part in names]
    if len(projected) == 1:
        projected = jnp.split(projected[0], 3, -1)
    queries, keys, values = (y.reshape(*x.shape[:2], -1, CHANNELS_PER_HEAD) for y in projected)
    attended = dot_product_attention(queries, keys, values).reshape(x.shape)
    return layers.dense(attended, width, f"{name}.{layout.attention_output}")


def _apply_block(module: nn.Module, x: Array, config: VitConfig, index: int, train: bool) -> Array:
    layout, name = config.layout, f"{config.layout.blocks}.{index}"
    rate = config.stochastic_depth * index / (config.depth - 1)
    branches = lambda y: self_attention(y, layout, name), lambda y: layers.mlp(y, f"{name}.mlp")
    for number, branch in enumerate(branches, 1):
        output = branch(layers.layer_norm(x, f"{name}.norm{number}"))
        if layout.layer_scale:
            scale_name = f"{name}.layer_scale{number}.lambda1"
            output = layers.scale_channels(module, output, scale_name, 1.0)
        x = x + layers.DropBranch(rate)(output, train)
    return x


class Trunk(nn.Module):
    """Maps images to [B, 1 + patches, C] tokens, of which the first is the class token."""

    plan: VitConfig

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        layout, width, initializer = self.plan.layout, self.plan.width, nn.initializers.normal(0.02)
        patches = layers.embed_patches(x, width, self.plan.patch, layout.patches)
        token = self.param(layout.class_token, initializer, (1, 1, width)).astype(x.dtype)
        x = jnp.concatenate([token.repeat(len(x), 0), patches.reshape(len(x), -1, width)], 1)
        x += self.param(layout.positions, initializer, (1, *x.shape[1:])).astype(x.dtype)
        for index in range(self.plan.depth - 1):
            x = _apply_block(self, x, self.plan, index, train)
        return x


class LastBlock(nn.Module):
    plan: VitConfig

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        x = _apply_block(self, x, self.plan, self.plan.depth - 1, train)
        x = layers.layer_norm(x, self.plan.layout.last_norm)
        if not self.plan.layout.pools_patches:
            return x[:, 0]
        # Concatenated to every patch, the class token passes through the head's pooling unchanged.
        token, patches = jnp.broadcast_arrays(x[:, :1], x[:, 1:])
        grid_size = math.isqrt(patches.shape[1])
        return jnp.concatenate([token, patches], -1).reshape(len(x), grid_size, grid_size, -1)


def vit(
    layout: VitLayout, patch: int, width: int, depth: int, stochastic_depth: float = 0.0
) -> tuple[nn.Module, nn.Module]:
    config = VitConfig(
        layout=layout, patch=patch, width=width, depth=depth, stochastic_depth=stochastic_depth
    )
    return Trunk(config), LastBlock(config)


def resize_position_embeddings(
    positions: np.ndarray, token_count: int, layout: VitLayout
) -> np.ndarray:
    """Resizes [1, 1 + n², C] `positions` to `token_count` = 1 + m², as `layout`'s library does."""
    old_size, new_size = math.isqrt(positions.shape[1] - 1), math.isqrt(token_count - 1)
    build_matrix = _antialiased_bicubic_matrix if layout == TIMM else _bicubic_matrix
    centers = (np.arange(new_size) + 0.5) * old_size / new_size - 0.5
    matrix = build_matrix(old_size, centers)
    grid = positions[0, 1:].reshape(old_size, old_size, -1)
    grid = np.einsum("ia,jb,abc->ijc", matrix, matrix, grid, optimize=True)
    return np.concatenate([positions[:, :1], grid.reshape(1, new_size**2, -1)], 1, dtype=np.float32)


def _antialiased_bicubic_matrix(old_size: int, centers: np.ndarray) -> np.ndarray:
    """Returns the matrix of PyTorch's `interpolate(mode="bicubic", antialias=True)`."""
    distances = np.arange(old_size) - centers[:, None]
    weights = _cubic_kernel(distances / max(old_size / len(centers), 1), -0.5)
    return weights / weights.sum(1, keepdims=True)


def _bicubic_matrix(old_size: int, centers: np.ndarray) -> np.ndarray:
    """Returns the matrix without antialiasing, which has a sharper kernel and replicated edges."""
    indices = np.arange(-2, old_size + 2)
    weights = _cubic_kernel(indices - centers[:, None], -0.75)
    return weights @ np.eye(old_size)[indices.clip(0, old_size - 1)]


def _cubic_kernel(distances: np.ndarray, a: float) -> np.ndarray:
    """Evaluates the cubic convolution kernel of Keys (1981)."""
    x = np.abs(distances)
    near, far = (a + 2) * x**3 - (a + 3) * x**2 + 1, a * (x**3 - 5 * x**2 + 8 * x - 4)
    return np.select([x <= 1, x < 2], [near, far])
