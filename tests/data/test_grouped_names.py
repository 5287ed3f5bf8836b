"""Training, scoring and calibration apply one rule to grouped names and to error values as ids."""

import dataclasses
import uuid

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import sevjax
from sevjax.data.dataset import load_dataset, reload_dataset
from sevjax.data.options import DataOptions, LegacyOptions
from sevjax.data.splits import assign_splits
from sevjax.errors import InputError
from sevjax.tables.patient_ids import describe_grouped_ids, extract_ids, is_placeholder_id

ROW_COUNT = 600
WORDS = ["".join(word) for word in np.random.default_rng(0).choice(list("ghklmn"), (ROW_COUNT, 9))]


def is_grouped(ids, class_count=2):
    targets = np.eye(class_count)[np.arange(len(ids)) % class_count]
    return bool(describe_grouped_ids(pd.Series(ids, dtype="str"), targets, ("pattern", "column")))


@pytest.mark.parametrize("group_size", [2, 21, 30])
@pytest.mark.parametrize(
    "template",
    [
        "P{patient}_{image}",
        "P{patient}v{image}.png",
        "scans/P{patient}/{image}.png",
        "visit{image}_case{patient}.png",
        "person{patient}_virus_{row}.jpeg",
        "IM-{patient:04}-{image:04}.jpeg",
        "site2_{patient}_{image}.png",
        "{patient} ({image}).png",
        "{patient:05}/{image}.dcm",
        "{word}_{image}.png",
    ],
)
def test_grouped_names_are_detected_at_any_group_size(template, group_size):
    parts = [(row, *divmod(row, group_size)) for row in range(ROW_COUNT)]
    assert is_grouped(
        [
            template.format(row=row, patient=patient, image=image, word=WORDS[patient])
            for row, patient, image in parts
        ]
    )


@pytest.mark.parametrize(
    "template",
    [
        "{row}",
        "ISIC_{row:07}.jpg",
        "CHNCXR_{row:04}_{label}.png",
        "P{row}_1.png",
        "{label}_{row}.png",
        "{word}_{row}.png",
        "{word}/case{counter}_pa.png",
        "n0{label}/{row}.png",
        "batch{site}/{row}.png",
        "site{site}_{row}.png",
        "IMG_2021030{site}_{row:06}.jpg",
        "{uuid}.dcm",
        "1.2.840.{site}.{row}.dcm",
    ],
)
def test_ordinary_names_are_accepted(template):
    rng = np.random.default_rng(0)
    ids = [
        template.format(
            row=row,
            label=row % 30,
            word=WORDS[row % 30],
            counter=row // 30,
            site=row % 7,
            uuid=uuid.UUID(bytes=rng.bytes(16)),
        )
        for row in range(ROW_COUNT)
    ]
    assert not is_grouped(ids, class_count=30)


def test_scoring_and_calibration_need_patients_for_grouped_ids():
    rng = np.random.default_rng(0)
    ids = [f"P{row // 25}_{row % 25}" for row in range(ROW_COUNT)]
    predictions = pd.DataFrame({"id": ids, "Mass": rng.random(ROW_COUNT)})
    truth = pd.DataFrame({"id": ids, "Mass": rng.integers(2, size=ROW_COUNT)})
    with pytest.raises(InputError, match="'P0_0' and 'P0_1' may be of one patient"):
        sevjax.calibrate(predictions, truth, None, max_missed=0.3)
    with pytest.raises(InputError, match="'P0_0' and 'P0_1' may be of one patient"):
        sevjax.score(predictions, truth, None, bootstrap=20)


def write_table(root, names, **columns):
    for seed, name in enumerate(names):
        pixels = np.random.default_rng(seed).integers(0, 256, (12, 12), np.uint8)
        Image.fromarray(pixels).save(root / name)
    table = pd.DataFrame({"path": names, "label": np.arange(len(names)) % 2, **columns})
    table.to_csv(root / "labels.csv", index=False)
    return DataOptions(name="table", dir=str(root), image_size=8)


def test_training_needs_patients_for_grouped_names_unless_it_resumes(tmp_path):
    options = write_table(tmp_path, [f"P{row // 3}_{row % 3}.png" for row in range(30)])
    with pytest.raises(InputError, match=r"may be of one patient.*data\.patient_pattern"):
        load_dataset(options)
    grouped = load_dataset(dataclasses.replace(options, patient_pattern=r"(P\d+)_"))
    assert sum(grouped.build_summary()["patients"].values()) == 10
    fingerprint = load_dataset(dataclasses.replace(options, patient_column="none")).fingerprint
    assert reload_dataset(options, {"fingerprint": fingerprint}).fingerprint == fingerprint


@pytest.mark.parametrize("directory", ["kermany/train", "kermany/test", "kermany"])
def test_kermany_needs_patient_pattern(real_data, directory):
    with pytest.raises(InputError, match="may be of one patient"):
        load_dataset(DataOptions(name="folders", dir=str(real_data / directory)))


def test_spreadsheet_errors_are_missing_ids():
    errors = "#DIV/0! #NAME? #NUM! #NULL! #REF! #VALUE! #N/A #SPILL! #CALC! #GETTING_DATA #ERROR!"
    errors += " #BLOCKED! #WERT! #NV #N/D #¡DIV/0! #¿NOMBRE? #ДЕЛ/0! #div/0! Err:502 ####"
    assert is_placeholder_id(pd.Series(errors.split())).all()
    assert not is_placeholder_id(pd.Series(["#12", "#A0", "#AB", "DIV0", "Num", "ERR502"])).any()
    assert extract_ids(pd.Series(["#DIV/0!", "P7"]), r"\d+").tolist() == ["", "7"]


def test_training_rejects_spreadsheet_errors_unless_it_resumes(tmp_path):
    patients = ["#DIV/0!"] * 3 + [f"P{row // 3}" for row in range(27)]
    options = write_table(tmp_path, [f"{row}.png" for row in range(30)], patient=patients)
    with pytest.raises(InputError, match="'#DIV/0!' names no patient"):
        load_dataset(options)
    legacy = load_dataset(LegacyOptions(**vars(options)))
    table = pd.DataFrame({"id": range(30), "patient": patients})
    for name, rows in assign_splits(table, np.eye(2)[table["id"] % 2], options, "").items():
        assert legacy.splits[name].patients.tolist() == table["patient"][rows].tolist()
