"""Scores a policy on the labels that it shares with an external dataset, through a label map."""

import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from sevjax.core.hierarchy import ROOT, Hierarchy
from sevjax.errors import InputError
from sevjax.metrics.bootstrap import describe_rates
from sevjax.metrics.outcomes import Evaluation, compute_outcome, evaluate_policy
from sevjax.policy.policy import Policy
from sevjax.policy.rules import (
    TOP_K,
    Costs,
    Decisions,
    ensure_normal_labels,
    get_finding_node_mask,
    get_normal_labels,
)
from sevjax.schemas.examples import Examples, get_patient_indices
from sevjax.schemas.report import CohortSummary, Report
from sevjax.tables.label_maps import NO_FINDING_TARGET, UNKNOWN_TARGET


class MappedTruth(NamedTuple):
    """The true labels of N external examples, under the model's label names.

    Attributes:
      columns: int8 [N] of 1, 0 and -1 for each model label and each inner node that is mapped to.
      shared_labels: The keys of `columns` that the external dataset annotates, in tree order.
      is_normal: The mask [N] of examples annotated as normal that have no finding in the tree.
    """

    columns: dict[str, np.ndarray]
    shared_labels: tuple[str, ...]
    is_normal: np.ndarray


def map_truth(
    truth: np.ndarray,
    label_map: Mapping[str, str],
    multi_label: bool,
    declared_normal: np.ndarray,
    tree: Hierarchy,
) -> MappedTruth:
    """Maps external `truth` to model labels. A missing label is unknown, except on normal examples.

    Args:
      truth: int8 [N, T], over the T external labels.
      label_map: The model's name for each external label, in order, from `read_label_map`.
      multi_label: False if each external example has exactly one class.
      declared_normal: The mask [N] of examples that the dataset declares normal without a label.
      tree: The model's hierarchy.
    """
    targets = np.array(list(label_map.values()), object)
    if not multi_label:
        # An example of an unmapped class may have any of the model's findings.
        is_unmapped = (truth[:, targets == UNKNOWN_TARGET] == 1).any(axis=1, keepdims=True)
        truth = np.where(is_unmapped, np.int8(-1), truth)
    normal_labels = get_normal_labels(tree)
    is_normal_label = np.array([name in (NO_FINDING_TARGET, *normal_labels) for name in targets])
    names = dict.fromkeys((*tree.labels, *tree.nodes[len(tree.labels) :]))
    columns = {name: _reduce_any(truth[:, targets == name]) for name in names if name in targets}
    has_finding = (truth[:, ~is_normal_label & (targets != UNKNOWN_TARGET)] == 1).any(axis=1)
    declared_normal = declared_normal | (truth[:, is_normal_label] == 1).any(axis=1)
    is_normal = declared_normal & ~has_finding

    missing = [label for label in tree.labels if label not in columns]
    normal_label = next(iter(normal_labels), None)
    if NO_FINDING_TARGET in targets and normal_label in columns:
        is_source = np.isin(targets, [NO_FINDING_TARGET, normal_label])
        columns[normal_label] = _reduce_any(truth[:, is_source])
    elif normal_label in missing and (declared_normal.any() or NO_FINDING_TARGET in targets):
        missing.remove(normal_label)
        is_abnormal = (truth[:, ~is_normal_label] == 1).any(axis=1)
        values = np.select([declared_normal, is_abnormal], [1, 0], -1)
        columns[normal_label] = values.astype(np.int8)
    shared = tuple(name for name in names if name in columns)
    columns |= dict.fromkeys(missing, np.where(is_normal, np.int8(0), np.int8(-1)))
    return MappedTruth(columns=columns, shared_labels=shared, is_normal=is_normal)


def _reduce_any(truth: np.ndarray) -> np.ndarray:
    """Reduces int8 `truth` [N, K] to [N]: 1 if any is 1, 0 if all are 0, and otherwise -1."""
    return np.where((truth == 1).any(axis=1), np.int8(1), truth.min(axis=1))


