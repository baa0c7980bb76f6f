"""The driver's side: it starts the ranks, has them all run a call, and says which one failed."""

import asyncio
import secrets
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

import torch

from orchestrator.cluster.protocol import Host, Station
from orchestrator.cluster.service import Service
from orchestrator.config.placement import ComputeConfig
from orchestrator.errors import RunError
from orchestrator.heartbeat import PULSE_S, beat, expected
from orchestrator.processes.signals import uninterrupted
from orchestrator.processes.silence import Silence
from orchestrator.training.ranks import blame, torchrun
from orchestrator.training.ranks.joining import Meeting, join
from orchestrator.training.ranks.link import Link
from orchestrator.training.ranks.messages import KEY_VARIABLE, Call, Raised, Returned, framed

Resident = TypeVar("Resident")
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# After one rank's error, for the others to give the same, or for the death behind it to show.
ECHO_S = 2.0
EXIT_S = 30.0  # a GPU's memory can take long to be given back
# However short `compute.stall_timeout_s` is, two processes in turn have to import torch.
START_S = 120.0


class Ranks(Generic[Resident]):
    """Each has a connection of its own, so an idle one waits in no collective, and one that fails
    can say so while the others do. `on_loss` is told of a death between two calls."""

    def __init__(
        self, role: str, logs: Path, on_loss: Callable[[Exception], object] = lambda error: None
    ) -> None:
        self._role, self._logs, self._on_loss = role, logs, on_loss
        self._scratch = logs / f".{role}-meeting"
        self._services: list[Service] = []
        self._links: list[Link] = []
        self._calls = 0
        self._patience_s = START_S
        self._news = asyncio.Event()
        self._turn = asyncio.Lock()
        self._failure: Exception | None = None
        self._watch: asyncio.Task[None] | None = None

    async def start(
        self,
        stations: Sequence[Station],
        compute: ComputeConfig,
        make: Callable[[torch.device], Resident],
    ) -> None:
        """Each rank makes its resident. Whether or not that fails, `close` is due."""
        self._scratch.unlink(missing_ok=True)
        key, taken = secrets.token_hex(32), set[int]()
        nodes_port, ranks_port = [await _free_port(stations[0].host, taken) for _ in range(2)]
        stem = self._logs / f"{self._role}-rank"
        places: list[tuple[str, int]] = []
        for node, station in enumerate(stations):
            host, name = station.host, f"{self._role} node {node}"
            ports = [await _free_port(host, taken) for _ in range(station.processes)]
            arguments = str(stem), host.address, *map(str, ports)
            command = torchrun.command(stations, node, nodes_port, self._scratch, *arguments)
            variables = torchrun.VARIABLES | {KEY_VARIABLE: key}
            service = await Service.start(name, station, command, variables, self._logs)
            service.ending.add_done_callback(lambda _: self._news.set())
            self._services.append(service)
            for rank, port in enumerate(ports, len(places)):
                who, log = f"{self._role} rank {rank} on {host.name}", Path(f"{stem}-{rank}.log")
                self._links.append(Link(who, rank, log, service, self._news.set))
                places.append((host.address, port))
        self._patience_s = max(START_S, compute.stall_timeout_s)
        await self._connect(places, key)
        meeting = Meeting(compute, [address for address, _ in places], ranks_port, sys.path)
        await self._run(Call(join, (meeting, make), {}))
        self._patience_s = compute.stall_timeout_s
        self._watch = asyncio.create_task(self._watch_for_loss())

    async def call(
        self,
        method: Callable[Concatenate[Resident, Arguments], Result],
        /,
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> Result:
        """The first rank's result. If it is cancelled, the ranks finish it all the same."""
        result: Result = await self._run(Call(method, arguments, keywords))
        return result

    async def close(self, grace_s: float = EXIT_S) -> None:
        if self._watch and self._watch is not asyncio.current_task():
            self._watch.cancel()
        self._failure = self._failure or RunError(f"the {self._role} has ended")
        for link in self._links:
            link.close()
        with expected(2 * EXIT_S):
            if self._calls:  # then they end by themselves, and torchrun says how
                await asyncio.wait([each.ending for each in self._services], timeout=grace_s)
            await asyncio.gather(*(each.stop() for each in self._services), return_exceptions=True)
        self._scratch.unlink(missing_ok=True)

    async def _connect(self, places: list[tuple[str, int]], key: str) -> None:
        pairs = zip(self._links, places, strict=True)
        connecting = asyncio.gather(*(link.connect(*place, key) for link, place in pairs))
        connecting.add_done_callback(lambda _: self._news.set())
        try:
            await self._until(connecting.done)
        finally:
            connecting.cancel()
            await asyncio.gather(connecting, return_exceptions=True)
        await self._raise_if_lost()

    async def _run(self, call: Call) -> Any:
        async with self._turn:
            await self._raise_if_lost()
            await self._settle()  # a call that was cancelled
            data = framed(call)
            with uninterrupted():
                self._calls += 1
                for link in self._links:
                    link.send(data)
            if error := await self._settle():
                raise error
            answer = self._links[0].answer
            assert isinstance(answer, Returned)
            return answer.value

    async def _settle(self) -> Exception | None:
        """Waits for the newest call. An error that every rank gives leaves them in step, and is
        returned. Any other is their end, and is raised."""

        def have_answered() -> bool:
            return all(link.answers == self._calls for link in self._links)

        def errors() -> list[tuple[Link, Raised]]:
            done = (link for link in self._links if link.answers == self._calls)
            return [(link, link.answer) for link in done if isinstance(link.answer, Raised)]

        await self._until(lambda: have_answered() or bool(errors()))
        if not errors():
            if not have_answered():
                await self._raise_if_lost()
            return None
        (link, raised), late = errors()[0], time.monotonic() + ECHO_S
        await self._until(lambda: have_answered() or time.monotonic() > late, 2 * ECHO_S)
        await self._raise_if_lost()
        error = raised.as_error(link.name, link.log)
        if sum(other.text == raised.text for _, other in errors()) == len(self._links):
            return error
        await self.close()
        raise error

    async def _until(self, condition: Callable[[], bool], patience_s: float = 0) -> None:
        """Or until a rank is lost. It keeps its own deadline, since the run's can't name a rank,
        and does not break into an update."""
        silence, heard = Silence(patience_s or self._patience_s), 0
        while not condition() and not self._lost():
            silence.advance(heard != (heard := sum(link.progress for link in self._links)))
            if silence.is_a_stall:
                busy = [link for link in self._links if link.answers < self._calls]
                error = blame.stall(busy or self._links, silence.timeout_s)
                await self.close(grace_s=0)
                raise error
            beat()
            self._news.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(PULSE_S):
                    await self._news.wait()

    def _lost(self) -> list[Link]:
        return [link for link in self._links if link.is_lost or _has_ended(link.service)]

    async def _watch_for_loss(self) -> None:
        while not self._lost():  # noqa: ASYNC110
            await asyncio.sleep(PULSE_S)
        async with self._turn:
            if not self._failure:
                try:
                    await self._raise_if_lost()
                except RunError as error:
                    self._on_loss(error)

    async def _raise_if_lost(self) -> None:
        if not self._failure and (lost := self._lost()):
            await asyncio.sleep(PULSE_S)  # if torchrun took the rank along, for that to show
            with_node = _has_ended(lost[0].service)
            await self.close()
            raise blame.loss(lost, with_node)
        if self._failure:
            raise self._failure


def _has_ended(service: Service) -> bool:
    return service.ending.done() and not service.ending.cancelled()


async def _free_port(host: Host, taken: set[int]) -> int:
    """A host may offer a port again while nothing listens on it."""
    while (port := await host.free_port()) in taken:
        pass
    taken.add(port)
    return port
