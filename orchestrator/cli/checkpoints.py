"""`rlrun export` and `rlrun fork`, which make use of a run's best checkpoint."""

from pathlib import Path
from typing import Annotated

import typer

from orchestrator.cli.launch import execute
from orchestrator.cli.options import Detach, Overrides, RunDir, RunPath
from orchestrator.cli.output import exit_codes, say

commands = typer.Typer()

Step = Annotated[
    int | None,
    typer.Option(
        min=0, help="The checkpoint's step, counted over all stages. Default: that of the best."
    ),
]


@commands.command()
@exit_codes()
def export(
    run: RunPath,
    step: Step = None,
    out: Annotated[
        Path | None,
        typer.Option("-o", "--out", help="A new folder. Default: one in the run's exports/."),
    ] = None,
) -> None:
    """Write a run's best checkpoint as a standalone model, and print its folder."""
    from orchestrator.cli.progress import showing_log
    from orchestrator.launch.export import export_checkpoint

    with showing_log():
        folder = export_checkpoint(run, step, out)
    say(folder)


@commands.command()
@exit_codes()
def fork(
    run: RunPath,
    step: Step = None,
    overrides: Overrides = None,
    run_dir: RunDir = None,
    detach: Detach = False,
) -> None:
    """Go on from a run's best checkpoint in a new run, for example at a lower learning rate."""
    from orchestrator.launch.fork import forked_run

    execute(forked_run(run, step, overrides or (), run_dir), detach)
