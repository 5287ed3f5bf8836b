"""A warm compilation cache never supplies the program of another run."""

import os
import subprocess
import sys

import jax
import numpy as np
import pytest
import safetensors.numpy

CLASS_COUNT = 20
CONFIG = """
from sevjax.config import load_config
{preamble}

def get_config():
    config = load_config("configs/features.py")
    config.data.dir = "features.npz"
    config.inference.method = "deterministic"
    config.train.epochs = 1
    {setting}
    return config
"""
MODULE = """
from flax import linen as nn

class Net(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        return nn.{activation}(nn.Dense(8)(x))
"""


@pytest.fixture
def train_weights(tmp_path):
    """Returns a function that runs the training command under one shared cache."""
    rng, rows = np.random.default_rng(0), np.arange(240)
    classes = rows // 3 % CLASS_COUNT
    np.savez(
        tmp_path / "features.npz",
        features=np.eye(CLASS_COUNT)[classes] + rng.normal(size=(len(rows), CLASS_COUNT)),
        truth=classes,
        labels=[f"class_{index}" for index in range(CLASS_COUNT)],
        ids=rows,
        patients=rows,
        split=np.array(["train", "validation", "test"])[rows % 3],
    )
    environment = os.environ | {
        "SEVJAX_CACHE": str(tmp_path / "cache"),
        "JAX_COMPILATION_CACHE_DIR": jax.config.jax_compilation_cache_dir,
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "PYTHONDONTWRITEBYTECODE": "1",
    }

    def run_command(name, *flags, preamble="", setting=""):
        (tmp_path / "custom.py").write_text(CONFIG.format(preamble=preamble, setting=setting))
        command = [sys.executable, "-m", "sevjax.main", "--config=custom.py", f"--workdir={name}"]
        result = subprocess.run(
            [*command, *flags], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr
        tensors = safetensors.numpy.load_file(tmp_path / name / "model.safetensors")
        return tensors["weights:params/head/kernel"]

    return run_command


def test_two_hierarchies_train_different_weights(train_weights, tmp_path):
    kernels = []
    groupings = {"blocks": lambda index: index // 5, "strides": lambda index: index % 4}
    for name, get_group in groupings.items():
        edges = [f"group_{group},root" for group in range(4)]
        edges += [f"class_{index},group_{get_group(index)}" for index in range(CLASS_COUNT)]
        (tmp_path / f"{name}.csv").write_text("\n".join(["node,parent", *edges]))
        flags = "--config.loss.name=soft_labels", f"--config.data.hierarchy={name}.csv"
        kernels.append(train_weights(name, *flags))
    assert not np.array_equal(*kernels)


def test_module_named_after_a_standard_library_module_is_compiled_again(train_weights, tmp_path):
    setting = 'config.model.update(name="custom", pretrained=False, module=wave.Net())'
    kernels = []
    for activation in "relu", "tanh":
        (tmp_path / "wave.py").write_text(MODULE.format(activation=activation))
        kernels.append(train_weights(activation, preamble="import wave", setting=setting))
    assert not np.array_equal(*kernels)


def test_config_that_patches_the_package_is_compiled_again(train_weights):
    patch = (
        "from sevjax.models import network\n"
        "network.POOLINGS['average'] = lambda features: {scale} * features"
    )
    kernels = [
        train_weights(f"run_{scale}", preamble=patch.format(scale=scale)) for scale in (1, 3)
    ]
    assert not np.array_equal(*kernels)
