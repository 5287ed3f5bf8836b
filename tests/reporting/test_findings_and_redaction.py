import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import sevjax
from sevjax.cli import main
from sevjax.reporting import wording
from sevjax.reporting.overview import build_overview
from sevjax.reporting.redaction import redact_report


@pytest.mark.parametrize("hierarchy", [None, "chexpert"])
def test_no_finding_column_does_not_change_subgroups_referral_or_overview(hierarchy, make_tables):
    predictions, truth = make_tables(600)
    labels = list(predictions.columns[1:])
    truth["sex"] = ["F", "M"] * 300
    predictions.loc[truth["sex"] == "F", labels] *= 0.5
    truth.loc[:30, labels] = -1
    predictions[[f"epistemic:{label}" for label in labels]] = (
        np.random.default_rng(0).random((600, 4)) / 9
    )
    baseline = sevjax.score(predictions, truth, hierarchy, bootstrap=50)
    predictions["No Finding"], predictions["epistemic:No Finding"] = (
        (1 - predictions[labels]).prod(axis=1),
        predictions[labels[0]] / 5,
    )
    truth["No Finding"] = (truth[labels].max(axis=1) < 1).astype(int)
    with_normal_label = sevjax.score(predictions, truth, hierarchy, bootstrap=50)

    for key in "groups", "gaps", "referral":
        expected = pd.json_normalize(baseline[key]).iloc[0].explode()
        actual = pd.json_normalize(with_normal_label[key]).iloc[0].explode()
        assert actual.index.equals(expected.index)
        assert list(actual) == pytest.approx(list(expected), abs=1e-5)
    assert build_overview(with_normal_label) == build_overview(baseline)
    assert wording.build_tiles(with_normal_label) == wording.build_tiles(baseline)
    assert "Its subgroups differ." in dict(build_overview(with_normal_label))


def test_normal_class_is_not_counted_as_a_finding():
    predictions = np.array([[0.9, 0.1]] * 3 + [[0.1, 0.9]] * 3)
    report = sevjax.score(predictions, np.array([0, 0, 1, 0, 1, 1]), labels=["Normal", "Pneumonia"])
    assert report["findings"]["recall"] == pytest.approx(2 / 3)
    assert report["curves"]["referral"]["rankings"]["random"]["misses_left"][0] == 1
    assert "a finding to 1 of 3 normal examples" in build_overview(report)[0].detail


@pytest.mark.parametrize(
    "identifier",
    [
        "/data/Doe Jane/labels.csv",
        "/mnt/Doe Jane/scans",
        r"C:\Users\Doe Jane\truth.xlsx",
        "gs://Doe/runs/1",
        "Doe_Jane_1961-04-02/1.dcm",
        "'Jane Doe 1.png'",
        "'Doe-17'",
    ],
)
def test_redaction_removes_ids_and_paths_from_free_text(identifier):
    harmless = "Nodule/Mass and AP/PA are kept, as is 1 / 2 and https://example.org/a.json."
    texts = {"notes": [f"See {identifier}, please.", harmless], "data": {"notice": identifier}}
    redacted = redact_report({"worst_cases": [{"id": "Doe-17"}], **texts})
    assert redacted["notes"] == ["See [hidden], please.", harmless]
    assert "Doe" not in json.dumps(redacted)


def test_redaction_hides_file_name_with_spaces_and_keeps_public_table_name():
    notes = ["Jane Doe truth.csv has several rows an image.", "valid.csv was not found."]
    redacted = redact_report({"worst_cases": [], "notes": notes})["notes"]
    assert redacted == ["[hidden] has several rows an image.", notes[1]]


def test_report_command_redacts_ids_unless_show_ids_is_set(tmp_path):
    run_directory, page = Path(__file__).parents[1] / "stored_run", tmp_path / "page.html"
    worst_cases = json.loads((run_directory / "report.json").read_text("utf-8"))["worst_cases"]
    for flags in [], ["--show-ids"]:
        assert main(["report", str(run_directory), "--html", str(page), *flags]) == 0
        assert {case["id"] in page.read_text("utf-8") for case in worst_cases} == {bool(flags)}
