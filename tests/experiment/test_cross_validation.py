"""One real cross-validation, checked against its runs' own files."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from sevjax import sweep
from sevjax.cli import main
from sevjax.errors import InputError
from sevjax.experiment.grids import build_grid
from sevjax.reporting.grid_tables import NOT_COMPARABLE_NOTICE

CONFIG = """
from sevjax.config import default_config

def get_config():
    config = default_config()
    config.data.update(name="phantoms", image_size=16, max_images=256, labels="Mass,Nodule,Edema")
    config.model.update(name="lenet5", pretrained=False)
    config.train.update(epochs=1, batch_size=16)
    config.evaluation.unfamiliar_images = 0
    return config
"""
RUNS = [["fold1_seed0", "fold2_seed0"], ["fold1_seed1", "fold2_seed1"]]


def cross_validate(sweep_directory):
    flags = [f"--config={sweep_directory.parent / 'plain.py'}", f"--workdir={sweep_directory}"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sweep.jax, "clear_caches", lambda: None)
        assert main(["sweep", *flags, "--folds", "2", "--seeds", "2"]) == 0


@pytest.fixture(scope="module")
def sweep_directory(tmp_path_factory):
    root = tmp_path_factory.mktemp("folds")
    (root / "plain.py").write_text(CONFIG)
    cross_validate(root / "runs")
    return root / "runs"


@pytest.fixture(scope="module")
def summary(sweep_directory):
    grid = json.loads((sweep_directory / "grid.json").read_text())
    (cross_validation,) = grid["cross_validation"]
    return cross_validation


def read_reports(sweep_directory, names):
    return [json.loads((sweep_directory / name / "report.json").read_text()) for name in names]


def concatenate_tables(sweep_directory, names, table):
    return pd.concat(pd.read_csv(sweep_directory / name / table) for name in names)


def test_spread_covers_all_folds_and_seeds(sweep_directory, summary):
    assert (summary["folds"], summary["seeds"], summary["runs"]) == (2, [0, 1], RUNS[0] + RUNS[1])
    aurocs = [report["auroc"]["macro"] for report in read_reports(sweep_directory, summary["runs"])]
    expected = {"mean": np.mean(aurocs), "sd": np.std(aurocs, ddof=1), "runs": 4}
    assert summary["spread"]["auroc"] == pytest.approx(expected)


def test_pooled_metrics_count_each_image_once_with_its_fold_policy(sweep_directory, summary):
    pooled, truth = summary["pooled"], concatenate_tables(sweep_directory, RUNS[0], "truth.csv")
    labels, rule = pooled["labels"], pooled["default_rule"]
    assert pooled["examples"] == truth["id"].nunique() == 256
    assert pooled["intervals"]["units"] == truth["patient"].nunique() < 256
    aurocs = [
        roc_auc_score(
            truth[labels], concatenate_tables(sweep_directory, names, "predictions.csv")[labels]
        )
        for names in RUNS
    ]
    assert pooled["auroc"]["macro"] == pytest.approx(np.mean(aurocs), abs=1e-5)
    fold_reports = read_reports(sweep_directory, summary["runs"])
    costs = sum(report["rules"][rule]["severity"] * report["examples"] for report in fold_reports)
    assert pooled["rules"][rule]["severity"] == pytest.approx(costs / (2 * 256))
    misses = sum(report["rules"][rule]["per_label"]["Mass"]["misses"] for report in fold_reports)
    sensitivity = 1 - misses / (2 * truth["Mass"].sum())
    assert pooled["clinical"]["Mass"]["sensitivity"] == pytest.approx(sensitivity)


def test_duplicated_seed_does_not_narrow_intervals(sweep_directory, tmp_path):
    originals = [sweep_directory / name for name in RUNS[0]]
    duplicates = [shutil.copytree(run, tmp_path / f"duplicate_{run.name}") for run in originals]
    for run in duplicates:
        config = json.loads((run / "config.json").read_text())
        (run / "config.json").write_text(json.dumps(config | {"seed": 9}))
    # A seed with a missing fold is excluded.
    (one_seed,) = build_grid([*originals, duplicates[0]])["cross_validation"]
    (two_seeds,) = build_grid([*originals, *duplicates])["cross_validation"]
    assert (one_seed["seeds"], two_seeds["seeds"]) == ([0], [0, 9])
    assert one_seed["pooled"]["intervals"]["auroc"] == two_seeds["pooled"]["intervals"]["auroc"]
    assert "cross_validation" not in build_grid(originals[:1])

    for name in "truth.csv", "predictions.csv":
        shutil.copy(duplicates[0] / name, duplicates[1] / name)
    with pytest.raises(InputError, match="do not test each image once"):
        build_grid(duplicates)


def test_every_grid_export_shows_cross_validation(sweep_directory, summary, tmp_path, capsys):
    outputs = [tmp_path / name for name in ("grid.md", "grid.tex")]
    assert (
        main(["grid", str(sweep_directory / "grid.json"), *(f"--table={path}" for path in outputs)])
        == 0
    )
    pooled = summary["pooled"]
    low, high = pooled["intervals"]["auroc"]["macro"]
    texts = [
        capsys.readouterr().out,
        *(path.read_text() for path in (*outputs, sweep_directory / "grid.html")),
    ]
    for text in texts:
        assert f"{low:.3f}, {high:.3f}]" in text
        assert f" {summary['spread']['auroc']['sd']:.3f}" in text
        assert NOT_COMPARABLE_NOTICE not in text


def test_second_launch_skips_finished_runs(sweep_directory, capsys):
    before = (sweep_directory / "grid.json").read_bytes()
    cross_validate(sweep_directory)
    assert capsys.readouterr().err.count("finished already") == 4
    assert (sweep_directory / "grid.json").read_bytes() == before
