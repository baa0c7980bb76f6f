"""The files that code under test must leave alone: the tests, and the files of the reward."""

import os
import shutil
import stat
from contextlib import suppress

MAX_REWARD_BYTES = 2**16


def read_regular(path: str, most_bytes: int = -1) -> "bytes | None":
    """None for anything but a readable regular file, since a FIFO would block for ever."""
    with suppress(OSError):
        if stat.S_ISREG(os.lstat(path).st_mode):
            with open(path, "rb") as file:
                return file.read(most_bytes)
    return None


def read_reward(path: str) -> "bytes | None":
    """None also if it is read-only, which would have kept the verifier from writing its own."""
    with suppress(OSError):
        if os.lstat(path).st_mode & stat.S_IWUSR:
            return read_regular(path, MAX_REWARD_BYTES)
    return None


def file_version(path: str) -> object:
    """A test may `chmod` a script. A module could be rewritten, imported and then restored, which
    only its ctime shows."""
    with suppress(OSError):
        return os.stat(path).st_ctime_ns if path.endswith(".py") else read_regular(path)
    return None


class RewardFile:
    """Remembers a file and its folders, so that what was done to them can be undone."""

    def __init__(self, path: str) -> None:
        self.path, self._content = path, read_reward(path)
        self._folders: list[tuple[str, int]] = []
        folder = os.path.dirname(path)
        while folder != os.path.dirname(folder):
            with suppress(OSError):
                self._folders.insert(0, (folder, os.lstat(folder).st_mode))
            folder = os.path.dirname(folder)

    def restore(self, may_change: bool) -> None:
        for folder, mode in self._folders:
            if stat.S_ISDIR(mode):
                if os.path.islink(folder) or not os.path.isdir(folder):
                    _remove(folder)
                    os.mkdir(folder)
                if os.lstat(folder).st_mode != mode:
                    os.chmod(folder, stat.S_IMODE(mode))
        found = read_reward(self.path)
        if found is not None and (may_change or found == self._content):
            return
        _remove(self.path)
        if self._content is not None:
            with open(self.path, "wb") as file:
                file.write(self._content)


def _remove(path: str) -> None:
    if os.path.isdir(path) and not os.path.islink(path):
        shutil.rmtree(path)
    elif os.path.lexists(path):
        os.unlink(path)
