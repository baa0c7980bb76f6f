"""Prints results and messages."""

from collections.abc import Sequence

import typer

from orchestrator.processes.streams import STDERR, abandon
from orchestrator.wording import printable


def say(text: object, err: bool = False) -> None:
    try:
        typer.echo(printable(str(text)), err=err)
    except OSError:
        if not err:
            raise
        abandon(STDERR)


def columns(rows: Sequence[Sequence[str]]) -> list[str]:
    """Each cell is kept to one line."""
    cells = [[printable(" ".join(cell.split())) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
