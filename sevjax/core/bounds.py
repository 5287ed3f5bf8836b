"""Upper confidence bounds on the mean of independent losses in [0, 1], for risk control."""

import math

import numpy as np


def compute_max_certified_loss(loss_count: int, max_mean: float, error_rate: float) -> float:
    """Returns the largest sum of `loss_count` losses that certifies a mean of at most `max_mean`.

    If the true mean is larger, the sum is this small with probability at most `error_rate`. The
    result is negative if no sum certifies the bound.

    The sum S precedes B ~ Binomial(loss_count, max_mean) in convex order (Hoeffding, 1963), so
    P(S ≤ s) ≤ E (h − B)₊ / (h − s) for any h > s. Both terms of the Hoeffding–Bentkus bound relax
    this inequality. The optimal h gives the mean of B's lower tail of mass `error_rate`.
    """
    from scipy.special import bdtr  # A slow import that only guarantees need.

    if loss_count < compute_min_sample_size(max_mean, error_rate):
        return -1.0
    totals = np.arange(math.ceil(loss_count * max_mean) + 1).clip(max=loss_count)
    # h − E (h − B)₊ / error, where E (h − B)₊ is the sum of P(B ≤ k) over k < h.
    return float(np.cumsum(1 - bdtr(totals, loss_count, max_mean) / error_rate).max())


def compute_min_sample_size(max_mean: float, error_rate: float) -> int:
    """Returns the number of zero losses needed to certify a true mean of at most `max_mean`."""
    return math.floor(math.log(error_rate) / math.log1p(-max_mean)) + 1
