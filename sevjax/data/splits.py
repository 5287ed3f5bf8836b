"""Assigns examples to patient-disjoint splits or to stratified cross-validation folds."""

import hashlib
from collections.abc import Iterable

import numpy as np
import pandas as pd

from sevjax.data.options import PAPER_FRACTIONS, DataOptions
from sevjax.errors import InputError

SPLITS = ("train", "validation", "test")
MIN_PATIENTS_TO_STRATIFY = 3


def assign_splits(
    table: pd.DataFrame, targets: np.ndarray, options: DataOptions, origin: str
) -> dict[str, np.ndarray]:
    """Returns the row indices of each of `SPLITS`, in ascending order.

    Args:
      table: The columns `id` and `patient`, and `split` if the data has predefined splits.
      targets: The [N, L] labels to stratify by.
      options: The split protocol, fractions, seed and `max_images`.
      origin: The file that error messages name.
    """
    validation_fraction, test_fraction = None, options.test_fraction
    if options.split == "random":
        validation_fraction = options.validation_fraction
    elif options.split == "paper":
        validation_fraction, test_fraction = PAPER_FRACTIONS[options.name]
    if options.folds:
        rows, validation_fraction = _hold_out_fold(table, targets, options, origin), None
    elif (predefined := get_predefined_splits(table, options)) is not None:
        _validate_disjoint_patients(table, options, origin)
        rows = {name: np.flatnonzero(predefined == name) for name in SPLITS}
        if not len(rows["test"]):  # The only predefined held-out split must not select checkpoints.
            rows["test"], rows["validation"] = rows["validation"], rows["test"]
    else:
        rows = {"train": np.arange(len(table)), "validation": np.arange(0), "test": np.arange(0)}

    def hold_out_split(name: str, image_count: float) -> None:
        if len(rows["train"]) and not len(rows[name]):
            patients, positive = table["patient"].iloc[rows["train"]], targets[rows["train"]] == 1
            salt = f"{options.split_seed}/{name}" + (f"/{options.fold}" if options.folds else "")
            is_held_out = _sample_patients(patients, positive, image_count, salt)
            rows[name], rows["train"] = rows["train"][is_held_out], rows["train"][~is_held_out]

    hold_out_split("test", test_fraction * len(table))
    if validation_fraction is None:
        hold_out_split("validation", options.validation_fraction * len(rows["train"]))
    else:
        hold_out_split("validation", validation_fraction * len(table))
    if not all(len(split) for split in rows.values()):
        sizes = ", ".join(f"{len(rows[name])} {name}" for name in SPLITS)
        raise InputError(
            f"{origin}: {table['patient'].nunique()} patients give {sizes} images, but no split "
            "may be empty. Add training images of more patients, or set data.split=random."
        )
    return {name: limit_rows(table, split, options) for name, split in rows.items()}


def get_predefined_splits(table: pd.DataFrame, options: DataOptions) -> pd.Series | None:
    """Returns each row's predefined split, or None if there is none or `data.split` ignores it."""
    return table["split"] if options.split in ("official", "expert") and "split" in table else None


def limit_rows(table: pd.DataFrame, rows: np.ndarray, options: DataOptions) -> np.ndarray:
    """Returns at most `data.max_images` of `rows`, sampled by a hash of their ids."""
    if not options.max_images:
        return rows
    order = argsort_by_hash(table["id"].iloc[rows].tolist(), f"{options.split_seed}/cap")
    return np.sort(rows.take(order[: options.max_images]))


def _hold_out_fold(
    table: pd.DataFrame, targets: np.ndarray, options: DataOptions, origin: str
) -> dict[str, np.ndarray]:
    """Holds out `data.fold`. `max_images` applies first, so all folds share the same rows."""
    rows = limit_rows(table, np.arange(len(table)), options)
    codes, names = pd.factorize(table["patient"].iloc[rows])
    if len(names) < options.folds:
        raise InputError(
            f"{origin}: {len(names)} patients cannot fill {options.folds} folds. Lower data.folds."
        )
    ranks = np.argsort(argsort_by_hash(names.tolist(), f"{options.split_seed}/folds"))[codes]
    is_test = assign_folds(ranks, targets[rows] == 1, options.folds) == options.fold - 1
    return {"train": rows[~is_test], "validation": np.arange(0), "test": rows[is_test]}


