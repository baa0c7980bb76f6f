"""How a container's first process protects itself, and gives up what its commands must not have.

This file is sent into containers as source, with `init.py`.
"""

import ctypes
import errno
import os
import struct
from contextlib import suppress

PR_SET_DUMPABLE, PR_GET_SECCOMP, PR_CAPBSET_DROP, PR_SET_NO_NEW_PRIVS = 4, 21, 24, 38
MS_RDONLY, MS_NOSUID, MS_NODEV, MS_NOEXEC, MS_REMOUNT, MS_BIND = 1, 2, 4, 8, 32, 4096
MS_REC, MS_PRIVATE, MNT_DETACH = 2**14, 2**18, 2
PR_SET_SECCOMP, SECCOMP_MODE_FILTER, SECCOMP_RET_ERRNO, SECCOMP_RET_ALLOW = (
    22,
    2,
    0x50000,
    0x7FFF0000,
)
CLONE3 = 435  # on every architecture
CAPABILITY_VERSION = 0x20080522
CAPABILITY_NUMBERS = {
    "CHOWN": 0, "DAC_OVERRIDE": 1, "FOWNER": 3, "FSETID": 4, "KILL": 5, "SETGID": 6, "SETUID": 7,
}  # fmt: skip
NOBODY_ID = 65534
HOSTNAME = "sandbox"
STAGE = "/.rlrun-root"


def read_text(path: str) -> str:
    with open(path, "rb") as file:
        return os.fsdecode(file.read())


def libc_call(name: str, *arguments: object) -> int:
    result: int = getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments)
    if result < 0:
        raise OSError(f"{name}{arguments} was refused: {os.strerror(ctypes.get_errno())}")
    return result


def hide_memory() -> None:
    """Keeps commands out of this process's memory and descriptors, even those with its uid."""
    libc_call("prctl", PR_SET_DUMPABLE, 0, 0, 0, 0)


class User:
    """A Dockerfile's `USER`: a name or a number, and perhaps a colon and a group."""

    def __init__(self, text: str) -> None:
        user, _, group = text.partition(":")
        groups = account_rows("/etc/group")
        name, self.uid, self.gid, self.home = None, 0, 0, "/root"
        if row := account_row(account_rows("/etc/passwd"), user or "0"):
            name, self.uid, self.gid = row[0], int(row[2]), int(row[3])
            self.home = "".join(row[5:6]) or "/"
        elif user not in ("", "0", "root"):
            self.uid, self.home = account_number(user, "user"), "/"
        if group:
            row = account_row(groups, group)
            self.gid = int(row[2]) if row else account_number(group, "group")
        self.groups = [int(row[2]) for row in groups if name in row[3].split(",") and not group]


def account_rows(path: str) -> list[list[str]]:
    with suppress(OSError):
        rows = (line.split(":") for line in read_text(path).splitlines())
        return [row for row in rows if len(row) > 3 and row[2].isdigit()]
    return []


def account_row(rows: list[list[str]], name: str) -> list[str] | None:
    return next((row for row in rows if name in (row[0], row[2])), None)


def account_number(name: str, kind: str) -> int:
    if not name.isdigit():
        raise ValueError(f"the image's USER names the {kind} `{name}`, which it does not have")
    return int(name)


def become(user: User, streams: range) -> None:
    if (user.uid, user.gid) == (os.getuid(), os.getgid()):
        return
    for descriptor in streams:
        os.fchown(descriptor, user.uid, user.gid)  # or it could not open /dev/stdout
    os.setgroups(user.groups)
    os.setgid(user.gid)
    os.setuid(user.uid)
    hide_memory()


