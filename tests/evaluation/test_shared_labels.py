"""Tests label maps, the truth that they produce, and fixed decisions scored on label groups."""

import numpy as np
import pandas as pd
import pytest

import sevjax
from sevjax.errors import InputError
from sevjax.evaluation.shared_labels import SharedLabels, map_truth
from sevjax.schemas.examples import Examples
from sevjax.tables.label_maps import read_label_map

NIH = sevjax.load_hierarchy("chestxray14", ["Pneumonia", "Mass", "Nodule", "Effusion"])
CLASSES = sevjax.Hierarchy(
    ["bacterial", "normal", "viral"],
    [("normal", ""), ("pneumonia", ""), ("bacterial", "pneumonia"), ("viral", "pneumonia")],
)


def map_rows_to_truth(
    external_labels, rows, label_map=None, tree=NIH, multi_label=True, normal=None
):
    mapped, _ = read_label_map(label_map, external_labels, tree, tree is not CLASSES)
    declared_normal = np.zeros(len(rows), bool) if normal is None else np.array(normal, bool)
    return map_truth(np.array(rows, np.int8), mapped, multi_label, declared_normal, tree)


def get_column_lists(truth):
    return {name: column.tolist() for name, column in truth.columns.items()}


def test_label_map_accepts_spreadsheet_csv(tmp_path):
    text = "\ufeffTheirs;Ours\r\n tumour ;lung_lesion\r\nclear;Normal\r\nNORMAL;\r\nTB;Unknown\r\n"
    (tmp_path / "map.csv").write_text(text, encoding="utf-8", newline="")
    external_labels = ["Tumour", "clear", "NORMAL", "TB", "PNEUMONIA"]
    mapped, notes = read_label_map(tmp_path / "map.csv", external_labels, NIH, True)
    expected = ["Lung Lesion", "no finding", "no finding", "unknown", "Pneumonia"]
    assert (mapped, notes) == (dict(zip(external_labels, expected, strict=True)), [])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("theirs,ours\nMass,Mass\n", "the run lacks: TB.*--label-map"),
        ("theirs,ours\nTB,Nodul\n", r"line 2 maps 'TB' to 'Nodul'.*Did you mean 'Nodule'"),
        ("theirs,ours\nTB,\n", "maps 'TB' to a blank"),
        ("theirs,ours\nTB,Pleural_Thickening\n", "which the run's tree lacks"),
        ("theirs,ours\nTB,Mass\ntb,Nodule\n", "line 3.*an earlier row"),
        ("theirs,ours\nTB,Mass\nMas,Nodule\n", "no label 'Mas'. Did you mean 'Mass'"),
        ("theirs,ours\nTB,unknown\nMass,unknown\n", "nothing to score"),
        ("from,to\nTB,Mass\n", "theirs,ours"),
    ],
)
def test_ambiguous_label_map_is_rejected(tmp_path, text, message):
    (tmp_path / "map.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        read_label_map(tmp_path / "map.csv", ["Mass", "TB"], NIH, True)


def test_normal_label_needs_mapping_if_model_names_it_differently():
    tree = sevjax.Hierarchy.flat(["healthy", "ill"])
    with pytest.raises(InputError, match="lacks: NORMAL"):
        read_label_map(None, ["NORMAL", "ill"], tree, multi_label=False)


def test_missing_labels_are_known_only_on_normal_examples():
    external_labels, label_map = ["NORMAL", "viral", "bacterial", "TB"], {"TB": "unknown"}
    label_map |= dict.fromkeys(["viral", "bacterial"], "Pneumonia")
    truth = map_rows_to_truth(external_labels, np.eye(4), label_map, multi_label=False)
    missing = {label: [0, -1, -1, -1] for label in ("Mass", "Nodule", "Effusion")}
    assert get_column_lists(truth) == {"Pneumonia": [0, 1, 1, -1], **missing}
    assert (truth.shared_labels, truth.is_normal.tolist()) == (("Pneumonia",), [1, 0, 0, 0])


def test_all_zero_row_is_normal_only_if_declared_normal():
    truth = map_rows_to_truth(["Mass"], [[0], [0], [1], [-1]], normal=[0, 1, 0, 0])
    assert get_column_lists(truth)["Mass"] == [0, 0, 1, -1]
    assert get_column_lists(truth)["Nodule"] == [-1, 0, -1, -1]


def test_merged_label_is_negative_only_if_all_sources_are():
    truth = map_rows_to_truth(
        ["a", "b"], [[0, 0], [0, -1], [1, -1], [0, 1]], {"a": "Mass", "b": "Mass"}
    )
    assert get_column_lists(truth)["Mass"] == [0, -1, 1, 1]


def test_no_finding_column_follows_external_normal_mask():
    tree = sevjax.load_hierarchy("chexpert", ["No Finding", "Edema", "Fracture"])
    rows, label_map = [[0, 0], [1, 0], [0, 1], [0, -1]], {"Hernia": "unknown"}
    truth = map_rows_to_truth(["Edema", "Hernia"], rows, label_map, tree, normal=[1, 0, 0, 0])
    assert get_column_lists(truth)["No Finding"] == [1, 0, 0, -1]


def test_group_is_positive_if_shared_descendant_is():
    truth = map_rows_to_truth(["Lung Lesion", "Mass"], [[0, 1], [0, 0], [0, -1], [1, 0]])
    labels = SharedLabels.from_truth(sevjax.Policy(NIH, True), truth)
    assert labels.labels == ("Pneumonia", "Mass", "Effusion", "Lung Lesion")
    assert labels.map_external_truth(truth)[:, 3].tolist() == [1, 0, -1, 1]


def evaluate_shared_labels(policy, truth, p):
    labels, q = SharedLabels.from_truth(policy, truth), policy.compute_raw_marginals(p)
    scores, marginals = labels.map_scores(p, q)
    examples = Examples(
        ids=pd.Series(np.arange(len(p)).astype(str)),
        patient_ids=None,
        probabilities=scores,
        truth=labels.map_external_truth(truth),
        hierarchy=labels.scoring_policy.hierarchy,
        multi_label=labels.scoring_policy.multi_label,
        node_marginals=dict(enumerate(marginals.T)),
        metadata=pd.DataFrame(),
        notes=[],
    )
    return labels, labels.evaluate_decisions(examples, q)


@pytest.mark.parametrize("rule", ["crm", "hedged"])
def test_group_is_predicted_if_any_descendant_is(rule):
    rng = np.random.default_rng(0)
    p, policy = rng.beta(1, 5, (200, 4)), sevjax.Policy(NIH, True, rule=rule)
    truth = map_rows_to_truth(["Lung Lesion"], rng.integers(2, size=(200, 1)))
    _, evaluation = evaluate_shared_labels(policy, truth, p)
    predicted = sevjax.apply_policy(policy, p)["decision"].str.contains("Mass|Nodule|Lung Lesion")
    np.testing.assert_array_equal(evaluation.outcomes[rule].predicted_mask[:, -1], predicted)
    probability = 1 - (1 - p[:, 1]) * (1 - p[:, 2])
    np.testing.assert_allclose(evaluation.examples.probabilities[:, -1], probability, atol=1e-6)
    # Thresholding the group's own probability would be a different policy.
    assert rule == "hedged" or (predicted != (probability > 0.25)).any()


@pytest.mark.parametrize(
    ("external_labels", "rows", "is_single_label"),
    [(["normal", "pneumonia"], [[1, 0], [0, 1]], True), (["pneumonia"], [[0], [1]], False)],
)
def test_pooled_classes_become_multi_label_if_example_has_no_class(
    external_labels, rows, is_single_label
):
    p, policy = np.random.default_rng(0).dirichlet([1, 2, 1], 100), sevjax.Policy(CLASSES, False)
    truth = map_rows_to_truth(
        external_labels, np.tile(rows, (50, 1)), tree=CLASSES, multi_label=not is_single_label
    )
    labels, evaluation = evaluate_shared_labels(policy, truth, p)
    assert (labels.labels, labels.scoring_policy.multi_label) == (
        ("normal", "pneumonia"),
        not is_single_label,
    )
    np.testing.assert_allclose(evaluation.examples.probabilities[:, 1], p[:, 0] + p[:, 2])
    predicted = sevjax.apply_policy(policy, p)["decision"] != "normal"
    np.testing.assert_array_equal(evaluation.outcomes["crm"].predicted_mask[:, 1], predicted)
