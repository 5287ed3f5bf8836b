"""Tests the objective and the fitters on a linear-Gaussian model with closed-form solutions."""

import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from scipy.special import expit

import sevjax
from sevjax.bayes.variational import Prior
from sevjax.models.architectures import ARCHITECTURES, Identity
from sevjax.models.network import HEAD_BIAS, HEAD_KERNEL, Classifier, Network
from sevjax.training.last_layer import LastLayer
from sevjax.training.steps import (
    StepContext,
    VarianceFitter,
    make_weight_fitter,
    pack_weights,
    unpack_weights,
)

N, PRIOR_SIGMA, BETA = 256, 0.5, 0.5
RNG = np.random.default_rng(0)
PIXELS = (RNG.integers(0, 128, (N, 1)) + RNG.integers(0, 128, (N, 3))).astype(np.uint8)
X = (PIXELS / 127.5 - 1).astype(np.float32)
Y = (X @ [[1.0], [-0.5], [0.0]] + RNG.normal(size=(N, 1))).astype(np.float32)
BATCH = {"image": PIXELS.reshape(N, 1, 1, 3), "target": Y}
PRIOR = Prior({HEAD_KERNEL: np.zeros((3, 1), np.float32)}, {HEAD_KERNEL: np.float32(PRIOR_SIGMA)})


def solve_posterior(beta=1.0):
    precision = X.T @ X / beta + np.eye(3) / PRIOR_SIGMA**2
    return np.linalg.solve(precision, X.T @ Y / beta).astype(np.float32), precision


class GaussianLossHead:
    @staticmethod
    def loss(logits, targets):
        return 0.5 * jnp.square(logits - targets).sum(-1)


@pytest.fixture
def make_context(make_experiment):
    def build_context(**overrides):
        settings = {"train.augmentation": 0, "inference.head_beta": BETA, "train.batch_size": N}
        experiment = make_experiment(
            settings | {key.replace("__", "."): value for key, value in overrides.items()}
        )
        network = Network(Classifier(Identity(), Identity(), 1), (1, 1, 3))
        return StepContext(experiment, network, GaussianLossHead(), N)

    return build_context


def make_head_weights(kernel):
    return {HEAD_KERNEL: kernel, HEAD_BIAS: np.zeros(1, np.float32)}


def run_steps(fitter, state, steps):
    def scan_steps(state):
        return jax.lax.scan(lambda state, _: fitter.step(state, BATCH), state, length=steps)

    return jax.jit(scan_steps)(state)


def test_objective_matches_closed_form_elbo(make_context):
    fitter, mean = (
        make_weight_fitter(make_context(inference__initial_sigma=0.8)),
        solve_posterior()[0],
    )
    state, sigma = fitter.init_state(make_head_weights(mean), PRIOR), 0.8 * PRIOR_SIGMA
    metrics = jax.vmap(lambda step: fitter.step(state._replace(step=step), BATCH)[1])(
        jnp.arange(4000)
    )
    nll = 0.5 * np.mean((X @ mean - Y)[:, 0] ** 2 + sigma**2 * (X**2).sum(1))
    kl = np.sum(np.log(PRIOR_SIGMA / sigma) + (sigma**2 + mean**2) / (2 * PRIOR_SIGMA**2) - 0.5)
    assert metrics["kl"][0] == pytest.approx(kl / N, rel=1e-5)
    assert metrics["nll"].mean() == pytest.approx(nll, rel=0.005)
    np.testing.assert_allclose(metrics["loss"], metrics["nll"] + BETA * kl / N, rtol=1e-5)


@pytest.mark.parametrize("size", [8, 64])
def test_objective_is_independent_of_batch_size(make_context, size):
    full_batch, mini_batch = (
        make_weight_fitter(make_context()),
        make_weight_fitter(make_context(train__batch_size=size)),
    )
    state = full_batch.init_state(make_head_weights(solve_posterior()[0]), PRIOR)
    batches = jax.tree.map(lambda column: column.reshape(-1, size, *column.shape[1:]), BATCH)
    batch_metrics = jax.vmap(lambda batch: mini_batch.step(state, batch)[1])(batches)
    chex.assert_trees_all_close(
        jax.tree.map(np.mean, batch_metrics), full_batch.step(state, BATCH)[1], rtol=1e-5
    )


