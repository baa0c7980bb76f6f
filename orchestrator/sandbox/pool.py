"""Hands out sandboxes, limits how many work at once, and makes sure that each is closed."""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Protocol

from orchestrator.config.registry import load_kind
from orchestrator.config.requirements_file import read_requirements
from orchestrator.config.sandbox import SandboxConfig
from orchestrator.errors import InputError
from orchestrator.heartbeat import expected_wait
from orchestrator.runtime.concurrency import clean_up, holding_slot, timeout_paused
from orchestrator.runtime.hardware import usable_cpu_count
from orchestrator.sandbox.base import CommandResult, Sandbox, SandboxBackend, SandboxError
from orchestrator.sandbox.spec import DEFAULT_SPEC, SandboxSpec

log = logging.getLogger(__name__)

BACKENDS = {
    "local": "orchestrator.sandbox.local.backend:LocalBackend",
    "container": "orchestrator.sandbox.container.backend:ContainerBackend",
    "collimate": "orchestrator.integrations.collimate.backend:CollimateBackend",
    "prime": "orchestrator.integrations.prime.backend:PrimeBackend",
    "subprocess": "orchestrator.sandbox.subprocess:SubprocessBackend",
}
START_DEADLINE_S = 600.0
OPEN_DEADLINE_S = 120.0
REMOTE_CONCURRENCY = 24
MAX_IDLE_BACKENDS = 16
LONGEST_RETRY_PAUSE_S = 60.0


def _warn(caveat: str) -> None:
    log.warning("sandbox: %s", caveat)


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


@dataclass(eq=False)
class _Launch:
    """One attempt to start a backend."""

    backend: SandboxBackend
    task: asyncio.Task[None] = field(init=False)
    users: int = 0
    """How many callers wait for it or have a sandbox of it."""
    retry_at: float = math.inf
    """If it has failed, the loop's time from which another attempt takes its place."""


