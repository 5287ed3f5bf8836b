"""The pure training steps: gradient descent on the weights, and a natural-gradient fit of σ.

Each dictionary of weights in a training state is packed into one vector. DenseNet's state has 1,300
arrays, and packing makes its optimizer a single kernel to compile and launch.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, NotRequired, TypedDict

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct
from jax import Array

from sevjax.bayes import variational
from sevjax.bayes.posteriors import Dropout, MeanField, Posterior
from sevjax.bayes.variational import Prior
from sevjax.config.options import Experiment, TrainOptions
from sevjax.core.heads import Head
from sevjax.data.augmentation import augment_images, normalize_images
from sevjax.data.batches import count_batches
from sevjax.models.network import SCOPES, Network, Weights, get_stage

# Arrays are aligned to 32 floats (128 bytes), so that a GPU matmul can read them in place.
ALIGNMENT = 32
# Layer-wise decay is conventionally specified for a transformer of twelve blocks.
DECAY_LEVELS = 12
# A purpose's index is folded into its PRNG keys, so the order must not change.
KEY_PURPOSES = ("initialize", "augment", "noise", "signs", "inference")

type Batch = dict[str, Array]


class PackedWeights(struct.PyTreeNode):
    """A flat `vector`, and the path, shape and dtype of each array in it."""

    vector: Any
    layout: tuple[tuple[str, tuple[int, ...], np.dtype], ...] = struct.field(pytree_node=False)


def pack_weights(tree: Any) -> Any:
    """Returns `tree` with each dictionary of weights packed. Host arrays stay on the host."""

    def is_weights(node: Any) -> bool:
        return isinstance(node, dict) and any("/" in path for path in node)

    return _map_nodes(_concatenate_arrays, is_weights, tree)


def unpack_weights(tree: Any) -> Any:
    """Inverts `pack_weights`."""
    return _map_nodes(_split_vector, lambda node: isinstance(node, PackedWeights), tree)


def _map_nodes(fn: Callable, is_leaf: Callable[[Any], bool], tree: Any) -> Any:
    return jax.tree.map(lambda node: fn(node) if is_leaf(node) else node, tree, is_leaf=is_leaf)


def _get_array_module(*arrays: Any) -> Any:
    """Returns NumPy for host arrays, since JAX would compile an operation for every shape."""
    return jnp if any(isinstance(array, jax.Array) for array in arrays) else np


def _concatenate_arrays(weights: Weights) -> PackedWeights:
    layout, parts = [], []
    for path, array in sorted(weights.items()):
        layout.append((path, array.shape, np.dtype(array.dtype)))
        parts += [array.ravel(), np.zeros(-array.size % ALIGNMENT, np.float32)]
    parts = [part for part in parts if part.size]
    vector = _get_array_module(*parts).concatenate(parts, dtype=np.float32)
    return PackedWeights(vector, tuple(layout))


def _split_vector(packed: PackedWeights) -> Weights:
    sizes = [math.prod(shape) for _, shape, _ in packed.layout]
    ends = list(itertools.accumulate(size + -size % ALIGNMENT for size in sizes))
    parts = _get_array_module(packed.vector).split(packed.vector, ends[:-1])
    return {
        path: part[:size].reshape(shape).astype(dtype, copy=False)
        for (path, shape, dtype), part, size in zip(packed.layout, parts, sizes, strict=True)
    }


class Params(NamedTuple):
    weights: Weights
    log_sigmas: Weights


def _make_optimizer(
    train: TrainOptions, sigma_learning_rate: float, steps_per_epoch: int, network: Network
) -> optax.GradientTransformation:
    """Returns the optimizer that `train` specifies, with `sigma_learning_rate` for log σ."""
    update_count = train.epochs * steps_per_epoch // train.accumulate
    transform = {
        "adam": optax.scale_by_adam(),
        "adagrad": optax.scale_by_rss(),
        "sgd": optax.trace(0.9),
    }[train.optimizer]

    def make_schedule(peak_rate: float) -> optax.GradientTransformation:
        if train.schedule == "constant":
            return optax.scale_by_learning_rate(peak_rate)
        # optax's schedule divides by zero if the warm-up is shorter than one update.
        length = max(update_count, int(1 / train.warm_up) + 1)
        cycle = optax.cosine_onecycle_schedule(length, peak_rate, train.warm_up)
        return optax.scale_by_learning_rate(cycle)

    def add_weight_decay(updates: Params, params: Any) -> Params:
        weights, log_sigmas = unpack_weights(params)
        decay_terms = {
            path: train.weight_decay * (path.endswith("/kernel") and path not in log_sigmas) * array
            for path, array in weights.items()
        }
        return updates._replace(weights=optax.tree.add(updates.weights, pack_weights(decay_terms)))

    def scale_by_layer(updates: Params, _: Any) -> Params:
        factors, weights = _compute_rate_factors(train, network), unpack_weights(updates.weights)
        scaled = {path: factors[path] * update for path, update in weights.items()}
        return updates._replace(weights=pack_weights(scaled))

    if train.clip_norm:
        transform = optax.chain(optax.clip_by_global_norm(train.clip_norm), transform)
    adjustments = [optax.stateless(add_weight_decay) if train.weight_decay else optax.identity()]
    if train.head_learning_rate or train.layer_decay < 1:
        adjustments.append(optax.stateless(scale_by_layer))
    peak_rates = {"weights": train.learning_rate, "sigmas": sigma_learning_rate}
    rates = {name: make_schedule(peak_rate) for name, peak_rate in peak_rates.items()}
    # Checkpoints name each state by its index in this chain, so the indices must not change.
    optimizer = optax.chain(
        transform,
        optax.chain(*adjustments),
        optax.partition(rates, Params(*rates)),  # type: ignore[arg-type]
    )
    if train.accumulate == 1:
        return optimizer
    return optax.MultiSteps(optimizer, train.accumulate).gradient_transformation()


def _compute_rate_factors(train: TrainOptions, network: Network) -> dict[str, float]:
    """Returns each parameter's learning rate as a multiple of `train.learning_rate`.

    Layer-wise decay (Clark et al., 2020) lowers it with the number of kernels in later layers.
    """
    kernels = set(network.get_kernel_paths())
    factors, depth = {}, len(kernels) - 1
    # The creation order is read during tracing, because JAX sorts a returned dictionary's keys.
    paths: list[str] = []
    jax.eval_shape(lambda: paths.extend(network.init(jax.random.key(0))))
    for path in paths:
        if get_stage(path) == "head":
            factors[path] = (train.head_learning_rate or train.learning_rate) / train.learning_rate
            continue
        depth -= path in kernels
        factors[path] = train.layer_decay ** (DECAY_LEVELS * depth / max(len(kernels) - 1, 1))
    return factors


class Metrics(TypedDict):
    """A step's metrics, in nats per example. If there is a `kl`, `loss` is the negative ELBO."""

    loss: Array
    nll: Array
    kl: NotRequired[Array]


