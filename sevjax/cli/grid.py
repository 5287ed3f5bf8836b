"""Collect finished runs in a grid: JSON, an HTML page, or Markdown, CSV and LaTeX tables."""

import argparse
from pathlib import Path

from sevjax.cli import _outputs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("runs", nargs="+", type=Path, metavar="RUN_DIR|GRID.json", help="runs, or stored grids")
    add("--out", metavar="FILE.json", help="write the grid")
    add("--brief", action="store_true", help="keep only the metrics that the page and tables show")
    add("--table", action="append", default=[], metavar="FILE.md|.csv|.tex", help="may be repeated")
    _outputs.add_page_arguments(parser)
    _outputs.add_force_argument(parser)


def run(arguments: argparse.Namespace) -> None:
    from sevjax.experiment.grids import build_grid, list_protected_files, write_grid
    from sevjax.files.storage import wrap_schema_errors
    from sevjax.reporting.grid_tables import format_grid, write_grid_tables

    inputs = [file for path in arguments.runs for file in list_protected_files(path) or [path]]
    files = [arguments.out, arguments.html, *arguments.table]
    figures = {arguments.figures: _outputs.FIGURE_FILES}
    _outputs.protect_outputs(arguments, files, directories=figures, inputs=inputs)
    _outputs.validate_table_paths(arguments)
    grid = build_grid(arguments.runs, brief=arguments.brief)
    if arguments.out:
        write_grid(arguments.out, grid)
    with wrap_schema_errors(" or ".join(map(str, arguments.runs)), "a run directory or a grid"):
        for path in arguments.table:
            write_grid_tables(path, grid)
        _outputs.export_page(arguments, grid)
    print(format_grid(grid))
