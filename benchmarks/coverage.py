"""Measures the coverage of a report's 95% confidence intervals, and the flags' actual rates.

    python benchmarks/coverage.py [--trials 500] [--out results/coverage.json]

Each trial samples patients from a synthetic population, whose statistics are the true values. Each
interval is compared with the percentile interval of the same resamples. The key "given" is the
fraction of trials whose interval was not withheld; the other values are over those trials.
It takes two minutes on one core.
"""

import argparse
import collections
import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit

from sevjax.core.hierarchy import Hierarchy
from sevjax.metrics import bootstrap
from sevjax.metrics.bootstrap import bootstrap_estimates
from sevjax.metrics.calibration import CalibrationLines, CalibrationScores
from sevjax.metrics.classification import DiagnosticAccuracy, RuleMetrics
from sevjax.metrics.curves import NET_BENEFIT_THRESHOLDS, DecisionCurves
from sevjax.metrics.intervals import subtract_estimates
from sevjax.metrics.outcomes import Evaluation, evaluate_policy
from sevjax.metrics.subgroups import Subgroup, find_largest_disparity
from sevjax.policy.policy import Policy, fit_flag_threshold
from sevjax.schemas.examples import Examples

POPULATION_SIZE, REPLICATES = 100_000, 200
LABELS = "common", "rare"
SITE_COUNT = 3


@dataclasses.dataclass(frozen=True)
class Scenario:
    """A test set of `patient_count` patients with up to `max_images` correlated images each.

    Attributes:
      logit_std: The true logits' standard deviation. 2 gives an AUROC near 0.88, 3.5 near 0.96.
      slope: The ratio of the model's logits to the true logits.
      positives: If set, the exact number of patients with the label "rare".
    """

    patient_count: int
    max_images: int = 1
    logit_std: float = 2.0
    slope: float = 1.0
    positives: int | None = None


SCENARIOS = {
    "4 positives in 100": Scenario(100, positives=4),
    "4 positives in 100, a very good model": Scenario(100, logit_std=3.5, positives=4),
    "40 patients of up to 6 images": Scenario(40, max_images=6),
    "500 patients, calibrated": Scenario(500),
    "500 patients of up to 6 images, overconfident": Scenario(500, max_images=6, slope=1.6),
}


def generate_population(
    scenario: Scenario, rng: np.random.Generator
) -> tuple[np.ndarray, list[Evaluation]]:
    """Returns a population's patient indices and two models' evaluations, the second noisier."""
    offsets = np.array([-0.75, -2.3]) * scenario.logit_std
    logits = offsets + scenario.logit_std * rng.standard_normal((POPULATION_SIZE, len(LABELS)))
    truth = (rng.random(logits.shape) < expit(logits)).astype(np.int8)
    patients = np.arange(POPULATION_SIZE)
    if scenario.positives:
        positive_rows, negative_rows = (np.flatnonzero(truth[:, 1] == value) for value in (1, 0))
        count = POPULATION_SIZE * scenario.positives // scenario.patient_count
        rows = np.append(
            rng.choice(positive_rows, count), rng.choice(negative_rows, POPULATION_SIZE - count)
        )
        logits, truth = logits[rows], truth[rows]
    patients = patients.repeat(rng.integers(scenario.max_images, size=POPULATION_SIZE) + 1)
    logits, truth = logits[patients], truth[patients]
    if scenario.max_images > 1:
        logits = logits + 0.5 * rng.standard_normal(logits.shape)
    tree, ids = Hierarchy.flat(LABELS), pd.Series(patients)
    models = []
    for noise in 0, 1:
        probabilities = expit(scenario.slope * logits + noise * rng.standard_normal(logits.shape))
        examples = Examples(ids, None, probabilities, truth, tree, True, {}, pd.DataFrame(), [])
        models.append(evaluate_policy(examples, Policy(tree, multi_label=True)))
    return patients, models


