"""`Examples`: the probabilities, truth and metadata from which every report is computed."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from sevjax.core.hierarchy import Hierarchy
from sevjax.files.names import IMAGE

MULTI_LABEL, SINGLE_LABEL = "multi-label", "single-label"
_MAX_PROFILE_DECIMALS = 6
_MAX_PROFILE_VALUES = 100_000


class ScoreProfile(NamedTuple):
    """The kind and the precision of a table's scores, before any conversion or pooling.

    Attributes:
      are_logits: Whether they were read as logits.
      is_unit_range: Whether they all lie in [0, 1].
      row_count: The number of evenly spaced rows that were inspected.
      rounded_counts: At index d, the number of those rows whose values have at most d decimals.
    """

    are_logits: bool
    is_unit_range: bool
    row_count: int
    rounded_counts: tuple[int, ...]

    @classmethod
    def from_scores(cls, scores: np.ndarray, are_logits: bool) -> Self:
        sample = scores[:: scores.size // _MAX_PROFILE_VALUES + 1]
        counts = []
        for decimals in range(_MAX_PROFILE_DECIMALS):
            # The tolerance covers rounded values that were stored in float32.
            is_rounded = np.isclose(sample, sample.round(decimals), rtol=1e-7 * decimals, atol=0)
            counts.append(int(is_rounded.all(axis=1).sum()))
        is_unit_range = bool(((scores >= 0) & (scores <= 1 + 1e-6)).all())
        return cls(
            are_logits=are_logits,
            is_unit_range=is_unit_range,
            row_count=len(sample),
            rounded_counts=tuple(counts),
        )

    @property
    def decimals(self) -> int:
        """The number of decimals that every value is rounded to, or 6 if it is higher."""
        return sum(count < self.row_count for count in self.rounded_counts)

    def to_json(self) -> dict[str, Any]:
        return {
            "logits": self.are_logits,
            "unit_range": self.is_unit_range,
            "rows": self.row_count,
            "rounded": self.rounded_counts,
        }

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> Self:
        counts = tuple(int(content["rounded"][index]) for index in range(_MAX_PROFILE_DECIMALS))
        return cls(
            are_logits=content["logits"],
            is_unit_range=content["unit_range"],
            row_count=int(content["rows"]),
            rounded_counts=counts,
        )


@dataclasses.dataclass(frozen=True)
class Examples:
    """N examples in the order of the predictions, with the L labels of `hierarchy`.

    Attributes:
      patient_ids: Normalized patient ids, "" where missing; None if there are none.
      probabilities: float64 [N, L].
      truth: int8 [N, L] of 1, 0 and -1. Unless `multi_label`, each row is one-hot or all -1.
      node_marginals: The `node:` columns, each [N], by node index.
      metadata: Sex, age and view where present, and the `group_by` columns, as text.
      notes: Descriptions of how the input was interpreted, for the report.
      epistemic: [N], the mean of the findings' `epistemic:` columns, if any.
      log_odds: [N, L], if the predictions were logits.
      has_hard_predictions: Whether the predictions were class names, so `probabilities` is 0 or 1.
      patient_column_error: The error to raise if intervals are requested, when an unread column or
        the form of the ids may identify patients.
      has_inferred_patients: Whether the patients were inferred from the format of the ids.
      extra_score_keys: The keys of the predictions' unscored probability columns.
      group_by: The columns that define subgroups.
      unit: "image" or "study".
      study_indices: For the unit "study", the example index of each row of the predictions.
      score_profile: The kind and the precision of the scores, if they were read from a table.
    """

    ids: pd.Series
    patient_ids: pd.Series | None
    probabilities: np.ndarray
    truth: np.ndarray
    hierarchy: Hierarchy
    multi_label: bool
    node_marginals: dict[int, np.ndarray]
    metadata: pd.DataFrame
    notes: list[str]
    epistemic: np.ndarray | None = None
    log_odds: np.ndarray | None = None
    has_hard_predictions: bool = False
    patient_column_error: str = ""
    has_inferred_patients: bool = False
    extra_score_keys: tuple[str, ...] = ()
    group_by: tuple[str, ...] = ()
    unit: str = IMAGE
    study_indices: np.ndarray | None = None
    score_profile: ScoreProfile | None = None

    def __len__(self) -> int:
        return len(self.truth)

    @property
    def ranking_scores(self) -> np.ndarray:
        """[N, L] scores for ranking metrics: the log-odds if known, since those do not saturate."""
        return self.probabilities if self.log_odds is None else self.log_odds


def get_patient_indices(examples: Examples) -> np.ndarray:
    """Returns int [N] patient indices in sorted order. A missing id counts as a new patient."""
    keys = examples.ids
    if examples.patient_ids is not None:
        keys = ("patient " + examples.patient_ids).where(examples.patient_ids != "", "id " + keys)
    return pd.factorize(keys, sort=True)[0]
