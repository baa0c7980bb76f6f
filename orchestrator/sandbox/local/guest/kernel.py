"""The system calls that Python's `os` lacks."""

import _signal  # type: ignore[import-not-found]
import _socket
import ctypes
import os
import resource
import struct

# PyDLL keeps the GIL, as a fork must.
_libc = ctypes.PyDLL(None, use_errno=True)
_syscall, _mount, _prctl, _capset = _libc.syscall, _libc.mount, _libc.prctl, _libc.capset
_mount.argtypes = (*[ctypes.c_char_p] * 3, ctypes.c_ulong, ctypes.c_char_p)
_prctl.argtypes = (ctypes.c_int, ctypes.c_ulong)

# Mount, UTS, IPC, user, pid and network.
NEW_NAMESPACES = 0x20000 | 0x4000000 | 0x8000000 | 0x10000000 | 0x20000000 | 0x40000000
NO_SUID, NO_SUID_OR_DEVICES, NO_EXEC, BIND_TREE = 0x2, 0x2 | 0x4, 0x8, 0x1000 | 0x4000
PR_SET_DUMPABLE = 4
DETACH = 2
SET_INTERFACE_FLAGS, INTERFACE_UP = 0x8914, 1
_CLONE_FLAGS = ctypes.c_ulong(NEW_NAMESPACES | _signal.SIGCHLD)
_CAPABILITIES_HEADER, _NO_CAPABILITIES = struct.pack("Ii", 0x20080522, 0), bytes(24)


def fork_into_namespaces(clone_number: int) -> int:
    """Makes the child process 1 of new namespaces. With `unshare` that would take two forks."""
    return checked("new namespaces", _syscall(clone_number, _CLONE_FLAGS, None, None, None, None))


def mount(source: bytes, target: bytes, kind: bytes, flags: int, options: bytes = b"") -> None:
    checked("mount", _mount(source, target, kind, flags, options))


def unmount(target: bytes) -> None:
    checked("umount", _libc.umount2(target, DETACH))


def start_loopback() -> None:
    request = struct.pack("16sh22x", b"lo", INTERFACE_UP)
    handle = _socket.socket(_socket.AF_INET, _socket.SOCK_DGRAM)
    checked("loopback", _libc.ioctl(handle.fileno(), SET_INTERFACE_FLAGS, request))
    handle.close()


def set_inspectable(is_inspectable: bool) -> None:
    """Whether others of the same uid may read this process's memory and descriptors."""
    checked("prctl", _prctl(PR_SET_DUMPABLE, is_inspectable))


def drop_capabilities() -> None:
    checked("capset", _capset(_CAPABILITIES_HEADER, _NO_CAPABILITIES))


def write(path: str, content: bytes) -> None:
    descriptor = os.open(path, os.O_WRONLY)
    os.write(descriptor, content)
    os.close(descriptor)


def receive(channel: _socket.socket) -> tuple[bytes, list[int]]:
    """A message, and the descriptors that came with it."""
    message, extras, _, _ = channel.recvmsg(64, 64)
    return message, memoryview(extras[0][2]).cast("i").tolist() if extras else []


def allowed(name: int, value: int) -> tuple[int, int]:
    """Soft and hard rlimits of that value, or the highest that this process may set."""
    ceiling = resource.getrlimit(name)[1]
    limit = value if ceiling == resource.RLIM_INFINITY else min(value, ceiling)
    return limit, limit


def checked(what: str, result: int) -> int:
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, f"{what}: {os.strerror(number)}")
    return result
