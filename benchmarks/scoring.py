"""Times the commands that run no model, and compares the bootstrap with a scikit-learn loop.

    python benchmarks/scoring.py [--only WORD ...] [--out results/scoring_speed.json]

Inputs are synthetic. A command's time includes start-up, compilation and output. Each command runs
three times, or until four seconds have elapsed. Requires Linux and the `peers` or `test` extra.
"""

import argparse
import concurrent.futures
import contextlib
import json
import multiprocessing
import os
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from timing import describe_machine, run_command

STORED_RUN = Path(__file__).parents[1] / "tests" / "stored_run"
DEFAULT_ROW_COUNT, DEFAULT_LABEL_COUNT = 22_433, 14
REPLICATES, LOOPED_REPLICATES = 1000, 50
REPEATS, TIME_BUDGET_SECONDS = 3, 4


def build_ternary_tree(labels: list[str]) -> dict[str, str]:
    tree, level = {}, labels
    while len(level) > 3:
        parents = [f"group_{len(level)}_{index // 3}" for index in range(len(level))]
        tree |= dict(zip(level, parents, strict=True))
        level = list(dict.fromkeys(parents))
    return tree


def generate_predictions(
    row_count: int, label_count: int, multi_label: bool = True
) -> tuple[Any, Any, list[str]]:
    """Returns calibrated predictions, their truth (about 6% positive) and the label names."""
    import numpy as np

    rng = np.random.default_rng(0)
    probabilities = np.exp(1.5 * rng.standard_normal((row_count, label_count), np.float32))
    if multi_label:
        probabilities /= probabilities + 35
        truth = (rng.random(probabilities.shape, np.float32) < probabilities).astype(np.int8)
    else:
        probabilities /= probabilities.sum(axis=1, keepdims=True)
        truth = (probabilities.cumsum(axis=1) > rng.random((row_count, 1))).argmax(axis=1)
    return probabilities, truth, [f"label_{index}" for index in range(label_count)]


