"""A run's record of the image files that its rows name, which have no snapshots."""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from orchestrator.config.section import is_python_source
from orchestrator.errors import InputError
from orchestrator.heartbeat import beat
from orchestrator.store import files
from orchestrator.store.layout import IMAGE_FILES_FILE

FileHashes = dict[str, dict[str, str]]
"""For each source of rows, the hash of each image file. Its path starts at the source's folder if
it is in there."""


@dataclass(frozen=True)
class ImageRecord:
    working_folder: Path | None = None
    """The one that the run was launched in. It is None for a run whose rows had no images."""
    hashes: FileHashes = field(default_factory=dict)
    original_folders: dict[str, str] = field(default_factory=dict)
    """For a source that was restored from a snapshot, the folder at which its paths start."""

    @classmethod
    def of(cls, run: Path) -> Self:
        try:
            saved = json.loads((run / IMAGE_FILES_FILE).read_bytes())
            working_folder, hashes = Path(saved["working_folder"]), dict(saved["hashes"])
            return cls(working_folder, hashes, dict(saved.get("original_folders", {})))
        except FileNotFoundError:
            return cls()
        except (OSError, ValueError, LookupError, TypeError):
            raise InputError(
                f"{run / IMAGE_FILES_FILE} is damaged; put it back, or remove it"
            ) from None

    def save(self, run: Path) -> None:
        if self.working_folder:
            record = vars(self) | {"working_folder": str(self.working_folder)}
            files.write_json(run / IMAGE_FILES_FILE, record)

    def changes(self) -> Iterator[tuple[str, str]]:
        """Yields each file of rows whose images differ from those that the run last read, and how.
        An image that is gone is left to the reader of its row, who may find it elsewhere."""
        for source in self.hashes:
            own = self._files_of(source).items()
            if changed := [file for file, was in own if present_hash(file) not in (None, was)]:
                others = f", and {len(changed) - 1:,} more have" * (len(changed) > 1)
                yield _file_of(source), f"its image {changed[0]} has changed{others}"

    def moved(self, moves: Mapping[str, str], copies: Path, beside: Callable[[Path], Path]) -> Self:
        """The record once the run's inputs are where `moves` says. Those in the folder `copies`
        have no images near them. `beside` gives a folder's place if it has moved with the run."""
        if not (old_working := self.working_folder):
            return self

        def follow(folder: Path, images: Iterable[Path]) -> Path:
            inside = (each.relative_to(folder) for each in images if each.is_relative_to(folder))
            first, new = next(inside, None), beside(folder)
            return new if first and os.path.exists(new / first) else folder  # noqa: PTH110 (never raises)

        images = {source: self._files_of(source) for source in self.hashes}
        working = follow(old_working, (file for own in images.values() for file in own))
        hashes, originals = FileHashes(), dict[str, str]()
        for source, own in images.items():
            old_folder = Path(self.original_folders.get(source) or source_folder(source))
            new = moved_source(source, moves)
            if (folder := source_folder(new)).is_relative_to(copies):
                originals[new] = str(folder := follow(old_folder, own))
            # The folder of a data set on the hub is the root, which says nothing about a file.
            folders = {old_folder: folder} if Path(source).is_absolute() else {}
            folders.setdefault(old_working, working)
            hashes[new] = {str(_rebased(file, folders)): was for file, was in own.items()}
        return type(self)(working, hashes, originals)

    def _files_of(self, source: str) -> dict[Path, str]:
        folder = source_folder(source)
        return {folder / path: was for path, was in self.hashes[source].items()}


def source_folder(source: str) -> Path:
    """`source` is a file, a function in a file, or the name of a data set with its split."""
    return Path(source).parent if Path(source).is_absolute() else Path(os.sep)


def moved_source(source: str, moves: Mapping[str, str]) -> str:
    """Such a `source` after its file, or the folder of its data set, has moved."""
    old = next((each for each in (_file_of(source), str(Path(source).parent)) if each in moves), "")
    return moves[old] + source.removeprefix(old) if old else source


def present_hash(file: Path) -> str | None:
    beat()
    with suppress(OSError):
        return files.sha256(file) if file.is_file() else None
    return None


def _file_of(source: str) -> str:
    return source.rpartition(":")[0] if is_python_source(source) else source


def _rebased(file: Path, folders: Mapping[Path, Path]) -> Path:
    old = next(filter(file.is_relative_to, folders), None)
    return folders[old] / file.relative_to(old) if old else file
