"""The parts of running a command that the sandbox backends share: its pipes, exit and limits.

This file is also sent into containers and remote guests as source. It may use only the standard
library of Python 3.10, and each import slows the start of a sandbox.
"""

import os
import resource
import select
import signal
import time

TYPE_CHECKING = False  # spares importing `typing`
if TYPE_CHECKING:
    from typing import IO

MAX_OUTPUT_BYTES = 10 * 2**20
CHUNK_BYTES = 2**16
LONGEST_POLL_S = 3600.0
# Exit codes, as a shell reports them.
CANNOT_EXECUTE, NOT_FOUND, KILLED = 126, 127, 137


class OutputTail:
    """Keeps the last `MAX_OUTPUT_BYTES` of a stream."""

    def __init__(self) -> None:
        self.data = bytearray()
        self.is_truncated = False

    def add(self, chunk: bytes) -> None:
        self.data += chunk
        if len(self.data) > MAX_OUTPUT_BYTES:
            del self.data[:-MAX_OUTPUT_BYTES]
            self.is_truncated = True


class CommandPipes:
    """Writes a command's stdin and reads its outputs, without ever blocking on one of them."""

    def __init__(self, stdout: int, stderr: int) -> None:
        self.stdout, self.stderr = OutputTail(), OutputTail()
        self._open = {stdout: self.stdout, stderr: self.stderr}
        self._stdin: IO[bytes] | None = None
        self._unsent = memoryview(b"")

    @property
    def is_truncated(self) -> bool:
        return self.stdout.is_truncated or self.stderr.is_truncated

    def feed(self, stdin: "IO[bytes]", data: bytes | bytearray) -> None:
        """Has `pump` write the data to the pipe, and then close it."""
        os.set_blocking(stdin.fileno(), False)
        self._stdin, self._unsent = stdin, memoryview(data)

    def pump(self, timeout_s: float, *others: int, read_bytes: int = CHUNK_BYTES) -> set[int]:
        """Waits for a pipe or any of `others`, and moves some data. Returns the ready `others`."""
        events = select.poll()
        for descriptor in (*self._open, *others):
            events.register(descriptor, select.POLLIN)
        if self._stdin:
            events.register(self._stdin, select.POLLOUT)
        ready = {each for each, _ in events.poll(1000 * min(timeout_s, LONGEST_POLL_S))}
        for descriptor in ready & self._open.keys():
            if chunk := os.read(descriptor, read_bytes):
                self._open[descriptor].add(chunk)
            else:
                del self._open[descriptor]
        if self._stdin and self._stdin.fileno() in ready:
            self._write(self._stdin)
        return ready.intersection(others)

    def drain(self) -> None:
        """Reads what the pipes hold now. A process that escaped may keep them open for ever."""
        self.pump(0, read_bytes=MAX_OUTPUT_BYTES)

    def _write(self, stdin: "IO[bytes]") -> None:
        try:
            self._unsent = self._unsent[os.write(stdin.fileno(), self._unsent[:CHUNK_BYTES]) :]
        except BlockingIOError:
            return
        except BrokenPipeError:
            self._unsent = self._unsent[:0]
        if not self._unsent:
            stdin.close()
            self._stdin = None


class ChildWatcher:
    """For a process that adopts its command's orphans. Make it before the command starts."""

    def __init__(self) -> None:
        self._child_ended, writer = os.pipe()
        os.set_blocking(writer, False)
        signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)

    def wait(self, child: int, pipes: CommandPipes, deadline: float, *stops: int) -> int | None:
        """Pumps the pipes until the child ends, and returns its wait status.

        Returns None at the deadline, or once one of `stops` is readable. Orphans are reaped as they
        end, or they would count towards the limit on processes.
        """
        while (left := deadline - time.monotonic()) > 0:
            ready = pipes.pump(left, self._child_ended, *stops)
            if ready.intersection(stops):
                break
            if ready:
                os.read(self._child_ended, CHUNK_BYTES)
                while time.monotonic() < deadline and (ended := os.waitpid(-1, os.WNOHANG))[0]:
                    if ended[0] == child:
                        return ended[1]
        return None


def shell_exit_code(returncode: int) -> int:
    """Turns Python's negative code for a signal into 128 plus its number."""
    return returncode if returncode >= 0 else 128 - returncode


def set_limits(limits: dict[int, int]) -> None:
    """Sets each soft and hard rlimit, unless a lower one is already in force."""
    for kind, value in limits.items():
        ceiling = resource.getrlimit(kind)[1]
        value = value if ceiling == resource.RLIM_INFINITY else min(value, ceiling)
        resource.setrlimit(kind, (value, value))
