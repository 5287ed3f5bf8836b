"""Print a label hierarchy."""

import argparse
import sys

from sevjax.cli._arguments import HIERARCHY_HELP
from sevjax.files.names import parse_name_list


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("hierarchy", metavar="NAME|FILE", help=HIERARCHY_HELP)
    labels_help = "show only these labels and their ancestors"
    parser.add_argument("--labels", type=parse_name_list, metavar="A,B,...", help=labels_help)


def run(arguments: argparse.Namespace) -> None:
    from sevjax.reporting.formatting import format_tree
    from sevjax.tables.hierarchies import load_hierarchy

    hierarchy = load_hierarchy(arguments.hierarchy, arguments.labels)
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    print(format_tree(hierarchy, ascii_only=not encoding.lower().startswith("utf")))
