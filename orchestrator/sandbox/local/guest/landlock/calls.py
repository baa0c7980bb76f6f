"""The system calls of Landlock, seccomp and capabilities."""

import ctypes
import os
import struct

from orchestrator.sandbox.local.guest.kernel import checked

_libc = ctypes.PyDLL(None, use_errno=True)

# These are the same on every architecture.
CREATE_RULESET, ADD_RULE, RESTRICT_SELF = 444, 445, 446
ASK_VERSION = PATH_BENEATH = SET_FILTER = 1
SCOPE_SIGNALS = 2
NEW_LISTENER, WAIT_KILLABLY = 8, 32
RECEIVE, SEND, ADD_DESCRIPTOR = 0xC0502100, 0xC0182101, 0x40182103
NOTIFICATION = struct.Struct("Q I 4x i 12x 6Q")
PROCEED = 1
SET_DEATH_SIGNAL, SET_SECURE_BITS, SET_SUBREAPER, SET_NO_NEW_PRIVILEGES = 1, 28, 36, 38
AMBIENT, RAISE, KEEP_CAPABILITIES = 47, 2, 4
DAC_OVERRIDE = 1
CURRENT_FOLDER = -100


def abi_version() -> int:
    return _call("Landlock", "syscall", CREATE_RULESET, None, 0, ASK_VERSION)


def create_ruleset(rights: int, scopes: int = 0) -> int:
    """A ruleset that denies these rights wherever no rule allows them."""
    attributes = struct.pack("QQQ", rights, 0, scopes)
    return _call("Landlock", "syscall", CREATE_RULESET, attributes, len(attributes), 0)


def allow(ruleset: int, beneath: int, rights: int) -> None:
    rule = struct.pack("=Qi", rights, beneath)
    _call("Landlock", "syscall", ADD_RULE, ruleset, PATH_BENEATH, rule, 0)


def restrict(ruleset: int) -> None:
    _call("Landlock", "syscall", RESTRICT_SELF, ruleset, 0)


def install_filter(seccomp_number: int, program: bytes, flags: int = 0) -> int:
    """Returns the listener, if the flags ask for one."""
    address = ctypes.cast(ctypes.c_char_p(program), ctypes.c_void_p).value
    header = struct.pack("HP", len(program) // 8, address)
    return _call("seccomp", "syscall", seccomp_number, SET_FILTER, flags, header)


def receive_call(listener: int) -> tuple[int, ...]:
    """The id, thread, number and arguments of a call that waits."""
    buffer = ctypes.create_string_buffer(NOTIFICATION.size)
    _call("seccomp", "ioctl", listener, RECEIVE, buffer)
    return NOTIFICATION.unpack(buffer.raw)


def answer_call(listener: int, call: int, result: int | None) -> None:
    """`result` is the call's own, or minus an errno, or None to let the kernel carry it out."""
    value, error = max(result or 0, 0), min(result or 0, 0)
    answer = struct.pack("QqiI", call, value, error, PROCEED * (result is None))
    _call("seccomp", "ioctl", listener, SEND, answer)


def give_descriptor(listener: int, call: int, descriptor: int, flags: int) -> int:
    """Returns its number in the caller."""
    request = struct.pack("QIIII", call, 0, descriptor, 0, flags & os.O_CLOEXEC)
    return _call("seccomp", "ioctl", listener, ADD_DESCRIPTOR, request)


def set_times(path: bytes, times: bytes | None) -> None:
    """Unlike `os.utime`, it can leave one of the two times as it is."""
    _call("utimensat", "utimensat", CURRENT_FOLDER, path, times, 0)


def prctl(option: int, first: int, second: int = 0) -> None:
    _call("prctl", "prctl", option, first, second, 0, 0)


def keep_only(capability: int) -> None:
    sets = struct.pack("III12x", *[1 << capability] * 3)
    _call("capset", "capset", struct.pack("Ii", 0x20080522, 0), sets)


def _call(what: str, function: str, *arguments: object) -> int:
    words = [ctypes.c_long(each) if isinstance(each, int) else each for each in arguments]
    return checked(what, getattr(_libc, function)(*words))
