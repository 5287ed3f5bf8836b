"""Reads and derives the columns of a hierarchy's inner nodes."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from sevjax.core.chunking import map_rows
from sevjax.core.hierarchy import Edge, Hierarchy
from sevjax.core.marginals import find_inclusive_parents, node_targets
from sevjax.errors import InputError
from sevjax.files.names import normalize_label
from sevjax.policy.recalibration import (
    compute_curve_residuals,
    compute_node_marginals,
    compute_temperature_bias_residuals,
    compute_temperature_residuals,
)
from sevjax.schemas.examples import MULTI_LABEL
from sevjax.tables.label_columns import NODE_PREFIX, index_columns, match_columns
from sevjax.tables.labeled_table import read_labeled_table
from sevjax.tables.scores import read_scores, sums_to_one
from sevjax.tables.table import ReadOptions, Table

# Marks a table whose `node:` columns are those of `predict --policy`, and not the run's own.
NODE_SOURCE_COLUMN = "node_source"
# A few rows of sigmoid outputs can sum to about 1 by chance.
_MIN_ROWS_TO_INFER_SOFTMAX = 10
# Allows for tables that were saved with four decimals.
_ROUNDING_ERROR = 2e-3
# Averaging over posterior samples moves an inner node's marginal this far from 1 − Π(1 − p).
_SAMPLING_ERROR = 5e-3


def add_node_scores(
    predictions: Table, labels: Sequence[str], edges: Sequence[Edge], options: ReadOptions
) -> Table:
    """Adds the marginal probability of each of `labels` that is an ancestor of predicted labels."""
    if not (match := _find_inner_nodes(predictions, labels, edges, options)):
        return predictions
    tree, nodes, columns = match
    scores = read_scores(predictions, columns)
    is_softmax = np.allclose(scores.sum(axis=1), 1, atol=2e-3) or (
        len(scores) >= _MIN_ROWS_TO_INFER_SOFTMAX and sums_to_one(scores).all()
    )
    inclusive_parents = () if is_softmax else find_inclusive_parents(scores, tree)
    marginals = compute_node_marginals(scores, tree, not is_softmax, inclusive_parents)
    new_columns = {name: marginals[:, tree.nodes.index(name)] for name in nodes}
    return predictions.assign_columns(new_columns)


def add_node_targets(
    predictions: Table,
    truth: Table,
    labels: Sequence[str],
    edges: Sequence[Edge],
    options: ReadOptions,
) -> Table:
    """Adds targets for the nodes of `add_node_scores`: positive if any descendant is positive."""
    if not (match := _find_inner_nodes(predictions, labels, edges, options)):
        return truth
    tree, nodes, _ = match
    columns = index_columns(truth, {normalize_label(name) for name, _ in tree.edges}, False)
    if not (nodes := [name for name in nodes if normalize_label(name) not in columns]):
        return truth
    match_options = ReadOptions(labels=tree.labels, subset=True)
    layout = match_columns(predictions, truth, tree.edges, match_options).truth_layout
    if layout.class_column:
        # A value may name the inner node itself.
        layout = dataclasses.replace(layout, label_names=(*tree.labels, *nodes), predicted_keys=())
    options = ReadOptions(
        task=MULTI_LABEL, blank=options.blank, subset=options.subset, rename=options.rename
    )
    targets, new_columns = read_labeled_table(truth, layout, options).to_truth(), {}
    if layout.class_column:
        new_columns = dict(zip(layout.label_names, targets.T, strict=True))
        truth = truth.drop_columns(layout.class_column)
    propagated = map_rows(node_targets, [targets[:, : len(tree.labels)]], tree).astype(np.int8)
    for name in nodes:
        is_named = new_columns.get(name, 0) == 1
        new_columns[name] = np.where(is_named, 1, propagated[:, tree.nodes.index(name)])
    return truth.assign_columns(new_columns)


def _find_inner_nodes(
    predictions: Table, labels: Sequence[str], edges: Sequence[Edge], options: ReadOptions
) -> tuple[Hierarchy, list[str], list[str]] | None:
    """Returns the tree of the predicted labels, its inner nodes in `labels`, and its columns."""
    names = {normalize_label(name): name for name, _ in edges}
    columns = index_columns(predictions, names, prefer_prefixed=True)
    leaves = {names[key]: column for key, column in columns.items() if key in names}
    keys = map(normalize_label, labels)
    nodes = [names[key] for key in keys if key in names and key not in columns]
    if not nodes or not leaves:
        return None
    tree = Hierarchy(list(leaves), edges)
    nodes = [name for name in nodes if name in tree.nodes]
    if nodes and options.logits:
        raise InputError(f"To score the inner node {nodes[0]!r}, pass probabilities, not logits.")
    return (tree, nodes, list(leaves.values())) if nodes else None


def read_node_columns(
    table: Table,
    probabilities: np.ndarray,
    hierarchy: Hierarchy,
    multi_label: bool,
    options: ReadOptions,
) -> tuple[dict[int, np.ndarray], list[str]]:
    """Returns the `node:` columns by node index or, if they are inconsistent, a note instead.

    `options.node_tree` is the tree for which they were written, if known. `options.trust_nodes`
    skips the comparison with the [N, L] `probabilities`.
    """
    columns = [name for name in table.frame.columns if name.lower().startswith(NODE_PREFIX)]
    if not columns:
        return {}, []
    node_indices = {normalize_label(name): index for index, name in enumerate(hierarchy.nodes)}
    nodes = [node_indices.get(normalize_label(name[len(NODE_PREFIX) :]), -1) for name in columns]
    source_tree = options.node_tree
    if NODE_SOURCE_COLUMN in table.frame.columns:
        reason = "are those of the policy that was passed to `predict`"
    elif -1 in nodes:
        reason = f"are for another tree ({columns[nodes.index(-1)]!r} is not in this one)"
    elif source_tree is not None and _get_parent_keys(source_tree) != _get_parent_keys(hierarchy):
        reason = "are for another tree (the run's groups hold other labels)"
    else:
        marginals = dict(zip(nodes, read_scores(table, columns).T, strict=True))
        if options.trust_nodes:
            return marginals, []
        reason = _find_inconsistency(marginals, probabilities, hierarchy, multi_label, source_tree)
        if not reason:
            return marginals, []
    suffix = "so the node marginals come from the labels' probabilities"
    return {}, [f"The node columns {reason}, {suffix}."]


def _get_parent_keys(hierarchy: Hierarchy) -> dict[str, str]:
    keys = [*map(normalize_label, hierarchy.nodes), ""]
    return {keys[node]: keys[parent] for node, parent in enumerate(hierarchy.parents)}


def _find_inconsistency(
    columns: dict[int, np.ndarray],
    probabilities: np.ndarray,
    hierarchy: Hierarchy,
    multi_label: bool,
    source_tree: Hierarchy | None,
) -> str:
    """Returns why `columns` cannot be the marginals of `probabilities` on `hierarchy`, or ""."""
    label_count = len(hierarchy.labels)
    if not multi_label:
        probabilities = probabilities / np.maximum(probabilities.sum(axis=1, keepdims=True), 1e-30)
    marginals = [columns.get(node, probabilities[:, node]) for node in range(label_count)]
    # A label's marginal must be a recalibration of its probability.
    if multi_label:
        errors = list(map(np.max, map(compute_curve_residuals, probabilities.T, marginals)))
    else:
        supplied = np.column_stack(marginals)
        residuals = compute_temperature_residuals(probabilities, supplied)
        if residuals.max() > _ROUNDING_ERROR:  # Fitting intercepts takes O(L²) memory.
            residuals = compute_temperature_bias_residuals(probabilities, supplied)
        errors = list(residuals.max(axis=0))
    if max(errors) > _ROUNDING_ERROR:
        return f"do not come from these probabilities (see {hierarchy.labels[np.argmax(errors)]!r})"
    if source_tree is not None:
        return ""

    expected = compute_node_marginals(probabilities, hierarchy, multi_label)
    for node in range(label_count, len(hierarchy.nodes)):
        children = np.array([marginals[i] for i in np.flatnonzero(hierarchy.parents == node)])
        upper = children.sum(axis=0)
        lower = children.max(axis=0) if multi_label else upper
        marginals.append(values := columns.get(node, expected[:, node].clip(lower, upper)))
        if np.all((lower - _ROUNDING_ERROR <= values) & (values <= upper + _ROUNDING_ERROR)):
            continue
        # Recalibrating each node separately can violate those bounds.
        residuals = compute_curve_residuals(expected[:, node], values)
        if not multi_label or np.sqrt(np.mean(residuals**2)) > _SAMPLING_ERROR:
            return f"are for another tree or other probabilities (see {hierarchy.nodes[node]!r})"
    return ""
