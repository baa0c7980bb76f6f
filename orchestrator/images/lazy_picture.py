"""A PIL image that is decoded only when its pixels are needed. This module imports Pillow."""

from typing import Any, Self

import PIL.Image

from orchestrator.images.files import pixels
from orchestrator.records import Image


class LazyPicture(PIL.Image.Image):
    """Most reward functions take every column through `**kwargs`, and never look at an image."""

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


class StoredPicture(LazyPicture):
    """A `map` that was written for `datasets` expects a PIL image, and one that was written for the
    Parquet file expects `{"bytes": ..., "path": ...}`. This serves both."""

    stored: dict[str, Any]

    def __getitem__(self, key: str) -> Any:
        return self.stored[key]

    def __contains__(self, key: object) -> bool:
        return key in self.stored

    def get(self, key: str, default: Any = None) -> Any:
        return self.stored.get(key, default)