@pytest.mark.parametrize("estimator", ["weight_sampling", "flipout", "local_reparameterisation"])
def test_joint_fit_converges_to_optimal_mean_field_posterior(make_context, estimator):
    context = make_context(
        inference__method="mean_field",
        inference__fit="joint",
        inference__estimator=estimator,
        inference__sigma_learning_rate=0.02,
        train__learning_rate=0.02,
        train__epochs=4000,
    )
    # The bias stays at zero, as in the exact posterior.
    start = make_weight_fitter(context).init_state(
        {HEAD_KERNEL: np.zeros((3, 1), np.float32)}, PRIOR
    )
    start = start._replace(non_trainable=pack_weights({HEAD_BIAS: np.zeros(1, np.float32)}))
    posterior = make_weight_fitter(context).get_posterior(
        run_steps(make_weight_fitter(context), start, 4000)[0]
    )
    mean, precision = solve_posterior(BETA)
    np.testing.assert_allclose(posterior.weights[HEAD_KERNEL], mean, atol=0.03)
    np.testing.assert_allclose(
        posterior.sigmas[HEAD_KERNEL][:, 0], np.diag(precision) ** -0.5, rtol=0.15
    )


@pytest.mark.parametrize("rotate", [False, True])
def test_variance_fit_converges_to_closed_form_sigma(make_context, rotate):
    (mean, precision), fitter = solve_posterior(BETA), VarianceFitter(make_context())
    basis = np.linalg.eigh(X.T @ X)[1] if rotate else np.eye(3, dtype=np.float32)
    start = fitter.init_state(
        make_head_weights(mean), {HEAD_KERNEL: basis} if rotate else {}, PRIOR
    )
    sigma = fitter.get_posterior(run_steps(fitter, start, 2000)[0]).sigmas[HEAD_KERNEL][:, 0]
    np.testing.assert_allclose(sigma, np.diag(basis.T @ precision @ basis) ** -0.5, rtol=0.12)


def test_weight_decay_skips_sigma_and_kernels_with_prior(make_context):
    def step_once(decay, prior):
        fitter = make_weight_fitter(
            make_context(train__weight_decay=decay, train__schedule="constant")
        )
        return unpack_weights(
            fitter.step(fitter.init_state(make_head_weights(solve_posterior()[0]), prior), BATCH)[
                0
            ].params
        )

    chex.assert_trees_all_equal(step_once(0, PRIOR), step_once(10, PRIOR))
    plain, decayed = (step_once(decay, Prior({}, {})).weights[HEAD_KERNEL] for decay in (0, 10))
    np.testing.assert_allclose(
        plain - decayed, 3e-3 * 10 * solve_posterior()[0], rtol=1e-3, atol=1e-6
    )


