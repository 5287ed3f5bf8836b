"""Builds a `Dataset` of decoded splits from `DataOptions`, for training or for evaluation."""

import contextlib
import dataclasses
import hashlib
import importlib
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from sevjax.data.decoding import DecodedRows, Split, decode_rows
from sevjax.data.duplicates import count_duplicates, merge_linked_patients, resolve_duplicates
from sevjax.data.options import (
    ALL_SPLITS,
    EVALUATION_SPLITS,
    DataOptions,
    LegacyOptions,
    ScoringOptions,
)
from sevjax.data.patients import NO_PATIENTS_NOTICE, PATIENT_PATTERN_NOTICE, read_dicom_tags
from sevjax.data.records import Records, resolve_uncertain, select_labels
from sevjax.data.splits import argsort_by_hash, assign_splits, get_predefined_splits, limit_rows
from sevjax.errors import InputError, suggest_closest_match, validate_choice
from sevjax.files import names
from sevjax.files.names import IMAGE, METADATA_NAMES, STUDY, STUDY_NAMES
from sevjax.schemas.report import DatasetSummary
from sevjax.tables.aliases import CLASS_COLUMNS
from sevjax.tables.io import find_column

BOX_COLUMNS = ["id", "label", "x", "y", "width", "height"]

# In these sources, an image with no positive label is declared to have no finding.
_IMPLICIT_NORMAL_SOURCES = ("chestxray14", "chestmnist", "phantoms")
_TABLE_SOURCES = ("table", "features")
_DICOM_TAGS = {
    "sex": "PatientSex",
    "age": "PatientAge",
    "view": "ViewPosition",
    STUDY: "StudyInstanceUID",
}
_NARROW_INTERVALS_NOTICE = (
    "No patient ids were given, so each image counts as its own patient. If a patient has several "
    "images, the intervals are too narrow: give --patient-column or --patient-pattern."
)


@dataclasses.dataclass(frozen=True, eq=False)
class Dataset:
    """A decoded data set with its train, validation and test splits.

    `hierarchy` is a bundled hierarchy's name, a file, or "" for a flat hierarchy. `boxes` has
    `BOX_COLUMNS`, with coordinates as fractions of the image size. `fingerprint` hashes ids,
    labels, splits and file sizes, but no paths. `duplicate_count` includes excluded duplicates.
    """

    name: str
    labels: tuple[str, ...]
    multi_label: bool
    hierarchy: str
    channels: int
    train: Split
    validation: Split
    test: Split
    boxes: pd.DataFrame
    fingerprint: str
    excluded_counts: dict[str, int]
    credit: str
    synthetic: bool
    notice: str
    duplicate_count: int = 0

    @property
    def splits(self) -> dict[str, Split]:
        return {"train": self.train, "validation": self.validation, "test": self.test}

    def compute_pixel_checksum(self) -> int:
        """Returns the CRC-32 of all pixels, which detects edits that `fingerprint` does not."""
        checksum = 0
        for split in self.splits.values():
            for start in range(0, len(split), 64):
                checksum = zlib.crc32(split.get_images(slice(start, start + 64)).data, checksum)
        return checksum

    def build_summary(self) -> DatasetSummary:
        """Returns the report's `data` section, which is JSON-serializable and has no paths."""

        def count_by_label(mask: np.ndarray) -> dict[str, int]:
            return dict(zip(self.labels, mask.sum(axis=0).tolist(), strict=True))

        splits = [(name, split) for name, split in self.splits.items() if len(split)]
        return {
            "name": self.name,
            "sizes": {name: len(split) for name, split in splits},
            "patients": {name: len(set(split.patients)) for name, split in splits},
            "label_counts": {name: count_by_label(split.targets > 0.5) for name, split in splits},
            "unknown_counts": {name: count_by_label(split.targets < 0) for name, split in splits},
            "left_out": self.excluded_counts,
            "copies": self.duplicate_count,
            "multi_label": self.multi_label,
            "channels": self.channels,
            "fingerprint": self.fingerprint,
            "credit": self.credit or None,
            "synthetic": self.synthetic,
            "notice": self.notice or None,
        }


