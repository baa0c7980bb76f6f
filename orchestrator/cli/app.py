"""The commands. Results go to stdout, progress to stderr.

Each imports what it needs when it is called, so that `validate` starts quickly.
"""

import json
import shlex
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from orchestrator.cli import operating, reports, rollouts, running, serving, sweeping
from orchestrator.cli.diagnostics import Format, show, show_validation
from orchestrator.cli.exits import BAD_INPUT, RUN_FAILED, exit_codes
from orchestrator.cli.options import ConfigPath, Overrides, Vars, with_vars
from orchestrator.cli.terminal import say
from orchestrator.config.starters import SWEEP_PREFIX, starters, write_starter
from orchestrator.errors import InputError

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
app.add_typer(running.commands)
app.add_typer(sweeping.commands)
app.add_typer(serving.commands)
app.add_typer(operating.commands)
app.add_typer(reports.commands)
app.add_typer(rollouts.commands)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib import metadata

        say(f"rlrun {metadata.version('rlrun')}")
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
    template: Annotated[
        str,
        typer.Argument(
            help="An example, or a sweep.",
            autocompletion=lambda: sorted(starters()),
        ),
    ] = "quickstart",
    folder: Annotated[Path, typer.Option("--dir", help="Where to write it.")] = Path(),
) -> None:
    """Write a config, or a repository of them, to start from.

    \b
    Examples: quickstart, own-data, code, sft-then-rl, gsm8k, config-repo.
    On GPUs: one-gpu, eight-gpus, four-nodes.
    With several turns: tools, own-environment, shell, sokoban.
    Sweeps: sweep-learning-rate, sweep-algorithm, sweep-model-size, sweep-topology.
    """
    written = write_starter(template, folder)
    for path in written:
        say(path)
    config = [path for path in written if ".toml" in path.suffixes][-1]
    command = "sweep" if template.startswith(SWEEP_PREFIX) else "launch"
    say(f"Next: rlrun plan {shlex.quote(str(config))}, then rlrun {command} with it", err=True)


@app.command()
@exit_codes()
def validate(
    paths: Annotated[list[Path], typer.Argument(metavar="PATH...", help="Configs or folders.")],
    form: Annotated[Format, typer.Option("--format", help="How to print faults.")] = Format.TEXT,
    strict: Annotated[bool, typer.Option("--strict", help="Make warnings errors.")] = False,
    overrides: Overrides = None,
    variables: Vars = None,
) -> None:
    """Report every fault of configs and their data, without a GPU or the network."""
    from orchestrator.checks import collection

    result = collection.validate(paths, with_vars(overrides, variables), strict)
    show_validation(result.diagnostics, result.configs, form)
    if any(each.severity == "error" for each in result.diagnostics):
        raise typer.Exit(BAD_INPUT)


@app.command()
@exit_codes()
def plan(
    config: ConfigPath,
    overrides: Overrides = None,
    variables: Vars = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the plan as JSON.")] = False,
    script: Annotated[bool, typer.Option("--script", help="Print its SLURM scripts.")] = False,
) -> None:
    """Check a config, and print its jobs and what they will cost."""
    from orchestrator.checks.acceptance import accept
    from orchestrator.checks.verdict import judge
    from orchestrator.cli.plans import plan_lines

    given = with_vars(overrides, variables)
    verdict = judge(config, given, "plan")
    if script:
        from orchestrator.execution.slurm.submit import scripts_of

        typer.echo("\n".join(scripts_of(*accept(verdict))), nl=False)
        return
    if verdict.is_sweep:
        sweeping.show_sweep_plan(config, given, as_json)
        return
    _, planned = accept(verdict)
    if as_json:
        typer.echo(json.dumps(planned.to_json(), indent=2))
    else:
        say("\n".join(plan_lines(planned)) + "\n" * bool(verdict.diagnostics))
    show(verdict.diagnostics, err=as_json)


