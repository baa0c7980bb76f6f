"""The host's side of the fork server: asks it for sandboxes, and sends them commands."""

import asyncio
import fcntl
import marshal
import os
import re
import select
import socket
import subprocess
import threading
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import cache, lru_cache
from types import CodeType
from typing import cast

from orchestrator.heartbeat import expected_wait
from orchestrator.runtime.child_processes import ChildLog, describe_exit
from orchestrator.runtime.concurrency import clean_up, finishes_within
from orchestrator.runtime.reaper import kill_children
from orchestrator.sandbox.base import (
    CommandResult,
    PreloadableSource,
    ResourceLimit,
    Sandbox,
    SandboxError,
    TrustedSource,
    last_line,
)
from orchestrator.sandbox.local.guest.settings import (
    DEFINE,
    FORK,
    KILL,
    MAX_STRETCH,
    PRELOAD_FAILED,
    READY,
    RUN,
)
from orchestrator.sandbox.local.isolation import Isolation
from orchestrator.sandbox.supervision import KILLED, OutputTail

MAX_MESSAGE_BYTES = 4096
DEFAULT_PIPE_BYTES, LARGE_PIPE_BYTES = 2**16, 2**20

# A sandbox enforces timeouts itself. This is for one whose first process no longer answers.
GRACE_S = 60.0
COMMAND_REPLY = re.compile(rb"(\d+) (\w*)")

START_DEADLINE_S = 100.0
FORK_DEADLINE_S = 60.0
STOP_DEADLINE_S = 10.0
BUSY_PAUSE_S = 0.002


class ForkServer:
    """A warm Python process, which forks one sandbox for each request."""

    def __init__(self) -> None:
        self._control, self._server_end = _socket_pair()
        self._process: subprocess.Popen[bytes] | None = None
        self._log = ChildLog()
        self._defined: dict[PreloadableSource, int] = {}
        """The programs whose definitions the server has been sent, each with its number there."""
        self.exit_reason = self.last_lines = ""
        """Why it stopped, and the end of its log."""

    async def start(self, isolation: Isolation) -> None:
        try:
            with self._server_end:
                self._process = isolation.spawn(self._server_end.fileno(), self._log.fileno())
            async with asyncio.timeout(START_DEADLINE_S):
                with expected_wait(START_DEADLINE_S):
                    if await _receive(self._control) == READY:
                        return
        except TimeoutError:
            self._kill(f"did not start within {START_DEADLINE_S:g} s")
        except OSError as error:
            self.exit_reason = f"could not be started: {error}"
        known_reason = self.exit_reason
        self.stop()
        kind = "preload" if PRELOAD_FAILED in self.last_lines else "start"
        logged = "" if known_reason else last_line(self.last_lines.encode())
        raise SandboxError(kind, logged or f"its server {self.exit_reason}")

    def is_alive(self) -> bool:
        """The server sends nothing after it is ready, so a readable socket means that it exited."""
        if self.exit_reason:
            return False
        events = select.poll()
        events.register(self._control, select.POLLIN)
        return not events.poll(0)

    def define(self, program: PreloadableSource) -> None:
        """Has sandboxes that are forked from now on start with the program's definitions."""
        if program not in self._defined:
            request = memory_file(marshal.dumps(_compiled(program)[0]))
            with suppress(OSError):  # a later command will try again
                socket.send_fds(self._control, [DEFINE], [request])
                self._defined[program] = len(self._defined)
            os.close(request)

    async def fork(self) -> Sandbox:
        forking = asyncio.create_task(self._fork())
        try:
            if await finishes_within(forking, FORK_DEADLINE_S):
                return forking.result()
        finally:
            forking.cancel()
        self._kill(f"did not fork a sandbox within {FORK_DEADLINE_S:g} s")
        raise SandboxError("open", f"the sandbox's server {self.exit_reason}")

    def stop(self) -> None:
        if self._control.fileno() < 0:
            return
        with self._control, suppress(OSError):
            self._control.shutdown(socket.SHUT_RDWR)  # a fork of rlrun may hold a copy
        if not self._has_ended():
            self._kill(f"did not end within {STOP_DEADLINE_S:g} s")
        self.exit_reason = self.exit_reason or describe_exit(
            self._process.poll() if self._process else None
        )
        self.last_lines = self._log.last_lines()
        self._log.close()

    def _has_ended(self) -> bool:
        try:
            if self._process:
                self._process.wait(STOP_DEADLINE_S)
        except subprocess.TimeoutExpired:
            return False
        return True

    def _kill(self, exit_reason: str) -> None:
        self.exit_reason = self.exit_reason or exit_reason
        if self._process and self._process.poll() is None:
            kill_children(self._process.pid)  # the server would outlive bubblewrap
            self._process.kill()
            self._has_ended()

    async def _fork(self) -> Sandbox:
        with ExitStack() as on_failure:
            try:
                ours, theirs = _socket_pair()
                on_failure.callback(ours.close)
                with theirs:
                    await self._send_channel(theirs)
                    defined = dict(self._defined)
            except OSError as error:
                raise SandboxError("open", f"the request for a sandbox failed: {error}") from None
            if (reply := await _receive(ours)) != READY:
                raise SandboxError("open", reply.decode() or "the sandbox's server stopped")
            on_failure.pop_all()
        return LocalSandbox(ours, self, defined)

    async def _send_channel(self, channel: socket.socket) -> None:
        while True:
            with suppress(BlockingIOError):
                socket.send_fds(self._control, [FORK], [channel.fileno()])
                return
            await asyncio.sleep(BUSY_PAUSE_S)


