"""The arguments that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

from orchestrator.config.keys import VAR_PREFIX

ConfigPath = Annotated[
    Path, typer.Argument(metavar="CONFIG", help="A TOML file, or a *.toml.j2 template.")
]
Overrides = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="KEY=VALUE",
        help="Override a config key, as in training.steps=5. Repeatable.",
    ),
]
Vars = Annotated[
    list[str] | None,
    typer.Option("--var", metavar="NAME=VALUE", help="Set a .toml.j2 variable. Repeatable."),
]
RunDir = Annotated[Path | None, typer.Option(help="The run folder. Default: a new one in runs/.")]
RunPath = Annotated[Path, typer.Argument(metavar="RUN", help="A run folder, or its name in runs/.")]
Detach = Annotated[
    bool, typer.Option("--detach", help="Run in the background, and print the run folder.")
]
Host = Annotated[str, typer.Option(help="Any host but loopback needs --api-key-env.")]
Port = Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free port.")]
ApiKeyEnv = Annotated[
    str | None,
    typer.Option(
        metavar="NAME", help="The environment variable with the token that clients must send."
    ),
]


def with_vars(overrides: list[str] | None, variables: list[str] | None) -> list[str]:
    """Combines the values of `--var` and `--set` into one list of overrides."""
    return [*(VAR_PREFIX + each for each in variables or ()), *(overrides or ())]
