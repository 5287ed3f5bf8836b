"""The decision policy: its definition, validation and fitting, and the columns that it outputs."""

import dataclasses
import json
import math
import os
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import pandas as pd

from sevjax.core.chunking import map_rows
from sevjax.core.hierarchy import Hierarchy
from sevjax.core.metrics import find_best_f1_thresholds
from sevjax.core.severity import DEFAULT_MISS_COST, shared_height
from sevjax.errors import InputError, validate_choice
from sevjax.files.migrations import upgrade_policy
from sevjax.files.names import IMAGE, STUDY, UNITS
from sevjax.files.storage import FORMAT_VERSION, write_json
from sevjax.policy import rules
from sevjax.policy.guarantees import DEFAULT_CONFIDENCE, Guarantee, RiskKind
from sevjax.policy.ood_reference import OodReference
from sevjax.policy.recalibration import Recalibration, compute_node_marginals, fit_recalibration
from sevjax.policy.rules import CRM, HEDGED, Costs, Decisions, get_finding_node_mask
from sevjax.schemas.examples import ScoreProfile
from sevjax.schemas.report import NONE, PER_NODE, SHARED, TEMPERATURE, TEMPERATURE_BIAS

POLICY_KIND = "sevjax policy"
_INEFFECTIVE_MISS_COST_NOTE = (
    "Each error here is one miss and one false alarm, so the miss cost changes only the hedged "
    "rule. To weight misses, set a normal class (--normal-labels), a harm or a cost matrix."
)


