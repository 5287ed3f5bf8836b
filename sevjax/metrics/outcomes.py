"""Applies a policy and the baseline rules to examples, and computes the cost of each decision."""

import dataclasses
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np

from sevjax.core import severity
from sevjax.core.chunking import iterate_chunks, map_rows
from sevjax.core.decisions import above_mean, apply_thresholds, flat_threshold, paper_crm
from sevjax.core.hierarchy import Hierarchy
from sevjax.core.metrics import kappa_moments
from sevjax.core.parallel import count_usable_cores
from sevjax.core.tree_ops import MAX_MATMUL_NODES, get_active_nodes
from sevjax.core.uncertainty import entropy
from sevjax.policy import rules
from sevjax.policy.policy import Policy
from sevjax.policy.recalibration import Recalibration
from sevjax.policy.rules import CRM, HEDGED, TOP_K, Decisions, suppress_normal_labels
from sevjax.schemas.examples import Examples
from sevjax.schemas.report import HARD_LABEL_RULE

# Keys of `Evaluation.scores`.
PROBABILITIES, MARGINALS = "probabilities", "marginals"
_MAX_THREADS = 4
# These baselines are `crm` on a flat tree, so they take the same recalibrated probabilities.
_RECALIBRATED_BASELINES = ("flat_threshold", "argmax")
# The baseline rules, which take probabilities, the hierarchy and the miss cost. The paper's two
# rules are kept as published, so only they may predict `No Finding` together with a finding.
_BASELINES: dict[str, Callable[[jax.Array, Hierarchy, float], jax.Array]] = {
    "threshold": lambda p, tree, _: suppress_normal_labels(apply_thresholds(p), tree),
    "flat_threshold": lambda p, tree, r: suppress_normal_labels(flat_threshold(p, r), tree),
    "above_mean": lambda p, *_: above_mean(p),
    "paper_crm": lambda p, tree, _: paper_crm(p, tree),
}


@dataclasses.dataclass(frozen=True)
class Outcome:
    """The costs of one rule's decisions. Unknown labels contribute to none of them.

    Attributes:
      predicted_mask: The predicted labels, bool [N, L], False where the truth is unknown.
      ranked_by: The key in `Evaluation.scores` of the scores for the rule's AUROC.
      per_example: "soe" and "severity", each [N]. Single-label data adds "mistake", "distance@K"
        and, with ordinal grades, "kappa_moments" [N, 4].
      label_severity: Each label's contribution [L] to the total severity.
      label_distance: The total distance [L] from each label's misses to their false alarms.
      label_pairs: The number [L] of those (miss, false alarm) pairs.
    """

    predicted_mask: np.ndarray
    ranked_by: str
    per_example: dict[str, np.ndarray]
    label_severity: np.ndarray
    label_distance: np.ndarray
    label_pairs: np.ndarray


def compute_outcome(
    decisions: Decisions, truth: np.ndarray, policy: Policy, ranked_by: str = PROBABILITIES
) -> Outcome:
    """Returns the outcome of `decisions` under the policy's costs, given `truth` [N, L]."""
    if decisions.ranking is not None:
        return _score_rankings(decisions.ranking, truth, policy, ranked_by)
    outcome = _score_label_sets(decisions.predicted_mask, truth, policy, ranked_by)
    if policy.is_asymmetric:  # A normal class is costed as the empty set.
        is_finding = rules.get_finding_node_mask(policy.hierarchy)
        decided = decisions.predicted_mask & is_finding[: decisions.predicted_mask.shape[1]]
        findings = np.minimum(truth, is_finding[: truth.shape[1]])
        cost = _score_label_sets(decided, findings, policy, ranked_by).per_example["severity"]
        per_example = outcome.per_example | {"severity": cost}
        outcome = dataclasses.replace(
            outcome, per_example=per_example, label_severity=cost @ (truth == 1)
        )
    return outcome if policy.multi_label else _add_single_label_metrics(outcome, truth, policy)


