"""Makes sure that this process exits, whatever the user's threads and exit handlers do."""

import atexit
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

EXIT_DEADLINE_S = 5.0
PARENT_POLL_S = 0.1

_exit_actions: list[Callable[[], None]] | None = None
_skips_teardown = False


@contextmanager
def bounded_exit() -> Iterator[None]:
    """Wraps the `rlrun` program. After a supervised command, threads and exit handlers get
    `EXIT_DEADLINE_S` to finish, and then the process exits with the command's own code."""
    global _exit_actions
    _exit_actions, code = [], 1
    atexit.register(_run_exit_actions)  # the first to be registered is the last to run
    try:
        yield
        code = 0
    except SystemExit as stop:
        code = stop.code if isinstance(stop.code, int) else int(stop.code is not None)
        raise
    finally:
        if _exit_actions:  # only a supervised command adds one
            _start_exit_timers(code)
        elif _skips_teardown:
            atexit.register(os._exit, code)


def exits_after_command() -> bool:
    """True in the `rlrun` program, and False in a program that calls rlrun as a library."""
    return _exit_actions is not None


def skip_teardown() -> None:
    """Has the `rlrun` program exit without unloading its modules. It is for a short command that
    runs no user code, writes no file and flushes what it prints."""
    global _skips_teardown
    _skips_teardown = exits_after_command()


def run_at_exit(action: Callable[[], None]) -> None:
    """Runs `action` after all other exit handlers, or when the exit is forced."""
    assert _exit_actions is not None
    _exit_actions.append(action)


def exit_with_parent(parent: int, number: int = signal.SIGTERM) -> None:
    """Sends this process the signal once its parent is gone. On SIGTERM a run saves its work."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(PARENT_POLL_S)
        os.kill(os.getpid(), number)

    threading.Thread(target=watch, name="parent-watch", daemon=True).start()


def try_within(action: Callable[[], object], seconds: float) -> None:
    """Runs one step of an emergency exit in a thread, and returns when it is done, has failed or
    is late. A full pipe or a hung disk must not hold up the exit."""

    def run() -> None:
        with suppress(Exception):
            action()

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join(seconds)


def _start_exit_timers(code: int) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: os._exit(128 + number))
    # The kernel's timer needs no interpreter, which by then may be frozen or half torn down.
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
        _run_exit_actions()
        os._exit(code)


def _run_exit_actions() -> None:
    for action in _exit_actions or ():
        action()
