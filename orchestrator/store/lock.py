"""Keeps two processes out of one folder. The kernel frees the lock when its owner dies."""

import fcntl
import json
import logging
import os
import socket
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from orchestrator.errors import InputError

log = logging.getLogger(__name__)

# Someone who only asks whether it is held holds it for an instant.
PATIENCE_S = 1.0

_held: set["Lock"] = set()


class Owner(NamedTuple):
    pid: int | None = None
    host: str | None = None

    def __str__(self) -> str:
        return f"process {self.pid} on {self.host}" if self.pid else "another process"


class Lock:
    def __init__(self, file: Path) -> None:
        self.file = file
        self.descriptor: int | None = None

    def acquire(self, inherited: int | None = None, patience_s: float = PATIENCE_S) -> None:
        """`inherited` is a descriptor that the parent process has locked."""
        deadline = time.monotonic() + patience_s
        while not self.try_acquire(inherited):
            if time.monotonic() > deadline:
                raise InputError(
                    f"{self.file.parent} is in use by {self.owner() or Owner()}; "
                    "wait for it, or end it with `rlrun stop`"
                )
            time.sleep(0.02)

    def try_acquire(self, inherited: int | None = None) -> bool:
        self.descriptor = inherited or os.open(self.file, os.O_RDWR | os.O_CREAT, 0o666)
        os.set_inheritable(self.descriptor, False)
        _held.add(self)
        try:
            if not _try(self.descriptor, fcntl.LOCK_EX):
                self.release()
                return False
        except OSError as error:
            log.warning("%s can't be locked (%s), so never resume it twice", self.file, error)
        self.name_owner(os.getpid())
        return True

    def name_owner(self, pid: int) -> None:
        assert self.descriptor
        owner = json.dumps(Owner(pid, socket.gethostname())._asdict())
        # Always as long, so that it needs no more room and is never seen mixed with the last.
        os.pwrite(self.descriptor, f"{owner:320}\n".encode(), 0)

    def release(self) -> None:
        if self.descriptor:
            os.close(self.descriptor)
        self.descriptor = None
        _held.discard(self)

    def owner(self) -> Owner | None:
        with suppress(FileNotFoundError), self.file.open("rb") as file:
            with suppress(OSError):  # without locks, the owner must be taken to be alive
                if _try(file.fileno(), fcntl.LOCK_SH):
                    return None
            with suppress(ValueError, TypeError):
                return Owner(**json.load(file))
            return Owner()
        return None


def _try(descriptor: int, mode: int) -> bool:
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _let_go_in_fork() -> None:
    """Or a reward function's worker process would make a dead run look alive."""
    for lock in list(_held):
        lock.release()


os.register_at_fork(after_in_child=_let_go_in_fork)
