"""The interface of a cluster: its hosts, and the long-lived processes that a run starts on them."""

import asyncio
from collections.abc import Awaitable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, Self, TypeVar

from orchestrator.errors import RunError
from orchestrator.runtime.child_processes import quote_last_lines, read_last_lines
from orchestrator.runtime.concurrency import race
from orchestrator.runtime.hardware import GPU_ORDER, thread_env_vars
from orchestrator.sandbox.pool import SandboxNodes

Result = TypeVar("Result")


class ChildProcess(Protocol):
    async def ended(self) -> str:
        """Waits until it has ended, and says how, as in `exited with code 1`."""

    async def cpu_seconds(self) -> float:
        """The CPU time that its process group has used so far, or 0 if that is unknown."""

    async def stop(self) -> None:
        """Ends it and its process group, within seconds. It may be called twice."""


class Host(Protocol):
    """One node. Once it is lost, its children have ended, and its methods raise `RunError`."""

    name: str
    address: str
    """The address at which the run's other nodes reach it, or loopback if there are none."""
    gpus: list[str]
    """The GPUs that the run may use, as `CUDA_VISIBLE_DEVICES` names them."""
    cores: int

    async def free_port(self) -> int: ...

    async def start(
        self, command: Sequence[str], variables: Mapping[str, str], log: Path
    ) -> ChildProcess:
        """Starts a process, whose output is appended to `log`. It never outlives the run."""


class Cluster(SandboxNodes, Protocol):
    @property
    def hosts(self) -> Sequence[Host]: ...

    async def start(self) -> None:
        """Called once, at preflight. Until then the cluster may have no hosts."""

    async def close(self) -> None: ...


@dataclass(frozen=True)
class DeviceAssignment:
    """The GPUs and CPU threads on one node that are assigned to a trainer, a replica or the
    reference."""

    host: Host
    gpus: tuple[str, ...] = ()
    processes: int = 1
    threads: int = 1
    """The CPU threads of each process."""

    @property
    def variables(self) -> dict[str, str]:
        visible = {"CUDA_VISIBLE_DEVICES": ",".join(self.gpus)}
        return thread_env_vars(self.threads) | GPU_ORDER | visible


class ServiceEndedError(RunError):
    """A service has ended. The message names it and quotes its last lines."""


class Service:
    """A long-lived process on a host, with its log."""

    def __init__(self, name: str, child: ChildProcess, log: Path) -> None:
        self.name, self.log = name, log
        self._child, self.cpu_seconds = child, child.cpu_seconds
        self.ending = asyncio.ensure_future(child.ended())

    @classmethod
    async def start(
        cls,
        name: str,
        devices: DeviceAssignment,
        command: Sequence[str],
        variables: Mapping[str, str],
        logs: Path,
    ) -> Self:
        """Secrets go in `variables`, since anyone may read a command line."""
        log = logs / f"{name.replace(' ', '-')}.log"
        child = await devices.host.start(command, {**devices.variables, **variables}, log)
        return cls(f"{name} on {devices.host.name}", child, log)

    async def while_alive(self, work: Awaitable[Result]) -> Result:
        """Returns the result of `work`, or raises `ServiceEndedError` if the service ends first."""
        return await race(work, self.ending, self.failure)

    def failure(self) -> ServiceEndedError:
        """The error that describes its end. Call this only after it has ended."""
        output = quote_last_lines(self.last_lines())
        return ServiceEndedError(f"{self.name} {self.ending.result()}; see {self.log}. {output}")

    def last_lines(self) -> str:
        return read_last_lines(self.log)

    async def stop(self) -> None:
        await self._child.stop()
        await self.ending
