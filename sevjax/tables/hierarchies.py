"""Loads a hierarchy and its harms from a bundled name, a table, JSON, a dict or ICD-10 codes."""

import collections
import contextlib
import difflib
import itertools
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from sevjax.core.hierarchy import MAX_DEPTH, Edge, Hierarchy, validate_node_count
from sevjax.errors import InputError, suggest_closest_match
from sevjax.files.names import normalize_label, normalize_name, parse_name_list, parse_named_values
from sevjax.files.validation import validate_size
from sevjax.tables.io import find_column, format_location, parse_numeric_columns, split_sheet_path
from sevjax.tables.tree_paths import rename_path_nodes
from sevjax.tables.tree_tables import (
    ANY_PARENT,
    CHILD_COLUMNS,
    NO_PARENT_KEYS,
    EdgeRecord,
    build_icd10_edges,
    list_row_nodes,
    parse_code_edges,
    parse_table_edges,
    read_tree_table,
)

HierarchySource = Hierarchy | str | os.PathLike[str] | Mapping[Any, Any] | Sequence[Any] | None
HarmSource = Mapping[str, float] | str | None

BUNDLED_TREES = {path.stem: path for path in sorted(Path(__file__).parent.glob("trees/*.?sv"))}
FLAT, ICD10 = "flat", "icd10"
_MAX_LISTED_NODES = 200
_NORMAL_LABELS_KEY = "normal_labels"
_NORMAL_COLUMNS = ("normal", "is normal", "normal label", "normal labels")
_TRUE_VALUES, _FALSE_VALUES = ("1", "1.0", "true", "yes", "x"), ("0", "0.0", "false", "no", "")


def override_harms(hierarchy: Hierarchy, harms: HarmSource) -> Hierarchy:
    """Returns `hierarchy` with its harms overridden by a dict, or by text such as "Mass=2"."""
    if not harms:
        return hierarchy
    node_names = {normalize_label(name): name for name, _ in hierarchy.edges}
    overrides = parse_named_values(harms) if isinstance(harms, str) else harms
    renamed = {node_names.get(normalize_label(key), key): harm for key, harm in overrides.items()}
    return Hierarchy(
        labels=hierarchy.labels,
        edges=hierarchy.edges,
        harms=dict(hierarchy.harms) | renamed,
        normal_labels=hierarchy.normal_labels,
    )


def override_normal_labels(hierarchy: Hierarchy, names: str | Sequence[str] | None) -> Hierarchy:
    """Returns `hierarchy` with exactly these normal labels. An inner node selects its subtree.

    None changes nothing. "none" declares every label a finding, unless a node has that name.
    """
    if names is None:
        return hierarchy
    names = parse_name_list(names) if isinstance(names, str) else list(map(str, names))
    parents = dict(hierarchy.edges)
    nodes = {normalize_label(name): name for name in parents}
    for name in names:
        if normalize_label(name) not in nodes and normalize_label(name) != "none":
            hint = suggest_closest_match(name, parents)
            # With one label, the normal class is its complement, which is not a node.
            if hint or len(hierarchy.labels) > 1:
                raise InputError(
                    f"`normal_labels` (--normal-labels) names {name!r}, which is not a label.{hint}"
                    f" Choose from {', '.join(hierarchy.labels[:20])}, or pass 'none'."
                )
    selected = {nodes.get(normalize_label(name)) for name in names}

    def is_normal(node: str) -> bool:
        return bool(node) and (node in selected or is_normal(parents[node]))

    return hierarchy.replace_normal_labels(list(filter(is_normal, hierarchy.labels)))


class _JsonObject(tuple):
    """The items of a JSON object. A dict would hide a repeated key, which is a second parent."""


