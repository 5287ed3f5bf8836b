"""Parses the columns that data set tables share: ids, findings, splits, sex, age and view."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from sevjax.errors import InputError, suggest_closest_match
from sevjax.files import names
from sevjax.tables.io import find_column, read_table, reject_values
from sevjax.tables.label_values import LabelNameColumn
from sevjax.tables.labeled_table import MISSING_TARGET, normalize_integer_ids, read_binary_column
from sevjax.tables.table import Table

SPLIT_ALIASES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "validate", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def read_nonempty_table(path: Path) -> pd.DataFrame:
    """Reads the table at `path`, and raises `InputError` if it has only a header."""
    frame = read_table(path)
    if frame.empty:
        raise InputError(f"{path} has no rows below its header. It needs one for each image.")
    return frame


def validate_unique_ids(frame: pd.DataFrame, column: str, keys: pd.Series) -> None:
    """Raises `InputError` if `column` has a blank, or its normalized `keys` have a duplicate."""
    reject_values(frame, column, frame[column] == "", "is not an id. Fill it in or drop the row.")
    if (is_duplicate := keys.duplicated()).any():
        first_row = frame.index[int((keys == keys[is_duplicate].iloc[0]).argmax())]
        problem = f"is also on {frame.index.name} {first_row}. Keep one row for it."
        reject_values(frame, column, is_duplicate, problem)


def read_integer_ids(frame: pd.DataFrame, column: str) -> pd.Series:
    """Returns integer ids as text, without leading zeros or a trailing `.0`."""
    ids = normalize_integer_ids(frame[column])
    reject_values(frame, column, ~ids.str.fullmatch(r"\d+"), "is not a whole number. Correct it.")
    return ids


def read_choices(frame: pd.DataFrame, column: str, choices: Mapping[str, str]) -> pd.Series:
    """Maps `column` through `choices`, ignoring case, spaces and underscores."""
    lookup = {names.normalize_name(name): value for name, value in choices.items()}
    texts = frame[column]
    values = texts.map({text: lookup.get(names.normalize_name(text)) for text in texts.unique()})
    allowed = ", ".join(dict.fromkeys(choices.values()))
    reject_values(frame, column, values.isna(), f"is none of {allowed}. Use one of them.")
    return values


def read_findings(
    frame: pd.DataFrame, column: str, labels: Sequence[str], negative_names: Sequence[str]
) -> np.ndarray:
    """Returns float32 [N, L] for values such as `Mass|Nodule`. `negative_names` set no label."""
    label_indices = {names.normalize_class_value(label): i for i, label in enumerate(labels)}
    values = LabelNameColumn.from_column(frame, column, label_indices)
    allowed_keys = {*label_indices, *map(names.normalize_class_value, negative_names)}
    problem = f"is not made of the labels {', '.join([*labels, *negative_names])}, joined by |."
    if "" not in allowed_keys:
        values.reject_values(lambda text, _: not text, problem)
    for name in values.count_labels():
        if names.normalize_class_value(name) not in allowed_keys:
            raise values.build_label_error(name, problem + suggest_closest_match(name, labels))
    return to_float_targets(values.to_binary_labels(label_indices, len(labels), 0, MISSING_TARGET))


def read_binary_targets(frame: pd.DataFrame, columns: Sequence[str], blank: str) -> np.ndarray:
    """Returns the binary `columns` as float32 [N, L]. `blank` is as in `data.blank`."""
    table = Table(frame, is_text_file=True)
    targets = [read_binary_column(table, name, blank, for_training=True) for name in columns]
    return to_float_targets(np.stack(targets, axis=1))


def to_float_targets(targets: np.ndarray) -> np.ndarray:
    """Returns `targets` as C-contiguous float32, with NaN for `MISSING_TARGET`."""
    return np.where(targets == MISSING_TARGET, np.float32("nan"), targets).astype("f4", order="C")


def read_metadata(frame: pd.DataFrame) -> dict[str, pd.Series]:
    """Parses sex (F or M), age (years) and view where present. Invalid values become missing."""
    parsers = {"sex": names.parse_sex, "age": names.parse_age, "view": names.parse_view}
    metadata = {}
    for key, aliases in names.METADATA_NAMES.items():
        if column := find_column(frame, *aliases):
            values = {text: parsers[key](text) for text in frame[column].unique()}
            metadata[key] = frame[column].map(values).astype(float if key == "age" else "str")
    return metadata
