"""Failures that are explained to the user in words, without a traceback."""

import os
import traceback
from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path

from orchestrator.redaction import redact

STANDARD_LIBRARY = Path(os.__file__).parent
FRAMEWORK_FILES = (
    f"{Path(__file__).parent}{os.sep}",
    *(str(STANDARD_LIBRARY / name) for name in ("asyncio", "concurrent", "contextlib.py")),
)
"""The files whose frames stand between a caught exception and the user's code."""
MAX_TRACEBACK_CHARACTERS = 4000


class InputError(Exception):
    """The config, the data or the command line is wrong."""


class RunError(Exception):
    """A run that had started cannot go on."""


class GraderError(Exception):
    """A grader has no verdict on any reply to a task, and asking again would not give one."""


class OutageError(Exception):
    """Something that an episode needs is unavailable, whatever the model has replied."""


class NoScoreError(Exception):
    """A grader gave no score this time. The cause may be the reply, or an outage."""


class GraderTimeoutError(NoScoreError):
    pass


def describe_error(error: BaseException) -> str:
    if isinstance(error, InputError | RunError | GraderError | OutageError | NoScoreError):
        return redact(str(error))
    notes = "".join(f" ({note})" for note in getattr(error, "__notes__", []))
    return redact(f"{type(error).__name__}: {error}".removesuffix(": ") + notes)


def user_traceback(error: BaseException) -> str:
    """From the first frame of the user's code on. It is empty if none of that code was running."""
    frame = error.__traceback__
    while frame and frame.tb_frame.f_code.co_filename.startswith(FRAMEWORK_FILES):
        frame = frame.tb_next
    if frame is None:
        return user_traceback(error.__cause__) if error.__cause__ else ""
    text = redact("".join(traceback.format_exception(type(error), error, frame)))
    if len(text) > MAX_TRACEBACK_CHARACTERS:
        half = MAX_TRACEBACK_CHARACTERS // 2
        text = f"{text[:half]}\n...\n{text[-half:]}"
    return text.encode(errors="replace").decode()


def closest_match(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str | None:
    by_folded = {choice.casefold(): choice for choice in choices}
    matches = get_close_matches(word[:200].casefold(), by_folded, n=1, cutoff=cutoff)
    return by_folded[matches[0]] if matches else None


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A suffix for a message: the nearest choice, or else all of them."""
    choices = sorted(set(choices))
    if meant := closest_match(word, choices):
        return f"; did you mean `{meant}`?"
    return f"; choose from {', '.join(choices)}" if choices else ""


def did_you_mean_file(path: Path) -> str:
    """The same for a file that is missing, if one beside it has a similar name."""
    try:
        names = os.listdir(path.parent)  # noqa: PTH208
    except (OSError, ValueError):
        return ""
    meant = None if path.name in names else closest_match(path.name, names, cutoff=0.8)
    return f"; did you mean `{meant}`?" if meant else ""


def missing_extra(module: str, extra: str = "train") -> InputError:
    return InputError(
        f"`{module}` is not installed. Install rlrun with its `{extra}` extra: in a clone, "
        f"`pip install '.[{extra}]'`"
    )
