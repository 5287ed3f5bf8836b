"""Selects each architecture's recipe on validation data, then tests the selected recipes.

    python benchmarks/fine_tuning.py NIH_DIR KERMANY_DIR --at-once 16

Trains 65 runs concurrently on one GPU, and rewrites results/fine_tuning.json after each. Repeating
the command resumes. A variant replaces an architecture's starting recipe only if it lowers the
validation NLL by `MARGIN`. Rejected variants get no test scores.
"""

import argparse
import functools
import itertools
import os
import queue
import shutil
import subprocess
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd

from sevjax.config.recipes import PLAIN_RECIPE
from sevjax.experiment.run_directory import RunDirectory
from sevjax.files.storage import read_json, write_json

ROOT = Path(__file__).parents[1]
SEEDS = (0, 1)
# In nats per image; the NLL is about 4. Smaller gains on a few hundred images are mostly noise.
MARGIN = 0.02
COMMON_SETTINGS = {"data.image_size": 112, "train.epochs": 10, "evaluation.unfamiliar_images": 0}
KERMANY_SETTINGS = {
    "data.name": "folders",
    "data.patient_pattern": r"(train|test)/.*/(person\d+_[a-z]+|.*IM-\d+)",
}
STARTING_RECIPE = PLAIN_RECIPE | {
    "model.input_scaling": "own",
    "train.head_learning_rate": 1e-3,
    "train.warm_up": 0.1,
    "train.weight_decay": 0.05,
    "train.clip_norm": 1.0,
    "train.ema_span": 0.25,
    "train.crop": 0.25,
    "train.brightness": 0.2,
    "train.contrast": 0.25,
}
DEEP_NETWORK_SETTINGS = {"train.layer_decay": 0.85, "train.stochastic_depth": 0.1}
BAYESIAN_HEAD = {"train.scope": "head", "inference.method": "mean_field", "inference.scope": "head"}
NO_COLOR_JITTER = {"train.brightness": 0.0, "train.contrast": 0.0}
LOG_SUM_EXP = {"model.pooling": "log_sum_exp"}


def build_rate_settings(learning_rate):
    return {
        "train.learning_rate": learning_rate,
        "train.head_learning_rate": max(learning_rate, 1e-3),
    }


def build_rate_variants(*learning_rates):
    return {
        f"rate_{learning_rate:g}": build_rate_settings(learning_rate)
        for learning_rate in learning_rates
    }


# Each search's starting settings, and the overrides that are tried one at a time.
SEARCHES = {
    "densenet121": (
        build_rate_settings(5e-4),
        build_rate_variants(1e-3)
        | {
            "plain_recipe": PLAIN_RECIPE,
            "log_sum_exp": LOG_SUM_EXP,
            "more_augmentation": {"train.augmentation": 1.5},
            "no_average": {"train.ema_span": 0.0},
            "no_clipping": {"train.clip_norm": 0.0},
            "no_crop": {"train.crop": 0.0},
            "no_relighting": NO_COLOR_JITTER,
        },
    ),
    "convnext_tiny": (
        build_rate_settings(3e-4) | DEEP_NETWORK_SETTINGS,
        build_rate_variants(7e-4)
        | {
            "no_layer_decay": {"train.layer_decay": 1.0},
            "no_stochastic_depth": {"train.stochastic_depth": 0.0},
            "log_sum_exp": LOG_SUM_EXP,
        },
    ),
    "dinov2_small": (
        build_rate_settings(4e-5) | DEEP_NETWORK_SETTINGS,
        build_rate_variants(1.5e-5, 1e-4),
    ),
    "vit_small": (build_rate_settings(2e-4) | DEEP_NETWORK_SETTINGS, build_rate_variants(6e-4)),
    "frozen_dinov2": (
        {"model.name": "dinov2_small"} | build_rate_settings(1e-3) | BAYESIAN_HEAD,
        build_rate_variants(5e-3),
    ),
    "efficientnet_b4": (build_rate_settings(1e-3), build_rate_variants(3e-3)),
    "wide_resnet50": (build_rate_settings(2e-4), build_rate_variants(6e-4)),
    "resnet18": (build_rate_settings(1e-3), build_rate_variants(3e-3)),
    "resnet50": (build_rate_settings(1e-3), build_rate_variants(3e-3)),
    "mobilenet_v2": (build_rate_settings(1e-3), build_rate_variants(3e-3)),
}
# A second round, added after the first round's ensemble had been tested.
for name in ("convnext_tiny", "dinov2_small", "vit_small", "resnet50"):
    SEARCHES[name][1]["no_relighting"] = NO_COLOR_JITTER
