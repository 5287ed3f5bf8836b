"""The label hierarchy, represented as static NumPy arrays."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from sevjax.errors import InputError, suggest_closest_match

MAX_DEPTH = 100
MAX_NODES = 200_000
MAX_HARM = 1_000_000
ROOT = -1

type Edge = tuple[str, str]
"""A (node, parent) pair of names. The parent of a top-level node is the empty string."""


class Level(NamedTuple):
    """The inner nodes of one height, which are adjacent on the node axis."""

    nodes: slice
    children: np.ndarray
    """The indices of the nodes whose parent is in this level."""
    parent_indices: np.ndarray
    """For each of `children`, its parent's index within the level."""

    @property
    def size(self) -> int:
        return self.nodes.stop - self.nodes.start


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Hierarchy:
    """A tree in which every label is a leaf. It is hashable, so it can be static under `jit`.

    The node axis has V entries: the L leaves in the order of `labels`, then the inner nodes by
    ascending height. It excludes the root, which has no edge above it, and subtrees without a
    label. A label at an inner node gets a separate leaf, named "LABEL (itself)".

    Attributes:
      labels: The L label names.
      edges: The full tree in file order, from which the heights are computed.
      harms: (node, harm weight) for each node whose miss has a weight other than 1, by name.
      normal_labels: The labels that mean no finding, or None to infer them from their names.
      nodes: The V node names.
      parents: The parent indices [V], with `ROOT` for children of the root.
      heights: The longest distance [V] down to a leaf of the full tree.
      depths: The distance [V] from the root.
      root: The name of the top-level node if there is only one, else "".
      height: The height of the root.

    Example:
      >>> tree = sevjax.Hierarchy(["Mass", "Nodule"], [("Lesion", ""), ("Bone", ""),
      ...                                              ("Mass", "Lesion"), ("Nodule", "Lesion")])
      >>> tree.nodes
      ('Mass', 'Nodule', 'Lesion')
    """

    labels: tuple[str, ...]
    edges: tuple[Edge, ...]
    harms: tuple[tuple[str, float], ...]
    normal_labels: tuple[str, ...] | None
    nodes: tuple[str, ...] = dataclasses.field(compare=False)
    parents: np.ndarray = dataclasses.field(compare=False)
    heights: np.ndarray = dataclasses.field(compare=False)
    depths: np.ndarray = dataclasses.field(compare=False)
    root: str = dataclasses.field(compare=False)
    height: int = dataclasses.field(compare=False)

    def __init__(
        self,
        labels: Sequence[str],
        edges: Sequence[Edge],
        harms: Mapping[str, float] | None = None,
        normal_labels: Sequence[str] | None = None,
    ) -> None:
        """Requires exact names. `sevjax.load_hierarchy` also normalizes them and reads files."""
        labels, edges = tuple(labels), tuple((name, parent) for name, parent in edges)
        parents, harms = dict(edges), harms or {}
        heights, depths = compute_heights_and_depths(parents)
        _validate_labels(labels, parents)
        _validate_harms(harms, parents)
        if unknown := set(normal_labels or ()) - set(labels):
            raise InputError(f"`normal_labels` has {min(unknown)!r}, which is not in `labels`.")
        top_nodes = [name for name, parent in edges if not parent]
        root = top_nodes[0] if len(top_nodes) == 1 and heights[top_nodes[0]] else ""

        leaves = [f"{label} (itself)" if heights[label] else label for label in labels]
        for label, leaf in zip(labels, leaves, strict=True):
            if leaf != label:
                if leaf in parents:
                    raise InputError(f"{leaf!r} is reserved for the leaf of {label!r}. Rename it.")
                parents[leaf], heights[leaf], depths[leaf] = label, 0, depths[label] + 1
        used: set[str] = set()
        for name in leaves:
            while (name := parents[name]) != root and name not in used:
                used.add(name)
        inner = sorted((name for name, _ in edges if name in used), key=heights.__getitem__)
        nodes = (*leaves, *inner)
        indices = {name: index for index, name in enumerate(nodes)} | {root: ROOT}
        vars(self).update(
            labels=labels,
            edges=edges,
            harms=tuple(sorted((name, float(harm)) for name, harm in harms.items() if harm != 1)),
            normal_labels=None if normal_labels is None else tuple(normal_labels),
            nodes=nodes,
            parents=np.array([indices[parents[name]] for name in nodes]),
            heights=np.array([heights[name] for name in nodes]),
            depths=np.array([depths[name] - depths[root] for name in nodes]),
            root=root,
            height=heights[root],
        )

    def __repr__(self) -> str:
        return f"<Hierarchy of {len(self.labels)} labels, height {self.height}>"

    @classmethod
    def flat(cls, labels: Sequence[str]) -> "Hierarchy":
        """Returns the tree with every label under the root, in which every confusion costs 1."""
        return cls(labels, [(label, "") for label in labels])

    def replace_normal_labels(self, normal_labels: Sequence[str] | None) -> "Hierarchy":
        return Hierarchy(self.labels, self.edges, dict(self.harms), normal_labels)

    def to_json(self) -> dict[str, Any]:
        content = {"format": 1, "labels": list(self.labels), "edges": list(map(list, self.edges))}
        if self.normal_labels is not None:
            content["normal_labels"] = list(self.normal_labels)
        return content | ({"harms": dict(self.harms)} if self.harms else {})

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> "Hierarchy":
        return cls(
            labels=content["labels"],
            edges=content["edges"],
            harms=content.get("harms"),
            normal_labels=content.get("normal_labels"),
        )

    @functools.cached_property
    def node_harms(self) -> np.ndarray:
        """The float32 weight h(v) [V] of a miss. An inner label's leaf has that label's weight."""
        harms, names = dict(self.harms), (*self.labels, *self.nodes[len(self.labels) :])
        return np.array([harms.get(name, 1) for name in names], np.float32)

    @functools.cached_property
    def parent_labels(self) -> dict[str, int]:
        """Maps each label that has other labels under it to the index of its inner node."""
        parents = self.parents[: len(self.labels)].tolist()
        children = np.bincount(self.parents[self.parents != ROOT], minlength=len(self.nodes))
        return {
            label: node
            for label, node in zip(self.labels, parents, strict=True)
            if node != ROOT and self.nodes[node] == label and children[node] > 1
        }

    @functools.cached_property
    def edge_lengths(self) -> np.ndarray:
        """The float32 edge lengths [V]: e(v) = height(parent of v) − height(v)."""
        parent_heights = np.append(self.heights, self.height)[self.parents]
        return (parent_heights - self.heights).astype(np.float32)

    @functools.cached_property
    def levels(self) -> tuple[Level, ...]:
        """The inner nodes by ascending height, so that children precede their parents."""
        _, starts, sizes = np.unique(self.heights, return_index=True, return_counts=True)
        levels = []
        for start, stop in zip(starts[1:].tolist(), (starts + sizes)[1:].tolist(), strict=True):
            children = np.flatnonzero((start <= self.parents) & (self.parents < stop))
            levels.append(
                Level(
                    nodes=slice(start, stop),
                    children=children,
                    parent_indices=self.parents[children] - start,
                )
            )
        return tuple(levels)

    @functools.cached_property
    def subtree_mask(self) -> np.ndarray:
        """The boolean matrix [L, V] of whether each label is in each node's subtree."""
        return self.build_subtree_mask(len(self.labels))

    def build_subtree_mask(self, row_count: int) -> np.ndarray:
        """Returns whether each of the first `row_count` nodes is in each node's subtree."""
        mask = np.eye(row_count, len(self.nodes), dtype=bool)
        for node in np.flatnonzero(self.parents != ROOT):
            mask[:, self.parents[node]] |= mask[:, node]
        return mask

    @functools.cached_property
    def file_order(self) -> np.ndarray:
        """The label indices [L], in the order in which the tree's file lists the labels."""
        indices = {label: index for index, label in enumerate(self.labels)}
        return np.array([indices[name] for name, _ in self.edges if name in indices])

    @functools.cached_property
    def lca(self) -> np.ndarray:
        """The float32 height [L, L] of the lowest common ancestor of each pair of labels."""
        labels = np.arange(len(self.labels))
        return self.distance(labels[:, None], labels[None, :])

    def distance(
        self, first: np.ndarray, second: np.ndarray, weights: np.ndarray | None = None
    ) -> np.ndarray:
        """Returns `lca[first, second]` for NumPy indices, without building the L × L matrix.

        This sums the edges above `first` but not above `second`, scaled by `weights` [V] if given.
        """
        distance = np.zeros(np.broadcast(first, second).shape, np.float32)
        lengths = self.edge_lengths if weights is None else self.edge_lengths * weights
        ancestor = np.arange(len(self.labels))
        for depth in range(self.depths.max(), 0, -1):
            is_at_depth = self.depths[ancestor] == depth
            length = lengths[ancestor] * is_at_depth
            distance += (ancestor[first] != ancestor[second]) * length[first]
            ancestor = np.where(is_at_depth, self.parents[ancestor], ancestor)
        return distance


