"""An immutable table, loaded from a file, pandas object or array, and its read options."""

import dataclasses
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from sevjax.core.hierarchy import Hierarchy
from sevjax.errors import InputError, validate_choice
from sevjax.files import names
from sevjax.files.validation import validate_shape
from sevjax.schemas.examples import MULTI_LABEL, SINGLE_LABEL
from sevjax.tables.array_files import read_npy, read_npz
from sevjax.tables.io import UNNAMED_PREFIX, find_column, read_table, to_strings

BLANK_CHOICES = ("negative", "unknown")
PREDICTIONS, TRUTH = "predictions", "truth"


@dataclasses.dataclass(frozen=True)
class ReadOptions:
    """Options for reading predictions and labels. `sevjax.score` documents the fields."""

    labels: Sequence[str] | None = None
    task: str | None = None
    logits: bool = False
    blank: str | None = None
    id_column: str | None = None
    patient_column: str | None = None
    patient_pattern: str | None = None
    subset: bool = False
    rename: Mapping[str, str] = dataclasses.field(default_factory=dict)
    votes: str = names.VOTE_RULES[0]
    split_ids: bool | None = None
    trust_nodes: bool = False
    node_tree: Hierarchy | None = None
    group_by: str | Sequence[str] = ()
    unit: str | None = None
    study_column: str | None = None
    normal_labels: str | Sequence[str] | None = None

    def __post_init__(self) -> None:
        validate_choice("task", self.task or MULTI_LABEL, (MULTI_LABEL, SINGLE_LABEL))
        validate_choice("blank", self.blank or "unknown", BLANK_CHOICES)
        validate_choice("votes", self.votes, names.VOTE_RULES)
        validate_choice("unit", self.unit or names.IMAGE, names.UNITS)
        names.validate_regex("The patient pattern", self.patient_pattern or "")
        if self.study_column and self.unit != names.STUDY:
            raise InputError(
                "`study_column` (--study-column) requires unit='study' (--unit study)."
            )

    @property
    def excluded_keys(self) -> set[str]:
        """The keys of the class names that `rename` maps to the empty string."""
        return {names.normalize_class_value(old) for old, new in self.rename.items() if not new}


@dataclasses.dataclass(frozen=True)
class Table:
    """A table and what has been inferred about it. Every transformation returns a new instance.

    Attributes:
      frame: The values, never modified in place. `attrs["source"]` names the table in messages.
      is_text_file: Whether it was read from a table file, whose row order carries no meaning.
      has_header: False for a plain array, whose columns are named by their indices.
      id_column: The column of example ids, if any.
      has_unique_ids: True once the ids are known to be unique, which is slow to check.
      notes: Descriptions of how the table was interpreted, for the report.
    """

    frame: pd.DataFrame
    is_text_file: bool = False
    has_header: bool = True
    id_column: str | None = None
    has_unique_ids: bool = False
    notes: tuple[str, ...] = ()

    @property
    def source(self) -> str:
        return self.frame.attrs["source"]

    def get_text(self, column: str) -> pd.Series:
        values = self.frame[column]
        is_stripped = self.is_text_file and isinstance(values.dtype, pd.StringDtype)
        return values if is_stripped else to_strings(values).str.strip()

    def find_column(self, aliases: Sequence[str], label_keys: Collection[str] = ()) -> str | None:
        """Returns the column named by the first of `aliases` that is not among `label_keys`."""
        usable = (alias for alias in aliases if names.normalize_label(alias) not in label_keys)
        return find_column(self.frame, *usable)

    def list_named_columns(self) -> list[str]:
        """Returns the columns that have a header, except `id_column`."""
        columns = (name for name in self.frame if not name.startswith(UNNAMED_PREFIX))
        return [name for name in columns if name != self.id_column]

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def add_notes(self, *notes: str) -> Self:
        return self.replace(notes=(*self.notes, *notes))

    def assign_columns(self, columns: Mapping[str, Any]) -> Self:
        return self.replace(frame=self.frame.assign(**columns))

    def drop_columns(self, *columns: str) -> Self:
        return self.replace(frame=self.frame.drop(columns=list(columns)))

    def rename_column(self, old: str, new: str) -> Self:
        """Renames the column `old`, and drops any other column that is named `new`."""
        key, others = names.normalize_label(new), (name for name in self.frame if name != old)
        duplicates = [name for name in others if names.normalize_label(name) == key]
        frame = self.frame.drop(columns=duplicates).rename(columns={old: new})
        original_names = frame.attrs.get("written", {})
        frame.attrs["written"] = original_names | {new: original_names.get(old, old)}
        return self.replace(frame=frame)

    def assign_header(self, labels: Sequence[Any]) -> Self:
        """Names the columns of a plain array after `labels`."""
        columns, header = [name for name in self.frame if name.isdigit()], _format_header(labels)
        if len(header) != len(columns) or len(set(header)) < len(header):
            raise InputError(
                f"{self.source} has {len(columns)} columns, but there are {len(set(header))} "
                "distinct label names. Name each column once, in order."
            )
        frame = self.frame.rename(columns=dict(zip(columns, header, strict=True)))
        return self.replace(frame=frame, has_header=True)


