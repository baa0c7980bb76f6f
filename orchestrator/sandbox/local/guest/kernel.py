"""The system calls that Python's `os` lacks."""

import ctypes
import os
import signal

# PyDLL keeps the GIL, as a fork must.
_libc = ctypes.PyDLL(None, use_errno=True)
_syscall, _mount, _prctl, _capset = _libc.syscall, _libc.mount, _libc.prctl, _libc.capset
_CapabilityHeader, _CapabilitySets = ctypes.c_uint32 * 2, ctypes.c_uint32 * 6

# Mount, UTS, IPC, user, pid and network.
NEW_NAMESPACES = 0x20000 | 0x4000000 | 0x8000000 | 0x10000000 | 0x20000000 | 0x40000000
NO_SUID_OR_DEVICES, NO_EXEC, BIND_TREE = 0x2 | 0x4, 0x8, 0x1000 | 0x4000
PR_SET_DUMPABLE = 4
CAPABILITIES_VERSION = 0x20080522


def fork_into_namespaces(clone_number: int) -> int:
    """The child is the first process of its namespaces, which `unshare` takes two forks for."""
    arguments = (clone_number, NEW_NAMESPACES | signal.SIGCHLD, 0, 0, 0, 0)
    return _checked("new namespaces", _syscall(*map(ctypes.c_long, arguments)))


def mount(source: str, target: str, kind: str, flags: int, options: str = "") -> None:
    names = map(os.fsencode, (source, target, kind))
    _checked(f"mounting {target}", _mount(*names, ctypes.c_ulong(flags), options.encode()))


def set_inspectable(is_inspectable: bool) -> None:
    """Whether others of the same uid may read this process's memory and descriptors."""
    _checked("prctl", _prctl(PR_SET_DUMPABLE, ctypes.c_ulong(is_inspectable), 0, 0, 0))


def drop_capabilities() -> None:
    _checked("capset", _capset(_CapabilityHeader(CAPABILITIES_VERSION, 0), _CapabilitySets()))


def write(path: str, text: str) -> None:
    descriptor = os.open(path, os.O_WRONLY)
    try:
        os.write(descriptor, text.encode())
    finally:
        os.close(descriptor)


def _checked(what: str, result: int) -> int:
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, f"{what}: {os.strerror(number)}")
    return result
