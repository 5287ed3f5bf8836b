"""Mean-field variational inference for any linen module, as pure functions for custom loops."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from flax import traverse_util
from jax import Array

from sevjax.bayes import variational
from sevjax.bayes.posteriors import MeanField
from sevjax.bayes.variational import ESTIMATORS, Prior
from sevjax.core.uncertainty import decompose_variance, entropy, mutual_information
from sevjax.errors import InputError, validate_choice
from sevjax.models.layer_hooks import intercept_layers, trace_layers
from sevjax.models.network import Weights

Tree = Mapping[str, Any]


class MeanFieldState(NamedTuple):
    """The variational parameters, which an optimizer updates.

    Attributes:
      params: The means, nested like the module's "params".
      log_sigmas: log σ of each stochastic parameter, by a path such as "params/Dense_0/kernel".
    """

    params: Any
    log_sigmas: Weights


class SigmaInfo(NamedTuple):
    """A batch's mean negative log-likelihood and the total KL divergence, before the step."""

    nll: Array
    kl: Array


class Predictive(NamedTuple):
    """Predictive statistics: three per-label [..., L] arrays, then two [...] arrays in nats."""

    probabilities: Array
    aleatoric: Array
    epistemic: Array
    entropy: Array
    mutual_information: Array


def is_weight_matrix(path: str, value: Array) -> bool:
    """Returns True for kernels, embeddings and other matrices, but not for biases or scales."""
    return value.ndim >= 2 and path.rpartition("/")[2] not in ("bias", "scale")


@dataclasses.dataclass(frozen=True)
class MeanFieldAlgorithm:
    """The functions that `sevjax.mean_field` returns. All but `init` support jit, vmap and scan."""

    module: nn.Module
    estimator: str

    def init(
        self,
        params: Tree,
        *,
        prior_sigma: float = 1.0,
        prior_mean: str = "zero",
        initial_sigma: float = 0.01,
        varies: Callable[[str, Array], bool] = is_weight_matrix,
    ) -> tuple[MeanFieldState, Prior]:
        """Initializes a Gaussian posterior and prior for each selected parameter.

        Args:
          params: The module's "params", either newly initialized or trained.
          prior_sigma: The prior's standard deviation.
          prior_mean: "zero", or "start" to center the prior on `params`.
          initial_sigma: The posterior's initial σ, as a fraction of `prior_sigma`.
          varies: A predicate on a parameter's path and value that selects the stochastic ones.

        Returns:
          The state, and the prior, which stays constant.
        """
        validate_choice("prior_mean", prior_mean, ("zero", "start"))
        for name, value in {"prior_sigma": prior_sigma, "initial_sigma": initial_sigma}.items():
            if not 0 < value < np.inf:
                raise InputError(f"{name} is {value!r}; it must be a finite number above 0.")
        if "params" in params:
            raise InputError('`params` holds all variable collections. Pass variables["params"].')
        params = nn.unbox(params)
        flat = _flatten_params(params)
        means = {path: value for path, value in flat.items() if varies(path, value)}
        if not means:
            raise InputError("`varies` selects no parameter. Pass another one to init(varies=...).")
        # Copy the arrays, so that a training step may donate the state's buffers.
        means = jax.tree.map(jnp.zeros_like if prior_mean == "zero" else jnp.copy, means)
        prior = Prior(means, dict.fromkeys(means, np.float32(prior_sigma)))
        sigmas = variational.initialize_sigmas(prior, initial_sigma)
        return MeanFieldState(params, jax.tree.map(jnp.log, sigmas)), prior

    def apply(
        self,
        state: MeanFieldState,
        key: Array,
        *args: Any,
        collections: Tree | None = None,
        **kwargs: Any,
    ) -> Any:
        """Runs one stochastic forward pass, differentiable in the means and in log σ.

        Args:
          state: The state from `init`.
          key: The PRNG key for the noise.
          *args: Passed to `module.apply`. The first axis of each input is the batch.
          collections: The module's other variables, such as {"batch_stats": ...}.
          **kwargs: Passed to `module.apply`, such as `mutable`, `rngs` and `method`.

        Returns:
          The result of `module.apply`.
        """
        posterior = _build_posterior(state)

        def trace_module() -> Weights:
            self._run_module(posterior.weights, collections, args, kwargs)
            return posterior.weights

        layers = trace_layers(trace_module).layers if self.estimator != "weight_sampling" else {}
        weights, hook = variational.apply_estimator(self.estimator, key, posterior, layers)
        with intercept_layers(hook):
            return self._run_module(weights, collections, args, kwargs)

    def kl(self, state: MeanFieldState, prior: Prior) -> Array:
        """Returns KL(posterior ‖ prior) in nats. The per-example negative ELBO is loss + KL / N."""
        return jnp.stack(list(variational.kl(_build_posterior(state), prior).values())).sum()

    def fit_sigma(
        self,
        state: MeanFieldState,
        prior: Prior,
        key: Array,
        losses: Callable[[Tree], Array],
        *,
        step: Array | int,
        examples: int,
        beta: float = 1.0,
    ) -> tuple[MeanFieldState, SigmaInfo]:
        """Takes one natural-gradient step on σ only (Khan et al., 2018). One epoch suffices.

        Args:
          state: A state with trained means, which are not updated.
          prior: The prior from `init`.
          key: A new PRNG key for each step.
          losses: Maps the module's "params" to a batch's [B] negative log-likelihoods. Examples
            must not affect each other, so run BatchNorm with its running statistics.
          step: The zero-based index of this step.
          examples: N, the size of the training set.
          beta: The weight of the KL term. 1 gives the ELBO; less narrows the posterior.

        Returns:
          The new state, and the step's metrics.
        """

        def compute_losses(weights: Weights) -> Array:
            values = losses(_unflatten_params(weights))
            if jnp.ndim(values) != 1:
                raise InputError(
                    f"`losses` returned the shape {jnp.shape(values)}. Return one loss for each "
                    "example, summed over its labels and not averaged over the batch."
                )
            return values

        counts = dict.fromkeys(state.log_sigmas, examples / beta)
        noise_key, sign_key = jax.random.split(key)
        sigmas, nll = variational.update_sigmas(
            noise_key, sign_key, _build_posterior(state), prior, compute_losses, counts, step
        )
        info = SigmaInfo(nll.mean(), self.kl(state, prior))
        return state._replace(log_sigmas=jax.tree.map(jnp.log, sigmas)), info

    def sample(
        self,
        state: MeanFieldState,
        key: Array,
        *args: Any,
        samples: int = 50,
        collections: Tree | None = None,
        **kwargs: Any,
    ) -> Any:
        """Returns the module's outputs for `samples` weight samples, stacked on a leading axis.

        The samples are vmapped antithetic pairs. The other arguments are as in `apply`.
        """
        posterior = _build_posterior(state)

        def apply_sample(index: Array) -> Any:
            weights = posterior.weights | posterior.sample(key, index)
            return self._run_module(weights, collections, args, kwargs)

        return jax.vmap(apply_sample)(jnp.arange(samples))

    @staticmethod
    def uncertainty(probabilities: Array, *, multi_label: bool) -> Predictive:
        """Averages [T, ..., L] sampled `probabilities`, and decomposes their uncertainty.

        `multi_label` is True for sigmoids, and False for a softmax.
        """
        mean = jnp.mean(probabilities, axis=0)
        aleatoric, epistemic = decompose_variance(probabilities)
        return Predictive(
            probabilities=mean,
            aleatoric=aleatoric,
            epistemic=epistemic,
            entropy=entropy(mean, multi_label),
            mutual_information=mutual_information(probabilities, multi_label),
        )

    def _run_module(self, weights: Weights, variables: Tree | None, args: Any, kwargs: Any) -> Any:
        variables = {**(variables or {}), "params": _unflatten_params(weights)}
        return self.module.apply(variables, *args, **kwargs)


