import numpy as np
import pandas as pd
import pytest

from sevjax.data.options import SOURCES, DataOptions
from sevjax.data.splits import assign_splits
from sevjax.errors import InputError


def make_cohort(image_count, patient_count, seed=0):
    rng = np.random.default_rng(seed)
    table = {"id": np.arange(image_count), "patient": rng.integers(patient_count, size=image_count)}
    return pd.DataFrame(table).astype("str"), np.float32(rng.random((image_count, 3)) < 0.1)


@pytest.mark.parametrize("seed", range(5))
def test_splits_partition_patients_in_any_row_order(seed):
    table, targets = make_cohort(600, 150, seed)
    options = DataOptions(split_seed=seed)
    rows = assign_splits(table, targets, options, "")
    assert sorted(np.concatenate(list(rows.values()))) == list(range(600))
    assert sum(table["patient"][split].nunique() for split in rows.values()) == len(
        set(table["patient"])
    )
    assert [len(split) for split in rows.values()] == pytest.approx([432, 48, 120], abs=8)
    reversed_order = assign_splits(table[::-1].reset_index(drop=True), targets[::-1], options, "")
    assert all(set(599 - reversed_order[name]) == set(rows[name]) for name in rows)


@pytest.mark.parametrize(
    ("options", "images", "sizes"),
    [
        (DataOptions("chexpert", split="paper"), 191_027, [149_425, 16_603, 25_001]),
        (DataOptions("chestxray14", split="paper"), 20_000, [18_700, 1_200, 100]),
        (DataOptions(split="random", validation_fraction=0.3), 1_000, [500, 300, 200]),
    ],
)
def test_protocols_ignore_predefined_splits(options, images, sizes):
    table, targets = make_cohort(images, images // 3)
    rows = assign_splits(table.assign(split="test"), targets, options, "")
    assert [len(split) for split in rows.values()] == pytest.approx(sizes, abs=8)


@pytest.mark.parametrize("seed", range(5))
def test_rare_label_occurs_in_every_split(seed):
    table, targets = make_cohort(2000, 10**9, seed)
    targets[:, 0] = np.arange(2000) < 8
    rows = assign_splits(table, targets, DataOptions(split_seed=seed), "")
    assert all(targets[split, 0].any() for split in rows.values())


def test_max_images_keeps_subset_of_each_split():
    table, targets = make_cohort(600, 150)
    unlimited = assign_splits(table, targets, DataOptions(), "")
    for name, rows in assign_splits(table, targets, DataOptions(max_images=100), "").items():
        assert len(rows) == min(100, len(unlimited[name]))
        assert set(rows) <= set(unlimited[name])


@pytest.mark.parametrize(
    "settings",
    [
        {"name": "chexpret"},
        {"image_size": 0},
        {"channels": 2},
        {"validation_fraction": float("nan")},
        {"name": "mnist", "split": "paper"},
        {"split": "random", "validation_fraction": 0.5, "test_fraction": 0.5},
    ],
)
def test_invalid_options_are_rejected(settings):
    with pytest.raises(InputError, match=f"data.{list(settings)[-1]}"):
        DataOptions(**settings)


@pytest.mark.parametrize("name", [name for name in SOURCES if "phantoms" not in name])
def test_invalid_data_directory_is_rejected(name, load_source, tmp_path):
    with pytest.raises(InputError, match="absent does not exist"):
        load_source(name, tmp_path / "absent")
    with pytest.raises(InputError, match=tmp_path.name):
        load_source(name, tmp_path)
    (tmp_path / "notes.txt").write_text("notes")
    with pytest.raises(InputError, match=tmp_path.name):
        load_source(name, tmp_path / "notes.txt")
    if "mnist" not in name:
        with pytest.raises(InputError, match=r"needs --config\.data\.dir"):
            load_source(name)
