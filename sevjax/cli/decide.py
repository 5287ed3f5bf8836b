"""Apply a decision policy to new predictions, without ground truth."""

import argparse

from sevjax.cli import _arguments
from sevjax.cli._outputs import add_force_argument, protect_outputs, validate_output_suffix
from sevjax.files.names import STUDY


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--policy", required=True, metavar="FILE|RUN_DIR", help="from sevjax calibrate, or a run's")
    add("--predictions", required=True, metavar="FILE", help=_arguments.PREDICTIONS_HELP)
    add("--out", required=True, metavar="FILE.csv", help="write each id's decision")
    add("--logits", action="store_true", help="the predictions are logits")
    add("--id-column", metavar="NAME", help="the id column (default: inferred)")
    _arguments.add_unit_arguments(parser)
    add_force_argument(parser)


def run(arguments: argparse.Namespace) -> None:
    from sevjax.api.policies import apply_policy
    from sevjax.experiment.policies import load_policy
    from sevjax.policy.policy import format_flag_counts
    from sevjax.policy.rules import list_finding_labels
    from sevjax.reporting.formatting import wrap_lines
    from sevjax.reporting.wording import describe_coverage
    from sevjax.tables.io import write_table

    validate_output_suffix(arguments.out)
    protect_outputs(arguments, [arguments.out], inputs=[arguments.policy, arguments.predictions])
    read_options = {
        key: vars(arguments)[key] for key in ("logits", "id_column", "unit", "study_column")
    }
    policy = load_policy(arguments.policy)
    table = apply_policy(policy, arguments.predictions, **read_options)
    write_table(arguments.out, table)
    noun = "decisions by study" if policy.resolve_unit(arguments.unit) == STUDY else "decisions"
    print(f"Wrote {len(table):,} {noun} to {arguments.out}: {format_flag_counts(table)}.")
    if any(guarantee.bound.label is None for guarantee in policy.guarantees):
        print(wrap_lines([describe_coverage(list_finding_labels(policy.hierarchy))]))
