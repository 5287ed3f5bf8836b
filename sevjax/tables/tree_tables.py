"""Parses ICD-10 codes and tree tables: `label,parent`, pairs, or one column per level."""

import functools
import itertools
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from sevjax.core.hierarchy import MAX_DEPTH, Edge, validate_node_count
from sevjax.errors import InputError
from sevjax.files.names import ICD10_CODE_PATTERN, normalize_label, normalize_name
from sevjax.tables.io import UNNAMED_PREFIX, find_column, read_table, require_column
from sevjax.tables.tree_paths import find_path_separator, name_path_nodes, split_path

CHILD_COLUMNS = ("label", "code", "child", "node", "name", "class", "finding", "id")
NO_PARENT_KEYS = ("", "na", "n/a", "nan", "null", "none", "-")
# The location of a record that names a node without specifying its parent.
ANY_PARENT = " at the top"
_PARENT_COLUMNS = ("parent", "parent label", "parent code", "parent name", "parent id")
_CODE_COLUMNS = ("code", "codes", "icd10", "icd-10", "icd10 code", "icd code")
_LEVEL = re.compile(
    r"(super|sub|top|mid|main|major|minor|coarse|fine|diagnostic|scp|parent|child|level|lvl|tier"
    r"|class(es)?|group|category|label|code|name|node|leaf|chapter|block|family|type|finding"
    r"|diagnosis|disease|condition|statement|system|organ|from|to|source|target|s|[\d.-])+|l\d"
)
_NON_LEVEL = re.compile(r".*(descr|definition|comment|remark).*|notes?|harms?|id|index")
# Beside two level columns, these are attributes of a node.
_ATTRIBUTE = re.compile(
    r".*(snomed|radlex|umls|synonym|abbrev|urgen|priorit|prevalen|frequen|review|colou?r).*|counts?"
)
_PATH = re.compile(r"(full|label|node|class|category)?paths?|taxonomy|hierarchy|tree|lineage")
_HEADER = re.compile("|".join(regex.pattern for regex in (_LEVEL, _NON_LEVEL, _ATTRIBUTE, _PATH)))
_CHAPTER_COUNT = 22
_PTBXL_LEVELS = ("diagnostic_class", "diagnostic_subclass")


def build_icd10_edges(codes: Sequence[str]) -> list[Edge]:
    """Returns the tree over `codes`, whose dots are optional. A listed prefix is an ancestor.

    Chapters and blocks follow ICD-10-CM. A category that exists only in the WHO edition goes under
    the block whose range contains it, or else directly under its chapter.
    """
    codes_by_key = {}
    for code in codes:
        match = ICD10_CODE_PATTERN.fullmatch(normalize_name(code))
        if not match:
            raise InputError(f"{code!r} is not an ICD-10 code, such as J18.9 or J189.")
        codes_by_key[normalize_label(code).upper()] = f"{match[1]}.{match[2]}".upper().rstrip(".")
    parents: dict[str, str] = {}
    for key, code in codes_by_key.items():
        prefixes = [codes_by_key.get(key[:end]) for end in range(4, len(key))]
        path = dict.fromkeys([*_find_ancestors(key[:3]), key[:3], *filter(None, prefixes), code])
        parents.update(zip(path, ["", *path], strict=False))
    return list(parents.items())


@functools.cache
def _find_ancestors(category: str) -> tuple[str, ...]:
    groups = _load_category_groups()
    containing = [path for path, members in groups.items() if category in members]
    spanning = [path for path, members in groups.items() if members[0] <= category <= members[-1]]
    same_letter = [path[:1] for path, members in groups.items() if members[0][0] == category[0]]
    return max(containing or spanning, key=len, default=same_letter[-1])


