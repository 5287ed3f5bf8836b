"""The contents and state of a run directory, and the checks on loading one."""

import json
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import pytest

import sevjax
from sevjax.errors import InputError
from sevjax.experiment.run_directory import RunDirectory
from sevjax.training.run import run


@pytest.fixture
def run_copy(deterministic_run, tmp_path):
    return shutil.copytree(deterministic_run, tmp_path / "run")


def test_run_records_format_commit_packages_hardware_seed_and_data(deterministic_run):
    report, identity, model = (
        json.loads((deterministic_run / f"{name}.json").read_text())
        for name in ("report", "sevjax_run", "model")
    )
    environment = report["environment"]
    assert report["format"] == identity["format"] == model["format"] == 1
    assert environment["packages"]["jax"] == jax.__version__ and environment["packages"]["sevjax"]
    assert bool(environment["commit"]) == (Path(sevjax.__file__).parents[1] / ".git").exists()
    assert (environment["device"], environment["devices"]) == (
        jax.devices()[0].device_kind,
        jax.device_count(),
    )
    assert report["seed"] == identity["config"]["seed"] == 0
    assert report["data"]["fingerprint"] == identity["data"]["fingerprint"] == model["fingerprint"]


def test_later_format_is_rejected(make_experiment, run_copy):
    for file in (run_copy / "sevjax_run.json", run_copy / "model.json"):
        file.write_text(json.dumps(json.loads(file.read_text()) | {"format": 2}))
    with pytest.raises(InputError, match=r"sevjax_run\.json has format 2.*Upgrade"):
        run(make_experiment(), run_copy)
    with pytest.raises(InputError, match=r"model\.json has format 2.*Upgrade"):
        sevjax.load_run(run_copy)


def test_pickled_weights_are_rejected_without_execution(make_experiment, run_copy, tmp_path):
    class TouchOnLoad:
        def __reduce__(self):
            return Path.touch, (tmp_path / "unpickled",)

    weights = run_copy / "model.safetensors"
    weights.write_bytes(pickle.dumps(TouchOnLoad()))
    with pytest.raises(InputError, match="safetensors"):
        sevjax.load_run(run_copy)
    with pytest.raises(InputError, match="safetensors"):
        run(make_experiment({"model.pretrained": True, "model.weights": weights}), tmp_path / "new")
    assert not (tmp_path / "unpickled").exists()


def test_interrupted_save_leaves_run_unfinished(
    make_experiment, deterministic_run, run_copy, monkeypatch
):
    replace = Path.replace

    def replace_unless_weights(temporary, target):
        if Path(target).name == "model.safetensors":
            raise OSError("No space left on device")
        return replace(temporary, target)

    (run_copy / "report.json").unlink()
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(Path, "replace", replace_unless_weights)
        run(make_experiment(), run_copy)
    with pytest.raises(InputError, match="not a finished run"):
        sevjax.load_run(run_copy)
    run(make_experiment(), run_copy)
    assert {file.name for file in run_copy.iterdir()} == {
        file.name for file in deterministic_run.iterdir()
    }
    for name in ("model.safetensors", "model.json", "predictions.csv"):
        assert (run_copy / name).read_bytes() == (deterministic_run / name).read_bytes()


def test_run_directory_reports_each_state(deterministic_run, tmp_path):
    def get_state(path):
        directory = RunDirectory(path)
        states = "is_started", "has_checkpoints", "has_model", "is_finished", "predates_recipes"
        return {state for state in states if getattr(directory, state)}

    unfinished = Path(__file__).parents[1] / "stored_runs" / "unfinished"
    assert get_state(tmp_path / "missing") == set()
    assert get_state(unfinished) == {"is_started", "has_checkpoints", "predates_recipes"}
    assert get_state(deterministic_run) == {
        "is_started",
        "has_checkpoints",
        "has_model",
        "is_finished",
    }
    missing = [
        file.name for file in RunDirectory(deterministic_run).protected_files if not file.exists()
    ]
    assert missing == ["calibration_predictions.csv", "calibration_truth.csv"]


def test_run_directory_imports_no_heavy_library():
    code = "import sys, sevjax.experiment.run_directory; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"numpy", "pandas", "jax"} & set(modules)


def test_saved_model_and_leakage_record_keep_their_stored_keys(bayesian_run):
    directory = RunDirectory(bayesian_run)
    assert " ".join(json.loads(directory.model_file.read_text())) == (
        "format posterior hierarchy head channels fingerprint policy probe blueprints "
        "backbone_draws"
    )
    (entry,) = json.loads(directory.leakage_file.read_text())["parts"]
    assert (
        " ".join(entry)
        == "salt image_size channels images perceptual patients pairs only_calibrated"
    )
