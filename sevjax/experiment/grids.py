"""Collects several runs' configs and reports in one JSON grid, and summarizes cross-validation."""

import collections
import json
import os
import re
import statistics
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from sevjax.errors import InputError
from sevjax.experiment.checksums import read_checksums
from sevjax.experiment.redaction import Row, redact_row, redact_run_name
from sevjax.experiment.run_directory import RunDirectory
from sevjax.files import storage
from sevjax.reporting import grid_tables
from sevjax.reporting.formatting import get_nested

if TYPE_CHECKING:
    from sevjax.metrics.outcomes import Evaluation


class FoldRun(NamedTuple):
    """A run's `directory`, its redacted grid `row`, and its unredacted `config` and `report`."""

    directory: RunDirectory
    row: Row
    config: dict[str, Any]
    report: dict[str, Any]


def build_grid(
    sources: Sequence[str | os.PathLike[str]], failed: Sequence[str] = (), brief: bool = False
) -> dict[str, Any]:
    """Returns a grid of the runs in `sources` that contains no id and no path.

    Args:
      sources: Finished runs, each a row named after its directory, and stored grids. Runs that are
        the folds of one experiment are also summarized under "cross_validation".
      failed: The names of runs that did not finish.
      brief: Keeps only the metrics that the grid's page and tables show.
    """
    rows, failures, row_sources = [], list(map(redact_run_name, failed)), dict[str, Path]()
    runs, summaries = list[FoldRun](), list[dict[str, Any]]()
    for source in map(Path, sources):
        with storage.wrap_schema_errors(source, "a training run's directory or a grid"):
            grid = _read_grid(source)
            failures += map(redact_run_name, grid.get("failed", []))
            grid_tables.build_fold_tables(grid)  # Raises if a cross-validation cannot be rendered.
            summaries += grid.get("cross_validation", [])
            for row in (redact_row(row, brief) for row in grid["rows"]):
                grid_tables.format_grid_row(row)  # Raises if the row cannot be rendered.
                if (name := row["name"]) in row_sources:
                    raise InputError(
                        f"{row_sources[name]} and {source} would both be the row {name!r}. "
                        "Rename one of them."
                    )
                row_sources[name] = source
                rows.append(row)
            if source.is_dir():
                unredacted = {key: grid["rows"][0][key] for key in ("config", "report")}
                runs.append(FoldRun(directory=RunDirectory(source), row=rows[-1], **unredacted))
    if not rows:
        raise InputError(f"{', '.join(map(str, sources))} holds no run. Pass a finished run.")
    sections = {"failed": failures, "cross_validation": summaries + _summarize_folds(runs)}
    optional = {key: items for key, items in sections.items() if items}
    return {"format": storage.FORMAT_VERSION, "rows": rows, **optional}


def _read_grid(path: Path) -> dict[str, Any]:
    return storage.read_versioned_json(path) if path.is_file() else {"rows": [read_run_row(path)]}


def read_run_row(run_path: Path) -> Row:
    """Returns the grid row of a finished run, before its ids and paths are redacted."""
    run = RunDirectory(run_path)
    config, report = storage.read_json(run.config_file), storage.read_json(run.report_file)
    return {
        "name": Path(os.path.normpath(run_path.absolute())).name,
        "model": report.get("model") or config["model"]["name"],
        "inference": report["inference"]["method"],
        "loss": report["loss"],
        "config": config,
        "environment": report["environment"],
        "checksums": read_checksums(run, config, report),
        "report": report,
    }


def write_grid(path: str | os.PathLike[str], grid: Mapping[str, Any]) -> None:
    """Writes strict JSON with one line for each key of a row, which is compact and diffs well."""
    encoder = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":"))

    def format_keys(content: Mapping[str, Any], indent: str) -> list[str]:
        return [f"{indent}{json.dumps(key)}: {encoder.encode(content[key])}" for key in content]

    rows = ["  {\n" + ",\n".join(format_keys(row, "   ")) + "\n  }" for row in grid["rows"]]
    entries = format_keys({key: value for key, value in grid.items() if key != "rows"}, " ")
    entries.append(' "rows": [\n' + ",\n".join(rows) + "\n ]")
    storage.write_text(path, "{\n" + ",\n".join(entries) + "\n}\n")


def list_protected_files(source: Path) -> list[Path]:
    """Returns the files in `source` that no export may overwrite; none if it is not a run."""
    run = RunDirectory(source)
    return run.protected_files if run.config_file.is_file() else []


