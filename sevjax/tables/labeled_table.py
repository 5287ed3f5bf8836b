"""The single reader of labels and patient ids, used by training, scoring and `sevjax.laplace`.

A caller first infers a `LabelLayout`, from the table alone or against a model's predictions.
`read_labeled_table` then applies it.
"""

import dataclasses
import re
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import pandas as pd

from sevjax.core.hierarchy import Edge
from sevjax.errors import InputError
from sevjax.files.names import (
    METADATA_NAMES,
    PATIENT_NAMES,
    is_finding,
    normalize_class_value,
    normalize_label,
)
from sevjax.schemas.examples import MULTI_LABEL, SINGLE_LABEL
from sevjax.tables import aliases, class_names
from sevjax.tables.io import NA_VALUES, find_column, format_location, reject_values, to_strings
from sevjax.tables.label_values import (
    BINARY_LABEL_PATTERN,
    LabelNameColumn,
    has_binary_labels,
    has_class_numbers,
    parse_binary_labels,
    resolve_signed_targets,
)
from sevjax.tables.patient_ids import (
    NO_COLUMN,
    extract_ids,
    extract_ids_from_paths,
    is_placeholder_id,
)
from sevjax.tables.table import ReadOptions, Table

# Spaces, zero-width characters, and the quotes with which a spreadsheet stores a number as text.
_ID_PADDING = "[ \t\u00ad\u200b-\u200f\u202a-\u202e\u2060\ufeff'\"]|^="

MISSING_TARGET = -2


def normalize_integer_ids(ids: pd.Series) -> pd.Series:
    """Strips the leading zeros and the `.0` that spreadsheets remove from and add to integers."""
    return ids.str.normalize("NFKC").str.replace(r"^0*(\d+?)(?:[.,]0+)?$", r"\1", regex=True)


def compute_patient_keys(ids: pd.Series) -> pd.Series:
    """Returns the key that all spellings of an id share, by which two tables' patients compare.

    >>> compute_patient_keys(pd.Series(["'007", "P-12", "943 476", "1-11"])).tolist()
    ['7', 'p12', '943476', '1-11']
    """
    stripped = ids.str.normalize("NFKC").str.lower().str.replace(_ID_PADDING, "", regex=True)
    return normalize_integer_ids(stripped.str.replace("([a-z])[-_]", r"\1", regex=True))


def normalize_patient_ids(ids: pd.Series) -> pd.Series:
    """Returns each id as text in its patient's first spelling, or "" for a placeholder.

    The spelling is kept because data splits and bootstrap replicates depend on it.

    >>> normalize_patient_ids(pd.Series(["007", "P-1", 7.0, "N/A", "p1"])).tolist()
    ['007', 'P-1', '007', '', 'P-1']
    """
    codes, unique_ids = pd.factorize(to_strings(ids))
    spellings = pd.Series(unique_ids)
    spellings = spellings.groupby(compute_patient_keys(spellings), sort=False).transform("first")
    normalized = spellings.take(codes).set_axis(ids.index)
    return normalized.mask(is_placeholder_id(normalized), "")


def encode_patient_ids(ids: pd.Series) -> np.ndarray:
    """Returns int [N] patient indices by first appearance. Each placeholder id gets its own."""
    ids = normalize_patient_ids(ids)
    return pd.factorize(np.where(ids == "", -1 - np.arange(len(ids)), pd.factorize(ids)[0]))[0]


def _read_patient_ids(
    tables: Sequence[Table],
    ids: pd.Series,
    options: ReadOptions,
    label_keys: Collection[str],
    strict: bool,
) -> pd.Series | None:
    """Returns the normalized patient ids of paired `tables`, or None if they specify none.

    `options.patient_pattern` is searched in `options.patient_column`, or else in the example `ids`.
    Columns named in `label_keys` are skipped. With `strict`, a missing column or an unmatched
    pattern raises `InputError`.
    """
    requested, pattern = options.patient_column or "", options.patient_pattern
    if requested.lower() == NO_COLUMN or (pattern and not requested):
        if not pattern:
            return None
        table, values, patient_ids = tables[-1], ids, extract_ids_from_paths(ids, pattern)
    else:
        for table in tables:
            if column := table.find_column([requested] if requested else PATIENT_NAMES, label_keys):
                break
        else:
            if strict and requested:
                sources = " nor ".join(table.source for table in tables)
                raise InputError(f"Neither {sources} has a column {requested!r}.")
            return None
        values = table.get_text(column).set_axis(ids.index)
        patient_ids = extract_ids(values, pattern) if pattern else values
    if strict and pattern and (is_unmatched := patient_ids == "").any():
        raise InputError(
            f"{table.source}: `patient_pattern` (--patient-pattern) '{pattern}' finds no patient "
            f"in {values[is_unmatched].iloc[0]!r}, or in {is_unmatched.sum():,} of "
            f"{len(values):,} rows. It must match every row."
        )
    return normalize_patient_ids(patient_ids)


