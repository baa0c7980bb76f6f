"""Finds this machine's GPUs and memory, without torch."""

import os
import subprocess
from contextlib import suppress
from functools import cache
from pathlib import Path

from orchestrator.config.compute import ComputeConfig
from orchestrator.planning.inputs import Device

CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
QUERY = ("nvidia-smi", "--query-gpu=index,uuid,memory.total,name", "--format=csv,noheader,nounits")
QUERY_DEADLINE_S = 10


def this_machine(compute: ComputeConfig) -> Device:
    found = [] if compute.gpu_count == 0 else visible_gpus()
    return found[0] if found else Device("this machine", is_gpu=False, capacity=memory_bytes())


def memory_bytes() -> int | None:
    """A container's limit counts, if it is lower."""
    limits = []
    with suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for file in CGROUP_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(file).read_text()))
    return min(limits, default=None)


def visible_gpus() -> list[Device]:
    return list(_visible_gpus_by_id().values())


def gpu_ids() -> list[str]:
    """As `CUDA_VISIBLE_DEVICES` takes them."""
    return list(_visible_gpus_by_id())


def _visible_gpus_by_id() -> dict[str, Device]:
    """The NVIDIA GPUs that `CUDA_VISIBLE_DEVICES` leaves, in its order."""
    found, visible = _all_gpus(os.environ.get("PATH")), os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return {uuid: device for (_, uuid), device in found.items()}
    return {
        wanted: device
        for wanted in map(str.strip, visible.split(","))
        for (index, uuid), device in found.items()
        if wanted == index or (wanted.startswith("GPU-") and uuid.startswith(wanted))
    }


@cache
def _all_gpus(search_path: str | None) -> dict[tuple[str, str], Device]:
    found = {}
    with suppress(OSError, subprocess.SubprocessError):
        listing = subprocess.check_output(
            QUERY, text=True, stderr=subprocess.DEVNULL, timeout=QUERY_DEADLINE_S
        )
        for line in listing.splitlines():
            with suppress(ValueError):
                index, uuid, mib, name = (part.strip() for part in line.split(",", 3))
                found[index, uuid] = Device(name, True, int(mib) * 2**20 if mib.isdigit() else None)
    return found
