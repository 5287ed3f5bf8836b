"""Tests error reporting and change detection for a user's custom module."""

import json
import sys

import pytest

import sevjax
from sevjax.config import load_config, resolve
from sevjax.errors import InputError
from sevjax.experiment.probes import find_probe_mismatches, probe_training
from sevjax.experiment.saved_model import build_network
from sevjax.training import run as run_module

CONFIG = """
import jax
from flax import linen as nn
from sevjax.config import default_config

SLOPE, UNUSED = 0.1, 1

def activate(x):
    return nn.leaky_relu(x, SLOPE)

class Block(nn.Module):
    stride: int = 4

    @nn.compact
    def __call__(self, x):
        return activate(nn.Conv(4, (3, 3), self.stride)(x))

class Net(nn.Module):
    @nn.compact
    def __call__(self, images, train):
        return sum(Block()(images) for _ in range(1))

def get_config():
    config = default_config()
    config.data.update(name="phantoms", image_size=16, max_images=32)
    config.model.update(name="custom", pretrained=False, module=Net())
    config.train.update(epochs=1, batch_size=16)
    config.evaluation.unfamiliar_images = 0
    return config
"""


def write_config(file, old="", new=""):
    """Writes `CONFIG` to `file` with `old` replaced by `new`, and returns its experiment."""
    assert old in CONFIG
    file.write_text(CONFIG.replace(old, new))
    return resolve(load_config(file))


@pytest.mark.parametrize(
    ("old", "new", "changed"),
    [
        ("nn.leaky_relu(x, SLOPE)", "nn.gelu(x)", True),
        ("0.1, 1", "0.11, 1", True),
        ("(3, 3)", "(5, 5)", True),
        ("int = 4", "int = 2", True),
        ("(images) for", "(nn.Dropout(0.1)(images, not train)) for", True),
        ("nn.leaky_relu(x, SLOPE)", "jax.lax.stop_gradient(nn.leaky_relu(x, SLOPE))", True),
        ("0.1, 1", "0.1, 2", False),
        ("nn.leaky_relu(x, SLOPE)", "jax.numpy.maximum(x, SLOPE * x)", False),
        ("activate", "renamed", False),
        ("epochs=1", "epochs=2", False),
    ],
)
def test_probe_covers_all_code_that_module_uses(tmp_path, old, new, changed):
    before = probe_training(build_network(write_config(tmp_path / "before.py"), 1, 3))
    after = probe_training(build_network(write_config(tmp_path / "after.py", old, new), 1, 3))
    assert bool(find_probe_mismatches(before, after)) == changed


def test_run_records_initial_code_and_rejects_changes(tmp_path, monkeypatch):
    config_file, run_directory, run_inference = (
        tmp_path / "custom.py",
        tmp_path / "run",
        run_module.run_inference,
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def load_experiment(activation, variable="images"):
        (tmp_path / "activations.py").write_text(f"from jax.nn import {activation} as apply")
        monkeypatch.delitem(sys.modules, "activations", raising=False)
        source = CONFIG.replace("nn.leaky_relu(x, SLOPE)", "activations.apply(x)")
        source = source.replace("images, train", f"{variable}, train")
        config_file.write_text("import activations" + source.replace("(images)", f"({variable})"))
        return resolve(load_config(config_file))

    def edit_then_infer(context):
        config_file.write_text("\n\n" + CONFIG)
        return run_inference(context)

    with monkeypatch.context() as patch:
        patch.setattr(run_module, "run_inference", edit_then_infer)
        report = run_module.run(load_experiment("relu"), run_directory)
    stored_config = json.loads((run_directory / "config.json").read_text())
    assert stored_config == load_experiment("relu").to_json()

    refactored = load_experiment("relu", variable="pixels")
    assert run_module.run(refactored, run_directory) == json.loads(json.dumps(report))
    assert sevjax.load_run(run_directory, config=config_file).network.image_shape == (16, 16, 1)

    with pytest.raises(InputError, match=r"model\.module differs from Net \w+ in its features"):
        run_module.run(load_experiment("gelu"), run_directory)
    with pytest.raises(InputError, match="computes different features"):
        sevjax.load_run(run_directory, config=config_file)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("images, train", "images", r"(?s)model.module: TypeError.*module\(images, train\)"),
        ("images, train", "images, deterministic", "`not train`"),
        ("x, SLOPE", "x, SLOP", "custom.py, line 9: NameError"),
        ("sum(", "list(", r"must return \[B, H, W, C\]"),
        ("module=Net()", "module=Net", r"as in Backbone\(\)"),
        ("module=Net()", "module=(Net(),) * 3", "pair"),
    ],
)
def test_invalid_module_raises_before_compilation(tmp_path, old, new, message):
    with pytest.raises(InputError, match=message):
        build_network(write_config(tmp_path / "custom.py", old, new), 1, 3)
