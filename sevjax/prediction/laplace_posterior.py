"""The result of `sevjax.laplace`: a Gaussian posterior over a linear head, and its policy."""

import dataclasses
import functools
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import safetensors
import safetensors.numpy
from jax import Array

from sevjax.bayes.curvature import Covariance, covariance_from_arrays, covariance_to_arrays
from sevjax.bayes.laplace import GaussianLogits, compute_gaussian_logits, matrix_sqrt
from sevjax.core.heads import Head
from sevjax.core.uncertainty import entropy
from sevjax.errors import InputError
from sevjax.files.storage import replace_atomically, wrap_schema_errors
from sevjax.policy.policy import Policy
from sevjax.prediction.table import build_prediction_table
from sevjax.runtime.sampling import summarize_samples
from sevjax.schemas.prediction import Prediction
from sevjax.tables.features import Features, read_features, read_logits

_FILE_KIND, _FILE_FORMAT = "sevjax laplace", 1
# The trapezoid rule over ±6 σ, which stays accurate when a wide logit makes the sigmoid a step.
_GRID = np.linspace(-6, 6, 65, dtype=np.float32)
_GRID_WEIGHTS = np.exp(-(_GRID**2) / 2) / np.exp(-(_GRID**2) / 2).sum()
_MAX_ELEMENTS_PER_CALL = 1 << 19


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class LaplacePosterior:
    """A Gaussian posterior over the weights of a linear head, ready to predict.

    Attributes:
      kernel: [C, L], the mean weights.
      bias: [L].
      prior_sigma: The prior's standard deviation on each weight.
      structure: The structure of the Hessian: "exact" or "kronecker".
      policy: Converts probabilities to decisions and flags.
      head: The labels, their tree, and whether they have sigmoids or a softmax.
      feature_mean: [C], the point on which features are centered for `covariance`.
      covariance: The covariance of the weights.
      noise: [T, L − 1], the fixed samples that a softmax is averaged over; empty for sigmoids.
      feature_names: The features' column names, if they had any.
      needs_logits: Whether `kernel` and `bias` cannot reproduce the user's logits.
      keeps_probabilities: Whether probabilities come from the mean logits, and not from averaging
        over the posterior.
    """

    kernel: np.ndarray
    bias: np.ndarray
    prior_sigma: float
    structure: str
    policy: Policy
    head: Head
    feature_mean: np.ndarray
    covariance: Covariance
    noise: np.ndarray
    feature_names: tuple[str, ...]
    needs_logits: bool
    keeps_probabilities: bool

    def __repr__(self) -> str:
        return (
            f"LaplacePosterior({len(self.kernel):,} features, {len(self.bias):,} labels, "
            f"prior_sigma={self.prior_sigma:.3g}, {self.structure})"
        )

    def predict(self, features: Any, *, logits: Any = None, ids: Any = None) -> pd.DataFrame:
        """Returns the table of `sevjax.predict` for new examples.

        Args:
          features: [M, C], as for `sevjax.laplace`.
          logits: [M, L], your model's logits, to use instead of the mean head's.
          ids: [M], for the column `path`. By default a DataFrame's index, or the row numbers.
        """
        examples = self.read_inputs(features, "features")
        prediction = self.integrate_logits(self.compute_gaussians(examples, logits))
        return build_prediction_table(examples.get_ids(ids), prediction, self.policy)

    def logits(self, features: Any, *, logits: Any = None) -> tuple[np.ndarray, np.ndarray]:
        """Returns the [M, L] means and [M, L, L] covariances of the logits, in closed form.

        A softmax is invariant to a shift of all its logits, so its covariances omit that direction.
        """
        gaussians = self.compute_gaussians(self.read_inputs(features, "features"), logits)
        return gaussians.means, gaussians.compute_covariances()

    def save(self, file: str | os.PathLike[str]) -> None:
        """Writes one safetensors file, which `sevjax.load_laplace` reads. It holds no example."""
        arrays = {"kernel": self.kernel, "bias": self.bias, "centre": self.feature_mean}
        arrays |= {"noise": self.noise, **covariance_to_arrays(self.covariance)}
        metadata = {
            "kind": _FILE_KIND,
            "format": _FILE_FORMAT,
            "policy": self.policy.to_json(),
            "head": self.head.to_json(),
            "prior_sigma": self.prior_sigma,
            "structure": self.structure,
            "columns": self.feature_names,
            "needs_logits": self.needs_logits,
            "keeps_probabilities": self.keeps_probabilities,
        }
        arrays = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
        with replace_atomically(Path(file).expanduser()) as temporary:
            temporary.write_bytes(safetensors.numpy.save(arrays, {"sevjax": json.dumps(metadata)}))

    @classmethod
    def load(cls, file: str | os.PathLike[str]) -> Self:
        try:
            with safetensors.safe_open(Path(file).expanduser(), "numpy") as stored:
                text, names = (stored.metadata() or {}).get("sevjax", "{}"), stored.keys()
                arrays = {name: stored.get_tensor(name) for name in names}
        except (OSError, safetensors.SafetensorError) as error:
            raise InputError(f"{file} cannot be read as a saved posterior: {error}") from None
        with wrap_schema_errors(file, "a Laplace posterior"):
            metadata = json.loads(text)
            if metadata.get("kind") != _FILE_KIND:
                raise InputError(f"{file} was not written by a Laplace posterior's `save`.")
            if metadata["format"] != _FILE_FORMAT:
                raise InputError(
                    f"{file} has format {metadata['format']!r}, and this sevjax reads format "
                    f"{_FILE_FORMAT}. Upgrade sevjax."
                )
            policy = Policy.from_json(metadata["policy"])
            return cls(
                kernel=arrays.pop("kernel"),
                bias=arrays.pop("bias"),
                feature_mean=arrays.pop("centre"),
                noise=arrays.pop("noise"),
                covariance=covariance_from_arrays(arrays),
                prior_sigma=metadata["prior_sigma"],
                structure=metadata["structure"],
                policy=policy,
                head=Head.from_json(metadata["head"], policy.hierarchy),
                feature_names=tuple(metadata["columns"]),
                needs_logits=metadata["needs_logits"],
                keeps_probabilities=metadata["keeps_probabilities"],
            )

    def read_inputs(self, features: Any, source: str) -> Features:
        return read_features(features, source, len(self.kernel), self.feature_names)

    def compute_gaussians(self, examples: Features, logits: Any) -> GaussianLogits:
        """Returns the distribution of each example's logits, centered on `logits` if given."""
        if logits is not None:
            labels, is_softmax = self.head.hierarchy.labels, not self.head.multi_label
            means = read_logits(logits, "logits", examples, labels, is_softmax)
        elif self.needs_logits:
            raise InputError(
                "This posterior was fitted on logits that no linear head of the features "
                "reproduces, so pass the new examples' logits too, as `logits`."
            )
        else:
            means = examples.values @ self.kernel + self.bias
        return compute_gaussian_logits(examples.values, means, self.feature_mean, self.covariance)

    def integrate_logits(self, gaussians: GaussianLogits) -> Prediction:
        """Returns the expectations over each example's logits; see `keeps_probabilities`."""
        head, (count, label_count) = self.head, gaussians.means.shape
        integrate: Callable = _integrate_sigmoids if head.multi_label else _integrate_softmax
        size = max(_MAX_ELEMENTS_PER_CALL // (label_count * (len(self.noise) or len(_GRID))), 1)
        roots, chunks = matrix_sqrt(gaussians.blocks), []
        for start in range(0, count, size):
            # The last chunk is padded by repeating a row, so that only one shape compiles.
            rows = np.minimum(start + np.arange(size), count - 1)
            means = gaussians.means[rows]
            chunk = integrate(head, means, roots[rows], gaussians.directions, self.noise)
            if self.keeps_probabilities:
                chunk = _use_mean_logits(head, means, chunk)
            chunks.append(chunk)
        return jax.tree.map(lambda *arrays: np.concatenate(arrays)[:count], *chunks)


@functools.partial(jax.jit, static_argnums=0)
def _use_mean_logits(head: Head, means: Array, prediction: Prediction) -> Prediction:
    return prediction.replace(
        probabilities=head.probabilities(means), node_marginals=head.node_marginals(means)
    )


@functools.partial(jax.jit, static_argnums=0)
def _integrate_sigmoids(head: Head, means: Array, roots: Array, *_: Array) -> Prediction:
    """Integrates by quadrature. The labels are independent, so each integral is one-dimensional."""
    probabilities = jax.nn.sigmoid(means[None] + _GRID[:, None, None] * roots[None, :, :, 0, 0])

    def expectation(values: Array) -> Array:
        return jnp.tensordot(_GRID_WEIGHTS, values, 1, precision="highest")

    mean = expectation(probabilities).clip(0, 1)
    total_entropy = entropy(mean, multi_label=True)
    expected_entropy = expectation(entropy(probabilities, multi_label=True))
    fields: dict[str, Any] = {
        "probabilities": mean,
        "node_marginals": head.node_marginals(jax.scipy.special.logit(mean)),
        "aleatoric": expectation(probabilities * (1 - probabilities)),
        "epistemic": expectation(jnp.square(probabilities - mean[None])),
        "entropy": total_entropy,
        "mutual_information": jnp.maximum(total_entropy - expected_entropy, 0),
    }
    return Prediction(**fields, is_sampled=True)


@functools.partial(jax.jit, static_argnums=0)
def _integrate_softmax(
    head: Head, means: Array, roots: Array, directions: Array, noise: Array
) -> Prediction:
    """Integrates by Monte Carlo, over the fixed samples `noise`."""
    blocks = noise.reshape(len(noise), *roots.shape[1:3])
    coordinates = jnp.einsum("mbgh,tbh->tmbg", roots, blocks, precision="highest")
    coordinates = coordinates.reshape(len(noise), len(means), -1)
    offsets = jnp.matmul(coordinates, directions.T, precision="highest")
    return summarize_samples(head, means[None] + offsets)
