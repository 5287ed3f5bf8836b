"""Validate a finished run on an external dataset, without fitting anything to it."""

import argparse
from pathlib import Path

from sevjax.cli import _arguments, _outputs
from sevjax.cli._arguments import parse_local_path
from sevjax.cli._process import configure_process
from sevjax.data.options import ALL_SPLITS, EVALUATION_SPLITS, RUN_DEFINED_OPTIONS
from sevjax.experiment.run_directory import RunDirectory


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run_dir", type=Path, metavar="RUN_DIR")
    add("--out", type=parse_local_path, required=True, metavar="DIR", help="the output directory")
    add("--label-map", metavar="FILE", help="maps external labels (theirs) to the model's (ours)")
    split_help = "the split to score (default: all)"
    add("--split", choices=EVALUATION_SPLITS, default=ALL_SPLITS, help=split_help)
    add("--drop-seen", action="store_true", help="exclude patients that overlap the run's data")
    add("--policy", metavar="FILE", help="a decision policy to use instead of the run's")
    add("--samples", type=int, help="posterior samples per example (default: the run's)")
    add("--config", help="the config file of a run with a custom Flax module")
    _outputs.add_table_argument(parser)
    _outputs.add_force_argument(parser)
    _arguments.add_subgroup_arguments(parser, study_column=False)
    _arguments.add_data_arguments(parser, RUN_DEFINED_OPTIONS, renames={"split": "split_protocol"})
    parser.epilog = "--name and DIR default to the run's. If both match, so do the other defaults."


def run(arguments: argparse.Namespace) -> None:
    configure_process()
    from sevjax.api.external_validation import evaluate
    from sevjax.reporting.summary import format_summary
    from sevjax.runtime.devices import enable_compilation_cache

    overrides = _arguments.get_data_overrides(arguments)
    _outputs.validate_table_paths(arguments)
    page = RunDirectory(arguments.out).page_file
    outputs = [file for file in RunDirectory(arguments.out).evaluation_files if file != page]
    outputs += arguments.table
    inputs = [arguments.label_map, arguments.policy, arguments.config]
    inputs += _arguments.list_data_inputs(overrides)
    _outputs.protect_outputs(arguments, outputs, default_files=[page], inputs=inputs)
    enable_compilation_cache()
    forwarded = "label_map", "out", "split", "drop_seen", "policy", "config", "samples", "unit"
    report = evaluate(
        arguments.run_dir,
        overrides.pop("dir", None),
        **{name: vars(arguments)[name] for name in forwarded},
        group_by=arguments.group_by or (),
        force=True,  # `protect_outputs` has validated the outputs.
        **overrides,
    )
    _outputs.export_tables(arguments, report)
    print(f"{format_summary(report)}\n\nWrote {page} and its tables.")