def load_hierarchy(
    source: HierarchySource,
    labels: Sequence[str] | None = None,
    harm: HarmSource = None,
    normal_labels: str | Sequence[str] | None = None,
) -> Hierarchy:
    """Builds the hierarchy of `labels`, which match the tree's nodes case-insensitively.

    Args:
      source: A bundled name; "icd10", when the labels are ICD-10 codes; a table of `label,parent`
        or of one column per level; a JSON file or dict of {child: parent} or of nested
        {parent: children}; or a list of ICD-10 codes. None, "" and "flat" put every label under
        the root.
      labels: The labels in the order of the arrays' columns; by default the tree's leaves.
      harm: {node: the relative cost of missing it}, overriding a table's column `harm`.
      normal_labels: The labels that mean no finding, overriding a table's column `normal` or the
        JSON key "normal_labels". By default they are inferred from their names.

    Returns:
      The tree, as static arrays.

    Example:
      >>> sevjax.load_hierarchy("chexpert", ["Edema", "Pneumonia", "Fracture"]).lca.tolist()
      [[0.0, 1.0, 2.0], [1.0, 0.0, 2.0], [2.0, 2.0, 0.0]]
    """
    return override_normal_labels(
        override_harms(_build_hierarchy(source, labels), harm), normal_labels
    )


def _build_hierarchy(source: HierarchySource, labels: Sequence[str] | None) -> Hierarchy:
    if isinstance(source, Hierarchy) and (labels is None or tuple(labels) == source.labels):
        return source
    edges = read_edges(source)
    with _prefix_errors(source):
        if labels is None:
            if edges is None:
                raise InputError("this tree is built from `labels` (--labels), so pass them.")
            parents = {parent for _, parent in edges}
            labels = [name for name, _ in edges if name not in parents]
        labels = list(map(str, labels))
        labels_by_key = {normalize_label(label): label for label in labels}
        for label in labels:
            if (duplicate := labels_by_key[normalize_label(label)]) != label:
                raise InputError(f"{label!r} and {duplicate!r} are one label. Keep one of them.")
        if edges is None:
            if _normalize_source_name(source) != ICD10:
                return Hierarchy.flat(labels)
            edges = build_icd10_edges(labels)
        edges = rename_path_nodes(edges, labels)
        names = {name: labels_by_key.get(normalize_label(name), name) for name, _ in edges}
        names.setdefault("", "")
        tree = Hierarchy(labels, [(names[name], names[parent]) for name, parent in edges])
        harms, normal_labels = _read_node_attributes(source)
        return override_normal_labels(override_harms(tree, harms), normal_labels)


def read_edges(source: HierarchySource) -> Sequence[Edge] | None:
    """Returns all edges of `source` in file order, or None if the tree is built from labels."""
    if isinstance(source, Hierarchy):
        return source.edges
    if _normalize_source_name(source) in (FLAT, ICD10):
        return None
    if not isinstance(source, str | os.PathLike):
        with _prefix_errors(source):
            return _resolve_edges(_parse_nested(source))
    path = BUNDLED_TREES.get(_normalize_source_name(source)) or Path(source).expanduser()
    if not split_sheet_path(path)[0].is_file():
        names = [*BUNDLED_TREES, ICD10, FLAT]
        raise InputError(
            f"The hierarchy {str(source)!r} is neither a file nor one of {', '.join(names)}."
            f"{suggest_closest_match(str(source), names)}"
        )
    with _prefix_errors(source):
        is_json = path.suffix.lower() == ".json"
        records = _parse_json(path) if is_json else _parse_table(read_tree_table(path))
        return _resolve_edges(records)


def _read_node_attributes(source: HierarchySource) -> tuple[dict[str, float], Sequence[str] | None]:
    """Returns the harms and the normal labels that a table, a list of records or JSON specifies."""
    if isinstance(source, Hierarchy):
        return dict(source.harms), source.normal_labels
    if _normalize_source_name(source) in (*BUNDLED_TREES, FLAT, ICD10):
        return {}, None
    content: Any = source
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        is_json = path.suffix.lower() == ".json"
        content = json.loads(path.read_bytes()) if is_json else read_tree_table(path)
    if isinstance(content, Mapping):
        harms = dict(content.get("harms", {})) if "edges" in content else {}
        return harms, content.get(_NORMAL_LABELS_KEY)
    if isinstance(content, list) and all(isinstance(record, Mapping) for record in content):
        content = pd.DataFrame(content)
    if not isinstance(content, pd.DataFrame):
        return {}, None
    return _read_table_harms(content), _read_table_normal_labels(content)


def _drop_normal_column(frame: pd.DataFrame) -> pd.DataFrame:
    column = find_column(frame, *_NORMAL_COLUMNS)
    return frame.drop(columns=column) if column else frame


def _parse_table(frame: pd.DataFrame) -> list[EdgeRecord]:
    return parse_table_edges(_drop_normal_column(frame))


