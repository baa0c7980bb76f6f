"""What a `local` sandbox may see and do: its read-only mounts and its seccomp filter."""

import ctypes
import errno
import os
import site
import socket
import sys
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import orchestrator
from orchestrator.sandbox.base import command_environment
from orchestrator.sandbox.local import guest
from orchestrator.sandbox.local.guest.settings import SCRATCH

GUEST_ROOT = "/opt/rlrun"
# The folders of a prefix that are mounted. A whole prefix could hold the user's project.
PREFIX_FOLDERS = ("bin", "sbin", "lib", "lib32", "lib64", "libexec", "include", "pyvenv.cfg")
EXTRA_PATHS = ("/etc/ld.so.cache", "/etc/alternatives", "/usr/share/zoneinfo", "/usr/share/perl")
# Installed packages that hold the answers to a common benchmark.
ANSWER_KEYS = ("human_eval/data",)
DEVICES = ("null", "zero", "full", "random", "urandom")
LINKS = {
    "/dev/fd": "/proc/self/fd",
    "/dev/stdin": "/proc/self/fd/0",
    "/dev/stdout": "/proc/self/fd/1",
    "/dev/stderr": "/proc/self/fd/2",
    "/dev/shm": "/tmp",
}

ALLOW, REFUSE = 0x7FFF0000, 0x00050000 | errno.EPERM
NOT_EQUAL, EQUAL, GREATER = 1, 4, 6

# These reach into other processes, hold memory that no limit sees, or often have exploits.
# The server needs `mount` and `clone`; a sandbox lacks the capabilities that make those matter.
REFUSED_SYSCALLS = """
    ptrace process_vm_readv process_vm_writev pidfd_getfd kcmp memfd_create memfd_secret shmget
    msgget semget mq_open add_key request_key keyctl bpf perf_event_open userfaultfd syslog
    io_uring_setup io_uring_enter io_uring_register setns unshare fsopen open_by_handle_at
"""
# A network namespace does not isolate other families, such as a virtual machine's vsock.
SOCKET_FAMILIES = (socket.AF_UNIX, socket.AF_INET, socket.AF_INET6)


def mount_options(hidden: Sequence[Path]) -> Iterator[str]:
    """Bubblewrap's options for a read-only view of the system and this Python, without `hidden`."""
    yield from ("--dir", "/tmp", "--dir", "/dev", "--proc", "/proc")
    paths = visible_paths()
    for path in paths:
        if path.parent == Path("/") and path.is_symlink():
            yield from ("--symlink", str(path.readlink()), str(path))
        else:
            # Parent folders that bubblewrap makes by itself are closed to other users.
            yield from ("--dir", str(path.parent))
            yield from ("--ro-bind", str(path), str(path))
    answers = [Path(folder, key) for folder in site.getsitepackages() for key in ANSWER_KEYS]
    # rlrun's own package is hidden too, since it holds the generators of its built-in tasks.
    for secret in map(Path.resolve, (*hidden, *answers, Path(orchestrator.__file__).parent)):
        for path in paths:
            if secret.is_relative_to(path.resolve()) and secret != path.resolve():
                place = str(path / secret.relative_to(path.resolve()))
                if secret.is_dir():
                    yield from ("--tmpfs", place, "--remount-ro", place)
                elif secret.exists():
                    yield from ("--ro-bind", "/dev/null", place)
                break
    inside = f"{GUEST_ROOT}/{guest.__name__.replace('.', '/')}"
    yield from ("--ro-bind", str(Path(guest.__file__).parent), inside)
    for device in DEVICES:
        yield from ("--dev-bind", f"/dev/{device}", f"/dev/{device}")
    for link, target in LINKS.items():
        yield from ("--symlink", target, link)
    yield from ("--remount-ro", "/")


def visible_paths() -> list[Path]:
    prefixes = ("/usr", "/usr/local", "/", sys.base_prefix, sys.prefix)
    folders = [Path(prefix, part) for prefix in prefixes for part in PREFIX_FOLDERS]
    folders += map(Path, (*EXTRA_PATHS, *site.getsitepackages(), *_links_to(sys.executable)))
    paths: list[Path] = []
    for path in folders:
        if path.exists() and not any(path.is_relative_to(outer) for outer in paths):
            paths.append(path)
    return paths


def under_tmp() -> list[str]:
    """The visible folders in the host's /tmp, which a sandbox's own /tmp would cover."""
    return sorted({path.parts[2] for path in visible_paths() if path.is_relative_to("/tmp")})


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


def write_seccomp_filter(descriptor: int) -> None:
    library = _libseccomp()
    context = ctypes.c_void_p(library.seccomp_init(ALLOW))
    others = (family for family in range(max(SOCKET_FAMILIES)) if family not in SOCKET_FAMILIES)
    rules: list[tuple[str, _Comparison | None]] = [
        *((name, None) for name in REFUSED_SYSCALLS.split()),
        *(("socket", _Comparison(0, EQUAL, family)) for family in others),
        ("socket", _Comparison(0, GREATER, max(SOCKET_FAMILIES))),
        ("prlimit64", _Comparison(0, NOT_EQUAL, 0)),  # another process's limits
    ]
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


class _Comparison(ctypes.Structure):
    _fields_ = (
        ("argument", ctypes.c_uint),
        ("operator", ctypes.c_int),
        ("value", ctypes.c_uint64),
        ("unused", ctypes.c_uint64),
    )


@cache
def _libseccomp() -> Any:
    library = ctypes.CDLL("libseccomp.so.2")
    library.seccomp_init.restype = ctypes.c_void_p
    return library


def _check(result: int) -> None:
    if result < 0:
        raise OSError(-result, "libseccomp refused the filter")
