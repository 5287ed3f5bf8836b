"""The likelihood of a linear head on fixed features, its Hessian and the resulting covariance.

There are N examples, C features and K logits. The head is one [D, K] matrix over D = C + 1 inputs:
the centered features, followed by a constant 1 for the bias. The K logits are projected onto R
directions: the labels themselves for sigmoids, and for a softmax the K − 1 directions along which
its output changes. The directions form B independent blocks of G directions each.
"""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Self

import numpy as np
import scipy

from sevjax.errors import InputError

# The prior σ of the logit at the mean features. It matters only for a label that is constant.
BIAS_PRIOR_SIGMA = 5.0
MAX_FEATURES = 16_384
_CHUNK_SIZE = 1 << 21

STRUCTURES = ("auto", "exact", "kronecker")
# A Kronecker factor is estimated from this many examples per input, subject to a minimum.
_EXAMPLES_PER_INPUT, _MIN_EXAMPLES = 8, 8192
# float32 sums can leave the Hessian of collinear features slightly indefinite.
_JITTER = 1e-5


def iterate_row_chunks(row_count: int, width: int) -> Iterator[slice]:
    """Yields slices that split `row_count` rows of `width` values into cache-sized chunks."""
    size = max(_CHUNK_SIZE // width, 1)
    return (slice(start, start + size) for start in range(0, row_count, size))


def build_inputs(features: np.ndarray, feature_mean: np.ndarray) -> np.ndarray:
    """Centers [..., C] `features` and appends a constant 1, which gives float32 [..., D] inputs."""
    inputs = np.ones((*features.shape[:-1], len(feature_mean) + 1), np.float32)
    np.subtract(features, feature_mean, out=inputs[..., :-1], casting="same_kind")
    return inputs


def get_prior_precisions(prior_sigma: float, width: int) -> np.ndarray:
    """Returns the [D] prior precisions of the weights, followed by that of the bias."""
    return np.append(np.full(width - 1, prior_sigma**-2.0), BIAS_PRIOR_SIGMA**-2)


@dataclasses.dataclass(frozen=True)
class RegressionData:
    """The data that define the likelihood of a linear head.

    Attributes:
      features: [N, C] features.
      feature_mean: [C], the mean of `features`.
      successes: float32 [N, K] binomial success counts, usually 1 or 0.
      trials: float32 [N, K] binomial trial counts. 0 means that the label is unknown.
      softmax: Whether the labels are mutually exclusive. Each row of `trials` is then constant.
    """

    features: np.ndarray
    feature_mean: np.ndarray
    successes: np.ndarray
    trials: np.ndarray
    softmax: bool

    @classmethod
    def from_features(
        cls, features: np.ndarray, successes: np.ndarray, trials: np.ndarray, softmax: bool
    ) -> Self:
        if features.shape[1] > MAX_FEATURES:
            raise InputError(
                f"There are {features.shape[1]:,} features, and a Laplace posterior takes at most "
                f"{MAX_FEATURES:,}. Pool them, or keep their principal components."
            )
        parts = (features[rows] for rows in iterate_row_chunks(*features.shape))
        total = sum(np.asarray(np.ones(len(part), np.float32) @ part, np.float64) for part in parts)
        return cls(
            features=features,
            feature_mean=np.asarray(total / len(features), np.float32),
            successes=np.asarray(successes, np.float32),
            trials=np.asarray(trials, np.float32),
            softmax=softmax,
        )

    @property
    def width(self) -> int:
        """D, the number of inputs including the bias."""
        return len(self.feature_mean) + 1

    def get_inputs(self, rows: np.ndarray | slice) -> np.ndarray:
        return build_inputs(self.features[rows], self.feature_mean)

    def compute_probabilities(self, logits: np.ndarray) -> np.ndarray:
        return self._apply_link(logits)[0]

    def compute_loss_and_gradient(
        self, logits: np.ndarray, rows: np.ndarray | slice = slice(None)
    ) -> tuple[float, np.ndarray]:
        """Returns the negative log-likelihood of `rows`, and its gradient in their `logits`."""
        probabilities, log_normalizers = self._apply_link(logits)
        successes, trials = self.successes[rows], self.trials[rows]
        exposures = successes if self.softmax else trials
        loss = np.sum(exposures * log_normalizers - successes * logits, dtype=np.float64)
        return float(loss), trials * probabilities - successes

    def _apply_link(self, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the probabilities, and the logarithms of their normalizers."""
        if self.softmax:
            max_logit = logits.max(axis=-1, keepdims=True)
            odds = np.exp(logits - max_logit)
            total = odds.sum(axis=-1, keepdims=True)
            return odds / total, max_logit + np.log(total)
        log_normalizers = np.maximum(logits, 0) + np.log1p(np.exp(-np.abs(logits)))
        return np.exp(logits - log_normalizers), log_normalizers


class BlockCovariance(NamedTuple):
    """A full covariance for each block: one per sigmoid (G = 1), or one for a softmax (B = 1).

    Attributes:
      directions: [K, R], with orthonormal columns.
      roots: [B, G · D, G · D] square-root factors. Each block's covariance is root @ root.T.
    """

    directions: np.ndarray
    roots: np.ndarray

    @property
    def block_size(self) -> int:
        return self.directions.shape[1] // len(self.roots)

    @property
    def noise_shape(self) -> tuple[int, ...]:
        return self.roots.shape[:2]

    def transform_noise(self, noise: Any) -> Any:
        """Transforms standard normal `noise` to a zero-mean [D, K] sample of the head."""
        projected = (self.roots @ noise[..., None]).reshape(self.directions.shape[1], -1)
        return projected.T @ self.directions.T

    def compute_logit_covariance(self, inputs: np.ndarray) -> np.ndarray:
        """Returns the [n, B, m · G, m · G] logit covariances of [n, m, D] `inputs`, in n groups."""
        (group_count, group_size, width), (block_count, length, _) = inputs.shape, self.roots.shape
        whitened = inputs.reshape(-1, width) @ self.roots.reshape(-1, width, length)
        whitened = whitened.reshape(block_count, -1, group_count, group_size, length)
        whitened = whitened.transpose(2, 0, 3, 1, 4).reshape(group_count, block_count, -1, length)
        return whitened @ whitened.swapaxes(-1, -2)


class KroneckerCovariance(NamedTuple):
    """A covariance that is diagonal in a Kronecker-factored eigenbasis (George et al., 2018).

    Attributes:
      directions: [K, R], with orthonormal columns.
      axes: An orthogonal [D, D] basis of the inputs, which all directions share.
      sigmas: [D, R] standard deviations along each axis and direction.
    """

    directions: np.ndarray
    axes: np.ndarray
    sigmas: np.ndarray

    @property
    def block_size(self) -> int:
        return 1

    @property
    def noise_shape(self) -> tuple[int, ...]:
        return self.sigmas.shape

    def transform_noise(self, noise: Any) -> Any:
        return self.axes @ (self.sigmas * noise) @ self.directions.T

    def compute_logit_covariance(self, inputs: np.ndarray) -> np.ndarray:
        group_count, group_size, width = inputs.shape
        rotated = (inputs.reshape(-1, width) @ self.axes).reshape(inputs.shape)
        products = (rotated[:, :, None] * rotated[:, None]).reshape(-1, width)
        covariances = products @ np.square(self.sigmas)
        return covariances.reshape(group_count, group_size, group_size, -1).transpose(0, 3, 1, 2)


Covariance = BlockCovariance | KroneckerCovariance


def covariance_to_arrays(covariance: Covariance) -> dict[str, np.ndarray]:
    """Returns the arrays of `covariance` under their stored keys."""
    if isinstance(covariance, BlockCovariance):
        return {"directions": covariance.directions, "roots": covariance.roots}
    directions, axes, sigmas = covariance.directions, covariance.axes, covariance.sigmas
    return {"directions": directions, "axes": axes, "sigmas": sigmas}


def covariance_from_arrays(arrays: Mapping[str, Any]) -> Covariance:
    """Inverts `covariance_to_arrays`."""
    directions = arrays["directions"]
    if "roots" in arrays:
        return BlockCovariance(directions=directions, roots=arrays["roots"])
    return KroneckerCovariance(directions=directions, axes=arrays["axes"], sigmas=arrays["sigmas"])


class LogitCurvature(NamedTuple):
    """Each example's Hessian in its logits: trials · p (1 − p), or trials · (diag p − p pᵀ).

    Attributes:
      probabilities: [N, K] predicted probabilities p.
      trials: [N, K] binomial trial counts.
      softmax: Whether the second formula applies.
      directions: [K, R] orthonormal directions in logit space.
    """

    probabilities: np.ndarray
    trials: np.ndarray
    softmax: bool
    directions: np.ndarray

    @classmethod
    def from_logits(cls, data: RegressionData, logits: np.ndarray) -> Self:
        p, directions = data.compute_probabilities(logits), np.eye(logits.shape[1])
        if data.softmax:
            # Use the summed Hessian's eigenvectors, excluding the constant shift of all logits.
            basis, weighted = scipy.linalg.helmert(len(directions)).T, p * data.trials
            total = np.diag(weighted.sum(axis=0, dtype=np.float64)) - weighted.T @ p
            directions = basis @ np.linalg.eigh(basis.T @ total @ basis)[1]
        directions = directions.astype(np.float32)
        return cls(probabilities=p, trials=data.trials, softmax=data.softmax, directions=directions)

    def take(self, rows: np.ndarray | slice) -> Self:
        return self._replace(probabilities=self.probabilities[rows], trials=self.trials[rows])

    def compute_diagonal(self) -> np.ndarray:
        """Returns the [N, R] curvature along each direction."""
        p = self.probabilities
        if not self.softmax:
            return self.trials * p * (1 - p)
        variance = p @ np.square(self.directions) - np.square(p @ self.directions)
        return self.trials[:, :1] * np.maximum(variance, 0)

    def compute_row(self, direction: int) -> np.ndarray:
        """Returns the [N, R] row `direction` of each example's softmax Hessian."""
        means = self.probabilities @ self.directions[:, [direction]]
        centered = self.directions[:, direction] - means
        return (self.trials * self.probabilities * centered) @ self.directions


class Spectrum(NamedTuple):
    """The eigenvalues of the weights' Hessian after marginalizing out the biases."""

    eigenvalues: np.ndarray
    bias_log_det: float

    def compute_occam_penalty(self, prior_sigma: float) -> float:
        """Returns ½ log det (posterior precision / prior precision), up to a constant."""
        return (np.log1p(self.eigenvalues * prior_sigma**2).sum() + self.bias_log_det) / 2


@dataclasses.dataclass(frozen=True)
class ExactCurvature:
    """The exact Hessian. `blocks` is float64 [B, G · D, G · D], as in `BlockCovariance`."""

    directions: np.ndarray
    blocks: np.ndarray
    width: int

    @classmethod
    def from_logits(cls, data: RegressionData, logits: np.ndarray) -> Self:
        curvature = LogitCurvature.from_logits(data, logits)
        count, width = curvature.directions.shape[1], data.width
        blocks = np.zeros((count, width, width * (count if data.softmax else 1)))
        # Use larger chunks than usual, since each one is accumulated into the whole Hessian.
        for rows in iterate_row_chunks(len(data.features), blocks.shape[-1] // 4 + 1):
            inputs, chunk = data.get_inputs(rows), curvature.take(rows)
            roots = np.sqrt(chunk.compute_diagonal())
            for direction, block in enumerate(blocks):
                if data.softmax:
                    weighted = chunk.compute_row(direction)[:, :, None] * inputs[:, None]
                    block += inputs.T @ weighted.reshape(len(inputs), -1)
                else:
                    # BLAS multiplies an array by its own transpose at half the cost.
                    weighted = inputs * roots[:, direction, None]
                    block += weighted.T @ weighted
        blocks = blocks.reshape(-1, *blocks.shape[-1:] * 2)
        return cls(directions=curvature.directions, blocks=blocks, width=width)

    @functools.cached_property
    def spectrum(self) -> Spectrum:
        is_bias = np.arange(self.blocks.shape[-1]) % self.width == self.width - 1
        eigenvalues, bias_log_det = [], 0.0
        for block in self.blocks:
            bias_block = block[is_bias][:, is_bias] + np.eye(is_bias.sum()) / BIAS_PRIOR_SIGMA**2
            cross_block = block[is_bias][:, ~is_bias]
            schur = block[~is_bias][:, ~is_bias]
            schur -= cross_block.T @ np.linalg.solve(bias_block, cross_block)
            eigenvalues.append(np.linalg.eigvalsh(schur))
            bias_log_det += np.linalg.slogdet(bias_block)[1]
        return Spectrum(np.concatenate(eigenvalues).clip(0), bias_log_det)

    def to_covariance(self, prior_sigma: float) -> BlockCovariance:
        length = self.blocks.shape[-1]
        prior = np.tile(get_prior_precisions(prior_sigma, self.width), length // self.width)
        roots = np.empty(self.blocks.shape, np.float32)
        for root, block in zip(roots, self.blocks, strict=True):
            upper = scipy.linalg.cholesky(block + np.diag(prior + _JITTER * block.diagonal()))
            root[:] = scipy.linalg.lapack.dtrtri(upper)[0]
        return BlockCovariance(self.directions, roots)


@dataclasses.dataclass(frozen=True)
class KroneckerCurvature:
    """A factored Hessian, whose diagonal along `axes` (bias last) and `directions` is `scales`."""

    directions: np.ndarray
    axes: np.ndarray
    scales: np.ndarray

    @classmethod
    def from_logits(
        cls, data: RegressionData, logits: np.ndarray, axes: np.ndarray | None = None
    ) -> Self:
        curvature = LogitCurvature.from_logits(data, logits)
        weights, rng = curvature.compute_diagonal(), np.random.default_rng(0)
        # Weight all directions equally, so that a rare label's examples are sampled too.
        importance = weights @ (1 / (weights.sum(axis=0) + 1e-20))
        sample_size = max(_EXAMPLES_PER_INPUT * data.width, _MIN_EXAMPLES)
        if axes is None:
            rows, counts = _priority_sample(importance, sample_size, rng)
            weighted = data.get_inputs(rows)
            weighted *= np.sqrt(counts * importance[rows])[:, None]
            moments = (weighted.T @ weighted)[:-1, :-1]
            _, principal = scipy.linalg.eigh(moments, driver="evd")
            axes = scipy.linalg.block_diag(principal, np.float32(1))
        # Resample, since the examples that determined the axes would exaggerate their differences.
        rows, counts = _priority_sample(importance, sample_size, rng)
        squares = data.get_inputs(rows) @ axes
        scales = np.square(squares, out=squares).T @ (counts[:, None] * weights[rows])
        return cls(directions=curvature.directions, axes=axes, scales=scales.astype(np.float64))

    @property
    def spectrum(self) -> Spectrum:
        bias_log_det = np.log(self.scales[-1] + BIAS_PRIOR_SIGMA**-2).sum()
        return Spectrum(self.scales[:-1].ravel(), bias_log_det)

    def to_covariance(self, prior_sigma: float) -> KroneckerCovariance:
        precisions = self.scales + get_prior_precisions(prior_sigma, len(self.axes))[:, None]
        sigmas = np.asarray(precisions**-0.5, np.float32)
        return KroneckerCovariance(directions=self.directions, axes=self.axes, sigmas=sigmas)


def _priority_sample(
    importance: np.ndarray, sample_size: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Samples about `sample_size` rows by `importance`, and returns their indices and weights."""
    if len(importance) <= sample_size:
        return np.arange(len(importance)), np.ones(len(importance), np.float32)
    # Priority sampling (Duffield et al., 2007), under which weighted sums are unbiased.
    priorities = importance / (1 - rng.random(len(importance), np.float32))
    threshold = np.partition(priorities, -sample_size - 1)[-sample_size - 1]
    rows = np.flatnonzero(priorities > threshold)
    return rows, np.maximum(1, threshold / importance[rows])