def write_tables(row_count: int, label_count: int, patients: bool = False) -> None:
    """Writes two models' predictions, and the truth with its rows shuffled."""
    import numpy as np
    import pyarrow as pa
    import pyarrow.csv

    (probabilities, truth, labels), rng = (
        generate_predictions(row_count, label_count),
        np.random.default_rng(1),
    )
    ids = {"id": np.array([f"{row:08}_000.png" for row in range(row_count)])}
    tables = {
        name: ids | dict(zip(labels, values.T, strict=True))
        for name, values in {
            "p": probabilities,
            "second": probabilities**0.9,
            "truth": truth,
        }.items()
    }
    if patients:
        tables["truth"] |= {"patient": rng.integers(row_count // 4, size=row_count)}
        tables["truth"] |= {
            "sex": rng.choice(["F", "M"], row_count),
            "age": rng.integers(90, size=row_count),
        }
        tables["truth"] |= {"view": rng.choice(["AP", "PA"], row_count)}
    for name, columns in tables.items():
        order = rng.permutation(row_count) if name == "truth" else np.arange(row_count)
        pa.csv.write_csv(pa.table(columns).take(order), f"{name}.csv")
    Path("tree.json").write_text(json.dumps(build_ternary_tree(labels)))


def write_arrays(row_count: int, label_count: int, multi_label: bool) -> None:
    import numpy as np

    probabilities, truth, labels = generate_predictions(row_count, label_count, multi_label)
    np.savez("both.npz", probabilities=probabilities, truth=truth, labels=labels)
    Path("tree.json").write_text(json.dumps(build_ternary_tree(labels)))


def write_images(count: int) -> None:
    """Writes a table of PNGs so small that validation, not decoding, dominates the time."""
    import numpy as np
    import pandas as pd
    from PIL import Image

    rng = np.random.default_rng(0)
    names = [f"images/{row}.png" for row in range(count)]
    Path("images").mkdir()
    for name in names:
        Image.fromarray(rng.integers(0, 256, (64, 64), np.uint8)).save(name)
    _, truth, labels = generate_predictions(count, DEFAULT_LABEL_COUNT)
    table = pd.DataFrame(truth, columns=labels).assign(path=names)
    table.assign(patient=table.index // 4).to_csv("labels.csv", index=False)


def write_runs(count: int) -> None:
    """Writes `count` copies of the stored run, each with a different seed and severity."""
    config, report = (
        json.loads((STORED_RUN / name).read_text()) for name in ("config.json", "report.json")
    )
    for seed in range(count):
        report["rules"]["crm"]["severity"] *= 1.001
        Path(f"runs/{seed}").mkdir(parents=True)
        Path(f"runs/{seed}/config.json").write_text(json.dumps(config | {"seed": seed}))
        Path(f"runs/{seed}/report.json").write_text(json.dumps(report))


def write_report(label_count: int) -> None:
    import sevjax

    probabilities, truth, labels = generate_predictions(500, label_count)
    report = sevjax.score(
        probabilities, truth, build_ternary_tree(labels), labels=labels, bootstrap=20
    )
    Path("report.json").write_text(json.dumps(report))


def write_tree(leaves: int) -> None:
    edges = build_ternary_tree([f"label_{index}" for index in range(leaves)]).items()
    Path("tree.csv").write_text(
        "label,parent\n" + "".join(f"{label},{parent}\n" for label, parent in edges)
    )


def list_cases() -> list[tuple[tuple[Any, ...], dict[str, str]]]:
    """Returns pairs of (input writer, *arguments) and the named commands that use the input."""
    tables = "--truth truth.csv --hierarchy tree.json --predictions p.csv"
    arrays = "score --truth both.npz --predictions both.npz --hierarchy tree.json --json out.json"
    cases: list[Any] = [((write_tree, 14), {"--help": "--help", "tree, 14": "tree tree.csv"})]
    cases.append(((write_tree, 100_000), {"tree, 100,000": "tree tree.csv"}))
    for row_count, label_count in (
        (300, 5),
        (DEFAULT_ROW_COUNT, 14),
        (10 * DEFAULT_ROW_COUNT, 14),
        (DEFAULT_ROW_COUNT, 140),
    ):
        size = f"{row_count:,} x {label_count}"
        commands = {f"score, {size}": f"score {tables} --json o.json"}
        commands[f"score --bootstrap --html, {size}"] = (
            f"score {tables} --json o.json --bootstrap --html o.html"
        )
        commands[f"compare, {size}"] = f"compare {tables} second.csv --json compared.json"
        cases.append(((write_tables, row_count, label_count, True), commands))
    cases += [
        ((write_tables, 1_000_000, 14), {"score, 1,000,000 x 14": f"score {tables} --json o.json"}),
        ((write_arrays, 50_000, 1000, False), {"score, npz, single-label, 50,000 x 1000": arrays}),
        ((write_arrays, 20_000, 1000, True), {"score, npz, 20,000 x 1000": arrays}),
    ]
    for count in 500, 50_000:
        data = "data labels.csv --name table --image-size 48"
        commands = {f"data, {state}, {count:,}": data for state in ("first", "cached")}
        cases.append(((write_images, count), commands))
    for count in 30, 300:
        grid = "grid --out o.json " + " ".join(f"runs/{seed}" for seed in range(count))
        commands = {f"grid, {count}": grid, f"grid --html, {count}": f"{grid} --html o.html"}
        cases.append(((write_runs, count), commands))
    for label_count in 14, 1000:
        cases.append(
            ((write_report, label_count), {f"report, {label_count}": "report report.json"})
        )
    return cases


def call_in_subprocess(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls `function` in a new process, so that later children inherit no memory peak from it."""
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def time_command(name: str, command_line: str) -> dict[str, Any]:
    seconds: list[float] = []
    peak, cache = 0, Path("cache").absolute()
    while len(seconds) < REPEATS and sum(seconds) < TIME_BUDGET_SECONDS:
        if "cached" not in name:
            shutil.rmtree(cache, ignore_errors=True)
        usage = run_command(
            sys.executable, "-m", "sevjax", *command_line.split(), SEVJAX_CACHE=str(cache)
        )
        seconds.append(round(usage["seconds"], 2))
        peak = max(peak, usage["peak_memory_mb"])
    timing = {"median_seconds": round(statistics.median(seconds), 2), "seconds": seconds}
    return timing | {"peak_gigabytes": round(peak * 2**20 / 1e9, 2)}


def time_bootstrap_round() -> dict[str, float]:
    """Times sevjax on every metric and rule, and the loop on macro AUROC and one severity."""
    import numpy as np
    from sklearn.metrics import roc_auc_score

    from sevjax import load_hierarchy, score, severity

    probabilities, truth, labels = generate_predictions(DEFAULT_ROW_COUNT, DEFAULT_LABEL_COUNT)
    tree, seconds = load_hierarchy(build_ternary_tree(labels), labels), {}
    for name in "sevjax", "sevjax_compiled":
        start = time.perf_counter()
        score(probabilities, truth, tree, bootstrap=REPLICATES)
        seconds[name] = time.perf_counter() - start
    costs, rng = np.asarray(severity(probabilities > 0.25, truth, tree)), np.random.default_rng(0)
    start = time.perf_counter()
    for rows in rng.integers(len(probabilities), size=(LOOPED_REPLICATES, len(probabilities))):
        roc_auc_score(truth[rows], probabilities[rows]), costs[rows].mean()
    seconds["scikit_learn"] = (time.perf_counter() - start) * REPLICATES / LOOPED_REPLICATES
    return seconds


def time_bootstrap(rounds: int = REPEATS) -> dict[str, Any]:
    """Returns each implementation's seconds for 1,000 replicates per round, excluding imports.

    Each round is a new process, so `sevjax` includes compilation. `sevjax_compiled` is a second
    call in the same process.
    """
    round_timings = [call_in_subprocess(time_bootstrap_round) for _ in range(rounds)]
    seconds = {
        name: [round(timings[name], 3) for timings in round_timings] for name in round_timings[0]
    }
    medians = {name: statistics.median(values) for name, values in seconds.items()}
    return {
        "examples": DEFAULT_ROW_COUNT,
        "labels": DEFAULT_LABEL_COUNT,
        "replicates": REPLICATES,
        "scikit_learn_scaled_from_replicates": LOOPED_REPLICATES,
        "seconds": seconds,
        "speed_up": round(medians["scikit_learn"] / medians["sevjax"], 1),
        "speed_up_compiled": round(medians["scikit_learn"] / medians["sevjax_compiled"], 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=[""], help="name prefixes, or 'resampling'")
    parser.add_argument("--out", type=Path, default=Path("results/scoring_speed.json"))
    arguments = parser.parse_args()
    output_path, prefixes = arguments.out.absolute(), tuple(arguments.only)
    os.environ["JAX_PLATFORMS"] = "cpu"
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Installed packages have cached bytecode.
    results: dict[str, Any] = {"commands": {}}
    results["environment"] = describe_machine("jax", "numpy", "pandas", "pyarrow", "scikit-learn")
    for writer, commands in list_cases():
        if names := [name for name in commands if name.startswith(prefixes)]:
            with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
                call_in_subprocess(*writer)
                for name in names:
                    results["commands"][name] = time_command(name, commands[name])
                    print(name, results["commands"][name], flush=True)
    if "resampling".startswith(prefixes):
        results["bootstrap"] = time_bootstrap()
        print(results["bootstrap"])
    output_path.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
