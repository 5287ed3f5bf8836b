"""Out-of-distribution (OOD) detection by the Mahalanobis distance of intermediate features.

The inputs of several layers are recorded during the forward pass, and each layer gets one Gaussian,
as in Lee et al. (2018) and, for chest X-rays, Anthony and Kamnitsas (2023). Only means and
covariances are stored, so the detector holds no data about an individual image.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import get_opaque_trace_state

from sevjax.models.layer_hooks import Layer, intercept_layers
from sevjax.models.network import HEAD_KERNEL, Network, global_pool

MAX_LAYERS = 10
# The range of relative depths to select layers from. Later layers are invariant to nuisance
# factors that the labels do not depend on, such as the scanner.
START_FRACTION, END_FRACTION = 0.15, 0.65
# Narrower inputs are the image itself. Wider ones are mostly inside a branch, and slow to fit.
MIN_CHANNELS, MAX_CHANNELS = 5, 512
# No other axis is likely to have this length, so it identifies the batch axis.
_SENTINEL_BATCH_SIZE = 1009

# Each layer keeps this many principal components, and one variance for the residual subspace.
MAX_AXES, IMAGES_PER_AXIS = 64, 4
# The regularizer that is added to every variance, as a fraction of the mean variance.
RIDGE = 1e-3
# Wider features are reduced to this width, since the cost is cubic in the width.
MAX_FEATURES = 2048
# Features count as centered if their squared mean is below this fraction of their variance, as
# standardized embeddings are. Their direction is uninformative, so they are not normalized.
CENTERED_THRESHOLD = 0.05
_EPS = 1e-12

LayerFeatures = Mapping[str, np.ndarray]


def select_feature_layers(network: Network) -> tuple[str, ...]:
    """Returns the kernel paths of up to `MAX_LAYERS` evenly spaced layers, and of the head.

    Among adjacent layers, it selects the one with the widest input up to `MAX_CHANNELS`. That input
    is the residual stream, which carries more information than a bottleneck.
    """
    widths: dict[str, int] = {}

    def record_width(path: str, x: Array) -> None:
        if x.ndim > 1 and len(x) == _SENTINEL_BATCH_SIZE and x.shape[-1] >= MIN_CHANNELS:
            widths.setdefault(path, x.shape[-1])

    def run_network(weights: dict[str, Array], images: Array) -> None:
        with _observe_inputs(record_width):
            network.apply(weights, images)

    images = jax.ShapeDtypeStruct((_SENTINEL_BATCH_SIZE, *network.image_shape), jnp.float32)
    jax.eval_shape(run_network, network.shapes, images)
    paths = [path for path in widths if path != HEAD_KERNEL]
    if len(paths) > MAX_LAYERS:
        paths = paths[int(START_FRACTION * len(paths)) : round(END_FRACTION * len(paths))]

    def rank_layer(path: str) -> int:
        return widths[path] if widths[path] <= MAX_CHANNELS else -widths[path]

    groups = [group.tolist() for group in np.array_split(paths, MAX_LAYERS) if len(group)]
    return *(max(group, key=rank_layer) for group in groups), HEAD_KERNEL


@contextlib.contextmanager
def record_layer_features(paths: Collection[str]) -> Iterator[dict[str, Array]]:
    """Yields a dictionary that collects the pooled [B, C] inputs of the layers in `paths`."""
    features: dict[str, Array] = {}

    def record_input(path: str, x: Array) -> None:
        if path in paths and path not in features:
            features[path] = global_pool(x)

    with _observe_inputs(record_input):
        yield features


def _observe_inputs(fn: Callable[[str, Array], None]) -> contextlib.AbstractContextManager[None]:
    """Passes each layer's input to `fn`, except inside `nn.scan`, `nn.remat` or `nn.jit`."""
    outer_trace = get_opaque_trace_state()

    def observe_layer(layer: Layer, x: Array) -> Array:
        if get_opaque_trace_state() == outer_trace:
            fn(layer.path, x)
        return layer.call(x)

    return intercept_layers(observe_layer)


