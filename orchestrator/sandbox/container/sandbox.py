"""One container, and the messages to and from its first process.

Commands go to that process, not through the runtime's `exec`, whose exit codes a command can
imitate and which cannot enter the container to end a fork bomb.
"""

import asyncio
import json
from asyncio.subprocess import Process
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from orchestrator.runtime.concurrency import clean_up, finishes_within
from orchestrator.sandbox.base import PYTHON, CommandResult, Sandbox, SandboxError, StdlibSource
from orchestrator.sandbox.container.client import ask, excerpt
from orchestrator.sandbox.container.init import KILL, LENGTH_BYTES, RUN, frame
from orchestrator.sandbox.supervision import KILLED, MAX_OUTPUT_BYTES

GRACE_S = 20.0
RUNTIME_FAILED = 125


class ContainerSandbox(Sandbox):
    def __init__(
        self,
        name: str,
        client: Process,
        python: Sequence[str],
        remove_command: list[str] | None,
        on_close: Callable[["ContainerSandbox"], None],
    ) -> None:
        assert client.stdin
        assert client.stdout
        assert client.stderr
        self._client, self._input, self._output = client, client.stdin, client.stdout
        self._python, self._remove_command, self._on_close = python, remove_command, on_close
        self._stderr = asyncio.create_task(client.stderr.read())
        self._reading: asyncio.Task[Any] | None = None
        self._closing: asyncio.Task[None] | None = None
        self._has_begun = False
        self.fatal_result: CommandResult | None = None
        """Set when a command has killed the container. Later ones fail the same way."""
        self.name = name
        self.user: str | None = None
        """Who runs the commands, if not the user that the container was started with."""
        self.enforced: dict[str, bool] = {}

    async def start(self, settings: Mapping[str, Any], deadline_s: float) -> None:
        self._send(frame(json.dumps(settings).encode()))
        self._reading = greeting = asyncio.create_task(self._receive())
        if not await finishes_within(greeting, deadline_s):
            raise SandboxError("open", f"no container within {deadline_s:g} s")
        self._check_open()
        if (enforced := greeting.result()) is None:
            raise SandboxError("open", await self._describe_end())
        self.enforced = json.loads(enforced)

    async def exec(
        self, command: Sequence[str], timeout_s: float, stdin: bytes = b""
    ) -> CommandResult:
        if self.fatal_result:
            return self.fatal_result
        self._check_open()
        words = json.dumps([*self._request(command), self.user])
        request = map(frame, (str(timeout_s).encode(), words.encode(), stdin))
        self._send(b"".join([RUN, *request]))
        self._has_begun = False
        self._reading = reply = asyncio.create_task(self._reply())
        try:
            is_answered = await finishes_within(reply, timeout_s + GRACE_S)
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
        self.fatal_result = CommandResult(KILLED, exceeded="time")  # it starved the first process
        return self.fatal_result

    async def close(self) -> None:
        self._closing = self._closing or asyncio.create_task(self._shut_down())
        await asyncio.shield(self._closing)

    def _request(self, command: Sequence[str]) -> tuple[str | None, Sequence[str]]:
        """The source that the first process is to run itself, if any, and the command's words."""
        if command[0] != PYTHON:
            return None, command
        for index, word in enumerate(command):
            if isinstance(word, StdlibSource) and command[index - 1] == "-c":
                return word, ["-c", *command[index + 1 :]]
        return None, [*self._python, *command[1:]]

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

    async def _reply(self) -> CommandResult:
        self._has_begun = await self._receive() is not None
        result, stdout, stderr = [await self._receive() for _ in range(3)]
        if result and stdout is not None and stderr is not None:
            code, is_truncated, exceeded = json.loads(result)
            return CommandResult(code, stdout, stderr, is_truncated, exceeded)
        reason, code = await self._describe_end(), await self._client.wait()
        # A command can end the first process, say by using up the memory that they share. That
        # must count against it, or it could trade a bad reward for none.
        if not self._has_begun or code <= 0 or code == RUNTIME_FAILED:
            raise SandboxError("runtime", reason)
        self.fatal_result = CommandResult(KILLED, stderr=reason.encode())
        return self.fatal_result

    async def _discard(self, reply: asyncio.Task[CommandResult]) -> None:
        """Waits for a cancelled command's reply, which the next command would read as its own."""
        if not await finishes_within(reply, GRACE_S):
            await self.close()
        elif not reply.cancelled():
            reply.exception()

    async def _describe_end(self) -> str:
        code, stderr = await self._client.wait(), await asyncio.shield(self._stderr)
        return f"the container ended with code {code}: {excerpt(stderr)}".removesuffix(": ")

    async def _shut_down(self) -> None:
        if self._reading:
            self._reading.cancel()
            await asyncio.gather(self._reading, return_exceptions=True)
        self._input.close()  # which ends the first process, and `--rm` does the rest
        drained = asyncio.gather(self._output.read(), self._stderr, self._client.wait())
        if not await finishes_within(drained, GRACE_S / 2) or self._client.returncode:
            if self._client.returncode is None:
                self._client.kill()
            if self._remove_command:
                await ask(self._remove_command)
        self._on_close(self)
