import json

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, logit
from sklearn import metrics

import sevjax
from sevjax.core import chunking
from sevjax.errors import InputError
from sevjax.evaluation.policy_fitting import attach_patient_ids
from sevjax.metrics import bootstrap
from sevjax.metrics.comparison import estimate_model
from sevjax.metrics.outcomes import evaluate_policy
from sevjax.policy.policy import Policy
from sevjax.tables.examples import read_examples
from sevjax.tables.table import ReadOptions


@pytest.mark.parametrize("multi_label", [True, False])
def test_metrics_match_sklearn(multi_label, make_tables):
    p, truth = (table.set_index("id") for table in make_tables(multi_label=multi_label))
    report = sevjax.score(p, truth, "chexpert")
    rule = report["rules"]["threshold" if multi_label else "argmax"]
    pair = (truth, p > 0.5) if multi_label else (truth.idxmax(axis=1), p.idxmax(axis=1))
    expected = {
        f"{average}_f{beta}": metrics.fbeta_score(*pair, beta=beta, average=average)
        for average in ("micro", "macro")
        for beta in (1, 2)
    }
    expected["recall"] = metrics.recall_score(*pair, average="micro")
    expected["auroc"] = metrics.roc_auc_score(truth, p)
    expected["auprc"] = metrics.average_precision_score(truth, p)
    assert {key: rule[key] for key in expected} == pytest.approx(expected)
    for rule in report["rules"].values():
        contributions = [label["severity"] for label in rule["per_label"].values()]
        assert sum(contributions) == pytest.approx(rule["severity"])


def test_report_matches_manual_calculation():
    labels = ["Lung Opacity", "Edema", "Pneumonia", "Fracture"]
    predicted = [[0, 1, 0, 1], [0, 1, 0, 0], [0, 0, 0, 1], [1, 1, 1, 1]]
    true = [[0, 0, 1, 0], [0, 0, 1, 0], [0, 0, 0, -1], [-1, -1, -1, -1]]
    report = sevjax.score(predicted, true, "chexpert", labels=labels)
    json.dumps(report, allow_nan=False)
    crm = report["rules"]["crm"]
    assert [crm["soe"], crm["soe_std"]] == pytest.approx([4 / 3, np.std([3, 1, 0])])
    assert crm["severity"] == pytest.approx((1.5 + 1 + 0) / 3)
    assert crm["per_label"]["Pneumonia"]["soe"] == pytest.approx(4 / 3)
    assert crm["per_label"]["Edema"]["soe"] is None
    assert (report["unknown"]["cells"], report["unknown"]["examples"]) == (5, 1)
    assert report["auroc"] == {
        "macro": 0.5,
        "per_label": dict.fromkeys(labels) | {"Pneumonia": 0.5},
    }
    assert report["confusions"][0] == {
        "true": "Pneumonia",
        "decided": "Edema",
        "count": 2,
        "cost": 1,
    }
    assert [(case["id"], case["severity"]) for case in report["worst_cases"]] == [
        ("0", 1.5),
        ("1", 1),
    ]
    errors = {node["name"]: (node["misses"], node["false_alarms"]) for node in report["nodes"]}
    assert errors["Pneumonia"] == (2, 0) and errors["Lung Opacity"] == (0, 0)


def test_cost_matrix_has_true_rows_and_predicted_columns(tmp_path):
    (tmp_path / "costs.csv").write_text("true,Malignant,benign\nbenign,1,0\nmalignant,0,10\n")
    p = pd.DataFrame({"benign": [0.8, 0.8, 0.95], "malignant": [0.2, 0.2, 0.05]})
    truth = ["malignant", "benign", "benign"]
    for costs in tmp_path / "costs.csv", [[0, 1], [10, 0]]:
        rules = sevjax.score(p, truth, costs=costs)["rules"]
        assert [rules[rule]["severity"] for rule in ("argmax", "crm")] == pytest.approx(
            [10 / 3, 1 / 3]
        )
    with pytest.raises(InputError, match="no row for the label 'malignant'"):
        sevjax.score(p, truth, costs=p[:1].set_axis(["benign"]))


def test_ordinal_grades_report_quadratic_kappa(make_tables):
    p, truth = (table.set_index("id") for table in make_tables(multi_label=False))
    grades = list(p.columns[[2, 0, 3, 1]])
    rule = sevjax.score(p, truth, grades=grades)["rules"]["argmax"]
    predicted, true = (table[grades].to_numpy().argmax(axis=1) for table in (p, truth))
    assert rule["kappa"] == pytest.approx(
        metrics.cohen_kappa_score(predicted, true, weights="quadratic")
    )
    assert rule["severity"] == pytest.approx(np.abs(predicted - true).mean())
    with pytest.raises(InputError, match="lowest to highest"):
        sevjax.score(p, truth, grades=True)


