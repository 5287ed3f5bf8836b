"""Orbax checkpoints. They contain host arrays, so they restore on any number of devices."""

import contextlib
import itertools
import logging
import os
import re
import sys
import traceback
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from sevjax.errors import InputError
from sevjax.runtime.hosts import gather_from_hosts, is_primary, synchronize_hosts

logger = logging.getLogger(__name__)

# Maps the training states' fields to their keys in a checkpoint, which must not change. The fields
# of optax's states, `Posterior` and `Prior` are stored under their field names.
STORED_KEYS = {
    "params": "learned",
    "non_trainable": "fixed",
    "optimizer_state": "optimizer",
    "ema": "average",
    "batch_stats": "statistics",
} | {field: field for field in ("step", "weights", "log_sigmas", "prior", "posterior")}
CORRUPT_DIRECTORY = "corrupt"


@contextlib.contextmanager
def _suppress_orbax_tracebacks() -> Iterator[None]:
    """Leaves the raised exception as the only report of a failed save or restore.

    Orbax also logs a traceback for each array, and closes its event loop while TensorStore's other
    operations are in flight. Each of those then prints an unraisable error or an asyncio record,
    possibly much later, so the hook and the filter that drop them stay installed after a failure.
    """

    def has_no_traceback(record: logging.LogRecord) -> bool:
        return not record.exc_info

    def is_unrelated_to_orbax(record: logging.LogRecord) -> bool:
        frames = traceback.walk_tb(record.exc_info[2] if record.exc_info else None)
        modules = (frame.f_globals.get("__name__", "") for frame, _ in frames)
        return not any(module.startswith("orbax.") for module in modules)

    def handle_unraisable(unraisable: Any) -> None:
        if str(unraisable.exc_value) != "Event loop is closed":
            previous_hook(unraisable)

    orbax_logger, previous_hook = logging.getLogger("absl"), sys.unraisablehook
    orbax_logger.addFilter(has_no_traceback)
    logging.getLogger("asyncio").addFilter(is_unrelated_to_orbax)
    sys.unraisablehook = handle_unraisable
    try:
        yield
        sys.unraisablehook = previous_hook
        logging.getLogger("asyncio").removeFilter(is_unrelated_to_orbax)
    finally:
        orbax_logger.removeFilter(has_no_traceback)


def _raise_unless_corruption(error: Exception, path: Path) -> None:
    """Raises if `error` is a failure of the machine or its storage, and not of the files' content.

    Orbax wraps the original exception, and TensorStore reports an `errno` only in the text of a
    ValueError. A missing file counts as corruption.
    """
    cause: BaseException | None = error
    while cause is not None:
        if match := re.search(r"os_error_code='(\d+)'", str(cause)):
            cause = OSError(int(match[1]), os.strerror(int(match[1])), str(path))
        is_io_error = isinstance(cause, OSError) and not isinstance(cause, FileNotFoundError)
        if is_io_error or isinstance(cause, MemoryError):
            raise cause
        cause = cause.__cause__ or cause.__context__


def _flatten_by_key(tree: Any) -> dict[str, np.ndarray]:
    def format_entry(entry: Any) -> str:
        if isinstance(entry, jax.tree_util.GetAttrKey):
            return STORED_KEYS.get(entry.name, entry.name)
        return jax.tree_util.keystr((entry,), simple=True).replace("/", ":")

    leaves = jax.tree.leaves_with_path(tree)
    return {":".join(map(format_entry, path)): leaf for path, leaf in leaves}


def _compute_checksum(leaves: dict[str, np.ndarray]) -> int:
    checksum = 0
    for name in sorted(leaves):
        checksum = zlib.crc32(np.ascontiguousarray(leaves[name]).data, checksum)
    return checksum


def read_stochastic_kernels(directory: Path) -> set[str]:
    """Returns the kernel paths that have a σ or dropout rate in the checkpoints in `directory`."""
    names: set[str] = set()
    for arrays in directory.glob("[0-9]*/arrays"):
        try:
            names |= set(ocp.StandardCheckpointHandler().metadata(arrays.resolve()).keys())
        except Exception as error:  # `Checkpoints.restore` reports corruption.
            _raise_unless_corruption(error, arrays)
    stochastic = (name for name in names if name.startswith(("kept:sigmas:", "kept:rates:")))
    return {"/".join(name.split(":")[2:]) for name in stochastic}


class Checkpoints:
    """The two latest checkpoints in a directory, each a pytree of arrays with JSON metadata."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        options = ocp.CheckpointManagerOptions(
            max_to_keep=2, enable_async_checkpointing=False, cleanup_tmp_directories=True
        )
        self._manager = ocp.CheckpointManager(directory.resolve(), options=options)

    @_suppress_orbax_tracebacks()
    def save(self, step: int, tree: Any, metadata: dict[str, Any]) -> None:
        leaves = _flatten_by_key(tree)
        json_item = ocp.args.JsonSave({"checksum": _compute_checksum(leaves), **metadata})
        items = ocp.args.Composite(arrays=ocp.args.StandardSave(leaves), notes=json_item)
        try:
            self._manager.save(step, args=items)
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
            raise InputError(
                f"The checkpoint of step {step} could not be written: {error!s:.400}\n"
                "Free disk space and run the same command to resume from the previous checkpoint."
            ) from error

    def restore(self, target: Any) -> tuple[Any, dict[str, Any]] | None:
        """Returns the latest intact checkpoint in the structure of `target`, or None if empty.

        Newer, corrupt checkpoints are moved to `CORRUPT_DIRECTORY`, never deleted.

        Raises:
          OSError: The storage failed. No checkpoint was changed.
        """
        steps, template = sorted(self._manager.all_steps(), reverse=True), _flatten_by_key(target)
        for index, step in enumerate(steps):
            try:
                leaves, metadata = self._read_checkpoint(step, template)
            except Exception as error:  # Corruption surfaces as many exception types.
                _raise_unless_corruption(error, self._directory / str(step))
                logger.warning("The checkpoint of step %d is corrupt: %.200s", step, error)
                continue
            if index:
                self._quarantine_steps(steps[:index])
            tree = jax.tree.unflatten(jax.tree.structure(target), map(leaves.get, template))
            return tree, metadata
        if steps:
            raise InputError(
                f"No checkpoint in {self._directory} can be read. Restore it from a backup, or "
                "delete it to restart training."
            )
        return None

    def _quarantine_steps(self, steps: list[int]) -> None:
        """Moves the checkpoints of `steps` to `CORRUPT_DIRECTORY`, so they can be saved again."""
        gather_from_hosts("reading the checkpoints")
        with synchronize_hosts("moving corrupt checkpoints"):
            for step in steps if is_primary() else ():
                names = (f"step_{step}_{count}" for count in itertools.count(1))
                paths = (self._directory / CORRUPT_DIRECTORY / name for name in names)
                target = next(path for path in paths if not path.exists())
                target.parent.mkdir(exist_ok=True)
                (self._directory / str(step)).rename(target)
                logger.warning("Moved the corrupt checkpoint of step %d to %s.", step, target)
        self._manager.reload()

    @_suppress_orbax_tracebacks()
    def _read_checkpoint(self, step: int, target: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        arrays = ocp.args.StandardRestore(target)
        items = ocp.args.Composite(arrays=arrays, notes=ocp.args.JsonRestore())
        restored = self._manager.restore(step, args=items)
        leaves, metadata = restored["arrays"], restored["notes"]
        if metadata.pop("checksum") != _compute_checksum(leaves):
            raise ValueError("its arrays do not match their checksum")
        return leaves, metadata

    def close(self) -> None:
        self._manager.close()
