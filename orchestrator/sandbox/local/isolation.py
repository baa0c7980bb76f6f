"""What a `local` sandbox may see and do, whichever way it is isolated."""

import ctypes
import errno
import os
import site
import subprocess
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import orchestrator
from orchestrator.config.sandbox import SandboxConfig
from orchestrator.errors import InputError
from orchestrator.sandbox.base import command_environment
from orchestrator.sandbox.local.guest.settings import PACKED_VARIABLES, SCRATCH
from orchestrator.sandbox.spec import SandboxSpec

# The folders of a prefix that are mounted. A whole prefix could hold the user's project.
PREFIX_FOLDERS = ("bin", "sbin", "lib", "lib32", "lib64", "libexec", "include", "pyvenv.cfg")
EXTRA_PATHS = ("/etc/ld.so.cache", "/etc/alternatives", "/usr/share/zoneinfo", "/usr/share/perl")
WORKSPACE_PATHS = (
    "/usr/share", "/usr/local/share", "/etc/mime.types", "/etc/os-release", "/etc/protocols",
    "/etc/services", "/etc/ssl/certs",
)  # fmt: skip
# Installed packages that hold the answers to a common benchmark.
ANSWER_KEYS = ("human_eval/data",)
DEVICES = ("null", "zero", "full", "random", "urandom")
# No limit sees what sockets and pipes hold. The larger number is a login shell's.
OPEN_FILES, WORKSPACE_OPEN_FILES = 256, 1024

ALLOW, FAIL = 0x7FFF0000, 0x00050000
NOT_EQUAL, EQUAL, GREATER = 1, 4, 6

# These reach into other processes, hold memory that no limit sees, or often have exploits.
# The server needs `mount` and `clone`; a sandbox lacks the capabilities that make those matter.
REFUSED_SYSCALLS = """
    ptrace process_vm_readv process_vm_writev pidfd_getfd kcmp memfd_create memfd_secret shmget
    msgget semget mq_open add_key request_key keyctl bpf perf_event_open userfaultfd syslog
    io_uring_setup io_uring_enter io_uring_register setns unshare fsopen open_by_handle_at
"""


class Isolation(Protocol):
    """One way to isolate the sandboxes that a fork server makes."""

    name: str

    @property
    def caveats(self) -> Sequence[str]: ...

    def spawn(self, control_fd: int, log_fd: int) -> subprocess.Popen[bytes]:
        """Starts a fork server, or raises `OSError`."""

    def close(self) -> None:
        """Removes whatever a server that has stopped may have left."""


class Comparison(ctypes.Structure):
    _fields_ = (
        ("argument", ctypes.c_uint),
        ("operator", ctypes.c_int),
        ("value", ctypes.c_uint64),
        ("masked_value", ctypes.c_uint64),
    )


class Rule(NamedTuple):
    """What seccomp does with a system call, either always or when the comparison holds."""

    call: str | int
    comparison: Comparison | None = None
    action: int = FAIL | errno.EPERM


SHARED_RULES: tuple[Rule, ...] = (
    *map(Rule, REFUSED_SYSCALLS.split()),
    Rule("prlimit64", Comparison(0, NOT_EQUAL, 0)),  # another process's limits
)


