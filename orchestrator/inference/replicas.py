"""One `Engine` over several inference servers, each of which is replaced when it fails."""

import asyncio
import secrets
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from orchestrator.errors import RunError
from orchestrator.inference.connection import (
    AttachedServer,
    ClientOptions,
    ConnectionLostError,
    LaunchedServer,
    ServerConnection,
    WeightUpdate,
)
from orchestrator.inference.engine import EpisodeCache, NewWeights, Sample, SamplingParams
from orchestrator.inference.vllm.client import VllmClient
from orchestrator.records import ModelInput
from orchestrator.runtime.child_processes import RestartCounter, quote_last_lines
from orchestrator.runtime.concurrency import map_concurrently
from orchestrator.runtime.signals import is_stopping


@dataclass
class _OpenBatch:
    id: str = field(default_factory=lambda: secrets.token_hex(8))
    size: int = 0


class BatchTagger:
    def __init__(self, max_size: int) -> None:
        """No more than there are connections, or the first would wait for the last in vain."""
        self._max_size = max_size
        self._open: _OpenBatch | None = None

    async def join(self) -> dict[str, Any]:
        if not self._open or self._open.size == self._max_size:
            self._open = _OpenBatch()
        wave, position = self._open, self._open.size
        wave.size += 1
        try:
            await asyncio.sleep(0)  # for the rest of this turn's requests
        finally:
            if self._open is wave:
                self._open = None
        return {"id": wave.id, "size": wave.size, "position": position}


EXIT_WAIT_S = 2.0
"""A dying server hangs up before it has exited."""


class Replica:
    def __init__(self, origin: AttachedServer | LaunchedServer, terms: ClientOptions) -> None:
        """It begins to start."""
        self._origin, self._terms = origin, terms
        self._waves = BatchTagger(terms.connections)
        self._name = origin.title
        self._restarts = RestartCounter(self._name)
        self._weights: WeightUpdate | None = None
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
        self, prompt: ModelInput, params: SamplingParams, episode: str | None, in_wave: bool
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
            return await connection.call(connection.client.sample(prompt, params, hints=hints))
        except ConnectionLostError:
            self._replace_if_lost()
            raise

    async def update_weights(self, weights: WeightUpdate) -> None:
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
        if isinstance(connection, ServerConnection):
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
            with suppress(ConnectionLostError):
                await connection.call(self._align(connection))
                return

    async def _align(self, connection: ServerConnection) -> None:
        if not self._awake.is_set():
            await connection.client.sleep()
        if (weights := self._weights) and weights is not connection.weights:
            await connection.client.update_weights(*weights)
            connection.weights = weights
        if self._awake.is_set():
            await connection.client.wake()

    async def _connection(self) -> ServerConnection:
        self._replace_if_lost()
        return await asyncio.shield(self._connecting)

    def _replace_if_lost(self) -> None:
        if self._is_closed:
            raise RunError(f"{self._name} has been stopped")
        if self.is_starting or not self._awake.is_set():
            return
        if (connection := self._connecting.result()).loss.done():
            self._connecting = asyncio.create_task(self._replace(connection))

    async def _replace(self, lost: ServerConnection) -> ServerConnection:
        while True:
            what_happened, last_lines = await self._bury(lost)
            self._restarts.record(what_happened, last_lines)
            lost = await self._connect_again(what_happened, last_lines)
            try:
                await lost.call(self._align(lost))
            except ConnectionLostError:
                continue
            except BaseException:
                await lost.close()
                raise
            return lost

    async def _bury(self, lost: ServerConnection) -> tuple[str, str]:
        """What happened, and its last lines."""
        try:
            if not (service := lost.service):
                raise RunError(
                    f"{self._name} at {lost.client.url} {lost.loss.result()}; "
                    "once it is back, go on with `rlrun resume`"
                )
            await asyncio.wait([service.ending], timeout=EXIT_WAIT_S)
            reason = service.ending if service.ending.done() else lost.loss
            return reason.result(), service.last_lines()
        finally:
            await lost.close()

    async def _connect_again(self, what_happened: str, last_lines: str) -> ServerConnection:
        try:
            return await self._origin.connect(self._terms)
        except RunError as error:
            event = f"{self._name} {what_happened}. {quote_last_lines(last_lines)}"
            raise RunError(f"{event}\nIt can't be replaced: {error}") from None


