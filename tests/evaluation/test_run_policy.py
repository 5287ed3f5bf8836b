"""A run's report, its tables, its validation metric and `predict` make the same decisions."""

import numpy as np
import pandas as pd
import pytest
from flax import linen as nn
from PIL import Image

import sevjax
from sevjax.cli import main
from sevjax.config import default_config, resolve
from sevjax.core.heads import LOSSES
from sevjax.evaluation import validation
from sevjax.training.run import run

GRADES = ["none", "mild", "moderate", "severe"]
FINDINGS = ["Mass", "Nodule", "Effusion", "Edema"]
GRADE_DISTANCES = np.abs(np.subtract.outer(np.arange(4), np.arange(4)))
COSTS = pd.DataFrame(np.tril(4 * GRADE_DISTANCES) + np.triu(GRADE_DISTANCES), GRADES, GRADES)


class RowMeans(nn.Module):
    def __call__(self, images, train):
        return 4 * images.mean(axis=(2, 3))


def get_config():
    config = default_config()
    config.model.update(name="custom", pretrained=False, module=RowMeans())
    config.data.update(name="table", image_size=8, validation_fraction=0.3)
    config.train.update(epochs=1, batch_size=16, learning_rate=0.1, augmentation=0.0)
    config.evaluation.unfamiliar_images = 0
    return config


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Noisy images, with a table of grades and one of findings."""
    directory, rng = tmp_path_factory.mktemp("graded"), np.random.default_rng(0)
    grades, findings = rng.integers(0, 4, 300), (rng.random((300, 4)) < 0.3).astype(int)
    for row, row_levels in enumerate(
        np.hstack([np.eye(4)[grades], findings]) + rng.normal(0, 0.6, (300, 8))
    ):
        pixels = np.clip(100 + 50 * row_levels[:, None] + rng.normal(0, 3, (8, 8)), 0, 255)
        Image.fromarray(pixels.astype(np.uint8)).save(directory / f"{row}.png")
    common = {"path": [f"{row}.png" for row in range(300)], "patient": np.arange(300) // 2}
    pd.DataFrame(common | {"label": np.array(GRADES)[grades]}).to_csv(
        directory / "grades.csv", index=False
    )
    pd.DataFrame(common | dict(zip(FINDINGS, findings.T, strict=True))).to_csv(
        directory / "findings.csv", index=False
    )
    COSTS.to_csv(directory / "costs.csv")
    return directory


def train_run(data, directory, table, **settings):
    overrides = {key.replace("__", "."): value for key, value in settings.items()}
    tree = {"data.hierarchy": "chestxray14"} if table == "findings" else {}
    return run(
        resolve(get_config(), {"data.dir": data / f"{table}.csv"} | tree | overrides), directory
    )


def predict_split(data, directory, split=""):
    truth = pd.read_csv(directory / f"{split}truth.csv")
    return sevjax.predict(directory, [data / name for name in truth["id"]], config=__file__), truth


def compute_mean_cost(predictions, truth, costs=None, tree=None, miss_cost=3):
    if costs is not None:
        targets = truth[list(costs)].idxmax(axis=1)
        return np.mean(
            [costs.loc[pair] for pair in zip(targets, predictions["decision"], strict=True)]
        )
    predicted_mask = [
        [node in decision.split("|") for node in tree.nodes] for decision in predictions["decision"]
    ]
    targets = truth[list(tree.labels)].to_numpy()
    return float(sevjax.severity(np.array(predicted_mask), targets, tree, miss_cost).mean())


CASES = {
    loss: ("findings", {"loss__name": loss}) for loss in LOSSES if loss not in ("auto", "kappa")
}
CASES["bce"][1].update(
    evaluation__miss_cost=5, evaluation__harm="Mass=3", evaluation__rule="hedged"
)
CASES["kappa"] = "grades", {"loss__name": "kappa", "evaluation__grades": ",".join(GRADES)}
CASES["cost matrix"] = "grades", {"loss__severity_weight": 0.3}


@pytest.mark.parametrize("case", CASES)
def test_report_tables_validation_and_predict_agree_on_decisions(case, data, tmp_path, monkeypatch):
    table, settings = CASES[case]
    if case == "cost matrix":
        settings = settings | {"evaluation__costs": str(data / "costs.csv")}
    # Without a recalibration to cross-fit, the validation severity is that of the final policy.
    monkeypatch.setattr(validation, "_fit_recalibration", lambda policy, *_: policy)
    report = train_run(data, tmp_path, table, **settings)
    rule = report["default_rule"]
    cost_options = {
        "costs": COSTS if case == "cost matrix" else pd.DataFrame(GRADE_DISTANCES, GRADES, GRADES)
    }
    if table == "findings":
        tree = sevjax.load_hierarchy("chestxray14", FINDINGS, settings.get("evaluation__harm"))
        cost_options = {"tree": tree, "miss_cost": settings.get("evaluation__miss_cost", 3)}
    reported = {
        "": report["rules"][rule]["severity"],
        "validation_": report["validation"]["severity"],
    }
    for split, severity in reported.items():
        assert compute_mean_cost(
            *predict_split(data, tmp_path, split), **cost_options
        ) == pytest.approx(severity)
    tables = tmp_path / "predictions.csv", tmp_path / "truth.csv"
    for rescored in (
        sevjax.score(*tables, tmp_path / "hierarchy.json"),
        sevjax.score(*tables, policy=tmp_path),
    ):
        assert rescored["default_rule"] == rule
        assert rescored["rules"][rule]["severity"] == pytest.approx(reported[""])


def test_kappa_loss_requires_order_of_named_grades(data, tmp_path):
    with pytest.raises(sevjax.InputError, match=r"evaluation.grades=mild,moderate,none,severe"):
        train_run(data, tmp_path, "grades", loss__name="kappa")


def test_guarantee_is_fitted_on_disjoint_calibration_patients(data, tmp_path, monkeypatch, capsys):
    directory = tmp_path / "run"
    with pytest.raises(sevjax.InputError, match=r"at least 59 .*calibration_fraction"):
        train_run(data, directory, "findings", evaluation__max_missed=0.05)
    report = train_run(
        data,
        directory,
        "findings",
        evaluation__max_missed=0.3,
        evaluation__calibration_fraction=0.5,
    )
    splits = [
        pd.read_csv(directory / f"{prefix}truth.csv")["id"]
        for prefix in ("", "validation_", "calibration_")
    ]
    patients = [{int(name.removesuffix(".png")) // 2 for name in ids} for ids in splits]
    assert len(set.union(*patients)) == sum(map(len, patients))
    assert report["data"]["sizes"]["train"] + sum(map(len, splits)) == 300
    predictions, truth = predict_split(data, directory)
    tree = sevjax.load_hierarchy("chestxray14", FINDINGS)
    assert compute_mean_cost(predictions, truth, tree=tree) == pytest.approx(
        report["rules"]["policy"]["severity"]
    )
    assert (
        sevjax.calibrate(directory, max_missed=0.3).guarantees
        == sevjax.load_policy(directory).guarantees
    )

    monkeypatch.chdir(tmp_path)
    assert main(["calibrate", "run", "--min-recall", "Mass=0.7", "--out", "policy.json"]) == 0
    images = [data / name for name in truth["id"]]
    decisions = sevjax.predict(directory, images, config=__file__, policy="policy.json")["decision"]
    assert (
        decisions.tolist()
        == sevjax.apply_policy("policy.json", directory / "predictions.csv")["decision"].tolist()
    )
    assert decisions.tolist() != predictions["decision"].tolist()
