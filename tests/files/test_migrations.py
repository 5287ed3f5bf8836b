"""Upgrades of the JSON that earlier releases stored."""

import json
from pathlib import Path

import pytest
from flax import traverse_util

from sevjax.config import DEFAULTS, load_config, resolve
from sevjax.core.hierarchy import Hierarchy
from sevjax.errors import InputError
from sevjax.experiment.run_directory import RunDirectory
from sevjax.experiment.run_lock import lock_run_directory
from sevjax.files import migrations
from sevjax.main import choose_workdir, get_default_workdir
from sevjax.tables.costs import read_costs

FORMAT_1 = json.loads((Path(__file__).parents[1] / "stored_run" / "config.json").read_text())
STORED = FORMAT_1 | {"model": FORMAT_1["model"] | {"name": "lenet5", "module": None}}


def test_every_config_key_is_in_format_1_or_added_keys():
    released = traverse_util.flatten_dict(FORMAT_1, sep=".").keys()
    assert DEFAULTS.keys() - released == migrations.ADDED_KEYS.keys()


def test_stored_config_keeps_its_default_directory_name(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(STORED))
    config = resolve(load_config(tmp_path / "config.json")).to_json()
    assert get_default_workdir("mine.py", config) == Path("runs/mine-table-c39b6c")


def test_missing_key_takes_legacy_value_instead_of_current_default(tmp_path, monkeypatch):
    monkeypatch.setitem(migrations.ADDED_KEYS, "train.augmentation", 0.0)
    legacy_config = STORED | {
        "train": {key: value for key, value in STORED["train"].items() if key != "augmentation"}
    }
    (tmp_path / "config.json").write_text(json.dumps(legacy_config))
    experiment = resolve(load_config(tmp_path / "config.json"))
    assert experiment.train.augmentation == 0 != DEFAULTS["train.augmentation"]
    assert migrations.downgrade_config(experiment.to_json()) == legacy_config
    assert get_default_workdir("a.py", experiment.to_json()) != get_default_workdir("a.py", STORED)


def test_first_release_command_does_not_silently_restart(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config_path, flags = "configs/bnn_densenet.py", {"data.dir": "/x"}
    directory = Path("runs/bnn_densenet-chestxray14-baad3f")  # The first release's name.
    current_config = resolve(load_config(config_path), flags).to_json()
    legacy_experiment = resolve(
        load_config(config_path), flags | {"train.recipe": "plain", "train.epochs": 4}
    )
    (directory / "checkpoints" / "weights" / "1").mkdir(parents=True)
    config = migrations.downgrade_config(legacy_experiment.to_json())
    (directory / "config.json").write_text(json.dumps(config))
    (directory / "sevjax_run.json").write_text(
        json.dumps({"format": 1, "config": config, "data": {}})
    )
    resume_flag = f"--config={directory}/config.json"
    for _ in "before it is resumed", "and after":
        with pytest.raises(InputError, match=resume_flag):
            choose_workdir(config_path, flags)
        with (
            pytest.raises(InputError, match=resume_flag),
            lock_run_directory(directory, current_config, {}, None, "float32"),
        ):
            pass
        assert choose_workdir(f"{directory}/config.json", flags) == directory
        with lock_run_directory(
            directory,
            resolve(load_config(directory / "config.json")).to_json(),
            {},
            None,
            "float32",
        ):
            pass
    assert choose_workdir(config_path, flags | {"train.recipe": "plain"}) == directory
    for config_file in config_path, f"{directory}/config.json":
        assert not choose_workdir(config_file, flags | {"seed": 1}).exists()


@pytest.mark.parametrize("name", ["stored_run", "stored_runs/kappa"])
def test_format_1_model_is_upgraded_to_current_keys(name, deterministic_run):
    legacy = RunDirectory(Path(__file__).parents[1] / name).read_model()
    current = json.loads((deterministic_run / "model.json").read_text())
    assert legacy.keys() - {"decisions", "helpers"} == current.keys()
    assert legacy["policy"].keys() | {"format", "kind", "familiar"} == current["policy"].keys()
    assert [spec.keys() for spec in legacy["blueprints"]] == [current["blueprints"][0].keys()]
    assert migrations.upgrade_model(current, dict, dict) == current | {"helpers": None}


@pytest.mark.parametrize(
    "edges",
    [
        [("0", ""), ("1", "")],
        [("root", ""), ("0", "root"), ("1", "root")],
        [("0", ""), ("1", ""), ("unused", ""), ("child", "unused")],
        [("0", ""), ("group", ""), ("1", "group")],
    ],
)
def test_format_1_kappa_run_has_grade_costs_only_on_flat_tree(edges):
    model = json.loads((Path(__file__).parents[1] / "stored_runs/kappa/model.json").read_text())
    tree = Hierarchy(["0", "1"], edges)
    upgraded = migrations.upgrade_model(model | {"hierarchy": tree.to_json()}, dict, dict)
    assert upgraded["policy"]["costs"] == read_costs(tree, False, 3, None, tree.labels).to_json()