def load_dataset(options: DataOptions, group_by: Sequence[str] = (), unit: str = IMAGE) -> Dataset:
    """Reads, splits, validates and decodes a data set, using the image cache.

    Args:
      options: The source and how to split it.
      group_by: Columns of the source's table, or DICOM tags, to keep in each split's `metadata`.
      unit: "study" requires a study id for the images.

    Raises:
      InputError: The data is missing or malformed, or a patient or an image is in two splits.
    """
    if options.folds:
        options = dataclasses.replace(options, split="random")  # Ignores predefined splits.
    records, metadata = _read_records(options, group_by, unit)
    records = dataclasses.replace(records, source_rows=None)
    dataset = _split_and_decode(records, metadata, options)
    pa.default_memory_pool().release_unused()  # Arrow would retain the tables' memory.
    return dataset


def reload_dataset(
    options: DataOptions, stored: Mapping[str, Any], group_by: Sequence[str] = (), unit: str = IMAGE
) -> Dataset:
    """Like `load_dataset`, but reproduces the splits of the run, if any, that `stored` describes.

    `stored` has the run's "fingerprint" and, after version 0.2, its number of "duplicates".
    """
    variants = [options] if "duplicates" in stored else []
    for variant in [*variants, LegacyOptions(**vars(options))] if stored else []:
        with contextlib.suppress(InputError):
            dataset = load_dataset(variant, group_by, unit)
            has_same_count = stored.get("duplicates") in (None, dataset.duplicate_count)
            if has_same_count and dataset.fingerprint == stored.get("fingerprint"):
                return dataset
    return load_dataset(options, group_by, unit)


def _read_records(
    options: DataOptions, group_by: Sequence[str], unit: str
) -> tuple[Records, pd.DataFrame]:
    """Returns the source's undecoded records, with a `patient` column, and their metadata."""
    source = importlib.import_module(f"sevjax.data.sources.{options.name}")
    # Only these sources could mistake a `group_by` column for a label.
    is_table = options.name == "table" or options.has_features
    records = source.read(options, group_by) if is_table else source.read(options)
    if "patient" not in records.table:
        table = records.table.assign(patient=records.table["id"])
        records = dataclasses.replace(records, table=table)
    return records, _collect_metadata(records, group_by, unit)


def _collect_metadata(records: Records, group_by: Sequence[str], unit: str) -> pd.DataFrame:
    """Returns each record's sex, age, view, study and `group_by` values, from columns or tags."""
    table, rows = records.table, records.source_rows
    rows = pd.DataFrame() if rows is None else rows.loc[table.index]
    metadata = {name: table[name] for name in (*METADATA_NAMES, STUDY) if name in table}
    if STUDY not in metadata and (column := find_column(rows, *STUDY_NAMES)):
        metadata[STUDY] = rows[column]
    for name in *names.normalize_group_columns(group_by), *([STUDY] if unit == STUDY else []):
        if name in metadata:
            continue
        if column := find_column(rows, name):
            metadata[name] = rows[column]
        else:
            metadata[name] = _read_dicom_column(records, name, list(rows.columns))
    return pd.DataFrame(metadata, index=table.index).reset_index(drop=True)


def _read_dicom_column(records: Records, name: str, columns: list[str]) -> pd.Series:
    has_files = records.render is None and records.decode is None and records.features is None
    files = records.table["file"].tolist() if has_files else []
    values = read_dicom_tags(files, _DICOM_TAGS.get(name, name)) if files else pd.Series([""])
    if (values == "").all():
        setting = "unit (--unit)" if name == STUDY else "group_by (--group-by)"
        hint = suggest_closest_match(name, columns)
        raise InputError(
            f"{records.origin} has no column or DICOM tag {name!r}.{hint} List the images in a "
            f"table that has one, or change evaluation.{setting}."
        )
    return values.set_axis(records.table.index)


def _split_and_decode(records: Records, metadata: pd.DataFrame, options: DataOptions) -> Dataset:
    labels, targets = select_labels(records, options)
    if len(labels) < 2 and not records.multi_label:
        raise InputError(f"{records.origin} has only the class {labels[0]!r}. Add a second class.")
    table, origin = records.table.reset_index(drop=True), records.origin
    rows = assign_splits(table, records.targets, options, origin)
    decoded = decode_rows(records, metadata, np.sort(np.concatenate(list(rows.values()))), options)
    merged = resolve_duplicates(table, records.targets, rows, decoded.duplicates, options, origin)
    targets = resolve_uncertain(targets, options.uncertain, merged.rows["train"])
    examples = dataclasses.replace(decoded.examples, patients=merged.patients, targets=targets)
    splits = {}
    for name, split_rows in merged.rows.items():
        splits[name] = examples.take(np.setdiff1d(split_rows, decoded.bad_rows))
        if not len(splits[name]):
            raise InputError(
                f"{origin}: no image of the {name} split can be read. Check data.dir, or set "
                "data.split=random to split the available images."
            )
    assigned_count = sum(map(len, merged.rows.values())) + sum(merged.excluded_counts.values())
    over_limit = {"beyond data.max_images": len(table) - assigned_count}
    excluded_counts = records.excluded_counts | merged.excluded_counts
    records = dataclasses.replace(
        records,
        labels=labels,
        hierarchy=options.hierarchy or records.hierarchy,
        notices=records.notices + merged.notices,
        excluded_counts=excluded_counts | over_limit | decoded.excluded_counts,
    )
    return _build_dataset(options.name, records, decoded, splits)


