import itertools

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import brier_score_loss, log_loss

import sevjax
from sevjax.core import decisions, severity
from sevjax.core.hierarchy import Hierarchy
from sevjax.metrics.bootstrap import generate_resampling_weights
from sevjax.metrics.comparison import estimate_model
from sevjax.metrics.outcomes import evaluate_policy
from sevjax.metrics.referral import Referral, get_referral_scores
from sevjax.policy.policy import Policy
from sevjax.tables.examples import read_examples
from sevjax.tables.table import ReadOptions


def compute_ece(forecasts, outcomes):
    bins = np.minimum((forecasts * 15).astype(int), 14)
    return sum(
        np.mean(bins == k) * abs(forecasts[bins == k].mean() - outcomes[bins == k].mean())
        for k in set(bins)
    )


def test_multi_label_calibration_matches_sklearn_on_known_labels(make_tables):
    p, truth = (table.drop(columns="id").to_numpy(copy=True) for table in make_tables(300))
    p = p.clip(0.01, 0.99)
    truth[::7, 1], truth[:5] = -1, -1
    known = truth >= 0
    per_example = known.sum() / 295
    assert sevjax.score(p, truth)["calibration"] == pytest.approx(
        {
            "nll": log_loss(truth[known], p[known]) * per_example,
            "brier": brier_score_loss(truth[known], p[known]) * per_example,
            "ece": compute_ece(p[known], truth[known]),
        },
        rel=1e-5,
    )


def test_single_label_calibration_matches_sklearn(make_tables):
    p, truth = (
        table.drop(columns="id").to_numpy() for table in make_tables(300, multi_label=False)
    )
    classes = truth.argmax(axis=1)
    assert sevjax.score(p, truth)["calibration"] == pytest.approx(
        {
            "nll": log_loss(classes, p),
            "brier": brier_score_loss(classes, p),
            "ece": compute_ece(p.max(axis=1), p.argmax(axis=1) == classes),
        },
        rel=1e-5,
    )


def test_referral_matches_mean_over_tie_permutations():
    p = np.array([[0.4, 0.5]] * 3 + [[0.9, 0.1], [0.02, 0.03]])
    truth = np.array([[1, 1], [0, 0], [0, 1], [0, 1], [1, 0]])
    tree = Hierarchy.flat(["0", "1"])
    decided = np.asarray(decisions.crm(p, tree))
    cost = np.asarray(severity.severity(decided, truth, tree))
    risk = np.asarray(severity.expected_severity(decided, p, tree))
    report = sevjax.score(p, truth)["referral"]
    for ranking, scores in ("expected_severity", risk), ("random", np.zeros(5)):
        orders = [list(order) for order in itertools.permutations(range(5))]
        orders = np.array([order for order in orders if np.all(np.diff(scores[order]) <= 0)])
        referred, retained = orders[:, :2], orders[:, 2:]
        assert report[ranking]["0.4"] == pytest.approx(
            {
                "severity_removed": cost[referred].sum(1).mean() / cost.sum(),
                "severity_remaining": cost[retained].sum(1).mean() / 5,
                "positives_referred": truth[referred].sum((1, 2)).mean() / truth.sum(),
                "misses_left": (truth & ~decided)[retained].sum((1, 2)).mean(),
            }
        )


def test_referral_ranks_by_cost_matrix_risk():
    p = np.array([[0.6, 0.4], [0.2, 0.8], [0.99, 0.01], [0.01, 0.99], [0.0, 1.0]])
    costs = np.array([[0, 1], [9, 0]])
    report = sevjax.score(p, np.array([0, 0, 1, 1, 1]), costs=costs)["referral"]
    # The decisions 1, 1, 0, 1, 1 have risks 0.6, 0.2, 0.09, 0.01, 0 and costs 1, 1, 9, 0, 0.
    removed = [
        report["expected_severity"][rate]["severity_removed"] for rate in ("0.2", "0.4", "0.6")
    ]
    assert removed == pytest.approx([1 / 11, 2 / 11, 1])


