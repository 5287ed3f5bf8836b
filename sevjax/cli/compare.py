"""Compare models on the same examples, with paired intervals adjusted for multiplicity."""

import argparse

from sevjax.cli import _arguments
from sevjax.cli._outputs import protect_outputs
from sevjax.cli._process import reduce_garbage_collection
from sevjax.files.storage import write_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("models", nargs="*", metavar="RUN_DIR|FILE", help="runs, or tables of predictions")
    add("--predictions", nargs="+", default=[], metavar="FILE", help="more tables of predictions")
    add("--validation-predictions", nargs="+", metavar="FILE", help="one per table, in order")
    _arguments.add_scoring_arguments(parser, replicates=1000, require_truth=False)
    _arguments.add_subgroup_arguments(parser)
    parser.epilog = "A run supplies its own ground truth, hierarchy, costs and decision policy."


def run(arguments: argparse.Namespace) -> None:
    reduce_garbage_collection()
    from sevjax.reporting.summary import format_comparison
    from sevjax.scoring.compare_models import compare

    models = [*arguments.models, *arguments.predictions]
    validation = arguments.validation_predictions or []
    inputs = [*models, *validation, *_arguments.list_scoring_inputs(arguments)]
    protect_outputs(arguments, [arguments.json], inputs=inputs)
    options = _arguments.get_scoring_options(arguments, validation)
    comparison = compare(models, truth=arguments.truth, hierarchy=arguments.hierarchy, **options)
    if arguments.json:
        write_json(arguments.json, comparison)
    print(format_comparison(comparison))
