"""The training loop for any step function: validation, checkpoints, signals and logging."""

import contextlib
import dataclasses
import math
import signal
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from threading import Event, current_thread, main_thread
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from tqdm import tqdm

from sevjax.bayes.posteriors import Posterior
from sevjax.core.metrics import compute_curve_areas, macro_mean
from sevjax.data.batches import iterate_training_batches
from sevjax.errors import InputError
from sevjax.models.lowering.primitives import on_cpu
from sevjax.runtime.devices import FlagReducer, configure_autotuning, copy_to_host
from sevjax.runtime.hosts import gather_from_hosts, is_primary, make_progress_bar, synchronize_hosts
from sevjax.runtime.sampling import summarize_samples
from sevjax.training import steps
from sevjax.training.checkpoints import Checkpoints
from sevjax.training.context import TrainContext

type Fitter = steps.WeightFitter | steps.VarianceFitter

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
# One antithetic pair suffices to rank epochs, and costs two forward passes.
VALIDATION_SAMPLES = 2
# Maps the keys of a checkpoint's metadata, which must not change, to the fields of `Progress`.
_PROGRESS_FIELDS = {
    "step": "step",
    "kept_epoch": "best_epoch",
    "untimed_steps": "untimed_steps",
    "train_seconds": "train_seconds",
    "compile_seconds": "compile_seconds",
    "epoch_totals": "epoch_totals",
    "history": "history",
}


class Phase(NamedTuple):
    """A training phase. With `keep_best`, its result is the epoch of lowest validation loss.

    `suffix` is appended to `name` in the name of its checkpoint directory.
    """

    name: str
    epochs: int
    keep_best: bool = True
    suffix: str = ""

    def get_directory(self, context: TrainContext) -> Path:
        return context.run_directory.checkpoint_directory / (self.name + self.suffix)


@dataclasses.dataclass
class Progress:
    """A phase's counters and history, which are stored with each checkpoint."""

    step: int = 0
    best_epoch: int = 0
    untimed_steps: int = 0
    train_seconds: float = 0.0
    compile_seconds: float = 0.0
    epoch_totals: dict[str, float] = dataclasses.field(default_factory=dict)
    history: list[dict[str, Any]] = dataclasses.field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        return {key: getattr(self, name) for key, name in _PROGRESS_FIELDS.items()}

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> Self:
        return cls(**{_PROGRESS_FIELDS[key]: value for key, value in content.items()})


def run_phase(
    context: TrainContext, fitter: Fitter, state: Any, phase: Phase
) -> tuple[Posterior, Progress]:
    """Runs `fitter` from `state`, or from the latest checkpoint, to the end of `phase`.

    Raises:
      KeyboardInterrupt: A stop signal arrived. The interrupted step has been checkpointed.
      InputError: The loss or the weights are not finite.
    """
    gather_from_hosts("initializing the weights")
    with contextlib.closing(Checkpoints(phase.get_directory(context))) as checkpoints:
        loop = _TrainLoop(context, fitter, phase, checkpoints, jax.device_get(state))
        if loop.progress.step < loop.last_step:
            loop.run()
    return loop.best_posterior, loop.progress


