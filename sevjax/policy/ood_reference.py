"""In-distribution reference scores, for out-of-distribution (OOD) tests of examples and batches."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import pandas as pd
import scipy

# Caps the policy's size. The cap rises if fewer than `MIN_TAIL_COUNT` would exceed the threshold.
MAX_SCORE_COUNT, MIN_TAIL_COUNT = 2000, 20


@dataclasses.dataclass(frozen=True, eq=False)
class OodReference:
    """The OOD scores of held-out, in-distribution examples. A higher score is more atypical.

    Attributes:
      scores: The scores, sorted so that none can be linked to a patient.
      effective_patient_count: Their effective sample size, from `count_effective_patients`.

    Example:
      >>> reference = OodReference.from_scores(np.arange(19.0), np.arange(19), flag_rate=0.05)
      >>> reference.compute_p_values(np.array([9.5, 30.0])).tolist()
      [0.5, 0.05]
    """

    scores: np.ndarray
    effective_patient_count: float

    @classmethod
    def from_scores(cls, scores: np.ndarray, patients: np.ndarray, flag_rate: float) -> Self:
        """Subsamples `scores` [N] for a flag with a false positive rate of `flag_rate`."""
        max_count = max(MAX_SCORE_COUNT, math.ceil(MIN_TAIL_COUNT / flag_rate))
        rows = np.random.default_rng(0).permutation(len(scores))[:max_count]
        sorted_scores = np.sort(scores[rows].astype(np.float32))
        return cls(sorted_scores, count_effective_patients(patients[rows]))

    def compute_p_values(self, scores: np.ndarray) -> np.ndarray:
        """Returns conformal p-values. For an in-distribution example, P(p <= alpha) <= alpha."""
        tail_count = len(self.scores) - np.searchsorted(self.scores, scores.astype(np.float32))
        return (tail_count + 1) / (len(self.scores) + 1)

    def compute_threshold(self, flag_rate: float) -> float | None:
        """Returns the score above which p <= `flag_rate`, or None if no p-value is that small."""
        count = len(self.scores)
        tail_count = np.count_nonzero(np.arange(1, count + 1) / (count + 1) <= flag_rate)
        return float(self.scores[-tail_count]) if tail_count else None

    def compute_auroc(self, scores: np.ndarray) -> float:
        """Returns the AUROC of `scores` against the reference scores. Ties count as half."""
        scores = scores.astype(np.float32)
        below = sum(np.searchsorted(self.scores, scores, side) for side in ("left", "right"))
        return float(np.mean(below) / (2 * len(self.scores)))

    def compute_batch_p_value(self, auroc: float, patient_count: float) -> float:
        """Returns the p-value of `auroc` for a batch with an effective size of `patient_count`.

        This is the one-sided Mann-Whitney test. A normalized rank is uniform, with variance 1 / 12,
        and in the worst case all examples of a patient have the same rank. Assuming this for both
        samples bounds the AUROC's variance under any within-patient correlation.
        """
        std = math.sqrt((1 / patient_count + 1 / self.effective_patient_count) / 12)
        return float(scipy.special.ndtr((0.5 - auroc) / std))

    def to_json(self) -> dict[str, Any]:
        # `str` gives the shortest decimal that round-trips to the same float32.
        scores = [float(str(score)) for score in self.scores]
        return {"scores": scores, "patients": self.effective_patient_count}

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> Self:
        return cls(np.array(content["scores"], np.float32), float(content["patients"]))


def count_effective_patients(patients: np.ndarray) -> float:
    """Returns Kish's effective sample size for examples that are clustered by `patients` [N]."""
    sizes = np.bincount(pd.factorize(patients)[0])
    return float(sizes.sum() ** 2 / np.square(sizes).sum())
