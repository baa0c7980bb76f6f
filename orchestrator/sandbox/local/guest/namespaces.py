"""Gives each sandbox namespaces of its own, inside those that bubblewrap has made."""

import _signal  # type: ignore[import-not-found]
import os
import resource

from orchestrator.sandbox.local.guest import kernel
from orchestrator.sandbox.local.guest.server import serve
from orchestrator.sandbox.local.guest.settings import SCRATCH, Settings
from orchestrator.sandbox.local.guest.supervisor import Supervisor

NOBODY = 65534
UID = 1000
MAX_FILES = 10_000


class NamespaceSettings(Settings):
    clone_number: int
    under_tmp: list[str]
    """Names of the interpreter's folders that a sandbox's own /tmp would cover."""


def main(**given: object) -> None:
    del os.environ["PWD"]  # bubblewrap sets it
    if os.getuid() == 0:
        _leave_root()
    serve(NamespaceSupervisor(NamespaceSettings(**given)))


def _leave_root() -> None:
    """Becomes `nobody`, because the kernel does not limit the number of root's processes."""
    # For root, bubblewrap covers parts of /proc, and then a sandbox may not mount its own.
    kernel.mount(b"proc", b"/proc", b"proc", kernel.NO_SUID_OR_DEVICES | kernel.NO_EXEC)
    os.setgroups([])
    os.setgid(NOBODY)
    os.setuid(NOBODY)
    kernel.set_inspectable(True)  # or a child could not write its own uid map


class NamespaceSupervisor(Supervisor):
    def __init__(self, settings: NamespaceSettings) -> None:
        super().__init__(settings)
        self._clone_number = settings.clone_number
        self._uid_map = f"{UID} {os.getuid()} 1".encode()
        self._gid_map = f"{UID} {os.getgid()} 1".encode()
        self._scratch_options = f"size={settings.disk_bytes},nr_inodes={MAX_FILES}".encode()
        self._under_tmp = [os.fsencode(folder) for folder in settings.under_tmp]
        self._processes = kernel.allowed(resource.RLIMIT_NPROC, settings.processes + 1)

    def fork(self) -> int:
        return kernel.fork_into_namespaces(self._clone_number)

    def isolate(self) -> None:
        kernel.write("/proc/self/setgroups", b"deny")
        kernel.write("/proc/self/uid_map", self._uid_map)
        kernel.write("/proc/self/gid_map", self._gid_map)
        kernel.mount(b"proc", b"/proc", b"proc", kernel.NO_SUID_OR_DEVICES | kernel.NO_EXEC)
        kernel.write("/proc/sys/user/max_user_namespaces", b"0")
        os.chdir("/tmp")  # this stays the old /tmp once the new one is mounted over it
        kernel.mount(b"tmpfs", b"/tmp", b"tmpfs", kernel.NO_SUID_OR_DEVICES, self._scratch_options)
        for name in self._under_tmp:
            os.mkdir(b"/tmp/" + name)
            kernel.mount(name, b"/tmp/" + name, b"", kernel.BIND_TREE)
        os.mkdir(SCRATCH)
        os.chdir(SCRATCH)
        kernel.drop_capabilities()
        kernel.set_inspectable(False)
        # Set only now. In the server it would limit all sandboxes together.
        resource.setrlimit(resource.RLIMIT_NPROC, self._processes)

    def kill_commands(self) -> None:
        os.kill(-1, _signal.SIGKILL)

    def command_pids(self) -> list[str]:
        return [pid for pid in os.listdir("/proc") if pid.isdecimal() and pid != "1"]
