import json

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.metrics import roc_auc_score

import sevjax
from sevjax.errors import InputError
from sevjax.metrics.subgroups import group_rows
from sevjax.reporting.summary import format_comparison
from sevjax.training.run import run

LABELS = ["Lung Opacity", "Edema", "Pneumonia", "Fracture"]


@pytest.fixture(scope="module")
def sites(make_tables):
    """A model with low Edema sensitivity at the north site. The truth's rows are shuffled."""
    p, truth = make_tables(900)
    truth["Site"], truth["smoker"] = (
        ["North", "north ", "South", "NA", "", "South"] * 150,
        [0, 1] * 450,
    )
    p.loc[truth["Site"].str.lower().str.strip() == "north", "Edema"] /= 4
    return p, truth.sample(frac=1, random_state=0)


def test_subgroup_sensitivity_and_disparity_match_direct_count(sites, score_files):
    p, truth = sites
    report = score_files(p, truth, None, group_by=["site", "smoker"], bootstrap=200)
    assert (report["labels"], report["notes"]) == (LABELS, [])
    assert list(report["groups"]["site"]) == ["NA", "North", "South", "not recorded"]
    truth = truth.sort_index()
    site = truth["Site"].str.strip().replace({"north": "North", "": "not recorded"})
    for label in LABELS:
        expected = (p[label] > 0.25)[truth[label] == 1].groupby(site).mean()
        actual = {
            name: group["sensitivity"][label] for name, group in report["groups"]["site"].items()
        }
        assert actual == pytest.approx(expected.to_dict())
        disparity = report["gaps"]["site"]["sensitivity"][label]
        assert disparity["difference"] == pytest.approx(
            expected[disparity["higher"]] - expected[disparity["lower"]]
        )
        assert disparity["is_clear"] == (label == "Edema")
    disparity, (smokers, others) = (
        report["gaps"]["smoker"]["recall"],
        report["groups"]["smoker"].values(),
    )
    error = np.hypot(*(np.ptp(group["intervals"]["recall"]) for group in (smokers, others)))
    assert np.ptp(disparity["interval"]) == pytest.approx(error, rel=0.15)


def test_compare_reports_subgroup_metrics(sites):
    p, truth = sites
    better = p.assign(Edema=truth["Edema"].sort_index() * 0.8 + 0.1)
    comparison = sevjax.compare(p, better, truth, group_by="Site", bootstrap=50)
    assert comparison["groups"]["Site"]["North"]["sensitivity"]["Edema"]["interval"][0] > 0.5
    disparities = [model["gaps"]["Site"]["sensitivity"]["Edema"] for model in comparison["models"]]
    assert [disparity["is_clear"] for disparity in disparities] == [True, False]
    assert "Largest subgroup" in (text := format_comparison(comparison)) and "North" in text


def test_group_by_accepts_label_column(sites):
    report = sevjax.score(*sites, group_by="Fracture", labels=LABELS, bootstrap=0)
    assert report["groups"]["Fracture"]["1"]["examples"] == report["positives"]["Fracture"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"group_by": "sit"}, "has a column 'sit'. Did you mean 'Site'"),
        ({"group_by": "gender"}, "has a column 'sex'"),
        ({"group_by": "id"}, "holds the ids"),
        ({"group_by": "MRN"}, "holds ids"),
        ({"unit": "study"}, "which study an image is from"),
        ({"unit": "study", "study_column": "smoker"}, "add a column 'patient'"),
        ({"unit": "visit"}, "image"),
    ],
)
def test_invalid_group_by_or_unit_is_rejected(options, message, sites):
    with pytest.raises(InputError, match=message):
        sevjax.score(*sites, labels=LABELS, **options)


def test_high_cardinality_columns_are_binned_or_merged():
    quartiles = group_rows(pd.Series([*map(str, range(1, 101)), ""], name="weight"))
    assert list(quartiles) == ["1 to 25", "26 to 50", "51 to 75", "76 to 100", "not recorded"]
    notes = []
    categories = group_rows(
        pd.Series([f"w{index}" for index in [*range(40), *range(30)]], name="ward"), notes
    )
    assert len(categories) == 31 and len(categories["all others"]) == 10 and "40 values" in notes[0]
    assert group_rows(pd.Series([f"Doe {index}" for index in range(99)], name="who")) == {}


