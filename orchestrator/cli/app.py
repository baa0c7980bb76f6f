"""The commands. Results go to stdout, progress to stderr."""

import json
import shlex
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Annotated

import typer

from orchestrator.cli.display import printable, showing_progress
from orchestrator.cli.exits import GATE_FAILED, exit_codes
from orchestrator.config.loading import load_as, load_config
from orchestrator.config.run import Config, GradingConfig
from orchestrator.config.starters import CONFIG_NAME, write_starter
from orchestrator.execution.launch import launch as launch_plan
from orchestrator.planning.plan import Plan
from orchestrator.planning.planner import plan_evaluation, plan_training
from orchestrator.processes.signals import run_async
from orchestrator.processes.streams import stdout_reserved
from orchestrator.reporting.wording import result_lines

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

ConfigPath = Annotated[Path, typer.Argument(metavar="CONFIG", help="A TOML file.")]
Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a key. Repeatable.")
]
RunDir = Annotated[Path | None, typer.Option(help="The run folder. Default: a new one in runs/.")]


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"rlrun {metadata.version('rlrun')}")
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """RL post-training of language models from one TOML file."""


@app.command()
@exit_codes()
def init(
    template: Annotated[str, typer.Argument(help="quickstart, own-data or gsm8k.")] = "quickstart",
    folder: Annotated[Path, typer.Option("--dir", help="Where to write it.")] = Path(),
) -> None:
    """Write a config.toml to start from."""
    for path in write_starter(template, folder):
        typer.echo(path)
    typer.echo(f"Next: rlrun launch {shlex.quote(str(folder / CONFIG_NAME))}", err=True)


@app.command()
@exit_codes()
def plan(
    config: ConfigPath,
    overrides: Overrides = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the plan as JSON.")] = False,
) -> None:
    """Check a config and print the jobs that a launch would run."""
    planned = plan_training(load_config(config, overrides or ()))
    typer.echo(json.dumps(planned.to_json(), indent=2) if as_json else printable(str(planned)))


@app.command()
@exit_codes()
def launch(config: ConfigPath, overrides: Overrides = None, run_dir: RunDir = None) -> None:
    """Train a model and report whether it got better."""
    loaded = load_config(config, overrides or ())
    _run(loaded, config, plan_training(loaded), run_dir)


@app.command("eval")
@exit_codes()
def evaluate(
    config: ConfigPath,
    model: Annotated[
        str | None, typer.Option(help="A hub id, or a model's or adapter's folder.")
    ] = None,
    overrides: Overrides = None,
    run_dir: RunDir = None,
) -> None:
    """Evaluate a model on the config's held-out sets, without training."""
    loaded = load_config(config, overrides or ())
    if model is not None:
        loaded.model = loaded.model.with_base(model)
    _run(loaded, config, plan_evaluation(loaded), run_dir)


@app.command()
@exit_codes()
def grade(
    config: ConfigPath,
    rows: Annotated[Path, typer.Argument(help="JSON Lines: a task's columns and `completion`.")],
    overrides: Overrides = None,
    environment: Annotated[str | None, typer.Option(help="Whose graders, if several.")] = None,
) -> None:
    """Grade given completions with the config's graders, without a model."""
    from orchestrator.jobs.grade import grade_rows  # keeps the other commands' start-up short

    loaded = load_as(GradingConfig, config, overrides or ())
    with stdout_reserved():
        grades = run_async(grade_rows(loaded, rows, environment))
    for result in grades:
        typer.echo(json.dumps(asdict(result)))


def _run(config: Config, path: Path, planned: Plan, run_dir: Path | None) -> None:
    with showing_progress() as progress:
        folder, summary = launch_plan(config, path, planned, run_dir, progress)
    for line in (*result_lines(summary), f"Report: {folder.report}"):
        typer.echo(printable(line))
    if summary["gate"] and not summary["gate"]["passed"]:
        raise typer.Exit(GATE_FAILED)
