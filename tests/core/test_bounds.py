import numpy as np
import pytest
from scipy.special import rel_entr
from scipy.stats import binom

from sevjax.core.bounds import compute_max_certified_loss, compute_min_sample_size


def compute_hoeffding_bentkus_p_value(total, count, mean):
    """Returns the p-value of Bates et al. (2021)."""
    empirical_mean = min(total / count, mean)
    hoeffding = np.exp(
        -count * (rel_entr(empirical_mean, mean) + rel_entr(1 - empirical_mean, 1 - mean))
    )
    return min(hoeffding, np.e * binom.cdf(np.ceil(total), count, mean))


@pytest.mark.parametrize("count", [29, 60, 300, 3093, 100_000])
@pytest.mark.parametrize("mean", [0.1, 0.5, 0.9])
def test_bound_dominates_hoeffding_bentkus_and_holds_for_two_valued_losses(count, mean):
    total = compute_max_certified_loss(count, mean, 0.05)
    assert compute_hoeffding_bentkus_p_value(total + 1e-6, count, mean) > 0.05
    for size in np.linspace(mean, 1, 200):  # Each loss is `size` or 0.
        assert binom.cdf(np.floor(total / size), count, min(mean / size, 1)) <= 0.05


def test_min_sample_size_matches_rule_of_three():
    assert compute_min_sample_size(0.1, 0.05) == 29 and 0.9**29 < 0.05 < 0.9**28
    assert (
        compute_max_certified_loss(28, 0.1, 0.05) < 0 <= compute_max_certified_loss(29, 0.1, 0.05)
    )
