"""The command that tries a config before its run."""

import json
import math
from typing import Annotated

import typer

from orchestrator.cli.launch import read_source
from orchestrator.cli.options import ConfigPath, Overrides, Vars, with_vars
from orchestrator.cli.output import GATE_FAILED, exit_codes, say
from orchestrator.errors import InputError
from orchestrator.redaction import redact_data

commands = typer.Typer()


@commands.command()
@exit_codes()
def probe(
    config: ConfigPath,
    overrides: Overrides = None,
    variables: Vars = None,
    scale: Annotated[
        float, typer.Option(min=1, max=1000, help="Sample this many times as much.")
    ] = 1,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
    parent: Annotated[int | None, typer.Option(hidden=True)] = None,
) -> None:
    """Try a config briefly, and say go or stop. It leaves no run behind."""
    from orchestrator.cli.progress import showing_progress
    from orchestrator.runtime.hardware import gc_paused
    from orchestrator.runtime.shutdown import exit_with_parent

    with gc_paused():
        from orchestrator.probe import run, text

    if math.isnan(scale):
        raise InputError("--scale takes a number from 1 to 1000")
    if parent:
        exit_with_parent(parent)
    source = read_source(config)
    with showing_progress() as progress:
        result = run.probe(source, with_vars(overrides, variables), progress, scale)
    if as_json:
        typer.echo(json.dumps(redact_data(result), indent=2))
    else:
        for line in text.result_lines(result):
            say(line)
    if result["verdict"] == "stop":
        raise typer.Exit(GATE_FAILED)
