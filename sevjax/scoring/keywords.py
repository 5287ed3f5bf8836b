"""Validates the keyword arguments that a public function forwards to internal classes."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

from sevjax.errors import suggest_closest_match


def validate_keywords(
    function: Callable[..., Any], keywords: Iterable[str], *delegates: Callable[..., Any]
) -> None:
    """Raises a TypeError that names `function` if none of `delegates` accepts one of `keywords`."""
    accepted = [
        name
        for target in (function, *delegates)
        for name, parameter in inspect.signature(target).parameters.items()
        if parameter.kind is not parameter.VAR_KEYWORD
    ]
    for keyword in keywords:
        if keyword not in accepted:
            problem = f"{function.__name__}() got an unexpected keyword argument {keyword!r}."
            raise TypeError(problem + suggest_closest_match(keyword, accepted))
