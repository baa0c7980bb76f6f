"""The commands. Results go to stdout, progress to stderr.

Each imports what it needs when it is called, so that `validate` starts quickly.
"""

from typing import Annotated

import typer

from orchestrator.cli import (
    configuring,
    grading,
    operating,
    probing,
    reports,
    rollouts,
    running,
    serving,
    sweeping,
)
from orchestrator.cli.terminal import say

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
app.add_typer(configuring.commands)
app.add_typer(grading.commands)
app.add_typer(probing.commands)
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
