"""Tests resuming after interruptions, corruption and a full disk, and run directory conflicts."""

import contextlib
import errno
import gc
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
from functools import partial
from unittest import mock

import filelock
import jax
import numpy as np
import pytest

from sevjax.config import recipes
from sevjax.data.decoding import Split
from sevjax.errors import InputError
from sevjax.main import main
from sevjax.training import loop
from sevjax.training.checkpoints import Checkpoints
from sevjax.training.run import run
from sevjax.training.steps import WeightFitter

BAYESIAN = {"inference.method": "mean_field", "evaluation.unfamiliar_images": 32}


def read_predictions(run_directory):
    return (run_directory / "predictions.csv").read_bytes()


def read_history(run_directory):
    return json.loads((run_directory / "report.json").read_text())["history"]


def list_checkpoint_steps(run_directory):
    return sorted(int(step.name) for step in (run_directory / "checkpoints" / "weights").iterdir())


def copy_unfinished_run(source, tmp_path):
    run_directory = shutil.copytree(source, tmp_path / "run")
    for name in ("report.json", "predictions.csv"):
        (run_directory / name).unlink()
    return run_directory


@pytest.fixture
def install_step_hooks(monkeypatch):
    """Returns a function that installs one-shot hooks by (phase, step) and lists executed steps."""

    def install_hooks(hooks):
        record_step, executed = loop._TrainLoop._record_step, []

        def record_and_call_hook(self, *arguments):
            record_step(self, *arguments)
            executed.append((self.phase.name, self.progress.step))
            hooks.pop(executed[-1], lambda: None)()

        monkeypatch.setattr(loop._TrainLoop, "_record_step", record_and_call_hook)
        return executed

    return install_hooks


def test_signal_saves_checkpoint_and_resumed_run_is_identical(
    bayesian_run, tmp_path, install_step_hooks, capsys
):
    signals = {("weights", 8): signal.SIGTERM, ("variances", 2): signal.SIGINT}
    executed = install_step_hooks(
        {key: partial(signal.raise_signal, number) for key, number in signals.items()}
    )
    command = [f"--config={bayesian_run / 'config.json'}", f"--workdir={tmp_path}"]
    for phase, step in signals:
        assert main(command) == 130 and "Run the same command" in capsys.readouterr().err
        # Steps that were already dispatched still finish, but the epoch does not.
        assert executed[-1] in [(phase, step + queued) for queued in range(3)]
    assert main(command) == 0
    assert len(executed) == len(set(executed)) == 18
    assert read_predictions(tmp_path) == read_predictions(bayesian_run)
    assert read_history(tmp_path) == read_history(bayesian_run)


def test_checkpoint_interval_saves_within_epoch(
    make_experiment, deterministic_run, tmp_path, install_step_hooks
):
    executed = install_step_hooks({("weights", 4): mock.Mock(side_effect=MemoryError)})
    with pytest.raises(MemoryError):
        run(make_experiment({"train.checkpoint_minutes": 1e-9}), tmp_path)
    assert list_checkpoint_steps(tmp_path) == [2, 3]
    run(make_experiment(), tmp_path)
    assert [step for _, step in executed] == [1, 2, 3, 4, *range(4, 13)]
    assert read_predictions(tmp_path) == read_predictions(deterministic_run)


