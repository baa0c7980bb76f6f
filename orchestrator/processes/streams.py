"""Standard output is for results, and a standard error that has gone away is no failure."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path
from typing import IO

from orchestrator.wording import printable

STDOUT, STDERR = 1, 2
CLEAR_LINE, SHOW_CURSOR = "\r\x1b[2K", "\x1b[?25h"

_own_stderr = STDERR


def own_stderr() -> int:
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


def abandon(descriptor: int) -> None:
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