def load_table(content: Any, role: str, name: str) -> Table:
    """Loads a path, pandas object or array whose `role` is `PREDICTIONS` or `TRUTH`.

    `name` identifies the table in messages unless `content` is a path.
    """
    if isinstance(content, str | os.PathLike):
        path = Path(content).expanduser()
        if path.suffix.lower() == ".npy":
            table = _wrap_array(to_numpy(read_npy(path)), str(path), role)
        elif path.suffix.lower() == ".npz":
            table = _load_npz(path, role)
        else:
            table = Table(read_table(path), is_text_file=True)
        name = str(path)
    elif isinstance(content, pd.DataFrame | pd.Series):
        frame = content.to_frame(content.name or "label") if content.ndim == 1 else content
        validate_shape(name, *frame.shape)
        frame = frame.set_axis(_format_header(frame.columns), axis=1)
        if frame.columns.has_duplicates:
            duplicate = frame.columns[frame.columns.duplicated()][0]
            raise InputError(f"{name} has two columns named {duplicate!r}. Keep one of them.")
        index_names = enumerate(frame.index.names)
        levels = [str(level or f"{UNNAMED_PREFIX}index {index}") for index, level in index_names]
        table = Table(frame.reset_index(names=levels, drop=bool(set(levels) & set(frame.columns))))
    elif _is_nested_name_list(content):
        table = Table(pd.DataFrame({"label": [repr(list(map(str, row))) for row in content]}))
    else:
        table = _wrap_array(to_numpy(content), name, role)
    table.frame.attrs = {"source": name}
    if not len(table.frame):
        raise InputError(f"{name} has no rows to score.")
    return table


def _format_header(labels: Iterable[Any]) -> list[str]:
    return [str(name).strip() or f"{UNNAMED_PREFIX}{index}" for index, name in enumerate(labels)]


def _is_nested_name_list(content: Any) -> bool:
    """Returns whether `content` is a ragged list such as [["Mass", "Nodule"], []]."""
    return isinstance(content, list | tuple) and all(
        isinstance(row, list | tuple | set) and all(isinstance(name, str) for name in row)
        for row in content
    )


def to_numpy(content: Any) -> np.ndarray:
    """Converts any array to NumPy, including torch tensors with gradients or in bfloat16."""
    if hasattr(content, "detach"):
        content = content.detach().cpu()
        is_low_precision = content.is_floating_point() and content.element_size() < 4
        content = (content.float() if is_low_precision else content).numpy()
    array = np.asarray(content)
    if array.dtype.names:
        raise InputError("A structured array is not supported. Pass a DataFrame or a plain array.")
    if array.dtype.kind == "S":
        return np.char.decode(array, "utf-8")
    return array.astype(np.float32) if array.dtype.kind == "V" else array


def _wrap_array(array: np.ndarray, name: str, role: str) -> Table:
    if array.ndim not in (1, 2):
        raise InputError(f"{name} has shape {array.shape}; it must be [examples, labels].")
    if array.ndim == 1 and role == TRUTH:
        return Table(pd.DataFrame({"label": array}))
    matrix = array[:, None] if array.ndim == 1 else array
    validate_shape(name, *matrix.shape)
    return Table(pd.DataFrame(matrix, copy=False).rename(columns=str), has_header=False)


def _load_npz(path: Path, role: str) -> Table:
    arrays = {key: to_numpy(array) for key, array in read_npz(path, role == TRUTH).items()}
    table = _wrap_array(arrays["values"], str(path), role)
    table.frame.attrs["source"] = str(path)
    if "labels" in arrays and not table.has_header:
        table = table.assign_header(arrays["labels"].ravel().tolist())
    for key in arrays.keys() & {"ids", "patients"}:
        if arrays[key].shape != (len(table.frame),):
            raise InputError(f"{path}: {key!r} must hold one entry for each of the rows.")
        table = table.assign_columns({key: arrays[key]})
    return table
