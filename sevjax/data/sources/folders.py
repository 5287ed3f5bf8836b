"""Reads one directory per class, optionally under train, validation and test directories."""

import os
from pathlib import Path

import pandas as pd

from sevjax.data.columns import SPLIT_ALIASES
from sevjax.data.filesystem import list_visible_entries, resolve_data_path, walk_files
from sevjax.data.images.files import is_image
from sevjax.data.options import DataOptions, ScoringOptions
from sevjax.data.patients import attach_patient_ids, read_directory_patients
from sevjax.data.records import Records, encode_classes
from sevjax.errors import InputError, suggest_closest_match
from sevjax.files.names import normalize_name

EXPECTED_CONTENTS = "one subdirectory of images per class"


def read(options: DataOptions) -> Records:
    root = resolve_data_path(options, EXPECTED_CONTENTS)
    if not root.is_dir():
        raise InputError(f"data.dir {root} is a file; it must hold {EXPECTED_CONTENTS}.")
    root = _descend_to_data(root)
    is_training = not isinstance(options, ScoringOptions)
    # A class can also be named "train", but then it has no subdirectories.
    children = _list_subdirs(root)
    splits = [_parse_split_name(path.name) if _list_subdirs(path) else None for path in children]
    has_splits = "train" in splits or (not is_training and any(splits) and all(splits))
    rows = []
    excluded_counts = {"not an image file": 0, "outside any class's folder": 0}
    for file in walk_files(root):
        parents = file[len(str(root)) + 1 :].split(os.sep)[:-1]  # noqa: PTH206
        split = _parse_split_name(parents.pop(0)) if has_splits and parents else None
        if not parents or (has_splits and not split):
            excluded_counts["outside any class's folder"] += is_image(file)
        elif not is_image(file):
            excluded_counts["not an image file"] += 1
        else:
            name = file[len(str(root)) + 1 :].replace(os.sep, "/")
            rows.append((name, file, split, parents[0], "".join(parents[1:2])))
    if not rows:
        raise InputError(f"data.dir {root} has no class images; it needs {EXPECTED_CONTENTS}.")
    table = pd.DataFrame(rows, columns=["id", "file", "split", "label", "subdirectory"])
    if has_splits and is_training:
        _validate_training_classes(root, table)
    labels, targets = encode_classes(table["label"].tolist(), str(root))

    records = Records(
        origin=str(root),
        table=table if has_splits else table.drop(columns="split"),
        labels=labels,
        targets=targets,
        multi_label=False,
        excluded_counts=excluded_counts,
    )
    return attach_patient_ids(records, read_directory_patients(table, options, str(root)), options)


def _list_subdirs(root: Path) -> list[Path]:
    return [Path(entry) for entry in list_visible_entries(root) if entry.is_dir()]


def _descend_to_data(root: Path) -> Path:
    """Descends through the single-child directories that unpacking an archive creates."""
    while len(children := _list_subdirs(root)) == 1 and _list_subdirs(children[0]):
        if children[0].is_symlink():
            return children[0]
        root = children[0]
    return root


def _parse_split_name(name: str) -> str | None:
    """Returns the split that a name such as `train`, `Testing`, `val_set` or `seg_train` means."""
    words = "".join(char if char.isalpha() else " " for char in name.casefold()).split()
    splits = {SPLIT_ALIASES[word] for word in words if word in SPLIT_ALIASES}
    return "train" if "train" in splits else splits.pop() if len(splits) == 1 else None


def _validate_training_classes(root: Path, table: pd.DataFrame) -> None:
    train_labels = table["label"][table["split"] == "train"].unique()
    train_keys = set(map(normalize_name, train_labels))
    for row in table.drop_duplicates("label").itertuples():
        if normalize_name(row.label) not in train_keys:
            hint = suggest_closest_match(row.label, train_labels)
            raise InputError(
                f"{root}: {row.id} has the class {row.label!r}, which the training split lacks."
                f"{hint} Rename it, or add training images."
            )
