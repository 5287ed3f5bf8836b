"""Aligns the label names of predictions and truth, and encodes hard predictions.

For example, `probability` is scored against `Target`, and `p0,p1` against true and false.
"""

import re
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import pandas as pd

from sevjax.errors import InputError, suggest_closest_match
from sevjax.files.names import (
    is_finding,
    natural_sort_key,
    normalize_class_value,
    normalize_label,
    normalize_name,
    strip_zero_fraction,
)
from sevjax.files.validation import validate_pivot_density
from sevjax.tables.aliases import GENERIC_CLASS_COLUMNS, PREDICTION_COLUMNS, list_class_columns
from sevjax.tables.class_names import (
    FuzzyLabelMatcher,
    find_unmatched_names,
    index_class_names,
    is_negative_class,
    is_uncertain_name,
)
from sevjax.tables.io import BOOLEAN_WORDS, parse_numeric_columns, to_strings
from sevjax.tables.label_columns import (
    MAX_COLUMNS,
    find_generic_class_column,
    find_score_columns,
    index_columns,
    is_binary_column,
    is_generic,
    list_value_columns,
    strip_score_affix,
)
from sevjax.tables.label_values import (
    LIST_SEPARATOR,
    LabelNameColumn,
    build_sign_error,
    has_binary_labels,
    has_class_numbers,
    is_numeric,
)
from sevjax.tables.table import Table

# The name of the first of the columns that are numbered by class.
_CLASS_SERIES = r"(p|prob|proba|class|logit|score|output)?0"


def rename_labels(truth: Table, rename: Mapping[str, str]) -> Table:
    """Applies `rename` to column names and class names. A column renamed to "" is dropped."""
    new_names = {normalize_class_value(old): new.strip() for old, new in rename.items()}
    frame = truth.frame
    for column in [name for name in frame if name != truth.id_column] if new_names else ():
        if (new := new_names.get(normalize_class_value(column))) == "":
            frame = frame.drop(columns=column)
        elif new:
            if normalize_label(new) in (normalize_label(name) for name in frame if name != column):
                raise InputError(f"{truth.source} has both {column!r} and {new!r}. Keep one.")
            frame = frame.rename(columns={column: new})
        elif new_names.get("-1") == "0" and has_binary_labels(frame[column]):
            text = to_strings(frame[column]).str.replace(r"^[−-]1([.,]0*)?$", "0", regex=True)
            is_number = pd.api.types.is_numeric_dtype(frame[column])
            frame = frame.assign(**{column: frame[column].replace(-1, 0) if is_number else text})
        elif not is_numeric(frame[column]) or column in list_class_columns(truth.frame)[:1]:
            values = LabelNameColumn.from_column(frame, column, new_names)
            rows = [
                [new_names.get(normalize_class_value(old)) or old for old in row]
                for row in values.names
            ]
            if rows != values.names:
                texts = [
                    repr(row) if text.startswith(("[", "{")) else "|".join(row)
                    for text, row in zip(values.texts, rows, strict=True)
                ]
                frame = frame.assign(**{column: pd.array(texts, "str").take(values.codes)})
    return truth.replace(frame=frame)


def align_no_finding(
    predictions: Table, truth: Table, node_keys: Collection[str]
) -> tuple[Table, Table]:
    """Matches a column `Normal` with the other table's `No Finding`, by the tree's name."""
    predicted, actual = (
        [name for name in table.frame if not is_finding(strip_score_affix(name, node_keys))]
        for table in (predictions, truth)
    )
    if len(predicted) == len(actual) == 1:
        label, true_label = (strip_score_affix(name, node_keys) for name in (*predicted, *actual))
        if normalize_label(actual[0]) != normalize_label(label):
            if normalize_label(label) in node_keys:
                return predictions, truth.rename_column(actual[0], label)
            return predictions.rename_column(predicted[0], f"prob_{true_label}"), truth
    return predictions, truth


