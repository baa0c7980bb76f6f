"""The messages between the driver and a rank. They are sent only after authentication."""

import pickle
import struct
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from orchestrator.errors import InputError, RunError, describe_error

KEY_VARIABLE = "RLRUN_RANKS_KEY"
STARTUP_MESSAGE = "started as process"
LENGTH = struct.Struct("!Q")


class Call(NamedTuple):
    """The first call builds the rank's state, which each later call gets as its first argument."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]


class Heartbeat(NamedTuple):
    """A rank that waits for another rank still sends these. A frozen rank does not."""

    has_progressed: bool


class LogLine(NamedTuple):
    level: int
    text: str


class Returned(NamedTuple):
    value: Any


@dataclass(frozen=True)
class Raised:
    """An exception as text, because not every exception can be pickled."""

    kind: type[InputError | RunError] | None
    text: str
    cause: Exception | None
    """Stands in for the libraries' exceptions, whose text shows when memory or disk has run out."""

    @classmethod
    def of(cls, error: BaseException) -> Self:
        kind = next((each for each in (InputError, RunError) if isinstance(error, each)), None)
        chain = [error]
        while (earlier := chain[-1].__cause__) and earlier not in chain:
            chain.append(earlier)
        foreign = [each for each in chain if not type(each).__module__.startswith("orchestrator.")]
        cause_type = (
            MemoryError if any(isinstance(e, MemoryError) for e in foreign) else RuntimeError
        )
        cause = cause_type("; ".join(map(describe_error, foreign))) if foreign else None
        return cls(kind, describe_error(error), cause)

    def as_error(self, who: str, log: object) -> Exception:
        error = (
            self.kind(self.text) if self.kind else RunError(f"{who} failed: {self.text}; see {log}")
        )
        error.__cause__ = self.cause
        return error


def encode_message(message: object) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return LENGTH.pack(len(body)) + body


def encode_call(call: Call) -> bytes:
    """Sends the driver's `sys.path` along, on which a rank finds the users' modules that the call
    refers to. It grows whenever the driver loads a plug-in from a new folder."""
    return encode_message((sys.path, pickle.dumps(call, pickle.HIGHEST_PROTOCOL)))


def decode_call(body: bytes) -> Call:
    import_path, pickled = pickle.loads(body)
    sys.path += [folder for folder in import_path if folder not in sys.path]
    call: Call = pickle.loads(pickled)
    return call
