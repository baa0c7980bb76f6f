"""The command with which a person or a script takes the model's seat."""

import json
import sys
from collections.abc import Iterable
from contextlib import ExitStack, closing
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated, TextIO

import typer

from orchestrator.cli.options import ConfigPath, Overrides, Vars, with_vars
from orchestrator.cli.output import exit_codes, say, terminal_width
from orchestrator.errors import InputError, RunError
from orchestrator.redaction import redact_data
from orchestrator.wording import printable

commands = typer.Typer()

HINT = (
    "Type a reply, or <<END for several lines up to END. Call a tool with /TOOL VALUE or "
    "/TOOL {JSON}. Ctrl-D ends."
)


class Split(StrEnum):
    TRAIN = "train"
    EVAL = "eval"


@commands.command()
@exit_codes()
def play(
    config: ConfigPath,
    script: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="A reply on each line, or JSON. Default: you type them."),
    ] = None,
    task: Annotated[str | None, typer.Option(metavar="ID", help="The task with this id.")] = None,
    index: Annotated[
        int | None, typer.Option(min=0, help="The task at this position. Default: 0, the first.")
    ] = None,
    split: Annotated[Split | None, typer.Option(help="Only training or held-out tasks.")] = None,
    seed: Annotated[
        int | None, typer.Option(min=0, max=2**53, help="The seed that the environment gets.")
    ] = None,
    environment: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="An environment or evaluation set. Default: the first."),
    ] = None,
    stage: Annotated[
        str | None, typer.Option(metavar="NAME", help="Default: the last stage of RL.")
    ] = None,
    seat: Annotated[
        str | None, typer.Option(metavar="NAME", help="Play only this seat, against `opponent`.")
    ] = None,
    episodes: Annotated[
        int, typer.Option("-n", "--episodes", min=1, max=1000, help="Play a group of this many.")
    ] = 1,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print a line of JSON for each rollout.")
    ] = False,
    overrides: Overrides = None,
    variables: Vars = None,
) -> None:
    """Take the model's seat, and see each observation, reward and grade."""
    from orchestrator.cli.progress import showing_log
    from orchestrator.play.choice import Choice
    from orchestrator.play.episodes import NoMoreRepliesError, play_group
    from orchestrator.play.replies import Keyboard, Script
    from orchestrator.play.transcript import Transcript
    from orchestrator.progress import Progress
    from orchestrator.runtime.output import kept_stream, output_to_stderr
    from orchestrator.runtime.signals import run_async
    from orchestrator.runtime.watchdog import supervised
    from orchestrator.validation.runner import load_for_grading

    if task is not None and index is not None:
        raise InputError("choose --task or --index, not both")
    loaded, images = load_for_grading(config, with_vars(overrides, variables))
    choice = Choice(
        stage, environment, split.value if split else None, task, index, seed, seat, episodes
    )
    with images.shared(), ExitStack() as stack:
        stdout = stack.enter_context(kept_stream(sys.stdout))
        stderr = stack.enter_context(kept_stream(sys.stderr))
        replies: Script | Keyboard
        if script:
            replies = Script(script)
        else:
            replies = stack.enter_context(closing(Keyboard(partial(_write, stderr))))
            if replies.is_terminal:
                say(HINT, err=True)
        screen = (None if script else stderr) if as_json else stdout
        transcript = Transcript(partial(_write_lines, screen), terminal_width())
        try:
            with output_to_stderr(), showing_log(), supervised(loaded.compute, Progress("play")):
                rollouts = run_async(play_group(loaded, config, choice, replies, transcript))
        except NoMoreRepliesError:
            ending = "ended where another reply was needed, so that episode has no grade"
            if script:
                raise InputError(f"{script} {ending}") from None
            say(f"The input {ending}", err=True)
            return
        if as_json:
            printed = map(transcript.as_printed, rollouts)
            _write_lines(stdout, (json.dumps(redact_data(each)) for each in printed))
    if isinstance(replies, Script) and replies.left:
        unused = f"{len(replies.left):,} of the script's replies"
        say(f"warning: {unused} went unused; -n N plays more episodes", err=True)
    if any(each.grade.reward is None for each in rollouts):
        raise RunError(
            "an episode got no reward. A run would try it again, and score it lowest if the "
            "replies are the cause"
        )


def _write_lines(stream: TextIO | None, lines: Iterable[str]) -> None:
    if stream:
        _write(stream, "".join(f"{printable(line)}\n" for line in lines))


def _write(stream: TextIO, text: str) -> None:
    stream.write(text)
    stream.flush()
