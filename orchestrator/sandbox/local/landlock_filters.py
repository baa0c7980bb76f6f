"""The seccomp filters that close what Landlock leaves open."""

import errno
import fcntl
import os
import socket
from collections.abc import Iterator
from functools import cache

from orchestrator.sandbox.local.guest.landlock.calls import NEW_LISTENER
from orchestrator.sandbox.local.guest.landlock.settings import (
    ABI_WITH_MOVES,
    ABI_WITH_SIGNALS,
    ABI_WITH_TRUNCATE,
)
from orchestrator.sandbox.local.isolation import (
    FAIL,
    GREATER,
    NOT_EQUAL,
    SHARED_RULES,
    Comparison,
    Rule,
    syscall_number,
    write_seccomp_filter,
)

ASK_SUPERVISOR = 0x7FC00000
LESS, MASKED = 2, 7
INT_BITS, SOCKET_TYPE_BITS = 0xFFFFFFFF, 0xF
NAMESPACE_FLAGS = (0x20000, 0x2000000, 0x4000000, 0x8000000, 0x10000000, 0x20000000, 0x40000000)
F_SETOWN_EX, RLIMIT_LOCKS = 15, 10
PRIORITY_OF_PROCESS, IO_PRIORITY_OF_PROCESS = 0, 1
# Those of terminals, and FIONREAD, FIONBIO and FIOCLEX. Others can change a file that is only read.
FIRST_IOCTL, LAST_IOCTL = 0x5401, 0x5451
# Everything since Linux 6.5, which has added new ways to change modes and attributes.
NEWER_CALLS = range(451, 576)

REFUSED = """
    socket bind connect shmat shmctl shmdt semop semtimedop semctl msgsnd msgrcv msgctl mq_unlink
    utime utimes futimesat
"""
# Programs have another way when these are missing. Two hide their flags from seccomp.
MISSING = "clone3 openat2 inotify_init inotify_init1 fanotify_init"
# `fallocate` could fill the disk before it is counted.
UNSUPPORTED = """
    fallocate setxattr lsetxattr fsetxattr removexattr lremovexattr fremovexattr getxattr lgetxattr
    fgetxattr listxattr llistxattr flistxattr
"""
BROKERED = "setsid setpgid chmod fchmod fchmodat chown lchown fchown fchownat utimensat"
SIGNALS = "kill tkill tgkill rt_sigqueueinfo rt_tgsigqueueinfo"
SCHEDULING = "sched_setaffinity sched_setscheduler sched_setparam sched_setattr"


@cache
def server_filter(abi: int) -> bytes:
    """What no process of the server may do."""
    return _compiled([*SHARED_RULES, *_refusals(abi)])


@cache
def command_filter(abi: int) -> bytes:
    """The rules that the server or a supervisor could not work under."""
    # With a listener of its own, a command could answer its own calls once the supervisor has died.
    own_listener = Rule("seccomp", _masked(1, NEW_LISTENER, NEW_LISTENER))
    mark = Rule("setrlimit", _masked(0, INT_BITS, RLIMIT_LOCKS))  # by which the reaper finds it
    same_mark = Rule("prlimit64", _masked(1, INT_BITS, RLIMIT_LOCKS))
    asked = (Rule(name, comparison, ASK_SUPERVISOR) for name, comparison in _brokered(abi))
    ioctls = (
        Rule("ioctl", outside, FAIL | errno.ENOTTY)
        for outside in (Comparison(1, LESS, FIRST_IOCTL), Comparison(1, GREATER, LAST_IOCTL))
    )
    return _compiled([own_listener, mark, same_mark, *ioctls, *asked])


def brokered_calls(abi: int) -> dict[int, str]:
    return {number: name for name, _ in _brokered(abi) if (number := syscall_number(name)) >= 0}


def _refusals(abi: int) -> Iterator[Rule]:
    missing = [*MISSING.split(), *["pidfd_send_signal"] * (abi < ABI_WITH_SIGNALS), *NEWER_CALLS]
    yield from (Rule(name) for name in REFUSED.split())
    yield from (Rule(call, None, FAIL | errno.ENOSYS) for call in missing)
    yield from (Rule(name, None, FAIL | errno.ENOTSUP) for name in UNSUPPORTED.split())
    yield from (Rule("clone", _masked(0, flag, flag)) for flag in NAMESPACE_FLAGS)
    yield Rule("socketpair", Comparison(0, NOT_EQUAL, socket.AF_UNIX))
    for kind in (socket.SOCK_DGRAM, socket.SOCK_RAW):  # these can send to any socket's name
        yield Rule("socketpair", _masked(1, SOCKET_TYPE_BITS, kind))
    # The first two choose who gets SIGIO, and a lease delays whoever opens the file next.
    for command in (fcntl.F_SETOWN, F_SETOWN_EX, fcntl.F_SETLEASE):
        yield Rule("fcntl", _masked(1, INT_BITS, command))
    yield Rule("setpriority", Comparison(0, NOT_EQUAL, PRIORITY_OF_PROCESS))
    yield Rule("ioprio_set", Comparison(0, NOT_EQUAL, IO_PRIORITY_OF_PROCESS))
    for name, flags in (("open", 1), ("openat", 2)):
        # Landlock checks nothing in an open that neither reads nor writes, and at first it let an
        # open for reading truncate.
        yield Rule(name, _masked(flags, os.O_ACCMODE, os.O_ACCMODE))
        yield Rule(name, _masked(flags, os.O_ACCMODE | os.O_TRUNC, os.O_RDONLY | os.O_TRUNC))


def _brokered(abi: int) -> Iterator[tuple[str, Comparison | None]]:
    names = [
        *BROKERED.split(),
        *SIGNALS.split() * (abi < ABI_WITH_SIGNALS),
        *["truncate"] * (abi < ABI_WITH_TRUNCATE),
        *["rename", "renameat", "renameat2", "linkat"] * (abi < ABI_WITH_MOVES),
    ]
    # These and the opens below are the calls with which the C library uses /dev/shm.
    names += [name if syscall_number(name) >= 0 else f"{name}at" for name in ("link", "unlink")]
    yield from ((name, None) for name in dict.fromkeys(names))
    for flag in (os.O_EXCL, os.O_NOFOLLOW):
        yield "openat", _masked(2, os.O_ACCMODE | flag, os.O_RDWR | flag)
    yield from ((name, Comparison(0, NOT_EQUAL, 0)) for name in SCHEDULING.split())
    yield from ((name, Comparison(1, NOT_EQUAL, 0)) for name in ("setpriority", "ioprio_set"))


def _masked(argument: int, mask: int, value: int) -> Comparison:
    return Comparison(argument, MASKED, mask, value)


def _compiled(rules: list[Rule]) -> bytes:
    with os.fdopen(os.memfd_create("seccomp"), "rb") as program:
        write_seccomp_filter(program.fileno(), rules)
        program.seek(0)
        return program.read()
