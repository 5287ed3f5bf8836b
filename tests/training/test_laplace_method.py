"""Tests the Laplace likelihood of each loss, and the trainer's samples from the posterior."""

import jax
import numpy as np
import pytest

import sevjax
from sevjax.bayes.curvature import LogitCurvature, RegressionData
from sevjax.bayes.laplace import compute_gaussian_logits, fit_covariance
from sevjax.bayes.posteriors import Laplace
from sevjax.core.heads import LOSSES, LossOptions, SoftmaxHead, make_head
from sevjax.models.network import HEAD_BIAS, HEAD_KERNEL

HIERARCHY = sevjax.load_hierarchy("chexpert", ["Edema", "Pneumonia", "Fracture"])
RNG = np.random.default_rng(0)
FEATURES = RNG.normal(2, 1, (80, 4)).astype(np.float32)


def make_regression(loss):
    targets = RNG.choice(np.float32([1, 0, -1]), (80, 3), p=[0.25, 0.65, 0.1])
    if loss == "kappa":
        targets = np.eye(3, dtype=np.float32)[RNG.integers(3, size=80)]
    head = make_head(LossOptions(loss, hxe_alpha=0), HIERARCHY, loss != "kappa", targets)
    return (
        head,
        targets,
        RegressionData.from_features(
            FEATURES, *head.count_events(targets), isinstance(head, SoftmaxHead)
        ),
    )


@pytest.mark.parametrize("loss", [name for name in LOSSES if name not in ("auto", "kappa")])
def test_curvature_matches_loss_hessian(loss):
    head, targets, data = make_regression(loss)
    logits = RNG.normal(size=(80, head.size)).astype(np.float32)
    hessians = np.asarray(jax.jit(jax.vmap(jax.hessian(head.loss)))(logits, targets))
    curvature = LogitCurvature.from_logits(data, logits)
    projected = np.einsum("kr,nkl,lr->nr", curvature.directions, hessians, curvature.directions)
    np.testing.assert_allclose(curvature.compute_diagonal(), projected, atol=1e-4)


@pytest.mark.parametrize("structure", ["exact", "kronecker"])
@pytest.mark.parametrize("loss", ["bce", "kappa"])
def test_sampled_heads_match_closed_form_logit_covariance(loss, structure):
    _, _, data = make_regression(loss)
    weights = {HEAD_KERNEL: np.full((4, 3), 0.1, np.float32), HEAD_BIAS: np.float32([0, -1, -2])}
    fit = fit_covariance(data, *weights.values(), 1.0, structure)
    posterior = jax.device_put(Laplace(weights, data.feature_mean, fit.covariance._asdict()))
    draws = jax.jit(jax.vmap(posterior.sample, (None, 0)))(jax.random.key(0), np.arange(8000))
    logits = FEATURES[0] @ np.asarray(draws[HEAD_KERNEL]) + draws[HEAD_BIAS]
    expected = compute_gaussian_logits(
        FEATURES[:1], fit.logits[:1], data.feature_mean, fit.covariance
    ).compute_covariances()[0]
    np.testing.assert_allclose(logits.mean(0), fit.logits[0], atol=1e-4)
    np.testing.assert_allclose(np.cov(logits.T), expected, atol=0.07 * expected.max())