def _build_dataset(
    name: str, records: Records, decoded: DecodedRows, splits: dict[str, Split]
) -> Dataset:
    """Combines the decoded `splits` with the labels, notices and boxes of `records`."""
    boxes = pd.DataFrame(columns=BOX_COLUMNS) if records.boxes is None else records.boxes
    ids = np.concatenate([split.ids for split in splits.values()])
    boxes = boxes.loc[boxes["id"].isin(ids) & boxes["label"].isin(records.labels), BOX_COLUMNS]
    excluded_counts = {reason: count for reason, count in records.excluded_counts.items() if count}
    return Dataset(
        name=name,
        labels=records.labels,
        multi_label=records.multi_label,
        hierarchy=records.hierarchy,
        channels=decoded.examples.image_shape[1],
        **splits,
        boxes=boxes.reset_index(drop=True),
        fingerprint=_hash_splits(records.labels, splits, decoded.file_sizes),
        excluded_counts=excluded_counts,
        credit=records.credit,
        synthetic=records.render is not None or name == "ecg_phantoms",
        notice=" ".join(records.notices),
        duplicate_count=count_duplicates(decoded.duplicates),
    )


def _hash_splits(labels: tuple[str, ...], splits: dict[str, Split], file_sizes: np.ndarray) -> str:
    digest = hashlib.sha256("\0".join(labels).encode())
    for name, split in splits.items():
        if len(split):
            digest.update("\0".join([name, *split.ids]).encode())
            digest.update(split.targets.astype("<f4").tobytes())
            digest.update(file_sizes[split._rows].astype("<i8").tobytes())
    return digest.hexdigest()[:16]


def hold_out_calibration_split(
    dataset: Dataset, fraction: float, seed: int
) -> tuple[Dataset, Split]:
    """Splits off `fraction` of the training patients, sampled independently of their labels."""
    codes, patients = pd.factorize(dataset.train.patients)
    count = min(max(round(fraction * len(patients)), 1), len(patients) - 1)
    is_held_out = np.isin(codes, argsort_by_hash(patients.tolist(), f"{seed}/calibration")[:count])
    train = dataset.train.take(np.flatnonzero(~is_held_out))
    calibration = dataset.train.take(np.flatnonzero(is_held_out))
    reason = "set aside to calibrate the guarantees"
    excluded_counts = dataset.excluded_counts | {reason: len(calibration)}
    return dataclasses.replace(dataset, train=train, excluded_counts=excluded_counts), calibration


class EvaluationData(NamedTuple):
    """A data set that is loaded for evaluation.

    Attributes:
      dataset: Its test split holds the examples, and its other splits are empty.
      is_declared_normal: bool [N], true where "no finding" is declared but is not a label.
      other_splits: The data's other splits, if they had to be loaded too.
    """

    dataset: Dataset
    is_declared_normal: np.ndarray
    other_splits: list[Split]

    def exclude_examples(self, mask: np.ndarray, reason: str) -> "EvaluationData":
        """Returns a copy without the examples in the bool [N] `mask`, counted under `reason`."""
        kept_rows, dataset = np.flatnonzero(~mask), self.dataset
        excluded_counts = dataset.excluded_counts | {reason: int(mask.sum())}
        test = dataset.test.take(kept_rows)
        dataset = dataclasses.replace(dataset, test=test, excluded_counts=excluded_counts)
        return self._replace(dataset=dataset, is_declared_normal=self.is_declared_normal[kept_rows])


