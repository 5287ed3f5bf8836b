"""Score a model's predictions by severity of error, discrimination and calibration."""

import argparse

from sevjax.cli import _arguments, _outputs
from sevjax.cli._process import reduce_garbage_collection
from sevjax.files.storage import write_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--predictions", required=True, metavar="FILE", help=_arguments.PREDICTIONS_HELP)
    add("--validation-predictions", metavar="FILE", help="for thresholds and recalibration")
    add("--policy", metavar="FILE|RUN_DIR", help="apply this policy and check its guarantees")
    _arguments.add_scoring_arguments(parser, replicates=None)
    _arguments.add_subgroup_arguments(parser)
    _outputs.add_page_arguments(parser)
    _outputs.add_table_argument(parser)


def run(arguments: argparse.Namespace) -> None:
    reduce_garbage_collection()
    from sevjax.metrics.bootstrap import DEFAULT_REPLICATES
    from sevjax.reporting.summary import format_summary
    from sevjax.scoring.score_model import score

    validation = [arguments.validation_predictions] if arguments.validation_predictions else []
    inputs = [arguments.predictions, arguments.policy, *validation]
    inputs += _arguments.list_scoring_inputs(arguments)
    _outputs.validate_table_paths(arguments)
    files = [arguments.json, arguments.html, *arguments.table]
    figures = {arguments.figures: _outputs.FIGURE_FILES}
    _outputs.protect_outputs(arguments, files, directories=figures, inputs=inputs)
    options = _arguments.get_scoring_options(arguments, validation)
    if arguments.table:
        options.setdefault("bootstrap", DEFAULT_REPLICATES)
    report = score(arguments.predictions, arguments.truth, arguments.hierarchy, **options)
    if arguments.json:
        write_json(arguments.json, report, private=True)
    _outputs.export_page(arguments, report)
    _outputs.export_tables(arguments, report)
    print(format_summary(report))
