"""Checks `sevjax evaluate` against the run's own report, `predict` and scikit-learn."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.metrics import roc_auc_score

import sevjax
from sevjax.cli import main
from sevjax.errors import InputError
from sevjax.training.run import run

SCORING_KEYS = "auroc", "rules", "clinical", "intervals", "calibration", "referral", "curves"

NO_PATIENTS = {"patient_column": "none"}


def save_images(directory, count, brightness, seed):
    directory.mkdir(parents=True)
    rng = np.random.default_rng(seed)
    for index in range(count):
        pixels = rng.normal(brightness + rng.normal(0, 25), 20, (16, 16)).clip(0, 255)
        name = f"case{seed}{index // 2:03}x_{index % 2}.png"
        Image.fromarray(pixels.astype(np.uint8)).save(directory / name)


@pytest.fixture(scope="module")
def internal_root(make_experiment, tmp_path_factory):
    """Holds images of three classes, two under one inner node, and a run trained on them."""
    root = tmp_path_factory.mktemp("internal")
    for seed, (name, brightness) in enumerate(
        {"normal": 80, "viral": 130, "bacterial": 170}.items()
    ):
        save_images(root / "data" / "train" / name, 30, brightness, 10 + seed)
        save_images(root / "data" / "test" / name, 12, brightness, 20 + seed)
    tree = root / "tree.csv"
    tree.write_text("label,parent\nnormal,\npneumonia,\nviral,pneumonia\nbacterial,pneumonia\n")
    data = {"name": "folders", "dir": root / "data", "hierarchy": tree, "patient_pattern": r"\d+x"}
    run(
        make_experiment(
            {f"data.{key}": str(value) for key, value in data.items()} | {"data.max_images": 0}
        ),
        root / "run",
    )
    return root


@pytest.fixture(scope="module")
def external_root(tmp_path_factory):
    root = tmp_path_factory.mktemp("external")
    save_images(root / "NORMAL", 24, 90, 30)
    save_images(root / "PNEUMONIA", 30, 150, 31)
    return root


def read_report(directory):
    return json.loads((directory / "report.json").read_text())


def test_own_test_split_reproduces_run_report_and_tables(bayesian_run, tmp_path):
    assert main(["evaluate", str(bayesian_run), "--split=test", f"--out={tmp_path}"]) == 0
    run_report, external_report = read_report(bayesian_run), read_report(tmp_path)
    for key in (*SCORING_KEYS, "groups", "worst_cases", "uncertainty", "recalibration"):
        assert external_report[key] == run_report[key], key
    for name in "predictions.csv", "truth.csv", "hierarchy.json":
        assert (tmp_path / name).read_bytes() == (bayesian_run / name).read_bytes()
    internal, external = (
        external_report["external"][cohort] for cohort in ("internal", "external")
    )
    assert internal["clinical"] == external["clinical"] == run_report["clinical"]
    assert internal["rates"] == external["rates"]
    assert {"refer", "unfamiliar"} <= internal["rates"].keys()


def test_directory_of_test_images_reproduces_run_report(internal_root, tmp_path):
    shutil.copytree(internal_root / "data" / "test", tmp_path / "copy")
    external_report = sevjax.evaluate(
        internal_root / "run", tmp_path / "copy", patient_pattern=r"\d+x"
    )
    run_report = read_report(internal_root / "run")
    for key in (*SCORING_KEYS, "confusion_matrix"):
        assert external_report[key] == run_report[key], key


def test_reordered_table_of_test_images_reproduces_run_report(internal_root, tmp_path):
    files = sorted((internal_root / "data" / "test").glob("*/*.png"), reverse=True)
    rows = [(file, file.parent.name.upper(), file.name[:10]) for file in files]
    pd.DataFrame(rows, columns=["path", "label", "patient"]).to_csv(tmp_path / "t.csv", index=False)
    external_report = sevjax.evaluate(internal_root / "run", tmp_path, name="table")
    run_report = read_report(internal_root / "run")
    assert (external_report["auroc"], external_report["confusion_matrix"]) == (
        run_report["auroc"],
        run_report["confusion_matrix"],
    )
    assert external_report["intervals"]["clinical"]["viral"]["ppv"] == pytest.approx(
        run_report["intervals"]["clinical"]["viral"]["ppv"]
    )


def test_overlap_with_training_data_is_rejected_or_dropped(internal_root, external_root, tmp_path):
    with pytest.raises(InputError, match=r"patients of 90 of these 126 images.*--split test"):
        sevjax.evaluate(internal_root / "run")
    shutil.copytree(external_root, tmp_path / "data")
    training_image = next((internal_root / "data" / "train" / "viral").iterdir())
    shutil.copy(training_image, tmp_path / "data" / "NORMAL" / "renamed.png")
    with pytest.raises(InputError, match=r"1 of these 55 images, such as 'NORMAL/renamed\.png'"):
        sevjax.evaluate(
            internal_root / "run", tmp_path / "data", out=tmp_path / "out", **NO_PATIENTS
        )
    assert not (tmp_path / "out").exists()
    report = sevjax.evaluate(
        internal_root / "run", tmp_path / "data", drop_seen=True, **NO_PATIENTS
    )
    assert (report["examples"], list(report["data"]["left_out"].values())) == (54, [1])


def test_external_class_matching_inner_node_is_scored_from_predict_decisions(
    internal_root, external_root
):
    report = sevjax.evaluate(internal_root / "run", external_root, **NO_PATIENTS)
    predictions = sevjax.predict(internal_root / "run", external_root)
    is_positive = predictions["path"].str.contains("PNEUMONIA")
    is_predicted = predictions["decision"] != "normal"
    row = report["clinical"]["pneumonia"]
    assert report["labels"] == ["normal", "pneumonia"]
    assert row["auroc"] == pytest.approx(
        roc_auc_score(is_positive, predictions["viral"] + predictions["bacterial"])
    )
    assert row["sensitivity"] == pytest.approx(is_predicted[is_positive].mean())
    assert row["specificity"] == pytest.approx(1 - is_predicted[~is_positive].mean())
    run_predictions, truth = (
        pd.read_csv(internal_root / "run" / f"{name}.csv") for name in ("predictions", "truth")
    )
    internal_auroc = roc_auc_score(
        1 - truth["normal"], run_predictions["viral"] + run_predictions["bacterial"]
    )
    assert report["external"]["internal"]["clinical"]["pneumonia"]["auroc"] == pytest.approx(
        internal_auroc
    )


def test_command_reports_external_rates_without_exposing_ids(
    bayesian_run, external_root, tmp_path, capsys
):
    data, out, label_map = tmp_path / "data", tmp_path / "out", tmp_path / "map.csv"
    shutil.copytree(external_root, data)
    shutil.copy(data / "NORMAL" / "case30000x_0.png", data / "NORMAL" / "duplicate.png")
    label_map.write_text("theirs,ours\nPNEUMONIA,Consolidation\n")
    command = ["evaluate", str(bayesian_run), str(data), "--name=folders", f"--out={out}"]
    assert main(command) == 1
    assert "may be of one patient" in capsys.readouterr().err
    command.append(r"--patient-pattern=\d+x")
    assert main(command) == 1
    assert "the run lacks: PNEUMONIA" in capsys.readouterr().err
    command += [f"--label-map={label_map}", f"--table={out}/paper.md"]
    assert main(command) == 0

    report, predictions = read_report(out), sevjax.predict(bayesian_run, data)
    is_normal = predictions["path"].str.contains("NORMAL")
    rates = report["external"]["external"]["rates"]
    false_alarm_count = (predictions["decision"][is_normal] != "").sum()
    assert [rates[key]["count"] for key in ("normal_given_a_finding", "refer", "unfamiliar")] == [
        false_alarm_count,
        predictions["refer"].sum(),
        predictions["unfamiliar"].sum(),
    ]
    expected_auroc = roc_auc_score(~is_normal, predictions["Consolidation"])
    assert report["auroc"]["macro"] == pytest.approx(expected_auroc)
    assert report["unknown"]["per_label"]["Mass"] == 30
    assert report["clinical"]["Mass"]["npv"] is None
    assert (report["data"]["copies"], report["intervals"]["units"]) == (1, 27)
    page = (out / "report.html").read_text()
    for text in capsys.readouterr().out, page, (out / "paper.md").read_text():
        assert f"{false_alarm_count} of 25" in text
        assert "case3" not in text
    for name in "report.json", "answers.csv", "truth.csv":
        assert (out / name).stat().st_mode & 0o077 == 0

    (out / "answers.csv").write_text("my notes")
    assert main(command) == 1
    assert "was changed after" in capsys.readouterr().err


def test_table_is_scored_by_study_and_site_with_override_policy(
    bayesian_run, external_root, tmp_path
):
    files = sorted(external_root.glob("*/*.png"))
    table = pd.DataFrame({"path": files, "patient": [file.name[:10] for file in files]})
    table["study"], table["site"] = table["patient"], np.arange(54) // 2 % 2
    table["labels"] = ["Lung Lesion|Edema", "No Finding", "Lung Lesion"] * 18
    table["labels"] = table.groupby("study")["labels"].transform("first")
    table.to_csv(tmp_path / "labels.csv", index=False)
    policy = sevjax.calibrate(bayesian_run, miss_cost=9)
    report = sevjax.evaluate(
        bayesian_run, tmp_path, name="table", policy=policy, group_by="site", unit="study"
    )

    predictions = sevjax.predict(bayesian_run, files).drop(columns=["path", "decision"])
    studies = predictions.filter(regex="^node:|^[A-Z]").groupby(table["study"]).mean()
    truth = table.groupby("study").first()
    decisions = sevjax.apply_policy(policy, studies.reset_index(drop=True))["decision"]
    is_predicted = pd.Series(decisions.to_numpy(str), truth.index).str.contains("Mass|Nodule")
    for site, rows in truth[truth["labels"] != "No Finding"].groupby("site"):
        sensitivity = report["groups"]["site"][str(site)]["sensitivity"]["Lung Lesion"]
        assert sensitivity == pytest.approx(is_predicted[rows.index].mean())
    false_alarm_rate = report["external"]["external"]["rates"]["normal_given_a_finding"]
    assert (report["examples"], report["miss_cost"], false_alarm_rate["of"]) == (27, 9, 9)


def test_single_class_and_held_out_directories_are_accepted(internal_root, external_root, tmp_path):
    shutil.copytree(external_root / "NORMAL", tmp_path / "val" / "NORMAL")
    shutil.copytree(external_root / "PNEUMONIA", tmp_path / "test" / "PNEUMONIA")
    report = sevjax.evaluate(internal_root / "run", tmp_path, split="validation", **NO_PATIENTS)
    assert (report["examples"], report["auroc"]["macro"]) == (24, None)
    assert (
        sevjax.evaluate(
            internal_root / "run", tmp_path / "val", out=tmp_path / "out", **NO_PATIENTS
        )["examples"]
        == 24
    )


def test_existing_output_files_are_not_overwritten(internal_root, external_root, tmp_path):
    (tmp_path / "truth.csv").write_text("mine")
    with pytest.raises(InputError, match=r"truth\.csv exists"):
        sevjax.evaluate(internal_root / "run", external_root, out=tmp_path)
    with pytest.raises(InputError, match="is a run directory"):
        sevjax.evaluate(internal_root / "run", external_root, out=internal_root / "run", force=True)
