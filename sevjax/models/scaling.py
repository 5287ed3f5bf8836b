"""The input normalization that a backbone expects."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from sevjax.errors import InputError
from sevjax.models.layer_hooks import Layer, LayerHook
from sevjax.models.lowering.primitives import add_broadcast, convolve

# The values of `model.input_scaling` that are not a preset or explicit values.
SCALING_FROM_WEIGHTS, NO_SCALING = "own", "none"


@dataclasses.dataclass(frozen=True)
class Scaling:
    """Computes (pixel − mean) / std for pixels in [0, 1], like torchvision's `Normalize`.

    `mean` and `std` hold one value for all channels, or one each for red, green and blue. With
    three values, a grayscale image is broadcast to three channels, as is usual in PyTorch.
    """

    mean: tuple[float, ...]
    std: tuple[float, ...]

    @classmethod
    def from_mean_std(cls, mean: float | Iterable[float], std: float | Iterable[float]) -> Self:
        """Raises ValueError unless both hold one or three finite numbers, with `std` above 0."""
        means, stds = np.broadcast_arrays(np.array(mean, float, ndmin=1), np.array(std, float))
        pairs = list(zip(means.tolist(), stds.tolist(), strict=True))
        if len(pairs) not in (1, 3) or not all(abs(m) < math.inf > s > 0 for m, s in pairs):
            raise ValueError("`mean` and `std` need one or three finite values, with `std` above 0")
        count = 1 if len(set(pairs)) == 1 else 3
        return cls(mean=tuple(means[:count].tolist()), std=tuple(stds[:count].tolist()))

    def __call__(self, images: Array) -> Array:
        """Normalizes [B, H, W, C] `images` in [-1, 1]."""
        mean, std = np.array([self.mean, self.std], np.float32)[:, None, None, None]
        pixels = (images.astype(jnp.float32) + 1) / 2
        return ((pixels - mean) / std).astype(images.dtype)

    def build_fused_hook(self, gray: Array, scaled: Array) -> LayerHook:
        """Returns a hook that runs the stem on 1-channel `gray` instead of `scaled = self(gray)`.

        Each scaled channel is gain × gray + offset. The gains are fused into the kernel, and the
        offsets give one map for the whole batch. That is not a bias, since padding has no offset.
        """
        mean, std = np.array([self.mean, self.std], np.float32)[:, None, None, :, None]
        gains, offsets = 0.5 / std, (0.5 - mean) / std

        def fuse_stem(layer: Layer, x: Array) -> Array:
            # A user-defined layer may use its kernel for more than a convolution.
            is_plain_conv = getattr(layer.module, "conv_general_dilated", None) is convolve
            if x is not scaled or not is_plain_conv or layer.module.use_bias:
                return layer.call(x)
            kernel: Array = layer.module.get_variable("params", "kernel")
            gray_kernel = (kernel * gains).sum(2, keepdims=True)
            offset_kernel = (kernel * offsets).sum(2, keepdims=True)
            offset_map = layer.apply_kernel(jnp.ones_like(gray[:1]), offset_kernel)
            return add_broadcast(layer.apply_kernel(gray, gray_kernel), offset_map)

        return fuse_stem


IMAGENET = Scaling((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
MINUS_ONE_TO_ONE = Scaling((0.5,), (0.5,))


def parse_scaling(text: str) -> Scaling | None:
    """Parses `model.input_scaling`.

    Args:
      text: "imagenet", the values of black and white as "BLACK,WHITE", "MEANS/STDS",
        `SCALING_FROM_WEIGHTS` or `NO_SCALING`.

    Returns:
      The scaling that `text` specifies, or None for `SCALING_FROM_WEIGHTS` and `NO_SCALING`.

    Example:
      >>> parse_scaling("-4,4")
      Scaling(mean=(0.5,), std=(0.125,))
    """
    presets = {SCALING_FROM_WEIGHTS: None, NO_SCALING: None, "imagenet": IMAGENET}
    if text.casefold() in presets:
        return presets[text.casefold()]
    try:
        parts = [list(map(float, part.strip(" ()[]").split(","))) for part in text.split("/")]
        if len(parts) == 2:
            return Scaling.from_mean_std(*parts)
        [[black, white]] = parts
        return Scaling.from_mean_std(-black / (white - black), 1 / (white - black))
    except (ValueError, ZeroDivisionError):
        raise InputError(
            f"model.input_scaling is {text!r}; pass the values of black and white, as in "
            "-1024,1024, or means and standard deviations of pixels from 0 to 1, as in "
            f"0.485,0.456,0.406/0.229,0.224,0.225, or one of {', '.join(presets)}."
        ) from None
