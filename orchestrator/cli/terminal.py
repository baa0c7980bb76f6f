"""Prints results and messages."""

import re
from collections.abc import Sequence

import typer

CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Messages quote users' and models' text, which must not steer the terminal."""
    return CONTROL_CHARACTERS.sub(lambda match: repr(match[0])[1:-1], text)


def say(text: object, err: bool = False) -> None:
    typer.echo(printable(str(text)), err=err)


def columns(rows: Sequence[Sequence[str]]) -> list[str]:
    """Each cell is kept to one line."""
    cells = [[printable(" ".join(cell.split())) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