@dataclasses.dataclass(frozen=True, eq=False)
class Policy:
    """Maps a model's probabilities to decisions. It is fitted once and applied without labels.

    Reports, validation, searches, `decide` and `predict` all use this class, so their decisions
    agree. Create one with `sevjax.calibrate`, or read one with `sevjax.load_policy`.

    Attributes:
      hierarchy: The labels, their tree, the per-node harm weights and the normal labels.
      multi_label: Whether an example may have any number of labels, including none.
      costs: The miss cost, and an optional cost matrix or ordinal grades.
      rule: "crm" (conditional risk minimization), or "hedged", which may predict an inner node.
      inclusive_parents: The labels whose probability already includes their descendants.
      reads_node_columns: Whether the marginals come from a table's `node:` columns, as in a run.
      recalibration: The map applied to node marginals that no table supplies.
      tuned_thresholds: The `tuned` baseline's thresholds [L], if fitted on validation data.
      refer_above: The expected severity above which an example is referred to a human.
      unfamiliar_signal: The name of the model output used as the out-of-distribution (OOD) score.
      unfamiliar_above: The OOD threshold. It and `refer_above` are None if too few examples were
        available to fit them.
      familiar: The in-distribution OOD scores, for p-values. A run of format 1 may have none.
      guarantees: The fitted risk-control guarantees.
      confidence: The probability, over the sample of calibration patients, that all of them hold.
      other_scores: The prediction table's probability columns that the policy ignores.
      calibrated_on: Hashes of some calibration examples, used to detect in-sample evaluation.
      asymmetric_costs: Whether a normal class of single-label data is costed as the empty set, so
        that the miss cost applies. It is False in policies that were stored without it.
      unit: "image" or "study": what one calibration example was, if that is known.
      scores: The kind and the precision of the calibration scores, if they are known.

    Example:
      >>> policy = sevjax.Policy(sevjax.load_hierarchy("flat", ["Mass", "Nodule"]), True)
      >>> sevjax.apply_policy(policy, np.array([[0.3, 0.2]]))["decision"].tolist()
      ['Mass']
    """

    hierarchy: Hierarchy
    multi_label: bool
    costs: Costs = dataclasses.field(default_factory=Costs)
    rule: str = CRM
    inclusive_parents: tuple[str, ...] = ()
    reads_node_columns: bool = False
    recalibration: Recalibration = dataclasses.field(default_factory=Recalibration)
    tuned_thresholds: np.ndarray | None = None
    refer_above: float | None = None
    unfamiliar_signal: str | None = None
    unfamiliar_above: float | None = None
    familiar: OodReference | None = dataclasses.field(default=None, repr=False)
    guarantees: tuple[Guarantee, ...] = ()
    confidence: float = DEFAULT_CONFIDENCE
    other_scores: tuple[str, ...] = ()
    calibrated_on: tuple[int, ...] = dataclasses.field(default=(), repr=False)
    asymmetric_costs: bool = True
    unit: str | None = None
    scores: ScoreProfile | None = dataclasses.field(default=None, repr=False)

    def __post_init__(self) -> None:
        validate_choice("`rule` (--rule)", self.rule, rules.RULES)
        if self.rule == HEDGED and self.costs.matrix is not None:
            raise InputError("`rule='hedged'` (--rule) needs a hierarchy, not `costs` or `grades`.")

    def replace(self, **changes: Any) -> "Policy":
        return dataclasses.replace(self, **changes)

    @property
    def name(self) -> str:
        """The key of this policy's decisions under a report's "rules"."""
        alters_decisions = any(guarantee.bound.kind != "rule_out" for guarantee in self.guarantees)
        return "policy" if alters_decisions else self.rule

    @property
    def normal_labels(self) -> tuple[str, ...]:
        """The labels that mean no finding."""
        return rules.get_normal_labels(self.hierarchy)

    @property
    def is_asymmetric(self) -> bool:
        """Whether `asymmetric_costs` applies: classes, some of them normal, and no cost matrix."""
        has_both_kinds = 0 < len(self.normal_labels) < len(self.hierarchy.labels)
        has_tree_costs = not self.multi_label and self.costs.matrix is None
        return self.asymmetric_costs and has_tree_costs and has_both_kinds

    def get_miss_cost_notes(self) -> list[str]:
        """Returns a report note if a non-default miss cost has no effect."""
        has_effect = self.multi_label or self.hierarchy.harms or self.is_asymmetric
        is_default = self.costs.miss_cost == DEFAULT_MISS_COST
        return [] if has_effect or is_default else [_INEFFECTIVE_MISS_COST_NOTE]

    def resolve_unit(self, unit: str | None) -> str | None:
        """Returns the unit to apply the policy to. Rejects a `unit` that it does not hold for."""
        required = self.unit if self.guarantees or self.unit == STUDY else None
        if unit and required and unit != required:
            raise InputError(
                f"The policy was fitted by {required}, so it does not hold by {unit}. Omit `unit` "
                f"(--unit), or calibrate a policy with --unit {unit}."
            )
        return STUDY if required == STUDY else unit or required

    def to_image_policy(self) -> "Policy":
        """Returns the policy for single images, without any guarantee that is fitted by study."""
        return self.replace(guarantees=(), unit=IMAGE) if self.unit == STUDY else self

    def compute_raw_marginals(self, probabilities: np.ndarray) -> np.ndarray:
        """Returns the uncalibrated node marginals, float32 [N, V], of `probabilities` [N, L]."""
        if not self.multi_label:
            totals = probabilities.sum(axis=1, keepdims=True)
            probabilities = probabilities / np.maximum(totals, 1e-30)
        tree = self.hierarchy
        return compute_node_marginals(probabilities, tree, self.multi_label, self.inclusive_parents)

    def recalibrate(self, raw_marginals: np.ndarray) -> np.ndarray:
        """Returns the recalibrated node marginals, float32 [N, V], of `raw_marginals` [N, V]."""
        return self.recalibration.apply(raw_marginals, self.hierarchy)

    def compute_marginals(
        self, probabilities: np.ndarray, node_columns: Mapping[int, np.ndarray]
    ) -> np.ndarray:
        """Returns the final marginals, given a table's `node:` columns by node index."""
        marginals = self.compute_raw_marginals(probabilities)
        if not self.reads_node_columns:
            return self.recalibrate(marginals)
        if not node_columns:
            raise InputError(
                "The policy requires a run's `node:` columns, but they are missing from these "
                "predictions or inconsistent with the probabilities. Pass the run's unedited table."
            )
        for node, column in node_columns.items():
            marginals[:, node] = column
        return marginals

    def decide(
        self, marginals: np.ndarray, full_row_count: int = 0
    ) -> tuple[Decisions, np.ndarray]:
        """Returns the decisions for recalibrated `marginals` [N, V] and their expected costs [N].

        See `iterate_chunks` for `full_row_count`.
        """
        inputs, matrix = ([marginals], self.hierarchy), self.costs.matrix
        cost_options: dict[str, Any] = {
            "miss_cost": self.costs.miss_cost,
            "matrix": None if matrix is None else jax.device_put(matrix.astype(np.float32)),
            "asymmetric": self.is_asymmetric,
        }
        if not self.multi_label and self.name == CRM:
            ranking, risks = map_rows(rules.rank_classes, *inputs, **cost_options)
            return Decisions.from_ranking(ranking, len(self.hierarchy.labels)), risks
        predicted_mask, risks = map_rows(
            rules.predict_label_sets,
            *inputs,
            full_row_count=full_row_count,
            rule=self.rule,
            multi_label=self.multi_label,
            decision_miss_cost=self._get_operating_point("missed_share"),
            label_thresholds=self._get_label_thresholds(),
            **cost_options,
        )
        return Decisions(predicted_mask), risks

    def compute_finding_probability(self, marginals: np.ndarray) -> np.ndarray:
        """Returns the probability [N] of at least one finding, which is the rule-out score."""
        is_finding = get_finding_node_mask(self.hierarchy)[: len(self.hierarchy.labels)]
        q = np.ascontiguousarray(marginals[:, np.flatnonzero(is_finding)], np.float64)
        return 1 - np.prod(1 - q, axis=1) if self.multi_label else q.sum(axis=1)

    def compute_rule_out_mask(
        self, marginals: np.ndarray, decisions: Decisions
    ) -> np.ndarray | None:
        """Returns the rule-out mask [N], if any. It is False wherever a finding is predicted."""
        if (threshold := self._get_operating_point("rule_out")) is None:
            return None
        is_finding = get_finding_node_mask(self.hierarchy)[: decisions.predicted_mask.shape[1]]
        is_below = self.compute_finding_probability(marginals) < threshold
        return is_below & ~decisions.predicted_mask[:, is_finding].any(axis=1)

    def compute_confusion_cost(self, true: np.ndarray, decided: np.ndarray) -> np.ndarray:
        """Returns the cost of predicting label index `decided` for `true`. The two broadcast."""
        if self.costs.matrix is not None:
            return self.costs.matrix[true, decided]
        cost = self.hierarchy.distance(true, decided).astype(np.float64)
        if not (self.hierarchy.harms or self.is_asymmetric):
            return cost
        harm = self.hierarchy.distance(true, decided, self.hierarchy.node_harms)
        if self.is_asymmetric:
            # A normal class is the empty set, which shares no edge with a finding's path.
            is_finding = get_finding_node_mask(self.hierarchy)
            path_harms = np.asarray(shared_height(self.hierarchy.node_harms, self.hierarchy))
            harm = np.where(is_finding[decided], harm, path_harms[true]) * is_finding[true]
            cost = np.where(is_finding[true], cost, self.hierarchy.height) * is_finding[decided]
            harm = harm.astype(np.float64)
        return (self.costs.miss_cost * harm + cost) / (1 + self.costs.miss_cost)

    def _get_operating_point(self, kind: RiskKind) -> float | None:
        points = (item.operating_point for item in self.guarantees if item.bound.kind == kind)
        return next(points, None)

    def _get_label_thresholds(self) -> np.ndarray | None:
        recalls = [guarantee for guarantee in self.guarantees if guarantee.bound.kind == "recall"]
        by_label = {guarantee.bound.label: guarantee.operating_point for guarantee in recalls}
        thresholds = [by_label.get(label, np.inf) for label in self.hierarchy.labels]
        return np.array(thresholds, np.float32) if recalls else None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the policy to `path` as JSON, for `sevjax.load_policy` and `--policy`."""
        write_json(path, self.to_json())

    def to_json(self) -> dict[str, Any]:
        thresholds = self.tuned_thresholds
        return {
            "format": FORMAT_VERSION,
            "kind": POLICY_KIND,
            "hierarchy": self.hierarchy.to_json(),
            "multi_label": self.multi_label,
            "costs": self.costs.to_json(),
            "rule": self.rule,
            "inclusive_parents": self.inclusive_parents,
            "reads_node_columns": self.reads_node_columns,
            "recalibration": self.recalibration.to_json(),
            "tuned_thresholds": None if thresholds is None else thresholds.tolist(),
            "refer_above": self.refer_above,
            "unfamiliar_signal": self.unfamiliar_signal,
            "unfamiliar_above": self.unfamiliar_above,
            "familiar": self.familiar and self.familiar.to_json(),
            "guarantees": [guarantee.to_json() for guarantee in self.guarantees],
            "confidence": self.confidence,
            "other_scores": self.other_scores,
            "calibrated_on": self.calibrated_on,
            "normal_labels": self.normal_labels,
            "asymmetric_costs": self.asymmetric_costs,
            "unit": self.unit,
            "scores": self.scores and self.scores.to_json(),
        }

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> "Policy":
        content = upgrade_policy(content)
        thresholds, ood_reference = content["tuned_thresholds"], content["familiar"]
        hierarchy = Hierarchy.from_json(content["hierarchy"])
        policy = cls(
            hierarchy=rules.ensure_normal_labels(hierarchy, content["normal_labels"]),
            multi_label=content["multi_label"],
            costs=Costs.from_json(content["costs"]),
            rule=content["rule"],
            inclusive_parents=tuple(content["inclusive_parents"]),
            reads_node_columns=content["reads_node_columns"],
            recalibration=Recalibration.from_json(content["recalibration"]),
            tuned_thresholds=None if thresholds is None else np.array(thresholds, np.float64),
            refer_above=content["refer_above"],
            unfamiliar_signal=content["unfamiliar_signal"],
            unfamiliar_above=content["unfamiliar_above"],
            familiar=ood_reference and OodReference.from_json(ood_reference),
            guarantees=tuple(map(Guarantee.from_json, content["guarantees"])),
            confidence=content["confidence"],
            other_scores=tuple(content["other_scores"]),
            calibrated_on=tuple(content["calibrated_on"]),
            asymmetric_costs=content["asymmetric_costs"],
            unit=content["unit"],
            scores=content["scores"] and ScoreProfile.from_json(content["scores"]),
        )
        if unknown_keys := content.keys() - policy.to_json().keys():
            raise ValueError(f"unknown key {min(unknown_keys)!r}")
        return policy


def validate_policy(policy: Policy) -> Policy:
    """Returns `policy`, or raises a ValueError that names its first invalid field."""
    tree, costs, recalibration = policy.hierarchy, policy.costs, policy.recalibration
    label_count, hashes = len(tree.labels), policy.calibrated_on
    shapes = {NONE: (0,), SHARED: (1, 3), PER_NODE: (len(tree.nodes), 3), TEMPERATURE: (1, 1)}
    shapes[TEMPERATURE_BIAS] = (1, 1 + label_count)
    checks = {
        "multi_label": isinstance(policy.multi_label, bool),
        "reads_node_columns": isinstance(policy.reads_node_columns, bool),
        "asymmetric_costs": isinstance(policy.asymmetric_costs, bool),
        "unit": policy.unit in (None, *UNITS),
        "inclusive_parents": set(policy.inclusive_parents) <= set(tree.parent_labels),
        "miss_cost": 0 < costs.miss_cost < math.inf,
        "matrix": _is_valid_array(costs.matrix, (label_count, label_count)),
        "grades": _is_valid_array(costs.grades, (label_count,)),
        "recalibration": recalibration.method in shapes
        and _is_valid_array(np.array(recalibration.weights, float), shapes[recalibration.method]),
        "tuned_thresholds": policy.tuned_thresholds is None
        or len(policy.tuned_thresholds) == label_count,
        "refer_above": isinstance(policy.refer_above, float | int | None),
        "unfamiliar_above": isinstance(policy.unfamiliar_above, float | int | None),
        "confidence": isinstance(policy.confidence, float) and 0 < policy.confidence < 1,
        "guarantees": all(_is_valid_guarantee(item, policy) for item in policy.guarantees),
        "calibrated_on": all(isinstance(value, int) and 0 <= value < 2**64 for value in hashes),
    }
    if invalid_fields := [name for name in checks if not checks[name]]:
        raise ValueError(f"{invalid_fields[0]} is invalid")
    return policy


def _is_valid_array(values: np.ndarray | None, shape: tuple[int, ...]) -> bool:
    return values is None or (values.shape == shape and bool(np.isfinite(values).all()))


def _is_valid_guarantee(guarantee: Guarantee, policy: Policy) -> bool:
    kind, max_risk, label = guarantee.bound
    labels_by_kind = {"missed_share": [None], "rule_out": [None], "recall": policy.hierarchy.labels}
    is_known = label in labels_by_kind.get(kind, ())
    return is_known and 0 < max_risk < 1 and 0 <= guarantee.operating_point < math.inf


def fit_policy(
    policy: Policy,
    probabilities: np.ndarray,
    truth: np.ndarray,
    patients: np.ndarray,
    raw_marginals: np.ndarray | None,
) -> Policy:
    """Returns `policy` with its recalibration and `tuned` thresholds fitted on these examples.

    Args:
      policy: The base policy, which supplies the hierarchy and the costs.
      probabilities: The label probabilities [N, L].
      truth: The labels [N, L]: 1, 0, or -1 for unknown.
      patients: The patient ids [N], of any type.
      raw_marginals: The node marginals [N, V], or None if they need no recalibration.
    """
    if not np.any(truth >= 0):
        return policy
    if policy.multi_label:
        policy = policy.replace(tuned_thresholds=find_best_f1_thresholds(probabilities, truth))
    if raw_marginals is None:
        return policy
    codes = np.unique(patients, return_inverse=True)[1]
    fitted = fit_recalibration(raw_marginals, truth, codes, policy.hierarchy, policy.multi_label)
    return policy.replace(recalibration=fitted)


def fit_flag_threshold(values: np.ndarray, flag_rate: float) -> float | None:
    """Returns the threshold that `flag_rate` of new values exceed, or None if `values` are too few.

    A new value exceeds the k-th smallest of n with probability 1 − k / (n + 1), which is Weibull's
    plotting position. So the smallest attainable `flag_rate` is 1 / (n + 1).
    """
    if (len(values) + 1) * flag_rate < 1:
        return None
    return float(np.quantile(values, 1 - flag_rate, method="weibull"))


def build_decision_columns(policy: Policy, marginals: np.ndarray) -> dict[str, Any]:
    """Returns `decision`, `expected_severity`, `refer` and, for a rule-out policy, `dismiss`."""
    decisions, risks = policy.decide(marginals)
    labels, nodes = policy.hierarchy.labels, policy.hierarchy.nodes
    names = (*labels, *nodes[len(labels) :])
    columns = {
        "decision": _join_label_names(decisions.predicted_mask, names, policy.multi_label),
        "expected_severity": risks,
        "refer": compute_flags(risks, policy.refer_above),
    }
    if (dismissed := policy.compute_rule_out_mask(marginals, decisions)) is None:
        return columns
    return columns | {"refer": columns["refer"] & ~dismissed, "dismiss": dismissed}


def compute_flags(values: np.ndarray, threshold: float | None) -> Any:
    """Returns `values > threshold`, or an array of missing values if `threshold` is None."""
    if threshold is None:
        return pd.array(np.full(len(values), None), dtype="boolean")
    return values > threshold


def format_flag_counts(table: pd.DataFrame) -> str:
    """Returns the comma-separated counts of true values in the flag columns of `table`."""
    counts = []
    for name, column in table.select_dtypes(bool).items():
        flag = str(name).rstrip("_")
        description = {"refer": "to refer", "dismiss": "dismissed"}.get(flag, flag)
        if column.isna().all():
            counts.append(f"`{name}` is empty, since too few examples were available to fit it")
        else:
            counts.append(f"{column.sum():,} {description}")
    return ", ".join(counts)


def _join_label_names(mask: np.ndarray, names: tuple[str, ...], multi_label: bool) -> Any:
    """Returns each row's names joined as `Mass|Nodule`, formatting each distinct row only once."""
    packed = np.ascontiguousarray(np.packbits(mask, axis=1))
    keys = packed.view(f"S{packed.shape[1]}").ravel()
    _, first_rows, codes = np.unique(keys, return_index=True, return_inverse=True)
    rows = [[names[index] for index in np.flatnonzero(mask[row])] for row in first_rows]
    # A JSON list delimits names that contain the separator.
    needs_quotes = multi_label and any("|" in name for name in names)
    texts = [json.dumps(row, ensure_ascii=False) if needs_quotes else "|".join(row) for row in rows]
    return pd.array(texts, dtype="str").take(codes)
