"""Identifies the label columns of predictions and truth, and matches them by name."""

import dataclasses
import re
from collections.abc import Callable, Collection, Iterable, Sequence

import numpy as np
import pandas as pd

from sevjax.core.hierarchy import Edge
from sevjax.errors import InputError, suggest_closest_match
from sevjax.files.names import METADATA_NAMES, PATIENT_NAMES, normalize_class_value, normalize_label
from sevjax.tables.aliases import (
    GENERIC_CLASS_COLUMNS,
    ID_COLUMNS,
    PREDICTION_COLUMNS,
    SAMPLE_ROW_COUNT,
    contains_labels,
    list_annotation_columns,
    list_class_columns,
    select_class_column,
)
from sevjax.tables.io import parse_numeric_columns, to_strings
from sevjax.tables.label_values import has_binary_labels, split_label_names
from sevjax.tables.labeled_table import LabelLayout
from sevjax.tables.long_format import SCORE_COLUMN_NAMES
from sevjax.tables.table import ReadOptions, Table

NODE_PREFIX = "node:"
EPISTEMIC_PREFIX = "epistemic:"
_NON_LABEL_PREFIXES = NODE_PREFIX, EPISTEMIC_PREFIX, "aleatoric:", "unnamed: "
_SCORE_WORD = r"(?:prob|proba|probability|logit|pred)"
_SCORE_AFFIX = re.compile(rf"(?i)^{_SCORE_WORD}[\s_.:]+(?=\S)|(?<=\S)[\s_.:]+{_SCORE_WORD}$")
_METADATA_KEYS = frozenset(
    normalize_label(name)
    for name in (
        *(*ID_COLUMNS, *PATIENT_NAMES, *GENERIC_CLASS_COLUMNS, "index", "row", "fold", "split"),
        *(name for names in METADATA_NAMES.values() for name in names),
        *("follow-up #", "prediction", "predicted", "pred", "correct", "confidence", "entropy"),
        *("aleatoric", "epistemic", "decision", "expected severity", "refer", "unfamiliar"),
        *("unfamiliar p value", "mutual information", "weight", "dismiss", "site"),
    )
)
_SCORE_KEYS = frozenset(map(normalize_label, SCORE_COLUMN_NAMES))
_GENERIC_KEYS = _SCORE_KEYS.union(
    map(normalize_label, (*GENERIC_CLASS_COLUMNS, *PREDICTION_COLUMNS))
)
# Limits the number of columns whose values are inspected.
MAX_COLUMNS = 50


@dataclasses.dataclass(frozen=True)
class ColumnMatch:
    """The predictions' column for each label, the truth's layout, and unscored label columns."""

    score_columns: tuple[str, ...]
    truth_layout: LabelLayout
    unused_columns: tuple[str, ...]


def match_columns(
    predictions: Table, truth: Table, edges: Sequence[Edge], options: ReadOptions
) -> ColumnMatch:
    """Matches columns by name. `options.labels` fixes the labels; `subset` allows unpredicted ones.

    A column is a label if it is a node of `edges`, has a `prob_` prefix, or holds scores in one
    table and targets in the other. A label that the tree lacks thus raises an error later.
    """
    node_keys = {normalize_label(name) for name, _ in edges}
    predicted = index_columns(predictions, node_keys, prefer_prefixed=True)
    actual = index_columns(truth, node_keys, prefer_prefixed=False)
    requested = {normalize_label(label): label for label in options.labels or ()}
    for key, label in requested.items():
        if key not in predicted:
            raise _build_column_error(predictions, label, "`labels`", predicted.values())
    candidates = {key: predicted[key] for key in requested or predicted}
    explicit = {
        key
        for key, column in candidates.items()
        if requested or key in node_keys or strip_score_affix(column, node_keys) != column
    }
    has_fractions = any(_is_fractional(predictions, column) for column in candidates.values())

    def is_scored(key: str) -> bool:
        if key in _METADATA_KEYS and not _is_fractional(predictions, predicted[key]):
            return False
        scores = _read_sample(predictions, predicted[key])
        targets = _read_sample(truth, actual[key])
        # A column that is equal in both tables is copied metadata, unless all scores are integers.
        is_copy = np.array_equal(scores, targets, equal_nan=True) and (
            scores.any()
            or np.array_equal(predictions.frame[predicted[key]], truth.frame[actual[key]])
        )
        is_metadata = is_copy and (bool(node_keys) or has_fractions)
        return _is_unit_range(targets) and bool(np.isfinite(scores).any()) and not is_metadata

    shared = [key for key in candidates if key in actual and (key in explicit or is_scored(key))]
    class_column = None if shared else _infer_class_column(truth, predictions, predicted)
    keys = dict.fromkeys(shared)
    if class_column:
        texts = truth.get_text(class_column).unique()
        rows = (split_label_names(text, candidates) for text in texts)
        named = {normalize_class_value(name) for row in rows for name in row}
        is_open_set = not (node_keys or explicit)
        keys = {
            key: None
            for key, column in candidates.items()
            if key in named or key in explicit or (is_open_set and _is_score(predictions, column))
        }

    unused_scores = _find_unused(predictions, predicted, keys, _is_fractional)
    unused_truth = _find_unused(truth, actual, keys, _is_target)
    if not class_column:
        truth_only = [column for key, column in unused_truth.items() if key not in predicted]
        for key, column in candidates.items():
            is_unmatched = key in unused_scores and key not in actual
            is_typo = is_unmatched and suggest_closest_match(column, truth_only)
            if key not in keys and (key in explicit or is_typo):
                label = strip_score_affix(column, node_keys)
                raise _build_column_error(truth, label, predictions.source, truth_only)
        for key, column in actual.items():
            if key in node_keys and key not in keys and not (requested or options.subset):
                fix = ", or set `subset` (--subset) to score only the predicted labels"
                similar = unused_scores.values()
                raise _build_column_error(predictions, column, truth.source, similar, fix)
    if not keys:
        raise InputError(
            f"{predictions.source} and {truth.source} share no label. The predictions need one "
            "column per label, and the truth the same columns or one column 'label' of class "
            "names. The column of a binary task may be named 'probability'."
        )
    spellings = predicted | {key: actual[key] for key in shared}
    names = [requested.get(key) or strip_score_affix(spellings[key], node_keys) for key in keys]
    unused = (unused_scores | unused_truth).values()
    return ColumnMatch(
        score_columns=tuple(predicted[key] for key in keys),
        truth_layout=LabelLayout(
            label_names=tuple(names),
            binary_columns=tuple(actual[key] for key in shared),
            class_column=class_column,
            edges=edges,
            predicted_keys=predicted.keys(),
        ),
        unused_columns=tuple(column for column in unused if column != class_column),
    )


