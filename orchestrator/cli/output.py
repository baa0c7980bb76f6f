"""Prints results and diagnostics, and turns errors into exit codes."""

import errno
import json
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import StrEnum
from typing import NoReturn

import typer

from orchestrator.config.issues import SET_OPTION, VAR_OPTION, ConfigError, Diagnostic
from orchestrator.errors import InputError, RunError
from orchestrator.runtime.output import STDERR, STDOUT, discard_writes, unfiltered_stream
from orchestrator.runtime.signals import Interrupted, interruptible
from orchestrator.wording import counted, printable


def say(text: object, err: bool = False) -> None:
    try:
        typer.echo(printable(str(text)), err=err)
    except OSError:
        if not err:
            raise
        discard_writes(STDERR)


def terminal_width() -> int:
    from rich.console import Console

    return Console().width  # the terminal's, also where stdout is a pipe


def columns(rows: Sequence[Sequence[str]]) -> list[str]:
    """Aligns rows as a table, with each cell on one line."""
    cells = [[printable(" ".join(cell.split())) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


COLOURS = {"error": "red", "warning": "yellow", "note": "cyan"}


class DiagnosticFormat(StrEnum):
    TEXT = "text"
    JSON = "json"
    GITHUB = "github"


def show_validation(
    diagnostics: Sequence[Diagnostic], configs: int, form: DiagnosticFormat
) -> None:
    """Prints the result of `validate`. For scripts, stdout has only the errors and warnings."""
    problems = [each for each in diagnostics if each.severity != "note"]
    if form is DiagnosticFormat.JSON:
        typer.echo(json.dumps([_record(each) for each in problems], indent=2))
    elif form is DiagnosticFormat.GITHUB:
        for each in problems:
            say(_annotation(each))
    else:
        show_diagnostics(problems)
    show_diagnostics(
        [each for each in diagnostics if each.severity == "note"],
        err=form is not DiagnosticFormat.TEXT,
    )
    counts = Counter(each.severity for each in problems)
    found = " and ".join(counted(counts[name], name) for name in sorted(counts)) or "no problems"
    say(f"Checked {counted(configs, 'config')}: {found}.", err=form is not DiagnosticFormat.TEXT)


def show_diagnostics(diagnostics: Sequence[Diagnostic], err: bool = False) -> None:
    """Prints diagnostics. A note that many files share is printed once."""
    files = Counter(each.statement for each in diagnostics if each.severity == "note")
    for each in diagnostics:
        text = printable(str(each))
        if each.severity == "note":
            if not (count := files.pop(each.statement, 0)):
                continue
            text += f" (also in {counted(count - 1, 'other file')})" if count > 1 else ""
        if (stream := sys.stderr if err else sys.stdout).isatty():
            label = f" {each.severity}:"
            coloured = typer.style(label, fg=COLOURS[each.severity], bold=True)
            typer.echo(text.replace(label, coloured, 1), unfiltered_stream(stream.fileno()))
        else:
            say(text, err)


def _record(diagnostic: Diagnostic) -> dict[str, object]:
    return {
        "file": diagnostic.location.file,
        "line": diagnostic.location.line,
        "severity": diagnostic.severity,
        "key": diagnostic.key,
        "message": diagnostic.message,
    }


def _annotation(diagnostic: Diagnostic) -> str:
    place = diagnostic.location
    is_option = place.file in (SET_OPTION, VAR_OPTION)
    properties = {} if is_option else {"file": place.file, "line": place.line}
    listed = ",".join(
        f"{name}={_escaped(str(value)).replace(':', '%3A').replace(',', '%2C')}"
        for name, value in (properties | {"title": "rlrun"}).items()
        if value
    )
    return f"::{diagnostic.severity} {listed}::{_escaped(diagnostic.statement)}"


def _escaped(text: str) -> str:
    return text.replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A")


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
    """Turns a full disk or a closed pipe into a one-line error."""
    try:
        yield
    except OSError as error:
        if error.errno not in (*NO_ROOM, errno.EPIPE):
            raise
        try:
            sys.stdout.flush()
        except OSError:
            discard_writes(STDOUT)  # or Python would try again as it exits, and print that failure
        remedy = "; the disk is full, so free some space" * (error.errno in NO_ROOM)
        target = error.filename or "the output"
        say(f"error: can't write {target}: {error.strerror}{remedy}", err=True)
        raise SystemExit(RUN_FAILED) from None


def _fail(reason: BaseException, code: int) -> NoReturn:
    try:
        if isinstance(reason, ConfigError):
            show_diagnostics(reason.diagnostics, err=True)
        else:
            say(f"error: {reason}", err=True)
    except OSError:
        discard_writes(STDERR)
    raise typer.Exit(code)
