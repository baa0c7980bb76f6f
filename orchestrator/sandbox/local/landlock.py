"""Isolation by Landlock and seccomp, for machines that forbid namespaces."""

import errno
import os
import secrets
import stat
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import orchestrator
from orchestrator.runtime.reaper import Reaper, mark_process
from orchestrator.sandbox.local import landlock_filters
from orchestrator.sandbox.local.guest.landlock import calls
from orchestrator.sandbox.local.isolation import DEVICES, ServerPlan, syscall_number
from orchestrator.sandbox.local.view import WORKSPACE_FILES

# It imports the guest's modules without running rlrun's own `__init__`.
BOOT = (
    "import sys; package = sys.modules['orchestrator'] = type(sys)('orchestrator'); "
    f"package.__path__ = {list(orchestrator.__path__)!r}; "
    "from orchestrator.sandbox.local.guest.landlock.supervisor import main; "
    "main(**eval(sys.argv[1]))"
)
# Landlock cannot make a file look absent, and programs fail if these exist but cannot be read.
PUBLIC_FILES = (
    "etc/mime.types", "etc/debian_version", "etc/ssl/openssl.cnf", "etc/python3*/sitecustomize.py",
    "proc/cpuinfo", "proc/meminfo", "proc/stat", "proc/loadavg", "proc/uptime", "proc/filesystems",
)  # fmt: skip
# CAP_DAC_OVERRIDE, CAP_KILL, CAP_SETGID, CAP_SETUID and CAP_SETPCAP, which Docker's root has.
CAPABILITIES_FOR_UIDS = sum(1 << number for number in (1, 5, 6, 7, 8))
MAX_PIDS = 2**22
# For a rootless container, which has only 65,536 ids.
LOW_UIDS = range(20_000, 60_000)
WHY_NO_LANDLOCK = {
    errno.ENOSYS: "this kernel lacks it, or a container's seccomp profile hides it",
    errno.EPERM: "a container's seccomp profile refuses it",
    errno.EOPNOTSUPP: "it is not in this kernel's `lsm=` boot parameter",
}