@pytest.mark.parametrize("layout", ["column", "path", "one row a study"])
def test_study_unit_matches_manually_pooled_tables(
    layout, make_tables, score_files, flatten_rule_metrics
):
    p, truth = make_tables(120)
    patient = pd.Series([f"patient{row // 5:05}" for row in range(120)])
    study = pd.Series(["study1", "study1", "study2", "study1", "study2"] * 24)
    key = patient + "/" + study
    pooled = p[LABELS].groupby(key).mean().round(12), truth[LABELS].groupby(key).max()
    if layout == "column":
        truth = truth.assign(patient=patient, study=study, view=["PA", "LL"] * 60)[::-1]
    elif layout == "path":
        p["id"] = truth["id"] = "train/" + key + "/" + p["id"]
    else:
        p, truth = p.assign(study_id=key), pooled[1].rename_axis("study_id").reset_index()
    report = score_files(p, truth, unit="study")
    assert (report["unit"], report["examples"], report["cohort"]["scored"]["images"]) == (
        "study",
        48,
        120,
    )
    assert flatten_rule_metrics(report) == pytest.approx(
        flatten_rule_metrics(sevjax.score(*pooled, "chexpert"))
    )


def test_study_has_one_class_and_is_normal_only_if_all_images_are():
    logits = pd.DataFrame(
        {"Normal": [0.0] * 4, "Mass": [50.5, 52.5, 45.5, 46.5], "Nodule": [-9.0] * 4}
    )
    truth = pd.DataFrame({"label": ["Normal", "Mass", "Normal", "Normal"], "study": list("aabb")})
    options = {"unit": "study", "logits": True, "task": "single-label", "labels": list(logits)}
    report = sevjax.score(logits, truth, **options)
    assert report["positives"] == {"Normal": 1, "Mass": 1, "Nodule": 0}
    assert report["auroc"]["per_label"]["Mass"] == 1
    with pytest.raises(InputError, match="both 'Mass' and 'Nodule'"):
        sevjax.score(logits, truth.assign(label=["Nodule", "Mass", "Normal", "Normal"]), **options)


def test_run_reports_subgroups_and_pseudonymizes_studies(make_experiment, tmp_path):
    rng, rows = np.random.default_rng(0), np.arange(120)
    table = pd.DataFrame({"path": [f"{row}.png" for row in rows], "patient": rows // 4 + 100})
    table["accession"] = [f"ACC{row // 2}" for row in rows]
    table["smoker"], table["age"], table["sex"] = (
        rows // 4 % 2,
        20 + rows // 4,
        ["F"] * 80 + ["M"] * 40,
    )
    table[["Mass", "Nodule"]] = rng.integers(2, size=(60, 2)).repeat(2, axis=0)
    table["split"] = np.repeat(["train", "validation", "test"], [56, 16, 48])
    for name in table["path"]:
        Image.fromarray(rng.integers(255, size=(16, 16), dtype=np.uint8)).save(tmp_path / name)
    table.to_csv(tmp_path / "labels.csv", index=False)
    data = {"data.name": "table", "data.dir": str(tmp_path / "labels.csv"), "data.max_images": 0}
    overrides = {"evaluation.group_by": "smoker", "evaluation.unit": "study", "train.epochs": 1}
    report = run(make_experiment(data | overrides), tmp_path / "run")

    assert (report["labels"], report["examples"]) == (["Mass", "Nodule"], 24)
    assert [group["examples"] for group in report["groups"]["smoker"].values()] == [12, 12]
    p, truth = (pd.read_csv(tmp_path / "run" / name) for name in ("predictions.csv", "truth.csv"))
    pooled = (frame[["Mass", "Nodule"]].groupby(truth["study"]).mean() for frame in (truth, p))
    assert report["auroc"]["macro"] == pytest.approx(roc_auc_score(*pooled))
    assert not truth["study"].str.contains("ACC").any() and str(tmp_path) not in json.dumps(report)
    for split, split_rows in table.groupby("split"):
        cohort = report["cohort"][split]
        assert (cohort["images"], cohort["patients"]) == (
            len(split_rows),
            split_rows["patient"].nunique(),
        )
        assert cohort["age_quartiles"] == pytest.approx(
            split_rows["age"].quantile([0.25, 0.5, 0.75])
        )
        assert cohort["positives"]["Mass"] == split_rows["Mass"].sum()
        assert cohort["groups"]["sex"]["female"]["examples"] == (split_rows["sex"] == "F").sum()
