"""The `sevjax` command. Each subcommand is a module that defers its slow imports until it runs."""

import argparse
import contextlib
import contextvars
import importlib
import io
import logging
import os
import pkgutil
import signal
import sys
from collections.abc import Iterator, Sequence

from sevjax.cli._arguments import parse_with_overrides
from sevjax.errors import InputError

# The exit codes that shells report for SIGINT and SIGPIPE.
EXIT_INTERRUPTED, EXIT_BROKEN_PIPE = 130, 141


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="sevjax",
        description="Severity of error, calibration and uncertainty for medical classifiers.",
        epilog="To train: python -m sevjax.main --config=configs/bnn_densenet.py",
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for _, name, _ in pkgutil.iter_modules(__path__):
        if not name.startswith("_"):
            module = importlib.import_module(f"{__name__}.{name}")
            command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
            module.add_arguments(command)
            command.set_defaults(run=module.run, command=name)
    return parser


def run_command_line(parser: argparse.ArgumentParser, argv: Sequence[str] | None) -> int:
    """Runs `argv` and returns the exit code. Bad input and interrupts print no traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        try:
            with _log_to_stderr():
                return _run_command(parse_with_overrides(parser, argv))
        finally:
            print(end="", flush=True)
    except BrokenPipeError:
        # The consumer, such as `head`, closed the pipe. Python flushes again at exit: discard it.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return EXIT_BROKEN_PIPE


@contextlib.contextmanager
def _log_to_stderr() -> Iterator[None]:
    """Prints the package's log records of level INFO and above, as bare messages."""
    logger, handler = logging.getLogger("sevjax"), logging.StreamHandler(sys.stderr)
    previous_level, previous_propagate = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False  # absl adds a root handler, which would print each record again.
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)
        logger.propagate = previous_propagate


def _run_command(arguments: argparse.Namespace) -> int:
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        # The copied context discards the output guard when the command ends.
        return contextvars.copy_context().run(arguments.run, arguments) or 0
    except BrokenPipeError:
        raise
    except (InputError, OSError, ImportError) as error:
        print(f"sevjax: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("\nsevjax: interrupted. Run the same command to resume.", file=sys.stderr)
        return EXIT_INTERRUPTED
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def main(argv: Sequence[str] | None = None) -> int:
    return run_command_line(build_parser(), argv)
