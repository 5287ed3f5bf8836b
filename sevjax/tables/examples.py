"""Reads predictions and truth into `Examples`, and pools the images of each study."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from sevjax.core.hierarchy import Hierarchy
from sevjax.errors import InputError
from sevjax.files import names
from sevjax.policy.rules import get_normal_labels, list_finding_labels
from sevjax.schemas.examples import MULTI_LABEL, Examples, ScoreProfile
from sevjax.tables import labeled_table
from sevjax.tables.alignment import align_predictions, align_tables
from sevjax.tables.hierarchies import HierarchySource, load_hierarchy, read_edges
from sevjax.tables.joining import get_group_aliases, read_ids
from sevjax.tables.label_columns import (
    EPISTEMIC_PREFIX,
    find_extra_scores,
    find_label_columns,
    match_columns,
    strip_score_affix,
)
from sevjax.tables.node_columns import read_node_columns
from sevjax.tables.patient_ids import (
    NO_COLUMN,
    describe_grouped_ids,
    find_unused_patient_column,
    infer_patient_ids,
)
from sevjax.tables.scores import convert_logits, infer_task, read_scores
from sevjax.tables.table import PREDICTIONS, TRUTH, ReadOptions, Table, load_table
from sevjax.tables.tree_paths import rename_path_nodes

# Names the finding class of a binary task whose only score is that of its normal class.
_COMPLEMENT_SUFFIX = " (absent)"
# A name for a column of repeated study ids that, unlike `study`, is not an alias of the id.
_STUDY_GROUP = "study group"
_BINARY_SCORES_NOTE = (
    "The predictions are all 0 or 1. So AUROC is the mean of sensitivity and specificity, and "
    "calibration and referral say nothing."
)

# The paths of CheXpert and MIMIC-CXR contain the patient and the study.
_STUDY_PATH = re.compile(r"(?i)(?:^|[/\\])(patient\d+|p\d{8})[/\\](study\d+|s\d+)[/\\]")
# A larger study suggests names such as `study1`, which restart for each patient.
_MAX_PLAUSIBLE_STUDY_SIZE = 20


def read_examples(
    predictions: Any,
    truth: Any,
    hierarchy: HierarchySource,
    options: ReadOptions,
    prefix: str = "the",
) -> Examples:
    """Reads, joins and validates two tables or arrays. `prefix` starts their names in messages."""
    examples = _read_tables(predictions, truth, hierarchy, options, prefix)
    # The tables' text dominates memory use, and Arrow would keep it in its pool.
    pa.default_memory_pool().release_unused()
    return examples


def read_predictions(
    predictions: Any, hierarchy: Hierarchy, options: ReadOptions, prefix: str = "the"
) -> Examples:
    """Reads probabilities without truth, in any layout that `read_examples` accepts.

    Args:
      predictions: A table, an array or a path.
      hierarchy: Defines the labels to read, and their order.
      options: Its `task` must be set.
      prefix: Starts the name of an array in messages.

    Returns:
      Examples whose truth is all unknown. Without ids, the rows are numbered from 0.
    """
    if options.task is None:
        raise InputError("Without truth, `task` (--task) must be multi-label or single-label.")
    if has_complement := _has_complement(hierarchy.labels):
        hierarchy, options = _remove_complement(hierarchy.labels, options)
    table = load_table(predictions, PREDICTIONS, f"{prefix} predictions")
    study_column = table.find_column(get_group_aliases(options).get(names.STUDY, ()))
    if study_column and not table.frame[study_column].is_unique:
        table, study_column = table.rename_column(study_column, _STUDY_GROUP), _STUDY_GROUP
    table = align_predictions(table, hierarchy, options)
    study_column = study_column and table.find_column([study_column])
    studies = table.get_text(study_column).reset_index(drop=True) if study_column else None
    ids = None if (id_array := read_ids(table)) is None else id_array.to_pandas()
    node_keys = {names.normalize_label(name) for name, _ in hierarchy.edges}
    columns = find_label_columns(table, node_keys, hierarchy.labels)
    scores = read_scores(table, columns, options.logits)
    if options.unit != names.STUDY:  # Patients matter only if they share study names.
        options = dataclasses.replace(options, patient_column=NO_COLUMN)
    layout = labeled_table.LabelLayout(label_names=hierarchy.labels, edges=hierarchy.edges)
    labeled = labeled_table.read_labeled_table(table, layout, options, ids=ids)
    examples = _build_examples(table, labeled, scores, hierarchy, options, table.notes)
    extra_scores = find_extra_scores(table, node_keys, columns)
    examples = dataclasses.replace(examples, extra_score_keys=tuple(extra_scores))
    examples = _add_complement(examples) if has_complement else examples
    return (
        pool_studies(examples, studies, table.source) if options.unit == names.STUDY else examples
    )


def _has_complement(labels: Sequence[str]) -> bool:
    return len(labels) == 2 and labels[1] == f"{labels[0]}{_COMPLEMENT_SUFFIX}"


def _remove_complement(
    labels: Sequence[str], options: ReadOptions
) -> tuple[Hierarchy, ReadOptions]:
    """Returns the tree and the options that read only the normal class, which is `labels[0]`."""
    tree = Hierarchy.flat(labels[:1])
    return tree, dataclasses.replace(options, labels=tree.labels, task=MULTI_LABEL, node_tree=tree)


def _add_complement(examples: Examples) -> Examples:
    """Converts `examples` with one normal label to two classes. The second is the finding."""
    (label,), p, truth = examples.hierarchy.labels, examples.probabilities, examples.truth
    tree, log_odds = Hierarchy.flat([label, label + _COMPLEMENT_SUFFIX]), examples.log_odds
    complement = np.where(truth < 0, truth, 1 - truth)
    return dataclasses.replace(
        examples,
        hierarchy=tree.replace_normal_labels([label]),
        multi_label=False,
        probabilities=np.hstack([p, 1 - p]),
        truth=np.hstack([truth, complement]),
        log_odds=None if log_odds is None else np.hstack([log_odds, -log_odds]),
        node_marginals={},
    )


def _read_tables(
    predictions: Any, truth: Any, source: HierarchySource, options: ReadOptions, prefix: str
) -> Examples:
    if has_complement := options.labels is not None and _has_complement(options.labels):
        source, options = _remove_complement(options.labels, options)
    may_add_complement = options.task is None
    edges = read_edges(source) or ()
    predictions = load_table(predictions, PREDICTIONS, f"{prefix} predictions")
    truth = load_table(truth, TRUTH, f"{prefix} truth")
    edges = rename_path_nodes(edges, (strip_score_affix(name, ()) for name in predictions.frame))
    aligned = align_tables(predictions, truth, source, edges, options)
    predictions, truth, options = aligned.predictions, aligned.truth, aligned.options
    match = match_columns(predictions, truth, edges, options)
    hierarchy = load_hierarchy(
        source, match.truth_layout.label_names, normal_labels=options.normal_labels
    )
    scores = read_scores(predictions, match.score_columns, options.logits)
    layout = dataclasses.replace(match.truth_layout, edges=hierarchy.edges)
    labeled = labeled_table.read_labeled_table(
        truth, layout, options, ids=aligned.ids, predictions=predictions
    )
    if np.all(labeled.targets < 0):
        raise InputError(f"{truth.source} has no known label: all values are -1 or blank.")
    task = infer_task(predictions, truth, scores, labeled, options, bool(layout.class_column))

    notes = [*predictions.notes, *truth.notes, *labeled.notes]
    are_probabilities = not (aligned.has_hard_predictions or options.logits)
    if are_probabilities and all(np.isin(column, (0, 1)).all() for column in scores.T):
        notes.append(_BINARY_SCORES_NOTE)
    if match.unused_columns:
        notes.append(f"Columns not scored as labels: {', '.join(match.unused_columns[:30])}.")
    options = dataclasses.replace(options, task=task)
    examples = _build_examples(predictions, labeled, scores, hierarchy, options, notes, truth)
    node_keys = {names.normalize_label(name) for name, _ in edges}
    groups = {name: values for name, values in aligned.groups.items() if name != names.STUDY}
    examples = dataclasses.replace(
        examples,
        has_hard_predictions=aligned.has_hard_predictions,
        extra_score_keys=tuple(find_extra_scores(predictions, node_keys, set(match.score_columns))),
        metadata=pd.DataFrame({**examples.metadata, **groups}),
        group_by=names.normalize_group_columns(options.group_by),
    )
    is_only_normal = len(hierarchy.labels) == 1 and not list_finding_labels(hierarchy)
    if has_complement or (may_add_complement and is_only_normal):
        examples = _add_complement(examples)
    if options.unit == names.STUDY:
        examples = pool_studies(examples, aligned.groups.get(names.STUDY), truth.source)
    if examples.patient_ids is None and not (
        options.patient_column or examples.patient_column_error
    ):
        flags = "`patient_pattern` (--patient-pattern)", "`patient_column` (--patient-column)"
        if problem := describe_grouped_ids(examples.ids, examples.truth, flags):
            return dataclasses.replace(examples, patient_column_error=f"{truth.source}: {problem}")
    return examples


def _build_examples(
    predictions: Table,
    labeled: labeled_table.LabeledTable,
    scores: np.ndarray,
    hierarchy: Hierarchy,
    options: ReadOptions,
    table_notes: Sequence[str],
    truth: Table | None = None,
) -> Examples:
    """Combines `labeled` and `scores` with the node marginals, variances and inferred patients."""
    multi_label = options.task == MULTI_LABEL
    score_profile = ScoreProfile.from_scores(scores, bool(options.logits))
    scores, log_odds = convert_logits(scores, multi_label) if options.logits else (scores, None)
    marginals, node_notes = read_node_columns(predictions, scores, hierarchy, multi_label, options)
    notes = [*dict.fromkeys(table_notes), *node_notes]
    patient_ids, patient_error = labeled.patient_ids, ""
    if patient_ids is not None:
        if missing_count := int((patient_ids == "").sum()):
            notes.append(f"{missing_count:,} examples name no patient, and each counts as its own.")
    elif truth is not None and not options.patient_column:
        if (patient_ids := infer_patient_ids(labeled.ids)) is not None:
            patient_ids = labeled_table.normalize_patient_ids(patient_ids)
            notes.append(
                f"The ids name the patients, of whom there are {patient_ids.nunique():,}. If they "
                f"do not, pass --patient-column {NO_COLUMN}."
            )
        else:
            patient_error = _describe_unread_patient_column((truth, predictions), hierarchy)
    epistemic, epistemic_notes = _read_epistemic(predictions, hierarchy)
    return Examples(
        ids=labeled.ids,
        patient_ids=patient_ids,
        probabilities=scores,
        truth=labeled.to_truth(options.task),
        hierarchy=hierarchy,
        multi_label=multi_label,
        node_marginals=marginals,
        metadata=labeled.metadata,
        notes=notes + epistemic_notes,
        epistemic=epistemic,
        log_odds=log_odds,
        patient_column_error=patient_error,
        has_inferred_patients=patient_ids is not None and labeled.patient_ids is None,
        score_profile=score_profile,
    )


def _describe_unread_patient_column(tables: Sequence[Table], hierarchy: Hierarchy) -> str:
    """Returns an error message if an unread column may identify patients, and otherwise ""."""
    label_keys = {names.normalize_label(name) for name, _ in hierarchy.edges}
    label_keys |= {names.normalize_label(f"prob_{label}") for label in hierarchy.labels}
    for table in tables:
        columns = table.list_named_columns()
        unread = [name for name in columns if names.normalize_label(name) not in label_keys]
        if column := find_unused_patient_column(table.frame, unread):
            return (
                f"{table.source}: the column {column!r} gives one id to several examples. If it "
                "identifies patients, intervals that ignore it are too narrow: set "
                f"`patient_column` (--patient-column {column!r}). Otherwise pass "
                f"--patient-column {NO_COLUMN}."
            )
    return ""


def _read_epistemic(table: Table, hierarchy: Hierarchy) -> tuple[np.ndarray | None, list[str]]:
    """Returns the [N] mean epistemic variance of the findings if it is usable, and any note."""
    columns = {
        names.normalize_label(name[len(EPISTEMIC_PREFIX) :]): name
        for name in table.frame.columns
        if name.lower().startswith(EPISTEMIC_PREFIX)
    }
    if not columns:
        return None, []
    # A column for `No Finding` must not change which examples are referred.
    labels = list_finding_labels(hierarchy) or hierarchy.labels
    if missing := [label for label in labels if names.normalize_label(label) not in columns]:
        return None, [f"No column {EPISTEMIC_PREFIX}{missing[0]}, so no referral by epistemic."]
    variances = read_scores(table, [columns[names.normalize_label(label)] for label in labels])
    # A deterministic model's variances are all 0, and cannot rank examples.
    return variances.mean(axis=1) if variances.any() else None, []


def pool_studies(examples: Examples, studies: pd.Series | None, source: str) -> Examples:
    """Returns one example per study, with its images' mean probabilities and union of findings.

    Args:
      examples: One example per image.
      studies: [N] study names, unique within a patient; None reads them from the ids.
      source: The name of the truth table, for messages.
    """
    patients, notes = examples.patient_ids, list(examples.notes)
    if studies is None or patients is None:
        path_parts = examples.ids.str.extract(_STUDY_PATH)
        if path_parts[0].notna().all():
            patients = path_parts[0] if patients is None else patients
            studies = path_parts[1] if studies is None else studies
    if studies is None:
        raise InputError(
            f"{source}: the unit is the study, but the tables do not specify which study an image "
            f"is from. Add a column {names.STUDY_NAMES[0]!r}, or set `study_column` "
            "(--study-column)."
        )
    if missing_count := int((studies == "").sum()):
        notes.append(f"{missing_count:,} images name no study, and each counts as its own.")
        studies = studies.mask(studies == "", examples.ids)
    if patients is not None and patients.groupby(studies).nunique().max() > 1:
        studies = patients + "/" + studies
    study_indices, ids = pd.factorize(studies)
    reducer = _SegmentReducer(study_indices)

    truth, has_conflict = _pool_truth(examples, reducer, ids, source)
    is_implausible = has_conflict & (reducer.sizes > _MAX_PLAUSIBLE_STUDY_SIZE)
    if patients is None and is_implausible.any():
        study = is_implausible.argmax()
        raise InputError(
            f"{source}: the study {ids[study]!r} has {reducer.sizes[study]:,} images with "
            "different labels. If patients share that study name, add a column 'patient'."
        )
    notes.append(f"{len(study_indices):,} images were pooled into {len(ids):,} studies.")
    if count := has_conflict.sum():
        notes.append(f"In {count:,} studies the images' truth differs; any finding counts.")
    if patients is not None:
        patients = patients.iloc[reducer.first_rows].reset_index(drop=True)
    # Hard multi-label predictions are pooled like the truth, by their union.
    use_union = examples.has_hard_predictions and examples.multi_label
    scores, log_odds, mean = examples.probabilities, examples.log_odds, reducer.compute_mean
    metadata = {name: reducer.merge_text(text) for name, text in examples.metadata.items()}
    return dataclasses.replace(
        examples,
        ids=pd.Series(ids),
        patient_ids=patients,
        probabilities=reducer.reduce(np.maximum, scores) if use_union else mean(scores),
        truth=truth,
        node_marginals={node: mean(values) for node, values in examples.node_marginals.items()},
        metadata=pd.DataFrame(metadata),
        notes=notes,
        epistemic=None if examples.epistemic is None else mean(examples.epistemic),
        log_odds=None if log_odds is None else reducer.pool_log_odds(log_odds),
        unit=names.STUDY,
        study_indices=study_indices,
    )


class _SegmentReducer:
    """Reduces [N, ...] to [S, ...] by the [N] `segment_ids`, which are indices from 0."""

    def __init__(self, segment_ids: np.ndarray) -> None:
        self._segment_ids, self._order = segment_ids, np.argsort(segment_ids, kind="stable")
        self.sizes = np.bincount(segment_ids)
        self._starts = np.cumsum(self.sizes) - self.sizes
        self.first_rows = self._order[self._starts]

    def reduce(self, operation: np.ufunc, values: np.ndarray) -> np.ndarray:
        return operation.reduceat(values.T.take(self._order, axis=-1), self._starts, axis=-1).T

    def compute_mean(self, values: np.ndarray) -> np.ndarray:
        """Returns the means, rounded so that the order of summation does not break ties."""
        means = (self.reduce(np.add, values).T / self.sizes).T
        return np.where(means > 1e-7, means.round(14), means)

    def pool_log_odds(self, log_odds: np.ndarray) -> np.ndarray:
        """Returns the log-odds of the mean probability, accurate even where that rounds to 1."""
        log_positive, log_negative = -np.logaddexp(0, -log_odds), -np.logaddexp(0, log_odds)
        return self.reduce(np.logaddexp, log_positive) - self.reduce(np.logaddexp, log_negative)

    def merge_text(self, values: pd.Series) -> pd.Series:
        """Returns each segment's non-empty value, or "mixed" if it has several."""
        segments = values.mask(values == "").groupby(self._segment_ids)
        return segments.first().fillna("").mask(segments.nunique() > 1, "mixed")


def _pool_truth(
    examples: Examples, reducer: _SegmentReducer, ids: pd.Index, source: str
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the [S, L] truth, and bool [S]: whether a study's images disagree on a label."""
    labels = examples.hierarchy.labels
    truth = reducer.reduce(np.maximum, examples.truth)
    conflicts = (truth == 1) & reducer.reduce(np.logical_or, examples.truth == 0)
    # A study is normal only if all of its images are.
    truth[conflicts & np.isin([labels], get_normal_labels(examples.hierarchy))] = 0
    if not examples.multi_label and (has_two_classes := np.sum(truth == 1, axis=1) > 1).any():
        study = has_two_classes.argmax()
        first, second = (labels[index] for index in np.flatnonzero(truth[study] == 1)[:2])
        raise InputError(
            f"{source}: the study {ids[study]!r} has images of both {first!r} and {second!r}, "
            "but a study can have only one class. Correct its truth, or score by image."
        )
    return truth, conflicts.any(axis=1)
