"""The commands that look at a run, or stop it."""

import json
from pathlib import Path
from typing import Annotated

import typer

from orchestrator.cli.exits import exit_codes
from orchestrator.cli.options import RunPath
from orchestrator.cli.terminal import say
from orchestrator.wording import counted

commands = typer.Typer()


@commands.command()
@exit_codes()
def status(
    run: Annotated[
        Path | None,
        typer.Argument(metavar="[RUN]", help="A run, or a folder of runs. Default: runs/."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print it as JSON.")] = False,
) -> None:
    """Show how one run stands, or a table of several."""
    from orchestrator.cli.statuses import detail_lines, table_lines
    from orchestrator.reporting.status import run_status, statuses_under
    from orchestrator.store.layout import RUN_FILE, RUNS
    from orchestrator.store.run_folder import RunFolder

    is_parent = run is None or (run.is_dir() and not (run / RUN_FILE).exists())
    rows = statuses_under(run or RUNS) if is_parent else []
    found = run_status(RunFolder.open(run)) if run and not is_parent else None
    if as_json:
        typer.echo(json.dumps(found or rows, indent=2))
    elif found or rows:
        say("\n".join(detail_lines(found) if found else table_lines(rows)))
    else:
        say(f"There are no runs in {run or RUNS}/", err=True)


@commands.command()
@exit_codes()
def logs(
    run: RunPath,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Go on printing until the run ends.")
    ] = False,
) -> None:
    """Print a run's log."""
    from orchestrator.reporting.status import run_status
    from orchestrator.store.log import log_lines
    from orchestrator.store.run_folder import RunFolder

    folder = RunFolder.open(run)
    for line in log_lines(folder, follow):
        say(line)
    if folder.run().get("slurm"):  # the log knows nothing of the queue, or of a job's sudden end
        found = run_status(folder)
        if words := found["slurm"] or found["error"]:
            say(words, err=True)


@commands.command()
@exit_codes()
def stop(
    run: RunPath,
    now: Annotated[bool, typer.Option("--now", help="Kill it, without a checkpoint.")] = False,
    timeout: Annotated[float, typer.Option(min=0, help="Seconds to wait for its end.")] = 600,
) -> None:
    """Make a run save a checkpoint and end. It can be resumed."""
    from orchestrator.execution import control
    from orchestrator.store.run_folder import RunFolder
    from orchestrator.store.sweep_folder import SweepFolder

    folder = SweepFolder.find(run) or RunFolder.open(run)
    outcome = "has ended" if control.stop(folder, timeout, now) else "was not running"
    say(f"{folder.path} {outcome}; its status is {folder.status()}")


@commands.command("export-rollouts")
@exit_codes()
def export_rollouts(
    run: RunPath,
    out: Annotated[Path | None, typer.Option("-o", "--out", help="Default: stdout.")] = None,
    min_reward: Annotated[
        float | None, typer.Option(help="Default: the best that a finished rollout got.")
    ] = None,
    per_task: Annotated[int, typer.Option(min=1, help="The most replies to one task.")] = 1,
    stage: Annotated[str | None, typer.Option(help="Default: every stage of RL.")] = None,
) -> None:
    """Write a run's best training rollouts as data for an `sft` stage."""
    from orchestrator.reporting.best_rollouts import best_rollouts
    from orchestrator.store.run_folder import RunFolder
    from orchestrator.text_files import write_new

    rows = best_rollouts(RunFolder.open(run), stage, min_reward, per_task)
    text = "".join(json.dumps(row) + "\n" for row in rows)
    if out:
        write_new(out, text)
    else:
        typer.echo(text, nl=False)
    say(f"{counted(len(rows), 'row')}, with a reward of {rows[-1]['reward']:g} or more", err=True)
