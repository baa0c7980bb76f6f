from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from orchestrator.processes.cores import thread_variables
from orchestrator.sandbox.pool import Nodes


class Child(Protocol):
    async def ended(self) -> str:
        """Waits for its end, and says how that came, as in `exited with code 1`."""

    async def cpu_ticks(self) -> int:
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

    async def start(self, command: Sequence[str], variables: Mapping[str, str], log: Path) -> Child:
        """Its output is added to `log`. It does not outlive the run, however that ends."""


class Cluster(Nodes, Protocol):
    @property
    def hosts(self) -> Sequence[Host]: ...

    async def start(self) -> None:
        """Once, at preflight. Before that it may have no hosts."""

    async def close(self) -> None: ...


@dataclass(frozen=True)
class Station:
    """A role's share of one node."""

    host: Host
    gpus: tuple[str, ...] = ()
    processes: int = 1
    threads: int = 1
    """For each process."""

    @property
    def variables(self) -> dict[str, str]:
        return thread_variables(self.threads) | {"CUDA_VISIBLE_DEVICES": ",".join(self.gpus)}
