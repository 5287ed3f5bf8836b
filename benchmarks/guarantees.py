"""Measures each guarantee's failure rate and tightness, against MAPIE's recall control.

    python benchmarks/guarantees.py --predictions P.csv --truth T.csv          # 5 minutes
    python benchmarks/guarantees.py --predictions P.csv --truth T.csv --speed  # 1 minute

P and T are a DenseNet-121's predictions and the truth for 22,433 ChestX-ray14 images. Each split
fits only the guarantee on some patients, and evaluates on the held-out half. That half is itself a
sample, so it exceeds a bound more often than the true loss does. To measure the true loss, a second
experiment treats all patients as the population and samples calibration patients with replacement.

Requires the `peers` extra. `--speed` requires an idle machine.
"""

import argparse
import contextlib
import functools
import statistics
import sys
import tempfile
import timeit
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import rel_entr
from scipy.stats import binom, binomtest
from timing import describe_machine, run_command

import sevjax
from sevjax.core.severity import missed_fraction
from sevjax.files.storage import write_json
from sevjax.policy.guarantees import Guarantee, RiskBound
from sevjax.policy.risk_control import build_risk_set, compute_losses, fit_guarantees

RESULTS_DIRECTORY = Path(__file__).parents[1] / "results"
ALPHA, CONFIDENCE, CALIBRATION_SIZES = 0.1, 0.95, (3093, 300)
BOUNDS = {
    "missed_share": RiskBound("missed_share", ALPHA),
    "recall of Effusion": RiskBound("recall", ALPHA, "Effusion"),
    "recall of Pneumothorax": RiskBound("recall", 0.05, "Pneumothorax"),
    "rule_out": RiskBound("rule_out", 0.05),
}
# MAPIE's default grid is too coarse for rare labels, so a finer one is tested too.
THRESHOLDS = {"default grid": np.arange(0, 1, 0.01), "fine grid": np.geomspace(1e-3, 0.5, 100)}
MAPIE_SPLITS = 10


class Cohort:
    """The predictions, and each patient's loss under a policy."""

    def __init__(self, predictions, truth):
        self.table = pd.read_csv(truth, index_col=0)
        scores = pd.read_csv(predictions, index_col=0).loc[self.table.index]
        self.probabilities = scores[[f"prob_{label}" for label in self.table]].to_numpy()
        self.truth = self.table.to_numpy(np.int8)
        self.patients = pd.factorize(self.table.index.str[:8])[0]
        self.tree = sevjax.load_hierarchy("chestxray14", list(self.table))
        self.base_policy = sevjax.Policy(self.tree, multi_label=True)
        self.marginals = self.base_policy.compute_raw_marginals(self.probabilities)
        self.compute_outcome = functools.cache(self.compute_outcome)

    def split_patients(self, seed, size):
        """Returns per-image masks of the calibration patients and the held-out patients."""
        permutation = np.random.default_rng(seed).permutation(self.patients.max() + 1)
        patient_rank = permutation[self.patients]
        return patient_rank < size, patient_rank >= max(CALIBRATION_SIZES)

    def compute_outcome(self, bound, operating_point):
        """Returns each image's loss (NaN if not at risk), and its label count or rule-out flag."""
        policy = self.base_policy.replace(guarantees=(Guarantee(bound, operating_point, 0),))
        rows = build_risk_set(bound, policy, self.truth, self.patients).rows
        losses = np.full(len(self.probabilities), np.nan)
        losses[rows] = compute_losses(bound, policy, self.marginals[rows], self.truth[rows])
        decisions = policy.decide(self.marginals)[0]
        if bound.kind == "rule_out":
            return losses, policy.compute_rule_out_mask(self.marginals, decisions)
        return losses, decisions.predicted_mask.sum(1)

    def average_by_patient(self, losses, rows):
        rows = rows & ~np.isnan(losses)
        counts = np.bincount(self.patients[rows])
        return np.bincount(self.patients[rows], losses[rows])[counts > 0] / counts[counts > 0]

    def apply_threshold(self, threshold):
        predicted_mask = self.probabilities >= threshold
        losses = np.asarray(missed_fraction(predicted_mask, self.truth, self.tree))
        return losses, predicted_mask.sum(axis=1)


