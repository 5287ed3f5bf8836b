"""Finds a data set's files on a local disk or a mounted bucket, in any unpacked layout."""

import fnmatch
import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from sevjax.core.parallel import map_in_threads
from sevjax.data.options import DataOptions
from sevjax.errors import InputError, suggest_closest_match
from sevjax.tables.io import split_sheet_path

LOOKUP_THREAD_COUNT = 64
LOOKUPS_PER_TASK = 8
SLOW_LOOKUP_SECONDS = 3e-4
MAX_CONSECUTIVE_SLOW_TASKS = 3

SEARCH_DEPTH = 2
HIDDEN_PREFIXES = (".", "__MACOSX", "lost+found")
TABLE_SUFFIXES = (".csv", ".csv.gz", ".tsv", ".tsv.gz", ".parquet", ".xlsx")
CUSTOM_DATA_HINT = (
    " For your own data, pass --name table or --name folders (in training, --config.data.name)."
)


def map_lookups[T, R](lookup_fn: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Maps `lookup_fn` over `items`, switching to threads only once lookups prove slow."""

    def run_task(start: int) -> list[R]:
        return list(map(lookup_fn, items[start : start + LOOKUPS_PER_TASK]))

    results: list[R] = []
    starts, slow_task_count = iter(range(0, len(items), LOOKUPS_PER_TASK)), 0
    for start in starts:
        start_time = time.perf_counter()
        results += run_task(start)
        is_slow = time.perf_counter() - start_time > LOOKUPS_PER_TASK * SLOW_LOOKUP_SECONDS
        slow_task_count = slow_task_count + 1 if is_slow else 0
        if slow_task_count == MAX_CONSECUTIVE_SLOW_TASKS:
            for task_results in map_in_threads(run_task, starts, LOOKUP_THREAD_COUNT):
                results += task_results
    return results


def resolve_data_path(options: DataOptions, expected: str) -> Path:
    """Returns `data.dir` as an existing absolute path. `expected` describes its contents."""
    if not options.dir.strip():
        raise InputError(
            f"data.name={options.name} needs --config.data.dir, a directory with {expected}."
        )
    path = Path(options.dir).expanduser().absolute()
    if not split_sheet_path(path)[0].exists():
        siblings = [entry.name for entry in path.parent.glob("*")]
        raise InputError(
            f"data.dir {path} does not exist; expected a directory with {expected}."
            f"{suggest_closest_match(path.name, siblings)}"
        )
    return path.resolve() if path.is_dir() else path.parent.resolve() / path.name


def list_visible_entries(directory: str | os.PathLike[str]) -> list[os.DirEntry[str]]:
    """Returns the entries of `directory` in name order, without hidden and system entries."""
    with os.scandir(directory) as entries:
        visible = [entry for entry in entries if not entry.name.startswith(HIDDEN_PREFIXES)]
    return sorted(visible, key=lambda entry: entry.name)


def walk_files(directory: str | os.PathLike[str]) -> Iterator[str]:
    """Yields visible files recursively in name order, following symbolic links but not cycles."""
    listings: dict[str, list[os.DirEntry[str]]] = {}
    # Maps each directory at the current depth to the real paths of its ancestors and itself.
    level: dict[str, tuple[str, ...]] = {os.fspath(directory): (os.path.realpath(directory),)}
    while level:
        listings.update(zip(level, map_lookups(list_visible_entries, list(level)), strict=True))
        next_level = {}
        for path, ancestors in level.items():
            for entry in filter(os.DirEntry.is_dir, listings[path]):
                joined_path = os.path.join(ancestors[-1], entry.name)  # noqa: PTH118
                real_path = os.path.realpath(joined_path) if entry.is_symlink() else joined_path
                if real_path not in ancestors:
                    next_level[entry.path] = (*ancestors, real_path)
        level = next_level

    def iterate_files(path: str) -> Iterator[str]:
        for entry in listings.get(path, ()):
            yield from iterate_files(entry.path) if entry.is_dir() else [entry.path]

    return iterate_files(os.fspath(directory))


def get_table_patterns(*stems: str) -> list[str]:
    """Returns the file name patterns for `stems` in every supported table format."""
    return [stem + suffix for stem in stems for suffix in TABLE_SUFFIXES]


def find_file(root: Path, *patterns: str, depth: int = SEARCH_DEPTH) -> Path | None:
    """Returns the shallowest file matching the earliest of `patterns`, ignoring case, or None.

    Unpacking often adds a directory or two, so the search descends `depth` levels. If `root` is a
    file, it is returned.
    """
    if root.is_file():
        return root
    directories = [str(root)]
    for _ in range(depth + 1):
        readable = [path for path in directories if os.access(path, os.R_OK)]
        entries = [entry for path in readable for entry in list_visible_entries(path)]
        files = [entry for entry in entries if entry.is_file()]
        for pattern in patterns:
            match = re.compile(fnmatch.translate(pattern), re.IGNORECASE).match
            matches = [entry.path for entry in files if match(entry.name)]
            if len(matches) > 1:
                raise InputError(
                    f"{root} holds both {matches[0]} and {matches[1]}. Point data.dir at the one "
                    "to use, or move the other away."
                )
            if matches:
                return Path(matches[0])
        directories = [entry.path for entry in entries if entry.is_dir()]
    return None


def require_file(root: Path, expected: str, *patterns: str, depth: int = SEARCH_DEPTH) -> Path:
    """Calls `find_file`, and raises InputError with the description `expected` on no match."""
    path = find_file(root, *patterns, depth=depth)
    if path is None:
        names = [entry.name for entry in list_visible_entries(root)]
        listing = ", ".join(names[:8]) + ", …" * (len(names) > 8)
        raise InputError(
            f"data.dir {root} should hold {expected}, but holds {listing or 'nothing'}. Check "
            f"data.dir and data.name.{CUSTOM_DATA_HINT}"
        )
    return path
