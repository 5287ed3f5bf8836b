"""Compares the accuracy and speed of CPU training in bfloat16 and float32.

    python benchmarks/precision.py NIH_DIR KERMANY_DIR

Each pair of runs differs only in `train.precision`. It takes 16 minutes on two cores with bfloat16
instructions, and rewrites results/precision.json after each pair. Repeating the command resumes.
"""

import argparse
from pathlib import Path

from fine_tuning import KERMANY_SETTINGS
from sevjax_workloads import TRAIN_COMMAND
from timing import describe_machine, run_command

import sevjax
from sevjax.experiment.run_directory import RunDirectory
from sevjax.files.storage import read_json, write_json
from sevjax.runtime.environment import get_current_commit

CREDIT = "NIH Clinical Center, ChestX-ray14; Kermany, Zhang and Goldbaum (2018)"
COMMON_SETTINGS = {"data.image_size": 112, "train.epochs": 4, "evaluation.unfamiliar_images": 0}


def run_training(run_directory, data_directory, settings):
    flags = [
        f"--config.{key}={value}"
        for key, value in (settings | {"data.dir": data_directory}).items()
    ]
    run_command(
        *TRAIN_COMMAND, "--config=configs/bnn_densenet.py", f"--workdir={run_directory}", *flags
    )
    report = read_json(RunDirectory(run_directory).report_file)
    return {
        "validation": report["kept_epochs"],
        "test_auroc": report["auroc"]["macro"],
        "test_severity": report["rules"][report["default_rule"]]["severity"],
        "images_per_second": report["timing"]["train_images_per_second"],
    }


def measure_pair(directory, data_directory, settings):
    run_directories = {precision: directory / precision for precision in ("float32", "bfloat16")}
    runs = {
        precision: run_training(
            run_directory, data_directory, settings | {"train.precision": precision}
        )
        for precision, run_directory in run_directories.items()
    }
    [paired] = sevjax.compare(run_directories)["pairs"]
    return {"settings": settings, **runs, "paired_auroc": paired["auroc"]["macro"]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nih")
    parser.add_argument("kermany")
    parser.add_argument("--workdir", type=Path, default=Path("runs/precision"))
    parser.add_argument("--out", type=Path, default=Path("results/precision.json"))
    arguments = parser.parse_args()
    transformer = {"model.name": "vit_small", "train.epochs": 2}
    pairs = {
        "densenet121_nih": (arguments.nih, COMMON_SETTINGS),
        "vit_small_kermany": (arguments.kermany, COMMON_SETTINGS | KERMANY_SETTINGS | transformer),
    }
    results = {"credit": CREDIT, "commit": get_current_commit(), "machine": describe_machine("jax")}
    for name, (data_directory, settings) in pairs.items():
        results[name] = measure_pair(arguments.workdir / name, data_directory, settings)
        write_json(arguments.out, results)


if __name__ == "__main__":
    main()