def _compute_costs(
    decided: jax.Array, truth: jax.Array, hierarchy: Hierarchy, miss_cost: float
) -> tuple[jax.Array, ...]:
    labels = decided[:, : truth.shape[1]]
    predicted, true = severity.mask_unknown_labels(labels, truth)
    return (
        severity.soe(labels, truth, hierarchy),
        severity.severity(decided, truth, hierarchy, miss_cost),
        severity.severity_by_label(decided, truth, hierarchy, miss_cost),
        severity.miss_distances(labels, truth, hierarchy),
        true * (1 - predicted) * jnp.sum(predicted * (1 - true), axis=-1, keepdims=True),
    )


def _score_label_sets(
    decided: np.ndarray, truth: np.ndarray, policy: Policy, ranked_by: str
) -> Outcome:
    hierarchy, miss_cost = policy.hierarchy, policy.costs.miss_cost
    per_example = {name: np.empty(len(truth)) for name in ("soe", "severity")}
    by_label = np.zeros((3, truth.shape[1]))
    if policy.multi_label and len(hierarchy.nodes) <= MAX_MATMUL_NODES:
        # Pad to the width of a hedged decision, so that one compiled program serves every rule.
        decided = np.pad(decided, [(0, 0), (0, len(hierarchy.nodes) - decided.shape[1])])
    chunks = iterate_chunks(_compute_costs, (decided, truth), hierarchy, miss_cost=miss_cost)
    for rows, (soe, cost, *per_label) in chunks:
        per_example["soe"][rows], per_example["severity"][rows] = soe, cost
        by_label += [np.einsum("nl->l", values, dtype=np.float64) for values in per_label]
    return Outcome(
        predicted_mask=decided[:, : truth.shape[1]] & (truth >= 0),
        ranked_by=ranked_by,
        per_example=per_example,
        label_severity=by_label[0],
        label_distance=by_label[1],
        label_pairs=by_label[2],
    )


def _add_single_label_metrics(outcome: Outcome, truth: np.ndarray, policy: Policy) -> Outcome:
    """Adds the single-label metrics. A prediction set is correct if it contains the true class."""
    per_example, is_true = dict(outcome.per_example), truth == 1
    if (matrix := policy.costs.matrix) is not None:
        predicted = outcome.predicted_mask
        cost = np.sum((is_true @ matrix) * predicted, axis=1) / np.maximum(predicted.sum(axis=1), 1)
        per_example["severity"] = cost
        outcome = dataclasses.replace(outcome, label_severity=cost @ is_true)
    is_correct = (outcome.predicted_mask & is_true).any(axis=1)
    per_example["mistake"] = per_example["severity"] * ~is_correct
    # A prediction set has neither a ranking nor a single grade.
    per_example |= {f"distance@{k}": np.full(len(truth), np.nan) for k in TOP_K}
    if policy.costs.grades is not None:
        per_example["kappa_moments"] = np.full((len(truth), 4), np.nan)
    return dataclasses.replace(outcome, per_example=per_example)


def _score_rankings(
    ranking: np.ndarray, truth: np.ndarray, policy: Policy, ranked_by: str
) -> Outcome:
    is_known, top_class = truth[:, 0] >= 0, ranking[:, 0]
    true = np.zeros(len(top_class), int)
    labels, rows = np.nonzero(truth.T == 1)
    true[rows] = labels
    cost = policy.compute_confusion_cost(true[:, None], ranking) * is_known[:, None]
    is_wrong = (top_class != true) & is_known
    # The published severity of error (SoE) ignores harm weights.
    tree = policy.hierarchy
    soe = (
        tree.distance(true, top_class) * is_known
        if tree.harms or policy.is_asymmetric
        else cost[:, 0]
    )
    per_example = {"soe": soe, "severity": cost[:, 0], "mistake": cost[:, 0] * is_wrong}
    per_example |= {f"distance@{k}": cost[:, :k].mean(axis=1) for k in TOP_K}
    if (grades := policy.costs.grades) is not None:
        moments = kappa_moments(grades[top_class], grades[true])
        per_example["kappa_moments"] = moments * is_known[:, None]
    label_count = truth.shape[1]
    predicted_mask = Decisions.from_ranking(ranking, label_count).predicted_mask
    return Outcome(
        predicted_mask=predicted_mask & is_known[:, None],
        ranked_by=ranked_by,
        per_example=per_example,
        label_severity=np.bincount(true, cost[:, 0], label_count),
        label_distance=np.bincount(true, soe * is_wrong, label_count),
        label_pairs=np.bincount(true, is_wrong, label_count),
    )


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """The outcomes of all decision rules on one model's predictions.

    Attributes:
      marginals: The final node marginals, float32 [N, V].
      scores: The score arrays [N, L] by which the rules rank examples.
      decisions: The policy's decisions, which do not depend on which labels are known.
      uncertainty_scores: The "expected_severity" of those decisions and the "entropy", each [N].
        They do not depend on which labels are known either.
    """

    examples: Examples
    policy: Policy
    marginals: np.ndarray
    scores: dict[str, np.ndarray]
    outcomes: dict[str, Outcome]
    decisions: Decisions
    uncertainty_scores: dict[str, np.ndarray]

    @property
    def default_rule(self) -> str:
        return HARD_LABEL_RULE if self.examples.has_hard_predictions else self.policy.name

    @property
    def default_outcome(self) -> Outcome:
        return self.outcomes[self.default_rule]

    @functools.cached_property
    def is_scored(self) -> np.ndarray:
        """The mask [N] of examples with at least one known label."""
        return self.examples.truth.max(axis=1) >= 0

    @functools.cached_property
    def is_true(self) -> np.ndarray:
        return self.examples.truth == 1