SEARCHES["convnext_tiny"][1]["no_relighting_6_epochs"] = NO_COLOR_JITTER | {"train.epochs": 6}
FIRST_ENSEMBLE = ("densenet121-no_relighting", "convnext_tiny-start", "vit_small-start")
ENSEMBLE_MEMBERS = ("densenet121", "convnext_tiny", "dinov2_small", "vit_small", "resnet50")
TWO_SEED_SEARCHES = (*ENSEMBLE_MEMBERS, "frozen_dinov2")


class RunScheduler:
    """Trains each named run once, in a subprocess. Runs with a lower `priority` start first."""

    def __init__(self, arguments):
        self.arguments, self.queue = arguments, queue.PriorityQueue()
        self.lock, self.counter = threading.RLock(), itertools.count()
        self.futures, self.settings, self.selected, self.tested = {}, {}, {}, set()
        self.compute_validation_nll = functools.cache(self._compute_validation_nll)
        for _ in range(arguments.at_once):
            threading.Thread(target=self._process_queue, daemon=True).start()

    def submit(self, name, settings, priority=0, is_tested=False):
        with self.lock:
            if name not in self.futures:
                self.futures[name], self.settings[name] = Future(), COMMON_SETTINGS | settings
                self.queue.put((priority, next(self.counter), name))
            if is_tested:
                self.tested.add(name)
        return name

    def get_run_directory(self, name):
        return self.arguments.workdir / name

    def wait_for_run(self, name):
        """Blocks until the run ends, and returns whether it succeeded."""
        return self.futures[name].result()

    def _process_queue(self):
        while True:
            *_, name = self.queue.get()
            self.futures[name].set_result(self._train_run(name))
            self.write_results()

    def _train_run(self, name):
        settings, run_directory = dict(self.settings[name]), self.get_run_directory(name)
        if RunDirectory(run_directory).is_finished:
            return True
        is_kermany = settings.get("data.name") == "folders"
        settings["data.dir"] = self.arguments.kermany if is_kermany else self.arguments.nih
        for key in settings.keys() & {"train.start_from", "inference.member_runs"}:
            settings[key] = ",".join(
                str(self.get_run_directory(source_name)) for source_name in settings[key].split(",")
            )
        command = [sys.executable, "-m", "sevjax.main", "--config=configs/densenet.py"]
        command += [f"--workdir={run_directory}"]
        command += [f"--config.{key}={value}" for key, value in settings.items()]
        with run_directory.with_name(f"{name}.log").open("w") as log:
            exit_status = subprocess.run(command, stdout=log, stderr=log).returncode
        if not exit_status:
            shutil.rmtree(RunDirectory(run_directory).checkpoint_directory, ignore_errors=True)
        print(name, "failed" if exit_status else "finished", flush=True)
        return not exit_status

    def _compute_validation_nll(self, *names):
        """Returns the NLL of the runs' mean validation probabilities, summed over labels."""
        runs = [RunDirectory(self.get_run_directory(name)) for name in names]
        labels = read_json(runs[0].report_file)["labels"]
        truth = pd.read_csv(runs[0].get_table_files("validation")[1])[labels]
        tables = [pd.read_csv(run.get_table_files("validation")[0])[labels] for run in runs]
        mean = np.mean(tables, 0).clip(1e-7, 1 - 1e-7)
        return float(-np.log(np.where(truth == 1, mean, 1 - mean)).sum(1).mean())

    def write_results(self):
        with self.lock:
            succeeded = {
                name: future.result()
                for name, future in sorted(self.futures.items())
                if future.done()
            }
            reports = {
                name: read_json(RunDirectory(self.get_run_directory(name)).report_file)
                for name in succeeded
                if succeeded[name]
            }
            result = {
                "credit": "NIH Clinical Center, ChestX-ray14; Kermany, Zhang and Goldbaum (2018)",
                "note": self.arguments.note,
                "environment": next((report["environment"] for report in reports.values()), None),
                "margin": MARGIN,
                "common_settings": COMMON_SETTINGS | STARTING_RECIPE,
                "chosen": self.selected,
                "runs": {name: self._build_row(name, report) for name, report in reports.items()},
                "failed": sorted(succeeded.keys() - reports.keys()),
                "unfinished": sorted(self.futures.keys() - succeeded.keys()),
            }
            write_json(self.arguments.out, result)

    def _build_row(self, name, report):
        settings, defaults = self.settings[name], COMMON_SETTINGS | STARTING_RECIPE
        nll = {} if "data.name" in settings else {"nll": self.compute_validation_nll(name)}
        row = {
            "settings": {
                key: value for key, value in settings.items() if defaults.get(key) != value
            },
            "validation": report["validation"] | nll,
            "kept_epochs": [entry["epoch"] for entry in report["kept_epochs"]],
        }
        return row | {"test": get_test_scores(report)} if name in self.tested else row


