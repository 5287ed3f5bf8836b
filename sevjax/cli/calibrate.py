"""Fit a decision policy, with risk-control guarantees on missed findings."""

import argparse
from pathlib import Path

from sevjax.cli import _arguments, _outputs
from sevjax.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run_dir", nargs="?", type=Path, metavar="RUN_DIR", help="a run, instead of the tables")
    add("--predictions", metavar="FILE", help=_arguments.PREDICTIONS_HELP)
    add("--truth", metavar="FILE", help=_arguments.TRUTH_HELP)
    add("--validation-predictions", metavar="FILE", help="other patients, for recalibration")
    add("--validation-truth", metavar="FILE", help="ground truth of the validation predictions")
    add("--out", required=True, metavar="FILE.json", help="write the policy")
    add("--referral-share", type=float, metavar="RATE", help="the fraction to refer (0.2)")
    _outputs.add_page_arguments(parser)
    _outputs.add_force_argument(parser)

    add = parser.add_argument_group("guarantees, as means over patients").add_argument
    add("--max-missed", type=float, metavar="RATE", help="the maximum severity-weighted miss rate")
    recall_help = "the minimum recall of this label; may be repeated"
    add("--min-recall", action=_arguments.JoinPairsAction, metavar="LABEL=RECALL", help=recall_help)
    rule_out_help = "dismiss as many examples as possible, at this recall of those with a finding"
    add("--rule-out", type=float, metavar="RECALL", help=rule_out_help)
    add("--confidence", type=float, metavar="P", help="the probability that all hold (0.95)")
    _arguments.add_cost_arguments(parser)
    _arguments.add_parsing_arguments(parser)
    _arguments.add_unit_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    from sevjax.evaluation.policy_fitting import calibrate_with_examples
    from sevjax.metrics.guarantee_checks import check_guarantees
    from sevjax.metrics.outcomes import evaluate_policy
    from sevjax.metrics.report import build_report
    from sevjax.reporting.formatting import wrap_lines
    from sevjax.reporting.wording import (
        RECALIBRATION_DESCRIPTIONS,
        describe_guarantees,
        describe_normal_labels,
    )

    if bool(arguments.run_dir) == bool(arguments.predictions):
        raise InputError("Pass either a run directory (RUN_DIR), or --predictions and --truth.")
    validation = [arguments.validation_predictions] if arguments.validation_predictions else []
    inputs = [arguments.predictions, *validation, *_arguments.list_scoring_inputs(arguments)]
    files, figures = [arguments.out, arguments.html], {arguments.figures: _outputs.FIGURE_FILES}
    _outputs.protect_outputs(arguments, files, directories=figures, inputs=inputs)
    options = _arguments.get_scoring_options(arguments, validation)
    tables = arguments.run_dir or arguments.predictions, arguments.truth, arguments.hierarchy
    policy, examples, marginals = calibrate_with_examples(*tables, **options)

    policy.save(arguments.out)
    if arguments.html or arguments.figures:
        _outputs.export_page(arguments, build_report(evaluate_policy(examples, policy)))
    if policy.guarantees:
        guarantees = check_guarantees(examples, policy, marginals, curves=False)
        lines = describe_guarantees(guarantees, include_checks=False)
    else:
        recalibration = RECALIBRATION_DESCRIPTIONS[policy.recalibration.method]
        lines = [f"No guarantee was requested. {recalibration}"]
    lines.append(describe_normal_labels(policy.normal_labels))
    print(wrap_lines([*lines, *examples.notes, f"Wrote the policy to {arguments.out}"]))
