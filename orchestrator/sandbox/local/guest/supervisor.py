"""The first process of a sandbox. It sets the sandbox up, then runs its commands in turn."""

import os
import resource
import select
import signal
import socket
from contextlib import suppress
from typing import NoReturn

from orchestrator.sandbox.local.guest import command, kernel
from orchestrator.sandbox.local.guest.meter import TICK_S, Meter
from orchestrator.sandbox.local.guest.settings import (
    MAX_MESSAGE_BYTES,
    READY,
    RUN,
    SCRATCH,
    Settings,
)

UID = 1000
MAX_FILES = 10_000
MAX_OPEN_FILES = 256


def serve(channel: socket.socket, settings: Settings, owner: tuple[int, int]) -> NoReturn:
    try:
        _isolate(settings, *owner)
        channel.send(READY)
        while True:
            message, descriptors, _, _ = socket.recv_fds(channel, MAX_MESSAGE_BYTES, 4)
            if not message:
                break
            if message.startswith(RUN):  # anything else is a kill that came too late
                timeout_s = float(message.removeprefix(RUN))
                channel.send(_run(channel, descriptors, timeout_s, settings).encode())
    except Exception as error:
        channel.send(str(error).encode()[:MAX_MESSAGE_BYTES])
    finally:
        os._exit(0)


def _isolate(settings: Settings, uid: int, gid: int) -> None:
    kernel.write("/proc/self/setgroups", "deny")
    kernel.write("/proc/self/uid_map", f"{UID} {uid} 1")
    kernel.write("/proc/self/gid_map", f"{UID} {gid} 1")
    kernel.write("/proc/self/oom_score_adj", "1000")
    kernel.mount("proc", "/proc", "proc", kernel.NO_SUID_OR_DEVICES | kernel.NO_EXEC)
    kernel.write("/proc/sys/user/max_user_namespaces", "0")
    covered = {folder: os.open(folder, os.O_PATH) for folder in settings.under_tmp}
    size = f"size={settings.disk_bytes},nr_inodes={MAX_FILES}"
    kernel.mount("tmpfs", "/tmp", "tmpfs", kernel.NO_SUID_OR_DEVICES, size)
    for folder, descriptor in covered.items():
        os.mkdir(folder)
        kernel.mount(f"/proc/self/fd/{descriptor}", folder, "", kernel.BIND_TREE)
        os.close(descriptor)
    os.mkdir(SCRATCH)
    os.chdir(SCRATCH)
    kernel.drop_capabilities()
    kernel.set_inspectable(False)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)


def _run(
    channel: socket.socket, descriptors: list[int], timeout_s: float, settings: Settings
) -> str:
    """The exit code, and the limit that was exceeded if any."""
    if (pid := os.fork()) == 0:
        try:
            channel.close()
            _limit(settings)
            command.run(*descriptors)
        finally:
            os._exit(126)
    for descriptor in descriptors:
        os.close(descriptor)
    exceeded, meter, ended = "", Meter(timeout_s, settings), os.pidfd_open(pid)
    events = select.poll()
    events.register(ended, select.POLLIN)
    events.register(channel, select.POLLIN)
    while not exceeded and not events.poll(TICK_S * 1000):
        exceeded = meter.exceeded()
    os.close(ended)
    with suppress(ProcessLookupError):
        os.kill(-1, signal.SIGKILL)
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    with suppress(ChildProcessError):
        while True:
            os.wait()
    return f"{code if code >= 0 else 128 - code} {exceeded}"


def _limit(settings: Settings) -> None:
    for name, value in (
        (resource.RLIMIT_DATA, settings.memory_bytes),
        (resource.RLIMIT_NPROC, settings.processes + 1),
        (resource.RLIMIT_FSIZE, settings.disk_bytes),
        (resource.RLIMIT_NOFILE, MAX_OPEN_FILES),
        (resource.RLIMIT_CORE, 0),
    ):
        ceiling = resource.getrlimit(name)[1]
        limit = value if ceiling == resource.RLIM_INFINITY else min(value, ceiling)
        resource.setrlimit(name, (limit, limit))
