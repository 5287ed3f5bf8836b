"""Backward compatibility with format 1. Never regenerate `stored_run/` or `stored_runs/`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from flax import linen as nn
from PIL import Image

import sevjax
from sevjax.cli import main
from sevjax.config import load_config, resolve
from sevjax.training import loop
from sevjax.training.checkpoints import read_stochastic_kernels
from sevjax.training.run import run

STORED_RUN = Path(__file__).with_name("stored_run")
STORED_RUNS = Path(__file__).with_name("stored_runs")


class Tiny(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        return nn.relu(nn.BatchNorm(not train, momentum=0.5)(nn.Conv(4, (3, 3), 2)(x)))


def get_config():
    config = load_config(STORED_RUN / "config.json")
    config.model.module = Tiny()
    return config


def write_data(directory):
    """Writes 40 images that are byte-identical on every machine. Returns their table's path."""
    rows = []
    for index in range(40):
        pixels = (np.arange(64).reshape(8, 8) * (index + 3) % 256).astype(np.uint8)
        Image.fromarray(pixels).save(directory / f"{index}.bmp")
        split = ("train", "train", "train", "validation", "test")[index % 5]
        rows.append((f"{index}.bmp", split, index % 2, int(index % 3 == 0)))
    table = pd.DataFrame(rows, columns=["path", "split", "Mass", "Nodule"])
    table.to_csv(directory / "labels.csv", index=False)
    return directory / "labels.csv"


def test_predictions_match_stored_table(tmp_path):
    write_data(tmp_path)
    expected = pd.read_csv(STORED_RUN / "predictions.csv", index_col="id")
    table = sevjax.predict(
        STORED_RUN, [tmp_path / name for name in expected.index], config=__file__
    )
    np.testing.assert_allclose(table[expected.columns], expected, atol=1e-4)


def test_report_renders_and_checkpoints_resume(tmp_path):
    run_directory = shutil.copytree(STORED_RUN, tmp_path / "run")
    assert main(["report", str(run_directory)]) == 0 and (run_directory / "report.html").exists()
    stored_history = json.loads((run_directory / "report.json").read_text())["history"]
    overrides = {"train.epochs": 2, "data.dir": write_data(tmp_path)}
    history = run(resolve(get_config(), overrides), run_directory)["history"]
    assert [entry["epoch"] for entry in history] == [1, 2, 1] and history[0] == stored_history[0]


def test_stochastic_kernels_are_read_from_checkpoint(caplog):
    checkpoint_directory = STORED_RUN / "checkpoints"
    kernels = {"params/trunk/Conv_0/kernel", "params/head/kernel"}
    assert read_stochastic_kernels(checkpoint_directory / "variances_after_1_epochs") == kernels
    assert read_stochastic_kernels(checkpoint_directory / "weights") == set()
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


def test_run_resumed_mid_epoch_matches_uninterrupted_run(tmp_path, monkeypatch):
    run_directory = shutil.copytree(STORED_RUNS / "unfinished", tmp_path / "run")
    config = load_config(run_directory / "config.json")
    config.model.module = Tiny()
    phase_names, record_step = [], loop._TrainLoop._record_step

    def spy_on_step(self, *arguments):
        phase_names.append(self.phase.name)
        return record_step(self, *arguments)

    monkeypatch.setattr(loop._TrainLoop, "_record_step", spy_on_step)
    run(resolve(config, {"data.dir": write_data(tmp_path)}), run_directory)
    assert phase_names.count("weights") == 2  # The run was interrupted after step 4 of 6.
    expected = pd.read_csv(STORED_RUNS / "uninterrupted_predictions.csv", index_col="id")
    # The stored table uses simple Monte Carlo, which passing `samples` selects.
    files, samples = [tmp_path / name for name in expected.index], config.inference.samples
    actual = sevjax.predict(run_directory, files, config=__file__, samples=samples)
    np.testing.assert_allclose(actual[expected.columns], expected, atol=1e-4)


def test_kappa_run_keeps_grade_distance_costs(tmp_path):
    run_directory = shutil.copytree(STORED_RUNS / "kappa", tmp_path / "run")
    write_data(tmp_path)
    reported_severity = json.loads((run_directory / "report.json").read_text())["rules"]["crm"][
        "severity"
    ]
    truth = pd.read_csv(run_directory / "truth.csv", index_col="id")[list("0123")]
    table = sevjax.predict(
        run_directory, [tmp_path / name for name in truth.index], config=__file__
    )
    grade_errors = table["decision"].astype(int) - truth.to_numpy().argmax(axis=1)
    tables = (run_directory / name for name in ("predictions.csv", "truth.csv", "hierarchy.json"))
    assert (
        grade_errors.abs().mean()
        == sevjax.score(*tables)["rules"]["crm"]["severity"]
        == reported_severity
    )

    marginals = (
        pd.read_csv(run_directory / "validation_predictions.csv").filter(like="node:").to_numpy()
    )
    risks = (marginals @ np.abs(np.subtract.outer(range(4), range(4)))).min(axis=1)
    assert np.sum(risks > sevjax.load_policy(run_directory).refer_above) == 1  # 20% of 8 examples.
    (run_directory / "validation_predictions.csv").unlink()
    with pytest.warns(UserWarning, match="`refer` is left empty"):
        assert sevjax.load_policy(run_directory).refer_above is None
