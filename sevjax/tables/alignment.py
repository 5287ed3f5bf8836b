"""Converts predictions and truth to two wide tables with matching rows and label names."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

import pandas as pd

from sevjax.core.hierarchy import Edge, Hierarchy
from sevjax.errors import InputError
from sevjax.files import names
from sevjax.schemas.examples import MULTI_LABEL, SINGLE_LABEL
from sevjax.tables.aliases import CLASS_COLUMNS, TRUTH_COLUMNS
from sevjax.tables.column_affixes import strip_affixes, strip_shared_affix
from sevjax.tables.io import to_strings
from sevjax.tables.joining import (
    broadcast_study_truth,
    extract_groups,
    get_group_aliases,
    infer_id_columns,
    join_rows,
)
from sevjax.tables.label_columns import is_binary_column
from sevjax.tables.label_values import has_class_numbers, is_numeric
from sevjax.tables.long_format import pivot_compound_ids, pivot_long_table
from sevjax.tables.name_alignment import (
    align_names,
    align_no_finding,
    align_to_labels,
    encode_decisions,
    find_decision_column,
    rename_labels,
)
from sevjax.tables.node_columns import add_node_scores, add_node_targets
from sevjax.tables.table import ReadOptions, Table
from sevjax.tables.votes import aggregate_reader_columns

_MAX_COLUMNS_BESIDE_COMPOUND_IDS = 3


@dataclasses.dataclass(frozen=True)
class AlignedTables:
    """Predictions and truth with the same rows.

    Attributes:
      options: The user's options, with the labels and the task that the layout implies.
      has_hard_predictions: Whether the predictions were classes, now encoded as 1 and 0.
      groups: The values of the `group_by` columns and of the study column.
    """

    predictions: Table
    truth: Table
    ids: pd.Series
    options: ReadOptions
    has_hard_predictions: bool
    groups: dict[str, pd.Series]


def align_tables(
    predictions: Table, truth: Table, hierarchy: Any, edges: Sequence[Edge], options: ReadOptions
) -> AlignedTables:
    """Aligns the rows and label names of two tables. `edges` is the tree of `hierarchy`."""
    node_keys = {names.normalize_label(name) for name, _ in edges}
    labels = None if options.labels is None else list(map(str, options.labels))
    label_keys = {*node_keys, *map(names.normalize_label, labels or ())}
    predictions, truth = broadcast_study_truth(_drop_empty_columns(predictions), truth, options)
    predictions, truth = _pivot_tables(predictions, truth, node_keys, label_keys, options)
    predictions, truth, groups, from_truth = extract_groups(predictions, truth, label_keys, options)
    predictions, truth = strip_affixes(predictions, truth, label_keys)

    tree_labels = list(hierarchy.labels) if isinstance(hierarchy, Hierarchy) else None
    decisions = None if options.logits else find_decision_column(predictions, truth, node_keys)
    if decisions:
        labels = tree_labels if labels is None else labels
        truth = _name_columns(truth, truth, labels, tree_labels, node_keys)[0]
        predictions, truth, labels, multi_label = encode_decisions(
            predictions, decisions, truth, node_keys, labels, options.task == MULTI_LABEL
        )
        options = dataclasses.replace(options, task=MULTI_LABEL if multi_label else options.task)
    else:
        predictions, header = _name_columns(predictions, truth, labels, tree_labels, node_keys)
        truth = _name_columns(truth, predictions, header, tree_labels, node_keys)[0]
        predictions, truth = _align_binary_arrays(predictions, truth)
        # An array's outputs that have an empty name are not scored.
        labels = labels and [label for label in labels if label.strip()]
    truth_index = truth.frame.index
    truth, ids = join_rows(predictions, truth, options.subset)
    if unmatched_count := len(truth_index) - len(ids):
        truth = truth.add_notes(f"{unmatched_count:,} rows of the truth have no prediction.")
    if not truth_index.equals(truth.frame.index):
        groups |= {key: groups[key].loc[truth.frame.index] for key in from_truth}
    if labels and node_keys and not decisions:
        truth = add_node_targets(predictions, truth, labels, edges, options)
        predictions = add_node_scores(predictions, labels, edges, options)
    predictions, truth = align_no_finding(predictions, truth, node_keys)
    if options.task != SINGLE_LABEL or not decisions:
        softmax = options.logits and options.task != MULTI_LABEL
        predictions, truth, labels = align_names(predictions, truth, node_keys, labels, softmax)
    return AlignedTables(
        predictions=predictions,
        truth=truth,
        ids=ids,
        options=dataclasses.replace(options, labels=labels),
        has_hard_predictions=bool(decisions),
        groups={key: values.reset_index(drop=True) for key, values in groups.items()},
    )


def align_predictions(table: Table, hierarchy: Hierarchy, options: ReadOptions) -> Table:
    """Returns predictions without truth in wide format, named after the labels of `hierarchy`."""
    node_keys = {names.normalize_label(name) for name, _ in hierarchy.edges}
    table = _drop_empty_columns(table)
    table = table.replace(id_column=infer_id_columns(table, table, options.id_column, node_keys)[0])
    table, _ = _pivot_to_wide(table, node_keys, node_keys, None, options.split_ids)
    if not table.has_header:
        table = table.assign_header(options.labels or hierarchy.labels)
    table = strip_shared_affix(table, node_keys)
    table = add_node_scores(table, hierarchy.labels, hierarchy.edges, options)
    return align_to_labels(table, node_keys, hierarchy.labels)


def _pivot_tables(
    predictions: Table,
    truth: Table,
    node_keys: set[str],
    label_keys: set[str],
    options: ReadOptions,
) -> tuple[Table, Table]:
    """Sets the id columns, applies `options.rename`, and converts both tables to wide format."""
    groups = get_group_aliases(options).values()
    # A group column with repeated values is not the id, although `study` is an id alias.
    excluded_keys = node_keys | {
        names.normalize_label(column)
        for aliases in groups
        for table in (predictions, truth)
        if (column := table.find_column(aliases)) and not table.frame[column].is_unique
    }
    predicted_id, true_id = infer_id_columns(predictions, truth, options.id_column, excluded_keys)
    predictions = predictions.replace(id_column=predicted_id)
    truth = rename_labels(truth.replace(id_column=true_id), options.rename)
    suffix_keys = label_keys | set(map(names.normalize_label, truth.frame))
    is_compound = options.split_ids
    predictions, were_split = _pivot_to_wide(
        predictions, label_keys, suffix_keys, None, is_compound, groups
    )
    # The truth's ids are split only if they do not match those of the predictions.
    if predicted_id and true_id and len(truth.frame.columns) < 10:
        is_matched = (truth.get_text(true_id) == predictions.get_text(predicted_id).iloc[0]).any()
        is_compound = False if is_matched else were_split or is_compound
    suffix_keys = label_keys | set(map(names.normalize_label, predictions.frame))
    truth, _ = _pivot_to_wide(truth, label_keys, suffix_keys, options.votes, is_compound, groups)
    return predictions, truth


def _pivot_to_wide(
    table: Table,
    label_keys: Collection[str],
    suffix_keys: Collection[str],
    votes: str | None,
    has_compound_ids: bool | None,
    group_aliases: Collection[Sequence[str]] = (),
) -> tuple[Table, bool]:
    """Returns `table` with one row per example, and whether its ids were split.

    Args:
      table: A table whose `id_column` is set.
      label_keys: The keys of the known labels.
      suffix_keys: The keys that identify a finding at the end of an id.
      votes: The rule that combines readers' labels; None for predictions.
      has_compound_ids: Whether ids have the form IMAGE_finding; None infers it.
      group_aliases: The aliases of each additional metadata column, such as the site.
    """
    frame, id_column = table.frame, table.id_column
    if id_column is None or (ids := table.get_text(id_column)).eq("").any():
        return table, False
    all_aliases = names.PATIENT_NAMES, *names.METADATA_NAMES.values(), *group_aliases
    matches = (table.find_column(aliases, label_keys) for aliases in all_aliases)
    metadata = [name for name in matches if name and name != id_column]
    columns = [name for name in table.list_named_columns() if name not in metadata]
    if len(columns) <= _MAX_COLUMNS_BESIDE_COMPOUND_IDS:
        columns = [name for name in columns if _holds_scores_or_targets(frame[name])]
    notes: list[str] = []
    has_value_column = len(columns) == 1 and names.normalize_label(columns[0]) not in label_keys
    if has_value_column and has_compound_ids is not False:
        frame, notes = pivot_compound_ids(
            frame, id_column, columns[0], metadata, suffix_keys, force=bool(has_compound_ids)
        )
    were_ids_split = bool(notes)
    has_unique_ids = were_ids_split or ids.nunique() == len(ids)
    if not has_unique_ids:
        frame, notes = pivot_long_table(frame, id_column, votes, metadata)
    elif votes:
        frame, vote_notes = aggregate_reader_columns(frame, votes, (*CLASS_COLUMNS, *TRUTH_COLUMNS))
        notes += vote_notes
    table = table.replace(frame=frame, has_unique_ids=has_unique_ids)
    return table.add_notes(*notes), were_ids_split


def _holds_scores_or_targets(values: pd.Series) -> bool:
    sample = to_strings(values.head(1000))
    is_fractional = sample.str.contains(r"[.,]0*[1-9]").any()
    return is_numeric(sample) and (is_fractional or not has_class_numbers(sample))


def _drop_empty_columns(predictions: Table) -> Table:
    """Drops the columns of model outputs that have no values."""
    columns = predictions.frame.columns
    starts_blank = to_strings(predictions.frame.iloc[0]) == ""
    empty = [name for name in columns[starts_blank] if (predictions.get_text(name) == "").all()]
    if not 0 < len(empty) < len(columns):
        return predictions
    note = f"Empty columns of the predictions: {', '.join(empty[:30])}."
    return predictions.drop_columns(*empty).add_notes(note)


def _name_columns(
    table: Table,
    other: Table,
    labels: list[str] | None,
    tree_labels: list[str] | None,
    node_keys: Collection[str],
) -> tuple[Table, list[str] | None]:
    """Names a plain array after `labels`, `other` or `tree_labels`. Also returns the names used."""
    if table.has_header:
        return table, labels
    width = sum(name.isdigit() for name in table.frame.columns)
    if labels is None:
        patient_column = other.find_column(names.PATIENT_NAMES, node_keys)
        header = [name for name in other.list_named_columns() if name != patient_column]
        header_fits = other.has_header and len(header) == width and header != ["label"]
        labels = header if header_fits else tree_labels
    if labels is None and node_keys and "0" not in node_keys:
        raise InputError(
            f"The columns of {table.source} have no names. List them in order in `labels` "
            "(--labels), or in an npz file as the array 'labels'."
        )
    return table.assign_header(labels or range(width)), labels


def _align_binary_arrays(predictions: Table, truth: Table) -> tuple[Table, Table]:
    """Treats one score per row against a one-dimensional truth as a binary task."""
    columns = [name for name in predictions.frame if name != predictions.id_column]
    if len(columns) == 1 and list(truth.frame.columns) == ["label"]:
        if is_binary_column(truth, "label"):
            return predictions, truth.rename_column("label", columns[0])
        if columns == ["0"]:
            return predictions.rename_column("0", "probability"), truth
    return predictions, truth
