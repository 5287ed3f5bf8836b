"""Runs a network on batches of images under weight samples from a posterior."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sevjax.bayes.posteriors import Posterior
from sevjax.core.heads import Head
from sevjax.core.parallel import count_usable_cores
from sevjax.core.uncertainty import decompose_variance, entropy, mutual_information
from sevjax.data.augmentation import normalize_images
from sevjax.data.batches import iterate_evaluation_batches
from sevjax.data.decoding import Split
from sevjax.models.lowering.primitives import on_cpu
from sevjax.models.network import HEAD_KERNEL, STAGES, Network, Weights, get_downstream_stages
from sevjax.models.ood import record_layer_features, select_feature_layers
from sevjax.runtime.devices import DeviceMesh
from sevjax.schemas.prediction import Prediction

# A CPU is fastest while a batch fits in its caches, and an accelerator when it is saturated.
PIXELS_PER_CORE, PIXELS_PER_ACCELERATOR, MAX_BATCH_SIZE = 2 * 224**2, 128 * 224**2, 128
# Sampling DenseNet's weights costs several forward passes, so a group of batches shares each draw.
CPU_BATCHES_PER_GROUP, BATCHES_PER_GROUP = 32, 4
# An accelerator runs several samples at once, up to this many forward passes in total.
PASSES_PER_CHUNK, SAMPLES_PER_CHUNK = 32, 10
HEAD_SAMPLES_PER_CHUNK = 50

type Stages = tuple[str, ...]
type ForwardFn = Callable[[Network, Weights, Array, Stages], Any]


class SampleOutputs(NamedTuple):
    """The results of T weight samples on a batch of B images.

    Attributes:
      outputs: The outputs [T, B, ...] of the forward function, by default the logits.
      features: The head's inputs [T, B, C], or [1, B, C] for the first sample only.
      layer_features: The first sample's inputs [B, C] to the recorded layers, by kernel path.
    """

    outputs: np.ndarray
    features: np.ndarray
    layer_features: dict[str, np.ndarray]


def choose_batch_size(network: Network, device_count: int) -> int:
    """Returns the inference batch size with the highest throughput on `device_count` devices."""
    # All hosts must use the same batch size, but their core counts may differ.
    cores = count_usable_cores() if jax.process_count() == 1 else 1
    pixels = PIXELS_PER_CORE * cores if on_cpu() else PIXELS_PER_ACCELERATOR
    return device_count * min(max(pixels // network.image_shape[0] ** 2, 1), MAX_BATCH_SIZE)


def _apply_network(network: Network, weights: Weights, x: Array, stages: Stages) -> Array:
    return network.apply(weights, x, stages)[0]


@functools.partial(jax.jit, static_argnums=0)
def summarize_samples(head: Head, logits: Array) -> Prediction:
    """Summarizes sampled `logits` [T, N, K], averaging probabilities rather than logits."""
    samples = head.probabilities(logits)
    mean = samples.mean(0)
    fields: dict[str, Any] = {
        "probabilities": mean,
        "node_marginals": head.node_marginals(logits).mean(0),
        **decompose_variance(samples)._asdict(),
        "entropy": entropy(mean, head.multi_label),
        "mutual_information": mutual_information(samples, head.multi_label),
    }
    return Prediction(**fields, is_sampled=len(logits) > 1)


@dataclasses.dataclass(frozen=True)
class Sampler:
    """Runs weight samples. Sample t depends only on `seed` and t, so batching changes no result.

    Each pass also records the inputs of `recorded_layers`, which include the head. If that is None,
    `select_feature_layers` selects them, and its trace is deferred until a pass is compiled.
    """

    network: Network
    devices: DeviceMesh
    seed: int
    recorded_layers: tuple[str, ...] | None = (HEAD_KERNEL,)

    @property
    def batch_size(self) -> int:
        return choose_batch_size(self.network, self.devices.mesh.size)

    def load_batches(self, split: Split) -> Iterator[Array]:
        """Yields the sharded batches of `split` in order, in [-1, 1]. The last batch is padded."""
        shard = jax.process_index(), jax.process_count()
        for batch in iterate_evaluation_batches(split, self.batch_size, *shard):
            yield normalize_images(self.devices.shard(batch["image"]))

    def sample_logits(self, posterior: Posterior, split: Split, samples: int) -> np.ndarray:
        """Returns the logits [T, N, K] of `split` under `samples` draws from `posterior`."""
        outputs = self.sample_outputs(posterior, self.load_batches(split), samples)
        return np.concatenate(list(outputs), axis=1)[:, : len(split)]

    def sample_outputs(
        self,
        posterior: Posterior,
        batches: Iterable[Array],
        samples: int,
        forward: ForwardFn = _apply_network,
    ) -> Iterator[np.ndarray]:
        """Yields each batch's outputs [T, B, ...], by default the logits; see `run_samples`."""
        return (result.outputs for result in self.run_samples(posterior, batches, samples, forward))

    def extract_features(self, weights: Weights, batches: Iterable[Array]) -> np.ndarray:
        """Returns the head's pooled inputs [N, C] under `weights`."""
        results = self.run_samples(Posterior(weights), batches, 1)
        return np.concatenate([result.features[0] for result in results])

    def run_samples(
        self,
        posterior: Posterior,
        batches: Iterable[Array],
        samples: int,
        forward: ForwardFn = _apply_network,
        keep_all_features: bool = False,
    ) -> Iterator[SampleOutputs]:
        """Yields each batch's results. Stages before the first stochastic weight run only once.

        Args:
          posterior: The posterior, on the host or on the devices.
          batches: Sharded images [B, S, S, C] in [-1, 1].
          samples: The number of samples T, unless the posterior has a fixed number.
          forward: Takes the network, a sample's weights, an input and the stages that remain.
          keep_all_features: Whether to return the head's inputs for every sample or only the first.
        """
        posterior = self.devices.replicate(posterior)
        count = posterior.get_sample_count(samples)
        stages = get_downstream_stages([*posterior.stochastic_paths, HEAD_KERNEL])
        shared = STAGES[: -len(stages)]
        group_size = (CPU_BATCHES_PER_GROUP if on_cpu() else BATCHES_PER_GROUP) * self.batch_size
        batches = iter(batches)
        for first in batches:
            group = [first, *itertools.islice(batches, (group_size - 1) // len(first))]
            chunk_size = min(count, self._choose_chunk_size(stages, len(first)))
            run_shared = functools.partial(self._run_shared_stages, posterior.weights)
            inputs = [run_shared(batch, shared) if shared else (batch, {}) for batch in group]
            chunks: list[list[Any]] = []
            for draws in self._iterate_draws(posterior, count, chunk_size):
                run_sampled = functools.partial(self._run_sampled_stages, posterior.weights, draws)
                queued = [run_sampled(batch, stages, forward) for batch, _ in inputs]
                if chunks:
                    queued = [
                        (outputs, features if keep_all_features else None, {})
                        for outputs, features, _ in queued
                    ]
                    # Fetching the previous chunk bounds memory use while the devices stay busy.
                    chunks[-1] = jax.device_get(chunks[-1])
                chunks.append(queued)
            for (_, shared_inputs), *parts in zip(inputs, *jax.device_get(chunks), strict=True):
                outputs, features, sampled_inputs = zip(*parts, strict=True)
                stacked = np.concatenate(features)[:count] if keep_all_features else features[0][:1]
                layer_features = jax.device_get(shared_inputs) | sampled_inputs[0]
                yield SampleOutputs(
                    outputs=np.concatenate(outputs)[:count],
                    features=stacked,
                    layer_features=layer_features,
                )

    def _iterate_draws(self, posterior: Posterior, count: int, size: int) -> Iterator[Weights]:
        """Yields the stochastic weights of `count` samples, in chunks of `size`."""
        draws = None
        for start in range(0, count, size):
            # The last chunk is padded, to avoid a recompilation.
            indices = np.minimum(start + np.arange(size), count - 1)
            draw = functools.partial(self._draw_weights, posterior, indices)
            draws = posterior.get_next_sample(draws, start, draw) if size == 1 else draw()
            yield draws

    def _choose_chunk_size(self, stages: Stages, batch_size: int) -> int:
        if stages == ("head",):
            return HEAD_SAMPLES_PER_CHUNK
        # vmap over kernels gives a grouped convolution, which helps only an underused accelerator.
        idle_capacity = 0 if on_cpu() else PASSES_PER_CHUNK * self.devices.mesh.size // batch_size
        return max(1, min(idle_capacity, SAMPLES_PER_CHUNK))

    def _apply_and_record(
        self, weights: Weights, x: Array, stages: Stages, forward: ForwardFn = _apply_network
    ) -> tuple[Array, dict[str, Array]]:
        with record_layer_features(self._layer_paths) as layer_inputs:
            return forward(self.network, weights, x, stages), layer_inputs

    @functools.cached_property
    def _layer_paths(self) -> tuple[str, ...]:
        return self.recorded_layers or select_feature_layers(self.network)

    @functools.cached_property
    def _run_shared_stages(self) -> Callable[..., tuple[Array, dict[str, Array]]]:
        # The stage's output stays sharded, and the recorded inputs are replicated.
        options = {"out_shardings": (None, self.devices.replicated)}
        return self.devices.jit(self._apply_and_record, static_argnums=(2,), **options)

    @functools.cached_property
    def _draw_weights(self) -> Callable[..., Weights]:
        def sample_weights(posterior: Posterior, indices: Array) -> Weights:
            key = jax.random.key(self.seed)
            return jax.vmap(lambda index: posterior.sample(key, index))(indices)

        return self.devices.jit(sample_weights)

    @functools.cached_property
    def _run_sampled_stages(self) -> Callable[..., tuple[Any, ...]]:
        def apply_draws(
            weights: Weights, draws: Weights, x: Array, stages: Stages, forward: ForwardFn
        ) -> tuple[Any, ...]:
            def apply_draw(draw: Weights) -> tuple[Array, dict[str, Array]]:
                return self._apply_and_record(weights | draw, x, stages, forward)

            if all(len(stack) == 1 for stack in draws.values()):
                single = apply_draw(jax.tree.map(jnp.squeeze, draws, dict.fromkeys(draws, 0)))
                outputs, layer_inputs = jax.tree.map(lambda leaf: leaf[None], single)
            else:
                outputs, layer_inputs = jax.vmap(apply_draw)(draws)
            features = layer_inputs[HEAD_KERNEL][: 1 if stages == ("head",) else None]
            return outputs, features, {path: stack[0] for path, stack in layer_inputs.items()}

        return self.devices.jit(apply_draws, static_argnums=(3, 4))
