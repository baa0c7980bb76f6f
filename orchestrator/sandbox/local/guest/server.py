"""Imports once, then forks a sandbox for each socket that it is sent.

No command or input passes through here, so no sandbox inherits another's in its memory.
"""

import gc
import importlib
import json
import os
import signal
import socket
import sys
from contextlib import suppress

from orchestrator.sandbox.local.guest import kernel, supervisor
from orchestrator.sandbox.local.guest.settings import READY, Settings

NOBODY = 65534
USUAL_IMPORTS = (
    "bisect", "collections", "copy", "functools", "heapq", "itertools", "math", "random", "re",
    "string", "typing",
)  # fmt: skip


def main() -> None:
    settings = Settings(*json.loads(sys.argv[1]))
    control = socket.socket(fileno=settings.control_fd)
    os.environ.pop("PWD", None)  # bubblewrap's
    if os.getuid() == 0:
        _leave_root()
    for module in (*USUAL_IMPORTS, *settings.preload):
        importlib.import_module(module)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel then reaps
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a first process gets only those it handles
    gc.freeze()  # or a collection in a child would copy every page
    owner = os.getuid(), os.getgid()
    _reopen_streams()
    control.send(READY)
    # When rlrun ends, however it does, so does this process, and with it every sandbox.
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as channel:
            try:
                if kernel.fork_into_namespaces(settings.clone_number) == 0:
                    control.close()
                    supervisor.serve(channel, settings, owner)
            except OSError as error:
                with suppress(OSError):
                    channel.send(str(error).encode())


def _reopen_streams() -> None:
    """Python remembers what kind of file a stream is, and a command's outputs are pipes."""
    sys.stdout.flush()
    _, writer = descriptors = os.pipe()
    for number, name in ((1, "stdout"), (2, "stderr")):
        os.dup2(writer, number)
        errors = "strict" if number == 1 else "backslashreplace"
        stream = open(number, "w", encoding="utf-8", errors=errors, closefd=False)  # noqa: SIM115
        stream.reconfigure(line_buffering=number == 2)
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)
    for descriptor in descriptors:
        os.close(descriptor)


def _leave_root() -> None:
    """The kernel doesn't limit root's processes."""
    # For root, bubblewrap covers parts of /proc, and then a sandbox may not mount its own.
    kernel.mount("proc", "/proc", "proc", kernel.NO_SUID_OR_DEVICES | kernel.NO_EXEC)
    os.setgroups([])
    os.setgid(NOBODY)
    os.setuid(NOBODY)
    kernel.set_inspectable(True)  # or a child could not write its own uid map
