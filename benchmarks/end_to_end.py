"""The `speed.py` benchmarks that time a whole process, including its start-up."""

import functools
import itertools
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from sevjax_workloads import TRAIN_COMMAND, run_training, write_images, write_run
from timing import run_command

from sevjax.files.storage import read_json

SEVJAX_COMMAND = (sys.executable, "-m", "sevjax")
BASELINE_COMMIT, BASELINE_EPOCHS = "dc31c6a", 4
TARGET_ACCURACY, MNIST_BATCH, MNIST_RATE, MAX_EPOCHS = 0.984, 128, 8e-3, 5
PRECISIONS = "float32", "bfloat16"


def round_seconds(usage):
    return usage | {"seconds": round(usage["seconds"], 2)}


def summarize_seconds(usages):
    seconds = [round(usage["seconds"], 2) for usage in usages]
    return {"seconds": round(statistics.median(seconds), 2), "rounds": seconds}


def build_cache_environment(directory):
    """Returns the environment variables that confine all caches to `directory`."""
    return {"SEVJAX_CACHE": str(directory), "JAX_COMPILATION_CACHE_DIR": ""}


def time_first_step(directory, batch_size=8, tiny=False, rounds=1):
    """Times the start of training a pretrained DenseNet-121, until its first batch is logged."""
    model = ("model.name=lenet5",) if tiny else ("model.pretrained=True", "data.image_size=224")
    settings = (*model, f"train.batch_size={batch_size}", f"data.max_images={8 * batch_size}")
    flags = [f"--config.{setting}" for setting in settings]
    environment = os.environ | build_cache_environment(f"{directory}/first_step")

    def wait_for_first_step():
        workdir, start_time = tempfile.mkdtemp(dir=directory), time.perf_counter()
        command = [*TRAIN_COMMAND, "--config=configs/densenet.py", f"--workdir={workdir}", *flags]
        with subprocess.Popen(
            command, stderr=subprocess.PIPE, text=True, env=environment
        ) as process:
            output = ""
            while not re.search(rf"weights:.*\b{batch_size}/\d", output):
                if not (character := process.stderr.read(1)):
                    raise RuntimeError(f"Training exited before its first step:\n{output}")
                output += character
            process.kill()
            return round(time.perf_counter() - start_time, 1)

    cold, *cached = (wait_for_first_step() for _ in range(1 + rounds))
    return {
        "batch": batch_size,
        "cold_seconds": cold,
        "cached_seconds": statistics.median(cached),
        "cached_rounds": cached,
    }


def time_predict(directory):
    """Times `sevjax predict` with a mean-field DenseNet-121 at 224 px."""
    run_directory = Path(directory, "predict")
    write_run(run_directory, "densenet121", 224)

    def time_command(image_count, *flags):
        files = write_images(run_directory / f"{image_count}_images", image_count, 1024)
        output_flag = f"--out={run_directory}/answers.csv"
        cache_environment = build_cache_environment(run_directory / "cache")
        return round_seconds(
            run_command(
                *SEVJAX_COMMAND,
                "predict",
                run_directory,
                files,
                *flags,
                output_flag,
                **cache_environment,
            )
        )

    return {
        "1 image, cold": time_command(1),
        "1 image": time_command(1),
        "1 image, 500 plain samples": time_command(1, "--samples=500"),
        "30 images, cold": time_command(30),
        "300 images": time_command(300),
        "--help": {"seconds": round(run_command(*SEVJAX_COMMAND, "--help")["seconds"], 2)},
    }


def measure_memory(directory):
    """Measures both stages of the default Bayesian DenseNet-121, at batch size 64 and 224 px."""
    settings = {"model.name": "densenet121", "data.image_size": 224, "data.max_images": 192}
    steps = {"train.batch_size": 64, "train.epochs": 1, "train.learning_rate": 1e-4}
    return round_seconds(
        run_training(f"{directory}/memory", "configs/bnn_densenet.py", settings | steps)[0]
    )


