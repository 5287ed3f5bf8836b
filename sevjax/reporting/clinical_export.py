"""Exports a report's clinical tables for a paper, as Markdown, LaTeX or CSV."""

import os
from typing import Any

from sevjax.reporting import clinical_tables, external, formatting, page_tables, summary
from sevjax.reporting.formatting import get_estimate, get_nested, write_text_tables
from sevjax.reporting.redaction import redact_report
from sevjax.schemas.report import Report


def write_clinical_tables(path: str | os.PathLike[str], report: Report) -> None:
    """Writes every table as Markdown or LaTeX, or one row per label as CSV, without example ids.

    Args:
      path: The output file. Its suffix, .md, .tex or .csv, selects the format.
      report: The result of `sevjax.score`, or a run's report.
    """
    report = redact_report(report)
    notice = get_nested(report, "data", "notice")
    if formatting.validate_table_suffix(path) == ".csv":
        import pandas as pd  # Deferred, since the other formats do not need it.

        from sevjax.tables.io import write_table

        notice_column = {"notice": notice} if notice else {}
        rows = [_flatten_label(report, label) | notice_column for label in report["labels"]]
        write_table(path, pd.DataFrame(rows), private=False)
        return
    tables = [
        clinical_tables.build_cohort_table(report),
        clinical_tables.build_exclusion_table(report),
        *(external.build_external_tables(report) if "external" in report else ()),
        clinical_tables.build_diagnostic_table(report),
        clinical_tables.build_confusion_matrix(report),
        clinical_tables.build_net_benefit_table(report),
        *clinical_tables.build_subgroup_tables(report, list(report["groups"])),
        page_tables.build_settings_table(report),
    ]
    notices = [notice] if notice else []
    write_text_tables(path, notices, tables, summary.list_footnotes(report), fit_to_page=True)


def _flatten_label(report: Report, label: str) -> dict[str, Any]:
    """Returns one CSV row at full precision. Interval bounds are in `*_low` and `*_high`."""
    row: dict[str, Any] = {"label": label, **clinical_tables.count_outcomes(report, label)}

    def add_estimate(name: str, value: float | None, interval: list[float] | None) -> None:
        row[name] = value
        if "intervals" in report:
            row[f"{name}_low"], row[f"{name}_high"] = interval or (None, None)

    for key in report["clinical"][label]:
        add_estimate(key, *get_estimate(report, "clinical", label, key))
    for column, groups in report["groups"].items():
        for name, group in groups.items():
            add_estimate(f"sensitivity:{column}={name}", *get_estimate(group, "sensitivity", label))
        if column in report.get("gaps", {}):
            disparity = get_nested(report, "gaps", column, "sensitivity", label) or {}
            add_estimate(f"gap:{column}", disparity.get("difference"), disparity.get("interval"))
            row |= {f"gap:{column}_{key}": disparity.get(key) for key in ("higher", "lower")}
    return row
