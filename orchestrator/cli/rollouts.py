"""The commands that show saved rollouts, and that grade without a model."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import asdict, replace
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from orchestrator.cli.options import ConfigPath, Overrides, RunPath, Vars, with_vars
from orchestrator.cli.output import exit_codes, say, terminal_width
from orchestrator.errors import InputError
from orchestrator.runtime.output import STDOUT, discard_writes
from orchestrator.store.files import fields_of
from orchestrator.wording import counted

if TYPE_CHECKING:
    from orchestrator.reporting.rollouts import RegradeCounts, RolloutFilter


def regrade_lines(counts: "RegradeCounts", width: int) -> Iterator[str]:
    from orchestrator.reporting.text import number
    from orchestrator.reporting.transcripts import place, quoted, visible

    kinds = ", ".join(f"{count:,} {kind}" for kind, count in counts.changes.most_common())
    changed = f"{counts.changes.total():,} changed ({kinds})" if kinds else "none changed"
    yield f"Graded {counted(counts.graded, 'rollout')} again: {changed}"
    if counts.paired:
        old, new = counts.old_total / counts.paired, counts.new_total / counts.paired
        yield (
            f"Mean reward {old:.3f} -> {new:.3f} ({new - old:+.3f}), "
            f"over the {counts.paired:,} with a reward both times"
        )
    for reason, count in counts.skipped.most_common():
        yield f"Skipped {count:,}: {reason}"
    if counts.failures:
        yield f"{counts.failures:,} now fail, and score lowest. The first cause:"
        yield from quoted(counts.first_failure, width)
    if counts.errors:
        yield f"{counts.errors:,} now get no reward. The first cause:"
        yield from quoted(counts.first_error, width)
    if counts.largest:
        yield "The largest changes:"
    for each in counts.largest:
        rewards = f"{number(each.old.reward)} -> {number(each.new.reward if each.new else None)}"
        yield visible(f"  {rewards}  {place(asdict(each))}")


commands = typer.Typer()

DEFAULT_LIMIT = 10
NONE_FOUND = "no saved rollout matches"


class RolloutStatus(StrEnum):
    OK = "ok"
    FAILED = "failed"
    ERROR = "error"
    TRUNCATED = "truncated"


EvalSet = Annotated[
    str | None, typer.Option("--eval", metavar="SET", help="An evaluation set. Default: training.")
]
Stage = Annotated[str | None, typer.Option(metavar="NAME", help="Only this stage.")]
Steps = Annotated[str | None, typer.Option(metavar="N[-M]", help="Only this step or range.")]
TaskId = Annotated[str | None, typer.Option(metavar="ID", help="Only this task.")]
Status = Annotated[
    RolloutStatus | None,
    typer.Option(help="failed: the reply broke its grader. error: it got no reward."),
]
MinReward = Annotated[float | None, typer.Option(help="Only rewards of at least this.")]
MaxReward = Annotated[float | None, typer.Option(help="Only rewards of at most this.")]
Best = Annotated[bool, typer.Option("--best", help="The highest rewards first.")]
Worst = Annotated[bool, typer.Option("--worst", help="The lowest rewards first.")]
Limit = Annotated[
    int | None,
    typer.Option("-n", "--limit", min=1, max=10**9, help="At most this many, newest step first."),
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
    every: Annotated[bool, typer.Option("--all", help="Show them all, oldest first.")] = False,
    in_groups: Annotated[
        bool,
        typer.Option("--group", help="Show a whole group side by side. -n then counts groups."),
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Print saved rollouts. By default it shows 10 from the newest training step."""
    from orchestrator.reporting.rollouts import select_groups, select_rollouts
    from orchestrator.reporting.transcripts import group_lines, rollout_lines
    from orchestrator.store.image_paths import rollout_with_paths
    from orchestrator.store.run_folder import RunFolder

    if every and (limit or best or worst):
        raise InputError("--all doesn't go with --limit, --best or --worst")
    most = None if every else limit or (1 if in_groups else DEFAULT_LIMIT)
    selection = _selection(
        eval_set, stage, step, task, status, min_reward, max_reward, best, worst, most
    )
    folder, shown, width = RunFolder.open(run), 0, terminal_width()

    def line(rollout: dict[str, Any]) -> str:
        return json.dumps(rollout_with_paths(rollout))

    if in_groups:
        for group in select_groups(folder, selection):
            _print(map(line, group) if as_json else group_lines(group, width))
            shown += 1
    else:
        for rollout in select_rollouts(folder, selection):
            _print([line(rollout)] if as_json else [*rollout_lines(rollout, width), ""])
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
        Path | None, typer.Option(help="A config with other graders. Default: the run's own.")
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
    """Grade saved rollouts again with changed graders. The run is not modified."""
    from tempfile import TemporaryFile

    from orchestrator.cli.progress import showing_progress
    from orchestrator.launch.regrade import regrade_run
    from orchestrator.reporting.rollouts import RegradeCounts, Regraded
    from orchestrator.store.run_folder import RunFolder

    selection = _selection(
        eval_set, stage, step, task, status, min_reward, max_reward, best, worst, limit
    )
    folder, counts = RunFolder.open(run), RegradeCounts()
    # The lines wait on disk, because stdout is kept from users' graders while those run.
    with TemporaryFile("w+") as lines:

        def report(result: Regraded) -> None:
            counts.add(result)
            progress.activity = f"{counts.graded:,} graded"
            progress.finish_rollout()
            if as_json:
                line = fields_of(result) | {"changed": bool(result.change)}
                print(json.dumps(line, default=fields_of), file=lines)

        with showing_progress() as progress:
            progress.begin_stage("regrade")
            regrade_run(folder, config, overrides or (), selection, progress, report)
        lines.seek(0)
        _print(line.rstrip() for line in lines)
    if not counts.graded:
        reasons = "; ".join(counts.skipped) or NONE_FOUND
        raise InputError(f"nothing was graded: {reasons}")
    _print(regrade_lines(counts, terminal_width()), err=as_json)