def test_corrupt_latest_checkpoint_falls_back_to_previous(
    make_experiment, deterministic_run, tmp_path
):
    run_directory = copy_unfinished_run(deterministic_run, tmp_path)
    newest = (
        run_directory / "checkpoints" / "weights" / str(list_checkpoint_steps(run_directory)[-1])
    )
    largest = max(
        (file for file in newest.rglob("*") if file.is_file()), key=lambda file: file.stat().st_size
    )
    content = bytearray(largest.read_bytes())
    content[len(content) // 2] ^= 0xFF
    largest.write_bytes(content)
    run(make_experiment(), run_directory)
    assert read_predictions(run_directory) == read_predictions(deterministic_run)
    quarantined = newest.with_name("corrupt") / f"step_{newest.name}_1"
    assert (quarantined / largest.relative_to(newest)).read_bytes() == content


@pytest.fixture
def checkpoint_directory(tmp_path):
    """A directory with checkpoints of steps 1 and 2, whose `weight` equals the step."""
    with contextlib.closing(Checkpoints(tmp_path)) as checkpoints:
        for step in (1, 2):
            checkpoints.save(step, {"weight": np.full(3, step)}, {})
    return tmp_path


def restore_weight(directory):
    with contextlib.closing(Checkpoints(directory)) as checkpoints:
        return checkpoints.restore({"weight": np.full(3, 0)})[0]["weight"][0]


@pytest.mark.parametrize("error", [OSError(errno.EIO, "Input/output error"), MemoryError()])
def test_transient_error_propagates_and_leaves_every_checkpoint(checkpoint_directory, error):
    with (
        mock.patch.object(Checkpoints, "_read_checkpoint", side_effect=error),
        pytest.raises(type(error)),
    ):
        restore_weight(checkpoint_directory)
    assert restore_weight(checkpoint_directory) == 2


@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::ResourceWarning")
def test_io_error_inside_tensorstore_propagates(checkpoint_directory):
    manifest = checkpoint_directory / "2" / "arrays" / "manifest.ocdbt"
    original = manifest.rename(manifest.with_name("original"))
    manifest.symlink_to(manifest.name)  # Opening a cyclic link fails with ELOOP, even for root.
    with pytest.raises(OSError, match="symbolic links"):
        restore_weight(checkpoint_directory)
    original.replace(manifest)
    assert restore_weight(checkpoint_directory) == 2


def test_step_that_is_corrupt_twice_is_quarantined_twice(checkpoint_directory):
    for _ in range(2):
        os.truncate(checkpoint_directory / "2" / "notes" / "metadata", 3)
        with contextlib.closing(Checkpoints(checkpoint_directory)) as checkpoints:
            assert checkpoints.restore({"weight": np.full(3, 0)})[0]["weight"][0] == 1
            checkpoints.save(2, {"weight": np.full(3, 2)}, {})
    quarantined = sorted(path.name for path in (checkpoint_directory / "corrupt").iterdir())
    assert (quarantined, restore_weight(checkpoint_directory)) == (["step_2_1", "step_2_2"], 2)


FAILING_SAVE = """
import asyncio, pathlib, resource, sys, numpy as np
from sevjax.errors import InputError
from sevjax.training.checkpoints import Checkpoints
checkpoints = Checkpoints(pathlib.Path(sys.argv[1]))
resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
try:
    checkpoints.save(1, {f"weight_{index}": np.random.rand(30_000) for index in range(40)}, {})
except InputError as error:
    # Depending on timing, Orbax leaves failed futures, which asyncio logs when they are collected.
    asyncio.new_event_loop().create_future().set_exception(error.__cause__)
    sys.exit(str(error))
"""


def test_full_disk_prints_one_message_and_no_traceback(tmp_path):
    command = [sys.executable, "-c", FAILING_SAVE, tmp_path]
    errors = subprocess.run(command, capture_output=True, text=True).stderr
    assert errors.startswith("The checkpoint of step 1 could not be written")
    assert "Traceback" not in errors and "Event loop" not in errors


@pytest.mark.parametrize("pattern", ["*", "_CHECKPOINT_METADATA", "arrays", "notes/*", "*.txt"])
def test_partially_deleted_old_checkpoint_is_ignored(tmp_path, pattern):
    with contextlib.closing(Checkpoints(tmp_path)) as checkpoints:
        for step in (1, 2):
            checkpoints.save(step, {"weight": np.full(3, step)}, {})
    for path in list((tmp_path / "1").glob(pattern)):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    with contextlib.closing(Checkpoints(tmp_path)) as checkpoints:
        assert checkpoints.restore({"weight": np.full(3, 0)})[0]["weight"][0] == 2
        checkpoints.save(3, {"weight": np.full(3, 3)}, {})
    assert sorted(step.name for step in tmp_path.iterdir()) == ["2", "3"]


@pytest.mark.parametrize(
    "truncated", ["_CHECKPOINT_METADATA", "arrays/_METADATA", "notes/metadata"]
)
def test_truncated_file_in_latest_checkpoint_allows_resume(tmp_path, truncated):
    with contextlib.closing(Checkpoints(tmp_path)) as checkpoints:
        for step in (1, 2):
            checkpoints.save(step, {"weight": np.full(3, step)}, {"step": step})
    os.truncate(tmp_path / "2" / truncated, 10)
    with contextlib.closing(Checkpoints(tmp_path)) as checkpoints:
        arrays, metadata = checkpoints.restore({"weight": np.full(3, 0)})
        checkpoints.save(metadata["step"] + 1, arrays, metadata)
    assert arrays["weight"][0] == metadata["step"]


@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::ResourceWarning")
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_full_disk_preserves_earlier_checkpoints(
    make_experiment, deterministic_run, tmp_path, monkeypatch
):
    save, limits = Checkpoints.save, resource.getrlimit(resource.RLIMIT_FSIZE)

    def save_with_size_limit(*arguments):
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
        try:
            save(*arguments)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    run_directory = copy_unfinished_run(deterministic_run, tmp_path)
    with monkeypatch.context() as patch, pytest.raises(InputError, match="Free disk space"):
        patch.setattr(Checkpoints, "save", save_with_size_limit)
        run(make_experiment({"train.epochs": 3}), run_directory)
    gc.collect()  # Orbax abandons the failed save's tasks, which warn when they are collected.
    report = run(make_experiment({"train.epochs": 3}), run_directory)
    assert report["history"][:2] == read_history(deterministic_run) and list_checkpoint_steps(
        run_directory
    ) == [12, 18]


def test_more_epochs_extend_run_and_refit_variances(make_experiment, bayesian_run, tmp_path):
    run_directory = shutil.copytree(bayesian_run, tmp_path / "run")
    run(make_experiment(BAYESIAN | {"train.epochs": 3}), run_directory)
    before, after = read_history(bayesian_run), read_history(run_directory)
    assert [entry["epoch"] for entry in after] == [1, 2, 3, 1]
    assert after[:2] == before[:2] and after[-1] != before[-1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "seed: 0 there, 1 now"),
        ({"train.epochs": 1}, "train.epochs: 2 there, 1 now"),
        ({"data.split_seed": 1}, "data.split_seed"),
    ],
)
def test_different_config_raises_with_the_difference(
    make_experiment, deterministic_run, change, message
):
    before = read_predictions(deterministic_run), (deterministic_run / "config.json").read_text()
    with pytest.raises(InputError, match=message):
        run(make_experiment(change), deterministic_run)
    assert before == (
        read_predictions(deterministic_run),
        (deterministic_run / "config.json").read_text(),
    )


