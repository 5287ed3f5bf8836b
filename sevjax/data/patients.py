"""Determines each example's patient from a column, a file name, a DICOM tag or a directory."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from sevjax.data.filesystem import map_lookups
from sevjax.data.images.files import DICOM_SUFFIXES, IMAGE_SUFFIXES, import_pydicom, is_dicom
from sevjax.data.options import DataOptions, LegacyOptions
from sevjax.data.records import Records
from sevjax.errors import InputError, suggest_closest_match
from sevjax.files.names import PATIENT_NAMES
from sevjax.tables import patient_ids
from sevjax.tables.io import find_column, format_location
from sevjax.tables.labeled_table import encode_patient_ids, normalize_patient_ids
from sevjax.tables.patient_ids import NO_COLUMN, find_unused_patient_column, is_placeholder_id

# Fewer groups than this are as likely to be sites as patients.
MIN_PATIENT_COUNT = 5
PATIENT_ID_TAG = "PatientID"
ALTERNATIVE_ID_TAGS = ("PatientName", "StudyInstanceUID")
ALTERNATIVE_ID_SAMPLE_SIZE = 200
# Escapes an id that would otherwise be normalized to a missing one.
LEGACY_ID_SUFFIX = "\x1f"
NO_PATIENTS_NOTICE = (
    "No patient ids were given, so each image counts as its own patient. If a patient has "
    "several images, the scores are inflated: list the images in a table with a patient column."
)
PATIENT_PATTERN_NOTICE = "If the file names hold the ids, set data.patient_pattern."
FILE_NAME_NOTICE = (
    "Patients were read from the images' names. For another reading, set data.patient_pattern, or "
    "data.patient_column=none."
)
SUBDIRECTORY_NOTICE = "Each subdirectory of a class was taken as one patient."


@dataclasses.dataclass(frozen=True)
class PatientIds:
    """Each example's raw patient id, `describe_row(row)` for error messages, and a notice."""

    ids: pd.Series
    describe_row: Callable[[int], str]
    notice: str = ""


def find_patient_column(frame: pd.DataFrame, options: DataOptions) -> str | None:
    """Returns the column that `data.patient_column` names, or else one with a known alias."""
    if options.patient_column.lower() == NO_COLUMN:
        return None
    names = [options.patient_column] if options.patient_column else PATIENT_NAMES
    return find_column(frame, *names)


def read_table_patients(
    frame: pd.DataFrame,
    table: pd.DataFrame,
    unused_columns: Sequence[str],
    options: DataOptions,
    ids: pd.Series | None,
) -> PatientIds | None:
    """Returns `ids` if they are from a column of `frame`, or else reads file names or tags."""
    column, origin = find_patient_column(frame, options), frame.attrs["source"]
    if ids is not None and column and (options.patient_column or not options.patient_pattern):
        if not options.patient_column and frame[column].is_unique:
            # A unique column may only number the images, while another holds the patients.
            candidate = find_unused_patient_column(frame, unused_columns, require_many_ids=True)
            _reject_id_column(frame, candidate, column)
        values = frame[column]
        if isinstance(options, LegacyOptions):  # Keeps the error values that counted as ids.
            is_error = patient_ids.is_spreadsheet_error(values) & ~is_placeholder_id(values.str[1:])
            ids = ids.mask(is_error, values + LEGACY_ID_SUFFIX)
        return PatientIds(
            ids, lambda row: f"{format_location(frame, row, column)}: {values.iloc[row]!r}"
        )
    hint = suggest_closest_match(options.patient_column, frame)
    patients = _read_file_patients(table, options, origin, hint)
    if not (options.patient_column or options.patient_pattern):
        known_ids, fallback = (patients.ids, PATIENT_ID_TAG) if patients else (None, NO_COLUMN)
        _reject_id_column(
            frame, find_unused_patient_column(frame, unused_columns, known_ids), fallback
        )
    return patients


def _reject_id_column(frame: pd.DataFrame, candidate: str | None, fallback: str) -> None:
    if candidate:
        raise InputError(
            f"{frame.attrs['source']}: the column {candidate!r} gives one id to several images. If "
            f"it identifies patients, set data.patient_column to {candidate!r} to keep each in one "
            f"split. Otherwise set it to {fallback}."
        )