def _selection(
    eval_set: str | None,
    stage: str | None,
    step: str | None,
    task: str | None,
    status: RolloutStatus | None,
    min_reward: float | None,
    max_reward: float | None,
    best: bool,
    worst: bool,
    limit: int | None,
) -> "RolloutFilter":
    from orchestrator.reporting.rollouts import RolloutFilter

    if best and worst:
        raise InputError("choose --best or --worst, not both")
    steps = None if step is None else _steps(step)
    selection = RolloutFilter(
        eval_set, stage, steps, task, status, min_reward, max_reward, None, limit
    )
    if best or worst:
        return replace(selection, rank="best" if best else "worst", limit=limit or DEFAULT_LIMIT)
    return selection


def _steps(text: str) -> range:
    match = re.fullmatch(r"(\d{1,18})(?:-(\d{1,18}))?", text)
    if not match or not (steps := range(int(match[1]), int(match[2] or match[1]) + 1)):
        raise InputError(f"--step takes a step or a range, such as 7 or 10-20, not `{text}`")
    return steps


def _print(lines: Iterable[str], err: bool = False) -> None:
    try:
        for line in lines:
            typer.echo(line, err=err)
    except BrokenPipeError:  # the reader has seen enough, as `head` does
        discard_writes(STDOUT)
        raise typer.Exit from None


ALWAYS_PRINTED = ("reward", "status", "detail", "components")


@commands.command()
@exit_codes()
def grade(
    config: ConfigPath,
    rows: Annotated[Path, typer.Argument(help="Rows with a task's columns and `completion`.")],
    overrides: Overrides = None,
    variables: Vars = None,
    environment: Annotated[
        str | None, typer.Option(help="The environment whose graders to use.")
    ] = None,
) -> None:
    """Grade completions that you supply, without a model."""
    from orchestrator.runtime.hardware import gc_paused

    with gc_paused():
        from orchestrator.offline_grading.rows import grade_rows
        from orchestrator.progress import Progress
        from orchestrator.runtime.output import output_to_stderr
        from orchestrator.runtime.signals import run_async
        from orchestrator.runtime.watchdog import supervised
        from orchestrator.validation.runner import load_for_grading

        loaded, images = load_for_grading(config, with_vars(overrides, variables))
    with output_to_stderr(), supervised(loaded.compute, Progress("grade")), images.shared():
        grades = run_async(grade_rows(loaded, rows, environment))
    for result in grades:
        shown = {
            key: value for key, value in fields_of(result).items() if value or key in ALWAYS_PRINTED
        }
        typer.echo(json.dumps(shown))
