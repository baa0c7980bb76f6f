"""Failures that are explained to the user in words, without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(Exception):
    """The config, the data or the command line is wrong."""


class RunError(Exception):
    """A run that had started cannot go on."""


class GraderError(Exception):
    """A grader has no verdict on an attempt, and asking again would not give one."""


def describe(error: BaseException) -> str:
    if isinstance(error, InputError | RunError | GraderError):
        return str(error)
    notes = "".join(f" ({note})" for note in getattr(error, "__notes__", []))
    return f"{type(error).__name__}: {error}".removesuffix(": ") + notes


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A suffix for a message: the nearest choice, or else all of them."""
    choices = sorted(choices)
    if nearest := get_close_matches(word.casefold(), choices, n=1):
        return f"; did you mean `{nearest[0]}`?"
    return f"; choose from {', '.join(choices)}" if choices else ""


def missing_extra(module: str, extra: str = "train") -> InputError:
    return InputError(
        f"`{module}` is not installed. Install rlrun with its `{extra}` extra: in a clone, "
        f"`pip install '.[{extra}]'`"
    )
