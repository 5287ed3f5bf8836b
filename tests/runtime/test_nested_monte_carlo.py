"""Compares nested Monte Carlo with many simple Monte Carlo samples on a small network."""

import jax
import numpy as np
import pandas as pd
import pytest
from flax import linen as nn

from sevjax.bayes.curvature import RegressionData
from sevjax.bayes.laplace import fit_covariance
from sevjax.bayes.posteriors import Dropout, Laplace, MeanField, StoredSamples
from sevjax.core.heads import LossOptions, make_head
from sevjax.data.decoding import Split
from sevjax.models.architectures import Identity
from sevjax.models.network import HEAD_BIAS, HEAD_KERNEL, Classifier, Network
from sevjax.prediction.predictive import PosteriorPredictive
from sevjax.runtime.devices import DeviceMesh
from sevjax.runtime.nested_monte_carlo import choose_backbone_draws
from sevjax.runtime.sampling import Sampler, summarize_samples
from sevjax.tables.hierarchies import load_hierarchy

LABELS = ["Lung Opacity", "Edema", "Pneumonia", "Fracture"]
BACKBONE_KERNEL, IMAGE_COUNT, WIDTH = "params/trunk/Dense_0/kernel", 24, 8
HEADS = {"sigmoid": ("bce", True), "softmax": ("cross_entropy", False), "tree": ("tree_bce", True)}


class Backbone(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        return nn.tanh(nn.Dense(WIDTH)(x.reshape(len(x), -1)))


class SmallModel:
    def __init__(self, loss, multi_label):
        self.rng = rng = np.random.default_rng(0)
        targets = np.eye(4, dtype=np.float32)[rng.integers(0, 4, IMAGE_COUNT)]
        tree = load_hierarchy("chexpert", LABELS)
        self.head = make_head(LossOptions(loss), tree, multi_label, targets)
        network = Network(Classifier(Backbone(), Identity(), self.head.size), (2, 2, 1))
        self.sampler = Sampler(network, DeviceMesh.from_batch_size(1), seed=0)
        self.weights = {
            path: rng.normal(0, 0.5, leaf.shape).astype(np.float32)
            for path, leaf in network.shapes.items()
        }
        rows, pixels = (
            np.arange(IMAGE_COUNT),
            rng.integers(0, 256, (IMAGE_COUNT, 2, 2, 1), np.uint8),
        )
        self.split = Split(rows, rows, targets, pd.DataFrame(index=rows), pixels, rows)

    def make_mean_field(self, backbone_sigma, head_sigma=0.4):
        scales = {BACKBONE_KERNEL: backbone_sigma, HEAD_KERNEL: head_sigma}
        sigmas = {
            path: np.float32(sigma * self.rng.uniform(0.2, 1.5, self.weights[path].shape))
            for path, sigma in scales.items()
        }
        basis = np.linalg.qr(self.rng.normal(size=(WIDTH, WIDTH)))[0].astype(np.float32)
        return MeanField(self.weights, sigmas, {HEAD_KERNEL: basis})

    def make_laplace(self):
        features = self.sampler.extract_features(
            self.weights, self.sampler.load_batches(self.split)
        )[:IMAGE_COUNT]
        softmax = not self.head.multi_label
        data = RegressionData.from_features(
            features, *self.head.count_events(self.split.targets), softmax
        )
        fit = fit_covariance(data, self.weights[HEAD_KERNEL], self.weights[HEAD_BIAS], 0.5)
        return Laplace(self.weights, data.feature_mean, fit.covariance._asdict())

    def run_pilot(self, posterior):
        return choose_backbone_draws(self.sampler, posterior, self.head, self.split, 50)

    def predict(self, posterior, draws=None):
        return PosteriorPredictive(self.sampler, posterior, self.head, 50, draws)(self.split, "")

    def predict_by_brute_force(self, posterior, samples=20_000):
        images = self.split.get_images(slice(None)) / np.float32(127.5) - 1

        def sample_logits(index):
            weights = posterior.weights | posterior.sample(jax.random.key(1), index)
            return self.sampler.network.apply(weights, images)[0]

        return summarize_samples(self.head, jax.jit(jax.vmap(sample_logits))(np.arange(samples)))


@pytest.fixture(scope="module")
def models():
    return {name: SmallModel(*kind) for name, kind in HEADS.items()}


def compute_relative_errors(actual, reference):
    """Returns the relative root mean square error of each output."""
    names = "probabilities", "node_marginals", "aleatoric", "epistemic", "mutual_information"
    pairs = [(getattr(actual, name), getattr(reference, name)) for name in names]
    return np.array(
        [np.linalg.norm(value - expected) / np.linalg.norm(expected) for value, expected in pairs]
    )


@pytest.mark.parametrize(
    ("kind", "method"), [*((kind, "mean_field") for kind in HEADS), ("softmax", "laplace")]
)
def test_two_nested_draws_are_more_accurate_than_fifty_simple_samples(models, kind, method):
    model = models[kind]
    posterior = model.make_mean_field(0.02) if method == "mean_field" else model.make_laplace()
    draws, head_fraction = model.run_pilot(posterior)
    assert draws == (2 if method == "mean_field" else 1) and head_fraction > 0.97
    reference = model.predict_by_brute_force(posterior)
    nested, simple = (
        compute_relative_errors(model.predict(posterior, count), reference)
        for count in (draws, None)
    )
    assert (nested < [0.004, 0.004, 0.006, 0.05, 0.05]).all() and (nested < simple / 2).all()


def test_draw_count_grows_with_backbone_variance(models):
    model = models["sigmoid"]
    small, medium, large = (model.make_mean_field(sigma) for sigma in (0.02, 0.2, 1.0))
    assert model.run_pilot(small).backbone_draws < model.run_pilot(medium).backbone_draws < 50
    assert model.run_pilot(large).backbone_draws is None
    reference, draws = model.predict_by_brute_force(medium), model.run_pilot(medium).backbone_draws
    nested, simple = (
        compute_relative_errors(model.predict(medium, count), reference) for count in (draws, None)
    )
    assert (nested < simple).all()


def test_non_gaussian_head_uses_simple_monte_carlo(models):
    model = models["sigmoid"]
    members = {path: np.stack([weight, -weight]) for path, weight in model.weights.items()}
    for posterior in (
        Dropout(model.weights, {HEAD_KERNEL: 0.2}),
        StoredSamples(model.weights, members),
    ):
        assert model.run_pilot(posterior).backbone_draws is None
