"""What a whole run is wrapped in."""

import faulthandler
import signal
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from orchestrator.config.placement import ComputeConfig
from orchestrator.errors import RunError
from orchestrator.processes.forks import forks_detached
from orchestrator.processes.guard import DUMP_SIGNAL, STALL_SIGNAL
from orchestrator.processes.guard_client import guarded
from orchestrator.processes.restarts import restarts_limited
from orchestrator.processes.signals import listening
from orchestrator.processes.streams import STDERR
from orchestrator.processes.watchdog import LastWords, Watchdog
from orchestrator.progress import Progress


@contextmanager
def supervised(
    compute: ComputeConfig,
    progress: Progress,
    last_words: LastWords = lambda reason: None,
    scratch: Sequence[Path] = (),
) -> Iterator[None]:
    """A second signal exits at once, a stall raises `RunError`, restarts are limited, and no
    process that is started meanwhile lives on. For the main thread, inside `interruptible`.

    `last_words` gets the `Interrupted` or the `RunError` before an exit that skips unwinding. It
    runs in another thread and has a second. After such an exit or a kill, the `scratch` folders
    are removed.
    """
    with ExitStack() as stack:
        stack.enter_context(restarts_limited(compute.max_restarts))
        stack.enter_context(forks_detached())
        guard = stack.enter_context(guarded(compute.stall_timeout_s, scratch))
        watchdog = Watchdog(guard, compute.stall_timeout_s, progress, last_words)
        before = signal.signal(STALL_SIGNAL, watchdog.on_stall_signal)
        stack.callback(signal.signal, STALL_SIGNAL, before)
        faulthandler.register(DUMP_SIGNAL, STDERR)
        stack.callback(faulthandler.unregister, DUMP_SIGNAL)
        stack.enter_context(listening(watchdog.on_signal))
        watchdog.start()
        stack.callback(watchdog.stop)
        try:
            yield
        except Exception as error:
            # Any other kind is only what the stuck code made of the stall.
            if not watchdog.stall or isinstance(error, RunError):
                raise
        if watchdog.stall:
            raise watchdog.stall
