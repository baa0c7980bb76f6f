"""Answers the system calls that are harmless only on a sandbox's own files and processes.

A command could change a path in its memory after it has been checked. So a call that Landlock does
not cover is carried out here, on a descriptor that is known to be in the scratch folder. A call is
left to the kernel only if Landlock covers it, or if all that matters is in its registers.
"""

import errno
import os

from orchestrator.sandbox.local.guest.landlock import calls, family
from orchestrator.sandbox.local.guest.landlock.scratch import Scratch
from orchestrator.sandbox.local.guest.landlock.settings import LandlockSettings

HERE, NO_FOLLOW, EMPTY_PATH = calls.CURRENT_FOLDER, 0x100, 0x1000
MAX_PATH_BYTES, TIMES_BYTES = 4096, 32
SHARED_MEMORY, OWN_PROCESS = b"/dev/shm/", b"/proc/self/"
CREATION_FLAGS = os.O_CREAT | os.O_EXCL | os.O_TRUNC


class Broker:
    def __init__(self, settings: LandlockSettings, scratch: Scratch) -> None:
        self._names, self._processes = settings.brokered, settings.processes
        self._scratch = scratch
        self._opened: list[int] = []
        self._listener = self._call = self._thread = -1

    def answer(self, listener: int) -> None:
        try:
            self._call, self._thread, number, *arguments = calls.receive_call(listener)
            self._listener = listener
            try:
                result = self._perform(self._names[number], arguments)
            except OSError as error:
                result = -(error.errno or errno.EPERM)
            except OverflowError:
                result = -errno.EINVAL
            calls.answer_call(listener, self._call, result)
        except (FileNotFoundError, InterruptedError):  # a signal has interrupted the caller
            return
        finally:
            while self._opened:
                os.close(self._opened.pop())

    def _perform(self, name: str, arguments: list[int]) -> int | None:
        a, b, c, d, e, _ = arguments
        match name:
            case "setsid" | "setpgid":
                return None
            case "kill" if _int(a) <= 0:
                return self._check_group(-_int(a))
            case "setpriority" | "ioprio_set":
                return self._check_process(_int(b))
            case "chown" | "lchown" | "fchown":
                return _keep_owner(b, c)
            case "fchownat":
                return _keep_owner(c, d)
            case "chmod":
                os.chmod(self._own_file(HERE, a), b & 0o7777)
            case "fchmod":
                os.chmod(self._own_file(a, 0), b & 0o7777)
            case "fchmodat":
                os.chmod(self._own_file(a, b), c & 0o7777)
            case "truncate":
                os.truncate(self._own_file(HERE, a), b)
            case "utimensat":
                times = self._read(c, TIMES_BYTES).ljust(TIMES_BYTES, b"\xff") if c else None
                calls.set_times(self._own_file(a, b, d), times)
            case "openat":
                return self._open_shared_memory(b, c, d)
            case "unlink":
                return self._unlink_shared_memory(a)
            case "unlinkat":
                return None if _int(c) else self._unlink_shared_memory(b)
            case "link" | "rename":
                return self._move(name, (HERE, a), (HERE, b))
            case "linkat" | "renameat2" if _int(e):  # with flags
                return None
            case "linkat" | "renameat" | "renameat2":
                return self._move(name, (a, b), (c, d))
            case _:  # a signal, or a change of scheduling
                return self._check_process(_int(a))
        return 0

    def _check_process(self, pid: int) -> int | None:
        if family.is_descendant(pid):
            return None
        return -errno.EPERM if family.status(pid, family.PARENT) else -errno.ESRCH

    def _check_group(self, group: int) -> int | None:
        """A group is all in one session, and a command's sessions hold nothing else."""
        members = family.descendants(self._processes)
        is_own = group != 1 and any(family.status(pid, family.GROUP) == group for pid in members)
        return None if group == 0 or is_own else -errno.ESRCH

    # The C library keeps semaphores and shared memory in /dev/shm, which all of the machine shares.
    # A sandbox's go to its own folder.

    def _open_shared_memory(self, address: int, flags: int, mode: int) -> int | None:
        if not (name := self._shared_memory_name(address)):
            return None
        own_flags = os.O_RDWR | os.O_NOFOLLOW | flags & CREATION_FLAGS
        self._opened.append(os.open(name, own_flags, mode & 0o777, dir_fd=self._scratch.descriptor))
        return calls.give_descriptor(self._listener, self._call, self._opened[-1], flags)

    def _unlink_shared_memory(self, address: int) -> int | None:
        if not (name := self._shared_memory_name(address)):
            return None
        os.unlink(name, dir_fd=self._scratch.descriptor)
        return 0

    def _shared_memory_name(self, address: int) -> bytes:
        try:
            path = self._path(address)
        except OSError:
            return b""
        name = path.removeprefix(SHARED_MEMORY)
        return name if name != path and b"/" not in name else b""

    def _move(self, call: str, *paths: tuple[int, int]) -> int | None:
        """For /dev/shm, and for the first ABI, which forbids a move to another folder."""
        try:
            (source_folder, source), (target_folder, target) = (self._place(*p) for p in paths)
        except OSError:
            return None
        if call.startswith("link"):
            os.link(
                source,
                target,
                src_dir_fd=source_folder,
                dst_dir_fd=target_folder,
                follow_symlinks=False,
            )
        else:
            os.rename(source, target, src_dir_fd=source_folder, dst_dir_fd=target_folder)
        return 0

    def _place(self, start: int, address: int) -> tuple[int, bytes]:
        """A folder of the sandbox's own, and a name in it."""
        if name := self._shared_memory_name(address):
            return self._scratch.descriptor, name
        folder, slash, name = self._path(address).rstrip(b"/").rpartition(b"/")
        return self._open_own(start, folder + slash, os.O_DIRECTORY), name

    def _own_file(self, start: int, address: int, flags: int = 0) -> bytes:
        """A path that goes on naming the file, whatever the command renames."""
        path = self._path(address) if address else b""
        if address and not path and not flags & EMPTY_PATH:
            raise OSError(errno.ENOENT, "an empty path")
        no_follow = os.O_NOFOLLOW if path and flags & NO_FOLLOW else 0
        return b"/proc/self/fd/%d" % self._open_own(start, path, no_follow)

    def _open_own(self, start: int, path: bytes, flags: int) -> int:
        caller = b"/proc/%d/" % self._thread
        if path.startswith(OWN_PROCESS):
            path = caller + path.removeprefix(OWN_PROCESS)
        elif not path.startswith(b"/"):
            folder = caller + (b"cwd" if _int(start) == HERE else b"fd/%d" % _int(start))
            path = folder + b"/" + path if path else folder
        self._opened.append(descriptor := os.open(path, os.O_PATH | flags))
        real = os.readlink(b"/proc/self/fd/%d" % descriptor)
        if not (real + b"/").startswith(self._scratch.path + b"/"):
            raise OSError(errno.EPERM, "outside the sandbox")
        return descriptor

    def _path(self, address: int) -> bytes:
        path, end, _ = self._read(address, MAX_PATH_BYTES).partition(b"\0")
        if not end:
            raise OSError(errno.ENAMETOOLONG, "a path without an end")
        return path

    def _read(self, address: int, size: int) -> bytes:
        self._opened.append(memory := os.open(f"/proc/{self._thread}/mem", os.O_RDONLY))
        return os.pread(memory, size, address)


def _keep_owner(uid: int, gid: int) -> int:
    """A sandbox has one user and one group, so a `chown` that it may make changes nothing."""
    is_same = _int(uid) in (-1, os.getuid()) and _int(gid) in (-1, os.getgid())
    return 0 if is_same else -errno.EPERM


def _int(register: int) -> int:
    """As the kernel reads an `int`: from the lower half."""
    return (register + 2**31) % 2**32 - 2**31