def align_names(
    predictions: Table,
    truth: Table,
    node_keys: Collection[str],
    labels: list[str] | None,
    may_be_softmax: bool,
) -> tuple[Table, Table, list[str] | None]:
    """Returns both tables with matching names where that is unambiguous, and the labels to score.

    `may_be_softmax` means that the scores may be softmax logits, which cannot be used one by one.
    """
    unchanged = predictions, truth, labels
    columns = find_score_columns(predictions, truth, node_keys)
    names = [strip_score_affix(column, node_keys) for column in columns]
    truth_columns = {normalize_label(column): column for column in truth.frame}
    matches = filter(None, (truth_columns.get(normalize_label(name)) for name in names[:3]))
    shared = [column for column in matches if is_binary_column(truth, column)]
    if not columns or (shared and not (may_be_softmax and len(columns) == 2 and len(shared) == 1)):
        return unchanged
    if labels and (tables := _align_model_column(predictions, columns, truth, node_keys, labels)):
        return *tables, labels
    stem, indices = _parse_numbered_columns(columns)
    label_keys = set(map(normalize_class_value, (*names, *indices, *(labels or ()))))
    target = shared[0] if shared else _find_target_column(truth, node_keys, labels, label_keys)
    if target is None:
        return unchanged
    values = LabelNameColumn.from_column(truth.frame, target)
    if values.has_lists and (len(columns) > 1 or not is_generic(columns[0])):
        return unchanged
    value_keys = {_parse_binary_value(text) or normalize_class_value(text) for text in values.texts}
    if len(columns) <= 2 and value_keys - {""} == {"1", "-1"} and "-1" not in label_keys:
        raise build_sign_error(f"{truth.source}, column {target!r}")
    if len(columns) == 1:
        aligned = _align_single_score(predictions, columns[0], truth, values, node_keys, labels)
        return aligned or unchanged
    class_keys = map(normalize_class_value, values.count_labels())
    classes = {key: _parse_binary_value(key) or key for key in class_keys}
    if classes.keys() <= set(map(normalize_class_value, names)):
        return predictions, truth.rename_column(target, "label"), labels
    # Columns such as `class_0` and `class_1` match class indices, unless the tree names them.
    are_nodes = stem and any(normalize_label(name) in node_keys for name in names)
    if indices and not are_nodes and all(map(str.isdigit, classes.values())):
        if not (unmatched := set(classes.values()) - set(indices)):
            predictions = _rename_scores(predictions, columns, indices)
            return predictions, _recode_classes(truth, values, classes, "label"), labels
        if stem not in ("", "prob"):
            raise InputError(
                f"{truth.source} has the class {min(unmatched)}, but the columns of "
                f"{predictions.source} run from {columns[0]!r} to {columns[-1]!r}. Use the same "
                "numbering in both."
            )
    # Two softmax columns such as `benign` and `malignant` match a truth of 0 and 1.
    negatives = list(filter(is_negative_class, names)) if len(names) == 2 else []
    if len(negatives) == 1 and set(classes.values()) <= {"0", "1"}:
        pair = [negatives[0], names[1 - names.index(negatives[0])]]
        pair = pair[::-1] if normalize_label(target) == normalize_label(pair[0]) else pair
        recoding = {key: pair[int(digit)] for key, digit in classes.items()}
        truth = _recode_classes(truth, values, recoding, "label")
        truth = truth.add_notes(f"In the truth, 1 is read as {pair[1]} and 0 as {pair[0]}.")
    return predictions, truth, labels


def align_to_labels(predictions: Table, node_keys: Collection[str], labels: Sequence[str]) -> Table:
    """Renames the score columns as `align_names` does, against `labels` instead of a truth."""
    column_keys = index_columns(predictions, node_keys, prefer_prefixed=True)
    if not (missing := [label for label in labels if normalize_label(label) not in column_keys]):
        return predictions
    columns = find_score_columns(predictions, predictions, node_keys)
    names = {column: strip_score_affix(column, node_keys) for column in columns}
    indices = _parse_numbered_columns(columns)[1]
    normal_columns = [column for column in columns if not is_finding(names[column])]
    if indices and set(labels) <= set(indices):
        return _rename_scores(predictions, columns, indices)
    if len(labels) == len(columns) == 1 and _parse_binary_value(names[columns[0]]) == "1":
        return _rename_scores(predictions, columns, labels)
    if len(missing) == len(normal_columns) == 1 and not is_finding(missing[0]):
        return _rename_scores(predictions, normal_columns, missing)
    return predictions


