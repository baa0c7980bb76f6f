"""The command that serves a config's environments."""

import os
from functools import partial
from typing import Annotated

import typer

from orchestrator.cli.options import ApiKeyEnv, ConfigPath, Host, Overrides, Port, Vars, with_vars
from orchestrator.cli.output import exit_codes
from orchestrator.errors import require_extra

commands = typer.Typer()


@commands.command("serve-env")
@exit_codes()
def serve_env(
    config: ConfigPath,
    host: Host = "127.0.0.1",
    port: Port = 8000,
    api_key_env: ApiKeyEnv = None,
    environment: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Serve only this environment. Repeatable."),
    ] = None,
    max_episodes: Annotated[
        int, typer.Option(min=1, help="The most episodes, and policies, that are open at once.")
    ] = 1024,
    idle_timeout: Annotated[
        int,
        typer.Option(
            min=1, max=10**9, metavar="S", help="Drop what no client has used for so many seconds."
        ),
    ] = 1800,
    overrides: Overrides = None,
    variables: Vars = None,
) -> None:
    """Serve a config's environments over synth-ai's protocol. It prints the URL when ready."""
    require_extra("eval", "starlette", "uvicorn")
    from orchestrator.cli.progress import showing_log
    from orchestrator.integrations.synth.server.serve import ServerOptions, serve_environments
    from orchestrator.runtime.output import STDOUT, output_to_stderr
    from orchestrator.runtime.signals import run_async
    from orchestrator.validation.runner import load_for_grading

    loaded, images = load_for_grading(config, with_vars(overrides, variables))
    options = ServerOptions(host, port, api_key_env, environment or [], max_episodes, idle_timeout)
    # Only the URL goes to stdout, whatever an environment prints.
    with (
        os.fdopen(os.dup(STDOUT), "w") as stdout,
        output_to_stderr(),
        showing_log(),
        images.shared(),
    ):
        run_async(serve_environments(loaded, config, options, partial(typer.echo, file=stdout)))
