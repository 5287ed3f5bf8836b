"""Reads NIH's ChestX-ray14, in NIH's or Kaggle's directory layout."""

from pathlib import Path

import numpy as np
import pandas as pd

from sevjax.data import columns, filesystem
from sevjax.data.images.files import locate_images, make_image_keys
from sevjax.data.options import DataOptions
from sevjax.data.records import Records
from sevjax.errors import InputError
from sevjax.tables.io import parse_numeric_columns, read_table, reject_values, require_column

LABELS = (
    "Atelectasis",
    "Cardiomegaly",
    "Effusion",
    "Infiltration",
    "Mass",
    "Nodule",
    "Pneumonia",
    "Pneumothorax",
    "Consolidation",
    "Edema",
    "Emphysema",
    "Fibrosis",
    "Pleural_Thickening",
    "Hernia",
)
CREDIT = (
    "NIH Clinical Center, ChestX-ray14 (Wang et al., CVPR 2017), "
    "https://nihcc.app.box.com/v/ChestXray-NIHCC"
)
EXPECTED_CONTENTS = "Data_Entry_2017.csv or Data_Entry_2017_v2020.csv, and the images"
SPLIT_LISTS = {"train": "train_val_list", "test": "test_list"}
FULL_IMAGE_COUNT = 112_120
BOX_IMAGE_SIZE = 1024


def read(options: DataOptions) -> Records:
    patterns = filesystem.get_table_patterns("data_entry_2017_v2020", "data_entry_2017*")
    root = filesystem.resolve_data_path(options, EXPECTED_CONTENTS)
    path = filesystem.require_file(root, EXPECTED_CONTENTS, *patterns)
    frame = columns.read_nonempty_table(path)
    name_column = require_column(frame, "Image Index", hint=filesystem.CUSTOM_DATA_HINT)
    findings_column = require_column(frame, "Finding Labels", hint=filesystem.CUSTOM_DATA_HINT)
    patients = columns.read_integer_ids(frame, require_column(frame, "Patient ID"))
    table = pd.DataFrame(
        {"id": frame[name_column], "patient": patients.str.zfill(8)} | columns.read_metadata(frame)
    )
    table["key"] = make_image_keys(table["id"])
    columns.validate_unique_ids(frame, name_column, table["key"])
    targets = columns.read_findings(frame, findings_column, LABELS, ["No Finding"])

    notices = []
    splits = _read_split_lists(path, table["key"]) if options.split == "official" else None
    if splits is not None:
        table["split"] = table["key"].map(splits)
    elif options.split == "official":
        notices.append("NIH's split lists were not found, so patients were split at random.")
    rows = np.flatnonzero(table["split"].notna()) if "split" in table else np.arange(len(table))
    rows = rows[np.argsort(table["key"].iloc[rows].to_numpy(object))]
    table = table.iloc[rows]
    if len(table) < FULL_IMAGE_COUNT:
        notices.append(
            f"This is a subset of ChestX-ray14 ({len(table):,} of {FULL_IMAGE_COUNT:,} images), so "
            "its figures do not compare with published ones."
        )
    return Records(
        origin=str(path),
        table=table.assign(file=locate_images(path.parent, table["id"])),
        labels=LABELS,
        targets=targets[rows],
        multi_label=True,
        channels=1,
        hierarchy="chestxray14",
        credit=CREDIT,
        notices=tuple(notices),
        excluded_counts={"in neither split list": len(frame) - len(table)},
        boxes=_read_boxes(path.parent, table),
        source_rows=frame,
    )


def _read_split_lists(table_path: Path, keys: pd.Series) -> pd.Series | None:
    """Returns the split of each listed image, indexed by key, or None if there are no lists."""
    paths = {
        split: filesystem.find_file(table_path.parent, f"{name}.txt", f"{name}*", depth=0)
        for split, name in SPLIT_LISTS.items()
    }
    if not any(paths.values()):
        return None
    lists = []
    for split, path in paths.items():
        if path is None:
            raise InputError(
                f"{table_path.parent} has one of NIH's split lists but not "
                f"{SPLIT_LISTS[split]}.txt. Add it, or set data.split=random."
            )
        lines = path.read_text("utf-8-sig", errors="replace").splitlines()
        names = pd.Series(lines, dtype="str").str.strip(" \t\xa0\"',;")
        names = names[names != ""]
        if names.empty:
            raise InputError(f"{path} is empty. List one image per line, or set data.split=random.")
        unknown = names[~make_image_keys(names).isin(keys)]
        if len(unknown):
            raise InputError(
                f"{path}, line {unknown.index[0] + 1}: {unknown.iloc[0][:80]!r} is not in "
                f"{table_path} ({len(unknown):,} such lines). List only its images, one per line."
            )
        lists.append(pd.Series(split, index=make_image_keys(names).unique()))
    overlap = lists[0].index.intersection(lists[1].index)
    if len(overlap):
        raise InputError(f"{overlap[0]} is in both {paths['train']} and {paths['test']}. Keep one.")
    return pd.concat(lists)


def _read_boxes(root: Path, table: pd.DataFrame) -> pd.DataFrame | None:
    path = filesystem.find_file(root, *filesystem.get_table_patterns("bbox_list_2017*"), depth=0)
    if path is None:
        return None
    frame = read_table(path)
    label_aliases = {label: label for label in LABELS} | {"Infiltrate": "Infiltration"}
    headers = {"x": "Bbox [x", "y": "y", "width": "w", "height": "h]"}
    ids = pd.Series(table["id"].to_numpy(), index=table["key"])
    boxes = {
        "id": make_image_keys(frame[require_column(frame, "Image Index")]).map(ids),
        "label": columns.read_choices(frame, require_column(frame, "Finding Label"), label_aliases),
    }
    for name, header in headers.items():
        column = require_column(frame, header, name, name[0])
        pixels = parse_numeric_columns(frame, [column])[:, 0]
        is_valid = (pixels >= 0) & (pixels <= BOX_IMAGE_SIZE)
        problem = f"is not from 0 to {BOX_IMAGE_SIZE}. Give pixels."
        reject_values(frame, column, ~is_valid, problem)
        boxes[name] = pixels / BOX_IMAGE_SIZE
    return pd.DataFrame(boxes).dropna()
