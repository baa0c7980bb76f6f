"""`rlrun doctor` and `rlrun burst`, which test this machine and its sandboxes."""

import json
from pathlib import Path
from typing import Annotated

import typer

from orchestrator.cli.options import Overrides, Vars, with_vars
from orchestrator.cli.output import RUN_FAILED, exit_codes, say
from orchestrator.errors import InputError

commands = typer.Typer()


@commands.command()
@exit_codes()
def doctor(
    config: Annotated[
        Path | None,
        typer.Argument(
            metavar="[CONFIG]", help="Also check what this config needs, such as its servers."
        ),
    ] = None,
    variables: Vars = None,
) -> None:
    """Check this machine's packages, hardware and sandbox."""
    from orchestrator.validation.doctor import examine_machine
    from orchestrator.validation.runner import load_config

    if variables and not config:
        raise InputError("--var needs a template; name one")
    loaded = load_config(config, with_vars(None, variables)) if config else None
    results = list(examine_machine(loaded))
    for result in results:
        for number, line in enumerate(result.detail.splitlines()):
            say((" " * 21 if number else f"{result.status:8}{result.subject:13}") + line)
    if any(result.status == "problem" for result in results):
        raise typer.Exit(RUN_FAILED)


@commands.command()
@exit_codes()
def burst(
    config: Annotated[
        Path | None, typer.Argument(metavar="[CONFIG]", help="Only its [sandbox] is read.")
    ] = None,
    n: Annotated[int, typer.Option("-n", min=1, help="How many sandboxes.")] = 100,
    concurrency: Annotated[
        int | None,
        typer.Option("-c", min=1, help="How many at once. Default: sandbox.concurrency."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
    overrides: Overrides = None,
    variables: Vars = None,
    backend: Annotated[
        str | None, typer.Option(help="local, container, prime, collimate or subprocess.")
    ] = None,
    preload: Annotated[
        list[str] | None,
        typer.Option(metavar="MODULE", help="A module that `local` imports once. Repeatable."),
    ] = None,
    code: Annotated[
        str | None, typer.Option(metavar="PYTHON", help="The code to run. Default: print(1).")
    ] = None,
) -> None:
    """Benchmark the sandbox. Each of N sandboxes is created, runs some Python and is closed."""
    from orchestrator.cli.burst import burst_lines, load_sandbox, run_with_progress, to_json

    sandbox = load_sandbox(
        config,
        with_vars(overrides, variables),
        backend=backend,
        concurrency=concurrency,
        preload=preload or None,
    )
    result = run_with_progress(sandbox, n, code)
    if as_json:
        typer.echo(json.dumps(to_json(result), indent=2))
    else:
        say("\n".join(burst_lines(result)))
    if result.errors:
        raise typer.Exit(RUN_FAILED)
