"""Starts or attaches to one inference server, and notices when it dies or hangs."""

import asyncio
import re
import secrets
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from orchestrator.cluster.base import DeviceAssignment, Service, ServiceEndedError
from orchestrator.errors import RunError
from orchestrator.inference.vllm.api import ServerGoneError
from orchestrator.inference.vllm.client import VllmClient
from orchestrator.runtime.child_processes import quote_last_lines
from orchestrator.runtime.concurrency import finishes_within
from orchestrator.runtime.http import HttpClient, HttpError

Result = TypeVar("Result")

CALL_TIMEOUT_S = 7 * 86_400.0
"""A call may take as long as the server makes progress."""
CLEANUP_TIMEOUT_S = 5.0
POLLS_PER_TIMEOUT = 4
"""At a busy server, within its patience."""
FROZEN_S = 30.0

_TOKEN_COUNTS = re.compile(r"^vllm:(?:generation|prompt)_tokens_total\b.*$", re.MULTILINE)


class WeightUpdate(NamedTuple):
    folder: Path
    version: int


@dataclass(frozen=True)
class ClientOptions:
    """On which each of a run's servers is used."""

    connections: int
    patience_s: float
    """For a server that has work, and shows no progress."""
    version: int = 0
    """Of the weights that it starts with."""

    def client(self, url: str, key: str, is_direct: bool) -> VllmClient:
        return VllmClient(url, key, self.connections, self.version, CALL_TIMEOUT_S, is_direct)


class ConnectionLostError(Exception):
    """The call was not at fault, and may be made again."""


class ServerConnection:
    def __init__(
        self, client: VllmClient, key: str, patience_s: float, service: Service | None = None
    ) -> None:
        self.client, self.service = client, service
        self.weights: WeightUpdate | None = None
        self.loss: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        """What happened to it."""
        self._metrics = HttpClient(client.url, 1, key, is_direct=service is not None)
        self._under_way = self._finished = 0
        self._watches = [asyncio.create_task(self._notice_stall(patience_s))]
        if service:
            self._watches.append(asyncio.create_task(self._notice_freeze(service)))
            self._watches.append(asyncio.create_task(self._notice_shutdown()))
            service.ending.add_done_callback(lambda _: self._lose("has ended"))

    async def call(self, work: Awaitable[Result]) -> Result:
        """Raises `LostError` as soon as the server is."""
        task = asyncio.ensure_future(work)
        self._under_way += 1
        try:
            either: list[asyncio.Future[Any]] = [task, self.loss]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if task.done():
                self._finished += 1
                return task.result()
        except ServerGoneError as error:
            self._lose(f"stopped serving ({error})")
        finally:
            self._under_way -= 1
            task.cancel()
        raise ConnectionLostError

    async def close(self) -> None:
        goes_on = not self.service and not self.loss.done()
        self._lose("was stopped")
        for watch in self._watches:
            watch.cancel()
        try:
            if goes_on:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self.client.unload_adapters(), CLEANUP_TIMEOUT_S)
            await self._metrics.close()
            await self.client.close()
        finally:
            if self.service:
                await self.service.stop()

    def _lose(self, what_happened: str) -> None:
        if not self.loss.done():
            self.loss.set_result(what_happened)

    async def _notice_freeze(self, service: Service) -> None:
        """A busy server may be slow to answer, but it computes, even while it waits for a GPU."""
        cpu_s, still_looks = 0.0, 0
        while still_looks < POLLS_PER_TIMEOUT:
            before = self._finished, cpu_s
            await asyncio.sleep(FROZEN_S / POLLS_PER_TIMEOUT)
            cpu_s = await service.cpu_seconds() if self._under_way else 0
            still_looks = still_looks + 1 if cpu_s and (self._finished, cpu_s) == before else 0
        self._lose(f"is frozen: it had work, and used no CPU for {FROZEN_S:g} s")

    async def _notice_shutdown(self) -> None:
        """When its engine dies during an update, vLLM stops listening, but neither answers that
        call nor exits."""
        refusals = 0
        while refusals < POLLS_PER_TIMEOUT:
            await asyncio.sleep(FROZEN_S / POLLS_PER_TIMEOUT)
            refusals = refusals + 1 if self._under_way and await self._is_down() else 0
        self._lose("has shut down, and left a call unanswered")

    async def _is_down(self) -> bool:
        try:
            await self._metrics.request("GET", "/health", timeout_s=FROZEN_S, may_be_text=True)
        except HttpError as error:
            return error.kind == "unreachable" or error.status == 503
        return False

    async def _notice_stall(self, patience_s: float) -> None:
        """By its count of tokens, since vLLM answers `/health` even while its engine hangs. Looks
        are counted and not seconds, so that a suspended or busy driver blames no server."""
        pause_s, quiet_s, counts = patience_s / POLLS_PER_TIMEOUT, 0.0, ""
        while quiet_s < patience_s:
            before = self._finished, counts
            await asyncio.sleep(pause_s)
            quiet_s += pause_s
            if self._under_way:
                try:
                    counts = await self._token_counts(2 * pause_s)
                except HttpError as error:
                    quiet_s += 2 * pause_s * (error.kind == "timeout")
            if not self._under_way or (self._finished, counts) != before:
                quiet_s = 0.0
        self._lose(f"made no progress for {patience_s:g} s (compute.stall_timeout_s)")

    async def _token_counts(self, timeout_s: float) -> str:
        text = await self._metrics.request("GET", "/metrics", timeout_s=timeout_s, may_be_text=True)
        return "\n".join(_TOKEN_COUNTS.findall(str(text)))


