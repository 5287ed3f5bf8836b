"""Recalibration of `node:` columns and of prevalence, and the baselines that share it."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, logit, softmax
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score, roc_auc_score

import sevjax
from sevjax.policy.recalibration import Recalibration
from sevjax.prediction.table import build_prediction_table
from sevjax.schemas.prediction import Prediction

LABELS = ["Edema", "Mass", "Nodule"]
ROW_COUNT = 1500


def build_tables(multi_label, seed=0, intercepts=(0, 2.5, 1), power=1.5):
    """Returns distorted probabilities, the truth, and the probabilities that generated it."""
    rng = np.random.default_rng(seed)
    labels = ["Edema", *LABELS[1:]] if multi_label else LABELS[: len(intercepts)]
    logits = rng.normal(-1, 1.5, (ROW_COUNT, len(labels)))
    link = expit if multi_label else lambda values: softmax(values, axis=1)
    expected = link(logits)
    truth = rng.random(logits.shape) < expected if multi_label else rng.multinomial(1, expected)
    probabilities = pd.DataFrame(link(power * logits + intercepts), columns=labels)
    return probabilities, pd.DataFrame(truth.astype(int), columns=labels), expected


def add_node_columns(probabilities, marginals):
    nodes = pd.DataFrame(np.asarray(marginals), columns=probabilities.columns)
    return probabilities.join(nodes.add_prefix("node:"))


def compute_marginals(policy, probabilities):
    return policy.compute_marginals(probabilities.to_numpy(), {})


def test_binary_recalibration_matches_logistic_regression():
    probabilities, truth, _ = build_tables(False, intercepts=(0, 5))
    logits = logit(probabilities[["Mass"]].to_numpy())
    expected = LogisticRegression().fit(logits, truth["Mass"]).predict_proba(logits)
    policy = sevjax.calibrate(probabilities, truth)
    np.testing.assert_allclose(compute_marginals(policy, probabilities), expected, atol=0.01)


def test_intercepts_correct_prevalence_and_are_stored(tmp_path):
    probabilities, truth, expected = build_tables(False)
    truth.iloc[:20] = np.nan
    sevjax.calibrate(probabilities, truth, blank="unknown").save(tmp_path / "policy.json")
    marginals = compute_marginals(sevjax.load_policy(tmp_path / "policy.json"), probabilities)
    assert np.abs(marginals - expected).mean() < 0.02


def test_unshifted_classes_get_no_intercepts():
    probabilities, truth, _ = build_tables(False, intercepts=(0, 0, 0))
    assert sevjax.calibrate(probabilities, truth).recalibration.method == "temperature"


def test_stored_temperature_has_no_intercepts():
    recalibration = Recalibration.from_json({"method": "temperature", "weights": [[2.0]]})
    marginals = recalibration.apply([[0.25, 0.75]], sevjax.load_hierarchy("flat", LABELS[:2]))
    np.testing.assert_allclose(marginals, [[0.1, 0.9]], rtol=1e-5)


@pytest.mark.parametrize("multi_label", [True, False])
def test_miscalibrated_node_columns_are_recalibrated(multi_label):
    probabilities, truth, expected = build_tables(multi_label)
    policy = sevjax.calibrate(add_node_columns(probabilities, probabilities), truth)
    assert np.abs(compute_marginals(policy, probabilities) - expected).mean() < 0.025


@pytest.mark.parametrize("multi_label", [True, False])
def test_calibrated_node_columns_are_retained(multi_label):
    probabilities, truth, expected = build_tables(multi_label)
    policy = sevjax.calibrate(add_node_columns(probabilities, expected), truth)
    assert policy.reads_node_columns and policy.recalibration.method == "none"


def test_unrelated_single_label_node_columns_are_ignored():
    probabilities, truth, expected = build_tables(False)
    table = add_node_columns(probabilities, expected[::-1])
    assert not sevjax.calibrate(table, truth).reads_node_columns


@pytest.mark.parametrize(("multi_label", "baseline"), [(True, "flat_threshold"), (False, "argmax")])
def test_baseline_ties_with_crm_on_flat_tree(multi_label, baseline):
    tables, validation = (build_tables(multi_label, seed)[:2] for seed in (0, 1))
    report = sevjax.score(*tables, "flat", validation=validation)
    assert report["recalibration"]["method"] not in ("none", "temperature")
    assert report["rules"][baseline] == report["rules"]["crm"]
    if multi_label:
        curves = report["curves"]["miss_cost"]["rules"]
        assert curves["flat_threshold"] == curves["crm"]
        expected = f1_score(tables[1], tables[0] > 0.5, average="micro")
        assert report["rules"]["threshold"]["micro_f1"] == pytest.approx(expected)


def test_entropy_referral_ties_with_expected_severity_on_two_classes():
    tables, validation = (build_tables(False, seed, (0, 3))[:2] for seed in (0, 1))
    referral = sevjax.score(*tables, validation=validation, miss_cost=1)["referral"]
    assert referral["entropy"]["0.2"] == pytest.approx(referral["expected_severity"]["0.2"])


@pytest.mark.parametrize("labels", [["Normal", "Mass"], ["Bacterial", "Viral"]])
def test_binary_auroc_has_one_interval(labels):
    tables = build_tables(False, intercepts=(0, 0))[:2]
    probabilities, truth = (table[:60].set_axis(labels, axis=1) for table in tables)
    report = sevjax.score(probabilities, truth, bootstrap=50)
    expected = roc_auc_score(truth[labels[1]], probabilities[labels[1]])
    assert report["auroc"]["macro"] == pytest.approx(expected)
    intervals = report["intervals"]
    for interval in (*intervals["auroc"]["per_label"].values(), intervals["rules"]["crm"]["auroc"]):
        assert interval == pytest.approx(intervals["auroc"]["macro"], abs=1e-5)


def test_prediction_table_holds_marginals_of_overriding_policy():
    probabilities, truth, expected = build_tables(False)
    override = sevjax.calibrate(probabilities, truth)
    run_policy = sevjax.Policy(
        override.hierarchy, False, reads_node_columns=True, unfamiliar_signal="mutual_information"
    )
    p, zeros = probabilities.to_numpy(np.float32), np.zeros(ROW_COUNT)
    prediction = Prediction(p, p, p * (1 - p), 0 * p, zeros, zeros, is_sampled=False)
    table = build_prediction_table(range(ROW_COUNT), prediction, run_policy, override)
    nodes = table.filter(like="node:").to_numpy()
    assert np.abs(nodes - expected).mean() < 0.02
    assert table["decision"].tolist() == np.take(LABELS, nodes.argmax(axis=1)).tolist()
    assert sevjax.apply_policy(override, table)["decision"].tolist() == table["decision"].tolist()
    with pytest.raises(sevjax.InputError, match="node:"):
        sevjax.apply_policy(run_policy, table)