@dataclasses.dataclass(frozen=True, kw_only=True)
class LabelLayout:
    """The columns that hold a table's labels. With no columns, every target is missing.

    Attributes:
      label_names: The labels, in order. If empty, they are inferred from `class_column`.
      binary_columns: One column of 1, 0 and -1 for each of `label_names`.
      class_column: A column of class names or of lists of them, instead of `binary_columns`.
      edges: The hierarchy, whose node names are never metadata columns or misspelled labels.
      predicted_keys: The keys of all columns of the predictions, including unscored ones.
    """

    label_names: tuple[str, ...] = ()
    binary_columns: tuple[str, ...] = ()
    class_column: str | None = None
    edges: Sequence[Edge] = ()
    predicted_keys: Collection[str] = ()


@dataclasses.dataclass(frozen=True, kw_only=True)
class LabeledTable:
    """N examples and their L labels. `ids`, `patient_ids` and `metadata` share one index.

    Attributes:
      ids: The example ids.
      patient_ids: Normalized ids, "" where missing; None if no column or pattern specifies them.
      targets: Read-only int8 [N, L] of 1, 0, -1 (uncertain) and `MISSING_TARGET`.
      label_names: The names along the last axis of `targets`.
      task: `MULTI_LABEL` or `SINGLE_LABEL`.
      metadata: The columns `sex`, `age` and `view` as text, where present.
      notes: Descriptions of the class names that were excluded, for the report.
      excludes_classes: Whether each row names exactly one finding, and some were excluded.
    """

    ids: pd.Series
    patient_ids: pd.Series | None
    targets: np.ndarray
    label_names: tuple[str, ...]
    task: str
    metadata: pd.DataFrame
    notes: tuple[str, ...]
    excludes_classes: bool

    def to_truth(self, task: str | None = None) -> np.ndarray:
        """Returns int8 [N, L] of 1, 0 and -1. Single-label rows are one-hot or all -1."""
        if (task or self.task) == MULTI_LABEL:
            return np.maximum(self.targets, -1)
        is_positive = self.targets == 1
        return np.where(is_positive.any(axis=1, keepdims=True), is_positive, np.int8(-1))


def find_label_source_columns(table: Table, candidates: Sequence[str]) -> list[str]:
    """Returns the class column among `candidates`, or else those that are mostly 0 and 1."""
    candidates = [name for name in candidates if (table.get_text(name) != "").any()]
    annotation_columns = aliases.list_annotation_columns(table.frame)
    candidates = [name for name in candidates if name not in annotation_columns]
    frame = table.frame[candidates]
    binary_columns = []
    class_columns = aliases.list_class_columns(frame)
    if not any(aliases.matches_alias(name, aliases.CLASS_COLUMNS) for name in class_columns):
        binary_columns = [name for name in candidates if has_binary_labels(frame[name])]
    # `class_id` may index the classes that `class_name` names.
    is_class_id = list(map(normalize_class_value, binary_columns)) == ["classid"]
    if is_class_id and find_column(frame, *aliases.GRADE_COLUMNS):
        binary_columns = []
    if not binary_columns and (class_column := aliases.select_class_column(frame)):
        return [class_column]
    if not binary_columns and len(candidates) != 1:
        raise InputError(
            f"{table.source} has no column 'label' and no columns of 0 and 1; its header reads "
            f"{', '.join(table.frame.columns[:20])}. Name the label columns with data.labels."
        )
    return binary_columns or candidates


