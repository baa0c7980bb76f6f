"""Writes a run's log, and reads it, also while it grows."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from orchestrator.store.run_folder import RunFolder
from orchestrator.wording import printable

POLL_S = 0.2


class _LogFile(logging.FileHandler):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))

    def handleError(self, record: logging.LogRecord) -> None:  # noqa: N802
        """Stays silent. A full disk is reported once, by the write that the run cannot do
        without."""


@contextmanager
def logging_to(path: Path) -> Iterator[None]:
    path.parent.mkdir(exist_ok=True)
    handler = _LogFile(path, encoding="utf-8")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    package = logging.getLogger("orchestrator")
    package.addHandler(handler)
    try:
        yield
    except KeyboardInterrupt as stop:
        handler.handle(logging.makeLogRecord({"levelname": "INFO", "msg": str(stop)}))
        raise
    finally:
        package.removeHandler(handler)
        with suppress(OSError):
            handler.close()


def append_to_log(path: Path, text: str) -> None:
    """Appends the details of a failure. An error in writing them must not hide that failure."""
    with suppress(OSError), path.open("a", encoding="utf-8") as file:
        file.write(printable(text))


class LogReader:
    def __init__(self, log: Path, from_its_end: bool = False) -> None:
        self._log = log
        self._offset = log.stat().st_size if from_its_end and log.exists() else 0

    def new_lines(self, is_last_read: bool = False) -> Iterator[str]:
        with suppress(FileNotFoundError), self._log.open("rb") as file:
            file.seek(self._offset)
            for line in file:
                if not line.endswith(b"\n") and not is_last_read:
                    break
                self._offset += len(line)
                yield line.decode(errors="replace").removesuffix("\n")


def log_lines(folder: RunFolder, follow: bool) -> Iterator[str]:
    reader, is_last_read = LogReader(folder.log), False
    while not is_last_read:
        # A run that has ended holds its lock until its reports are written.
        is_last_read = not follow or not (
            folder.status() in ("queued", "running") or folder.lock.owner()
        )
        yield from reader.new_lines(is_last_read)
        time.sleep(0 if is_last_read else POLL_S)
