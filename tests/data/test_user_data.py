import numpy as np
import pandas as pd
import pytest

from sevjax.errors import InputError


@pytest.fixture
def rewrite_table(write_source):
    """Returns a function that replaces columns of the `table` layout. None drops a column."""
    path = write_source("table") / "labels.csv"

    def rewrite_columns(**columns):
        frame = pd.read_csv(path).assign(**columns)
        frame.drop(columns=[name for name, value in columns.items() if value is None]).to_csv(
            path, index=False
        )
        return path

    return rewrite_columns


NO_BINARY_COLUMNS = dict.fromkeys(["Mass", "Nodule", "Effusion"])


def test_binary_columns_are_multi_label(write_source, load_source, source_contents):
    dataset = load_source("table", write_source("table"))
    assert (dataset.labels, dataset.multi_label) == (("Mass", "Nodule", "Effusion"), True)
    assert (dataset.channels, dataset.notice, dataset.hierarchy) == (1, "", "")
    assert dataset.test.ids.tolist() == [f"scans/{row}.png" for row in range(32, 40)]
    for split in dataset.splits.values():
        rows = source_contents.rows(split)
        expected = np.stack([rows % 2, rows % 3 == 0, rows % 5 == 0], axis=1)
        np.testing.assert_array_equal(split.targets, expected)


def test_class_names_are_case_insensitive(rewrite_table, load_source):
    path = rewrite_table(
        **NO_BINARY_COLUMNS, Diagnosis=["grade 10", "grade 2", "Grade 2", "grade_10"] * 10
    )
    dataset = load_source("table", path)
    assert (dataset.labels, dataset.multi_label) == (("grade 2", "grade 10"), False)
    assert dataset.test.targets.argmax(axis=1).tolist() == [1, 0, 0, 1] * 2


def test_unicode_and_metadata_variants_are_normalized(rewrite_table, load_source):
    variants = {"Sex": ["F", "female.", "\uff26", "?"], "Age": ["30", "3e+01", "360M", "411"]}
    variants["label"] = ["e\u0301\xa0b", "é b", "c", "c"]
    dataset = load_source(
        "table",
        rewrite_table(
            **NO_BINARY_COLUMNS, **{name: value * 10 for name, value in variants.items()}
        ),
    )
    assert dataset.labels == ("c", "é b")
    assert dataset.test.metadata[:4].fillna({"sex": "", "age": 0}).values.tolist() == [
        *[["F", 30]] * 3,
        ["", 0],
    ]


def test_binary_values_accept_exponent_notation(rewrite_table, load_source):
    dataset = load_source("table", rewrite_table(Mass=["1.000e+00", "0.000e+00"] * 20))
    assert dataset.test.targets[:2, 0].tolist() == [1, 0]


def test_list_column_is_multi_label(rewrite_table, load_source):
    dataset = load_source(
        "table", rewrite_table(**NO_BINARY_COLUMNS, labels=["b|a", "", "No Finding", "B"] * 10)
    )
    assert (dataset.labels, dataset.multi_label) == (("a", "b"), True)
    assert dataset.test.targets[:4].tolist() == [[1, 1], [0, 0], [0, 0], [0, 1]]


def test_python_list_literals_are_parsed(rewrite_table, load_source):
    values = ["['Mass', 'pleural effusion']", "[]", "nan", "[' Mass']"]
    dataset = load_source("table", rewrite_table(**NO_BINARY_COLUMNS, Labels=values * 10))
    assert (dataset.labels, dataset.multi_label) == (("Mass", "pleural effusion"), True)
    assert dataset.test.targets[:4].tolist() == [[1, 1], [0, 0], [-1, -1], [1, 0]]


def test_label_column_with_uncertain_values_is_binary(rewrite_table, load_source):
    dataset = load_source("table", rewrite_table(**NO_BINARY_COLUMNS, label=[1, 0, -1, 0] * 10))
    assert (dataset.labels, dataset.test.targets[:4, 0].tolist()) == (("label",), [1, 0, -1, 0])


@pytest.mark.parametrize(
    "header", ["image,level", "id_code,diagnosis", "scan,dr", "image,level,,notes"]
)
def test_mostly_zero_grades_are_classes(write_source, load_source, source_contents, header):
    path, grades = (
        write_source("table") / "labels.csv",
        [0, 0, 0, 0, 0, 1, 2, 0] * 4 + [0] * 7 + [-1],
    )
    path.write_text("\n".join([header, *(f"{row},{grade}" for row, grade in enumerate(grades))]))
    dataset = load_source("table", path)
    assert (dataset.labels, dataset.multi_label) == (("0", "1", "2"), False)
    assert dataset.excluded_counts == {"class not known": 1}
    for split in dataset.splits.values():
        assert split.targets.argmax(axis=1).tolist() == [
            grades[row] for row in source_contents.rows(split)
        ]


