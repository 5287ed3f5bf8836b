"""Node marginals q(v), the probability that any label under node v is positive, and targets."""

from collections.abc import Collection

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from sevjax.core import arguments
from sevjax.core.hierarchy import ROOT, Hierarchy, Level
from sevjax.core.tree_ops import scan_down, scan_up, subtree_max, subtree_sum
from sevjax.core.value_checks import validate_class_probabilities, validate_probabilities
from sevjax.errors import validate_choice

_MIN_LOG_PROBABILITY = -1000.0
# A parent is inclusive if less than this fraction of its descendants' positives lack it.
MAX_RATE_WITHOUT_PARENT = 0.1


def node_marginals(
    probabilities: ArrayLike,
    hierarchy: Hierarchy,
    multi_label: bool = True,
    inclusive_parents: Collection[str] = (),
) -> jax.Array:
    """Returns the node marginals: 1 − Π(1 − p) over each subtree, or Σ p for single-label data.

    Args:
      probabilities: Label probabilities [..., L].
      hierarchy: The tree over the L labels.
      multi_label: False if each example has exactly one class.
      inclusive_parents: The labels that are positive whenever a descendant is. The probability of
        such a label already includes its descendants, so it is used as the node's marginal.

    Returns:
      The probability [..., V] that any label under each of `hierarchy.nodes` is positive.

    Example:
      >>> tree = sevjax.load_hierarchy("chexpert", ["Lung Opacity", "Edema"])
      >>> sevjax.node_marginals([0.5, 0.5], tree).tolist()
      [0.5, 0.5, 0.75]
      >>> sevjax.node_marginals([0.5, 0.5], tree, inclusive_parents=["Lung Opacity"]).tolist()
      [0.5, 0.5, 0.5]
    """
    arguments.validate_multi_label(multi_label)
    validate = validate_probabilities if multi_label else validate_class_probabilities
    p = arguments.parse_label_array("probabilities", probabilities, hierarchy, validate).astype(
        float
    )
    if not multi_label:
        return jnp.minimum(subtree_sum(p, hierarchy), 1.0)
    if inclusive_parents:
        return _compute_inclusive_marginals(p, hierarchy, inclusive_parents)
    inner = -jnp.expm1(subtree_sum(_log_complement(p), hierarchy)[..., p.shape[-1] :])
    return jnp.concatenate([p, inner], axis=-1)


def _log_complement(p: jax.Array) -> jax.Array:
    return jnp.maximum(jnp.log1p(-p), _MIN_LOG_PROBABILITY)


def _compute_inclusive_marginals(
    p: jax.Array, hierarchy: Hierarchy, parents: Collection[str]
) -> jax.Array:
    is_inclusive = np.zeros((len(hierarchy.nodes), *(1,) * (p.ndim - 1)), bool)
    for label in parents:
        validate_choice("An inclusive parent", label, hierarchy.parent_labels)
        is_inclusive[hierarchy.parent_labels[label]] = True
    # This is the parent label's probability, unless the model gives a descendant a higher one.
    subtree_maxima = jnp.moveaxis(subtree_max(p, hierarchy), -1, 0)

    def reduce_level(children: jax.Array, level: Level) -> jax.Array:
        log_none = jax.ops.segment_sum(_log_complement(children), level.parent_indices, level.size)
        union = -jnp.expm1(log_none)
        return jnp.where(is_inclusive[level.nodes], subtree_maxima[level.nodes], union)

    marginals = scan_down(scan_up(p, hierarchy, reduce_level), hierarchy, jnp.minimum, 1.0)
    return jnp.concatenate([p, marginals[..., p.shape[-1] :]], axis=-1)


def find_inclusive_parents(values: np.ndarray, hierarchy: Hierarchy) -> tuple[str, ...]:
    """Returns the parent labels that are positive nearly whenever a descendant is.

    `values` [N, L] are targets, where -1 is unknown, or probabilities. A descendant whose value
    exceeds its parent's by d is positive without the parent with probability at least d.
    """
    if not hierarchy.parent_labels:
        return ()
    subtree_labels: list[list[int]] = [[index] for index in range(len(hierarchy.labels))]
    subtree_labels += [[] for _ in hierarchy.nodes[len(subtree_labels) :]]
    for node, parent in enumerate(hierarchy.parents.tolist()):
        if parent != ROOT:
            subtree_labels[parent] += subtree_labels[node]
    inclusive_parents = []
    for column, label in enumerate(hierarchy.labels):
        if label in hierarchy.parent_labels:
            subtree = subtree_labels[hierarchy.parent_labels[label]]
            descendants = [index for index in subtree if index != column]
            child = values[:, descendants].max(axis=1).clip(0) * (values[:, column] >= 0)
            excess = (child - values[:, column].clip(0)).clip(0).sum()
            if excess < MAX_RATE_WITHOUT_PARENT * child.sum():
                inclusive_parents.append(label)
    return tuple(inclusive_parents)


def node_targets(targets: ArrayLike, hierarchy: Hierarchy) -> jax.Array:
    """Returns the maximum [..., V] of `targets` [..., L] under each node.

    A node is unknown (-1) if a label under it is unknown and none is positive.
    """
    labels = jnp.asarray(targets, float)
    positive = subtree_max(jnp.maximum(labels, 0), hierarchy)
    return jnp.where((positive == 0) & (subtree_max(-labels, hierarchy) > 0), -1.0, positive)
