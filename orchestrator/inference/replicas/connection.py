"""One server, from the moment that it answers until it is lost."""

import asyncio
import re
from collections.abc import Awaitable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from orchestrator.cluster.service import Service
from orchestrator.http import HttpClient, HttpError
from orchestrator.inference.vllm.client import VllmClient
from orchestrator.inference.vllm.server import ServerGoneError

Result = TypeVar("Result")

CALL_TIMEOUT_S = 7 * 86_400.0
"""A call may take as long as the server makes progress."""
TIDYING_S = 5.0
LOOKS = 4
"""At a busy server, within its patience."""
FROZEN_S = 30.0

_TOKEN_COUNTS = re.compile(r"^vllm:(?:generation|prompt)_tokens_total\b.*$", re.MULTILINE)


class Publication(NamedTuple):
    folder: Path
    version: int


@dataclass(frozen=True)
class Terms:
    """On which each of a run's servers is used."""

    connections: int
    patience_s: float
    """For a server that has work, and shows no progress."""
    version: int = 0
    """Of the weights that it starts with."""

    def client(self, url: str, key: str, is_direct: bool) -> VllmClient:
        return VllmClient(url, key, self.connections, self.version, CALL_TIMEOUT_S, is_direct)


class LostError(Exception):
    """The call was not at fault, and may be made again."""


class Connection:
    def __init__(
        self, client: VllmClient, key: str, patience_s: float, service: Service | None = None
    ) -> None:
        self.client, self.service = client, service
        self.weights: Publication | None = None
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
        raise LostError

    async def close(self) -> None:
        goes_on = not self.service and not self.loss.done()
        self._lose("was stopped")
        for watch in self._watches:
            watch.cancel()
        try:
            if goes_on:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self.client.unload_adapters(), TIDYING_S)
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
        ticks = still_looks = 0
        while still_looks < LOOKS:
            before = self._finished, ticks
            await asyncio.sleep(FROZEN_S / LOOKS)
            ticks = await service.cpu_ticks() if self._under_way else 0
            still_looks = still_looks + 1 if ticks and (self._finished, ticks) == before else 0
        self._lose(f"is frozen: it had work, and used no CPU for {FROZEN_S:g} s")

    async def _notice_shutdown(self) -> None:
        """When its engine dies during an update, vLLM stops listening, but neither answers that
        call nor exits."""
        refusals = 0
        while refusals < LOOKS:
            await asyncio.sleep(FROZEN_S / LOOKS)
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
        pause_s, quiet_s, counts = patience_s / LOOKS, 0.0, ""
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
