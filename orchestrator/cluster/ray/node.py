"""The Ray actor that starts a run's processes and sandboxes on one node."""

import asyncio
import logging
import os
import pickle
import signal
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from orchestrator.cluster.local import LocalHost, LocalProcess
from orchestrator.cluster.ray.connection import CallResult
from orchestrator.cluster.ray.env_vars import apply_forwarded_env
from orchestrator.config.sandbox import SandboxConfig
from orchestrator.runtime.child_processes import restarts_limited
from orchestrator.runtime.open_files import raise_open_file_limit
from orchestrator.runtime.reaper import Reaper, mark_process
from orchestrator.runtime.shutdown import exit_with_parent
from orchestrator.sandbox.base import CommandResult, Sandbox, SandboxBackend, SandboxError
from orchestrator.sandbox.pool import build_sandbox_backend
from orchestrator.sandbox.spec import SandboxSpec


class Node:
    """Keeps each process, backend and sandbox under a key that the driver has chosen."""

    def __init__(self) -> None:
        self._host = LocalHost([])
        self._children: dict[int, LocalProcess] = {}
        self._backends: dict[int, SandboxBackend] = {}
        self._sandboxes: dict[int, tuple[Sandbox, asyncio.Lock]] = {}
        self._warnings = _WarningQueue()
        self._exit_stack = ExitStack()

    async def set_up(
        self, address: str, variables: dict[str, str], folder: Path, max_restarts: int
    ) -> list[str]:
        """Returns the GPUs that Ray has given the actor."""
        import ray

        # Without its raylet, an actor with calls under way may live on.
        exit_with_parent(os.getppid(), signal.SIGKILL)
        raise_open_file_limit()  # for the servers that it starts
        self._host.address = address
        apply_forwarded_env(variables)
        with suppress(OSError):  # a config's paths are absolute
            os.chdir(folder)
        logging.getLogger("orchestrator").addHandler(self._warnings)
        self._exit_stack.enter_context(restarts_limited(max_restarts))
        reaper = Reaper(is_detached=True)
        self._exit_stack.callback(reaper.close)
        self._exit_stack.callback(mark_process(reaper.marks))
        return list(ray.get_runtime_context().get_accelerator_ids()["GPU"])

    async def close(self) -> None:
        await asyncio.gather(*map(self.close_backend, list(self._backends)), return_exceptions=True)
        self._exit_stack.close()

    async def next_warning(self) -> str:
        return await self._warnings.messages.get()

    async def free_port(self) -> int:
        return await self._host.free_port()

    async def start_child(
        self, key: int, command: Sequence[str], variables: Mapping[str, str], log: Path
    ) -> None:
        self._children[key] = await self._host.start(command, variables, log)

    async def child_ended(self, key: int) -> str:
        return await self._children[key].ended()

    async def child_cpu_seconds(self, key: int) -> float:
        return await self._children[key].cpu_seconds()

    async def stop_child(self, key: int) -> None:
        await self._children[key].stop()

    async def build_backend(
        self, key: int, config: SandboxConfig, hidden: Sequence[Path], spec: SandboxSpec
    ) -> None:
        backend = self._backends[key] = build_sandbox_backend(config, hidden, spec)
        await backend.build()

    async def start_backend(self, key: int) -> list[str]:
        """Returns its caveats."""
        backend = self._backends[key]
        await backend.start()
        return list(backend.caveats)

    async def close_backend(self, key: int) -> None:
        if backend := self._backends.pop(key, None):
            await backend.close()

    async def open_sandbox(self, key: int, backend: int) -> None:
        self._sandboxes[key] = await self._backends[backend].open(), asyncio.Lock()

    async def exec(
        self, key: int, command: Sequence[str], timeout_s: float, stdin: bytes
    ) -> CommandResult:
        if key not in self._sandboxes:
            raise SandboxError("exec", "the sandbox is closed")
        sandbox, lock = self._sandboxes[key]
        async with lock:  # a cancelled command may still be running
            return await sandbox.exec(command, timeout_s, stdin)

    async def switch(self, key: int, user: str | None, has_network: bool) -> None:
        if key not in self._sandboxes:
            raise SandboxError("exec", "the sandbox is closed")
        sandbox, lock = self._sandboxes[key]
        async with lock:
            await sandbox.switch(user, has_network)

    async def close_sandbox(self, key: int) -> None:
        if key in self._sandboxes:
            await self._sandboxes.pop(key)[0].close()


class NodeActor:
    """The class that Ray runs. A request is a pickled function and its arguments, to which the
    actor adds its `Node` as the first."""

    def __init__(self) -> None:
        self._node = Node()
        self._calls: dict[int, asyncio.Task[object] | None] = {}

    async def ping(self) -> None:
        """Shows that the actor's event loop is running."""

    async def call(self, number: int, request: bytes) -> bytes:
        function, arguments = pickle.loads(request)
        try:
            if number in self._calls:  # its cancellation arrived first
                return b""
            task = self._calls[number] = asyncio.create_task(function(self._node, *arguments))
            await asyncio.wait([task])
            return b"" if task.cancelled() else pickle.dumps(await CallResult.of(task))
        finally:
            del self._calls[number]

    async def cancel(self, number: int) -> None:
        if task := self._calls.setdefault(number, None):
            task.cancel()


class _WarningQueue(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages = asyncio.Queue[str]()

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.put_nowait(record.getMessage())