def _parse_binary_value(name: str) -> str | None:
    """Returns "1" or "0" for any common spelling of either, such as `TRUE`, and otherwise None."""
    key = normalize_class_value(name.removeprefix("+"))
    key = BOOLEAN_WORDS.get(key, key)
    return key if key in ("0", "1") else None


def _find_target_column(
    truth: Table, node_keys: Collection[str], labels: list[str] | None, label_keys: set[str]
) -> str | None:
    if labels and len(labels) == 1 and (column := truth.find_column(labels)):
        return column
    columns = [name for name in list_value_columns(truth, node_keys) if not is_generic(name)]
    binary = [name for name in columns[:MAX_COLUMNS] if is_binary_column(truth, name)]
    columns = binary or columns
    only_column = columns[0] if len(columns) == 1 else None
    return find_generic_class_column(truth, label_keys) or only_column


def _align_model_column(
    predictions: Table,
    columns: list[str],
    truth: Table,
    node_keys: Collection[str],
    labels: list[str],
) -> tuple[Table, Table] | None:
    """Aligns the column in `labels` with a binary truth, if `columns` are one per model."""
    if len(labels) > 1 or len(columns) == 1:
        return None
    label = labels[0]
    names = {normalize_label(strip_score_affix(name, node_keys)): name for name in columns}
    column, own_column = names.get(normalize_label(label)), truth.find_column([label])
    if not column:
        return None
    is_same_table = own_column and predictions.frame[column].equals(truth.frame[own_column])
    if own_column and not is_same_table:
        return None
    sample = parse_numeric_columns(predictions.frame.head(100), columns)
    is_softmax = np.allclose(sample.sum(axis=1), 1, atol=0.02)
    is_class_series = any(re.fullmatch(_CLASS_SERIES, name) for name in names)
    if is_softmax or is_class_series or any(map(is_negative_class, columns)):
        return None
    others = truth.drop_columns(
        *(name for name in columns if is_same_table and name in truth.frame)
    )
    target = _find_target_column(others, node_keys, None, set(names))
    if not target or not (is_generic(target) or target in predictions.frame):
        return None
    values = LabelNameColumn.from_column(truth.frame, target)
    classes = list(map(normalize_class_value, values.count_labels()))
    positives = [name for name in values.count_labels() if not is_negative_class(name)]
    if values.has_lists or not names.keys().isdisjoint(classes):
        return None
    if all(map(_parse_binary_value, classes)):
        truth, positive = others.rename_column(target, label), f"{target!r}"
    elif len(classes) == 2 and len(positives) == 1:
        recoding = dict.fromkeys(classes, "0") | {normalize_class_value(positives[0]): "1"}
        truth, positive = _recode_classes(others, values, recoding, label), positives[0]
    else:
        return None
    truth = truth.add_notes(f"{column!r} is scored as the probability of {positive}.")
    return predictions.rename_column(column, f"prob_{label}"), truth


