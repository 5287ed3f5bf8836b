"""The risk bounds that a user can request, and the guarantees that are fitted for them."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, Self

from sevjax.core.hierarchy import Hierarchy
from sevjax.errors import InputError, suggest_closest_match
from sevjax.files.names import normalize_label
from sevjax.policy.rules import is_normal_class_ambiguous, list_finding_labels

DEFAULT_CONFIDENCE = 0.95
_NORMAL_LABELS_OPTION = "`normal_labels` (--normal-labels; in training, evaluation.normal_labels)"
RiskKind = Literal["missed_share", "recall", "rule_out"]


class RiskBound(NamedTuple):
    """An upper bound on a risk, which is the mean over patients of a loss in [0, 1].

    Attributes:
      kind: The loss. "missed_share" is the fraction of an example's findings that are not
        predicted, "recall" is a miss of `label`, and "rule_out" is the dismissal of an example with
        a finding.
      max_risk: The largest permitted risk. For a recall of 95% it is 0.05.
      label: The label of a "recall" bound.
    """

    kind: RiskKind
    max_risk: float
    label: str | None = None


class Guarantee(NamedTuple):
    """A risk bound, and the operating point that was fitted to satisfy it.

    Attributes:
      operating_point: The decision miss cost ("missed_share"), the label's probability threshold
        ("recall"), or the threshold on the probability of any finding ("rule_out").
      patient_count: The number of calibration patients on whom the loss is defined.
    """

    bound: RiskBound
    operating_point: float
    patient_count: int

    def to_json(self) -> dict[str, Any]:
        bound = {"kind": self.bound.kind, "allowed": self.bound.max_risk, "label": self.bound.label}
        return bound | {"setting": self.operating_point, "patients": self.patient_count}

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> Self:
        bound = RiskBound(kind=content["kind"], max_risk=content["allowed"], label=content["label"])
        operating_point = float(content["setting"])
        return cls(bound=bound, operating_point=operating_point, patient_count=content["patients"])


@dataclasses.dataclass(frozen=True)
class RequestedBounds:
    """The risk bounds that a user requests. `sevjax.calibrate` documents the fields."""

    max_missed: float | None = None
    min_recall: Mapping[str, float] = dataclasses.field(default_factory=dict)
    rule_out: float | None = None
    confidence: float = DEFAULT_CONFIDENCE

    def __post_init__(self) -> None:
        rates = {"`max_missed` (--max-missed)": self.max_missed}
        rates["`rule_out` (--rule-out)"] = self.rule_out
        for label, recall in self.min_recall.items():
            rates[f"`min_recall` (--min-recall) of {label}"] = recall
        for name, rate in rates.items():
            if rate is not None and not 0 < rate < 1:
                raise InputError(f"{name} is {rate:g}; it must be above 0 and below 1.")
        if not 0.5 <= self.confidence < 1:
            raise InputError(
                f"`confidence` (--confidence) is {self.confidence:g}; it must be in [0.5, 1)."
            )

    def __bool__(self) -> bool:
        return bool(self.max_missed or self.min_recall or self.rule_out)

    def resolve_bounds(self, hierarchy: Hierarchy, multi_label: bool) -> list[RiskBound]:
        """Returns the requested bounds. Raises InputError if one does not apply to the labels."""
        bounds, findings = [], list_finding_labels(hierarchy)
        if not findings:
            raise InputError(
                f"A guarantee needs a finding, but every label is normal: {hierarchy.labels[0]!r}. "
                "Add a finding's probabilities or, for a binary task, omit `task` (--task)."
            )
        if self.max_missed:
            bounds.append(RiskBound(kind="missed_share", max_risk=self.max_missed))
        labels_by_key = {normalize_label(label): label for label in hierarchy.labels}
        for name, recall in self.min_recall.items():
            if (label := labels_by_key.get(normalize_label(name))) is None:
                raise InputError(
                    f"`min_recall` (--min-recall) names {name!r}, which is not a predicted label."
                    f"{suggest_closest_match(name, hierarchy.labels)} To use an inner node as a "
                    "label, list it in `labels` (--labels)."
                )
            if label not in findings:
                raise InputError(
                    f"`min_recall` (--min-recall) needs a finding; got {label!r}. If it is one, "
                    "omit it from a list of `normal_labels` (--normal-labels)."
                )
            bounds.append(RiskBound(kind="recall", max_risk=round(1 - recall, 12), label=label))
        if self.rule_out:
            if not multi_label and len(findings) == len(hierarchy.labels):
                raise InputError(
                    "`rule_out` (--rule-out) needs a normal class, but every class is a finding. "
                    f"Name it in {_NORMAL_LABELS_OPTION}."
                )
            bounds.append(RiskBound(kind="rule_out", max_risk=round(1 - self.rule_out, 12)))
        return bounds


def validate_normal_class(hierarchy: Hierarchy, multi_label: bool, subject: str) -> None:
    """Raises InputError if either of two classes may be the normal one, which `subject` needs."""
    if is_normal_class_ambiguous(hierarchy, multi_label):
        first, second = hierarchy.labels
        raise InputError(
            f"{subject} depends on which class means no finding: {first!r} or {second!r}? Name it "
            f"in {_NORMAL_LABELS_OPTION}, or pass 'none' there if both are findings."
        )
