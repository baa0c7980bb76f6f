"""Makes sure that nothing derived from a user's file is more readable than that file."""

import logging
import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from orchestrator.store import files

log = logging.getLogger(__name__)

SHARED = stat.S_IRGRP | stat.S_IROTH


def allowed_readers(file: Path, beside: Path) -> int:
    """The read bits for group and others that a copy of `file` may have, if the copy has the
    location and the group of `beside`. A parent folder that keeps them out counts, unless it
    contains both."""
    try:
        file, beside = file.resolve(), beside.resolve()
        group = beside.stat().st_gid if beside.exists() else os.getegid()
        allowed = _admitted(file, stat.S_IROTH, group)
        for folder in (each for each in file.parents if each not in beside.parents):
            allowed &= SHARED if folder == beside else _admitted(folder, stat.S_IXOTH, group)
    except OSError:  # there is nothing to copy
        return SHARED
    return allowed


def _admitted(path: Path, permission: int, group: int) -> int:
    status = path.stat()
    to_others, to_its_group = status.st_mode & permission, status.st_mode & permission << 3
    if to_others:
        return SHARED if to_its_group else stat.S_IROTH
    is_same_group = status.st_gid == group and not _has_access_list(path)
    return stat.S_IRGRP if to_its_group and is_same_group else 0


def _has_access_list(path: Path) -> bool:
    """With an ACL, the group bits are only an upper bound for the users on the list."""
    with suppress(OSError, AttributeError):  # only Linux has `listxattr`
        return "system.posix_acl_access" in os.listxattr(path)
    return False


def restrict_access(path: Path, sources: Iterable[Path]) -> None:
    """Removes all access to a file or folder from those who cannot read one of its `sources`."""
    before = mode = stat.S_IMODE(path.stat().st_mode)
    for allowed in (allowed_readers(source, path) for source in sources):
        mode &= ~(0 if allowed & stat.S_IRGRP else stat.S_IRWXG)
        mode &= ~(0 if allowed & stat.S_IROTH else stat.S_IRWXO)
    if mode != before:
        with suppress(OSError):  # some file systems have no permissions
            path.chmod(mode)


@contextmanager
def restricted_copy(path: Path, sources: Iterable[Path], is_shared: bool = False) -> Iterator[Path]:
    """Like `files.atomically`, for a file that is no more readable than its `sources`."""
    with files.atomically(path, is_shared) as draft:
        draft.touch()
        restrict_access(draft, sources)
        yield draft


def write_restricted(
    path: Path, text: str, sources: Iterable[Path], is_shared: bool = False
) -> None:
    with restricted_copy(path, sources, is_shared) as draft:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace")


def restrict_folder(folder: Path, sources: Iterable[Path], own_names: Iterable[str]) -> None:
    """Restricts a folder whose rollouts and reports quote the `sources`. If it also holds the
    user's other files, only its `rollouts/` is restricted."""
    mode = folder.stat().st_mode
    if not (
        private := [each for each in sources if mode & SHARED & ~allowed_readers(each, folder)]
    ):
        return
    if {name for name in os.listdir(folder) if name[0] != "."} <= {*own_names}:  # noqa: PTH208
        restrict_access(folder, private)
        log.info("%s is closed to those who cannot read %s", folder, private[0])
        return
    (rollouts := folder / "rollouts").mkdir(exist_ok=True)
    restrict_access(rollouts, private)
    log.warning(
        "others cannot read %s, but they can read the reports in %s, which quote it. That folder "
        "holds other files, so close it yourself with `chmod go=`",
        private[0],
        folder,
    )
