import json

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit, log_softmax, softmax
from sklearn.metrics import cohen_kappa_score

from sevjax.core import losses
from sevjax.core.heads import Head, LossOptions, make_head
from sevjax.core.hierarchy import Hierarchy
from sevjax.errors import InputError

# Nodes: a, b, c, then g over a and b. The file lists b before a.
SMALL_TREE = Hierarchy("abc", [("g", ""), ("b", "g"), ("a", "g"), ("c", "")])
# It has an inner label, an only child and edges of several lengths.
UNBALANCED_TREE = Hierarchy("gabc", [("g", ""), ("h", "g"), ("a", "h"), ("b", "g"), ("c", "")])


class HandComputedValuesTest(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_bce_matches_hand_computed_value(self):
        loss = self.variant(losses.bce)(
            np.log([3.0, 3.0, 9.0]), np.array([1.0, 0, -1]), np.array([2.0, 5, 5])
        )
        np.testing.assert_allclose(loss, -2 * np.log(0.75) - np.log(0.25), rtol=1e-6)

    @chex.variants(with_jit=True, without_jit=True)
    def test_hxe_matches_hand_computed_value(self):
        hxe = self.variant(lambda x, y: losses.hxe(x, y, SMALL_TREE, alpha=np.log(2)))
        loss = hxe(np.log([0.2, 0.3, 0.5]), np.array([1.0, 0, 0]))
        np.testing.assert_allclose(loss, -np.log(0.5) - 0.5 * np.log(0.4), rtol=1e-6)


def test_hxe_at_alpha_zero_is_cross_entropy(tree):
    rng = np.random.default_rng(0)
    logits, true = 5 * rng.normal(size=(20, 6)), rng.integers(6, size=20)
    loss = jax.jit(losses.hxe, static_argnums=2)(logits, np.eye(6)[true], tree.hierarchy, 0.0)
    np.testing.assert_allclose(loss, -log_softmax(logits, axis=1)[range(20), true], atol=1e-5)


def test_soft_labels_match_hand_computed_value():
    p = np.array([0.2, 0.3, 0.5])
    loss = jax.jit(losses.soft_labels, static_argnums=2)(np.log(p), np.eye(3)[0], SMALL_TREE, 4.0)
    np.testing.assert_allclose(loss, -softmax([0, -2, -4]) @ np.log(p), rtol=1e-6)


def test_first_positive_label_in_file_order_is_selected():
    targets = np.array([[1, 1, 1], [1, -1, 1], [0, 0, 0], [0, -1, 0]])
    one_hot = jax.jit(losses.select_first_label, static_argnums=1)(targets, SMALL_TREE)
    np.testing.assert_array_equal(one_hot, [[0, 1, 0, 0], [1, 0, 0, 0], [0, 0, 0, 1], [-1] * 4])


def test_tree_bce_matches_hand_computed_values():
    logits = np.tile([0.3, -1.0, 2.0, 0.5], (3, 1))
    targets = np.array([[1, 0, 0], [0, 0, 1], [-1, 0, 0]])
    a, b, c, g = expit(logits[0])
    tree_bce = jax.jit(losses.tree_bce, static_argnums=(2, 3, 4))
    conditional = [g * a * (1 - b) * (1 - c), (1 - g) * c, 1 - c]
    actual = tree_bce(logits, targets, SMALL_TREE, False, False)
    np.testing.assert_allclose(actual, -np.log(conditional), rtol=1e-5)
    weighted_marginal = [
        g * g * a * (1 - g * b) * (1 - c) ** 2,
        (1 - g) * (1 - g * a) * (1 - g * b) * c**2,
        (1 - g * b) * (1 - c) ** 2,
    ]
    actual = tree_bce(logits, targets, SMALL_TREE, True, True)
    np.testing.assert_allclose(actual, -np.log(weighted_marginal), rtol=1e-5)


def test_kappa_loss_of_confident_predictions_is_one_minus_kappa():
    rng = np.random.default_rng(0)
    true = rng.integers(5, size=60)
    decided = np.clip(true + rng.integers(-2, 2, 60), 0, 4)
    loss = jax.jit(losses.kappa_loss)(100 * np.eye(5)[decided], np.eye(5)[true])
    assert np.mean(loss) == pytest.approx(1 - cohen_kappa_score(decided, true, weights="quadratic"))


@pytest.mark.parametrize(
    ("options", "multi_label", "is_proper"),
    [
        (LossOptions(), True, True),
        (LossOptions(), False, True),
        (LossOptions("weighted_bce"), True, True),
        (LossOptions("hxe"), True, False),
        (LossOptions("hxe"), False, True),
        (LossOptions("soft_labels"), True, False),
        (LossOptions("tree_bce"), True, True),
        (LossOptions("tree_bce", tree_on_marginals=True), False, True),
        (LossOptions("tree_bce", tree_edge_weighted=True, severity_weight=1.0), True, False),
        (LossOptions("kappa"), False, False),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_head_is_stable_masks_unknowns_and_starts_at_base_rates(options, multi_label, is_proper):
    rng = np.random.default_rng(0)
    rates = np.array([0.1, 0.2, 0.3, 0.4])
    targets = (
        rng.random((4000, 4)) < rates if multi_label else np.eye(4)[rng.choice(4, 4000, p=rates)]
    )
    targets = targets.astype(np.float32)
    head = make_head(options, UNBALANCED_TREE, multi_label, targets)
    assert Head.from_json(json.loads(json.dumps(head.to_json())), UNBALANCED_TREE) == head
    extremes = rng.choice([-100.0, 100.0], (64, head.size))

    @jax.jit
    def evaluate_head(bias, extremes, targets):
        bias_gradient = jax.grad(lambda row: head.loss(jnp.tile(row, (4000, 1)), targets).mean())(
            bias
        )
        masked_targets = targets[:64].at[0].set(-1)
        at_extremes = jax.vmap(jax.value_and_grad(head.loss))(extremes, masked_targets)
        return head.probabilities(bias), bias_gradient, at_extremes, head.node_marginals(extremes)

    p, bias_gradient, (loss, gradient), q = map(
        jax.device_get, evaluate_head(head.initial_bias, extremes, targets)
    )
    assert np.all(np.abs(loss) < 1e4) and np.isfinite(gradient).all()
    assert loss[0] == 0 and not gradient[0].any()
    assert np.all(
        q <= np.pad(q, [(0, 0), (0, 1)], constant_values=1)[:, UNBALANCED_TREE.parents] + 1e-6
    )
    if is_proper:
        np.testing.assert_allclose(p, targets.mean(axis=0), atol=1e-3)
        np.testing.assert_allclose(bias_gradient, 0, atol=2e-3)


def test_invalid_loss_options_raise():
    with pytest.raises(InputError, match="Did you mean 'tree_bce'"):
        LossOptions("treebce")
    with pytest.raises(InputError, match="hxe_alpha"):
        LossOptions(hxe_alpha=-1.0)
    with pytest.raises(InputError, match="one grade"):
        make_head(LossOptions("kappa"), SMALL_TREE, True, np.zeros((2, 3)))
