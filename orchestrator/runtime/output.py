"""Keeps stdout for results, and filters secrets and control characters out of what is printed.

Python's own streams are filtered as they are written. Native code and child processes write to the
file descriptor instead, so that is redirected to a relay. The relay is a process and not a thread,
so that it still passes on the last output of a program that has crashed or frozen.
"""

import json
import os
import re
import select
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout, suppress
from pathlib import Path
from typing import IO, Any, TextIO

import orchestrator
from orchestrator import redaction
from orchestrator.runtime import shutdown
from orchestrator.wording import printable

STDOUT, STDERR = 1, 2
CLEAR_LINE, SHOW_CURSOR = "\r\x1b[2K", "\x1b[?25h"

WRITE_DEADLINE_S = 0.5
"""For a write during an emergency exit, since stderr may be a full pipe."""

_real_stderr = STDERR

RELAY_BOOT = (
    "import sys; sys.path.append({root!r}); from orchestrator.runtime.output import relay; "
    "relay({secrets})"
)
# A secret may arrive in two pieces, so the relay waits a little for the end of a line.
LINE_WAIT_S, MAX_LINE_BYTES = 0.2, 2**20
DRAIN_DEADLINE_S = 0.5
COLOUR = re.compile(r"\x1b\[[\d;]*m")


def filter_python_output() -> None:
    """Filters all later writes to the present `sys.stdout` and `sys.stderr`."""
    for stream in (sys.stdout, sys.stderr):
        _filter_writes(stream)


def _filter_writes(stream: Any) -> None:
    if "write" not in vars(stream):
        write = stream.write
        stream.write = lambda text: write(_filtered(text))


def _filtered(text: str) -> str:
    """Drops colours, and keeps the carriage return with which a progress bar starts."""
    lines = COLOUR.sub("", text).split("\r\n")
    start = "\r" if lines[0].startswith("\r") else ""
    lines[0] = lines[0].removeprefix(start)
    return start + "\r\n".join(map(printable, lines))


@contextmanager
def output_to_stderr() -> Iterator[None]:
    """Sends what the user's code and its child processes print to stderr, filtered. A program that
    calls rlrun as a library keeps its own stderr, without a relay."""
    with (
        _stderr_relayed() if shutdown.exits_after_command() else nullcontext(),
        _stdout_to_stderr(),
    ):
        yield


@contextmanager
def kept_stream(original: TextIO) -> Iterator[TextIO]:
    """A copy of stdout or stderr that `output_to_stderr` neither redirects nor filters."""
    try:
        descriptor = os.dup(original.fileno())
    except OSError:  # it is not a file, and so will not be redirected
        yield original
        return
    with os.fdopen(
        descriptor, "w", encoding=original.encoding, errors="backslashreplace"
    ) as stream:
        yield stream


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    sys.stdout.flush()
    saved = os.dup(STDOUT)
    os.dup2(STDERR, STDOUT)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved, STDOUT)
        os.close(saved)


@contextmanager
def _stderr_diverted(to: IO[bytes]) -> Iterator[None]:
    global _real_stderr
    _real_stderr = os.dup(STDERR)
    os.dup2(to.fileno(), STDERR)
    try:
        yield
    finally:
        with suppress(OSError):
            sys.stderr.flush()
        saved, _real_stderr = _real_stderr, STDERR
        os.dup2(saved, STDERR)
        os.close(saved)


@contextmanager
def _stderr_relayed() -> Iterator[None]:
    reader, writer = os.pipe()
    root = str(Path(orchestrator.__file__).parent.parent)
    process = subprocess.Popen(
        [sys.executable, "-I", "-S", "-c", RELAY_BOOT.format(root=root, secrets=reader)],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        pass_fds=[reader],
        start_new_session=True,  # it must survive Ctrl-C, to pass on the last lines
    )
    assert process.stdin
    os.close(reader)

    def send_secret(name: str, value: str, is_marked: bool) -> None:
        with suppress(OSError):
            os.write(writer, f"{json.dumps([name, value, is_marked])}\n".encode())

    try:
        with process.stdin, _stderr_diverted(process.stdin), redaction.secret_listener(send_secret):
            yield
    finally:
        os.close(writer)
        with suppress(subprocess.TimeoutExpired):  # a child that lives on keeps the relay open
            process.wait(DRAIN_DEADLINE_S)


def relay(secrets: int) -> None:
    """The relay process. It copies stdin to stderr, filtered, and learns of new secrets from JSON
    lines on the descriptor `secrets`."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)  # a scheduler signals every process of a job
    os.set_blocking(secrets, False)
    received = b""
    for lines in _arriving_lines():
        with suppress(BlockingIOError):
            while more := os.read(secrets, 2**16):
                received += more
        *records, received = received.split(b"\n")
        for record in records:
            redaction.learn_secret(*json.loads(record))
        content = _filtered(lines.decode(errors="backslashreplace")).encode()
        with suppress(OSError):  # the reader has gone, or the disk is full
            while content:
                content = content[os.write(STDERR, content) :]


def _arriving_lines() -> Iterator[bytes]:
    """Yields whole lines where it can. After a pause it yields what it has, even if that is
    empty."""
    pending = b""
    while True:
        if not select.select([0], [], [], LINE_WAIT_S)[0] or len(pending) > MAX_LINE_BYTES:
            yield pending
            pending = b""
        elif more := os.read(0, 2**16):
            lines, line_end, pending = (pending + more).rpartition(b"\n")
            yield lines + line_end
        else:
            yield pending
            return


def real_stderr() -> int:
    """The descriptor of the program's original stderr, even while stderr goes to the relay."""
    return _real_stderr


def discard_writes(descriptor: int) -> None:
    """Points a descriptor at /dev/null once it cannot be written to, as after `| head`, a closed
    terminal or a full disk."""
    with Path(os.devnull).open("wb") as nowhere:
        os.dup2(nowhere.fileno(), descriptor)


def open_closed_streams() -> None:
    """Gives Python a stdout and a stderr if the program was started with `>&-` or `2>&-`."""
    for name, descriptor in (("stdout", STDOUT), ("stderr", STDERR)):
        if getattr(sys, name) is None:
            if (nowhere := os.open(os.devnull, os.O_WRONLY)) != descriptor:
                os.dup2(nowhere, descriptor)
            os.set_inheritable(descriptor, True)
            setattr(sys, name, os.fdopen(descriptor, "w", closefd=False))


def write_last_line(line: str) -> None:
    """Writes to stderr during an emergency exit. It takes no lock, and restores the terminal from a
    live display."""
    restore = CLEAR_LINE + SHOW_CURSOR if os.isatty(_real_stderr) else ""
    with suppress(OSError):
        os.write(_real_stderr, f"{restore}{printable(line)}\n".encode())


def show_cursor() -> None:
    if os.isatty(_real_stderr):
        with suppress(OSError):
            os.write(_real_stderr, SHOW_CURSOR.encode())


def unfiltered_stream(descriptor: int) -> TextIO:
    """A stream for rlrun's own colours and live display. Callers make each text `printable`
    first."""
    return open(descriptor, "w", encoding=sys.stderr.encoding, errors="replace", closefd=False)
