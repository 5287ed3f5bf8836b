import numpy as np
import pandas as pd
import pytest
from scipy.stats import binomtest, norm

import sevjax
from sevjax.core.hierarchy import Hierarchy
from sevjax.metrics import bootstrap
from sevjax.metrics.bootstrap import bootstrap_estimates, estimate_auroc
from sevjax.metrics.calibration import CalibrationScores
from sevjax.metrics.intervals import Proportion, subtract_estimates
from sevjax.metrics.subgroups import find_largest_disparity
from sevjax.schemas.examples import Examples
from sevjax.schemas.report import TOO_FEW_PATIENTS

TRIAL_COUNT = 100


def compute_coverage(intervals, true):
    low, high = np.transpose(intervals)
    assert np.all(high > low)
    return np.mean((low <= true) & (true <= high))


def bootstrap_proportions(rng, *samples):
    """Returns the proportion of each independent boolean sample, from shared resamples."""
    size = len(samples[0])
    weights = rng.multinomial(size, np.full(size, 1 / size), 200)
    return [
        Proportion(value=sample.mean(), draws=weights @ sample / size, patient_count=size)
        for sample in samples
    ]


@pytest.mark.parametrize("images_per_patient", [1, 5])
def test_auroc_interval_has_coverage_with_four_positive_patients(images_per_patient, monkeypatch):
    monkeypatch.setattr("sevjax.metrics.bootstrap.DEFAULT_REPLICATES", 100)
    rng, patients = np.random.default_rng(0), np.arange(60).repeat(images_per_patient)
    is_positive, estimates = patients < 4, []
    for _ in range(TRIAL_COUNT):
        scores = rng.standard_normal(60)[patients] + 2 * is_positive
        estimates.append(estimate_auroc(scores, is_positive, patients))
    true = norm.cdf(2 / np.sqrt(2))
    assert compute_coverage([auroc.compute_interval() for auroc in estimates], true) >= 0.95
    percentile = np.transpose(
        [bootstrap.compute_percentile_interval(auroc.draws) for auroc in estimates]
    )
    assert np.mean((percentile[0] <= true) & (true <= percentile[1])) < 0.85


@pytest.mark.parametrize("gap", [0, 0.15])
def test_ece_interval_has_coverage_and_contains_estimate(gap):
    rng, patients, intervals = np.random.default_rng(0), np.arange(300), []
    for trial in range(TRIAL_COUNT):
        p = rng.uniform(0.2, 1, (300, 1))
        truth, tree = (rng.random(p.shape) < p - gap).astype(np.int8), Hierarchy.flat(["a"])
        examples = Examples(
            ids=pd.Series(patients),
            patient_ids=None,
            probabilities=p,
            truth=truth,
            hierarchy=tree,
            multi_label=True,
            node_marginals={},
            metadata=pd.DataFrame(),
            notes=[],
        )
        groups = {"calibration": CalibrationScores(examples)}
        ece = bootstrap_estimates(patients, groups, 100, trial)["calibration"]["ece"]
        intervals.append(ece.compute_interval())
        assert intervals[-1][0] <= ece.value <= intervals[-1][1]
    assert compute_coverage(intervals, gap) >= 0.93


@pytest.mark.parametrize("hits", [0, 1, 7, 40])
def test_independent_proportion_has_clopper_pearson_interval(hits):
    (proportion,) = bootstrap_proportions(np.random.default_rng(0), np.arange(40) < hits)
    assert proportion.compute_interval() == pytest.approx(
        binomtest(hits, 40).proportion_ci(), abs=0.015
    )


def test_paired_interval_has_coverage_with_few_discordant_pairs():
    rng = np.random.default_rng(0)
    uniforms = rng.random((4 * TRIAL_COUNT, 30))
    intervals = [
        subtract_estimates(*bootstrap_proportions(rng, row < 0.6, row < 0.68)).compute_interval()
        for row in uniforms
    ]
    assert compute_coverage(intervals, 0.08) >= 0.93


def test_largest_disparity_among_equal_groups_is_rarely_significant():
    rng = np.random.default_rng(0)
    groups = (
        {index: bootstrap_proportions(rng, rng.random(30) < 0.5)[0] for index in range(6)}
        for _ in range(TRIAL_COUNT)
    )
    intervals = [find_largest_disparity(proportions)["interval"] for proportions in groups]
    assert compute_coverage(intervals, 0) >= 0.93


def test_interval_with_too_few_patients_is_withheld_with_reason():
    truth = (np.arange(50) < 3)[:, None].astype(int)
    p = 0.05 + 0.9 * truth
    p[:1] = 0.1
    report = sevjax.score(p, truth, labels=["Mass"], bootstrap=50)
    assert report["intervals"]["rules"]["crm"]["severity"] is None
    assert "intervals.rules.crm.severity" in report["withheld"][TOO_FEW_PATIENTS]
    assert report["auroc"]["macro"] == 1 and report["intervals"]["auroc"]["macro"][0] < 0.7
    paired = sevjax.compare(p, p**0.5, truth, labels=["Mass"], bootstrap=50)["auroc"]["macro"]
    assert (paired["interval"], paired["withheld"]) == (None, TOO_FEW_PATIENTS)
