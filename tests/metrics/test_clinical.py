import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import brentq
from scipy.special import expit, logit
from scipy.stats import binomtest
from sklearn import metrics
from sklearn.linear_model import LogisticRegression

import sevjax
from sevjax.cli import main
from sevjax.reporting.page import write_html
from sevjax.schemas.report import NO_CALIBRATION_LINE, TOO_FEW_EVENTS

LABELS = ["Lung Opacity", "Edema", "Pneumonia", "Fracture"]


@pytest.fixture(scope="module")
def tables(make_tables):
    """An overconfident model, with two similar images per patient and some unknown labels."""
    p, truth = (
        table.loc[table.index.repeat(2)].reset_index(drop=True) for table in make_tables(1500)
    )
    p["id"] = truth["id"] = [f"Doe_{row}.png" for row in p.index]
    noise = np.random.default_rng(0).normal(0, 0.01, (3000, 4))
    p[LABELS] = expit(1.5 * logit(p[LABELS].clip(0.005, 0.995)) + 0.4 + noise)
    truth.loc[truth.index % 14 < 2, "Edema"] = -1
    return p, truth.assign(patient=truth.index // 2, site=["a|b", "a|b", "=1+1", "=1+1"] * 750)


@pytest.fixture(scope="module")
def report(tables):
    return sevjax.score(*tables, group_by="site", bootstrap=400)


def select_known(tables, label):
    p, truth = (table[label][tables[1][label] >= 0].to_numpy() for table in tables)
    return p, truth


@pytest.mark.parametrize("label", ["Edema", "Fracture"])
def test_diagnostic_metrics_match_sklearn_with_patient_level_intervals(label, tables, report):
    p, truth = select_known(tables, label)
    (true_negatives, alarms), (misses, hits) = metrics.confusion_matrix(truth, p > 0.25)
    proportions = {
        "prevalence": (hits + misses, len(p)),
        "sensitivity": (hits, hits + misses),
        "specificity": (true_negatives, true_negatives + alarms),
        "ppv": (hits, hits + alarms),
        "npv": (true_negatives, true_negatives + misses),
    }
    row, intervals = report["clinical"][label], report["intervals"]["clinical"][label]
    for name, (numerator, denominator) in proportions.items():
        assert row[name] == pytest.approx(numerator / denominator)
        by_patient = binomtest(numerator // 2, denominator // 2).proportion_ci()
        assert np.ptp(intervals[name]) == pytest.approx(np.ptp(by_patient), rel=0.12)
    assert row["auroc"] == pytest.approx(metrics.roc_auc_score(truth, p))


@pytest.mark.parametrize("label", ["Edema", "Fracture"])
def test_calibration_line_matches_logistic_regression(label, tables, report):
    p, truth = select_known(tables, label)
    x, row = logit(p), report["clinical"][label]
    model = LogisticRegression(alpha=0, tol=1e-10).fit(x[:, None], truth)
    assert row["calibration_slope"] == pytest.approx(model.coef_.item(), abs=1e-4)
    shift = brentq(lambda a: np.sum(truth - expit(x + a)), -9, 9)
    assert row["calibration_intercept"] == pytest.approx(shift, abs=1e-4)

    design, fitted = np.column_stack([0 * x + 1, x]), model.predict_proba(x[:, None])[:, 1]
    inverse_information = np.linalg.inv(design.T * fitted * (1 - fitted) @ design)
    scores = (design * (truth - fitted)[:, None]).reshape(-1, 2, 2).sum(axis=1)
    error = np.sqrt((inverse_information @ scores.T @ scores @ inverse_information)[1, 1])
    interval = report["intervals"]["clinical"][label]["calibration_slope"]
    assert np.ptp(interval) == pytest.approx(2 * 1.96 * error, rel=0.01)


def test_unidentifiable_calibration_line_is_withheld():
    truth = np.column_stack([np.arange(60) < count for count in (4, 20, 20, 20)]).astype(int)
    p = np.column_stack([np.linspace(0.9, 0.1, 60)] * 2 + [np.arange(60) % 2, np.full(60, 0.3)])
    report = sevjax.score(p, truth, labels=["rare", "separated", "hard", "constant"])
    assert {row["calibration_slope"] for row in report["clinical"].values()} == {None}
    assert "clinical.rare.calibration_slope" in report["withheld"][TOO_FEW_EVENTS]
    assert len(report["withheld"][NO_CALIBRATION_LINE]) == 6


def test_net_benefit_matches_direct_count(tables, report):
    p, truth = select_known(tables, "Edema")
    curves = report["curves"]["net_benefit"]
    curve = curves["labels"]["Edema"]
    for index, threshold in enumerate(curves["threshold"]):
        utility = np.where(truth == 1, 1, -threshold / (1 - threshold))
        gains = utility * (p >= threshold)
        assert [curve["model"][index], curve["treat_all"][index]] == pytest.approx(
            [gains.mean(), utility.mean()]
        )
        error = gains[::2].std() / np.sqrt(len(p) / 2)
        assert np.ptp(curve["intervals"][index]) == pytest.approx(2 * 1.96 * error, rel=0.2)


def test_single_label_page_shows_confusion_matrix_and_no_internal_keys(make_tables, tmp_path):
    names = ["Normal", *LABELS[1:]]
    p, truth = (
        table.set_axis(["id", *names], axis=1) for table in make_tables(200, multi_label=False)
    )
    report = sevjax.score(p, truth, bootstrap=50)
    # The most probable finding is predicted if its probability exceeds 1 / (1 + miss cost).
    expected = metrics.confusion_matrix(
        *(table[names].to_numpy().argmax(axis=1) for table in (truth, p.assign(Normal=0.25)))
    )
    assert [list(row.values()) for row in report["confusion_matrix"].values()] == expected.tolist()
    low, high = report["intervals"]["confusion_matrix"]["Edema"]["Normal"]
    assert low < expected[1, 0] / expected[1].sum() < high
    write_html(tmp_path / "page.html", report)
    page = (tmp_path / "page.html").read_text("utf-8")
    assert "Confusion matrix" in page and not re.search(r"\b(crm|soe|argmax)\b|distance@", page)
    assert f"of {expected[0].sum()} missed" not in page


def test_exported_tables_match_report_and_omit_ids(tables, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, table in zip("pt", tables, strict=True):
        table.to_csv(f"{name}.csv", index=False)
    line = "score --predictions p.csv --truth t.csv --group-by site --json r.json --table c.csv"
    assert main([*line.split(), "--bootstrap=50"]) == 0
    assert "specificity" in (output := capsys.readouterr().out) and "disparity by site" in output
    assert main(["report", "r.json", "--table", "c.md", "--table", "c.tex"]) == 0
    report, exported = (
        json.loads(Path("r.json").read_text("utf-8")),
        pd.read_csv("c.csv", index_col=0),
    )
    interval = report["intervals"]["clinical"]["Edema"]["npv"]
    assert exported.loc["Edema", ["npv_low", "npv_high"]].tolist() == pytest.approx(interval)
    disparity = report["gaps"]["site"]["sensitivity"]["Edema"]["difference"]
    assert exported.loc["Edema", "gap:site"] == pytest.approx(disparity)
    markdown, latex = (Path(name).read_text("utf-8") for name in ("c.md", "c.tex"))
    for text in markdown, latex:
        assert f"{100 * interval[0]:.1f}, {100 * interval[1]:.1f}]" in text and "Doe" not in text
    assert "| patients | 1,500 |" in markdown and r"a\|b" in markdown and r"a\textbar{}b" in latex
    assert not Path("r.html").exists()
    for table, message in ("t.csv", "input"), ("c.xlsx", ".md, .csv or .tex"):
        assert main([*line.split(), "--table", table]) == 1 and message in capsys.readouterr().err


def test_clinical_table_is_recomputed_for_stored_run(tmp_path):
    stored = Path(__file__).parents[1] / "stored_run"
    assert main(["report", str(stored), "--table", str(tmp_path / "table.csv")]) == 0
    outcomes = json.loads((stored / "report.json").read_text("utf-8"))["rules"]["crm"]["per_label"]
    table = pd.read_csv(tmp_path / "table.csv", index_col=0)
    assert table["sensitivity"].to_dict() == pytest.approx(
        {label: outcome["recall"] for label, outcome in outcomes.items()}
    )
    assert (table["sensitivity_low"] < table["sensitivity_high"]).all()