@dataclasses.dataclass(frozen=True)
class StepContext:
    """The static inputs of a step. `example_count` is the size of the training split."""

    experiment: Experiment
    network: Network
    head: Head
    example_count: int

    @property
    def steps_per_epoch(self) -> int:
        return count_batches(self.example_count, self.experiment.train.batch_size)

    def derive_key(self, purpose: str, step: Array | int = 0) -> Array:
        """Returns the PRNG key for one of `KEY_PURPOSES`, from only the seed and `step`."""
        key = jax.random.fold_in(jax.random.key(self.experiment.seed), KEY_PURPOSES.index(purpose))
        return jax.random.fold_in(key, step)

    def prepare_images(self, batch: Batch, step: Array) -> Array:
        images, train = normalize_images(batch["image"]), self.experiment.train
        if not train.augmentation:
            return images
        strengths = train.augmentation, train.crop, train.brightness, train.contrast
        return augment_images(self.derive_key("augment", step), images, *strengths)

    def compute_objective(self, nll: Array, posterior: Posterior, prior: Prior) -> Metrics:
        """Returns the negative ELBO per example, nll + β KL / N, or `nll` if there is no σ."""
        if not isinstance(posterior, MeanField):
            return Metrics(loss=nll, nll=nll)
        kl_by_path = variational.kl(posterior, prior)
        kl = jnp.stack(list(kl_by_path.values())) / self.example_count
        betas = jnp.array([self.experiment.inference.get_beta(path) for path in kl_by_path])
        return Metrics(loss=nll + (betas * kl).sum(), nll=nll, kl=kl.sum())