def evaluate_policy(examples: Examples, policy: Policy) -> Evaluation:
    """Applies `policy` and every baseline rule to `examples`, without fitting anything to them."""
    if examples.has_hard_predictions:
        return _evaluate_hard_labels(examples, policy)
    p = examples.probabilities
    q = policy.compute_marginals(p, examples.node_marginals)
    scores, score_key = {PROBABILITIES: examples.ranking_scores}, PROBABILITIES
    if policy.reads_node_columns or policy.recalibration != Recalibration():
        scores[MARGINALS], score_key = q[:, : p.shape[1]], MARGINALS
    variants = [policy.replace(rule=rule, guarantees=()) for rule in _list_other_rules(policy)]

    # The rules are independent, and XLA releases the GIL while it compiles and runs each.
    with ThreadPoolExecutor(min(count_usable_cores(), _MAX_THREADS)) as executor:
        pending = {item.name: executor.submit(item.decide, q) for item in (*variants, policy)}
        baselines = executor.submit(_run_baselines, p, scores.get(MARGINALS, p), policy)
        decisions, baseline_scores, entropies = baselines.result()
        scores |= baseline_scores
        raw_rules = decisions.keys() - _RECALIBRATED_BASELINES
        score_keys = {rule: rule if rule in scores else PROBABILITIES for rule in raw_rules}
        decisions |= {rule: future.result()[0] for rule, future in pending.items()}
        futures = {}
        for rule, decided in decisions.items():
            key = score_keys.get(rule, score_key)
            futures[rule] = executor.submit(compute_outcome, decided, examples.truth, policy, key)
    _, expected_severity = pending[policy.name].result()
    return Evaluation(
        examples=examples,
        policy=policy,
        marginals=q,
        scores=scores,
        outcomes={rule: future.result() for rule, future in futures.items()},
        decisions=decisions[policy.name],
        uncertainty_scores={"expected_severity": expected_severity, "entropy": entropies},
    )


def _run_baselines(
    p: np.ndarray, recalibrated: np.ndarray, policy: Policy
) -> tuple[dict[str, Decisions], dict[str, np.ndarray], np.ndarray]:
    """Returns the baselines' decisions, any baseline-specific ranking scores, and the entropies."""
    hierarchy, miss_cost = policy.hierarchy, policy.costs.miss_cost
    if not policy.multi_label:
        ranking, entropies = map_rows(_rank_by_probability, [recalibrated], hierarchy)
        return {"argmax": Decisions.from_ranking(ranking, p.shape[1])}, {}, entropies
    arrays = [p, recalibrated]
    masks, risks, entropies = map_rows(_apply_baselines, arrays, hierarchy, miss_cost=miss_cost)
    baselines = {rule: Decisions(masks[rule]) for rule in _BASELINES}
    if policy.tuned_thresholds is not None:
        # Compare in float64, because a threshold may lie between two adjacent float32 scores.
        is_above = p > policy.tuned_thresholds
        baselines["tuned"] = Decisions(suppress_normal_labels(is_above, hierarchy))
    return baselines, {"paper_crm": risks}, entropies


