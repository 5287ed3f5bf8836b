"""Report lookups, number formatting, and text tables for the terminal, Markdown and LaTeX."""

import collections
import itertools
import os
import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from sevjax.core.hierarchy import Hierarchy, compute_heights_and_depths
from sevjax.errors import InputError
from sevjax.files.storage import write_text
from sevjax.schemas.report import LabelOutcome, Report

TERMINAL_WIDTH = 100

_LATEX_PAGE_WIDTH, _LATEX_PAGE_ROWS = 85, 40
_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    # After the `\\` that ends a row, LaTeX would parse these as its options.
    | {character: f"{{{character}}}" for character in "[*"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
    | {"±": r"$\pm$", "σ": r"$\sigma$", "−": "$-$"}
)


class Table(NamedTuple):
    """Formatted values. The first `text_columns` columns hold names, and the rest numbers."""

    title: str = ""
    header: Sequence[str] = ()
    rows: Sequence[Sequence[str]] = ()
    text_columns: int = 1


def get_nested(mapping: Mapping[str, object], *keys: str) -> Any:
    """Returns `mapping[keys[0]][keys[1]]…`, or None if a key is missing."""
    value: Any = mapping
    for key in keys:
        value = value and value.get(key)
    return value


def get_interval(metrics: Mapping[str, object], *keys: str) -> Any:
    """Returns the confidence interval at `keys` in a report or a subgroup, or None."""
    return get_nested(metrics, "intervals", *keys)


def get_estimate(metrics: Mapping[str, object], *keys: str) -> tuple[Any, Any]:
    """Returns the value at `keys` and its confidence interval. Either may be None."""
    return get_nested(metrics, *keys), get_interval(metrics, *keys)


def get_rule_metrics(report: Mapping[str, Any]) -> Any:
    """Returns the metrics of the report's default decision rule."""
    return report["rules"][report["default_rule"]]


def rank_labels(report: Report) -> dict[str, LabelOutcome]:
    """Returns each label's metrics under the default rule, in descending order of severity."""
    per_label = get_rule_metrics(report)["per_label"]
    return dict(sorted(per_label.items(), key=lambda item: -item[1]["severity"]))


def format_number(
    value: float | None,
    interval: Sequence[float] | None = None,
    digits: int = 3,
    sign: str = "",
    notation: str = "f",
) -> str:
    """Formats `value [low, high]`. `sign` and `notation` are parts of a format specification."""
    if value is None:
        return "n/a"
    spec = f"{sign or 'z'}.{digits}{notation}"
    bounds = f" [{interval[0]:{spec}}, {interval[1]:{spec}}]" if interval else ""
    return f"{value:{spec}}{bounds}"


def format_rate(rate: float | None, interval: Sequence[float] | None = None, sign: str = "") -> str:
    return format_number(rate, interval, 1, sign, "%")