def test_bootstrap_draws_match_scoring_each_resample(make_tables):
    p, truth = (table.drop(columns="id").to_numpy() for table in make_tables(10))
    examples = read_examples(p, truth, None, ReadOptions())
    estimates = estimate_model(
        evaluate_policy(examples, Policy(examples.hierarchy, True)), 20, seed=0
    )
    for index, counts in enumerate(
        next(generate_resampling_weights(np.arange(10), 20, 0)).T.astype(int)
    ):
        report = sevjax.score(p.repeat(counts, 0), truth.repeat(counts, 0), task="multi-label")
        assert estimates["calibration"]["nll"].draws[index] == pytest.approx(
            report["calibration"]["nll"]
        )
        for name in "expected_severity", "entropy":
            draw = estimates["referral"][name]["0.2"]["severity_removed"].draws[index]
            assert draw == pytest.approx(
                report["referral"][name]["0.2"]["severity_removed"], abs=1e-5
            )


def test_predict_output_table_is_accepted_by_score_and_compare(make_tables, score_files):
    plain, truth = (frame.rename(columns={"id": "path"}) for frame in make_tables())
    p = plain.drop(columns="path")
    squared_error = (p - truth[p.columns]) ** 2 / 4
    extras = dict.fromkeys(["aleatoric", "epistemic", "mutual_information"], 0.1)
    extras |= {"decision": "Edema|Fracture", "expected_severity": 0.4, "refer": True}
    parts = (p * (1 - p)).add_prefix("aleatoric:"), squared_error.add_prefix("epistemic:")
    table = pd.concat([plain.assign(**extras), *parts], axis=1)
    report, expected = score_files(table, truth), score_files(plain, truth)
    assert (report["rules"], report["notes"]) == (expected["rules"], [])
    removed = {
        name: by_rate["0.2"]["severity_removed"] for name, by_rate in report["referral"].items()
    }
    assert max(removed, key=removed.get) == "epistemic"
    comparison = sevjax.compare(table, plain, truth, "chexpert", bootstrap=20)
    assert comparison["calibration"]["nll"]["interval"] == [0, 0]
    assert list(comparison["referral"]) == ["expected_severity", "entropy", "random"]


@pytest.mark.parametrize("directory", ["", "study/"])
def test_prediction_paths_are_joined_to_truth_file_names(directory, make_tables, score_files):
    p, truth = (table.assign(id=directory + table["id"]) for table in make_tables())
    paths = p.assign(id="/scans/" + p["id"]).rename(columns={"id": "path"})
    assert score_files(paths[::-1], truth)["worst_cases"] == score_files(p, truth)["worst_cases"]
    paths.loc[1, "path"] = "/others/" + p["id"][0]
    with pytest.raises(sevjax.InputError, match="is not in"):
        score_files(paths, truth, subset=True)


def test_single_label_referral_ranks_by_expected_distance(make_tables):
    p, truth = (table.set_index("id") for table in make_tables(50, multi_label=False))
    lca = sevjax.load_hierarchy("chexpert", list(p)).lca
    risks = p.to_numpy() @ lca
    costs = lca[risks.argmin(axis=1), truth.to_numpy().argmax(axis=1)]
    actual = sevjax.score(p, truth, "chexpert")["referral"]["expected_severity"]["0.2"]
    referred = np.argsort(-risks.min(axis=1))[:10]
    assert actual["severity_removed"] == pytest.approx(costs[referred].sum() / costs.sum())


def test_resampled_referral_matches_sum_over_all_ranks(make_tables):
    examples = read_examples(*make_tables(3000), "chexpert", ReadOptions())
    evaluation = evaluate_policy(examples, Policy(examples.hierarchy, multi_label=True))
    cost = evaluation.outcomes["crm"].per_example["severity"]
    (weights,) = generate_resampling_weights(np.arange(3000) // 30, 20, seed=0)
    actual = Referral(evaluation).compute_metrics([0.2], weights)
    for name, scores in get_referral_scores(evaluation).items():
        ranks = np.unique(-scores, return_inverse=True)[1] + 1
        expected = []
        for row_weights in weights.T:
            count, removed = (
                np.bincount(ranks, values).cumsum() for values in (row_weights, row_weights * cost)
            )
            expected.append(np.interp(0.2 * count[-1], count, removed) / removed[-1])
        np.testing.assert_allclose(actual[name]["severity_removed"][:, 0], expected, rtol=1e-5)