def mean_field(module: nn.Module, estimator: str = "weight_sampling") -> MeanFieldAlgorithm:
    """Gives a linen module a factorized Gaussian posterior, without changing its code.

    Args:
      module: Any `flax.linen` module.
      estimator: The gradient estimator: "weight_sampling", "flipout" or "local_reparameterisation".
        The last two apply to dense, convolution, attention and einsum layers, and use weight
        sampling for any other parameter.

    Returns:
      Pure functions: `init`, `apply`, `kl`, `fit_sigma`, `sample` and `uncertainty`.

    Example:
      >>> layer, x, key = nn.Dense(2), jnp.ones((5, 3)), jax.random.key(0)
      >>> bayes = mean_field(layer)
      >>> state, prior = bayes.init(layer.init(key, x)["params"])
      >>> bayes.sample(state, key, x, samples=10).shape
      (10, 5, 2)
    """
    validate_choice("estimator", estimator, ESTIMATORS)
    if not isinstance(module, nn.Module):
        raise InputError(f"module is {module!r:.100}; pass a flax.linen module, as in Model().")
    return MeanFieldAlgorithm(module, estimator)


def _flatten_params(params: Tree) -> Weights:
    return traverse_util.flatten_dict({"params": params}, sep="/")


def _unflatten_params(weights: Weights) -> Tree:
    return traverse_util.unflatten_dict(weights, sep="/")["params"]


def _build_posterior(state: MeanFieldState) -> MeanField:
    return MeanField(_flatten_params(state.params), jax.tree.map(jnp.exp, state.log_sigmas))
