"""One running container.

Commands go to the container's first process, not through the runtime's `exec`, whose exit codes
a command can imitate and which can't get in to end a fork bomb.
"""

import asyncio
import json
import signal
from asyncio.subprocess import Process
from collections.abc import Callable, Sequence
from typing import Any

from orchestrator.processes.cleanup import clean_up
from orchestrator.processes.clock import finishes
from orchestrator.sandbox.container_client import excerpt, fault_of
from orchestrator.sandbox.container_init import KILL, LENGTH_BYTES, RUN, frame
from orchestrator.sandbox.protocol import MAX_OUTPUT_BYTES, PYTHON, Execution, Sandbox, SandboxError

GRACE_S = 20.0
RUNTIME_FAILED = 125
KILLED = 128 + signal.SIGKILL


class ContainerSandbox(Sandbox):
    def __init__(
        self,
        client: Process,
        python: str,
        removal: list[str],
        on_close: Callable[["ContainerSandbox"], None],
    ) -> None:
        assert client.stdin
        assert client.stdout
        assert client.stderr
        self._client, self._input, self._output = client, client.stdin, client.stdout
        self._python, self._removal, self._on_close = python, removal, on_close
        self._complaints = asyncio.create_task(client.stderr.read())
        self._reading: asyncio.Task[Any] | None = None
        self._closing: asyncio.Task[None] | None = None
        self._has_begun = False
        self._wreck: Execution | None = None
        """Set when a command has brought the container down. Later ones fail the same way."""
        self.enforced: dict[str, bool] = {}

    async def await_start(self, deadline_s: float) -> None:
        self._reading = greeting = asyncio.create_task(self._receive())
        if not await finishes(greeting, deadline_s):
            raise SandboxError("open", f"no container within {deadline_s:g} s")
        self._check_open()
        if (enforced := greeting.result()) is None:
            raise SandboxError("open", await self._last_words())
        self.enforced = json.loads(enforced)

    async def exec(self, command: Sequence[str], timeout_s: float, stdin: bytes = b"") -> Execution:
        if self._wreck:
            return self._wreck
        self._check_open()
        program, *arguments = command
        words = json.dumps([self._python if program == PYTHON else program, *arguments])
        request = map(frame, (str(timeout_s).encode(), words.encode(), stdin))
        self._send(b"".join([RUN, *request]))
        self._has_begun = False
        self._reading = reply = asyncio.create_task(self._reply())
        try:
            is_answered = await finishes(reply, timeout_s + GRACE_S)
        except asyncio.CancelledError:
            self._send(KILL)
            await clean_up(self._discard(reply), "a sandbox")
            raise
        self._check_open()
        if is_answered:
            return reply.result()
        await clean_up(self.close(), "a sandbox")
        if not self._has_begun:
            raise SandboxError("exec", "the container does not answer")
        self._wreck = Execution(KILLED, exceeded="time")  # it starved the first process
        return self._wreck

    async def close(self) -> None:
        self._closing = self._closing or asyncio.create_task(self._shut_down())
        await asyncio.shield(self._closing)

    def _check_open(self) -> None:
        if self._closing:
            raise SandboxError("closed", "the sandbox is closed")

    def _send(self, data: bytes) -> None:
        if not self._input.is_closing():
            self._input.write(data)

    async def _receive(self) -> bytes | None:
        try:
            length = int.from_bytes(await self._output.readexactly(LENGTH_BYTES), "big")
            if length > MAX_OUTPUT_BYTES:
                raise SandboxError("runtime", "something in the image wrote to stdout at start-up")
            return await self._output.readexactly(length)
        except asyncio.IncompleteReadError:
            return None

    async def _reply(self) -> Execution:
        self._has_begun = await self._receive() is not None
        outcome, stdout, stderr = [await self._receive() for _ in range(3)]
        if outcome and stdout is not None and stderr is not None:
            code, is_truncated, exceeded = json.loads(outcome)
            return Execution(code, stdout, stderr, is_truncated, exceeded)
        reason, code = await self._last_words(), await self._client.wait()
        # A command can end the first process, say by using up the memory that they share. That
        # must count against it, or it could trade a bad reward for none.
        if not self._has_begun or code <= 0 or code == RUNTIME_FAILED:
            raise SandboxError("runtime", reason)
        self._wreck = Execution(KILLED, stderr=reason.encode())
        return self._wreck

    async def _discard(self, reply: asyncio.Task[Execution]) -> None:
        """Or the next command would take it for its own."""
        if not await finishes(reply, GRACE_S):
            await self.close()
        elif not reply.cancelled():
            reply.exception()

    async def _last_words(self) -> str:
        code, said = await self._client.wait(), await asyncio.shield(self._complaints)
        return f"the container ended with code {code}: {excerpt(said)}".removesuffix(": ")

    async def _shut_down(self) -> None:
        if self._reading:
            self._reading.cancel()
            await asyncio.gather(self._reading, return_exceptions=True)
        self._input.close()  # which ends the first process, and `--rm` does the rest
        drained = asyncio.gather(self._output.read(), self._complaints, self._client.wait())
        if not await finishes(drained, GRACE_S / 2) or self._client.returncode:
            if self._client.returncode is None:
                self._client.kill()
            await fault_of(self._removal)
        self._on_close(self)
