"""Reads a feature vector and scalar columns for each example from an npz or Parquet file."""

import collections
import dataclasses
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow.parquet import ParquetFile

from sevjax.data.columns import validate_unique_ids
from sevjax.data.filesystem import require_file, resolve_data_path
from sevjax.data.options import DataOptions
from sevjax.data.records import Records
from sevjax.data.sources.table import build_table_records
from sevjax.errors import InputError, suggest_closest_match
from sevjax.files.validation import open_npz, validate_features, validate_shape, validate_size
from sevjax.tables.aliases import RECORD_ID_COLUMNS
from sevjax.tables.io import UNNAMED_PREFIX, find_column, read_table, to_strings
from sevjax.tables.table import Table

FEATURE_SUFFIXES = (".npz", ".parquet", ".pq")
_FEATURE_KEYS = ("features", "embeddings", "embedding", "feature", "x")
_TRUTH_KEYS = ("truth", "targets", "y", "labels")
_LABEL_NAME_KEYS = ("label_names", "classes", "labels")


class FeatureFile(NamedTuple):
    """The N examples of a feature file.

    Attributes:
      values: float32 [N, C].
      frame: The other columns as text, in the format of `read_table`.
      label_columns: The columns of `frame` that hold an npz file's truth array.
      unread_arrays: The names of an npz file's remaining arrays.
    """

    values: np.ndarray
    frame: pd.DataFrame
    label_columns: tuple[str, ...] = ()
    unread_arrays: tuple[str, ...] = ()

    @property
    def id_column(self) -> str | None:
        """The column with an id alias, or else a saved DataFrame index."""
        frame = self.frame.drop(columns=list(self.label_columns))
        index_columns = (name for name in frame if name.startswith(UNNAMED_PREFIX))
        return find_column(frame, *RECORD_ID_COLUMNS) or next(index_columns, None)

    @property
    def ids(self) -> pd.Series:
        """The values of `id_column`, or else the row indices."""
        if column := self.id_column:
            return self.frame[column]
        return pd.Series(np.arange(len(self.frame)), self.frame.index).astype("str")


def read(options: DataOptions, group_by: Sequence[str] = ()) -> Records:
    expected = "an npz or Parquet file of features and labels"
    patterns = (f"*{suffix}" for suffix in FEATURE_SUFFIXES)
    path = require_file(resolve_data_path(options, expected), expected, *patterns, depth=0)
    return build_feature_records(read_feature_file(path), options, group_by)


def build_feature_records(
    file: FeatureFile, options: DataOptions, group_by: Sequence[str]
) -> Records:
    """Returns the examples of `file`, with their features attached."""
    table = Table(frame=file.frame, is_text_file=True, id_column=file.id_column)
    if table.source.lower().endswith(".npz") and not (file.label_columns or options.labels):
        raise InputError(
            f"{table.source} has no array 'truth'. Add one of [examples, labels] binary values or "
            "of each example's class, or name the arrays that hold labels with data.labels."
        )
    if table.id_column:
        validate_unique_ids(file.frame, table.id_column, file.ids)
    if file.unread_arrays:
        table = table.add_notes(f"These arrays were not read: {', '.join(file.unread_arrays)}.")
    rows = pd.DataFrame({"id": file.ids, "row": np.arange(len(file.frame))})
    records = build_table_records(table, rows, options, group_by, file.label_columns)
    return dataclasses.replace(records, features=file.values, channels=file.values.shape[1])


def read_feature_file(path: Path) -> FeatureFile:
    """Reads the npz or Parquet file at `path`."""
    if not path.is_file():
        siblings = [entry.name for entry in path.parent.glob("*")]
        raise InputError(f"{path} is not a file.{suggest_closest_match(path.name, siblings)}")
    if path.suffix.lower() not in FEATURE_SUFFIXES:
        raise InputError(f"{path} is not a feature file. Its name must end in .npz or .parquet.")
    validate_size(path, path.stat().st_size)
    if path.suffix.lower() != ".npz":
        return _read_parquet(path)
    with open_npz(path) as file:
        arrays = {key: np.asarray(file[key]) for key in file}
    return parse_feature_arrays(arrays, str(path))


def parse_feature_arrays(arrays: Mapping[str, np.ndarray], source: str) -> FeatureFile:
    """Parses the `arrays` of an npz file, which error messages name as `source`."""
    remaining = {key.casefold(): array for key, array in arrays.items()}
    key = next((name for name in _FEATURE_KEYS if name in remaining), None)
    if key is None:
        raise InputError(f"{source} has no array 'features'; it holds {', '.join(arrays)}.")
    values = validate_features(remaining.pop(key), f"{source}, array {key!r}")
    truth = _pop_truth(remaining, len(values), source)
    columns = {name: array for name, array in remaining.items() if array.shape == (len(values),)}
    for name in remaining.keys() - columns.keys():
        if name in ("ids", "id", "patients", "patient", "split", "splits"):
            raise InputError(
                f"{source}: {name!r} must hold one entry for each of the {len(values):,} rows."
            )
    if conflicts := truth.keys() & columns.keys():
        raise InputError(f"{source}: {min(conflicts)!r} is both a label and an array. Rename one.")
    texts = {name: _convert_to_text(array) for name, array in (columns | truth).items()}
    frame = pd.DataFrame(texts, range(len(values)))
    frame.attrs["source"] = source
    unread = tuple(sorted(remaining.keys() - columns.keys()))
    return FeatureFile(values=values, frame=frame, label_columns=(*truth,), unread_arrays=unread)


