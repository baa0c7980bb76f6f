"""Finds the faults in a user's environment that would otherwise show only in play, or never."""

import inspect
import logging
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from typing import Any

from orchestrator.errors import InputError

log = logging.getLogger(__name__)

ARGUMENTS = {
    "prepare": (),
    "advance": ("turn",),
    "grade": ("messages",),
    "snapshot": (),
    "close": (),
}


def check_methods(own: object) -> None:
    kind = type(own).__name__
    methods = {name: each for name in ARGUMENTS if callable(each := getattr(own, name, None))}
    if "prepare" not in methods:
        raise InputError(
            f"the factory's {kind} has no method `prepare`; add one to give the prompt"
        )
    for name, method in methods.items():
        _check_arguments(kind, name, method)


def tools_of(own: object) -> list[Callable[..., Any]]:
    tools = getattr(own, "tools", None) or ()
    if isinstance(tools, str | Mapping) or not isinstance(tools, Iterable):
        raise InputError(
            f"`tools` is a {type(tools).__name__}; make it a list, as in `self.tools = [self.look]`"
        )
    functions, step = list(tools), getattr(own, "step", None)
    if callable(step) and step not in functions and not hasattr(own, "advance"):
        _warn_once(f"{type(own).__name__}.step is not called by the run; `advance(turn)` would be")
    return functions


def _check_arguments(kind: str, name: str, method: Callable[..., Any]) -> None:
    try:
        signature = inspect.signature(method, follow_wrapped=False)  # a decorator may give more
    except ValueError:  # compiled code may have none
        return
    try:
        bound = signature.bind(*ARGUMENTS[name])
    except TypeError:
        raise InputError(
            f"{kind}.{name} takes ({', '.join(signature.parameters)}), but is called as "
            f"`{name}({', '.join(ARGUMENTS[name])})`; `task` and `seed` go to the factory"
        ) from None
    if name == "grade" and "completion" in bound.arguments:
        _warn_once(
            f"{kind}.grade is given the list of all messages as `completion`; a message's text "
            'is its ["content"]'
        )


@cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)
