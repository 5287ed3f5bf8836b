import collections
import re

import jax
import numpy as np
import pytest

from sevjax.models.lowering import primitives
from sevjax.models.lowering.primitives import on_cpu
from sevjax.models.lowering.windows import DIMENSION_NUMBERS
from sevjax.runtime import devices
from sevjax.training.run import run


@pytest.mark.skipif(not on_cpu(), reason="the options apply only to CPU")
def test_unsupported_xla_option_is_dropped(monkeypatch):
    expected = dict(devices.CPU_OPTIONS)
    monkeypatch.setitem(devices.CPU_OPTIONS, "xla_cpu_dropped_in_a_later_release", True)
    assert devices.get_compiler_options() == expected


@pytest.fixture
def mock_gpu(monkeypatch):
    for module in devices, primitives:
        monkeypatch.setattr(module, "on_cpu", lambda: False)
        monkeypatch.setattr(module, "on_gpu", lambda: True)


@pytest.mark.parametrize(
    ("image_count", "skips_autotuning"), [(300_000, True), (30_000_000, False)]
)
def test_gpu_autotunes_fully_only_for_long_runs(mock_gpu, image_count, skips_autotuning):
    def convolve_pointwise(x):
        return primitives.convolve(
            x, x, (1, 1), ((0, 0), (0, 0)), dimension_numbers=DIMENSION_NUMBERS
        )

    with devices.configure_autotuning(image_count * 224**2):
        assert bool(devices.get_compiler_options()) == skips_autotuning
        assert (
            "dot_general" in str(jax.make_jaxpr(convolve_pointwise)(np.ones((1, 1, 9, 9))))
        ) == skips_autotuning
    assert devices.get_compiler_options()


@pytest.mark.parametrize("has_other_hosts", [False, True])
def test_multi_host_gpu_disables_compilation_cache(mock_gpu, monkeypatch, has_other_hosts):
    settings = {}
    monkeypatch.setattr(jax.distributed, "is_initialized", lambda: has_other_hosts)
    monkeypatch.setattr(jax.config, "update", settings.__setitem__)
    devices.enable_compilation_cache()
    assert settings.get("jax_enable_compilation_cache", True) != has_other_hosts


def test_partial_batch_and_later_epochs_do_not_recompile(make_experiment, tmp_path, caplog):
    with jax.log_compiles():
        run(
            make_experiment({"data.max_images": 300, "train.batch_size": 128, "train.epochs": 3}),
            tmp_path,
        )
    compiled = collections.Counter(re.findall(r"Compiling jit\((\w+)\)", caplog.text))
    assert (compiled["step"], compiled["_apply_and_record"], compiled["apply_draws"]) == (1, 1, 1)