def summarize_splits(cohort, max_risk, outcomes):
    """Summarizes one (per-image losses, per-image costs, held-out mask) tuple per split."""
    held_out, costs = np.transpose(
        [
            (cohort.average_by_patient(losses, rows).mean(), cost[rows].mean())
            for losses, cost, rows in outcomes
        ]
    )
    failure_count = int(np.sum(held_out > max_risk))
    return {
        "splits": len(held_out),
        "held_out_loss": held_out.mean(),
        "share_above_bound": failure_count / len(held_out),
        "share_above_bound_interval": list(binomtest(failure_count, len(held_out)).proportion_ci()),
        "labels_or_share_dismissed": costs.mean(),
    }


def evaluate_sevjax(cohort, bound, size, split_count):
    outcomes = []
    for seed in range(split_count):
        calibration, held_out = cohort.split_patients(seed, size)
        calibration_data = (
            array[calibration] for array in (cohort.marginals, cohort.truth, cohort.patients)
        )
        try:
            policy = fit_guarantees(cohort.base_policy, [bound], CONFIDENCE, *calibration_data)
        except sevjax.InputError:
            continue
        outcomes.append(
            (*cohort.compute_outcome(bound, policy.guarantees[0].operating_point), held_out)
        )
    summary = {"allowed": bound.max_risk, "refused": split_count - len(outcomes)}
    return summary | (summarize_splits(cohort, bound.max_risk, outcomes) if outcomes else {})


def measure_true_failure_rate(cohort, bound, size, trial_count):
    """Returns how often the population loss exceeds `bound`, over the trials that certify it."""
    patient_rows = list(pd.Series(cohort.patients).groupby(cohort.patients).indices.values())
    all_rows, failed = np.ones(len(cohort.probabilities), bool), []
    for seed in range(trial_count):
        sample = np.random.default_rng(seed).integers(len(patient_rows), size=size)
        sampled_rows = [patient_rows[patient] for patient in sample]
        rows = np.concatenate(sampled_rows)
        patients = np.repeat(np.arange(size), list(map(len, sampled_rows)))
        calibration_data = cohort.marginals[rows], cohort.truth[rows], patients
        with contextlib.suppress(sevjax.InputError):
            policy = fit_guarantees(cohort.base_policy, [bound], CONFIDENCE, *calibration_data)
            losses, _ = cohort.compute_outcome(bound, policy.guarantees[0].operating_point)
            failed.append(cohort.average_by_patient(losses, all_rows).mean() > bound.max_risk)
    return {"true_failure_rate": np.mean(failed) if failed else None}


def evaluate_hoeffding_bentkus(cohort, size, split_count):
    """Evaluates the bound of Bates et al. (2021) for `crm` at 120 miss costs."""
    grid = [
        cohort.compute_outcome(BOUNDS["missed_share"], cost) for cost in np.geomspace(1000, 1, 120)
    ]
    outcomes = []
    for seed in range(split_count):
        (calibration, held_out), passed = cohort.split_patients(seed, size), grid[0]
        for outcome in grid:
            losses = cohort.average_by_patient(outcome[0], calibration)
            mean, count = min(losses.mean(), ALPHA), len(losses)
            hoeffding = np.exp(-count * (rel_entr(mean, ALPHA) + rel_entr(1 - mean, 1 - ALPHA)))
            bentkus = np.e * binom.cdf(np.ceil(losses.sum()), count, ALPHA)
            if min(hoeffding, bentkus) > 1 - CONFIDENCE:
                break
            passed = outcome
        outcomes.append((*passed, held_out))
    return summarize_splits(cohort, ALPHA, outcomes)


def fit_mapie_threshold(probabilities, truth, grid, bound):
    """Fits MAPIE's threshold. It bounds per-image recall, so it skips images without labels."""
    from mapie.risk_control import MultiLabelClassificationController

    rows = truth.any(axis=1)
    controller = MultiLabelClassificationController(
        np.asarray, "recall", "rcps", 1 - ALPHA, CONFIDENCE, bound, grid
    )
    calibrated = controller.calibrate(probabilities[rows], truth[rows])
    return float(np.ravel(calibrated.best_predict_param)[0])


def evaluate_mapie(cohort, size, grid):
    outcomes = []
    for seed in range(MAPIE_SPLITS):
        calibration, held_out = cohort.split_patients(seed, size)
        threshold = fit_mapie_threshold(
            cohort.probabilities[calibration], cohort.truth[calibration], grid, "wsr"
        )
        outcomes.append((*cohort.apply_threshold(threshold), held_out))
    return summarize_splits(cohort, ALPHA, outcomes)


