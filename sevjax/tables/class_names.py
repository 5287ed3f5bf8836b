"""Infers and indexes the names in a class column, and detects misspelled labels."""

import difflib
import re
import shlex
import unicodedata
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import pandas as pd

from sevjax.core.hierarchy import Edge
from sevjax.errors import InputError, suggest_closest_match
from sevjax.files.names import (
    is_finding,
    natural_sort_key,
    normalize_class_value,
    normalize_name,
    strip_zero_fraction,
)
from sevjax.tables.aliases import LIST_COLUMNS, matches_alias
from sevjax.tables.label_values import LabelNameColumn, build_label_indices, is_unknown
from sevjax.tables.table import Table

_NEGATIVES = ("0", "false", "no", "n", "negative", "neg", "absent", "benign", "healthy", "control")
_NEGATION = re.compile(r"(?i)(no|not|non|without)[\s_-]+\S|non[a-z]{4}")
_MAX_ABBREVIATION_LENGTH = 4
# Values such as `unreadable` and `#REF!`, which may mean that a row's labels are unknown.
_UNLABELED_PATTERN = re.compile(
    r"(?i)[\W_]*|#\w+.*[!?0]|unk(nown)?|un(certain|sure|clear|decided|read|reviewed)|missing|tbd"
    r"|(un|not.?|non.?)(label+ed|readable|grade?able|annotated|assessed|read|known|diagnostic)"
    r"|indeterminate|equivocal|pending|excluded?|skip(ped)?|error"
)

_MAX_EXCLUDED_NAMES = 2000
MAX_LABELS = 10_000


class FuzzyLabelMatcher:
    """Finds the label that a name contains, is part of, abbreviates or misspells."""

    def __init__(self, labels: Sequence[str]) -> None:
        self._labels = {normalize_class_value(name): name for name in filter(is_finding, labels)}
        self._words = {key: _split_words(label) for key, label in self._labels.items()}

    def find_concatenated(self, name: str) -> list[str]:
        """Returns the labels that `name` contains, if there are several."""
        name_key, words = normalize_class_value(name), _split_words(name)
        keys = [key for key in self._labels if key in name_key and self._words[key] <= words]
        maximal = [key for key in keys if not any(key != other and key in other for other in keys)]
        return [self._labels[key] for key in maximal] if len(maximal) > 1 else []

    def find_abbreviated(self, name: str) -> str | None:
        """Returns the label of which `name` is a subsequence, as `PTX` is of `Pneumothorax`."""
        name_key = normalize_class_value(name).removesuffix(".")
        if not (name_key.isalpha() and 2 <= len(name_key) <= _MAX_ABBREVIATION_LENGTH):
            return None
        subsequence = re.compile(".*".join(name_key))
        long_keys = (key for key in self._labels if len(key) > 2 * len(name_key))
        return next((self._labels[key] for key in long_keys if subsequence.match(key[:40])), None)

    def find_similar(self, name: str) -> str | None:
        """Returns the label that `name` misspells or overlaps, like `Effusion`, `Pleural Effusion`.

        Different digits never count as a misspelling, because they distinguish codes.
        """
        name_key, words = normalize_class_value(name), _split_words(name)
        candidates = [key for key in self._labels if _find_digits(key) == _find_digits(name_key)]
        if matches := difflib.get_close_matches(name_key, candidates, n=1, cutoff=0.8):
            return self._labels[matches[0]]
        for key, label_words in self._words.items():
            shorter, longer = sorted((name_key, key), key=len)
            is_substring = len(shorter) > 3 and shorter in longer and not _find_digits(shorter)
            is_subset = words and label_words and (words <= label_words or label_words <= words)
            if is_substring or is_subset:
                return self._labels[key]
        return None


def is_negative_class(name: str) -> bool:
    """Returns whether `name`, such as `benign`, denotes the negative class of a binary task."""
    is_negated = bool(_NEGATION.match(name))
    return is_negated or normalize_class_value(name) in _NEGATIVES or not is_finding(name)


def _split_words(name: str) -> set[str]:
    return set(re.findall(r"[^\W_]+(?:\.\d+)?", name.casefold()))


def _find_digits(key: str) -> list[str]:
    return re.findall(r"\d+", key)


def infer_class_names(table: Table, column: str) -> tuple[tuple[str, ...], bool]:
    """Returns the labels in `column` in natural order, and whether its values are lists."""
    values = LabelNameColumn.from_column(table.frame, column)
    names = list(map(strip_zero_fraction, values.count_labels()))
    keys = set(map(normalize_class_value, names))

    def is_concatenation(name: str) -> bool:
        comma_keys = map(normalize_class_value, name.split(","))
        if "," in strip_zero_fraction(name) and not keys.isdisjoint(comma_keys):
            return True
        splits = (re.split(separator, name) for separator in (r"[^\w\s.-]+| and ", r"\s+"))
        part_keys = (list(map(normalize_class_value, parts)) for parts in splits)
        return any(len(parts) > 1 and keys.issuperset(parts) for parts in part_keys)

    # In a bracketed list, the quotes delimit each name unambiguously.
    values.reject_values(
        lambda text, row_names: (
            not text.startswith(("[", "{")) and any(map(is_concatenation, row_names))
        ),
        "may be one label or several. Join several with |, as in Mass|Nodule; if it is one, give "
        "it a name that does not consist of other labels.",
    )
    if names and (values.has_lists or (matches_alias(column, LIST_COLUMNS) and "" in values.texts)):
        no_label_keys = "nofinding", "none", ""
        names = [name for name in names if normalize_class_value(name) not in no_label_keys]
        return collect_labels(names, table.source), True
    names = [strip_zero_fraction(row_names[0]) for row_names in values.names if row_names]
    if set(names) != {"1", "-1"}:
        names = [name for name in names if not is_uncertain_name(name)]
    if not names:
        raise InputError(f"{table.source}, column {column!r} names no class.")
    return collect_labels(names, table.source), False


