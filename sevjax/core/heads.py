"""Output heads: the number of logits under each loss, their loss and their probabilities."""

import abc
import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from sevjax.core import arguments, losses
from sevjax.core.hierarchy import Hierarchy
from sevjax.core.marginals import find_inclusive_parents, node_marginals, node_targets
from sevjax.core.severity import DEFAULT_MISS_COST, soft_severity
from sevjax.core.tree_ops import gather_parent_values, match_rank
from sevjax.errors import InputError, validate_choice


@dataclasses.dataclass(frozen=True)
class LossOptions:
    """The `loss` section of the config.

    Attributes:
      name: One of `LOSSES`. "auto" selects bce, or cross_entropy for single-label data.
      hxe_alpha: The rate at which `hxe` discounts deeper edges.
      soft_labels_beta: The inverse temperature of the `soft_labels` targets.
      tree_on_marginals: Whether `tree_bce` is computed on marginals instead of conditionals.
      tree_edge_weighted: Whether `tree_bce` weights each node by its edge length.
      kappa_cross_entropy: The weight of the cross-entropy added to `kappa`, which alone would
        drive probabilities to 0 and 1.
      severity_weight: The weight of expected severity, added to any loss. This term is not a proper
        scoring rule, so it degrades calibration.
      severity_miss_cost: The cost of a miss in that term.
    """

    name: str = "auto"
    hxe_alpha: float = 0.5
    soft_labels_beta: float = 10.0
    tree_on_marginals: bool = False
    tree_edge_weighted: bool = False
    kappa_cross_entropy: float = 1.0
    severity_weight: float = 0.0
    severity_miss_cost: float = DEFAULT_MISS_COST

    def __post_init__(self) -> None:
        validate_choice("loss.name", self.name, LOSSES)
        for key, value in vars(self).items():
            if key != "name" and not 0 <= value < math.inf:
                raise InputError(f"loss.{key} is {value}; it must be a finite number, 0 or more.")


