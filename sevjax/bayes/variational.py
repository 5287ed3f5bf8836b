"""Variational inference for any network: the prior, the KL, gradient estimators and MC dropout."""

import zlib
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from sevjax.bayes import posteriors
from sevjax.bayes.posteriors import Dropout, MeanField, keep_axes, sample_dropout_mask
from sevjax.models.layer_hooks import ChannelAxes, Layer, LayerHook
from sevjax.models.network import Weights

# The weights for one stochastic forward pass, and the hook that adds any remaining noise.
ForwardPass = tuple[Weights, LayerHook | None]
Layers = Mapping[str, ChannelAxes | None]


class Prior(struct.PyTreeNode):
    """An isotropic Gaussian prior per kernel: `means` in its shape, and one scalar in `sigmas`."""

    means: Weights
    sigmas: Weights


def initialize_sigmas(prior: Prior, fraction: float) -> Weights:
    """Returns each weight's initial σ, which is `fraction` times its prior σ."""
    return {
        path: np.full(prior.means[path].shape, fraction * sigma, np.float32)
        for path, sigma in prior.sigmas.items()
    }


def kl(posterior: MeanField, prior: Prior) -> Weights:
    """Returns each kernel's KL(q ‖ prior) in nats, in closed form.

    A kernel's prior is isotropic, so its KL is the same in any orthogonal basis.
    """
    from numpyro.distributions import Normal, kl_divergence  # Deferred: it is slow to import.

    return {
        path: kl_divergence(
            Normal(posterior.weights[path], sigma, validate_args=False),
            Normal(prior.means[path], prior.sigmas[path], validate_args=False),
        ).sum()
        for path, sigma in posterior.sigmas.items()
    }


def _derive_layer_key(key: Array, layer: Layer) -> Array:
    return jax.random.fold_in(key, zlib.crc32(layer.path.encode()) >> 1)


def _get_noise_shape(x: Array, axes: tuple[int, ...]) -> tuple[int, ...]:
    """Returns the shape with one value per example and channel, shared across positions."""
    return keep_axes(x.shape, (0, *axes))


def _weight_sampling(key: Array, posterior: MeanField) -> ForwardPass:
    """Samples the weights once for the whole batch (Blundell et al., 2015)."""
    return posterior.weights | posterior.sample(key, jnp.zeros((), int)), None


def _flipout(key: Array, posterior: MeanField) -> ForwardPass:
    """Samples one perturbation, and flips its signs for each example (Wen et al., 2018)."""
    noise = posteriors.sample_normal_like(key, posterior.sigmas)

    def apply_layer(layer: Layer, x: Array) -> Array:
        mean = layer.call(x)
        if layer.path not in noise or layer.channels is None:
            return mean
        input_key, output_key = jax.random.split(_derive_layer_key(key, layer))
        input_shape = _get_noise_shape(x, layer.channels.input)
        output_shape = _get_noise_shape(mean, layer.channels.output)
        input_signs = jax.random.rademacher(input_key, input_shape, x.dtype)
        output_signs = jax.random.rademacher(output_key, output_shape, mean.dtype)
        offset = posterior.sigmas[layer.path] * noise[layer.path]
        return mean + output_signs * layer.apply_kernel(input_signs * x, offset)

    return posterior.weights, apply_layer


def _local_reparameterization(key: Array, posterior: MeanField) -> ForwardPass:
    """Samples each pre-activation from N(x μ, x² σ²) (Kingma et al., 2015).

    This is exact for dense layers. In a convolution, it ignores the correlation between positions.
    """

    def apply_layer(layer: Layer, x: Array) -> Array:
        mean = layer.call(x)
        if layer.path not in posterior.sigmas:
            return mean
        variance = layer.apply_kernel(jnp.square(x), jnp.square(posterior.sigmas[layer.path]))
        noise = jax.random.normal(_derive_layer_key(key, layer), mean.shape).astype(mean.dtype)
        # The gradient of the square root is infinite where a ReLU has zeroed every input.
        return mean + jnp.sqrt(variance + 1e-16) * noise

    return posterior.weights, apply_layer


ESTIMATORS: dict[str, Callable[[Array, MeanField], ForwardPass]] = {
    "weight_sampling": _weight_sampling,
    "flipout": _flipout,
    "local_reparameterisation": _local_reparameterization,
}