@pytest.mark.parametrize("table_format", ["values", "boxes", "readers", "compound ids", "workbook"])
def test_long_tables_and_workbooks_are_read(
    write_source, load_source, source_contents, table_format
):
    path = write_source("table") / "labels.csv"
    frame = pd.read_csv(path)[["Path", *NO_BINARY_COLUMNS]]
    rows = frame.melt("Path", var_name="class_name")
    findings = rows.assign(class_name=rows["class_name"].where(rows["value"] == 1, "No finding"))
    findings = findings.drop(columns="value")
    ids = rows["Path"].str.extract(r"(\d+)")[0] + "_" + rows["class_name"]
    tables = {
        "values": rows,
        "boxes": findings.assign(x_min=rows.index, y_min=0),
        "readers": pd.concat(
            [
                findings.assign(rad_id=1),
                findings.assign(rad_id=2),
                findings.assign(rad_id=3, class_name="Mass"),
            ]
        ),
        "compound ids": pd.DataFrame({"ID": ids, "Label": rows["value"]}),
    }
    if table_format == "workbook":
        path.unlink()
        frame.to_excel(path.with_suffix(".xlsx"))
    else:
        tables[table_format].to_csv(path, index=False)
    dataset = load_source("table", path.parent)
    assert sorted(dataset.labels) == sorted(NO_BINARY_COLUMNS)
    expected = frame[list(dataset.labels)].to_numpy()[source_contents.rows(dataset.train)]
    np.testing.assert_array_equal(dataset.train.targets, expected)


def test_blank_beside_zeros_requires_blank_option(rewrite_table, load_source):
    assert load_source("table", rewrite_table(Mass=["1", ""] * 20)).test.targets[
        :2, 0
    ].tolist() == [1, 0]
    path = rewrite_table(Mass=["0", "", "-1", "NA"] * 10)
    with pytest.raises(InputError, match=r"line 3, column 'Mass'.*data\.blank"):
        load_source("table", path)
    for blank, expected in (("negative", 0), ("unknown", -1)):
        targets = load_source("table", path, blank=blank, uncertain="ones").test.targets
        assert targets[:4, 0].tolist() == [0, expected, 1, -1]


def test_one_hot_columns_are_single_label(rewrite_table, load_source):
    dataset = load_source("table", rewrite_table(Nodule=[1, 0] * 20, Effusion=None))
    assert not dataset.multi_label


def test_unread_columns_are_reported_and_labels_are_selectable(rewrite_table, load_source):
    path = rewrite_table(Scanner="GE", Width=2048, Mass=["yes", "no", "NA", "no"] * 10)
    dataset = load_source("table", path)
    assert "Scanner, Width" in dataset.notice
    assert dataset.test.targets[:4, 0].tolist() == [1, 0, -1, 0]
    assert load_source("table", path, labels="effusion,mass").labels == ("Effusion", "Mass")


@pytest.mark.parametrize("path_format", ["scans\\{}.png", "./scans/{}.png", "{}.png", "{}", "ROOT"])
def test_path_formats_resolve_to_images(
    rewrite_table, load_source, source_contents, tmp_path, path_format
):
    path_format = path_format.replace("ROOT", f"{tmp_path}/table/scans/{{}}.png")
    dataset = load_source(
        "table", rewrite_table(Path=[path_format.format(row) for row in range(40)])
    )
    assert source_contents.rows(dataset.test).tolist() == list(range(32, 40))
    assert str(tmp_path) not in dataset.test.ids[0]


def test_path_does_not_match_image_in_other_directory(rewrite_table, load_source, source_contents):
    path = rewrite_table()
    (path.parent / "other").mkdir()
    (path.parent / "scans/3.png").rename(path.parent / "other/3.png")
    with pytest.raises(InputError, match=r"scans/3\.png: not found"):
        load_source("table", path)
    source_contents.save(path.parent / "scans/3.png", 9)
    with pytest.raises(InputError, match=r"'3\.png' could be"):
        load_source("table", rewrite_table(Path=[f"{row}.png" for row in range(40)]))


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"Mass": [2] + [0, 1, 1] * 13}, "line 2, column 'Mass'"),
        ({"Patient": ["p19"] + [f"P{row // 2}" for row in range(1, 40)]}, "p19 is in train"),
        ({"Patient": [""] + ["P"] * 39}, "line 2.*names no patient"),
        ({"Patient": "P", "Split": None}, "1 patients give"),
        ({"Split": ["train"] * 39 + ["tset"]}, "line 41.*'tset'"),
        (
            {"Path": ["./scans/1.png"] + [f"scans/{row}.png" for row in range(1, 40)]},
            "also on line 2",
        ),
        (
            {**NO_BINARY_COLUMNS, "label": ["a", "b", "a, b", "b"] * 10},
            "line 4.*one label or several",
        ),
        (
            {**NO_BINARY_COLUMNS, "label": ["a", "b", "a@b", "b"] * 10},
            "line 4.*one label or several",
        ),
        ({**NO_BINARY_COLUMNS, "label": ["a", "b", "", "b"] * 10}, "line 4.*is not a class"),
        (NO_BINARY_COLUMNS, "Name the label columns"),
    ],
)
def test_invalid_tables_are_rejected_with_location(rewrite_table, load_source, columns, message):
    with pytest.raises(InputError, match=message):
        load_source("table", rewrite_table(**columns))


