"""The errors that are shown to the user without a traceback, and help with wording them."""

import os
import traceback
from collections.abc import Iterable
from difflib import get_close_matches
from importlib.util import find_spec
from pathlib import Path

from orchestrator.redaction import redact

STANDARD_LIBRARY = Path(os.__file__).parent
FRAMEWORK_FILES = (
    f"{Path(__file__).parent}{os.sep}",
    *(
        str(STANDARD_LIBRARY / name)
        for name in ("asyncio", "concurrent", "contextlib.py", "importlib")
    ),
    "<frozen importlib",
)
"""The files whose frames stand between a caught exception and the user's code."""
MAX_TRACEBACK_CHARACTERS = 4000


class InputError(Exception):
    """The config, the data or the command line is wrong."""


class RunError(Exception):
    """A run that has started cannot continue."""


class GraderError(Exception):
    """A grader cannot grade any reply to a task, and a retry would not help."""


class OutageError(Exception):
    """Something that an episode needs is unavailable, whatever the model has replied."""


class NoScoreError(Exception):
    """A grader gave no score this time. The cause may be the reply, or an outage."""


class TooLongError(NoScoreError):
    """A judge has no room for a request."""


class GraderTimeoutError(NoScoreError):
    pass


def describe_error(error: BaseException) -> str:
    """The error as redacted text. Any error but rlrun's own gets its type and its notes."""
    if isinstance(error, InputError | RunError | GraderError | OutageError | NoScoreError):
        return redact(str(error))
    notes = "".join(f" ({note})" for note in getattr(error, "__notes__", []))
    return redact(f"{type(error).__name__}: {error}".removesuffix(": ") + notes)


def user_traceback(error: BaseException) -> str:
    """The traceback from the first frame of the user's code on, or an empty string if it has
    none."""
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


def indented(traceback: str) -> str:
    """A traceback as the lines that follow a message. It may quote a reply, which must not pass
    for a line of the log."""
    return "".join(f"\n    {line}" for line in traceback.splitlines())


def closest_match(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str | None:
    by_folded = {choice.casefold(): choice for choice in choices}
    matches = get_close_matches(word[:200].casefold(), by_folded, n=1, cutoff=cutoff)
    return by_folded[matches[0]] if matches else None


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A suffix for a message, which suggests the closest choice or else lists them all."""
    choices = sorted(set(choices))
    if meant := closest_match(word, choices):
        return f"; did you mean `{meant}`?"
    return f"; choose from {', '.join(choices)}" if choices else ""


def did_you_mean_file(path: Path) -> str:
    """A suffix that suggests a file with a similar name in the same folder, if there is one."""
    try:
        names = os.listdir(path.parent)  # noqa: PTH208
    except (OSError, ValueError):
        return ""
    meant = None if path.name in names else closest_match(path.name, names, cutoff=0.8)
    return f"; did you mean `{meant}`?" if meant else ""


def require_extra(extra: str, *modules: str) -> None:
    """Raises `InputError` if one of these modules of the extra is not installed."""
    for module in modules:
        if find_spec(module) is None:
            raise missing_extra(module, extra)


def missing_extra(module: str, extra: str = "train") -> InputError:
    return InputError(
        f"`{module}` is not installed. Install rlrun with its `{extra}` extra: in a clone, "
        f"`pip install '.[{extra}]'`"
    )
