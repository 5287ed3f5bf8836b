"""Reads user-supplied costs: a miss cost, a cost matrix, or ordinal grades."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from sevjax.core.hierarchy import Hierarchy
from sevjax.errors import InputError, suggest_closest_match
from sevjax.files.names import normalize_class_value
from sevjax.policy.rules import Costs
from sevjax.schemas.examples import Examples
from sevjax.tables.io import format_location, parse_numeric_columns
from sevjax.tables.table import PREDICTIONS, load_table


def read_costs(
    hierarchy: Hierarchy,
    multi_label: bool,
    miss_cost: float,
    matrix: Any = None,
    grades: Sequence[str] | bool = False,
) -> Costs:
    """Returns the costs of errors on the labels of `hierarchy`.

    `grades` lists the labels from lowest to highest, or is True if their names are numbers. With
    neither a tree nor a `matrix`, confusing two grades costs the number of steps between them.
    """
    if not 0 < miss_cost < math.inf:
        raise InputError(f"The miss cost (--miss-cost) must be in (0, inf), not {miss_cost}.")
    if matrix is None and grades is False:
        return Costs(float(miss_cost))
    if multi_label:
        raise InputError(
            "A cost matrix and ordinal grades need one label per example, but these tables are "
            "multi-label. If they are not, set task='single-label' (--task single-label)."
        )
    labels, is_flat = hierarchy.labels, hierarchy.height == 1
    if hierarchy.harms and is_flat:
        raise InputError("`harm` cannot be combined with a cost matrix or grades. Use one matrix.")
    ranks = None if grades is False else _rank_grades(labels, grades)
    if matrix is not None:
        if not is_flat:
            raise InputError("A hierarchy and a cost matrix are mutually exclusive. Pass only one.")
        matrix = _read_matrix(matrix, labels)
    elif is_flat and ranks is not None:
        differences: np.ndarray = np.subtract.outer(ranks, ranks)
        matrix = np.abs(differences).astype(np.float64)
    return Costs(miss_cost=float(miss_cost), matrix=matrix, grades=ranks)


def complete_grade_scale(labels: Sequence[str]) -> list[str] | bool:
    """Returns the `grades` of `read_costs`: 0 to 3 for the labels 0, 1 and 3.

    An unused grade still counts as a step. Sparse labels, such as 10, 20 and 30, give True.
    """
    if not all(map(str.isdecimal, labels)):
        return True
    scale = range(min(map(int, labels)), max(map(int, labels)) + 1)
    has_small_gaps = len(labels) < len(scale) < 2 * len(labels) - 1
    return list(map(str, scale)) if has_small_gaps else True


def add_absent_grades(examples: Examples, grades: Sequence[str] | bool) -> Examples:
    """Returns single-label examples if hard predictions and truth have only one of `grades`.

    Such tables look like one binary label. If `grades` is True, the adjacent number is added.
    """
    label, *_ = examples.hierarchy.labels
    has_one_class = examples.has_hard_predictions and len(examples.hierarchy.edges) == 1
    if grades is False or not (has_one_class and examples.probabilities.all()):
        return examples
    if grades is True:
        grades = sorted([label, str(abs(int(label) - 1))], key=int) if label.isdecimal() else []
    labels = list(map(str, grades))
    if len(labels) < 2 or not examples.truth.all():
        return examples
    one_hot = np.arange(len(labels)) == _rank_grades([label], labels)
    return dataclasses.replace(
        examples,
        hierarchy=Hierarchy.flat(labels),
        multi_label=False,
        probabilities=examples.probabilities * one_hot,
        truth=np.where(examples.truth == 1, one_hot, np.int8(-1)),
    )


def _rank_grades(labels: Sequence[str], grades: Sequence[str] | bool) -> np.ndarray:
    if isinstance(grades, bool):
        try:
            grades = sorted(labels, key=float)
        except ValueError:
            raise InputError(
                "The labels are not numbers, so list them from lowest to highest: "
                f"reorder `grades` (--grades {','.join(labels[:10])})."
            ) from None
    return _find_label_indices(labels, list(map(str, grades)), "The list of grades has no entry")


def _find_label_indices(labels: Sequence[str], names: Sequence[str], prefix: str) -> np.ndarray:
    keys = list(map(normalize_class_value, names))
    indices = {key: index for index, key in enumerate(keys)}
    for label in labels:
        if normalize_class_value(label) not in indices:
            hint = suggest_closest_match(label, names)
            raise InputError(f"{prefix} for the label {label!r}.{hint} Add it.")
        if len(indices) < len(keys) and keys.count(normalize_class_value(label)) > 1:
            raise InputError(f"{prefix} that is unique to {label!r}. Remove the duplicates.")
    return np.array([indices[normalize_class_value(label)] for label in labels])


def _read_matrix(content: Any, labels: Sequence[str]) -> np.ndarray:
    """Returns [L, L] costs by true class, which the first column names, and by decision."""
    table = load_table(content, PREDICTIONS, "the cost matrix")
    if table.has_header:
        keys = set(map(normalize_class_value, labels))
        name_columns = [name for name in table.frame if normalize_class_value(name) not in keys]
        if not name_columns:
            raise InputError(f"{table.source} needs a first column that names the true classes.")
        names = max(
            (table.get_text(column).tolist() for column in reversed(name_columns[:2])),
            key=lambda values: len(keys & set(map(normalize_class_value, values))),
        )
    else:
        table = table.assign_header(labels)
        names = list(labels[: len(table.frame)])
    rows = _find_label_indices(labels, names, f"{table.source} has no row")
    indices = _find_label_indices(labels, list(table.frame), f"{table.source} has no column")
    columns = table.frame.columns[indices].tolist()
    matrix = parse_numeric_columns(table.frame, columns)[rows]
    for row, column in np.argwhere((matrix >= 0) & (matrix < matrix.diagonal()[:, None]))[:1]:
        raise InputError(
            f"{format_location(table.frame, rows[row], columns[column])}: this error costs "
            f"{matrix[row, column]:g}, less than the correct decision ({matrix[row, row]:g}). "
            "`costs` (--costs) are minimized. If these are rewards, subtract each from its row's "
            "diagonal value."
        )
    for row, column in np.argwhere(~(np.isfinite(matrix) & (matrix >= 0)))[:1]:
        location = format_location(table.frame, rows[row], columns[column])
        raise InputError(f"{location}: a cost must be a finite, non-negative number.")
    return matrix
