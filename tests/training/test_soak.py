"""The short version of `benchmarks/soak.py`."""

import runpy
from pathlib import Path

import jax

SOAK = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "soak.py"))


def test_run_killed_three_times_matches_uninterrupted_run(bayesian_run, tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", jax.config.jax_compilation_cache_dir)
    flags, output_directory = [f"--config={bayesian_run / 'config.json'}"], tmp_path / "killed"
    kills, _ = SOAK["run_to_completion"](
        flags, output_directory, {"checkpoint": 0, "variances": 0, "results": 0}
    )
    assert len(kills) == 3
    assert SOAK["read_outputs"](output_directory / "run") == SOAK["read_outputs"](bayesian_run)
