"""Reads Stanford's CheXpert, in its full or small release."""

import dataclasses
import os
import re
from pathlib import Path

import numpy as np
import pandas as pd

from sevjax.data import columns, filesystem
from sevjax.data.filesystem import get_table_patterns, list_visible_entries
from sevjax.data.options import DataOptions
from sevjax.data.records import Records
from sevjax.errors import InputError
from sevjax.tables.io import find_column, reject_values, require_column

LABELS = (
    "No Finding",
    "Enlarged Cardiomediastinum",
    "Cardiomegaly",
    "Lung Opacity",
    "Lung Lesion",
    "Edema",
    "Consolidation",
    "Pneumonia",
    "Atelectasis",
    "Pneumothorax",
    "Pleural Effusion",
    "Pleural Other",
    "Fracture",
    "Support Devices",
)
LABEL_ALIASES = {"Lung Opacity": ("Airspace Opacity",)}
CREDIT = "Stanford ML Group, CheXpert (Irvin et al., 2019)"
EXPECTED_CONTENTS = "CheXpert's train.csv, valid.csv and patient directories"
NO_VALID_NOTICE = "valid.csv was not found, so test patients were drawn at random."
# Users rename or remove the directories above the patient's, so an image id starts there.
IMAGE_ID_PATTERN = r"(?i)^(?:.*/)?(patient\d+/.+)$"


def read(options: DataOptions) -> Records:
    root = filesystem.resolve_data_path(options, EXPECTED_CONTENTS)
    train_path = filesystem.require_file(root, EXPECTED_CONTENTS, *get_table_patterns("train"))
    top_directory = root if root.is_dir() else root.parent
    expert_path = _find_expert_table([train_path.parent, top_directory])
    if options.split != "expert":
        patterns = get_table_patterns("valid", "val")
        test_path = filesystem.find_file(train_path.parent, *patterns, depth=0)
    elif not (test_path := expert_path):
        raise InputError(
            "data.split=expert needs CheXlocalize's test_labels.csv and test directory under "
            f"{top_directory}. Download them, and move their CheXpert directory there."
        )
    paths = {"train": train_path, "test": None if test_path == train_path else test_path}
    parts = [_read_split_table(path, split, options.blank) for split, path in paths.items() if path]
    tables, targets, frames = zip(*parts, strict=True)
    table = pd.concat(tables, ignore_index=True)
    roots, test_directory = [train_path.parent, top_directory], train_path.parent / "valid"
    if expert_path and options.split == "expert":
        roots, test_directory = [*roots, expert_path.parent], expert_path.parent / "test"
    defaults = {"train": str(train_path.parent / "train"), "test": str(test_directory)}
    directories = table["patient"].map(_find_patient_parents(roots))
    directories = directories.fillna(table["split"].map(defaults))
    table["file"] = directories.astype("str") + "/" + table["id"]
    records = build_records(str(train_path), table, np.concatenate(targets), options)
    rows = pd.concat(frames, ignore_index=True)
    notices = records.notices + get_expert_notices(expert_path, options)
    return dataclasses.replace(records, notices=notices, source_rows=rows)


def get_expert_notices(path: Path | None, options: DataOptions) -> tuple[str, ...]:
    """Returns a notice on whether the radiologists' test table at `path` is used, if it exists."""
    if options.split == "expert":
        return ("Radiologists labelled the test split; the other splits' labels are from reports.",)
    hint = "To test on its radiologists' labels, set data.split=expert."
    return (f"{path.name} was not read. {hint}",) if path else ()


