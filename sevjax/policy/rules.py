"""Misclassification costs, decisions as arrays, and the jittable rules that a `Policy` applies."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from sevjax.core import decisions
from sevjax.core.hierarchy import Hierarchy
from sevjax.core.severity import DEFAULT_MISS_COST, expected_severity, get_miss_costs, shared_height
from sevjax.core.tree_ops import get_deepest_nodes, subtree_sum
from sevjax.files.names import SINUS_RHYTHM_NAMES, infer_normal_labels, normalize_name

_TIE_BREAKER_SCALE = 1e-9
TOP_K = (1, 5)
CRM, HEDGED = "crm", "hedged"
# The decision rules of a policy. Each takes node marginals, the hierarchy and the miss cost.
RULES: dict[str, Callable[..., jax.Array]] = {CRM: decisions.crm, HEDGED: decisions.hedged}


@dataclasses.dataclass(frozen=True, eq=False)
class Costs:
    """The costs under which decisions are made and evaluated.

    Attributes:
      miss_cost: The cost r of a miss, relative to a false alarm.
      matrix: For single-label data, a cost matrix [true, decided] that replaces the tree's `lca`.
      grades: For single-label data, each label's ordinal rank [L], used for kappa.
    """

    miss_cost: float = DEFAULT_MISS_COST
    matrix: np.ndarray | None = None
    grades: np.ndarray | None = None

    def to_json(self) -> dict[str, Any]:
        return {
            "miss_cost": self.miss_cost,
            "matrix": None if self.matrix is None else self.matrix.tolist(),
            "grades": None if self.grades is None else self.grades.tolist(),
        }

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> "Costs":
        matrix, grades = content["matrix"], content["grades"]
        return cls(
            miss_cost=float(content["miss_cost"]),
            matrix=None if matrix is None else np.array(matrix, np.float64),
            grades=None if grades is None else np.array(grades, int),
        )


class Decisions(NamedTuple):
    """A decision rule's output for N examples.

    Attributes:
      predicted_mask: The predictions, bool [N, L]; or [N, V] if the rule may predict inner nodes.
      ranking: For single-class decisions, the class indices [N, K] by ascending expected cost.
    """

    predicted_mask: np.ndarray
    ranking: np.ndarray | None = None

    @classmethod
    def from_ranking(cls, ranking: np.ndarray, label_count: int) -> Self:
        """Returns the decisions that predict the first class in each row of `ranking` [N, K]."""
        predicted_mask = np.zeros((len(ranking), label_count), bool, order="F")
        predicted_mask[np.arange(len(ranking)), ranking[:, 0]] = True
        return cls(predicted_mask, ranking)


@functools.lru_cache(maxsize=16)
def get_normal_labels(hierarchy: Hierarchy) -> tuple[str, ...]:
    """Returns the labels that mean no finding: those declared, or else those with a usual name."""
    declared = hierarchy.normal_labels
    return infer_normal_labels(hierarchy.labels) if declared is None else declared


def ensure_normal_labels(hierarchy: Hierarchy, labels: Sequence[str]) -> Hierarchy:
    """Returns `hierarchy`, with `labels` declared normal if its normal labels differ."""
    is_equal = set(labels) == set(get_normal_labels(hierarchy))
    return hierarchy if is_equal else hierarchy.replace_normal_labels(labels)


def list_finding_labels(hierarchy: Hierarchy) -> list[str]:
    normal_labels = set(get_normal_labels(hierarchy))
    return [label for label in hierarchy.labels if label not in normal_labels]


def is_normal_class_ambiguous(hierarchy: Hierarchy, multi_label: bool) -> bool:
    """Returns whether there are two classes, and it is unknown which of them is normal, if any."""
    is_binary = not multi_label and len(hierarchy.labels) == 2
    return is_binary and hierarchy.normal_labels is None and len(get_normal_labels(hierarchy)) != 1


def get_finding_node_mask(hierarchy: Hierarchy) -> np.ndarray:
    """Returns a mask [V] that is False for normal labels (`No Finding`) and all-normal groups."""
    mask = np.zeros(len(hierarchy.nodes) + 1, bool)  # The last entry represents the root.
    normal_labels = set(get_normal_labels(hierarchy))
    mask[: len(hierarchy.labels)] = [label not in normal_labels for label in hierarchy.labels]
    for level in hierarchy.levels:
        findings: np.ndarray = level.children.compress(mask.take(level.children))
        mask[hierarchy.parents.take(findings)] = True
    return mask[:-1]


def suppress_normal_labels(predicted_mask: Any, hierarchy: Hierarchy) -> Any:
    """Clears labels such as `No Finding` in each row of `predicted_mask` that has a finding."""
    is_finding = get_finding_node_mask(hierarchy)[None, : predicted_mask.shape[-1]]
    if is_finding.all():
        return predicted_mask
    has_finding = (predicted_mask & is_finding).any(axis=-1, keepdims=True)
    nodes = hierarchy.nodes[: predicted_mask.shape[-1]]
    is_compatible = np.array([[normalize_name(name) in SINUS_RHYTHM_NAMES for name in nodes]])
    return predicted_mask & (is_finding | is_compatible | ~has_finding)


def predict_label_sets(
    marginals: jax.Array,
    hierarchy: Hierarchy,
    rule: str,
    multi_label: bool,
    miss_cost: float,
    matrix: jax.Array | None,
    decision_miss_cost: float | None,
    label_thresholds: jax.Array | None,
    asymmetric: bool = False,
) -> tuple[jax.Array, jax.Array]:
    """Returns each example's predicted set of labels or nodes, and its expected severity.

    Args:
      marginals: The node marginals [N, V].
      hierarchy: The label hierarchy.
      rule: A key of `RULES`.
      multi_label: If False, the set from `crm` always contains the minimum-risk class.
      miss_cost: The miss cost of the expected severity.
      matrix: A cost matrix that replaces severity by the mean cost of the predicted classes.
      decision_miss_cost: The miss cost passed to the rule instead, if a guarantee sets one.
      label_thresholds: The probability [L] from which each label is predicted under any rule.
      asymmetric: For single-label data, whether a normal class is costed as the empty set.
    """
    label_count = len(hierarchy.labels)
    rule_miss_cost = miss_cost if decision_miss_cost is None else decision_miss_cost
    is_finding = get_finding_node_mask(hierarchy)[None]
    q = compute_finding_marginals(marginals, hierarchy) if asymmetric else marginals
    mask = RULES[rule](q, hierarchy, rule_miss_cost)
    if asymmetric and rule != CRM:
        normal_scores = jnp.where(is_finding[:, :label_count], -1, marginals[:, :label_count])
        normal_mask = jax.nn.one_hot(normal_scores.argmax(axis=-1), mask.shape[-1], dtype=bool)
        mask = jnp.where(mask.any(axis=-1, keepdims=True), mask, normal_mask)
    if rule == CRM and not multi_label:
        best_class = rank_classes(marginals, hierarchy, miss_cost, matrix, asymmetric)[0][:, 0]
        best_mask = jax.nn.one_hot(best_class, label_count, dtype=bool)
        mask = best_mask if decision_miss_cost is None else best_mask | mask
    if label_thresholds is not None:
        mask = mask.at[:, :label_count].max(marginals[:, :label_count] >= label_thresholds[None])
        mask = mask if rule == CRM else get_deepest_nodes(mask, hierarchy)
    mask = suppress_normal_labels(mask, hierarchy)
    if matrix is not None:
        risks = jnp.dot(marginals[:, :label_count], matrix, precision="highest")
        return mask, jnp.mean(risks, axis=-1, where=mask)
    if not (multi_label or asymmetric):
        return mask, expected_severity(mask, marginals, hierarchy, miss_cost)
    # Referral ranks by this cost, and a `No Finding` column must not affect that ranking.
    finding_mask = mask & is_finding[:, : mask.shape[-1]]
    return mask, expected_severity(finding_mask, q * is_finding, hierarchy, miss_cost)


def compute_finding_marginals(marginals: jax.Array, hierarchy: Hierarchy) -> jax.Array:
    """Returns single-label `marginals` [N, V] without the probability of the normal classes."""
    is_finding = get_finding_node_mask(hierarchy)[None, : len(hierarchy.labels)]
    return subtree_sum(marginals[:, : len(hierarchy.labels)] * is_finding, hierarchy)


def rank_classes(
    q: jax.Array,
    hierarchy: Hierarchy,
    miss_cost: float,
    matrix: jax.Array | None,
    asymmetric: bool = False,
) -> tuple[jax.Array, jax.Array]:
    """Returns the top classes by expected cost under marginals `q`, and the first one's cost."""
    label_count = len(hierarchy.labels)
    k = min(max(TOP_K), label_count)
    if asymmetric:
        is_finding = get_finding_node_mask(hierarchy)[None, :label_count]
        finding_q = compute_finding_marginals(q, hierarchy)
        node_gains = finding_q * (1 + get_miss_costs(hierarchy, miss_cost, q)) - 1
        # Gains are relative to the empty set. Normal classes tie there, and rank by probability.
        tie_breakers = _TIE_BREAKER_SCALE * q[:, :label_count]
        gains = jnp.where(is_finding, shared_height(node_gains, hierarchy), tie_breakers)
        ranking = _prevent_full_sort(jax.lax.top_k(gains, k)[1])
        top_finding = jax.nn.one_hot(ranking[:, 0], label_count) * is_finding
        return ranking, expected_severity(top_finding, finding_q, hierarchy, miss_cost)
    if matrix is None:
        ranking = _prevent_full_sort(decisions.rank_by_severity(q, hierarchy, k, miss_cost))
        top_class = jax.nn.one_hot(ranking[:, 0], label_count)
        return ranking, expected_severity(top_class, q, hierarchy, miss_cost)
    ranking = _prevent_full_sort(decisions.rank_by_cost(q[:, :label_count], matrix, k))
    return ranking, jnp.sum(q[:, :label_count] * matrix[:, ranking[:, 0]].T, axis=-1)


def _prevent_full_sort(ranking: jax.Array) -> jax.Array:
    """Hides `ranking` from XLA, which turns a sliced top-k into a full sort, ten times slower."""
    return jax.lax.optimization_barrier(ranking)