def slice_evaluation(evaluation: Evaluation, rows: np.ndarray) -> Evaluation:
    """Slices the fields that the metrics read to `rows`, which is faster than deciding again."""
    examples, outcome = evaluation.examples, evaluation.outcomes["crm"]
    probabilities = examples.probabilities[rows]
    costs = {key: values[rows] for key, values in outcome.per_example.items()}
    return dataclasses.replace(
        evaluation,
        examples=dataclasses.replace(
            examples, probabilities=probabilities, truth=examples.truth[rows]
        ),
        scores={outcome.ranked_by: probabilities},
        outcomes={
            "crm": dataclasses.replace(
                outcome, predicted_mask=outcome.predicted_mask[rows], per_example=costs
            )
        },
    )


def build_metric_groups(
    first: Evaluation, second: Evaluation, patients: np.ndarray
) -> dict[str, Any]:
    """Returns the metric groups. Sites share one distribution, so every true disparity is 0."""
    sites = {
        f"site {site}": Subgroup(first, np.flatnonzero(patients % SITE_COUNT == site))
        for site in range(SITE_COUNT)
    }
    return sites | {
        "first": RuleMetrics(first),
        "second": RuleMetrics(second),
        "first calibration": CalibrationScores(first.examples),
        "second calibration": CalibrationScores(second.examples),
        "clinical": DiagnosticAccuracy(first),
        "benefit": DecisionCurves(first.examples, LABELS[:1]),
    }


def select_metrics(values: dict[str, Any], subtract: Any) -> dict[str, Any]:
    """Selects the checked metrics from the groups' point estimates or bootstrap estimates."""

    def get_model_metrics(name: str) -> dict[str, Any]:
        rule = values[name]["rules"]["crm"]
        return {
            "AUROC": values[name]["auroc"]["per_label"]["rare"],
            "macro AUROC": values[name]["auroc"]["macro"],
            "AUPRC": values[name]["auprc"]["per_label"]["rare"],
            "recall": rule["recall"],
            "severity": rule["severity"],
            "ECE": values[f"{name} calibration"]["ece"],
        }

    first, second = get_model_metrics("first"), get_model_metrics("second")
    return (
        first
        | {name: values["clinical"]["rare"][name] for name in ("sensitivity", "specificity", "ppv")}
        | {
            "a group's recall": values["site 0"]["recall"],
            "a group's AUROC": values["site 0"]["auroc"],
        }
        | {f"paired {name}": subtract(first[name], second[name]) for name in first}
    )


def compute_true_values(
    models: list[Evaluation], patients: np.ndarray, scenario: Scenario
) -> dict[str, float]:
    groups = build_metric_groups(*models, patients)
    values = select_metrics(
        {name: group.point_estimates for name, group in groups.items()},
        lambda first, second: second - first,
    )
    if scenario == Scenario(scenario.patient_count):
        values["ECE"] = 0.0
    lines = CalibrationLines(models[0].examples.probabilities, models[0].examples.truth)
    curve = groups["benefit"].build_section()["labels"]["common"]["model"]
    benefit = curve[NET_BENEFIT_THRESHOLDS.index(0.2)]
    return values | {
        "calibration slope": lines.slopes[0],
        "calibration intercept": lines.intercepts[0],
        "net benefit": benefit,
        "widest gap of 3 sites": 0.0,
    }


def run_trial(
    models: list[Evaluation], patients: np.ndarray, seed: int
) -> Iterator[tuple[str, str, Any]]:
    """Yields (metric name, interval method, interval) for one sampled test set."""
    groups = build_metric_groups(*models, patients)
    estimates = bootstrap_estimates(patients, groups, REPLICATES, seed)
    calibrations = [groups[f"{name} calibration"].build_metric_fn() for name in ("first", "second")]
    (weights,) = bootstrap.generate_resampling_weights(patients, REPLICATES, seed)
    first, second = (np.abs(metric_fn(weights)["ece"]).sum(axis=1) for metric_fn in calibrations)
    plain_draws = {"ECE": first, "paired ECE": second - first}
    for name, estimate in select_metrics(estimates, subtract_estimates).items():
        yield name, "sevjax", estimate.compute_interval()
        draws = plain_draws.get(name, estimate.draws)
        yield name, "percentile", bootstrap.compute_percentile_interval(draws)
    examples = models[0].examples
    lines = CalibrationLines(examples.probabilities, examples.truth)
    slope, intercept = lines.compute_intervals(0, patients)
    yield "calibration slope", "sevjax", slope
    yield "calibration intercept", "sevjax", intercept
    curve = groups["benefit"].build_section(estimates["benefit"])["labels"]["common"]
    yield "net benefit", "sevjax", curve["intervals"][NET_BENEFIT_THRESHOLDS.index(0.2)]
    disparity = find_largest_disparity(
        {name: group["recall"] for name, group in estimates.items() if name.startswith("site")}
    )
    yield "widest gap of 3 sites", "sevjax", disparity and disparity["interval"]


