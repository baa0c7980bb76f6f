"""A fork of rlrun, as `multiprocessing` makes them, must not take its signals for rlrun's."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from orchestrator.runtime.guard import STOP_SIGNALS

_forking = threading.local()
_is_wanted = False


@contextmanager
def forks_detached() -> Iterator[None]:
    global _is_wanted
    before, _is_wanted = _is_wanted, True
    try:
        yield
    finally:
        _is_wanted = before


def _hold() -> None:
    """Or a fork that is terminated right away would still report that to the guard."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS if _is_wanted else ())


def _release() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _detach() -> None:
    global _is_wanted
    if _is_wanted:
        _is_wanted = False
        signal.set_wakeup_fd(-1)
        for number in STOP_SIGNALS:
            if callable(signal.getsignal(number)):
                signal.signal(number, signal.SIG_DFL)
    _release()


os.register_at_fork(before=_hold, after_in_parent=_release, after_in_child=_detach)