def infer_label_layout(table: Table, columns: Sequence[str]) -> LabelLayout:
    """Returns the layout of the label `columns`. A single column may be binary or hold classes."""
    values = table.frame[columns[0]]
    if len(columns) > 1:
        is_binary = True
    elif aliases.matches_alias(columns[0], aliases.CLASS_COLUMNS):
        # Under such a name, two distinct values are two classes, whether 0 and 1 or 1 and -1.
        keys = set(map(normalize_class_value, values.unique())) - set(NA_VALUES)
        is_binary = len(keys) == 3 and all(re.fullmatch(BINARY_LABEL_PATTERN, key) for key in keys)
    else:
        # A single integer above 1 is a typo, unless the column is named like a grade.
        min_count = 1 if aliases.matches_alias(columns[0], aliases.GRADE_COLUMNS) else 2
        is_binary = has_binary_labels(values) and not has_class_numbers(values, min_count)
    if is_binary:
        labels = tuple(map(class_names.normalize_label_text, columns))
        return LabelLayout(label_names=labels, binary_columns=tuple(columns))
    return LabelLayout(class_column=columns[0])


def read_labeled_table(
    table: Table,
    layout: LabelLayout,
    options: ReadOptions,
    *,
    ids: pd.Series | None = None,
    predictions: Table | None = None,
    for_training: bool = False,
) -> LabeledTable:
    """Reads the targets, patients and metadata of a table that has one row per example.

    Args:
      table: The labels.
      layout: The columns of `table` that hold them.
      options: Its `task`, `blank`, `subset`, `rename` and patient fields apply.
      ids: [N] example ids; by default the row indices.
      predictions: A table with the same rows, searched for patients and metadata after `table`.
      for_training: Applies the defaults that stored runs depend on. An empty value is negative in
        a list column and in a column without zeros. Lists or missing targets imply a multi-label
        task. Rows of unknown class are dropped, and missing patients are left to the caller.

    Returns:
      The examples, in the order of `table`.
    """
    ids = pd.Series(range(len(table.frame))).astype("str") if ids is None else ids
    labels, is_multi_label = layout.label_names, False
    notes, excludes_classes = tuple[str, ...](), False
    if not (column := layout.class_column):
        targets = np.full((len(ids), len(labels)), MISSING_TARGET, np.int8, order="F")
        for index, name in enumerate(layout.binary_columns):
            targets[:, index] = read_binary_column(table, name, options.blank, for_training)
        targets = resolve_signed_targets(targets, table.source, options.task)
        is_multi_label = for_training and bool((targets < 0).any())
    elif labels:
        values, label_indices = class_names.index_class_names(table, column, labels)
        targets = _encode_names(table, values, label_indices, len(labels), options.blank)
        if unmatched := class_names.find_unmatched_names(values, label_indices):
            notes = (_exclude_names(values, unmatched, targets, layout, options),)
            excludes_classes = not values.has_lists and all(map(is_finding, values.count_labels()))
    else:
        labels, is_multi_label = class_names.infer_class_names(table, column)
        indices = {normalize_class_value(label): index for index, label in enumerate(labels)}
        values = LabelNameColumn.from_column(table.frame, column, indices)
        if for_training and not is_multi_label:
            fix = "Fill it in or, if an example may have no label, name the column 'labels'."
            values.reject_values(lambda _, row: not row, f"is not a class. {fix}")
        blank = options.blank or ("negative" if for_training else None)
        targets = _encode_names(table, values, indices, len(labels), blank)
        if for_training and not is_multi_label:
            rows = np.flatnonzero((targets == 1).any(axis=1))
            table, ids = table.replace(frame=table.frame.take(rows)), ids.take(rows)
            targets, options = targets[rows], dataclasses.replace(options, task=SINGLE_LABEL)

    task = options.task
    if task is None:
        is_multi_label = is_multi_label or len(labels) == 1 or not _has_one_class(targets).all()
        task = MULTI_LABEL if is_multi_label else SINGLE_LABEL
    elif task == SINGLE_LABEL and not for_training:
        validate_single_label(table, targets)
    tables = [table] if predictions is None else [table, predictions]
    node_keys = {normalize_label(name) for name, _ in layout.edges}
    metadata: dict[str, pd.Series] = {}
    for key, column_names in METADATA_NAMES.items():
        for source in tables:
            if key not in metadata and (match := source.find_column(column_names, node_keys)):
                metadata[key] = source.get_text(match).set_axis(ids.index)
    targets.flags.writeable = False
    return LabeledTable(
        ids=ids,
        patient_ids=_read_patient_ids(tables, ids, options, node_keys, strict=not for_training),
        targets=targets,
        label_names=labels,
        task=task,
        metadata=pd.DataFrame(metadata),
        notes=notes,
        excludes_classes=excludes_classes,
    )