def find_label_columns(table: Table, node_keys: set[str], labels: Sequence[str]) -> list[str]:
    """Returns the score column of each of `labels`. A single label's may have a generic name."""
    columns = index_columns(table, node_keys, prefer_prefixed=True)
    if len(labels) == 1 and normalize_label(labels[0]) not in columns:
        score_columns = find_score_columns(table, table, node_keys)
        if len(score_columns) == 1 and is_generic(score_columns[0]):
            return score_columns
    for label in labels:
        if normalize_label(label) not in columns:
            raise _build_column_error(table, label, "the labels to read", columns.values())
    return [columns[normalize_label(label)] for label in labels]


def find_extra_scores(table: Table, node_keys: Collection[str], used: Collection[str]) -> list[str]:
    """Returns the keys of the probability columns that are not among the `used` columns."""
    columns = index_columns(table, node_keys, prefer_prefixed=True)
    used_keys = {key for key, column in columns.items() if column in used}
    return list(_find_unused(table, columns, used_keys, _is_fractional))


def find_generic_class_column(truth: Table, label_keys: Collection[str]) -> str | None:
    """Calls `select_class_column`, unless every candidate's name could also be a finding."""
    has_candidate = any(map(is_generic, list_class_columns(truth.frame)))
    return select_class_column(truth.frame, label_keys) if has_candidate else None


def is_generic(column: str) -> bool:
    """Returns whether `column`, such as `probability` or `Target`, names a role and not a label."""
    # The key of `prob_A`, the column of a class A, would otherwise match `proba`.
    is_class_score = re.fullmatch(r"(?i)prob[\s_]+\w", column)
    return normalize_label(column) in _GENERIC_KEYS and not is_class_score


def is_binary_column(table: Table, column: str) -> bool:
    return has_binary_labels(table.frame[column].head(1000))


def list_value_columns(table: Table, node_keys: Collection[str]) -> list[str]:
    """Returns the columns that hold neither ids nor known metadata."""
    annotation_keys = map(normalize_label, list_annotation_columns(table.frame))
    metadata_keys = _METADATA_KEYS.union(annotation_keys).difference(node_keys)
    return [
        name
        for name in table.frame.columns
        if name != table.id_column
        and not name.lower().startswith(_NON_LABEL_PREFIXES)
        and (normalize_label(name) not in metadata_keys or is_generic(name))
    ]


