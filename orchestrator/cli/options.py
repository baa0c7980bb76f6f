"""The arguments that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

ConfigPath = Annotated[Path, typer.Argument(metavar="CONFIG", help="A TOML file.")]
Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a key. Repeatable.")
]
RunDir = Annotated[Path | None, typer.Option(help="The run folder. Default: a new one in runs/.")]
RunPath = Annotated[Path, typer.Argument(metavar="RUN", help="A run folder, or its name in runs/.")]
Detach = Annotated[
    bool, typer.Option("--detach", help="Run in the background, and print the run folder.")
]
