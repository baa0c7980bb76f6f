"""The driver's side of the ranks: it starts them, calls them, and reports which one failed."""

import asyncio
import logging
import os
import pickle
import secrets
import socket
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client
from pathlib import Path
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

import torch

from orchestrator.cluster.base import DeviceAssignment, Host, Service
from orchestrator.config.compute import ComputeConfig
from orchestrator.errors import RunError
from orchestrator.heartbeat import PULSE_S, StallTimer, beat, expected_wait
from orchestrator.runtime.child_processes import describe_exit, last_lines, quote_last_lines
from orchestrator.runtime.signals import uninterrupted
from orchestrator.training.ranks import torchrun
from orchestrator.training.ranks.messages import (
    KEY_VARIABLE,
    LENGTH,
    STARTUP_MESSAGE,
    Call,
    Heartbeat,
    LogLine,
    Raised,
    Returned,
    encode_message,
)
from orchestrator.training.ranks.rendezvous import Rendezvous, join_ranks

log = logging.getLogger(__name__)

RETRY_S = 0.05


class RankConnection(asyncio.Protocol):
    """It has no task of its own, so a call that is cancelled leaves it in order."""

    def __init__(
        self, name: str, rank: int, own_log: Path, service: Service, on_news: Callable[[], None]
    ) -> None:
        self.name, self.rank, self.log, self.service = name, rank, own_log, service
        self.answers = 0
        self.answer: Returned | Raised | None = None
        """To the newest call that it has finished."""
        self.is_lost = False
        self.progress = 0
        self.heard_at = time.monotonic()
        self._on_news = on_news
        self._received = bytearray()
        self._transport: asyncio.Transport | None = None

    async def connect(self, address: str, port: int, key: str) -> None:
        """Tries until the rank listens."""
        while not (connection := await asyncio.to_thread(_dial, address, port, key)):  # noqa: ASYNC110
            await asyncio.sleep(RETRY_S)
        loop = asyncio.get_running_loop()
        self._transport, _ = await loop.create_connection(lambda: self, sock=connection)

    def send(self, data: bytes) -> None:
        assert self._transport
        self._transport.write(data)

    def close(self) -> None:
        if self._transport:
            self._transport.abort()

    def data_received(self, data: bytes) -> None:
        self.heard_at = time.monotonic()
        self._received += data
        while len(self._received) >= LENGTH.size:
            end = LENGTH.size + LENGTH.unpack_from(self._received)[0]
            if len(self._received) < end:
                return
            message = pickle.loads(self._received[LENGTH.size : end])
            del self._received[:end]
            if not isinstance(message, Heartbeat) or message.has_progressed:
                self.progress += 1
            if isinstance(message, LogLine):
                log.log(message.level, "%s", message.text)
            elif isinstance(message, Returned | Raised):
                self.answers, self.answer = self.answers + 1, message
                self._on_news()

    def connection_lost(self, exc: Exception | None) -> None:
        self.is_lost = True
        self._on_news()


def _dial(address: str, port: int, key: str) -> socket.socket | None:
    with (
        suppress(OSError, EOFError, AuthenticationError),
        Client((address, port), authkey=key.encode()) as connection,
    ):
        return socket.socket(fileno=os.dup(connection.fileno()))
    return None


FROZEN_S = 10 * PULSE_S


def _death_error(lost: list[RankConnection], with_node: bool) -> RunError:
    """Once all have been stopped, since only then does torchrun say how a rank ended."""
    service, by_rank = lost[0].service, {link.rank: link for link in lost}
    for rank, ending in torchrun.rank_exits(service).items():
        if rank in by_rank:
            return _with_last_lines(by_rank[rank], ending)
    if with_node and service.ending.result() != describe_exit(0):
        return service.failure()
    return _with_last_lines(lost[0], "has ended")