def is_uncertain_name(name: str) -> bool:
    return is_unknown(name) or name.endswith("?")


def index_class_names(
    table: Table, column: str, labels: Sequence[str]
) -> tuple[LabelNameColumn, Mapping[str, int]]:
    """Parses `column`, and maps each name's key to its index in `labels`.

    In a numeric array, integers may be label indices instead of names.
    """
    label_indices = build_label_indices(labels)
    values = LabelNameColumn.from_column(table.frame, column, label_indices)
    if table.is_text_file or not pd.api.types.is_numeric_dtype(table.frame[column]):
        return values, label_indices
    keys = set(map(normalize_class_value, values.count_labels()))
    positions = {str(index): index for index in range(len(labels))}
    if not keys <= label_indices.keys():
        return values, positions
    if keys <= positions.keys() and any(label_indices[key] != positions[key] for key in keys):
        raise InputError(
            f"{table.source}: its integers may be class names or class indices, and the two "
            "differ. Pass the names as strings."
        )
    return values, label_indices


def validate_excluded_names(
    values: LabelNameColumn,
    names: Sequence[str],
    labels: Sequence[str],
    targets: np.ndarray,
    edges: Sequence[Edge],
    known_keys: Collection[str],
) -> None:
    """Raises `InputError` if excluding `names` could turn positives of `labels` into negatives.

    Nodes of `edges`, and names in `known_keys`, are known not to be misspellings.
    """
    parents = {normalize_class_value(name): normalize_class_value(parent) for name, parent in edges}
    labels_by_key = {normalize_class_value(label): label for label in labels}
    ancestors = {}
    for name in names:
        node = normalize_class_value(name)
        while node in parents and node not in labels_by_key:
            node = parents[node]
        if node in labels_by_key:
            ancestors[name] = labels_by_key[node]
    if ancestors:
        name, ancestor = next(iter(ancestors.items()))
        flags = " ".join(_format_rename(*pair) for pair in list(ancestors.items())[:20])
        raise values.build_label_error(
            name,
            f"has no column in the predictions, but is under the label {ancestor!r} in the tree. "
            f"To count such names as their ancestors, pass {flags}. To exclude it, pass "
            f"{_format_rename(name, '')}.",
        )

    exempt_keys = {*parents, *known_keys}
    names = [name for name in names if normalize_class_value(name) not in exempt_keys]
    if len(names) > _MAX_EXCLUDED_NAMES:
        problem = f"is one of {len(names):,} names that are not labels. Is this the class column?"
        raise values.build_label_error(names[0], problem)
    matcher = FuzzyLabelMatcher(labels)
    for name in names:
        if parts := matcher.find_concatenated(name):
            problem = f"may be several labels. Join them with |, as in {'|'.join(parts)}."
            raise values.build_label_error(name, problem)
        if _UNLABELED_PATTERN.fullmatch(name):
            raise values.build_label_error(
                name,
                "is not a label. If the row's labels are not known, pass "
                f"{_format_rename(name, 'NA')}; if all are negative, {_format_rename(name, '')}.",
            )
        if label := matcher.find_similar(name) or matcher.find_abbreviated(name):
            raise values.build_label_error(
                name,
                f"has no column in the predictions. Did you mean {label!r}? Join several names "
                f"with |. If it is that label, pass {_format_rename(name, label)}; if it is "
                f"another finding, pass {_format_rename(name, '')}.",
            )
    if names and not (has_positive := (targets == 1).any(axis=0)).all():
        label = labels[int(has_positive.argmin())]
        raise values.build_label_error(
            names[0],
            f"has no column in the predictions, and the label {label!r} has no positive."
            f"{suggest_closest_match(label, names)} If one of {', '.join(names[:20])} is that "
            f"label, pass --rename 'NAME={label}'. Otherwise omit it from `labels` (--labels).",
        )


def find_unmatched_names(
    values: LabelNameColumn, label_indices: Mapping[str, int]
) -> dict[str, int]:
    """Returns the row count of each finding in `values` that is not among `label_indices`."""
    return {
        name: count
        for name, count in values.count_labels(label_indices).items()
        if normalize_class_value(name) not in label_indices and is_finding(name)
    }


def _format_rename(old: str, new: str) -> str:
    return f"--rename{'=' if old.startswith('-') else ' '}{shlex.quote(f'{old[:120]}={new}')}"


def normalize_label_text(name: str) -> str:
    """Returns `name` in Unicode NFC, with each run of whitespace replaced by one space."""
    return " ".join(unicodedata.normalize("NFC", name).split())


def collect_labels(names: Sequence[str], origin: str) -> tuple[str, ...]:
    """Returns the labels in natural order, merging those that differ only in case or spacing."""
    spellings: dict[str, str] = {}
    for name in dict.fromkeys(names):
        spellings.setdefault(normalize_name(name), normalize_label_text(name))
    if len(spellings) > MAX_LABELS:
        raise InputError(
            f"{origin} has {len(spellings):,} different labels; the limit is {MAX_LABELS:,}. "
            "Check that they are labels, and group the rare ones."
        )
    return tuple(spellings[key] for key in sorted(spellings, key=natural_sort_key))
