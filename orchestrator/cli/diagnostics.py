"""Diagnostics for people, for scripts and for GitHub."""

import json
import sys
from collections import Counter
from collections.abc import Sequence
from enum import StrEnum

import typer

from orchestrator.cli.terminal import say
from orchestrator.config.diagnostics import COMMAND_LINE, VAR_OPTION, Diagnostic
from orchestrator.processes.output import unfiltered
from orchestrator.wording import counted, printable

COLOURS = {"error": "red", "warning": "yellow", "note": "cyan"}


class Format(StrEnum):
    TEXT = "text"
    JSON = "json"
    GITHUB = "github"


def show_validation(diagnostics: Sequence[Diagnostic], configs: int, form: Format) -> None:
    """For scripts, stdout holds the faults alone."""
    faults = [each for each in diagnostics if each.severity != "note"]
    if form is Format.JSON:
        typer.echo(json.dumps([_record(each) for each in faults], indent=2))
    elif form is Format.GITHUB:
        for each in faults:
            say(_annotation(each))
    else:
        show(faults)
    show([each for each in diagnostics if each.severity == "note"], err=form is not Format.TEXT)
    counts = Counter(each.severity for each in faults)
    found = " and ".join(counted(counts[name], name) for name in sorted(counts)) or "no faults"
    say(f"Checked {counted(configs, 'config')}: {found}.", err=form is not Format.TEXT)


def show(diagnostics: Sequence[Diagnostic], err: bool = False) -> None:
    """A note that many files share is said once."""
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
            typer.echo(text.replace(label, coloured, 1), unfiltered(stream.fileno()))
        else:
            say(text, err)


def _record(diagnostic: Diagnostic) -> dict[str, object]:
    return {
        "file": diagnostic.place.file,
        "line": diagnostic.place.line,
        "severity": diagnostic.severity,
        "key": diagnostic.key,
        "message": diagnostic.message,
    }


def _annotation(diagnostic: Diagnostic) -> str:
    place = diagnostic.place
    is_option = place.file in (COMMAND_LINE, VAR_OPTION)
    properties = {} if is_option else {"file": place.file, "line": place.line}
    listed = ",".join(
        f"{name}={_escaped(str(value)).replace(':', '%3A').replace(',', '%2C')}"
        for name, value in (properties | {"title": "rlrun"}).items()
        if value
    )
    return f"::{diagnostic.severity} {listed}::{_escaped(diagnostic.statement)}"


def _escaped(text: str) -> str:
    return text.replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A")
