"""Parses nodes that are written as paths from the root, such as `Pneumonia/Viral/SARS`."""

import collections
from collections.abc import Iterable, Sequence

from sevjax.core.hierarchy import MAX_DEPTH, Edge
from sevjax.errors import InputError
from sevjax.files.names import normalize_label

# In order of priority, since a name may contain a later one, as in `Lesion > Nodule/Mass`.
_SEPARATORS = (" -> ", " > ", "→", "::", "\\", " / ", "/", "->", ">", "|")


def find_path_separator(texts: Sequence[str]) -> str | None:
    """Returns the separator that occurs in the most `texts`, or None if they are not paths."""
    counts = {separator: sum(separator in text for text in texts) for separator in _SEPARATORS}
    separator = max(counts, key=counts.__getitem__)
    return separator if counts[separator] else None


def split_path(text: str, separator: str) -> tuple[str, ...]:
    return tuple(filter(None, map(str.strip, text.split(separator))))


def name_path_nodes(paths: Sequence[Sequence[str]], separator: str) -> list[list[str]]:
    """Returns the node names along each path. A name that several nodes share becomes its path."""
    if max(map(len, paths)) > MAX_DEPTH:
        raise InputError(f"the tree is too deep; the limit is {MAX_DEPTH}.")
    keys = [tuple(map(normalize_label, path)) for path in paths]
    nodes = {key[: depth + 1] for key in keys for depth in range(len(key))}
    counts = collections.Counter(node[-1] for node in nodes)
    return [
        [
            separator.join(path[: depth + 1]) if counts[key[depth]] > 1 else name
            for depth, name in enumerate(path)
        ]
        for path, key in zip(paths, keys, strict=True)
    ]


def rename_path_nodes(edges: Sequence[Edge], labels: Iterable[str]) -> Sequence[Edge]:
    """Returns `edges`, with each node that one of `labels` spells as a path renamed to that."""
    labels = list(labels)
    if not edges or not (separator := find_path_separator(labels)):
        return edges
    label_keys = set(map(normalize_label, labels))
    nodes = {normalize_label(name): name for name, _ in edges}
    parents, new_names = dict(edges), {}
    for label in labels:
        keys = list(map(normalize_label, split_path(label, separator)))
        if len(keys) > 1 and keys[-1] in nodes and normalize_label(label) not in nodes:
            node = nodes[keys[-1]]
            parent_keys = map(normalize_label, split_path(parents[node], separator)[-1:])
            if keys[-1] not in label_keys and keys[-2] in parent_keys:
                new_names[node] = label
    return [(new_names.get(name, name), new_names.get(parent, parent)) for name, parent in edges]
