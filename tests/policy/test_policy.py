"""Tests which marginals a policy uses, and the costs and formatting of its decisions."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, logit
from sklearn.metrics import roc_auc_score

import sevjax
from sevjax.policy.policy import fit_flag_threshold

TREE = {"Lesion": ["Mass", "Nodule"], "Pleura": ["Effusion", "Pneumothorax"]}
REARRANGED_TREE = {"Lesion": ["Mass", "Effusion"], "Pleura": ["Nodule", "Pneumothorax"]}
LABELS = ["Mass", "Nodule", "Effusion", "Pneumothorax"]


def get_crm_severity(*tables, **options):
    return sevjax.score(*tables, **options)["rules"]["crm"]["severity"]


@pytest.fixture(scope="module")
def tables():
    """Returns probabilities, the same with per-node recalibrated `node:` columns, and the truth."""
    rng = np.random.default_rng(0)
    p = pd.DataFrame(rng.beta(0.7, 2, (400, 4)), columns=LABELS)
    truth = (rng.random(p.shape) < p).astype(int)
    raw = p.assign(
        **{group: 1 - (1 - p[children]).prod(axis=1) for group, children in TREE.items()}
    )
    nodes = expit(0.8 * logit(raw) + np.array([0.3, -0.2, 0.5, 0, -0.4, 0.6]))
    return p, p.join(nodes.add_prefix("node:")), truth


def test_consistent_node_columns_are_used_as_marginals(tables):
    p, node_table, truth = tables
    tree = sevjax.load_hierarchy(TREE, LABELS)
    decided = sevjax.crm(node_table[[f"node:{node}" for node in tree.nodes]].to_numpy(), tree)
    expected = float(sevjax.severity(decided, truth.to_numpy(), tree).mean())
    assert get_crm_severity(node_table, truth, TREE) == pytest.approx(expected)
    assert abs(expected - get_crm_severity(p, truth, TREE)) > 1e-3


@pytest.mark.parametrize("change", ["moved", "flat", "perfect", "scaled", "one row"])
def test_inconsistent_node_columns_are_ignored(tables, change):
    p, node_table, truth = tables
    edited = p.copy()
    edited.iloc[7] = 1 - edited.iloc[7]
    p = {"perfect": truth * 0.98 + 0.01, "scaled": 0.6 * p, "one row": edited}.get(change, p)
    tree = {"moved": REARRANGED_TREE, "flat": None}.get(change, TREE)
    report = sevjax.score(node_table.assign(**p), truth, tree)
    assert report["rules"]["crm"]["severity"] == get_crm_severity(p, truth, tree)
    assert any("node columns" in note for note in report["notes"])


def test_trust_nodes_skips_consistency_check(tables):
    p, _, truth = tables
    oracle = truth.assign(
        **{group: truth[children].max(axis=1) for group, children in TREE.items()}
    )
    assert get_crm_severity(p.join(oracle.add_prefix("node:")), truth, TREE, trust_nodes=True) == 0


@pytest.mark.parametrize("inclusive", [True, False])
def test_parent_label_convention_is_inferred(inclusive):
    rng = np.random.default_rng(1)
    p = rng.beta(0.6, 4, (4000, 4))
    truth = (rng.random(p.shape) < p).astype(int)
    node = 1 - np.prod(1 - p[:, :3], axis=1)
    if inclusive:
        p[:, 0], truth[:, 0] = node, truth[:, :3].max(axis=1)
    labels = ["Lung Opacity", "Edema", "Pneumonia", "Fracture"]
    tree = sevjax.load_hierarchy("chexpert", labels)
    best = sevjax.severity(sevjax.crm(np.column_stack([p, node]), tree), truth, tree).mean()
    rules = sevjax.score(p, truth, tree)["rules"]
    assert rules["crm"]["severity"] == pytest.approx(float(best), abs=1e-4)
    assert rules["crm"]["severity"] <= rules["flat_threshold"]["severity"]
    mismatched = get_crm_severity(p, truth, tree, parents="separate" if inclusive else "inclusive")
    assert mismatched != pytest.approx(rules["crm"]["severity"], abs=1e-4)


def test_predicted_finding_suppresses_no_finding():
    p = np.array([[0.3, 0.7], [0.1, 0.9]])
    policy = sevjax.Policy(sevjax.load_hierarchy("flat", ["Mass", "No Finding"]), True)
    decisions = sevjax.apply_policy(policy, p)
    assert decisions["decision"].tolist() == ["Mass", "No Finding"]
    assert decisions["expected_severity"].tolist() == pytest.approx([0.7 / 4, 0.1 * 3 / 4])


def test_harms_are_read_from_hierarchy_file_or_argument(tables, tmp_path):
    p, _, truth = tables
    rows = "Mass;Lesion;\nNodule;Lesion;1\nEffusion;Pleura;\nPneumothorax;Pleura;6,5\nPleura;;2\n"
    (tmp_path / "tree.csv").write_text(f"Label;Parent;Harm\n{rows}")
    from_file = sevjax.score(p, truth, tmp_path / "tree.csv")
    assert from_file["harms"] == {"Pleura": 2, "Pneumothorax": 6.5}
    by_flag = sevjax.score(p, truth, TREE, harm="pneumothorax=6.5, Pleura=2")["rules"]["crm"]
    assert by_flag["severity"] == pytest.approx(from_file["rules"]["crm"]["severity"])
    flat = sevjax.score(p, truth, harm={"Mass": 5})["rules"]["crm"]["per_label"]["Mass"]
    assert flat["recall"] == pytest.approx((p["Mass"] > 1 / 16)[truth["Mass"] == 1].mean())
    for harm, message in {
        "Mas=2": "Did you mean 'Mass'",
        "Mass=0": "above 0",
        "Mass": "form",
    }.items():
        with pytest.raises(sevjax.InputError, match=message):
            sevjax.score(p, truth, TREE, harm=harm)


def test_miss_cost_without_normal_class_has_effect_only_with_harm():
    p = pd.DataFrame({"Cyst": [0.8, 0.8, 0.95], "Cancer": [0.2, 0.2, 0.05]})
    truth = ["Cancer", "Cyst", "Cyst"]
    assert "miss cost" in sevjax.score(p, truth, miss_cost=9, normal_labels="none")["notes"][0]
    # A missed cancer costs (9 · 10 + 1) / 10 and a false alarm 1, so the threshold is 0.099.
    assert get_crm_severity(p, truth, miss_cost=9, harm={"Cancer": 10}) == pytest.approx(1 / 3)


def test_flag_threshold_is_unbiased_or_none_on_small_sample():
    draws = np.random.default_rng(0).random((4000, 12))
    assert np.mean([1 - fit_flag_threshold(sample, 0.2) for sample in draws]) == pytest.approx(
        0.2, abs=0.006
    )
    assert fit_flag_threshold(draws[0], 0.05) is None


@pytest.mark.parametrize("layout", ["names", "columns", "the group's name"])
def test_inner_node_is_scored_as_label(layout):
    rng, classes = np.random.default_rng(0), np.array(["Normal", "bacterial", "viral"])
    p = pd.DataFrame(rng.dirichlet(np.ones(3), 200), columns=classes)
    one_hot = pd.DataFrame(rng.multinomial(1, p), columns=classes)
    names = one_hot.idxmax(axis=1).rename("label")
    truth = {"names": names, "columns": one_hot}.get(
        layout, names.where(names == "Normal", "Pneumonia")
    )
    tree = {"Normal": [], "Pneumonia": ["bacterial", "viral"]}
    report = sevjax.score(p, truth, tree, labels=["Pneumonia"])
    is_positive = names != "Normal"
    assert report["positives"] == {"Pneumonia": is_positive.sum()}
    assert report["auroc"]["macro"] == pytest.approx(roc_auc_score(is_positive, 1 - p["Normal"]))
    policy = sevjax.calibrate(p, truth, tree, labels=["Pneumonia"], min_recall={"Pneumonia": 0.9})
    assert (sevjax.apply_policy(policy, p)["decision"][is_positive] == "Pneumonia").mean() > 0.9