def time_mnist(directory, data_directory, rounds):
    """Times each implementation's process for the fewest epochs that reach `TARGET_ACCURACY`.

    sevjax runs with cold and with warm caches, in a new run directory each time. The peer has no
    compilation or cache. Each ratio is against the faster of the peer's two precisions.
    """

    def time_sevjax(epochs, cache=None):
        settings = {
            "data.dir": data_directory,
            "train.epochs": epochs,
            "train.batch_size": MNIST_BATCH,
            "train.learning_rate": MNIST_RATE,
            "train.augmentation": 0,
        }
        cache_environment = build_cache_environment(cache or tempfile.mkdtemp(dir=directory))
        usage, report = run_training(
            f"{directory}/mnist", "configs/bnn_lenet_mnist.py", settings, **cache_environment
        )
        accuracy = report["rules"]["argmax"]["accuracy"]
        return {"seconds": usage["seconds"], "accuracy": accuracy, **report["timing"]}

    def time_peer(epochs, precision):
        script, start_time = Path(__file__).with_name("peer_mnist.py"), time.perf_counter()
        arguments = map(str, (data_directory, epochs, MNIST_BATCH, MNIST_RATE, precision))
        accuracy = float(subprocess.check_output([sys.executable, script, *arguments]).split()[-1])
        return {"seconds": time.perf_counter() - start_time, "accuracy": accuracy}

    peers = {
        f"bayesian-torch, {precision}": functools.partial(time_peer, precision=precision)
        for precision in PRECISIONS
    }
    sevjax_variants = {
        "cached": functools.partial(time_sevjax, cache=f"{directory}/mnist_cache"),
        "cold": time_sevjax,
    }
    implementations = {
        f"sevjax, {state}": time_run for state, time_run in sevjax_variants.items()
    } | peers
    # The search also fills the warm cache, and loads each library into the page cache.
    epochs = {
        name: next(
            count
            for count in range(1, MAX_EPOCHS + 1)
            if time_run(count)["accuracy"] >= TARGET_ACCURACY
        )
        for name, time_run in implementations.items()
    }
    timings = {name: [] for name in implementations}
    for _, name in itertools.product(range(rounds), implementations):
        timings[name].append(implementations[name](epochs[name]))
    results = {
        name: runs[-1] | {"epochs": epochs[name]} | summarize_seconds(runs)
        for name, runs in timings.items()
    }
    best = min(results[name]["seconds"] for name in peers)
    return results | {
        f"ratio, {state}": round(best / results[f"sevjax, {state}"]["seconds"], 2)
        for state in sevjax_variants
    }


def time_whole_run(directory, data_directory, size=112):
    """Times `configs/bnn_densenet.py` with cold caches against version 0.1, at equal epochs."""
    baseline_directory = Path(directory, "release")
    baseline_directory.mkdir()
    archive = subprocess.check_output(["git", "archive", BASELINE_COMMIT, "sevjax", "configs"])
    subprocess.run(["tar", "-x", "-C", baseline_directory], input=archive, check=True)
    settings = {
        "data.dir": data_directory,
        "data.image_size": size,
        "train.epochs": BASELINE_EPOCHS,
    }
    flags = [f"--config.{key}={value}" for key, value in settings.items()]
    results = {"size": size, "epochs": BASELINE_EPOCHS}
    for name, root in {"sevjax": Path.cwd(), BASELINE_COMMIT: baseline_directory}.items():
        workdir, cache = (tempfile.mkdtemp(dir=directory) for _ in range(2))
        command = [
            *TRAIN_COMMAND,
            "--config=configs/bnn_densenet.py",
            f"--workdir={workdir}",
            *flags,
        ]
        usage = run_command(
            "env", "-C", root, *command, PYTHONPATH=str(root), **build_cache_environment(cache)
        )
        report = read_json(Path(workdir, "report.json"))
        results[name] = (
            round_seconds(usage) | report["timing"] | {"auroc": report["auroc"]["macro"]}
        )
    return results | {
        "ratio": round(results[BASELINE_COMMIT]["seconds"] / results["sevjax"]["seconds"], 2)
    }
