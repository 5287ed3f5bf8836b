"""Times the commands and functions that no other benchmark covers, on small and large inputs.

    python benchmarks/interfaces.py

Inputs are synthetic. Each call is timed twice: the first includes compilation and decoding, and the
second has warm caches. A command's time covers its whole process. It takes about four minutes.
"""

import argparse
import contextlib
import functools
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

from scoring import build_ternary_tree, call_in_subprocess, generate_predictions, write_images
from sevjax_workloads import TRAIN_COMMAND
from timing import describe_machine, run_command

from sevjax.files.storage import write_json
from sevjax.runtime.environment import get_current_commit

CONFIG_DIRECTORY = Path(__file__).absolute().parents[1] / "configs"
TABLE_SHAPES = (700, 6), (150_000, 30)
FEATURE_SHAPES = (900, 48), (60_000, 512)
IMAGE_COUNTS = 200, 20_000


def generate_features(row_count, width):
    import numpy as np

    rng = np.random.default_rng(0)
    features = rng.standard_normal((row_count, width), np.float32)
    logits = features @ rng.normal(0, 2 * width**-0.5, (width, 8)) - 2
    return features, (logits > rng.logistic(size=logits.shape)).astype(np.int8)


def write_features(row_count, width):
    import numpy as np

    features, truth = generate_features(row_count, width)
    labels = [f"label_{index}" for index in range(truth.shape[1])]
    patients = np.arange(row_count) // 3
    np.savez("features.npz", features=features, truth=truth, labels=labels, patients=patients)


def write_external_dataset(count):
    """Writes an external dataset with the labels of the run in the working directory."""
    import pandas as pd

    import sevjax

    write_images(count)
    labels = sevjax.load_run("run").head.hierarchy.labels
    table = pd.read_csv("labels.csv").rename(
        columns={f"label_{index}": label for index, label in enumerate(labels)}
    )
    table[["path", "patient", *labels]].to_csv("labels.csv", index=False)


def time_twice(calls):
    def measure_seconds(call):
        start_time = time.perf_counter()
        call()
        return round(time.perf_counter() - start_time, 3)

    return {
        name: {"first": measure_seconds(call), "again": measure_seconds(call)}
        for name, call in calls.items()
    }


def time_table_functions(row_count, width):
    import numpy as np

    import sevjax

    probabilities, truth, labels = generate_predictions(row_count, width)
    tree = sevjax.load_hierarchy(build_ternary_tree(labels), labels)
    marginals, models = (
        sevjax.node_marginals(probabilities, tree),
        {"a": probabilities, "b": probabilities**0.9, "c": probabilities**1.1},
    )
    return time_twice(
        {
            "calibrate": lambda: sevjax.calibrate(probabilities, truth, tree, max_missed=0.1).save(
                "p.json"
            ),
            "load_policy": lambda: sevjax.load_policy("p.json"),
            "apply_policy": lambda: sevjax.apply_policy("p.json", probabilities),
            "hedged": lambda: np.asarray(sevjax.hedged(marginals, tree)),
            "compare, three models": lambda: sevjax.compare(models, truth, tree),
        }
    )


def time_feature_functions(row_count, width):
    import sevjax

    features, truth = generate_features(row_count, width)
    return time_twice(
        {
            "laplace": lambda: sevjax.laplace(features, truth).save("laplace.npz"),
            "load_laplace, predict": lambda: sevjax.load_laplace("laplace.npz").predict(features),
        }
    )


def time_commands(commands):
    """Times each command twice, and deletes its output directory before each run."""
    timings = {}
    for name, command_line in commands.items():
        timings[name] = {}
        for state in ("first", "again"):
            shutil.rmtree(name, ignore_errors=True)
            usage = run_command(sys.executable, "-m", *command_line.split(), SEVJAX_CACHE="cache")
            timings[name] |= {state: round(usage["seconds"], 2)}
        timings[name]["peak_memory_mb"] = usage["peak_memory_mb"]
    return timings


def time_feature_commands(row_count, width):
    call_in_subprocess(write_features, row_count, width)
    config = f"--config={CONFIG_DIRECTORY / 'features.py'} --config.data.dir=features.npz"
    config += " --config.train.epochs=2"
    return time_commands(
        {
            "train": f"sevjax.main {config} --workdir=train",
            "predict": "sevjax predict train features.npz --out answers.csv",
            "sweep": f"sevjax sweep {config} --folds 3 --workdir=sweep",
        }
    )


def time_evaluate(count):
    """Times `sevjax evaluate` with a small network, so that the overhead dominates."""
    flags = f"--config={CONFIG_DIRECTORY / 'densenet.py'}", "--config.model.name=lenet5"
    run_command(
        *TRAIN_COMMAND, *flags, "--config.train.epochs=1", "--workdir=run", SEVJAX_CACHE="cache"
    )
    call_in_subprocess(write_external_dataset, count)
    return time_commands({"evaluate": "sevjax evaluate run labels.csv --name table --out evaluate"})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("results/interfaces_speed.json"))
    output_path = parser.parse_args().out.absolute()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Installed packages have cached bytecode.
    results = {
        "commit": get_current_commit(),
        "machine": describe_machine("jax", "numpy", "pandas"),
    }
    cases = {f"{count:,} images": functools.partial(time_evaluate, count) for count in IMAGE_COUNTS}
    for row_count, width in TABLE_SHAPES:
        call = functools.partial(call_in_subprocess, time_table_functions, row_count, width)
        cases[f"functions, {row_count:,} x {width} labels"] = call
    for row_count, width in FEATURE_SHAPES:
        size = f"{row_count:,} x {width} features"
        cases[f"commands, {size}"] = functools.partial(time_feature_commands, row_count, width)
        call = functools.partial(call_in_subprocess, time_feature_functions, row_count, width)
        cases[f"functions, {size}"] = call
    for name, measure in cases.items():
        with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
            results[name] = measure()
        print(name, results[name], flush=True)
    write_json(output_path, results)


if __name__ == "__main__":
    main()
