"""Validate a dataset, and print its example, patient and label counts by split."""

import argparse
from pathlib import Path

from sevjax.cli._arguments import add_data_arguments, get_data_overrides, list_data_inputs
from sevjax.cli._outputs import add_force_argument, protect_outputs
from sevjax.data.options import DataOptions
from sevjax.errors import InputError, validate_choice

_CONTACT_SHEET_SUFFIXES = (".png", ".jpg", ".jpeg", ".pdf", ".svg")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--contact-sheet", type=Path, metavar="FILE", help="save sample images")
    parser.add_argument("--json", type=Path, metavar="FILE", help="save the counts")
    add_force_argument(parser)
    add_data_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    from sevjax.data.dataset import load_dataset
    from sevjax.data.images.cache import describe_cache
    from sevjax.data.summary import format_counts, save_contact_sheet
    from sevjax.files.storage import write_json
    from sevjax.tables.hierarchies import load_hierarchy

    overrides = get_data_overrides(arguments)
    options = DataOptions(**overrides)
    if arguments.contact_sheet and options.has_features:
        raise InputError("--contact-sheet needs images, but this dataset has features. Omit it.")
    if arguments.contact_sheet:
        suffix = arguments.contact_sheet.suffix.lower()
        validate_choice("The suffix of --contact-sheet", suffix, _CONTACT_SHEET_SUFFIXES)
    files = [arguments.contact_sheet, arguments.json]
    protect_outputs(arguments, files, inputs=[options.hierarchy, *list_data_inputs(overrides)])
    dataset = load_dataset(options)
    load_hierarchy(dataset.hierarchy, dataset.labels)
    if arguments.json:
        write_json(arguments.json, dataset.build_summary())
    if arguments.contact_sheet:
        save_contact_sheet(dataset, arguments.contact_sheet)
    print(format_counts(dataset.build_summary()))
    if not (dataset.synthetic or options.has_features):
        print(describe_cache())
