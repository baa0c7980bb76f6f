"""Records every operator of the step that `training.profile_step` names."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torch.profiler import ProfilerActivity, profile

from orchestrator.errors import describe
from orchestrator.heartbeat import PULSE_S, beat
from orchestrator.jobs.workspace import Workspace
from orchestrator.processes.memory import release_memory
from orchestrator.store import files

log = logging.getLogger(__name__)

OPERATORS_SHOWN = 40
WRITING_DEADLINE_S = 3600.0


@contextmanager
def profiled_if_due(workspace: Workspace, stage: str, step: int) -> Iterator[None]:
    if step != workspace.config.training.profile_step:
        yield
        return
    on_gpu = workspace.device.type == "cuda"
    profiler = profile(activities=[ProfilerActivity.CPU] + [ProfilerActivity.CUDA] * on_gpu)
    with profiler:
        yield
    workspace.progress.begin_activity("writing the profile")
    folder = workspace.folder.log.parent / f"profile-{stage}-{step}"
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
