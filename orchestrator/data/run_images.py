"""Whether a run shows its rows' images unasked, and the image files that it depends on."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import NamedTuple

from orchestrator.config.kind import Needs
from orchestrator.config.section import HubData, ListedRows, is_python_source
from orchestrator.data.readers import RowSource
from orchestrator.errors import InputError
from orchestrator.heartbeat import beat
from orchestrator.store import files
from orchestrator.store.layout import IMAGE_FILES_FILE

FileHashes = dict[str, dict[str, str]]
"""For each source of rows, the hash of each image file. Its path starts at the source's folder if
it is in there, so that the two can be moved together."""


class UsualColumns(Enum):
    """What becomes of images in a column that the config does not name."""

    SHOWN = "shown"
    SHOWN_IF_READABLE = "the model is not known"
    TEXT_MODEL = "the model cannot read images"
    OLDER_RUN = "the run began without them"


class ImageRules(NamedTuple):
    usual: UsualColumns = UsualColumns.SHOWN
    working_folder: Path | None = None
    """The one that the run was launched in, if it has been."""

    @property
    def shows_images(self) -> bool:
        return self.usual in (UsualColumns.SHOWN, UsualColumns.SHOWN_IF_READABLE)


DEFAULT_RULES = ImageRules()


@dataclass
class RunImages:
    rules: ImageRules = DEFAULT_RULES
    read: FileHashes = field(default_factory=dict)
    """Has every source that had images, even if none was a file."""
    originals: dict[str, str] = field(default_factory=dict)
    """For a copy of a file of rows, the file beside which its images are."""

    @contextmanager
    def shared(self) -> Iterator[None]:
        """Inside the block, `open_rows` follows the rules, and records the files that it reads."""
        global _run
        outer, _run = _run, self
        try:
            yield
        finally:
            _run = outer

    def folders_of(self, source: RowSource) -> list[Path]:
        """A relative path starts beside the rows or, failing that, in the working folder."""
        working = self.rules.working_folder or Path.cwd()
        if isinstance(source, HubData):
            return [*[working / source.hub] * (working / source.hub).is_dir(), working]
        if isinstance(source, ListedRows):
            return [working]
        return [Path(self.originals.get(str(source), source)).absolute().parent, working]

    def save(self, run: Path, needs: Needs) -> None:
        """Keeps the sources of finished stages, which a resume does not read. Their files are
        hashed again, since `--force` has accepted any change."""
        working_folder, earlier = saved_image_files(run)
        if not (self.read or working_folder):
            return
        sources = {str(each) for each in (*needs.data.values(), *needs.import_paths.values())}
        unread = {name: own for name, own in earlier.items() if name not in self.read}
        hashes = {
            name: {path: _present_hash(source_folder(name) / path) or "" for path in own}
            for name, own in unread.items()
            if name in sources
        }
        hashes |= {name: own for name, own in self.read.items() if name in sources}
        record = {"working_folder": str(working_folder or Path.cwd()), "hashes": hashes}
        files.write_json(run / IMAGE_FILES_FILE, record)


_run: RunImages | None = None


def current_images() -> RunImages:
    return _run or RunImages()


def source_folder(source: str) -> Path:
    """`source` is a file, a function in a file, or the name of a data set on the hub."""
    return Path(source).parent if Path(source).is_absolute() else Path(os.sep)


def saved_image_files(run: Path) -> tuple[Path | None, FileHashes]:
    """The working folder is None for a run whose rows had no images."""
    try:
        record = json.loads((run / IMAGE_FILES_FILE).read_bytes())
        return Path(record["working_folder"]), dict(record["hashes"])
    except FileNotFoundError:
        return None, {}
    except (OSError, ValueError, LookupError, TypeError):
        raise InputError(
            f"{run / IMAGE_FILES_FILE} is damaged; put it back, or remove it"
        ) from None


def changed_image_files(run: Path, moves: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """Yields each source whose image files differ from those that the run last read, and how. A
    file that is gone is left to the reader of its row, who may find it elsewhere."""
    for source, hashes in saved_image_files(run)[1].items():
        file = source.rpartition(":")[0] if is_python_source(source) else source
        folder = source_folder(file := moves.get(file, file))
        changed = [
            folder / path
            for path, was in hashes.items()
            if _present_hash(folder / path) not in (None, was)
        ]
        if changed:
            others = f", and {len(changed) - 1:,} more have" * (len(changed) > 1)
            yield file, f"its image {changed[0]} has changed{others}"


def _present_hash(file: Path) -> str | None:
    beat()
    with suppress(OSError):
        return files.sha256(file) if file.is_file() else None
    return None