MAX_AFFINITIES = 65_536


class Router:
    """It goes by the order of its calls alone, so the same requests take the same routes."""

    def __init__(self, replicas: int, max_affinities: int = MAX_AFFINITIES) -> None:
        self._loads = [0] * replicas
        self._homes: OrderedDict[str, int] = OrderedDict()
        self._max_affinities = max_affinities

    @contextmanager
    def route(self, affinity: str, avoided: Collection[int] = ()) -> Iterator[int]:
        """A replica's number, which bears the load until the block ends."""
        everyone = range(len(self._loads))
        number = self._homes.pop(affinity, None)
        if number is None or (number in avoided and len(avoided) < len(everyone)):
            number = min(everyone, key=lambda each: (each in avoided, self._loads[each]))
        if affinity:
            self._homes[affinity] = number
            if len(self._homes) > self._max_affinities:
                self._homes.popitem(last=False)
        self._loads[number] += 1
        try:
            yield number
        finally:
            self._loads[number] -= 1

    def forget(self) -> None:
        self._homes.clear()


Result = TypeVar("Result")


class ReplicaSet:
    def __init__(
        self,
        origins: Sequence[AttachedServer | LaunchedServer],
        terms: ClientOptions,
        shares_devices: bool = False,
    ) -> None:
        """They begin to start. Only those that share a trainer's devices ever sleep."""
        self._replicas = [Replica(origin, terms) for origin in origins]
        self._router = Router(len(origins))
        self._shares_devices = shares_devices
        self.in_waves = False
        """Whether what is batched with what must not depend on timing."""
        self.has_adapter = self.has_new_weights = False
        """What has been published to them."""

    async def clients(self) -> list[VllmClient]:
        """Once all are up."""
        return await self._each(Replica.client)

    async def sample(
        self,
        prompt: ModelInput,
        params: SamplingParams,
        affinity: str = "",
        cache: EpisodeCache | None = None,
        on_token: Callable[[int], None] | None = None,
    ) -> Sample:
        """`on_token` is called once the reply is whole."""
        if cache and cache.state is None:
            cache.state = secrets.token_hex(8)  # the name under which a server keeps it
        sample = await self._sample(prompt, params, affinity, cache.state if cache else None)
        if on_token:
            for token in sample.token_ids:
                on_token(token)
        return sample

    async def update_weights(self, weights: NewWeights, version: int) -> None:
        assert isinstance(weights, Path)
        if (weights / "adapter_config.json").is_file():
            self.has_adapter = True
        else:
            self.has_new_weights = True
        if self.in_waves:  # a resumed run would not know the routes so far
            self._router.forget()
        publication = WeightUpdate(weights, version)
        await self._each(lambda replica: replica.update_weights(publication))

    async def sleep(self) -> None:
        if self._shares_devices:
            await self._each(Replica.sleep)

    async def wake(self) -> None:
        if self._shares_devices:
            await self._each(Replica.wake)

    async def close(self) -> None:
        await self._each(Replica.close)

    async def _sample(
        self, prompt: ModelInput, params: SamplingParams, affinity: str, episode: str | None
    ) -> Sample:
        while True:
            starting = {n for n, replica in enumerate(self._replicas) if replica.is_starting}
            with (
                self._router.route(affinity, () if self.in_waves else starting) as number,
                suppress(ConnectionLostError),
            ):
                replica = self._replicas[number]
                return await replica.sample(prompt, params, episode, self.in_waves)

    async def _each(self, work: Callable[[Replica], Awaitable[Result]]) -> list[Result]:
        return await map_concurrently(work, self._replicas, len(self._replicas))