def test_missing_patient_ids_produce_notice(rewrite_table, load_source):
    dataset = load_source("table", rewrite_table(Patient=None, Split=None))
    assert "own patient" in dataset.notice
    assert dataset.build_summary()["sizes"] == {"train": 29, "validation": 3, "test": 8}


def test_split_directories_keep_color_channels(
    write_source, load_source, source_contents, tmp_path
):
    root = write_source("folders")
    source_contents.save(root / "train" / ".ipynb_checkpoints" / "1.png", 1)
    (root / "train" / "wart" / "._2.png").write_text("resource fork")
    (root / "train" / "wart" / "Thumbs.db").write_text("")
    (root / "test" / "wart").rename(root / "test" / "Wart")
    dataset = load_source("folders", tmp_path)
    assert [label.lower() for label in dataset.labels] == ["melanoma", "naevus", "wart"]
    assert (dataset.channels, dataset.excluded_counts) == (3, {"not an image file": 1})
    assert sorted(source_contents.rows(dataset.validation)) == list(range(24, 32))
    assert dataset.test.get_images([0])[0, 0, 0].tolist() == [5 * 32, 0, 200]
    for split in dataset.splits.values():
        np.testing.assert_array_equal(split.targets.argmax(axis=1), source_contents.rows(split) % 3)


def test_class_directories_without_splits_are_split(write_source, load_source):
    dataset = load_source("folders", write_source("folders") / "train")
    assert dataset.build_summary()["sizes"] == {"train": 17, "validation": 2, "test": 5}
    assert dataset.test.targets.any(axis=0).all()


def test_class_named_like_split_is_a_class(tmp_path, load_source, source_contents):
    for row in range(30):
        source_contents.save(tmp_path / ["bus", "car", "train"][row % 3] / f"{row}.png", row)
    assert load_source("folders", tmp_path).labels == ("bus", "car", "train")


def test_patient_directories_stay_in_one_split(tmp_path, load_source, source_contents):
    for row in range(40):
        source_contents.save(tmp_path / "ab"[row % 2] / f"case{row // 4}" / f"{row}.png", row)
    patients = [
        set(source_contents.rows(split) // 4)
        for split in load_source("folders", tmp_path).splits.values()
    ]
    assert sum(map(len, patients)) == 10


def test_misspelled_class_directory_is_rejected(write_source, load_source):
    root = write_source("folders")
    (root / "test" / "naevus").rename(root / "test" / "nevus")
    with pytest.raises(InputError, match="Did you mean 'naevus'"):
        load_source("folders", root)


def test_tfrecord_error_names_conversion_command(write_source, load_source, replace_text):
    root = write_source("tfds")
    replace_text(root / "lesions/1.0.0/dataset_info.json", "array_record", "tfrecord")
    with pytest.raises(InputError, match="tfds build lesions --file_format=array_record"):
        load_source("tfds", root)


def test_tfds_dataset_is_read(write_source, load_source, source_contents):
    dataset = load_source("tfds", write_source("tfds"))
    assert (dataset.labels, dataset.multi_label, dataset.channels) == (("a", "b", "c"), False, 3)
    assert source_contents.rows(dataset.test).tolist() == list(range(32, 40))
    assert dataset.excluded_counts == {"unlabelled": 1}
    for split in dataset.splits.values():
        np.testing.assert_array_equal(split.targets.argmax(axis=1), source_contents.rows(split) % 3)


def test_pipes_separate_labels_containing_commas(rewrite_table, load_source):
    path = rewrite_table(**{"Fracture, old": [0, 1] * 20})
    assert load_source("table", path, labels="fracture, old|Mass").labels == (
        "Fracture, old",
        "Mass",
    )
    assert load_source("table", path, labels="Fracture, old|").labels == ("Fracture, old",)