POLL_S = 0.1
MIN_START_S = 600.0
PORT_TRIES = 3

MakeCommand = Callable[[str, int, str], tuple[Sequence[str], Mapping[str, str]]]
"""From an address, a port and a key, to a command line and its variables."""


@dataclass(frozen=True)
class AttachedServer:
    url: str
    key: str = field(repr=False)
    title = "the sampling server"
    takes_hints = True
    """It may be `rlrun serve`, and vLLM passes over fields that it doesn't know."""

    async def connect(self, terms: ClientOptions) -> ServerConnection:
        client = terms.client(self.url, self.key, is_direct=False)
        try:
            await client.start()
        except BaseException:
            await client.close()
            raise
        return ServerConnection(client, self.key, terms.patience_s)


@dataclass(frozen=True)
class LaunchedServer:
    name: str
    station: DeviceAssignment
    command: MakeCommand
    logs: Path
    takes_hints: bool = True

    @property
    def title(self) -> str:
        return f"{self.name} on {self.station.host.name}"

    async def connect(self, terms: ClientOptions) -> ServerConnection:
        for _ in range(PORT_TRIES - 1):
            try:
                return await self._launch(terms)
            except ServiceEndedError as error:
                if "address already in use" not in str(error).lower():
                    raise
        return await self._launch(terms)

    async def _launch(self, terms: ClientOptions) -> ServerConnection:
        address, key = self.station.host.address, secrets.token_hex(24)
        port = await self.station.host.free_port()
        command, variables = self.command(address, port, key)
        url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
        async with AsyncExitStack() as undoing:
            service = await Service.start(self.name, self.station, command, variables, self.logs)
            undoing.push_async_callback(service.stop)
            client = terms.client(url, key, is_direct=True)
            undoing.push_async_callback(client.close)
            starting = asyncio.ensure_future(service.while_alive(_until_it_answers(client)))
            undoing.callback(starting.cancel)
            if not await finishes_within(
                starting, deadline_s := max(terms.patience_s, MIN_START_S)
            ):
                raise RunError(
                    f"{service.name} did not answer within {deadline_s:g} s of its start. If that "
                    f"is only slow, raise compute.stall_timeout_s; see {service.log}. "
                    + quote_last_lines(service.last_lines())
                )
            starting.result()
            undoing.pop_all()
        return ServerConnection(client, key, terms.patience_s, service)


async def _until_it_answers(client: VllmClient) -> None:
    """With our key, which a server that has taken the port meanwhile refuses."""
    while True:
        with suppress(RunError):
            if await client.is_alive():
                return await client.start()
        await asyncio.sleep(POLL_S)
