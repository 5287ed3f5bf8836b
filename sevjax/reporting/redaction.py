"""Redacts example ids and file paths from a report, so that its page and tables can be shared."""

import re
from typing import Any, cast

from sevjax.schemas.report import Report

REDACTED = "[hidden]"
_SUFFIX = (
    r"\.(?:png|jpe?g|jfif|jp2|tiff?|bmp|webp|gif|dcm|dicom|nii|csv|tsv|txt|json|xlsx?|parquet|npz"
    r"|gz|zip|safetensors|py)\b"
)
_ROOT = r"(?<![^\s(\[=`'\"])(?:~?/|\.\.?[/\\]|\\\\|[a-z]:[/\\]|(?:gs|s3|file)://)(?=\S)"
_NAME_CHAR = r"[^\s`'\"(]"
# The label files of public datasets, which notices mention and which identify no one.
_PUBLIC_TABLE = r"(?:train|valid|test_labels|mimic-cxr-[\w.-]+)\.csv"
_PATH = re.compile(
    # Matches a quoted path, a file name that begins a note, a rooted path (whose directories may
    # contain spaces), or any other file name.
    rf"(['\"`])[^'\"`]*{_SUFFIX}\1"
    rf"|^[^,;:]*?{_SUFFIX}(?= has )"
    rf"|{_ROOT}(?:[^,;:'\"`]*?{_SUFFIX}|(?:[^,;:.'\"`]*[/\\])?{_NAME_CHAR}*[^\s`'\"().,;:])"
    rf"|(?<!\S)(?!https?:|{_PUBLIC_TABLE}){_NAME_CHAR}+{_SUFFIX}",
    re.IGNORECASE,
)
# The other sections of a report contain only numbers and the names of labels and subgroups.
_FREE_TEXT_KEYS = "notes", "data", "model", "pretrained", "inference", "settings", "environment"


def redact_report(report: Report) -> Report:
    """Returns `report` with its worst cases numbered, and no path or file name in any text.

    Example:
      >>> redact_report({"worst_cases": [{"id": "Doe/1.png"}], "notes": ["See /data/Doe/a.csv."]})
      {'worst_cases': [{'id': 'case 1'}], 'notes': ['See [hidden].']}
    """
    cases = report["worst_cases"]
    numbered = [case | {"id": f"case {number}"} for number, case in enumerate(cases, 1)]
    sections = {key: value for key, value in report.items() if key in _FREE_TEXT_KEYS}
    sections = _redact_value(sections, [repr(case["id"]) for case in cases])
    return cast(Report, {**report, "worst_cases": numbered, **sections})


def _redact_value(value: Any, quoted_ids: list[str]) -> Any:
    if isinstance(value, dict):
        return {key: _redact_value(item, quoted_ids) for key, item in value.items()}
    if isinstance(value, list):
        return [_redact_value(item, quoted_ids) for item in value]
    if not isinstance(value, str):
        return value
    for quoted_id in quoted_ids:
        value = value.replace(quoted_id, REDACTED)
    return _PATH.sub(REDACTED, value)
