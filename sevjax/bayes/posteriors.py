"""Posteriors over a network's weights: the common result of every inference method."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from flax import struct
from jax import Array

from sevjax.bayes.curvature import covariance_from_arrays
from sevjax.models.network import HEAD_BIAS, HEAD_KERNEL, Weights, get_stage


def sample_normal_like(key: Array, templates: Weights) -> Weights:
    """Returns standard normal noise in each template's shape. One PRNG call compiles fastest."""
    paths = sorted(templates)
    ends = np.cumsum([math.prod(templates[path].shape) for path in paths])
    noise = jax.lax.optimization_barrier(jax.random.normal(key, (ends[-1],)))
    parts = zip(paths, jnp.split(noise, ends[:-1]), strict=True)
    return {path: part.reshape(templates[path].shape) for path, part in parts}


def add_offsets(weights: Weights, offsets: Weights, bases: Weights) -> Weights:
    """Adds `offsets` to their kernels. For a kernel in `bases`, the offset is in that basis."""
    result = {}
    for path, offset in offsets.items():
        if path in bases:
            offset = (bases[path] @ offset.reshape(-1, offset.shape[-1])).reshape(offset.shape)
        result[path] = weights[path] + offset
    return result


class Posterior(struct.PyTreeNode):
    """A point estimate of the weights. Subclasses make some of the weights stochastic.

    `kind` and `stored_keys`, which maps each field to its key, are part of the saved model format.
    """

    kind: ClassVar[str] = "point"
    stored_keys: ClassVar[dict[str, str]] = {"weights": "weights"}
    weights: Weights

    def to_arrays(self) -> dict[str, Any]:
        """Returns the fields as nested dictionaries of arrays, under their stored keys."""
        return {key: getattr(self, field) for field, key in self.stored_keys.items()}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Any]) -> Self:
        """Inverts `to_arrays`. Raises KeyError for an unknown key, TypeError for a missing one."""
        fields = {key: field for field, key in cls.stored_keys.items()}
        return cls(**{fields[key]: value for key, value in arrays.items()})

    @property
    def stochastic_paths(self) -> tuple[str, ...]:
        """The paths of the weights that differ between samples."""
        return ()

    def get_sample_count(self, requested_count: int) -> int:
        return requested_count if self.stochastic_paths else 1

    def sample(self, key: Array, index: Array) -> Weights:
        """Returns the stochastic weights of sample `index`, a function of `key` and `index`."""
        return {}

    def get_next_sample(
        self, previous: Weights | None, index: int, draw_sample: Callable[[], Weights]
    ) -> Weights:
        """Returns sample `index`, derived from the `previous` sample or from `draw_sample()`."""
        return draw_sample()