@functools.cache
def _load_category_groups() -> dict[tuple[str, ...], list[str]]:
    """Returns the ordered categories of each (chapter,) and each (chapter, block)."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        import simple_icd_10_cm as icd  # It parses the whole classification, which takes seconds.

    groups: dict[tuple[str, ...], list[str]] = {}
    for number in map(str, range(1, _CHAPTER_COUNT + 1)):
        chapter = icd.get_description(number).rpartition("(")[2].rstrip(")")
        for block in icd.get_children(number):
            if categories := icd.get_children(block, prioritize_blocks=True):
                groups[chapter, block if "-" in block else f"{block}-{block}"] = categories
                groups.setdefault((chapter,), []).extend(categories)
    return groups


class EdgeRecord(NamedTuple):
    """An edge from `name` to `parent`, and its `location` in the input, for messages."""

    name: str
    parent: str = ""
    location: str = ""


def read_tree_table(path: Path) -> pd.DataFrame:
    """Reads the table at `path`. If it has no header, its columns are unnamed."""
    frame = read_table(path, has_header=False)
    for values in frame.head(10).to_numpy().tolist():
        if len(values) == 1 and values[0][:1] != "#" and find_path_separator(values):
            break
        words = [normalize_name(value) for value in values if value]
        known = [word for word in words if _HEADER.fullmatch(word) and not word[0].isdigit()]
        is_header = 2 * len(known) >= len(words) >= min(2, len(values))
        is_header = is_header and _is_isolated(frame, values)
        if is_header or set(words) & set(map(normalize_name, (*_PARENT_COLUMNS, *_CODE_COLUMNS))):
            return read_table(path)
    frame = frame[~frame.iloc[:, 0].str.match("#|sep=")]
    # An unrecognized header would be read as a branch, and a single top node would not be the root.
    leading = frame.head(5).to_numpy().tolist()
    isolated = list(itertools.takewhile(lambda values: _is_isolated(frame, values), leading))
    if len(frame.columns) > 1 and 0 < len(isolated) < len(frame) - 1:
        records = parse_table_edges(frame.iloc[len(isolated) :])
        children = {record.name for record in records if record.parent}
        if len({record.parent or record.name for record in records} - children) == 1:
            raise InputError(
                f"line {frame.index[0]} may be a header or a separate branch. Add a recognized "
                "header, such as label,parent or level1,level2."
            )
    return frame


def _is_isolated(frame: pd.DataFrame, values: list[str]) -> bool:
    """Returns whether only one distinct row of `frame` contains any of `values`."""
    matching = frame[frame.isin(list(filter(None, values))).any(axis=1)]
    return len(matching.drop_duplicates()) == 1


def parse_table_edges(frame: pd.DataFrame) -> list[EdgeRecord]:
    """Returns the edges that a table of text defines."""
    if _has_parent_column(frame):
        return _parse_parent_column(frame)
    levels = _find_level_columns(frame)
    if paths := _read_path_column(frame, levels):
        return list(_list_path_edges(paths, _format_locations(frame)))
    if codes := _find_code_column(frame, levels):
        return parse_code_edges(list(filter(None, frame[codes])))
    return list(_parse_paths(frame[_order_levels(frame, levels)]))


def list_row_nodes(frame: pd.DataFrame) -> list[str]:
    """Returns the deepest node that each row of a tree table names."""
    if _has_parent_column(frame):
        return frame[_find_child_column(frame)].tolist()
    levels = _find_level_columns(frame)
    if not (paths := _read_path_column(frame, levels)):
        if column := levels[0] if len(levels) == 1 else _find_code_column(frame, levels):
            return frame[column].tolist()
        paths = list(map(_parse_path, frame[_order_levels(frame, levels)].to_numpy().tolist()))
    return [path[-1] if path else "" for path in paths]


def _read_path_column(frame: pd.DataFrame, levels: list[str]) -> list[list[str]]:
    """Returns each row's nodes from the root down, or [] if no column holds paths."""
    named = [name for name in levels if _PATH.fullmatch(normalize_name(name))]
    columns = levels if len(levels) == 1 else named
    if len(columns) != 1 or not (separator := find_path_separator(frame[columns[0]].tolist())):
        return []
    paths = [split_path(text, separator) for text in frame[columns[0]].tolist()]
    # Beside a column of labels, a path may end at the label or at its parent.
    if label_column := find_column(frame[levels].drop(columns=columns), *CHILD_COLUMNS):
        pairs = zip(paths, frame[label_column].tolist(), strict=True)
        paths = [tuple(_parse_path([*path, label])) for path, label in pairs]
    return name_path_nodes(paths, separator)