class MovingAverage(NamedTuple):
    """The exponential moving average (EMA) of the parameters and of BatchNorm's statistics."""

    params: Params
    batch_stats: Weights


class WeightState(NamedTuple):
    step: Array
    params: Params
    non_trainable: Weights
    optimizer_state: Any
    prior: Prior
    ema: MovingAverage | None = None


@dataclasses.dataclass(frozen=True)
class WeightFitter:
    """Gradient descent on the weights: deterministic, with dropout, or jointly with log σ.

    Attributes:
      context: The network, head and settings.
      optimizer: Updates packed `Params`.
      stages: The trainable stages of the network.
      dropout_rates: The dropout rate of each kernel's input, or empty for no dropout.
      ema_rate: The step size of the moving average of the weights, or 0 for none.
    """

    context: StepContext
    optimizer: optax.GradientTransformation
    stages: tuple[str, ...]
    dropout_rates: Weights
    ema_rate: float

    def init_state(self, weights: Weights, prior: Prior) -> WeightState:
        trainable = self._select_trainable(weights, "params/")
        initial_sigma = self.context.experiment.inference.initial_sigma
        sigmas = variational.initialize_sigmas(prior, initial_sigma)
        params = pack_weights(Params(trainable, jax.tree.map(np.log, sigmas)))
        others = {path: weight for path, weight in weights.items() if path not in trainable}
        # The average needs separate buffers, because each step donates those of its state.
        ema = jax.tree.map(np.copy, self._get_ema_input(params, others)) if self.ema_rate else None
        return WeightState(
            step=jnp.zeros((), int),
            params=params,
            non_trainable=pack_weights(others),
            optimizer_state=self.optimizer.init(params),
            prior=pack_weights(prior),
            ema=ema,
        )

    def get_posterior(self, state: WeightState) -> Posterior:
        """Returns the posterior of the EMA weights, or of the current weights without an EMA."""
        params, batch_stats = state.ema or (state.params, {})
        non_trainable = unpack_weights(state.non_trainable) | unpack_weights(batch_stats)
        return self._build_posterior(params, non_trainable)

    def _build_posterior(self, params: Params, non_trainable: Weights) -> Posterior:
        weights = non_trainable | unpack_weights(params.weights)
        if params.log_sigmas:
            sigmas = jax.tree.map(lambda leaf: _get_array_module(leaf).exp(leaf), params.log_sigmas)
            return MeanField(weights=weights, sigmas=unpack_weights(sigmas))
        return Dropout(weights, self.dropout_rates) if self.dropout_rates else Posterior(weights)

    def step(self, state: WeightState, batch: Batch) -> tuple[WeightState, Metrics]:
        context, key = self.context, self.context.derive_key("noise", state.step)
        network, estimator = context.network, context.experiment.inference.estimator
        images = context.prepare_images(batch, state.step)

        def compute_loss(params: Params) -> tuple[Array, tuple[Metrics, Weights]]:
            posterior = self._build_posterior(params, unpack_weights(state.non_trainable))
            weights, hook = posterior.weights, None
            if isinstance(posterior, MeanField):
                weights, hook = variational.apply_estimator(
                    estimator, key, posterior, network.layers
                )
            elif isinstance(posterior, Dropout):
                weights, hook = variational.apply_dropout(key, posterior, network.layers)
            logits, stats = network.apply(weights, images, training=self.stages, hook=hook, key=key)
            nll = context.head.loss(logits, batch["target"]).mean()
            metrics = context.compute_objective(nll, posterior, unpack_weights(state.prior))
            return metrics["loss"], (metrics, stats)

        grads, (metrics, batch_stats) = jax.grad(compute_loss, has_aux=True)(state.params)
        updates, optimizer_state = self.optimizer.update(grads, state.optimizer_state, state.params)
        params = optax.apply_updates(state.params, updates)
        others = unpack_weights(state.non_trainable) | batch_stats
        step, ema = state.step + 1, state.ema
        if ema is not None:
            # Adam's bias correction removes the initial weights from the average.
            rate = self.ema_rate / -jnp.expm1(step * jnp.log1p(-self.ema_rate))
            ema = optax.incremental_update(self._get_ema_input(params, others), ema, rate)
        state = state._replace(step=step, params=params, optimizer_state=optimizer_state, ema=ema)
        return state._replace(non_trainable=pack_weights(others)), metrics

    def _get_ema_input(self, params: Params, weights: Weights) -> Any:
        return MovingAverage(params, pack_weights(self._select_trainable(weights, "batch_stats/")))

    def _select_trainable(self, weights: Weights, prefix: str) -> Weights:
        paths = (path for path in weights if path.startswith(prefix))
        return {path: weights[path] for path in paths if get_stage(path) in self.stages}


