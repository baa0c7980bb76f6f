"""Where the threads and tasks of this process stand."""

import asyncio
import sys
import sysconfig
import threading
import traceback
from collections import Counter
from collections.abc import Iterator
from types import FrameType
from typing import Any

from orchestrator.processes.signals import main_task

STANDARD_LIBRARY = sysconfig.get_path("stdlib")


def main_thread_frame() -> FrameType | None:
    return sys._current_frames().get(threading.main_thread().ident or 0)


def whereabouts(frame: FrameType | None) -> str:
    """Of the main thread: its innermost line outside the standard library."""
    if frame is None:
        return "gone"
    stack, state = traceback.extract_stack(frame), "stuck"
    task = main_task()
    if task and asyncio.current_task(task.get_loop()) is None:  # the loop has nothing to do
        stack, state = _awaits(task) or stack, "waiting"
    own = [each for each in stack if not _is_standard(each.filename)] or stack
    return f"{state} in {own[-1].name} ({own[-1].filename}:{own[-1].lineno})"


def all_stacks() -> str:
    return "".join(_stacks()).rstrip()


def _stacks() -> Iterator[str]:
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    for ident, frame in sys._current_frames().items():
        yield f"Thread {names.get(ident, ident)}:\n{''.join(traceback.format_stack(frame))}"
    if task := main_task():
        tasks = asyncio.all_tasks(task.get_loop())
        for stack, count in Counter("".join(_awaits(each).format()) for each in tasks).items():
            yield f"Tasks ({count}):\n{stack}"


def _awaits(task: asyncio.Task[Any]) -> traceback.StackSummary:
    """`Task.get_stack` gives only the outermost frame of a suspended task."""
    frames = []
    coroutine: object = task.get_coro()
    while frame := getattr(coroutine, "cr_frame", None):
        frames.append((frame, frame.f_lineno))
        coroutine = getattr(coroutine, "cr_await", None)
    return traceback.StackSummary.extract(frames)


def _is_standard(file: str) -> bool:
    return file.startswith((STANDARD_LIBRARY, "<frozen")) and "-packages" not in file
