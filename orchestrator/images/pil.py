"""The PIL images that users' code gets and returns. This module imports Pillow."""

import base64
import os
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import PIL.Image

from orchestrator.images.files import encode_png, pixels
from orchestrator.images.formats import FORMATS
from orchestrator.records import Image


class LazyImage(PIL.Image.Image):
    """It is decoded only when its pixels are needed. Most reward functions take every column
    through `**kwargs`, and never look at an image."""

    unread: Image | None = None
    """The file, for as long as the picture cannot have been changed."""

    @classmethod
    def of(cls, image: Image) -> Self:
        picture = cls()
        picture._mode, picture._size, picture.unread = "RGB", (image.width, image.height), image
        return picture

    def load(self) -> Any:
        if self.unread:
            self.im, self.unread = pixels(self.unread).im, None
        return super().load()

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        """Another process may not be able to import rlrun."""
        return PIL.Image.frombytes, (self.mode, self.size, self.tobytes())


class StoredImage(LazyImage):
    """A `map` that was written for `datasets` expects a PIL image, and one that was written for the
    Parquet file expects `{"bytes": ..., "path": ...}`. This serves both."""

    stored: dict[str, Any]

    def __getitem__(self, key: str) -> Any:
        return self.stored[key]

    def __contains__(self, key: object) -> bool:
        return key in self.stored

    def get(self, key: str, default: Any = None) -> Any:
        return self.stored.get(key, default)


def stored_form(picture: PIL.Image.Image) -> dict[str, Any]:
    """The form in which `datasets` stores an image, with its bytes as Base64. A picture whose
    pixels were never touched keeps its file, which is the smaller."""
    if isinstance(picture, StoredImage) and picture.unread:
        return picture.stored
    content = _unread_file(picture) or encode_png(picture)
    return {"bytes": base64.b64encode(content).decode(), "path": None}


def _unread_file(picture: PIL.Image.Image) -> bytes | None:
    is_unread = getattr(picture, "tile", None) and not picture.tell()
    if is_unread and picture.format in FORMATS and (name := getattr(picture, "filename", "")):
        with suppress(OSError):
            return Path(os.fsdecode(name)).read_bytes()
    return None
