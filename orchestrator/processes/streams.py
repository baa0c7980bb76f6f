"""Standard output is for results, and a standard error that has gone away is no failure."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path

STDOUT, STDERR = 1, 2
CLEAR_LINE, SHOW_CURSOR = "\r\x1b[2K", "\x1b[?25h"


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


def abandon_stderr() -> None:
    """For when its reader has left, as `| head` and a closed terminal do."""
    with Path(os.devnull).open("wb") as nowhere:
        os.dup2(nowhere.fileno(), STDERR)


def write_last_line(line: str) -> None:
    """For an exit that skips unwinding: it takes no lock, and undoes what a live display did."""
    restore = CLEAR_LINE + SHOW_CURSOR if os.isatty(STDERR) else ""
    with suppress(OSError):
        os.write(STDERR, f"{restore}{line}\n".encode(errors="backslashreplace"))


def show_cursor() -> None:
    if os.isatty(STDERR):
        with suppress(OSError):
            os.write(STDERR, SHOW_CURSOR.encode())
