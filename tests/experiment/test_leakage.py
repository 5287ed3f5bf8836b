"""Leakage detection by content. Most runs here are directories written without training."""

import dataclasses
import json
import shutil
import stat
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from sevjax.data.dataset import hold_out_calibration_split, load_dataset
from sevjax.data.options import DataOptions
from sevjax.errors import InputError
from sevjax.experiment.leakage import find_overlap, validate_no_leakage, write_leakage_record

ROW_COUNT = 60
SEQUENTIAL_IDS = [str(row // 2 + 1) for row in range(ROW_COUNT)]
RECORD_NUMBERS = [f"{4_000_037 + 7919 * (row // 2)}" for row in range(ROW_COUNT)]


@pytest.fixture
def write_dataset(tmp_path):
    """Writes a table of 0.png, 1.png and so on, with pixels and labels generated from `seeds`."""

    def write_table(name, seeds, patients=SEQUENTIAL_IDS):
        (tmp_path / name).mkdir()
        labels = []
        for row, seed in enumerate(seeds):
            pixels = np.random.default_rng(seed).integers(0, 256, (12, 12), np.uint8)
            Image.fromarray(pixels).save(tmp_path / name / f"{row}.png")
            labels.append("ab"[pixels[0, 0] % 2])
        table = {"path": [f"{row}.png" for row in range(ROW_COUNT)], "label": labels}
        table |= {"patient": patients} if patients else {}
        pd.DataFrame(table).to_csv(tmp_path / name / "labels.csv", index=False)
        return DataOptions("table", str(tmp_path / name), image_size=8)

    return write_table


@pytest.fixture
def write_run(tmp_path):
    """Writes a run directory; with `record=False`, without `seen.json`, like the first release."""

    def write_run(name, options, start_from="", record=True):
        directory, data = tmp_path / name, load_dataset(options)
        directory.mkdir()
        model = {"fingerprint": data.fingerprint, "hierarchy": {"labels": data.labels}}
        config = {"data": vars(options), "train": {"start_from": start_from}}
        (directory / "model.json").write_text(json.dumps(model))
        (directory / "config.json").write_text(json.dumps(config | {"inference": {"method": ""}}))
        for file, split in (("truth.csv", data.test), ("validation_truth.csv", data.validation)):
            pd.DataFrame(split.truth, split.ids, data.labels).rename_axis("id").to_csv(
                directory / file
            )
        if record:
            write_leakage_record(directory, data, filter(None, [start_from]))
        return str(directory)

    return write_run


def load_variant(options, **changes):
    return load_dataset(dataclasses.replace(options, **changes))


@pytest.mark.parametrize("record", [True, False])
def test_overlapping_images_are_found_at_any_size_and_name(write_dataset, write_run, record):
    first = write_dataset("first", range(ROW_COUNT), patients=None)
    run, held_out = write_run("run", first, record=record), set(load_variant(first).test.ids)
    validate_no_leakage(run, load_variant(first, image_size=11))
    renamed = load_variant(
        write_dataset("renamed", range(ROW_COUNT)[::-1]), image_size=20, channels=3
    )
    overlap = find_overlap(run, renamed.train)
    names = [f"{ROW_COUNT - 1 - int(name[:-4])}.png" for name in renamed.train.ids]
    assert overlap.images.tolist() == [name not in held_out for name in names]
    expected_patients = np.isin(renamed.train.patients, renamed.train.patients[overlap.images])
    assert overlap.patients.tolist() == expected_patients.tolist()
    assert overlap.is_exact
    with pytest.raises(InputError, match="trained or validated on the patients of"):
        validate_no_leakage(run, load_variant(first, split_seed=1))


@pytest.mark.parametrize("record", [True, False])
def test_id_collisions_with_another_hospital_are_not_overlap(write_dataset, write_run, record):
    run = write_run("run", write_dataset("first", range(ROW_COUNT)), record=record)
    other = load_variant(write_dataset("other", range(100, 100 + ROW_COUNT)), split_seed=1)
    validate_no_leakage(run, other)
    overlap = find_overlap(run, other.train)
    assert overlap.id_collisions.any()
    assert not overlap.patients.any()


def test_new_images_of_known_patients_are_found_by_distinctive_ids(write_dataset, write_run):
    first = write_dataset("first", range(ROW_COUNT), RECORD_NUMBERS)
    run, held_out = write_run("run", first), set(load_variant(first).test.patients)
    later = load_variant(
        write_dataset("later", range(100, 100 + ROW_COUNT), RECORD_NUMBERS), split_seed=1
    ).train
    overlap = find_overlap(run, later)
    assert overlap.patients.tolist() == [patient not in held_out for patient in later.patients]
    assert not overlap.images.any()


def test_sequential_ids_are_matched_once_an_image_is_shared(write_dataset, write_run):
    first = write_dataset("first", range(ROW_COUNT))
    run, held_out = write_run("run", first), set(load_variant(first).test.patients)
    later = load_variant(write_dataset("later", [0, *range(101, 100 + ROW_COUNT)]), split_seed=1)
    for name, split in later.splits.items():
        others = [other for key, other in later.splits.items() if key != name]
        overlap = find_overlap(run, split, others)
        assert overlap.patients.tolist() == [patient not in held_out for patient in split.patients]


@pytest.mark.parametrize("record", [True, False])
def test_record_includes_runs_started_from(write_dataset, write_run, record):
    first = write_dataset("first", range(ROW_COUNT))
    start = write_run("start", first, record=record)
    tuned = write_run("tuned", write_dataset("other", range(100, 100 + ROW_COUNT)), start)
    shutil.rmtree(start)
    assert find_overlap(tuned, load_variant(first).train).images.all()
    validate_no_leakage(tuned, load_variant(first))


def test_truth_tables_are_used_without_record_or_data(write_dataset, write_run, tmp_path):
    first = write_dataset("first", range(ROW_COUNT))
    run = write_run("run", first, record=False)
    moved = dataclasses.replace(first, dir=str(shutil.move(first.dir, tmp_path / "moved")))
    validate_no_leakage(run, load_variant(moved))
    validate_no_leakage(
        run, load_variant(write_dataset("other", range(100, 100 + ROW_COUNT)), split_seed=1)
    )
    with pytest.raises(InputError, match="may have trained on"):
        validate_no_leakage(run, load_variant(moved, split_seed=1))
    assert not find_overlap(run, load_variant(moved).test).is_exact


def test_run_stores_no_patient_id_and_keeps_image_ids_private(make_experiment, deterministic_run):
    data = load_dataset(make_experiment().data)
    assert find_overlap(deterministic_run, data.train).images.all()
    assert not find_overlap(deterministic_run, data.test).patients.any()
    names = []
    for file, split in (("truth.csv", data.test), ("validation_truth.csv", data.validation)):
        table = pd.read_csv(deterministic_run / file, dtype=str)
        assert table["id"].tolist() == split.ids.tolist()
        assert not table.isin(set(split.patients)).any(axis=None)
        assert (pd.factorize(table["patient"])[0] == pd.factorize(split.patients)[0]).all()
        names.append(set(table["patient"]))
    assert not names[0] & names[1]
    files_with_ids = [
        path for path in deterministic_run.glob("*.*") if b"phantom_" in path.read_bytes()
    ]
    for file in *files_with_ids, deterministic_run / "seen.json":
        assert stat.S_IMODE(file.stat().st_mode) == 0o600, file


def test_calibration_patients_overlap_but_may_calibrate_again(write_dataset, write_run):
    options = write_dataset("first", range(ROW_COUNT), RECORD_NUMBERS)
    run, (remaining, calibration) = (
        write_run("run", options),
        hold_out_calibration_split(load_variant(options), 0.3, seed=0),
    )
    write_leakage_record(Path(run), remaining, [], calibration)
    later = load_variant(write_dataset("later", range(100, 100 + ROW_COUNT), RECORD_NUMBERS)).train
    assert find_overlap(run, calibration).images.all()
    assert find_overlap(run, later).patients[np.isin(later.patients, calibration.patients)].all()
    with pytest.raises(InputError, match="test images"):
        validate_no_leakage(run, dataclasses.replace(remaining, test=calibration))
    validate_no_leakage(run, dataclasses.replace(remaining, test=calibration), "calibration")
    with pytest.raises(InputError, match="calibration images"):
        validate_no_leakage(
            run, dataclasses.replace(remaining, test=remaining.train), "calibration"
        )
