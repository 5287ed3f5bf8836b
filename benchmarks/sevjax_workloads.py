"""The sevjax workloads of `speed.py`: training, and prediction through `sevjax.load_run`."""

import json
import os
import queue
import shutil
import sys
import threading
import time
from pathlib import Path

from timing import run_command
from worker import serve_workloads

TRAIN_COMMAND = (sys.executable, "-m", "sevjax.main")


def run_training(run_directory, config, settings, **environment):
    """Trains from scratch in `run_directory`. Returns the resource usage and the report."""
    shutil.rmtree(run_directory, ignore_errors=True)
    fast_settings = {"inference.samples": 2, "evaluation.unfamiliar_images": 0}
    flags = [f"--config.{key}={value}" for key, value in (fast_settings | settings).items()]
    usage = run_command(
        *TRAIN_COMMAND, f"--config={config}", f"--workdir={run_directory}", *flags, **environment
    )
    return usage, json.loads(Path(run_directory, "report.json").read_text())


def build_training_settings(model, size, batch, steps):
    """Returns the config overrides for epochs of `steps` steps on synthetic images."""
    return {
        "model.name": model,
        "data.image_size": size,
        "data.max_images": batch * steps,
        "train.batch_size": batch,
        "train.epochs": 100,
        "train.learning_rate": 1e-4,
    }


class TwoStageWorker:
    """Combines both stages of default Bayesian training into one rate, in images per second."""

    def __init__(self, weights, variances):
        from sevjax.config import load_config

        config = load_config("configs/bnn_densenet.py")
        self._stages = weights, variances
        self._variance_epoch_ratio = config.inference.variance_epochs / config.train.epochs

    def warm_up(self):
        return {
            "warm_up_seconds": sum(stage.warm_up()["warm_up_seconds"] for stage in self._stages)
        }

    def measure_round(self):
        weights, variances = (stage.measure_round() for stage in self._stages)
        return variances | {
            "value": 1 / (1 / weights["value"] + self._variance_epoch_ratio / variances["value"])
        }

    def close(self):
        for stage in self._stages:
            stage.close()


def prepare_training(run_directory, settings, **shape):
    """Runs the real training loop, paused at each checkpoint. One round is one epoch."""
    from sevjax.config import load_config, resolve
    from sevjax.config.recipes import choose_precision
    from sevjax.training import loop
    from sevjax.training.run import run

    rates, resumed = queue.Queue(), threading.Semaphore(0)
    save_checkpoint = loop._TrainLoop._save_checkpoint

    def report_and_pause(self, bar):
        if self.phase.epochs == 1:  # This phase only precedes the measured one.
            return save_checkpoint(self, bar)
        rates.put(shape["batch"] * self.steps_per_epoch / self.progress.train_seconds)
        self.progress.train_seconds = 0.0
        resumed.acquire()

    def exit_on_exception(exception_info):
        threading.__excepthook__(exception_info)
        os._exit(1)

    def measure_epoch():
        resumed.release()
        return rates.get()

    loop._TrainLoop._save_checkpoint, threading.excepthook = report_and_pause, exit_on_exception
    experiment = resolve(
        load_config("configs/densenet.py"), build_training_settings(**shape) | settings
    )
    threading.Thread(target=run, args=(experiment, run_directory), daemon=True).start()
    rates.get()
    measure_epoch.precision = choose_precision(experiment)
    return measure_epoch


def write_images(directory, count, size):
    import numpy as np
    from PIL import Image

    Path(directory).mkdir(parents=True, exist_ok=True)
    for index in range(count):
        pixels = np.random.default_rng(index).integers(0, 256, (size, size), np.uint8)
        Image.fromarray(pixels).save(Path(directory, f"{index}.png"))
    return Path(directory)


def write_run(run_directory, model, size, is_bayesian=True):
    """Writes a run with random weights, based on the stored test run, without training.

    It predicts like a default run: it computes OOD scores from several layers and, if Bayesian,
    takes the two backbone samples that results/shift.json shows to be sufficient.
    """
    import dataclasses

    import numpy as np

    from sevjax.bayes.posteriors import MeanField, Posterior
    from sevjax.config import load_config, resolve
    from sevjax.experiment.saved_model import SavedModel, build_network
    from sevjax.files.storage import write_json
    from sevjax.models.network import HEAD_KERNEL
    from sevjax.models.ood import MahalanobisDetector, select_feature_layers
    from sevjax.models.spec import ModelSpec
    from sevjax.policy.ood_reference import OodReference

    stored_run = Path(__file__).parents[1] / "tests" / "stored_run"
    stored_model, rng = SavedModel.load(stored_run), np.random.default_rng(0)
    settings = {"model.name": model, "data.image_size": size, "model.module": None}
    experiment = resolve(
        load_config(stored_run / "config.json"), settings | {"inference.samples": 50}
    )
    model_specs = (ModelSpec(model, size),)
    network = build_network(
        experiment, stored_model.channel_count, stored_model.head.size, model_specs
    )

    def initialize_weight(path, shape):
        if not path.endswith("kernel"):
            return np.full(shape, path.endswith(("scale", "var")), np.float32)
        return rng.normal(0, np.prod(shape[:-1]) ** -0.5, shape).astype(np.float32)

    weights = {path: initialize_weight(path, leaf.shape) for path, leaf in network.shapes.items()}
    sigmas = {path: np.full_like(weights[path], 1e-3) for path in network.get_kernel_paths()}
    bases = {HEAD_KERNEL: np.eye(len(weights[HEAD_KERNEL]), dtype=np.float32)}
    layer_features = {
        path: rng.random((256, weights[path].shape[-2])) for path in select_feature_layers(network)
    }
    ood_reference = OodReference.from_scores(rng.normal(size=400), np.arange(400), 0.05)
    saved_model = dataclasses.replace(
        stored_model,
        posterior=MeanField(weights, sigmas, bases) if is_bayesian else Posterior(weights),
        policy=stored_model.policy.replace(
            unfamiliar_signal="feature_distance", familiar=ood_reference
        ),
        model_specs=model_specs,
        backbone_sample_count=2 if is_bayesian else None,
        ood_detector=MahalanobisDetector.fit(layer_features),
    )
    Path(run_directory).mkdir(parents=True, exist_ok=True)
    saved_model.save(Path(run_directory), fingerprint="")
    write_json(Path(run_directory, "config.json"), experiment.to_json())


def prepare_sampling(run_directory, model, size, images, is_bayesian, samples):
    """Times PNG files to predictions. Uses nested Monte Carlo unless `samples` is set."""
    import sevjax

    write_run(run_directory, model, size, is_bayesian)
    files = write_images(Path(run_directory, "images"), images, size)
    predictor = sevjax.load_run(run_directory, samples=samples)
    predictor.predict(sorted(files.iterdir())[: max(images // 4, 2)])

    def measure_throughput():
        start_time = time.perf_counter()
        predictor.predict(files)
        return images / (time.perf_counter() - start_time)

    return measure_throughput


if __name__ == "__main__":
    serve_workloads(prepare_training, prepare_sampling)
