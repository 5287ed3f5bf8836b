"""Error locations and change detection for a user's config file and custom module."""

import contextlib
import functools
import inspect
import logging
import re
import traceback
import zlib
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

import jax
from flax import linen as nn

from sevjax.errors import InputError
from sevjax.models import architectures

logger = logging.getLogger(__name__)


@contextlib.contextmanager
def report_user_errors(files: Collection[str], subject: str, hint: str = "") -> Iterator[None]:
    """Converts an exception to an `InputError` that names its innermost frame in `files`.

    Args:
      files: The user's source files.
      subject: The location to report if the traceback has no frame in `files`.
      hint: A suggested fix, appended to the exception's message.
    """
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        location = subject
        for frame in traceback.extract_tb(error.__traceback__):
            if frame.filename in files:
                location = f"{frame.filename}, line {frame.lineno}"
        # ConfigDict follows its first sentence with a dump of the whole section.
        cause = re.sub(r"(?s) and cannot be added.*?(Did you mean .*?\?|$).*", r". \1", str(error))
        raise InputError(f"{location}: {type(error).__name__}: {cause}\n{hint}".strip()) from error


def find_module_files(model: architectures.ModelOptions) -> set[str]:
    """Returns the source files that define the custom module of `model`."""
    return set(filter(None, (_get_source_file(type(part).__call__) for part in model.custom_parts)))


class SourceChecksums(NamedTuple):
    """Every checksum that version 0.2 could store for a module, whichever Python it ran on.

    Runs written by that version have no probe, so their module is verified by its source.

    Attributes:
      descriptions: Candidates for `model.module` in `config.json`.
      dependencies: The value of `helpers` in `model.json` and `sevjax_run.json`.
      has_annotations: Whether the module references a class with annotated fields. On Python
        3.14, `helpers` then covered a memory address, so no later process can reproduce it.
    """

    descriptions: list[Any]
    dependencies: str
    has_annotations: bool

    def matches(self, description: Any, dependencies: str | None) -> bool:
        """Returns whether stored checksums are among these. Version 0.1 lacks `dependencies`."""
        if description not in self.descriptions:
            return False
        if not dependencies or dependencies == self.dependencies:
            return True
        if is_unverifiable := self.has_annotations and description != self.descriptions[0]:
            logger.warning(
                "sevjax 0.2 stored an irreproducible checksum of the code that model.module calls, "
                "so only the module's own fields and methods were verified."
            )
        return is_unverifiable


def compute_source_checksums(model: architectures.ModelOptions) -> SourceChecksums:
    """Returns the checksums of the custom module in `model`, read from its source files."""
    modules, descriptions = model.custom_parts, list[Any]()
    for include_generated in False, True:
        parts = [architectures.describe_module(part, include_generated) for part in modules]
        descriptions.append(parts if isinstance(model.module, tuple | list) else parts[0])
    dependencies = _hash_dependencies(model, include_generated=False)
    has_annotations = dependencies != _hash_dependencies(model, include_generated=True)
    return SourceChecksums(
        descriptions=descriptions, dependencies=dependencies, has_annotations=has_annotations
    )


def _hash_dependencies(model: architectures.ModelOptions, include_generated: bool) -> str:
    """Returns a checksum of the definitions that the module references in its own files."""
    files, visited, reprs = find_module_files(model), {}, []

    def visit_value(value: Any) -> None:
        for item in jax.tree.leaves(value):
            if isinstance(item, str | int | float):
                reprs.append(repr(item))
            elif id(item) not in visited:
                visited[id(item)] = item
                visit_value(_get_dependencies(item, files, include_generated))

    visit_value(model.custom_parts)
    return f"{zlib.crc32(repr(reprs).encode()):08x}" if files else ""


def _get_dependencies(value: Any, files: Collection[str], include_generated: bool) -> Any:
    """Returns what `value` refers to. An object defined outside `files` is reduced to its name."""
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, nn.Module):
        return type(value), [getattr(value, name) for name in architectures.get_field_names(value)]
    if isinstance(value, type):
        members = [
            member
            for base in value.__mro__
            for name, member in vars(base).items()
            if include_generated or name not in architectures.GENERATED_METHODS
        ]
        if methods := [member for member in members if _get_source_file(member) in files]:
            fields = architectures.get_field_names(value) if issubclass(value, nn.Module) else []
            return methods, [getattr(value, name, None) for name in fields]
    elif _get_source_file(value) in files:
        function = inspect.unwrap(value)
        scope = function.__globals__ | dict(inspect.getclosurevars(function).nonlocals)
        names = sorted(_collect_names(function.__code__))
        return architectures.get_normalized_source(function), list(map(scope.get, names))
    return getattr(value, "__name__", None)


def _get_source_file(function: Callable) -> str | None:
    """Returns the path of the source of `function`, or None if it has no readable source."""
    code = getattr(inspect.unwrap(function), "__code__", None) if callable(function) else None
    return code.co_filename if code and Path(code.co_filename).is_file() else None


def _collect_names(code: CodeType) -> set[str]:
    inner = (_collect_names(const) for const in code.co_consts if isinstance(const, CodeType))
    return {*code.co_names, *code.co_freevars}.union(*inner)
