"""Kills a training run at random times and checks that its outputs match an uninterrupted run's.

    python benchmarks/soak.py --config.data.dir=CHESTXRAY14 [--kills 30] [--config.KEY=VALUE ...]

Cache builds and checkpoint writes are too short for uniformly timed kills to hit often. Each run
therefore gets one SIGKILL per stage, at a time drawn uniformly within that stage, and the command
is repeated until it finishes. Every run starts with an empty image cache.
"""

import argparse
import collections
import contextlib
import json
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from sevjax.data.images.cache import NOT_DECODED
from sevjax.files.storage import write_json

SMALL_RUN_FLAGS = (
    "--config=configs/bnn_densenet.py",
    "--config.data.image_size=32",
    "--config.data.max_images=1200",
    "--config.model.name=densenet_small",
    "--config.model.pretrained=False",
    "--config.train.epochs=3",
    "--config.train.checkpoint_minutes=0.005",
    "--config.inference.samples=4",
    "--config.evaluation.unfamiliar_images=64",
)
OUTPUT_FILES = ("predictions.csv", "validation_predictions.csv", "model.safetensors", "model.json")


def detect_stage(directory, launch_time):
    """Infers the current stage from the log and the files modified since `launch_time`."""

    def find_modified_files(pattern):
        with contextlib.suppress(FileNotFoundError):  # Renamed between glob() and stat().
            return [file for file in directory.glob(pattern) if file.stat().st_mtime > launch_time]
        return []

    for pixel_file in find_modified_files("cache/images/*/pixels"):
        if NOT_DECODED in np.fromfile(pixel_file.with_name("stamps"), np.int64):
            return "image cache"
    if find_modified_files("run/checkpoints/*/*tmp*"):
        return "checkpoint"
    if find_modified_files("run/*.csv"):
        return "results"
    progress_bars = re.findall(
        r"(\w+): +(\d+)%\|", (directory / "log.txt").read_text(errors="replace")
    )
    if not progress_bars or progress_bars[-1][0] == "Decoding":
        return "start-up"
    # A short evaluation has no progress bar.
    is_training = progress_bars[-1][0] in ("weights", "variances") and progress_bars[-1] != (
        "variances",
        "100",
    )
    return progress_bars[-1][0] if is_training else "evaluation"


def launch_once(flags, directory, kill_times, stage_seconds):
    """Runs the command once. Returns the stage in which it was killed, or None if it finished.

    Adds the seconds spent in each stage to `stage_seconds`. When a total exceeds that stage's entry
    in `kill_times`, the process is killed and the entry is removed.
    """
    command = [sys.executable, "-m", "sevjax.main", *flags, f"--workdir={directory / 'run'}"]
    environment = os.environ | {"SEVJAX_CACHE": str(directory / "cache")}
    launch_time = last_poll_time = time.time()
    with (
        (directory / "log.txt").open("w") as log,
        subprocess.Popen(command, env=environment, stdout=log, stderr=log) as process,
    ):
        while process.poll() is None and not (directory / "run" / "report.json").exists():
            now, current_stage = time.time(), detect_stage(directory, launch_time)
            stage_seconds[current_stage] += now - last_poll_time
            last_poll_time = now
            if stage_seconds[current_stage] > kill_times.get(current_stage, np.inf):
                del kill_times[current_stage]
                process.kill()
                break
            time.sleep(0.01)
    if process.returncode == -signal.SIGKILL:
        return detect_stage(directory, launch_time)
    if process.returncode:
        raise RuntimeError(f"The run failed:\n{(directory / 'log.txt').read_text()[-3000:]}")
    return None


def run_to_completion(flags, directory, kill_times, max_kills=np.inf):
    """Repeats the command until it finishes. Returns the kills and the seconds per stage."""
    directory.mkdir()
    kills, stage_seconds = [], collections.Counter()
    while killed_stage := launch_once(
        flags, directory, kill_times if len(kills) < max_kills else {}, stage_seconds
    ):
        checkpoint_paths = sorted(directory.glob("run/checkpoints/*/*"))
        checkpoints = [f"{step.parent.name}/{step.name}" for step in checkpoint_paths]
        kills.append({"stage": killed_stage, "checkpoints": checkpoints})
        print(
            f"{directory.name}: killed in {killed_stage}, leaving {checkpoints or 'no checkpoint'}"
        )
    return kills, stage_seconds


def read_outputs(run_directory):
    history = json.loads((run_directory / "report.json").read_text())["history"]
    return {name: (run_directory / name).read_bytes() for name in OUTPUT_FILES} | {
        "history": history
    }


def run_soak_test(flags, kill_count, rng, root):
    run_to_completion(flags, root / "never_killed", {})
    # The first run includes compilation, so the stage durations come from a second run.
    durations = run_to_completion(flags, root / "timed", {})[1]
    expected, runs = read_outputs(root / "never_killed" / "run"), []
    while (remaining_kills := kill_count - sum(len(run["kills"]) for run in runs)) > 0:
        kill_times = {name: rng.uniform(0, duration) for name, duration in durations.items()}
        # Every launch has a start-up stage. A longer delay lets this kill hit a resumed launch.
        kill_times["start-up"] *= len(kill_times)
        directory = root / f"run_{len(runs) + 1}"
        run_kills = run_to_completion(flags, directory, kill_times, remaining_kills)[0]
        runs.append({"identical": read_outputs(directory / "run") == expected, "kills": run_kills})
    stages = collections.Counter(kill["stage"] for run in runs for kill in run["kills"])
    report = json.loads((root / "never_killed" / "run" / "report.json").read_text())
    return {
        "kills": stages.total(),
        "kills_by_stage": stages,
        "identical": all(run["identical"] for run in runs),
        "compared": list(expected),
        "flags": [flag for flag in flags if "data.dir" not in flag],
        "images": report["data"]["sizes"],
        "environment": report["environment"],
        "runs": runs,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("results/soak.json"))
    arguments, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as root:
        os.environ["JAX_COMPILATION_CACHE_DIR"] = f"{root}/compiled"
        os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.2"
        rng = random.Random(arguments.seed)
        result = run_soak_test([*SMALL_RUN_FLAGS, *flags], arguments.kills, rng, Path(root))
    write_json(arguments.out, result)
    verdict = "identical" if result["identical"] else "DIFFERENT"
    print(f"{result['kills']} kills, {dict(result['kills_by_stage'])}: the outputs are {verdict}.")
    sys.exit(not result["identical"])


if __name__ == "__main__":
    main()
