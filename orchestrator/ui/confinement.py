"""Paths through which only the regular files of one folder can be opened, and only for reading.

A path that is derived from another has its class. So the code of the reports is confined too,
whatever links a run folder has, and whatever names its files give.
"""

import errno
import os
import stat
from pathlib import Path, PosixPath
from typing import Any

OUTSIDE = "it leads outside the folder that is served"


def confined(folder: Path) -> Path:
    root = os.path.realpath(folder)

    def open_inside(path: str, flags: int) -> int:
        if flags & (os.O_WRONLY | os.O_RDWR):
            raise PermissionError(errno.EROFS, "the folder is only read", path)
        descriptor = os.open(path, flags | os.O_NONBLOCK | os.O_NOCTTY)  # a pipe would block
        if not is_within(_location(descriptor, path), root):
            fault = OUTSIDE
        elif not stat.S_ISREG(os.fstat(descriptor).st_mode):
            fault = "it is not a regular file"
        else:
            return descriptor
        os.close(descriptor)
        raise PermissionError(errno.EACCES, fault, path)

    class ConfinedPath(PosixPath):
        def open(self, *arguments: Any, **options: Any) -> Any:
            options["opener"] = open_inside
            return open(str(self), *arguments, **options)  # noqa: PTH123

    return ConfinedPath(root)


def is_within(real_path: str, root: str) -> bool:
    return f"{real_path}/".startswith(f"{root.rstrip('/')}/")


def _location(descriptor: int, path: str) -> str:
    """Linux says which file was opened, so a link cannot be swapped in after the check."""
    try:
        return os.readlink(f"/proc/self/fd/{descriptor}")  # noqa: PTH115
    except OSError:
        return os.path.realpath(path)