def _align_single_score(
    predictions: Table,
    column: str,
    truth: Table,
    values: LabelNameColumn,
    node_keys: Collection[str],
    labels: list[str] | None,
) -> tuple[Table, Table, list[str]] | None:
    """Aligns the only score `column` with the truth's `values`. Returns None if they do not fit."""
    classes, name = list(values.count_labels()), strip_score_affix(column, node_keys)
    is_specific = not is_generic(name) or normalize_label(name) in node_keys
    digit = _parse_binary_value(name)
    is_class_name = is_specific and digit != "1"
    if (labels and len(labels) > 1) or not classes:
        return None
    is_mostly_binary = len(classes) > 2 and has_binary_labels(truth.frame[values.column])
    if all(map(_parse_binary_value, classes)) or (is_mostly_binary and not name.isdigit()):
        if is_class_name:
            is_other_label = labels and normalize_label(labels[0]) != normalize_label(name)
            if not is_generic(values.column) or digit == "0" or is_other_label:
                return None
            if is_negative_class(name):
                raise InputError(
                    f"{truth.source}, column {values.column!r}: does 1 mean {name!r}, or its "
                    f"opposite? If it means {name!r}, give the column that name."
                )
        label = labels[0] if labels else name if is_specific and not digit else values.column
        truth = truth.rename_column(values.column, label)
    elif len(classes) == 2 and not values.has_lists:
        requested = name if is_class_name else labels[0] if labels else None
        if not (label := _find_positive_class(predictions, column, classes, requested)):
            return None
        negative = classes[1 - classes.index(label)]
        recoding = {normalize_class_value(label): "1", normalize_class_value(negative): "0"}
        truth = _recode_classes(truth, values, recoding, label)
        note = f"{column!r} is scored as the probability of {label}, against {negative}."
        truth = truth.add_notes(note)
    elif is_specific:
        return None
    elif labels:
        label = labels[0]
    else:
        raise InputError(
            f"{predictions.source} has one score column, {column!r}, but {truth.source} names "
            f"{len(classes):,} classes. Provide a probability per class, or one class per row. If "
            "it is the probability of one class, name the column after that class."
        )
    return predictions.rename_column(column, f"prob_{label}"), truth, [label]


def _find_positive_class(
    predictions: Table, column: str, classes: list[str], requested: str | None
) -> str:
    """Returns the class whose probability is in `column`, or "" if `requested` fits neither."""
    if requested:
        key = normalize_class_value(requested)
        matches = [name for name in classes if normalize_class_value(name) == key]
        others = [name for name in classes if name not in matches and not is_negative_class(name)]
        is_ambiguous = any(map(FuzzyLabelMatcher(matches).find_similar, others))
        return matches[0] if matches and not is_ambiguous else ""
    positives = [name for name in classes if not is_negative_class(name)]
    if len(positives) != 1:
        raise InputError(
            f"{predictions.source}, column {column!r}: is it the probability of {classes[0]!r} or "
            f"of {classes[1]!r}? Name that class in `labels` (--labels)."
        )
    return positives[0]


def _parse_numbered_columns(columns: list[str]) -> tuple[str, list[str]]:
    """Returns ("p", ["0", "1"]) for `p0` and `p1`, or ("", []) unless `columns` share a stem."""
    matches = [re.fullmatch(r"(\D*)(\d+)", normalize_name(column)) for column in columns]
    stems = {match[1] for match in matches if match}
    indices = [str(int(match[2])) for match in matches if match]
    is_series = len(stems) == 1 and len(set(indices)) == len(columns)
    return (stems.pop(), indices) if is_series else ("", [])


def _rename_scores(predictions: Table, columns: list[str], labels: Sequence[str]) -> Table:
    names = {column: f"prob_{label}" for column, label in zip(columns, labels, strict=True)}
    return predictions.replace(frame=predictions.frame.rename(columns=names))


def _recode_classes(
    truth: Table, values: LabelNameColumn, recoding: dict[str, str], name: str
) -> Table:
    """Maps `values` by key, with -1 for an unmapped value, and renames their column to `name`."""
    texts = [
        recoding.get(normalize_class_value(text), "-1" if text else "") for text in values.texts
    ]
    truth = truth.assign_columns({values.column: np.array(texts, object)[values.codes]})
    return truth.rename_column(values.column, name)


