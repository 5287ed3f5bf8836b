"""Array operations over a hierarchy.

Upward and downward passes use one segment operation per level.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from sevjax.core.hierarchy import ROOT, Hierarchy, Level

# Up to this many nodes, one matrix product is faster than a pass per level, especially to compile.
MAX_MATMUL_NODES = 256


def scan_up(
    leaves: ArrayLike, hierarchy: Hierarchy, reduce: Callable[[jax.Array, Level], jax.Array]
) -> jax.Array:
    """Returns node values [..., V], computed level by level from `leaves` [..., L].

    `reduce` maps a level's children [C, ...] to its nodes [level.size, ...]. The node axis comes
    first there, because segment operations are fastest on whole rows.
    """
    values = jnp.moveaxis(jnp.asarray(leaves), -1, 0)
    if len(values) != len(hierarchy.labels):
        raise ValueError(f"`leaves` has {len(values)} entries on its last axis, for {hierarchy}.")
    for level in hierarchy.levels:
        values = jnp.concatenate([values, reduce(values[level.children], level)])
    return jnp.moveaxis(values, 0, -1)


def subtree_sum(leaves: ArrayLike, hierarchy: Hierarchy) -> jax.Array:
    """Returns the sum [..., V] of the finite values `leaves` [..., L] under each node."""
    values = jnp.asarray(leaves)
    if len(hierarchy.nodes) <= MAX_MATMUL_NODES and values.shape[-1] == len(hierarchy.labels):
        return jnp.dot(values, hierarchy.subtree_mask.astype(values.dtype), precision="highest")
    return _reduce_subtrees(values, hierarchy, jax.ops.segment_sum)


def subtree_max(leaves: ArrayLike, hierarchy: Hierarchy) -> jax.Array:
    """Returns the maximum [..., V] of `leaves` [..., L] under each node."""
    return _reduce_subtrees(leaves, hierarchy, jax.ops.segment_max)


def get_active_nodes(mask: ArrayLike, hierarchy: Hierarchy) -> jax.Array:
    """Returns float [..., V]: 1 for the labels [..., L] or nodes in `mask`, and their ancestors."""
    indicators, label_count = jnp.asarray(mask, float), len(hierarchy.labels)
    if indicators.shape[-1] == label_count:
        return jnp.minimum(subtree_sum(indicators, hierarchy), 1.0)
    if len(hierarchy.nodes) <= MAX_MATMUL_NODES:
        subtrees = hierarchy.build_subtree_mask(len(hierarchy.nodes)).astype(indicators.dtype)
        return jnp.minimum(jnp.dot(indicators, subtrees, precision="highest"), 1.0)
    node_values = jnp.moveaxis(indicators, -1, 0)

    def reduce_level(children: jax.Array, level: Level) -> jax.Array:
        descendant_max = jax.ops.segment_max(children, level.parent_indices, level.size)
        return jnp.maximum(node_values[level.nodes], descendant_max)

    return scan_up(indicators[..., :label_count], hierarchy, reduce_level)


def get_deepest_nodes(mask: ArrayLike, hierarchy: Hierarchy) -> jax.Array:
    """Returns the nodes of `mask` [..., V] that have no descendant in `mask`."""
    active = jnp.moveaxis(get_active_nodes(mask, hierarchy), -1, 0)
    children = np.flatnonzero(hierarchy.parents != ROOT)
    active_counts = jax.ops.segment_sum(active[children], hierarchy.parents[children], len(active))
    return jnp.asarray(mask, bool) & (jnp.moveaxis(active_counts, 0, -1) == 0)


def subtree_logsumexp(leaves: ArrayLike, hierarchy: Hierarchy) -> jax.Array:
    """Returns `subtree_sum` in log space, [..., V], for `leaves` [..., L]."""

    def reduce_level(children: jax.Array, level: Level) -> jax.Array:
        segments = level.parent_indices
        maxima = jax.ops.segment_max(jax.lax.stop_gradient(children), segments, level.size)
        scaled = jnp.exp(children - maxima[segments])
        return maxima + jnp.log(jax.ops.segment_sum(scaled, segments, level.size))

    return scan_up(leaves, hierarchy, reduce_level)


def gather_parent_values(values: ArrayLike, hierarchy: Hierarchy, root_value: float) -> jax.Array:
    """Returns the value [..., V] of each node's parent, or `root_value` for top-level nodes."""
    return _gather_nodes(jnp.asarray(values), hierarchy.parents, root_value)


def scan_down(
    values: ArrayLike,
    hierarchy: Hierarchy,
    combine: Callable[[jax.Array, jax.Array], jax.Array] = jnp.add,
    identity: float = 0.0,
) -> jax.Array:
    """Reduces `values` [..., V] with `combine` over each node's ancestors, by pointer doubling."""
    reduced, ancestors = jnp.asarray(values), hierarchy.parents
    while (ancestors != ROOT).any():
        reduced = combine(reduced, _gather_nodes(reduced, ancestors, identity))
        ancestors = np.append(ancestors, ROOT)[ancestors]
    return reduced


def path_sum(values: ArrayLike, hierarchy: Hierarchy) -> jax.Array:
    """Returns the sum [..., L] of the finite `values` [..., V] on each label's path."""
    values = jnp.asarray(values)
    if len(hierarchy.nodes) <= MAX_MATMUL_NODES:
        return jnp.dot(values, hierarchy.subtree_mask.T.astype(values.dtype), precision="highest")
    # Proceed top-down, one level of whole rows at a time. The last row is the root's sum, 0.
    node_values, label_count = jnp.moveaxis(values, -1, 0), len(hierarchy.labels)
    sums = jnp.zeros_like(node_values[:1])
    for nodes in *(level.nodes for level in reversed(hierarchy.levels)), slice(0, label_count):
        parents = hierarchy.parents[nodes]
        parent_sums = sums[np.where(parents == ROOT, len(sums) - 1, parents - nodes.stop)]
        sums = jnp.concatenate([node_values[nodes] + parent_sums, sums])
    return jnp.moveaxis(sums[:label_count], 0, -1)


def match_rank(constants: ArrayLike, reference: ArrayLike) -> jax.Array:
    """Returns `constants` [K] with the rank of `reference` [..., K], to avoid rank promotion."""
    return jax.lax.broadcast_to_rank(jnp.asarray(constants), jnp.ndim(reference))


def _reduce_subtrees(leaves: ArrayLike, tree: Hierarchy, op: Callable) -> jax.Array:
    return scan_up(leaves, tree, lambda rows, level: op(rows, level.parent_indices, level.size))


def _gather_nodes(values: jax.Array, nodes: np.ndarray, root_value: float) -> jax.Array:
    gathered = values[..., np.maximum(nodes, 0)]
    is_root = match_rank(nodes == ROOT, gathered)
    return jnp.where(is_root, jnp.asarray(root_value, gathered.dtype), gathered)
