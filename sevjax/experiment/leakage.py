"""Records the data that a run learned from, and detects overlap with it by content, not by name."""

import dataclasses
import hashlib
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import scipy

from sevjax.data import perceptual_hash
from sevjax.data.dataset import Dataset, reload_dataset
from sevjax.data.decoding import Split
from sevjax.data.options import DataOptions
from sevjax.errors import InputError
from sevjax.experiment.run_directory import RunDirectory
from sevjax.files import storage
from sevjax.files.migrations import upgrade_config, upgrade_leakage_entry
from sevjax.tables.io import parse_numeric_columns, read_table
from sevjax.tables.labeled_table import compute_patient_keys

HASH_DIGITS = 16
MAX_EVIDENCE_IMAGES = 256
NEIGHBOR_OFFSETS = (*range(-10, 0), *range(1, 11))
ID_OVERLAP_SIGNIFICANCE = 1e-3
MIN_DISTINCTIVE_ID_LENGTH = 5
MIN_LABEL_AGREEMENT = 0.9
# In bits of a perceptual hash. A record has no pixels with which to verify a match, so it omits
# each hash that is not distinctive: within `MIN_PATIENT_DISTANCE` of another patient's.
MAX_MATCH_DISTANCE, MIN_PATIENT_DISTANCE = 40, 52


@dataclasses.dataclass(frozen=True)
class DatasetHashes:
    """One run's data, as sorted lists of hashes, which are salted unless perceptual.

    Attributes:
      salt: Differs between datasets, so that no precomputed table of hashes serves for two.
      image_size: The size at which the images were hashed.
      channel_count: The number of channels with which they were hashed.
      images: The pixels of each training, validation or calibration image.
      perceptual: The distinctive perceptual hashes of those images.
      patients: The patient ids of those images.
      pairs: Each (image, patient id) of any split. A dataset that contains one of these pairs uses
        the same patient ids as this run.
      calibration_only: The image and patient hashes that only guarantees were fitted on.
    """

    salt: str
    image_size: int
    channel_count: int
    images: list[str]
    perceptual: list[str]
    patients: list[str]
    pairs: list[str]
    calibration_only: list[str]

    def drop_calibration(self) -> Self:
        """Returns only the hashes of the data that influenced the weights."""
        remaining: dict[str, Any] = {
            field: sorted(set(getattr(self, field)).difference(self.calibration_only))
            for field in ("images", "perceptual", "patients")
        }
        return dataclasses.replace(self, **remaining, calibration_only=[])


@dataclasses.dataclass(frozen=True)
class HeldOutHashes:
    """The evidence in the truth tables of a run that has no record, and whose data is unavailable.

    Attributes:
      ids: A hash of the id of each validation and test image.
      rows: A hash of each such id together with the image's labels.
      test_ids: The entries of `ids` that belong to the test split.
    """

    ids: list[str]
    rows: list[str]
    test_ids: list[str]


type LeakageEntry = DatasetHashes | HeldOutHashes

# The key under which `seen.json` stores each field. No key may ever change.
_STORED_KEYS: dict[type, dict[str, str]] = {
    DatasetHashes: {
        "salt": "salt",
        "image_size": "image_size",
        "channel_count": "channels",
        "images": "images",
        "perceptual": "perceptual",
        "patients": "patients",
        "pairs": "pairs",
        "calibration_only": "only_calibrated",
    },
    HeldOutHashes: {"ids": "ids", "rows": "rows", "test_ids": "test"},
}


def _serialize_entry(entry: LeakageEntry) -> dict[str, Any]:
    return {key: getattr(entry, field) for field, key in _STORED_KEYS[type(entry)].items()}


def _parse_entry(content: dict[str, Any]) -> LeakageEntry:
    entry_class = DatasetHashes if "salt" in content else HeldOutHashes
    return entry_class(**{field: content[key] for field, key in _STORED_KEYS[entry_class].items()})


def write_leakage_record(
    run_path: Path, dataset: Dataset, source_runs: Iterable[str], calibration: Split | None = None
) -> None:
    """Records the run's data, and that of the `source_runs` whose weights it starts from."""
    inherited = (entry for source in source_runs for entry in _read_leakage_record(source))
    entries = [_hash_dataset(dataset, calibration), *inherited]
    unique = [entry for index, entry in enumerate(entries) if entry not in entries[:index]]
    content = {"format": storage.FORMAT_VERSION, "parts": list(map(_serialize_entry, unique))}
    storage.write_json(RunDirectory(run_path).leakage_file, content, private=True)