def test_bootstrap_draws_match_explicit_patient_resampling(make_tables):
    p, truth = (table.set_index("id") for table in make_tables())
    truth.iloc[::7, 1] = -1
    patients = np.arange(60) // 6
    report = sevjax.score(p, truth, "chexpert", patients=patients, bootstrap=20, seed=1)
    intervals = report["intervals"]
    (weights,) = bootstrap.generate_resampling_weights(patients, 20, seed=1)
    assert intervals["resampled_by"] == "patient"
    assert np.all(weights[::6] == weights[5::6]) and np.all(weights.sum(axis=0) == 60)
    draws, keys = [], ("severity", "auroc", "auprc", "macro_f1")
    for counts in weights.T.astype(int):
        rows = np.repeat(range(60), counts)
        rule = sevjax.score(p.values[rows], truth.values[rows], "chexpert", labels=list(p))["rules"]
        draws.append([rule["crm"][key] for key in keys])
    examples = attach_patient_ids(read_examples(p, truth, "chexpert", ReadOptions()), patients)
    estimates = estimate_model(
        evaluate_policy(examples, Policy(examples.hierarchy, True)), 20, seed=1
    )
    for key, expected in zip(keys, np.transpose(draws), strict=True):
        np.testing.assert_allclose(estimates["rules"]["crm"][key].draws, expected, rtol=1e-5)
        assert intervals["rules"]["crm"][key] == estimates["rules"]["crm"][key].compute_interval()


@pytest.mark.parametrize("multi_label", [True, False])
def test_comparison_uses_paired_resamples(multi_label, make_tables):
    p, truth = make_tables(300, multi_label=multi_label)
    reordered = p.sample(frac=1, random_state=0).iloc[:, ::-1]
    same = sevjax.compare(p, reordered, truth, "chexpert", bootstrap=50)
    assert same["rules"]["crm"]["severity"]["interval"] == pytest.approx([0, 0], abs=1e-6)
    worse = sevjax.compare(p, p.assign(id=np.roll(p["id"], 1)), truth, "chexpert", bootstrap=50)
    auroc = worse["auroc"]["macro"]
    assert auroc["interval"][0] < auroc["difference"] < auroc["interval"][1] < 0
    assert auroc["difference"] == auroc["second"] - auroc["first"]


def inflate_probabilities(table):
    """Returns the probabilities with shifted logits, as a class-weighted loss would produce."""
    return expit(logit(table.set_index("id").clip(1e-3, 1 - 1e-3)) + np.array([1, 3, 2, 4]))


def test_recalibration_corrects_distorted_probabilities(make_tables):
    (p, truth), (validation_p, validation_truth) = make_tables(3000), make_tables(400, seed=1)
    best = sevjax.score(p, truth, "chexpert")["rules"]["crm"]["severity"]
    raw = sevjax.score(inflate_probabilities(p), truth, "chexpert")["rules"]["crm"]["severity"]
    report = sevjax.score(
        inflate_probabilities(p),
        truth,
        "chexpert",
        validation=(inflate_probabilities(validation_p), validation_truth),
    )
    assert raw > 1.3 * best and report["rules"]["crm"]["severity"] < 1.03 * best
    assert report["rules"]["tuned"]["macro_f1"] > report["rules"]["threshold"]["macro_f1"]

    flipped = truth.set_index("id").rsub(1)
    other = sevjax.score(
        inflate_probabilities(p),
        flipped,
        "chexpert",
        validation=(inflate_probabilities(validation_p), validation_truth),
    )
    for fitted in "recalibration", "tuned_thresholds":
        assert other[fitted] == report[fitted]


@pytest.mark.parametrize("positives", [0, 1])
def test_small_validation_set_selects_no_recalibration(positives, make_tables):
    (p, truth), (validation_p, validation_truth) = make_tables(), make_tables(400, seed=2)
    validation_p["Fracture"] /= 200
    validation_truth["Fracture"] = (validation_truth.index < positives).astype(int)
    report = sevjax.score(p, truth, "chexpert", validation=(validation_p, validation_truth))
    assert report["recalibration"]["method"] == "none"


def test_single_label_recalibration_recovers_temperature(make_tables):
    (p, truth), (validation_p, validation_truth) = (
        make_tables(2000, seed, multi_label=False) for seed in (0, 1)
    )
    p, validation_p = (2 * np.log(table.set_index("id")) for table in (p, validation_p))
    options = {"logits": True, "task": "single-label"}
    report = sevjax.score(
        p, truth, "chexpert", validation=(validation_p, validation_truth), **options
    )
    assert report["recalibration"]["weights"][0][0] == pytest.approx(0.5, abs=0.05)


def test_validation_overlap_with_scored_examples_is_rejected(make_tables):
    p, truth = make_tables()
    with pytest.raises(InputError, match="20 examples"):
        sevjax.score(p, truth, "chexpert", validation=(p[:20], truth[:20]))


def test_xla_optimization_level_does_not_change_metrics(
    make_tables, flatten_rule_metrics, monkeypatch
):
    unoptimized = sevjax.score(*make_tables(), "chexpert")
    monkeypatch.setattr(chunking, "_MIN_ELEMENTS_TO_OPTIMIZE", 0)
    assert flatten_rule_metrics(sevjax.score(*make_tables(), "chexpert")) == pytest.approx(
        flatten_rule_metrics(unoptimized)
    )


@pytest.mark.parametrize("column", ["MRN", "participant_id"])
def test_bootstrap_recognizes_patient_column_aliases(column, make_tables):
    p, truth = make_tables()
    truth[column] = np.arange(60) // 3
    assert sevjax.score(p, truth, "chexpert", bootstrap=20)["intervals"]["units"] == 20


def test_intervals_do_not_depend_on_thread_count(make_tables, monkeypatch):
    monkeypatch.setattr(bootstrap, "_BLOCK_ELEMENTS", 1)
    reports = []
    for cores in 1, 3:
        monkeypatch.setattr(bootstrap, "count_usable_cores", lambda cores=cores: cores)
        reports.append(sevjax.score(*make_tables(), "chexpert", bootstrap=420))
    assert reports[0] == reports[1]