def test_accumulated_half_batches_equal_one_full_batch(make_context):
    plain = {"train__optimizer": "sgd", "train__schedule": "constant"}
    full_batch = make_weight_fitter(make_context(**plain))
    accumulating = make_weight_fitter(
        make_context(**plain, train__accumulate=2, train__batch_size=N // 2)
    )
    start = make_head_weights(np.ones((3, 1), np.float32)), Prior({}, {})
    state = accumulating.init_state(*start)
    for half in (slice(N // 2), slice(N // 2, N)):
        state = accumulating.step(state, {name: column[half] for name, column in BATCH.items()})[0]
    chex.assert_trees_all_close(
        state.params, full_batch.step(full_batch.init_state(*start), BATCH)[0].params
    )


@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray])
def test_packing_preserves_values_shapes_and_dtypes(convert):
    weights = {"a/kernel": X, "a/count": np.int32(7), "b/bias": Y[:, 0]}
    tree = jax.tree.map(convert, {"weights": weights, "none": {}, "step": np.int32(3)})
    assert len(jax.tree.leaves(pack_weights(tree))) == 2
    chex.assert_trees_all_equal(unpack_weights(pack_weights(tree)), tree, strict=True)


def make_last_layer(basis):
    return LastLayer(
        features=X,
        targets=Y,
        loss=GaussianLossHead.loss,
        kernel=np.zeros((3, 1), np.float32),
        bias=np.zeros(1, np.float32),
        prior_sigma=PRIOR_SIGMA,
        basis=basis.astype(np.float32),
    )


def test_nuts_matches_analytic_posterior():
    draws, diagnostics = make_last_layer(np.linalg.eigh(X.T @ X)[1]).run_nuts(
        jax.random.key(0), 2, 1000
    )
    mean, precision = solve_posterior()
    np.testing.assert_allclose(draws.mean(0), mean, atol=0.02)
    np.testing.assert_allclose(np.cov(draws[..., 0].T), np.linalg.inv(precision), atol=0.005)
    assert diagnostics["r_hat"]["max"] < 1.02 and diagnostics["effective_samples"]["min"] > 300


@pytest.mark.parametrize("rotate", [False, True])
def test_svi_matches_analytic_posterior(rotate):
    basis = np.linalg.eigh(X.T @ X)[1] if rotate else np.eye(3)
    mean, sigma = make_last_layer(basis).run_svi(jax.random.key(0), 4000)
    np.testing.assert_allclose(mean, solve_posterior()[0], atol=0.03)
    np.testing.assert_allclose(
        sigma[:, 0], np.diag(basis.T @ solve_posterior()[1] @ basis) ** -0.5, rtol=0.12
    )


def test_bias_correction_preserves_mean_probability():
    features, targets = np.tile(X, (20, 1)), np.zeros((20 * N, 1), np.float32)
    kernel, bias, sigma = solve_posterior()[0], np.float32([-3]), np.ones((3, 1), np.float32)
    layer = LastLayer(
        features=features,
        targets=targets,
        loss=sevjax.bce,
        kernel=kernel,
        bias=bias,
        prior_sigma=1.0,
        basis=np.eye(3, dtype=np.float32),
    )
    kernels = kernel + sigma * np.random.default_rng(0).normal(size=(4000, 3, 1))
    plain = expit(X @ kernel + bias).mean()
    assert expit(X @ kernels + bias).mean() > 1.1 * plain
    shifted = layer.correct_bias(jax.random.key(0), sigma)
    assert expit(X @ kernels + shifted).mean() == pytest.approx(plain, rel=0.03)


def test_frozen_trunk_keeps_weights_and_batch_stats(make_context):
    class BatchNormStage(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            return nn.BatchNorm(use_running_average=not train)(nn.Conv(3, (1, 1))(x))

    network = Network(Classifier(BatchNormStage(), BatchNormStage(), 1), (1, 1, 3))
    fitter = make_weight_fitter(
        dataclasses.replace(make_context(train__scope="last_block"), network=network)
    )
    before = network.init(jax.random.key(0))
    state = run_steps(fitter, fitter.init_state(before, Prior({}, {})), 3)[0]
    after = fitter.get_posterior(state).weights
    changed = {path for path in before if not np.array_equal(before[path], after[path])}
    assert {path.split("/")[1] for path in changed} == {"last_block", "head"}
    assert "batch_stats/last_block/BatchNorm_0/mean" in changed


@pytest.mark.parametrize("make_fitter", [make_weight_fitter, VarianceFitter])
def test_steps_lower_for_tpu_in_bfloat16(make_experiment, monkeypatch, make_fitter):
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    classifier = Classifier(*ARCHITECTURES["densenet_small"].build(), 1)
    network = Network(classifier, (16, 16, 1), "bfloat16")
    fitter = make_fitter(StepContext(make_experiment(), network, GaussianLossHead(), N))
    weights = {path: np.zeros(shape.shape, np.float32) for path, shape in network.shapes.items()}
    kernels = {path: weights[path] for path in network.get_kernel_paths()}
    prior = Prior(kernels, dict.fromkeys(kernels, np.float32(0.1)))
    state = fitter.init_state(weights, *([{}] * (make_fitter is VarianceFitter)), prior)
    batch = {"image": np.zeros((4, 16, 16, 1), np.uint8), "target": Y[:4]}
    exported = jax.export.export(jax.jit(fitter.step), platforms=["tpu"])(state, batch)
    convolutions = [
        line for line in exported.mlir_module().splitlines() if "hlo.convolution" in line
    ]
    assert len(convolutions) > 2 * len(kernels)
    assert all("bf16>" in line and "f32>" not in line for line in convolutions)