def simulate_scenario(scenario: Scenario, trial_count: int) -> dict[str, Any]:
    rng = np.random.default_rng(0)
    population, models = generate_population(scenario, rng)
    expected = compute_true_values(models, population, scenario)
    starts = np.searchsorted(population, np.arange(POPULATION_SIZE + 1))
    intervals: Any = collections.defaultdict(lambda: collections.defaultdict(list))
    for trial in range(trial_count):
        sampled_patients = rng.integers(POPULATION_SIZE, size=scenario.patient_count)
        if scenario.positives:  # The population lists its positives first.
            end = POPULATION_SIZE * scenario.positives // scenario.patient_count
            sampled_patients = rng.integers(end, POPULATION_SIZE, size=scenario.patient_count)
            sampled_patients[: scenario.positives] = rng.integers(end, size=scenario.positives)
        rows = np.concatenate(
            [np.arange(starts[patient], starts[patient + 1]) for patient in sampled_patients]
        )
        patients = np.arange(scenario.patient_count).repeat(
            starts[sampled_patients + 1] - starts[sampled_patients]
        )
        for name, method, interval in run_trial(
            [slice_evaluation(model, rows) for model in models], patients, trial
        ):
            intervals[name][method].append(interval)
    return {
        name: {"true": round(float(expected[name]), 4)}
        | {
            method: summarize_coverage(samples, expected[name])
            for method, samples in methods.items()
        }
        for name, methods in intervals.items()
    }


def summarize_coverage(intervals: list[Any], expected: float) -> dict[str, float]:
    reported = np.array([interval for interval in intervals if interval]).reshape(-1, 2)
    summary = {"given": len(reported) / len(intervals)}
    if len(reported):
        low, high = reported.T
        summary["covers"] = np.mean((low <= expected) & (expected <= high))
        summary["mean_width"] = np.mean(high - low)
        summary["zero_width"] = np.mean(high - low < 1e-9)
    return {key: round(float(value), 3) for key, value in summary.items()}


def measure_flag_rates(
    validation_images: int, flag_rate: float, trial_count: int = 20_000
) -> dict[str, Any]:
    """Returns the fraction of new images flagged: 1 − threshold, since the scores are uniform."""
    samples = np.random.default_rng(0).random((trial_count, validation_images))
    thresholds = [fit_flag_threshold(values, flag_rate) for values in samples]
    return {
        "validation_images": validation_images,
        "stated": flag_rate,
        "sevjax": None if None in thresholds else round(1 - float(np.mean(thresholds)), 3),
        "plain_quantile": round(1 - float(np.quantile(samples, 1 - flag_rate, axis=1).mean()), 3),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=500)
    parser.add_argument("--out", type=Path, default=Path("results/coverage.json"))
    arguments = parser.parse_args()
    results: dict[str, Any] = {
        "trials": arguments.trials,
        "replicates": REPLICATES,
        "intervals": {},
    }
    for title, scenario in SCENARIOS.items():
        results["intervals"][title] = metrics = simulate_scenario(scenario, arguments.trials)
        print(title)
        for name, metric in metrics.items():
            print(
                f"  {name:24}", *(f"{key} {list(metric[key].values())}" for key in list(metric)[1:])
            )
    sizes = (12, 0.2), (12, 0.1), (12, 0.05), (12, 0.01), (200, 0.05)
    results["flags"] = [
        measure_flag_rates(image_count, flag_rate) for image_count, flag_rate in sizes
    ]
    print(*results["flags"], sep="\n")
    arguments.out.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
