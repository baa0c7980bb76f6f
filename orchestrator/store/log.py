"""Reads a run's log, also while it grows."""

import time
from collections.abc import Iterator
from contextlib import suppress

from orchestrator.store.run_folder import RunFolder

POLL_S = 0.2


def log_lines(folder: RunFolder, follow: bool) -> Iterator[str]:
    offset, is_last_look = 0, False
    while not is_last_look:
        is_last_look = not follow or folder.status() != "running"
        with suppress(FileNotFoundError), folder.log.open("rb") as file:
            file.seek(offset)
            for line in file:
                if not line.endswith(b"\n") and not is_last_look:
                    break
                offset += len(line)
                yield line.decode(errors="replace").removesuffix("\n")
        time.sleep(0 if is_last_look else POLL_S)
