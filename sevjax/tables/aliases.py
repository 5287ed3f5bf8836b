"""The registry of column aliases, and the rules that select a table's class column.

Each tuple lists its aliases in order of priority. They match regardless of case and spacing.
"""

import re
from collections.abc import Collection

import numpy as np
import pandas as pd

from sevjax.errors import InputError
from sevjax.files.names import normalize_class_value, normalize_name
from sevjax.tables.io import find_column, to_strings
from sevjax.tables.label_values import has_binary_labels, split_label_names

ID_COLUMNS = (
    *("image index", "image id", "dicom id", "sop instance uid", "path", "image path", "file path"),
    *("file name", "file", "image name", "image", "id", "ids", "sample id", "example id"),
    *("case id", "study id", "study instance uid", "study", "uid", "sample", "case", "name"),
    *("id code", "row id"),
)
PATH_COLUMNS = (
    *("path", "image path", "file path", "file name", "file", "image", "image file"),
    *("image name", "image index", "img", "image id", "id", "name", "id code"),
)
RECORD_ID_COLUMNS = (
    *("id", "ids", "example id", "record id", "ecg id", "image id", "path", "file", "name"),
)
SPLIT_COLUMNS = ("split", "splits", "set", "subset", "partition", "data split")
PREDICTION_COLUMNS = (
    *("prediction", "predicted", "pred", "y pred", "predicted label", "predicted class"),
    *("predicted grade", "pred label", "pred class", "predictions", "answer", "decision"),
)
LIST_COLUMNS = ("labels", "finding labels", "findings", "classes", "tags")
CLASS_COLUMNS = *LIST_COLUMNS, "label", "class", "diagnosis", "dx", "category", "target", "finding"
TRUTH_COLUMNS = ("truth", "true label", "true class", "y true", "ground truth", "true grade")
# These may be metadata, so they rank below `CLASS_COLUMNS`.
GRADE_COLUMNS = (
    *("class name", "finding label", "pathology", "level", "grade", "stage", "severity"),
    *("choice", "choices"),
)
# These describe a column's role, so they are never the name of a finding.
GENERIC_CLASS_COLUMNS = (
    *(*CLASS_COLUMNS, *TRUTH_COLUMNS, "class name", "y", "grade", "level", "choice", "choices"),
)
READER_PATTERN = (
    r"(rad|radiologist|reader|rater|annotator|grader|label+er|observer|reviewer|expert|doctor"
    r"|pathologist)"
)
READER_COLUMN = re.compile(rf"{READER_PATTERN}(id|name)?")
# Annotation tools, such as Label Studio, export these beside the labels.
AUDIT_COLUMN = re.compile(r"annotationid|leadtime|(created|updated|completed)(at|by)|agreement")
SAMPLE_ROW_COUNT = 300


def matches_alias(column: str, aliases: Collection[str]) -> bool:
    return normalize_name(column) in map(normalize_name, aliases)


def list_annotation_columns(frame: pd.DataFrame) -> set[str]:
    """Returns the columns that record who annotated a row and when, which never hold labels."""
    keys = {column: normalize_name(column) for column in frame}
    is_export = not {"annotationid", "leadtime", "choice", "choices"}.isdisjoint(keys.values())

    def holds_reader_ids(column: str) -> bool:
        # A column such as `radiologist` may instead hold that reader's labels.
        values = to_strings(frame[column])
        is_numbering = has_binary_labels(values) and values.str.fullmatch(r"[1-9]\d*(\.0)?|").all()
        return is_export or keys[column].endswith(("id", "name")) or bool(is_numbering)

    readers = filter(
        holds_reader_ids, (name for name in keys if READER_COLUMN.fullmatch(keys[name]))
    )
    return {*readers, *(name for name, key in keys.items() if AUDIT_COLUMN.fullmatch(key))}


def list_class_columns(frame: pd.DataFrame) -> list[str]:
    """Returns the non-empty columns whose names suggest class labels, in order of priority."""
    # Beside `x`, `y` is a coordinate.
    aliases = *CLASS_COLUMNS, *GRADE_COLUMNS, *TRUTH_COLUMNS, *["y"] * (not find_column(frame, "x"))
    columns = filter(None, (find_column(frame, alias) for alias in aliases))
    return [column for column in columns if (to_strings(frame[column]).str.strip() != "").any()]


def select_class_column(frame: pd.DataFrame, label_keys: Collection[str] = ()) -> str | None:
    """Returns the column that holds the class labels, or None if no column has such a name.

    Among several candidates, those that contain the known `label_keys` take precedence, then
    `label` and `labels`, then the other `CLASS_COLUMNS`, then binary `TRUTH_COLUMNS`.

    Raises:
      InputError: Two candidates of equal precedence assign the rows to different classes.
    """
    columns = list_class_columns(frame)

    def filter_columns(*aliases: str) -> list[str]:
        return [column for column in columns if matches_alias(column, aliases)]

    if len(columns) > 1:
        generic = filter_columns(*GENERIC_CLASS_COLUMNS)
        columns = [name for name in generic if contains_labels(frame[name], label_keys)] or columns
    if filter_columns("labels", "finding labels"):
        columns = filter_columns("labels", "finding labels", "label")
    elif filter_columns("label"):
        columns = filter_columns("label", *LIST_COLUMNS)
    elif filter_columns(*CLASS_COLUMNS):
        columns = filter_columns(*CLASS_COLUMNS, *TRUTH_COLUMNS)
    elif any(has_binary_labels(frame[name]) for name in filter_columns(*TRUTH_COLUMNS)):
        columns = filter_columns(*TRUTH_COLUMNS)
    for other in columns[1:]:
        # Columns that correspond one to one, such as class names and class indices, agree.
        first_codes, other_codes = (pd.factorize(frame[name])[0] for name in (columns[0], other))
        if not np.array_equal(first_codes, other_codes):
            raise InputError(
                f"{frame.attrs['source']}: both {columns[0]!r} and {other!r} may be the class "
                "column. Remove or rename the one that is not or, in training, set data.labels."
            )
    return columns[0] if columns else None


def contains_labels(values: pd.Series, label_keys: Collection[str]) -> bool:
    """Returns whether over a fifth of the leading `values` name one of `label_keys`."""
    sample = to_strings(values.iloc[:SAMPLE_ROW_COUNT])
    rows = (split_label_names(text, label_keys) for text in sample)
    matches = [any(normalize_class_value(name) in label_keys for name in names) for names in rows]
    return bool(np.mean(matches) > 0.2)
