"""Records every operator of a step."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile

from orchestrator.errors import describe
from orchestrator.heartbeat import PULSE_S, beat
from orchestrator.processes.memory import release_memory
from orchestrator.store import files

log = logging.getLogger(__name__)

OPERATORS_SHOWN = 40
WRITING_DEADLINE_S = 3600.0


@contextmanager
def profiled(
    step: int, folder: Path, device: torch.device, on_writing: Callable[[], object] = lambda: None
) -> Iterator[None]:
    on_gpu = device.type == "cuda"
    profiler = profile(activities=[ProfilerActivity.CPU] + [ProfilerActivity.CUDA] * on_gpu)
    with profiler:
        yield
    on_writing()
    try:
        with _no_stall_for(WRITING_DEADLINE_S), files.atomically(folder) as draft:
            _write(profiler, draft, "self_device_time_total" if on_gpu else "self_cpu_time_total")
        log.info("the profile of step %d is in %s", step, folder)
    except (OSError, RuntimeError) as error:
        log.warning("the profile of step %d could not be written: %s", step, describe(error))
    del profiler
    release_memory()


def _write(profiler: profile, folder: Path, order: str) -> None:
    folder.mkdir()
    profiler.export_chrome_trace(str(folder / "trace.json.gz"))
    table = profiler.key_averages().table(sort_by=order, row_limit=OPERATORS_SHOWN)
    (folder / "operators.txt").write_text(table, encoding="utf-8")


@contextmanager
def _no_stall_for(seconds: float) -> Iterator[None]:
    """torch can take minutes to add up a long step's events, and gives no sign meanwhile."""
    done, deadline = threading.Event(), time.monotonic() + seconds

    def pulse() -> None:
        while not done.wait(PULSE_S) and time.monotonic() < deadline:
            beat()

    threading.Thread(target=pulse, name="profile", daemon=True).start()
    try:
        yield
    finally:
        done.set()