def _evaluate_hard_labels(examples: Examples, policy: Policy) -> Evaluation:
    """Evaluates hard-label predictions, which need no rule and use only the policy's costs."""
    p, zeros = examples.probabilities, np.zeros(len(examples), np.float32)
    policy = Policy(
        hierarchy=policy.hierarchy,
        multi_label=policy.multi_label,
        costs=policy.costs,
        asymmetric_costs=policy.asymmetric_costs,
    )
    decisions = Decisions(p == 1, None if examples.multi_label else p.argmax(axis=1)[:, None])
    return Evaluation(
        examples=examples,
        policy=policy,
        marginals=policy.compute_marginals(p, {}),
        scores={PROBABILITIES: p},
        outcomes={HARD_LABEL_RULE: compute_outcome(decisions, examples.truth, policy)},
        decisions=decisions,
        uncertainty_scores={"expected_severity": zeros, "entropy": zeros},
    )


def _list_other_rules(policy: Policy) -> list[str]:
    """Returns the marginal-based rules other than the policy's. `hedged` requires a hierarchy."""
    can_hedge = policy.hierarchy.height > 1 and policy.costs.matrix is None
    return [rule for rule in ((HEDGED, CRM) if can_hedge else (CRM,)) if rule != policy.name]


def _apply_baselines(
    p: jax.Array, recalibrated: jax.Array, hierarchy: Hierarchy, miss_cost: float
) -> tuple[dict[str, jax.Array], jax.Array, jax.Array]:
    """Returns the multi-label baselines' masks, the scores of `paper_crm`, and the entropy."""
    decided = {
        name: rule(recalibrated if name in _RECALIBRATED_BASELINES else p, hierarchy, miss_cost)
        for name, rule in _BASELINES.items()
    }
    finding_p = recalibrated * rules.get_finding_node_mask(hierarchy)[None, : p.shape[1]]
    return decided, severity.label_risk(p, hierarchy), entropy(finding_p, multi_label=True)


def _rank_by_probability(p: jax.Array, hierarchy: Hierarchy) -> tuple[jax.Array, jax.Array]:
    return jax.lax.top_k(p, min(max(TOP_K), p.shape[-1]))[1], entropy(p, multi_label=False)


def _compute_node_errors(
    mask: jax.Array, truth: jax.Array, hierarchy: Hierarchy
) -> tuple[jax.Array, ...]:
    predicted = severity.get_known_active_nodes(mask, truth, hierarchy) > 0
    true = get_active_nodes(truth == 1, hierarchy) > 0
    return true, true & ~predicted, predicted & ~true


def count_node_errors(evaluation: Evaluation) -> np.ndarray:
    """Returns each node's positives, misses and false alarms under the policy, as int [3, V]."""
    arrays = evaluation.decisions.predicted_mask, evaluation.examples.truth
    chunks = iterate_chunks(_compute_node_errors, arrays, evaluation.examples.hierarchy)
    return np.sum([[mask.sum(axis=0) for mask in masks] for _, masks in chunks], axis=0)


def get_finding_label_mask(evaluation: Evaluation) -> np.ndarray:
    """Returns the mask [L] of labels that are findings, or of all labels if none is."""
    hierarchy = evaluation.examples.hierarchy
    mask = rules.get_finding_node_mask(hierarchy)[: len(hierarchy.labels)]
    return mask if mask.any() else ~mask


def restrict_to_findings(evaluation: Evaluation) -> Evaluation:
    """Returns the default rule's evaluation with labels such as `No Finding` masked as unknown.

    For single-label data, a `Normal` class still contributes to severity but is not a positive. If
    all labels are findings, `evaluation` itself is returned.
    """
    findings, examples = get_finding_label_mask(evaluation), evaluation.examples
    if findings.all():
        return evaluation
    truth = examples.truth.copy(order="F")
    truth[:, ~findings] = -1
    outcome = evaluation.default_outcome
    if examples.multi_label:
        outcome = compute_outcome(evaluation.decisions, truth, evaluation.policy, outcome.ranked_by)
    else:
        outcome = dataclasses.replace(outcome, predicted_mask=outcome.predicted_mask & findings)
    return dataclasses.replace(
        evaluation,
        examples=dataclasses.replace(examples, truth=truth),
        outcomes={evaluation.default_rule: outcome},
    )
