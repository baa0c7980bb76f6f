"""A private folder in shared memory, which does not outlive its owner."""

import fcntl
import os
import secrets
import shutil
from contextlib import ExitStack, suppress
from pathlib import Path

from orchestrator.runtime.hardware import available_memory
from orchestrator.runtime.reaper import Reaper

SHARED_MEMORY = Path("/dev/shm")
PREFIX = "rlrun-shared-"
RESERVED_BYTES = 2**30
"""What is left for NCCL and vLLM, which crash if shared memory is full."""


class SharedMemoryFolder:
    """Its files take memory until they are removed, so a reaper removes them if the owner is
    killed. If the reaper is killed too, the next owner on this machine does it."""

    def __init__(self) -> None:
        self._path: Path | None = None
        self._cleanup = ExitStack()

    def with_room_for(self, size: int) -> Path | None:
        """Returns the folder, or None if `size` more bytes would crowd the machine."""
        _remove_abandoned()
        try:
            # As much memory must stay free as is taken, since the run may not have peaked yet.
            room = min(shutil.disk_usage(SHARED_MEMORY).free, available_memory() - size)
            if size + RESERVED_BYTES > room:
                return None
            if not (self._path and _is_own(self._path)):  # systemd empties /dev/shm at a logout
                self._create()
        except OSError:
            return None
        return self._path

    def close(self) -> None:
        self._path = None
        self._cleanup.close()

    def _create(self) -> None:
        self.close()
        path = SHARED_MEMORY / f"{PREFIX}{secrets.token_hex(8)}"
        self._cleanup.callback(Reaper(path).close)
        path.mkdir(mode=0o700)
        descriptor = os.open(path, os.O_RDONLY)
        self._cleanup.callback(os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        self._path = path


def _is_own(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink() and path.stat().st_uid == os.getuid()


def _remove_abandoned() -> None:
    """A folder in use is locked. An empty one is skipped, as its owner may be about to lock it."""
    for path in SHARED_MEMORY.glob(f"{PREFIX}*"):
        with suppress(OSError), ExitStack() as stack:
            if _is_own(path) and any(path.iterdir()):
                descriptor = os.open(path, os.O_RDONLY)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(path)