def build_records(
    origin: str, table: pd.DataFrame, targets: np.ndarray, options: DataOptions
) -> Records:
    """Builds the records from CheXpert's rows, whether read from its tables or from TFDS."""
    is_lateral = table["lateral"].to_numpy(bool) & (options.views == "frontal")
    is_unused = (table["split"] != "train").to_numpy() & (options.split == "paper") & ~is_lateral
    is_kept = ~is_lateral & ~is_unused
    has_no_test = options.split == "official" and (table["split"] == "train").all()
    return Records(
        origin=origin,
        table=table.assign(study=table["id"].str.replace(r"/[^/]*$", "", regex=True))[is_kept],
        labels=LABELS,
        targets=targets[is_kept],
        multi_label=True,
        channels=1,
        hierarchy="chexpert",
        credit=CREDIT,
        notices=(NO_VALID_NOTICE,) if has_no_test else (),
        excluded_counts={"lateral": int(is_lateral.sum()), "in valid.csv": int(is_unused.sum())},
    )


def read_labels(frame: pd.DataFrame, blank: str) -> np.ndarray:
    """Returns the [N, 14] targets. A blank means that the report does not mention the finding."""
    names = [require_column(frame, label, *LABEL_ALIASES.get(label, ())) for label in LABELS]
    return columns.read_binary_targets(frame, names, blank or "negative")


def parse_patient_ids(ids: pd.Series) -> pd.Series:
    return ids.str.replace(r"/.*", "", regex=True).str.lower()


def _read_split_table(
    path: Path, split: str, blank: str
) -> tuple[pd.DataFrame, np.ndarray, pd.DataFrame]:
    """Returns one split's record table, its targets, and the file's raw rows."""
    frame = columns.read_nonempty_table(path)
    column = require_column(frame, "Path")
    paths = frame[column].str.replace("\\", "/")
    problem = "is not a path such as train/patient00001/study1/view1_frontal.jpg. Restore it."
    reject_values(frame, column, ~paths.str.match(IMAGE_ID_PATTERN), problem)
    ids = paths.str.replace(IMAGE_ID_PATTERN, r"\1", regex=True)
    columns.validate_unique_ids(frame, column, ids)
    projections = {"Frontal": "Frontal", "Lateral": "Lateral"}
    has_view_in_name = ids.str.contains("(?i)_(?:frontal|lateral)[.]").all()
    # CheXlocalize's test table lacks this column.
    if has_view_in_name and not find_column(frame, "Frontal/Lateral"):
        is_lateral = ids.str.contains("(?i)_lateral[.]")
    else:
        column = require_column(frame, "Frontal/Lateral")
        is_lateral = columns.read_choices(frame, column, projections) == "Lateral"
    table = pd.DataFrame(
        {"id": ids, "patient": parse_patient_ids(ids), "split": split, "lateral": is_lateral}
        | columns.read_metadata(frame)
    )
    table.loc[table["lateral"], "view"] = "LATERAL"
    return table, read_labels(frame, blank), frame


def _find_expert_table(directories: list[Path]) -> Path | None:
    """Searches `directories`, and subdirectories whose name contains "chex", for the table."""
    for _ in range(filesystem.SEARCH_DEPTH + 2):
        directories = list(dict.fromkeys(directories))
        entries = [entry for path in directories for entry in list_visible_entries(path)]
        for entry in entries:
            if entry.name.lower() in get_table_patterns("test_labels"):
                return Path(entry)
        matches = [entry for entry in entries if "chex" in entry.name.lower() and entry.is_dir()]
        directories = [Path(entry) for entry in matches if os.access(entry, os.R_OK)]
    return None


def _find_patient_parents(roots: list[Path]) -> dict[str, str]:
    """Maps each patient to the parent of their directory, preferring earlier `roots`."""
    parents: dict[str, str] = {}
    is_patient = re.compile(r"patient\d+", re.IGNORECASE).fullmatch
    for root in dict.fromkeys(roots):
        level = [str(root)]
        for _ in range(filesystem.SEARCH_DEPTH + 1):
            next_level = []
            for directory in level:
                for entry in list_visible_entries(directory):
                    if is_patient(entry.name):
                        parents.setdefault(entry.name.lower(), directory)
                    elif entry.is_dir() and os.access(entry, os.R_OK):
                        next_level.append(entry.path)
            level = next_level
    return parents
