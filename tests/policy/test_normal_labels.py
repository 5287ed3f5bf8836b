"""Tests which labels mean no finding, and their effect on costs, guarantees and stored policies."""

import json

import numpy as np
import pandas as pd
import pytest

import sevjax
from sevjax import cli
from sevjax.data.dataset import load_dataset
from sevjax.errors import InputError
from sevjax.files.names import infer_normal_labels
from sevjax.policy.rules import Costs
from sevjax.training.context import TrainContext

RNG = np.random.default_rng(0)
SCORES = RNG.beta(1, 4, 1000)
IS_POSITIVE = RNG.random(1000) < SCORES


def make_class_tables(normal, finding="tuberculosis"):
    predictions = pd.DataFrame({normal: 1 - SCORES, finding: SCORES})
    return predictions, pd.DataFrame({"label": np.where(IS_POSITIVE, finding, normal)})


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ("Healthy,TB", "Healthy"),
        ("negative,positive", "negative"),
        ("case,control", "control"),
        ("benign,malignant", "benign"),
        ("benign,malignant,normal", "normal"),
        ("NORM,IMI,SR", "NORM,SR"),
        ("COVID,non-COVID", "non-COVID"),
        ("glioma,meningioma,no_tumor", "no_tumor"),
        ("Nodule,non-specific ST changes,abnormal", ""),
        ("0,1", ""),
    ],
)
def test_usual_names_are_inferred(labels, expected):
    assert ",".join(infer_normal_labels(labels.split(","))) == expected


@pytest.mark.parametrize(
    "bound", [{"max_missed": 0.1}, {"rule_out": 0.9}, {"min_recall": {"tuberculosis": 0.9}}]
)
def test_guarantee_on_two_unknown_classes_requires_normal_labels(bound):
    predictions, truth = make_class_tables("clear")
    with pytest.raises(InputError, match=r"'clear' or 'tuberculosis'.*--normal-labels"):
        sevjax.calibrate(predictions, truth, **bound)
    policy = sevjax.calibrate(predictions, truth, normal_labels="Clear", **bound)
    table = sevjax.apply_policy(policy, predictions)
    is_missed = table.get("dismiss", table["decision"] == "clear")
    assert 0.03 < is_missed[IS_POSITIVE].mean() < 0.1


