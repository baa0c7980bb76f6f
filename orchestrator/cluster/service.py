"""A long-lived child, and waits that end when it does."""

import asyncio
import sys
from collections.abc import Awaitable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self, TypeVar

from orchestrator.cluster.protocol import Child, Station
from orchestrator.errors import RunError
from orchestrator.processes.restarts import last_lines, quoted_lines

Result = TypeVar("Result")


class ServiceEndedError(RunError):
    """Names it, and gives its last lines."""


def python_module(module: str, *arguments: str) -> list[str]:
    """A command that a file of the same name in the user's folder can't take over."""
    return [sys.executable, "-P", "-m", module, *arguments]


class Service:
    def __init__(self, name: str, child: Child, log: Path) -> None:
        self.name, self.log = name, log
        self._child, self.cpu_ticks = child, child.cpu_ticks
        self.ending = asyncio.ensure_future(child.ended())

    @classmethod
    async def start(
        cls,
        name: str,
        station: Station,
        command: Sequence[str],
        variables: Mapping[str, str],
        logs: Path,
    ) -> Self:
        """Secrets go in `variables`, since anyone may read a command line."""
        log = logs / f"{name.replace(' ', '-')}.log"
        child = await station.host.start(command, {**station.variables, **variables}, log)
        return cls(f"{name} on {station.host.name}", child, log)

    async def while_alive(self, work: Awaitable[Result]) -> Result:
        """Its result, unless the service ends first."""
        task = asyncio.ensure_future(work)
        try:
            await asyncio.wait([task, self.ending], return_when=asyncio.FIRST_COMPLETED)
            if not task.done():
                raise self.failure()
            return task.result()
        finally:
            task.cancel()

    def failure(self) -> ServiceEndedError:
        """Once it has ended."""
        said = quoted_lines(self.last_lines())
        return ServiceEndedError(f"{self.name} {self.ending.result()}; see {self.log}. {said}")

    def last_lines(self) -> str:
        with suppress(OSError), self.log.open("rb") as file:
            return last_lines(file.fileno())
        return ""

    async def stop(self) -> None:
        await self._child.stop()
        await self.ending
