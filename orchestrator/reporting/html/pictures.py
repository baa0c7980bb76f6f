"""How a page shows images. A report embeds each thumbnail once, and `rlrun ui` links to them."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

from orchestrator.images.files import ImageError, as_data_url, has_pillow
from orchestrator.images.thumbnails import THUMBNAIL_SIDE, thumbnail
from orchestrator.records import Image
from orchestrator.reporting.rollouts import image_label

SMALLEST_SIDE = 64
"""A smaller image is shown enlarged."""
LEAST_BYTES = 2500
"""A thumbnail counts as at least this size, which bounds how many files a report decodes."""
NEEDS_PILLOW = "install the `vision` extra to see it"
UNREADABLE = "its file in images/ is missing or damaged"
NO_ROOM = "the page has no room for it; see images/ or `rlrun ui`"


@dataclass(frozen=True)
class Picture:
    """What the macro of `pictures.html.j2` needs."""

    image: Image
    source: str = ""
    """It is empty if an earlier picture on the page has it."""
    link: str = ""
    problem: str = ""
    """Why only its label is shown."""

    @property
    def label(self) -> str:
        return image_label(self.image)

    @property
    def size(self) -> tuple[int, int]:
        width, height = max(1, self.image.width), max(1, self.image.height)
        side = min(max(longest := max(width, height), SMALLEST_SIDE), THUMBNAIL_SIDE)
        return max(1, width * side // longest), max(1, height * side // longest)

    @property
    def is_enlarged(self) -> bool:
        return self.size[0] > self.image.width


class Pictures(Protocol):
    def add(self, images: Iterable[Image], room: int) -> tuple[int, bool]:
        """Prepares as many as fit into `room` bytes of the page. Returns the bytes that they take,
        and whether all fitted."""
        ...

    def show(self, image: Image) -> Picture: ...


class EmbeddedPictures:
    def __init__(self) -> None:
        self._urls: dict[Image, str] = {}
        self._problems: dict[Image, str] = {}
        self._shown: set[Image] = set()

    def add(self, images: Iterable[Image], room: int) -> tuple[int, bool]:
        used = 0
        for image in images:
            if image in self._urls or image in self._problems:
                continue
            if used + LEAST_BYTES > room:
                return used, False
            if not (url := self._url(image)):
                continue
            if used + len(url) > room:
                return used, False
            self._urls[image], used = url, used + max(len(url), LEAST_BYTES)
        return used, True

    def show(self, image: Image) -> Picture:
        """Only the first call for an image gives its source, which the page's script copies."""
        if image not in self._urls:
            return Picture(image, problem=self._problems.get(image, NO_ROOM))
        is_first = image not in self._shown
        self._shown.add(image)
        return Picture(image, self._urls[image] if is_first else "")

    def _url(self, image: Image) -> str | None:
        if not has_pillow():
            self._problems[image] = f"{NEEDS_PILLOW}, and run `rlrun report`"
            return None
        try:
            media_type, content = thumbnail(image)
        except ImageError:
            self._problems[image] = UNREADABLE
            return None
        return as_data_url(media_type, content)
