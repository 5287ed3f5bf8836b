"""Tests the keys under which saved runs store posteriors, OOD detectors and model specs."""

import json

import chex
import numpy as np
import pytest

from sevjax.bayes.posteriors import POSTERIORS, MeanField
from sevjax.models.network import HEAD_KERNEL
from sevjax.models.ood import MahalanobisDetector
from sevjax.models.scaling import Scaling
from sevjax.models.spec import ModelSpec

# These keys are in released model.safetensors files, and must never change.
POSTERIOR_KEYS = {
    "point": ["weights"],
    "mean_field": ["weights", "sigmas", "bases"],
    "laplace": ["weights", "centre", "covariance"],
    "dropout": ["weights", "rates"],
    "draws": ["weights", "draws"],
}


@pytest.mark.parametrize("kind", POSTERIORS)
def test_posterior_round_trips_through_stored_keys(kind):
    arrays = {key: {"w": np.full(2, index)} for index, key in enumerate(POSTERIOR_KEYS[kind])}
    posterior = POSTERIORS[kind].from_arrays(arrays)
    chex.assert_trees_all_equal(posterior.to_arrays(), arrays)
    assert set(posterior.stored_keys) == set(vars(posterior))


def test_mean_field_loads_without_bases_key():
    # safetensors files cannot hold an empty dictionary.
    assert MeanField.from_arrays({"weights": {}, "sigmas": {}}).bases == {}


def test_posterior_rejects_unknown_and_missing_keys():
    with pytest.raises(KeyError, match="rates"):
        MeanField.from_arrays({"weights": {}, "sigmas": {}, "rates": {}})
    with pytest.raises(TypeError, match="sigmas"):
        MeanField.from_arrays({"weights": {}})


def test_ood_detector_round_trips_through_stored_keys():
    features = {HEAD_KERNEL: np.random.default_rng(0).random((40, 6))}
    detector = MahalanobisDetector.fit(features)
    arrays = detector.to_arrays()
    assert list(arrays[HEAD_KERNEL]) == ["mean", "axes", "variances", "scale"]
    restored = MahalanobisDetector.from_arrays(arrays)
    np.testing.assert_array_equal(
        restored.compute_ood_scores(features), detector.compute_ood_scores(features)
    )


@pytest.mark.parametrize(
    ("scaling", "stored_scaling"),
    [(None, None), (Scaling(mean=(0.5,), std=(0.25,)), {"mean": [0.5], "std": [0.25]})],
)
def test_model_spec_round_trips_through_stored_keys(scaling, stored_scaling):
    spec = ModelSpec(name="resnet18", image_size=64, scaling=scaling)
    stored = {"name": "resnet18", "image_size": 64, "scaling": stored_scaling, "pooling": "average"}
    assert json.loads(json.dumps(spec.to_json())) == stored
    assert ModelSpec.from_json(stored) == spec
