"""A folder that keeps each image once, as `<sha256>.<ext>`, for JSON files that refer to it."""

import logging
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from orchestrator.heartbeat import beat
from orchestrator.images.files import ImageError, file_content
from orchestrator.records import IMAGE_MARK, Image, Message
from orchestrator.store import files
from orchestrator.store.permissions import restrict_access, restricted_copy

log = logging.getLogger(__name__)

EXTENSIONS = {
    "image/png": "png",
    "image/jpeg": "jpg",
    "image/webp": "webp",
    "image/gif": "gif",
    "image/bmp": "bmp",
    "image/tiff": "tiff",
}
MEDIA_TYPES = {extension: media_type for media_type, extension in EXTENSIONS.items()}
HASH = re.compile("[0-9a-f]{64}")
FILE_NAME = re.compile(rf"({HASH.pattern})\.({'|'.join(MEDIA_TYPES)})")
UNKNOWN_HASH = "0" * 64
"""Takes the place of a reference that is damaged. No file has it."""


def file_name(image: Image) -> str:
    return f"{image.sha256}.{EXTENSIONS[image.media_type]}"


class ImageFolder:
    """It is made with the first image. The user may keep other files in it."""

    def __init__(self, folder: Path, sources: Sequence[Path] = ()) -> None:
        """No image is more readable than its own file, or than any of the `sources`."""
        self.folder, self._sources = folder, sources
        self._added: set[str] = set()
        self._unreadable: set[str] = set()
        self._written: list[Path] = []

    def path(self, image: Image) -> Path:
        return self.folder / file_name(image)

    def named(self, name: str) -> Image | None:
        """The image that a file of this name would hold, without its size. It is None unless the
        name is a hash with an extension."""
        found = FILE_NAME.fullmatch(name)
        return found and Image(found[1], MEDIA_TYPES[found[2]], 0, 0, self.folder / name)

    def has(self, image: Image) -> bool:
        """Whether its file is there, and undamaged."""
        path = self.path(image)
        if image.sha256 in self._added:
            return path.is_file()
        return path.is_file() and files.sha256(path) == image.sha256

    def add(self, images: Iterable[Image]) -> None:
        """Raises `ImageError` if an image's own file is gone or has changed."""
        for image in images:
            self._add(image)

    def add_if_readable(self, images: Iterable[Image]) -> None:
        """For a record of what has happened, which is worth keeping without one of its images."""
        for image in (each for each in images if each.sha256 not in self._unreadable):
            try:
                self._add(image)
            except ImageError as error:
                log.warning("%s, so %s has no copy of it", error, self.folder)
                self._unreadable.add(image.sha256)

    def copy_from(self, source: "ImageFolder", referring: Iterable[Path]) -> None:
        """Copies those of another folder's images whose hashes are in the `referring` files."""
        if not source.folder.is_dir():
            return
        for file in referring:
            with file.open(encoding="latin-1") as lines:
                hashes = {found for line in lines for found in HASH.findall(line)}
            names = (f"{each}.{end}" for each in hashes - self._added for end in MEDIA_TYPES)
            present = (name for name in names if (source.folder / name).is_file())
            self.add_if_readable(filter(None, map(source.named, present)))

    def restore(self, rollout: dict[str, Any]) -> dict[str, Any]:
        """Turns the references in a saved rollout's messages into images, in place. It opens no
        file, so an image that is missing or damaged shows only when it is read."""
        for message in rollout.get("messages", ()):
            if isinstance(message, dict) and "images" in message:
                self._restore(message)
        return rollout

    def one_of_each_access(self) -> list[Path]:
        """Files that stand for all, as sources of something that shows the images."""
        found = {}
        for path in self.folder.glob("*"):
            with suppress(OSError):
                if FILE_NAME.fullmatch(path.name):
                    found[(status := path.stat()).st_mode, status.st_gid] = path
        return list(found.values())

    def is_empty(self) -> bool:
        return not any(FILE_NAME.fullmatch(each.name) for each in self.folder.glob("*"))

    def holds_only_images(self) -> bool:
        return all(FILE_NAME.fullmatch(each.name) for each in self.folder.glob("[!.]*"))

    def remove_drafts(self) -> None:
        for draft in self.folder.glob(files.DRAFTS):
            if FILE_NAME.match(draft.name, 1):
                files.remove(draft)

    def discard(self) -> None:
        """Removes the images that this object has written, and then the folder if it is empty."""
        for path in self._written:
            files.remove(path)
        if self._written:
            with suppress(OSError):
                self.folder.rmdir()

    def _add(self, image: Image) -> None:
        path = self.path(image)
        if image.sha256 in self._added and path.exists():
            return
        beat()
        sources = [*self._sources, *([image.source] if isinstance(image.source, Path) else [])]
        if self.has(image):
            restrict_access(path, sources)  # the user's file may have become private since
        else:
            content = file_content(image)
            with restricted_copy(path, sources) as draft:
                draft.write_bytes(content)
            self._written.append(path)
        self._added.add(image.sha256)

    def _restore(self, message: Message) -> None:
        """Each mark gets an image, whatever the file says, so that the two stay in step."""
        content, saved = message.get("content"), message.pop("images")
        references = iter(saved if isinstance(saved, list) else ())
        if count := isinstance(content, str) and content.count(IMAGE_MARK):
            message["images"] = [self._image(next(references, None)) for _ in range(count)]

    def _image(self, reference: object) -> Image:
        match reference:
            case {
                "sha256": str(checksum),
                "media_type": str(media_type),
                "width": int(width),
                "height": int(height),
            } if HASH.fullmatch(checksum) and media_type in EXTENSIONS:
                image = Image(checksum, media_type, width, height, b"")
            case _:
                image = Image(UNKNOWN_HASH, "image/png", 0, 0, b"")
        return replace(image, source=self.path(image))