class Gaussian(NamedTuple):
    """A probabilistic PCA model: `mean` [C], orthonormal `axes` [C, R] and `variances` [R + 1].

    The last variance applies to the subspace that is orthogonal to `axes`.
    """

    mean: np.ndarray
    axes: np.ndarray
    variances: np.ndarray

    @classmethod
    def fit(cls, points: np.ndarray, max_axes: int) -> Self:
        mean = points.mean(0)
        centered = points - mean
        values, vectors = np.linalg.eigh(centered.T @ centered / len(points))
        values, vectors = values[::-1].clip(0), vectors[:, ::-1]
        rank = min(max_axes, len(mean) - 1)
        variances = np.append(values[:rank], values[rank:].mean()) + RIDGE * values.mean() + _EPS
        mean, axes = np.asarray(mean, np.float32), np.asarray(vectors[:, :rank], np.float32)
        return cls(mean=mean, axes=axes, variances=np.asarray(variances, np.float32))

    def compute_log_distance(self, points: np.ndarray) -> np.ndarray:
        """Returns the [N] log squared Mahalanobis distances of [N, C] `points`."""
        centered = points - self.mean
        projected = centered @ self.axes
        residual = np.square(centered - projected @ self.axes.T).sum(1) / self.variances[-1]
        return np.log(np.square(projected) @ (1 / self.variances[:-1]) + residual + _EPS)


@dataclasses.dataclass(frozen=True)
class MahalanobisDetector:
    """An OOD detector that models the training images' features.

    Attributes:
      gaussians: Each layer's Gaussian, keyed by the path of its kernel.
      scales: The [mean, standard deviation] of each layer's log distance on the training images.
      last_layer: The full-rank Gaussian of the head's unnormalized input. It is the baseline in the
        corruption benchmark, and is not stored.
    """

    gaussians: dict[str, Gaussian]
    scales: dict[str, np.ndarray]
    last_layer: Gaussian | None = None

    @classmethod
    def fit(cls, layer_features: LayerFeatures) -> Self:
        """Fits the detector to each layer's [N, C] features of the training images."""
        gaussians, scales = {}, {}
        for path, features in layer_features.items():
            points = _reduce_width(features)
            if np.square(points.mean(0)).sum() >= CENTERED_THRESHOLD * points.var(0).sum():
                points = _power_normalize(points)
            gaussians[path] = Gaussian.fit(points, min(MAX_AXES, len(points) // IMAGES_PER_AXIS))
            distances = gaussians[path].compute_log_distance(points)
            scales[path] = np.array([distances.mean(), distances.std() or 1], np.float32)
        last_layer = Gaussian.fit(_reduce_width(layer_features[HEAD_KERNEL]), MAX_FEATURES)
        return cls(gaussians=gaussians, scales=scales, last_layer=last_layer)

    def compute_ood_scores(self, layer_features: LayerFeatures) -> np.ndarray:
        """Returns float32 [N] OOD scores: the mean of the layers' standardized log distances."""
        z_scores = []
        for path, (mean, std) in sorted(self.scales.items()):
            gaussian, points = self.gaussians[path], _reduce_width(layer_features[path])
            # Normalization appends a column, so the width shows whether `fit` normalized.
            if len(gaussian.mean) > points.shape[1]:
                points = _power_normalize(points)
            z_scores.append((gaussian.compute_log_distance(points) - mean) / std)
        return np.mean(z_scores, axis=0).astype(np.float32)

    def compute_last_layer_scores(self, layer_features: LayerFeatures) -> np.ndarray | None:
        if self.last_layer is None:
            return None
        points = _reduce_width(layer_features[HEAD_KERNEL])
        return self.last_layer.compute_log_distance(points).astype(np.float32)

    def to_arrays(self) -> dict[str, Any]:
        return {
            path: {"mean": mean, "axes": axes, "variances": variances, "scale": self.scales[path]}
            for path, (mean, axes, variances) in self.gaussians.items()
        }

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Any]) -> Self:
        gaussians = {
            path: Gaussian(mean=layer["mean"], axes=layer["axes"], variances=layer["variances"])
            for path, layer in arrays.items()
        }
        return cls(gaussians, scales={path: layer["scale"] for path, layer in arrays.items()})


def _power_normalize(features: np.ndarray) -> np.ndarray:
    """Returns the L2-normalized signed square roots of `features`, with the log norm appended.

    Sparsely active channels are heavy-tailed, and the root makes them more Gaussian. The norm
    tracks image contrast, and as a single coordinate it cannot dominate the channel pattern.
    """
    roots = np.sign(features) * np.sqrt(np.abs(features))
    norms = np.linalg.norm(roots, axis=1, keepdims=True) + _EPS
    return np.hstack([roots / norms, np.log(norms)])


def _reduce_width(features: np.ndarray) -> np.ndarray:
    """Returns float64 `features`, with adjacent columns summed to at most `MAX_FEATURES`."""
    width = features.shape[1]
    if width <= MAX_FEATURES:
        return features.astype(np.float64)
    return np.add.reduceat(features, np.arange(0, width, -(-width // MAX_FEATURES)), 1, np.float64)
