"""Tests the public mean-field functions, and the noise in every type of linear layer."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from scipy import stats

import sevjax
from sevjax.bayes.posteriors import Dropout
from sevjax.bayes.variational import ESTIMATORS, apply_dropout, build_dropout_rates
from sevjax.models.architectures import Identity
from sevjax.models.network import Classifier, Network

# This PRNG compiles several times faster than the default.
KEY = jax.random.key(0, impl="unsafe_rbg")
KEYS = jax.random.split(KEY, 4000)
X = np.random.default_rng(0).normal(size=(2, 3, 4)).astype(np.float32)


class Linear(nn.Module):
    """Applies every type of layer in parallel, so that each output is linear in one kernel."""

    @nn.compact
    def __call__(self, x, train=False):
        stacked = nn.vmap(nn.Dense, {"params": 0}, {"params": True}, in_axes=1, out_axes=1)
        outputs = (
            nn.DenseGeneral((2, 2))(x),
            nn.DenseGeneral(2, axis=(-2, -1))(x),
            nn.DenseGeneral(2, axis=1)(x),
            nn.Einsum((2, 4), "...d,fd->...f")(x),
            nn.Einsum((3, 2))(x, "btd,tf->bfd"),
            nn.Einsum((4, 2), "btd,df->bf")(x),
            nn.ConvTranspose(2, (2,))(x),
            nn.ConvTranspose(2, (2,), transpose_kernel=True)(x),
            nn.ConvLocal(2, (2,))(x),
            stacked(2)(x),
        )
        return jnp.concatenate([output.reshape(len(x), -1) for output in outputs], 1)


def sample_weights(shapes):
    rng = np.random.default_rng(1)
    return jax.tree.map(lambda struct: rng.normal(size=struct.shape).astype(np.float32), shapes)


@pytest.fixture(scope="module")
def linear_params():
    return sample_weights(jax.eval_shape(Linear().init, KEY, X)["params"])


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_each_layer_type_has_closed_form_mean_and_variance(linear_params, estimator):
    bayes = sevjax.mean_field(Linear(), estimator)
    state, _ = bayes.init(linear_params, prior_sigma=2.0, initial_sigma=0.25)
    assert len(state.log_sigmas) == 10
    samples = np.asarray(jax.jit(jax.vmap(lambda key: bayes.apply(state, key, X)))(KEYS))

    def compute_outputs(params):
        return Linear().apply({"params": params}, X)

    jacobians = jax.jit(jax.jacfwd(compute_outputs))(linear_params).values()
    variance = sum(
        0.25 * np.square(jacobian["kernel"]).reshape(*samples.shape[1:], -1).sum(-1)
        for jacobian in jacobians
    )
    np.testing.assert_allclose(samples.var(0), variance, rtol=0.12)
    assert np.all(
        abs(samples.mean(0) - jax.jit(compute_outputs)(linear_params))
        < 4.5 * np.sqrt(variance / len(KEYS))
    )


def test_dropout_variance_matches_between_training_and_prediction():
    network = Network(Classifier(Linear(), Identity(), 1), (3, 4))
    weights = sample_weights(network.shapes)
    kernels = {path: weights[path] for path in network.get_kernel_paths() if "trunk" in path}
    posterior = Dropout(weights, build_dropout_rates(0.3, kernels, network.layers))

    def apply_both(key):
        masked, hook = apply_dropout(key, posterior, network.layers)
        trained = network.apply(masked, X, ("trunk",), hook=hook)[0]
        return network.apply(weights | posterior.sample(key, 0), X, ("trunk",))[0], trained

    predicted, trained = map(np.asarray, jax.jit(jax.vmap(apply_both))(KEYS))
    assert len(kernels) == 10 and predicted.var(0).min() > 0
    np.testing.assert_allclose(predicted.var(0), trained.var(0), rtol=0.2)


def test_attention_and_recurrent_kernels_are_in_scope():
    class Sequence(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            x = nn.MultiHeadDotProductAttention(2)(x)
            return nn.RNN(nn.OptimizedLSTMCell(2))(x)

    network = Network(Classifier(Sequence(), Identity(), 1), (3, 4))
    names = [path.split("/")[-2] for path in network.get_kernel_paths()]
    assert names[:4] == ["query", "key", "value", "out"] and len(names) == 4 + 8 + 1


@pytest.mark.parametrize("estimator", ["flipout", "local_reparameterisation"])
def test_examples_in_a_batch_get_independent_noise(estimator):
    layer, duplicates = nn.DenseGeneral((2, 2)), np.ones((2, 3), np.float32)
    bayes = sevjax.mean_field(layer, estimator)
    state, _ = bayes.init(layer.init(KEY, duplicates)["params"], initial_sigma=1.0)
    outputs = jax.jit(jax.vmap(lambda key: bayes.apply(state, key, duplicates)[:, 0, 0]))(KEYS)
    assert abs(np.corrcoef(outputs.T)[0, 1]) < 0.06


def test_kl_fitted_sigma_and_samples_match_linear_regression():
    rng, layer = np.random.default_rng(0), nn.Dense(1, use_bias=False)
    x = rng.normal(size=(256, 3)).astype(np.float32) * np.float32([0.3, 1, 2])
    y = rng.choice(np.float32([-1, 1]), (256, 1))
    bayes = sevjax.mean_field(layer)
    state, prior = bayes.init({"kernel": jnp.zeros((3, 1))}, prior_sigma=0.5, initial_sigma=0.1)
    assert bayes.kl(state, prior) == pytest.approx(3 * (np.log(10) + 0.005 - 0.5), rel=1e-5)

    def compute_losses(params):
        return 0.5 * jnp.square(layer.apply({"params": params}, x) - y).sum(1)

    def fit_step(state, t):
        return bayes.fit_sigma(state, prior, KEYS[t], compute_losses, step=t, examples=len(x))

    state, info = jax.lax.scan(fit_step, state, jnp.arange(2000))
    variances = 1 / (np.square(x).sum(0) + 0.5**-2)
    np.testing.assert_allclose(
        np.exp(2 * state.log_sigmas["params/kernel"][:, 0]), variances, rtol=0.25
    )
    assert info.nll.mean() == pytest.approx(0.5 * np.square(y).mean(), rel=0.05)
    samples = bayes.sample(state, KEY, np.eye(3), samples=4000)
    np.testing.assert_allclose(samples.var(0)[:, 0], variances, rtol=0.3)
    with pytest.raises(sevjax.InputError, match="one loss for each example"):
        bayes.fit_sigma(
            state, prior, KEY, lambda p: compute_losses(p).mean(), step=0, examples=len(x)
        )


def test_collections_and_keywords_are_forwarded_to_module():
    model = nn.Sequential([nn.Dense(2), nn.BatchNorm(use_running_average=False, momentum=0.0)])
    variables, bayes = model.init(KEY, X), sevjax.mean_field(model, "flipout")
    state, _ = bayes.init(variables.pop("params"), initial_sigma=1e-9)
    noisy = bayes.apply(state, KEY, X, collections=variables, mutable=["batch_stats"])
    expected = model.apply({"params": state.params, **variables}, X, mutable=["batch_stats"])
    chex.assert_trees_all_close(noisy, expected, atol=1e-5)


def test_uncertainty_decomposes_variance_and_entropy():
    samples = np.array([[[0.9, 0.1]], [[0.5, 0.5]]])
    parts = sevjax.mean_field(nn.Dense(1)).uncertainty(samples, multi_label=False)
    np.testing.assert_allclose(parts.aleatoric + parts.epistemic, [[0.21, 0.21]], rtol=1e-5)
    information = stats.entropy([0.7, 0.3]) - stats.entropy(samples[:, 0], axis=1).mean()
    assert parts.mutual_information[0] == pytest.approx(information, rel=1e-4)
