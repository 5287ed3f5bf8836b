"""Training, scoring and `sevjax.laplace` read the same labels and patients from one table."""

import dataclasses

import numpy as np
import pandas as pd
import pytest

import sevjax
from sevjax.data.options import DataOptions
from sevjax.data.sources import features as features_source
from sevjax.data.sources import table as table_source
from sevjax.errors import InputError
from sevjax.tables.alignment import align_tables
from sevjax.tables.examples import read_examples
from sevjax.tables.features import (
    infer_array_labels,
    load_truth_table,
    read_array_labels,
    read_features,
)
from sevjax.tables.labeled_table import LabelLayout, read_labeled_table
from sevjax.tables.table import PREDICTIONS, TRUTH, ReadOptions, load_table

ROW_COUNT = 48
LABELS = ["Edema", "fracture", "Mass"]
IDS = [f"scan{row:02}.png" for row in range(ROW_COUNT)]
FEATURES = np.random.default_rng(0).normal(size=(ROW_COUNT, 4))
CLASSES = np.array(LABELS)[np.arange(ROW_COUNT) % 3]
LIST_FORMATS = {"bars": lambda names: "|".join(names) or "No Finding", "python": repr}


def make_table(**columns):
    return pd.DataFrame({"id": IDS} | columns)


def make_predictions(multi_label):
    scores = np.random.default_rng(1).uniform(0.1, 0.9, (ROW_COUNT, 3))
    scores = scores if multi_label else scores / scores.sum(axis=1, keepdims=True)
    return make_table(**dict(zip(LABELS, scores.T, strict=True)))


def read_table_source(frame, directory, **options):
    frame.to_csv(path := directory / "labels.csv", index=False)
    return table_source.read(DataOptions("table", str(path), **options))


def read_features_source(frame, directory, **options):
    frame.assign(features=list(FEATURES)).to_parquet(path := directory / "features.parquet")
    return features_source.read(DataOptions("features", str(path), **options))


def generate_table(seed):
    """Returns a table in a random layout, its label columns, and the expected contents."""
    rng = np.random.default_rng(seed)
    layout = ["binary", "one-hot", "classes", *LIST_FORMATS][seed % 5]
    multi_label = layout not in ("one-hot", "classes")
    one_hot = np.eye(3, dtype=int)[rng.permutation(ROW_COUNT) % 3]
    targets = rng.integers(2, size=(ROW_COUNT, 3)) if multi_label else one_hot
    rows = [[LABELS[index] for index in np.flatnonzero(row)] for row in targets]
    if layout in LIST_FORMATS:
        column = str(rng.choice(["labels", "Finding Labels", "findings", "tags"]))
        columns = {column: list(map(LIST_FORMATS[layout], rows))}
    elif layout == "classes":
        column = str(rng.choice(["label", "Diagnosis", "dx", "class_name", "truth", "pathology"]))
        columns = {column: [names[0] for names in rows]}
    else:
        targets[rng.random(targets.shape) < 0.1 * multi_label] = -1
        spellings = [("0", "1", "-1"), ("no", "yes", "-1"), ("0.0", "1.0", "-1.0")][rng.integers(3)]
        columns = dict(zip(LABELS, np.array(spellings)[targets].T, strict=True))
    patients = np.arange(ROW_COUNT) // 4 + 1
    id_formats = [("{}", "00{}", "{}.0"), ("P{}", "p-{}", " P_{}")][rng.integers(2)]
    patient_ids = [rng.choice(id_formats).format(patient) for patient in patients]
    metadata = {str(rng.choice(["patient", "Subject ID", "MRN"])): patient_ids}
    metadata[str(rng.choice(["sex", "Gender"]))] = rng.choice(["F", "M"], ROW_COUNT)
    return make_table(**metadata, **columns), list(columns), targets, multi_label, patients - 1


@pytest.mark.parametrize("seed", range(25))
def test_training_scoring_and_laplace_agree(seed, tmp_path):
    frame, columns, targets, multi_label, patients = generate_table(seed)
    for read_source in read_table_source, read_features_source:
        records = read_source(frame, tmp_path)
        assert (list(records.labels), records.multi_label) == (LABELS, multi_label)
        np.testing.assert_array_equal(records.targets, targets)
        np.testing.assert_array_equal(pd.factorize(records.table["patient"])[0], patients)

    examples = read_examples(
        make_predictions(multi_label), tmp_path / "labels.csv", None, ReadOptions()
    )
    assert (list(examples.hierarchy.labels), examples.multi_label) == (LABELS, multi_label)
    np.testing.assert_array_equal(examples.truth, targets)
    np.testing.assert_array_equal(pd.factorize(examples.patient_ids)[0], patients)
    assert examples.metadata["sex"].tolist() == records.table["sex"].tolist()

    truth = load_truth_table(frame[columns].squeeze(), "truth", read_features(FEATURES, "features"))
    labeled = read_array_labels(truth, infer_array_labels(truth, has_head=False), ReadOptions())
    assert (list(labeled.label_names), labeled.task == "multi-label") == (LABELS, multi_label)
    np.testing.assert_array_equal(labeled.to_truth(), targets)


