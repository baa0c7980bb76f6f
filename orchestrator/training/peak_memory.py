"""Measures the most memory that a process has held on its device."""

import re
import resource
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch

from orchestrator.models.device import free_memory, has_own_memory, is_mps, total_memory
from orchestrator.runtime.hardware import memory_bytes


class PeakMemory(NamedTuple):
    peak_bytes: int
    capacity_bytes: int | None


def reset_peak_memory(device: torch.device) -> None:
    """On a CPU it does nothing, so the peak there covers the process's whole life."""
    if has_own_memory(device):
        torch.cuda.reset_peak_memory_stats(device)


def peak_memory(device: torch.device) -> PeakMemory:
    """On a GPU, it includes what is not torch's to use: the CUDA context, and other processes."""
    if has_own_memory(device):
        capacity = total_memory(device)
        others = capacity - free_memory(device) - torch.cuda.memory_allocated(device)
        return PeakMemory(torch.cuda.max_memory_allocated(device) + others, capacity)
    on_apple_gpu = torch.mps.driver_allocated_memory() if is_mps(device) else 0
    return PeakMemory(_peak_resident_bytes() + on_apple_gpu, memory_bytes())


def _peak_resident_bytes() -> int:
    """On Linux, `getrusage` would start from the peak of the process that started this one."""
    with suppress(OSError):
        if found := re.search(rb"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_bytes()):
            return 1024 * int(found[1])
    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
