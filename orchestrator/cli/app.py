"""Assembles the commands. Results go to stdout, and progress goes to stderr.

Each command imports what it needs when it is called, so that `validate` starts quickly.
"""

from typing import Annotated

import typer

from orchestrator.cli import (
    checkpoints,
    config,
    doctor,
    launch,
    play,
    probe,
    rollouts,
    serve_env,
    status,
    sweep,
    ui,
)
from orchestrator.cli.output import say

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for module in (
    config,
    probe,
    launch,
    checkpoints,
    serve_env,
    sweep,
    status,
    ui,
    rollouts,
    play,
    doctor,
):
    app.add_typer(module.commands)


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
