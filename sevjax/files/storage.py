"""Atomic file writes, readers for the JSON files that sevjax stores, and the cache directory."""

import contextlib
import contextvars
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import platformdirs

from sevjax.errors import InputError

# A context manager that wraps each file replacement. Commands set it to protect users' files.
replace_hook = contextvars.ContextVar[Callable[[Path], contextlib.AbstractContextManager[Any]]](
    "replace_hook", default=contextlib.nullcontext
)

FORMAT_VERSION = 1


@contextlib.contextmanager
def replace_atomically(path: str | os.PathLike[str], private: bool = False) -> Iterator[Path]:
    """Yields a temporary path with the same suffix, which replaces `path` if the block succeeds.

    If `private`, the file is created with mode 0600. Use this for any file that contains ids.
    """
    target = Path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    temp_path = target.with_name(f".{os.getpid()}.{target.name}")
    try:
        if private:
            temp_path.unlink(missing_ok=True)
            temp_path.touch(0o600, exist_ok=False)
        yield temp_path
        with replace_hook.get()(target):
            temp_path.replace(target)
    finally:
        temp_path.unlink(missing_ok=True)


def write_text(path: str | os.PathLike[str], text: str, private: bool = False) -> None:
    with replace_atomically(path, private) as temp_path:
        temp_path.write_text(text, encoding="utf-8")


def write_json(path: str | os.PathLike[str], content: Any, private: bool = False) -> None:
    """Writes strict JSON: NaN is an error, so undefined values must be None."""
    text = json.dumps(content, indent=1, allow_nan=False, ensure_ascii=False)
    write_text(path, text + "\n", private)


def read_json(file: Path) -> dict[str, Any]:
    """Returns the JSON object in `file`, with the non-standard NaN and Infinity as None."""
    if not file.is_file():
        raise InputError(f"{file} does not exist. Pass a finished run's directory, or a JSON file.")
    try:
        content = json.loads(file.read_bytes(), parse_constant=lambda _: None)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file} is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise InputError(f"{file} holds no JSON object, so sevjax did not write it.")
    return content


def read_versioned_json(file: Path) -> dict[str, Any]:
    """Returns `read_json` of `file`, or raises InputError unless its format is `FORMAT_VERSION`."""
    content = read_json(file)
    if content.get("format") != FORMAT_VERSION:
        raise InputError(
            f"{file} has format {content.get('format')!r}, and this sevjax reads format "
            f"{FORMAT_VERSION}. Upgrade sevjax, or pass a file that this version wrote."
        )
    return content


@contextlib.contextmanager
def wrap_schema_errors(source: object, expected: str) -> Iterator[None]:
    """Converts the errors that malformed JSON causes into an InputError that names `source`."""
    try:
        yield
    except InputError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise InputError(
            f"{source} is not {expected} as sevjax writes it ({error!r}). Pass the unedited file."
        ) from None


def get_cache_directory() -> Path:
    """Returns `$SEVJAX_CACHE` if it is set, and otherwise the platform's user cache directory."""
    return Path(os.environ.get("SEVJAX_CACHE") or platformdirs.user_cache_dir("sevjax"))
