"""Runs the user's code in a fork, so that nothing it does can reach the run or cost money.

Whatever it changes in memory ends with the fork. The fork also ends at once if it tries to write a
file or shared memory, open a connection or start a program. That guards against side effects, and
is no sandbox."""

import asyncio
import ctypes
import gc
import logging
import mmap
import os
import pickle
import signal
import socket
import sys
import sysconfig
import threading
import warnings
from collections.abc import Callable, Coroutine
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn, TypeVar

Result = TypeVar("Result")

OUTSIDE_EVENTS = frozenset(
    {
        *("socket.bind", "socket.connect", "socket.sendto", "socket.sendmsg"),
        *("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr"),
        *("os.exec", "os.fork", "os.forkpty", "os.posix_spawn", "os.system", "subprocess.Popen"),
        *("os.chmod", "os.chown", "os.link", "os.mkdir", "os.remove", "os.rename", "os.rmdir"),
        *("os.symlink", "os.truncate", "os.utime", "os.kill", "os.killpg", "sqlite3.connect"),
    }
)
"""The names that Python's audit hooks give them."""
WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT
LIBRARY = sysconfig.get_path("stdlib")
HARMLESS_CALLERS = ("orchestrator.graders.math.grader", "orchestrator.runtime.child_processes")
"""The `math` grader may start its worker, which ends with the fork."""


async def rehearse(
    work: Callable[[], Coroutine[Any, Any, Result]], timeout_s: float
) -> Result | None:
    """Returns None if the work raises, takes too long or reaches outside its process."""
    if sys.platform != "linux" or timeout_s <= 0:  # macOS's own libraries crash in a fork
        return None
    ours, theirs = socket.socketpair()
    with ours:
        # Python warns that a fork may deadlock on another thread's lock. The timeout ends that.
        with theirs, warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            try:
                child = os.fork()
            except OSError:
                return None
            if not child:
                _run_in_child(work, theirs, timeout_s)
        ours.setblocking(False)
        received, loop = bytearray(), asyncio.get_running_loop()
        try:
            async with asyncio.timeout(timeout_s):
                while piece := await loop.sock_recv(ours, 2**16):
                    received += piece
            result: Result = pickle.loads(received)
        except (TimeoutError, EOFError, pickle.UnpicklingError):
            return None
        finally:
            _end(child)
        return result


def _end(child: int) -> None:
    with suppress(ProcessLookupError, ChildProcessError):  # the caller may ignore SIGCHLD
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)


def _run_in_child(
    work: Callable[[], Coroutine[Any, Any, object]], channel: socket.socket, timeout_s: float
) -> NoReturn:
    try:
        gc.freeze()  # a collection would copy all of the parent's memory
        for number in signal.valid_signals():  # the run's handlers would act in its name
            if callable(signal.getsignal(number)):
                signal.signal(number, signal.SIG_DFL)
        # In case the parent is killed. A thread would wait for the GIL, which a regex may hold.
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_REAL, timeout_s)
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        logging.disable()
        sys.dont_write_bytecode = True
        _drop_open_files(keep=channel.fileno())
        _protect_shared_memory()
        sys.addaudithook(_end_on_side_effect)
        # A new thread has no running event loop, and none of the parent's tasks.
        thread = threading.Thread(target=lambda: channel.sendall(pickle.dumps(asyncio.run(work()))))
        thread.start()
        thread.join()
    finally:
        os._exit(0)


def _drop_open_files(keep: int) -> None:
    """Covers logs, locks and connections that are already open. Their numbers stay taken."""
    nothing = os.open(os.devnull, os.O_RDWR)
    for number in [int(each.name) for each in Path("/dev/fd").iterdir()]:
        if number not in (keep, nothing):
            os.dup2(nothing, number)


def _protect_shared_memory() -> None:
    """A lock of `multiprocessing` is in such memory. If the fork ended while it held one, the run
    would wait for it for ever."""
    libc = ctypes.CDLL(None)
    for number in (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT):  # leaves no core dump
        libc.signal(number, libc._exit)
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        addresses, permissions = line.split()[:2]
        if b"w" in permissions and b"s" in permissions:
            start, end = (int(each, 16) for each in addresses.split(b"-"))
            libc.mprotect(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.PROT_READ)


def _end_on_side_effect(event: str, arguments: tuple[Any, ...]) -> None:
    """An exception would not do: a reward might catch it, and return some score of its own."""
    if event == "open":
        path, _, flags = arguments
        if not flags & WRITING or isinstance(path, int) or path == os.devnull:
            return
    elif event not in OUTSIDE_EVENTS:
        return
    if _caller(sys._getframe(1)) not in HARMLESS_CALLERS:
        os._exit(0)


def _caller(frame: FrameType | None) -> str | None:
    """The innermost module that is not of Python's own library."""
    while frame:
        file = frame.f_code.co_filename
        if not file.startswith((LIBRARY, "<frozen")) or "-packages" in file:
            return str(frame.f_globals.get("__name__"))
        frame = frame.f_back
    return None