def read_directory_patients(
    table: pd.DataFrame, options: DataOptions, origin: str
) -> PatientIds | None:
    """Returns patient ids from file names or DICOM tags, or else from `table`'s `subdirectory`."""
    has_subdirectories = table["subdirectory"].nunique() >= MIN_PATIENT_COUNT
    patients = _read_file_patients(table, options, origin, strict=not has_subdirectories)
    if patients or options.patient_column or not has_subdirectories:
        return patients
    return PatientIds(
        ids=table["subdirectory"],
        describe_row=lambda row: f"{origin}: the directory of {table['id'].iloc[row]}",
        notice=SUBDIRECTORY_NOTICE,
    )


def attach_patient_ids(
    records: Records, patients: PatientIds | None, options: DataOptions
) -> Records:
    """Adds the `patient` column, applying `data.missing_patients` to examples without an id."""
    if patients is None and not options.patient_column:
        patients = _infer_from_file_names(records.table["id"], records.origin)
        if patients is None and not isinstance(options, LegacyOptions):
            _reject_grouped_names(records)
    if patients is None:
        notices = (NO_PATIENTS_NOTICE, PATIENT_PATTERN_NOTICE, *records.notices)
        return dataclasses.replace(records, notices=notices)
    ids = normalize_patient_ids(patients.ids).str.removesuffix(LEGACY_ID_SUFFIX)
    is_missing = (ids == "").to_numpy()
    missing_count = int(is_missing.sum())
    table = records.table.assign(patient=np.where(is_missing, records.table["id"], ids))
    notices = (patients.notice, *records.notices) if patients.notice else records.notices
    records = dataclasses.replace(records, table=table, notices=notices)
    if not missing_count:
        return records
    if options.missing_patients == "separate":
        notice = f"{missing_count:,} images have no patient id, and each counts as its own patient."
        return dataclasses.replace(records, notices=(notice, *notices))
    if options.missing_patients == "drop" and missing_count < len(table):
        table, targets = table[~is_missing], records.targets[~is_missing]
        counts = records.excluded_counts | {"without a patient id": missing_count}
        return dataclasses.replace(records, table=table, targets=targets, excluded_counts=counts)
    fix = "Make data.patient_pattern match them" if options.patient_pattern else "Supply the ids"
    if missing_count < len(table):
        fix += ", or exclude them with data.missing_patients=drop"
    raise InputError(
        f"{patients.describe_row(int(is_missing.argmax()))} names no patient. {missing_count:,} of "
        f"{len(table):,} images have no patient id, so a patient could reach two splits. {fix}. "
        "Only if each is its patient's only image, set data.missing_patients=separate."
    )


def _reject_grouped_names(records: Records) -> None:
    flags = "data.patient_pattern (--patient-pattern)", "data.patient_column (--patient-column)"
    if problem := patient_ids.describe_grouped_ids(records.table["id"], records.targets, flags):
        raise InputError(f"{records.origin}: {problem}")


def _infer_from_file_names(names: pd.Series, origin: str) -> PatientIds | None:
    ids = patient_ids.infer_patient_ids(names) if len(names) else None
    if ids is None or ids.nunique() < MIN_PATIENT_COUNT:
        return None
    return PatientIds(
        ids=ids.astype("str").set_axis(names.index),
        describe_row=lambda row: f"{origin}: {names.iloc[row]}",
        notice=FILE_NAME_NOTICE,
    )


def _read_file_patients(
    table: pd.DataFrame, options: DataOptions, origin: str, hint: str = "", strict: bool = True
) -> PatientIds | None:
    """Reads patient ids from the file names, with `data.patient_pattern`, or from a DICOM tag."""
    names, files, tag = table["id"], list(table.get("file", ())), options.patient_column
    if tag.lower() == NO_COLUMN or not tag:
        if options.patient_pattern:
            ids = patient_ids.extract_ids_from_paths(names, options.patient_pattern)
            return PatientIds(ids, lambda row: f"{origin}: under the pattern, {names.iloc[row]}")
        if tag or not files:
            return None
    problem = f"data.patient_column is {tag!r}, but {origin} has no such column"
    if not files:
        raise InputError(f"{problem}.{hint}")

    keyword = tag or PATIENT_ID_TAG
    ids = read_dicom_tags(files, keyword).set_axis(table.index)
    is_known = ~is_placeholder_id(ids)
    id_count = ids[is_known].nunique()
    if tag and not id_count:
        raise InputError(f"{problem}, and no DICOM file with a tag of that name.{hint}")
    if not tag and id_count < MIN_PATIENT_COUNT:
        if not strict:  # The caller has another source of ids.
            return None
        if id_count < 2:  # A single id for all files is an anonymizer's placeholder.
            _validate_id_tags(files, origin)
            return None
        if is_known.all():
            raise InputError(
                f"{origin}: its {len(files):,} images have only {id_count} DICOM Patient IDs. If "
                f"those are patients, set data.patient_column={PATIENT_ID_TAG}. If they are sites "
                "or placeholders, list the patients in a table column or, if no patient has two "
                f"images, set data.patient_column={NO_COLUMN}."
            )
    if not tag and id_count == len(files):  # Some anonymizers give each file a unique id.
        _validate_id_tags(sorted(files)[:ALTERNATIVE_ID_SAMPLE_SIZE], origin, PATIENT_ID_TAG)
    if options.patient_pattern:
        ids = patient_ids.extract_ids(ids, options.patient_pattern)
    for row in np.flatnonzero(ids == ""):
        file = files[row]  # If it is unreadable, decoding reports or skips it later.
        if not Path(file).is_file() or (is_dicom(file) and not read_dicom_tags([file], "Rows")[0]):
            ids.iloc[row] = f"unknown {row}"
    return PatientIds(ids, lambda row: f"{origin}: the DICOM {keyword} of {names.iloc[row]}")


