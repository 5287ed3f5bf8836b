"""Compares metrics on published predictions with an independent brute-force implementation."""

import pandas as pd
import pytest

import sevjax


def test_chestxray14_metrics_match_reference(real_data):
    truth = real_data / "predictions/chestxray14_truth.csv"
    report = sevjax.score(truth.with_name("chestxray14_densenet121.csv"), truth, "chestxray14")
    assert report["examples"] == 22433
    assert report["auroc"]["macro"] == pytest.approx(0.83827, abs=1e-5)
    expected = {
        "threshold": [0.0890, 0.8883, 0.2517, 0.1658],
        "above_mean": [0.6972, 1.3814, 0.2655, 0.7688],
        "paper_crm": [6.3828, 3.6265, 0.0338, 0.2031],
        "flat_threshold": [0.2832, 0.7725, 0.3851, 0.3858],
        "crm": [0.3286, 0.7578, 0.3923, 0.4261],
    }
    for rule, row in expected.items():
        actual = [report["rules"][rule][key] for key in ("soe", "severity", "micro_f1", "recall")]
        assert actual == pytest.approx(row, abs=6e-5), rule

    labels = pd.read_csv(truth, index_col=0)
    for probability, row in (0.0, [0, 1.0337, 0, 0]), (1.0, [0, 4.4054, 0.1001, 1]):
        rule = sevjax.score(labels * 0 + probability, labels, "chestxray14")["rules"]["threshold"]
        actual = [rule[key] for key in ("soe", "severity", "micro_f1", "recall")]
        assert actual == pytest.approx(row, abs=6e-5)


def test_cifar100_metrics_match_reference(real_data):
    file = real_data / "predictions/cifar100.npz"
    rules = sevjax.score(file, file, "cifar100", miss_cost=1)["rules"]
    assert rules.pop("hedged")["severity"] == pytest.approx(0.4678, abs=2e-4)
    expected = {"argmax": [0.693, 1.656, 0.508, 1.341], "crm": [0.693, 1.654, 0.508, 1.037]}
    for name, rule in rules.items():
        actual = [rule["accuracy"], rule["mistake_severity"], *rule["distance_at"].values()]
        assert actual == pytest.approx(expected[name], abs=6e-4)


def test_hedged_severity_on_nih_predictions_matches_reference(real_data):
    p, truth = (
        pd.read_csv(real_data / f"predictions/chestxray14_{name}.csv")
        for name in ("densenet121", "truth")
    )
    even = p[p["Image Index"].str[:8].astype(int) % 2 == 0]
    rules = sevjax.score(even, truth, "chestxray14", subset=True)["rules"]
    actual = [rules[name]["severity"] for name in ("flat_threshold", "crm", "hedged")]
    assert actual == pytest.approx([0.7696, 0.7567, 0.7520], abs=1e-4)
