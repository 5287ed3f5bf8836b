"""Compares the decision rules on a published ChestX-ray14 model, split in half by patient.

    python benchmarks/decision_rules.py --predictions P.csv --truth T.csv [--choose-only]

Estimators of the node marginals are compared on the odd patient ids, by cross-validation and with
small validation sets. The even ids are then scored once, by `sevjax.score` with its defaults.
"""

import argparse
import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd
from scipy.special import logit
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression

import sevjax
from sevjax.core.marginals import node_targets
from sevjax.metrics import bootstrap
from sevjax.policy.recalibration import fit_recalibration

CREDIT = (
    "Predictions: John Zech, reproduce-chexnet (BSD-3-Clause). Labels: NIH Clinical Center, "
    "ChestX-ray14 (Wang et al., CVPR 2017). Half of one model's test set: these figures do not "
    "compare with published ones."
)
FOLDS, SMALL_SET_SIZE, SMALL_SET_COUNT = 5, 400, 20


class MarginalEstimators:
    """Estimators of node marginals, each fitted on `rows` and applied to all examples."""

    def __init__(
        self, probabilities: np.ndarray, truth: np.ndarray, patients: np.ndarray, tree: Any
    ) -> None:
        self.truth, self.tree = truth, tree
        self.patients = np.unique(patients, return_inverse=True)[1]
        self.marginals = np.asarray(sevjax.node_marginals(probabilities, tree))
        self.targets = np.asarray(node_targets(truth, tree))
        self.logits = logit(self.marginals.clip(1e-6, 1 - 1e-6))
        self.severity = jax.jit(
            lambda marginals: sevjax.severity(sevjax.crm(marginals, tree), truth, tree)
        )

    def get_unfitted(self, rows: np.ndarray) -> np.ndarray:
        return self.marginals

    def fit_default(self, rows: np.ndarray) -> np.ndarray:
        fitted = fit_recalibration(
            self.marginals[rows], self.truth[rows], self.patients[rows], self.tree, True
        )
        return fitted.apply(self.marginals, self.tree)

    def fit_per_node(
        self, build_model: Callable[[], Any], use_all_nodes: bool, rows: np.ndarray
    ) -> np.ndarray:
        """Fits one classifier per node. With `use_all_nodes` it can model dependence."""
        marginals = self.marginals.copy()
        for node, targets in enumerate(self.targets.T):
            features = self.logits if use_all_nodes else self.logits[:, [node]]
            if len(set(targets[rows])) == 2:
                marginals[:, node] = (
                    build_model().fit(features[rows], targets[rows]).predict_proba(features)[:, 1]
                )
        return marginals

    def get_methods(self) -> dict[str, Callable[[np.ndarray], np.ndarray]]:
        linear = functools.partial(LogisticRegression, solver="newton-cholesky")
        boosted = functools.partial(
            HistGradientBoostingClassifier, max_iter=60, max_depth=3, early_stopping=False
        )
        return {
            "independent_labels": self.get_unfitted,
            "sevjax_default": self.fit_default,
            "platt_by_node": functools.partial(self.fit_per_node, linear, False),
            "dependence_logistic": functools.partial(self.fit_per_node, linear, True),
            "dependence_boosted_trees": functools.partial(self.fit_per_node, boosted, True),
        }

    def cross_validate(self, method: Callable[[np.ndarray], np.ndarray]) -> dict[str, Any]:
        fold = np.random.default_rng(0).permutation(self.patients.max() + 1)[self.patients] % FOLDS
        marginals = np.empty_like(self.marginals)
        for test_fold in range(FOLDS):
            marginals[fold == test_fold] = method(fold != test_fold)[fold == test_fold]
        change = np.asarray(self.severity(marginals) - self.severity(self.marginals))
        resamples = bootstrap.generate_resampling_weights(self.patients, 1000, seed=0)
        draws = np.concatenate([change @ weights / weights.sum(axis=0) for weights in resamples])
        target_probability = np.where(self.targets == 1, marginals, 1 - marginals).clip(1e-7)
        return {
            "severity": float(self.severity(marginals).mean()),
            "change": float(change.mean()),
            "change_interval": bootstrap.compute_percentile_interval(draws),
            "node_log_loss": float(-np.log(target_probability).sum(axis=1).mean()),
        }

    def evaluate_small_sets(self, method: Callable[[np.ndarray], np.ndarray]) -> dict[str, float]:
        """Returns the held-out severity after fitting on about `SMALL_SET_SIZE` images."""
        severities = []
        for seed in range(SMALL_SET_COUNT):
            patient_rank = np.random.default_rng(seed).permutation(self.patients.max() + 1)[
                self.patients
            ]
            rows = patient_rank <= np.sort(patient_rank)[SMALL_SET_SIZE]
            severities.append(
                [
                    np.asarray(self.severity(marginals))[~rows].mean()
                    for marginals in (method(rows), self.marginals)
                ]
            )
        fitted, unfitted = np.array(severities, float).T
        changes = {
            "mean_change": np.mean(fitted - unfitted),
            "worst_change": np.max(fitted - unfitted),
        }
        return {"severity": fitted.mean(), **changes}