def _has_parent_column(frame: pd.DataFrame) -> bool:
    return bool(find_column(frame, *_PARENT_COLUMNS)) and not find_column(frame, "grandparent")


def _find_level_columns(frame: pd.DataFrame) -> list[str]:
    # PTB-XL's scp_statements.csv also has several unrelated classifications.
    if {*_PTBXL_LEVELS, "description"} <= set(frame.columns):
        return list(dict.fromkeys([*_PTBXL_LEVELS, frame.columns[0]]))
    levels = [
        name
        for name in frame
        if not _NON_LEVEL.fullmatch(normalize_name(name))
        and not frame[name].str.fullmatch(r"|[01](\.0)?").all()
        and frame[name].tolist() != list(map(str, range(len(frame))))
    ]
    attributes = [name for name in levels if _ATTRIBUTE.fullmatch(normalize_name(name))]
    return [name for name in levels if name not in attributes or len(levels) - len(attributes) < 2]


def _find_code_column(frame: pd.DataFrame, levels: list[str]) -> str | None:
    """Returns the column of ICD-10 codes, if the codes alone define the tree."""
    codes = find_column(frame, *_CODE_COLUMNS) or (levels[0] if len(levels) == 1 else None)
    if not codes:
        return None
    matches = (ICD10_CODE_PATTERN.fullmatch(normalize_name(code)) for code in frame[codes] if code)
    if len(levels) != 1 and not all(matches):
        return None
    others = [name for name in levels if name != codes and _LEVEL.fullmatch(normalize_name(name))]
    return None if any(frame[name].duplicated().any() for name in others) else codes


def parse_code_edges(codes: Sequence[str]) -> list[EdgeRecord]:
    """Returns the edges that a list of ICD-10 codes, or of paths, defines."""
    if find_path_separator(codes):
        return parse_table_edges(pd.DataFrame({"path": codes}))
    return [EdgeRecord(name, parent) for name, parent in build_icd10_edges(codes)]


def _format_locations(frame: pd.DataFrame) -> list[str]:
    return [f" on {frame.index.name or 'row'} {index}" for index in frame.index.tolist()]


def _find_child_column(frame: pd.DataFrame) -> str:
    parents = find_column(frame, *_PARENT_COLUMNS)
    others = [name for name in frame if not _NON_LEVEL.fullmatch(normalize_name(name))]
    others = [name for name in others if name != parents]
    return others[0] if len(others) == 1 else require_column(frame, *CHILD_COLUMNS)


def _parse_parent_column(frame: pd.DataFrame) -> list[EdgeRecord]:
    parents = frame[require_column(frame, *_PARENT_COLUMNS)]
    names = frame[_find_child_column(frame)]
    validate_node_count(names.nunique())
    # A parent may be a numeric id from another column, which pandas saves as 3.0.
    parent_ids = parents.str.replace(r"^(\d+)\.0$", r"\1", regex=True)
    node_names = set(names.tolist()) - {""}
    for key in filter(None, (find_column(frame, name) for name in CHILD_COLUMNS)):
        if node_names.isdisjoint(parents.tolist()):
            names_by_id = dict(zip(frame[key].tolist(), names.tolist(), strict=True)) | {"": ""}
            parents = parent_ids.map(names_by_id).fillna(parents)
    records = map(EdgeRecord, names.tolist(), parents.tolist(), _format_locations(frame))
    return [
        EdgeRecord(edge.name, location=ANY_PARENT) if "" != edge.name == edge.parent else edge
        for edge in records
    ]