def get_test_scores(report):
    rule, intervals = report["default_rule"], report["intervals"]
    localization = report.get("localisation")
    scores = {
        "auroc": report["auroc"]["macro"],
        "auroc_interval": intervals["auroc"]["macro"],
        "severity": report["rules"][rule]["severity"],
        "severity_interval": intervals["rules"][rule]["severity"],
        "accuracy": report["rules"][rule].get("accuracy"),
        "nll": report["calibration"]["nll"],
        "ece": report["calibration"]["ece"],
        "hit_rates": localization
        and {method: localization[method]["hit_rate"] for method in ("peak", "centre")},
    }
    return {key: value for key, value in scores.items() if value is not None}


def start_search(scheduler, name, priority):
    base_settings, overrides = SEARCHES[name]
    base_settings = STARTING_RECIPE | {"model.name": name} | base_settings
    variants = {
        f"{name}-{key}": base_settings | override
        for key, override in ({"start": {}} | overrides).items()
    }
    for key, settings in variants.items():
        scheduler.submit(
            f"{key}-seed0", settings | {"seed": 0}, priority, key.endswith("plain_recipe")
        )
    if name in ENSEMBLE_MEMBERS:
        # Measures the variation of validation scores between seeds.
        scheduler.submit(f"{name}-start-seed1", base_settings | {"seed": 1}, priority)
    return variants


def select_variant(scheduler, name, variants):
    """Schedules the best variant for each seed, and returns those runs' names."""
    losses = {
        key: scheduler.compute_validation_nll(f"{key}-seed0") - MARGIN * key.endswith("-start")
        for key in variants
        if scheduler.wait_for_run(f"{key}-seed0")
    }
    best = min(losses, key=losses.get)
    with scheduler.lock:
        scheduler.selected[name] = best
    seeds = SEEDS if name in TWO_SEED_SEARCHES else SEEDS[:1]
    return [
        scheduler.submit(f"{best}-seed{seed}", variants[best] | {"seed": seed}, is_tested=True)
        for seed in seeds
    ]


def schedule_densenet_runs(scheduler, selected):
    """Schedules the DenseNet's Bayesian variant, its transfer to Kermany, and its 224 px runs."""
    names = selected.result()
    large_image_settings = scheduler.settings[names[0]] | {
        "data.image_size": 224,
        "evaluation.localise": True,
    }
    for pooling in ("average", "log_sum_exp"):
        scheduler.submit(
            f"densenet121_224-{pooling}", large_image_settings | {"model.pooling": pooling}, 5, True
        )
    for seed, name in zip(SEEDS, names, strict=True):
        settings, warm_start = scheduler.settings[name], {"train.start_from": name}
        scheduler.submit(f"kermany-from_imagenet-seed{seed}", settings | KERMANY_SETTINGS, 3, True)
        if scheduler.wait_for_run(name):
            without_training = settings | warm_start | {"train.epochs": 0}
            bayesian = without_training | {"inference.method": "mean_field"}
            scheduler.submit(f"bnn_densenet121-seed{seed}", bayesian, 0, True)
            scheduler.submit(
                f"kermany-from_nih-seed{seed}", settings | KERMANY_SETTINGS | warm_start, 3, True
            )
            scheduler.submit(
                f"kermany-nih_as_it_stands-seed{seed}", without_training | KERMANY_SETTINGS, 4, True
            )
    two_sizes = ["densenet121_224-average", "convnext_tiny-start-seed0"]
    if all(map(scheduler.wait_for_run, two_sizes)):
        settings = {"inference.method": "ensemble", "inference.member_runs": ",".join(two_sizes)}
        scheduler.submit("ensemble_of_two_sizes", settings | {"data.image_size": 224}, 0, True)


