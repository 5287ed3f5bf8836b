"""Restricts a run directory to one experiment, and to one process at a time."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import filelock
from flax import traverse_util

from sevjax.config.user_code import SourceChecksums
from sevjax.errors import InputError
from sevjax.experiment.probes import Probe, find_probe_mismatches
from sevjax.experiment.run_directory import RunDirectory
from sevjax.files.migrations import downgrade_config, upgrade_config
from sevjax.files.storage import FORMAT_VERSION, read_json, write_json

# These may change between launches. Moved data is matched by its fingerprint, and a custom module
# by its probe.
MUTABLE_KEYS = ("data.dir", "data.hierarchy", "model.module", "train.checkpoint_minutes")


class ModuleIdentity(NamedTuple):
    """A custom module's training probe, and its checksums for runs that stored no probe."""

    probe: Probe
    source_checksums: SourceChecksums


@contextlib.contextmanager
def lock_run_directory(
    run_path: Path,
    config: dict[str, Any],
    data: dict[str, Any],
    module: ModuleIdentity | None,
    precision: str,
) -> Iterator[bool]:
    """Locks `run_path`, after checking that it is new or belongs to this experiment.

    Args:
      run_path: The run directory, which is created if missing.
      config: The nested config.
      data: The dataset's fingerprint, pixel checksums, split sizes and hierarchy.
      module: Identifies the custom module, if there is one.
      precision: The training precision.

    Yields:
      Whether the directory already holds this experiment's results.
    """
    if run_path.is_file():
        raise InputError(f"{run_path} is a file. Pass a directory as `workdir` (--workdir).")
    run_path.mkdir(parents=True, exist_ok=True)
    run = RunDirectory(run_path)
    try:
        lock = filelock.FileLock(run.lock_file).acquire(blocking=False)
    except filelock.Timeout:
        raise InputError(
            f"Another launch is running in {run}. Wait for it, or choose another --workdir."
        ) from None
    with lock:
        if not run.is_started and any(not file.name.startswith(".") for file in run_path.iterdir()):
            raise InputError(f"{run} holds files and no run. Choose a new or empty --workdir.")
        identity = {"format": FORMAT_VERSION, "config": config, "data": data}
        identity["precision"] = precision
        if module:
            identity["probe"] = module.probe
        is_complete = run.has_work and _check_resumption(run, identity, module)
        if run.predates_recipes:  # Preserves the evidence for that property.
            identity["config"] = downgrade_config(config)
        if not is_complete:
            write_json(run.identity_file, identity)
        if not run.is_finished:
            write_json(run.config_file, config)
        yield is_complete


def invalidate_results(run_path: Path, config: dict[str, Any]) -> None:
    """Marks the run as unfinished. An extended run keeps its earlier results until this call."""
    run = RunDirectory(run_path)
    run.report_file.unlink(missing_ok=True)
    # Otherwise an interruption could leave new weights beside the old thresholds.
    run.model_file.unlink(missing_ok=True)
    write_json(run.config_file, config)


def _flatten_identity(identity: dict[str, Any]) -> dict[str, Any]:
    """Returns each value of `identity` under the name that an error message gives it."""
    values = traverse_util.flatten_dict(upgrade_config(identity["config"]), sep=".")
    return values | {f"the data's {name}": value for name, value in identity["data"].items()}


def _verify_module(run: RunDirectory, stored: dict[str, Any], module: ModuleIdentity) -> None:
    """Raises an InputError unless `module` is the one in the `stored` identity."""
    description = stored["config"]["model"]["module"]
    if stored["probe"] is not None:
        mismatches = find_probe_mismatches(stored["probe"], module.probe)
    else:
        is_same = module.source_checksums.matches(description, stored["helpers"])
        mismatches = [] if is_same else ["source code"]
    if mismatches:
        raise InputError(
            f"{run} holds another experiment: model.module differs from {description} in its "
            f"{', '.join(mismatches)}. Restore the module and the code that it imports, or choose "
            "another --workdir."
        )


def _check_resumption(
    run: RunDirectory, identity: dict[str, Any], module: ModuleIdentity | None
) -> bool:
    """Rejects any change except more epochs, and returns whether no training remains."""
    stored = run.read_identity()
    old, new = _flatten_identity(stored), _flatten_identity(identity)
    epochs = new["train.epochs"]
    is_complete = run.is_finished and epochs == read_json(run.config_file)["train"]["epochs"]
    is_extended = epochs > old["train.epochs"]
    mutable = (*MUTABLE_KEYS, "train.epochs") if is_extended or is_complete else MUTABLE_KEYS
    changed = [key for key in new if key in old and key not in mutable and old[key] != new[key]]
    if changed:
        lines = [f"  {key}: {old[key]!r:.100} there, {new[key]!r:.100} now" for key in changed]
        lines.append("Choose another --workdir. Only train.epochs may rise, which extends a run.")
        if any(key.partition(".")[0] in identity["config"] for key in changed):
            lines.append(run.format_resume_hint())
        raise InputError("\n".join([f"{run} holds another experiment:", *lines]))
    if module:
        _verify_module(run, stored, module)
    if is_extended and old["train.epochs"] and not run.checkpoint_directory.is_dir():
        raise InputError(
            f"{run} has no checkpoints, so it cannot be extended. Choose another --workdir; "
            "train.start_from can name this one."
        )
    return is_complete
