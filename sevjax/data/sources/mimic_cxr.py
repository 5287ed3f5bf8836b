"""Reads MIMIC-CXR-JPG. This follows the published layout, and is untested on the real files."""

from pathlib import Path

import numpy as np
import pandas as pd

from sevjax.data import columns
from sevjax.data.filesystem import find_file, get_table_patterns, require_file, resolve_data_path
from sevjax.data.options import DataOptions
from sevjax.data.records import Records
from sevjax.data.sources import chexpert
from sevjax.errors import InputError
from sevjax.tables.io import require_column

EXPECTED_FILES = "mimic-cxr-2.0.0-chexpert.csv.gz, mimic-cxr-2.0.0-split.csv.gz and files/"
EXPERT_TABLE = "mimic-cxr-2.1.0-test-set-labeled.csv"
UNTESTED_NOTICE = "This reader is untested on the real MIMIC-CXR-JPG files; check its counts."
NO_VIEWS_NOTICE = "The metadata table was not found, so lateral views are included."
# wget -r leaves the files in physionet.org/files/mimic-cxr-jpg/VERSION/.
MAX_DEPTH = 4


def read(options: DataOptions) -> Records:
    root = resolve_data_path(options, EXPECTED_FILES)
    root = root if root.is_dir() else root.parent
    split_path = require_file(root, EXPECTED_FILES, *get_table_patterns("*split"), depth=MAX_DEPTH)
    root = split_path.parent
    label_path = require_file(root, EXPECTED_FILES, *get_table_patterns("*chexpert"), depth=0)

    frame, ids = _read_image_table(split_path)
    patients = columns.read_integer_ids(frame, require_column(frame, "subject_id"))
    studies = columns.read_integer_ids(frame, require_column(frame, "study_id"))
    directories = f"{root}/files/p" + patients.str[:2] + "/p" + patients + "/s" + studies
    files = directories + "/" + ids + ".jpg"
    table = pd.DataFrame({"id": ids, "patient": patients, "file": files, "study": studies})
    split_column = require_column(frame, "split")
    table["split"] = columns.read_choices(frame, split_column, columns.SPLIT_ALIASES)

    targets, is_labeled = _join_labels(label_path, studies, split_path, options.blank)
    expert_path = find_file(root, *get_table_patterns("*test-set-labeled"), depth=0)
    is_unused = np.zeros(len(table), bool)
    if options.split == "expert":
        if not expert_path:
            raise InputError(f"data.split=expert needs {EXPERT_TABLE} in {root}. Download it.")
        expert_targets, is_expert = _join_labels(expert_path, studies, split_path, options.blank)
        targets[is_expert] = expert_targets[is_expert]
        is_unused = (table["split"] == "test").to_numpy() & ~is_expert
        is_labeled = (is_labeled | is_expert) & ~is_unused
        table.loc[is_expert, "split"] = "test"
    view_path = find_file(root, *get_table_patterns("*metadata"), depth=0)
    has_requested_view = np.ones(len(table), bool)
    if view_path:
        views, view_ids = _read_image_table(view_path)
        require_column(views, "ViewPosition")
        frame = views.set_axis(view_ids).reindex(ids).set_axis(frame.index).fillna("")
        table["view"] = columns.read_metadata(frame)["view"]
        if options.views == "frontal":
            has_requested_view = table["view"].isin(["AP", "PA"]).to_numpy()
    notices = () if view_path or options.views == "all" else (NO_VIEWS_NOTICE,)
    return Records(
        origin=str(split_path),
        table=table[is_labeled & has_requested_view],
        labels=chexpert.LABELS,
        targets=targets[is_labeled & has_requested_view],
        multi_label=True,
        channels=1,
        hierarchy="chexpert",
        credit="MIMIC-CXR-JPG (Johnson et al.), PhysioNet",
        notices=(UNTESTED_NOTICE, *notices, *chexpert.get_expert_notices(expert_path, options)),
        source_rows=frame,
        excluded_counts={
            "in a study without labels": int((~is_labeled & ~is_unused).sum()),
            "in a test study that no radiologist labelled": int(is_unused.sum()),
            "neither AP nor PA": int((is_labeled & ~has_requested_view).sum()),
        },
    )


def _join_labels(
    path: Path, studies: pd.Series, split_path: Path, blank: str
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the targets of `studies` from the table at `path`, and a mask of those it has."""
    frame = columns.read_nonempty_table(path)
    labeled_studies = columns.read_integer_ids(frame, column := require_column(frame, "study_id"))
    columns.validate_unique_ids(frame, column, labeled_studies)
    targets = chexpert.read_labels(frame, blank)
    indices = pd.Index(labeled_studies).get_indexer(studies)
    if (indices < 0).all():
        raise InputError(f"{split_path} and {path} share no study_id. Use files of one release.")
    return targets[indices], indices >= 0


def _read_image_table(path: Path) -> tuple[pd.DataFrame, pd.Series]:
    frame = columns.read_nonempty_table(path)
    ids = frame[column := require_column(frame, "dicom_id")]
    columns.validate_unique_ids(frame, column, ids)
    return frame, ids
