import os
from pathlib import Path

import chex
import jax
import numpy as np
import pandas as pd
import pytest

import sevjax
from sevjax.config import default_config, resolve
from sevjax.training.run import run

# JAX_PLATFORMS=cuda runs the tests on a GPU, where float32 matmuls default to low precision.
jax.config.update("jax_platforms", os.environ.setdefault("JAX_PLATFORMS", "cpu"))
if os.environ["JAX_PLATFORMS"] != "cpu":
    jax.config.update("jax_default_matmul_precision", "highest")
else:
    # The test networks are tiny, so XLA's optimization passes would take half of the suite's time.
    disable_optimizations = os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1") == "1"
    jax.config.update("jax_disable_most_optimizations", disable_optimizations)
chex.set_n_cpu_devices(2)
jax.config.update("jax_numpy_rank_promotion", "raise")

LABELS = ["Lung Opacity", "Edema", "Pneumonia", "Fracture"]
TINY = {
    "data.name": "phantoms",
    "data.image_size": 16,
    "data.max_images": 90,
    "model.name": "lenet5",
    "model.pretrained": False,
    "train.epochs": 2,
    "train.batch_size": 16,
    "train.learning_rate": 3e-3,
    "train.precision": "float32",
    "inference.samples": 4,
    "evaluation.unfamiliar_images": 0,
}


@pytest.fixture(scope="session")
def real_data():
    """The directory of public datasets, which are not in the repository."""
    if not os.environ.get("SEVJAX_TEST_DATA"):
        pytest.skip("SEVJAX_TEST_DATA is not set to a directory of real data")
    return Path(os.environ["SEVJAX_TEST_DATA"]).resolve()


@pytest.fixture(scope="session", autouse=True)
def isolated_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SEVJAX_CACHE", str(tmp_path_factory.mktemp("cache")))
        # Many tests compile the same small steps. JAX's variable persists them across sessions.
        configured = os.environ.get("JAX_COMPILATION_CACHE_DIR")
        cache_directory = configured or tmp_path_factory.mktemp("compiled")
        jax.config.update("jax_compilation_cache_dir", str(cache_directory))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.02)
        yield


@pytest.fixture(scope="session")
def make_experiment():
    """Returns a factory of experiments that train in seconds. It takes config overrides."""
    return lambda overrides=(): resolve(default_config(), TINY | dict(overrides))


@pytest.fixture(scope="session")
def deterministic_run(make_experiment, tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("point")
    run(make_experiment(), run_directory)
    return run_directory


@pytest.fixture(scope="session")
def bayesian_run(make_experiment, tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("bayesian")
    run(
        make_experiment({"inference.method": "mean_field", "evaluation.unfamiliar_images": 32}),
        run_directory,
    )
    return run_directory


@pytest.fixture(scope="session")
def make_tables():
    """Returns a factory of calibrated predictions and truth for four CheXpert labels."""

    def generate_tables(rows=60, seed=0, multi_label=True):
        rng = np.random.default_rng(seed)
        if multi_label:
            probabilities = rng.beta(0.6, 1.4, (rows, 4)).round(2)
            truth = (rng.random(probabilities.shape) < probabilities).astype(int)
        else:
            probabilities = rng.dirichlet(np.ones(4), rows)
            truth = rng.multinomial(1, probabilities)
        ids = pd.Index([f"{seed}_{row:04}.png" for row in range(rows)], name="id")
        return tuple(
            pd.DataFrame(values, ids, LABELS).reset_index() for values in (probabilities, truth)
        )

    return generate_tables


@pytest.fixture
def score_files(tmp_path):
    """Returns a function that writes two tables (DataFrames or CSV text) and scores the files."""

    def write_and_score(predictions, truth, hierarchy="chexpert", **options):
        paths = tmp_path / "predictions.csv", tmp_path / "truth.csv"
        for path, table in zip(paths, (predictions, truth), strict=True):
            text = table if isinstance(table, str) else table.to_csv(index=False)
            path.write_text(text, encoding="utf-8")
        return sevjax.score(*paths, hierarchy, **options)

    return write_and_score


@pytest.fixture(scope="session")
def flatten_rule_metrics():
    """Returns a function that flattens a report's rule metrics, for `pytest.approx`."""
    return lambda report: pd.json_normalize(report["rules"]).iloc[0].dropna().to_dict()
