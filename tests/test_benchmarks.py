import importlib
import importlib.util
import pkgutil
import sys
from pathlib import Path
from unittest import mock

import pytest

BENCHMARK_DIRECTORY = Path(__file__).parents[1] / "benchmarks"
MODULE_NAMES = [module.name for module in pkgutil.iter_modules([str(BENCHMARK_DIRECTORY)])]
# The `peers` extra is not installed for tests, so its packages are mocked. Nothing else is.
PEER_PACKAGES = (
    "torch",
    "torchvision",
    "timm",
    "transformers",
    "bayesian_torch",
    "safetensors.torch",
)


class MockImporter:
    """A meta path finder and loader that mocks `PEER_PACKAGES` and their submodules."""

    def find_spec(self, name, path, target=None):
        if any(f"{name}.".startswith(f"{peer}.") for peer in PEER_PACKAGES):
            return importlib.util.spec_from_loader(name, self, is_package=True)

    def create_module(self, spec):
        return mock.MagicMock(__path__=[])

    def exec_module(self, module):
        pass


@pytest.fixture
def import_benchmark(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARK_DIRECTORY)
    # Import it before torch is mocked, or it would detect the mock and keep using it.
    importlib.import_module("sklearn.ensemble")
    importer = MockImporter()
    monkeypatch.setattr(sys, "meta_path", [importer, *sys.meta_path])
    yield importlib.import_module
    for name, module in list(sys.modules.items()):
        if isinstance(module, mock.MagicMock) or name in MODULE_NAMES:
            del sys.modules[name]


@pytest.mark.parametrize("name", MODULE_NAMES)
def test_every_benchmark_imports(import_benchmark, name):
    assert Path(import_benchmark(name).__file__).parent == BENCHMARK_DIRECTORY


def test_run_command_reports_usage_and_raises_with_output(import_benchmark):
    run_command = import_benchmark("timing").run_command
    usage = run_command(sys.executable, "-c", "import time; b'x' * 2**26; time.sleep(0.1)")
    assert usage["seconds"] > 0.1 and usage["peak_memory_mb"] >= 64
    with pytest.raises(RuntimeError, match="\nthe cause"):
        run_command(sys.executable, "-c", "raise SystemExit('the cause')")
