import numpy as np
import pytest
from sklearn import metrics as reference

from sevjax.core import metrics


@pytest.mark.parametrize("distinct_scores", [1, 3, 20, 10**6])
def test_ranking_areas_match_sklearn_with_ties_and_unknowns(distinct_scores):
    rng = np.random.default_rng(distinct_scores)
    scores = rng.integers(distinct_scores, size=(200, 4)) / distinct_scores
    truth = np.where(rng.random((200, 4)) < 0.1, -1, rng.random((200, 4)) < 0.1 + scores / 2)
    for areas, label_scores, label_truth in zip(
        metrics.compute_curve_areas(scores, truth).T, scores.T, truth.T, strict=True
    ):
        known = label_truth[label_truth >= 0], label_scores[label_truth >= 0]
        expected = reference.roc_auc_score(*known), reference.average_precision_score(*known)
        np.testing.assert_allclose(areas, expected, rtol=1e-12)


def test_macro_mean_excludes_label_with_one_class():
    areas = metrics.auroc([[0.1, 0.2, 0.3], [0.9, 0.8, 0.7]], [[0, 1, 0], [1, 1, 0]])
    np.testing.assert_array_equal(areas, [1, np.nan, np.nan])
    assert metrics.macro_mean(areas) == 1


@pytest.mark.parametrize("seed", range(3))
def test_kappa_matches_sklearn(seed):
    decided, true = np.random.default_rng(seed).choice([0, 1, 2, 4], (2, 50))
    expected = reference.cohen_kappa_score(decided, true, labels=range(5), weights="quadratic")
    assert metrics.quadratic_kappa(decided, true) == pytest.approx(expected)


def test_tuned_thresholds_maximize_f1():
    rng = np.random.default_rng(0)
    scores = rng.integers(8, size=(40, 4)) / 8
    truth = (rng.random((40, 4)) < scores * [1, 0.3, 0, 0] + [0, 0, 1, 0]).astype(int)
    thresholds = metrics.find_best_f1_thresholds(scores, truth)
    for threshold, label_scores, label_truth in zip(
        thresholds[:3], scores.T, truth.T, strict=False
    ):
        best = max(
            reference.f1_score(label_truth, label_scores >= value) for value in set(label_scores)
        )
        assert reference.f1_score(label_truth, label_scores > threshold) == pytest.approx(best)
    assert thresholds[3] == 0.5


@pytest.mark.parametrize("length", [0, 1, 16, 17, 32, 99])
def test_cumulative_sum_matches_numpy(length):
    values = np.random.default_rng(0).integers(9, size=(length, 3))
    np.testing.assert_array_equal(metrics.cumulative_sum(values), values.cumsum(axis=0))