def find_decision_column(predictions: Table, truth: Table, node_keys: set[str]) -> str | None:
    """Returns the column of predicted classes, or None if `predictions` holds probabilities."""
    frame = predictions.frame
    if not predictions.has_header:
        if sum(name.isdigit() for name in frame) > 1:
            return None
        is_float = pd.api.types.is_float_dtype(frame["0"])
        return "0" if not is_float or _holds_classes(frame["0"], allow_binary=False) else None
    columns = list_value_columns(predictions, node_keys)
    column = predictions.find_column((*PREDICTION_COLUMNS, *GENERIC_CLASS_COLUMNS), node_keys)
    is_only_column = len(columns) == 1 and normalize_label(columns[0]) not in node_keys
    if column is None and is_only_column and not is_generic(columns[0]):
        column = columns[0] if _holds_classes(frame[columns[0]], allow_binary=False) else None
    if column is None or not _holds_classes(frame[column], allow_binary=True):
        return None
    if predictions.source == truth.source and column in list_class_columns(truth.frame):
        return None
    scores = [name for name in find_score_columns(predictions, truth, node_keys) if name != column]
    if len(scores) == 1 and is_generic(scores[0]):
        # A single score beside a class may be the confidence in that class.
        has_two_classes = frame[column].nunique() <= 2
        is_binary = has_two_classes and parse_numeric_columns(frame, scores).min() < 0.5
        return None if is_binary or normalize_label(column) == "truth" else column
    others = [name for name in columns[:MAX_COLUMNS] if name != column]
    binary_count = sum(is_binary_column(predictions, name) for name in others)
    return None if scores or binary_count > 1 else column


def _holds_classes(values: pd.Series, allow_binary: bool) -> bool:
    """Returns whether `values` are names or integers. 0 and 1 alone may be probabilities."""
    if not is_numeric(values):
        return True
    for sample in pd.Series(values.head(1000).unique()), pd.Series(values.unique()):
        if sample.astype("str").str.contains(r"[.,]\d*[1-9]|\d[eE]-\d*[1-9]|%").any():
            return False
    return allow_binary or has_class_numbers(values)


def encode_decisions(
    predictions: Table,
    column: str,
    truth: Table,
    node_keys: Collection[str],
    labels: list[str] | None,
    multi_label: bool,
) -> tuple[Table, Table, list[str] | None, bool]:
    """Replaces the predicted classes in `column` by one binary column per label.

    Returns:
      Both tables, the labels, and whether a prediction may have several labels or none.
    """
    # A label that contains a separator is one name, and not a list.
    compound_names = filter(LIST_SEPARATOR.search, (*truth.frame, *(labels or ())))
    known_keys = {*node_keys, *map(normalize_class_value, compound_names)}
    predicted = LabelNameColumn.from_column(predictions.frame, column, known_keys)
    problem = "is not a prediction. Name a class, or remove the row."
    if not predicted.has_lists:
        predicted.reject_values(lambda _, names: not names, problem)
    predicted.reject_values(lambda _, names: any(map(is_uncertain_name, names)), problem)
    predictions = predictions.replace(has_header=True)
    class_column, binary_columns = _find_truth_columns(truth, predicted, node_keys)
    is_binary = all(map(_parse_binary_value, predicted.count_labels()))
    if is_binary and (len(labels) == 1 if labels else multi_label or len(binary_columns) == 1):
        return predictions.rename_column(column, "probability"), truth, labels, True

    actual = None
    if class_column:
        actual = LabelNameColumn.from_column(truth.frame, class_column, known_keys)
    if actual and is_binary and all(map(_parse_binary_value, actual.count_labels())):
        predictions, predicted = _convert_to_digits(predictions, predicted)
        truth, actual = _convert_to_digits(truth, actual)
    multi_label = multi_label or predicted.has_lists or bool(actual and actual.has_lists)
    if not (labels := labels or binary_columns):
        assert actual is not None
        labels, notes = _collect_labels(predicted, actual, multi_label, node_keys)
        truth = truth.add_notes(*notes)
    predicted, indices = index_class_names(predictions, column, labels)
    unmatched = list(find_unmatched_names(predicted, indices))
    is_one_vs_rest = len(labels) == len(unmatched) == 1
    if unmatched and not (is_one_vs_rest and len(predicted.count_labels(indices)) <= 2):
        name, problem = unmatched[0], f"is none of the labels {', '.join(labels[:20])}."
        if normalize_label(name) in node_keys:
            problem += " To score hedged decisions, pass the probabilities and `policy` (--policy)."
        raise predicted.build_label_error(name, problem + suggest_closest_match(name, labels))
    row_count = len(predicted.codes)
    validate_pivot_density(predictions.source, row_count, len(labels), 10 * row_count)
    mask = predicted.to_binary_labels(indices, len(labels))
    retained = [name for name in predictions.frame if name != column and not is_generic(name)]
    scores = pd.DataFrame(mask, predictions.frame.index, [f"prob_{label}" for label in labels])
    frame = pd.concat([predictions.frame[retained], scores], axis=1)
    frame.attrs = predictions.frame.attrs
    truth = truth.rename_column(class_column, "label") if class_column else truth
    multi_label = multi_label or bool(np.any(mask.sum(axis=1) != 1))
    return predictions.replace(frame=frame), truth, labels, multi_label


