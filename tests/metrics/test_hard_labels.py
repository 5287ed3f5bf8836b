"""Tests hard-label predictions, which have accuracy, severity and kappa but no ranking metrics."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import accuracy_score, cohen_kappa_score

import sevjax
from sevjax.cli import main
from sevjax.errors import InputError
from sevjax.reporting.summary import format_comparison
from sevjax.tables.examples import read_examples
from sevjax.tables.table import ReadOptions

ROW_COUNT = 60
_RNG = np.random.default_rng(0)
TRUE = _RNG.integers(4, size=ROW_COUNT)
PREDICTED = np.where(_RNG.random(ROW_COUNT) < 0.6, TRUE, _RNG.integers(4, size=ROW_COUNT))
NAMES = np.array(["mild", "moderate", "none", "very mild"])


def make_table(**columns):
    return pd.DataFrame({"id_code": [f"{row:04x}f" for row in range(ROW_COUNT)]} | columns)


def test_graded_kaggle_submission_omits_probability_metrics(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    make_table(diagnosis=PREDICTED).to_csv("p.csv", index=False)
    make_table(diagnosis=TRUE, sex=["F", "M"] * (ROW_COUNT // 2))[::-1].to_csv("t.csv", index=False)
    command_line = "score --predictions p.csv --truth t.csv --grades --bootstrap 20 --json r.json"
    assert main([*command_line.split(), "--html", "r.html"]) == 0
    report = json.loads((tmp_path / "r.json").read_text())
    (metrics,) = report["rules"].values()
    assert metrics["accuracy"] == pytest.approx(accuracy_score(TRUE, PREDICTED))
    assert metrics["kappa"] == pytest.approx(
        cohen_kappa_score(TRUE, PREDICTED, weights="quadratic")
    )
    assert metrics["severity"] == pytest.approx(np.abs(TRUE - PREDICTED).mean())
    flat = pd.json_normalize(report).iloc[0].dropna().index
    assert not flat.str.contains("auroc|auprc|nll|brier|referral|curves|distance_at").any()
    assert "no AUROC" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("predictions", "truth"),
    [
        (PREDICTED, TRUE),
        (make_table(grade=[f"{grade:.3e}" for grade in PREDICTED]), make_table(grade=TRUE)),
        (PREDICTED, np.eye(4)[TRUE]),
        (NAMES[PREDICTED], NAMES[TRUE]),
        (make_table(reader_1=NAMES[PREDICTED]), make_table(label=np.char.upper(NAMES[TRUE]))),
        (make_table(level=PREDICTED * 1.0, confidence=0.7), make_table(level=TRUE)),
        [make_table(label=NAMES[TRUE], prediction=NAMES[PREDICTED])] * 2,
        (
            make_table(answer=NAMES[PREDICTED]),
            make_table(**dict(zip(NAMES, np.eye(4)[TRUE].T, strict=True))),
        ),
    ],
)
def test_class_column_is_read_as_hard_labels(predictions, truth):
    examples = read_examples(predictions, truth, None, ReadOptions())
    assert examples.has_hard_predictions and not examples.multi_label
    np.testing.assert_array_equal(examples.probabilities, np.eye(4)[PREDICTED])
    np.testing.assert_array_equal(examples.truth, np.eye(4)[TRUE])


def test_label_lists_are_scored_as_hard_labels():
    predicted = [["Edema"], ["Edema", "Fracture"], ["No Finding"], ["Pneumonia"]]
    true = [["Pneumonia"], ["Fracture"], ["Edema"], ["Pneumonia"]]
    report = sevjax.score(predicted, true, {"Edema": "Lung", "Pneumonia": "Lung", "Fracture": None})
    (metrics,) = report["rules"].values()
    assert (metrics["recall"], metrics["precision"], report["task"]) == (0.5, 0.5, "multi-label")


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["moderat", *NAMES[PREDICTED[1:]]], "Did you mean 'moderate'"),
        (["", *NAMES[PREDICTED[1:]]], "is not a prediction"),
        (PREDICTED, "Use the same names"),
    ],
)
def test_unknown_or_blank_hard_labels_are_rejected(values, message):
    with pytest.raises(InputError, match=message):
        sevjax.score(make_table(prediction=values), make_table(label=NAMES[TRUE]))


def test_compare_accepts_hard_labels_and_probabilities():
    p = np.eye(4)[TRUE] * 0.6 + 0.1
    model = make_table(**{f"p{index}": p[:, index] for index in range(4)})
    models = {"reader": make_table(grade=np.minimum(PREDICTED, 2)), "model": model}
    comparison = sevjax.compare(models, make_table(grade=TRUE), bootstrap=20)
    accuracy = comparison["own_rule"]["accuracy"]
    assert accuracy["difference"] == pytest.approx(
        1 - accuracy_score(TRUE, np.minimum(PREDICTED, 2))
    )
    assert [entry["auroc"]["macro"] for entry in comparison["models"]] == [None, 1]
    assert "given" in format_comparison(comparison)


def test_compare_accepts_yes_no_predictions():
    truth, predicted = TRUE > 1, PREDICTED > 1
    models = {
        "reader": make_table(answer=np.where(predicted, "yes", "no")),
        "model": make_table(p=truth * 0.9),
    }
    comparison = sevjax.compare(models, make_table(Target=truth * 1), bootstrap=20)
    assert comparison["own_rule"]["recall"]["first"] == pytest.approx(predicted[truth].mean())
