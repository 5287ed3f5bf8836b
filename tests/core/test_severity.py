import itertools

import jax
import numpy as np
import pytest

from sevjax.core import decisions, severity, tree_ops
from sevjax.core.hierarchy import Hierarchy
from sevjax.core.marginals import node_marginals

ALL_LABEL_SETS = np.array(list(itertools.product([False, True], repeat=6)))


def test_soe_and_severity_match_worked_examples(chexpert):
    examples = [
        (["Lung Opacity"], ["Atelectasis"], 1, 1),
        (["No Finding"], ["Pneumonia"], 2, 2),
        ([], ["Pneumonia"], 0, 1.5),
        (["Pneumonia", "Fracture"], ["Pneumonia"], 0, 0.5),
        (["Edema", "Fracture"], ["Pneumonia", "Cardiomegaly"], 3.5, 3),
    ]
    decided, true, soe, cost = zip(*examples, strict=True)
    decided, true = (
        np.array([np.isin(chexpert.labels, label_set) for label_set in label_sets])
        for label_sets in (decided, true)
    )
    for function, expected in (severity.soe, soe), (severity.severity, cost):
        actual = jax.jit(function, static_argnums=2)(decided, true, chexpert)
        np.testing.assert_array_equal(actual, expected)


def test_hierarchy_arrays_match_reference_tree(tree):
    hierarchy = tree.hierarchy
    assert set(hierarchy.nodes) == tree.get_active_nodes(np.ones(6))
    assert list(hierarchy.edge_lengths) == [tree.get_edge_length(node) for node in hierarchy.nodes]
    assert list(hierarchy.depths) == [len(tree.get_path(node)) for node in hierarchy.nodes]
    assert hierarchy.lca.tolist() == [
        [tree.get_lca_height(i, j) for j in range(6)] for i in range(6)
    ]
    restored = Hierarchy.from_json(hierarchy.to_json())
    assert restored == hierarchy and hash(restored) == hash(hierarchy)


def test_metrics_match_reference_with_unknowns_masked(tree):
    rng = np.random.default_rng(0)
    decided, truth = rng.random((40, 6)) < 0.4, rng.choice([-1, 0, 0, 0, 1, 1], (40, 6))

    @jax.jit
    def compute_metrics(decided, truth):
        arguments = decided, truth, tree.hierarchy
        by_label = severity.severity_by_label(*arguments, 2.0)
        return severity.soe(*arguments), severity.severity(*arguments, 2.0), by_label

    for predicted, labels, *actual in zip(
        decided, truth, *map(np.array, compute_metrics(decided, truth)), strict=True
    ):
        false_alarms, misses = (
            np.flatnonzero(predicted & (labels == 0)),
            np.flatnonzero(~predicted & (labels == 1)),
        )
        soe = sum(tree.get_lca_height(i, j) for i in false_alarms for j in misses) / max(
            len(misses), 1
        )
        cost = tree.compute_severity(predicted & (labels >= 0), labels == 1, 2.0)
        np.testing.assert_allclose([*actual[:2], actual[2].sum()], [soe, cost, cost], rtol=1e-5)
        assert set(np.flatnonzero(actual[2])) == {*false_alarms, *misses}


def test_crm_equals_brute_force_over_all_label_sets(tree):
    """The truth follows a joint distribution over all 64 sets, so its labels are dependent."""
    rng = np.random.default_rng(1)
    weights = rng.gamma(0.1, size=(300, 64)) * 0.25 ** ALL_LABEL_SETS.sum(axis=1)
    joint = weights / weights.sum(axis=1, keepdims=True)
    active = np.array(
        [
            np.isin(tree.hierarchy.nodes, list(tree.get_active_nodes(label_set)))
            for label_set in ALL_LABEL_SETS
        ],
        float,
    )
    edges = np.array([tree.get_edge_length(node) for node in tree.hierarchy.nodes])
    # Recalibrated marginals need not be coherent, and quantized ones produce ties.
    q = np.concatenate([joint @ active, rng.integers(0, 9, (300, len(edges))) / 8])

    @jax.jit
    def apply_crm(q, miss_cost):
        decided = decisions.crm(q, tree.hierarchy, miss_cost)
        return decided, severity.expected_severity(decided, q, tree.hierarchy, miss_cost)

    for miss_cost in 0.25, 1.0, 3.0, 10.0:
        risks = (miss_cost * (q * edges) @ (1 - active).T + ((1 - q) * edges) @ active.T) / (
            1 + miss_cost
        )
        decided, expected = map(np.array, apply_crm(q, miss_cost))
        chosen = risks[np.arange(len(q)), decided @ 2 ** np.arange(5, -1, -1)]
        np.testing.assert_allclose(chosen, risks.min(axis=1), atol=2e-5)
        np.testing.assert_allclose(expected, chosen, atol=2e-5)


def test_single_label_crm_ranks_by_conditional_risk(tree):
    p = np.random.default_rng(2).dirichlet(np.ones(6), 30)
    hierarchy = tree.hierarchy

    @jax.jit
    def rank_labels(p):
        q = node_marginals(p, hierarchy, multi_label=False)
        decided = decisions.decide(q, hierarchy, multi_label=False)
        return decisions.rank_by_severity(q, hierarchy, 6), severity.expected_severity(
            decided, q, hierarchy
        )

    ranking, expected = rank_labels(p)
    np.testing.assert_array_equal(ranking, np.argsort(p @ hierarchy.lca))
    np.testing.assert_allclose(expected, (p @ hierarchy.lca).min(axis=1), rtol=1e-5)


def test_marginals_of_independent_labels_are_exact_at_0_and_1():
    hierarchy = Hierarchy("abc", [("g", ""), ("a", "g"), ("b", "g"), ("c", "")])
    q = jax.jit(node_marginals, static_argnums=1)(np.array([[0.5, 0.2, 0], [1, 0, 1]]), hierarchy)
    np.testing.assert_allclose(q, [[0.5, 0.2, 0, 0.6], [1, 0, 1, 1]], rtol=1e-6)


@pytest.mark.parametrize("labels", ["a", "abcd"])
def test_crm_on_flat_tree_equals_flat_threshold(labels):
    p = np.random.default_rng(3).integers(0, 9, (50, len(labels))) / 8
    decided = jax.jit(decisions.crm, static_argnums=1)(p, Hierarchy.flat(labels))
    np.testing.assert_array_equal(decided, p > 0.25)


def test_equal_probabilities_are_not_above_their_mean():
    assert not jax.jit(decisions.above_mean)(np.linspace(0, 1, 99)[:, None] * np.ones(14)).any()


def test_matrix_product_matches_level_traversal(tree, monkeypatch):
    p = np.random.default_rng(0).random((3, 6), np.float32)
    saturated = np.where(p > 0.7, 1, p)

    def compute_values_and_gradients():
        def compute_marginals(p):
            return node_marginals(p, tree.hierarchy)

        compute_gradient = jax.grad(lambda p: (compute_marginals(p) ** 2).sum())
        return jax.jit(lambda: (compute_marginals(saturated), compute_gradient(p)))()

    matrix_results = compute_values_and_gradients()
    monkeypatch.setattr(tree_ops, "MAX_MATMUL_NODES", 0)
    for matrix_result, traversal_result in zip(
        matrix_results, compute_values_and_gradients(), strict=True
    ):
        np.testing.assert_allclose(matrix_result, traversal_result, rtol=1e-5, equal_nan=False)
