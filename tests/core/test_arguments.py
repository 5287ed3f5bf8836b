"""Tests the validation and column alignment of the public array functions."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.metrics import cohen_kappa_score, roc_auc_score

import sevjax
from sevjax.core.heads import LossOptions, make_head

LABELS = ["a", "b", "c"]
TREE = sevjax.Hierarchy(LABELS, [("g", ""), ("a", "g"), ("b", "g"), ("c", "")])
NODES = list(TREE.nodes)
ONE_HOT = np.eye(3)
P = np.array([[0.5, 0.3, 0.2], [0.1, 0.1, 0.8], [0.2, 0.7, 0.1]])
Q = np.column_stack([P, P[:, :2].sum(axis=1)])
SIGNED = np.tile(2 * ONE_HOT - 1, (4, 1))
# Valid arguments of each JAX function.
ARGUMENTS = {
    "severity": {"decided": P > 0.25, "truth": ONE_HOT, "hierarchy": TREE},
    "soe": {"decided": P > 0.25, "truth": ONE_HOT, "hierarchy": TREE},
    "expected_severity": {"decided": Q > 0.4, "marginals": Q, "hierarchy": TREE},
    "node_marginals": {"probabilities": P, "hierarchy": TREE},
    "crm": {"marginals": Q, "hierarchy": TREE},
    "hedged": {"marginals": Q, "hierarchy": TREE},
    "decide": {"marginals": Q, "hierarchy": TREE, "multi_label": False},
    "bce": {"logits": np.log(P), "targets": ONE_HOT},
    "hxe": {"logits": np.log(P), "targets": ONE_HOT, "hierarchy": TREE},
    "soft_labels": {"logits": np.log(P), "targets": ONE_HOT, "hierarchy": TREE},
    "tree_bce": {"logits": np.log(Q), "targets": ONE_HOT, "hierarchy": TREE},
    "kappa_loss": {"logits": np.log(P), "targets": ONE_HOT},
}


def call_function(function, **overrides):
    return getattr(sevjax, function)(**ARGUMENTS.get(function, {}) | overrides)


def get_arrays(function):
    return {key: value for key, value in ARGUMENTS[function].items() if np.ndim(value)}


def build_frame(values):
    return pd.DataFrame(values, columns=NODES[: values.shape[1]])


@pytest.mark.parametrize("function", ARGUMENTS)
def test_invalid_element_is_located(function):
    for name, array in get_arrays(function).items():
        for value in (np.nan,) if name == "logits" else (np.nan, np.inf, 2, -0.5):
            invalid = array.astype(np.float32)
            invalid[2, 1] = value
            for convert in np.asarray, jnp.asarray, np.ndarray.tolist, build_frame:
                with pytest.raises(sevjax.InputError, match=rf"`{name}\[2, 1\]` is {value}"):
                    call_function(function, **{name: convert(invalid)})


@pytest.mark.parametrize("function", ARGUMENTS)
def test_columns_are_aligned_and_function_is_traceable(function):
    arrays = get_arrays(function)
    frames = {name: build_frame(array) for name, array in arrays.items()}
    # `bce` and `kappa_loss` take the column order from `logits`.
    for name in frames if "hierarchy" in ARGUMENTS[function] else ["targets"]:
        frames[name] = frames[name].iloc[:, ::-1].rename(columns=str.upper)

    def call_with_arrays(arrays):
        return call_function(function, **arrays)

    actual, expected = jax.jit(lambda x: (call_with_arrays(frames), call_with_arrays(x)))(arrays)
    np.testing.assert_allclose(actual, expected, rtol=1e-5)
    assert jax.eval_shape(jax.vmap(call_with_arrays), arrays).shape == expected.shape
    gradient = jax.grad(lambda x: call_with_arrays(x).astype(float).sum(), allow_int=True)
    jax.eval_shape(gradient, arrays)


@pytest.mark.parametrize(
    ("function", "overrides", "message"),
    [
        ("severity", {"decided": P}, "expected 0 or 1"),
        ("severity", {"truth": P}, "order of the arguments"),
        ("severity", {"decided": [0, 2, 1], "truth": [0, 1, 2]}, "one_hot"),
        ("severity", {"truth": [0, 1, 1]}, "may be class indices"),
        ("severity", {"truth": [0, 1]}, "one_hot"),
        ("severity", {"truth": ONE_HOT[:2]}, "same number of examples"),
        ("severity", {"decided": SIGNED > 0, "truth": SIGNED}, "truth > 0"),
        ("severity", {"truth": LABELS}, "array of numbers"),
        ("severity", {"hierarchy": "chexpert"}, "load_hierarchy"),
        ("severity", {"miss_cost": -1}, "`miss_cost` is -1"),
        ("severity", {"truth": build_frame(ONE_HOT).assign(id=1)}, "extra column 'id'"),
        ("severity", {"truth": pd.DataFrame(ONE_HOT, columns=list("abx"))}, "no column 'c'"),
        ("severity", {"truth": build_frame(ONE_HOT)[list("abca")]}, "duplicate"),
        ("soe", {"decided": build_frame(ONE_HOT), "truth": build_frame(ONE_HOT)[::-1]}, "indices"),
        ("expected_severity", {"decided": Q, "marginals": Q > 0.5}, "expected 0 or 1"),
        ("expected_severity", {"decided": [1, 0, 0]}, "may be class indices"),
        ("node_marginals", {"probabilities": 1 - P, "multi_label": False}, "multi_label=True"),
        (
            "node_marginals",
            {"probabilities": pd.DataFrame(P), "hierarchy": sevjax.Hierarchy.flat(list("201"))},
            "positions or names",
        ),
        ("crm", {"marginals": np.ma.masked_greater(Q, 0.5)}, "is nan"),
        ("crm", {"miss_cost": np.nan}, "`miss_cost` is nan"),
        ("decide", {"multi_label": 3.0}, "True or False"),
        ("bce", {"logits": ONE_HOT, "targets": np.log(P)}, "order of the arguments"),
        ("bce", {"logits": SIGNED, "targets": SIGNED}, "targets > 0"),
        ("bce", {"positive_weights": [1, -1, 1]}, "positive_weights"),
        ("hxe", {"targets": 1 - ONE_HOT}, "tree_bce"),
        ("hxe", {"alpha": np.inf}, "alpha"),
        ("soft_labels", {"beta": -1}, "beta"),
        ("kappa_loss", {"targets": [0, 0, 1]}, "may be class indices"),
        ("auroc", {"scores": ONE_HOT, "truth": P}, r"\(scores, truth\)"),
        ("auroc", {"scores": P[0], "truth": [0, 1, 2]}, "one_hot"),
        ("auroc", {"scores": P[0], "truth": [1, -1, 1]}, "truth > 0"),
        ("auroc", {"scores": [0.1, np.nan], "truth": [0, 1]}, r"`scores\[1\]` is nan"),
        ("auroc", {"scores": pd.Series([1, 2]), "truth": pd.Series([0, 1])[::-1]}, "indices"),
        ("quadratic_kappa", {"decided": P[0], "true": [0, 1, 2]}, "integer grade"),
        ("quadratic_kappa", {"decided": [0, 1], "true": [0, np.nan]}, "integer grade"),
        ("quadratic_kappa", {"decided": ONE_HOT, "true": ONE_HOT}, "argmax"),
        ("quadratic_kappa", {"decided": [0, 1], "true": [-1, 1]}, "unknown"),
    ],
)
def test_invalid_argument_raises(function, overrides, message):
    with pytest.raises(sevjax.InputError, match=message):
        call_function(function, **overrides)


def test_concrete_argument_is_validated_during_tracing():
    with pytest.raises(sevjax.InputError, match="targets"):
        jax.grad(lambda logits: sevjax.bce(logits, 2 * ONE_HOT).sum())(P)


def test_valid_variants_give_hand_computed_marginals():
    expected = [0.5, 0.3, 0.2, 1 - 0.5 * 0.7]
    frame = build_frame(P)[["c", "a", "b"]]
    for values in frame, frame.astype("Float64"), pd.DataFrame(P):
        np.testing.assert_allclose(sevjax.node_marginals(values, TREE)[0], expected, rtol=1e-5)
    np.testing.assert_allclose(sevjax.node_marginals(frame.iloc[0], TREE), expected, rtol=1e-5)
    np.testing.assert_array_equal(sevjax.node_marginals([1 + 1e-6, -1e-7, 0], TREE), [1, 0, 0, 1])
    rounded = sevjax.node_marginals([0.34, 0.34, 0.33], TREE, multi_label=False)
    assert rounded[3] == pytest.approx(0.68)
    node_columns = build_frame(Q).add_prefix("node:").iloc[:, ::-1]
    top_classes = sevjax.decide(node_columns, TREE, multi_label=False)
    np.testing.assert_array_equal(top_classes, ONE_HOT[(P @ TREE.lca).argmin(axis=1)])


def test_losses_accept_soft_unknown_and_padded_targets():
    targets = np.array([[0.9, 0.05, 0.05], [-1, -1, -1], [0, 0, 0]])
    loss = jax.jit(lambda logits: sevjax.hxe(logits, targets, TREE, alpha=0))(np.log(P))
    np.testing.assert_allclose(loss, [-targets[0] @ np.log(P[0]), 0, 0], rtol=1e-5)
    weights = pd.Series({"c": 4.0, "b": 3.0, "a": 2.0})
    loss = jax.jit(lambda logits: sevjax.bce(logits, build_frame(ONE_HOT), weights))(P)
    expected = -np.where(ONE_HOT, [2, 3, 4] * np.log(expit(P)), np.log(expit(-P))).sum(axis=1)
    np.testing.assert_allclose(loss, expected, rtol=1e-5)
    jax.eval_shape(lambda x: sevjax.bce([x, x], jnp.ones(2, jnp.bfloat16)), 0.0)


def test_head_accepts_concrete_targets_without_negatives():
    head = make_head(LossOptions(), TREE, True, SIGNED)
    loss = jax.jit(lambda logits: head.loss(logits, SIGNED))(0 * SIGNED)
    np.testing.assert_allclose(loss, np.log(2), rtol=1e-6)
    with pytest.raises(sevjax.InputError, match="targets > 0"):
        sevjax.bce(0 * SIGNED, SIGNED)


def test_metrics_of_data_frames_match_sklearn():
    rng = np.random.default_rng(0)
    scores, truth = rng.normal(size=(40, 3)), rng.integers(2, size=(40, 3))
    expected = roc_auc_score(truth[1:], scores[1:], average=None)
    truth_frame = build_frame(truth.astype(float)).set_axis(range(100, 140))
    scores[0] = truth_frame.iloc[0] = np.nan
    actual = sevjax.auroc(build_frame(scores), truth_frame[["b", "c", "a"]])
    np.testing.assert_allclose(actual, expected)
    decided, true = rng.integers(-2, 3, (2, 40))
    expected = cohen_kappa_score(decided, true, weights="quadratic")
    assert sevjax.quadratic_kappa(pd.Series(decided), pd.Series(true)) == pytest.approx(expected)
