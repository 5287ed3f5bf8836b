import numpy as np
import pytest

from sevjax.core.hierarchy import Hierarchy
from sevjax.tables.hierarchies import load_hierarchy, read_edges


class ReferenceTree:
    """A random unbalanced tree with inner labels, and brute-force reference implementations."""

    def __init__(self, seed):
        rng = np.random.default_rng(seed)
        self.parent = {"n0": ""}
        for index in range(1, rng.integers(7, 13)):
            min_index = 0 if seed % 2 else -1  # Odd seeds have a single top-level node.
            parent_index = rng.integers(max(min_index, index - 4), index)
            self.parent[f"n{index}"] = f"n{parent_index}" if parent_index >= 0 else ""
        self.labels = [str(name) for name in rng.permutation(list(self.parent))[:6]]
        self.hierarchy = Hierarchy(self.labels, list(self.parent.items()))
        top_nodes = [name for name, parent in self.parent.items() if not parent]
        self.root = top_nodes[0] if len(top_nodes) == 1 else ""
        for label in self.labels:
            if self.get_height(label):
                self.parent[f"{label} (itself)"] = label
        self.leaves = [
            f"{name} (itself)" if self.get_height(name) else name for name in self.labels
        ]

    def get_height(self, node):
        children = [name for name, parent in self.parent.items() if parent == node]
        return 1 + max(map(self.get_height, children)) if children else 0

    def get_path(self, node):
        return [] if node == self.root else [node, *self.get_path(self.parent[node])]

    def get_edge_length(self, node):
        return self.get_height(self.parent[node]) - self.get_height(node)

    def get_lca_height(self, i, j):
        shared = [
            name for name in self.get_path(self.leaves[i]) if name in self.get_path(self.leaves[j])
        ]
        return self.get_height(shared[0] if shared else self.root)

    def get_active_nodes(self, labels):
        return {node for i in np.flatnonzero(labels) for node in self.get_path(self.leaves[i])}

    def compute_severity(self, decided, true, miss_cost):
        predicted_nodes, true_nodes = self.get_active_nodes(decided), self.get_active_nodes(true)
        return (
            miss_cost * sum(map(self.get_edge_length, true_nodes - predicted_nodes))
            + sum(map(self.get_edge_length, predicted_nodes - true_nodes))
        ) / (1 + miss_cost)


@pytest.fixture(scope="session", params=range(6))
def tree(request):
    return ReferenceTree(request.param)


@pytest.fixture(scope="session")
def chexpert():
    return load_hierarchy(
        "chexpert", [name for name, _ in read_edges("chexpert") if name != "Pleura"]
    )