def validate_node_count(count: int) -> None:
    if count > MAX_NODES:
        raise InputError(f"the tree has {count:,} nodes; the limit is {MAX_NODES:,}.")


def compute_heights_and_depths(parents: Mapping[str, str]) -> tuple[dict[str, int], dict[str, int]]:
    """Returns node heights and depths by name, with "" above the top level. Rejects cycles."""
    validate_node_count(len(parents))
    depths = {"": 0}
    for name in parents:
        path: dict[str, None] = {}
        while name not in depths:
            if name in path:
                cycle = [*list(path)[list(path).index(name) :][:MAX_DEPTH], name]
                raise InputError(
                    f"the tree has a cycle: {' is under '.join(map(repr, cycle))}. "
                    "Remove the parent of one of these nodes."
                )
            if name not in parents:
                raise InputError(f"the parent {name!r} is not a node of the tree.")
            path[name] = None
            name = parents[name]
        for steps, descendant in enumerate(reversed(path), 1):
            depths[descendant] = depths[name] + steps
    if max(depths.values()) > MAX_DEPTH:
        raise InputError(f"the tree is {max(depths.values())} deep; the limit is {MAX_DEPTH}.")
    heights = dict.fromkeys(depths, 0)
    for name in sorted(parents, key=depths.__getitem__, reverse=True):
        heights[parents[name]] = max(heights[parents[name]], heights[name] + 1)
    return heights, depths


def _validate_labels(labels: Sequence[str], parents: Mapping[str, str]) -> None:
    if not labels or len(set(labels)) < len(labels):
        raise InputError("`labels` must be non-empty and contain no duplicates.")
    if missing := [label for label in labels if label not in parents]:
        candidates = parents.keys() - set(labels)
        details = " ".join(
            f"{name!r} is not in the tree.{suggest_closest_match(name, candidates)}"
            for name in missing[:5]
        )
        remainder = f" {len(missing) - 5} more labels are missing." if len(missing) > 5 else ""
        raise InputError(f"the label {details}{remainder} Add it to the tree, or rename it.")


def _validate_harms(harms: Mapping[str, float], parents: Mapping[str, str]) -> None:
    for name, harm in harms.items():
        if name not in parents:
            raise InputError(
                f"a harm weight is given for {name!r}, which is not in the tree."
                f"{suggest_closest_match(name, parents)}"
            )
        if not 0 < harm <= MAX_HARM:
            raise InputError(
                f"the harm of {name!r} is {harm:g}; it must be above 0, up to {MAX_HARM:,}."
            )
