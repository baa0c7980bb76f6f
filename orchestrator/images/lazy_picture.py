"""A PIL image that is decoded only when its pixels are needed. This module imports Pillow."""

from typing import Any

import PIL.Image

from orchestrator.images.files import pixels
from orchestrator.records import Image


class LazyPicture(PIL.Image.Image):
    """Most reward functions take every column through `**kwargs`, and never look at an image."""

    unread: Image | None = None
    """The file, for as long as the picture cannot have been changed."""

    @classmethod
    def of(cls, image: Image) -> "LazyPicture":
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
