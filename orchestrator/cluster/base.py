"""The interface of a cluster: its hosts, and the long-lived processes that a run starts on them."""

import asyncio
import sys
from collections.abc import Awaitable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, Self, TypeVar

from orchestrator.errors import RunError
from orchestrator.runtime.child_processes import last_lines, quote_last_lines
from orchestrator.runtime.concurrency import race
from orchestrator.runtime.hardware import thread_env_vars
from orchestrator.sandbox.pool import SandboxNodes


class ChildProcess(Protocol):
    async def ended(self) -> str:
        """Waits for its end, and says how that came, as in `exited with code 1`."""

    async def cpu_seconds(self) -> float:
        """What its process group has used so far; 0 where that can't be told."""

    async def stop(self) -> None:
        """Ends it and its process group, within seconds. It may be called twice."""


class Host(Protocol):
    """One node. Once it is lost, its children have ended, and its methods raise `RunError`."""

    name: str
    address: str
    """At which the run's other nodes reach it. Loopback, if there are none."""
    gpus: list[str]
    """Those that are the run's, as `CUDA_VISIBLE_DEVICES` takes them."""
    cores: int

    async def free_port(self) -> int: ...

    async def start(
        self, command: Sequence[str], variables: Mapping[str, str], log: Path
    ) -> ChildProcess:
        """Its output is added to `log`. It does not outlive the run, however that ends."""


class Cluster(SandboxNodes, Protocol):
    @property
    def hosts(self) -> Sequence[Host]: ...

    async def start(self) -> None:
        """Once, at preflight. Before that it may have no hosts."""

    async def close(self) -> None: ...


@dataclass(frozen=True)
class DeviceAssignment:
    """A role's share of one node."""

    host: Host
    gpus: tuple[str, ...] = ()
    processes: int = 1
    threads: int = 1
    """For each process."""

    @property
    def variables(self) -> dict[str, str]:
        return thread_env_vars(self.threads) | {"CUDA_VISIBLE_DEVICES": ",".join(self.gpus)}


Result = TypeVar("Result")


class ServiceEndedError(RunError):
    """Names it, and gives its last lines."""


def python_module(module: str, *arguments: str) -> list[str]:
    """A command that a file of the same name in the user's folder can't take over."""
    return [sys.executable, "-P", "-m", module, *arguments]


class Service:
    def __init__(self, name: str, child: ChildProcess, log: Path) -> None:
        self.name, self.log = name, log
        self._child, self.cpu_seconds = child, child.cpu_seconds
        self.ending = asyncio.ensure_future(child.ended())

    @classmethod
    async def start(
        cls,
        name: str,
        station: DeviceAssignment,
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
        return await race(work, self.ending, self.failure)

    def failure(self) -> ServiceEndedError:
        """Once it has ended."""
        said = quote_last_lines(self.last_lines())
        return ServiceEndedError(f"{self.name} {self.ending.result()}; see {self.log}. {said}")

    def last_lines(self) -> str:
        with suppress(OSError), self.log.open("rb") as file:
            return last_lines(file.fileno())
        return ""

    async def stop(self) -> None:
        await self._child.stop()
        await self.ending
