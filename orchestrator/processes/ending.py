"""The end of the `rlrun` program, which users' threads and exit handlers can't put off."""

import atexit
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

EXIT_DEADLINE_S = 5.0

_last_actions: list[Callable[[], None]] | None = None


@contextmanager
def whole_program() -> Iterator[None]:
    global _last_actions
    _last_actions, code = [], 1
    atexit.register(_run_last_actions)  # the first to be registered is the last to run
    try:
        yield
        code = 0
    except SystemExit as stop:
        code = stop.code if isinstance(stop.code, int) else int(stop.code is not None)
        raise
    finally:
        if _last_actions:  # only a supervised command runs users' code for long
            _hurry(code)


def is_near() -> bool:
    """Whether the process ends with the command, unlike one that calls rlrun as a library."""
    return _last_actions is not None


def do_last(action: Callable[[], None]) -> None:
    assert _last_actions is not None
    _last_actions.append(action)


def _hurry(code: int) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: os._exit(128 + number))
    # The kernel's own timer needs no interpreter, which by then may be frozen or half gone.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_REAL, EXIT_DEADLINE_S + 60)
    timer = threading.Timer(EXIT_DEADLINE_S, _leave, [code])
    timer.daemon = True
    timer.start()


def _leave(code: int) -> None:
    try:
        waited_for = [each.name for each in threading.enumerate()[1:] if not each.daemon]
        what = f"threads ({', '.join(waited_for)})" if waited_for else "exit handlers"
        sys.stdout.flush()
        print(f"warning: left {what} unfinished after {EXIT_DEADLINE_S:g} s", file=sys.stderr)
    finally:
        _run_last_actions()
        os._exit(code)


def _run_last_actions() -> None:
    for action in _last_actions or ():
        action()
