"""The commands that read a run's saved rollouts."""

import json
import re
from collections.abc import Iterable
from dataclasses import asdict, replace
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from orchestrator.cli.exits import exit_codes
from orchestrator.cli.options import Overrides, RunPath
from orchestrator.cli.terminal import say
from orchestrator.errors import InputError
from orchestrator.processes.streams import STDOUT, abandon

if TYPE_CHECKING:
    from orchestrator.reporting.selection import Selection

commands = typer.Typer()

USUAL_LIMIT = 10
NONE_FOUND = "no saved rollout matches"


class Outcome(StrEnum):
    OK = "ok"
    FAILED = "failed"
    ERROR = "error"
    TRUNCATED = "truncated"


EvalSet = Annotated[
    str | None, typer.Option("--eval", metavar="SET", help="An evaluation set. Default: training.")
]
Stage = Annotated[str | None, typer.Option(metavar="NAME", help="Only this stage.")]
Steps = Annotated[str | None, typer.Option(metavar="N[-M]", help="Only this step, or these.")]
TaskId = Annotated[str | None, typer.Option(metavar="ID", help="Only this task.")]
Status = Annotated[
    Outcome | None, typer.Option(help="Only those graded, failed, lost to an outage or cut off.")
]
MinReward = Annotated[float | None, typer.Option(help="Only rewards of at least this.")]
MaxReward = Annotated[float | None, typer.Option(help="Only rewards of at most this.")]
Best = Annotated[bool, typer.Option("--best", help="The highest rewards first.")]
Worst = Annotated[bool, typer.Option("--worst", help="The lowest rewards first.")]
Limit = Annotated[
    int | None,
    typer.Option("-n", "--limit", min=1, max=10**9, help="At most so many, newest step first."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print a line of JSON for each rollout.")]


@commands.command()
@exit_codes()
def show(
    run: RunPath,
    eval_set: EvalSet = None,
    stage: Stage = None,
    step: Steps = None,
    task: TaskId = None,
    status: Status = None,
    min_reward: MinReward = None,
    max_reward: MaxReward = None,
    best: Best = False,
    worst: Worst = False,
    limit: Limit = None,
    every: Annotated[bool, typer.Option("--all", help="Not just 10, and oldest first.")] = False,
    as_json: AsJson = False,
) -> None:
    """Print saved rollouts: by default 10 of the newest training step."""
    from orchestrator.cli.transcripts import rollout_lines
    from orchestrator.reporting.selection import select
    from orchestrator.store.run_folder import RunFolder

    if every and (limit or best or worst):
        raise InputError("--all doesn't go with --limit, --best or --worst")
    most = None if every else limit or USUAL_LIMIT
    selection = _selection(
        eval_set, stage, step, task, status, min_reward, max_reward, best, worst, most
    )
    shown, width = 0, _width()
    for rollout in select(RunFolder.open(run), selection):
        _print([json.dumps(rollout)] if as_json else [*rollout_lines(rollout, width), ""])
        shown += 1
    if not shown:
        say(NONE_FOUND.capitalize(), err=True)
    elif shown == most and not limit:
        say(f"Stopped at {most}; --limit N or --all shows more", err=True)


@commands.command()
@exit_codes()
def regrade(
    run: RunPath,
    config: Annotated[
        Path | None, typer.Option(help="Whose graders to use. Default: the run's own config.")
    ] = None,
    overrides: Overrides = None,
    eval_set: EvalSet = None,
    stage: Stage = None,
    step: Steps = None,
    task: TaskId = None,
    status: Status = None,
    min_reward: MinReward = None,
    max_reward: MaxReward = None,
    best: Best = False,
    worst: Worst = False,
    limit: Limit = None,
    as_json: AsJson = False,
) -> None:
    """Grade saved rollouts again under changed graders. The run is left as it is."""
    from tempfile import TemporaryFile

    from orchestrator.cli.display import showing_progress
    from orchestrator.cli.transcripts import tally_lines
    from orchestrator.execution.regrade import regrade_run
    from orchestrator.reporting.regrading import Regraded, Tally
    from orchestrator.store.run_folder import RunFolder

    selection = _selection(
        eval_set, stage, step, task, status, min_reward, max_reward, best, worst, limit
    )
    folder, tally = RunFolder.open(run), Tally()
    # The lines wait on disk, because stdout is kept from users' graders while those run.
    with TemporaryFile("w+") as lines:

        def report(result: Regraded) -> None:
            tally.add(result)
            progress.activity = f"{tally.graded:,} graded"
            progress.finish_rollout()
            if as_json:
                print(json.dumps(asdict(result) | {"changed": bool(result.change)}), file=lines)

        with showing_progress() as progress:
            progress.begin_stage("regrade")
            regrade_run(folder, config, overrides or (), selection, progress, report)
        lines.seek(0)
        _print(line.rstrip() for line in lines)
    if not tally.graded:
        reasons = "; ".join(tally.skipped) or NONE_FOUND
        raise InputError(f"nothing was graded: {reasons}")
    _print(tally_lines(tally, _width()), err=as_json)


def _selection(
    eval_set: str | None,
    stage: str | None,
    step: str | None,
    task: str | None,
    status: Outcome | None,
    min_reward: float | None,
    max_reward: float | None,
    best: bool,
    worst: bool,
    limit: int | None,
) -> "Selection":
    from orchestrator.reporting.selection import Selection

    if best and worst:
        raise InputError("choose --best or --worst, not both")
    steps = None if step is None else _steps(step)
    selection = Selection(eval_set, stage, steps, task, status, min_reward, max_reward, None, limit)
    if best or worst:
        return replace(selection, rank="best" if best else "worst", limit=limit or USUAL_LIMIT)
    return selection


def _steps(text: str) -> range:
    match = re.fullmatch(r"(\d{1,18})(?:-(\d{1,18}))?", text)
    if not match or not (steps := range(int(match[1]), int(match[2] or match[1]) + 1)):
        raise InputError(f"--step takes a step or a range, such as 7 or 10-20, not `{text}`")
    return steps


def _width() -> int:
    from rich.console import Console

    return Console().width  # the terminal's, also where stdout is a pipe


def _print(lines: Iterable[str], err: bool = False) -> None:
    try:
        for line in lines:
            typer.echo(line, err=err)
    except BrokenPipeError:  # the reader has seen enough, as `head` does
        abandon(STDOUT)
        raise typer.Exit from None
