"""Finds the cores and memory that this process may use, and returns freed memory to the system."""

import gc
import math
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

GPU_ORDER = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
"""Makes CUDA number the GPUs as nvidia-smi, SLURM and Ray do. By default it puts the fastest first,
and so on a machine with several kinds, a trainer and its sampler could take different cards."""


def usable_cpu_count(root: Path = Path("/")) -> int:
    """The cores that this process may run on, or its cgroup's CPU quota, rounded up, if that is
    lower.

    `loky.cpu_count` would miss the quota of a parent cgroup, which is where SLURM and Kubernetes
    may set it.
    """
    has_affinity = hasattr(os, "sched_getaffinity")
    limits = [len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1]
    with suppress(OSError, ValueError):
        limits += filter(None, map(_quota, _control_groups(root, "cpu")))
    return min(limits)


def memory_bytes(root: Path = Path("/")) -> int | None:
    """The machine's memory, or the lowest limit of this process's cgroups if that is less."""
    limits = []
    with suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with suppress(OSError, ValueError):
        limits += filter(None, map(_memory_limit, _control_groups(root, "memory")))
    return min(limits, default=None)


def available_memory(root: Path = Path("/")) -> int:
    """The bytes that this process and its children could still take, within any cgroup's limit."""
    import psutil  # slow to import, and every command imports this module

    rooms: list[int] = [psutil.virtual_memory().available]
    with suppress(OSError, ValueError):
        rooms += (r for r in map(_room, _control_groups(root, "memory")) if r is not None)
    return min(rooms)


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of this process's cgroups, in version 1 or 2, and of their ancestors."""
    own: dict[str, PurePosixPath] = {}
    for line in _lines(root / "proc/self/cgroup"):
        _, controllers, path = line.split(":", 2)
        own |= dict.fromkeys(controllers.split(","), PurePosixPath(path))
    for line in _lines(root / "proc/self/mountinfo"):
        mount, _, system = line.partition(" - ")
        kind, *_, options = system.split(" ")
        if kind == "cgroup2" or (kind == "cgroup" and controller in options.split(",")):
            top, folder = mount.split(" ")[3:5]
            group = own.get("" if kind == "cgroup2" else controller, PurePosixPath(top))
            # A container's mount starts at its own group, whatever the host calls that.
            inner = group.relative_to(top) if group.is_relative_to(top) else PurePosixPath()
            yield from (root / folder.lstrip("/") / each for each in (inner, *inner.parents))


def _lines(file: Path) -> list[str]:
    return os.fsdecode(file.read_bytes()).rstrip("\n").split("\n")


def _quota(group: Path) -> int | None:
    for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):  # no limit reads "max" in version 2, and -1 in 1
            quota, period = map(int, " ".join((group / f).read_text() for f in files).split())
            if quota > 0 and period > 0:
                return math.ceil(quota / period)
    return None


def _memory_limit(group: Path) -> int | None:
    for file in ("memory.max", "memory.limit_in_bytes"):
        with suppress(OSError, ValueError):  # no limit reads "max" in version 2
            return int((group / file).read_text())
    return None


def _room(group: Path) -> int | None:
    """The page cache counts as free, since the kernel gives it up before it kills a process."""
    if (limit := _memory_limit(group)) is not None:
        with suppress(OSError, ValueError):
            used = dict(line.split() for line in _lines(group / "memory.stat"))
            held = ("total_rss", "total_shmem") if "total_rss" in used else ("anon", "shmem")
            return limit - sum(int(used.get(key, 0)) for key in held)
    return None


def requested_threads() -> int | None:
    """The thread count that the user's environment variables ask for. torch prefers MKL's
    variable."""
    for variable in ("MKL_NUM_THREADS", "OMP_NUM_THREADS"):
        outermost = os.environ.get(variable, "").partition(",")[0].strip()
        if outermost.isdecimal() and int(outermost):
            return int(outermost)
    return None


def thread_budget() -> int:
    """How many threads this process and its children may use in all."""
    cpus = usable_cpu_count()
    return min(cpus, requested_threads() or cpus)


def thread_env_vars(threads: int) -> dict[str, str]:
    """The environment variables that limit a child process to this many threads."""
    libraries = ("OMP", "MKL", "OPENBLAS", "RAYON")
    return {f"{library}_NUM_THREADS": str(threads) for library in libraries}


def mapped_files() -> list[range]:
    """The addresses in this process at which files are mapped. Only Linux tells them."""
    with suppress(OSError):
        rows = (line.split() for line in _lines(Path("/proc/self/maps")))
        spans = (row[0].split("-") for row in rows if row[4] != "0")  # the file's inode
        return [range(int(start, 16), int(end, 16)) for start, end in spans]
    return []


def keep_freed_memory() -> None:
    """Makes glibc keep freed memory until `release_memory`. It would return a step's gradients and
    activations to the system, and the next step would take a page fault for every 4 KB of them."""
    tuned = ("MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "GLIBC_TUNABLES")
    if sys.platform != "linux" or any(map(os.environ.get, tuned)):
        return
    if set_option := _c_function("mallopt"):
        trim_threshold, mmap_threshold = -1, -3  # as in malloc.h
        set_option(trim_threshold, 2**31 - 1)
        # Setting either stops glibc from raising this one by itself, as far as this value.
        set_option(mmap_threshold, 2**25)


def release_memory() -> None:
    """Returns freed memory to the system. glibc would keep it, and the next weights would be loaded
    on top of it."""
    gc.collect()
    if sys.platform == "linux" and (trim := _c_function("malloc_trim")):
        trim(0)


def _c_function(name: str) -> Callable[..., int] | None:
    import ctypes  # every command imports this module

    return getattr(ctypes.CDLL(None), name, None)


@contextmanager
def gc_frozen() -> Iterator[None]:
    """Keeps the garbage collector away from the objects that exist now. Scanning all that torch and
    transformers have imported takes a third of a second."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


@contextmanager
def gc_seldom() -> Iterator[None]:
    """For work that is mostly imports, but may go on for too long to pause the collector."""
    usual = gc.get_threshold()
    gc.set_threshold(200_000)
    try:
        yield
        gc.freeze()  # or the next allocation would start a collection
        gc.unfreeze()
    finally:
        gc.set_threshold(*usual)


@contextmanager
def gc_paused() -> Iterator[None]:
    """For long imports, such as torch's, of which an eighth would go on looking for garbage."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
        gc.freeze()
        gc.unfreeze()  # all that is new is now in the oldest generation, which is seldom scanned
    finally:
        if was_enabled:
            gc.enable()