@dataclasses.dataclass(frozen=True)
class Head(abc.ABC):
    """Interprets a network's `size` logits. It is hashable, and its methods take any batch axes.

    Attributes:
      base_rates: The frequency of each logit's event in the training split.
      inclusive_parents: The labels that were positive in training whenever a descendant was.
      cost_matrix: The user's costs [true][predicted], if they replace the tree distances.
      grade_order: The label indices from lowest to highest grade, for ordinal labels.
    """

    options: LossOptions
    hierarchy: Hierarchy
    multi_label: bool
    base_rates: tuple[float, ...] = ()
    inclusive_parents: tuple[str, ...] = ()
    cost_matrix: tuple[tuple[float, ...], ...] = ()
    grade_order: tuple[int, ...] = ()

    @property
    def name(self) -> str:
        return self.options.name

    @property
    def size(self) -> int:
        return len(self.base_rates)

    @property
    def initial_bias(self) -> np.ndarray:
        """The float32 logits [size] that predict the base rates."""
        rates = np.array(self.base_rates)
        return np.log(rates / (1 - rates)).astype(np.float32)

    @arguments.skip_value_validation()
    def loss(self, logits: jax.Array, targets: jax.Array) -> jax.Array:
        """Returns the loss [...] of `logits` [..., size], summed over known `targets` [..., L]."""
        loss = self._compute_base_loss(logits, targets)
        if self.options.severity_weight:
            loss += self.options.severity_weight * self._compute_expected_cost(logits, targets)
        return loss

    def _compute_expected_cost(self, logits: jax.Array, targets: jax.Array) -> jax.Array:
        """Returns the expected cost of a decision sampled from the predicted probabilities."""
        if self.cost_matrix:
            costs = jnp.dot(jnp.maximum(targets, 0), np.array(self.cost_matrix, np.float32))
            return jnp.sum(costs * self.probabilities(logits), axis=-1)
        true_nodes = node_targets(targets, self.hierarchy)
        q = self.node_marginals(logits) * (true_nodes >= 0)
        miss_cost = self.options.severity_miss_cost
        return soft_severity(q, jnp.maximum(true_nodes, 0), self.hierarchy, miss_cost)

    @abc.abstractmethod
    def probabilities(self, logits: jax.Array) -> jax.Array:
        """Returns the label probabilities [..., L], which sum to 1 for single-label data."""

    def node_marginals(self, logits: jax.Array) -> jax.Array:
        """Returns the probability [..., V] that any label under each node is positive."""
        p = self.probabilities(logits)
        return node_marginals(p, self.hierarchy, self.multi_label, self.inclusive_parents)

    def count_events(self, targets: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """Returns each logit's success and trial counts, both [N, size], for `targets` [N, L].

        They define the likelihood whose Hessian replaces that of the loss in a Laplace posterior.
        """
        successes, trials = jax.jit(self._compute_events)(np.asarray(targets, np.float32))
        return np.asarray(successes, np.float32), np.asarray(trials, np.float32)

    def to_json(self) -> dict[str, Any]:
        return {
            "options": dataclasses.asdict(self.options),
            "multi_label": self.multi_label,
            "base_rates": list(self.base_rates),
            "inclusive_parents": list(self.inclusive_parents),
            "cost_matrix": list(map(list, self.cost_matrix)),
            "grade_order": list(self.grade_order),
        }

    @staticmethod
    def from_json(content: Mapping[str, Any], hierarchy: Hierarchy) -> "Head":
        options = LossOptions(**content["options"])
        return _HEADS[options.name](
            options=options,
            hierarchy=hierarchy,
            multi_label=content["multi_label"],
            base_rates=tuple(content["base_rates"]),
            inclusive_parents=tuple(content["inclusive_parents"]),
            cost_matrix=tuple(map(tuple, content["cost_matrix"])),
            grade_order=tuple(content["grade_order"]),
        )

    @abc.abstractmethod
    def _compute_base_loss(self, logits: jax.Array, targets: jax.Array) -> jax.Array: ...

    @abc.abstractmethod
    def _compute_events(self, targets: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the unweighted success and trial indicators, both [N, size]."""

    def _to_probabilities(self, log_probabilities: jax.Array) -> jax.Array:
        return jnp.exp(log_probabilities) if self.multi_label else jax.nn.softmax(log_probabilities)


class SigmoidHead(Head):
    """One sigmoid per label. `weighted_bce` balances each label's two classes, as CheXNet does."""

    @property
    def initial_bias(self) -> np.ndarray:
        return super().initial_bias + self._log_weights

    def probabilities(self, logits: jax.Array) -> jax.Array:
        unweighted = logits - match_rank(self._log_weights, logits)
        return self._to_probabilities(jax.nn.log_sigmoid(unweighted))

    def _compute_base_loss(self, logits: jax.Array, targets: jax.Array) -> jax.Array:
        return losses.bce(logits, targets, np.exp(self._log_weights))

    def count_events(self, targets: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        successes, trials = super().count_events(targets)
        added_counts = successes * np.expm1(self._log_weights)
        return successes + added_counts, trials + added_counts

    def _compute_events(self, targets: jax.Array) -> tuple[jax.Array, jax.Array]:
        return jnp.maximum(targets, 0), targets >= 0

    @property
    def _log_weights(self) -> np.ndarray:
        return -super().initial_bias * (self.name == "weighted_bce")


class SoftmaxHead(Head):
    """A softmax over the labels; on multi-label data, over one selected label or "no label"."""

    @property
    def initial_bias(self) -> np.ndarray:
        log_rates = np.log(self.base_rates)
        return (log_rates - log_rates.mean()).astype(np.float32)

    def probabilities(self, logits: jax.Array) -> jax.Array:
        return jax.nn.softmax(logits)[..., : len(self.hierarchy.labels)]

    def node_marginals(self, logits: jax.Array) -> jax.Array:
        return node_marginals(self.probabilities(logits), self.hierarchy, multi_label=False)

    def _compute_base_loss(self, logits: jax.Array, targets: jax.Array) -> jax.Array:
        y, options = self._to_one_hot(targets), self.options
        if self.name == "hxe":
            return losses.hxe(logits, y, self._softmax_hierarchy, options.hxe_alpha)
        if self.name == "soft_labels":
            return losses.soft_labels(logits, y, self._softmax_hierarchy, options.soft_labels_beta)
        cross_entropy = losses.cross_entropy(logits, y)
        if self.name != "kappa":
            return cross_entropy
        order = np.array(self.grade_order or range(y.shape[-1]))
        kappa_loss = losses.kappa_loss(logits[..., order], y[..., order])
        return kappa_loss + options.kappa_cross_entropy * cross_entropy

    def _compute_events(self, targets: jax.Array) -> tuple[jax.Array, jax.Array]:
        y = self._to_one_hot(targets)
        return jnp.maximum(y, 0), y >= 0

    def _to_one_hot(self, targets: jax.Array) -> jax.Array:
        return losses.select_first_label(targets, self.hierarchy) if self.multi_label else targets

    @functools.cached_property
    def _softmax_hierarchy(self) -> Hierarchy:
        return losses.add_no_label_leaf(self.hierarchy) if self.multi_label else self.hierarchy


class TreeHead(Head):
    """One sigmoid per node, conditional on its parent, so no child is more probable than it."""

    def probabilities(self, logits: jax.Array) -> jax.Array:
        log_marginals = losses.tree_log_marginals(logits, self.hierarchy)
        return self._to_probabilities(log_marginals[..., : len(self.hierarchy.labels)])

    def node_marginals(self, logits: jax.Array) -> jax.Array:
        if not self.multi_label:
            return super().node_marginals(logits)
        return jnp.exp(losses.tree_log_marginals(logits, self.hierarchy))

    def _compute_base_loss(self, logits: jax.Array, targets: jax.Array) -> jax.Array:
        flags = self.options.tree_on_marginals, self.options.tree_edge_weighted
        return losses.tree_bce(logits, targets, self.hierarchy, *flags)

    def _compute_events(self, targets: jax.Array) -> tuple[jax.Array, jax.Array]:
        true_nodes = node_targets(targets, self.hierarchy)
        true_parents = gather_parent_values(true_nodes, self.hierarchy, 1.0)
        return jnp.maximum(true_nodes, 0), jnp.maximum(true_parents, 0) * (true_nodes >= 0)


_HEADS: dict[str, type[Head]] = {
    "bce": SigmoidHead,
    "weighted_bce": SigmoidHead,
    "cross_entropy": SoftmaxHead,
    "hxe": SoftmaxHead,
    "soft_labels": SoftmaxHead,
    "tree_bce": TreeHead,
    "kappa": SoftmaxHead,
}
LOSSES = ("auto", *_HEADS)


def make_head(
    options: LossOptions, hierarchy: Hierarchy, multi_label: bool, train_targets: np.ndarray
) -> Head:
    """Returns the head for `options.name`, with base rates from `train_targets` [N, L]."""
    if options.name == "auto":
        options = dataclasses.replace(options, name="bce" if multi_label else "cross_entropy")
    if options.name == "kappa" and multi_label:
        raise InputError("loss.name is 'kappa', which needs one grade per example. Use 'bce'.")
    parents = find_inclusive_parents(train_targets, hierarchy) if multi_label else ()
    head = _HEADS[options.name](options, hierarchy, multi_label, inclusive_parents=parents)
    events = jax.jit(head._compute_events)(np.asarray(train_targets, np.float32))
    successes, trials = (np.asarray(counts).sum(axis=0, dtype=np.float64) for counts in events)
    # A pseudocount of 0.5 keeps the bias finite for a label that is never or always positive.
    base_rates = (successes + 0.5) / (trials + 1)
    return dataclasses.replace(head, base_rates=tuple(base_rates.tolist()))
