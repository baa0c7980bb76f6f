"""The folder in which what is built for sandboxes is kept, and the locks of those who build it."""

import asyncio
import hashlib
import os
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path

from orchestrator.errors import InputError
from orchestrator.runtime.concurrency import clean_up
from orchestrator.runtime.reaper import remove_folder
from orchestrator.store.lock import FileLock

POLL_S = 0.1


def cache_folder(name: str) -> Path:
    """rlrun runs programs from it, so another user must not be able to put any there."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    folder = Path(home, "rlrun", name).absolute()
    try:
        for each in (folder.parent, folder):
            each.mkdir(0o755, parents=True, exist_ok=True)
        # The owner of the home is trusted, as when a container's root is given a user's cache.
        trusted = (0, os.geteuid(), Path(home).stat().st_uid)
        is_foreign = any(each.lstat().st_uid not in trusted for each in (folder.parent, folder))
    except OSError as error:
        raise _unwritable(folder, error) from None
    if is_foreign:
        raise InputError(
            f"the cache {folder} belongs to another user, who could have put programs there; set "
            "XDG_CACHE_HOME to a folder of your own"
        )
    return folder


async def cached(
    name: str, key: str, make: Callable[[Path], Awaitable[Path]], suffix: str = ""
) -> Path:
    """Calls `make` with a private folder, unless this key has been made. Its result is then renamed
    into place, so one that was interrupted is never used."""
    stem = hashlib.sha256(os.fsencode(key)).hexdigest()[:24]
    path = cache_folder(name) / f"{stem}{suffix}"
    if path.exists():
        return path
    async with holding_one_of(path.with_suffix(".lock")):
        if path.exists():
            return path
        for abandoned in path.parent.glob(f"{stem}.partial-*"):
            await asyncio.to_thread(remove_folder, abandoned)
        scratch = Path(tempfile.mkdtemp(prefix=f"{stem}.partial-", dir=path.parent))
        try:
            (await make(scratch)).rename(path)
        finally:
            await clean_up(asyncio.to_thread(remove_folder, scratch), "a build's folder")
    return path


@asynccontextmanager
async def holding_one_of(*files: Path) -> AsyncIterator[None]:
    """Holds the first of these locks that no other task or process has, and waits for one."""
    locks = [FileLock(file) for file in files]
    try:
        while not (held := next((lock for lock in locks if lock.try_acquire()), None)):  # noqa: ASYNC110
            await asyncio.sleep(POLL_S)
    except OSError as error:
        raise _unwritable(files[0].parent, error) from None
    try:
        yield
    finally:
        held.release()


def _unwritable(folder: Path, error: OSError) -> InputError:
    return InputError(
        f"the cache {folder} cannot be written ({error.strerror}); set XDG_CACHE_HOME to a "
        "folder that can"
    )
