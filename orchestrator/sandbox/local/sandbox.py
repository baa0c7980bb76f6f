import asyncio
import marshal
import os
import re
import socket
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import cache
from types import CodeType
from typing import cast

from orchestrator.heartbeat import expected
from orchestrator.processes.cleanup import clean_up
from orchestrator.sandbox.local.channel import Output, memory_file, receive
from orchestrator.sandbox.local.guest.settings import KILL, MAX_STRETCH, RUN
from orchestrator.sandbox.protocol import Execution, Limit, Program, Sandbox, SandboxError

# The sandbox keeps the time itself. This is for one whose first process no longer answers.
GRACE_S = 60.0
KILLED = 137
OUTCOME = re.compile(rb"(\d+) (\w*)")


class LocalSandbox(Sandbox):
    def __init__(self, channel: socket.socket, server_is_well: Callable[[], bool]) -> None:
        self._channel = channel
        self._server_is_well = server_is_well
        self._turn = asyncio.Lock()
        self._wreck: Execution | None = None
        """Set when a command has brought the sandbox down. Later ones fail the same way."""

    async def exec(self, command: Sequence[str], timeout_s: float, stdin: bytes = b"") -> Execution:
        async with self._turn:
            if self._wreck:
                return self._wreck
            with ExitStack() as reading:
                stdout, stderr = Output(), Output()
                reading.callback(stdout.finish)
                reading.callback(stderr.finish)
                self._send(command, timeout_s, stdin, [stdout.writer, stderr.writer])
                exit_code, exceeded = await self._outcome(timeout_s)
        is_truncated = stdout.is_truncated or stderr.is_truncated
        return Execution(exit_code, bytes(stdout), bytes(stderr), is_truncated, exceeded)

    async def close(self) -> None:
        with suppress(OSError):
            self._channel.shutdown(socket.SHUT_WR)
        async with self._turn:
            with self._channel, suppress(OSError):
                while await receive(self._channel):
                    pass

    def _send(
        self, command: Sequence[str], timeout_s: float, stdin: bytes, outputs: list[int]
    ) -> None:
        """Everything goes as a descriptor, so that none of it stays in the supervisor's memory."""
        descriptors = outputs
        try:
            compiled = next((_compiled(w) for w in command[2:3] if isinstance(w, Program)), None)
            words = ["python", "-c", "", *command[3:]] if compiled else list(command)
            request = marshal.dumps(([str(word) for word in words], compiled))
            for content in (stdin, request):
                descriptors.insert(0, memory_file(content))
            socket.send_fds(self._channel, [RUN + repr(float(timeout_s)).encode()], descriptors)
        except OSError as error:
            raise SandboxError("exec", f"the sandbox takes no command: {error}") from None
        finally:
            for descriptor in descriptors:
                os.close(descriptor)

    async def _outcome(self, timeout_s: float) -> tuple[int, Limit | None]:
        longest_s = MAX_STRETCH * timeout_s + GRACE_S
        try:
            async with asyncio.timeout(longest_s):
                with expected(longest_s):
                    reply = await receive(self._channel)
        except TimeoutError:
            self._channel.close()
            self._wreck = Execution(KILLED, exceeded="time")
            return KILLED, "time"
        except asyncio.CancelledError:
            with suppress(OSError):
                self._channel.send(KILL)
            await clean_up(self._discard_reply(), "a sandbox")
            raise
        if outcome := OUTCOME.fullmatch(reply):
            return int(outcome[1]), cast(Limit, outcome[2].decode()) or None
        if reply or not self._server_is_well():
            raise SandboxError(
                "exec", f"the sandbox stopped: {reply.decode() or 'so did its server'}"
            )
        # Only this one died, as when the kernel is out of memory. Code that could turn its
        # failure into an error would escape the zero.
        self._wreck = Execution(KILLED)
        return KILLED, None

    async def _discard_reply(self) -> None:
        await receive(self._channel)


@cache
def _compiled(program: Program) -> CodeType:
    return compile(program, "<string>", "exec")
