"""The driver's side of the ranks: it starts them, calls them, and reports which one failed."""

import asyncio
import logging
import os
import pickle
import secrets
import socket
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
from orchestrator.runtime.child_processes import describe_exit, quote_last_lines, read_last_lines
from orchestrator.runtime.signals import uninterrupted
from orchestrator.training.ranks.messages import (
    KEY_VARIABLE,
    LENGTH,
    STARTUP_MESSAGE,
    Call,
    Heartbeat,
    LogLine,
    Raised,
    Returned,
    encode_call,
)
from orchestrator.training.ranks.rendezvous import Rendezvous, join_ranks
from orchestrator.training.ranks.torchrun import TORCHRUN_VARIABLES, rank_exits, torchrun_command

log = logging.getLogger(__name__)

State = TypeVar("State")
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# After one rank raises, how long to wait for the others to raise too, or for a death to show.
ERROR_GRACE_S = 2.0
EXIT_S = 30.0  # a GPU's memory can take long to be freed
# However short `compute.stall_timeout_s` is, torchrun and then the rank have to import torch.
START_S = 120.0
RETRY_S = 0.05
FROZEN_S = 10 * PULSE_S


class RankConnection(asyncio.Protocol):
    """The driver's connection to one rank. It is a protocol rather than a task, so cancelling a
    call cannot leave a message half read."""

    def __init__(
        self,
        name: str,
        number: int,
        log_file: Path,
        service: Service,
        on_change: Callable[[], None],
    ) -> None:
        self.name, self.number, self.log, self.service = name, number, log_file, service
        self.answers = 0
        self.answer: Returned | Raised | None = None
        """The answer to the last call that the rank has finished."""
        self.is_lost = False
        self.progress = 0
        self.heard_at = time.monotonic()
        self._on_change = on_change
        self._received = bytearray()
        self._transport: asyncio.Transport | None = None

    async def connect(self, address: str, port: int, key: str) -> None:
        """Retries until the rank is listening."""
        while not (connection := await asyncio.to_thread(connect_to_rank, address, port, key)):  # noqa: ASYNC110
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
                self._on_change()

    def connection_lost(self, exc: Exception | None) -> None:
        self.is_lost = True
        self._on_change()


def connect_to_rank(address: str, port: int, key: str) -> socket.socket | None:
    """Returns a socket once both sides have proved that they know the key, and otherwise None."""
    with (
        suppress(OSError, EOFError, AuthenticationError),
        Client((address, port), authkey=key.encode()) as connection,
    ):
        return socket.socket(fileno=os.dup(connection.fileno()))
    return None