def _list_row_nodes(frame: pd.DataFrame) -> list[str]:
    return list_row_nodes(_drop_normal_column(frame).astype("str").fillna(""))


def _read_table_normal_labels(frame: pd.DataFrame) -> list[str] | None:
    """Returns the deepest node of each row that is true in the column `normal`, if it is used."""
    if (column := find_column(frame, *_NORMAL_COLUMNS)) is None:
        return None
    values = frame[column].astype("str").fillna("").map(normalize_name)
    for row in np.flatnonzero(~values.isin((*_TRUE_VALUES, *_FALSE_VALUES)))[:1].tolist():
        location = format_location(frame, row, column)
        raise InputError(f"{location}: write 1 if the node means no finding, and otherwise 0.")
    names = itertools.compress(_list_row_nodes(frame), values.isin(_TRUE_VALUES))
    return list(names) if (values != "").any() else None


def _read_table_harms(frame: pd.DataFrame) -> dict[str, float]:
    """Returns the column `harm`, keyed by the deepest node of each row. Blanks default to 1."""
    if (column := find_column(frame, "harm", "harms")) is None:
        return {}
    names, harms = _list_row_nodes(frame), dict[str, float]()
    values = parse_numeric_columns(frame, [column])[:, 0]
    for row in np.flatnonzero(~np.isnan(values)).tolist():
        if harms.setdefault(name := names[row], values[row]) != values[row]:
            location = format_location(frame, row, column)
            raise InputError(f"{location}: {name!r} has two harms. Keep one.")
    return harms


def _normalize_source_name(source: HierarchySource) -> str:
    if source is not None and not isinstance(source, str):
        return ""
    normalized = normalize_name(source or FLAT)
    bundled_names = {normalize_name(name): name for name in BUNDLED_TREES}
    return bundled_names.get(normalized, normalized.replace("-", ""))


@contextlib.contextmanager
def _prefix_errors(source: HierarchySource) -> Iterator[None]:
    name = str(source) if isinstance(source, str | os.PathLike) and source else "The hierarchy"
    try:
        yield
    except InputError as error:
        if str(error).startswith(str(Path(name))):
            raise
        raise InputError(f"{name}: {error}") from None


def _parse_json(path: Path) -> list[EdgeRecord]:
    validate_size(path, path.stat().st_size)
    try:
        content = json.loads(path.read_bytes(), object_pairs_hook=_JsonObject, parse_float=str)
    except (ValueError, RecursionError) as error:
        raise InputError(f"it is not valid JSON: {error}.") from None
    return _parse_nested(content)


def _get_items(content: Any) -> list[tuple[Any, Any]] | None:
    if isinstance(content, Mapping):
        return list(content.items())
    return list(content) if isinstance(content, _JsonObject) else None


def _parse_name(value: Any) -> str:
    if isinstance(value, list | tuple | Mapping | set | bool):
        raise InputError(f"expected a node name, but found {str(value)[:60]}.")
    return "" if value is None else str(value).strip()


def _parse_nested(content: Any) -> list[EdgeRecord]:
    if isinstance(content, pd.DataFrame):
        return _parse_table(content.astype("str").fillna("").rename(columns=str))
    items = _get_items(content)
    if items is None:
        if not isinstance(content, list | tuple):
            raise InputError("expected {child: parent}, {parent: [children]} or ICD-10 codes.")
        if all(isinstance(item, str) for item in content):
            return parse_code_edges(content)
        return [_parse_record(item) for item in content]
    if _NORMAL_LABELS_KEY in dict(items):
        return _parse_nested(_JsonObject(item for item in items if item[0] != _NORMAL_LABELS_KEY))
    saved = dict(items)
    has_saved_keys = saved.keys() - {"harms"} == {"format", "labels", "edges"}
    if has_saved_keys and isinstance(saved["edges"], list):
        return _parse_nested(saved["edges"])
    if not any(isinstance(value, list | tuple | set | Mapping) for _, value in items):
        return [EdgeRecord(_parse_name(name), _parse_name(parent)) for name, parent in items]
    return list(_parse_subtree("", content, 0))


