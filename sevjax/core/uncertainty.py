"""Aleatoric and epistemic uncertainty, from the probabilities under T weight samples."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.scipy.special import entr
from jax.typing import ArrayLike


class Uncertainty(NamedTuple):
    aleatoric: Array
    epistemic: Array


def decompose_variance(samples: ArrayLike) -> Uncertainty:
    """Splits each label's predictive variance p̄ (1 − p̄) into two terms (Kwon et al., 2018).

    aleatoric = mean_t p_t (1 − p_t) and epistemic = mean_t (p_t − p̄)². For softmax outputs these
    are the diagonals of the two matrices in Eq. 4 of Nolde and Lasowski.

    Args:
      samples: The probabilities [T, ..., L] under each weight sample.

    Returns:
      The aleatoric and epistemic variances, both [..., L].
    """
    samples = jnp.asarray(samples)
    return Uncertainty((samples * (1 - samples)).mean(0), samples.var(0))


def entropy(probabilities: ArrayLike, multi_label: bool) -> Array:
    """Returns the entropy [...] in nats: categorical, or summed over Bernoulli labels [..., L]."""
    probabilities = jnp.clip(jnp.asarray(probabilities), 0, 1)
    nats = entr(probabilities) + entr(1 - probabilities) if multi_label else entr(probabilities)
    return nats.sum(-1)


def mutual_information(samples: ArrayLike, multi_label: bool) -> Array:
    """Returns the entropy of the mean of `samples` [T, ..., L] minus the mean entropy, in nats."""
    samples = jnp.asarray(samples)
    information = entropy(samples.mean(0), multi_label) - entropy(samples, multi_label).mean(0)
    return jnp.maximum(information, 0)
