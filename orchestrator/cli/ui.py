"""The command that serves live pages over a folder of runs."""

import os
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from orchestrator.cli.options import ApiKeyEnv, Host
from orchestrator.cli.output import exit_codes, say
from orchestrator.errors import InputError, did_you_mean_file

if TYPE_CHECKING:
    import socket

DEFAULT_PORTS = range(8600, 8620)

commands = typer.Typer()


@commands.command()
@exit_codes()
def ui(
    folder: Annotated[
        Path | None,
        typer.Argument(metavar="[DIR]", help="A folder of runs, a run or a sweep. Default: runs/."),
    ] = None,
    port: Annotated[
        int | None,
        typer.Option(
            min=0,
            max=65535,
            help=f"0 picks a free port. Default: the first free one from {DEFAULT_PORTS[0]}.",
        ),
    ] = None,
    host: Host = "127.0.0.1",
    api_key_env: ApiKeyEnv = None,
) -> None:
    """Show runs, curves and rollouts live in a browser. It prints the URL when ready."""
    from orchestrator.serving.address import read_server_key, url_of
    from orchestrator.ui.server import UiServer
    from orchestrator.ui.site import Site

    path, token = _find(folder), read_server_key(host, api_key_env)
    with UiServer(_listen(host, port), Site(path), token) as server:
        say(url_of(server.socket))
        password = f" The password is the value of {api_key_env}." * bool(token)
        say(f"Showing {path.absolute()}.{password} Ctrl-C stops this, and no run.", err=True)
        server.serve_forever()


def _find(folder: Path | None) -> Path:
    """`runs/` may be missing, since the first launch makes it."""
    from orchestrator.store.layout import RUNS

    path = folder or RUNS
    if not os.path.exists(path) and os.path.exists(RUNS / path):  # noqa: PTH110 (never raises)
        path = RUNS / path
    try:
        os.scandir(path).close()
    except FileNotFoundError:
        if folder:
            raise InputError(f"there is no folder {path}{did_you_mean_file(path)}") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    return path


def _listen(host: str, port: int | None) -> "socket.socket":
    from orchestrator.serving.address import listen

    *others, last = DEFAULT_PORTS if port is None else [port]
    for each in others:
        with suppress(InputError):
            return listen(host, each, "--host", "--port")
    return listen(host, last, "--host", "--port")