def _parse_record(item: Any) -> EdgeRecord:
    items = _get_items(item)
    if items is None and isinstance(item, list | tuple) and len(item) == 2:
        return EdgeRecord(_parse_name(item[0]), _parse_name(item[1]))
    fields = {normalize_name(key): value for key, value in items or []}
    names = [fields[key] for key in CHILD_COLUMNS if key in fields]
    if not names or fields.keys() & {"children", "parentid", "parents"}:
        raise InputError(f'{str(item)[:60]} is not of the form {{"label": ..., "parent": ...}}.')
    return EdgeRecord(_parse_name(names[0]), _parse_name(fields.get("parent")))


def _parse_subtree(parent: str, children: Any, depth: int) -> Iterator[EdgeRecord]:
    if depth > 2 * MAX_DEPTH:
        raise InputError(f"the tree is too deep; the limit is {MAX_DEPTH}.")
    items = _get_items(children)
    if items is None and isinstance(children, list | tuple | set):
        for child in sorted(children, key=str) if isinstance(children, set) else children:
            yield from _parse_subtree(parent, child, depth + 1)
    elif items is None:
        yield EdgeRecord(_parse_name(children), parent)
    for name, subtree in items or []:
        if subtree and not isinstance(subtree, list | tuple | set | Mapping):
            raise InputError(
                f"{name!r}: {subtree!r} could name a parent or a child. Put children in a list."
            )
        # A top-level key may list the children of a node whose own parent is given elsewhere.
        yield EdgeRecord(_parse_name(name), parent, location="" if parent else ANY_PARENT)
        yield from _parse_subtree(_parse_name(name), subtree or [], depth + 1)


def _build_conflict_error(nodes: list[list[EdgeRecord]]) -> InputError:
    """Returns one error for all nodes with several parents, given the records of each node."""
    lines = [
        f"{records[0].name!r} has {'two' if len(records) == 2 else len(records)} parents: "
        + " and ".join(f"{edge.parent or 'the root'!r}{edge.location}" for edge in records[:10])
        for records in nodes[:_MAX_LISTED_NODES]
    ]
    if len(nodes) == 1:
        return InputError(f"{lines[0]}. A tree allows one; remove the other.")
    summary = f"{len(nodes):,} nodes have several parents. A tree allows one; remove the others."
    return InputError("\n  ".join([summary, *lines]))


def _resolve_edges(records: list[EdgeRecord]) -> list[Edge]:
    """Returns one edge per node, in one spelling. A parent without a record is a top node."""
    validate_node_count(len({record.name for record in records}))
    by_node: dict[str, EdgeRecord] = {}
    conflicts: dict[str, dict[str, EdgeRecord]] = {}
    for record in records:
        key, parent_key = normalize_label(record.name), normalize_label(record.parent)
        if not key:
            raise InputError(f"a node{record.location} has no name. Name it or remove it.")
        previous = by_node.setdefault(key, record)
        if previous.location == ANY_PARENT:
            by_node[key] = record
        elif record.location != ANY_PARENT and normalize_label(previous.parent) != parent_key:
            conflicts.setdefault(key, {normalize_label(previous.parent): previous})
            conflicts[key].setdefault(parent_key, record)
    if conflicts:
        raise _build_conflict_error([list(edges.values()) for edges in conflicts.values()])
    if not by_node:
        raise InputError("the tree has no nodes.")
    names = dict.fromkeys(NO_PARENT_KEYS, "") | {key: edge.name for key, edge in by_node.items()}
    implicit_parents = collections.defaultdict(list)
    for record in by_node.values():
        if normalize_label(record.parent) not in names:
            implicit_parents[normalize_label(record.parent)].append(record)
    # If top nodes have their own records, an implicit parent that resembles a node is a typo.
    if implicit_parents and any(not record.parent for record in records):
        parent_keys = {normalize_label(record.parent) for record in records}
        groups = [key for key, record in by_node.items() if key in parent_keys or not record.parent]
        for key, (record, *_) in implicit_parents.items():
            for similar in difflib.get_close_matches(key, groups, n=1, cutoff=0.85):
                raise InputError(
                    f"the parent {record.parent!r}{record.location} has no row. Did you mean "
                    f"{names[similar]!r}? If not, give it a row with an empty parent."
                )
    names |= {key: children[0].parent for key, children in implicit_parents.items()}
    edges = [(record.name, names[normalize_label(record.parent)]) for record in by_node.values()]
    return [(names[key], "") for key in implicit_parents] + edges
