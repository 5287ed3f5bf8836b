"""The out-of-distribution (OOD) flag, its p-values, and the batch-level test for dataset shift."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pydicom
import pytest
from flax import linen as nn
from PIL import Image
from scipy.spatial.distance import cdist
from scipy.stats import mannwhitneyu

import sevjax
from sevjax.cli import main
from sevjax.data.dataset import load_dataset
from sevjax.data.options import DataOptions
from sevjax.data.patients import read_file_patient_codes
from sevjax.models.architectures import Identity
from sevjax.models.network import HEAD_KERNEL, Classifier, Network
from sevjax.models.ood import (
    RIDGE,
    Gaussian,
    MahalanobisDetector,
    record_layer_features,
    select_feature_layers,
)
from sevjax.policy.ood_reference import OodReference
from sevjax.prediction.table import detect_batch_shift
from sevjax.schemas.prediction import Prediction


def test_full_rank_distance_equals_mahalanobis():
    rng = np.random.default_rng(0)
    points = rng.normal(size=(200, 6)) @ rng.normal(size=(6, 6))
    queries, covariance = 3 * rng.normal(size=(5, 6)), np.cov(points.T, bias=True)
    covariance += RIDGE * np.trace(covariance) / 6 * np.eye(6)
    precision = np.linalg.inv(covariance)
    expected = cdist(queries, points.mean(0)[None], "mahalanobis", VI=precision)[:, 0]
    np.testing.assert_allclose(
        Gaussian.fit(points, 6).compute_log_distance(queries), 2 * np.log(expected), 1e-5
    )


@pytest.mark.parametrize("shape", [(1, 3), (3, 1), (9, 5000)])
@pytest.mark.parametrize("spread", [0, 1])
def test_degenerate_features_give_finite_distances(shape, spread, monkeypatch):
    monkeypatch.setattr("sevjax.models.ood.MAX_FEATURES", 32)
    features = spread * np.random.default_rng(0).normal(size=shape).astype(np.float32)
    detector = MahalanobisDetector.fit({HEAD_KERNEL: features})
    assert np.isfinite(detector.compute_ood_scores({HEAD_KERNEL: features + 1})).all()


def test_shift_along_principal_axes_of_standardized_embeddings_is_detected():
    rng = np.random.default_rng(0)
    axes = rng.normal(size=(4, 40))

    def embed_latents(latents):
        return {HEAD_KERNEL: latents @ axes + 0.1 * rng.normal(size=(len(latents), 40))}

    train, reference, shifted = (
        embed_latents(rng.normal(mean, size=(500, 4))) for mean in (0, 0, 5)
    )
    detector = MahalanobisDetector.from_arrays(MahalanobisDetector.fit(train).to_arrays())
    assert (
        np.mean(detector.compute_ood_scores(shifted) > detector.compute_ood_scores(reference).max())
        > 0.99
    )


class MixedLayers(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.Conv(6, (1, 1), name="on_the_image")(x)
        x = nn.remat(nn.Dense)(7, name="under_remat")(x)
        x = nn.Dense(8, name="on_pixels")(x.reshape(-1, 7)).reshape(len(x), -1, 8)
        return nn.Dense(9, name="plain")(x).mean(1)


def test_recorded_layers_have_one_input_row_per_image():
    network = Network(Classifier(MixedLayers(), Identity(), 2), (3, 3, 1))
    layers = select_feature_layers(network)
    assert layers == ("params/trunk/plain/kernel", HEAD_KERNEL)
    rng = np.random.default_rng(0)
    weights = {path: rng.normal(size=shape.shape) for path, shape in network.shapes.items()}
    weights[layers[0].replace("kernel", "bias")] *= 0
    with record_layer_features(layers) as activations:
        network.apply(weights, rng.normal(size=(4, 3, 3, 1)))
    kernel = weights[layers[0]]
    np.testing.assert_allclose(activations[layers[0]] @ kernel, activations[HEAD_KERNEL], atol=1e-3)


@pytest.mark.parametrize("count", [5, 18, 19, 59, 387])
def test_p_values_match_direct_count_and_determine_flag(count):
    rng = np.random.default_rng(count)
    reference, queries = (
        rng.normal(size=size).round(1).astype(np.float32) for size in (count, 500)
    )
    distribution = OodReference.from_scores(reference, np.arange(count), 0.05)
    p_values = OodReference.from_json(
        json.loads(json.dumps(distribution.to_json()))
    ).compute_p_values(queries)
    np.testing.assert_array_equal(
        p_values, ((reference[None] >= queries[:, None]).sum(1) + 1) / (count + 1)
    )
    if count < 19:
        assert distribution.compute_threshold(0.05) is None
    else:
        np.testing.assert_array_equal(
            queries > distribution.compute_threshold(0.05), p_values <= 0.05
        )


def run_shift_test(reference, reference_patients, batch, patients):
    policy = sevjax.Policy(sevjax.load_hierarchy("flat", ["Mass"]), True).replace(
        unfamiliar_signal="feature_distance",
        familiar=OodReference.from_scores(reference, reference_patients, 0.05),
    )
    return detect_batch_shift(policy, Prediction(*[None] * 6, False, batch), patients)


def test_batch_test_without_patients_equals_mann_whitney():
    rng = np.random.default_rng(0)
    reference, batch = rng.normal(size=300), rng.normal(0.3, size=50)
    result = run_shift_test(reference, np.arange(300), batch, None)
    expected = mannwhitneyu(batch, reference)
    assert result["auroc"] == pytest.approx(expected.statistic / (300 * 50))
    assert result["p_value"] == pytest.approx(expected.pvalue / 2, rel=0.05)


def test_correlated_images_of_one_patient_do_not_inflate_false_positives():
    rng = np.random.default_rng(0)

    def sample_scores(count, shift=0.0):
        patients = np.repeat(np.arange(count), rng.geometric(0.15, count))
        scores = rng.normal(shift, size=count)[patients]
        return scores + 0.2 * rng.normal(size=len(patients)), patients

    def compute_rejection_rate(shift=0.0, has_patient_ids=True):
        trials = [(*sample_scores(100), *sample_scores(30, shift)) for _ in range(300)]
        results = [
            run_shift_test(*trial[:3], trial[3] if has_patient_ids else None) for trial in trials
        ]
        return np.mean([result["shifted"] for result in results])

    assert (
        compute_rejection_rate() < 0.025
        and compute_rejection_rate(has_patient_ids=False) > 0.04
        and compute_rejection_rate(shift=2.0) > 0.95
    )
    assert run_shift_test(*sample_scores(100), 9 + rng.random(40), np.zeros(40))["shifted"] is None


def test_file_patients_come_from_run_pattern_or_known_pattern(tmp_path):
    def count_group_sizes(names, **options):
        patients = read_file_patient_codes(
            [tmp_path / name for name in names], DataOptions(**options)
        )
        return patients if patients is None else np.unique(patients, return_counts=True)[1].tolist()

    for name in (names := ["p1_a.png", "p01_b.png", "p2_a.png", "x.png", "y.png"]):
        Image.new("L", (2, 2)).save(tmp_path / name)
    data_options = {"name": "folders", "dir": str(tmp_path)}
    assert count_group_sizes(names, **data_options, patient_pattern=r"p(\d+)_") == [2, 1, 1, 1]
    assert count_group_sizes(names, **data_options) is None
    nih_names = ["00000001_000.png", "00000001_001.png", "00000002_000.png"]
    assert count_group_sizes(nih_names, **data_options) == [2, 1]


def test_dicom_patients_come_from_tags(tmp_path):
    files = [tmp_path / f"{index}.dcm" for index in range(4)]
    for file, patient in zip(files, ["A7", "a7", "B2", ""], strict=True):
        dataset = pydicom.Dataset()
        dataset.PatientID, dataset.PatientName = patient, "Same"
        dataset.save_as(file, implicit_vr=True)
    options = DataOptions("folders", str(tmp_path))
    first, second, *others = read_file_patient_codes(files, options)
    assert first == second and len({first, *others}) == 3
    name_options = dataclasses.replace(options, patient_column="PatientName")
    assert len(set(read_file_patient_codes(files, name_options))) == 1


@pytest.mark.parametrize("fixture", ["deterministic_run", "bayesian_run"])
def test_inverted_images_are_flagged_as_ood(fixture, request, make_experiment):
    model = sevjax.load_run(request.getfixturevalue(fixture))
    images = load_dataset(make_experiment().data).test.get_images(slice(None))
    reference, inverted = model.predict(images), model.predict(255 - images)
    assert reference["unfamiliar"].mean() < 0.15 and inverted["unfamiliar"].all()
    assert reference["unfamiliar"].equals(reference["unfamiliar_p_value"] <= 0.05)
    assert (reference.attrs["shift"]["shifted"], inverted.attrs["shift"]["shifted"]) == (
        False,
        True,
    )
    assert model.predict(255 - images, patients=[7] * len(images)).attrs["shift"]["shifted"] is None


def test_p_values_are_independent_of_sample_count(bayesian_run, make_experiment):
    images = load_dataset(make_experiment().data).test.get_images(slice(None))
    nested, plain = (
        sevjax.load_run(bayesian_run, samples=count).predict(images) for count in (None, 6)
    )
    np.testing.assert_allclose(nested["unfamiliar_p_value"], plain["unfamiliar_p_value"], atol=0.02)


def test_command_reports_batch_shift_and_its_assumption(deterministic_run, tmp_path, capsys):
    for index, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (20, 16, 16))):
        Image.fromarray(pixels.astype(np.uint8)).save(tmp_path / f"{index}.png")
    assert (
        main(["predict", str(deterministic_run), str(tmp_path), "--out", str(tmp_path / "a.csv")])
        == 0
    )
    output = capsys.readouterr().out
    assert "The batch has shifted" in output and "no two images are of one patient" in output


def test_unreadable_batch_gives_empty_table_and_no_shift_test(deterministic_run, tmp_path):
    (tmp_path / "truncated.png").write_bytes(b"\x89PNG")
    with pytest.warns(UserWarning, match="truncated.png"):
        table = sevjax.predict(deterministic_run, tmp_path)
    assert table.empty and table.attrs["shift"] is None


def test_legacy_run_flags_by_mutual_information(tmp_path, capsys):
    tests = Path(__file__).parents[1]
    Image.new("L", (8, 8)).save(tmp_path / "a.png")
    command = ["predict", tests / "stored_run", tmp_path / "a.png", "--out", tmp_path / "a.csv"]
    assert main(list(map(str, [*command, "--config", tests / "test_stored_run.py"]))) == 0
    assert "flag by mutual information" in capsys.readouterr().out


def test_report_compares_all_ood_scores(bayesian_run):
    conditions = json.loads((bayesian_run / "report.json").read_text())["unfamiliar"]
    score_names = ["feature_distance", "last_layer_distance", "mutual_information", "entropy"]
    assert list(conditions["inverted"]["detection"]) == score_names
    assert conditions["inverted"]["flagged"] == 1 and conditions["clean"]["flagged"] < 0.2
    assert "multi-layer feature distance" in (bayesian_run / "report.html").read_text()
