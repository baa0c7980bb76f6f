"""Prints results and messages."""

import re

import typer

CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Messages quote users' and models' text, which must not steer the terminal."""
    return CONTROL_CHARACTERS.sub(lambda match: repr(match[0])[1:-1], text)


def say(text: object, err: bool = False) -> None:
    typer.echo(printable(str(text)), err=err)
