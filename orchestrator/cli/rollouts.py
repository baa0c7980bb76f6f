"""The commands that show and regrade a run's saved rollouts.

What a model wrote is always printed behind a bar, so that it cannot pass for a header.
"""

import json
import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import asdict, replace
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.cells import cell_len

from orchestrator.cli.options import Overrides, RunPath
from orchestrator.cli.output import exit_codes, say
from orchestrator.errors import InputError
from orchestrator.reporting.rollouts import RegradeCounts, text_of
from orchestrator.reporting.text import number
from orchestrator.runtime.output import STDOUT, discard_writes
from orchestrator.wording import counted

if TYPE_CHECKING:
    from orchestrator.reporting.rollouts import RolloutFilter


BAR = "  | "
# Controls, bidi and other invisible formatting, lone surrogates, line and paragraph separators.
UNSAFE_CATEGORIES = ("Cc", "Cf", "Cs", "Zl", "Zp")


def rollout_lines(rollout: dict[str, Any], width: int) -> Iterator[str]:
    grade, tokens = rollout["grade"], sum(turn["token_count"] for turn in rollout["turns"])
    facts = ["no reward" if grade["reward"] is None else f"reward {grade['reward']:.3f}"]
    if grade["status"] == "failed":
        facts[0] = f"failed, so {facts[0]}"
    if len(grade["components"]) > 1:
        facts[0] += f" ({', '.join(f'{k} {v:.3f}' for k, v in grade['components'].items())})"
    if rollout["advantage"] is not None:
        facts.append(f"advantage {rollout['advantage']:+.3f}")
    if len(rollout["turns"]) > 1:
        facts.append(counted(len(rollout["turns"]), "turn"))
    facts += [counted(tokens, "token"), f"ended: {rollout['stop_reason']}"]
    yield _visible(f"== {_place(rollout)}")
    yield _visible(", ".join(facts))
    resets = {turn.get("context_start") for turn in rollout["turns"]} - {0}
    for position, message in enumerate(rollout["messages"]):
        if position in resets:
            yield "-- a new conversation"
        yield _visible(f"{message['role']}:")
        yield from _quoted(text_of(message), width)
    if grade["detail"]:  # which may quote the reply
        yield "grader:"
        yield from _quoted(grade["detail"], width)
    raised = [each for turn in rollout["turns"] for each in _tool_exceptions(turn)]
    for traceback in dict.fromkeys(each.get("traceback") for each in (*raised, grade)):
        if traceback:
            yield "traceback:"
            yield from _quoted(str(traceback).rstrip(), width)


def _tool_exceptions(turn: dict[str, Any]) -> list[dict[str, Any]]:
    """An environment may have put something else under this key."""
    listed = turn.get("info", {}).get("tool_exceptions")
    return [each for each in listed if isinstance(each, dict)] if isinstance(listed, list) else []


def regrade_lines(tally: RegradeCounts, width: int) -> Iterator[str]:
    kinds = ", ".join(f"{count:,} {kind}" for kind, count in tally.changes.most_common())
    changed = f"{tally.changes.total():,} changed ({kinds})" if kinds else "none changed"
    yield f"Graded {counted(tally.graded, 'rollout')} again: {changed}"
    if tally.paired:
        old, new = tally.old_total / tally.paired, tally.new_total / tally.paired
        yield (
            f"Mean reward {old:.3f} -> {new:.3f} ({new - old:+.3f}), "
            f"over the {tally.paired:,} with a reward both times"
        )
    for reason, count in tally.skipped.most_common():
        yield f"Skipped {count:,}: {reason}"
    if tally.failures:
        yield f"{tally.failures:,} now fail, and score lowest. The first cause:"
        yield from _quoted(tally.first_failure, width)
    if tally.errors:
        yield f"{tally.errors:,} now get no reward. The first cause:"
        yield from _quoted(tally.first_error, width)
    if tally.largest:
        yield "The largest changes:"
    for each in tally.largest:
        rewards = f"{number(each.old.reward)} -> {number(each.new.reward if each.new else None)}"
        yield _visible(f"  {rewards}  {_place(asdict(each))}")


def _place(rollout: dict[str, Any]) -> str:
    source = f"evaluation {rollout['set']}" if rollout["set"] else f"stage {rollout['stage']}"
    return (
        f"{source}, step {rollout['step']}, task {rollout['task_id']}, sample {rollout['sample']}"
    )


def _quoted(text: str, width: int) -> Iterator[str]:
    """Long lines are broken here, since the terminal would go on without the bar."""
    room = max(2, width - len(BAR))
    for line in text.split("\n"):
        row, used = "", 0
        for character in _visible(line.expandtabs(4)):
            # Terminals disagree on a variation selector, so it counts as the most it can add.
            cells = 1 if character.isascii() else max(cell_len(character), character == "\ufe0f")
            if used + cells > room:
                yield BAR + row
                row, used = "", 0
            row, used = row + character, used + cells
        yield BAR + row


def _visible(text: str) -> str:
    if text.isprintable():
        return text
    return "".join(
        ascii(each)[1:-1] if unicodedata.category(each) in UNSAFE_CATEGORIES else each
        for each in text
    )


commands = typer.Typer()

USUAL_LIMIT = 10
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
Steps = Annotated[str | None, typer.Option(metavar="N[-M]", help="Only this step, or these.")]
TaskId = Annotated[str | None, typer.Option(metavar="ID", help="Only this task.")]
Status = Annotated[
    RolloutStatus | None,
    typer.Option(help="Only those graded, failed, lost to an outage or cut off."),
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
    from orchestrator.reporting.rollouts import select_rollouts
    from orchestrator.store.run_folder import RunFolder

    if every and (limit or best or worst):
        raise InputError("--all doesn't go with --limit, --best or --worst")
    most = None if every else limit or USUAL_LIMIT
    selection = _selection(
        eval_set, stage, step, task, status, min_reward, max_reward, best, worst, most
    )
    shown, width = 0, _width()
    for rollout in select_rollouts(RunFolder.open(run), selection):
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

    from orchestrator.cli.progress import showing_progress
    from orchestrator.launch.regrade import regrade_run
    from orchestrator.reporting.rollouts import RegradeCounts, Regraded
    from orchestrator.store.run_folder import RunFolder

    selection = _selection(
        eval_set, stage, step, task, status, min_reward, max_reward, best, worst, limit
    )
    folder, tally = RunFolder.open(run), RegradeCounts()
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
    _print(regrade_lines(tally, _width()), err=as_json)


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
        discard_writes(STDOUT)
        raise typer.Exit from None
