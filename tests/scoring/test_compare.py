import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import sevjax
from sevjax.cli import main
from sevjax.errors import InputError
from sevjax.metrics.bootstrap import generate_resampling_weights
from sevjax.metrics.comparison import apply_bonferroni

STORED_RUN = Path(__file__).parents[1] / "stored_run"


def read_report(run_directory):
    return json.loads((run_directory / "report.json").read_text())


@pytest.fixture(scope="module")
def three_models(make_tables):
    good, truth = make_tables(300)
    labels = good.columns[1:]
    noisy = good.assign(**{label: (good[label] + np.roll(good[label], 1)) / 2 for label in labels})
    return {"good": good, "noisy": noisy, "blind": good.assign(id=np.roll(good["id"], 1))}, truth


def test_each_pair_has_difference_and_corrected_interval(three_models):
    models, truth = three_models
    comparison = sevjax.compare(models, truth, "chexpert", bootstrap=200)
    true = truth.set_index("id")
    areas = {
        name: roc_auc_score(true, p.set_index("id").loc[true.index]) for name, p in models.items()
    }
    assert {
        model["name"]: model["auroc"]["macro"] for model in comparison["models"]
    } == pytest.approx(areas)
    names = [(pair["first"], pair["second"]) for pair in comparison["pairs"]]
    assert names == list(itertools.combinations(models, 2)) and "auroc" not in comparison
    for (first, second), pair in zip(names, comparison["pairs"], strict=True):
        assert pair["auroc"]["macro"]["difference"] == pytest.approx(areas[second] - areas[first])
    single_pair = sevjax.compare(models["good"], models["noisy"], truth, "chexpert", bootstrap=200)
    assert single_pair["rules"] == single_pair["pairs"][0]["rules"]
    widths = [
        np.ptp(result["pairs"][0]["own_rule"]["severity"]["interval"])
        for result in (comparison, single_pair)
    ]
    assert widths[0] / widths[1] == pytest.approx(2.394 / 1.960, rel=1e-3)


def test_family_wise_error_rate_is_at_most_five_percent():
    """Simulates six equivalent models whose costs are skewed and clustered within 150 patients."""
    rng, patients, trials = np.random.default_rng(0), np.arange(300) // 2, 400
    (weights,) = generate_resampling_weights(patients, 1000, seed=0)
    first, second = np.triu_indices(6, 1)
    error_counts = np.zeros(2)
    for _ in range(trials):
        costs = rng.poisson(rng.gamma(2, size=(6, 150))[:, patients] * rng.gamma(2, size=300))
        differences = costs[second] - costs[first]
        uncorrected = np.quantile(differences @ weights / 300, [0.025, 0.975], axis=1).T.tolist()
        adjusted = [
            apply_bonferroni(interval, mean, 15)
            for interval, mean in zip(uncorrected, differences.mean(1), strict=True)
        ]
        error_counts += [
            any(low > 0 or high < 0 for low, high in intervals)
            for intervals in (uncorrected, adjusted)
        ]
    assert error_counts[0] / trials > 0.25 and 0.01 < error_counts[1] / trials <= 0.06


def test_calling_conventions_are_equivalent(three_models):
    models, truth = three_models
    a, b, labels = (
        table.iloc[:, 1:].to_numpy() for table in (models["good"], models["noisy"], truth)
    )
    options = {"bootstrap": 20}
    expected = sevjax.compare(a, b, labels, "flat", **options)
    assert expected == sevjax.compare(first=a, second=b, truth=labels, hierarchy="flat", **options)
    assert expected == sevjax.compare(a.tolist(), b.tolist(), labels, **options)
    assert expected == sevjax.compare([a, b], labels, **options)
    assert expected == sevjax.compare([a, b], labels, "flat", **options)
    assert expected == sevjax.compare([a, b], labels, hierarchy="flat", **options)
    assert expected == sevjax.compare((a, b), truth=labels, **options)


