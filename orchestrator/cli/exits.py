"""How a command ends."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

import typer

from orchestrator.cli.diagnostics import show
from orchestrator.cli.terminal import say
from orchestrator.config.diagnostics import ConfigError
from orchestrator.errors import InputError, RunError
from orchestrator.processes.signals import Interrupted, interruptible
from orchestrator.processes.streams import abandon_stderr

RUN_FAILED = 1
BAD_INPUT = 2
GATE_FAILED = 3


@contextmanager
def exit_codes() -> Iterator[None]:
    try:
        with interruptible():
            yield
    except InputError as error:
        _fail(error, BAD_INPUT)
    except RunError as error:
        _fail(error, RUN_FAILED)
    except Interrupted as stop:
        _fail(stop, stop.exit_code)


def _fail(reason: BaseException, code: int) -> NoReturn:
    try:
        if isinstance(reason, ConfigError):
            show(reason.diagnostics, err=True)
        else:
            say(f"error: {reason}", err=True)
    except OSError:
        abandon_stderr()
    raise typer.Exit(code)
