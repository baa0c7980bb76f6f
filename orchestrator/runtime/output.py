"""Keeps stdout for results, and filters secrets and control characters out of what is printed.

Python's own streams are filtered as they are written. Native code and child processes write to the
descriptor instead, so that leads to a relay. The relay is a process, not a thread, so that it still
passes on the last words of a program that has crashed or frozen.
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

_own_stderr = STDERR


def real_stderr() -> int:
    """The descriptor of the program's real stderr, also while that is diverted."""
    return _own_stderr


@contextmanager
def stderr_diverted(to: IO[bytes]) -> Iterator[None]:
    global _own_stderr
    _own_stderr = os.dup(STDERR)
    os.dup2(to.fileno(), STDERR)
    try:
        yield
    finally:
        with suppress(OSError):
            sys.stderr.flush()
        saved, _own_stderr = _own_stderr, STDERR
        os.dup2(saved, STDERR)
        os.close(saved)


@contextmanager
def stdout_reserved() -> Iterator[None]:
    """Meanwhile, what users' code and its child processes print goes to stderr."""
    sys.stdout.flush()
    saved = os.dup(STDOUT)
    os.dup2(STDERR, STDOUT)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved, STDOUT)
        os.close(saved)


def discard_writes(descriptor: int) -> None:
    """For a stream that takes no more, as after `| head`, a closed terminal or a full disk."""
    with Path(os.devnull).open("wb") as nowhere:
        os.dup2(nowhere.fileno(), descriptor)


def open_closed_streams() -> None:
    """For a program that was started with `>&-` or `2>&-`, where Python has no stream."""
    for name, descriptor in (("stdout", STDOUT), ("stderr", STDERR)):
        if getattr(sys, name) is None:
            if (nowhere := os.open(os.devnull, os.O_WRONLY)) != descriptor:
                os.dup2(nowhere, descriptor)
            os.set_inheritable(descriptor, True)
            setattr(sys, name, os.fdopen(descriptor, "w", closefd=False))


def write_last_line(line: str) -> None:
    """For an exit that skips unwinding: it takes no lock, and undoes what a live display did."""
    restore = CLEAR_LINE + SHOW_CURSOR if os.isatty(_own_stderr) else ""
    with suppress(OSError):
        os.write(_own_stderr, f"{restore}{printable(line)}\n".encode())


def show_cursor() -> None:
    if os.isatty(_own_stderr):
        with suppress(OSError):
            os.write(_own_stderr, SHOW_CURSOR.encode())


BOOT = (
    "import sys; sys.path.append({root!r}); from orchestrator.runtime.output import relay; "
    "relay({variables})"
)
# A secret may come in two pieces, so the start of a line waits a little for its end.
LINE_WAIT_S, MAX_LINE_BYTES = 0.2, 2**20
DRAIN_DEADLINE_S = 0.5
COLOUR = re.compile(r"\x1b\[[\d;]*m")


def filter_python_output() -> None:
    """For as long as the present `sys.stdout` and `sys.stderr` last."""
    for stream in (sys.stdout, sys.stderr):
        _filter_writes(stream)


def unfiltered_stream(descriptor: int) -> TextIO:
    """For rlrun's own colours and live display, whose texts are made `printable` one by one."""
    return open(descriptor, "w", encoding=sys.stderr.encoding, errors="replace", closefd=False)


@contextmanager
def output_to_stderr() -> Iterator[None]:
    """Meanwhile, what users' code and its child processes print goes to stderr, filtered.
    A program that calls rlrun as a library keeps its own stderr."""
    with _stderr_relayed() if shutdown.exits_after_command() else nullcontext(), stdout_reserved():
        yield


@contextmanager
def _stderr_relayed() -> Iterator[None]:
    reader, writer = os.pipe()
    root = str(Path(orchestrator.__file__).parent.parent)
    process = subprocess.Popen(
        [sys.executable, "-I", "-S", "-c", BOOT.format(root=root, variables=reader)],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        pass_fds=[reader],
        start_new_session=True,  # it has the last lines to pass on after a Ctrl-C
    )
    assert process.stdin
    os.close(reader)

    def tell(name: str, value: str, is_marked: bool) -> None:
        with suppress(OSError):
            os.write(writer, f"{json.dumps([name, value, is_marked])}\n".encode())

    try:
        with process.stdin, stderr_diverted(process.stdin), redaction.secret_listener(tell):
            yield
    finally:
        os.close(writer)
        with suppress(subprocess.TimeoutExpired):  # a child that lives on keeps the relay open
            process.wait(DRAIN_DEADLINE_S)


def relay(variables: int) -> None:
    """Copies stdin to stderr. The descriptor `variables` tells of secrets, one on each line."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)  # a scheduler signals every process of a job
    os.set_blocking(variables, False)
    told = b""
    for lines in _arriving_lines():
        with suppress(BlockingIOError):
            while more := os.read(variables, 2**16):
                told += more
        *records, told = told.split(b"\n")
        for record in records:
            redaction.learn_secret(*json.loads(record))
        content = _filtered(lines.decode(errors="backslashreplace")).encode()
        with suppress(OSError):  # its reader has left, or the disk is full
            while content:
                content = content[os.write(STDERR, content) :]


def _arriving_lines() -> Iterator[bytes]:
    """Whole lines where possible, and nothing after each pause."""
    held = b""
    while True:
        if not select.select([0], [], [], LINE_WAIT_S)[0] or len(held) > MAX_LINE_BYTES:
            yield held
            held = b""
        elif more := os.read(0, 2**16):
            lines, line_end, held = (held + more).rpartition(b"\n")
            yield lines + line_end
        else:
            yield held
            return


def _filter_writes(stream: Any) -> None:
    if "write" not in vars(stream):
        write = stream.write
        stream.write = lambda text: write(_filtered(text))


def _filtered(text: str) -> str:
    """Colours are dropped. A progress bar keeps the carriage return that it starts with."""
    lines = COLOUR.sub("", text).split("\r\n")
    start = "\r" if lines[0].startswith("\r") else ""
    lines[0] = lines[0].removeprefix(start)
    return start + "\r\n".join(map(printable, lines))