def _stall_error(busy: list[RankConnection], seconds: float) -> RunError:
    quietest = min(busy, key=lambda link: link.heard_at)
    is_frozen = time.monotonic() - quietest.heard_at > min(FROZEN_S, seconds / 2)
    link, state = (quietest, "is frozen, and ") if is_frozen else (busy[0], "")
    return _with_last_lines(
        link,
        f"{state}has made no progress for {seconds:g} s (if that is only slow, raise "
        "compute.stall_timeout_s)",
    )


def _with_last_lines(link: RankConnection, event: str) -> RunError:
    lines = ""
    with suppress(OSError), link.log.open("rb") as file:
        lines = last_lines(file.fileno())
    lines = lines[max(0, lines.rfind(STARTUP_MESSAGE)) :]  # those before are an earlier launch's
    return RunError(f"{link.name} {event}; see {link.log}. {quote_last_lines(lines)}")


State = TypeVar("State")
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# After one rank's error, for the others to give the same, or for the death behind it to show.
ERROR_GRACE_S = 2.0
EXIT_S = 30.0  # a GPU's memory can take long to be given back
# However short `compute.stall_timeout_s` is, two processes in turn have to import torch.
START_S = 120.0


class RankGroup(Generic[State]):
    """Each has a connection of its own, so an idle one waits in no collective, and one that fails
    can say so while the others do. `on_loss` is told of a death between two calls."""

    def __init__(
        self, role: str, logs: Path, on_loss: Callable[[Exception], object] = lambda error: None
    ) -> None:
        self._role, self._logs, self._on_loss = role, logs, on_loss
        self._scratch = logs / f".{role}-meeting"
        self._services: list[Service] = []
        self._links: list[RankConnection] = []
        self._calls = 0
        self._patience_s = START_S
        self._news = asyncio.Event()
        self._turn = asyncio.Lock()
        self._failure: Exception | None = None
        self._watch: asyncio.Task[None] | None = None

    async def start(
        self,
        stations: Sequence[DeviceAssignment],
        compute: ComputeConfig,
        make: Callable[[torch.device], State],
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
                self._links.append(RankConnection(who, rank, log, service, self._news.set))
                places.append((host.address, port))
        self._patience_s = max(START_S, compute.stall_timeout_s)
        await self._connect(places, key)
        meeting = Rendezvous(compute, [address for address, _ in places], ranks_port, sys.path)
        await self._run(Call(join_ranks, (meeting, make), {}))
        self._patience_s = compute.stall_timeout_s
        self._watch = asyncio.create_task(self._watch_for_loss())

    async def call(
        self,
        method: Callable[Concatenate[State, Arguments], Result],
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
        with expected_wait(2 * EXIT_S):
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
            data = encode_message(call)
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

        def errors() -> list[tuple[RankConnection, Raised]]:
            done = (link for link in self._links if link.answers == self._calls)
            return [(link, link.answer) for link in done if isinstance(link.answer, Raised)]

        await self._until(lambda: have_answered() or bool(errors()))
        if not errors():
            if not have_answered():
                await self._raise_if_lost()
            return None
        (link, raised), late = errors()[0], time.monotonic() + ERROR_GRACE_S
        await self._until(lambda: have_answered() or time.monotonic() > late, 2 * ERROR_GRACE_S)
        await self._raise_if_lost()
        error = raised.as_error(link.name, link.log)
        if sum(other.text == raised.text for _, other in errors()) == len(self._links):
            return error
        await self.close()
        raise error

    async def _until(self, condition: Callable[[], bool], patience_s: float = 0) -> None:
        """Or until a rank is lost. It keeps its own deadline, since the run's can't name a rank,
        and does not break into an update."""
        silence, heard = StallTimer(patience_s or self._patience_s), 0
        while not condition() and not self._lost():
            silence.advance(heard != (heard := sum(link.progress for link in self._links)))
            if silence.is_a_stall:
                busy = [link for link in self._links if link.answers < self._calls]
                error = _stall_error(busy or self._links, silence.timeout_s)
                await self.close(grace_s=0)
                raise error
            beat()
            self._news.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(PULSE_S):
                    await self._news.wait()

    def _lost(self) -> list[RankConnection]:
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
            raise _death_error(lost, with_node)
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