@pytest.mark.parametrize(
    ("first", "second"),
    [("diagnosis", "target"), ("labels", "label"), ("class", "truth"), ("level", "grade")],
)
def test_conflicting_class_columns_are_rejected_by_name(first, second, tmp_path):
    frame = make_table(**{first: CLASSES, second: np.sort(CLASSES)})
    message = f"both '{first}' and '{second}' may be the class column"
    for read_source in read_table_source, read_features_source:
        with pytest.raises(InputError, match=message):
            read_source(frame, tmp_path)
        records = read_source(frame, tmp_path, labels=second)
        np.testing.assert_array_equal(np.take(LABELS, records.targets.argmax(1)), frame[second])
    for predictions in make_predictions(False), make_table(prediction=CLASSES):
        with pytest.raises(InputError, match=message):
            read_examples(predictions, frame, None, ReadOptions())


def test_binary_score_is_not_matched_to_an_arbitrary_class_column():
    truth = make_table(diagnosis=["benign", "malignant"] * 24, target=[0, 0, 1] * 16)
    predictions = make_table(probability=np.linspace(0.1, 0.9, ROW_COUNT))
    with pytest.raises(InputError, match="both 'diagnosis' and 'target'"):
        read_examples(predictions, truth, None, ReadOptions())
    examples = read_examples(predictions, truth, None, ReadOptions(labels=["target"]))
    np.testing.assert_array_equal(examples.truth[:, 0], truth["target"])


@pytest.mark.parametrize(
    "columns",
    [
        {"diagnosis": np.sort(CLASSES), "label": CLASSES},
        {"grade": np.sort(CLASSES), "diagnosis": CLASSES},
        {"target": np.arange(ROW_COUNT) % 3, "diagnosis": CLASSES},
    ],
)
def test_precedence_selects_same_class_column(columns, tmp_path):
    frame, expected = make_table(**columns), np.arange(ROW_COUNT) % 3
    examples = read_examples(make_predictions(False), frame, None, ReadOptions())
    np.testing.assert_array_equal(examples.truth.argmax(axis=1), expected)
    np.testing.assert_array_equal(read_table_source(frame, tmp_path).targets, examples.truth)


def test_reading_does_not_modify_its_inputs():
    frames = make_predictions(False).assign(empty=""), make_table(dx=CLASSES, site="A")[::-1]
    tables = (
        load_table(frames[0], PREDICTIONS, "predictions"),
        load_table(frames[1], TRUTH, "truth"),
    )
    originals = [table.frame.copy() for table in tables]
    aligned = align_tables(*tables, None, (), ReadOptions(group_by="site"))
    labeled = read_labeled_table(aligned.truth, LabelLayout(class_column="label"), ReadOptions())
    for table, original in zip(tables, originals, strict=True):
        pd.testing.assert_frame_equal(table.frame, original)
        assert table.id_column is None and not table.notes
    with pytest.raises(dataclasses.FrozenInstanceError):
        aligned.truth.id_column = None
    with pytest.raises(ValueError, match="read-only"):
        labeled.targets[0] = 0


@pytest.mark.parametrize("as_array", [False, True])
def test_calibrate_rejects_validation_patient_in_other_spelling(as_array):
    predictions, patients = make_predictions(False), np.arange(1, ROW_COUNT + 1)
    truth = make_table(label=CLASSES)
    validation_truth = make_table(label=np.sort(CLASSES), patient=[f"{id:03}" for id in patients])
    options = {"patients": patients} if as_array else {}
    truth = truth if as_array else truth.assign(patient=patients)
    ids = [f"other{index:02}.png" for index in range(ROW_COUNT)]
    scores = np.random.default_rng(2).dirichlet(np.ones(len(LABELS)), ROW_COUNT)
    validation_predictions = make_table(id=ids, **dict(zip(LABELS, scores.T, strict=True)))
    validation = validation_predictions, validation_truth.assign(id=ids)
    with pytest.raises(InputError, match="48 patients are also among"):
        sevjax.calibrate(predictions, truth, max_missed=0.5, validation=validation, **options)


def test_patient_arrays_are_normalized():
    patients = np.arange(ROW_COUNT) // 2 + 1
    padded = [f"{patient:0{1 + 2 * (row % 2)}}" for row, patient in enumerate(patients)]
    truth = make_table(label=CLASSES)
    report = sevjax.score(make_predictions(False), truth, patients=padded, bootstrap=20)
    assert report["intervals"]["units"] == ROW_COUNT // 2
    actual, expected = (
        sevjax.laplace(FEATURES, CLASSES, patients=ids) for ids in (padded, patients)
    )
    assert actual.policy.to_json() == expected.policy.to_json()