@dataclass(frozen=True)
class ServerPlan:
    """What one fork server gives its sandboxes."""

    config: SandboxConfig
    hidden: Sequence[Path]
    spec: SandboxSpec
    environment: Path | None = None
    """The virtual environment that has the spec's requirements, and replaces rlrun's own."""

    @property
    def is_workspace(self) -> bool:
        return bool(self.spec.is_workspace or self.spec.folders or self.spec.workdir)

    @property
    def python(self) -> Path:
        """The interpreter of commands."""
        return self.environment / "bin/python" if self.environment else Path(sys.executable)

    def command(self, boot: str, control_fd: int, **own_settings: object) -> list[str]:
        """Starts the server, with the fields of the guest's `Settings` as its argument."""
        settings = {
            "control_fd": control_fd,
            "preload": self.config.preload,
            "memory_bytes": self.config.memory_mb * 2**20,
            "processes": self.config.processes,
            "disk_bytes": self.config.disk_mb * 2**20,
            "open_files": WORKSPACE_OPEN_FILES if self.is_workspace else OPEN_FILES,
            "environment": str(self.environment or ""),
        }
        # A wheel can run code when Python starts, so the server adds them once it has no privilege.
        python = [str(self.python.resolve()), "-S"] if self.environment else [sys.executable]
        return [*python, "-s", "-c", boot, repr(settings | own_settings)]

    def variables(self) -> dict[str, str]:
        """The server's own. The spec's are packed in one, or LD_PRELOAD would apply to it."""
        programs, given = str(self.python.parent), dict(self.spec.variables)
        for name, value in given.items():
            if not name or "=" in name or "\0" in name + value:
                raise InputError(f"{name!r} cannot be an environment variable with that value")
        if "PATH" in given and programs not in given["PATH"].split(":"):
            given["PATH"] = f"{programs}:{given['PATH']}"
        if self.environment:
            given.setdefault("VIRTUAL_ENV", str(self.environment))
        return command_environment(SCRATCH) | {
            "PATH": f"{programs}:/usr/local/bin:/usr/bin:/bin",
            "LD_BIND_NOW": "1",  # or each sandbox would look the same C functions up again
            "LANG": "C.UTF-8",
            PACKED_VARIABLES: ascii(given),
        }

    def visible_paths(self) -> list[Path]:
        """The files and folders that a sandbox may read, none of them inside an earlier one."""
        prefixes: list[str | Path] = ["/usr", "/usr/local", "/", sys.base_prefix]
        if not self.environment:
            # A script such as `pytest` may name its interpreter by the real path.
            prefixes += [sys.prefix, *[Path(sys.prefix).resolve()] * self.is_workspace]
        wanted = [
            *map(Path, WORKSPACE_PATHS * self.is_workspace),
            *(Path(prefix, part) for prefix in prefixes for part in PREFIX_FOLDERS),
            *([self.environment] if self.environment else map(Path, site.getsitepackages())),
            *map(Path, (*EXTRA_PATHS, *_links_to(self.python))),
        ]
        paths: list[Path] = []
        for path in wanted:
            if not is_within(path, paths) and path.exists():
                paths.append(path)
        return paths

    def secrets(self) -> list[Path]:
        """What a sandbox must not read, even where it lies in a visible folder."""
        prefixes = [sys.prefix, sys.base_prefix, str(self.environment or sys.prefix)]
        answers = [
            Path(each, key) for each in site.getsitepackages(prefixes) for key in ANSWER_KEYS
        ]
        # rlrun's own package is hidden too, since it holds the generators of its built-in tasks.
        own = Path(orchestrator.__file__).parent
        return [path.resolve() for path in (*self.hidden, *answers, own)]


def is_within(path: Path, folders: Iterable[Path]) -> bool:
    """`Path.is_relative_to` is so slow that it would delay the start of a server."""
    return f"{path}/".startswith(tuple(f"{folder}/" for folder in folders))


def _links_to(path: Path) -> Iterator[str]:
    """The `bin` and `lib` folders at each step of a program's chain of symbolic links."""
    while True:
        yield from (str(path.parent), str(path.parent.with_name("lib")))
        if not path.is_symlink():
            return
        path = Path(os.path.normpath(path.parent / path.readlink()))


def write_seccomp_filter(descriptor: int, rules: Sequence[Rule]) -> None:
    library = _libseccomp()
    context = ctypes.c_void_p(library.seccomp_init(ALLOW))
    try:
        for call, comparison, action in rules:
            number = syscall_number(call) if isinstance(call, str) else call
            if number >= 0:  # else this machine doesn't have it
                condition = (1, ctypes.byref(comparison)) if comparison else (0, None)
                _check(library.seccomp_rule_add_array(context, action, number, *condition))
        _check(library.seccomp_export_bpf(context, descriptor))
    finally:
        library.seccomp_release(context)


def syscall_number(name: str) -> int:
    return int(_libseccomp().seccomp_syscall_resolve_name(name.encode()))


@cache
def _libseccomp() -> Any:
    library = ctypes.CDLL("libseccomp.so.2")
    library.seccomp_init.restype = ctypes.c_void_p
    return library


def _check(result: int) -> None:
    if result < 0:
        raise OSError(-result, "libseccomp refused the filter")
