"""Tests that a policy rejects scores, units and validation data that would invalidate it."""

import numpy as np
import pandas as pd
import pytest

import sevjax
from sevjax.errors import InputError
from sevjax.evaluation.duplicate_predictions import find_duplicate_rows
from sevjax.tables.examples import read_examples
from sevjax.tables.table import ReadOptions

LABELS = ["Mass", "Nodule"]


def make_tables(seed=0, row_count=1000, labels=LABELS):
    rng = np.random.default_rng(seed)
    p = pd.DataFrame(rng.beta(0.5, 3, (row_count, len(labels))), columns=labels)
    return p, (p > rng.random(p.shape)).astype(int)


@pytest.mark.parametrize("row_count", [1, 1000])
def test_thresholded_predictions_are_rejected(row_count):
    p, truth = make_tables()
    policy = sevjax.Policy.from_json(sevjax.calibrate(p, truth, rule_out=0.95).to_json())
    with pytest.raises(InputError, match="every value is 0 or 1"):
        sevjax.apply_policy(policy, (p[:row_count] > 0.5).astype(int))
    with pytest.raises(InputError, match="logits"):
        sevjax.apply_policy(policy, p[:row_count], logits=True)
    assert len(sevjax.apply_policy(policy, p[:row_count].round(4))) == row_count


def test_coarse_rounding_is_rejected_unless_calibrated_on():
    p, truth = make_tables()
    with pytest.raises(InputError, match=r"multiples of 0\.1"):
        sevjax.score(p.round(1), truth, policy=sevjax.calibrate(p, truth, rule_out=0.95))
    policy = sevjax.calibrate(p.round(1), truth, rule_out=0.95)
    assert sevjax.apply_policy(policy, p.round(1))["dismiss"][truth.any(axis=1)].mean() < 0.05


@pytest.mark.parametrize("function", [sevjax.score, sevjax.calibrate])
def test_probabilities_are_rejected_as_logits(function):
    with pytest.raises(InputError, match="probabilities and not logits"):
        function(*make_tables(), logits=True)


def test_policy_fitted_on_logits_accepts_both_forms():
    p, truth = make_tables()
    logits = np.log(p / (1 - p))
    policy = sevjax.calibrate(logits, truth, logits=True, rule_out=0.9)
    expected = sevjax.apply_policy(policy, logits, logits=True)["dismiss"]
    assert sevjax.apply_policy(policy, p)["dismiss"].tolist() == expected.tolist()


def test_policy_applies_only_to_its_unit():
    p, truth = make_tables(labels=["Mass"])
    studies = {"study": np.arange(len(p)) // 2}
    tables = p.assign(**studies), truth
    policy = sevjax.calibrate(*tables, unit="study", min_recall={"Mass": 0.9})
    table = sevjax.apply_policy(sevjax.Policy.from_json(policy.to_json()), tables[0])
    means = p["Mass"].to_numpy().reshape(-1, 2).mean(axis=1).astype(np.float32)
    expected = means >= policy.guarantees[0].operating_point
    assert (table["decision"] == "Mass").tolist() == expected.tolist()
    assert sevjax.score(*tables, policy=policy)["examples"] == len(means)
    with pytest.raises(InputError, match="which study"):
        sevjax.apply_policy(policy, p)
    with pytest.raises(InputError, match="fitted by study"):
        sevjax.score(*tables, policy=policy, unit="image")
    with pytest.raises(InputError, match="fitted by image"):
        sevjax.score(*tables, policy=sevjax.calibrate(p, truth, rule_out=0.9), unit="study")


def test_guarantee_names_findings_that_it_covers():
    p, truth = make_tables()
    policy = sevjax.calibrate(p[["Mass"]], truth, "chestxray14", subset=True, rule_out=0.9)
    summary = sevjax.format_summary(sevjax.score(p[["Mass"]], truth, policy=policy, subset=True))
    assert "The guarantee covers only Mass." in " ".join(summary.split())


def count_duplicates(first, second):
    tables = (read_examples(*pair, None, ReadOptions()) for pair in (first, second))
    return len(find_duplicate_rows(*tables))


@pytest.mark.parametrize("labels", [LABELS, ["Mass"]])
def test_test_set_is_rejected_as_validation_data(labels):
    p, truth = make_tables(labels=labels)
    edited = truth.copy()
    edited.iloc[0, 0] = 1 - edited.iloc[0, 0]
    with pytest.raises(InputError, match="also among those scored"):
        sevjax.score(p, truth, validation=(p.round(3), edited))
    for copy in p, p.round(1), p.astype(np.float16).astype(float), np.floor(p * 100) / 100:
        assert count_duplicates((p, truth), (copy, edited))
    assert count_duplicates((p[:10], truth[:10]), (p[:10].round(2), edited[:10])) == 10
    for rows, decimals in (slice(None, None, -1), 2), (slice(500, None), 8):
        copies = (table[rows].reset_index(drop=True) for table in (p.round(decimals), edited))
        assert count_duplicates((p, truth), tuple(copies))


@pytest.mark.parametrize("decimals", [0, 1, 2, 8])
@pytest.mark.parametrize("sort_key", [None, "score", "truth"])
def test_independent_tables_with_equal_ids_are_not_duplicates(decimals, sort_key):
    pairs = []
    for seed in 1, 2:
        p, truth = make_tables(seed, labels=["Mass"])
        keys = {"score": p["Mass"], "truth": truth["Mass"]}.get(sort_key, p.index)
        rows = np.argsort(keys, kind="stable")
        pairs.append(
            [table.take(rows).reset_index(drop=True) for table in (p.round(decimals), truth)]
        )
    assert not count_duplicates(*pairs)
