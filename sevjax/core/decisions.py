"""Decision rules that map label probabilities [..., L] or node marginals [..., V] to labels."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from sevjax.core import arguments
from sevjax.core.hierarchy import Hierarchy, Level
from sevjax.core.severity import DEFAULT_MISS_COST, get_miss_costs, label_risk, shared_height
from sevjax.core.tree_ops import match_rank, scan_down, scan_up

_TIE_TOLERANCE = 1e-6


def apply_thresholds(probabilities: ArrayLike, thresholds: ArrayLike = 0.5) -> jax.Array:
    """Returns the mask [..., L] of `probabilities` above `thresholds`, a scalar or [L]."""
    p = jnp.asarray(probabilities)
    return p > match_rank(thresholds, p)


def flat_threshold(probabilities: ArrayLike, miss_cost: ArrayLike = DEFAULT_MISS_COST) -> jax.Array:
    """Returns the mask [..., L] of p > 1 / (1 + `miss_cost`), which is `crm` on a flat tree."""
    return apply_thresholds(probabilities, 1 / (1 + miss_cost))


def above_mean(scores: ArrayLike) -> jax.Array:
    """Returns the mask [..., L] of `scores` above their example's mean.

    This is the "Standard" rule of Srivastava & Mishra (2023).
    """
    values = jnp.asarray(scores, float)
    # Subtracting the minimum makes the mean of equal scores exact, so that none exceeds it.
    values -= values.min(axis=-1, keepdims=True)
    return values > values.mean(axis=-1, keepdims=True)


def paper_crm(probabilities: ArrayLike, hierarchy: Hierarchy) -> jax.Array:
    """Returns the mask [..., L] of p @ lca above its mean: Srivastava & Mishra's "CRM" rule."""
    return above_mean(label_risk(probabilities, hierarchy))


def crm(
    marginals: ArrayLike, hierarchy: Hierarchy, miss_cost: ArrayLike = DEFAULT_MISS_COST
) -> jax.Array:
    """Returns the label set of minimum expected `severity`: exact conditional risk minimization.

    An inner node is active if and only if a child is. The minimum cost of activating a node is
    therefore its term plus its children's negative costs, or their minimum if none is negative.
    An upward pass over the tree computes these costs, and a downward pass recovers the decision.

    Args:
      marginals: Node marginals [..., V], as returned by `node_marginals`.
      hierarchy: The label tree, with its harm weights.
      miss_cost: The cost of a miss relative to a false alarm.

    Returns:
      A boolean mask [..., L] of the predicted labels.

    Example:
      >>> tree = sevjax.load_hierarchy("chexpert", ["Edema", "Pneumonia", "Fracture"])
      >>> marginals = sevjax.node_marginals([0.2, 0.22, 0.05], tree)
      >>> sevjax.crm(marginals, tree).tolist()  # No single label reaches 1 / (1 + 3).
      [False, True, False]
    """
    costs = _compute_activation_costs(marginals, hierarchy, miss_cost)
    node_costs, label_count = jnp.moveaxis(costs, -1, 0), len(hierarchy.labels)
    cheapest_children = []

    def compute_subtree_costs(children: jax.Array, level: Level) -> jax.Array:
        segments = level.parent_indices
        min_costs = jax.ops.segment_min(children, segments, level.size)
        gains = jax.ops.segment_sum(jnp.minimum(children, 0), segments, level.size)
        # One child is active even if every cost is positive. Ties go to the first child.
        is_min = children <= (min_costs + _TIE_TOLERANCE * (1 + jnp.abs(min_costs)))[segments]
        index = jax.lax.broadcasted_iota(int, children.shape, 0)
        first = jax.ops.segment_min(jnp.where(is_min, index, len(index)), segments, level.size)
        cheapest_children.append((level.children, index == first[segments]))
        return node_costs[level.nodes] + jnp.where(min_costs < 0, gains, min_costs)

    is_beneficial = scan_up(costs[..., :label_count], hierarchy, compute_subtree_costs) < 0
    follows_parent = jnp.moveaxis(is_beneficial, -1, 0)
    for children, is_cheapest in cheapest_children:
        follows_parent = follows_parent.at[children].max(is_cheapest)
    active = scan_down(jnp.moveaxis(follows_parent, 0, -1), hierarchy, jnp.logical_and, True)
    return active[..., :label_count]


