"""Records which command wrote each output file, and a checksum of its content.

The record of an output file or directory `NAME` is the hidden sidecar file `.NAME.sevjax`. Unlike a
cache entry, it moves with the user's directory and outlives a container. Each line holds the
checksum of a file's name, the checksum of its content, and a command.
"""

import collections
import hashlib
import os
from pathlib import Path

SUFFIX = ".sevjax"


class OutputRecords:
    """Reads and appends records, caching each one because a directory of images shares it."""

    def __init__(self) -> None:
        self._cache: dict[Path, dict[str, list[tuple[str, str]]]] = {}

    def has_record(self, file: Path) -> bool:
        """Returns whether any command has written to the path `file`."""
        return bool(self._get_entries(file))

    def get_writers(self, file: Path) -> set[str]:
        """Returns the commands that wrote the current content of `file`; none if it was edited."""
        checksum = _hash_content(file)
        return {command for content, command in self._get_entries(file) if content == checksum}

    def add_record(self, output: Path, file: Path, commands: set[str]) -> None:
        """Records that `commands` wrote `file`, which is `output` or is inside that directory."""
        record = _get_record_path(output)
        name, content = _hash_name(file), _hash_content(file)
        entries = self._load_record(record)[name]
        added = [(content, command) for command in commands if (content, command) not in entries]
        if record.exists() and not os.access(record, os.W_OK):
            record.unlink()  # Another user owns it, in a shared directory.
        with record.open("a", encoding="ascii") as stream:
            stream.writelines(f"{name} {content} {command}\n" for content, command in added)
        entries += added

    def _get_entries(self, file: Path) -> list[tuple[str, str]]:
        paths = _get_sidecar_path(file), _get_sidecar_path(file.parent), file.parent / SUFFIX
        return [entry for path in paths for entry in self._load_record(path)[_hash_name(file)]]

    def _load_record(self, record: Path) -> dict[str, list[tuple[str, str]]]:
        if record not in self._cache:
            self._cache[record] = collections.defaultdict(list)
            text = record.read_text("ascii", "replace") if os.access(record, os.R_OK) else ""
            for fields in map(str.split, text.splitlines()):
                if len(fields) == 3:  # A killed process may have truncated the last line.
                    self._cache[record][fields[0]].append((fields[1], fields[2]))
        return self._cache[record]


def _get_sidecar_path(output: Path) -> Path:
    return output.parent / f".{output.name}{SUFFIX}"


def _get_record_path(output: Path) -> Path:
    """Returns the sidecar path, or a path inside `output` if its parent must not be written to."""
    is_root = output == Path.cwd() or os.path.ismount(output)
    if output.is_dir() and (is_root or not os.access(output.parent, os.W_OK)):
        return output / SUFFIX
    return _get_sidecar_path(output)


def _hash_name(file: Path) -> str:
    """Hashes the name, since it may identify a patient's image and the record may outlive it."""
    return hashlib.sha256(os.fsencode(file.name)).hexdigest()[:16]


def _hash_content(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()