class _TrainLoop:
    def __init__(
        self, context: TrainContext, fitter: Fitter, phase: Phase, manager: Checkpoints, state: Any
    ) -> None:
        self.context, self.fitter, self.phase = context, fitter, phase
        self.checkpoints, self.experiment = manager, context.experiment
        self.steps_per_epoch = context.steps_per_epoch
        self.last_step = phase.epochs * self.steps_per_epoch
        posterior = copy_to_host(fitter.get_posterior(state))
        initial = {"state": steps.unpack_weights(state), "kept": posterior}
        arrays, metadata = manager.restore(initial) or (initial, {})
        self.state = state if arrays is initial else steps.pack_weights(arrays["state"])
        self.best_posterior = arrays["kept"]
        self.progress = Progress.from_json(metadata)
        self.first_step = self.progress.step + 1
        self._flags = FlagReducer(context.sampler.devices)
        self._loss = jax.jit(context.head.loss)

    def run(self) -> None:
        progress, experiment = self.progress, self.experiment
        devices, size = self.context.sampler.devices, experiment.train.batch_size
        split, shard = self.context.dataset.train, (jax.process_index(), jax.process_count())
        batches = iterate_training_batches(split, size, experiment.seed, progress.step, *shard)
        sharded: Iterator[steps.Batch] = map(devices.shard, batches)
        self.state, self._batch = devices.replicate(self.state), next(sharded)
        done, total = progress.step * size, self.last_step * size
        with make_progress_bar(self.phase.name, total, initial=done, postfix="compiling") as bar:
            start_time = time.perf_counter()
            pixels = total * experiment.data.image_size**2
            with synchronize_hosts("compiling"), configure_autotuning(pixels // devices.mesh.size):
                step = devices.jit(self.fitter.step, donate_argnums=0)
                compiled = step.lower(self.state, self._batch).compile()
            progress.compile_seconds += time.perf_counter() - start_time
            bar.unpause()
            with _defer_stop_signals() as stop_requested:
                while progress.step < self.last_step:
                    stop = self._train_until_checkpoint(compiled, sharded, stop_requested, bar)
                    self._save_checkpoint(bar)
                    if stop:
                        raise KeyboardInterrupt
                if stop_requested.is_set():
                    raise KeyboardInterrupt

    def _train_until_checkpoint(
        self, step: Callable, batches: Iterator[steps.Batch], stop_requested: Event, bar: tqdm
    ) -> bool:
        """Trains until the epoch ends or a checkpoint is due. Returns True on a stop signal."""
        self._last_step_time = time.perf_counter()
        deadline = self._last_step_time + 60 * self.experiment.train.checkpoint_minutes
        pending: list[steps.Metrics] = []
        for _ in range(self.steps_per_epoch - self.progress.step % self.steps_per_epoch):
            self.state, metrics = step(self.state, self._batch)
            self._batch = next(batches)  # This overlaps with the step.
            pending.append(metrics)
            # An accelerator is sent the next step before this one is read, so that it never idles.
            # That does not help a CPU, and the first step is timed separately.
            if len(pending) > 1 or on_cpu() or self.progress.step < self.first_step:
                self._record_step(pending.pop(0), bar)
            flags = self._flags.submit([time.perf_counter() > deadline, stop_requested.is_set()])
            if any(flags):
                break
        if pending:
            self._record_step(pending.pop(), bar)
        _, stop = self._flags.flush(flags)
        return stop

    def _record_step(self, metrics: steps.Metrics, bar: tqdm) -> None:
        progress, values = self.progress, jax.device_get(metrics)
        progress.step += 1
        start_time, self._last_step_time = self._last_step_time, time.perf_counter()
        seconds = self._last_step_time - start_time
        # The first step of a process also loads the program and maps its memory.
        if progress.step == self.first_step < self.last_step:
            progress.compile_seconds += seconds
            progress.untimed_steps += 1
        else:
            progress.train_seconds += seconds
        self._check_finite(values, "The loss is")
        for name, value in values.items():
            progress.epoch_totals[name] = progress.epoch_totals.get(name, 0.0) + float(value)
        bar.update(self.experiment.train.batch_size)
        bar.set_postfix(nll=f"{values['nll']:.3f}", refresh=progress.step == self.first_step)

    def _save_checkpoint(self, bar: tqdm) -> None:
        state = copy_to_host(self.state)
        self._check_finite(state, "The weights are")
        if self.progress.step % self.steps_per_epoch == 0:
            self._end_epoch(copy_to_host(self.fitter.get_posterior(state)), bar)
        arrays = {"state": steps.unpack_weights(state), "kept": self.best_posterior}
        self.checkpoints.save(self.progress.step, arrays, self.progress.to_json())

    def _end_epoch(self, posterior: Posterior, bar: tqdm) -> None:
        progress, totals = self.progress, self.progress.epoch_totals
        metrics = {name: total / self.steps_per_epoch for name, total in totals.items()}
        metrics |= self._run_validation(posterior)
        epoch = progress.step // self.steps_per_epoch
        best_loss = min((entry["validation_loss"] for entry in progress.history), default=math.inf)
        if metrics["validation_loss"] < best_loss or not self.phase.keep_best:
            self.best_posterior, progress.best_epoch = posterior, epoch
        progress.history.append({"phase": self.phase.name, "epoch": epoch, **metrics})
        progress.epoch_totals = {}
        if is_primary():
            line = ", ".join(f"{name} {value:.4g}" for name, value in metrics.items())
            bar.write(f"{self.phase.name}, epoch {epoch}: {line}", file=bar.fp)
            log_directory = self.context.run_directory.tensorboard_directory
            write_scalars(log_directory, self.phase.name, epoch, metrics)

    def _run_validation(self, posterior: Posterior) -> dict[str, float]:
        split = self.context.dataset.validation
        logits = self.context.sampler.sample_logits(posterior, split, VALIDATION_SAMPLES)
        self._check_finite(logits, "The validation predictions are")
        metrics = {"validation_loss": float(np.mean(self._loss(logits.mean(0), split.targets)))}
        probabilities = summarize_samples(self.context.head, logits).probabilities
        macro_auroc = float(macro_mean(compute_curve_areas(probabilities, split.truth)[0]))
        return metrics if math.isnan(macro_auroc) else metrics | {"validation_auroc": macro_auroc}

    def _check_finite(self, tree: Any, subject: str) -> None:
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)):
            rate = self.experiment.train.learning_rate
            raise InputError(
                f"{subject} not finite at step {self.progress.step} ({self.phase.name}), so the "
                f"run stopped without saving that step. The likely cause is train.learning_rate "
                f"({rate:g}) or a prior σ that is too high. Lower it, and use a new --workdir."
            )


@contextlib.contextmanager
def _defer_stop_signals() -> Iterator[Event]:
    """Yields an event that the first signal sets. A second signal goes to the original handler."""
    stop_requested = Event()
    if current_thread() is not main_thread():
        yield stop_requested
        return
    handlers = {signal_number: signal.getsignal(signal_number) for signal_number in STOP_SIGNALS}

    def restore_handlers() -> None:
        for signal_number, handler in handlers.items():
            signal.signal(signal_number, handler)

    def request_stop(*_: object) -> None:
        stop_requested.set()
        restore_handlers()

    for signal_number in STOP_SIGNALS:
        signal.signal(signal_number, request_stop)
    try:
        yield stop_requested
    finally:
        restore_handlers()


def write_scalars(log_directory: Path, phase: str, epoch: int, metrics: dict[str, float]) -> None:
    """Writes one epoch's `metrics` to a new TensorBoard event file in `log_directory`."""
    # Hide PyTorch, which tensorboardX would spend 1.5 s importing for one type annotation.
    modules: dict[str, Any] = sys.modules
    is_hidden = modules.setdefault("torch", None) is None
    try:
        from tensorboardX import SummaryWriter
    finally:
        if is_hidden:
            del modules["torch"]
    # Event file names have one-second resolution, so a suffix keeps them from being overwritten.
    with SummaryWriter(str(log_directory), filename_suffix=f".{time.time_ns()}") as writer:
        for name, value in metrics.items():
            writer.add_scalar(f"{phase}/{name}", value, epoch)
