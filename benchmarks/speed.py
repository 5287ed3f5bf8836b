"""Compares speed with PyTorch, bayesian-torch and scikit-learn.

    python benchmarks/speed.py --mnist DIR --nih DIR    # 90 minutes on two cores
    python benchmarks/speed.py --gpu                    # ten minutes on an H100

Implementations alternate rounds, on grayscale images of one shape and with random weights. Rates
exclude compilation. Only sevjax's rates include loading, augmentation and decoding.
Requires the `peers` extra, Linux and an idle machine.
"""

import argparse
import concurrent.futures
import functools
import hashlib
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import end_to_end
from scoring import time_bootstrap
from sevjax_workloads import TwoStageWorker
from timing import describe_machine
from worker import Worker

import sevjax
from sevjax.config.recipes import has_bfloat16_instructions
from sevjax.files.storage import read_json, write_json
from sevjax.runtime.environment import get_current_commit

SEVJAX_SCRIPT = Path(__file__).with_name("sevjax_workloads.py")
PEER_SCRIPT = Path(__file__).with_name("peer_workloads.py")
OTHER_MODELS = (
    *("resnet18", "resnet50", "wide_resnet50"),
    *("mobilenet_v2", "shufflenet_v2", "efficientnet_b4"),
)
# These are also measured in float32.
MATMUL_BOUND_MODELS = ("convnext_tiny", "vit_small")
MEAN_FIELD = {"inference.method": "mean_field"}
SEVJAX_VARIANTS = {
    "sevjax": {},
    "sevjax, joint": MEAN_FIELD | {"inference.fit": "joint"},
    "sevjax, variances": MEAN_FIELD | {"train.epochs": 1, "inference.variance_epochs": 100},
    # The epoch count sets the GPU autotuning level. Only the first epochs are run.
    "sevjax, short run": {},
    "sevjax, long run": {"train.epochs": 10_000},
}
REPARAMETERIZED = {"estimator": "Reparameterization"}
PEER_VARIANTS = {
    "PyTorch": {},
    "torch.compile": {"compiled": True},
    "bayesian-torch, reparameterisation": REPARAMETERIZED,
    "bayesian-torch, reparameterisation, compiled": REPARAMETERIZED | {"compiled": True},
    "bayesian-torch, Flipout": {"estimator": "Flipout"},
}
DETERMINISTIC = ("sevjax", "PyTorch", "torch.compile")
BAYESIAN = (
    "sevjax, two stages",
    "sevjax, joint",
    *(name for name in PEER_VARIANTS if name not in DETERMINISTIC),
)
# On a GPU: the images per training round, and the batch size for timing the first step.
ROUND_IMAGES, FIRST_BATCH_SIZE = 2560, 32
PACKAGES = ("sevjax", "jax", "flax", "torch", "timm", "bayesian-torch", "scikit-learn")