def compare_label_counts(cohort):
    """Compares labels per image at equal missed fractions, for `crm` and a global threshold."""
    all_rows, costs = np.ones(len(cohort.probabilities), bool), np.geomspace(1000, 1, 120)
    curves = {
        "crm": [cohort.compute_outcome(BOUNDS["missed_share"], cost) for cost in costs],
        "flat threshold": [cohort.apply_threshold(1 / (1 + cost)) for cost in costs],
    }
    labels = {}
    for name, curve in curves.items():
        missed = [cohort.average_by_patient(losses, all_rows).mean() for losses, _ in curve]
        label_counts = [counts.mean() for _, counts in curve]
        labels[name] = {
            str(fraction): np.interp(fraction, missed, label_counts)
            for fraction in (0.05, 0.1, 0.2)
        }
    return labels


def time_functions(cohort):
    """Returns the seconds of the first call, which compiles, and the median of later calls."""
    arrays = cohort.probabilities, cohort.truth
    calls = {
        "sevjax.calibrate": lambda: sevjax.calibrate(
            *arrays, cohort.tree, patients=cohort.patients, max_missed=ALPHA
        ),
        "MAPIE, wsr": lambda: fit_mapie_threshold(*arrays, THRESHOLDS["default grid"], "wsr"),
        "MAPIE, hoeffding": lambda: fit_mapie_threshold(
            *arrays, THRESHOLDS["default grid"], "hoeffding"
        ),
    }
    seconds = {name: timeit.repeat(call, number=1, repeat=4) for name, call in calls.items()}
    return {
        name: {"first": times[0], "later": statistics.median(times[1:])}
        for name, times in seconds.items()
    }


def time_commands(cohort, predictions):
    with tempfile.TemporaryDirectory() as directory:
        truth, policy, new_predictions, decisions = (
            f"{directory}/{name}" for name in ("t.csv", "p.json", "n.csv", "a.csv")
        )
        cohort.table.assign(patient=cohort.patients).to_csv(truth)
        scores = np.random.default_rng(0).beta(0.3, 4, (1_000_000, 14)).astype(np.float32)
        pd.DataFrame(scores, columns=cohort.table.columns).to_csv(new_predictions, index_label="id")
        command = sys.executable, "-m", "sevjax"
        tables = "--predictions", predictions, "--truth", truth, "--hierarchy", "chestxray14"
        decide_flags = "--policy", policy, "--predictions", new_predictions, "--out", decisions
        return {
            "calibrate, 22,433 × 14": run_command(
                *command, "calibrate", *tables, "--max-missed", str(ALPHA), "--out", policy
            ),
            "decide, 1,000,000 × 14": run_command(*command, "decide", *decide_flags),
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--predictions", required=True)
    parser.add_argument("--truth", required=True)
    parser.add_argument("--splits", type=int, default=500)
    parser.add_argument("--speed", action="store_true", help="measure run time instead")
    arguments = parser.parse_args()
    cohort = Cohort(arguments.predictions, arguments.truth)
    results = {"credit": "John Zech, reproduce-chexnet; labels by the NIH Clinical Center"}
    if arguments.speed:
        results["machine"] = describe_machine("jax", "mapie")
        results["commands"] = time_commands(cohort, arguments.predictions)
        write_json(
            RESULTS_DIRECTORY / "guarantees_speed.json",
            results | {"seconds": time_functions(cohort)},
        )
        return
    results["confidence"] = CONFIDENCE
    results["labels_at_equal_missed_share"] = compare_label_counts(cohort)
    for size in CALIBRATION_SIZES:
        size_and_splits = size, arguments.splits
        rows = {
            name: evaluate_sevjax(cohort, bound, *size_and_splits)
            | measure_true_failure_rate(cohort, bound, *size_and_splits)
            for name, bound in BOUNDS.items()
        }
        rows["Hoeffding–Bentkus"] = evaluate_hoeffding_bentkus(cohort, *size_and_splits)
        rows |= {
            f"MAPIE, {name}": evaluate_mapie(cohort, size, grid)
            for name, grid in THRESHOLDS.items()
        }
        results[f"{size} calibration patients"] = rows
    write_json(RESULTS_DIRECTORY / "guarantees.json", results)


if __name__ == "__main__":
    main()
