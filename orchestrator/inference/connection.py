"""Starts or attaches to one inference server, and notices when it dies or hangs."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from orchestrator.cluster.base import DeviceAssignment, Service, ServiceEndedError
from orchestrator.errors import RunError
from orchestrator.inference.server import (
    ClientOptions,
    ServerClient,
    ServerCommand,
    ServerGoneError,
    ServerKind,
)
from orchestrator.runtime.child_processes import quote_last_lines
from orchestrator.runtime.concurrency import finishes_within, race
from orchestrator.runtime.http import HttpError

Result = TypeVar("Result")
MakeCommand = Callable[[str, int, str], ServerCommand]
"""Makes a server's command from its address, port and key."""

START_POLL_S = 0.1
MIN_START_S = 600.0
PORT_TRIES = 3
FROZEN_S = 30.0
POLLS_PER_TIMEOUT = 4
CLEANUP_TIMEOUT_S = 5.0


class WeightUpdate(NamedTuple):
    folder: Path
    version: int


class ConnectionLostError(Exception):
    """The server was lost during a call, which may be made again on another."""


class ServerConnection:
    """One server, from the moment that it first answers until it is lost."""

    def __init__(
        self, client: ServerClient, stall_timeout_s: float, service: Service | None = None
    ) -> None:
        """`service` is the server's process, if the run started it."""
        self.client, self.service = client, service
        self.weights: WeightUpdate | None = None
        self.loss: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        """Resolves to a description of how the server was lost."""
        self._in_flight = self._finished = 0
        self._cpu_seconds = 0.0
        self._token_counts: object = None
        stalled = f"made no progress for {stall_timeout_s:g} s (compute.stall_timeout_s)"
        watches = [self._watch(self._computes_tokens, stall_timeout_s, stalled)]
        if service:
            frozen = f"is frozen: it had work, and used no CPU for {FROZEN_S:g} s"
            shut_down = "has shut down, and left a call unanswered"
            watches += [
                self._watch(partial(self._uses_cpu, service), FROZEN_S, frozen),
                self._watch(self._is_serving, FROZEN_S, shut_down),
            ]
            service.ending.add_done_callback(lambda _: self._lose("has ended"))
        self._watches = [asyncio.create_task(watch) for watch in watches]

    async def call(self, work: Awaitable[Result]) -> Result:
        """Awaits a call of the client. Raises `ConnectionLostError` once the server is lost."""
        self._in_flight += 1
        try:
            result = await race(work, self.loss, ConnectionLostError)
        except ServerGoneError as error:
            self._lose(f"stopped serving ({error})")
            raise ConnectionLostError from None
        finally:
            self._in_flight -= 1
        self._finished += 1
        return result

    async def close(self) -> None:
        outlives_run = not self.service and not self.loss.done()
        self._lose("was stopped")
        for watch in self._watches:
            watch.cancel()
        try:
            if outlives_run:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self.client.unload_adapters(), CLEANUP_TIMEOUT_S)
            await self.client.close()
        finally:
            if self.service:
                await self.service.stop()

    def _lose(self, reason: str) -> None:
        if not self.loss.done():
            self.loss.set_result(reason)

    async def _watch(
        self, shows_life: Callable[[float], Awaitable[bool]], limit_s: float, reason: str
    ) -> None:
        """Gives up on a server that has work, but neither finishes any nor shows life.

        Time is counted in polls and not read from a clock, so that a driver that was suspended or
        busy does not blame the server."""
        pause_s, quiet_s = limit_s / POLLS_PER_TIMEOUT, 0.0
        poll_timeout_s = 2 * pause_s
        while quiet_s < limit_s:
            finished = self._finished
            await asyncio.sleep(pause_s)
            quiet_s += pause_s
            try:
                is_healthy = not self._in_flight or await shows_life(poll_timeout_s)
            except HttpError as error:
                is_healthy = not self._in_flight
                if error.kind == "timeout":
                    quiet_s += poll_timeout_s
            if is_healthy or self._finished != finished:
                quiet_s = 0.0
        self._lose(reason)

    async def _computes_tokens(self, timeout_s: float) -> bool:
        """A health check would not do, since vLLM answers it even while its engine hangs."""
        before, self._token_counts = self._token_counts, await self.client.token_counts(timeout_s)
        return self._token_counts != before

    async def _uses_cpu(self, service: Service, _timeout_s: float) -> bool:
        """A busy server may be slow to answer, but it uses CPU even while it waits for a GPU."""
        before, self._cpu_seconds = self._cpu_seconds, await service.cpu_seconds()
        return self._cpu_seconds != before or not self._cpu_seconds  # 0 means that it is not known

    async def _is_serving(self, timeout_s: float) -> bool:
        """If its engine dies during an update, vLLM stops listening, but does not exit."""
        return not await self.client.has_shut_down(timeout_s)


@dataclass(frozen=True)
class AttachedServer:
    """A server that is already running, at `topology.url`."""

    kind: ServerKind
    url: str
    key: str = field(repr=False)
    title = "the sampling server"
    accepts_hints = True
    """It may be `rlrun serve` whatever its kind, and other servers ignore unknown fields."""

    async def connect(self, options: ClientOptions) -> ServerConnection:
        client = self.kind.client(self.url, self.key, options, is_direct=False)
        try:
            await client.start()
        except BaseException:
            await client.close()
            raise
        return ServerConnection(client, options.stall_timeout_s)


@dataclass(frozen=True)
class LaunchedServer:
    """A server that the run starts. Each `connect` starts a new process."""

    kind: ServerKind
    name: str
    devices: DeviceAssignment
    command: MakeCommand
    logs: Path

    @property
    def title(self) -> str:
        return f"{self.name} on {self.devices.host.name}"

    @property
    def accepts_hints(self) -> bool:
        return self.kind.accepts_hints

    async def connect(self, options: ClientOptions) -> ServerConnection:
        # Another program may take a free port before the server has bound it.
        for _ in range(PORT_TRIES - 1):
            try:
                return await self._launch(options)
            except ServiceEndedError as error:
                if "address already in use" not in str(error).lower():
                    raise
        return await self._launch(options)

    async def _launch(self, options: ClientOptions) -> ServerConnection:
        address, key = self.devices.host.address, secrets.token_hex(24)
        port = await self.devices.host.free_port()
        command, variables = self.command(address, port, key)
        url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
        deadline_s = max(options.stall_timeout_s, MIN_START_S)
        async with AsyncExitStack() as on_failure:
            service = await Service.start(self.name, self.devices, command, variables, self.logs)
            on_failure.push_async_callback(service.stop)
            client = self.kind.client(url, key, options, is_direct=True)
            on_failure.push_async_callback(client.close)
            starting = asyncio.ensure_future(service.while_alive(_until_it_answers(client)))
            on_failure.callback(starting.cancel)
            if not await finishes_within(starting, deadline_s):
                raise RunError(
                    f"{service.name} did not answer within {deadline_s:g} s of its start. If it "
                    f"is just slow, raise compute.stall_timeout_s; see {service.log}. "
                    + quote_last_lines(service.last_lines())
                )
            starting.result()
            on_failure.pop_all()
        return ServerConnection(client, options.stall_timeout_s, service)


async def _until_it_answers(client: ServerClient) -> None:
    """`start` sends our key, which another server that has taken the port would refuse."""
    while True:
        with suppress(RunError):
            if await client.is_alive():
                return await client.start()
        await asyncio.sleep(START_POLL_S)
