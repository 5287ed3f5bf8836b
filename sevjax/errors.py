"""The exception for invalid user input, and helpers for its messages."""

import difflib
from collections.abc import Collection, Iterable


class InputError(ValueError):
    """Invalid user input. Commands print the message, which names file, location and fix."""


def suggest_closest_match(name: str, choices: Iterable[str]) -> str:
    """Returns " Did you mean 'X'?" for the choice most similar to `name`, or "" if none is."""
    by_lowercase = {choice.casefold(): choice for choice in choices}
    matches = difflib.get_close_matches(name.casefold(), by_lowercase, n=1)
    return f" Did you mean {by_lowercase[matches[0]]!r}?" if matches else ""


def validate_choice(key: str, value: str, choices: Collection[str]) -> None:
    """Raises InputError unless `value`, the value of the option `key`, is one of `choices`."""
    if value not in choices:
        suggestion = suggest_closest_match(value, choices)
        raise InputError(f"{key} is {value!r}; choose from {', '.join(choices)}.{suggestion}")
