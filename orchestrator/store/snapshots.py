"""Copies of a run's config and input files, each stored under its SHA-256."""

import hashlib
import re
import shutil
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from orchestrator.errors import InputError
from orchestrator.store import files
from orchestrator.store.permissions import restricted_copy


class Snapshots:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._index = folder / "index.jsonl"

    def put(
        self, content: bytes, name: str, parent: str | None = None, sources: Sequence[Path] = ()
    ) -> str:
        """Stores the content and returns its id. `name` is the file's name, and `parent` is the id
        of its previous version. The copy is no more readable than its `sources`."""
        snapshot = hashlib.sha256(content).hexdigest()
        if not self.has(snapshot):
            with restricted_copy(self.path(snapshot), sources) as draft:
                draft.write_bytes(content)
        return self._list(snapshot, name, parent)

    def put_file(self, file: Path, name: str, parent: str | None = None, checksum: str = "") -> str:
        snapshot = checksum or files.sha256(file)
        if not self.has(snapshot):
            with restricted_copy(self.path(snapshot), [file]) as draft:
                if files.sha256(shutil.copyfile(file, draft)) != snapshot:
                    raise InputError(f"{file} is being written to; wait until that is done")
        return self._list(snapshot, name, parent)

    def has(self, snapshot: str) -> bool:
        """Whether the snapshot exists and is undamaged."""
        return self.path(snapshot).is_file() and files.sha256(self.path(snapshot)) == snapshot

    def get(self, snapshot: str) -> bytes:
        if not self.has(snapshot):
            raise InputError(f"the snapshot {self.path(snapshot)} is missing or damaged")
        return self.path(snapshot).read_bytes()

    def restore(self, snapshot: str, file: Path) -> None:
        with restricted_copy(file, [self.path(snapshot)]) as draft:
            shutil.copyfile(self.path(snapshot), draft)

    def path(self, snapshot: str) -> Path:
        if not re.fullmatch("[0-9a-f]{64}", snapshot):
            raise InputError(f"`{snapshot:.80}` is not the id of a snapshot")
        return self.folder / snapshot[:2] / snapshot

    def entries(self) -> list[dict[str, Any]]:
        return list(files.read_lines(self._index))

    @cached_property
    def _listed(self) -> set[tuple[str, str, str | None]]:
        return {(entry["id"], entry["name"], entry["parent"]) for entry in self.entries()}

    def _list(self, snapshot: str, name: str, parent: str | None) -> str:
        if snapshot != parent and (snapshot, name, parent) not in self._listed:
            size = self.path(snapshot).stat().st_size
            entry = {"id": snapshot, "name": name, "parent": parent, "bytes": size}
            files.append_line(self._index, entry)
            self._listed.add((snapshot, name, parent))
        return snapshot
