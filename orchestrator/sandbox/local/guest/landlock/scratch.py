"""A sandbox's folder on the host's disk, whose size only counting can limit."""

import os
import stat
import sys
import time

from orchestrator.sandbox.local.guest.settings import Settings

BLOCK_BYTES, MIN_FILES, MAX_DEPTH = 4096, 10_000, 100
UNCOUNTABLE = (sys.maxsize, sys.maxsize)
PAUSE_FACTOR = 5
"""Between two counts it waits this many times as long as the last one took."""


class Scratch:
    def __init__(self, path: str, settings: Settings) -> None:
        os.mkdir(path, 0o700)
        self.path, self.descriptor = os.fsencode(path), os.open(path, os.O_PATH)
        self._limits = settings.disk_bytes, max(MIN_FILES, settings.disk_bytes // BLOCK_BYTES)
        self._at_start = (0, 0)
        self._count_at = 0.0

    @property
    def is_full(self) -> bool:
        """Whether the last command left more bytes than the limit."""
        return self._at_start[0] > self._limits[0]

    def is_overfilled_by(self, pids: list[str]) -> bool:
        """Called while a command runs."""
        if time.monotonic() < self._count_at:
            return False
        started = time.process_time()
        usage = self._usage(pids)
        self._count_at = time.monotonic() + PAUSE_FACTOR * (time.process_time() - started)
        return self._has_grown_too_far(usage)

    def was_overfilled(self) -> bool:
        """Called when a command has ended."""
        usage = self._usage([])
        has_grown = self._has_grown_too_far(usage)
        self._at_start = (self._limits[0] + 1, 0) if usage == UNCOUNTABLE else usage
        return has_grown

    def _has_grown_too_far(self, usage: tuple[int, int]) -> bool:
        """A command that starts beyond a limit may still run, so that it can delete files."""
        allowed = map(max, self._limits, self._at_start)
        return any(map(int.__gt__, usage, allowed))

    def _usage(self, pids: list[str]) -> tuple[int, int]:
        """Bytes and files, with those that are deleted but still open."""
        found: list[os.stat_result] = []
        try:
            _walk(self.descriptor, found, MAX_DEPTH)
        except RecursionError:
            return UNCOUNTABLE
        found += [each for pid in pids for each in _deleted_files(pid, self.path + b"/")]
        # Some file systems count blocks that they have only set aside.
        sizes = {
            each.st_ino: min(512 * each.st_blocks, each.st_size)
            for each in found
            if stat.S_ISREG(each.st_mode)
        }
        return sum(sizes.values()), len(found)


def _walk(folder: int, found: list[os.stat_result], depth_left: int) -> None:
    """Follows no link, even if a command swaps one in, and enters folders that it has closed."""
    if not depth_left:
        raise RecursionError
    path, mode = f"/proc/self/fd/{folder}", os.fstat(folder).st_mode
    if is_closed := mode & 0o500 != 0o500:
        os.chmod(path, mode | 0o500)
    try:
        for name in os.listdir(path):
            try:
                found.append(os.lstat(name, dir_fd=folder))
                if stat.S_ISDIR(found[-1].st_mode):
                    inner = os.open(name, os.O_PATH | os.O_NOFOLLOW | os.O_DIRECTORY, dir_fd=folder)
                    try:
                        _walk(inner, found, depth_left - 1)
                    finally:
                        os.close(inner)
            except OSError:  # the command has just changed it
                continue
    finally:
        if is_closed:
            os.chmod(path, mode)


def _deleted_files(pid: str, beneath: bytes) -> list[os.stat_result]:
    """It goes by names, since in a container's overlay a file's device is not its folder's."""
    found, folder = [], f"/proc/{pid}/fd".encode()
    try:
        numbers = os.listdir(folder)
    except OSError:  # it has ended, or cannot be inspected
        return []
    for number in numbers:
        try:
            name = os.readlink(link := folder + b"/" + number)
            if name.startswith(beneath) and name.endswith(b" (deleted)"):
                found.append(os.stat(link))
        except OSError:  # it has just been closed
            continue
    return found


def remove(folder: str) -> None:
    """Call this only when no process of the sandbox is left, since it goes by names."""
    try:
        _remove(folder, MAX_DEPTH)
    except (OSError, RecursionError):
        if os.path.exists(folder):
            script = 'chmod -R u+rwx "$0"; rm -rf "$0"'
            words, variables = ["sh", "-c", script, folder], {"PATH": os.defpath}
            os.waitpid(os.posix_spawn("/bin/sh", words, variables, setsigmask=()), 0)


def _remove(folder: str, depth_left: int) -> None:
    if not depth_left:
        raise RecursionError
    for entry in list(os.scandir(folder)):
        if entry.is_dir(follow_symlinks=False):
            os.chmod(entry.path, 0o700)
            _remove(entry.path, depth_left - 1)
        else:
            os.unlink(entry.path)
    os.rmdir(folder)
