"""Finds the faults in a user's environment that would otherwise show only in play, or never."""

import inspect
import logging
import re
import sys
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
OTHER_NAMES = {"step": "advance"} | dict.fromkeys(
    ("reward", "score", "evaluate", "get_reward", "compute_reward", "calculate_reward"), "grade"
)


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
    return list(tools)


def refuse_misnamed_methods(own: object) -> None:
    """A method that was meant to give rewards, and that nothing calls, would leave them at 0."""
    kind: type = type(own)
    for name, meant in OTHER_NAMES.items():
        method = getattr(own, name, None)
        is_unused = callable(method) and not hasattr(own, meant) and method not in tools_of(own)
        if is_unused and not _is_mentioned(kind, name):
            raise InputError(
                f"{kind.__name__}.{name} is never called; rlrun calls "
                f"`{meant}({', '.join(ARGUMENTS[meant])})`, so rename it, or call it from there"
            )


@cache
def _is_mentioned(kind: type, name: str) -> bool:
    """Whether the files that define the class use an attribute of this name. Without their source
    it is taken that they do."""
    try:
        sources = [inspect.getsource(sys.modules[each.__module__]) for each in kind.__mro__[:-1]]
    except (KeyError, OSError, TypeError):
        return True
    return any(re.search(rf"""\.{name}\b|getattr\(.*["']{name}["']""", each) for each in sources)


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