def _pop_truth(arrays: dict[str, np.ndarray], row_count: int, source: str) -> dict[str, np.ndarray]:
    """Removes the truth and the label names from `arrays`, and returns the truth by column."""
    key = next((name for name in _TRUTH_KEYS if name in arrays), None)
    if key is None or (key == "labels" and arrays[key].shape[:1] != (row_count,)):
        return {}
    truth = arrays.pop(key)
    if truth.ndim not in (1, 2) or len(truth) != row_count:
        raise InputError(f"{source}: {key!r} has shape {truth.shape}, for {row_count:,} rows.")
    names_key = next((name for name in _LABEL_NAME_KEYS if name in arrays), None)
    names = _convert_to_text(arrays.pop(names_key).ravel()).tolist() if names_key else None
    if truth.ndim == 1 and not (names and len(names) == 1):
        if names and truth.dtype.kind in "iu":
            if not -1 <= truth.min() <= truth.max() < len(names):
                raise InputError(
                    f"{source}: {key!r} must number its {len(names)} labels from 0, with -1 "
                    "for unknown."
                )
            truth = np.array([*names, "NA"])[truth]
        return {"label": truth}
    truth = truth.reshape(row_count, -1)
    names = names or list(map(str, range(truth.shape[1])))
    if len(set(names)) != len(names) or len(names) != truth.shape[1]:
        raise InputError(
            f"{source}: {key!r} has {truth.shape[1]} columns, but there are {len(set(names))} "
            "distinct names of labels. Name each column once, in order."
        )
    return dict(zip(names, truth.T, strict=True))


def _convert_to_text(array: np.ndarray) -> pd.Series:
    decoded = np.char.decode(array, "utf-8", "replace") if array.dtype.kind == "S" else array
    return to_strings(pd.Series(decoded)).str.strip()


def _read_parquet(path: Path) -> FeatureFile:
    try:
        with ParquetFile(path) as file:
            row_count = file.metadata.num_rows
            validate_shape(path, row_count, len(file.schema_arrow))
            groups = range(file.metadata.num_row_groups)
            row_groups = (file.metadata.row_group(group) for group in groups)
            chunks = (group.column(i) for group in row_groups for i in range(group.num_columns))
            validate_shape(path, sum(chunk.num_values for chunk in chunks), 1)
            names, values = _read_list_column(file, path) or _read_numbered_columns(file, path)
            has_other_columns = len(names) < len(file.schema_arrow)
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{path} cannot be read as Parquet: {error!s:.200}.") from None
    values = validate_features(values, f"{path}, in its features,")
    frame = read_table(path, skip=set(names)) if has_other_columns else pd.DataFrame()
    # `read_table` drops rows that are entirely blank, but such a row still has features.
    frame = frame.reindex(pd.RangeIndex(1, row_count + 1, name="row"), fill_value="")
    frame.attrs["source"] = str(path)
    return FeatureFile(values=values, frame=frame)


def _read_list_column(file: ParquetFile, path: Path) -> tuple[list[str], np.ndarray] | None:
    """Returns the name and the values of the column of numeric lists, if there is one."""
    fields = [field for field in file.schema_arrow if pa.types.is_nested(field.type)]
    element_types = {field.name: getattr(field.type, "value_type", None) for field in fields}
    list_columns = [name for name, dtype in element_types.items() if _is_numeric_type(dtype)]
    if not list_columns:
        return None
    candidates = [name for name in list_columns if name.casefold() in _FEATURE_KEYS] or list_columns
    if len(candidates) > 1:
        raise InputError(
            f"{path} has lists of numbers in {' and '.join(candidates)}. Name one 'features'."
        )
    vectors = file.read(candidates)[candidates[0]]
    lengths = pc.fill_null(pc.list_value_length(vectors), 0).to_numpy()
    if (differs := lengths != lengths[:1]).any():
        row = int(differs.argmax())
        raise InputError(
            f"{path}, row {row + 1}, column {candidates[0]!r} has {lengths[row]:,} numbers, and "
            f"the first row {lengths[0]:,}. Every example needs the same features."
        )
    width = lengths.max(initial=0)
    return candidates, pc.list_flatten(vectors).to_numpy().reshape(len(vectors), width)


def _read_numbered_columns(file: ParquetFile, path: Path) -> tuple[list[str], np.ndarray]:
    """Returns the names and the values of columns such as f0, f1 and f2, in numeric order."""
    series: dict[str, list[tuple[int, str]]] = collections.defaultdict(list)
    for field in file.schema_arrow:
        match = re.fullmatch(r"(\D*)(\d{1,9})", field.name)
        if match and _is_numeric_type(field.type):
            series[match[1]].append((int(match[2]), field.name))
    matches = {}
    for stem, numbered in series.items():
        names = [name for _, name in sorted(numbered)]
        values = np.stack([column.to_numpy() for column in file.read(names).columns], axis=1)
        # A series of only 1, 0 and -1 holds labels, not features.
        if len(names) > 1 and (values != np.sign(values))[~np.isnan(values)].any():
            matches[stem] = names, values
    if len(matches) != 1:
        listing = " and ".join(f"{names[0]} to {names[-1]}" for names, _ in matches.values())
        raise InputError(
            f"{path} needs a column 'features' whose values are lists of numbers, or one series of "
            f"numbered columns such as f0, f1, f2, but has {listing or 'none'}."
        )
    return next(iter(matches.values()))


def _is_numeric_type(dtype: pa.DataType | None) -> bool:
    return dtype is not None and (pa.types.is_floating(dtype) or pa.types.is_integer(dtype))
