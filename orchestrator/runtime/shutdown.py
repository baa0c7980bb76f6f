"""Makes sure that this process exits, whatever the user's threads and exit handlers do."""

import atexit
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

EXIT_DEADLINE_S = 5.0

_last_actions: list[Callable[[], None]] | None = None


@contextmanager
def bounded_exit() -> Iterator[None]:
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
            _start_exit_timers(code)


def exits_after_command() -> bool:
    """Whether the process ends with the command, unlike one that calls rlrun as a library."""
    return _last_actions is not None


def run_at_exit(action: Callable[[], None]) -> None:
    assert _last_actions is not None
    _last_actions.append(action)


def _start_exit_timers(code: int) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: os._exit(128 + number))
    # The kernel's own timer needs no interpreter, which by then may be frozen or half gone.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_REAL, EXIT_DEADLINE_S + 60)
    timer = threading.Timer(EXIT_DEADLINE_S, _force_exit, [code])
    timer.daemon = True
    timer.start()


def _force_exit(code: int) -> None:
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


PARENT_POLL_S = 0.1


def exit_with_parent(parent: int, number: int = signal.SIGTERM) -> None:
    """Once that process is gone, this one gets the signal. At SIGTERM it saves its work."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(PARENT_POLL_S)
        os.kill(os.getpid(), number)

    threading.Thread(target=watch, name="parent-watch", daemon=True).start()
