import json

import pytest

from sevjax.config import recipes
from sevjax.data.dataset import load_dataset
from sevjax.training.context import TrainContext

AUTO = {"train.precision": "auto"}


@pytest.fixture
def set_cpu_flags(tmp_path, monkeypatch):
    def write_cpu_info(flags):
        (tmp_path / "cpuinfo").write_text(f"processor\t: 0\nflags\t\t: {flags}\nbugs\t\t:\n")
        monkeypatch.setattr(recipes, "CPU_INFO_PATH", tmp_path / "cpuinfo")
        monkeypatch.setattr(recipes, "on_cpu", lambda: True)

    return write_cpu_info


@pytest.mark.parametrize(
    ("flags", "expected"), [("avx2 avx512f", "float32"), ("avx2 avx512_bf16", "bfloat16")]
)
def test_auto_precision_follows_cpu_flags_and_explicit_precision_does_not(
    make_experiment, set_cpu_flags, flags, expected
):
    set_cpu_flags(flags)
    assert recipes.choose_precision(make_experiment(AUTO)) == expected
    for explicit in ("float32", "bfloat16"):
        assert (
            recipes.choose_precision(make_experiment({"train.precision": explicit}), expected)
            == explicit
        )


def test_missing_cpu_info_selects_float32(make_experiment, set_cpu_flags):
    set_cpu_flags("avx512_bf16")
    recipes.CPU_INFO_PATH.unlink()
    assert recipes.choose_precision(make_experiment(AUTO)) == "float32"


def test_accelerator_resumes_cpu_run_in_bfloat16(make_experiment, monkeypatch):
    monkeypatch.setattr(recipes, "on_cpu", lambda: False)
    assert recipes.choose_precision(make_experiment(AUTO), "float32") == "bfloat16"


def test_run_without_stored_precision_resumes_in_float32(make_experiment, set_cpu_flags, tmp_path):
    set_cpu_flags("avx512_bf16")
    experiment, run_directory = make_experiment(AUTO), tmp_path / "run"
    dataset = load_dataset(experiment.data)
    run_directory.mkdir()
    identity = {"format": 1, "config": experiment.to_json(), "data": {}}
    (run_directory / "sevjax_run.json").write_text(json.dumps(identity))
    assert (
        TrainContext.from_experiment(experiment, dataset, run_directory).network.precision
        == "bfloat16"
    )
    (run_directory / "checkpoints" / "weights" / "3").mkdir(parents=True)
    assert (
        TrainContext.from_experiment(experiment, dataset, run_directory).network.precision
        == "float32"
    )
