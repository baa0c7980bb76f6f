"""Prints results and messages."""

import typer

from orchestrator.wording import printable


def say(text: object, err: bool = False) -> None:
    typer.echo(printable(str(text)), err=err)