def _order_levels(frame: pd.DataFrame, columns: list[str]) -> list[str]:
    """Returns `columns` from the root down, in the order that best forms a tree."""
    if not 2 <= len(columns) <= MAX_DEPTH:
        raise InputError(f"expected two columns label,parent, or one per level up to {MAX_DEPTH}.")
    frame = frame[columns]
    validate_node_count(max(frame[name].nunique() for name in frame))
    by_size = sorted(columns, key=lambda name: frame[name].nunique())
    # Where every order gives a tree, pairs are label,parent and levels run from the top down.
    first = normalize_name(columns[0].removeprefix(f"{UNNAMED_PREFIX}0"))
    is_upward = len(columns) == 2 and not re.search(r"super|top|coarse|group|[01]$", first)
    orders = [columns[::-1], columns] if is_upward else [columns, columns[::-1]]
    orders += [by_size] * (by_size not in orders)
    conflicts = [_count_extra_parents(list(_parse_paths(frame[order]))) for order in orders]
    best = conflicts.index(min(conflicts))
    _validate_level_columns(frame, is_tree_in_file_order=not min(conflicts[:2]))
    complete = frame[(frame != "").all(axis=1)].drop_duplicates()
    for upper, lower in itertools.pairwise(orders[best]):
        pairs = complete[complete[upper] != complete[lower]][[upper, lower]].drop_duplicates()
        is_one_to_one = len(pairs) == pairs[upper].nunique() == pairs[lower].nunique()
        if is_one_to_one and len(pairs) == frame[lower].nunique() > 3:
            raise InputError(
                f"the columns {upper!r} and {lower!r} match one to one, like two names for one "
                "level. Keep one of them, or give the tree as label,parent."
            )
    return orders[best]


def _validate_level_columns(frame: pd.DataFrame, is_tree_in_file_order: bool) -> None:
    """Raises `InputError` if a column with an unknown name is numeric or breaks the tree."""
    others = [name for name in frame if not _LEVEL.fullmatch(normalize_name(name))]
    numeric = [name for name in frame if frame[name].str.fullmatch(r"[\d.,]*").all()]
    ambiguous = [name for name in numeric if name in others and frame.shape[1] - len(numeric) > 1]
    if not is_tree_in_file_order and len(frame.columns) - len(others) > 1:
        ambiguous += [name for name in others if not name.startswith(UNNAMED_PREFIX)]
    if ambiguous:
        raise InputError(
            f"the column {ambiguous[0]!r} may not be a level of the tree. Remove it, or use "
            "column names such as level1,level2,level3 and, for harms, harm."
        )


def _parse_path(values: list[str]) -> list[str]:
    """Returns a row's nodes from the root down. A name repeated to the end is one node."""
    names = [value for value in values if normalize_label(value) not in NO_PARENT_KEYS]
    while len(names) > 1 and normalize_label(names[-1]) == normalize_label(names[-2]):
        names.pop()
    # A repeated name with descendants is a separate node, like PTB-XL's subclass STTC of STTC.
    keys = list(map(normalize_label, names))
    return [
        f"{name} (level {index + 1})" if index and keys[index] == keys[index - 1] else name
        for index, name in enumerate(names)
    ]


def _parse_paths(frame: pd.DataFrame) -> Iterator[EdgeRecord]:
    return _list_path_edges(map(_parse_path, frame.to_numpy().tolist()), _format_locations(frame))


def _list_path_edges(paths: Iterable[list[str]], locations: list[str]) -> Iterator[EdgeRecord]:
    for path, location in zip(paths, locations, strict=True):
        if len(path) == 1:
            yield EdgeRecord(path[0], location=ANY_PARENT)
        for parent, name in itertools.pairwise(path):
            yield EdgeRecord(name, parent, location=location)


def _count_extra_parents(records: list[EdgeRecord]) -> int:
    records = [record for record in records if record.parent]
    edges = {(normalize_label(name), normalize_label(parent)) for name, parent, _ in records}
    return len(edges) - len({name for name, _ in edges})
