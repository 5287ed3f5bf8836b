import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from scipy import integrate, stats

from sevjax.bayes.posteriors import Dropout, MeanField
from sevjax.bayes.variational import ESTIMATORS, Prior, apply_dropout, kl
from sevjax.core.heads import LossOptions, make_head
from sevjax.core.hierarchy import Hierarchy
from sevjax.models.architectures import ARCHITECTURES, Identity
from sevjax.models.backbones.densenet import densenet
from sevjax.models.network import (
    HEAD_BIAS,
    HEAD_KERNEL,
    STAGES,
    Classifier,
    Network,
    compute_activation_maps,
    find_peaks,
)

CONV = "params/trunk/Conv_0/kernel"
KEYS = jax.random.split(jax.random.key(0), 8000)


class OneConvolution(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        return nn.Conv(2, (3, 3), padding="VALID")(x)


def sample_weights(network, seed=0):
    rng = np.random.default_rng(seed)
    weights = {path: rng.normal(0, 0.3, struct.shape) for path, struct in network.shapes.items()}
    return {path: np.float32(abs(w) + 1 if "/var" in path else w) for path, w in weights.items()}


@pytest.fixture(scope="module")
def conv_problem():
    network = Network(Classifier(OneConvolution(), Identity(), 3), (4, 4, 2))
    images = np.random.default_rng(1).normal(size=(2, 4, 4, 2)).astype(np.float32)
    windows = np.lib.stride_tricks.sliding_window_view(images, (3, 3), (1, 2))
    patches = np.moveaxis(windows, 3, -1).reshape(2, 2, 2, 18)
    return network, sample_weights(network), images, patches


def test_kl_matches_numerical_integration():
    means, sigmas = np.array([0.3, -1.0, 2.0]), np.array([0.1, 1.5, 0.7])
    prior = stats.norm(0.5, 0.8)

    def integrate_kl(q):
        return integrate.quad(
            lambda w: q.pdf(w) * (q.logpdf(w) - prior.logpdf(w)), *q.interval(1 - 1e-9)
        )[0]

    expected = sum(integrate_kl(stats.norm(m, s)) for m, s in zip(means, sigmas, strict=True))
    posterior = MeanField({"a": means[:2], "b": means[2:]}, {"a": sigmas[:2], "b": sigmas[2:]})
    prior_means = {"a": np.full(2, 0.5), "b": np.full(1, 0.5)}
    nats = kl(posterior, Prior(prior_means, {"a": 0.8, "b": 0.8}))
    assert sum(nats.values()) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.parametrize("path", [CONV, HEAD_KERNEL])
def test_pre_activations_have_the_closed_form_mean_and_variance(conv_problem, estimator, path):
    network, weights, images, patches = conv_problem
    sigma = np.abs(sample_weights(network, 2)[path])
    stage, x, inputs = (
        ("trunk", images, patches) if path == CONV else ("head", *[images[:, 0, 0]] * 2)
    )

    def sample_pre_activation(key):
        sampled, hook = ESTIMATORS[estimator](key, MeanField(weights, {path: sigma}))
        return network.apply(sampled, x, (stage,), hook=hook)[0]

    samples = np.asarray(jax.jit(jax.vmap(sample_pre_activation))(KEYS))
    flat = inputs.shape[-1], -1
    mean = inputs @ weights[path].reshape(flat) + weights[path.replace("kernel", "bias")]
    variance = inputs**2 @ sigma.reshape(flat) ** 2
    assert np.all(np.abs(samples.mean(0) - mean) < 4 * np.sqrt(variance / len(KEYS)))
    np.testing.assert_allclose(samples.var(0), variance, rtol=0.08)


@pytest.mark.parametrize(
    ("estimator", "correlation"),
    [("weight_sampling", 1), ("flipout", 0), ("local_reparameterisation", 0)],
)
def test_only_weight_sampling_shares_noise_across_a_batch(conv_problem, estimator, correlation):
    network, weights, *_ = conv_problem
    posterior = MeanField(weights, {HEAD_KERNEL: np.ones((2, 3), np.float32)})

    def apply_to_duplicates(key):
        sampled, hook = ESTIMATORS[estimator](key, posterior)
        return network.apply(sampled, jnp.ones((2, 2)), ("head",), hook=hook)[0][:, 0]

    measured = np.corrcoef(jax.jit(jax.vmap(apply_to_duplicates))(KEYS).T)[0, 1]
    assert measured == pytest.approx(correlation, abs=0.05)


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_zero_variance_posterior_equals_deterministic_network(estimator):
    network = Network(Classifier(*densenet((1, 1), 4), 3), (16, 16, 1))
    weights, images = sample_weights(network), np.random.default_rng(0).normal(size=(2, 16, 16, 1))
    posterior = MeanField(weights, {path: 0 * weights[path] for path in network.get_kernel_paths()})

    @jax.jit
    def apply_both(posterior):
        sampled, hook = ESTIMATORS[estimator](KEYS[0], posterior)
        stochastic = network.apply(sampled, images, hook=hook)[0]
        return stochastic, network.apply(posterior.weights, images)[0]

    chex.assert_trees_all_close(*apply_both(posterior), rtol=1e-4)


def test_rotated_samples_have_basis_covariance_and_are_antithetic():
    basis, sigma = stats.ortho_group.rvs(3, random_state=0), np.array([[1.0], [0.3], [0.1]])
    posterior = MeanField({"w": np.ones((3, 1))}, {"w": sigma}, {"w": basis})
    samples = jax.vmap(lambda t: posterior.sample(KEYS[0], t)["w"][:, 0])(jnp.arange(16000))
    np.testing.assert_allclose(np.cov(samples.T), basis @ (sigma**2 * basis.T), atol=0.03)
    np.testing.assert_allclose(samples[0::2] + samples[1::2], 2, atol=1e-5)


def test_kernel_dropout_in_prediction_matches_input_dropout_in_training(conv_problem):
    network, weights, images, _ = conv_problem
    rates = {CONV: jnp.array(0.3)}

    def apply_both(key):
        sampled = weights | Dropout(weights, rates).sample(key, 0)
        _, hook = apply_dropout(key, Dropout(weights, rates), network.layers)
        trained = network.apply(weights, images, hook=hook)[0]
        return network.apply(sampled, images)[0], trained

    predicted, trained = jax.jit(jax.vmap(apply_both))(KEYS)
    np.testing.assert_allclose(predicted.mean(0), network.apply(weights, images)[0], atol=0.02)
    np.testing.assert_allclose(predicted.var(0), trained.var(0), rtol=0.1)


def test_activation_map_mean_plus_bias_equals_logit(conv_problem):
    network, weights, images, _ = conv_problem
    head = make_head(LossOptions(), Hierarchy.flat(["a", "b", "c"]), True, np.eye(3))
    maps = np.asarray(compute_activation_maps(network, weights, images, STAGES, head))
    logits = network.apply(weights, images)[0]
    np.testing.assert_allclose(maps.mean((1, 2)) + weights[HEAD_BIAS], logits, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "size", "map_size", "coverage"),
    [("densenet121", 224, 7, 1), ("densenet121", 112, 3, 6 / 7), ("resnet18", 112, 4, 1)],
)
def test_map_coverage_excludes_edges_dropped_by_pooling(name, size, map_size, coverage):
    assert ARCHITECTURES[name].compute_map_coverage(size, map_size) == pytest.approx(coverage)


def test_peak_coordinates_are_x_then_y():
    maps = jnp.zeros((1, 5, 5)).at[0, 1, 3].set(1)
    np.testing.assert_allclose(find_peaks(maps), [[0.7, 0.3]], atol=0.02)
