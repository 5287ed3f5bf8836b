import shutil

import numpy as np
import pytest

from sevjax.data.dataset import load_dataset
from sevjax.data.options import DataOptions
from sevjax.errors import InputError


def test_chexpert_reads_frontal_rows_and_tests_on_valid(write_source, load_source, source_contents):
    data = load_source("chexpert", write_source("chexpert"))
    assert list(data.labels) == source_contents.labels
    assert source_contents.rows(data.test).tolist() == [32, 33, 34, 35, 36, 37, 38]
    assert data.excluded_counts == {"lateral": 5}
    for split in data.splits.values():
        rows = source_contents.rows(split)
        np.testing.assert_array_equal(split.targets, source_contents.targets[rows])
        assert split.patients.tolist() == [f"patient{row // 2 + 1:05d}" for row in rows]
        expected = [["F", 30 + row, "AP", f"patient{row // 2 + 1:05d}/study1"] for row in rows]
        assert split.metadata.values.tolist() == expected


@pytest.mark.parametrize(
    ("policy", "in_training", "in_test"),
    [("zeros", 0, 0), ("ones", 1, 1), ("ignore", -1, -1), ("smoothed", 0.7, -1)],
)
def test_uncertain_policy_sets_targets(
    write_source, load_source, source_contents, policy, in_training, in_test
):
    root = write_source("chexpert")
    data = load_source("chexpert", root, uncertain=policy)
    for split, value in ((data.train, in_training), (data.test, in_test)):
        targets = source_contents.targets[source_contents.rows(split)]
        np.testing.assert_allclose(split.targets, np.where(targets == -1, value, targets))
    assert data.validation.ids.tolist() == load_source("chexpert", root).validation.ids.tolist()


def test_chexpert_fingerprint_survives_moved_directories(write_source, load_source, tmp_path):
    root = write_source("chexpert")
    expected = load_source("chexpert", root).fingerprint
    (root / "train").rename(root / "batch 2")
    (root / "CheXpert-v1.0").mkdir()
    (root / "valid").rename(root / "CheXpert-v1.0" / "valid")
    assert load_source("chexpert", tmp_path).fingerprint == expected
    assert load_source("chexpert", root / "train.csv").fingerprint == expected


def test_chexpert_views_labels_and_paper_split_are_applied(
    write_source, load_source, source_contents
):
    root = write_source("chexpert")
    data = load_source("chexpert", root, views="all", labels="edema, Pleural_Effusion")
    assert data.labels == ("Edema", "Pleural Effusion")
    assert data.test.metadata["view"].tolist()[-2:] == ["AP", "LATERAL"]
    np.testing.assert_array_equal(data.test.targets, source_contents.targets[32:, [5, 10]])
    paper = load_source("chexpert", root, split="paper")
    assert paper.excluded_counts == {"lateral": 5, "in valid.csv": 7}
    assert source_contents.rows(paper.test).max() < 32


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("AP,", "AP,2", r"train.csv, line 2, column 'No Finding'"),
        ("Frontal,", "Front,", "line 2, column 'Frontal/Lateral'"),
        ("view2_frontal", "view1_frontal", "line 3.*also on line 2"),
        ("patient00001", "00001", "line 2.*is not a path"),
        ("Fracture", "Fractures", "no column 'Fracture'"),
        ("patient00001/study1", "patient00020/study2", "patient00020 is in train .* and test"),
    ],
)
def test_chexpert_errors_name_location(write_source, load_source, replace_text, old, new, message):
    root = write_source("chexpert")
    replace_text(root / "train.csv", old, new)
    with pytest.raises(InputError, match=message):
        load_source("chexpert", root)


def test_tfds_chexpert_matches_csv_chexpert(write_source, load_source, source_contents):
    from_csv, from_tfds = (
        load_source("chexpert", write_source("chexpert")),
        load_source("tfds", write_source("tfds_chexpert")),
    )
    assert (from_tfds.labels, from_tfds.hierarchy, from_tfds.channels) == (
        from_csv.labels,
        "chexpert",
        1,
    )
    for name, split in from_tfds.splits.items():
        assert split.patients.tolist() == from_csv.splits[name].patients.tolist()
        np.testing.assert_array_equal(
            split.targets, source_contents.targets[source_contents.rows(split)]
        )