def format_table(table: Table) -> str:
    rows = [list(map(sanitize_text, row)) for row in (table.header, *table.rows)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = (
        "  ".join(
            value.ljust(width) if index < table.text_columns else value.rjust(width)
            for index, (value, width) in enumerate(zip(row, widths, strict=True))
        )
        for row in rows
    )
    return "\n  ".join([table.title, *map(str.rstrip, lines)])


def sanitize_text(text: str) -> str:
    """Replaces control characters, which a terminal would interpret, with spaces."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text)


def wrap_lines(lines: Sequence[str]) -> str:
    wrapper = textwrap.TextWrapper(TERMINAL_WIDTH, break_long_words=False, break_on_hyphens=False)
    return "\n".join(wrapper.fill(sanitize_text(line)) for line in lines)


def split_columns(table: Table, max_width: int = TERMINAL_WIDTH + 10) -> list[Table]:
    """Splits `table` into parts of about `max_width` characters that repeat its text columns."""
    widths = [2 + max(map(len, column)) for column in zip(table.header, *table.rows, strict=True)]
    column_groups, remaining_width = list[list[int]](), 0
    for index in range(table.text_columns, len(widths)):
        if widths[index] > remaining_width:
            column_groups.append(list(range(table.text_columns)))
            remaining_width = max_width - sum(widths[: table.text_columns])
        column_groups[-1].append(index)
        remaining_width -= widths[index]
    parts: list[Table] = []
    for columns in column_groups:
        header, *rows = ([row[index] for index in columns] for row in (table.header, *table.rows))
        title = f"{table.title}, continued" if parts else table.title
        parts.append(table._replace(title=title, header=header, rows=rows))
    return parts or [table]


def validate_table_suffix(path: str | os.PathLike[str]) -> str:
    """Returns the lowercase suffix of `path`, or raises `InputError` if it is unsupported."""
    if (suffix := Path(path).suffix.lower()) not in (".md", ".csv", ".tex"):
        raise InputError(f"{path}: the table's `path` (--table) must end in .md, .csv or .tex.")
    return suffix


def write_text_tables(
    path: str | os.PathLike[str],
    notices: Sequence[str],
    tables: Sequence[Table],
    footnotes: Sequence[str] = (),
    fit_to_page: bool = False,
) -> None:
    """Writes Markdown or LaTeX, by the suffix. `fit_to_page` splits large LaTeX tables."""
    tables = [table for table in tables if table.rows]
    escape, render = _escape_latex, _render_latex
    if validate_table_suffix(path) == ".md":
        escape, render = _escape_markdown, _render_markdown
    elif fit_to_page:
        tables = [
            part._replace(rows=rows)
            for table in tables
            for part in split_columns(table, _LATEX_PAGE_WIDTH)
            for rows in itertools.batched(part.rows, _LATEX_PAGE_ROWS)
        ]
    blocks = [*map(escape, notices), *map(render, tables), *map(escape, footnotes)]
    write_text(path, "\n\n".join(blocks) + "\n")


def _escape_markdown(text: str) -> str:
    # An underscore between two letters is not markup, and is common in label names.
    markup = r"[\\`*\[\]<>|&~$#!@]|:(?=\S)|(?<=www)\.|(?<![^\W_])_|_(?![^\W_])"
    return re.sub(markup, r"\\\g<0>", sanitize_text(text))


def _render_markdown(table: Table) -> str:
    header, text_count = list(map(_escape_markdown, table.header)), table.text_columns
    alignments = [":--" if index < text_count else "--:" for index in range(len(header))]
    rows = [[*map(_escape_markdown, row[:text_count]), *row[text_count:]] for row in table.rows]
    lines = (f"| {' | '.join(row)} |" for row in (header, alignments, *rows))
    return "\n".join([f"**{_escape_markdown(table.title)}**", "", *lines])


def _escape_latex(text: str) -> str:
    return sanitize_text(text).translate(_LATEX_ESCAPES)


def _render_latex(table: Table) -> str:
    rows = table.header, *table.rows
    header, *body = (" & ".join(map(_escape_latex, row)) + r" \\" for row in rows)
    columns = ("l" * table.text_columns).ljust(len(table.header), "r")
    lines = [r"\begin{table}", r"\centering\small", rf"\caption{{{_escape_latex(table.title)}}}"]
    lines += [rf"\begin{{tabular}}{{{columns}}}", r"\hline", header, r"\hline", *body, r"\hline"]
    return "\n".join([*lines, r"\end{tabular}", r"\end{table}"])


def format_tree(hierarchy: Hierarchy, ascii_only: bool = False) -> str:
    """Formats the labels and their ancestors in file order. Internal nodes show their heights."""
    heights, _ = compute_heights_and_depths(dict(hierarchy.edges))
    nodes, labels = set(hierarchy.nodes), set(hierarchy.labels)
    children = collections.defaultdict(list)
    for name, parent in hierarchy.edges:
        if name in nodes:
            children[parent].append(name)

    def format_subtree(name: str, branch: str = "", indent: str = "") -> Iterator[str]:
        role = "a label, " if name in labels else ""
        annotation = f"  ({role}height {heights[name]})" if heights[name] else ""
        yield branch + sanitize_text(name or "root") + annotation
        for child in children.get(name, ()):
            is_last = child == children[name][-1]
            connector, padding = ("└── ", "    ") if is_last else ("├── ", "│   ")
            yield from format_subtree(child, indent + connector, indent + padding)

    text = "\n".join(format_subtree(hierarchy.root))
    return text.translate(str.maketrans("└├│─", "`||-")) if ascii_only else text
