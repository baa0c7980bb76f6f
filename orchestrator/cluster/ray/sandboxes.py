"""Sandboxes on all of a run's nodes, as one back end."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from orchestrator.cluster.ray.frames import LostError
from orchestrator.cluster.ray.host import RayHost, keys
from orchestrator.cluster.ray.node import Node
from orchestrator.config.sandbox import SandboxConfig
from orchestrator.errors import InputError, RunError
from orchestrator.heartbeat import expected
from orchestrator.processes.tasks import map_concurrently
from orchestrator.sandbox.local.guest.settings import MAX_STRETCH
from orchestrator.sandbox.protocol import Execution, Sandbox, SandboxError

# The node's back end keeps the command's deadline, and may stretch it on a busy machine.
GRACE_S = 60.0


@dataclass
class Worker:
    host: RayHost
    open_now: int = 0
    opened: int = 0

    @property
    def load(self) -> tuple[float, int]:
        return self.open_now / self.host.cores, self.opened


class SpreadBackend:
    def __init__(
        self, workers: Sequence[Worker], config: SandboxConfig, hidden: Sequence[Path]
    ) -> None:
        self._workers, self._config, self._hidden = workers, config, list(hidden)
        self._key = next(keys)
        self.caveats: list[str] = []

    async def start(self) -> None:
        await map_concurrently(self._start_on, self._hosts_left(), len(self._workers))

    async def open(self) -> Sandbox:
        if not self._hosts_left():
            host = self._workers[0].host
            raise RunError(f"no node is left for sandboxes; {host.name} was lost: {host.loss}")
        worker = min(self._workers, key=lambda each: (bool(each.host.loss), each.load))
        sandbox = RemoteSandbox(worker)
        try:
            await worker.host.call(Node.open_sandbox, sandbox.key, self._key)
        except BaseException as error:
            sandbox.release()
            if isinstance(error, LostError):
                raise SandboxError("lost", str(error)) from None
            raise
        return sandbox

    async def close(self) -> None:
        await asyncio.gather(*map(self._close_on, self._hosts_left()))

    def _hosts_left(self) -> list[RayHost]:
        return [worker.host for worker in self._workers if not worker.host.loss]

    async def _start_on(self, host: RayHost) -> None:
        try:
            caveats = await host.call(Node.start_backend, self._key, self._config, self._hidden)
        except InputError as error:
            raise InputError(f"on {host.name}, {error}") from None
        self.caveats += caveats

    async def _close_on(self, host: RayHost) -> None:
        with suppress(LostError):
            await host.call(Node.close_backend, self._key)


class RemoteSandbox(Sandbox):
    def __init__(self, worker: Worker) -> None:
        self.key, self._worker, self._is_open = next(keys), worker, True
        worker.open_now += 1
        worker.opened += 1

    async def exec(self, command: Sequence[str], timeout_s: float, stdin: bytes = b"") -> Execution:
        try:
            with expected(MAX_STRETCH * timeout_s + GRACE_S):
                return await self._worker.host.call(Node.exec, self.key, command, timeout_s, stdin)
        except LostError as error:
            raise SandboxError("lost", str(error)) from None

    async def close(self) -> None:
        try:
            with suppress(LostError):
                await self._worker.host.call(Node.close_sandbox, self.key)
        finally:
            self.release()

    def release(self) -> None:
        self._worker.open_now -= self._is_open
        self._is_open = False
