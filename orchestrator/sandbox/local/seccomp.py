"""A filter, made with libseccomp, for the system calls that code under test has no use for."""

import ctypes
import errno
import socket
from functools import cache
from typing import Any

ALLOW, REFUSE = 0x7FFF0000, 0x00050000 | errno.EPERM
NOT_EQUAL, EQUAL, GREATER = 1, 4, 6

# These reach into other processes, hold memory that no limit sees, or have a record of holes.
# The server needs `mount` and `clone`; a sandbox lacks the capabilities that make those matter.
REFUSED = """
    ptrace process_vm_readv process_vm_writev pidfd_getfd kcmp memfd_create memfd_secret shmget
    msgget semget mq_open add_key request_key keyctl bpf perf_event_open userfaultfd syslog
    io_uring_setup io_uring_enter io_uring_register setns unshare fsopen open_by_handle_at
"""
# A network namespace does not hold in the others, such as a virtual machine's sockets.
FAMILIES = (socket.AF_UNIX, socket.AF_INET, socket.AF_INET6)


class _Comparison(ctypes.Structure):
    _fields_ = (
        ("argument", ctypes.c_uint),
        ("operator", ctypes.c_int),
        ("value", ctypes.c_uint64),
        ("unused", ctypes.c_uint64),
    )


def write_filter(descriptor: int) -> None:
    library = _library()
    context = ctypes.c_void_p(library.seccomp_init(ALLOW))
    others = (family for family in range(max(FAMILIES)) if family not in FAMILIES)
    rules: list[tuple[str, _Comparison | None]] = [
        *((name, None) for name in REFUSED.split()),
        *(("socket", _Comparison(0, EQUAL, family)) for family in others),
        ("socket", _Comparison(0, GREATER, max(FAMILIES))),
        ("prlimit64", _Comparison(0, NOT_EQUAL, 0)),  # another process's limits
    ]
    try:
        for name, comparison in rules:
            if (number := call_number(name)) >= 0:  # else this machine doesn't have it
                condition = (1, ctypes.byref(comparison)) if comparison else (0, None)
                _check(library.seccomp_rule_add_array(context, REFUSE, number, *condition))
        _check(library.seccomp_export_bpf(context, descriptor))
    finally:
        library.seccomp_release(context)


def call_number(name: str) -> int:
    return int(_library().seccomp_syscall_resolve_name(name.encode()))


@cache
def _library() -> Any:
    library = ctypes.CDLL("libseccomp.so.2")
    library.seccomp_init.restype = ctypes.c_void_p
    return library


def _check(result: int) -> None:
    if result < 0:
        raise OSError(-result, "libseccomp refused the filter")