def _read_leakage_record(
    run_path: str | os.PathLike[str], visited: tuple[Path, ...] = ()
) -> list[LeakageEntry]:
    """Reads or reconstructs a run's record. `visited` breaks cycles among the source runs."""
    run = RunDirectory.open_finished(run_path)
    with storage.wrap_schema_errors(run, "a run directory"):
        if run.leakage_file.is_file():
            stored = storage.read_versioned_json(run.leakage_file)["parts"]
            return [_parse_entry(upgrade_leakage_entry(content)) for content in stored]
        if not run.config_file.is_file():
            return _hash_truth_tables(run)
        config = upgrade_config(storage.read_json(run.config_file))
        visited = run.path.resolve(), *visited
        entries = _rehash_dataset(run, config) or _hash_truth_tables(run)
        for source in map(Path, list_source_runs(config)):
            if RunDirectory(source).has_model and source.resolve() not in visited:
                entries += _read_leakage_record(source, visited)
        return entries


def list_source_runs(config: dict[str, Any]) -> list[str]:
    """Returns the run directories from which a nested `config` takes weights."""
    inference = config["inference"]
    members = inference["member_runs"] if inference["method"] == "ensemble" else ()
    return [run_path for run_path in (config["train"]["start_from"], *members) if run_path]


def _hash_dataset(dataset: Dataset, calibration: Split | None = None) -> DatasetHashes:
    image_size, channel_count = dataset.train.image_shape
    splits = dataset.splits | ({} if calibration is None else {"calibration": calibration})
    digests = {name: splits[name].compute_digests(image_size, channel_count) for name in splits}
    salt = hashlib.sha256(b"".join(digests["train"])).hexdigest()[:HASH_DIGITS]
    images, perceptual, patients, pairs, calibration_only = (set[str]() for _ in range(5))
    ambiguous = _find_ambiguous_hashes(list(splits.values()))
    for name, split in splits.items():
        keys = _get_patient_keys(split)
        pairs.update(_hash_pairs(salt, digests[name], keys))
        if name == "test":
            continue
        new_images = {_hash_texts(salt, digest.hex()) for digest in digests[name]} - images
        new_patients = {_hash_texts(salt, key) for key in set(keys) if key} - patients
        new_perceptual = _encode_hashes(split.get_perceptual_hashes()) - ambiguous - perceptual
        if name == "calibration":
            calibration_only = new_images | new_perceptual | new_patients
        perceptual |= new_perceptual
        images |= new_images
        patients |= new_patients
    return DatasetHashes(
        salt=salt,
        image_size=image_size,
        channel_count=channel_count,
        images=sorted(images),
        perceptual=sorted(perceptual),
        patients=sorted(patients),
        pairs=sorted(pairs),
        calibration_only=sorted(calibration_only),
    )


def _encode_hashes(hashes: np.ndarray) -> set[str]:
    return {row.tobytes().hex() for row in hashes[hashes.any(axis=1)]}


def _find_ambiguous_hashes(splits: list[Split]) -> set[str]:
    """Returns the perceptual hashes that are close to the hash of another patient's image."""
    hashes = np.concatenate([split.get_perceptual_hashes() for split in splits])
    pairs = perceptual_hash.find_similar_pairs(hashes, MIN_PATIENT_DISTANCE)
    patients = np.concatenate([split.patients for split in splits])[pairs]
    return _encode_hashes(hashes[pairs[patients[:, 0] != patients[:, 1]].ravel()])


def _match_perceptual_hashes(entry: DatasetHashes, split: Split) -> np.ndarray:
    """Returns bool [N], true for each image that is a near-duplicate of a recorded one."""
    buffer = bytes.fromhex("".join(entry.perceptual))
    recorded = np.frombuffer(buffer, np.uint8).reshape(-1, perceptual_hash.HASH_BYTES)
    hashes = np.concatenate([split.get_perceptual_hashes(), recorded])
    pairs = perceptual_hash.find_similar_pairs(hashes, MAX_MATCH_DISTANCE)
    components = perceptual_hash.label_components(pairs, len(hashes))
    return np.isin(components[: len(split)], components[len(split) :])


def _get_patient_keys(split: Split) -> list[str]:
    """Returns each image's normalized patient id, or "" where the image id substitutes for it."""
    keys = np.full(len(split), "", object)
    has_patient = ~pd.Series(split.patients, dtype=object).isin(split.ids).to_numpy()
    keys[has_patient] = compute_patient_keys(pd.Series(split.patients[has_patient], dtype="str"))
    return keys.tolist()


