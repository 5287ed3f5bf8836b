"""Last-layer posteriors over frozen features, by NumPyro's NUTS or variational inference (SVI).

NumPyro is imported lazily, because most runs need only `correct_bias`.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy
from jax import Array

from sevjax.runtime.devices import use_full_precision

SAMPLE_SITE = "standardized"


@dataclasses.dataclass(frozen=True)
class LastLayer:
    """The posterior p(W) ∝ N(W; 0, prior_sigma²) · exp(−Σ loss(features W + bias, targets)).

    NUTS and SVI use the parameterization W = basis (scale ⊙ u). `scale` is a Laplace estimate of
    each coordinate's standard deviation, so u has about unit variance and neither needs tuning.

    Attributes:
      features: The head's inputs [N, C].
      targets: The targets [N, L].
      loss: Maps logits [N, K] and the targets to negative log-likelihoods [N].
      kernel: The initial kernel [C, K].
      bias: The fixed bias [K].
      prior_sigma: The prior's standard deviation.
      basis: An orthogonal matrix [C, C].
    """

    features: np.ndarray
    targets: np.ndarray
    loss: Callable[[Any, Any], Array]
    kernel: np.ndarray
    bias: np.ndarray
    prior_sigma: float
    basis: np.ndarray

    @use_full_precision
    def run_nuts(
        self, key: Array, chains: int, draws: int, show_progress: bool = False
    ) -> tuple[np.ndarray, dict[str, Any]]:
        """Returns kernel samples [chains · draws, C, K] and convergence diagnostics."""
        from numpyro import diagnostics, infer

        rotated, scale, start = self._standardize_problem()
        sampler = infer.NUTS(self._define_model, adapt_mass_matrix=False, max_tree_depth=8)
        mcmc = infer.MCMC(
            sampler,
            num_warmup=draws,
            num_samples=draws,
            num_chains=chains,
            chain_method="vectorized",
            progress_bar=show_progress,
        )
        start_key, key = jax.random.split(key)
        # Overdispersed starting points let R-hat detect a failure to mix.
        starts = start[None] + jax.random.normal(start_key, (chains, *start.shape))
        initial = {SAMPLE_SITE: starts if chains > 1 else starts[0]}
        mcmc.run(key, rotated, self.targets, scale, init_params=initial)
        samples = np.asarray(mcmc.get_samples(group_by_chain=True)[SAMPLE_SITE])
        r_hat = diagnostics.split_gelman_rubin(samples)
        sample_sizes = estimate_effective_sample_size(samples)
        return self.basis @ (scale * samples.reshape(-1, *scale.shape)), {
            "chains": chains,
            "draws": chains * draws,
            "divergences": int(np.sum(mcmc.get_extra_fields()["diverging"])),
            "r_hat": {"median": float(np.median(r_hat)), "max": float(r_hat.max())},
            "effective_samples": {
                "median": float(np.median(sample_sizes)),
                "min": float(sample_sizes.min()),
            },
        }

    @use_full_precision
    def run_svi(self, key: Array, steps: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the mean kernel [C, K] and its σ along `basis`."""
        from numpyro import infer
        from numpyro.infer.autoguide import AutoNormal

        rotated, scale, start = self._standardize_problem()
        init_mean = infer.init_to_value(values={SAMPLE_SITE: start})
        guide = AutoNormal(self._define_model, init_loc_fn=init_mean, init_scale=0.5)
        optimizer = optax.adam(optax.cosine_decay_schedule(0.1, steps))
        svi = infer.SVI(self._define_model, guide, optimizer, infer.TraceMeanField_ELBO())
        params = svi.run(key, steps, rotated, self.targets, scale, progress_bar=False).params
        mean = scale * np.asarray(params[f"{SAMPLE_SITE}_auto_loc"])
        return self.basis @ mean, scale * np.asarray(params[f"{SAMPLE_SITE}_auto_scale"])

    def correct_bias(self, key: Array, sigma: np.ndarray) -> np.ndarray:
        """Returns a bias that keeps each label's mean probability under kernel noise `sigma`.

        Noise on the logit of a rare label raises its mean probability. This bias makes the gradient
        of the expected loss equal that of the noise-free loss, which corrects only that shift.
        """
        logits = self.features @ self.kernel + self.bias
        logit_std = np.sqrt(np.square(self.features @ self.basis) @ np.square(sigma))
        noise = logit_std * np.asarray(jax.random.normal(key, logits.shape))

        @jax.jit
        @jax.value_and_grad
        def compute_loss(shift: Array, logits: Array, noise: Array) -> Array:
            pair = [self.loss(logits + shift[None] + eps, self.targets) for eps in (noise, -noise)]
            return (pair[0] + pair[1]).mean() / 2

        zeros = np.zeros_like(self.bias)
        base_grad = np.asarray(compute_loss(zeros, logits, 0 * noise)[1])

        def compute_tilted_loss(shift: np.ndarray) -> tuple[float, np.ndarray]:
            value, gradient = compute_loss(shift.astype(np.float32), logits, noise)
            return float(value) - shift @ base_grad, np.asarray(gradient, np.float64) - base_grad

        optimum = scipy.optimize.minimize(compute_tilted_loss, zeros, jac=True, method="L-BFGS-B")
        return self.bias + optimum.x.astype(np.float32)

    def _define_model(self, rotated: Array, targets: Array, scale: Array) -> None:
        import numpyro
        from numpyro.distributions import Normal

        prior = Normal(jnp.zeros_like(scale), self.prior_sigma / scale).to_event(2)
        logits = rotated @ (scale * numpyro.sample(SAMPLE_SITE, prior)) + self.bias[None]
        numpyro.factor("likelihood", -self.loss(logits, targets).sum())

    def _standardize_problem(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns the features in `basis`, the scale, and the initial kernel as u."""
        rotated, logits = self.features @ self.basis, self.features @ self.kernel + self.bias
        gradients = jax.grad(lambda logits: self.loss(logits, self.targets).sum())(logits)
        scale = (self.prior_sigma**-2 + np.square(rotated).T @ np.square(gradients)) ** -0.5
        return rotated, scale, self.basis.T @ self.kernel / scale


def estimate_effective_sample_size(samples: np.ndarray) -> np.ndarray:
    """Returns the ESS of `samples` [chains, draws, ...], capped at N log₁₀ N as in Stan.

    Antithetic chains can make the uncapped estimate very large or negative.
    """
    from numpyro import diagnostics

    count = samples.shape[0] * samples.shape[1]
    correlation_time = count / diagnostics.effective_sample_size(samples)
    return count / np.maximum(correlation_time, 1 / np.log10(count))
