"""What passes between the driver and a rank, once each has shown that it knows the key."""

import pickle
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from orchestrator.errors import InputError, RunError, describe_error

KEY_VARIABLE = "RLRUN_RANKS_KEY"
STARTUP_MESSAGE = "started as process"
LENGTH = struct.Struct("!Q")


class Call(NamedTuple):
    """The first one makes the rank's resident, which each later one gets as its first argument."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]


class Heartbeat(NamedTuple):
    """A rank that waits for another still sends these. One that is frozen does not."""

    has_progressed: bool


class LogLine(NamedTuple):
    level: int
    text: str


class Returned(NamedTuple):
    value: Any


@dataclass(frozen=True)
class Raised:
    """In words, since not every exception can be pickled."""

    kind: type[InputError | RunError] | None
    text: str
    cause: Exception | None
    """Stands for the libraries' errors, by whose words a lack of memory or disk is known."""

    @classmethod
    def of(cls, error: BaseException) -> Self:
        kind = next((each for each in (InputError, RunError) if isinstance(error, each)), None)
        chain = [error]
        while (earlier := chain[-1].__cause__) and earlier not in chain:
            chain.append(earlier)
        foreign = [each for each in chain if not type(each).__module__.startswith("orchestrator.")]
        stand_in = MemoryError if any(isinstance(e, MemoryError) for e in foreign) else RuntimeError
        cause = stand_in("; ".join(map(describe_error, foreign))) if foreign else None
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