def _hash_texts(*texts: str) -> str:
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()[:HASH_DIGITS]


def _hash_pairs(salt: str, digests: list[bytes], patient_keys: list[str]) -> list[str]:
    pairs = zip(digests, patient_keys, strict=True)
    return [_hash_texts(salt, digest.hex(), key) for digest, key in pairs if key]


def _hash_rows(ids: Iterable[str], truth: np.ndarray) -> list[str]:
    """Hashes each id together with the indices of its positive labels."""
    rows = zip(ids, truth == 1, strict=True)
    return [_hash_texts(image_id, *map(str, np.flatnonzero(labels))) for image_id, labels in rows]


def _rehash_dataset(run: RunDirectory, config: dict[str, Any]) -> list[LeakageEntry]:
    """Hashes the data that `config` names, if it is unchanged since the run."""
    options, group_by = config["data"], config["evaluation"]["group_by"]
    fingerprint = storage.read_json(run.model_file).get("fingerprint")
    try:
        dataset = reload_dataset(DataOptions(**options), {"fingerprint": fingerprint}, group_by)
    except InputError:
        return []
    return [_hash_dataset(dataset)] if dataset.fingerprint == fingerprint else []


def _hash_truth_tables(run: RunDirectory) -> list[LeakageEntry]:
    if not run.truth_file.is_file():
        return []
    files = run.truth_file, run.get_table_files("validation")[1]
    label_count = len(storage.read_json(run.model_file)["hierarchy"]["labels"])
    split_ids, rows = [], []
    for table in (read_table(file) for file in files if file.is_file()):
        split_ids.append(sorted(map(_hash_texts, table.iloc[:, 0])))
        truth = parse_numeric_columns(table, list(table)[1 : 1 + label_count])
        rows += _hash_rows(table.iloc[:, 0], truth)
    ids = sorted(id_hash for hashes in split_ids for id_hash in hashes)
    return [HeldOutHashes(ids=ids, rows=sorted(rows), test_ids=split_ids[0])]


class Overlap(NamedTuple):
    """Masks, each bool [N], of a split's overlap with a run's training, validation or calibration.

    Attributes:
      images: The run used this image, under any name, or a re-encoded or resized version of it.
      patients: The run used this image's patient. It includes `images`.
      id_collisions: Not in `patients`, but with a patient id that the run's data also used, as
        happens when two hospitals both number patients from 1.
      is_exact: False if the run, or one that it started from, has no record and its data is
        unavailable. Its tables then show only whether this is the same dataset, by ids and labels.
    """

    images: np.ndarray
    patients: np.ndarray
    id_collisions: np.ndarray
    is_exact: bool

    def format_error(self, run: object, split: Split, split_description: str) -> str:
        """Returns the first sentence of an error about the overlap of `split` with `run`."""
        example_id = split.ids[self.patients.argmax()]
        images = f"{self.patients.sum():,} of {split_description}, such as {example_id!r}"
        if not self.is_exact:
            return f"{run} used the same data, so it may have trained on {images}."
        return (
            f"{run}, or a run that it started from, trained or validated on the patients of "
            f"{images}, and on {self.images.sum():,} of the images themselves."
        )


def find_overlap(
    run_path: str | os.PathLike[str],
    split: Split,
    other_splits: Sequence[Split] = (),
    weights_only: bool = False,
) -> Overlap:
    """Returns the overlap of `split` with the data of a finished run, or any that it started from.

    Images are matched by their pixels. A patient is matched through such an image, or by id if both
    datasets use the same patient ids: they share an (image, id) pair, or significantly many ids.

    Args:
      run_path: The run directory.
      split: The images to check, at any size.
      other_splits: More splits of the same dataset, as evidence that it is related to the run's.
      weights_only: Ignores the patients that only a guarantee was fitted on.
    """
    entries = _read_leakage_record(run_path)
    images, patients, collisions = np.zeros((3, len(split)), bool)
    for entry in entries:
        if isinstance(entry, HeldOutHashes):
            images |= _find_possible_overlap(entry, split, other_splits)
            continue
        entry = entry.drop_calibration() if weights_only else entry
        digests = split.compute_digests(entry.image_size, entry.channel_count)
        keys = _get_patient_keys(split)
        hashes = (_hash_texts(entry.salt, digest.hex()) for digest in digests)
        images |= _is_in(hashes, entry.images) | _match_perceptual_hashes(entry, split)
        is_same_id = _is_known_patient(entry, keys)
        collisions |= is_same_id
        if is_same_id.any() and _shares_patient_ids(entry, digests, keys, other_splits):
            patients |= is_same_id
    matched_patients = set(split.patients[images])
    patients |= np.array([patient in matched_patients for patient in split.patients], bool)
    is_exact = bool(entries) and all(isinstance(entry, DatasetHashes) for entry in entries)
    collisions &= ~patients
    return Overlap(images=images, patients=patients, id_collisions=collisions, is_exact=is_exact)