def schedule_frozen_dinov2_runs(scheduler, selected):
    for seed, name in zip(SEEDS, selected.result(), strict=True):
        scheduler.submit(
            f"kermany-frozen_dinov2-seed{seed}",
            scheduler.settings[name] | KERMANY_SETTINGS,
            4,
            True,
        )


def schedule_ensembles(scheduler, selected):
    """Schedules the first ensemble, the one of all members, and the best by validation NLL."""
    candidates = {name: selected[name].result() for name in ENSEMBLE_MEMBERS}
    densenet = scheduler.settings[candidates["densenet121"][0]]
    candidates["second_densenet121"] = [
        scheduler.submit(
            f"{scheduler.selected['densenet121']}-seed{seed + 2}", densenet | {"seed": seed + 2}
        )
        for seed in SEEDS
    ]
    available = [name for name in candidates if all(map(scheduler.wait_for_run, candidates[name]))]

    def get_member_names(group, seed):
        return [candidates[name][seed] for name in group]

    groups = [
        group
        for size in range(2, len(available) + 1)
        for group in itertools.combinations(available, size)
    ]
    best = min(
        groups,
        key=lambda group: sum(
            scheduler.compute_validation_nll(*get_member_names(group, seed)) for seed in SEEDS
        ),
    )
    with scheduler.lock:
        scheduler.selected["ensemble_chosen"] = list(best)
    for seed in SEEDS:
        for name, member_names in {
            "ensemble": [f"{member}-seed{seed}" for member in FIRST_ENSEMBLE],
            "ensemble_chosen": get_member_names(best, seed),
            "ensemble_of_all": get_member_names(available, seed),
        }.items():
            if all(map(scheduler.wait_for_run, member_names)):
                settings = {
                    "inference.method": "ensemble",
                    "inference.member_runs": ",".join(member_names),
                }
                scheduler.submit(f"{name}-seed{seed}", settings | {"seed": seed}, 0, True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("nih", type=Path)
    parser.add_argument("kermany", type=Path)
    parser.add_argument("--at-once", type=int, default=1, help="concurrent runs, one core each")
    parser.add_argument("--workdir", type=Path, default=Path("runs/fine_tuning"))
    parser.add_argument("--out", type=Path, default=ROOT / "results/fine_tuning.json")
    parser.add_argument("--note", default="", help="a note to store with the results")
    arguments = parser.parse_args()
    arguments.workdir.mkdir(parents=True, exist_ok=True)
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    scheduler = RunScheduler(arguments)
    variants = {
        name: start_search(scheduler, name, min(priority, 4))
        for priority, name in enumerate(SEARCHES)
    }
    with ThreadPoolExecutor(len(SEARCHES) + 3) as threads:
        selected = {
            name: threads.submit(select_variant, scheduler, name, variants[name])
            for name in SEARCHES
        }
        follow_ups = [
            threads.submit(schedule_densenet_runs, scheduler, selected["densenet121"]),
            threads.submit(schedule_frozen_dinov2_runs, scheduler, selected["frozen_dinov2"]),
            threads.submit(schedule_ensembles, scheduler, selected),
        ]
    succeeded = list(map(scheduler.wait_for_run, list(scheduler.futures)))
    scheduler.write_results()
    for future in [*selected.values(), *follow_ups]:
        future.result()
    return 0 if all(succeeded) else 1


if __name__ == "__main__":
    sys.exit(main())
