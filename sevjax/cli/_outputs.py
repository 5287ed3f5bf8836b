"""Output flags and overwrite protection: a command replaces only its own unmodified output.

A command opts in with two calls, then writes through `sevjax.files.storage`:

    add_force_argument(parser)
    protect_outputs(arguments, [arguments.out], inputs=[arguments.table])
"""

import argparse
import contextlib
import dataclasses
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from sevjax.errors import InputError
from sevjax.experiment.run_directory import RunDirectory
from sevjax.files import storage
from sevjax.files.output_records import OutputRecords

type OptionalPath = str | os.PathLike[str] | None

# These identify a page and a sweep's grid from sevjax 0.1, which kept no record of its outputs.
_FILE_SIGNATURES = b"<title>sevjax report", b'{\n "format": 1,\n "rows": ['

FIGURE_NAMES = (
    *("auroc_against_severity", "hierarchy", "label_counts", "miss_cost", "referral"),
    *("reliability", "roc", "rules", "severity_by_label", "severity_by_run"),
    *("learning_loss", "learning_auroc", "decision_curves", "promise_[0-9]*"),
)
# The files that --figures may write, so that a conflict is reported before any work.
FIGURE_FILES = [f"{name}.{suffix}" for name in FIGURE_NAMES for suffix in ("svg", "pdf")]


def add_force_argument(parser: argparse.ArgumentParser) -> None:
    help_text = "also overwrite files that this command did not write, or that were edited since"
    parser.add_argument("--force", action="store_true", help=help_text)


def add_page_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--html", metavar="FILE", help="write a self-contained HTML page")
    parser.add_argument("--figures", metavar="DIR", help="save the page's figures as SVG and PDF")
    parser.add_argument("--show-ids", action="store_true", help="show the worst cases' ids")


def add_table_argument(parser: argparse.ArgumentParser) -> None:
    help_text = "write the clinical tables, with intervals, as .csv, .md or .tex; may be repeated"
    parser.add_argument("--table", action="append", default=[], metavar="FILE", help=help_text)


def validate_table_paths(arguments: argparse.Namespace) -> None:
    """Rejects an unsupported --table format before any work."""
    from sevjax.reporting.formatting import validate_table_suffix

    for path in arguments.table:
        validate_table_suffix(path)


def validate_output_suffix(path: str | os.PathLike[str]) -> None:
    if Path(path).suffix.lower() not in (".csv", ".tsv", ".gz", ".parquet"):
        raise InputError(f"--out is {path}; pass a path that ends in .csv, .tsv or .parquet.")


def export_tables(arguments: argparse.Namespace, report: Any) -> None:
    for path in arguments.table:
        from sevjax.reporting.clinical_export import write_clinical_tables

        write_clinical_tables(path, report)


def export_page(arguments: argparse.Namespace, content: Any) -> None:
    if arguments.html or arguments.figures:
        from sevjax.scoring.page import write_page

        write_page(arguments.html, content, arguments.figures, arguments.show_ids)


def protect_outputs(
    arguments: argparse.Namespace,
    files: Iterable[OptionalPath],
    *,
    inputs: Iterable[OptionalPath] = (),
    directories: Mapping[OptionalPath, Iterable[str]] | None = None,
    default_files: Iterable[OptionalPath] = (),
) -> None:
    """Rejects outputs that would destroy data, and guards the command's later writes.

    Call it before any work. Each file is checked again when it is replaced, since it may be edited
    during a long job. A path that is None, as from an omitted flag, is skipped.

    Args:
      arguments: The parsed command line.
      files: The output files.
      inputs: Files and data directories that not even `--force` overwrites.
      directories: Each output directory, with the names or glob patterns of its new files.
      default_files: Output files whose names sevjax chooses, such as a run's page. These may
        replace the unmodified output of any command.
    """
    patterns = {Path(path): names for path, names in (directories or {}).items() if path}
    default_paths = [Path(file) for file in default_files if file]
    input_paths = {Path(path).expanduser().resolve() for path in inputs if path}
    guard = _OutputGuard(
        command=arguments.command,
        force=arguments.force,
        inputs=input_paths | set(map(_get_file_id, input_paths)),
        default_files=set(map(_resolve_parent, default_paths)),
    )
    for directory in patterns:
        _validate_writable(directory, directory)
        guard.directories.add(directory.resolve())
    for file in [*(Path(file) for file in files if file), *default_paths]:
        _validate_writable(file, file.parent)
        if _resolve_parent(file) in guard.files | guard.directories:
            raise InputError(f"{file} is already an input or output here. Choose another path.")
        guard.files.add(_resolve_parent(file))
        guard.validate_output(file)
    for directory, names in patterns.items():
        for file in (file for pattern in names for file in directory.glob(pattern)):
            guard.validate_output(file)
    storage.replace_hook.set(guard.watch_write)