def validate_no_leakage(run_path: str, dataset: Dataset, role: str = "test") -> None:
    """Rejects a run that learned from `dataset.test`, whose `role` is "test" or "calibration"."""
    # A guarantee is always refitted, so the same patients may calibrate it again.
    other_splits, weights_only = [dataset.train, dataset.validation], role == "calibration"
    overlap = find_overlap(run_path, dataset.test, other_splits, weights_only)
    if overlap.patients.any():
        problem = overlap.format_error(run_path, dataset.test, f"this run's {role} images")
        hint = f"or a table whose column 'split' keeps those patients out of the {role} split"
        if not overlap.is_exact:
            hint = "or, if this is other data, restore the run's data at its data.dir"
        raise InputError(f"{problem} Use its data.* settings, {hint}.")


def _is_in(hashes: Iterable[str], recorded: Sequence[str]) -> np.ndarray:
    return np.fromiter(map(set(recorded).__contains__, hashes), bool)


def _is_known_patient(entry: DatasetHashes, patient_keys: Iterable[str]) -> np.ndarray:
    return _is_in((_hash_texts(entry.salt, key) for key in patient_keys), entry.patients)


def _shares_patient_ids(
    entry: DatasetHashes, digests: list[bytes], keys: list[str], other_splits: Sequence[Split]
) -> bool:
    pairs = _hash_pairs(entry.salt, digests, keys)
    for split in other_splits:
        sample = split.take(slice(None, None, len(split) // MAX_EVIDENCE_IMAGES + 1))
        sample_digests = sample.compute_digests(entry.image_size, entry.channel_count)
        pairs += _hash_pairs(entry.salt, sample_digests, _get_patient_keys(sample))
    shares_pair = bool(_is_in(pairs, entry.pairs).any())
    return shares_pair or _is_id_overlap_significant(entry, sorted(set(keys) - {""}))


def _is_id_overlap_significant(entry: DatasetHashes, ids: list[str]) -> bool:
    """Runs a binomial test of whether the run had `ids` more often than their numeric neighbors.

    Two hospitals that both number from 1 share the neighbors of an id as often as the id itself.
    """
    shared = [key for key, known in zip(ids, _is_known_patient(entry, ids), strict=True) if known]
    neighbors = (neighbor for key in ids for neighbor in _list_neighbor_ids(key))
    if not (is_known := _is_known_patient(entry, neighbors)).any():
        return max(map(len, shared)) >= MIN_DISTINCTIVE_ID_LENGTH
    p_value = scipy.special.bdtrc(len(shared) - 1, len(ids), is_known.mean())
    return bool(p_value < ID_OVERLAP_SIGNIFICANCE)


def _list_neighbor_ids(patient_id: str) -> list[str]:
    """Offsets the last number in `patient_id`: p017 gives p016, p018 and so on."""
    if not (match := re.fullmatch(r"(.*?)([0-9]{1,18})([^0-9]*)", patient_id)):
        return []
    prefix, digits, suffix = match.groups()
    width = len(digits) if digits.startswith("0") else 0
    numbers = (int(digits) + offset for offset in NEIGHBOR_OFFSETS)
    return [f"{prefix}{number:0{width}}{suffix}" for number in numbers if number > 0]


def _find_possible_overlap(
    entry: HeldOutHashes, split: Split, other_splits: Sequence[Split]
) -> np.ndarray:
    """Selects every image outside the run's test split, if this is the run's own dataset."""
    shared_count = agreeing_count = 0
    for candidate in split, *other_splits:
        shared_count += _is_in(map(_hash_texts, candidate.ids), entry.ids).sum()
        agreeing_count += _is_in(_hash_rows(candidate.ids, candidate.truth), entry.rows).sum()
    is_same_dataset = agreeing_count > MIN_LABEL_AGREEMENT * shared_count
    return is_same_dataset & ~_is_in(map(_hash_texts, split.ids), entry.test_ids)