def finish_isolation(
    is_writable: bool,
    size_mb: int,
    scratch: list[str],
    writable: list[str],
    capabilities: list[str],
) -> None:
    """Does what podman and Docker do themselves, and Apptainer does not.

    Afterwards only the new `scratch` folders, the `writable` mounts and a writable root can be
    written.
    """
    if not libc_call("prctl", PR_GET_SECCOMP, 0, 0, 0, 0):
        raise OSError("this Apptainer was built without seccomp")
    with suppress(OSError), open("/etc/hosts", "a") as hosts:  # read-only if it is the host's
        hosts.write(f"\n127.0.0.1 localhost {HOSTNAME}\n")
    if is_writable:
        enter_limited_root(size_mb)
    for folder in scratch:
        mount_scratch(folder, size_mb)
    # Even with no capabilities, uid 0 can change the kernel's settings and the host's devices.
    for name in os.listdir("/proc"):
        path = f"/proc/{name}"
        if not name.isdigit() and not os.path.islink(path):
            is_secret = name in ("kcore", "keys", "timer_list", "sched_debug")
            source = b"/dev/null" if is_secret else path.encode()
            libc_call("mount", source, path.encode(), None, MS_BIND, None)
    kept = {
        *map(os.path.realpath, (*scratch, *writable)),
        "/proc",
        "/dev/pts",
        *["/"] * is_writable,
    }
    for path in mount_points() - kept:
        with suppress(FileNotFoundError):  # a scratch folder covers it
            flags = os.statvfs(path).f_flag & (MS_NOSUID | MS_NODEV | MS_NOEXEC)
            flags |= MS_REMOUNT | MS_BIND | MS_RDONLY
            libc_call("mount", None, os.fsencode(path), None, flags, None)
    keep_only({CAPABILITY_NUMBERS[name] for name in capabilities})
    hide_clone3()


def mount_scratch(folder: str, size_mb: int) -> None:
    os.makedirs(folder, exist_ok=True)
    options = f"mode=1777,size={size_mb}m".encode()
    libc_call("mount", b"tmpfs", os.fsencode(folder), b"tmpfs", MS_NOSUID | MS_NODEV, options)


def enter_limited_root(size_mb: int) -> None:
    """Apptainer's own writable root could fill half of the machine's memory."""
    points = mount_points() - {"/"}
    libc_call("mount", None, b"/", None, MS_PRIVATE | MS_REC, None)  # Apptainer made it unbindable
    mount_scratch(STAGE, size_mb)
    upper, work, root = (f"{STAGE}/{name}" for name in ("upper", "work", "root"))
    for folder in (upper, work, root):
        os.mkdir(folder)
    options = f"lowerdir=/,upperdir={upper},workdir={work}" + ",userxattr" * is_only_user()
    libc_call("mount", b"overlay", root.encode(), b"overlay", MS_NODEV, options.encode())
    os.chdir(root)
    for path in points:
        if not any(path.startswith(f"{other}/") for other in points):
            source, target = os.fsencode(path), os.fsencode(f".{path}")
            libc_call("mount", source, target, None, MS_BIND | MS_REC, None)
    libc_call("pivot_root", b".", b".")
    libc_call("umount2", b".", MNT_DETACH)
    os.chdir("/")
    os.rmdir(STAGE)


def is_only_user() -> bool:
    return read_text("/proc/self/uid_map").split()[2:] == ["1"]


def mount_points() -> set[str]:
    """The kernel writes a blank or a backslash in a path as a backslash and three octal digits."""
    points = set()
    for line in read_text("/proc/self/mounts").split("\n")[:-1]:
        first, *escaped = line.split(" ")[1].split("\\")
        points.add(first + "".join(chr(int(part[:3], 8)) + part[3:] for part in escaped))
    return points


def keep_only(capabilities: set[int]) -> None:
    """With none to keep, it also stops being root, if there is another user to be."""
    for number in range(int(read_text("/proc/sys/kernel/cap_last_cap")) + 1):
        if number not in capabilities:
            libc_call("prctl", PR_CAPBSET_DROP, number, 0, 0, 0)
    if not capabilities and not is_only_user():
        os.setgroups([])
        os.setgid(NOBODY_ID)
        os.setuid(NOBODY_ID)
    mask = sum(1 << number for number in capabilities)
    header = (ctypes.c_uint32 * 2)(CAPABILITY_VERSION, 0)
    libc_call("capset", header, (ctypes.c_uint32 * 6)(mask, mask, 0, 0, 0, 0))
    libc_call("prctl", PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)


def hide_clone3() -> None:
    """No filter can read its flags. Told that there is no such call, a C library uses `clone`, but
    Apptainer's own filter cannot give that error."""
    load_number, skip_unless_equal, answer = 0x20, 0x15, 0x06
    steps = (
        (load_number, 0, 0, 0),
        (skip_unless_equal, 0, 1, CLONE3),
        (answer, 0, 0, SECCOMP_RET_ERRNO | errno.ENOSYS),
        (answer, 0, 0, SECCOMP_RET_ALLOW),
    )
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    libc_call("prctl", PR_SET_SECCOMP, SECCOMP_MODE_FILTER, program, 0, 0)
