"""Tests whether a hierarchical loss lowers severity beyond plain `bce` followed by `crm`.

    python benchmarks/tree_training.py runs/severity_grid

Pairs the ResNet-18 runs of `configs/severity_grid.py` by seed. The confidence interval resamples
both the test patients and the seeds.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import pandas as pd

import sevjax
from sevjax.files.storage import write_json

SEEDS, REPLICATES = range(3), 2000
LOSSES = ("bce", "tree_bce", "tree_bce_on_marginals")


def compute_patient_severity(directory, report):
    predictions, truth = (
        pd.read_csv(directory / f"{name}.csv") for name in ("predictions", "truth")
    )
    tree = sevjax.load_hierarchy(directory / "hierarchy.json", report["labels"])
    marginals = predictions[[f"node:{node}" for node in tree.nodes]].to_numpy()
    decisions = sevjax.crm(marginals, tree, report["miss_cost"])
    cost = sevjax.severity(decisions, truth[report["labels"]].to_numpy(), tree, report["miss_cost"])
    return pd.Series(np.asarray(cost)).groupby(truth["patient"]).sum().to_numpy()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--out", default="results/tree_training.json")
    arguments, costs, results = parser.parse_args(), {}, {}
    for loss in LOSSES:
        run_directories = [arguments.directory / f"resnet18_{loss}_seed{seed}" for seed in SEEDS]
        reports = [
            json.loads((directory / "report.json").read_text()) for directory in run_directories
        ]
        costs[loss] = np.stack(list(map(compute_patient_severity, run_directories, reports)))
        results[loss] = {
            "validation_severity": np.mean(
                [report["validation"]["severity"] for report in reports]
            ),
            "validation_auroc": np.mean([report["validation"]["auroc"] for report in reports]),
            "severity": np.mean([report["rules"]["crm"]["severity"] for report in reports]),
            "auroc": np.mean([report["auroc"]["macro"] for report in reports]),
        }
    rng = np.random.default_rng(0)
    seeds, patients = (
        rng.multinomial(count, np.ones(count) / count, REPLICATES) for count in costs["bce"].shape
    )
    totals = {loss: ((seeds @ cost) * patients).sum(1) for loss, cost in costs.items()}
    for loss in LOSSES[1:]:
        results[loss]["change"] = float(costs[loss].sum() / costs["bce"].sum() - 1)
        interval = np.quantile(totals[loss] / totals["bce"] - 1, (0.025, 0.975))
        results[loss]["change_interval"] = interval.tolist()
    write_json(arguments.out, {"notice": reports[0]["data"]["notice"], "losses": results})
    print(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
