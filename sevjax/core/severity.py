"""Hierarchical costs of a decision: `severity`, and Srivastava & Mishra's Severity of Error.

`decided` is a boolean mask [..., L], or [..., V] for a hedged decision, which may name an inner
node. `truth` is [..., L] with 1, 0, or -1 for unknown. An example is scored as if its unknown
labels did not exist. Single-label data is one-hot.
"""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from sevjax.core import arguments, tree_ops, value_checks
from sevjax.core.hierarchy import Hierarchy

DEFAULT_MISS_COST = 3.0


def mask_unknown_labels(decided: ArrayLike, truth: ArrayLike) -> tuple[jax.Array, jax.Array]:
    """Returns the predicted and true labels as float [..., L], both 0 where `truth` is unknown."""
    labels = jnp.asarray(truth)
    return (jnp.asarray(decided, bool) & (labels >= 0)).astype(float), (labels > 0).astype(float)


def _sum_over_edges(values: jax.Array, hierarchy: Hierarchy) -> jax.Array:
    """Returns Σ_v e(v) · values(v), [...], for `values` [..., V]."""
    return jnp.sum(tree_ops.match_rank(hierarchy.edge_lengths, values) * values, axis=-1)


def get_miss_costs(hierarchy: Hierarchy, miss_cost: ArrayLike, reference: ArrayLike) -> jax.Array:
    """Returns r · h(v), the cost of missing each node, with as many axes as `reference`."""
    return tree_ops.match_rank(hierarchy.node_harms, reference) * miss_cost


def shared_height(marginals: ArrayLike, hierarchy: Hierarchy) -> jax.Array:
    """Returns Σ e(v) · q(v) along each label's path, [..., L], for `marginals` q [..., V].

    The edges that two labels share sum to height − lca. For q = `subtree_sum(p)`, this therefore
    computes p @ (height − lca) in time linear in the number of nodes.
    """
    q = jnp.asarray(marginals)
    return tree_ops.path_sum(tree_ops.match_rank(hierarchy.edge_lengths, q) * q, hierarchy)


def label_risk(probabilities: ArrayLike, hierarchy: Hierarchy) -> jax.Array:
    """Returns p @ lca, [..., L], the conditional risk of each label (Eq. 7)."""
    p = jnp.asarray(probabilities, float)
    max_risk = hierarchy.height * p.sum(axis=-1, keepdims=True)
    return max_risk - shared_height(tree_ops.subtree_sum(p, hierarchy), hierarchy)


def miss_distances(decided: ArrayLike, truth: ArrayLike, hierarchy: Hierarchy) -> jax.Array:
    """Returns each missed label's summed `lca` distance [..., L] to the example's false alarms."""
    predicted, true = mask_unknown_labels(decided, truth)
    return true * (1 - predicted) * label_risk(predicted * (1 - true), hierarchy)


def soe(decided: ArrayLike, truth: ArrayLike, hierarchy: Hierarchy) -> jax.Array:
    """Computes the Severity of Error of Srivastava & Mishra (2023), Eq. 9.

    It sums lca[i, j] over the false alarms i and the misses j, and divides by the number of misses.
    It is 0 if either set is empty, and lca[predicted, true] for single labels (their Eq. 3).

    Args:
      decided: A boolean mask [..., L] of the predicted labels.
      truth: The true labels [..., L]: 1, 0, or -1 for unknown.
      hierarchy: The tree over the L labels.

    Returns:
      The Severity of Error [...] of each example.

    Example:
      >>> tree = sevjax.load_hierarchy("chexpert", ["Edema", "Pneumonia", "Fracture"])
      >>> sevjax.soe([[1, 0, 0], [0, 0, 1]], [[0, 1, 0], [0, 1, 0]], tree).tolist()
      [1.0, 2.0]
    """
    mask = arguments.parse_label_array(
        "decided", decided, hierarchy, value_checks.validate_decisions
    )
    labels = arguments.parse_label_array("truth", truth, hierarchy, value_checks.validate_truth)
    arguments.validate_same_examples(decided=(decided, mask), truth=(truth, labels))
    predicted, true = mask_unknown_labels(mask, labels)
    misses = jnp.sum(true * (1 - predicted), axis=-1)
    return miss_distances(mask, labels, hierarchy).sum(axis=-1) / jnp.maximum(misses, 1)


def soft_severity(
    decided_nodes: jax.Array, true_nodes: jax.Array, hierarchy: Hierarchy, miss_cost: ArrayLike
) -> jax.Array:
    """Returns Σ_v e(v) · (r · h(v) · t(1 − d) + d(1 − t)) / (1 + r) for d and t [..., V].

    It is linear in each argument, so probabilities in place of indicators give its expectation.
    """
    misses, false_alarms = true_nodes * (1 - decided_nodes), decided_nodes * (1 - true_nodes)
    miss_costs = get_miss_costs(hierarchy, miss_cost, misses)
    return _sum_over_edges(miss_costs * misses + false_alarms, hierarchy) / (1 + miss_cost)


