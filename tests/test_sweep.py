import json
from pathlib import Path

import pytest

from sevjax import sweep
from sevjax.cli import main
from sevjax.errors import InputError

CONFIGS = Path(__file__).parents[1] / "configs"
TINY_CONFIG = """
from sevjax.config import default_config
from sevjax.sweep import product

def get_config():
    config = default_config()
    config.data.update(name="phantoms", image_size=16, max_images=90)
    config.model.update(name="lenet5", pretrained=False)
    config.train.update(epochs=1, batch_size=16)
    config.evaluation.unfamiliar_images = 0
    return config

def get_sweep():
    return product({"loss.name": ["kappa", "hxe"], "seed": [1]})
"""


@pytest.fixture
def recorded_runs(monkeypatch):
    """Replaces training with a stub that records each experiment by run name."""
    experiments = {}

    def record_run(experiment, run_directory):
        experiments[run_directory.name] = experiment
        return {"validation": {"severity": abs(experiment.train.learning_rate - 0.003)}}

    monkeypatch.setattr(sweep, "run", record_run)
    monkeypatch.setattr(sweep.jax, "clear_caches", lambda: None)
    return experiments


def test_sweep_continues_after_failed_run_and_skips_finished_run(tmp_path, capsys):
    (tmp_path / "tiny.py").write_text(TINY_CONFIG)
    command = ["sweep", f"--config={tmp_path / 'tiny.py'}", f"--workdir={tmp_path / 'runs'}"]
    for message in ("kappa_seed1 failed", "finished already"):
        assert main([*command, "--config.train.learning_rate=0.002"]) == 1
        assert message in capsys.readouterr().err
    grid = json.loads((tmp_path / "runs" / "grid.json").read_text())
    (row,) = grid["rows"]
    assert (row["name"], row["loss"], grid["failed"]) == ("hxe_seed1", "hxe", ["kappa_seed1"])
    assert row["config"]["train"]["learning_rate"] == 0.002
    assert (grid["format"], row["config"]["seed"]) == (1, 1)
    assert row["environment"]["packages"]["sevjax"] and row["report"]["data"]["fingerprint"]


@pytest.mark.parametrize(
    ("name", "runs"),
    [
        ("severity_grid", 29),
        ("chexpert_protocol", 21),
        ("chestxray14_protocol", 2),
        ("paper_ablation", 6),
        ("uncertainty_methods", 14),
    ],
)
def test_bundled_sweeps_declare_valid_distinct_runs(recorded_runs, tmp_path, name, runs):
    flags = {"data.dir": "data"}
    sweep.run_sweep(CONFIGS / f"{name}.py", flags, tmp_path, 0)
    assert len(set(recorded_runs.values())) == runs


def test_search_logs_best_trial_and_replays_deterministically(recorded_runs, tmp_path, caplog):
    caplog.set_level("INFO", logger="sevjax")
    search = CONFIGS / "search_densenet.py", {"data.dir": "data"}, tmp_path
    sweep.run_sweep(*search, 12)
    first = dict(recorded_runs)
    best = min(first, key=lambda name: abs(first[name].train.learning_rate - 0.003))
    assert f"{best}," in caplog.text
    sweep.run_sweep(*search, 13)
    assert {name: recorded_runs[name] for name in first} == first and len(recorded_runs) == 13


def test_override_of_swept_key_raises(recorded_runs, tmp_path):
    with pytest.raises(InputError, match=r"sweeps loss\.name"):
        sweep.run_sweep(CONFIGS / "severity_grid.py", {"loss.name": "bce"}, tmp_path, 0)
    assert not recorded_runs


@pytest.mark.parametrize(
    ("declaration", "message"),
    [
        ("def get_sweep(): return [{'seed': 1}]", "must be a dictionary"),
        ("def get_sweep(): return {'seed': [1, 2]}", "must be a dictionary"),
        ("def get_sweep(): return {'a': {}, 'b': {'sead': 1}}", "Did you mean 'seed'"),
        ("def get_trial(trial): return trial.sugest", r"custom.py, line 13: AttributeError"),
        ("", "defines neither"),
    ],
)
def test_invalid_declaration_raises_before_any_run(recorded_runs, tmp_path, declaration, message):
    (tmp_path / "custom.py").write_text(TINY_CONFIG.partition("def get_sweep")[0] + declaration)
    with pytest.raises(InputError, match=message):
        sweep.run_sweep(tmp_path / "custom.py", {}, tmp_path, 1)
    assert not recorded_runs


def test_folds_and_seeds_multiply_each_declared_run(recorded_runs, tmp_path):
    ensemble = "{'inference.method': 'ensemble', 'inference.members': 3}"
    declaration = f"def get_sweep(): return {{'one': {{}}, 'three': {ensemble}}}"
    (tmp_path / "custom.py").write_text(TINY_CONFIG.partition("def get_sweep")[0] + declaration)
    sweep.run_sweep(tmp_path / "custom.py", {"seed": 7}, tmp_path, 0, folds=2, seeds=2)
    assert {
        name: (experiment.data.folds, experiment.data.fold, experiment.seed)
        for name, experiment in recorded_runs.items()
    } == {
        f"{name}_fold{fold}_seed{seed}": (2, fold, seed)
        for name, seeds in (("one", (7, 8)), ("three", (7, 10)))
        for seed in seeds
        for fold in (1, 2)
    }


@pytest.mark.parametrize(
    ("config", "flags", "repeats", "message"),
    [
        ("densenet", {}, {"folds": 1}, r"--folds\) is 1"),
        ("densenet", {}, {"seeds": 0}, r"--seeds\) is 0"),
        ("densenet", {"data.folds": 3}, {"folds": 3}, "runs one fold"),
        ("search_densenet", {}, {"folds": 3}, "declares a search"),
        ("severity_grid", {}, {"seeds": 2}, "sweeps seed"),
    ],
)
def test_invalid_repeat_options_raise(recorded_runs, tmp_path, config, flags, repeats, message):
    with pytest.raises(InputError, match=message):
        sweep.run_sweep(CONFIGS / f"{config}.py", flags | {"data.dir": "a"}, tmp_path, 0, **repeats)
    assert not recorded_runs


@pytest.mark.parametrize(("seeds", "suffix"), [(None, ""), (2, "_seed1")])
def test_ensemble_members_resolve_to_sweep_run_directories(recorded_runs, seeds, suffix, tmp_path):
    sweep.run_sweep(CONFIGS / "ensemble.py", {"data.dir": "data"}, tmp_path, 0, None, seeds)
    members = [name for name in recorded_runs if name.endswith(suffix) and "ensemble" not in name]
    member_runs = recorded_runs[f"ensemble{suffix}"].inference.member_runs
    assert len(members) > 1 and member_runs == tuple(str(tmp_path / name) for name in members)