def assign_folds(patients: np.ndarray, positive: np.ndarray, fold_count: int) -> np.ndarray:
    """Assigns each patient to the fold with the fewest of their labels, rarest label first.

    This is iterative stratification (Sechidis et al., 2011), grouped by patient.

    Args:
      patients: int [N], each example's patient, numbered from 0 in a random order that breaks ties.
      positive: bool [N, L], each example's labels.
      fold_count: The number of folds.

    Returns:
      int [N], each example's fold.

    >>> assign_folds(np.array([0, 0, 1, 2, 2, 3]), np.array([[1], [1], [0], [1], [1], [0]]), 2)
    array([0, 0, 1, 1, 1, 0])
    """
    # Two extra labels, "no finding" and "any example", also balance the fold sizes.
    indicators = np.column_stack([positive, ~positive.any(axis=1), np.ones(len(patients), bool)])
    counts = np.zeros((patients.max() + 1, indicators.shape[1]), np.float32)
    rows, labels = np.nonzero(indicators)
    np.add.at(counts, (patients[rows], labels), 1)
    totals = np.maximum(counts.sum(axis=0), 1)
    # Patients with the largest fraction of a label are hardest to balance, so they go first.
    order = np.argsort(-(counts / totals).max(axis=1), kind="stable")

    fold_counts = np.zeros((fold_count, indicators.shape[1]))
    patient_folds = np.empty(len(counts), int)
    for patient in order:
        # The increase in the sum of squares of the fold's fraction of each label.
        cost = (fold_counts * (counts[patient] / totals**2)).sum(axis=1)
        patient_folds[patient] = cost.argmin()
        fold_counts[patient_folds[patient]] += counts[patient]
    return patient_folds[patients]


def argsort_by_hash(names: Iterable[str], salt: str) -> np.ndarray:
    """Returns a permutation that depends only on `names` and `salt`, not on row order or NumPy."""
    digests = b"".join(hashlib.sha256(f"{salt}/{name}".encode()).digest()[:8] for name in names)
    return np.argsort(np.frombuffer(digests, "<u8"))


def _sample_patients(
    patients: pd.Series, positive: np.ndarray, image_count: float, salt: str
) -> np.ndarray:
    """Returns a mask of about `image_count` rows, covering at least one patient but never all.

    Patients are taken in pseudorandom order, except that each label's first patient goes first: a
    rare label with no positive example in a split has no AUROC or threshold there.
    """
    codes, names = pd.factorize(patients)
    ranks = np.argsort(argsort_by_hash(names.tolist(), salt))[codes]
    order = np.arange(len(names))
    for has_label in positive.T:
        positive_ranks = np.unique(ranks[has_label])
        if len(positive_ranks) >= MIN_PATIENTS_TO_STRATIFY:
            order[positive_ranks[0]] = positive_ranks[0] - len(names)
    order = np.argsort(order)
    cumulative_rows = np.cumsum(np.bincount(ranks)[order])
    count = min(int(np.abs(cumulative_rows - image_count).argmin()) + 1, len(names) - 1)
    return np.isin(ranks, order[:count])


def _validate_disjoint_patients(table: pd.DataFrame, options: DataOptions, origin: str) -> None:
    pairs = table.drop_duplicates(["patient", "split"])
    shared = pairs[pairs.duplicated("patient", keep=False)]
    if len(shared):
        patient = shared["patient"].iloc[0]
        occurrences = shared[shared["patient"] == patient]
        locations = " and ".join(f"{row.split} ({row.id})" for row in occurrences.itertuples())
        pattern_hint = (
            " If the ids restart in each split's directory, make that directory a group of "
            "data.patient_pattern, as in '(train|test)/.*(person\\d+)'."
        )
        raise InputError(
            f"{origin}: patient {patient} is in {locations}; {shared['patient'].nunique()} "
            "patient(s) in all are in two splits, which would inflate the scores. Keep each "
            "patient in one split, or set data.split=random to re-split by patient."
            + (pattern_hint if options.patient_pattern or options.name == "folders" else "")
        )
