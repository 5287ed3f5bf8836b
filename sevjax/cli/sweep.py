"""Cross-validate a config, or run the grid or hyperparameter search that it defines."""

import argparse
import sys
from pathlib import Path

from sevjax.cli._arguments import parse_local_path
from sevjax.cli._outputs import add_force_argument, protect_outputs
from sevjax.cli._process import configure_process


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--config", required=True, help="defines get_sweep or get_trial, unless --folds or --seeds")
    add("--workdir", type=parse_local_path, help="the runs' directory (default: runs/CONFIG_NAME)")
    add("--out", type=parse_local_path, help="the grid's JSON file (default: WORKDIR/grid.json)")
    add("--trials", type=int, default=20, help="the number of trials in a hyperparameter search")
    add("--folds", type=int, metavar="K", help="run K-fold cross-validation, by patient")
    add("--seeds", type=int, metavar="N", help="repeat each run with N seeds")
    add_force_argument(parser)
    parser.epilog = "Flags such as --config.data.dir=DIR apply to every run."
    parser.set_defaults(overrides={})


def run(arguments: argparse.Namespace) -> int:
    configure_process()
    from sevjax.experiment.grids import build_grid, write_grid
    from sevjax.reporting.grid_tables import format_grid
    from sevjax.reporting.page import write_html
    from sevjax.runtime.devices import enable_compilation_cache
    from sevjax.sweep import run_sweep

    enable_compilation_cache()
    workdir = arguments.workdir or Path("runs") / Path(arguments.config).stem
    out, page = arguments.out or workdir / "grid.json", workdir / "grid.html"
    default_files = [page] if arguments.out else [page, out]
    inputs = [arguments.config, *map(arguments.overrides.get, ("data.dir", "data.hierarchy"))]
    protect_outputs(arguments, [arguments.out], default_files=default_files, inputs=inputs)
    counts = arguments.trials, arguments.folds, arguments.seeds
    outcome = run_sweep(arguments.config, arguments.overrides, workdir, *counts)
    if outcome.finished:
        grid = build_grid(outcome.finished, list(outcome.failed))
        grid.setdefault("failed", [])
        write_grid(out, grid)
        write_html(page, grid)
        print(f"{format_grid(grid)}\n\nWrote the grid to {out}, and its page to {page}")
    for name, reason in outcome.failed.items():
        print(f"sevjax: {name} failed: {reason}", file=sys.stderr)
    return 1 if outcome.failed else 0
