"""Command-line arguments that several commands share, and their conversion to keyword arguments."""

import argparse
import dataclasses
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from sevjax.cli._outputs import add_force_argument
from sevjax.data.options import SOURCES, SPLIT_PROTOCOLS, UNCERTAIN_POLICIES, VIEWS, DataOptions
from sevjax.errors import InputError
from sevjax.files.names import UNITS, VOTE_RULES, parse_name_list

_OVERRIDE_PREFIX = "--config."

_DATA_HELP = {
    "name": ", ".join(SOURCES),
    "dir": "the data directory, or the label table itself",
    "image_size": "width and height in pixels; training at this size reuses the decoded images",
    "channels": "1 for grayscale, 3 for color, 0 to infer it from the data",
    "hierarchy": "a bundled hierarchy or a label,parent file, validated against the labels",
    "split": ", ".join(SPLIT_PROTOCOLS),
    "split_seed": "the random seed that assigns patients to splits",
    "validation_fraction": "the fraction held out for validation",
    "test_fraction": "the fraction held out for testing, if the data has no test split",
    "uncertain": f"how to treat a label of -1: {', '.join(UNCERTAIN_POLICIES)}",
    "blank": "how to treat a blank label: negative, unknown",
    "votes": "how to combine several annotators of an example: majority, any or all",
    "views": ", ".join(VIEWS),
    "labels": "labels to keep, or a table's label columns: A,B or, if they contain commas, A|B",
    "max_images": "the maximum number of examples per split",
    "skip_bad_images": "exclude missing and unreadable images instead of failing",
    "patient_column": "the table column or DICOM tag with the patient ids, or none",
    "patient_pattern": r"a regular expression for the patient id in a file name: 'case\d+'",
    "missing_patients": "if only some examples have a patient id: refuse, drop, or separate",
    "copies": "duplicate images: group them in one split, or drop all but one",
    "folds": "the number of cross-validation folds, by patient",
    "fold": "the fold to use as the test split",
}
_DATA_PREFIX = "data."

HIERARCHY_HELP = (
    "a table of label,parent or of levels, or JSON; chestxray14, chexpert, cifar100 or "
    "icd10cm_respiratory; icd10, if the labels are ICD-10 codes; or flat"
)
PREDICTIONS_HELP = "a table with an id column and one column per label"
TRUTH_HELP = "ground truth: 1, 0 or -1 (unknown) per label, or class names"
_FORWARDED_OPTIONS = (
    *("miss_cost", "costs", "grades", "bootstrap", "seed", "labels", "task", "logits", "blank"),
    *("harm", "rule", "parents", "trust_nodes", "policy", "group_by", "unit", "study_column"),
    *("id_column", "patient_column", "patient_pattern", "subset", "rename", "votes", "split_ids"),
    *("max_missed", "min_recall", "rule_out", "confidence", "referral_share", "normal_labels"),
)


def parse_local_path(text: str) -> Path:
    """Parses a path. A URL would create a local directory that is lost on preemption."""
    if "://" in text:
        raise argparse.ArgumentTypeError(
            f"{text} is not a local path. Mount the bucket, as the scripts in launch/ do."
        )
    return Path(text).expanduser()


def parse_with_overrides(
    parser: argparse.ArgumentParser, argv: Sequence[str] | None
) -> argparse.Namespace:
    """Parses `argv`. A command with an `overrides` default gets `--config.*` there, as strings."""
    arguments, remaining = parser.parse_known_args(argv)
    override_parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for flag in dict.fromkeys(token.partition("=")[0] for token in remaining):
        if flag.startswith(_OVERRIDE_PREFIX) and "overrides" in arguments:
            key = flag.removeprefix(_OVERRIDE_PREFIX)
            override_parser.add_argument(flag, nargs="?", const="True", dest=key)
    overrides, unknown = override_parser.parse_known_args(remaining)
    if unknown:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    arguments.overrides = vars(overrides)
    return arguments


def add_data_arguments(
    parser: argparse.ArgumentParser,
    exclude: Collection[str] = (),
    renames: Mapping[str, str] | None = None,
) -> None:
    """Adds DIR and a flag per data option. `renames` avoids clashes with the command's flags."""
    parser.add_argument("directory", nargs="?", metavar="DIR", help="short for --dir")
    group = parser.add_argument_group(
        "data settings", "Each also accepts its training form: --config.data.max_images=100."
    )
    for field in dataclasses.fields(DataOptions):
        if field.name in exclude:
            continue
        name, is_boolean = (renames or {}).get(field.name, field.name), field.default is False
        default_help = f" (default: {field.default})" if field.default else ""
        for flag, help_text in (
            (f"--{name.replace('_', '-')}", _DATA_HELP[field.name] + default_help),
            (f"--config.data.{field.name}", argparse.SUPPRESS),
        ):
            group.add_argument(
                flag,
                dest=_DATA_PREFIX + name,
                type=_parse_bool if is_boolean else type(field.default),
                default=argparse.SUPPRESS,
                nargs="?" if is_boolean else None,
                const=True if is_boolean else None,
                metavar=type(field.default).__name__.upper(),
                help=help_text,
            )


def _parse_bool(text: str) -> bool:
    if text.lower() not in ("true", "false", "1", "0"):
        raise argparse.ArgumentTypeError(f"expected true or false, but got {text!r}")
    return text.lower() in ("true", "1")


def get_data_overrides(arguments: argparse.Namespace) -> dict[str, Any]:
    """Returns the data options that the command line sets."""
    keys = [key for key in vars(arguments) if key.startswith(_DATA_PREFIX)]
    overrides = {key.removeprefix(_DATA_PREFIX): getattr(arguments, key) for key in keys}
    return overrides | ({"dir": arguments.directory} if arguments.directory else {})


