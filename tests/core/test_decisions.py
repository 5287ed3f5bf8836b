"""Compares `crm` and `hedged` under random harm weights with exhaustive search."""

import itertools

import jax
import numpy as np
import pytest

import sevjax
from sevjax.core import decisions, severity
from sevjax.core.hierarchy import Hierarchy
from sevjax.core.marginals import find_inclusive_parents
from sevjax.policy.policy import Policy
from sevjax.policy.rules import Costs

MISS_COST = 2.0


@pytest.fixture
def weighted_tree(tree):
    """Returns the tree with random harm weights, and each node's weight and edge length."""
    rng = np.random.default_rng(0)
    harms = {name: float(rng.choice([0.25, 1, 3, 8])) for name, _ in tree.hierarchy.edges}
    hierarchy = Hierarchy(tree.labels, tree.hierarchy.edges, harms)
    node_harms = [harms[node.removesuffix(" (itself)")] for node in hierarchy.nodes]
    return (
        hierarchy,
        np.array(node_harms),
        np.array([tree.get_edge_length(node) for node in hierarchy.nodes]),
    )


def encode_ancestor_closures(tree, nodes, node_sets):
    active = [
        {ancestor for name in predicted for ancestor in tree.get_path(name)}
        for predicted in node_sets
    ]
    return np.array([[node in node_set for node in nodes] for node_set in active], float)


def list_subsets(names):
    return [
        subset for size in range(len(names) + 1) for subset in itertools.combinations(names, size)
    ]


def compute_cost(active, true, harms, edges):
    return (MISS_COST * harms * true * (1 - active) + active * (1 - true)) @ edges / (1 + MISS_COST)


def test_crm_and_hedged_minimize_expected_severity(tree, weighted_tree):
    hierarchy, harms, edges = weighted_tree
    nodes, rng = np.array(hierarchy.nodes), np.random.default_rng(1)
    q = np.concatenate(
        [rng.beta(0.5, 2, (60, len(nodes))), rng.integers(0, 5, (60, len(nodes))) / 4]
    )

    @jax.jit
    def apply_rules(q):
        predicted = sevjax.crm(q, hierarchy, MISS_COST), sevjax.hedged(q, hierarchy, MISS_COST)
        return [
            (mask, sevjax.expected_severity(mask, q, hierarchy, MISS_COST)) for mask in predicted
        ]

    for (predicted, expected), choices in zip(apply_rules(q), (tree.leaves, nodes), strict=True):
        candidates = np.unique(encode_ancestor_closures(tree, nodes, list_subsets(choices)), axis=0)
        min_cost = compute_cost(candidates[None], q[:, None], harms, edges).min(axis=1)
        decided_nodes = [nodes[np.flatnonzero(row)] for row in np.asarray(predicted)]
        np.testing.assert_allclose(
            compute_cost(encode_ancestor_closures(tree, nodes, decided_nodes), q, harms, edges),
            min_cost,
            atol=3e-5,
        )
        np.testing.assert_allclose(expected, min_cost, atol=3e-5)
        assert not any(
            first in tree.get_path(second)[1:]
            for names in decided_nodes
            for first in names
            for second in names
        )


def test_severity_of_hedged_decision_sums_node_costs(tree, weighted_tree):
    hierarchy, harms, edges = weighted_tree
    nodes, rng = np.array(hierarchy.nodes), np.random.default_rng(2)
    predicted, truth = rng.random((50, len(nodes))) < 0.2, rng.choice([1, 0, 0, -1], (50, 6))
    known = [tree.get_active_nodes(row >= 0) for row in truth]
    decided_nodes = [
        set(nodes[row]) & known_nodes for row, known_nodes in zip(predicted, known, strict=True)
    ]
    active = encode_ancestor_closures(tree, nodes, decided_nodes)
    true = encode_ancestor_closures(tree, nodes, [tree.get_active_nodes(row == 1) for row in truth])

    @jax.jit
    def compute_costs(*arrays):
        by_label = severity.severity_by_label(*arrays, hierarchy, MISS_COST)
        total = sevjax.severity(*arrays, hierarchy, MISS_COST)
        return total, by_label.sum(-1), severity.missed_fraction(*arrays, hierarchy)

    total, summed, missed = compute_costs(predicted, truth)
    np.testing.assert_allclose(total, compute_cost(active, true, harms, edges), atol=1e-4)
    np.testing.assert_allclose(summed, total, atol=1e-4)
    with np.errstate(invalid="ignore"):
        expected_fraction = (true * (1 - active)) @ (harms * edges) / (true @ (harms * edges))
    np.testing.assert_allclose(missed, expected_fraction, atol=1e-5)


def test_harm_weights_give_asymmetric_single_label_cost_matrix(tree, weighted_tree):
    hierarchy, harms, edges = weighted_tree
    paths = encode_ancestor_closures(tree, hierarchy.nodes, [[leaf] for leaf in tree.leaves])
    matrix = compute_cost(paths[None], paths[:, None], harms, edges)
    policy = Policy(hierarchy, False, Costs(MISS_COST))
    true, decided = np.indices((6, 6))
    np.testing.assert_allclose(policy.compute_confusion_cost(true, decided), matrix, rtol=1e-5)
    p = np.random.default_rng(3).dirichlet(np.ones(6), 40)
    rank = jax.jit(decisions.rank_by_severity, static_argnums=(1, 2))
    chosen = np.asarray(rank(p @ paths, hierarchy, 1, MISS_COST))[:, 0]
    np.testing.assert_allclose((p @ matrix)[np.arange(40), chosen], (p @ matrix).min(1), rtol=1e-5)


def test_inclusive_parent_is_not_double_counted():
    edges = [("top", ""), ("other", ""), ("parent", "top"), ("sibling", "top"), ("child", "parent")]
    hierarchy = Hierarchy(["parent", "child", "sibling", "other"], edges)
    p = np.array([[0.5, 0.2, 0.5, 0.1], [0.2, 0.3, 0.0, 0.1]])
    q = sevjax.node_marginals(p, hierarchy, inclusive_parents=["parent"])
    np.testing.assert_allclose(q, np.hstack([p, [[0.5, 0.75], [0.3, 0.3]]]), rtol=1e-6)
    assert find_inclusive_parents(np.array([[1, 1, 0, 0], [-1, 1, 0, 0]]), hierarchy) == ("parent",)
    assert find_inclusive_parents(np.array([[1, 1, 0, 0], [0, 1, 0, 0]]), hierarchy) == ()


@pytest.mark.parametrize(
    "call",
    [
        lambda tree: sevjax.crm(np.zeros((2, 3)), tree),
        lambda tree: sevjax.node_marginals(np.zeros((2, 4)), tree),
        lambda tree: sevjax.severity(np.zeros((2, 3)), np.zeros(2), tree),
        lambda tree: sevjax.tree_bce(np.zeros((2, 3)), np.zeros((2, 3)), tree),
        lambda tree: sevjax.bce(np.zeros((2, 3)), np.zeros((2, 1))),
    ],
)
def test_wrong_last_axis_size_raises(call):
    with pytest.raises(sevjax.InputError, match="last axis needs"):
        call(sevjax.load_hierarchy("chexpert", ["Edema", "Pneumonia", "Fracture"]))
