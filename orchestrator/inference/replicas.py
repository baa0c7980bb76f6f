"""One `Engine` over several inference servers, each of which is replaced when it fails."""

import asyncio
import secrets
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from orchestrator.errors import RunError
from orchestrator.inference.connection import (
    AttachedServer,
    ConnectionLostError,
    LaunchedServer,
    ServerConnection,
    WeightUpdate,
)
from orchestrator.inference.engine import EpisodeCache, NewWeights, Sample, SamplingParams
from orchestrator.inference.server import ClientOptions, ServerClient
from orchestrator.records import ModelInput
from orchestrator.runtime.child_processes import RestartCounter, quote_last_lines
from orchestrator.runtime.concurrency import map_concurrently
from orchestrator.runtime.signals import is_stopping
from orchestrator.store.layout import is_adapter_folder

EXIT_WAIT_S = 2.0
"""A dying server closes its connections before it exits, so its exit code comes a little later."""

MAX_AFFINITIES = 65_536

Result = TypeVar("Result")


class ReplicaSet:
    """Routes samples among the replicas, and sends weight updates to all of them."""

    def __init__(
        self,
        servers: Sequence[AttachedServer | LaunchedServer],
        options: ClientOptions,
        shares_devices: bool = False,
    ) -> None:
        """Starts the servers in the background. They sleep only if they share the trainer's
        devices."""
        # The servers are alike, so only the first is probed.
        unprobed = replace(options, probe_folder=None)
        self._replicas = [Replica(s, unprobed if n else options) for n, s in enumerate(servers)]
        self._router = Router(len(servers))
        self._shares_devices = shares_devices
        self.in_lockstep = False
        """Whether timing must not affect which requests share a batch."""
        self.has_adapter = self.has_new_weights = False
        """Whether they have been given an adapter, or new full weights."""

    async def clients(self) -> list[ServerClient]:
        """Waits until all servers are up, and returns their clients."""
        return await self._each(Replica.client)

    async def sample(
        self,
        prompt: ModelInput,
        params: SamplingParams,
        affinity: str = "",
        cache: EpisodeCache | None = None,
        on_token: Callable[[int], None] | None = None,
    ) -> Sample:
        """Servers do not stream, so `on_token` is called only once the reply is complete."""
        if cache and cache.state is None:
            cache.state = secrets.token_hex(8)  # the name under which a server keeps it
        sample = await self._sample(prompt, params, affinity, cache.state if cache else None)
        if on_token:
            for token in sample.token_ids:
                on_token(token)
        return sample

    async def update_weights(self, weights: NewWeights, version: int) -> None:
        assert isinstance(weights, Path)
        if is_adapter_folder(weights):
            self.has_adapter = True
        else:
            self.has_new_weights = True
        if self.in_lockstep:  # a resumed run must route alike, without the earlier routes
            self._router.forget()
        update = WeightUpdate(weights, version)
        await self._each(lambda replica: replica.update_weights(update))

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
                self._router.route(affinity, () if self.in_lockstep else starting) as number,
                suppress(ConnectionLostError),
            ):
                replica = self._replicas[number]
                return await replica.sample(prompt, params, episode, self.in_lockstep)

    async def _each(self, work: Callable[["Replica"], Awaitable[Result]]) -> list[Result]:
        return await map_concurrently(work, self._replicas, len(self._replicas))


