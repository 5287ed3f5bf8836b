"""The backbone for precomputed features, which only standardizes them for the head."""

import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jax import Array

LINEAR = "linear"


class Standardise(nn.Module):
    """Flattens its input and standardizes it with statistics that training does not update."""

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        x = x.reshape(len(x), -1)
        mean = self.variable("batch_stats", "mean", jnp.zeros, x.shape[1:]).value
        scale = self.variable("batch_stats", "scale", jnp.ones, x.shape[1:]).value
        return (x - mean[None]) / scale[None]


def compute_standardization_weights(features: np.ndarray) -> dict[str, np.ndarray]:
    """Returns the weights of a `Standardise` trunk for [N, ...] training `features`."""
    features = features.reshape(len(features), -1)
    mean = features.mean(axis=0, dtype=np.float64).astype(np.float32)
    centered = features - mean
    std = np.sqrt(np.einsum("nc,nc->c", centered, centered, dtype=np.float64) / len(features))
    # A constant feature's standard deviation is rounding error, which must not be amplified.
    scale = np.where(std > 1e-6 * np.abs(mean), std, np.maximum(np.abs(mean), 1))
    return {"batch_stats/trunk/mean": mean, "batch_stats/trunk/scale": scale.astype(np.float32)}
