"""Reads a table of image paths and labels, with optional patient and split columns."""

import os
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from sevjax.data import columns
from sevjax.data.filesystem import TABLE_SUFFIXES, list_visible_entries, resolve_data_path
from sevjax.data.images.files import locate_images
from sevjax.data.options import DataOptions
from sevjax.data.patients import attach_patient_ids, find_patient_column, read_table_patients
from sevjax.data.records import Records
from sevjax.errors import InputError
from sevjax.files.names import METADATA_NAMES, STUDY_NAMES, parse_name_list
from sevjax.schemas.examples import MULTI_LABEL
from sevjax.tables import labeled_table
from sevjax.tables.aliases import CLASS_COLUMNS, PATH_COLUMNS, SPLIT_COLUMNS, TRUTH_COLUMNS
from sevjax.tables.io import UNNAMED_PREFIX, find_column, read_table, require_column
from sevjax.tables.labeled_table import read_labeled_table
from sevjax.tables.long_format import pivot_compound_ids, pivot_long_table
from sevjax.tables.table import ReadOptions, Table
from sevjax.tables.votes import aggregate_reader_columns


def read(options: DataOptions, group_by: Sequence[str] = ()) -> Records:
    path = _find_table(resolve_data_path(options, "a CSV of image paths and labels"))
    frame = columns.read_nonempty_table(path)
    path_column = _find_path_column(frame, path.parent)
    key_columns = [find_patient_column(frame, options), find_column(frame, *SPLIT_COLUMNS)]
    key_columns += [find_column(frame, name) for name in group_by]
    metadata = list(filter(None, key_columns))
    frame, notes = _pivot_image_rows(frame, path_column, path.parent, metadata, options)
    files = pd.Series(locate_images(path.parent, frame[path_column]), index=frame.index)
    columns.validate_unique_ids(frame, path_column, files)
    rows = pd.DataFrame({"id": _build_image_ids(frame[path_column], files), "file": files})
    table = Table(frame=frame, is_text_file=True, id_column=path_column, notes=tuple(notes))
    return build_table_records(table, rows, options, group_by)


def build_table_records(
    table: Table,
    rows: pd.DataFrame,
    options: DataOptions,
    group_by: Sequence[str],
    label_columns: Sequence[str] = (),
) -> Records:
    """Adds the labels, splits, patients and metadata of `table` to `rows`, which has the ids.

    `label_columns` is nonempty if the file format defines them. `options.labels` overrides it.
    """
    frame, notices = table.frame, table.notes
    split_column = find_column(frame, *SPLIT_COLUMNS)
    requested = [require_column(frame, name) for name in parse_name_list(options.labels)]
    if not (label_columns := list(dict.fromkeys(requested or label_columns))):
        reserved = {table.id_column, find_patient_column(frame, options), split_column}
        reserved |= set(map(table.find_column, (STUDY_NAMES, *METADATA_NAMES.values())))
        reserved |= {find_column(frame, key) for key in (*group_by, *PATH_COLUMNS, "fold", "index")}
        candidates = [name for name in table.list_named_columns() if name not in reserved]
        label_columns = labeled_table.find_label_source_columns(table, candidates)
        if unread := [name for name in candidates if name not in label_columns]:
            notices += (f"These columns were not read as labels: {', '.join(unread)}.",)
    read_options = ReadOptions(
        blank=options.blank or None,
        patient_column=options.patient_column,
        patient_pattern=options.patient_pattern,
    )
    layout = labeled_table.infer_label_layout(table, label_columns)
    labeled = read_labeled_table(table, layout, read_options, ids=rows["id"], for_training=True)

    rows = rows.assign(**columns.read_metadata(labeled.metadata))
    if split_column and options.split == "official":
        rows["split"] = columns.read_choices(frame, split_column, columns.SPLIT_ALIASES)
    is_retained = rows.index.isin(labeled.ids.index)
    records = Records(
        origin=table.source,
        table=rows[is_retained],
        labels=labeled.label_names,
        targets=columns.to_float_targets(labeled.targets),
        multi_label=labeled.task == MULTI_LABEL,
        notices=notices,
        excluded_counts={} if is_retained.all() else {"class not known": int((~is_retained).sum())},
        source_rows=frame,
    )
    unread = [name for name in frame if name not in (table.id_column, *label_columns)]
    patients = read_table_patients(
        frame[is_retained], records.table, unread, options, labeled.patient_ids
    )
    return attach_patient_ids(records, patients, options)


def _find_path_column(frame: pd.DataFrame, root: Path) -> str:
    """Returns the column named like `path`, or else a leading one that names images in `root`."""
    if not find_column(frame, *PATH_COLUMNS):
        for name in frame.columns[:3]:
            if not name.startswith(UNNAMED_PREFIX) and _resolves_to_files(frame[name], root):
                return name
    return require_column(frame, *PATH_COLUMNS)


def _pivot_image_rows(
    frame: pd.DataFrame, column: str, root: Path, metadata: list[str], options: DataOptions
) -> tuple[pd.DataFrame, list[str]]:
    """Returns one row per path in `column`, and notices. An image's rows must share `metadata`."""
    metadata, paths = [name for name in metadata if name != column], frame[column]
    value_columns = [name for name in frame if name not in (column, *metadata)]
    if len(value_columns) == 1 and "_" in paths.iloc[0] and not _resolves_to_files(paths, root):
        wide, notices = pivot_compound_ids(
            frame, column, value_columns[0], metadata, (), force=True
        )
        if notices and _resolves_to_files(wide[column], root):
            return wide, notices
    if not paths.is_unique and not (paths == "").any():
        return pivot_long_table(frame, column, options.votes, metadata)
    if options.labels:
        return frame, []
    return aggregate_reader_columns(frame, options.votes, (*CLASS_COLUMNS, *TRUTH_COLUMNS))


def _resolves_to_files(paths: pd.Series, root: Path) -> bool:
    return any(Path(file).is_file() for file in locate_images(root, paths.head(20)))


def _find_table(root: Path) -> Path:
    """Returns `root` if it is a file, and otherwise the one table in it that is not a hierarchy."""
    if not root.is_dir():
        return root
    entries = list_visible_entries(root)
    paths = [Path(entry) for entry in entries if entry.name.lower().endswith(TABLE_SUFFIXES)]
    if len(paths) > 1:
        # A workbook beside a text table is more likely to be its source or its documentation.
        workbooks = [path for path in paths if path.suffix.lower() == ".xlsx"]
        text_tables = [path for path in paths if path not in workbooks]
        paths = [path for path in text_tables if not find_column(read_table(path), "parent")]
        paths = paths or workbooks
    if len(paths) != 1:
        listing = ", ".join(path.name for path in paths) or "none"
        raise InputError(
            f"data.dir {root} should hold one table of images and labels, but holds {listing}. "
            "Name the table itself: --config.data.dir=DIRECTORY/labels.csv."
        )
    return paths[0]


def _build_image_ids(paths: pd.Series, files: pd.Series) -> pd.Series:
    """Returns `paths` as written. Absolute ones lose their common prefix, since runs are shared."""
    ids = paths.str.replace("\\", "/")
    if ids.str.match(r"/|[A-Za-z]:/").any():
        prefix = os.path.commonpath([Path(file).parent for file in files])
        return files.str[len(prefix) :].str.lstrip(os.sep)
    return ids