def test_changed_pixels_raise(make_experiment, deterministic_run, monkeypatch):
    images = Split.get_images
    monkeypatch.setattr(Split, "get_images", lambda *arguments: 255 - images(*arguments))
    with pytest.raises(InputError, match="the data's pixels"):
        run(make_experiment(), deterministic_run)


def test_interrupted_extension_preserves_finished_run(
    make_experiment, deterministic_run, tmp_path, monkeypatch
):
    run_directory = shutil.copytree(deterministic_run, tmp_path / "run")
    monkeypatch.setattr(loop._TrainLoop, "run", mock.Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        run(make_experiment({"train.epochs": 40}), run_directory)
    assert run(make_experiment(), run_directory) == json.loads(
        (deterministic_run / "report.json").read_text()
    )
    assert (run_directory / "config.json").read_text() == (
        deterministic_run / "config.json"
    ).read_text()
    shutil.rmtree(run_directory / "checkpoints")
    with pytest.raises(InputError, match="no checkpoints"):
        run(make_experiment({"train.epochs": 41}), run_directory)


def test_launch_without_checkpoint_does_not_claim_directory(make_experiment, tmp_path):
    for name in ("typo", "another_typo"):
        with pytest.raises(InputError, match=f"{name} is not a finished run"):
            run(make_experiment({"train.start_from": name}), tmp_path)


def test_accumulation_longer_than_epoch_raises(make_experiment, tmp_path):
    with pytest.raises(InputError, match="only 6 steps"):
        run(make_experiment({"train.accumulate": 8}), tmp_path)


def test_finished_run_is_skipped(make_experiment, deterministic_run):
    modified_time = (deterministic_run / "predictions.csv").stat().st_mtime_ns
    assert run(make_experiment(), deterministic_run) == json.loads(
        (deterministic_run / "report.json").read_text()
    )
    assert (deterministic_run / "predictions.csv").stat().st_mtime_ns == modified_time


def test_locked_or_non_run_directory_raises(make_experiment, tmp_path):
    with filelock.FileLock(tmp_path / ".lock"), pytest.raises(InputError, match="Another launch"):
        run(make_experiment(), tmp_path)
    (tmp_path / "config.json").write_text("unrelated")
    with pytest.raises(InputError, match="no run"):
        run(make_experiment(), tmp_path)
    assert (tmp_path / "config.json").read_text() == "unrelated"


def test_non_finite_loss_stops_run_without_checkpoint(make_experiment, tmp_path):
    with pytest.raises(InputError, match=r"not finite at step \d.*learning_rate"):
        run(make_experiment({"train.learning_rate": 1e30}), tmp_path)
    assert list_checkpoint_steps(tmp_path) == []


def test_non_finite_weights_are_not_checkpointed(make_experiment, tmp_path, monkeypatch):
    step = WeightFitter.step

    def step_with_overflow(self, state, batch):
        state, metrics = step(self, state, batch)
        return jax.tree.map(
            lambda leaf: leaf * np.inf if leaf.dtype == "float32" else leaf, state
        ), metrics

    monkeypatch.setattr(WeightFitter, "step", step_with_overflow)
    with pytest.raises(InputError, match="weights are not finite at step 1"):
        run(make_experiment({"train.checkpoint_minutes": 0}), tmp_path)
    assert list_checkpoint_steps(tmp_path) == []


def read_precision(run_directory):
    return json.loads((run_directory / "report.json").read_text())["environment"]["precision"]


def test_bfloat16_run_resumes_identically_when_auto_selects_float32(
    make_experiment, deterministic_run, tmp_path, install_step_hooks, monkeypatch
):
    experiment = make_experiment({"train.precision": "auto"})
    monkeypatch.setattr(recipes, "has_bfloat16_instructions", lambda: True)
    run(experiment, tmp_path / "uninterrupted")
    install_step_hooks({("weights", 3): partial(signal.raise_signal, signal.SIGTERM)})
    with pytest.raises(KeyboardInterrupt):
        run(experiment, tmp_path / "resumed")
    monkeypatch.setattr(recipes, "has_bfloat16_instructions", lambda: False)
    run(experiment, tmp_path / "resumed")
    assert read_precision(tmp_path / "resumed") == "bfloat16"
    assert read_predictions(tmp_path / "resumed") == read_predictions(tmp_path / "uninterrupted")
    assert read_predictions(tmp_path / "uninterrupted") != read_predictions(deterministic_run)
