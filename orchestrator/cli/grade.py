"""`rlrun grade`, which tries graders without a model."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from orchestrator.cli.options import ConfigPath, Overrides, Vars, with_vars
from orchestrator.cli.output import exit_codes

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
    from orchestrator.offline_grading import grade_rows
    from orchestrator.progress import Progress
    from orchestrator.runtime.output import output_to_stderr
    from orchestrator.runtime.signals import run_async
    from orchestrator.runtime.watchdog import supervised

    loaded = load_as(GradingConfig, config, with_vars(overrides, variables))
    with output_to_stderr(), supervised(loaded.compute, Progress("grade")):
        grades = run_async(grade_rows(loaded, rows, environment))
    for result in grades:
        shown = {key: value for key, value in asdict(result).items() if value or key in ALWAYS}
        typer.echo(json.dumps(shown))
