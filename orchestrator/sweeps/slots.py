"""Divides this machine among the trials that run at once."""

import os
from collections.abc import Sequence
from typing import NamedTuple

from orchestrator.checks.machine import gpu_ids, memory_bytes
from orchestrator.config.run import Config
from orchestrator.planning.plan import Plan
from orchestrator.processes.cores import cores, requested_threads, thread_variables

USABLE_MEMORY = 0.85


class Slot(NamedTuple):
    threads: int
    gpu: str | None = None

    @property
    def environment(self) -> dict[str, str]:
        gpu = {} if self.gpu is None else {"CUDA_VISIBLE_DEVICES": self.gpu}
        return os.environ | thread_variables(self.threads) | gpu


def slots_for(
    trials: Sequence[tuple[Config, Plan]], count: int, parallel: int | None
) -> list[Slot]:
    """A GPU each; without GPUs, a core each as far as memory lasts, unless `parallel` says."""
    threads = min(cores(), requested_threads() or cores())
    wants_gpu = any(v.config.compute.gpu_count != 0 for config, _ in trials for v in config.views)
    gpus: list[str | None] = [*gpu_ids()] if wants_gpu else []
    if gpus:
        gpus = gpus[: min(count, parallel or count)]
    else:
        peak = max((each.peak_bytes for _, plan in trials for each in plan.memory), default=0)
        room = int((memory_bytes() or 0) * USABLE_MEMORY // peak) if peak else 1
        gpus = [None] * max(1, min(count, parallel or min(threads, room)))
    return [Slot(max(1, threads // len(gpus)), gpu) for gpu in gpus]
