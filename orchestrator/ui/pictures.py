"""The addresses of a run's images, and the thumbnails that are served there."""

import threading
from collections.abc import Iterable

from orchestrator.images.files import ImageError, has_pillow
from orchestrator.images.thumbnails import (
    LARGE_SIDE,
    THUMBNAIL_SIDE,
    Thumbnail,
    thumbnail,
)
from orchestrator.records import Image
from orchestrator.reporting.html.pictures import NEEDS_PILLOW, UNREADABLE, Picture
from orchestrator.store.images import ImageFolder, file_name
from orchestrator.store.layout import IMAGES_FOLDER
from orchestrator.ui.addresses import NotFoundError, Request, url
from orchestrator.ui.caching import Memo, signature
from orchestrator.ui.folders import Listing, ServedFolder

CACHED_BYTES = 32 * 2**20
DECODED_AT_ONCE = 2
"""A large image takes hundreds of megabytes while it is decoded."""


class LinkedPictures:
    """The `Pictures` of one run's pages. They take no room, since the browser asks for each."""

    def __init__(self, served: ServedFolder, run: str) -> None:
        self._served, self._run = served, run
        self.folder = ImageFolder(served.path / run / IMAGES_FOLDER)

    def add(self, images: Iterable[Image], room: int) -> tuple[int, bool]:
        return 0, True

    def show(self, image: Image) -> Picture:
        if not (self._served.contains(file := self.folder.path(image)) and file.is_file()):
            return Picture(image, problem=UNREADABLE)
        if not has_pillow():
            return Picture(image, problem=NEEDS_PILLOW)
        source, link = (url(page, self._run, file=file.name) for page in ("thumbnail", "image"))
        return Picture(image, source, link)


class Thumbnails:
    """A user's file is never sent, only its pixels in a new one."""

    def __init__(self, served: ServedFolder) -> None:
        self._served = served
        self._made = Memo[Thumbnail](CACHED_BYTES, lambda each: len(each.content))
        self._decoding = threading.Semaphore(DECODED_AT_ONCE)

    def get(self, request: Request, listing: Listing, is_large: bool) -> Thumbnail:
        folder = LinkedPictures(self._served, request.name).folder
        image = folder.named(request.text("file")) if request.name in listing.runs else None
        if image is None:
            raise NotFoundError("there is no such image")
        if not has_pillow():
            raise NotFoundError(NEEDS_PILLOW)
        side = LARGE_SIDE if is_large else THUMBNAIL_SIDE

        def make() -> Thumbnail:
            with self._decoding:
                return thumbnail(image, side)

        try:
            key = request.name, file_name(image), side
            return self._made.get(key, signature(folder.path(image)), make)
        except ImageError:
            raise NotFoundError(f"this image cannot be shown: {UNREADABLE}") from None