class LocalSandbox(Sandbox):
    def __init__(
        self, channel: socket.socket, server: ForkServer, defined: dict[PreloadableSource, int]
    ) -> None:
        self._channel = channel
        self._server = server
        self._defined = defined
        self._lock = asyncio.Lock()
        self._fatal_result: CommandResult | None = None
        """Set when a command has killed the sandbox. Later ones fail the same way."""

    async def exec(
        self, command: Sequence[str], timeout_s: float, stdin: bytes = b""
    ) -> CommandResult:
        async with self._lock:
            if self._fatal_result:
                return self._fatal_result
            with ExitStack() as reading:
                stdout, stderr = _OutputPipe(), _OutputPipe()
                reading.callback(stdout.finish)
                reading.callback(stderr.finish)
                self._send(command, timeout_s, stdin, [stdout.writer, stderr.writer])
                exit_code, exceeded = await self._wait_for_exit(timeout_s)
        is_truncated = stdout.is_truncated or stderr.is_truncated
        return CommandResult(
            exit_code, bytes(stdout.data), bytes(stderr.data), is_truncated, exceeded
        )

    async def close(self) -> None:
        with suppress(OSError):
            self._channel.shutdown(socket.SHUT_WR)
        async with self._lock:
            with self._channel, suppress(OSError):
                while await _receive(self._channel):
                    pass

    def _send(
        self, command: Sequence[str], timeout_s: float, stdin: bytes, outputs: list[int]
    ) -> None:
        """Sends everything as file descriptors, so that the supervisor's memory keeps no copy."""
        inputs: list[int] = []
        try:
            request = self._request(command)
            for content in (request, stdin):
                inputs.append(memory_file(content))
            socket.send_fds(
                self._channel, [RUN + repr(float(timeout_s)).encode()], inputs + outputs
            )
        except OSError as error:
            raise SandboxError(
                "exec", f"the command could not be sent to the sandbox: {error}"
            ) from None
        finally:
            for descriptor in inputs:
                os.close(descriptor)

    def _request(self, command: Sequence[str]) -> bytes:
        words, program = [str(word) for word in command], command[2] if command[2:] else None
        if not isinstance(program, TrustedSource):
            return marshal.dumps((words, None, None))
        number = None
        if isinstance(program, PreloadableSource):
            number = self._defined.get(program)
            self._server.define(program)
        compiled = _compiled(program)[number is not None :]
        return marshal.dumps((["python", "-c", "", *words[3:]], compiled, number))

    async def _wait_for_exit(self, timeout_s: float) -> tuple[int, ResourceLimit | None]:
        longest_s = MAX_STRETCH * timeout_s + GRACE_S
        try:
            async with asyncio.timeout(longest_s):
                with expected_wait(longest_s):
                    reply = await _receive(self._channel)
        except TimeoutError:
            self._channel.close()
            self._fatal_result = CommandResult(KILLED, exceeded="time")
            return KILLED, "time"
        except asyncio.CancelledError:
            with suppress(OSError):
                self._channel.send(KILL)
            await clean_up(self._discard_reply(), "a sandbox")
            raise
        if parsed := COMMAND_REPLY.fullmatch(reply):
            return int(parsed[1]), cast(ResourceLimit, parsed[2].decode()) or None
        if reply or not self._server.is_alive():
            raise SandboxError(
                "exec", f"the sandbox stopped: {reply.decode() or 'its server stopped too'}"
            )
        # Only this sandbox died, as when the kernel runs out of memory. Raising would give no
        # reward, and so let the code escape a score of 0.
        self._fatal_result = CommandResult(KILLED)
        return KILLED, None

    async def _discard_reply(self) -> None:
        await _receive(self._channel)


class _OutputPipe(OutputTail):
    """A pipe that the event loop reads whenever it has data.

    The writing end stays open here too, so that a command's exit wakes the loop only once.
    """

    def __init__(self) -> None:
        super().__init__()
        self._reader, self.writer = os.pipe()
        os.set_blocking(self._reader, False)
        os.fchmod(self.writer, 0o666)  # so that another uid can open it as /dev/stdout
        asyncio.get_running_loop().add_reader(self._reader, self._read)

    def finish(self) -> None:
        self._read()
        asyncio.get_running_loop().remove_reader(self._reader)
        os.close(self._reader)
        os.close(self.writer)

    def _read(self) -> None:
        with suppress(BlockingIOError):
            size = os.readv(self._reader, [buffer := _read_buffer(threading.get_ident())])
            self.add(bytes(buffer[:size]))
            if size == DEFAULT_PIPE_BYTES:  # while a model samples, reads are far apart
                with suppress(OSError):
                    fcntl.fcntl(self._reader, fcntl.F_SETPIPE_SZ, LARGE_PIPE_BYTES)


@lru_cache(maxsize=8)
def _read_buffer(thread: int) -> memoryview:
    """Allocating a large one for each read would take longer than the read."""
    return memoryview(bytearray(LARGE_PIPE_BYTES))


def _socket_pair() -> tuple[socket.socket, socket.socket]:
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    ours.setblocking(False)
    return ours, theirs


async def _receive(channel: socket.socket) -> bytes:
    """Returns the next message, or nothing once the other end has closed."""
    try:
        return await asyncio.get_running_loop().sock_recv(channel, MAX_MESSAGE_BYTES)
    except ConnectionError:
        return b""


def memory_file(content: bytes) -> int:
    descriptor = os.memfd_create("input")
    written = 0
    while written < len(content):
        written += os.pwrite(descriptor, memoryview(content)[written:], written)
    return descriptor


@cache
def _compiled(program: TrustedSource) -> list[CodeType]:
    """A preloadable program is in two parts: its definitions, and its last line."""
    is_split = isinstance(program, PreloadableSource)
    parts = program.rstrip().rsplit("\n", 1) if is_split else [program]
    return [compile(part, "<string>", "exec") for part in parts]