def find_score_columns(predictions: Table, truth: Table, node_keys: Collection[str]) -> list[str]:
    """Returns the score columns that are named after labels, or else one with a generic name.

    The values of wide tables are not inspected, because callers only act on narrow ones.
    """
    columns = list_value_columns(predictions, node_keys)
    generic = [name for name in columns if is_generic(name)]
    generic = [name for name in generic if normalize_label(name) not in node_keys]
    specific = [name for name in columns if name not in generic]
    if len(specific) > MAX_COLUMNS:
        return specific

    def is_continuous(name: str) -> bool:
        values = _read_sample(predictions, name)
        is_shared = name in truth.frame and predictions.source != truth.source and name in specific
        is_metadata = is_shared and not _is_target(truth, name)
        return bool(np.any(values[np.isfinite(values)] % 1)) and not is_metadata

    def is_explicit(name: str) -> bool:
        return normalize_label(name) in node_keys or strip_score_affix(name, node_keys) != name

    scores = [name for name in specific if is_explicit(name) or is_continuous(name)]
    fallback = list(filter(is_continuous, generic)) or [
        name for name in generic if normalize_label(name) in _SCORE_KEYS and name == columns[-1]
    ]
    is_matched = any(is_explicit(name) or truth.find_column([name]) for name in scores)
    return scores if is_matched or len(scores) > 1 or len(fallback) != 1 else fallback


def index_columns(
    table: Table, node_keys: Collection[str], prefer_prefixed: bool
) -> dict[str, str]:
    """Maps label keys to columns. One table may hold both `Mass` (truth) and `prob_Mass`."""
    columns: dict[tuple[str, bool], str] = {}
    for name in table.frame.columns:
        if name != table.id_column and not name.lower().startswith(_NON_LABEL_PREFIXES):
            label = strip_score_affix(name, node_keys)
            if (first := columns.setdefault((normalize_label(label), label != name), name)) != name:
                raise InputError(f"{table.source} has both {first!r} and {name!r}. Keep one.")
    return {key: columns.get((key, prefer_prefixed), name) for (key, _), name in columns.items()}


def strip_score_affix(column: str, node_keys: Collection[str]) -> str:
    """Returns `Mass` for a column `prob_Mass` or `Mass_pred`."""
    label = _SCORE_AFFIX.sub("", column, count=1)
    is_unchanged = label == column or normalize_label(column) in node_keys or is_generic(column)
    return column if is_unchanged else label


def _find_unused(
    table: Table, columns: dict[str, str], used: Collection[str], is_label: Callable[..., bool]
) -> dict[str, str]:
    keys = [key for key in columns if key not in used and key not in _METADATA_KEYS]
    return {key: columns[key] for key in keys if is_label(table, columns[key])}


def _read_sample(table: Table, column: str) -> np.ndarray:
    """Returns the leading values of `column` as floats: NaN if blank, infinite if not numeric."""
    frame = pd.DataFrame({column: table.frame[column].iloc[:SAMPLE_ROW_COUNT]})
    try:
        return parse_numeric_columns(frame, [column])[:, 0]
    except InputError:
        # Units or a few invalid values do not imply metadata. Reading the column reports them.
        text = to_strings(frame[column]).str.replace(",", ".")
        text = text.str.replace(r"^(-?\d*\.\d+)\s*[^\d\s]+$", r"\1", regex=True)
        values = pd.to_numeric(text, errors="coerce").astype(float).fillna(np.inf)
        return values.mask(text == "").to_numpy()


def _is_unit_range(values: np.ndarray) -> bool:
    present = values[~np.isnan(values)]
    return not len(present) or bool(np.mean(np.abs(present) <= 1) > 0.7)


def _is_target(table: Table, column: str) -> bool:
    return _is_unit_range(_read_sample(table, column))


def _is_fractional(table: Table, column: str) -> bool:
    values = _read_sample(table, column)
    return _is_unit_range(values) and bool(np.any((values > 0) & (values < 1)))


def _is_score(table: Table, column: str) -> bool:
    values = _read_sample(table, column)
    finite = values[np.isfinite(values)]
    is_numeric = len(finite) and (_is_unit_range(finite) or np.any(finite % 1))
    return bool(is_numeric) and normalize_label(column) not in _METADATA_KEYS


def _infer_class_column(truth: Table, predictions: Table, predicted: dict[str, str]) -> str | None:
    """Returns the column with a name such as `label`, or else the one that contains the labels."""
    keys = {key for key, column in predicted.items() if _is_score(predictions, column)}
    if column := find_generic_class_column(truth, keys):
        return column
    columns = index_columns(truth, (), prefer_prefixed=False).values()
    others = [name for name in columns if normalize_label(name) not in _METADATA_KEYS]
    matches = [name for name in others[:MAX_COLUMNS] if contains_labels(truth.frame[name], keys)]
    if len(matches) > 1:
        raise InputError(
            f"{truth.source}: both {matches[0]!r} and {matches[1]!r} hold class names. Rename the "
            "class column to 'label' or, if both apply, join them in one column with |."
        )
    return matches[0] if matches else None


def _build_column_error(
    table: Table, label: str, source: str, similar: Iterable[str], fix: str = ""
) -> InputError:
    return InputError(
        f"{table.source} has no column for the label {label!r}, which is in {source}."
        f"{suggest_closest_match(label, similar)} Add or rename the column{fix}."
    )
