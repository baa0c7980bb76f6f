"""Shows progress on stderr: log lines, and in a terminal a live status line under them."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from orchestrator.progress import Progress
from orchestrator.runtime.output import (
    STDERR,
    discard_writes,
    filter_python_output,
    output_to_stderr,
    real_stderr,
    unfiltered_stream,
)
from orchestrator.wording import printable


class StderrConsole(Console):
    def on_broken_pipe(self) -> None:
        discard_writes(real_stderr())  # rich would exit


class LineHandler(logging.Handler):
    def __init__(self, console: Console) -> None:
        super().__init__()
        self._console = console

    def emit(self, record: logging.LogRecord) -> None:
        line = Text(printable(record.getMessage()))
        if record.levelno >= logging.WARNING:
            line = Text.assemble(("warning: ", "yellow"), line)
        try:
            self._console.print(line, soft_wrap=True)
        except OSError:
            discard_writes(real_stderr())


class StatusLine:
    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._spinner = Spinner("dots")

    def __rich__(self) -> Table:
        progress = self._progress
        done, total = progress.step, progress.steps
        if not total:
            done, total = progress.rollouts_done, progress.rollouts
        line = Table.grid(padding=(0, 1))
        bar = ProgressBar(total=total or 1, completed=done, width=12)
        line.add_row(self._spinner, bar, Text(printable(str(progress)), style="bold"))
        return line


@contextmanager
def showing_log() -> Iterator[Console]:
    is_terminal = os.isatty(real_stderr()) if real_stderr() != STDERR else sys.stderr.isatty()
    file = unfiltered_stream(real_stderr()) if is_terminal else sys.stderr
    console = StderrConsole(file=file, force_terminal=is_terminal)
    handler = LineHandler(console)
    package = logging.getLogger("orchestrator")
    package.setLevel(logging.INFO)
    package.addHandler(handler)
    package.propagate = False  # or a user's logging.basicConfig() would repeat every line
    try:
        yield console
    finally:
        package.removeHandler(handler)
        package.propagate = True


@contextmanager
def showing_progress() -> Iterator[Progress]:
    progress = Progress()
    with output_to_stderr(), showing_log() as console:
        live = Live(StatusLine(progress), console=console, transient=True)
        if console.is_terminal:
            live.start()
            filter_python_output()  # it has put streams of its own in their place
        try:
            yield progress
        finally:
            with suppress(OSError):  # the terminal was closed
                live.stop()