@dataclasses.dataclass(frozen=True)
class SharedLabels:
    """The K labels on which a model with L labels and V nodes is scored on an external dataset.

    A group that an external class maps to replaces its descendant labels, except those that are
    mapped to directly. The model still decides among all of its labels, and a group counts as
    predicted if any of its descendants is.

    Attributes:
      model_policy: The policy that makes the decisions.
      scoring_policy: Has the same costs over the K labels. It is `model_policy` if nothing differs.
    """

    model_policy: Policy
    scoring_policy: Policy

    @classmethod
    def from_truth(cls, policy: Policy, truth: MappedTruth) -> "SharedLabels":
        tree = policy.hierarchy
        groups = [name for name in truth.shared_labels if name not in tree.labels]
        is_grouped = tree.subtree_mask @ np.isin(tree.nodes, groups)
        labels = zip(tree.labels, is_grouped, strict=True)
        leaves = [label for label, grouped in labels if label in truth.shared_labels or not grouped]
        values = np.column_stack([truth.columns[name] for name in (*leaves, *groups)])
        # If an example may have several of the model's classes, or none, score as multi-label.
        has_one_class = (np.sum(values == 1, axis=1) == 1) | (values < 0).all(axis=1)
        multi_label = policy.multi_label or not has_one_class.all() or values.shape[1] == 1
        if (values < 0).all():
            raise InputError("No example has a known label under `label_map` (--label-map).")
        if not groups and multi_label == policy.multi_label:
            return cls(policy, policy)
        coarse = Hierarchy(labels=[*leaves, *groups], edges=tree.edges, harms=dict(tree.harms))
        finding_nodes = set(itertools.compress(tree.nodes, get_finding_node_mask(tree)))
        normal_labels = [name for name in leaves if name in policy.normal_labels]
        normal_labels += [name for name in groups if name not in finding_nodes]
        scoring = Policy(
            hierarchy=ensure_normal_labels(coarse, normal_labels),
            multi_label=multi_label,
            costs=Costs(policy.costs.miss_cost),
            rule=policy.rule,
            reads_node_columns=True,
            asymmetric_costs=policy.asymmetric_costs,
        )
        return cls(policy, scoring)

    @property
    def labels(self) -> tuple[str, ...]:
        return self.scoring_policy.hierarchy.labels

    @property
    def groups(self) -> list[str]:
        return [name for name in self.labels if name not in self.model_policy.hierarchy.labels]

    @property
    def is_identity(self) -> bool:
        return self.scoring_policy is self.model_policy

    def map_external_truth(self, truth: MappedTruth) -> np.ndarray:
        """Returns the external truth, int8 [N, K]. A group is positive if any descendant is."""
        values = np.column_stack([truth.columns[name] for name in self.labels])
        is_shared = np.isin(self.labels, truth.shared_labels)
        is_member = self._membership[self._node_indices] & is_shared[:, None]
        for index in range(len(self.labels) - len(self.groups), len(self.labels)):
            values[:, index] = _reduce_any(values[:, is_member[:, index]])
        return values

    def map_model_truth(self, truth: np.ndarray) -> np.ndarray:
        """Maps `truth` over the model's labels, int8 [N, L], to the scored labels [N, K]."""
        members = self._membership[: truth.shape[1]].T
        empty = np.zeros(len(truth), np.int8)
        columns = [_reduce_any(truth[:, mask]) if mask.any() else empty for mask in members]
        return np.column_stack(columns)

    def map_scores(self, p: np.ndarray, q: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Maps probabilities `p` [N, L] and final marginals `q` [N, V] to the scored hierarchy."""
        label_count, nodes = p.shape[1], self._node_indices
        if self.model_policy.multi_label:
            leaves = q[:, nodes]
            p = np.where(nodes[None] < label_count, p[:, nodes.clip(max=label_count - 1)], leaves)
        else:
            members = self._membership[:label_count]
            p, leaves = np.minimum(p @ members, 1), np.minimum(q[:, :label_count] @ members, 1)
        return p, np.column_stack([leaves, q[:, self._inner_indices]])

    def evaluate_decisions(self, examples: Examples, q: np.ndarray) -> Evaluation:
        """Evaluates `examples` over the K labels, using the decisions for model marginals `q`."""
        evaluation = evaluate_policy(examples, self.scoring_policy)
        if self.is_identity:
            return evaluation
        decisions, risks = self.model_policy.decide(q)
        mapped = self._map_decisions(decisions, examples.probabilities)
        rule = evaluation.default_rule
        ranked_by = evaluation.outcomes[rule].ranked_by
        outcome = compute_outcome(mapped, examples.truth, self.scoring_policy, ranked_by)
        return dataclasses.replace(
            evaluation,
            outcomes=evaluation.outcomes | {rule: outcome},
            decisions=mapped,
            uncertainty_scores=evaluation.uncertainty_scores | {"expected_severity": risks},
        )

    def _map_decisions(self, decisions: Decisions, p: np.ndarray) -> Decisions:
        tree, width = self.model_policy.hierarchy, decisions.predicted_mask.shape[1]
        mask = decisions.predicted_mask @ self._membership[:width]
        if width > len(tree.labels):
            # A hedged prediction above the scored labels remains an inner-node prediction.
            inner = self._inner_indices
            hedges = decisions.predicted_mask[:, inner] & ~self._membership[inner].any(axis=1)[None]
            return Decisions(np.column_stack([mask, hedges]))
        if decisions.ranking is None or self.scoring_policy.multi_label:
            return Decisions(mask)
        return Decisions(mask, np.argsort(-np.where(mask, 2, p), axis=1)[:, : max(TOP_K)])

    @property
    def _inner_indices(self) -> list[int]:
        inner_nodes = self.scoring_policy.hierarchy.nodes[len(self.labels) :]
        return list(map(self.model_policy.hierarchy.nodes.index, inner_nodes))

    @functools.cached_property
    def _node_indices(self) -> np.ndarray:
        """Each scored label's index [K] among the model's nodes."""
        tree = self.model_policy.hierarchy
        indices = {name: index for index, name in enumerate(tree.nodes)}
        indices |= {name: index for index, name in enumerate(tree.labels)}
        return np.array([indices[name] for name in self.labels])

    @functools.cached_property
    def _membership(self) -> np.ndarray:
        """The mask [V, K] of the labels that contain each node; if single-label, the nearest."""
        tree = self.model_policy.hierarchy
        members = np.arange(len(tree.nodes))[:, None] == self._node_indices[None]
        for node in reversed(np.flatnonzero(tree.parents != ROOT)):
            if self.model_policy.multi_label or not members[node].any():
                members[node] |= members[tree.parents[node]]
        return members


def summarize_cohort(
    evaluation: Evaluation,
    report: Report,
    labels: Sequence[str],
    is_normal: np.ndarray,
    flags: Mapping[str, np.ndarray],
) -> CohortSummary:
    """Returns a cohort's metrics from `report`, plus the rates that need no shared label.

    Args:
      evaluation: The evaluation from which `report` was built.
      report: A report with intervals.
      labels: The labels that both datasets have.
      is_normal: The mask [N] of normal examples.
      flags: Named masks [N], such as "refer".
    """
    examples, predicted = evaluation.examples, evaluation.decisions.predicted_mask
    intervals = report["intervals"]
    findings, rule = get_finding_node_mask(examples.hierarchy), report["default_rule"]
    predicts_finding = predicted @ findings[: predicted.shape[1]]
    has_finding = evaluation.is_true @ findings[: examples.truth.shape[1]]
    all_rows = np.ones(len(examples), bool)
    events = {
        "normal_given_a_finding": (predicts_finding, is_normal),
        "ill_given_none": (~predicts_finding, has_finding),
    }
    events |= {name: (mask, all_rows) for name, mask in flags.items()}
    return {
        "examples": len(examples),
        "unit": examples.unit,
        "auroc": report["auroc"]["macro"],
        "severity": report["rules"][rule]["severity"],
        "positives": {label: report["positives"][label] for label in labels},
        "clinical": {label: report["clinical"][label] for label in labels},
        "rates": describe_rates(events, get_patient_indices(examples)),
        "intervals": {
            "auroc": intervals["auroc"]["macro"],
            "severity": intervals["rules"][rule]["severity"],
            "clinical": {label: intervals["clinical"][label] for label in labels},
        },
    }
