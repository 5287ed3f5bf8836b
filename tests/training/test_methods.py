"""End-to-end tests of each inference method."""

import json
import runpy
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from flax import linen as nn
from sklearn.metrics import roc_auc_score

import sevjax
from sevjax.api.runs import load_run
from sevjax.config import default_config, options
from sevjax.data.decoding import Split
from sevjax.errors import InputError
from sevjax.evaluation import validation
from sevjax.evaluation.corruptions import add_noise, build_corruptions, compute_detection_auroc
from sevjax.evaluation.localization import compute_box_hits
from sevjax.experiment.saved_model import SavedModel
from sevjax.models.architectures import describe_module
from sevjax.models.network import HEAD_BIAS, HEAD_KERNEL
from sevjax.policy import policy
from sevjax.schemas.prediction import Prediction
from sevjax.training import methods
from sevjax.training.last_layer import estimate_effective_sample_size
from sevjax.training.run import run


def read_report(run_directory):
    return json.loads((run_directory / "report.json").read_text())


def test_network_learns_phantom_dataset(make_experiment, tmp_path):
    report = run(make_experiment({"data.max_images": 0, "train.epochs": 3}), tmp_path)
    losses = [entry["nll"] for entry in report["history"]]
    assert report["auroc"]["macro"] > 0.7 and losses[-1] < losses[0]
    best = min(report["history"], key=lambda entry: entry["validation_loss"])
    assert report["kept_epochs"] == [best]


def test_run_writes_outputs_and_scores_each_test_image_once(bayesian_run):
    report, table = read_report(bayesian_run), pd.read_csv(bayesian_run / "predictions.csv")
    assert table["id"].is_unique and len(table) == report["examples"] == 90
    assert (
        report["uncertainty"]["epistemic"] > 0 and report["timing"]["train_images_per_second"] > 0
    )
    assert report["inference"]["sigma"]["mean_log_move"] > 0.1
    assert list(report["unfamiliar"]) == ["clean", *build_corruptions([0.2])]
    assert "synthetic" in (bayesian_run / "report.html").read_text()
    assert any((bayesian_run / "tensorboard").iterdir())


def test_rescoring_run_tables_reproduces_report(bayesian_run):
    files = (bayesian_run / name for name in ("predictions.csv", "truth.csv", "hierarchy.json"))
    rescored, report = sevjax.score(*files), read_report(bayesian_run)
    assert (
        rescored["auroc"] == report["auroc"] and rescored["rules"]["crm"] == report["rules"]["crm"]
    )


def test_two_stage_means_equal_deterministic_weights(deterministic_run, bayesian_run):
    deterministic, bayesian = (
        SavedModel.load(run_directory).posterior
        for run_directory in (deterministic_run, bayesian_run)
    )
    assert all(
        np.array_equal(bayesian.weights[path], weight)
        for path, weight in deterministic.weights.items()
        if path != HEAD_BIAS
    )
    assert len(bayesian.sigmas) == 5 and list(bayesian.bases) == [HEAD_KERNEL]


JOINT = {"method": "mean_field", "fit": "joint", "scope": "last_block", "estimator": "flipout"}


@pytest.mark.parametrize(
    ("inference", "epochs", "samples"),
    [
        (JOINT, 1, 4),
        ({"method": "dropout"}, 1, 4),
        ({"method": "laplace"}, 0, 4),
        ({"method": "ensemble", "members": 3}, 1, 3),
        ({"method": "svi", "svi_steps": 50}, 0, 4),
        ({"method": "nuts", "chain_draws": 8}, 0, 4),
    ],
    ids=lambda value: value["method"] if isinstance(value, dict) else "",
)
def test_every_method_yields_samples_of_same_layout(
    make_experiment, deterministic_run, tmp_path, inference, epochs, samples
):
    overrides = {f"inference.{key}": value for key, value in inference.items()}
    report = run(
        make_experiment(
            overrides | {"train.start_from": deterministic_run, "train.epochs": epochs}
        ),
        tmp_path,
    )
    assert report["inference"]["samples"] == samples and report["uncertainty"]["epistemic"] > 0
    images = np.random.default_rng(0).integers(0, 256, (3, 16, 16, 1), np.uint8)
    sampled = load_run(tmp_path).sample(images)
    assert sampled.shape == (samples, 3, len(report["labels"])) and sampled.std(0).min() > 0


def test_temperature_scaling_lowers_validation_loss(make_experiment, deterministic_run, tmp_path):
    def compute_validation_nll(run_directory):
        labels = read_report(run_directory)["labels"]
        p, y = (
            pd.read_csv(run_directory / f"validation_{table_name}.csv")[labels]
            for table_name in ("predictions", "truth")
        )
        return -np.log(np.where(y == 1, p, 1 - p)).sum(1).mean()

    settings = {
        "inference.method": "temperature",
        "train.start_from": deterministic_run,
        "train.epochs": 0,
    }
    temperature = run(make_experiment(settings), tmp_path)["inference"]["temperature"]
    before, after = (
        SavedModel.load(directory).posterior.weights[HEAD_KERNEL]
        for directory in (deterministic_run, tmp_path)
    )
    np.testing.assert_allclose(after * temperature, before, rtol=1e-5)
    assert compute_validation_nll(tmp_path) < compute_validation_nll(deterministic_run)