class MeanField(Posterior):
    """A factorized Gaussian: kernel = mean + U (σ ⊙ ε), with standard normal ε.

    U is the identity, except for the kernels in `bases`. For those it is an orthogonal [fan-in,
    fan-in] matrix, and the Gaussians are independent along its columns.
    """

    kind: ClassVar[str] = "mean_field"
    stored_keys: ClassVar = {"weights": "weights", "sigmas": "sigmas", "bases": "bases"}
    sigmas: Weights
    bases: Weights = struct.field(default_factory=dict)

    @property
    def stochastic_paths(self) -> tuple[str, ...]:
        return tuple(self.sigmas)

    def sample(self, key: Array, index: Array) -> Weights:
        # Samples are antithetic pairs, which cancels the first-order noise in their mean.
        noise = sample_normal_like(jax.random.fold_in(key, index // 2), self.sigmas)
        sign = 1 - 2 * (index % 2)
        offsets = {path: sign * sigma * noise[path] for path, sigma in self.sigmas.items()}
        return add_offsets(self.weights, offsets, self.bases)

    def get_next_sample(
        self, previous: Weights | None, index: int, draw_sample: Callable[[], Weights]
    ) -> Weights:
        # Reflecting the first sample of an antithetic pair is faster than drawing its noise again.
        return _reflect_sample(self.weights, previous) if previous and index % 2 else draw_sample()


@jax.jit
def _reflect_sample(means: Weights, sample: Weights) -> Weights:
    return {path: 2 * means[path].reshape(value.shape) - value for path, value in sample.items()}


class Laplace(Posterior):
    """A Gaussian head with correlated weights, over the features minus their mean `centre`.

    `covariance` holds the fields of a `BlockCovariance` or a `KroneckerCovariance`.
    """

    kind: ClassVar[str] = "laplace"
    stored_keys: ClassVar = {"weights": "weights", "centre": "centre", "covariance": "covariance"}
    centre: Any
    covariance: Weights

    @property
    def stochastic_paths(self) -> tuple[str, ...]:
        return HEAD_KERNEL, HEAD_BIAS

    def sample(self, key: Array, index: Array) -> Weights:
        covariance = covariance_from_arrays(self.covariance)
        noise = jax.random.normal(jax.random.fold_in(key, index // 2), covariance.noise_shape)
        # Samples are antithetic pairs, as in `MeanField`.
        offsets = covariance.transform_noise((1 - 2 * (index % 2)) * noise)
        return {
            HEAD_KERNEL: self.weights[HEAD_KERNEL] + offsets[:-1],
            HEAD_BIAS: self.weights[HEAD_BIAS] + offsets[-1] - self.centre @ offsets[:-1],
        }


class Dropout(Posterior):
    """MC dropout (Gal and Ghahramani, 2016), with one input mask per kernel for a whole batch.

    Each rate has the shape of its mask, or is a scalar if the input axis is the second to last.
    """

    kind: ClassVar[str] = "dropout"
    stored_keys: ClassVar = {"weights": "weights", "rates": "rates"}
    rates: Weights

    @property
    def stochastic_paths(self) -> tuple[str, ...]:
        return tuple(self.rates)

    def sample(self, key: Array, index: Array) -> Weights:
        keys = jax.random.split(jax.random.fold_in(key, index), len(self.rates))
        sample = {}
        for layer_key, (path, rate) in zip(keys, sorted(self.rates.items()), strict=True):
            kernel = self.weights[path]
            shape = jnp.shape(rate)
            if not shape:
                # A depthwise kernel has one input per output, so mask its output axis.
                shape = keep_axes(kernel.shape, [-2 if kernel.shape[-2:-1] > (1,) else -1])
            sample[path] = kernel * sample_dropout_mask(layer_key, rate, shape)
        return sample


def keep_axes(shape: tuple[int, ...], axes: Iterable[int]) -> tuple[int, ...]:
    """Returns `shape` with every dimension that is not in `axes` set to 1."""
    axis_set = {axis % len(shape) for axis in axes}
    return tuple(length if axis in axis_set else 1 for axis, length in enumerate(shape))


def sample_dropout_mask(key: Array, rate: Array | float, shape: tuple[int, ...]) -> Array:
    return jax.random.bernoulli(key, 1 - rate, shape) / (1 - rate)


class StoredSamples(Posterior):
    """Samples stacked on a leading axis: the members of an ensemble, or MCMC draws."""

    kind: ClassVar[str] = "draws"
    stored_keys: ClassVar = {"weights": "weights", "draws": "draws"}
    draws: Weights

    @property
    def stochastic_paths(self) -> tuple[str, ...]:
        return tuple(self.draws)

    def get_sample_count(self, requested_count: int) -> int:
        return len(next(iter(self.draws.values())))

    def sample(self, key: Array, index: Array) -> Weights:
        return {path: jnp.asarray(draws)[index] for path, draws in self.draws.items()}


POSTERIORS = {cls.kind: cls for cls in (Posterior, MeanField, Laplace, Dropout, StoredSamples)}


def merge_ensemble_members(members: Sequence[Weights]) -> StoredSamples:
    """Returns the posterior of a network with a `Backbones` trunk, from each member's weights.

    Each member becomes one stored sample of the head, which is zero outside that member's features.
    """
    weights = {
        path.replace("/", f"/trunk/members_{index}/", 1): weight
        for index, member in enumerate(members)
        for path, weight in member.items()
        if get_stage(path) != "head"
    }
    kernels = scipy.linalg.block_diag(*(member[HEAD_KERNEL] for member in members))
    heads = {
        HEAD_KERNEL: np.stack(np.hsplit(kernels, len(members))),
        HEAD_BIAS: np.stack([member[HEAD_BIAS] for member in members]),
    }
    return StoredSamples(weights | {path: draws.mean(0) for path, draws in heads.items()}, heads)