class Landlock:
    name = "Landlock and seccomp"

    def __init__(self, plan: ServerPlan) -> None:
        self._plan = plan
        self._reaper: Reaper | None = None
        self._uids: tuple[int, int] | None = None
        self._can_execute = True
        # The server has rlrun's privileges, so it imports nothing from a task's requirements.
        self._preload = [
            module
            for module in plan.config.preload
            if not plan.environment or module.partition(".")[0] in sys.stdlib_module_names
        ]

    @property
    def caveats(self) -> Sequence[str]:
        counted = "sandbox.disk_mb" if self._uids else "sandbox.disk_mb and sandbox.processes"
        caveats = [
            "Landlock is weaker than namespaces: code can tell whether any file exists and how "
            f"large it is, and can briefly overshoot {counted}. It also has no /tmp, sockets or "
            "process list (see docs/reference/landlock.md)"
        ]
        if skipped := [name for name in self._plan.config.preload if name not in self._preload]:
            caveats.append(f"with Landlock and requirements, {', '.join(skipped)} is not preloaded")
        if not self._can_execute:
            caveats.append(
                "the temporary folder is mounted noexec, so a sandbox cannot run a program that it "
                "has made; set TMPDIR to another"
            )
        return caveats

    def spawn(self, control_fd: int, log_fd: int) -> subprocess.Popen[bytes]:
        abi = _usable_abi()
        if asked := [*self._plan.spec.folders, *filter(None, [self._plan.spec.workdir])]:
            raise OSError(
                f"it cannot give a task its own {', '.join(dict.fromkeys(asked))}, though it runs "
                "code graders, and shell tasks that use only their working folder"
            )
        self._uids = _spare_uids()
        folder = Path(tempfile.mkdtemp(prefix="rlrun-sandboxes-")).resolve()
        self._reaper = Reaper(folder)
        folder.chmod(0o711 if self._uids else 0o700)
        self._can_execute = not os.statvfs(folder).f_flag & os.ST_NOEXEC
        git_config = folder / "gitconfig"
        git_config.write_text(WORKSPACE_FILES["/etc/gitconfig"])
        git_config.chmod(0o644)
        # These stand for /etc/passwd and /etc/gitconfig.
        identity = {"USER": "user", "GIT_CONFIG_SYSTEM": str(git_config), "GIT_ATTR_NOSYSTEM": "1"}
        process = subprocess.Popen(
            self._plan.command(BOOT, control_fd, **self._settings(abi, folder, git_config)),
            stdin=subprocess.DEVNULL,
            stdout=log_fd,
            stderr=log_fd,
            cwd=folder,
            env=self._plan.variables() | identity,
            pass_fds=(control_fd,),
            start_new_session=True,  # out of reach of the terminal's Ctrl-C
        )
        mark_process(self._reaper.marks, process.pid)
        return process

    def close(self) -> None:
        reaper, self._reaper = self._reaper, None
        if reaper:
            reaper.close()

    def _settings(self, abi: int, folder: Path, git_config: Path) -> dict[str, object]:
        """The fields of the guest's `LandlockSettings`."""
        public = (path for name in PUBLIC_FILES for path in Path("/").glob(name) if path.exists())
        paths = [*self._plan.visible_paths(), *public, git_config]
        real = list(dict.fromkeys(path.resolve() for path in paths))
        return {
            "abi": abi,
            "folder": str(folder),
            "readable": list(map(str, real)),
            "devices": [path for name in DEVICES if Path(path := f"/dev/{name}").exists()],
            "secrets": [str(path) for path in self._plan.secrets() if path.exists()],
            "uids": self._uids,
            "overrides_permissions": bool(self._uids) and not all(map(_is_public, paths + real)),
            "preload": self._preload,
            "environment": "",
            "late_environment": str(self._plan.environment or ""),
            "seccomp_number": syscall_number("seccomp"),
            "server_filter": landlock_filters.server_filter(abi),
            "command_filter": landlock_filters.command_filter(abi),
            "brokered": landlock_filters.brokered_calls(abi),
        }


def _usable_abi() -> int:
    """Raises `OSError`, with the cause, if this kernel lacks anything that the isolation needs."""
    try:
        abi = calls.abi_version()
    except OSError as error:
        raise OSError(WHY_NO_LANDLOCK.get(error.errno or 0, str(error))) from None
    if not Path("/proc/thread-self/children").exists():
        raise OSError("this kernel was built without CONFIG_PROC_CHILDREN")
    scope = Path("/proc/sys/kernel/yama/ptrace_scope")
    if scope.exists() and int(scope.read_text()) > 1:  # a supervisor reads its commands' paths
        raise OSError("kernel.yama.ptrace_scope is above 1")
    return abi


def _spare_uids() -> tuple[int, int] | None:
    """The first and the number of some uids that nobody uses, if this process may take them."""
    status = Path("/proc/self/status").read_text()
    capabilities = int(status.partition("CapEff:")[2].split()[0], 16)
    if os.geteuid() or capabilities & CAPABILITIES_FOR_UIDS != CAPABILITIES_FOR_UIDS:
        return None
    # Containers share the kernel's count of a uid's processes, so each run takes its own block.
    first = 2**30 + MAX_PIDS * secrets.randbelow(128)
    for uids in (range(first, first + MAX_PIDS), LOW_UIDS):
        if _is_mapped(uids, "uid_map") and _is_mapped(uids, "gid_map"):
            return uids.start, len(uids)
    return None


def _is_mapped(ids: range, name: str) -> bool:
    if not (table := Path("/proc/self", name)).exists():  # this kernel has no user namespaces
        return True
    lines = (map(int, line.split()) for line in table.read_text().splitlines())
    return any(first <= ids.start and ids.stop <= first + count for first, _, count in lines)


def _is_public(path: Path) -> bool:
    is_reachable = all(parent.stat().st_mode & stat.S_IXOTH for parent in path.parents)
    return is_reachable and bool(path.stat().st_mode & stat.S_IROTH)
