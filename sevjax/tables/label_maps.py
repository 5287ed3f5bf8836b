"""Reads a label map, which maps an external dataset's labels to nodes of the model's hierarchy."""

import os
from collections.abc import Mapping, Sequence

from sevjax.core.hierarchy import Hierarchy
from sevjax.errors import InputError, suggest_closest_match
from sevjax.files.names import is_finding, normalize_class_value
from sevjax.tables.io import format_location, read_table, require_column

LabelMapSource = Mapping[str, str] | str | os.PathLike[str] | None
# The location, external label and model label of each entry, by the external label's key.
type _Entries = dict[str, tuple[str, str, str]]

NO_FINDING_TARGET, UNKNOWN_TARGET = "no finding", "unknown"
_MAX_LISTED_NAMES = 30


def read_label_map(
    source: LabelMapSource, external_labels: Sequence[str], tree: Hierarchy, multi_label: bool
) -> tuple[dict[str, str], list[str]]:
    """Maps each of `external_labels` to `tree`. A label that is a node of `tree` needs no entry.

    Args:
      source: A table with the columns `theirs` and `ours`, an equivalent dict, or None.
      external_labels: The labels of the external dataset.
      tree: The model's hierarchy.
      multi_label: Whether the model may predict several labels, or none.

    Returns:
      For each external label, a node of `tree`, `NO_FINDING_TARGET` or `UNKNOWN_TARGET`; and
      notes on unused entries.

    Example:
      >>> import sevjax
      >>> tree = sevjax.load_hierarchy("chestxray14", ["Mass", "Nodule"])
      >>> read_label_map({"tumour": "lung lesion"}, ["MASS", "Normal", "tumour"], tree, True)[0]
      {'MASS': 'Mass', 'Normal': 'no finding', 'tumour': 'Lung Lesion'}
    """
    node_names = *tree.nodes[len(tree.labels) :], *tree.labels
    nodes = {normalize_class_value(name): name for name in node_names}
    entries = _read_entries(source)
    # A single-label model's normal class may have any name, such as `healthy`.
    can_predict_normal = multi_label or not all(map(is_finding, tree.labels))
    mapping, unmapped = {}, []
    for label in external_labels:
        if entry := entries.get(normalize_class_value(label)):
            mapping[label] = _resolve_node(*entry, nodes)
        elif normalize_class_value(label) in nodes:
            mapping[label] = nodes[normalize_class_value(label)]
        elif can_predict_normal and not is_finding(label):
            mapping[label] = NO_FINDING_TARGET
        else:
            unmapped.append(label)
    notes = _report_unused_entries(entries, external_labels)
    if unmapped:
        raise InputError(
            f"The data has labels that the run lacks: {_format_names(unmapped)}."
            f"{suggest_closest_match(unmapped[0], nodes.values())} Add a row for each to "
            f"`label_map` (--label-map), with the columns theirs,ours. {_format_choices(nodes)}"
        )
    if set(mapping.values()) == {UNKNOWN_TARGET}:
        raise InputError(f"The label map leaves nothing to score. {_format_choices(nodes)}")
    return mapping, notes


def _read_entries(source: LabelMapSource) -> _Entries:
    if source is None or isinstance(source, Mapping):
        rows = [("label_map", str(key), str(value or "")) for key, value in (source or {}).items()]
    else:
        frame, fix = read_table(source), " A label map starts with the line theirs,ours."
        columns = [frame[require_column(frame, name, hint=fix)] for name in ("theirs", "ours")]
        locations = [format_location(frame, row) for row in range(len(frame))]
        rows = list(zip(locations, columns[0], columns[1], strict=True))
    entries: _Entries = {}
    for location, label, target in rows:
        if not label:
            raise InputError(f"{location}: 'theirs' is blank. Fill it in, or delete the row.")
        previous = entries.setdefault(normalize_class_value(label), (location, label, target))[2]
        if normalize_class_value(previous) != normalize_class_value(target):
            raise InputError(
                f"{location} maps {label!r} to {target!r}, and an earlier row to {previous!r}. If "
                "it may be either, map it once, to their common ancestor in the tree."
            )
    return entries


def _resolve_node(location: str, label: str, target: str, nodes: Mapping[str, str]) -> str:
    if normalize_class_value(target) in nodes:
        return nodes[normalize_class_value(target)]
    if not is_finding(target or label):
        return NO_FINDING_TARGET
    if normalize_class_value(target) == UNKNOWN_TARGET:
        return UNKNOWN_TARGET
    problem = f"to {target!r}, which the run's tree lacks" if target else "to a blank"
    hint = suggest_closest_match(target, nodes.values())
    raise InputError(f"{location} maps {label!r} {problem}.{hint} {_format_choices(nodes)}")


def _report_unused_entries(entries: _Entries, external_labels: Sequence[str]) -> list[str]:
    """Returns a note on unused entries. One map may serve several datasets, so only typos raise."""
    keys, unused = set(map(normalize_class_value, external_labels)), []
    unlisted = [label for label in external_labels if normalize_class_value(label) not in entries]
    for key, (location, label, _) in entries.items():
        if key in keys or not is_finding(label):
            continue
        if hint := suggest_closest_match(label, unlisted):
            raise InputError(f"{location}: the data has no label {label!r}.{hint} Correct the row.")
        unused.append(label)
    return [f"The label map names what the data lacks: {_format_names(unused)}."] if unused else []


def _format_choices(nodes: Mapping[str, str]) -> str:
    return (
        f"Under 'ours' write '{NO_FINDING_TARGET}', '{UNKNOWN_TARGET}' for a label that the run "
        f"cannot predict, or one of {_format_names(list(nodes.values()))}."
    )


def _format_names(names: Sequence[str]) -> str:
    excess = len(names) - _MAX_LISTED_NAMES
    return ", ".join(names[:_MAX_LISTED_NAMES]) + (f" and {excess:,} more" if excess > 0 else "")