def test_commands_store_and_print_normal_labels(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, table in zip("pt", make_class_tables("clear"), strict=True):
        table.to_csv(f"{name}.csv", index_label="id")
    tables = ["--predictions", "p.csv", "--truth", "t.csv"]
    cli.main(["calibrate", *tables, "--rule-out=0.9", "--normal-labels=clear", "--out=policy.json"])
    output = " ".join(capsys.readouterr().out.split())
    assert "no finding: clear" in output and "covers only tuberculosis" in output
    assert sevjax.load_policy("policy.json").normal_labels == ("clear",)
    cli.main(["decide", "--policy=policy.json", "--predictions=p.csv", "--out=decisions.csv"])
    assert "covers only tuberculosis" in capsys.readouterr().out
    with pytest.raises(InputError, match="policy's normal labels"):
        sevjax.score("p.csv", "t.csv", policy="policy.json", normal_labels="tuberculosis")
    with pytest.raises(InputError, match="Did you mean 'clear'"):
        sevjax.score("p.csv", "t.csv", normal_labels="claer")


@pytest.mark.parametrize("bound", [{"rule_out": 0.9}, {"max_missed": 0.1}])
def test_only_score_may_be_that_of_normal_class(bound):
    predictions, truth = pd.DataFrame({"prob_healthy": 1 - SCORES}), make_class_tables("healthy")[1]
    policy = sevjax.calibrate(predictions, truth, **bound)
    table = sevjax.apply_policy(policy, predictions)
    is_missed = table.get("dismiss", table["decision"] == "healthy").to_numpy()
    assert SCORES[is_missed].max() < SCORES[~is_missed].min()
    (check,) = sevjax.score(predictions, truth, policy=policy)["promise"]["bounds"]
    assert check["observed"] == pytest.approx(is_missed[IS_POSITIVE].mean())
    assert 0.03 < check["observed"] < 0.1


@pytest.mark.parametrize("miss_cost", [1, 20])
def test_miss_cost_sets_threshold_between_normal_and_finding(miss_cost):
    report = sevjax.score(*make_class_tables("healthy"), miss_cost=miss_cost)
    is_predicted = 1 / (1 + miss_cost) < SCORES
    costs = miss_cost * (IS_POSITIVE & ~is_predicted) + (is_predicted & ~IS_POSITIVE)
    assert report["rules"]["crm"]["severity"] == pytest.approx(costs.mean() / (1 + miss_cost))
    assert report["rules"]["crm"]["soe"] == pytest.approx(np.mean(is_predicted != IS_POSITIVE))
    with pytest.raises(InputError, match=r"--miss-cost.*which class"):
        sevjax.score(*make_class_tables("clear"), miss_cost=20)


def test_classes_in_tree_minimize_asymmetric_cost():
    labels, edges = (
        ["healthy", "viral", "bacterial"],
        {"healthy": [], "ill": ["viral", "bacterial"]},
    )
    tree, rng = sevjax.load_hierarchy(edges, labels), np.random.default_rng(0)
    p = rng.dirichlet([4, 1, 1], 200)
    truth = rng.multinomial(1, p)
    costs = np.array([[0, 0.4, 0.4], [1.6, 0, 1], [1.6, 1, 0]])
    policy, decided = sevjax.Policy(tree, False, Costs(4)), (p @ costs).argmin(axis=1)
    table = sevjax.apply_policy(policy, p)
    assert table["decision"].tolist() == np.take(labels, decided).tolist()
    np.testing.assert_allclose(table["expected_severity"], (p @ costs).min(axis=1), atol=1e-6)
    rules = sevjax.score(p, truth, policy=policy)["rules"]
    assert rules["crm"]["severity"] == pytest.approx(costs[truth.argmax(axis=1), decided].mean())
    # As a multi-label task without the normal class, the hedged rule has the same costs.
    expected = sevjax.score(p[:, 1:], truth[:, 1:], edges, labels=labels[1:], miss_cost=4)
    assert rules["hedged"]["severity"] == pytest.approx(
        expected["rules"]["hedged"]["severity"], 0.1
    )


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("tree.csv", "label,parent,normal\nfine,,1\nclear,fine,\nscar,fine,\nTB,,0\n"),
        ("tree.csv", "level1,level2,normal\nfine,clear,yes\nfine,scar,TRUE\nill,TB,no\n"),
        ("tree.json", '{"fine": ["clear", "scar"], "TB": [], "normal_labels": ["fine"]}'),
    ],
)
def test_hierarchy_file_declares_normal_labels(tmp_path, name, content):
    (file := tmp_path / name).write_text(content)
    tree = sevjax.load_hierarchy(file)
    assert (tree.labels, tree.normal_labels) == (("clear", "scar", "TB"), ("clear", "scar"))
    assert sevjax.load_hierarchy(tree.to_json()) == tree
    assert sevjax.load_hierarchy(tree, ["TB", "scar"], harm="TB=2").normal_labels == ("scar",)


@pytest.mark.parametrize("normal", ["healthy", "Normal"])
def test_stored_policy_keeps_symmetric_decisions(tmp_path, normal):
    predictions, _ = make_class_tables(normal)
    content = sevjax.Policy(sevjax.Hierarchy.flat(list(predictions)), False, Costs(20)).to_json()
    for key in "normal_labels", "asymmetric_costs", "unit", "scores":
        del content[key]
    (file := tmp_path / "policy.json").write_text(json.dumps(content))
    sevjax.load_policy(file).save(file)
    assert sevjax.load_policy(file).normal_labels == (() if normal == "healthy" else (normal,))
    decisions = sevjax.apply_policy(file, predictions)["decision"]
    assert decisions.tolist() == predictions.idxmax(axis=1).tolist()


def test_config_key_sets_normal_labels(make_experiment, tmp_path):
    dataset = load_dataset(make_experiment().data)
    experiment = make_experiment({"evaluation.normal_labels": dataset.labels[1]})
    context = TrainContext.from_experiment(experiment, dataset, tmp_path)
    assert context.base_policy.normal_labels == (dataset.labels[1],)


def test_ptbxl_recall_excludes_normal_statements(real_data):
    files = [real_data / f"ptbxl/test_{name}.csv.gz" for name in ("predictions", "truth")]
    p, truth = (pd.read_csv(file, index_col=0) for file in files)
    report = sevjax.score(*files)
    findings = truth.columns.drop(["NORM", "SR"])
    is_found = (p[findings] > 0.25).to_numpy()[truth[findings].to_numpy() == 1]
    assert report["findings"]["recall"] == pytest.approx(is_found.mean(), abs=1e-3)
    assert "no finding: NORM and SR" in sevjax.format_summary(report)
    # A finding does not exclude sinus rhythm.
    recall = report["rules"]["crm"]["per_label"]["SR"]["recall"]
    assert recall == pytest.approx((p["SR"] > 0.25)[truth["SR"] == 1].mean(), abs=1e-3)
