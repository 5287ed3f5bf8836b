"""The paths and state of a run directory. Importing this module loads nothing heavy."""

import dataclasses
import os
import shlex
from pathlib import Path
from typing import Any, Self

from sevjax.errors import InputError
from sevjax.files import migrations
from sevjax.files.storage import read_json, read_versioned_json, wrap_schema_errors


class _RunPath:
    """A descriptor for the path of the entry `name` in a `RunDirectory`."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, run: "RunDirectory", owner: type) -> Path:
        return run.path / self.name


@dataclasses.dataclass(frozen=True)
class RunDirectory:
    """The directory of a training run, or the output directory of `sevjax evaluate`."""

    path: Path

    config_file = _RunPath("config.json")
    identity_file = _RunPath("sevjax_run.json")
    lock_file = _RunPath(".lock")
    checkpoint_directory = _RunPath("checkpoints")
    tensorboard_directory = _RunPath("tensorboard")
    model_file = _RunPath("model.json")
    weights_file = _RunPath("model.safetensors")
    leakage_file = _RunPath("seen.json")
    hierarchy_file = _RunPath("hierarchy.json")
    predictions_file = _RunPath("predictions.csv")
    truth_file = _RunPath("truth.csv")
    report_file = _RunPath("report.json")
    page_file = _RunPath("report.html")
    decisions_file = _RunPath("answers.csv")  # Only `sevjax evaluate` writes it.

    def __str__(self) -> str:
        return str(self.path)

    @classmethod
    def open_finished(cls, path: str | os.PathLike[str]) -> Self:
        """Returns the run at `path`, or raises `InputError` if it has no saved model."""
        if not (run := cls(Path(path))).has_model:
            raise InputError(
                f"{path} is not a finished run: it has no {run.model_file.name}. Pass the "
                "directory that training printed, or repeat the training command to finish it."
            )
        return run

    @classmethod
    def find_containing(cls, file: object) -> Self | None:
        """Returns the run with a saved model that directly contains the path `file`, if any."""
        if not isinstance(file, str | os.PathLike):
            return None
        run = cls(Path(file).expanduser().parent)
        return run if run.has_model else None

    def get_table_files(self, split_name: str = "test") -> tuple[Path, Path]:
        """Returns the predictions and truth files of "test", "validation" or "calibration"."""
        prefix = "" if split_name == "test" else f"{split_name}_"
        return self.path / f"{prefix}predictions.csv", self.path / f"{prefix}truth.csv"

    @property
    def table_files(self) -> list[Path]:
        split_names = "test", "validation", "calibration"
        return [file for name in split_names for file in self.get_table_files(name)]

    @property
    def protected_files(self) -> list[Path]:
        """The files that only training can recreate, and that no export may overwrite."""
        return [
            *(self.config_file, self.identity_file, self.model_file, self.weights_file),
            *(self.leakage_file, self.hierarchy_file, self.report_file, *self.table_files),
        ]

    @property
    def evaluation_files(self) -> list[Path]:
        """The files that `sevjax evaluate` writes."""
        tables = *self.get_table_files(), self.decisions_file
        return [self.hierarchy_file, *tables, self.report_file, self.page_file]

    @property
    def is_started(self) -> bool:
        return self.identity_file.is_file()

    @property
    def has_checkpoints(self) -> bool:
        return any(self.checkpoint_directory.glob("*/[0-9]*"))

    @property
    def has_model(self) -> bool:
        return self.model_file.is_file()

    @property
    def is_finished(self) -> bool:
        """Whether the report exists, which training writes last."""
        return self.report_file.exists()

    @property
    def has_work(self) -> bool:
        """Whether training has saved anything. Until then, the experiment may still change."""
        return self.has_checkpoints or self.predictions_file.exists() or self.is_finished

    @property
    def predates_recipes(self) -> bool:
        """Whether the run was started by a release whose configs had other defaults."""
        return self.is_started and self.read_identity()["predates_recipes"]

    def read_identity(self) -> dict[str, Any]:
        """Returns the upgraded config, data checksums and precision that the run started with."""
        return migrations.upgrade_identity(read_versioned_json(self.identity_file))

    def read_model(self) -> dict[str, Any]:
        return self.upgrade_model(read_versioned_json(self.model_file))

    def upgrade_model(self, model: dict[str, Any]) -> dict[str, Any]:
        """Returns the content of a model file in the current shape."""
        with wrap_schema_errors(self, "a run directory"):
            return migrations.upgrade_model(
                model,
                lambda: read_json(self.config_file) if self.config_file.is_file() else {},
                lambda: read_json(self.report_file) if self.report_file.is_file() else {},
            )

    def format_resume_hint(self) -> str:
        flag = shlex.quote(f"--config={self.config_file}")
        return f"To resume it with its original settings: python -m sevjax.main {flag}"
