"""Reads a JSON Lines file while it grows."""

import json
import os
from pathlib import Path
from typing import Any, BinaryIO


class Tail:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._file: BinaryIO | None = None  # held open, so that no other file can get its inode

    def new_lines(self) -> list[Any]:
        if self._file is None:
            if not self._path.exists():
                return []
            self._file = self._path.open("rb", buffering=0)
        whole, _, torn = self._file.read().rpartition(b"\n")
        self._file.seek(-len(torn), os.SEEK_CUR)
        return [json.loads(line) for line in whole.splitlines()]

    def was_replaced(self) -> bool:
        """Which is how lines are dropped from it."""
        return self._file is not None and not os.path.samestat(
            os.fstat(self._file.fileno()), self._path.stat()
        )

    def close(self) -> None:
        if self._file:
            self._file.close()
