"""Version 0.2 (commit 33c0f8b) wrote these files and the expected outputs. Never regenerate."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import sevjax
from sevjax.main import main

FIXTURES = Path(__file__).with_name("stored_runs") / "version_0_2"
CONFIG = FIXTURES / "custom_config.py"
PYTHON_VERSIONS = ["python_3_12", "python_3_14"]
LABELS = ["Edema", "Pneumonia", "Fracture"]


@pytest.fixture
def image_files(tmp_path, monkeypatch):
    """Writes the stored runs' data set into the working directory, and returns its file names."""
    monkeypatch.chdir(tmp_path)
    rows = []
    for index in range(40):
        pixels = (np.arange(64).reshape(8, 8) * (index + 3) % 256).astype(np.uint8)
        Image.fromarray(pixels).save(f"{index}.bmp")
        split = ("train", "train", "train", "validation", "test")[index % 5]
        rows.append((f"{index}.bmp", split, index % 2, int(index % 3 == 0)))
    pd.DataFrame(rows, columns=["path", "split", "Mass", "Nodule"]).to_csv(
        "labels.csv", index=False
    )
    return [row[0] for row in rows]


def assert_table_matches(table, expected_file, tmp_path, tolerance=1e-4):
    table.to_csv(tmp_path / "actual.csv", index=False)
    actual, expected = pd.read_csv(tmp_path / "actual.csv"), pd.read_csv(expected_file)
    pd.testing.assert_frame_equal(actual[expected.columns], expected, atol=tolerance, rtol=1e-3)


def generate_features():
    return np.random.RandomState(0).normal(size=(1200, 6))


@pytest.mark.parametrize("python_version", PYTHON_VERSIONS)
def test_custom_module_run_reproduces_its_predictions(python_version, image_files, tmp_path):
    directory = FIXTURES / python_version
    table = sevjax.predict(directory / "finished", image_files, config=CONFIG)
    # A p-value is a rank among validation images, which tie with themselves up to rounding.
    expected = pd.read_csv(directory / "expected_predictions.csv")
    columns = ["Mass", "Nodule", "aleatoric", "epistemic", "expected_severity"]
    np.testing.assert_allclose(table[columns], expected[columns], atol=1e-4)
    assert table["decision"].tolist() == expected["decision"].fillna("").tolist()


@pytest.mark.parametrize("python_version", PYTHON_VERSIONS)
def test_unfinished_run_resumes_in_its_default_directory(python_version, image_files, tmp_path):
    directory = FIXTURES / python_version
    shutil.copytree(directory / "unfinished", "runs")
    assert main([f"--config={CONFIG}"]) == 0
    [resumed] = Path("runs").iterdir()
    actual, expected = (
        pd.read_csv(run / "predictions.csv") for run in (resumed, directory / "finished")
    )
    pd.testing.assert_frame_equal(actual, expected, atol=1e-3)


def test_irreproducible_checksum_from_python_3_14_is_reported(caplog):
    sevjax.load_run(FIXTURES / "python_3_14" / "finished", config=CONFIG)
    assert "only the module's own fields and methods were verified" in caplog.text


@pytest.mark.parametrize(
    ("python_version", "old", "new"),
    [
        ("python_3_12", "SLOPE = 0.1", "SLOPE = 0.2"),
        ("python_3_12", "momentum=0.5", "momentum=0.6"),
        ("python_3_14", "momentum=0.5", "momentum=0.6"),
    ],
)
def test_edited_module_is_refused(python_version, old, new, image_files, tmp_path, capsys):
    directory, edited = FIXTURES / python_version, tmp_path / "edited.py"
    edited.write_text(CONFIG.read_text().replace(old, new))
    with pytest.raises(sevjax.InputError, match=r"source code of model\.module"):
        sevjax.load_run(directory / "finished", config=edited)
    [unfinished] = (directory / "unfinished").iterdir()
    shutil.copytree(unfinished, "run")
    assert main([f"--config={edited}", "--workdir=run"]) == 1
    assert "in its source code" in capsys.readouterr().err


def test_feature_run_reproduces_its_predictions(tmp_path):
    channel_count = json.loads((FIXTURES / "features" / "model.json").read_text())["channels"]
    features = np.random.RandomState(0).normal(size=(20, channel_count))
    table = sevjax.predict(FIXTURES / "features", features)
    assert_table_matches(table, FIXTURES / "expected_features.csv", tmp_path)


def test_policy_reproduces_its_decisions(tmp_path):
    probabilities = 1 / (1 + np.exp(-2 * generate_features()[:40, :3]))
    predictions = pd.DataFrame(probabilities, columns=LABELS).rename_axis("id").reset_index()
    table = sevjax.apply_policy(FIXTURES / "policy.json", predictions)
    assert_table_matches(table, FIXTURES / "expected_decisions.csv", tmp_path)


def test_laplace_posterior_reproduces_its_predictions(tmp_path):
    posterior = sevjax.load_laplace(FIXTURES / "laplace.safetensors")
    table = posterior.predict(2 * generate_features()[:40])
    assert_table_matches(table, FIXTURES / "expected_laplace.csv", tmp_path)