class RankGroup(Generic[State]):
    """The ranks that torchrun starts for one model. Each holds a `State`, on which it runs calls.

    Every rank has its own connection to the driver. So an idle rank waits in no collective, and a
    rank that fails can report it while the others are blocked in one. `on_death` is called if a
    rank dies between two calls.
    """

    def __init__(
        self, role: str, logs: Path, on_death: Callable[[Exception], object] = lambda error: None
    ) -> None:
        self._role, self._logs, self._on_death = role, logs, on_death
        self._rendezvous_file = logs / f".{role}-rendezvous"
        self._services: list[Service] = []
        self._ranks: list[RankConnection] = []
        self.is_on_gpu = False
        self._calls = 0
        self._timeout_s = START_S
        self._changed = asyncio.Event()
        self._lock = asyncio.Lock()
        self._failure: Exception | None = None
        self._watch: asyncio.Task[None] | None = None

    @property
    def size(self) -> int:
        return len(self._ranks)

    async def start(
        self,
        nodes: Sequence[DeviceAssignment],
        compute: ComputeConfig,
        build: Callable[[torch.device], State],
    ) -> None:
        """Starts the ranks, each of which builds its state. Call `close` even if this fails."""
        self.is_on_gpu = bool(nodes[0].gpus)
        self._rendezvous_file.unlink(missing_ok=True)
        key, taken = secrets.token_hex(32), set[int]()
        nodes_port, ranks_port = [await _free_port(nodes[0].host, taken) for _ in range(2)]
        stem = self._logs / f"{self._role}-rank"
        addresses: list[tuple[str, int]] = []
        for node, devices in enumerate(nodes):
            host, name = devices.host, f"{self._role} node {node}"
            ports = [await _free_port(host, taken) for _ in range(devices.processes)]
            arguments = str(stem), host.address, *map(str, ports)
            command = torchrun_command(nodes, node, nodes_port, self._rendezvous_file, *arguments)
            variables = TORCHRUN_VARIABLES | {KEY_VARIABLE: key}
            service = await Service.start(name, devices, command, variables, self._logs)
            service.ending.add_done_callback(lambda _: self._changed.set())
            self._services.append(service)
            for number, port in enumerate(ports, len(addresses)):
                label, log = (
                    f"{self._role} rank {number} on {host.name}",
                    Path(f"{stem}-{number}.log"),
                )
                self._ranks.append(RankConnection(label, number, log, service, self._changed.set))
                addresses.append((host.address, port))
        self._timeout_s = max(START_S, compute.stall_timeout_s)
        await self._connect(addresses, key)
        rendezvous = Rendezvous(compute, [address for address, _ in addresses], ranks_port)
        await self._run(Call(join_ranks, (rendezvous, build), {}))
        self._timeout_s = compute.stall_timeout_s
        self._watch = asyncio.create_task(self._watch_for_death())

    async def call(
        self,
        method: Callable[Concatenate[State, Arguments], Result],
        /,
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> Result:
        """Runs the method on every rank, and returns the result of rank 0. If the call is
        cancelled, the ranks still finish it."""
        result: Result = await self._run(Call(method, arguments, keywords))
        return result

    async def close(self, grace_s: float = EXIT_S) -> None:
        if self._watch and self._watch is not asyncio.current_task():
            self._watch.cancel()
        self._failure = self._failure or RunError(f"the {self._role} has ended")
        for rank in self._ranks:
            rank.close()
        with expected_wait(2 * EXIT_S):
            if self._calls:  # then the ranks exit by themselves, and torchrun reports how
                await asyncio.wait([each.ending for each in self._services], timeout=grace_s)
            await asyncio.gather(*(each.stop() for each in self._services), return_exceptions=True)
        self._rendezvous_file.unlink(missing_ok=True)

    async def _connect(self, addresses: list[tuple[str, int]], key: str) -> None:
        pairs = zip(self._ranks, addresses, strict=True)
        connecting = asyncio.gather(*(rank.connect(*address, key) for rank, address in pairs))
        connecting.add_done_callback(lambda _: self._changed.set())
        try:
            await self._wait_until(connecting.done)
        finally:
            connecting.cancel()
            await asyncio.gather(connecting, return_exceptions=True)
        await self._raise_if_lost()

    async def _run(self, call: Call) -> Any:
        async with self._lock:
            await self._raise_if_lost()
            await self._wait_for_answers()  # an earlier call may have been cancelled
            data = encode_call(call)
            with uninterrupted():
                self._calls += 1
                for rank in self._ranks:
                    rank.send(data)
            if error := await self._wait_for_answers():
                raise error
            answer = self._ranks[0].answer
            assert isinstance(answer, Returned)
            return answer.value

    async def _wait_for_answers(self) -> Exception | None:
        """Waits for the last call. If all ranks raise the same error they are still in step, and
        the error is returned. Any other error stops them, and is raised."""

        def have_answered() -> bool:
            return all(rank.answers == self._calls for rank in self._ranks)

        def errors() -> list[tuple[RankConnection, Raised]]:
            done = (rank for rank in self._ranks if rank.answers == self._calls)
            return [(rank, rank.answer) for rank in done if isinstance(rank.answer, Raised)]

        await self._wait_until(lambda: have_answered() or bool(errors()))
        if not errors():
            if not have_answered():
                await self._raise_if_lost()
            return None
        (rank, raised), late = errors()[0], time.monotonic() + ERROR_GRACE_S
        await self._wait_until(
            lambda: have_answered() or time.monotonic() > late, 2 * ERROR_GRACE_S
        )
        await self._raise_if_lost()
        error = raised.as_error(rank.name, rank.log)
        if sum(other.text == raised.text for _, other in errors()) == len(self._ranks):
            return error
        await self.close()
        raise error

    async def _wait_until(self, condition: Callable[[], bool], timeout_s: float = 0) -> None:
        """Waits until the condition holds or a rank is lost. It has its own stall timer, because
        the run's watchdog cannot name a rank, and does not interrupt an update."""
        timer, heard = StallTimer(timeout_s or self._timeout_s), 0
        while not condition() and not self._lost():
            timer.advance(heard != (heard := sum(rank.progress for rank in self._ranks)))
            if timer.has_stalled:
                busy = [rank for rank in self._ranks if rank.answers < self._calls]
                error = _stall_error(busy or self._ranks, timer.timeout_s)
                await self.close(grace_s=0)
                raise error
            beat()
            self._changed.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(PULSE_S):
                    await self._changed.wait()

    def _lost(self) -> list[RankConnection]:
        return [rank for rank in self._ranks if rank.is_lost or _has_ended(rank.service)]

    async def _watch_for_death(self) -> None:
        while not self._lost():  # noqa: ASYNC110
            await asyncio.sleep(PULSE_S)
        async with self._lock:
            if not self._failure:
                try:
                    await self._raise_if_lost()
                except RunError as error:
                    self._on_death(error)

    async def _raise_if_lost(self) -> None:
        if not self._failure and (lost := self._lost()):
            await asyncio.sleep(PULSE_S)  # if torchrun itself has died, this lets that show
            with_node = _has_ended(lost[0].service)
            await self.close()
            raise _death_error(lost, with_node)
        if self._failure:
            raise self._failure


def _has_ended(service: Service) -> bool:
    return service.ending.done() and not service.ending.cancelled()


async def _free_port(host: Host, taken: set[int]) -> int:
    """Skips the ports in `taken`, which a host may offer again while nothing listens on them."""
    while (port := await host.free_port()) in taken:
        pass
    taken.add(port)
    return port


def _death_error(lost: list[RankConnection], with_node: bool) -> RunError:
    """Names the rank that died first. Call it after all ranks have been stopped, since only then
    does torchrun report how each one exited."""
    service, by_number = lost[0].service, {rank.number: rank for rank in lost}
    for number, ending in rank_exits(service).items():
        if number in by_number:
            return _with_last_lines(by_number[number], ending)
    if with_node and service.ending.result() != describe_exit(0):
        return service.failure()
    return _with_last_lines(lost[0], "has ended")


def _stall_error(busy: list[RankConnection], seconds: float) -> RunError:
    quietest = min(busy, key=lambda rank: rank.heard_at)
    is_frozen = time.monotonic() - quietest.heard_at > min(FROZEN_S, seconds / 2)
    rank, state = (quietest, "is frozen, and ") if is_frozen else (busy[0], "")
    return _with_last_lines(
        rank,
        f"{state}has made no progress for {seconds:g} s (if that is only slow, raise "
        "compute.stall_timeout_s)",
    )


def _with_last_lines(rank: RankConnection, event: str) -> RunError:
    lines = read_last_lines(rank.log)
    lines = lines[max(0, lines.rfind(STARTUP_MESSAGE)) :]  # earlier lines are an earlier launch's
    return RunError(f"{rank.name} {event}; see {rank.log}. {quote_last_lines(lines)}")
