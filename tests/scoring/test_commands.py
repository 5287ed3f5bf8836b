import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import sevjax
from sevjax.cli import main
from sevjax.config.options import EvaluationOptions
from sevjax.data.decoding import Split
from sevjax.evaluation.assessment import score_split
from sevjax.evaluation.validation import fit_on_validation
from sevjax.experiment.run_tables import write_tables
from sevjax.files.storage import write_json
from sevjax.policy.policy import Policy
from sevjax.policy.recalibration import Recalibration, compute_node_marginals
from sevjax.reporting.page import write_html
from sevjax.schemas.prediction import Prediction


@pytest.fixture
def run_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(line, status=0):
        assert main(line.split()) == status
        return capsys.readouterr()[bool(status)]

    return run


def write_run(run_directory, make_tables, multi_label=True):
    tree = sevjax.load_hierarchy({"<b>": ["=x", "id"], "age": []}, ["<b>", "=x", "id", "age"])

    def make_split(seed):
        p, truth = (table.set_index("id") for table in make_tables(200, seed, multi_label))
        targets = np.array(truth, np.float32)
        targets[0] = 0.7
        p = p.to_numpy() ** 0.3 if multi_label else p.to_numpy()
        q = compute_node_marginals(p, tree, multi_label)
        metadata = pd.DataFrame({"sex": ["F", "M"] * 100, "age": 50})
        ids, rows = ("=" + truth.index).to_numpy(object), np.arange(200)
        patients = (rows // 2 + 100 * seed).astype(str)
        p, zeros = p.astype(np.float32), np.zeros(200)
        prediction = Prediction(p, q, p * (1 - p), p / 9, zeros, zeros, is_sampled=True)
        return Split(ids, patients, targets, metadata, zeros, rows), prediction

    (test, test_prediction), (validation, validation_prediction) = make_split(0), make_split(1)
    policy = fit_on_validation(
        Policy(tree, multi_label, reads_node_columns=True),
        validation_prediction,
        validation,
        EvaluationOptions(),
    )
    files = (run_directory / f"validation_{name}.csv" for name in ("predictions", "truth"))
    write_tables(*files, validation, validation_prediction, policy)
    return (
        score_split(run_directory, test, test_prediction, policy, replicates=20),
        test_prediction,
        tree,
    )


@pytest.mark.parametrize("multi_label", [True, False])
def test_rescoring_run_tables_reproduces_report(multi_label, tmp_path, make_tables, run_command):
    report, test, tree = write_run(tmp_path, make_tables, multi_label)
    assert report["labels"] == list(tree.labels) and report["unknown"]["examples"] == 1
    assert "epistemic" in report["referral"]
    line = "score --predictions predictions.csv --truth truth.csv --hierarchy hierarchy.json"
    run_command(f"{line} --json plain.json")
    plain = json.loads((tmp_path / "plain.json").read_text())
    assert plain["rules"] == {
        key: metrics for key, metrics in report["rules"].items() if key != "tuned"
    }
    validation_flags = " ".join(
        f"--validation-{name} validation_{name}.csv" for name in ("predictions", "truth")
    )
    assert "by patient" in run_command(f"{line} {validation_flags} --bootstrap 20 --json full.json")
    full = json.loads((tmp_path / "full.json").read_text())
    assert full.pop("tuned_thresholds", {}) == pytest.approx(report.pop("tuned_thresholds", {}))
    assert full == report | {"recalibration": Recalibration().to_json()}

    fitted = Recalibration.from_json(json.loads(json.dumps(report["recalibration"])))
    written = pd.read_csv(tmp_path / "predictions.csv").filter(like="node:")
    assert fitted.method != "none"
    np.testing.assert_allclose(fitted.apply(test.node_marginals, tree), written, rtol=1e-6)


def test_summary_page_and_grid_render_run_report(tmp_path, make_tables, run_command):
    report = write_run(tmp_path / "run", make_tables)[0] | {
        "data": {"notice": "Synthetic data."},
        "uncertainty": {"aleatoric": 0.1, "epistemic": 0.00123},
        "inference": {"method": "mean_field"},
        "loss": "bce",
        "environment": {},
        "history": [],
    }
    write_html(tmp_path / "report.html", report)
    page = (tmp_path / "report.html").read_text()
    assert "&lt;b&gt;" in page and "<b>" not in page
    for text in page, sevjax.format_summary(report):
        assert text.index("Synthetic data.") < text.index("0.00123")

    assert "config.json does not exist" in run_command("grid run --out grid.json", status=1)
    write_json(tmp_path / "run/config.json", {"model": {"name": "lenet5"}})
    write_json(tmp_path / "run/report.json", report)
    run_command("grid run/ --out grid.json")
    (row,) = json.loads((tmp_path / "grid.json").read_text())["rows"]
    assert list(row.values())[:4] == ["run", "lenet5", "mean_field", "bce"]
    assert row["report"]["rules"] == report["rules"] and "history" not in row["report"]
    assert "both be the row" in run_command("grid run ./run --out grid.json", status=1)
    assert "already an input" in run_command("grid run --out run/report.json", status=1)


def test_compare_command_runs_and_score_rejects_invalid_flags(make_tables, run_command):
    for name, table in zip("pt", make_tables(), strict=True):
        table.to_csv(f"{name}.csv", index=False)
    tables = "--truth t.csv --hierarchy chexpert"
    assert "+0.0000 [+0.0000, +0.0000]" in run_command(
        f"compare --predictions p.csv p.csv {tables}"
    )
    for flags, message in {
        "--json ./t.csv": "already an input",
        "--miss-cost 0": "(0, inf)",
        "--validation-truth t.csv": "go together",
        "--bootstrap 3": "replicates",
        "--grades": "one label per example",
    }.items():
        assert message in run_command(f"score --predictions p.csv {tables} {flags}", status=1)


def test_tree_command_prints_pruned_hierarchy(run_command):
    assert run_command("tree chexpert --labels edema,Lung_Opacity,Fracture").splitlines() == [
        "root  (height 2)",
        "├── Fracture",
        "└── Lung_Opacity  (a label, height 1)",
        "    └── edema",
    ]


def test_scoring_imports_no_training_packages():
    code = """
import sys, sevjax.cli
sevjax.cli.build_parser()
assert not {"jax", "pandas"} & sys.modules.keys()
for name in "score", "compare", "load_hierarchy", "tree_bce", "crm":
    getattr(sevjax, name)
assert not {"flax", "grain", "numpyro", "optax", "orbax", "torch"} & sys.modules.keys()
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_data_and_page_modules_do_not_import_jax():
    modules = "sevjax.data.dataset, sevjax.data.summary, sevjax.reporting.page"
    code = f"import sys, {modules}; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
