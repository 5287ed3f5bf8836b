"""No patient and no duplicate image may occur in two splits."""

import shutil

import numpy as np
import pandas as pd
import pydicom
import pytest
from PIL import Image

from sevjax.errors import InputError
from sevjax.tables.patient_ids import find_unused_patient_column, is_placeholder_id

ROW_COUNT = 36
NOISE = np.random.default_rng(0).integers(0, 256, (ROW_COUNT, 12, 12), np.uint8)
PATIENTS = [f"P{row // 3}" for row in range(ROW_COUNT)]


def save_image(path, pixels, **tags):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix != ".dcm":
        return Image.fromarray(pixels).save(path)
    file = pydicom.Dataset()
    file.SOPClassUID = pydicom.uid.DigitalXRayImageStorageForPresentation
    file.set_pixel_data(pixels, "MONOCHROME2", 8)
    file.update(tags)
    return file.save_as(path, enforce_file_format=True)


@pytest.fixture
def write_table(tmp_path):
    """Returns a function that writes a table of `ROW_COUNT` distinct images with extra columns."""
    for row in range(ROW_COUNT):
        save_image(tmp_path / f"{row}.png", NOISE[row])

    def write_csv(**columns):
        rows = {
            "path": [f"{row}.png" for row in range(ROW_COUNT)],
            "label": ["a", "b"] * (ROW_COUNT // 2),
        }
        pd.DataFrame(rows | columns).to_csv(tmp_path / "labels.csv", index=False)
        return tmp_path / "labels.csv"

    return write_csv


@pytest.fixture
def write_dicoms(tmp_path):
    """Returns a function that writes class directories of DICOM files, or PNGs for None ids."""

    def write_files(ids, **tags):
        for row, patient in enumerate(ids):
            path = tmp_path / "ab"[row % 2] / f"{row}.{'png' if patient is None else 'dcm'}"
            save_image(
                path,
                NOISE[row],
                PatientID=patient,
                **{keyword: values[row] for keyword, values in tags.items()},
            )
        return tmp_path

    return write_files


def get_split_by_row(data):
    """Maps the row number in each image's file name to its split."""
    return {
        int(name.rpartition("/")[2].partition(".")[0]): split_name
        for split_name, split in data.splits.items()
        for name in split.ids
    }


def is_patient_disjoint(data):
    splits = get_split_by_row(data)
    return len({(row // 3, split) for row, split in splits.items()}) == len(
        {row // 3 for row in splits}
    )


@pytest.mark.parametrize(
    "value",
    [
        "NA",
        "n/a",
        "#N/A",
        "<NA>",
        "NaN",
        "NULL",
        "None",
        "-",
        "?",
        ".",
        "-1",
        "-999",
        "unknown",
        "Not available",
        "ANONYMOUS",
        "Anonymized^Patient",
        "ANON",
        "xxxx",
        "no id",
        "ＮＡ",
        "",
    ],
)
def test_placeholder_ids_count_as_missing(value):
    ids = pd.Series([value, "ANON17", "Nana", "王伟", "0", "0", "999", "P-1"])
    assert is_placeholder_id(ids).tolist() == [True] + [False] * 7


def test_filler_number_is_missing_only_if_dominant():
    assert not is_placeholder_id(pd.Series([*"000011122"])).any()
    assert is_placeholder_id(pd.Series([*"0000000111"])).tolist() == [True] * 7 + [False] * 3


def test_partly_missing_ids_require_policy(write_table, load_source):
    path = write_table(patient=[*PATIENTS[:30], "NA", "", "n/a", "NA", "?", "-1"])
    with pytest.raises(InputError, match=r"line 32.*'NA'.*6 of 36.*missing_patients=drop"):
        load_source("table", path)
    dropped = load_source("table", path, missing_patients="drop")
    assert sorted(get_split_by_row(dropped)) == list(range(30))
    assert dropped.excluded_counts == {"without a patient id": 6}
    assert dropped.test.targets[:, 1].tolist() == [int(name[:-4]) % 2 for name in dropped.test.ids]
    separate = load_source("table", path, missing_patients="separate")
    assert sum(separate.build_summary()["patients"].values()) == 10 + 6
    assert "6 images have no patient id" in separate.notice


@pytest.mark.parametrize("placeholder", ["", "Anonymous", "000000", None])
@pytest.mark.parametrize("known_count", [9, 27])
def test_partly_missing_dicom_ids_require_policy(
    write_dicoms, load_source, placeholder, known_count
):
    root = write_dicoms([placeholder] * (ROW_COUNT - known_count) + PATIENTS[-known_count:])
    with pytest.raises(
        InputError, match=rf"a/0\.\w+ names no patient. {ROW_COUNT - known_count} of 36"
    ):
        load_source("folders", root)
    data = load_source("folders", root, missing_patients="drop")
    assert len(get_split_by_row(data)) == known_count
    assert is_patient_disjoint(data)


def test_corrupt_dicom_counts_as_unreadable_not_missing_id(write_dicoms, load_source):
    root = write_dicoms(PATIENTS)
    (root / "a/0.dcm").write_text("corrupt")
    assert load_source("folders", root, skip_bad_images=True).excluded_counts == {"unreadable": 1}


def test_alternative_dicom_tags_identify_patients(write_dicoms, load_source):
    assert "own patient" in load_source("folders", write_dicoms(["ID1"] * ROW_COUNT)).notice
    root = write_dicoms(["ID1"] * ROW_COUNT, PatientName=PATIENTS)
    with pytest.raises(InputError, match="patient_column=PatientName"):
        load_source("folders", root)
    assert is_patient_disjoint(load_source("folders", root, patient_column="PatientName"))
    root = write_dicoms([f"ID{row // 9}" for row in range(ROW_COUNT)])
    with pytest.raises(InputError, match="only 4 DICOM Patient IDs"):
        load_source("folders", root)
    assert is_patient_disjoint(load_source("folders", root, patient_column="PatientID"))


def test_image_outside_patient_directories_is_rejected(tmp_path, load_source):
    for row in range(ROW_COUNT):
        save_image(
            tmp_path / "ab"[row % 2] / (PATIENTS[row] if row else "") / f"{row}.png", NOISE[row]
        )
    with pytest.raises(InputError, match=r"directory of a/0\.png names no patient"):
        load_source("folders", tmp_path)


@pytest.mark.parametrize(
    "name",
    [
        "patient_name",
        "pt_id",
        "case_id",
        "person_id",
        "PatientKey",
        "PTID",
        "subj",
        "anon_patient_id",
        "StudyInstanceUID",
        "id_patient",
        "lesion_id",
        "medical_record_number",
        "Patient#",
        "case",
        "id",
        "AccessionNumber",
        "NHS_no",
        *("Patienten-ID", "paciente", "患者ID", "hadm_id", "eid", "UHID", "DOB", "Unit No"),
    ],
)
def test_patient_like_column_names_are_detected(name):
    assert find_unused_patient_column(pd.DataFrame({name: PATIENTS}), [name]) == name
    for non_id_values in (range(ROW_COUNT), ["case", "control"] * 18, ["NA"] * ROW_COUNT):
        assert not find_unused_patient_column(pd.DataFrame({name: non_id_values}), [name])
    assert not find_unused_patient_column(
        pd.DataFrame({name: PATIENTS}), [name], pd.Series(PATIENTS)
    )


@pytest.mark.parametrize(
    "name",
    [
        "PatientAge",
        "patient_weight",
        "site_id",
        "hospital_id",
        "scanner",
        "lesion",
        "StudyDate",
        *("class_id", "valid", "covid", "thyroid", "rad_id"),
        "path",
    ],
)
def test_other_column_names_are_not_patient_columns(name):
    assert not find_unused_patient_column(pd.DataFrame({name: PATIENTS}), [name])


def test_unread_patient_column_is_rejected(write_table, load_source):
    path = write_table(pt_id=PATIENTS)
    with pytest.raises(InputError, match=r"set data\.patient_column to 'pt_id'"):
        load_source("table", path)
    named = load_source("table", path, patient_column="PT_ID")
    assert is_patient_disjoint(named)
    assert not named.notice
    assert not is_patient_disjoint(load_source("table", path, patient_column="none"))
    with pytest.raises(InputError, match="Did you mean 'pt_id'"):
        load_source("table", path, patient_column="pat_id")


def test_pattern_extracts_patients_from_names_and_columns(write_table, load_source):
    assert (
        sum(
            load_source("table", write_table(), patient_pattern=r"^\d")
            .build_summary()["patients"]
            .values()
        )
        == 10
    )
    path = write_table(study=[f"{patient}-{row}" for row, patient in enumerate(PATIENTS)])
    assert is_patient_disjoint(
        load_source("table", path, patient_column="study", patient_pattern="(.*)-")
    )
    with pytest.raises(InputError, match=r"0\.png names no patient.*patient_pattern match"):
        load_source("table", path, patient_pattern=r"\d\d")
    with pytest.raises(InputError, match="not a regular expression"):
        load_source("table", path, patient_pattern="(")
    with pytest.raises(InputError, match="unset for mnist"):
        load_source("mnist", patient_pattern="a")


@pytest.mark.parametrize("template", ["patient{}_{}.png", "sub-{:02}_{}.png", "{:08}_{:03}.png"])
@pytest.mark.parametrize("source", ["folders", "table"])
def test_common_file_name_formats_need_no_pattern(tmp_path, load_source, template, source):
    names = [
        f"{'ab'[row % 2]}/{template.format(row // 3 + 1, row % 3)}" for row in range(ROW_COUNT)
    ]
    for name, pixels in zip(names, NOISE, strict=True):
        save_image(tmp_path / name, pixels)
    path = tmp_path
    if source == "table":
        path = tmp_path / "labels.csv"
        pd.DataFrame({"path": names, "label": [name[0] for name in names]}).to_csv(
            path, index=False
        )

    data = load_source(source, path)
    patients_by_split = [
        {names.index(name) // 3 for name in split.ids} for split in data.splits.values()
    ]
    assert sum(map(len, patients_by_split)) == ROW_COUNT // 3
    assert "read from the images' names" in data.notice
    assert (
        sum(load_source(source, path, patient_column="none").build_summary()["patients"].values())
        == ROW_COUNT
    )


@pytest.mark.parametrize("suffix", [".png", ".bmp", ".dcm"])
def test_duplicates_share_split_in_any_format_and_size(tmp_path, load_source, suffix):
    for row in range(ROW_COUNT):
        save_image(
            tmp_path / "ab"[row % 2] / f"{row}{suffix if row % 3 else '.png'}", NOISE[row // 3]
        )
    small, large = (load_source("folders", tmp_path, image_size=size) for size in (8, 21))
    assert is_patient_disjoint(small)
    assert small.fingerprint == large.fingerprint
    assert small.build_summary()["copies"] == 24
    assert "12 image(s) differ in their labels" in small.notice
    dropped = load_source("folders", tmp_path, copies="drop")
    assert sorted(row // 3 for row in get_split_by_row(dropped)) == list(range(12))
    assert dropped.excluded_counts == {"as copies": 24}
    capped = load_source("folders", tmp_path, max_images=12)
    assert is_patient_disjoint(capped)
    assert (
        len(get_split_by_row(capped)) + capped.excluded_counts["beyond data.max_images"]
        == ROW_COUNT
    )


def test_jpeg_saved_as_png_is_duplicate(write_table, load_source, tmp_path):
    path = write_table(path=["0.jpg", *(f"{row}.png" for row in range(1, ROW_COUNT))])
    Image.fromarray(NOISE[0]).resize((301, 277), Image.Resampling.BICUBIC).save(tmp_path / "0.jpg")
    with Image.open(tmp_path / "0.jpg") as image:
        image.save(tmp_path / "1.png")
    assert [
        load_source("table", path, image_size=size).duplicate_count for size in (8, 16, 64)
    ] == [
        1,
        1,
        1,
    ]


def test_images_equal_only_when_downscaled_are_not_duplicates(write_table, load_source, tmp_path):
    path, images = (
        write_table(split=["train"] * 30 + ["test"] * 6),
        np.full((2, 200, 200), 90, np.uint8),
    )
    images[1, 70, 70] = 99
    save_image(tmp_path / "0.png", images[0])
    save_image(tmp_path / "35.png", images[1])
    data = load_source("table", path, image_size=8)
    decoded = np.concatenate([split.get_images(slice(None)) for split in data.splits.values()])
    assert len(np.unique(decoded, axis=0)) == ROW_COUNT - 1
    assert data.duplicate_count == 0


def test_chain_of_duplicates_merges_patients(write_table, load_source, tmp_path):
    path = write_table(patient=PATIENTS)
    for patient in range(5):
        shutil.copy(tmp_path / f"{3 * patient + 1}.png", tmp_path / f"{3 * patient + 3}.png")
    for seed in range(3):
        data = load_source("table", path, split_seed=seed)
        assert len({get_split_by_row(data)[row] for row in range(18)}) == 1
        assert sum(data.build_summary()["patients"].values()) == 7


def test_blank_images_do_not_merge_patients(write_table, load_source, tmp_path):
    path = write_table(patient=PATIENTS)
    for row in range(0, ROW_COUNT, 3):
        save_image(tmp_path / f"{row}.png", 0 * NOISE[row])
    assert sum(load_source("table", path).build_summary()["patients"].values()) == 12


def test_duplicates_across_predefined_splits_require_policy(write_table, load_source, tmp_path):
    path = write_table(patient=PATIENTS, split=["train"] * 30 + ["test"] * 6)
    shutil.copy(tmp_path / "35.png", tmp_path / "1.png")
    with pytest.raises(InputError, match=r"train \(1\.png\) and test \(35\.png\).*copies=drop"):
        load_source("table", path)
    data = load_source("table", path, copies="drop")
    assert sorted(get_split_by_row(data)) == list(range(3, ROW_COUNT))
    assert len(data.test) == 6
    assert data.excluded_counts == {"as copies": 1, "of patients with a copy in another split": 2}


def test_kermany_duplicates_and_patients_are_detected(real_data, load_source):
    data = load_source("folders", real_data / "kermany", image_size=8, patient_column="none")
    assert data.duplicate_count == 10
    images = [
        {image.tobytes() for image in split.get_images(slice(None))}
        for split in data.splits.values()
    ]
    assert sum(map(len, images)) == len(set.union(*images)) == 1514
    with pytest.raises(InputError, match="restart in each split's directory"):
        load_source(
            "folders", real_data / "kermany", image_size=8, patient_pattern=r"person\d+|IM-\d+"
        )
    pattern = r"(train|test)/.*/(person\d+_[a-z]+|.*IM-\d+)"
    data = load_source("folders", real_data / "kermany", image_size=8, patient_pattern=pattern)
    assert data.build_summary()["patients"]["test"] == 428 - 1  # One duplicate has two ids.


@pytest.mark.parametrize("spelling", ["'P{}", "\u200bP{}", "p {}", "P-{}", '="P{}"'])
def test_id_spelling_variants_are_one_patient(write_table, load_source, spelling):
    ids = [spelling.format(row // 3) if row % 3 else f"P{row // 3}" for row in range(ROW_COUNT)]
    data = load_source("table", write_table(patient=ids))
    assert sum(data.build_summary()["patients"].values()) == ROW_COUNT // 3


def test_unique_patient_column_does_not_hide_grouping_column(write_table, load_source):
    path = write_table(patient_id=range(1, ROW_COUNT + 1), mrn=PATIENTS)
    with pytest.raises(InputError, match=r"to 'mrn'.*set it to patient_id"):
        load_source("table", path)
    assert is_patient_disjoint(load_source("table", path, patient_column="mrn"))
    load_source(
        "table",
        write_table(patient_id=range(1, ROW_COUNT + 1), visit_no=[1, 2, 3] * (ROW_COUNT // 3)),
    )


def test_unique_dicom_patient_ids_do_not_hide_shared_study(write_dicoms, load_source):
    studies = [f"1.2.{row // 3}" for row in range(ROW_COUNT)]
    root = write_dicoms([f"A{row}" for row in range(ROW_COUNT)], StudyInstanceUID=studies)
    with pytest.raises(InputError, match="patient_column=StudyInstanceUID"):
        load_source("folders", root)
