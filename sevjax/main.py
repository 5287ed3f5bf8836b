"""Trains a network, then scores it by AUROC, severity and uncertainty.

Any setting can be overridden as --config.KEY=VALUE. The same command resumes a run.
"""

import argparse
import hashlib
import json
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from sevjax.cli import run_command_line
from sevjax.cli._arguments import parse_local_path
from sevjax.cli._process import configure_process
from sevjax.errors import InputError
from sevjax.experiment.run_directory import RunDirectory
from sevjax.files.migrations import downgrade_config

# These settings reproduce the defaults from before pretrained networks had their own recipes.
PRE_RECIPE_SETTINGS = {"train.recipe": "plain", "model.input_scaling": "none"}


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m sevjax.main",
        description=__doc__,
        epilog="Example: --config=configs/bnn_densenet.py --config.data.dir=DIR",
        allow_abbrev=False,
    )
    parser.add_argument("--config", required=True, help="a config file, or a run's config.json")
    parser.add_argument(
        "--workdir", type=parse_local_path, help="the run directory (default: under runs/)"
    )
    parser.add_argument(
        "--distributed",
        action="store_true",
        help="join the other hosts of a TPU slice or Slurm job",
    )
    parser.set_defaults(run=_run_training, overrides={})
    return parser


def get_default_workdir(config_file: str, config: dict[str, Any]) -> Path:
    """Returns a directory named by the config's hash, which ignores epochs and added keys."""
    config = downgrade_config(config)
    train = config["train"] | {"epochs": None, "checkpoint_minutes": None}
    digest = hashlib.sha256(json.dumps(config | {"train": train}, sort_keys=True).encode())
    name = f"{Path(config_file).stem}-{config['data']['name']}-{digest.hexdigest()[:6]}"
    return Path("runs") / name


def choose_workdir(config_file: str, overrides: Mapping[str, Any]) -> Path:
    """Returns the run directory for a command without --workdir, preferring its existing run.

    Raises:
      InputError: The same command started a run under an earlier release's defaults.
    """
    from sevjax.config import load_config, resolve
    from sevjax.config.user_code import compute_source_checksums

    config, file = load_config(config_file), Path(config_file).expanduser()

    def get_workdir(settings: Mapping[str, Any]) -> Path:
        experiment = resolve(config, settings)
        content = experiment.to_json()
        if experiment.model.custom_parts:
            # In version 0.2, a module's description depended on the Python version.
            for description in compute_source_checksums(experiment.model).descriptions:
                model = content["model"] | {"module": description}
                candidate = get_default_workdir(config_file, content | {"model": model})
                if RunDirectory(candidate).is_started:
                    return candidate
        return get_default_workdir(config_file, content)

    workdir = get_workdir(overrides)
    if RunDirectory(workdir).is_started:
        return workdir
    if (parent := RunDirectory(file.parent)).is_started and file == parent.config_file:
        return file.parent if workdir == get_workdir({}) else workdir
    legacy = RunDirectory(get_workdir({**PRE_RECIPE_SETTINGS, **overrides}))
    if legacy.predates_recipes:
        raise InputError(
            f"This command began {legacy} under an earlier release, whose defaults differ.\n"
            f"{legacy.format_resume_hint()}\nTo use the new defaults, add --workdir={workdir}"
        )
    return workdir


def _run_training(arguments: argparse.Namespace) -> None:
    configure_process()
    from sevjax.config import load_config, resolve
    from sevjax.reporting.summary import format_summary
    from sevjax.runtime.devices import enable_compilation_cache
    from sevjax.runtime.hosts import is_primary, join_hosts
    from sevjax.training.run import run

    if arguments.distributed:
        join_hosts()
    enable_compilation_cache()
    experiment = resolve(load_config(arguments.config), arguments.overrides)
    workdir = arguments.workdir or choose_workdir(arguments.config, arguments.overrides)
    report = run(experiment, workdir)
    if is_primary():
        page_file = RunDirectory(workdir).page_file
        print(f"\n{format_summary(report)}\n\nThe full report is {page_file}")


def main(argv: Sequence[str] | None = None) -> int:
    return run_command_line(build_parser(), argv)


if __name__ == "__main__":
    sys.exit(main())
