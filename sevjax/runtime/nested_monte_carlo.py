"""Nested Monte Carlo: a few samples of the backbone, each integrated over the Gaussian head.

Given the features, a Gaussian head's logits are Gaussian in closed form. Sampling them needs no
forward pass, and in the default posterior they account for nearly all of the variance.
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sevjax.bayes.curvature import Covariance, covariance_from_arrays
from sevjax.bayes.laplace import compute_gaussian_logits, matrix_sqrt, sample_moment_matched_noise
from sevjax.bayes.posteriors import Laplace, MeanField, Posterior
from sevjax.core.heads import Head
from sevjax.data.decoding import Split
from sevjax.models.network import HEAD_BIAS, HEAD_KERNEL, get_stage
from sevjax.runtime.hosts import gather_from_hosts
from sevjax.runtime.sampling import Sampler, summarize_samples
from sevjax.schemas.prediction import Prediction

# The number of samples of the head's Gaussian: in total, and at least per backbone draw.
TOTAL_POINTS, MIN_POINTS = 512, 64
# The size of the pilot run on validation examples that chooses the number of backbone draws.
PILOT_EXAMPLES, PILOT_DRAWS = 32, 16
# The allowed error relative to simple Monte Carlo. The margin covers the pilot run's noise.
MAX_ERROR_RATIO = 0.5
_MAX_ELEMENTS_PER_CALL = 1 << 22


class NestedLogits(NamedTuple):
    """The Gaussian logits of N examples under D backbone draws; see `GaussianLogits`.

    Attributes:
      means: The means [D, N, K].
      roots: The square roots [D, N, B, G, G] of each block's covariance.
      directions: The projection [K, B · G] from blocks to logits, or None for the identity.
    """

    means: Any
    roots: Any
    directions: Any

    def sample(self, noise: Array) -> Array:
        """Maps standard normal `noise` [D, H, B · G] to logits [D, H, N, K]."""
        blocks = noise.reshape(*noise.shape[:2], *self.roots.shape[2:4])
        block_offsets = jnp.einsum("dnbgh,dtbh->dtnbg", self.roots, blocks, precision="highest")
        offsets = block_offsets.reshape(*block_offsets.shape[:3], -1)
        if self.directions is not None:
            offsets = jnp.einsum("dtnr,kr->dtnk", offsets, self.directions, precision="highest")
        return self.means[:, None] + offsets


@dataclasses.dataclass(frozen=True)
class GaussianHead:
    """A Gaussian head on the host: mean-field `sigmas` in an optional `basis`, or Laplace."""

    kernel: np.ndarray
    bias: np.ndarray
    sigmas: Any = None
    basis: np.ndarray | None = None
    laplace: tuple[np.ndarray, Covariance] | None = None

    @classmethod
    def from_posterior(cls, posterior: Posterior) -> "GaussianHead | None":
        """Returns the head of `posterior`, or None if it is not Gaussian, as under dropout."""
        fields = {"kernel": posterior.weights[HEAD_KERNEL], "bias": posterior.weights[HEAD_BIAS]}
        if isinstance(posterior, Laplace):
            laplace = posterior.centre, covariance_from_arrays(posterior.covariance)
            return cls(**jax.device_get(fields | {"laplace": laplace}))
        if isinstance(posterior, MeanField) and HEAD_KERNEL in posterior.sigmas:
            sigmas, basis = posterior.sigmas[HEAD_KERNEL], posterior.bases.get(HEAD_KERNEL)
            return cls(**jax.device_get(fields | {"sigmas": sigmas, "basis": basis}))
        return None

    def compute_logits(self, features: np.ndarray) -> NestedLogits:
        """Returns the distribution of the logits for the head's inputs `features` [D, N, C]."""
        rows = features.reshape(-1, features.shape[-1])
        means, directions = rows @ self.kernel + self.bias, None
        if self.laplace:
            _, blocks, directions = compute_gaussian_logits(rows, means, *self.laplace)
        else:
            rotated = rows if self.basis is None else rows @ self.basis
            blocks = (np.square(rotated) @ np.square(self.sigmas))[..., None, None]
        batch_shape = features.shape[:2]
        roots = matrix_sqrt(blocks).reshape(*batch_shape, *blocks.shape[1:])
        return NestedLogits(
            means=means.reshape(*batch_shape, -1), roots=roots, directions=directions
        )

    def predict(self, head: Head, features: np.ndarray, samples: int) -> list[Prediction]:
        """Returns the prediction for `features` [D, N, C], in chunks that fit in memory."""
        draws, count, _ = features.shape
        means, roots, directions = self.compute_logits(features)
        points = max(max(TOTAL_POINTS, 4 * samples) // draws, MIN_POINTS)
        noise = _make_noise(draws, points, math.prod(roots.shape[2:4]))
        size = max(_MAX_ELEMENTS_PER_CALL // noise.size, 1)
        slices = (slice(start, start + size) for start in range(0, count, size))
        parts = (
            NestedLogits(means=means[:, rows], roots=roots[:, rows], directions=directions)
            for rows in slices
        )
        return [_summarize_points(head, part, noise) for part in parts]


class PilotResult(NamedTuple):
    """The pilot run's result. `backbone_draws` is None if simple Monte Carlo costs no more."""

    backbone_draws: int | None
    head_variance_fraction: float | None = None

    def to_json(self) -> dict[str, float]:
        draws, fraction = self.backbone_draws, self.head_variance_fraction
        content = {"backbone_draws": draws, "head_share_of_variance": fraction}
        return {key: value for key, value in content.items() if value is not None}


def choose_backbone_draws(
    sampler: Sampler, posterior: Posterior, head: Head, validation: Split, samples: int
) -> PilotResult:
    """Returns the minimum backbone draw count that is more accurate than `samples` full draws.

    Antithetic pairs are independent, so each estimator's squared error is its variance across pairs
    divided by the pair count. A pilot run estimates both, for the predictive mean and variance.
    """
    if (gaussian := GaussianHead.from_posterior(posterior)) is None:
        return PilotResult(None)
    if all(get_stage(path) == "head" for path in posterior.stochastic_paths):
        return PilotResult(1, 1.0)
    if samples <= 2:
        return PilotResult(None)
    split = validation.take(slice(None, None, math.ceil(len(validation) / PILOT_EXAMPLES)))
    batches = sampler.load_batches(split)
    results = list(sampler.run_samples(posterior, batches, PILOT_DRAWS, keep_all_features=True))
    outputs = np.concatenate([result.outputs for result in results], axis=1)[:, : len(split)]
    features = np.concatenate([result.features for result in results], axis=1)[:, : len(split)]
    logits = gaussian.compute_logits(features)
    # Common random numbers for the head leave the backbone as the only difference between draws.
    noise = _make_noise(1, MIN_POINTS, math.prod(logits.roots.shape[2:4])).repeat(PILOT_DRAWS, 0)
    nested, simple, fraction = jax.device_get(_compare_estimators(head, logits, noise, outputs))
    error_ratio = np.max(nested / np.maximum(simple, np.finfo(np.float32).tiny))
    pairs = np.clip(np.ceil(error_ratio * samples / 2 / MAX_ERROR_RATIO**2), 1, samples)
    draws = 2 * int(np.nan_to_num(pairs, nan=samples))
    # Hosts may round differently, but must run the same number of passes.
    draws = max(gather_from_hosts("choosing the number of draws", draws))
    return PilotResult(draws if draws < samples else None, float(fraction))


@functools.partial(jax.jit, static_argnums=0)
def _summarize_points(head: Head, logits: NestedLogits, noise: Array) -> Prediction:
    return summarize_samples(head, jnp.concatenate(logits.sample(noise)))


@functools.partial(jax.jit, static_argnums=0)
def _compare_estimators(
    head: Head, logits: NestedLogits, noise: Array, simple_logits: Array
) -> tuple[Array, Array, Array]:
    """Returns both estimators' squared errors per pair, and the head's fraction of the variance."""
    nested = head.probabilities(logits.sample(noise))
    mean = nested.mean((0, 1), keepdims=True)

    def compute_squared_errors(probabilities: Array) -> Array:
        pairs = probabilities.reshape(len(probabilities) // 2, -1, *mean.shape[2:]) - mean
        return jnp.stack([moment.mean(1).var(0).sum() for moment in (pairs, jnp.square(pairs))])

    total = nested.var((0, 1)).sum()
    fraction = jnp.where(total > 0, nested.var(1).mean(0).sum() / total, 1)
    nested_errors = compute_squared_errors(nested)
    return nested_errors, compute_squared_errors(head.probabilities(simple_logits)), fraction


@functools.lru_cache(maxsize=8)
def _make_noise(draws: int, points: int, dimensions: int) -> np.ndarray:
    """Returns moment-matched normal points [draws, points, dimensions], shuffled for each draw.

    Matching more than `points // 8` dimensions at once would destroy their stratification.
    """
    rng, width = np.random.default_rng(0), min(dimensions, points // 8)
    block = sample_moment_matched_noise(points - points % 2, width)

    def shuffle_points() -> np.ndarray:
        blocks = [rng.permutation(block) for _ in range(0, dimensions, width)]
        return rng.permutation(np.hstack(blocks)[:, :dimensions], axis=1)

    return np.stack([shuffle_points() for _ in range(draws)])
