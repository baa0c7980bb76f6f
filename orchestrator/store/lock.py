"""Keeps two processes out of one folder. The kernel frees the lock when its owner dies.

Where the file system has no `flock`, the lock is a lease: the file names its owner, who renews it.

The `filelock` package would replace only the call of `flock`. It cannot hand a held lock to a child
process, which `--detach` needs, and its lock file does not name the owner, which `rlrun stop`
needs.
"""

import fcntl
import json
import os
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from orchestrator.errors import InputError

# A process that only asks for the owner also holds the lock, for an instant.
WAIT_S = 1.0
# A lease ends sooner than a requeued batch job gives up waiting for it.
LEASE_S, RENEWAL_S = 120.0, 10.0
SETTLING_S = 0.1

_held: set["FileLock"] = set()


class LockOwner(NamedTuple):
    pid: int | None = None
    host: str | None = None

    def __str__(self) -> str:
        return f"process {self.pid} on {self.host}" if self.pid else "another process"


class FileLock:
    def __init__(self, file: Path) -> None:
        self.file = file
        self.descriptor: int | None = None
        self._lease_ended: threading.Event | None = None
        self._earlier_content = b""

    def acquire(self, inherited: int | None = None, wait_s: float = WAIT_S) -> None:
        """`inherited` is a descriptor that the parent process has locked."""
        deadline = time.monotonic() + wait_s
        while not self.try_acquire(inherited):
            if time.monotonic() > deadline:
                raise InputError(
                    f"{self.file.parent} is in use by {self.owner() or LockOwner()}; "
                    "wait for it, or end it with `rlrun stop`"
                )
            time.sleep(0.02)

    def try_acquire(self, inherited: int | None = None) -> bool:
        self.descriptor = inherited or os.open(self.file, os.O_RDWR | os.O_CREAT, 0o666)
        os.set_inheritable(self.descriptor, False)
        _held.add(self)
        try:
            is_ours = _try_flock(self.descriptor, fcntl.LOCK_EX)
            self._earlier_content = (
                os.pread(self.descriptor, 4096, 0) if is_ours and not inherited else b""
            )
        except OSError:
            is_ours = self._try_lease(is_inherited=bool(inherited))
        if is_ours:
            self.record_owner(os.getpid())
        else:
            self.release()
        return is_ours

    def record_owner(self, pid: int) -> None:
        assert self.descriptor
        owner = json.dumps(LockOwner(pid, socket.gethostname())._asdict())
        # With a fixed length it needs no new space on disk, and covers all of the last record.
        os.pwrite(self.descriptor, f"{owner:320}\n".encode(), 0)

    def release(self) -> None:
        if self.descriptor:
            with suppress(OSError):
                if self._recorded_owner() == _this_process():  # or it was handed over
                    self._clear_owner(self.descriptor)
            os.close(self.descriptor)
        if self._lease_ended:
            self._lease_ended.set()
        self.descriptor = self._lease_ended = None
        _held.discard(self)

    def owner(self) -> LockOwner | None:
        with suppress(FileNotFoundError), self.file.open("rb") as file:
            try:
                return None if _try_flock(file.fileno(), fcntl.LOCK_SH) else self._recorded_owner()
            except OSError:
                return self._lease_holder()
        return None

    def _clear_owner(self, descriptor: int) -> None:
        if self._lease_ended:
            os.ftruncate(descriptor, 0)
        else:  # a refused command must leave every file as it found it
            os.pwrite(descriptor, self._earlier_content, 0)
        self._earlier_content = b""

    def _recorded_owner(self) -> LockOwner:
        with suppress(OSError, ValueError, TypeError):
            return LockOwner(**json.loads(self.file.read_bytes()))
        return LockOwner()

    def _try_lease(self, is_inherited: bool) -> bool:
        assert self.descriptor
        if not is_inherited:
            if self._lease_holder():
                return False
            # Of two processes that both found it free, the later to write its name has it.
            self.record_owner(os.getpid())
            os.fsync(self.descriptor)
            time.sleep(SETTLING_S)
            if self._recorded_owner() != _this_process():
                return False
        self._lease_ended = threading.Event()
        arguments = self.file.absolute(), self._lease_ended
        threading.Thread(target=_renew, args=arguments, name="lease", daemon=True).start()
        return True

    def _lease_holder(self) -> LockOwner | None:
        owner = self._recorded_owner()
        if not owner.pid:
            return None
        if owner == _this_process():  # or a dead one that had the same id, as in a container
            place = self.file.resolve()
            is_alive = any(each._lease_ended and each.file.resolve() == place for each in _held)
        elif owner.host == socket.gethostname():
            import psutil  # late, since `validate` imports this module

            is_alive = psutil.pid_exists(owner.pid)
        else:
            is_alive = time.time() - self.file.stat().st_mtime < LEASE_S
        return owner if is_alive else None


def _this_process() -> LockOwner:
    return LockOwner(os.getpid(), socket.gethostname())


def _renew(file: Path, ended: threading.Event) -> None:
    while not ended.wait(RENEWAL_S):
        with suppress(OSError):
            os.utime(file)


def _try_flock(descriptor: int, mode: int) -> bool:
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _release_in_fork() -> None:
    """Otherwise a worker process of a reward function would make a dead run look alive."""
    for lock in list(_held):
        lock._lease_ended = None  # the lease is the parent's
        lock.release()


os.register_at_fork(after_in_child=_release_in_fork)
