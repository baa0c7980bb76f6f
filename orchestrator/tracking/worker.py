"""The process that copies a run's results to one tracker. A line on stdin announces the run's
end."""

import os
import select
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from orchestrator.runtime.output import filter_python_output
from orchestrator.store.run_folder import RunFolder
from orchestrator.tracking.history import RunHistory, Tracker

POLL_S = 1.0


def feed_tracker(
    folder: RunFolder, name: str, timeout_s: float, wait_for_end: Callable[[], bool]
) -> None:
    """Opens the tracker only for the first point, so a launch that preflight refuses logs
    nothing."""
    has_ended = False
    while True:
        tracker = None
        with closing(RunHistory(folder)) as history:
            while not (is_rewound := history.was_rewound()):
                for point in history.new_points():
                    with _deadline(timeout_s):
                        tracker = tracker or _open(name, folder)
                        tracker.log(point)
                if has_ended:
                    break
                has_ended = wait_for_end()
        if tracker:
            with _deadline(timeout_s):
                tracker.close(succeeded=is_rewound or folder.run()["status"] == "succeeded")
        if not is_rewound:
            return


def _open(name: str, folder: RunFolder) -> Tracker:
    if name == "tensorboard":
        from orchestrator.tracking.tensorboard import TensorBoard

        return TensorBoard(folder)
    from orchestrator.tracking.wandb import Wandb

    return Wandb(folder)


@contextmanager
def _deadline(seconds: float) -> Iterator[None]:
    """At the deadline the kernel ends the process, whatever it is stuck in."""
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def main(name: str, path: str, timeout_s: str) -> None:
    def wait_for_end() -> bool:
        return bool(select.select([sys.stdin], [], [], POLL_S)[0])

    filter_python_output()
    try:
        feed_tracker(RunFolder(Path(path)), name, float(timeout_s), wait_for_end)
    except BaseException:
        traceback.print_exc()
        os._exit(1)  # a broken library's exit handlers may hang, or print over the cause


if __name__ == "__main__":
    main(*sys.argv[1:])