@dataclasses.dataclass
class _OutputGuard:
    command: str
    force: bool
    inputs: set[Path | tuple[int, int]]
    default_files: set[Path]
    files: set[Path] = dataclasses.field(default_factory=set)
    directories: set[Path] = dataclasses.field(default_factory=set)
    records: OutputRecords = dataclasses.field(default_factory=OutputRecords)

    @contextlib.contextmanager
    def watch_write(self, path: Path) -> Iterator[None]:
        """Validates a declared output before it is replaced, and records it afterwards."""
        file = _resolve_parent(path)
        output = file if file in self.files else file.parent
        if output not in self.files | self.directories:
            yield
            return
        self.validate_output(path)
        # A page that `report` regenerates remains an output of the command that first wrote it.
        keeps_writers = file in self.default_files and file.exists()
        writers = self.records.get_writers(file) if keeps_writers else ()
        yield
        self.records.add_record(output, file, {*writers, self.command})

    def validate_output(self, path: Path) -> None:
        file = _resolve_parent(path)
        if _get_file_id(file) in self.inputs:
            raise InputError(f"{path} is already an input or output here. Choose another path.")
        if _is_run_file(file.resolve()):
            raise InputError(
                f"{path} is one of a run's own files, which only training writes. "
                "Choose another path."
            )
        if not file.exists():
            return
        if not file.is_file():
            file_type = "a directory" if file.is_dir() else "not a regular file"
            raise InputError(f"{path} is {file_type}. Pass the path of an output file.")
        may_be_output = file in self.default_files or self.records.has_record(file)
        if not may_be_output and self.inputs.intersection(file.parents):
            raise InputError(
                f"{path} already exists in the data directory, whose files are never overwritten. "
                "Choose another path."
            )
        if not self.force and (conflict := self._describe_conflict(file)):
            raise InputError(f"{path} {conflict}. Choose another path, or overwrite with --force.")

    def _describe_conflict(self, file: Path) -> str | None:
        if not file.stat().st_size:  # `mktemp` creates empty files.
            return None
        writers, is_default = self.records.get_writers(file), file in self.default_files
        if self.command in writers or (writers and is_default):
            return None
        if writers:
            return f"was written by sevjax {min(writers)}, not by sevjax {self.command}"
        if self.records.has_record(file):
            return "was changed after sevjax wrote it"
        if is_default and _has_sevjax_signature(file):
            return None
        return f"exists, and sevjax {self.command} has no record of writing it"


def _resolve_parent(file: Path) -> Path:
    """Makes `file` absolute without following a final symlink, which a write would replace."""
    return file.parent.resolve() / file.name


def _get_file_id(path: Path) -> Path | tuple[int, int]:
    """Returns a file's (device, inode), which links and case variants share, or else `path`."""
    return (path.stat().st_dev, path.stat().st_ino) if path.is_file() else path


def _validate_writable(output: Path, directory: Path) -> None:
    """Raises `InputError` if `directory` cannot be created or written to."""
    ancestor = next(path for path in (directory, *directory.absolute().parents) if path.exists())
    if not ancestor.is_dir():
        raise InputError(f"{ancestor} is a file, but {output} needs a directory. Change the path.")
    if not os.access(ancestor, os.W_OK):
        raise InputError(f"Cannot write {output}: {ancestor} is read-only. Choose another path.")


def _is_run_file(file: Path) -> bool:
    for run in map(RunDirectory, file.parents):
        is_protected = file.with_name(file.name.lower()) in run.protected_files
        is_protected |= run.checkpoint_directory in file.parents
        if is_protected and (run.is_started or (run.has_model and run.config_file.is_file())):
            return True
    return False


def _has_sevjax_signature(file: Path) -> bool:
    with file.open("rb") as stream:
        header = stream.read(1024).replace(b"\r\n", b"\n")
    return any(signature in header for signature in _FILE_SIGNATURES)