def hedged(
    marginals: ArrayLike, hierarchy: Hierarchy, miss_cost: ArrayLike = DEFAULT_MISS_COST
) -> jax.Array:
    """Returns the decision of minimum expected `severity` when it may stop at an inner node.

    Unlike in `crm`, an active node needs no active child, as in "lung opacity of unknown type".

    Args:
      marginals: Node marginals [..., V], as returned by `node_marginals`.
      hierarchy: The label tree, with its harm weights.
      miss_cost: The cost of a miss relative to a false alarm.

    Returns:
      A boolean mask [..., V] of the deepest active nodes, in the order of `hierarchy.nodes`.

    Example:
      >>> tree = sevjax.load_hierarchy("chexpert", ["Edema", "Pneumonia", "Fracture"])
      >>> mask = sevjax.hedged(sevjax.node_marginals([0.2, 0.22, 0.05], tree), tree)
      >>> [node for node, is_predicted in zip(tree.nodes, mask) if is_predicted]
      ['Lung Opacity']
    """
    costs = _compute_activation_costs(marginals, hierarchy, miss_cost)
    node_costs, label_count = jnp.moveaxis(costs, -1, 0), len(hierarchy.labels)
    child_gains = [jnp.zeros_like(node_costs[:label_count])]

    def compute_subtree_costs(children: jax.Array, level: Level) -> jax.Array:
        gains = jax.ops.segment_sum(jnp.minimum(children, 0), level.parent_indices, level.size)
        child_gains.append(gains)
        return node_costs[level.nodes] + gains

    is_beneficial = scan_up(costs[..., :label_count], hierarchy, compute_subtree_costs) < 0
    is_deepest = jnp.moveaxis(jnp.concatenate(child_gains), 0, -1) == 0
    return scan_down(is_beneficial, hierarchy, jnp.logical_and, True) & is_deepest


def rank_by_severity(
    marginals: ArrayLike, hierarchy: Hierarchy, k: int = 1, miss_cost: ArrayLike = DEFAULT_MISS_COST
) -> jax.Array:
    """Returns the indices [..., k] of the single labels of lowest expected severity, ascending.

    `marginals` [..., V] are sums of class probabilities p. Without harm weights, the expected
    severity is p @ lca (Eq. 7) for any `miss_cost`.
    """
    weighted = _weight_by_harm(marginals, hierarchy, miss_cost)
    return jax.lax.top_k(shared_height(weighted, hierarchy), k)[1]


def _weight_by_harm(marginals: ArrayLike, hierarchy: Hierarchy, miss_cost: ArrayLike) -> jax.Array:
    """Returns q(v) · (1 + r · h(v)) / (1 + r), which is q(v) where the harm weight is 1."""
    q = arguments.parse_marginals(marginals, hierarchy).astype(float)
    arguments.validate_nonnegative("miss_cost", miss_cost)
    if not hierarchy.harms:
        return q
    return q * ((1 + get_miss_costs(hierarchy, miss_cost, q)) / (1 + miss_cost))


def _compute_activation_costs(
    marginals: ArrayLike, hierarchy: Hierarchy, miss_cost: ArrayLike
) -> jax.Array:
    """Returns each node's change in expected severity, e(v) · (1 − q − r · h(v) · q) / (1 + r)."""
    weighted = _weight_by_harm(marginals, hierarchy, miss_cost)
    return match_rank(hierarchy.edge_lengths, weighted) * (1 / (1 + miss_cost) - weighted)


def decide(
    marginals: ArrayLike,
    hierarchy: Hierarchy,
    multi_label: bool = True,
    miss_cost: ArrayLike = DEFAULT_MISS_COST,
) -> jax.Array:
    """Applies the default rule: `crm`'s label set, or the class of minimum expected severity.

    Args:
      marginals: Node marginals [..., V], as returned by `node_marginals`.
      hierarchy: The label tree, with its harm weights.
      multi_label: False if each example has exactly one class.
      miss_cost: The cost of a miss relative to a false alarm.

    Returns:
      A boolean mask [..., L] of the predicted labels, one-hot unless `multi_label`.

    Example:
      >>> tree = sevjax.load_hierarchy("chexpert", ["Edema", "Pneumonia", "Fracture"])
      >>> marginals = sevjax.node_marginals([0.33, 0.3, 0.37], tree, multi_label=False)
      >>> sevjax.decide(marginals, tree, multi_label=False).tolist()
      [True, False, False]
    """
    arguments.validate_multi_label(multi_label)
    if multi_label:
        return crm(marginals, hierarchy, miss_cost)
    best = rank_by_severity(marginals, hierarchy, 1, miss_cost)[..., 0]
    return jax.nn.one_hot(best, len(hierarchy.labels), dtype=bool)


def rank_by_cost(probabilities: ArrayLike, costs: ArrayLike, k: int = 1) -> jax.Array:
    """Returns the indices [..., k] of the classes of lowest p @ `costs`[true, predicted]."""
    return jax.lax.top_k(-jnp.dot(probabilities, costs, precision="highest"), k)[1]