def compare_estimators(
    probabilities: np.ndarray, truth: np.ndarray, patients: np.ndarray, tree: Any
) -> dict[str, Any]:
    estimators = MarginalEstimators(probabilities, truth, patients, tree)
    # Simulate a class-weighted loss, which multiplies each label's odds by its weight.
    odds = probabilities * (1 / truth.mean(axis=0) - 1)
    weighted = MarginalEstimators(odds / (odds + 1 - probabilities), truth, patients, tree)
    results: dict[str, Any] = {}
    for (name, method), weighted_method in zip(
        estimators.get_methods().items(), weighted.get_methods().values(), strict=True
    ):
        results[name] = {"cross_validated": estimators.cross_validate(method)}
        if "boosted" not in name:
            results[name]["fitted_on_400"] = estimators.evaluate_small_sets(method)
            results[name]["fitted_on_400_with_inflated_odds"] = weighted.evaluate_small_sets(
                weighted_method
            )
        print(name, results[name], flush=True)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--predictions", required=True)
    parser.add_argument("--truth", required=True)
    parser.add_argument("--choose-only", action="store_true", help="skip scoring the test half")
    parser.add_argument("--out", type=Path, default=Path("results/decision_rules.json"))
    arguments = parser.parse_args()
    truth = pd.read_csv(arguments.truth, index_col=0)
    probabilities = pd.read_csv(arguments.predictions, index_col=0).rename(
        columns=lambda column: column.removeprefix("prob_")
    )
    probabilities, patients = (
        probabilities.loc[truth.index, truth.columns],
        truth.index.str[:8].astype(int).to_numpy(),
    )
    tree, is_odd = sevjax.load_hierarchy("chestxray14", truth.columns), patients % 2 == 1
    comparison = compare_estimators(
        probabilities[is_odd].to_numpy(), truth[is_odd].to_numpy(), patients[is_odd], tree
    )
    if arguments.choose_only:
        return

    validation = probabilities[is_odd], truth[is_odd].assign(patient=patients[is_odd])
    report = sevjax.score(
        probabilities[~is_odd],
        truth[~is_odd],
        tree,
        validation=validation,
        patients=patients[~is_odd],
        bootstrap=1000,
    )
    print(sevjax.format_summary(report))
    intervals = report["intervals"]
    results = {
        "credit": CREDIT,
        "miss_cost": report["miss_cost"],
        "examples": {"odd_patients": int(is_odd.sum()), "even_patients": report["examples"]},
        "marginals_on_odd_patients": comparison,
        "even_patients": {
            "recalibration": report["recalibration"]["method"],
            "intervals": {key: intervals[key] for key in ("level", "replicates", "resampled_by")},
            "rules": {
                rule: {key: value for key, value in metrics.items() if key != "per_label"}
                | {"severity_interval": intervals["rules"][rule]["severity"]}
                for rule, metrics in report["rules"].items()
            },
            "crm_against": intervals["crm_against"],
        },
    }
    arguments.out.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
