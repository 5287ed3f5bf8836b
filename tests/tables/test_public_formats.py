"""The files of public tools are read correctly, or rejected with their cause."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import sevjax
from sevjax.data.options import DataOptions
from sevjax.data.sources import table as table_source
from sevjax.errors import InputError
from sevjax.policy.policy import Policy
from sevjax.prediction.table import build_decision_table
from sevjax.tables.costs import read_costs
from sevjax.tables.examples import read_examples, read_predictions
from sevjax.tables.table import ReadOptions

ROW_COUNT = 40
IDS = [f"scan{row}.png" for row in range(ROW_COUNT)]
LABELS = ["Mass", "Nodule", "Pleural Effusion"]
_RNG = np.random.default_rng(0)
SIGMOIDS = _RNG.uniform(0.01, 0.99, (ROW_COUNT, 3)).round(4)
TARGETS = (_RNG.random(SIGMOIDS.shape) < SIGMOIDS).astype(int)
SOFTMAX = SIGMOIDS / SIGMOIDS.sum(axis=1, keepdims=True)
CLASSES = _RNG.integers(0, 3, ROW_COUNT)
ONE_HOT = np.eye(3, dtype=int)[CLASSES]


def make_table(values, labels=LABELS, template="{}"):
    columns = dict(zip(map(template.format, labels), values.T, strict=True))
    return pd.DataFrame({"id": IDS} | columns)


def make_class_table(labels=LABELS):
    return pd.DataFrame({"id": IDS, "label": np.array(labels)[CLASSES]})


def list_names(targets, labels=LABELS):
    return [np.array(labels)[row == 1].tolist() for row in targets]


@pytest.fixture
def read_csv_pair(tmp_path):
    def read_files(predictions, truth, hierarchy=None, **options):
        paths = tmp_path / "predictions.csv", tmp_path / "truth.csv"
        predictions.to_csv(paths[0], index=False)
        truth.to_csv(paths[1], index=False)
        truth_path = paths[0] if truth is predictions else paths[1]
        return read_examples(paths[0], truth_path, hierarchy, ReadOptions(**options))

    return read_files


def assert_examples_equal(examples, scores, targets, labels=LABELS):
    assert list(examples.hierarchy.labels) == labels
    np.testing.assert_allclose(examples.probabilities, scores)
    np.testing.assert_array_equal(examples.truth, targets)


def test_reward_matrix_is_rejected():
    tree, rewards = sevjax.load_hierarchy(None, ["a", "b"]), np.array([[1, 0.25], [0.5, 1]])
    with pytest.raises(InputError, match=r"column 'b'.*0\.25, less than.*rewards"):
        read_costs(tree, False, 3, rewards)
    # A correct decision may have a cost, such as that of a treatment.
    assert read_costs(tree, False, 3, [[0, 2], [9, 2]]).matrix.tolist() == [[0, 2], [9, 2]]


def test_physionet_weights_are_rejected_until_converted(real_data):
    path = real_data / "hierarchies/physionet2021_weights.csv"
    rewards = pd.read_csv(path, index_col=0)
    tree = sevjax.load_hierarchy(None, list(rewards))
    with pytest.raises(InputError, match="rewards"):
        read_costs(tree, False, 3, path)
    np.testing.assert_allclose(read_costs(tree, False, 3, 1 - rewards).matrix, 1 - rewards)


@pytest.mark.parametrize("signs", [2 * TARGETS - 1, np.where(TARGETS, "+1", "-1.0")])
def test_signed_truth_is_rejected_until_renamed(read_csv_pair, signs):
    tables = make_table(SIGMOIDS), make_table(signs)
    with pytest.raises(InputError, match=r"only 1 and -1.*--rename=-1=0"):
        read_csv_pair(*tables)
    assert_examples_equal(read_csv_pair(*tables, rename={"-1": "0"}), SIGMOIDS, TARGETS)
    examples = read_examples(SIGMOIDS, signs, None, ReadOptions(LABELS, rename={"-1": "0"}))
    assert_examples_equal(examples, SIGMOIDS, TARGETS)


def test_signed_class_column_is_rejected(read_csv_pair):
    predictions = make_table(np.c_[1 - SIGMOIDS[:, 0], SIGMOIDS[:, 0]], ["p0", "p1"])
    truth = make_table(2 * TARGETS[:, :1] - 1, ["label"])
    with pytest.raises(InputError, match="only 1 and -1"):
        read_csv_pair(predictions, truth)
    examples = read_csv_pair(predictions, truth, rename={"-1": "0"})
    np.testing.assert_array_equal(examples.truth[:, 1], TARGETS[:, 0])


def test_unambiguous_minus_one_is_accepted(read_csv_pair):
    examples = read_csv_pair(make_table(SIGMOIDS), make_table(2 * ONE_HOT - 1))
    assert_examples_equal(examples, SIGMOIDS, ONE_HOT)
    targets = np.c_[TARGETS[:, :2], 2 * TARGETS[:, 2] - 1]
    assert_examples_equal(
        read_csv_pair(make_table(SIGMOIDS), make_table(targets)), SIGMOIDS, targets
    )


def make_label_studio_export(column, annotator_count, prefix=""):
    """The first annotator of several is always wrong, and the others are right."""
    rows = []
    for annotator in range(1, annotator_count + 1):
        targets = 1 - TARGETS if annotator == 1 < annotator_count else TARGETS
        for index, names in enumerate(list_names(targets)):
            number = len(rows) + 1
            value = json.dumps({"choices": names}) if len(names) > 1 else "".join(names)
            time = f"2024-01-01T10:00:00.{number:06}Z"
            rows.append((number, annotator, value, time, index, prefix + IDS[index], number / 7))
    header = "annotation_id", "annotator", column, "created_at", "id", "image", "lead_time"
    return pd.DataFrame(rows, columns=header)


@pytest.mark.parametrize("annotator_count", [1, 3])
@pytest.mark.parametrize("column", ["choice", "impression"])
def test_label_studio_export_is_read(read_csv_pair, tmp_path, column, annotator_count):
    export = make_label_studio_export(column, annotator_count, "/data/upload/1/0a1b2c3d-")
    examples = read_csv_pair(make_table(SIGMOIDS), export, blank="negative")
    assert_examples_equal(examples, SIGMOIDS, TARGETS)

    make_label_studio_export(column, annotator_count).to_csv(tmp_path / "export.csv", index=False)
    records = table_source.read(DataOptions(name="table", dir=str(tmp_path / "export.csv")))
    assert list(records.labels) == LABELS
    np.testing.assert_array_equal(records.targets, TARGETS)


def test_regions_are_read_and_other_structures_are_rejected(read_csv_pair):
    regions = [
        json.dumps([{"x": 1.5, "rectanglelabels": [name]} for name in names])
        for names in list_names(TARGETS)
    ]
    truth = pd.DataFrame({"id": IDS, "label": regions})
    assert_examples_equal(read_csv_pair(make_table(SIGMOIDS), truth), SIGMOIDS, TARGETS)
    for text in '{"Mass": "absent"}', '[{"taxonomy": [["Lesion", "Mass"]]}]':
        with pytest.raises(InputError, match=r"line 2.*nested structure"):
            read_csv_pair(make_table(SIGMOIDS), truth.assign(label=text))


def test_label_with_bar_is_one_label(read_csv_pair):
    labels = ["AF", "PAC|SVPB", "SB"]
    predictions = make_table(SIGMOIDS, labels)
    truth = pd.DataFrame({"id": IDS, "label": map("|".join, list_names(TARGETS, labels))})
    examples = read_csv_pair(predictions, truth, blank="negative")
    assert_examples_equal(examples, SIGMOIDS, TARGETS, labels)
    with pytest.raises(InputError, match="one label that contains"):
        read_csv_pair(make_table(SIGMOIDS, ["PAC", "PAC|SVPB", "SVPB"]), truth, blank="negative")

    policy = Policy(hierarchy=examples.hierarchy, multi_label=True)
    decisions = build_decision_table(
        make_table(0.01 + 0.98 * TARGETS, labels), policy, ReadOptions()
    )
    assert list(map(json.loads, decisions["decision"])) == list_names(TARGETS, labels)
    examples = read_csv_pair(decisions[["id", "decision"]], make_table(TARGETS, labels))
    assert_examples_equal(examples, TARGETS, TARGETS, labels)


def test_npy_arrays_are_read_without_unpickling(tmp_path):
    paths = tmp_path / "probs.npy", tmp_path / "y.npy"
    np.save(paths[0], SOFTMAX)
    np.save(paths[1], CLASSES)
    assert_examples_equal(read_examples(*paths, None, ReadOptions(LABELS)), SOFTMAX, ONE_HOT)
    np.save(paths[1], CLASSES.astype(object))
    with pytest.raises(InputError, match=r"y\.npy cannot be read"):
        read_examples(*paths, None, ReadOptions())


@pytest.mark.parametrize(
    "arrays",
    [
        {"probs": SOFTMAX, "labels": CLASSES},
        {"probs": SOFTMAX, "labels": ONE_HOT},
        {"y_pred": SOFTMAX.argmax(axis=1), "y_prob": SOFTMAX, "y_test": CLASSES},
        {"scores": SOFTMAX, "labels": CLASSES, "class_names": np.array(LABELS)},
        {"preds": SOFTMAX, "Y": CLASSES, "labels": np.array(LABELS)},
    ],
)
def test_npz_key_aliases_are_read(tmp_path, arrays):
    np.savez(path := tmp_path / "outputs.npz", **arrays, patient_ids=np.arange(ROW_COUNT) // 2)
    examples = read_examples(path, path, None, ReadOptions())
    has_names = any(array.dtype.kind == "U" for array in arrays.values())
    assert_examples_equal(examples, SOFTMAX, ONE_HOT, LABELS if has_names else list("012"))
    assert examples.patient_ids.nunique() == ROW_COUNT // 2


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"labels": np.arange(3)}, "no array 'truth'"),
        ({"y": np.arange(3), "y_test": np.arange(3)}, "both 'y' and 'y_test'"),
    ],
)
def test_ambiguous_npz_keys_are_rejected(tmp_path, arrays, message):
    np.savez(path := tmp_path / "outputs.npz", probs=SOFTMAX[:3], **arrays)
    with pytest.raises(InputError, match=message):
        read_examples(path, path, None, ReadOptions())


@pytest.mark.parametrize(
    "template",
    [".pred_{}", "p_{}", "P (label={})", "prediction_score_{}", "{}_score", "class_{}", "vit.{}"],
)
def test_score_affixes_are_removed(read_csv_pair, template):
    predictions = make_table(SOFTMAX, template=template)
    examples = read_csv_pair(predictions, make_class_table())
    assert_examples_equal(examples, SOFTMAX, ONE_HOT)
    unlabeled = read_predictions(predictions, examples.hierarchy, ReadOptions(task="single-label"))
    np.testing.assert_allclose(unlabeled.probabilities, SOFTMAX)
    both = make_table(SIGMOIDS, template=template).merge(make_table(TARGETS))
    assert_examples_equal(read_csv_pair(both, both), SIGMOIDS, TARGETS)


def test_ambiguous_affixes_are_rejected(read_csv_pair):
    for template in "no_{}", "std_{}", "prob_not_{}":
        with pytest.raises(InputError):
            read_csv_pair(make_table(SIGMOIDS, template=template), make_table(TARGETS))
    with pytest.raises(InputError):
        predictions = make_table(SIGMOIDS[:, :1], ["prob_Pericardial Effusion"])
        read_csv_pair(predictions, make_table(TARGETS[:, :1], ["Effusion"]))
    first, second = (make_table(SIGMOIDS, template=f"{name}_score_{{}}") for name in "ab")
    with pytest.raises(InputError, match="several sets of scores"):
        read_csv_pair(first.merge(second), make_table(TARGETS))


@pytest.mark.parametrize("template", ["{}", "Findings (choice={})", "dx___{}", "true_{}"])
def test_redcap_checkboxes_are_read(read_csv_pair, template):
    truth = make_table(np.where(TARGETS, "Checked", "Unchecked"), template=template)
    examples = read_csv_pair(make_table(SIGMOIDS, template="p_{}"), truth)
    assert_examples_equal(examples, SIGMOIDS, TARGETS)


PATHS = ["Normal", "Pneumonia/Viral/SARS", "Pneumonia/Viral/MERS", "Pneumonia/Bacterial"]


@pytest.mark.parametrize("header", ["", "path\n", "label\n"])
@pytest.mark.parametrize("separator", ["/", " > ", "\\"])
def test_tree_of_paths_is_read(tmp_path, header, separator):
    paths = [path.replace("/", separator) for path in PATHS]
    (tmp_path / "tree.txt").write_text(header + "\n".join(paths))
    for source in tmp_path / "tree.txt", paths:
        for labels in None, paths:
            tree = sevjax.load_hierarchy(source, labels)
            assert list(tree.labels) == (labels or ["Normal", "SARS", "MERS", "Bacterial"])
            assert tree.lca.tolist() == [[0, 3, 3, 3], [3, 0, 1, 2], [3, 1, 0, 2], [3, 2, 2, 0]]


def test_paths_combine_with_labels_harms_and_repeated_names(read_csv_pair, tmp_path):
    (tmp_path / "tree.csv").write_text(
        "label,path,harm\nSARS,Lung/Viral,2\nTB,Lung/Bacterial/TB,\n"
    )
    tree = sevjax.load_hierarchy(tmp_path / "tree.csv")
    assert (tree.labels, tree.harms, tree.lca[0, 1]) == (("SARS", "TB"), (("SARS", 2),), 2)
    assert sevjax.load_hierarchy(["A/Other", "B/Other"]).labels == ("A/Other", "B/Other")
    examples = read_csv_pair(make_table(SOFTMAX, PATHS[:3]), make_class_table(PATHS[:3]), PATHS)
    assert_examples_equal(examples, SOFTMAX, ONE_HOT, PATHS[:3])


@pytest.mark.parametrize("models", [["resnet", "vit", "cnn"], ["model_0", "model_1", "model_2"]])
@pytest.mark.parametrize("classes", [(0, 1), ("normal", "tb")])
def test_labels_selects_one_model_column(read_csv_pair, models, classes):
    predictions = make_table(SIGMOIDS, models)
    truth = pd.DataFrame({"id": IDS, "label": np.array(classes)[TARGETS[:, 0]]})
    both, expected = predictions.merge(truth), (SIGMOIDS[:, 1:2], TARGETS[:, :1], models[1:2])
    for tables in (predictions, truth), (both, both):
        assert_examples_equal(read_csv_pair(*tables, labels=models[1:2]), *expected)
    assert_examples_equal(read_examples(both, both, None, ReadOptions(models[1:2])), *expected)


def test_labels_does_not_score_one_finding_against_another(read_csv_pair):
    with pytest.raises(InputError, match="no column for the label 'Mass'"):
        read_csv_pair(make_table(SIGMOIDS), make_table(TARGETS[:, :1], ["Edema"]), labels=["Mass"])


def test_tuberculosis_model_column_matches_scikit_learn(real_data):
    path, model = real_data / "tuberculosis/Montgomery.csv", "s43_Shenzhen"
    report, frame = sevjax.score(path, path, labels=[model]), pd.read_csv(path)
    assert report["auroc"]["macro"] == pytest.approx(roc_auc_score(frame["label"], frame[model]))


@pytest.mark.parametrize(
    ("predicted", "true", "grades", "severity"),
    [
        (2, 2, True, 0),
        (0, 0, True, 0),
        (1, 1, True, 0),
        (3, 2, True, 1),
        (4, 2, list("01234"), 2),
        ("mild", "mild", ["none", "mild", "severe"], 0),
    ],
)
def test_grades_accepts_one_grade(predicted, true, grades, severity):
    tables = (pd.DataFrame({"id": IDS, "grade": grade}) for grade in (predicted, true))
    metrics = sevjax.score(*tables, grades=grades)["rules"]["given"]
    assert (metrics["severity"], metrics["accuracy"]) == (severity, predicted == true)


@pytest.mark.parametrize("grade", [0, 1, 2])
def test_grades_accepts_one_true_grade_with_probabilities(grade):
    truth = pd.DataFrame({"id": IDS, "grade": grade})
    report = sevjax.score(make_table(SOFTMAX, ["p0", "p1", "p2"]), truth, grades=True)
    expected = np.abs(SOFTMAX.argmax(axis=1) - grade).mean()
    assert report["rules"]["argmax"]["severity"] == pytest.approx(expected)