class BenchmarkFactory:
    """Builds each benchmark's settings and workers."""

    def __init__(self, directory, arguments):
        self.directory, self.gpu, self.tiny = directory, arguments.gpu, arguments.tiny
        self.eager = arguments.eager
        self.device = "cuda" if self.gpu and not self.tiny else "cpu"

    def build_training(self, names, batch, steps, model="densenet121", size=224, precision="auto"):
        shape = {"model": model, "size": size, "batch": batch, "steps": steps}
        if self.tiny:
            shape |= {"model": "resnet18", "size": 32, "batch": 4, "steps": 4}

        def build_worker(name):
            if name == "sevjax, two stages":
                return TwoStageWorker(build_worker("sevjax"), build_worker("sevjax, variances"))
            if name in SEVJAX_VARIANTS:
                run_directory = tempfile.mkdtemp(dir=self.directory)
                settings = SEVJAX_VARIANTS[name] | {"train.precision": precision}
                return Worker(
                    SEVJAX_SCRIPT,
                    "prepare_training",
                    run_directory=run_directory,
                    settings=settings,
                    **shape,
                )
            settings = shape | PEER_VARIANTS[name] | {"precision": precision}
            return Worker(PEER_SCRIPT, "prepare_training", **settings, device=self.device)

        names = [name for name in names if not (self.eager and "compile" in name)]
        return shape, {name: build_worker(name) for name in names}

    def build_sampling(self, images, plain_images, peer_batch):
        """Nested Monte Carlo is more accurate than the peer's 50 samples (results/shift.json)."""
        shape, samples = {"model": "densenet121", "size": 224}, 50
        if self.tiny:
            shape, samples = {"model": "resnet18", "size": 32}, 4
            images = plain_images = peer_batch = 4
        variants = {
            "sevjax, nested": {"images": images, "is_bayesian": True, "samples": None},
            "sevjax, deterministic": {"images": images, "is_bayesian": False, "samples": None},
            "sevjax, plain": {"images": plain_images, "is_bayesian": True, "samples": samples},
        }
        workers = {
            name: Worker(
                SEVJAX_SCRIPT,
                "prepare_sampling",
                run_directory=tempfile.mkdtemp(dir=self.directory),
                **shape | variant,
            )
            for name, variant in variants.items()
        }
        shape |= {"samples": samples}
        peer = shape | {"batch": peer_batch, "device": self.device}
        workers["bayesian-torch"] = Worker(PEER_SCRIPT, "prepare_sampling", **peer)
        if not (self.eager or self.gpu):
            compiled = Worker(PEER_SCRIPT, "prepare_sampling", **peer, compiled=True)
            workers["bayesian-torch, compiled"] = compiled
        sizes = {"images": images, "plain_images": plain_images, "peer_batch": peer_batch}
        return shape | sizes, workers

    def build_benchmarks(self):
        if self.gpu:
            names = ("sevjax, short run", "sevjax, long run", DETERMINISTIC[1 if self.eager else 2])
            return {
                f"training at batch {batch}": self.build_training(
                    names, batch, ROUND_IMAGES // batch
                )
                for batch in (32, 128)
            } | {"sampling": self.build_sampling(2048, 512, 512)}
        return {
            "training": self.build_training(DETERMINISTIC, 8, 6),
            "Bayesian training": self.build_training(BAYESIAN, 8, 4),
            # PyTorch's DenseNet is faster in eager mode, and takes minutes to compile.
            "training at batch 32": self.build_training(DETERMINISTIC[:2], 32, 2),
            "training at 150 px": self.build_training(DETERMINISTIC[:2], 13, 6, size=150),
            "sampling": self.build_sampling(128, 8, 16),
            **{
                model: self.build_training(DETERMINISTIC, 8, 4, model)
                for model in (*MATMUL_BOUND_MODELS, *OTHER_MODELS)
            },
            **{
                f"{model} in float32": self.build_training(
                    DETERMINISTIC, 8, 2, model, precision="float32"
                )
                for model in MATMUL_BOUND_MODELS
            },
        }


def summarize_rounds(measurements, warm_ups):
    """Returns each worker's median and per-round images per second."""
    results = {}
    for name in warm_ups:
        responses = [one_round[name] for one_round in measurements]
        values = [response["value"] for response in responses]
        results[name] = {
            "images_per_second": round(statistics.median(values), 3),
            "rounds": [round(value, 3) for value in values],
            "compile_seconds": round(warm_ups[name]["warm_up_seconds"], 1),
            "peak_memory_mb": max(response["peak_memory_mb"] for response in responses),
        }
        if "precision" in warm_ups[name]:
            results[name]["precision"] = warm_ups[name]["precision"]
    rates = {name: entry["images_per_second"] for name, entry in results.items()}
    peers = [rate for name, rate in rates.items() if not name.startswith("sevjax")]
    for name in rates:
        if peers and name.startswith("sevjax"):
            results[name]["over_best_peer"] = round(rates[name] / max(peers), 2)
    return results


def measure_second_round(worker):
    """Measures after an untimed round, because a VM reclaims an idle process's memory."""
    worker.measure_round()
    return worker.measure_round()


def run_sequentially(benchmarks, rounds):
    """Yields each benchmark's result. They run one at a time, to fit in memory."""
    for name, (shape, workers) in benchmarks.items():
        warm_ups = {key: worker.warm_up() for key, worker in workers.items()}
        measure_round = measure_second_round if "steps" in shape else Worker.measure_round
        measurements = []
        for _ in range(rounds):
            measurements.append({key: measure_round(worker) for key, worker in workers.items()})
        yield name, shape | {"contenders": summarize_rounds(measurements, warm_ups)}
        for worker in workers.values():
            worker.close()


