"""One server after another, each brought to the state that the one before should have had."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from orchestrator.errors import RunError
from orchestrator.inference.protocol import Sample, SamplingParams
from orchestrator.inference.replicas.connection import Connection, LostError, Publication, Terms
from orchestrator.inference.replicas.origins import Attached, Launched
from orchestrator.inference.replicas.waves import WaveTickets
from orchestrator.inference.vllm.client import VllmClient
from orchestrator.processes.restarts import Restarts, quoted_lines
from orchestrator.processes.signals import is_stopping

LAST_WORDS_S = 2.0
"""A dying server hangs up before it has exited."""


class Replica:
    def __init__(self, origin: Attached | Launched, terms: Terms) -> None:
        """It begins to start."""
        self._origin, self._terms = origin, terms
        self._waves = WaveTickets(terms.connections)
        self._name = origin.title
        self._restarts = Restarts(self._name)
        self._weights: Publication | None = None
        self._is_closed = False
        self._awake = asyncio.Event()
        self._awake.set()
        self._connecting = asyncio.create_task(origin.connect(terms))

    @property
    def is_starting(self) -> bool:
        return not self._connecting.done()

    async def client(self) -> VllmClient:
        return (await self._connection()).client

    async def sample(
        self, prompt_ids: Sequence[int], params: SamplingParams, episode: str | None, in_wave: bool
    ) -> Sample:
        """Raises `LostError` once a replacement is on its way."""
        await self._awake.wait()
        connection = await self._connection()
        hints: dict[str, Any] = {}
        if self._origin.takes_hints and episode:
            hints["episode"] = episode
        if self._origin.takes_hints and in_wave:
            hints["wave"] = await self._waves.join()
        try:
            return await connection.call(connection.client.sample(prompt_ids, params, hints=hints))
        except LostError:
            self._replace_if_lost()
            raise

    async def publish(self, weights: Publication) -> None:
        self._weights = weights
        await self._settle()

    async def sleep(self) -> None:
        self._awake.clear()
        await self._settle()

    async def wake(self) -> None:
        self._awake.set()
        await self._settle()

    async def close(self) -> None:
        self._is_closed = True
        self._awake.set()
        self._connecting.cancel()
        (connection,) = await asyncio.gather(self._connecting, return_exceptions=True)
        if isinstance(connection, Connection):
            await connection.close()

    @property
    def _is_up(self) -> bool:
        if self._is_closed or self.is_starting or self._connecting.exception():
            return False
        return not self._connecting.result().loss.done()

    async def _settle(self) -> None:
        # A scheduler's signal ends the server too, and leaves only the time for a checkpoint.
        while self._is_up or not is_stopping():
            connection = await self._connection()
            if connection.loss.done() and not self._awake.is_set():
                await connection.close()  # its successor would find the devices taken
                return
            with suppress(LostError):
                await connection.call(self._align(connection))
                return

    async def _align(self, connection: Connection) -> None:
        if not self._awake.is_set():
            await connection.client.sleep()
        if (weights := self._weights) and weights is not connection.weights:
            await connection.client.publish(*weights)
            connection.weights = weights
        if self._awake.is_set():
            await connection.client.wake()

    async def _connection(self) -> Connection:
        self._replace_if_lost()
        return await asyncio.shield(self._connecting)

    def _replace_if_lost(self) -> None:
        if self._is_closed:
            raise RunError(f"{self._name} has been stopped")
        if self.is_starting or not self._awake.is_set():
            return
        if (connection := self._connecting.result()).loss.done():
            self._connecting = asyncio.create_task(self._replace(connection))

    async def _replace(self, lost: Connection) -> Connection:
        while True:
            what_happened, last_lines = await self._bury(lost)
            self._restarts.record(what_happened, last_lines)
            lost = await self._connect_again(what_happened, last_lines)
            try:
                await lost.call(self._align(lost))
            except LostError:
                continue
            except BaseException:
                await lost.close()
                raise
            return lost

    async def _bury(self, lost: Connection) -> tuple[str, str]:
        """What happened, and its last lines."""
        try:
            if not (service := lost.service):
                raise RunError(
                    f"{self._name} at {lost.client.url} {lost.loss.result()}; "
                    "once it is back, go on with `rlrun resume`"
                )
            await asyncio.wait([service.ending], timeout=LAST_WORDS_S)
            reason = service.ending if service.ending.done() else lost.loss
            return reason.result(), service.last_lines()
        finally:
            await lost.close()

    async def _connect_again(self, what_happened: str, last_lines: str) -> Connection:
        try:
            return await self._origin.connect(self._terms)
        except RunError as error:
            event = f"{self._name} {what_happened}. {quoted_lines(last_lines)}"
            raise RunError(f"{event}\nIt can't be replaced: {error}") from None