def _find_truth_columns(
    truth: Table, predicted: LabelNameColumn, node_keys: Collection[str]
) -> tuple[str | None, list[str]]:
    """Returns the truth's class column, or else its binary columns."""
    columns = [name for name in list_value_columns(truth, node_keys) if not is_generic(name)]
    binary_columns = [name for name in columns if is_binary_column(truth, name)]
    if node_columns := [name for name in binary_columns if normalize_label(name) in node_keys]:
        return None, node_columns
    predicted_keys = set(map(normalize_class_value, predicted.count_labels()))
    if column := find_generic_class_column(truth, predicted_keys):
        return column, []
    if not predicted.column.isdigit() and (column := truth.find_column([predicted.column])):
        return column, []
    if len(columns) == 1 and _holds_classes(truth.frame[columns[0]], allow_binary=False):
        return columns[0], []
    if not binary_columns:
        raise InputError(
            f"The predictions are classes, but {truth.source} has no class column. Name it "
            "'label'. Or are the predictions and the truth swapped?"
        )
    return None, binary_columns


def _convert_to_digits(table: Table, values: LabelNameColumn) -> tuple[Table, LabelNameColumn]:
    """Rewrites binary `values` as digits, so that `true` in one table equals `1` in the other."""
    if table.is_text_file or not pd.api.types.is_integer_dtype(table.frame[values.column]):
        digits = np.array([_parse_binary_value(text) or text for text in values.texts], object)
        table = table.assign_columns({values.column: digits[values.codes]})
    return table, LabelNameColumn.from_column(table.frame, values.column)


def _collect_labels(
    predicted: LabelNameColumn, actual: LabelNameColumn, has_lists: bool, node_keys: Collection[str]
) -> tuple[list[str], list[str]]:
    """Returns the classes of both tables, and notes. A likely typo raises `InputError`."""

    def index_names(values: LabelNameColumn) -> dict[str, str]:
        names = [name for name in values.count_labels() if is_finding(name) or not has_lists]
        keys = (normalize_class_value(name) if is_finding(name) else "" for name in names)
        return dict(zip(keys, map(strip_zero_fraction, names), strict=True))

    outputs, classes = index_names(predicted), index_names(actual)
    # If only one grade is true, every prediction may be another.
    has_one_grade = len(classes) == 1 and all(map(str.isdecimal, outputs | classes))
    if outputs and classes and outputs.keys().isdisjoint(classes) and not has_one_grade:
        source = actual.frame.attrs["source"]
        raise predicted.build_label_error(
            next(iter(predicted.count_labels())),
            f"is not a class of {source}, which has {', '.join(list(classes.values())[:20])}. "
            "Use the same names in both.",
        )
    for values, names, others in (predicted, outputs, classes), (actual, classes, outputs):
        matcher = FuzzyLabelMatcher(list(others.values()))
        for key, name in names.items():
            is_unmatched = key and key not in others and key not in node_keys
            if is_unmatched and (similar := matcher.find_similar(name)):
                raise values.build_label_error(
                    name,
                    f"is in only one of the two tables. Did you mean {similar!r}? Join several "
                    "names with |. If it is a separate class, list all in `labels` (--labels).",
                )
    extra = [name for key, name in outputs.items() if key not in classes]
    notes = [f"Predicted, but never true: {', '.join(extra[:30])}."] if extra else []
    return sorted((outputs | classes).values(), key=natural_sort_key), notes
