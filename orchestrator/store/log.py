"""Reads a run's log, also while it grows."""

import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from orchestrator.store.run_folder import RunFolder

POLL_S = 0.2


class LogReader:
    def __init__(self, log: Path, from_its_end: bool = False) -> None:
        self._log = log
        self._offset = log.stat().st_size if from_its_end and log.exists() else 0

    def new_lines(self, is_last_look: bool = False) -> Iterator[str]:
        with suppress(FileNotFoundError), self._log.open("rb") as file:
            file.seek(self._offset)
            for line in file:
                if not line.endswith(b"\n") and not is_last_look:
                    break
                self._offset += len(line)
                yield line.decode(errors="replace").removesuffix("\n")


def log_lines(folder: RunFolder, follow: bool) -> Iterator[str]:
    reader, is_last_look = LogReader(folder.log), False
    while not is_last_look:
        # A run that has ended holds its lock until its reports are written.
        is_last_look = not follow or not (
            folder.status() in ("queued", "running") or folder.lock.owner()
        )
        yield from reader.new_lines(is_last_look)
        time.sleep(0 if is_last_look else POLL_S)
