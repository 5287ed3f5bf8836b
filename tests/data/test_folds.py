import shutil

import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import StratifiedGroupKFold

from sevjax.data.options import DataOptions
from sevjax.data.splits import assign_folds, assign_splits
from sevjax.errors import InputError


def make_cohort(seed, image_count=900):
    """Returns a table and targets, with 1 to about 30 images per patient and correlated labels."""
    rng = np.random.default_rng(seed)
    patients = (300 * rng.random(image_count) ** 1.6).astype(int)
    has_label = (rng.random((300, 4)) < [0.4, 0.15, 0.08, 0.04])[patients]
    table = pd.DataFrame({"id": np.arange(image_count), "patient": patients}).astype("str")
    return table.assign(split="train"), np.float32(has_label & (rng.random(has_label.shape) < 0.8))


def assign_all_folds(table, targets, folds, **options):
    settings = (DataOptions(folds=folds, fold=fold + 1, **options) for fold in range(folds))
    return [assign_splits(table, targets, fold_options, "") for fold_options in settings]


@pytest.mark.parametrize(("seed", "folds"), [(0, 2), (1, 3), (2, 5), (3, 10)])
def test_folds_partition_patients(seed, folds):
    table, targets = make_cohort(seed)
    assignments = assign_all_folds(table, targets, folds, split_seed=seed)
    test_patients = [
        patient for rows in assignments for patient in set(table["patient"][rows["test"]])
    ]
    assert sorted(test_patients) == sorted(set(table["patient"]))
    assert sorted(np.concatenate([rows["test"] for rows in assignments])) == list(range(len(table)))
    for rows in assignments:
        assert sorted(np.concatenate(list(rows.values()))) == list(range(len(table)))
        assert sum(table["patient"][split].nunique() for split in rows.values()) == len(
            test_patients
        )
    reversed_order = assign_all_folds(
        table[::-1].reset_index(drop=True), targets[::-1], folds, split_seed=seed
    )
    assert set(len(table) - 1 - reversed_order[0]["test"]) == set(assignments[0]["test"])


@pytest.mark.parametrize("seed", range(4))
def test_folds_balance_size_and_labels(seed):
    table, targets = make_cohort(seed)
    tests = [rows["test"] for rows in assign_all_folds(table, targets, 5)]
    assert [len(rows) for rows in tests] == pytest.approx([180] * 5, rel=0.05)
    positive_counts = np.array([targets[rows].sum(axis=0) for rows in tests])
    max_per_patient = pd.DataFrame(targets).groupby(table["patient"]).sum().max()
    assert (np.ptp(positive_counts, axis=0) <= max_per_patient).all()
    other = assign_all_folds(table, targets, 5, split_seed=1)[0]["test"]
    assert len(set(other) & set(tests[0])) < 120


@pytest.mark.parametrize("seed", range(3))
def test_class_balance_matches_scikit_learn(seed):
    table, targets = make_cohort(seed)
    classes, patients = (
        targets.sum(axis=1).clip(0, 2).astype(int),
        pd.factorize(table["patient"])[0],
    )
    reference = np.empty(len(table), int)
    for fold, (_, rows) in enumerate(StratifiedGroupKFold(5).split(classes, classes, patients)):
        reference[rows] = fold
    actual = assign_folds(patients, np.eye(3, dtype=bool)[classes], 5)
    spreads = [
        np.ptp(pd.crosstab(folds, classes).to_numpy(), axis=0) for folds in (actual, reference)
    ]
    assert (spreads[0] <= spreads[1] + 1).all()


@pytest.mark.parametrize("max_images", [0, 30])
def test_duplicates_share_fold_despite_predefined_splits(
    write_source, load_source, source_contents, max_images
):
    root = write_source("table")
    for original in range(0, 16, 2):
        shutil.copy(root / f"scans/{original}.png", root / f"scans/{39 - original}.png")
    folds = [
        load_source("table", root, folds=3, fold=fold, max_images=max_images) for fold in (1, 2, 3)
    ]
    assert len({name for data in folds for name in data.test.ids}) == (max_images or 40)
    assert sum(len(data.test) for data in folds) == (max_images or 40)
    for data in folds:
        split_rows = [set(source_contents.rows(split)) for split in data.splits.values()]
        assert sum(map(len, split_rows)) == len(set.union(*split_rows))


def test_invalid_fold_options_are_rejected(write_source, load_source):
    with pytest.raises(InputError, match="20 patients cannot fill 21 folds"):
        load_source("table", write_source("table"), folds=21)
    for settings in ({"folds": 1}, {"folds": 3, "fold": 4}, {"fold": 2}):
        with pytest.raises(InputError, match=f"data.{list(settings)[-1]} is"):
            DataOptions(**settings)
    with pytest.raises(InputError, match=r"cannot have data\.folds"):
        DataOptions(split="paper", folds=5)