def test_start_from_different_architecture_raises(make_experiment, deterministic_run, tmp_path):
    with pytest.raises(InputError, match="holds another network"):
        run(
            make_experiment(
                {"train.start_from": deterministic_run, "model.name": "densenet_small"}
            ),
            tmp_path,
        )


def test_module_description_depends_on_fields_and_code(tmp_path):
    def describe_source(body, width=4):
        file = tmp_path / f"{len(list(tmp_path.iterdir()))}.py"
        file.write_text(
            "from flax import linen as nn\nclass Net(nn.Module):\n    width: int\n"
            f"    @nn.compact\n    def __call__(self, x, train):\n        return {body}\n"
        )
        return describe_module(runpy.run_path(str(file))["Net"](width))

    assert describe_source("nn.relu(x)") == describe_source("nn.relu( x )  # a comment")
    assert (
        len(
            {
                describe_source("nn.relu(x)"),
                describe_source("nn.tanh(x)"),
                describe_source("nn.relu(x)", 8),
            }
        )
        == 3
    )


class CustomNetwork(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(use_running_average=not train)(nn.Conv(8, (3, 3), 4)(x))
        return nn.Dropout(0.1, deterministic=not train)(nn.relu(x))


def get_config():
    """Makes this file a config that defines a custom module."""
    config = default_config()
    config.model.module = CustomNetwork()
    return config


def test_custom_module_trains_as_bayesian_and_needs_config_to_load(make_experiment, tmp_path):
    custom_settings = {
        "model.name": "custom",
        "model.module": CustomNetwork(),
        "loss.name": "tree_bce",
    }
    report = run(make_experiment(custom_settings | {"inference.method": "mean_field"}), tmp_path)
    assert report["uncertainty"]["epistemic"] > 0 and report["loss"] == "tree_bce"
    with pytest.raises(InputError, match="--config"):
        load_run(tmp_path)
    maps = load_run(tmp_path, config=__file__).maps(np.zeros((1, 16, 16, 1), np.uint8))
    assert maps.shape == (4, 1, 4, 4, len(report["labels"])) and np.isfinite(maps).all()


def test_validation_severity_is_cross_fitted_by_patient(monkeypatch):
    truth = np.random.default_rng(0).integers(0, 2, (40, 2)).astype(np.int8)
    q = np.linspace(0.3, 0.4, 80, dtype=np.float32).reshape(40, 2)

    def fit_lookup_table(fit_marginals, fit_truth, *_):
        lookup = dict(zip(fit_marginals[:, 0], fit_truth, strict=True))
        return SimpleNamespace(apply=lambda rows, _: [lookup.get(row[0], row) for row in rows])

    monkeypatch.setattr(policy, "fit_recalibration", fit_lookup_table)
    rows, base_policy = np.arange(40), sevjax.Policy(sevjax.Hierarchy.flat(["a", "b"]), True)
    split = Split(rows, rows // 2, truth, pd.DataFrame(index=rows), rows, rows)
    fields = "probabilities", "node_marginals", "aleatoric", "epistemic", "entropy"
    prediction = Prediction(**dict.fromkeys(fields, q), mutual_information=q, is_sampled=False)
    metrics = validation.compute_validation_metrics(base_policy, prediction, split)
    assert metrics["severity"] == pytest.approx((truth == 0).sum(1).mean() / 4)


def test_detection_auroc_matches_sklearn_and_lies_in_interval():
    in_distribution, out_of_distribution = (
        np.random.default_rng(0).normal([[0], [1]], 1, (2, 80)).round(1)
    )
    result = compute_detection_auroc(in_distribution, out_of_distribution)
    assert result["auroc"] == pytest.approx(
        roc_auc_score([0] * 80 + [1] * 80, [*in_distribution, *out_of_distribution])
    )
    assert result["interval"][0] < result["auroc"] < result["interval"][1]


def test_image_noise_is_independent_of_batching():
    blank = np.zeros((4, 32, 32, 1), np.float32)
    noisy = add_noise(blank, 0, 0.2)
    np.testing.assert_array_equal(noisy[2:], add_noise(blank[2:], 2, 0.2))
    assert noisy.std() == pytest.approx(0.2, rel=0.05)


def test_point_in_either_box_of_a_finding_counts_as_hit():
    rows = [("a", "Mass", 0, 0), ("a", "Mass", 0.6, 0.1), ("b", "Mass", 0.1, 0.6)]
    boxes = pd.DataFrame(rows, columns=["id", "label", "x", "y"]).assign(width=0.2, height=0.2)
    assert compute_box_hits(boxes, np.array([0.7, 0.2])).tolist() == [True, False]


def test_every_configurable_method_is_registered():
    assert set(methods.METHODS) == set(options.METHODS)


def test_antithetic_chains_have_positive_effective_sample_size():
    noise = np.random.default_rng(0).normal(size=(2, 200, 50))
    alternating = noise + 3 * (-1.0) ** np.arange(200)[None, :, None]
    np.testing.assert_allclose(estimate_effective_sample_size(alternating), 400 * np.log10(400))
    assert np.median(estimate_effective_sample_size(noise)) == pytest.approx(400, rel=0.15)