def validate_single_label(table: Table, targets: np.ndarray) -> None:
    """Raises `InputError` unless each row of `targets` has one of several classes or is unknown."""
    if not (is_valid := _has_one_class(targets)).all() or targets.shape[1] == 1:
        row = int(is_valid.argmin())
        raise InputError(
            f"{format_location(table.frame, row)} has {np.sum(targets[row] == 1)} of "
            f"{targets.shape[1]} labels; single-label truth has exactly one of several. Correct "
            "it, or pass task='multi-label' (--task multi-label)."
        )


def _has_one_class(targets: np.ndarray) -> np.ndarray:
    positive_counts = np.count_nonzero(targets == 1, axis=1)
    return (positive_counts == 1) | ((positive_counts == 0) & (targets < 0).any(axis=1))


def read_binary_column(
    table: Table, column: str, blank: str | None, for_training: bool
) -> np.ndarray:
    """Returns [N] targets. `read_labeled_table` documents `for_training`."""
    hint = "" if for_training else " Are the predictions and the truth swapped?"
    values = parse_binary_labels(table.frame, column, hint)
    if not (is_missing := np.isnan(values)).any():
        return values
    # Training distinguishes an explicit NA, which is always missing, from an empty value.
    is_blank = (table.get_text(column) == "").to_numpy() if for_training else is_missing
    if for_training and not blank and (values == 0).any():
        problem = "may mean negative or not recorded. Set data.blank to negative or unknown."
        reject_values(table.frame, column, is_blank, problem)
    values[is_missing] = MISSING_TARGET
    blank = blank or ("negative" if for_training else None)
    values[is_blank] = _resolve_blank(table, column, is_blank, blank)
    return values


def _encode_names(
    table: Table, values: LabelNameColumn, indices: Mapping[str, int], count: int, blank: str | None
) -> np.ndarray:
    blank_target = 0
    if "" in values.texts:
        is_blank = values.codes == values.texts.index("")
        blank_target = _resolve_blank(table, values.column, is_blank, blank)
    return values.to_binary_labels(indices, count, blank_target, MISSING_TARGET)


def _resolve_blank(table: Table, column: str, is_blank: np.ndarray, blank: str | None) -> int:
    if blank is None:
        raise InputError(
            f"{format_location(table.frame, int(is_blank.argmax()), column)} is blank, which may "
            "mean negative (as in CheXpert) or unknown. Set `blank` (--blank) to one of the two."
        )
    return 0 if blank == "negative" else MISSING_TARGET


def _exclude_names(
    values: LabelNameColumn,
    row_counts: Mapping[str, int],
    targets: np.ndarray,
    layout: LabelLayout,
    options: ReadOptions,
) -> str:
    """Checks that the names in `row_counts` may be excluded, and returns a note that lists them."""
    ranked = sorted(row_counts, key=lambda name: -row_counts[name])
    listing = ", ".join(f"{name[:60]} ({row_counts[name]:,})" for name in ranked[:2000])
    excluded_keys = options.excluded_keys.union(layout.predicted_keys if options.labels else ())
    if unmatched := [name for name in ranked if normalize_class_value(name) not in excluded_keys]:
        class_names.validate_excluded_names(
            values, unmatched, layout.label_names, targets, layout.edges, layout.predicted_keys
        )
        if not options.subset:
            raise values.build_label_error(
                unmatched[0],
                f"has no column in the predictions. These names have none: {listing}. If the model "
                "does not predict them, exclude them with `subset` (--subset); if one is another "
                "name for a label, map it with `rename` (--rename 'NAME=LABEL').",
            )
    return f"Names in the truth that are left out, and their rows: {listing}."
