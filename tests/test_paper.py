"""Runs the commands of the end-to-end tutorial verbatim, with a tiny network on synthetic data."""

import json
import re
import shlex
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from sevjax import cli, sweep
from sevjax import main as training

TUTORIAL_PAGE = Path(__file__).parents[1] / "docs" / "tutorials" / "end_to_end_study.md"
# Replaces configs/densenet.py in the test's working directory.
TINY_CONFIG_SOURCE = """
from sevjax.config import default_config

def get_config():
    config = default_config()
    config.data.image_size = 16
    config.model.update(name="lenet5", pretrained=False)
    config.train.update(epochs=1, batch_size=16)
    config.evaluation.unfamiliar_images = 0
    return config
"""
PATIENT_COUNT_BY_PATH_PREFIX = {
    "scans/normal/patient": 40,
    "scans/pneumonia/patient": 35,
    "elsewhere/healthy/case": 8,
    "elsewhere/bacterial/case": 6,
    "elsewhere/viral/case": 5,
}


def write_synthetic_images():
    """Writes two images per patient. Images of abnormal classes are brighter on average."""
    rng, first_patient_id = np.random.default_rng(0), 0
    for prefix, patient_count in PATIENT_COUNT_BY_PATH_PREFIX.items():
        Path(prefix).parent.mkdir(parents=True)
        mean_intensity = 100 if "normal" in prefix or "healthy" in prefix else 140
        for patient_index, image_index in np.ndindex(patient_count, 2):
            pixels = rng.normal(mean_intensity + rng.normal(0, 20), 20, (16, 16)).clip(0, 255)
            path = f"{prefix}{first_patient_id + patient_index}_{image_index}.png"
            Image.fromarray(pixels.astype(np.uint8)).save(path)
        first_patient_id += patient_count


def run_command(command):
    """Returns the exit status of `command`. sevjax's commands run in this process."""
    match shlex.split(command):
        case "sevjax", *arguments:
            return cli.main(arguments)
        case "python", "-m", "sevjax.main", *arguments:
            return training.main(arguments)
    return subprocess.run(command, shell=True, check=False).returncode


def test_tutorial_commands_produce_reports_and_tables(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sweep.jax, "clear_caches", lambda: None)
    write_synthetic_images()
    Path("configs").mkdir()
    Path("configs/densenet.py").write_text(TINY_CONFIG_SOURCE)
    shell_blocks = re.findall(r"```sh\n(.*?)```", TUTORIAL_PAGE.read_text(), re.DOTALL)
    for command in "".join(shell_blocks).replace("\\\n", "").splitlines():
        assert run_command(command) == 0, command

    (cross_validation,) = json.loads(Path("runs/folds/grid.json").read_text())["cross_validation"]
    assert cross_validation["pooled"]["examples"] == 150
    external_report = json.loads(Path("paper/external/report.json").read_text())
    assert external_report["positives"] == {"normal": 16, "pneumonia": 22}
    assert external_report["intervals"]["units"] == 19
    run_report = json.loads(Path("runs/bayesian/report.json").read_text())
    comparison = json.loads(Path("paper/comparison.json").read_text())
    assert comparison["auroc"]["macro"]["second"] == run_report["auroc"]["macro"]
    assert external_report["external"]["internal"]["clinical"] == run_report["clinical"]
    label_table = pd.read_csv("paper/labels.csv", index_col="label")
    assert label_table["auroc"].to_dict() == pytest.approx(run_report["auroc"]["per_label"])
    for name in "folds", "external", "tables":
        latex = Path(f"paper/{name}.tex").read_text()
        assert "AUROC" in latex
        assert not re.search(r"(patient|case)\d", latex)
    assert Path("paper/figures/roc.pdf").is_file()