class Replica:
    """One server. If it is lost, a new one is started and given the same weights and state."""

    def __init__(self, server: AttachedServer | LaunchedServer, options: ClientOptions) -> None:
        self._server, self._options = server, options
        self._batches = BatchTagger(options.connections)
        self._name = server.title
        self._restarts = RestartCounter(self._name)
        self._weights: WeightUpdate | None = None
        self._is_closed = False
        self._awake = asyncio.Event()
        self._awake.set()
        self._connecting = asyncio.create_task(server.connect(options))

    @property
    def is_starting(self) -> bool:
        return not self._connecting.done()

    async def client(self) -> ServerClient:
        return (await self._connection()).client

    async def sample(
        self, prompt: ModelInput, params: SamplingParams, episode: str | None, in_lockstep: bool
    ) -> Sample:
        """Raises `ConnectionLostError` if the server is lost, after starting its replacement."""
        await self._awake.wait()
        connection = await self._connection()
        hints: dict[str, Any] = {}
        if self._server.accepts_hints and episode:
            hints["episode"] = episode
        if self._server.accepts_hints and in_lockstep:
            hints["wave"] = await self._batches.join()
        try:
            return await connection.call(connection.client.sample(prompt, params, hints=hints))
        except ConnectionLostError:
            self._replace_if_lost()
            raise

    async def update_weights(self, weights: WeightUpdate) -> None:
        self._weights = weights
        await self._apply_state()

    async def sleep(self) -> None:
        self._awake.clear()
        await self._apply_state()

    async def wake(self) -> None:
        self._awake.set()
        await self._apply_state()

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

    async def _apply_state(self) -> None:
        # A scheduler's signal ends the server too, and leaves only the time for a checkpoint.
        while self._is_up or not is_stopping():
            connection = await self._connection()
            if connection.loss.done() and not self._awake.is_set():
                await connection.close()  # the trainer has the devices, so it is replaced on waking
                return
            with suppress(ConnectionLostError):
                await connection.call(self._sync(connection))
                return

    async def _sync(self, connection: ServerConnection) -> None:
        """Brings the server to the weights, and the state of sleep, that it should have."""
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
            reason, last_lines = await self._close_lost(lost)
            self._restarts.record(reason, last_lines)
            lost = await self._connect_again(reason, last_lines)
            try:
                await lost.call(self._sync(lost))
            except ConnectionLostError:
                continue
            except BaseException:
                await lost.close()
                raise
            return lost

    async def _close_lost(self, lost: ServerConnection) -> tuple[str, str]:
        """Returns how the server was lost, and the last lines of its log."""
        try:
            if not (service := lost.service):
                raise RunError(
                    f"{self._name} at {lost.client.url} {lost.loss.result()}; "
                    "once it is back, continue with `rlrun resume`"
                )
            await asyncio.wait([service.ending], timeout=EXIT_WAIT_S)
            ended = service.ending if service.ending.done() else lost.loss
            return ended.result(), service.last_lines()
        finally:
            await lost.close()

    async def _connect_again(self, reason: str, last_lines: str) -> ServerConnection:
        try:
            return await self._server.connect(self._options)
        except RunError as error:
            event = f"{self._name} {reason}. {quote_last_lines(last_lines)}"
            raise RunError(f"{event}\nIt cannot be replaced: {error}") from None


class Router:
    """Picks the least loaded replica, and keeps requests with the same affinity together.

    It depends only on the order of its calls, so the same requests always take the same routes."""

    def __init__(self, replicas: int, max_affinities: int = MAX_AFFINITIES) -> None:
        self._loads = [0] * replicas
        self._assigned: OrderedDict[str, int] = OrderedDict()
        self._max_affinities = max_affinities

    @contextmanager
    def route(self, affinity: str, avoided: Collection[int] = ()) -> Iterator[int]:
        """Yields a replica's number. The request counts toward its load until the block ends."""
        numbers = range(len(self._loads))
        number = self._assigned.pop(affinity, None)
        if number is None or (number in avoided and len(avoided) < len(numbers)):
            number = min(numbers, key=lambda each: (each in avoided, self._loads[each]))
        if affinity:
            self._assigned[affinity] = number
            if len(self._assigned) > self._max_affinities:
                self._assigned.popitem(last=False)
        self._loads[number] += 1
        try:
            yield number
        finally:
            self._loads[number] -= 1

    def forget(self) -> None:
        self._assigned.clear()


@dataclass
class _OpenBatch:
    id: str = field(default_factory=lambda: secrets.token_hex(8))
    size: int = 0


class BatchTagger:
    """Tags the requests of one event loop iteration, so that a server can batch them together."""

    def __init__(self, max_size: int) -> None:
        """A batch cannot exceed the connections, or its first request would wait for its last in
        vain."""
        self._max_size = max_size
        self._open: _OpenBatch | None = None

    async def join(self) -> dict[str, Any]:
        if not self._open or self._open.size == self._max_size:
            self._open = _OpenBatch()
        batch, position = self._open, self._open.size
        batch.size += 1
        try:
            await asyncio.sleep(0)  # let the other requests of this iteration join
        finally:
            if self._open is batch:
                self._open = None
        return {"id": batch.id, "size": batch.size, "position": position}