@app.command()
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
    from orchestrator.processes.signals import run_async
    from orchestrator.processes.streams import stdout_reserved
    from orchestrator.processes.supervision import supervised
    from orchestrator.progress import Progress

    loaded = load_as(GradingConfig, config, with_vars(overrides, variables))
    with stdout_reserved(), supervised(loaded.compute, Progress("grade")):
        grades = run_async(grade_rows(loaded, rows, environment))
    for result in grades:
        typer.echo(json.dumps(asdict(result)))


@app.command()
@exit_codes()
def burst(
    config: Annotated[
        Path | None, typer.Argument(metavar="[CONFIG]", help="Only its [sandbox] is read.")
    ] = None,
    n: Annotated[int, typer.Option("-n", min=1, help="How many lifecycles.")] = 100,
    concurrency: Annotated[
        int | None, typer.Option("-c", min=1, help="How many at once: sandbox.concurrency.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
    overrides: Overrides = None,
    variables: Vars = None,
    backend: Annotated[
        str | None, typer.Option(help="local, container, collimate or subprocess.")
    ] = None,
    preload: Annotated[
        list[str] | None, typer.Option(metavar="MODULE", help="For `local`. Repeatable.")
    ] = None,
    code: Annotated[
        str | None, typer.Option(metavar="PYTHON", help="What each runs. Default: print(1).")
    ] = None,
) -> None:
    """Time many sandboxes: each is created, runs some Python and is closed."""
    from orchestrator.cli import bursts

    sandbox = bursts.load_sandbox(
        config,
        with_vars(overrides, variables),
        backend=backend,
        concurrency=concurrency,
        preload=preload or None,
    )
    result = bursts.run_with_progress(sandbox, n, code)
    if as_json:
        typer.echo(json.dumps(bursts.to_json(result), indent=2))
    else:
        say("\n".join(bursts.burst_lines(result)))
    if result.errors:
        raise typer.Exit(RUN_FAILED)


@app.command("import")
@exit_codes()
def import_(
    source: Annotated[Path, typer.Argument(metavar="FILE", help="A synth-ai config.")],
    out: Annotated[Path | None, typer.Option("-o", "--out", help="Default: stdout.")] = None,
) -> None:
    """Write a synth-ai config as a native one, and account for each of its keys."""
    from orchestrator.checks.verdict import judge
    from orchestrator.config.importing import import_file, write_new

    faults = [each for each in judge(source, (), "validate").diagnostics if each.severity != "note"]
    errors = [each.statement for each in faults if each.severity == "error"]
    text, account = import_file(source, out.parent if out else Path(), errors)
    if out:
        write_new(out, text)
    else:
        typer.echo(text, nl=False)
    say("\n".join(account), err=not out)
    show(faults, err=True)


@app.command()
@exit_codes()
def schema(
    markdown: Annotated[bool, typer.Option("--markdown", help="As a page of tables.")] = False,
) -> None:
    """Print the JSON Schema of a config, for editors."""
    from orchestrator.config.json_schema import json_schema
    from orchestrator.config.reference import reference_page

    typer.echo(reference_page() if markdown else json.dumps(json_schema(), indent=2))


@app.command()
@exit_codes()
def doctor(
    config: Annotated[
        Path | None, typer.Argument(metavar="[CONFIG]", help="Also ask the servers that it names.")
    ] = None,
    variables: Vars = None,
) -> None:
    """Check this machine: packages, devices, memory, disk and sandbox."""
    from orchestrator.checks.doctor import examine_machine
    from orchestrator.config.loading import load_config

    if variables and not config:
        raise InputError("--var needs a template; name one")
    loaded = load_config(config, with_vars(None, variables)) if config else None
    results = list(examine_machine(loaded))
    for result in results:
        say(f"{result.status:8}{result.subject:12}{result.detail}")
    if any(result.status == "problem" for result in results):
        raise typer.Exit(RUN_FAILED)
