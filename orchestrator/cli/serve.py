"""`rlrun serve`, which serves a model over HTTP."""

from typing import Annotated

import typer

from orchestrator.cli.options import Overrides, Vars, with_vars
from orchestrator.cli.output import exit_codes, say

commands = typer.Typer()


@commands.command()
@exit_codes()
def serve(
    source: Annotated[
        str, typer.Argument(help="A config, a run folder, a model's folder or a hub id.")
    ],
    host: Annotated[str, typer.Option(help="Any but loopback needs a token.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    api_key_env: Annotated[
        str | None, typer.Option(metavar="NAME", help="The variable that holds the token.")
    ] = None,
    allow_updates: Annotated[
        bool,
        typer.Option("--allow-updates", help="Let clients, such as a run, replace the weights."),
    ] = False,
    overrides: Overrides = None,
    variables: Vars = None,
) -> None:
    """Serve a model over OpenAI's chat API, and print the base URL once it is ready."""
    from orchestrator.cli.progress import showing_log
    from orchestrator.runtime.signals import run_async
    from orchestrator.serving import serve as job
    from orchestrator.serving.serve import read_serve_target

    served = read_serve_target(source, with_vars(overrides, variables))
    with showing_log():
        run_async(job.serve(served, host, port, api_key_env, allow_updates, on_ready=say))
