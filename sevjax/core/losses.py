"""Loss functions of logits and targets with any batch axes. Each returns one loss per example.

Targets [..., L] are in [0, 1], or -1 for unknown, which contributes no loss. The softmax losses
take one-hot targets, which `select_first_label` derives from multi-label targets.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from sevjax.core import arguments, data_frames, tree_ops
from sevjax.core.hierarchy import ROOT, Hierarchy
from sevjax.core.marginals import node_targets
from sevjax.core.value_checks import validate_class_targets, validate_logits, validate_targets

# Replaces log 0 where -inf would make gradients NaN.
_LOG_ZERO = -1e9


def bce(logits: ArrayLike, targets: ArrayLike, positive_weights: ArrayLike = 1.0) -> jax.Array:
    """Computes binary cross-entropy over labels: −Σ w · y · log σ(x) + (1 − y) · log σ(−x).

    Args:
      logits: The logits x, [..., L].
      targets: The targets y, [..., L], in [0, 1], or -1 for unknown.
      positive_weights: The weights w, a scalar or [L]. They shift the optimal logit by log w, so
        subtract that before computing probabilities.

    Returns:
      The loss [...] of each example.

    Example:
      >>> round(float(sevjax.bce([0.0, 5.0], [1, -1])), 3)  # log 2; the unknown label adds 0.
      0.693
    """
    x, y = arguments.parse_logits_and_targets(logits, targets, validate_targets)
    reference = ("logits", logits) if data_frames.get_column_names(logits) else ("targets", targets)
    weights = data_frames.align_to_argument("positive_weights", positive_weights, *reference)
    arguments.validate_nonnegative("positive_weights", weights)
    positive_term = tree_ops.match_rank(weights, y) * y * jax.nn.log_sigmoid(x)
    return -jnp.sum((positive_term + (1 - y) * jax.nn.log_sigmoid(-x)) * (y >= 0), axis=-1)


def cross_entropy(logits: ArrayLike, targets: ArrayLike) -> jax.Array:
    """Returns −Σ y · log softmax(x), [...], for `logits` x and one-hot `targets` y [..., L]."""
    return -jnp.sum(_zero_unknown_targets(targets) * jax.nn.log_softmax(logits), axis=-1)


def hxe(
    logits: ArrayLike, targets: ArrayLike, hierarchy: Hierarchy, alpha: float = 0.5
) -> jax.Array:
    """Computes hierarchical cross-entropy (Bertinetto et al., 2020).

    The loss is −Σ exp(−α · (depth(v) − 1)) · log p(v | parent) along the true label's path, where
    p(v) sums the softmax over the leaves of v (Srivastava & Mishra, 2023, Eq. 4–6).

    Args:
      logits: The logits [..., L].
      targets: One-hot targets [..., L], or all -1 for unknown.
      hierarchy: The tree over the L labels.
      alpha: The rate at which deeper edges are discounted. 0 gives standard cross-entropy.

    Returns:
      The loss [...] of each example.

    Example:
      >>> tree = sevjax.load_hierarchy("chexpert", ["Edema", "Pneumonia", "Fracture"])
      >>> round(float(sevjax.hxe([0.0, 0.0, 0.0], [1, 0, 0], tree, alpha=0)), 3)  # log 3
      1.099
    """
    logits, targets = _parse_softmax_arguments(logits, targets, hierarchy)
    arguments.validate_nonnegative("alpha", alpha)
    log_mass = tree_ops.subtree_logsumexp(jax.nn.log_softmax(logits), hierarchy)
    log_conditionals = log_mass - tree_ops.gather_parent_values(log_mass, hierarchy, 0.0)
    weights = tree_ops.match_rank(jnp.exp(-alpha * (hierarchy.depths - 1.0)), log_mass)
    true_path = tree_ops.subtree_sum(_zero_unknown_targets(targets), hierarchy)
    return -jnp.sum(weights * true_path * log_conditionals, axis=-1)


def soft_labels(
    logits: ArrayLike, targets: ArrayLike, hierarchy: Hierarchy, beta: float = 10.0
) -> jax.Array:
    """Computes cross-entropy against softmax(−β · lca[y] / max lca) (Bertinetto et al., 2020).

    Args:
      logits: The logits [..., L].
      targets: One-hot targets [..., L], or all -1 for unknown.
      hierarchy: The tree over the L labels.
      beta: The inverse temperature of the soft targets.

    Returns:
      The loss [...] of each example.

    Example:
      >>> tree = sevjax.load_hierarchy("chexpert", ["Edema", "Pneumonia", "Fracture"])
      >>> near, far = sevjax.soft_labels([[0.0, 9, 0], [0, 0, 9]], [[1, 0, 0]] * 2, tree)
      >>> bool(near < far)
      True
    """
    logits, targets = _parse_softmax_arguments(logits, targets, hierarchy)
    arguments.validate_nonnegative("beta", beta)
    smoothing = jax.nn.softmax(-beta * jnp.asarray(hierarchy.lca / max(hierarchy.lca.max(), 1)))
    soft_targets = jnp.dot(_zero_unknown_targets(targets), smoothing, precision="highest")
    return cross_entropy(logits, soft_targets)


def select_first_label(targets: ArrayLike, hierarchy: Hierarchy) -> jax.Array:
    """Returns one-hot targets [..., L + 1] for the first positive label in the tree's file order.

    This follows Srivastava & Mishra (2023). An example without a positive label gets the last
    entry, the leaf of `add_no_label_leaf`, or is unknown if any of its labels is unknown.
    """
    y, order = jnp.asarray(targets, float), hierarchy.file_order
    is_positive = y[..., order] > 0.5
    has_label = is_positive.any(axis=-1)
    index = jnp.where(has_label, jnp.asarray(order)[is_positive.argmax(axis=-1)], len(order))
    is_unknown = ~has_label & (y < 0).any(axis=-1)
    return jnp.where(is_unknown[..., None], -1.0, jax.nn.one_hot(index, len(order) + 1))


def add_no_label_leaf(hierarchy: Hierarchy) -> Hierarchy:
    """Returns `hierarchy` with an added last label under the root, for examples without a label."""
    name = "(no label)"
    while name in dict(hierarchy.edges):
        name = f"({name})"
    return Hierarchy((*hierarchy.labels, name), (*hierarchy.edges, (name, hierarchy.root)))


def tree_log_marginals(logits: ArrayLike, hierarchy: Hierarchy) -> jax.Array:
    """Returns log q(v), [..., V]: the sum of log σ(x) = log p(v | parent) along the path to v."""
    return tree_ops.scan_down(_log_conditionals(logits, hierarchy)[0], hierarchy)


def tree_bce(
    logits: ArrayLike,
    targets: ArrayLike,
    hierarchy: Hierarchy,
    on_marginals: bool = False,
    edge_weighted: bool = False,
) -> jax.Array:
    """Computes binary cross-entropy over tree nodes, with each logit conditional on its parent.

    Args:
      logits: The logits [..., V], in the order of `hierarchy.nodes`.
      targets: The targets [..., L], in [0, 1], or -1 for unknown.
      hierarchy: The tree over the L labels.
      on_marginals: Whether to compute the loss on the marginals q(v) of all nodes, instead of the
        conditional probabilities of the nodes whose parent is positive.
      edge_weighted: Whether to weight each node by its edge length, as `severity` does.

    Returns:
      The loss [...] of each example.

    Example:
      >>> tree = sevjax.load_hierarchy("chexpert", ["Edema", "Pneumonia", "Fracture"])
      >>> round(float(sevjax.tree_bce([0.0] * 4, [0, 0, 1], tree)), 3)  # 2 log 2: the top nodes.
      1.386
    """
    x = arguments.parse_node_array("logits", logits, hierarchy, validate_logits)
    labels = arguments.parse_label_array("targets", targets, hierarchy, validate_targets)
    arguments.validate_same_examples(logits=(logits, x), targets=(targets, labels))
    log_p, log_not_p = _log_conditionals(x, hierarchy)
    y = node_targets(labels, hierarchy)
    if on_marginals:
        log_p = tree_ops.scan_down(log_p, hierarchy)
        # 1 − q(v) sums the probabilities that the path ends at or above v, without cancellation.
        log_stop = tree_ops.gather_parent_values(log_p, hierarchy, 0.0) + log_not_p
        log_not_p, not_y = tree_ops.scan_down(log_stop, hierarchy, jnp.logaddexp, _LOG_ZERO), 1 - y
    else:
        not_y = jnp.maximum(tree_ops.gather_parent_values(y, hierarchy, 1.0) - y, 0)
    weights = tree_ops.match_rank(hierarchy.edge_lengths if edge_weighted else 1.0, y) * (y >= 0)
    return -jnp.sum(weights * (y * log_p + not_y * log_not_p), axis=-1)


def kappa_loss(logits: ArrayLike, targets: ArrayLike) -> jax.Array:
    """Computes per-example terms whose mean is 1 − quadratic weighted kappa.

    Each term is the expected squared grade distance divided by the distance expected by chance.
    The latter is estimated over all batch axes, so pass a whole batch.

    Args:
      logits: The logits [..., L], from the lowest grade to the highest.
      targets: One-hot targets [..., L], or all -1 for unknown.

    Returns:
      The term [...] of each example.

    Example:
      >>> round(float(sevjax.kappa_loss([[0.0, 0.0]] * 2, [[1, 0], [0, 1]]).mean()), 3)  # Chance.
      1.0
    """
    logits, targets = arguments.parse_logits_and_targets(logits, targets, validate_class_targets)
    y = _zero_unknown_targets(targets)
    is_known = y.sum(axis=-1, keepdims=True)
    p = jax.nn.softmax(logits) * is_known
    grades = np.arange(y.shape[-1], dtype=np.float32)
    penalties = (grades[:, None] - grades[None, :]) ** 2
    observed = jnp.einsum("...i,ij,...j->...", p, penalties, y, precision="highest")
    shape = -1, len(grades)
    p_mean, y_mean = (rows.reshape(shape).sum(0) / (is_known.sum() + 1e-9) for rows in (p, y))
    expected = jnp.einsum("i,ij,j->", p_mean, penalties, y_mean, precision="highest")
    return observed / jnp.maximum(expected, 1e-3)


def _parse_softmax_arguments(
    logits: ArrayLike, targets: ArrayLike, hierarchy: Hierarchy
) -> tuple[jax.Array, jax.Array]:
    x = arguments.parse_label_array("logits", logits, hierarchy, validate_logits)
    y = arguments.parse_label_array("targets", targets, hierarchy, validate_class_targets)
    arguments.validate_same_examples(logits=(logits, x), targets=(targets, y))
    return x, y


def _zero_unknown_targets(targets: ArrayLike) -> jax.Array:
    return jnp.maximum(jnp.asarray(targets, float), 0)


def _log_conditionals(logits: ArrayLike, hierarchy: Hierarchy) -> tuple[jax.Array, jax.Array]:
    """Returns log p(v | parent) and its complement. An only child has probability 1."""
    x, parents = jnp.asarray(logits), hierarchy.parents
    child_counts = np.bincount(parents[parents != ROOT], minlength=len(parents))
    is_only_child = tree_ops.match_rank((parents != ROOT) & (child_counts[parents] == 1), x)
    log_p = jnp.where(is_only_child, 0.0, jax.nn.log_sigmoid(x))
    return log_p, jnp.where(is_only_child, _LOG_ZERO, jax.nn.log_sigmoid(-x))
