"""The folder in which what is built for sandboxes is kept, and the locks of those who build it."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from orchestrator.errors import InputError
from orchestrator.store.lock import FileLock

POLL_S = 0.1


def cache_folder(name: str) -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    folder = Path(home, "rlrun", name).absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise _unwritable(folder, error) from None
    return folder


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
