"""What a `local` sandbox may see and do, whichever way it is isolated."""

import ctypes
import errno
import os
import site
import subprocess
import sys
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any, Protocol

import orchestrator
from orchestrator.config.sandbox import SandboxConfig
from orchestrator.sandbox.base import command_environment
from orchestrator.sandbox.local.guest.settings import SCRATCH

# The folders of a prefix that are mounted. A whole prefix could hold the user's project.
PREFIX_FOLDERS = ("bin", "sbin", "lib", "lib32", "lib64", "libexec", "include", "pyvenv.cfg")
EXTRA_PATHS = ("/etc/ld.so.cache", "/etc/alternatives", "/usr/share/zoneinfo", "/usr/share/perl")
# Installed packages that hold the answers to a common benchmark.
ANSWER_KEYS = ("human_eval/data",)
DEVICES = ("null", "zero", "full", "random", "urandom")

ALLOW, REFUSE = 0x7FFF0000, 0x00050000 | errno.EPERM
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


class Comparison(ctypes.Structure):
    _fields_ = (
        ("argument", ctypes.c_uint),
        ("operator", ctypes.c_int),
        ("value", ctypes.c_uint64),
        ("unused", ctypes.c_uint64),
    )


Rule = tuple[str, Comparison | None]
"""A system call that is refused, either always or when the comparison holds."""
SHARED_RULES: tuple[Rule, ...] = (
    *((name, None) for name in REFUSED_SYSCALLS.split()),
    ("prlimit64", Comparison(0, NOT_EQUAL, 0)),  # another process's limits
)


def shared_settings(config: SandboxConfig, control_fd: int) -> dict[str, object]:
    """The fields of the guest's `Settings`."""
    return {
        "control_fd": control_fd,
        "preload": config.preload,
        "memory_bytes": config.memory_mb * 2**20,
        "processes": config.processes,
        "disk_bytes": config.disk_mb * 2**20,
    }


def secrets(hidden: Sequence[Path]) -> list[Path]:
    """What a sandbox must not read, even where it lies in a visible folder."""
    answers = [Path(folder, key) for folder in site.getsitepackages() for key in ANSWER_KEYS]
    # rlrun's own package is hidden too, since it holds the generators of its built-in tasks.
    return [path.resolve() for path in (*hidden, *answers, Path(orchestrator.__file__).parent)]


def visible_paths() -> list[Path]:
    prefixes = ("/usr", "/usr/local", "/", sys.base_prefix, sys.prefix)
    folders = [Path(prefix, part) for prefix in prefixes for part in PREFIX_FOLDERS]
    folders += map(Path, (*EXTRA_PATHS, *site.getsitepackages(), *_links_to(sys.executable)))
    paths: list[Path] = []
    for path in folders:
        if path.exists() and not any(path.is_relative_to(outer) for outer in paths):
            paths.append(path)
    return paths


def server_environment() -> dict[str, str]:
    return command_environment(SCRATCH) | {
        "PATH": f"{Path(sys.executable).parent}:/usr/local/bin:/usr/bin:/bin",
        "LD_BIND_NOW": "1",  # or each sandbox would look the same C functions up again
        "LANG": "C.UTF-8",
    }


def _links_to(program: str) -> Iterator[str]:
    """The `bin` and `lib` folders at each step of a program's chain of symbolic links."""
    path = Path(program)
    while True:
        yield from (str(path.parent), str(path.parent.with_name("lib")))
        if not path.is_symlink():
            return
        path = Path(os.path.normpath(path.parent / path.readlink()))


def write_seccomp_filter(descriptor: int, rules: Sequence[Rule]) -> None:
    library = _libseccomp()
    context = ctypes.c_void_p(library.seccomp_init(ALLOW))
    try:
        for name, comparison in rules:
            if (number := syscall_number(name)) >= 0:  # else this machine doesn't have it
                condition = (1, ctypes.byref(comparison)) if comparison else (0, None)
                _check(library.seccomp_rule_add_array(context, REFUSE, number, *condition))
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