def run_concurrently(benchmarks, rounds, time_first_step, timeout):
    """Yields updated results after each round. Workers compile concurrently, to save GPU time.

    The peers compile while `time_first_step` runs, and sevjax afterwards. A worker that fails or is
    not ready within `timeout` seconds is listed as missing.
    """
    deadline = time.monotonic() + timeout
    worker_names = {
        worker: key for _, workers in benchmarks.values() for key, worker in workers.items()
    }
    sevjax_workers = [worker for worker, key in worker_names.items() if key.startswith("sevjax")]
    threads = concurrent.futures.ThreadPoolExecutor(len(worker_names))
    futures = {
        worker: threads.submit(worker.warm_up)
        for worker in worker_names
        if worker not in sevjax_workers
    }
    try:
        yield "first step", time_first_step()
        futures |= {worker: threads.submit(worker.warm_up) for worker in sevjax_workers}
        done, _ = concurrent.futures.wait(futures.values(), deadline - time.monotonic())
        ready = {
            worker: future.result()
            for worker, future in futures.items()
            if future in done and not future.exception()
        }
        for worker in futures.keys() - ready.keys():
            worker.close()
        print("Compiled.", file=sys.stderr)
        measurements = {name: [] for name in benchmarks}
        for _, (name, (shape, workers)) in itertools.product(range(rounds), benchmarks.items()):
            warm_ups = {key: ready[worker] for key, worker in workers.items() if worker in ready}
            measurements[name].append({key: workers[key].measure_round() for key in warm_ups})
            missing = sorted(workers.keys() - warm_ups.keys())
            summary = summarize_rounds(measurements[name], warm_ups)
            yield name, shape | {"contenders": summary, "missing": missing}
    finally:
        for worker in futures:
            worker.close()


def hash_source():
    """Returns a digest of the package's source files, by which --resume matches entries."""
    files = sorted(Path(sevjax.__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:16]


def describe_setup(device):
    machine = describe_machine(*PACKAGES)
    setup = {"commit": get_current_commit(), "source": hash_source(), "machine": machine}
    if device == "cpu":
        return setup | {"bfloat16_instructions": has_bfloat16_instructions()}
    query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader", "--id=0"]
    gpu = subprocess.check_output(query, text=True).strip()
    return setup | {"gpu": gpu, "precision": "bfloat16"}


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", action="store_true", help="run the GPU benchmarks")
    parser.add_argument("--mnist", help="directory of MNIST's four .gz files, to time LeNet")
    parser.add_argument("--nih", help="directory of ChestX-ray14, to time a whole run")
    parser.add_argument(
        "--resume", action="store_true", help="skip entries already measured for this source code"
    )
    parser.add_argument("--only", nargs="+", help="the entries to measure")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--eager", action="store_true", help="skip torch.compile")
    parser.add_argument("--tiny", action="store_true", help="smoke-test on a CPU, at tiny sizes")
    parser.add_argument(
        "--patience", type=float, default=900, help="GPU compilation timeout, in seconds"
    )
    parser.add_argument("--out", type=Path, help="default: results/speed.json or speed_gpu.json")
    arguments = parser.parse_args()
    if (arguments.tiny or arguments.only) and not arguments.out:
        parser.error("--tiny and --only require --out, to avoid overwriting the full results")
    arguments.out = arguments.out or Path("results", f"speed{'_gpu' * arguments.gpu}.json")
    return arguments


def main(arguments, directory):
    factory = BenchmarkFactory(directory, arguments)
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Installed packages have cached bytecode.
    os.environ |= {
        "JAX_PLATFORMS": factory.device,
        "CUDA_VISIBLE_DEVICES": "0" if factory.device == "cuda" else "",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        # sevjax's commands enable huge pages, so enable them for the peers too.
        "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
        "SEVJAX_CACHE": f"{directory}/sevjax",
        "TORCHINDUCTOR_CACHE_DIR": f"{directory}/inductor",
    }
    results = describe_setup(factory.device)

    if arguments.resume and (previous := read_json(arguments.out))["source"] == results["source"]:
        results = previous

    def select_pending(candidates):
        pending = set(arguments.only or candidates) - results.keys()
        return {name: entry for name, entry in candidates.items() if name in pending}

    def record_result(name, entry):
        results[name] = entry
        write_json(arguments.out, results)
        print(name, json.dumps(entry), flush=True)

    benchmarks, rounds = select_pending(factory.build_benchmarks()), arguments.rounds
    if arguments.gpu:
        time_first_step = functools.partial(
            end_to_end.time_first_step, directory, FIRST_BATCH_SIZE, arguments.tiny
        )
        updates = run_concurrently(benchmarks, rounds, time_first_step, arguments.patience)
    else:
        updates = run_sequentially(benchmarks, rounds)
    for name, entry in updates:
        record_result(name, entry)
    if arguments.gpu or arguments.tiny:
        return
    entries = {
        "bootstrap": lambda: time_bootstrap(arguments.rounds),
        "first step": lambda: end_to_end.time_first_step(directory, rounds=rounds),
        "predict": lambda: end_to_end.time_predict(directory),
        "memory": lambda: end_to_end.measure_memory(directory),
    }
    if arguments.mnist:
        entries["mnist"] = lambda: end_to_end.time_mnist(directory, arguments.mnist, rounds)
    if arguments.nih:
        entries["whole run"] = lambda: end_to_end.time_whole_run(directory, arguments.nih)
    for name, run_benchmark in select_pending(entries).items():
        record_result(name, run_benchmark())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(parse_arguments(), temporary_directory)
