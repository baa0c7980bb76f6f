"""Reads and hashes the files of a task folder, which comes from someone else."""

import hashlib
import os
import stat
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path

from orchestrator.errors import InputError
from orchestrator.store.files import sha256
from orchestrator.text_files import open_text

MAX_TEXT_BYTES = 2**22
LITTER = (".git", "__pycache__", ".pytest_cache", ".DS_Store")
"""What tools leave in a folder. It does not make a task another one."""


class TaskError(Exception):
    """A task cannot be run. The message gives the reason, and does not name the task."""


def read_text(file: Path, task: Path) -> str:
    name = os.path.relpath(file, task)
    if not file.is_file():
        raise TaskError(f"it has no {name}")
    require_inside(file, task)
    if file.stat().st_size > MAX_TEXT_BYTES:
        raise TaskError(f"{name} is larger than {MAX_TEXT_BYTES // 2**20} MiB")
    try:
        with open_text(file) as text:
            return text.read()
    except InputError as error:
        raise TaskError(name + str(error).removeprefix(str(file))) from None


def require_inside(path: Path, task: Path) -> None:
    """A link could otherwise bring any file of this machine into a prompt or a sandbox."""
    if not Path(os.path.realpath(path)).is_relative_to(task):
        raise TaskError(f"{os.path.relpath(path, task)} leads out of the task's folder")


def paths_below(folder: Path, skipped: Iterable[str] = ()) -> Iterator[Path]:
    """Every file, link and folder, with parents first. Links are not followed."""
    pending = [folder]
    while pending:
        for path in sorted(pending.pop().iterdir()):
            if path.name not in skipped:
                yield path
                if not path.is_symlink() and path.is_dir():
                    pending.append(path)


def file_hashes(task: Path) -> dict[str, str]:
    """By path in the task. Modes do not count, since an archive or a copy may lose them."""
    hashes = {}
    for path in paths_below(task, LITTER):
        status, name = path.lstat(), path.relative_to(task).as_posix()
        if stat.S_ISLNK(status.st_mode):
            hashes[name] = f"-> {path.readlink()}"
        elif stat.S_ISREG(status.st_mode):
            hashes[name] = _hash(path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        elif not stat.S_ISDIR(status.st_mode):
            raise TaskError(f"{name} is not a file, a folder or a link")
    return hashes


@lru_cache(maxsize=2**17)
def _hash(file: Path, *_version: int) -> str:
    return sha256(file)


def checksum(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]