def _summarize_folds(runs: Iterable[FoldRun]) -> list[dict[str, Any]]:
    """Returns "cross_validation": a summary of each experiment in which a seed has every fold."""
    summaries = []
    for experiment in _group_by_experiment([run for run in runs if grid_tables.get_fold(run.row)]):
        fold_count = experiment[0].config["data"]["folds"]
        seeds = _group_runs(sorted(experiment, key=_get_seed_fold), lambda run: run.config["seed"])
        complete = [folds for folds in seeds if len(set(map(_get_seed_fold, folds))) == fold_count]
        if complete:
            summaries.append(_summarize_experiment(complete))
    return summaries


def _get_seed_fold(run: FoldRun) -> tuple[int, int]:
    return run.config["seed"], run.config["data"]["fold"]


def _group_runs(runs: Iterable[FoldRun], key: Callable[[FoldRun], Hashable]) -> list[list[FoldRun]]:
    groups = collections.defaultdict(list)
    for run in runs:
        groups[key(run)].append(run)
    return list(groups.values())


def _group_by_experiment(runs: Sequence[FoldRun]) -> list[list[FoldRun]]:
    def serialize_settings(run: FoldRun) -> str:
        data = run.config["data"] | {"fold": 0, "dir": ""}
        train = run.config["train"] | {"checkpoint_minutes": 0}
        return json.dumps({**run.config, "seed": 0, "data": data, "train": train}, sort_keys=True)

    # Data may move between folds, so `data.dir` separates experiments only if a fold repeats.
    experiments = []
    for group in _group_runs(runs, serialize_settings):
        repeats = len(set(map(_get_seed_fold, group))) < len(group)
        parts = _group_runs(group, lambda run: run.config["data"]["dir"]) if repeats else [group]
        experiments += [list({_get_seed_fold(run): run for run in part}.values()) for part in parts]
    return experiments


def _summarize_experiment(seeds: list[list[FoldRun]]) -> dict[str, Any]:
    from sevjax.metrics.comparison import build_pooled_report  # A grid without folds needs no JAX.

    rows = [run.row for folds in seeds for run in folds]
    evaluations = [[_evaluate_fold(run.directory) for run in folds] for folds in seeds]
    _validate_partition(seeds, evaluations)
    name = re.sub(r"(^|_)(fold|seed)\d+(?=_|$)", "", rows[0]["name"]).lstrip("_")
    columns = grid_tables.SPREAD_COLUMNS.items()
    return {
        "name": name or rows[0]["model"],
        **{key: rows[0][key] for key in ("model", "inference", "loss")},
        "folds": len(seeds[0]),
        "seeds": [folds[0].config["seed"] for folds in seeds],
        "runs": [row["name"] for row in rows],
        "spread": {key: _compute_spread(rows, column) for key, column in columns},
        "pooled": build_pooled_report(evaluations),
    }


def _evaluate_fold(run: RunDirectory) -> "Evaluation":
    """Evaluates a fold's test tables with its own policy, as its report did."""
    from sevjax.experiment.policies import load_policy
    from sevjax.experiment.run_tables import read_run_examples
    from sevjax.metrics.outcomes import evaluate_policy

    policy = load_policy(run.path)
    return evaluate_policy(read_run_examples(run, policy), policy)


def _validate_partition(seeds: list[list[FoldRun]], evaluations: list[list["Evaluation"]]) -> None:
    """Rejects folds that were run on different versions of the data, which may share patients."""
    counts = (run.report["data"] for folds in seeds for run in folds)
    totals = {sum(data["sizes"].values()) + sum(data["left_out"].values()) for data in counts}
    ids, *others = [[name for fold in seed for name in fold.examples.ids] for seed in evaluations]
    if len(totals) > 1 or len(set(ids)) < len(ids) or any(other != ids for other in others):
        raise InputError(
            f"{seeds[0][0].directory} and its other folds do not test each image once, so the data "
            "changed between them. Run them all on the same data, in a new --workdir."
        )


def _compute_spread(rows: Sequence[Row], column: grid_tables.MetricColumn) -> dict[str, Any]:
    """Returns a metric's mean and sample standard deviation over the runs that define it."""
    metrics = (get_nested(row["report"], *column.resolve_keys(row["report"])) for row in rows)
    values = [value for value in metrics if value is not None]
    return {
        "mean": statistics.mean(values) if values else None,
        "sd": statistics.stdev(values) if len(values) > 1 else None,
        "runs": len(values),
    }
