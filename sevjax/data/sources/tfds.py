"""Reads an image classification data set prepared by TensorFlow Datasets, without TensorFlow."""

import dataclasses
import hashlib
import io
import json
import threading
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import tensorflow_datasets as tfds
import tqdm

from sevjax.data.columns import SPLIT_ALIASES
from sevjax.data.filesystem import require_file, resolve_data_path
from sevjax.data.images.files import decode_image
from sevjax.data.options import DataOptions
from sevjax.data.patients import NO_PATIENTS_NOTICE
from sevjax.data.records import UNKNOWN, Records
from sevjax.data.sources import chexpert
from sevjax.errors import InputError
from sevjax.files.storage import get_cache_directory, write_json

EXPECTED_CONTENTS = "a prepared set's dataset_info.json, such as ~/tensorflow_datasets/NAME/VERSION"
CHEXPERT_CODES = {"uncertain": UNKNOWN, "positive": 1, "negative": 0, "unmentioned": 0}
PATIENT_FEATURES = ("patient", "patient_id", "subject_id")


def read(options: DataOptions) -> Records:
    root = resolve_data_path(options, EXPECTED_CONTENTS)
    directory = require_file(root, EXPECTED_CONTENTS, "dataset_info.json", depth=3).parent
    info, image_key, label_key, sources = _open_dataset(directory)
    feature = info.features[label_key]
    is_chexpert = list(feature.names) == list(CHEXPERT_CODES)
    patient_key = next((key for key in PATIENT_FEATURES if key in info.features), None)
    keys = [label_key, *(["name", "image_view"] if is_chexpert else filter(None, [patient_key]))]
    tables = [_index_split(info.splits[name], source, keys) for name, source in sources.items()]
    table = pd.concat(tables, ignore_index=True)
    classes = [np.atleast_1d(value).astype(int) for value in table[label_key]]

    if is_chexpert:
        table["id"] = table["name"].str.replace(chexpert.IMAGE_ID_PATTERN, r"\1", regex=True)
        table["patient"] = chexpert.parse_patient_ids(table["id"])
        table["lateral"] = table["image_view"] == info.features["image_view"].str2int("lateral")
        codes = CHEXPERT_CODES | ({"unmentioned": np.nan} if options.blank == "unknown" else {})
        targets = np.array(list(codes.values()), np.float32)[np.stack(classes)]
        records = chexpert.build_records(str(directory), table, targets, options)
    else:
        if patient_key:
            table["patient"] = table[patient_key].astype("str")
        # TFDS writes -1 where a competition withholds the label.
        is_labeled = np.array([(row >= 0).all() for row in classes])
        targets = np.zeros((len(table), feature.num_classes), np.float32)
        for target, row in zip(targets, classes, strict=True):
            target[row] = 1
        unlabeled_count = int((~is_labeled).sum())
        unused = [split.num_examples for name, split in info.splits.items() if name not in sources]
        records = Records(
            origin=str(directory),
            table=table[is_labeled],
            labels=tuple(feature.names),
            targets=targets[is_labeled],
            multi_label=isinstance(feature, tfds.features.Sequence),
            channels=1 if info.features[image_key].shape[-1] == 1 else 3,
            credit=f"{info.full_name}, from TensorFlow Datasets",
            notices=() if patient_key else (NO_PATIENTS_NOTICE,),
            excluded_counts={"unlabelled": unlabeled_count, "in other splits": sum(unused)},
        )

    locations = list(zip(*(records.table[key] for key in ("part", "position", "id")), strict=True))
    lock = threading.Lock()

    def decode_record(row: int, size: int, channels: int) -> np.ndarray:
        part, position, name = locations[row]
        with lock:
            stream = io.BytesIO(sources[part][position][image_key])
        stream.name = f"{directory}, {name}"
        return decode_image(stream, size, channels)

    return dataclasses.replace(records, decode=decode_record)


def _open_dataset(directory: Path) -> tuple[Any, str, str, dict[str, Any]]:
    """Returns the `DatasetInfo`, the image and label keys, and each split's data source.

    `tfds.data_source(name)` also calls `as_data_source`, but may first import the data set's
    builder or query the TFDS bucket.
    """
    try:
        builder = tfds.builder_from_directory(directory)
    except Exception as error:  # TFDS has no specific exception for corrupt metadata.
        raise InputError(f"{directory} is not a TFDS data set: {error}. Rebuild it.") from error
    info = builder.info
    if info.file_format != tfds.core.FileFormat.ARRAY_RECORD:
        raise InputError(
            f"{directory} is not in the array_record format, which reading without TensorFlow "
            f"requires. Rebuild it where TensorFlow is installed: tfds build {info.name} "
            "--file_format=array_record"
        )
    image_key = _find_feature_key(directory, info, "image", tfds.features.Image)
    label_key = _find_feature_key(directory, info, "label", tfds.features.ClassLabel)
    names = [name for name in info.splits if name.lower() in SPLIT_ALIASES]
    if not names:
        raise InputError(f"{directory} has the splits {', '.join(info.splits)} but no train.")
    decoders = {image_key: tfds.decode.SkipDecoding()}
    sources = {name: builder.as_data_source(name, decoders=decoders) for name in names}
    return info, image_key, label_key, sources


def _find_feature_key(directory: Path, info: Any, default_key: str, feature_type: type) -> str:
    """Returns the supervised key of `feature_type`, or else `default_key`, or the only such key."""
    elements = {
        key: feature.feature if type(feature) is tfds.features.Sequence else feature
        for key, feature in info.features.items()
    }
    keys = [key for key, element in elements.items() if isinstance(element, feature_type)]
    preferred = [key for key in (*(info.supervised_keys or ()), default_key) if key in keys]
    if not preferred and len(keys) != 1:
        raise InputError(
            f"{directory} has the features {', '.join(info.features)}; it needs one "
            f"{feature_type.__name__} feature, or one named {default_key!r}."
        )
    return (preferred or keys)[0]


def _index_split(split: Any, source: Any, keys: list[str]) -> pd.DataFrame:
    """Returns the features `keys` of a split. They are cached, since this reads every record."""
    shards = [Path(path) for path in split.filepaths]
    if missing := [str(shard) for shard in shards if not shard.is_file()]:
        raise InputError(f"{', '.join(missing)}: not found. Prepare the set again.")
    signatures = [(shard, shard.stat().st_size, shard.stat().st_mtime_ns) for shard in shards]
    key = hashlib.sha256(repr((signatures, keys)).encode()).hexdigest()[:24]
    path = get_cache_directory() / "tfds" / f"{key}.json"
    if not path.exists():
        examples = tqdm.tqdm(source, f"Reading {split.name}", unit=" records", delay=1)
        try:
            rows = [[_to_json_value(example[key]) for key in keys] for example in examples]
        except (RuntimeError, ValueError, IndexError) as error:
            raise InputError(f"{shards[0]} is corrupt: {error}. Prepare it again.") from error
        write_json(path, rows)
    table = pd.DataFrame(json.loads(path.read_bytes()), columns=keys)
    return table.assign(
        id=[f"{split.name}_{position:06d}" for position in range(len(table))],
        file=np.repeat(np.array(list(map(str, shards)), object), split.shard_lengths),
        split=SPLIT_ALIASES[split.name.lower()],
        part=split.name,
        position=range(len(table)),
    )


def _to_json_value(value: Any) -> Any:
    return value.decode() if isinstance(value, bytes) else np.asarray(value).tolist()