def read_dicom_tags(files: Sequence[str], keyword: str) -> pd.Series:
    """Returns each file's value of the tag `keyword`, or "" if it is not DICOM or lacks the tag."""
    # Files with a raster suffix are skipped, since opening each is slow on a network disk.
    skipped = () if is_dicom(files[0]) else tuple(set(IMAGE_SUFFIXES) - set(DICOM_SUFFIXES))
    values = [""] * len(files)
    if rows := [row for row, file in enumerate(files) if not file.lower().endswith(skipped)]:
        import_pydicom()
        from sevjax.data.images.dicom import read_dicom_tag

        tag_values = map_lookups(lambda row: read_dicom_tag(files[row], keyword), rows)
        for row, value in zip(rows, tag_values, strict=True):
            values[row] = value.strip()
    return pd.Series(values, dtype="str")


def _validate_id_tags(files: Sequence[str], origin: str, fallback: str = NO_COLUMN) -> None:
    for keyword in ALTERNATIVE_ID_TAGS:
        if find_unused_patient_column(read_dicom_tags(files, keyword).to_frame(keyword), [keyword]):
            raise InputError(
                f"{origin}: the DICOM Patient IDs group no images, but several images share a "
                f"{keyword}. If it identifies patients, set data.patient_column={keyword} to keep "
                f"each in one split. Otherwise set it to {fallback}."
            )


def read_file_patient_codes(files: Sequence[Path], options: DataOptions) -> np.ndarray | None:
    """Returns int [N] patient codes from the run's tag or pattern, PatientID or file names."""
    paths = pd.Series([file.absolute().as_posix() for file in files], dtype="str")
    ids = pd.Series("", paths.index, dtype="str")
    pattern = options.patient_pattern
    if options.patient_column and options.patient_column.lower() != NO_COLUMN:
        ids = read_dicom_tags(paths.tolist(), options.patient_column)
        ids = patient_ids.extract_ids(ids, pattern) if pattern else ids
    if pattern and is_placeholder_id(ids).all():
        ids = patient_ids.extract_ids_from_paths(paths, pattern)
    if options.patient_column.lower() != NO_COLUMN and (is_missing := is_placeholder_id(ids)).any():
        ids[is_missing] = read_dicom_tags(paths[is_missing].tolist(), PATIENT_ID_TAG).to_numpy()
    if is_placeholder_id(ids).all():
        inferred_ids = patient_ids.infer_patient_ids(paths)
        ids = ids if inferred_ids is None else inferred_ids
    return encode_known_patients(ids)


def read_row_patient_ids(frame: pd.DataFrame, ids: pd.Series, options: DataOptions) -> pd.Series:
    """Returns each row's patient id, from the run's column or its pattern on `ids`, or ""."""
    column, pattern = find_patient_column(frame, options), options.patient_pattern
    if column and (options.patient_column or not pattern):
        return patient_ids.extract_ids(frame[column], pattern) if pattern else frame[column]
    if pattern:
        return patient_ids.extract_ids_from_paths(ids, pattern)
    return pd.Series("", ids.index, dtype="str")


def encode_known_patients(ids: pd.Series) -> np.ndarray | None:
    """Returns int [N] patient codes, unique for each missing id, or None if all are missing."""
    return None if is_placeholder_id(ids).all() else encode_patient_ids(ids)