def severity(
    decided: ArrayLike,
    truth: ArrayLike,
    hierarchy: Hierarchy,
    miss_cost: ArrayLike = DEFAULT_MISS_COST,
) -> jax.Array:
    """Computes the cost-weighted length of the tree edges that are missed or wrongly predicted.

    A node is active if any label under it is. With edge lengths e, harm weights h and miss cost r:

        Σ_v e(v) · (r · h(v) · [v true, not decided] + [v decided, not true]) / (1 + r)

    It is 0 only for an exact match. Without harm weights, it equals `lca` for one predicted and one
    true label.

    Args:
      decided: A boolean mask [..., L] of the predicted labels, or [..., V] from `hedged`.
      truth: The true labels [..., L]: 1, 0, or -1 for unknown.
      hierarchy: The tree over the L labels, with its harm weights.
      miss_cost: The cost of a miss relative to a false alarm.

    Returns:
      The severity [...] of each example.

    Example:
      >>> tree = sevjax.load_hierarchy("chexpert", ["Edema", "Pneumonia", "Fracture"])
      >>> sevjax.severity([[1, 0, 0], [0, 0, 0]], [[0, 1, 0], [0, 1, 0]], tree).tolist()
      [1.0, 1.5]
    """
    mask = arguments.parse_decisions(decided, hierarchy)
    labels = arguments.parse_label_array("truth", truth, hierarchy, value_checks.validate_truth)
    arguments.validate_same_examples(decided=(decided, mask), truth=(truth, labels))
    arguments.validate_nonnegative("miss_cost", miss_cost)
    active = get_known_active_nodes(mask, labels, hierarchy)
    true_nodes = tree_ops.get_active_nodes(labels > 0, hierarchy)
    return soft_severity(active, true_nodes, hierarchy, miss_cost)


def missed_fraction(decided: ArrayLike, truth: ArrayLike, hierarchy: Hierarchy) -> jax.Array:
    """Returns the fraction [...] of the harm-weighted true edge length that `decided` misses.

    The result is NaN for an example without a true label. The arguments are those of `severity`.
    """
    truth = jnp.asarray(truth)
    true = tree_ops.get_active_nodes(truth > 0, hierarchy)
    true *= get_miss_costs(hierarchy, 1.0, true)
    missed = true * (1 - get_known_active_nodes(jnp.asarray(decided), truth, hierarchy))
    return _sum_over_edges(missed, hierarchy) / _sum_over_edges(true, hierarchy)


def expected_severity(
    decided: ArrayLike,
    marginals: ArrayLike,
    hierarchy: Hierarchy,
    miss_cost: ArrayLike = DEFAULT_MISS_COST,
) -> jax.Array:
    """Computes the expected `severity` of a decision if each node v is true with probability q(v).

    Args:
      decided: A boolean mask [..., L] of the predicted labels, or [..., V] from `hedged`.
      marginals: The node marginals q, [..., V], as returned by `node_marginals`.
      hierarchy: The label tree, with its harm weights.
      miss_cost: The cost of a miss relative to a false alarm.

    Returns:
      The expected severity [...] of each example.

    Example:
      >>> tree = sevjax.load_hierarchy("flat", ["Mass", "Nodule"])
      >>> sevjax.expected_severity([[1, 0]], [[0.5, 0.25]], tree).tolist()
      [0.3125]
    """
    mask = arguments.parse_decisions(decided, hierarchy)
    active = tree_ops.get_active_nodes(mask, hierarchy)
    q = arguments.parse_marginals(marginals, hierarchy)
    arguments.validate_same_examples(decided=(decided, mask), marginals=(marginals, q))
    arguments.validate_nonnegative("miss_cost", miss_cost)
    return soft_severity(active, q, hierarchy, miss_cost)


def severity_by_label(
    decided: ArrayLike,
    truth: ArrayLike,
    hierarchy: Hierarchy,
    miss_cost: ArrayLike = DEFAULT_MISS_COST,
) -> jax.Array:
    """Splits `severity` into [..., L]: a node's cost is divided among the labels that cause it.

    A hedged false alarm names no label, so it is divided among the known labels under its node.
    """
    decided, truth = jnp.asarray(decided), jnp.asarray(truth)
    predicted, true = mask_unknown_labels(decided[..., : truth.shape[-1]], truth)
    predicted_count = tree_ops.subtree_sum(predicted, hierarchy)
    true_count = tree_ops.subtree_sum(true, hierarchy)
    active = get_known_active_nodes(decided, truth, hierarchy)
    # An incorrect node has only predicted labels under it, or only true labels.
    node_costs = get_miss_costs(hierarchy, miss_cost, active) * (1 - active) + (true_count == 0)
    unit_costs = node_costs / jnp.maximum(predicted_count + true_count, 1) / (1 + miss_cost)
    by_label = jnp.abs(predicted - true) * shared_height(unit_costs, hierarchy)
    if decided.shape == predicted.shape:
        return by_label
    known = (truth >= 0).astype(float)
    is_hedged = active * (predicted_count + true_count == 0)
    hedged_costs = is_hedged / jnp.maximum(tree_ops.subtree_sum(known, hierarchy), 1)
    return by_label + known * shared_height(hedged_costs, hierarchy) / (1 + miss_cost)


def get_known_active_nodes(decided: jax.Array, truth: jax.Array, hierarchy: Hierarchy) -> jax.Array:
    """Returns the active nodes [..., V] of `decided`, ignoring those without a known label."""
    is_known = truth >= 0
    if decided.shape[-1] != truth.shape[-1]:
        is_known = tree_ops.get_active_nodes(is_known, hierarchy) > 0
    return tree_ops.get_active_nodes(decided.astype(bool) & is_known, hierarchy)