def make_weight_fitter(context: StepContext, dropout_kernels: Iterable[str] = ()) -> WeightFitter:
    """Returns the configured fitter, with dropout on the inputs of `dropout_kernels`."""
    train, inference = context.experiment.train, context.experiment.inference
    network, steps_per_epoch = context.network, context.steps_per_epoch
    shapes = {path: network.shapes[path] for path in dropout_kernels}
    dropout_rates = variational.build_dropout_rates(inference.dropout_rate, shapes, network.layers)
    ema_steps = train.ema_span * train.epochs * steps_per_epoch
    return WeightFitter(
        context=context,
        optimizer=_make_optimizer(train, inference.sigma_learning_rate, steps_per_epoch, network),
        stages=SCOPES[train.scope],
        dropout_rates=dropout_rates,
        ema_rate=1 / max(ema_steps, 1) if ema_steps else 0.0,
    )


class VarianceState(NamedTuple):
    step: Array
    posterior: MeanField
    prior: Prior


@dataclasses.dataclass(frozen=True)
class VarianceFitter:
    """Fits σ around fixed means, using `variational.update_sigmas`."""

    context: StepContext

    def init_state(self, weights: Weights, bases: Weights, prior: Prior) -> VarianceState:
        initial_sigma = self.context.experiment.inference.initial_sigma
        sigmas = variational.initialize_sigmas(prior, initial_sigma)
        posterior, step = MeanField(weights=weights, sigmas=sigmas, bases=bases), jnp.zeros((), int)
        return pack_weights(VarianceState(step=step, posterior=posterior, prior=prior))

    def get_posterior(self, state: VarianceState) -> MeanField:
        return unpack_weights(state.posterior)

    def step(self, state: VarianceState, batch: Batch) -> tuple[VarianceState, Metrics]:
        context, get_beta = self.context, self.context.experiment.inference.get_beta
        posterior, prior = self.get_posterior(state), unpack_weights(state.prior)
        images = context.prepare_images(batch, state.step)

        def compute_losses(weights: Weights) -> Array:
            return context.head.loss(context.network.apply(weights, images)[0], batch["target"])

        keys = context.derive_key("noise", state.step), context.derive_key("signs", state.step)
        tempered_counts = {path: context.example_count / get_beta(path) for path in prior.sigmas}
        sigmas, nll = variational.update_sigmas(
            *keys, posterior, prior, compute_losses, tempered_counts, state.step
        )
        fitted = state.posterior.replace(sigmas=pack_weights(sigmas))
        state = state._replace(step=state.step + 1, posterior=fitted)
        return state, context.compute_objective(nll.mean(), posterior, prior)
