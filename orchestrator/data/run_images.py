"""Whether a run shows its rows' images unasked, and the image files that it depends on."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import NamedTuple, Self

from orchestrator.config.kind import Needs
from orchestrator.config.section import HubData, ListedRows
from orchestrator.data.image_record import FileHashes, ImageRecord, present_hash, source_folder
from orchestrator.data.readers import RowSource
from orchestrator.images.files import ImageError


class UsualColumns(Enum):
    """What becomes of images in a column that the config does not name."""

    SHOWN = "shown"
    SHOWN_IF_READABLE = "the model is not known"
    SHOWN_IF_PRESENT = "the run may well be meant for text"
    TEXT_MODEL = "the model cannot read images"
    NO_PILLOW = "the `vision` extra is not installed"
    OLDER_RUN = "the run began without them"


class ImageRules(NamedTuple):
    usual: UsualColumns = UsualColumns.SHOWN
    working_folder: Path | None = None
    """The one that the run was launched in, if it has been."""
    original_folders: tuple[tuple[str, str], ...] = ()
    """For each copy of a source of rows, the folder at which its paths start."""

    def finding(self, record: ImageRecord) -> Self:
        """These rules, with the folders in which a run finds its images."""
        originals = tuple(record.original_folders.items())
        return self._replace(working_folder=record.working_folder, original_folders=originals)

    @property
    def shows_images(self) -> bool:
        return self.must_show_images or self.usual is UsualColumns.SHOWN_IF_READABLE

    @property
    def must_show_images(self) -> bool:
        return self.usual in (UsualColumns.SHOWN, UsualColumns.SHOWN_IF_PRESENT)


DEFAULT_RULES = ImageRules()


@dataclass
class RunImages:
    rules: ImageRules = DEFAULT_RULES
    read: FileHashes = field(default_factory=dict)
    """Has every source that had images, even if none was a file."""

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
        original = dict(self.rules.original_folders).get(str(source))
        return [Path(original) if original else Path(source).absolute().parent, working]

    def add_copy(self, copy: Path, source: str) -> None:
        """The paths in a copy of a file of rows start where the file's do."""
        added = str(copy), str(self.folders_of(source)[0])
        self.rules = self.rules._replace(original_folders=(*self.rules.original_folders, added))

    def save(self, run: Path, needs: Needs) -> None:
        """Keeps the sources of finished stages, which a resume does not read. Their files are
        hashed again, since `--force` has accepted any change."""
        earlier = ImageRecord.of(run)
        if not (self.read or earlier.working_folder):
            return
        sources = {str(each) for each in (*needs.data.values(), *needs.import_paths.values())}
        unread = {name: own for name, own in earlier.hashes.items() if name not in self.read}
        hashes = {
            name: {path: present_hash(source_folder(name) / path) or "" for path in own}
            for name, own in unread.items()
            if name in sources
        }
        hashes |= {name: own for name, own in self.read.items() if name in sources}
        working_folder = self.rules.working_folder or Path.cwd()
        ImageRecord(working_folder, hashes, dict(self.rules.original_folders)).save(run)


_run: RunImages | None = None


def current_images() -> RunImages:
    return _run or RunImages()


def require_own_file(source: RowSource, image: object, folders: list[Path]) -> None:
    """A stranger wrote the rows on the hub, so they may not name just any image on this machine."""
    if not (isinstance(source, HubData) and isinstance(image, Path)):
        return
    if (folders[-1] / source.hub).is_dir():
        return
    from datasets.config import HF_DATASETS_CACHE
    from huggingface_hub.constants import HF_HUB_CACHE

    allowed = [*folders, Path(HF_HUB_CACHE), Path(HF_DATASETS_CACHE)]
    if not any(_plain(image).is_relative_to(_plain(each)) for each in allowed):
        raise ImageError(
            f"a data set on the hub may name only files in its download or in the working folder, "
            f"and not {image!s:.300}; if you trust it, have a `map` write the path"
        )


def _plain(path: Path) -> Path:
    """Without `..`. Links are left as they are, since the user made them."""
    return Path(os.path.abspath(path))  # noqa: PTH100
