"""Hands out sandboxes, and sees to it that each one is closed."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import cached_property
from pathlib import Path

from orchestrator.config.sandbox import SandboxConfig
from orchestrator.errors import InputError
from orchestrator.heartbeat import expected
from orchestrator.processes.cleanup import clean_up
from orchestrator.processes.clock import turn
from orchestrator.sandbox.protocol import Backend, Sandbox, SandboxError

log = logging.getLogger(__name__)

START_DEADLINE_S = 600.0
OPEN_DEADLINE_S = 120.0
REMOTE_CONCURRENCY = 24


class Sandboxes:
    """The back end starts when it is first needed."""

    def __init__(self, config: SandboxConfig, hidden: Sequence[Path] = ()) -> None:
        self._config, self._hidden = config.model_copy(deep=True), hidden
        # Local sandboxes don't count time spent waiting for a core, so a few more do no harm.
        usual = {"collimate": REMOTE_CONCURRENCY, "local": cores() + 2}
        self.concurrency = config.concurrency or usual.get(config.backend) or cores()
        self._slots = asyncio.Semaphore(self.concurrency)
        self._starting: asyncio.Task[None] | None = None

    @cached_property
    def _backend(self) -> Backend:
        return build_backend(self._config, self._hidden)

    def expect_imports(self, modules: Sequence[str]) -> None:
        """Before the start: a back end that can will import them once, for all sandboxes."""
        self._config.preload += modules

    async def start(self) -> None:
        """Raises `InputError` if the back end can't work here."""
        self._starting = self._starting or asyncio.create_task(self._start())
        await asyncio.shield(self._starting)

    @asynccontextmanager
    async def fresh(self) -> AsyncIterator[Sandbox]:
        await self.start()
        async with turn(self._slots):
            opening = asyncio.create_task(self._open())
            try:
                yield await asyncio.shield(opening)
            finally:
                await clean_up(_close_once_open(opening), "a sandbox")

    async def close(self) -> None:
        if self._starting:
            self._starting.cancel()
            await clean_up(self._close_backend(self._starting), "a sandbox")

    async def _start(self) -> None:
        try:
            async with asyncio.timeout(START_DEADLINE_S):
                await self._backend.start()
        except TimeoutError:
            raise InputError(
                f"the `{self._config.backend}` sandbox did not start within {START_DEADLINE_S:g} s"
            ) from None
        for caveat in self._backend.caveats:
            log.warning("sandbox: %s", caveat)

    async def _open(self) -> Sandbox:
        try:
            async with asyncio.timeout(OPEN_DEADLINE_S):
                with expected(OPEN_DEADLINE_S):
                    return await self._backend.open()
        except TimeoutError:
            raise SandboxError("open", f"no sandbox within {OPEN_DEADLINE_S:g} s") from None

    async def _close_backend(self, starting: asyncio.Task[None]) -> None:
        await asyncio.gather(starting, return_exceptions=True)
        await self._backend.close()


async def _close_once_open(opening: asyncio.Task[Sandbox]) -> None:
    """One that arrives after its caller was cancelled is closed too."""
    try:
        sandbox = await opening
    except Exception:
        return  # the caller was told
    await sandbox.close()


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def build_backend(config: SandboxConfig, hidden: Sequence[Path]) -> Backend:
    """Only the chosen one is imported."""
    match config.backend:
        case "local":
            from orchestrator.sandbox.local.backend import LocalBackend

            return LocalBackend(config, hidden)
        case "container":
            from orchestrator.sandbox.container import ContainerBackend

            return ContainerBackend(config)
        case "collimate":
            from orchestrator.sandbox.collimate.backend import CollimateBackend

            return CollimateBackend(config)
        case "subprocess":
            from orchestrator.sandbox.subprocess import SubprocessBackend

            return SubprocessBackend(config)
