"""One run of an agent's program: its input, its bounded output and its end."""

import asyncio
import os
import signal
from collections.abc import Mapping, Sequence
from contextlib import suppress

from orchestrator.errors import OutageError
from orchestrator.redaction import redact
from orchestrator.runtime.child_processes import supervised
from orchestrator.runtime.concurrency import clean_up, finishes_within

STDIN, STDOUT, STDERR = range(3)
MAX_BYTES = {STDOUT: 2**20, STDERR: 16 * 2**20}
"""A program that writes more is stopped."""
KEPT_STDERR_CHARACTERS = 8000
STDERR_WINDOW_BYTES = 2**16
"""It is far more than is kept, so that a secret is redacted before it is cut."""
LAST_OUTPUT_S = 2.0
"""How long to read after the exit, if a process that escaped still holds a pipe open."""


class AgentProcess(asyncio.SubprocessProtocol):
    def __init__(self) -> None:
        self.exit_code: int | None = None
        self.flood = ""
        """What it wrote too much of, if it was stopped for that."""
        self._output = {STDOUT: bytearray(), STDERR: bytearray()}
        self._written = dict.fromkeys(self._output, 0)
        self._transport: asyncio.SubprocessTransport | None = None
        loop = asyncio.get_running_loop()
        self._exited, self._drained = loop.create_future(), loop.create_future()

    @property
    def stdout(self) -> str:
        return redact(self._output[STDOUT].decode(errors="replace"))

    @property
    def stderr(self) -> str:
        """The end of it."""
        text = redact(self._output[STDERR].decode(errors="replace")).rstrip()
        is_cut = len(text) > KEPT_STDERR_CHARACTERS or self._written[STDERR] > STDERR_WINDOW_BYTES
        return "[...]\n" * is_cut + text[-KEPT_STDERR_CHARACTERS:]

    async def run(
        self, command: Sequence[str], folder: str, variables: Mapping[str, str], stdin: bytes
    ) -> None:
        """Returns once the program and all that it started have ended, even if it is cancelled."""
        # A cancelled start would kill the supervisor, and leave what it had started.
        starting = asyncio.create_task(self._start(command, folder, variables, stdin))
        try:
            await asyncio.shield(starting)
            await asyncio.shield(self._exited)
        finally:
            await clean_up(self._end(starting), "an agent")

    async def _start(
        self, command: Sequence[str], folder: str, variables: Mapping[str, str], stdin: bytes
    ) -> None:
        try:
            self._transport, _ = await asyncio.get_running_loop().subprocess_exec(
                lambda: self,
                *supervised(command),
                cwd=folder,
                env=variables,
                start_new_session=True,
            )
        except OSError as error:
            raise OutageError(f"the agent could not be started: {error}") from None
        pipe = self._transport.get_pipe_transport(STDIN)
        assert isinstance(pipe, asyncio.WriteTransport)
        pipe.write(stdin)
        pipe.write_eof()

    async def _end(self, starting: asyncio.Task[None]) -> None:
        await asyncio.wait([starting])
        if starting.exception() or not self._transport:
            return
        try:
            self._stop()
            await self._exited
            await finishes_within(self._drained, LAST_OUTPUT_S)
        finally:
            self._transport.close()

    def _stop(self) -> None:
        if self._transport and not self._exited.done():
            _stop_supervisor(self._transport.get_pid())

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        output = self._output[fd]
        self._written[fd] += len(data)
        if self._written[fd] <= MAX_BYTES[fd]:
            output += data
            if fd == STDERR:
                del output[:-STDERR_WINDOW_BYTES]
        elif not self.flood:
            stream = "stdout" if fd == STDOUT else "stderr"
            self.flood = f"more than {MAX_BYTES[fd] // 2**20} MiB to {stream}"
            self._stop()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.SubprocessTransport)
        self._transport = transport

    def process_exited(self) -> None:
        assert self._transport
        self.exit_code = self._transport.get_returncode()
        if not self._exited.done():
            self._exited.set_result(None)

    def connection_lost(self, exc: Exception | None) -> None:
        self._drained.set_result(None)


def _stop_supervisor(pid: int) -> None:
    """The transport's own `terminate` may collect the exit code before asyncio's watcher does."""
    with suppress(ProcessLookupError):
        os.kill(pid, signal.SIGTERM)
        os.kill(pid, signal.SIGCONT)  # the program may have stopped its parent
