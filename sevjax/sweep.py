"""Sweeps: a grid of runs, repeats over folds and seeds, or a hyperparameter search."""

import functools
import itertools
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import jax

from sevjax.config import call_config_function, execute_config, find_config, load_config, resolve
from sevjax.config.options import Experiment
from sevjax.data.options import MAX_FOLDS
from sevjax.errors import InputError
from sevjax.schemas.report import Report
from sevjax.training.run import run

type RunSettings = dict[str, Any]
MAX_SEEDS = 100
logger = logging.getLogger(__name__)


class SweepResult(NamedTuple):
    """The directories of the finished runs, and the error of each failed run by name."""

    finished: list[Path]
    failed: dict[str, str]


def product(axes: Mapping[str, Sequence[Any]]) -> dict[str, RunSettings]:
    """Returns the Cartesian product of `axes`, keyed by run names such as "resnet18_bce_seed0"."""
    runs: dict[str, RunSettings] = {}
    for values in itertools.product(*axes.values()):
        settings = dict(zip(axes, values, strict=True))
        parts = (
            value if isinstance(value, str) else f"{key.rpartition('.')[2]}{value}"
            for key, value in settings.items()
        )
        runs["_".join(parts).replace("/", "-")] = settings
    return runs


def run_sweep(
    config_file: str | Path,
    overrides: RunSettings,
    output_directory: Path,
    trials: int,
    folds: int | None = None,
    seeds: int | None = None,
) -> SweepResult:
    """Runs the sweep of a config file, with one subdirectory of `output_directory` per run.

    The file defines `get_sweep()`, which maps each run's name to its settings, or
    `get_trial(trial)`, which returns the settings that an Optuna trial suggests. Finished runs are
    skipped, and a failed run does not stop the sweep. `train.start_from` and
    `inference.member_runs` may name earlier runs of the sweep.

    Args:
      config_file: The sweep's config. With `folds` or `seeds`, it may be an ordinary config.
      overrides: Settings for every run, by dotted key.
      output_directory: The parent of the run directories.
      trials: The number of trials in a search.
      folds: The number of cross-validation folds for each experiment.
      seeds: The number of training seeds for each experiment or fold.
    """
    if folds is not None and not 2 <= folds <= MAX_FOLDS:
        raise InputError(f"`folds` (--folds) is {folds}; it must be from 2 to {MAX_FOLDS}.")
    if seeds is not None and not 1 <= seeds <= MAX_SEEDS:
        raise InputError(f"`seeds` (--seeds) is {seeds}; it must be from 1 to {MAX_SEEDS}.")
    config, config_path = load_config(config_file), find_config(config_file)
    result = SweepResult(finished=[], failed={})
    definitions = execute_config(config_path) if config_path.suffix != ".json" else {}

    def resolve_settings(settings: RunSettings) -> Experiment:
        _validate_mapping(settings, "a run's settings", config_path)
        if conflicts := sorted(settings.keys() & overrides.keys()):
            raise InputError(f"{config_file} sweeps {conflicts[0]}, so a flag cannot also set it.")
        return resolve(config, {**settings, **overrides})

    def try_run(name: str, experiment: Experiment) -> Report | None:
        try:
            report = run(experiment, output_directory / name)
        except Exception as error:  # Such as out of memory, divergence or a failed download.
            result.failed[name] = f"{type(error).__name__}: {error}"
            logger.error("sevjax: %s failed; the sweep continues.", name)
            return None
        finally:
            jax.clear_caches()
        result.finished.append(output_directory / name)
        return report

    if "get_sweep" in definitions:
        sweep_settings = call_config_function(config_path, "get_sweep")
        _validate_mapping(sweep_settings, "get_sweep()'s result", config_path)
    elif "get_trial" in definitions:
        if folds or seeds:
            raise InputError(
                f"{config_file} declares a search, which takes no --folds or --seeds. "
                "Cross-validate a config that holds its best settings."
            )
        get_trial = functools.partial(call_config_function, config_path, "get_trial")
        _run_search(lambda trial: resolve_settings(get_trial(trial)), try_run, trials)
        return result
    elif folds or seeds:
        sweep_settings = {"": {}}
    else:
        raise InputError(
            f"{config_file} defines neither get_sweep() nor get_trial(trial). To cross-validate "
            "it, pass --folds."
        )
    # Validate every run before the first one starts.
    runs: dict[str, Experiment] = {}
    for name, settings in sweep_settings.items():
        experiment = resolve_settings(settings)
        if seeds and "seed" in settings:
            raise InputError(f"{config_file} sweeps seed, so omit `seeds` (--seeds).")
        for run_name, repeat in _expand_repeats(str(name), experiment, folds, seeds).items():
            # A repeat may refer only to earlier runs with the same fold and seed.
            suffix = run_name.removeprefix(str(name))
            earlier = (key for key in runs if key.endswith(suffix) and key != suffix)
            directories = {key.removesuffix(suffix): str(output_directory / key) for key in earlier}
            runs[run_name] = _resolve_run_references(repeat, directories)
    for name, experiment in runs.items():
        try_run(name, experiment)
    return result


def _expand_repeats(
    name: str, experiment: Experiment, folds: int | None, seeds: int | None
) -> dict[str, Experiment]:
    """Returns the runs of `experiment` by name, as in "NAME_fold1_seed0", ordered by seed."""
    if not (folds or seeds):
        return {name: experiment}
    if folds and experiment.data.folds:
        raise InputError("data.folds is set, which runs one fold. Omit it or `folds` (--folds).")
    # Ensemble members use consecutive seeds, which must not overlap between repeats.
    inference, runs = experiment.inference, {}
    trains_members = inference.method == "ensemble" and not inference.member_runs
    stride = inference.members if trains_members else 1
    for seed in range(experiment.seed, experiment.seed + stride * (seeds or 1), stride):
        for fold in range(1, (folds or 1) + 1):
            data = replace(experiment.data, folds=folds, fold=fold) if folds else experiment.data
            parts = name, f"fold{fold}" if folds else "", f"seed{seed}"
            runs["_".join(filter(None, parts))] = replace(experiment, seed=seed, data=data)
    return runs


def _resolve_run_references(experiment: Experiment, directories: Mapping[str, str]) -> Experiment:
    """Replaces each reference to a run named in `directories` by that run's directory."""
    train, inference = experiment.train, experiment.inference
    train = replace(train, start_from=directories.get(train.start_from, train.start_from))
    member_runs = tuple(directories.get(name, name) for name in inference.member_runs)
    return replace(experiment, train=train, inference=replace(inference, member_runs=member_runs))


def _validate_mapping(value: Any, subject: str, file: Path) -> None:
    if not isinstance(value, Mapping):
        raise InputError(f"{file}: {subject} must be a dictionary, not {value!r:.100}.")


def _run_search(
    suggest: Callable[[Any], Experiment],
    try_run: Callable[[str, Experiment], Report | None],
    trials: int,
) -> None:
    """Minimizes validation severity. The sampler is seeded, so a rerun replays finished trials."""
    import optuna

    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0))
    for _ in range(trials):
        trial = study.ask()
        report = try_run(f"trial_{trial.number}", suggest(trial))
        if report is None or report["validation"]["severity"] is None:
            study.tell(trial, state=optuna.trial.TrialState.FAIL)
        else:
            study.tell(trial, report["validation"]["severity"])
    if study.best_trials:
        best = study.best_trial
        logger.info("Best trial: trial_%d, severity %.4f, %s", best.number, best.value, best.params)
