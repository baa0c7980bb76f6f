"""Gives each sandbox namespaces of its own, inside those that bubblewrap has made."""

import _signal  # type: ignore[import-not-found]
import os
import resource

from orchestrator.sandbox.local.guest import kernel
from orchestrator.sandbox.local.guest.server import serve
from orchestrator.sandbox.local.guest.settings import DISK, SCRATCH, UID, Settings
from orchestrator.sandbox.local.guest.supervisor import Supervisor

NOBODY = 65534
MIN_FILES, BYTES_PER_FILE = 10_000, 4096
TERMINAL_OPTIONS = b"newinstance,ptmxmode=0666,mode=0620,max=32"


class NamespaceSettings(Settings):
    clone_number: int
    is_workspace: bool
    workdir: str
    mounts: dict[str, list[str]]
    """The private folders, outermost first, each with the read-only names that it would cover."""
    subfolders: list[str]
    """The private folders that need no mount, since they lie in another."""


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
    settings: NamespaceSettings

    def __init__(self, settings: NamespaceSettings) -> None:
        super().__init__(settings)
        self._uid_map = f"{UID} {os.getuid()} 1".encode()
        self._gid_map = f"{UID} {os.getgid()} 1".encode()
        files = max(MIN_FILES, settings.disk_bytes // BYTES_PER_FILE)
        self._disk_options = f"size={settings.disk_bytes},nr_inodes={files}".encode()
        self._covered = {
            folder: [_Covered(folder, name) for name in names]
            for folder, names in settings.mounts.items()
        }
        self._processes = kernel.allowed(resource.RLIMIT_NPROC, settings.processes + 1)

    def fork(self) -> int:
        return kernel.fork_into_namespaces(self.settings.clone_number)

    def isolate(self) -> None:
        kernel.write("/proc/self/setgroups", b"deny")
        kernel.write("/proc/self/uid_map", self._uid_map)
        kernel.write("/proc/self/gid_map", self._gid_map)
        kernel.mount(b"proc", b"/proc", b"proc", kernel.NO_SUID_OR_DEVICES | kernel.NO_EXEC)
        kernel.write("/proc/sys/user/max_user_namespaces", b"0")
        if self.settings.is_workspace:
            self._set_up_workspace()
        else:
            os.chdir("/tmp")
            self._mount_disk(b"/tmp")
            for covered in self._covered["/tmp"]:
                covered.show()
            os.mkdir(SCRATCH)
        os.chdir(self.settings.workdir)
        kernel.drop_capabilities()
        kernel.set_inspectable(False)
        # Set only now. In the server it would limit all sandboxes together.
        resource.setrlimit(resource.RLIMIT_NPROC, self._processes)

    def kill_commands(self) -> None:
        os.kill(-1, _signal.SIGKILL)

    def command_pids(self) -> list[str]:
        return [pid for pid in os.listdir("/proc") if pid.isdecimal() and pid != "1"]

    def _mount_disk(self, target: bytes) -> None:
        kernel.mount(b"tmpfs", target, b"tmpfs", kernel.NO_SUID_OR_DEVICES, self._disk_options)

    def _set_up_workspace(self) -> None:
        """Its folders are parts of one file system, so that they share its limits."""
        self._mount_disk(DISK.encode())
        for number, folder in enumerate(self._covered):
            os.mkdir(part := f"{DISK}/{number}")
            os.chdir(folder)
            kernel.mount(part.encode(), os.fsencode(folder), b"", kernel.BIND_TREE)
            for covered in self._covered[folder]:
                covered.show()
        kernel.unmount(DISK.encode())
        for folder in (SCRATCH, *self.settings.subfolders):
            os.makedirs(folder, exist_ok=True)
        kernel.mount(b"devpts", b"/dev/pts", b"devpts", kernel.NO_SUID, TERMINAL_OPTIONS)
        kernel.start_loopback()
        kernel.write("/proc/sys/net/ipv4/ip_unprivileged_port_start", b"0")  # as in a container


class _Covered:
    """An entry of a folder that a sandbox mounts its own over."""

    def __init__(self, folder: str, name: str) -> None:
        self._name, self._path = os.fsencode(name), os.fsencode(f"{folder}/{name}")
        self._link = os.readlink(self._path) if os.path.islink(self._path) else None
        self._is_folder = os.path.isdir(self._path)

    def show(self) -> None:
        """The current folder must be the covered one, which it stays after the mount."""
        if self._link:
            os.symlink(self._link, self._path)
            return
        if self._is_folder:
            os.mkdir(self._path)
        else:
            os.close(os.open(self._path, os.O_CREAT))
        kernel.mount(self._name, self._path, b"", kernel.BIND_TREE)