def read_evaluation_records(
    options: DataOptions, subset: str = ALL_SPLITS, group_by: Sequence[str] = (), unit: str = IMAGE
) -> tuple[Records, pd.DataFrame]:
    """Returns undecoded records and metadata, even if unfit for training (e.g. one class)."""
    validate_choice("--split", subset, EVALUATION_SPLITS)
    settings = dataclasses.asdict(options)
    if options.folds or (subset == ALL_SPLITS and options.name in _TABLE_SOURCES):
        settings["split"] = "random"  # The predefined splits are then not read.
    if options.missing_patients == "refuse":
        settings["missing_patients"] = "separate"
    return _read_records(ScoringOptions(**settings), group_by, unit)


def load_evaluation_data(
    records: Records,
    metadata: pd.DataFrame,
    options: DataOptions,
    subset: str = ALL_SPLITS,
    group_by: Sequence[str] = (),
    unit: str = IMAGE,
) -> EvaluationData:
    """Decodes the split `subset` (or "all") of the records from `read_evaluation_records`."""
    table = records.table.reset_index(drop=True)
    predefined = None if options.folds else get_predefined_splits(table, options)
    other_splits: list[Split] = []
    if subset == ALL_SPLITS:
        dataset = _decode_subset(records, metadata, np.arange(len(table)), options)
    elif predefined is not None and (predefined == subset).any():
        dataset = _decode_subset(records, metadata, np.flatnonzero(predefined == subset), options)
    else:
        full_dataset = load_dataset(options, group_by, unit)
        other_splits = [split for name, split in full_dataset.splits.items() if name != subset]
        notice = (
            f"The data has no {subset} split of its own, so one was sampled from it, as training "
            f"would. {full_dataset.notice}"
        )
        splits = _make_test_only_splits(full_dataset.splits[subset])
        dataset = dataclasses.replace(full_dataset, **splits, notice=notice.strip())
    rows = pd.Index(table["id"]).get_indexer(pd.Index(dataset.test.ids))
    is_normal = _find_declared_normal(records, options)[rows]
    return EvaluationData(dataset=dataset, is_declared_normal=is_normal, other_splits=other_splits)


def _decode_subset(
    records: Records, metadata: pd.DataFrame, selected: np.ndarray, options: DataOptions
) -> Dataset:
    labels, targets = select_labels(records, options)
    rows = limit_rows(records.table, selected, options)
    decoded = decode_rows(records, metadata, rows, options)
    examples, duplicates = decoded.examples, decoded.duplicates
    if not len(kept_rows := np.setdiff1d(rows, decoded.bad_rows)):
        raise InputError(f"{records.origin}: none of the images can be read. Check the path.")
    groups = duplicates if options.copies == "drop" else []
    redundant = [row for group in groups for row in sorted(group, key=examples.ids.__getitem__)[1:]]
    patients = merge_linked_patients(pd.Series(examples.patients), duplicates)
    targets = resolve_uncertain(targets, options.uncertain, np.arange(0))
    examples = dataclasses.replace(examples, patients=patients, targets=targets)
    split = examples.take(np.setdiff1d(kept_rows, redundant))

    notices = [text for text in records.notices if text != PATIENT_PATTERN_NOTICE]
    notices = [_NARROW_INTERVALS_NOTICE if text == NO_PATIENTS_NOTICE else text for text in notices]
    if count := count_duplicates(duplicates):
        outcome = "were left out" if redundant else "are scored, as images of the same patient"
        notices.append(f"Copies of another image: {count:,}. They {outcome}.")
    dropped = {"as copies": len(redundant), "beyond data.max_images": len(selected) - len(rows)}
    records = dataclasses.replace(
        records,
        labels=labels,
        boxes=None,
        notices=tuple(notices),
        excluded_counts=records.excluded_counts | decoded.excluded_counts | dropped,
    )
    return _build_dataset(options.name, records, decoded, _make_test_only_splits(split))


def _make_test_only_splits(split: Split) -> dict[str, Any]:
    return {"train": split.take([]), "validation": split.take([]), "test": split}


def _find_declared_normal(records: Records, options: DataOptions) -> np.ndarray:
    """Returns where "no finding" is declared. All-zero targets alone do not declare it."""
    is_all_negative = (records.targets == 0).all(axis=1)
    if options.name in _IMPLICIT_NORMAL_SOURCES:
        return is_all_negative
    if options.name in _TABLE_SOURCES and records.source_rows is not None:
        rows = records.source_rows.loc[records.table.index]
        if column := find_column(rows, *(names.parse_name_list(options.labels) or CLASS_COLUMNS)):
            has_finding = rows[column].str.strip("[]'\" ").map(names.is_finding).to_numpy(bool)
            return is_all_negative & ~has_finding
    return np.zeros(len(is_all_negative), bool)
