"""What the run and its agent say to each other, over a socket that only they hold."""

import asyncio
import pickle
from collections.abc import Awaitable
from typing import Any, NamedTuple, Self

from orchestrator.errors import InputError, RunError, describe
from orchestrator.sandbox.protocol import SandboxError

LENGTH_BYTES = 8


class LostError(RunError):
    """A node, or the way to it. The message says why."""


class Outcome(NamedTuple):
    """An error travels as a value, or Ray would wrap it in its traceback."""

    value: Any = None
    error: Exception | None = None

    @classmethod
    async def of(cls, work: Awaitable[Any]) -> Self:
        try:
            return cls(await work)
        except (InputError, RunError, SandboxError) as error:
            return cls(error=error)
        except Exception as error:  # unpickling one of Ray's would import it
            return cls(error=RunError(describe(error)))

    def result(self) -> Any:
        if self.error:
            raise self.error
        return self.value


def send(writer: asyncio.StreamWriter, message: object) -> None:
    data = pickle.dumps(message)
    if not writer.is_closing():
        writer.write(len(data).to_bytes(LENGTH_BYTES) + data)


async def receive(reader: asyncio.StreamReader) -> Any:
    """None, once the other side has gone."""
    try:
        length = int.from_bytes(await reader.readexactly(LENGTH_BYTES))
        return pickle.loads(await reader.readexactly(length))
    except (EOFError, OSError):
        return None
