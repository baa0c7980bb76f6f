"""How a command ends."""

import errno
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

import typer

from orchestrator.cli.diagnostics import show
from orchestrator.cli.terminal import say
from orchestrator.config.diagnostics import ConfigError
from orchestrator.errors import InputError, RunError
from orchestrator.processes.signals import Interrupted, interruptible
from orchestrator.processes.streams import STDERR, STDOUT, abandon

RUN_FAILED = 1
BAD_INPUT = 2
GATE_FAILED = 3

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def exit_codes() -> Iterator[None]:
    try:
        with reporting_failed_writes(), interruptible():
            yield
    except InputError as error:
        _fail(error, BAD_INPUT)
    except RunError as error:
        _fail(error, RUN_FAILED)
    except Interrupted as stop:
        _fail(stop, stop.exit_code)


@contextmanager
def reporting_failed_writes() -> Iterator[None]:
    """A full disk or a closed pipe ends the program with one line."""
    try:
        yield
    except OSError as error:
        if error.errno not in (*NO_ROOM, errno.EPIPE):
            raise
        try:
            sys.stdout.flush()
        except OSError:
            abandon(STDOUT)  # or Python would try again as it exits, and print that failure
        remedy = "; the disk is full, so free some space" * (error.errno in NO_ROOM)
        target = error.filename or "the output"
        say(f"error: can't write {target}: {error.strerror}{remedy}", err=True)
        raise SystemExit(RUN_FAILED) from None


def _fail(reason: BaseException, code: int) -> NoReturn:
    try:
        if isinstance(reason, ConfigError):
            show(reason.diagnostics, err=True)
        else:
            say(f"error: {reason}", err=True)
    except OSError:
        abandon(STDERR)
    raise typer.Exit(code)
