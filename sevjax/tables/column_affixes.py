"""Identifies label columns whose names other tools extend, such as `P(Mass)` and `true_Mass`."""

import collections
import re
from collections.abc import Collection, Iterator

from sevjax.errors import InputError
from sevjax.files.names import normalize_class_value, normalize_label
from sevjax.tables.aliases import list_class_columns
from sevjax.tables.label_columns import (
    MAX_COLUMNS,
    is_binary_column,
    is_generic,
    list_value_columns,
    strip_score_affix,
)
from sevjax.tables.label_values import is_numeric, split_label_names
from sevjax.tables.table import Table

_SCORE_WORD = re.compile(
    r"p|pr|proba?s?|probabilit(y|ies)|preds?|predict(ed|ions?)|scores?|conf|confidence|logits?"
    r"|output|softmax"
)
_ROLE_WORD = re.compile(rf"{_SCORE_WORD.pattern}|y|class|label|target|of|model")
# With one of these, a column describes a label but is not its probability.
_NON_SCORE_WORD = re.compile(
    r"no|not?n?|neg(ative)?|without|absent|std|sd|se|var(iance)?|uncertainty|entropy|err(or)?|loss"
    r"|threshold|weight|rank|lower|upper|min|max|left|right|prior|true|truth|gt|actual"
)
# The first two forms are those of REDCap's checkboxes.
_TRUTH_AFFIX = re.compile(
    r"(?i).*\(choice=(.+)\)|.*___(.+)|(.+?)[\s_.:]+(?:true|truth|gt|label|target)"
    r"|(?:(?:y|true|truth|gt|actual|is|has|labels?|class|target|diagnosis|findings?)[\s_.:=]+)+(.+)"
)
_MAX_WORD_COUNT = 16
_SAMPLE_ROW_COUNT = 1000


def strip_affixes(
    predictions: Table, truth: Table, label_keys: Collection[str]
) -> tuple[Table, Table]:
    """Returns both tables with their label columns named `prob_LABEL` and `LABEL`."""
    truth_columns = list_value_columns(truth, label_keys)
    cores = {
        name: "".join(match.groups(""))
        for name in truth_columns
        if (match := _TRUTH_AFFIX.fullmatch(name)) and not is_generic(name)
    }
    known_keys = {*label_keys, *map(normalize_label, (*truth_columns, *cores.values()))}
    for column in list_class_columns(truth.frame) or truth_columns[:1]:
        for text in truth.frame[column].head(_SAMPLE_ROW_COUNT).dropna().astype("str").unique():
            known_keys.update(map(normalize_class_value, split_label_names(text)))
    predictions = strip_shared_affix(predictions, known_keys, truth)
    if not cores:
        return predictions, truth
    keys = {normalize_label(strip_score_affix(name, label_keys)) for name in predictions.frame}
    counts = collections.Counter(map(normalize_label, (*truth.frame, *cores.values())))
    for name, core in cores.items():
        is_copy = _is_copy(predictions, truth, name)
        is_scored = normalize_label(name) in label_keys or (
            normalize_label(name) in keys and not is_copy
        )
        is_label = normalize_label(core) in keys or normalize_label(core) in label_keys
        is_unique = counts[normalize_label(core)] == 1
        if is_label and is_unique and not is_scored and is_binary_column(truth, name):
            truth = truth.rename_column(name, core)
    return predictions, truth


def strip_shared_affix(
    predictions: Table, known_keys: Collection[str], truth: Table | None = None
) -> Table:
    """Removes the prefix and suffix without which the score columns match `known_keys`.

    An affix must contain a word such as `score`, or else be on all of several score columns. The
    table is returned unchanged if a score column already matches.
    """
    columns = list_value_columns(predictions, known_keys) if predictions.has_header else []

    def holds_scores(name: str) -> bool:
        if not is_numeric(predictions.frame[name]) or is_generic(name):
            return False
        if truth is None or name not in truth.frame:
            return True
        # In a table that has both, the scores are the columns with fractions.
        if _is_copy(predictions, truth, name):
            return predictions.get_text(name).head(100).str.contains(r"[.,]\d*[1-9]").any().item()
        return is_binary_column(truth, name)

    def is_matched(name: str) -> bool:
        label = strip_score_affix(name, known_keys)
        is_own_match = truth is not None and _is_copy(predictions, truth, label)
        is_own_match = is_own_match and label == name
        return normalize_label(label) in known_keys and not is_own_match and holds_scores(name)

    if any(map(is_matched, columns)):
        return predictions
    counts = collections.Counter(
        affix
        for name in columns[:MAX_COLUMNS]
        for affix in _find_affixes(name, known_keys)
        if holds_scores(name)
    )
    candidates = []
    scores = list(filter(holds_scores, columns)) if counts else []
    for (prefix, suffix), count in counts.items():
        words = re.findall(r"[^\W_]+", f"{prefix} {suffix}".lower())
        members = [name for name in scores if name.startswith(prefix) and name.endswith(suffix)]
        is_score = any(map(_SCORE_WORD.fullmatch, words)) or (count > 1 and members == scores)
        # On a single column, any other word may be part of the label: `p_Pericardial Effusion`.
        is_score = is_score and (count > 1 or all(map(_ROLE_WORD.fullmatch, words)))
        if is_score and not any(map(_NON_SCORE_WORD.fullmatch, words)):
            candidates.append((count, prefix, suffix, members))
    if not candidates:
        return predictions
    (count, prefix, suffix, members), *others = sorted(candidates, reverse=True)
    for other in (other[3] for other in others if other[0] == count and other[3] != members):
        raise InputError(
            f"{predictions.source} has several sets of scores, such as {members[0]!r} and "
            f"{other[0]!r}. Keep one set."
        )
    names = {name: f"prob_{name[len(prefix) : len(name) - len(suffix)]}" for name in members}
    frame = predictions.frame.rename(columns=names)
    frame.attrs["written"] = {new: old for old, new in names.items()}
    note = f"The columns {prefix}LABEL{suffix} were read as the scores of each LABEL."
    return predictions.replace(frame=frame).add_notes(note)


def _is_copy(predictions: Table, truth: Table, name: str) -> bool:
    is_shared = name in predictions.frame and name in truth.frame
    return is_shared and predictions.frame[name].head(100).equals(truth.frame[name].head(100))


def _find_affixes(column: str, known_keys: Collection[str]) -> Iterator[tuple[str, str]]:
    """Yields each (prefix, suffix) of whole words that surrounds one of `known_keys`."""
    words = list(re.finditer(r"[^\W_]+", column))[:_MAX_WORD_COUNT]
    for index, first in enumerate(words):
        for end in dict.fromkeys([*(last.end() for last in words[index:]), len(column)]):
            prefix, label, suffix = (
                column[: first.start()],
                column[first.start() : end],
                column[end:],
            )
            # `align_names` validates the numbering of columns such as `class_0`.
            is_numbered = label.isdigit() and not suffix
            is_label = normalize_label(label) in known_keys and not is_generic(label)
            if (prefix or suffix) and is_label and not is_numbered:
                yield prefix, suffix