class SandboxPool:
    """Starts one backend for each spec when it is needed, and closes those that have been idle the
    longest, since a data set may have a spec for each of its rows."""

    def __init__(
        self,
        config: SandboxConfig,
        hidden: Sequence[Path] = (),
        nodes: SandboxNodes | None = None,
        on_caveat: Callable[[str], None] = _warn,
    ) -> None:
        self.config, self._hidden = config.model_copy(deep=True), hidden
        self._nodes = nodes or LocalSandboxNodes()
        self.backend, cores = config.backend, self._nodes.sandbox_cores
        # Local sandboxes don't count time spent waiting for a core, so a few more do no harm.
        defaults = {
            "collimate": REMOTE_CONCURRENCY,
            "prime": REMOTE_CONCURRENCY,
            "local": sum(cores) + 2 * len(cores),
        }
        self.concurrency = config.concurrency or defaults.get(config.backend) or sum(cores)
        self._slots = asyncio.Semaphore(self.concurrency)
        self._launches: dict[SandboxSpec, _Launch] = {}
        self._idle: dict[SandboxSpec, None] = {}
        """In the order of their last use."""
        self._closing: set[asyncio.Task[None]] = set()
        self._has_started: set[SandboxSpec] = set()
        self._caveats: set[str] = set()
        self._on_caveat, self._is_closed = on_caveat, False

    def expect_imports(self, modules: Sequence[str]) -> None:
        """Asks the backend to import modules once for all sandboxes. Call it before `start`."""
        self.config.preload += modules

    async def start(self, spec: SandboxSpec = DEFAULT_SPEC) -> SandboxBackend:
        """Raises `InputError` if the backend cannot work here, or cannot give what `spec` asks."""
        async with self._started(spec) as backend:
            return backend

    async def build(self, spec: SandboxSpec = DEFAULT_SPEC) -> None:
        """Only fills the caches, for machines that share them and may have no network."""
        backend = self._new_backend(spec)
        try:
            await _build(backend)
        finally:
            await clean_up(backend.close(), "a sandbox")

    @asynccontextmanager
    async def fresh(self, spec: SandboxSpec = DEFAULT_SPEC) -> AsyncIterator[Sandbox]:
        """A new sandbox that holds one of the pool's slots until it is closed."""
        async with (
            self._started(spec) as backend,
            holding_slot(self._slots),
            _opened(backend) as sandbox,
        ):
            yield sandbox

    @asynccontextmanager
    async def lasting(self, spec: SandboxSpec = DEFAULT_SPEC) -> AsyncIterator[Sandbox]:
        """A new sandbox that holds a slot only while it opens or runs a command.

        Episodes that run in lockstep wait for each other, and would deadlock if each held a slot.
        """
        async with self._started(spec) as backend, AsyncExitStack() as stack:
            async with holding_slot(self._slots):
                sandbox = await stack.enter_async_context(_opened(backend))
            yield _SlotPerCommand(sandbox, self._slots)

    async def close(self) -> None:
        self._is_closed = True
        for spec in list(self._launches):
            self._retire(spec)
        if self._closing:
            await clean_up(self._finish_closing(), "a sandbox")

    @cached_property
    def _requirements(self) -> str | None:
        """Read once, so that an edit during the run changes nothing."""
        file = self.config.requirements
        return read_requirements(Path(file)).text if file else None

    def _new_backend(self, spec: SandboxSpec) -> SandboxBackend:
        if spec.requirements is None and self._requirements is not None:
            spec = replace(spec, requirements=self._requirements, trusts_requirements=True)
        elif spec.requirements is not None and self.config.trust_row_requirements:
            spec = replace(spec, trusts_requirements=True)
        return self._nodes.sandbox_backend(spec.applied_to(self.config), self._hidden, spec)

    @asynccontextmanager
    async def _started(self, spec: SandboxSpec) -> AsyncIterator[SandboxBackend]:
        """The spec's backend, which stays open for as long as this block."""
        launch = self._launch(spec)
        launch.users += 1
        self._idle.pop(spec, None)
        try:
            if not launch.task.done():
                with timeout_paused():
                    await asyncio.shield(launch.task)
            launch.task.result()
            yield launch.backend
        finally:
            launch.users -= 1
            if not launch.users and self._launches.get(spec) is launch:
                self._idle[spec] = None
                if len(self._idle) > MAX_IDLE_BACKENDS:
                    self._retire(next(iter(self._idle)))

    def _launch(self, spec: SandboxSpec) -> _Launch:
        if self._is_closed:  # nothing would close a backend that started now
            raise SandboxError("closed", "the sandboxes are closed")
        launch = self._launches.get(spec)
        if launch and launch.retry_at > asyncio.get_running_loop().time():
            return launch
        if launch:
            self._retire(spec)
        launch = self._launches[spec] = _Launch(self._new_backend(spec))
        launch.task = asyncio.create_task(self._run_launch(launch, spec))
        return launch

    async def _run_launch(self, launch: _Launch, spec: SandboxSpec) -> None:
        now = asyncio.get_running_loop().time
        began = now()
        try:
            await _build(launch.backend)
            await self._start(launch.backend)
        except Exception as error:
            # The pause keeps a slow failure from holding up every caller in turn.
            launch.retry_at = now() + min(now() - began, LONGEST_RETRY_PAUSE_S)
            if isinstance(error, InputError) and spec in self._has_started:
                raise SandboxError("start", str(error)) from None  # so the input is not at fault
            raise
        self._has_started.add(spec)

    async def _start(self, backend: SandboxBackend) -> None:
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
                self._on_caveat(caveat)

    def _retire(self, spec: SandboxSpec) -> None:
        self._idle.pop(spec, None)
        launch = self._launches.pop(spec)
        launch.task.cancel()
        closing = asyncio.create_task(clean_up(_close_launch(launch), "a sandbox"))
        self._closing.add(closing)
        closing.add_done_callback(self._closing.discard)

    async def _finish_closing(self) -> None:
        await asyncio.gather(*self._closing)


async def _build(backend: SandboxBackend) -> None:
    with expected_wait(math.inf):  # each backend has deadlines of its own for this
        await backend.build()


async def _close_launch(launch: _Launch) -> None:
    await asyncio.gather(launch.task, return_exceptions=True)
    await launch.backend.close()


class _SlotPerCommand(Sandbox):
    def __init__(self, sandbox: Sandbox, slots: asyncio.Semaphore) -> None:
        self._sandbox, self._slots = sandbox, slots

    async def exec(
        self, command: Sequence[str], timeout_s: float, stdin: bytes = b""
    ) -> CommandResult:
        async with holding_slot(self._slots):
            began = time.monotonic()
            result = await self._sandbox.exec(command, timeout_s, stdin)
            return replace(result, duration_s=time.monotonic() - began)

    async def switch(self, user: str | None, has_network: bool) -> None:
        async with holding_slot(self._slots):
            with expected_wait(START_DEADLINE_S + OPEN_DEADLINE_S):
                await self._sandbox.switch(user, has_network)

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