def apply_estimator(name: str, key: Array, posterior: MeanField, layers: Layers) -> ForwardPass:
    """Prepares a training pass with estimator `name`, sampling weights outside linear layers."""
    in_layers = {path: sigma for path, sigma in posterior.sigmas.items() if layers.get(path)}
    others = {path: sigma for path, sigma in posterior.sigmas.items() if path not in in_layers}
    weights = posterior.weights
    if others:
        key, others_key = jax.random.split(key)
        weights, _ = _weight_sampling(others_key, MeanField(weights=weights, sigmas=others))
    if not in_layers:
        return weights, None
    return ESTIMATORS[name](key, MeanField(weights=weights, sigmas=in_layers))


def update_sigmas(
    noise_key: Array,
    sign_key: Array,
    posterior: MeanField,
    prior: Prior,
    loss_fn: Callable[[Weights], Array],
    effective_counts: Mapping[str, float],
    step: Array | int,
) -> tuple[Weights, Array]:
    """Takes one step of variational online Gauss-Newton (Khan et al., 2018), with fixed means.

    The objective is stationary where 1 / σ² = 1 / prior σ² + (N / β) E_q[curvature]. Each step
    moves the precision towards that value, with the squared per-example gradient as the curvature.
    Gradient descent on log σ is dominated by noise, and would need thousands of steps.

    Args:
      noise_key: The PRNG key for the weight sample.
      sign_key: The PRNG key for the examples' random signs.
      posterior: The posterior with the current σ.
      prior: The prior over the same kernels.
      loss_fn: Maps the weights to a batch's [B] negative log-likelihoods.
      effective_counts: N / β for each kernel.
      step: The zero-based index of this step.

    Returns:
      The new σ, and the batch's [B] losses.
    """

    def compute_signed_loss(offsets: Weights) -> tuple[Array, Array]:
        sampled = posteriors.add_offsets(posterior.weights, offsets, posterior.bases)
        losses = loss_fn(posterior.weights | sampled)
        # Random signs cancel the cross terms between examples' gradients, leaving their squares.
        return (jax.random.rademacher(sign_key, losses.shape, jnp.float32) * losses).sum(), losses

    noise = posteriors.sample_normal_like(noise_key, posterior.sigmas)
    offsets = jax.tree.map(jnp.multiply, posterior.sigmas, noise)
    gradients, losses = jax.grad(compute_signed_loss, has_aux=True)(offsets)
    # This rate weights step t in proportion to t, so that the early, inaccurate steps decay.
    rate = 2 / (step + 2)

    def update_sigma(path: str, sigma: Array) -> Array:
        curvature = jnp.square(gradients[path]) / len(losses)
        precision = prior.sigmas[path] ** -2 + effective_counts[path] * curvature
        return jax.lax.rsqrt((1 - rate) / jnp.square(sigma) + rate * precision)

    return {path: update_sigma(path, sigma) for path, sigma in posterior.sigmas.items()}, losses


def _get_input_axes(layers: Layers, path: str) -> tuple[int, ...] | None:
    channels = layers.get(path)
    return channels.kernel if channels else None


def build_dropout_rates(rate: float, kernels: Weights, layers: Layers) -> Weights:
    """Returns the `Dropout.rates` for the input channels of `kernels` (arrays or shape structs)."""
    rates = {}
    for path, kernel in sorted(kernels.items()):
        axes = _get_input_axes(layers, path)
        shape = () if axes in (None, (-2,)) else keep_axes(kernel.shape, axes or ())
        rates[path] = np.full(shape, rate, np.float32)
    return rates


def apply_dropout(key: Array, posterior: Dropout, layers: Layers) -> ForwardPass:
    """Drops input channels of each layer, independently for each example.

    A kernel whose input cannot be intercepted is masked itself, once for the whole batch.
    """
    rates = posterior.rates
    others = {path: rate for path, rate in rates.items() if _get_input_axes(layers, path) is None}

    def apply_layer(layer: Layer, x: Array) -> Array:
        if layer.path in rates and layer.path not in others and layer.channels:
            shape, rate = _get_noise_shape(x, layer.channels.input), rates[layer.path].ravel()[0]
            x = x * sample_dropout_mask(_derive_layer_key(key, layer), rate, shape).astype(x.dtype)
        return layer.call(x)

    masked = Dropout(posterior.weights, others).sample(key, jnp.zeros((), int)) if others else {}
    return posterior.weights | masked, apply_layer
