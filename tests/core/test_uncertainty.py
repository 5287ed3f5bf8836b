import chex
import numpy as np
import pytest
from scipy import stats

from sevjax.core.uncertainty import decompose_variance, entropy, mutual_information


class DecompositionTest(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_softmax_samples_give_diagonals_of_kwon_matrices(self):
        parts = self.variant(decompose_variance)(np.array([[0.3, 0.2, 0.5], [0.1, 0.8, 0.1]]))
        np.testing.assert_allclose(parts.aleatoric, [0.15, 0.16, 0.17], rtol=1e-5)
        np.testing.assert_allclose(parts.epistemic, [0.01, 0.09, 0.04], rtol=1e-5)


def test_components_sum_to_predictive_variance():
    samples = np.random.default_rng(0).beta(0.5, 2, (9, 4, 5))
    mean = samples.mean(0)
    np.testing.assert_allclose(sum(decompose_variance(samples)), mean * (1 - mean), atol=1e-6)


def test_entropies_match_scipy():
    p = np.random.default_rng(0).dirichlet(np.ones(5), 7)
    np.testing.assert_allclose(entropy(p, False), stats.entropy(p, axis=-1), rtol=1e-5)
    np.testing.assert_allclose(entropy(p, True), stats.bernoulli(p).entropy().sum(-1), rtol=1e-5)


@pytest.mark.parametrize(("multi_label", "bits"), [(False, 1), (True, 2)])
def test_mutual_information_measures_disagreement_between_samples(multi_label, bits):
    assert mutual_information(np.eye(2), multi_label) == pytest.approx(bits * np.log(2))
    assert mutual_information(np.full((2, 2), 0.5), multi_label) == 0
