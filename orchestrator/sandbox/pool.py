"""Hands out sandboxes, limits how many work at once, and makes sure that each is closed."""

import asyncio
import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Protocol

from orchestrator.config.registry import load_kind
from orchestrator.config.sandbox import SandboxConfig
from orchestrator.errors import InputError
from orchestrator.heartbeat import expected_wait
from orchestrator.runtime.concurrency import clean_up, holding_slot
from orchestrator.runtime.hardware import usable_cpu_count
from orchestrator.sandbox.base import CommandResult, Sandbox, SandboxBackend, SandboxError
from orchestrator.sandbox.spec import DEFAULT_SPEC, SandboxSpec

log = logging.getLogger(__name__)

BACKENDS = {
    "local": "orchestrator.sandbox.local.backend:LocalBackend",
    "container": "orchestrator.sandbox.container:ContainerBackend",
    "collimate": "orchestrator.integrations.collimate.backend:CollimateBackend",
    "subprocess": "orchestrator.sandbox.subprocess:SubprocessBackend",
}
START_DEADLINE_S = 600.0
OPEN_DEADLINE_S = 120.0
REMOTE_CONCURRENCY = 24


class SandboxNodes(Protocol):
    """The machines on which sandboxes run."""

    @property
    def sandbox_cores(self) -> Sequence[int]:
        """The number of cores on each node."""

    def sandbox_backend(
        self, config: SandboxConfig, hidden: Sequence[Path], spec: SandboxSpec
    ) -> SandboxBackend: ...


class LocalSandboxNodes:
    @property
    def sandbox_cores(self) -> Sequence[int]:
        return [usable_cpu_count()]

    def sandbox_backend(
        self, config: SandboxConfig, hidden: Sequence[Path], spec: SandboxSpec
    ) -> SandboxBackend:
        return build_sandbox_backend(config, hidden, spec)


class SandboxPool:
    """Starts one backend for each spec, when it is first needed."""

    def __init__(
        self, config: SandboxConfig, hidden: Sequence[Path] = (), nodes: SandboxNodes | None = None
    ) -> None:
        self._config, self._hidden = config.model_copy(deep=True), hidden
        self._nodes = nodes or LocalSandboxNodes()
        self.backend, cores = config.backend, self._nodes.sandbox_cores
        # Local sandboxes don't count time spent waiting for a core, so a few more do no harm.
        defaults = {"collimate": REMOTE_CONCURRENCY, "local": sum(cores) + 2 * len(cores)}
        self.concurrency = config.concurrency or defaults.get(config.backend) or sum(cores)
        self._slots = asyncio.Semaphore(self.concurrency)
        self._backends: dict[SandboxSpec, SandboxBackend] = {}
        self._starting: dict[SandboxSpec, asyncio.Task[None]] = {}
        self._caveats: set[str] = set()

    def expect_imports(self, modules: Sequence[str]) -> None:
        """Asks the backend to import modules once for all sandboxes. Call it before `start`."""
        self._config.preload += modules

    async def start(self, spec: SandboxSpec = DEFAULT_SPEC) -> None:
        """Raises `InputError` if the backend cannot work here, or cannot give what `spec` asks."""
        if spec not in self._starting:
            backend = self._nodes.sandbox_backend(spec.applied_to(self._config), self._hidden, spec)
            self._backends[spec] = backend
            self._starting[spec] = asyncio.create_task(self._start(backend))
        await asyncio.shield(self._starting[spec])

    @asynccontextmanager
    async def fresh(self, spec: SandboxSpec = DEFAULT_SPEC) -> AsyncIterator[Sandbox]:
        """A new sandbox that holds one of the pool's slots until it is closed."""
        await self.start(spec)
        async with holding_slot(self._slots), _opened(self._backends[spec]) as sandbox:
            yield sandbox

    @asynccontextmanager
    async def lasting(self, spec: SandboxSpec = DEFAULT_SPEC) -> AsyncIterator[Sandbox]:
        """A new sandbox that holds a slot only while it opens or runs a command.

        Episodes that run in lockstep wait for each other, and would deadlock if each held a slot.
        """
        await self.start(spec)
        async with AsyncExitStack() as stack:
            async with holding_slot(self._slots):
                sandbox = await stack.enter_async_context(_opened(self._backends[spec]))
            yield _SlotPerCommand(sandbox, self._slots)

    async def close(self) -> None:
        for starting in self._starting.values():
            starting.cancel()
        if self._starting:
            await clean_up(self._close_backends(), "a sandbox")

    async def _start(self, backend: SandboxBackend) -> None:
        await backend.build()
        try:
            async with asyncio.timeout(START_DEADLINE_S):
                with expected_wait(START_DEADLINE_S):
                    await backend.start()
        except TimeoutError:
            raise InputError(
                f"the `{self.backend}` sandbox did not start within {START_DEADLINE_S:g} s"
            ) from None
        for caveat in backend.caveats:
            if caveat not in self._caveats:
                self._caveats.add(caveat)
                log.warning("sandbox: %s", caveat)

    async def _close_backends(self) -> None:
        await asyncio.gather(*self._starting.values(), return_exceptions=True)
        await asyncio.gather(*(backend.close() for backend in self._backends.values()))


class _SlotPerCommand(Sandbox):
    def __init__(self, sandbox: Sandbox, slots: asyncio.Semaphore) -> None:
        self._sandbox, self._slots = sandbox, slots

    async def exec(
        self, command: Sequence[str], timeout_s: float, stdin: bytes = b""
    ) -> CommandResult:
        async with holding_slot(self._slots):
            return await self._sandbox.exec(command, timeout_s, stdin)

    async def close(self) -> None:
        await self._sandbox.close()


@asynccontextmanager
async def _opened(backend: SandboxBackend) -> AsyncIterator[Sandbox]:
    opening = asyncio.create_task(_open(backend))
    try:
        yield await asyncio.shield(opening)
    finally:
        await clean_up(_close_once_open(opening), "a sandbox")


async def _open(backend: SandboxBackend) -> Sandbox:
    try:
        async with asyncio.timeout(OPEN_DEADLINE_S):
            with expected_wait(OPEN_DEADLINE_S):
                return await backend.open()
    except TimeoutError:
        raise SandboxError("open", f"no sandbox within {OPEN_DEADLINE_S:g} s") from None


async def _close_once_open(opening: asyncio.Task[Sandbox]) -> None:
    """Also closes a sandbox that finishes opening after its caller was cancelled."""
    try:
        sandbox = await opening
    except Exception:
        return  # the caller has received this error
    await sandbox.close()


def build_sandbox_backend(
    config: SandboxConfig, hidden: Sequence[Path], spec: SandboxSpec
) -> SandboxBackend:
    """`hidden` lists files of the host, such as task data, that a sandbox must not read."""
    backend: SandboxBackend = load_kind(BACKENDS[config.backend])(config, hidden, spec)
    return backend
