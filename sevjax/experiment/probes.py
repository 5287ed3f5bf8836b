"""Behavioral checks that a custom module still computes what it did when a run was written.

A probe is a few numbers that summarize the network's outputs on a fixed input. Unlike a checksum
of source text, it covers imported code, and ignores refactoring and the Python version.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, TypedDict

import jax
import jax.numpy as jnp
import numpy as np

from sevjax.models.network import STAGES, Network, Weights

EXAMPLE_COUNT, SKETCH_SIZE = 4, 16
# Bounds on the relative L2 error, which allow for rounding on another device or JAX release.
FLOAT32_TOLERANCE, HALF_PRECISION_TOLERANCE = 1e-3, 3e-2
# Rounding can move a value across the kink of a ReLU, where the gradient is discontinuous.
GRADIENT_TOLERANCE_FACTOR = 10


class Sketch(TypedDict):
    """A fixed random projection of some arrays, and the relative error that it may show."""

    values: list[float]
    tolerance: float


type Probe = dict[str, Sketch]


def probe_inference(network: Network, weights: Weights) -> Probe:
    """Returns a sketch of the features that `network` computes under trained `weights`."""
    network = dataclasses.replace(network, precision="float32")

    def compute_features(weights: Weights, inputs: jax.Array) -> dict[str, Any]:
        return {"features": network.apply(weights, inputs, STAGES[:-1])[0]}

    return _run_probe(compute_features, weights, network)


def probe_training(network: Network) -> Probe:
    """Returns sketches of all that training reads from `network`, under synthetic weights."""
    network = dataclasses.replace(network, precision="float32")

    def compute_outputs(weights: Weights, inputs: jax.Array) -> dict[str, Any]:
        def compute_objective(weights: Weights) -> tuple[jax.Array, dict[str, Any]]:
            key = jax.random.key(0, impl="threefry2x32")
            logits, statistics = network.apply(weights, inputs, training=STAGES, key=key)
            outputs = {"training outputs": logits, "running statistics": statistics}
            return jnp.square(logits).sum(), outputs

        gradients, outputs = jax.grad(compute_objective, has_aux=True, allow_int=True)(weights)
        return outputs | {
            "features": network.apply(weights, inputs, STAGES[:-1])[0],
            "gradients": {path: gradients[path] for path in weights if path.startswith("params/")},
        }

    return _run_probe(compute_outputs, _synthesize_weights(network), network)


def find_probe_mismatches(stored: Mapping[str, Sketch], current: Mapping[str, Sketch]) -> list[str]:
    """Returns the names of the `stored` sketches that `current` does not reproduce."""
    return [
        name
        for name, sketch in stored.items()
        if math.dist(sketch["values"], current[name]["values"])
        > sketch["tolerance"] * math.hypot(*sketch["values"])
    ]


def _run_probe(function: Callable, weights: Weights, network: Network) -> Probe:
    # NumPy keeps the stream of `RandomState`, unlike that of `Generator`, fixed across releases.
    noise = np.random.RandomState(0).uniform(-1, 1, (EXAMPLE_COUNT, *network.image_shape))
    contrasts = np.linspace(0.25, 1, EXAMPLE_COUNT).reshape(-1, 1, 1, 1)
    inputs = (contrasts * noise).astype(np.float32)
    with jax.default_matmul_precision("highest"):
        traced = jax.jit(function).trace(weights, inputs)
        outputs = traced.lower().compile()(weights, inputs)
    has_half_precision = "f16[" in str(traced.jaxpr)  # Matches bfloat16 too.
    tolerance = HALF_PRECISION_TOLERANCE if has_half_precision else FLOAT32_TOLERANCE
    return {
        name: Sketch(
            values=_project_arrays(arrays),
            tolerance=tolerance * (GRADIENT_TOLERANCE_FACTOR if name == "gradients" else 1),
        )
        for name, arrays in outputs.items()
    }


def _project_arrays(tree: Any) -> list[float]:
    """Returns a count sketch of the leaves of `tree`, which preserves L2 distances on average."""
    rng, sums = np.random.RandomState(0), np.zeros(SKETCH_SIZE)
    for leaf in jax.tree.leaves(tree):
        values = np.nan_to_num(np.asarray(leaf, np.float32)).ravel()
        signed = values * rng.choice([-1.0, 1.0], values.size)
        sums += np.bincount(rng.randint(SKETCH_SIZE, size=values.size), signed, SKETCH_SIZE)
    return sums.tolist()


def _synthesize_weights(network: Network) -> Weights:
    """Returns fixed weights of a typical scale. Flax's initializers would zero whole branches."""
    rng, weights = np.random.RandomState(0), {}
    for path, variable in sorted(network.shapes.items()):

        def synthesize_leaf(leaf: jax.ShapeDtypeStruct, path: str = path) -> np.ndarray:
            noise = rng.standard_normal(leaf.shape)
            if leaf.ndim > 1:
                values = noise * math.sqrt(2 / math.prod(leaf.shape[:-1]))
            else:  # Scales and variances must be positive.
                values = 0.1 * noise + (0 if path.endswith(("bias", "mean")) else 1)
            return np.asarray(values, leaf.dtype)

        weights[path] = jax.tree.map(synthesize_leaf, variable)
    return weights
