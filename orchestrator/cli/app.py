"""Assembles the commands. Results go to stdout, and progress goes to stderr.

Each command imports what it needs when it is called, so that `validate` starts quickly.
"""

from importlib import import_module
from typing import Annotated, Any

import typer
from typer.core import TyperGroup
from typer.main import get_group

from orchestrator.cli.output import say
from orchestrator.runtime.hardware import gc_paused

MODULES = (
    "config", "probe", "launch", "checkpoints", "serve_env", "sweep", "status", "ui", "rollouts",
    "play", "doctor",
)  # fmt: skip
"""Those with `commands`, in the order of the help."""


class LazyGroup(TyperGroup):
    """Imports and builds commands only until it has found the one that is asked for."""

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        self._load(until=cmd_name)
        return super().get_command(ctx, cmd_name)

    def list_commands(self, ctx: Any) -> list[str]:
        self._load(until=None)
        return super().list_commands(ctx)

    def _load(self, until: str | None) -> None:
        for name in MODULES:
            if until in self.commands:
                return
            part = typer.Typer(rich_markup_mode=None)
            with gc_paused():
                part.add_typer(import_module(f"orchestrator.cli.{name}").commands)
            self.commands.update(get_group(part).commands)


app = typer.Typer(
    cls=LazyGroup, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)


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
