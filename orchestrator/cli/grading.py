"""The command that tries graders without a model."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from orchestrator.cli.exits import exit_codes
from orchestrator.cli.options import ConfigPath, Overrides, Vars, with_vars

commands = typer.Typer()

ALWAYS = ("reward", "status", "detail", "components")


@commands.command()
@exit_codes()
def grade(
    config: ConfigPath,
    rows: Annotated[Path, typer.Argument(help="Rows with a task's columns and `completion`.")],
    overrides: Overrides = None,
    variables: Vars = None,
    environment: Annotated[str | None, typer.Option(help="Whose graders, if several.")] = None,
) -> None:
    """Grade given completions with the config's graders, without a model."""
    from orchestrator.config.loading import load_as
    from orchestrator.config.run import GradingConfig
    from orchestrator.jobs.grade import grade_rows
    from orchestrator.processes.output import output_to_stderr
    from orchestrator.processes.signals import run_async
    from orchestrator.processes.supervision import supervised
    from orchestrator.progress import Progress

    loaded = load_as(GradingConfig, config, with_vars(overrides, variables))
    with output_to_stderr(), supervised(loaded.compute, Progress("grade")):
        grades = run_async(grade_rows(loaded, rows, environment))
    for result in grades:
        shown = {key: value for key, value in asdict(result).items() if value or key in ALWAYS}
        typer.echo(json.dumps(shown))