def list_data_inputs(overrides: Mapping[str, Any]) -> list[Path]:
    """Returns the data directory, or the label table and its directory, for `protect_outputs`."""
    if not overrides.get("dir"):
        return []
    path = Path(overrides["dir"]).expanduser()
    return [path, path.parent] if path.is_file() else [path]


class JoinPairsAction(argparse.Action):
    """Joins the values of a repeated NAME=NUMBER flag with commas."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        previous = getattr(namespace, self.dest)
        setattr(namespace, self.dest, f"{previous},{values}" if previous else values)


class _RenameAction(argparse.Action):
    """Collects the values of a repeated OLD=NEW flag in a dict."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        old, separator, new = values.partition("=")
        if not (old and separator):
            parser.error(f"{option_string} takes OLD=NEW, or OLD= to exclude a name")
        setattr(namespace, self.dest, (getattr(namespace, self.dest) or {}) | {old: new})


def add_scoring_arguments(
    parser: argparse.ArgumentParser, replicates: int | None, require_truth: bool = True
) -> None:
    add = parser.add_argument
    add("--truth", required=require_truth, metavar="FILE", help=TRUTH_HELP)
    add("--validation-truth", metavar="FILE", help="ground truth of the validation predictions")
    add("--json", metavar="FILE", help="write every metric to this file")
    add_force_argument(parser)
    add(
        "--bootstrap",
        "--intervals",
        type=int,
        nargs="?",
        const=1000,
        default=replicates,
        metavar="N",
        help="95%% confidence intervals from N resamples (1000), by patient if patients are known",
    )
    add("--seed", type=int, default=0, help="the random seed of the bootstrap")
    add_cost_arguments(parser)
    add_parsing_arguments(parser)


def add_cost_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("misclassification costs").add_argument
    add("--hierarchy", metavar="NAME|FILE", help=f"{HIERARCHY_HELP} (the default)")
    add("--miss-cost", type=float, metavar="R", help="a false negative costs R false positives (3)")
    normal_help = "the labels that mean no finding, or none (default: inferred from their names)"
    add("--normal-labels", type=parse_name_list, metavar="A,B,...", help=normal_help)
    harm_help = "multiply the cost of missing this node by H; may be repeated"
    add("--harm", action=JoinPairsAction, metavar="NODE=H", help=harm_help)
    add("--rule", choices=["crm", "hedged"], help="decision rule; hedged may stop at a parent node")
    add("--costs", metavar="FILE", help="single-label: a cost matrix; rows true, columns predicted")
    add(
        "--grades",
        type=parse_name_list,
        nargs="?",
        const=True,
        metavar="LOW,...,HIGH",
        help="single-label: ordinal classes, also scored by kappa; numeric classes need no list",
    )


def add_parsing_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("table parsing").add_argument
    add("--logits", action="store_true", help="the predictions are logits")
    add("--blank", choices=["negative", "unknown"], help="how to treat a blank ground-truth label")
    add("--task", choices=["multi-label", "single-label"], help="default: inferred from the tables")
    add("--labels", type=parse_name_list, metavar="A,B,...", help="score only these labels")
    add("--subset", action="store_true", help="exclude rows and labels that have no prediction")
    rename_help = "read the ground truth's label OLD as NEW; OLD= excludes it; may be repeated"
    add("--rename", action=_RenameAction, metavar="OLD=NEW", help=rename_help)
    add("--votes", choices=VOTE_RULES, help="how to combine several annotators' labels (majority)")
    split_help = "whether the ids have the form IMAGE_finding (default: inferred)"
    add("--split-ids", action=argparse.BooleanOptionalAction, help=split_help)
    parents_help = "whether a label is positive whenever a descendant is (default: inferred)"
    add("--parents", choices=["inclusive", "separate"], help=parents_help)
    add("--trust-nodes", action="store_true", help="use the node: columns without validating them")
    add("--id-column", metavar="NAME", help="the column that joins the two tables")
    add("--patient-column", metavar="NAME", help="the patient id column to resample by, or none")
    add("--patient-pattern", metavar="REGEX", help=r"matches the patient in each id: 'case\d+'")


def add_subgroup_arguments(parser: argparse.ArgumentParser, study_column: bool = True) -> None:
    add = parser.add_argument_group("subgroups").add_argument
    group_help = "report sensitivity and disparities by this column's subgroups; may be repeated"
    add("--group-by", action="append", metavar="COLUMN", help=group_help)
    add_unit_arguments(parser, study_column)


def add_unit_arguments(parser: argparse.ArgumentParser, study_column: bool = True) -> None:
    add = parser.add_argument_group("unit of analysis").add_argument
    add("--unit", choices=UNITS, help="study pools each study's examples before deciding")
    if study_column:
        add("--study-column", metavar="NAME", help="the column of study ids")


def get_scoring_options(arguments: argparse.Namespace, validation: list[str]) -> dict[str, Any]:
    """Returns keywords for `score`, `compare` or `calibrate`, given the validation predictions."""
    if bool(validation) != bool(arguments.validation_truth):
        raise InputError("--validation-predictions and --validation-truth go together. Pass both.")
    options = {key: vars(arguments).get(key) for key in _FORWARDED_OPTIONS}
    if validation:
        options["validation"] = *validation, arguments.validation_truth
    return {key: value for key, value in options.items() if value is not None}


def list_scoring_inputs(arguments: argparse.Namespace) -> list[str | None]:
    return [arguments.truth, arguments.validation_truth, arguments.hierarchy, arguments.costs]
