"""Render the page of a run, a stored report or a stored grid, or export a report's tables."""

import argparse
from pathlib import Path
from typing import Any

from sevjax.cli import _outputs
from sevjax.cli._process import reduce_garbage_collection
from sevjax.errors import InputError
from sevjax.experiment.run_directory import RunDirectory
from sevjax.files.storage import read_versioned_json, wrap_schema_errors


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", type=Path, metavar="RUN_DIR|FILE.json")
    _outputs.add_page_arguments(parser)
    _outputs.add_table_argument(parser)
    _outputs.add_force_argument(parser)
    parser.epilog = "By default, the page has the JSON file's path, with the suffix .html."


def run(arguments: argparse.Namespace) -> None:
    reduce_garbage_collection()
    from sevjax.experiment.grids import build_grid, list_protected_files

    source = RunDirectory(path).report_file if (path := arguments.source).is_dir() else path
    content = read_versioned_json(source)
    default_page = source.with_suffix(".html")
    _outputs.validate_table_paths(arguments)
    if arguments.table and "rows" in content:
        raise InputError(f"{source} is a grid. Export it with: sevjax grid GRID --table FILE")
    if not (arguments.html or arguments.figures or arguments.table):
        arguments.html = default_page
    is_default = arguments.html and Path(arguments.html).resolve() == default_page.resolve()
    _outputs.protect_outputs(
        arguments,
        [*arguments.table, None if is_default else arguments.html],
        default_files=[arguments.html] if is_default else [],
        directories={arguments.figures: _outputs.FIGURE_FILES},
        inputs=[source, *list_protected_files(source.parent)],
    )
    with wrap_schema_errors(source, "a model's report or a grid"):
        _outputs.export_page(arguments, build_grid([source]) if "rows" in content else content)
        if arguments.table:
            report = content if "clinical" in content else _rescore_run(source, content)
            _outputs.export_tables(arguments, report)
    written = filter(None, [arguments.html, arguments.figures, *arguments.table])
    print(f"Wrote {' and '.join(map(str, written))}.")


def _rescore_run(source: Path, report: dict[str, Any]) -> dict[str, Any]:
    """Recomputes an older report that lacks the clinical tables, from its run's predictions."""
    from sevjax.scoring.score_model import score

    run = RunDirectory(source.parent)
    tables, is_run_report = run.get_table_files(), source == run.report_file and "data" in report
    if not (is_run_report and all(map(Path.is_file, tables))):
        raise InputError(f"{source} has no clinical table. Run sevjax score --table instead.")
    replicates = report["intervals"]["replicates"]
    rescored = dict(score(*tables, policy=source.parent, bootstrap=replicates))
    del rescored["cohort"]  # It covers one split, whereas the counts under "data" cover all.
    return rescored | {"data": report["data"]}