def test_compared_runs_match_their_reports(deterministic_run, bayesian_run, tmp_path, capsys):
    table = pd.read_csv(deterministic_run / "predictions.csv").filter(regex="^(?!node:)")
    table[::-1].to_csv(tmp_path / "mine.csv", index=False)
    models = [str(path) for path in (deterministic_run, bayesian_run, tmp_path / "mine.csv")]
    assert main(["compare", *models, "--bootstrap=20", f"--json={tmp_path / 'out.json'}"]) == 0
    assert "widened for 3 comparisons" in capsys.readouterr().out
    comparison = json.loads((tmp_path / "out.json").read_text())
    assert comparison["intervals"]["resampled_by"] == "patient" and str(tmp_path) not in str(
        comparison
    )
    for model, report in zip(
        comparison["models"], map(read_report, (deterministic_run, bayesian_run)), strict=False
    ):
        assert model["auroc"] == report["auroc"]
        assert {
            rule: metrics["severity"] for rule, metrics in model["rules"].items()
        } == pytest.approx({rule: metrics["severity"] for rule, metrics in report["rules"].items()})
    assert read_report(deterministic_run)["data"]["notice"] in comparison["notes"]
    assert comparison["pairs"][1]["auroc"]["macro"]["difference"] == pytest.approx(0)


def test_runs_are_compared_under_their_own_rules(deterministic_run, tmp_path, capsys):
    stored = sevjax.compare(STORED_RUN, STORED_RUN, bootstrap=20)["own_rule"]["severity"]
    assert stored["first"] == pytest.approx(read_report(STORED_RUN)["rules"]["crm"]["severity"])
    hedged_run = shutil.copytree(deterministic_run, tmp_path / "hedging")
    model = json.loads((hedged_run / "model.json").read_text())
    model["policy"]["rule"] = "hedged"
    (hedged_run / "model.json").write_text(json.dumps(model))
    severity = sevjax.compare([deterministic_run, hedged_run], bootstrap=20)["own_rule"]["severity"]
    rules = read_report(deterministic_run)["rules"]
    assert [severity["first"], severity["second"]] == [
        rules[rule]["severity"] for rule in ("crm", "hedged")
    ]
    assert main(["compare", str(deterministic_run), str(hedged_run), "--bootstrap=20"]) == 0
    assert "crm, hedged" in capsys.readouterr().out


def test_incomparable_models_are_rejected(tmp_path):
    other = shutil.copytree(STORED_RUN, tmp_path / "other")
    for name in "truth.csv", "predictions.csv":
        table = pd.read_csv(other / name)
        table.assign(id="other" + table["id"]).to_csv(other / name, index=False)
    table = other / "predictions.csv"
    for models, options, message in [
        ([STORED_RUN, other], {}, "differ in their test images"),
        ([STORED_RUN, table], {}, "other"),
        ([STORED_RUN, STORED_RUN], {"miss_cost": 1}, "omit `miss_cost`"),
        ([STORED_RUN, STORED_RUN], {"hierarchy": "flat"}, "omit `hierarchy`"),
        ([STORED_RUN, STORED_RUN], {"validation": (table, table)}, "0 models that are not runs"),
        ([STORED_RUN, tmp_path], {}, "does not exist"),
        ([table, table], {}, "--truth. is required"),
        ([STORED_RUN], {}, "2 to 50"),
        ([STORED_RUN] * 51, {}, "2 to 50"),
    ]:
        with pytest.raises(InputError, match=message):
            sevjax.compare(models, **options)


def test_duplicate_file_names_are_disambiguated_by_directory(tmp_path):
    tables = [shutil.copytree(STORED_RUN, tmp_path / name) / "predictions.csv" for name in "ab"]
    comparison = sevjax.compare([*tables, tables[0]], STORED_RUN / "truth.csv", bootstrap=20)
    names = ["a/predictions.csv", "b/predictions.csv", "a/predictions.csv (3)"]
    assert [model["name"] for model in comparison["models"]] == names