def test_mimic_joins_labels_by_study(write_source, load_source, source_contents):
    data = load_source("mimic_cxr", write_source("mimic_cxr"))
    assert data.excluded_counts == {"in a study without labels": 2, "neither AP nor PA": 5}
    assert "untested" in data.notice
    assert source_contents.rows(data.validation).tolist() == list(range(24, 31))
    for split in data.splits.values():
        np.testing.assert_array_equal(
            split.targets, source_contents.targets[source_contents.rows(split) // 2 * 2]
        )
        assert split.metadata["study"].nunique() == len(set(source_contents.rows(split) // 2))


def test_chestxray14_reads_kaggle_layout(write_source, load_source, source_contents):
    data = load_source("chestxray14", write_source("chestxray14"))
    assert source_contents.rows(data.test).tolist() == list(range(32, 40))
    findings = [[data.labels[i] for i in np.flatnonzero(row)] for row in data.test.targets[:4]]
    assert findings == [
        [],
        ["Mass", "Nodule"],
        ["Pleural_Thickening"],
        ["Effusion", "Infiltration"],
    ]
    box = ["00000002_001.png", "Infiltration", 0.25, 0.5, 0.125, 0.0625]
    assert data.boxes.values.tolist() == [box]
    assert "do not compare" in data.notice


def test_chestxray14_loads_partial_download_without_boxes(write_source, load_source):
    root = write_source("chestxray14")
    shutil.rmtree(root / "images_001")
    (root / "BBox_List_2017.csv").unlink()
    assert load_source("chestxray14", root, skip_bad_images=True).excluded_counts == {"missing": 16}
    list_path = root / "train_val_list.txt"
    list_path.write_text("\r\n".join(list_path.read_text().split()[16:]), "utf-8-sig")
    data = load_source("chestxray14", root)
    assert data.excluded_counts == {"in neither split list": 16}
    assert data.boxes.empty


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("Data_Entry_2017_v2020.csv", "Mass|", "Mas|", "line 3.*Did you mean 'Mass'"),
        ("Data_Entry_2017_v2020.csv", "No Finding", "", "line 2.*a blank"),
        ("Data_Entry_2017_v2020.csv", ",0,1,", ",0,20,", "patient 00000020 is in train"),
        ("test_list.txt", "00000017_000", "00000099_000", "test_list.txt, line 1.*Data_Entry"),
        ("test_list.txt", "00000017_000", "00000001_000", "both .*train_val_list.*test_list"),
        ("BBox_List_2017.csv", ",256,", ",2560,", "BBox_List_2017.csv, line 2"),
    ],
)
def test_chestxray14_errors_name_location(
    write_source, load_source, replace_text, name, old, new, message
):
    root = write_source("chestxray14")
    replace_text(root / name, old, new)
    with pytest.raises(InputError, match=message):
        load_source("chestxray14", root)


def test_real_2017_table_loads_without_split_lists(real_data, load_source):
    data = load_source("chestxray14", real_data / "chestxray14_native")
    assert sum(map(len, data.splits.values())) == 12
    assert "split at random" in data.notice
    split = next(split for split in data.splits.values() if "00000004_000.png" in split.ids)
    row = split.ids.tolist().index("00000004_000.png")
    assert split.metadata.iloc[row].tolist() == ["M", 82, "AP"]
    assert [data.labels[i] for i in np.flatnonzero(split.targets[row])] == ["Mass", "Nodule"]


def test_real_subset_splits_and_fingerprint_are_stable(real_data, load_source):
    data = load_source("chestxray14", real_data / "chestxray14")
    assert data.build_summary()["sizes"] == {"train": 3490, "validation": 387, "test": 1239}
    assert (data.fingerprint, len(data.boxes)) == ("d9fe0ecb5db1610d", 984)


@pytest.mark.parametrize(
    ("name", "column", "values"),
    [("chexpert", "frontal/lateral", {"Frontal", "Lateral"}), ("mimic_cxr", "dicom_id", None)],
)
def test_source_column_is_kept_for_group_by(name, column, values, write_source):
    options = DataOptions(name=name, dir=str(write_source(name)), image_size=16, views="all")
    split = load_dataset(options, [column], "study").train
    assert set(split.metadata[column]) == (values or set(split.ids))
    with pytest.raises(InputError, match="no column or DICOM tag 'site'"):
        load_dataset(options, ["site"])
