"""The first process of a sandbox. It sets the sandbox up, then runs its commands in turn."""

import _signal  # type: ignore[import-not-found]
import _socket
import os
import resource
import select
import time

from orchestrator.sandbox.local.guest import command, kernel
from orchestrator.sandbox.local.guest.meter import TICK_MS, Meter
from orchestrator.sandbox.local.guest.settings import READY, RUN, SCRATCH, Settings

UID = 1000
MAX_FILES = 10_000


class Supervisor:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._uid_map = f"{UID} {os.getuid()} 1".encode()
        self._gid_map = f"{UID} {os.getgid()} 1".encode()
        self._scratch_options = f"size={settings.disk_bytes},nr_inodes={MAX_FILES}".encode()
        self._under_tmp = [os.fsencode(folder) for folder in settings.under_tmp]
        self._processes = kernel.allowed(resource.RLIMIT_NPROC, settings.processes + 1)

    def serve(self, channel: _socket.socket) -> None:
        try:
            self._isolate()
            channel.send(READY)
            while (request := kernel.receive(channel))[0]:
                message, descriptors = request
                if message.startswith(RUN):  # anything else is a kill that came too late
                    channel.send(self._run(channel, descriptors, float(message[len(RUN) :])))
        except Exception as error:
            channel.send(str(error).encode())
        finally:
            os._exit(0)

    def _isolate(self) -> None:
        kernel.write("/proc/self/setgroups", b"deny")
        kernel.write("/proc/self/uid_map", self._uid_map)
        kernel.write("/proc/self/gid_map", self._gid_map)
        kernel.mount(b"proc", b"/proc", b"proc", kernel.NO_SUID_OR_DEVICES | kernel.NO_EXEC)
        kernel.write("/proc/sys/user/max_user_namespaces", b"0")
        os.chdir("/tmp")  # which stays the old one under the new mount
        kernel.mount(b"tmpfs", b"/tmp", b"tmpfs", kernel.NO_SUID_OR_DEVICES, self._scratch_options)
        for name in self._under_tmp:
            os.mkdir(b"/tmp/" + name)
            kernel.mount(name, b"/tmp/" + name, b"", kernel.BIND_TREE)
        os.mkdir(SCRATCH)
        os.chdir(SCRATCH)
        kernel.drop_capabilities()
        kernel.set_inspectable(False)
        # Only now, or it would also bind all sandboxes together.
        resource.setrlimit(resource.RLIMIT_NPROC, self._processes)
        _signal.signal(_signal.SIGCHLD, _signal.SIG_DFL)

    def _run(self, channel: _socket.socket, descriptors: list[int], timeout_s: float) -> bytes:
        """The exit code, and the limit that was exceeded if any."""
        events, started = select.poll(), time.monotonic()
        events.register(channel, select.POLLIN)
        if (pid := os.fork()) == 0:
            try:
                command.run(*descriptors)
            finally:
                os._exit(126)
        for descriptor in descriptors:
            os.close(descriptor)
        exceeded, meter, ended = b"", None, os.pidfd_open(pid)
        events.register(ended, select.POLLIN)
        while not exceeded and not events.poll(TICK_MS):
            meter = meter or Meter(started, timeout_s, self._settings)
            exceeded = meter.exceeded().encode()
        os.close(ended)
        os.kill(-1, _signal.SIGKILL)
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        while _reap():
            pass
        return b"%d %s" % (code if code >= 0 else 128 - code, exceeded)


def _reap() -> bool:
    try:
        os.wait()
    except ChildProcessError:
        return False
    return True
