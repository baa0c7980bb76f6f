"""The commands that write, check and plan configs."""

import json
import shlex
from pathlib import Path
from typing import Annotated

import typer

from orchestrator.bundled import SWEEP_PREFIX, starter_files, write_starter
from orchestrator.cli.options import ConfigPath, Overrides, Vars, with_vars
from orchestrator.cli.output import (
    BAD_INPUT,
    DiagnosticFormat,
    exit_codes,
    say,
    show_diagnostics,
    show_validation,
)
from orchestrator.runtime.hardware import gc_seldom
from orchestrator.runtime.shutdown import skip_teardown

commands = typer.Typer()


@commands.command()
@exit_codes()
def init(
    template: Annotated[
        str,
        typer.Argument(
            help="One of the names above.",
            autocompletion=lambda: sorted(starter_files()),
        ),
    ] = "quickstart",
    folder: Annotated[Path, typer.Option("--dir", help="Where to write it.")] = Path(),
) -> None:
    """Write a config, or a repository of them, to start from.

    \b
    Examples: quickstart, arithmetic, own-data, code, sft-then-rl, gsm8k, config-repo.
    Other methods: dpo, reward-model, distill, ppo, rejection-sampling, pipeline.
    On GPUs: one-gpu, eight-gpus, four-nodes.
    With several turns: tools, tool-choice, own-environment, turn-credit, shell, harbor, sokoban.
    With images: shapes (SmolVLM-256M).
    With several seats: self-play.
    A program of your own that calls the model: agent.
    A training method of your own: own-stage.
    Sweeps: sweep-learning-rate, sweep-algorithm, sweep-model-size, sweep-topology.
    """
    written = write_starter(template, folder)
    for path in written:
        say(path)
    config = [path for path in written if ".toml" in path.suffixes and path.name != "task.toml"][-1]
    command = "sweep" if template.startswith(SWEEP_PREFIX) else "launch"
    say(f"Next: rlrun plan {shlex.quote(str(config))}, then rlrun {command} with it", err=True)


@commands.command()
@exit_codes()
def validate(
    paths: Annotated[list[Path], typer.Argument(metavar="PATH...", help="Configs or folders.")],
    form: Annotated[
        DiagnosticFormat, typer.Option("--format", help="How to print problems.")
    ] = DiagnosticFormat.TEXT,
    strict: Annotated[bool, typer.Option("--strict", help="Treat warnings as errors.")] = False,
    overrides: Overrides = None,
    variables: Vars = None,
) -> None:
    """Report every problem in configs and their data. It needs no GPU or network."""
    skip_teardown()
    with gc_seldom():
        from orchestrator.validation.folders import validate_paths

        result = validate_paths(paths, with_vars(overrides, variables), strict)
    show_validation(result.diagnostics, result.configs, form)
    if any(each.severity == "error" for each in result.diagnostics):
        raise typer.Exit(BAD_INPUT)


@commands.command()
@exit_codes()
def plan(
    config: ConfigPath,
    overrides: Overrides = None,
    variables: Vars = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the plan as JSON.")] = False,
    script: Annotated[bool, typer.Option("--script", help="Print the SLURM scripts.")] = False,
) -> None:
    """Check a config, and print its jobs and their cost."""
    from orchestrator.cli.plans import plan_lines
    from orchestrator.cli.sweep import show_sweep_plan
    from orchestrator.validation.runner import plan_or_raise, validate_config

    given = with_vars(overrides, variables)
    verdict = validate_config(config, given, "plan")
    if script:
        from orchestrator.launch.slurm.submit import batch_scripts

        typer.echo("\n".join(batch_scripts(*plan_or_raise(verdict))), nl=False)
        return
    if verdict.is_sweep:
        show_sweep_plan(config, given, as_json)
        return
    _, planned = plan_or_raise(verdict)
    if as_json:
        typer.echo(json.dumps(planned.to_json(), indent=2))
    else:
        say("\n".join(plan_lines(planned)) + "\n" * bool(verdict.diagnostics))
    show_diagnostics(verdict.diagnostics, err=as_json)


@commands.command("import")
@exit_codes()
def import_(
    source: Annotated[
        Path, typer.Argument(metavar="FILE", help="A config, or a script that starts verl.")
    ],
    out: Annotated[
        Path | None, typer.Option("-o", "--out", help="A new file. Default: stdout.")
    ] = None,
    dialect: Annotated[
        str | None,
        typer.Option("--from", help="trl, verl, prime-rl or synth-ai. Default: detected."),
    ] = None,
    overrides: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Set a key of FILE. Repeatable."),
    ] = None,
    variables: Annotated[
        list[str] | None,
        typer.Option("--var", metavar="NAME=VALUE", help="Set a script's variable. Repeatable."),
    ] = None,
) -> None:
    """Convert a config of TRL, verl, prime-rl or synth-ai. It says what became of each key."""
    from orchestrator.dialects.importing import import_file
    from orchestrator.text_files import write_new_file

    folder = out.parent if out else Path()
    imported = import_file(source, folder, dialect, overrides or (), variables or ())
    if out:
        write_new_file(out, imported.text)
    else:
        typer.echo(imported.text, nl=False)
    say("\n".join(imported.account), err=not out)
    show_diagnostics(imported.diagnostics, err=True)
    if not imported.is_finished:
        raise typer.Exit(BAD_INPUT)


@commands.command()
@exit_codes()
def schema(
    markdown: Annotated[
        bool, typer.Option("--markdown", help="Print the config reference instead.")
    ] = False,
) -> None:
    """Print the JSON Schema of a config, for editors."""
    from orchestrator.config.reference import json_schema, reference_page

    typer.echo(reference_page() if markdown else json.dumps(json_schema(), indent=2))
