"""Finds the images in what an environment, a tool or a server returns."""

import logging
import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import is_dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from orchestrator.data.messages import MEDIA_PARTS
from orchestrator.errors import RunError, missing_extra
from orchestrator.images.files import ImageError, file_content, has_pillow
from orchestrator.images.formats import SUFFIX, media_type_of
from orchestrator.images.messages import Piece
from orchestrator.images.values import image_from, is_image_part, is_pil_image
from orchestrator.plain_data import MAX_DEPTH
from orchestrator.records import Image
from orchestrator.wording import counted

log = logging.getLogger(__name__)

MAX_IMAGES = 64
"""In one message."""
CONTENT_KEYS = {*MEDIA_PARTS, "data", "source", "base64", "bytes"}
PART_WITH_ADDRESS = {"type", "url", "path", "file_id", "detail"}
"""With any other key, such an object is data about an image, such as the result of a search."""
DATA_URL = re.compile(r"data:image/[\w.+-]+;base64,[\w+/=\s-]+")
BARE_BASE64 = re.compile(r"(?:iVBORw0KGgo|/9j/|R0lGOD[dl]h|UklGR.{7}RUJQ)[\w+/=\r\n-]{32,}", re.A)
"""A PNG, JPEG, GIF or WebP file."""
MAX_GRID_SIDE, MAX_GRID_CODE = 27, 31
NOT_SHOWN = "[image, which cannot be shown]"
KEY = secrets.token_hex(8)
STAND_IN = re.compile(rf"{KEY}:(\d+);")
STAND_IN_WITH_EDGES = re.compile(rf'"{STAND_IN.pattern}"|\n?{STAND_IN.pattern}\n?')
"""Neither JSON's quotes nor the line break that joins two parts belong around an image."""


class MediaError(RunError):
    """An environment or a tool returned audio, video, or an image for a model that cannot see."""

    @classmethod
    def of_image(cls) -> "MediaError":
        return cls(f"the environment or a tool gave the model an image, but {_why_unseen()}")


def _why_unseen() -> str:
    if not has_pillow():
        return str(missing_extra("PIL", "vision"))
    return "this model cannot read images; use a vision-language model, or describe it in words"


@cache
def warn_of_hidden_images() -> None:
    log.warning("a server's images are replaced by a note, since %s", _why_unseen())


@cache
def _warn_of_text(value: str, reason: str) -> None:
    log.warning("%s is shown to the model as text, since %s", value, reason)


def is_grid_of_codes(height: int, width: int, highest: int) -> bool:
    """Whether an array is a board, such as MiniGrid's. As a picture, it would be a black speck."""
    return max(height, width) <= MAX_GRID_SIDE and highest <= MAX_GRID_CODE


def stands_for_image(value: Any) -> bool:
    return isinstance(value, str) and bool(STAND_IN.fullmatch(value))


class ImageFinder:
    """Replaces the images in a value by texts that nobody can guess. The value can then be written
    as JSON or through a template, and `pieces` puts back those that the result still has."""

    def __init__(
        self,
        folders: Sequence[Path] = (),
        refuses_other_media: bool = False,
        sees_images: bool = True,
        is_from_tool: bool = False,
    ) -> None:
        """A text is opened as a path only in `folders`. Give none if the model had a say in it.
        Without `sees_images`, whatever may just as well be data is left alone."""
        self._folders, self._refuses_other_media = folders, refuses_other_media
        self._sees_images, self._is_from_tool = sees_images, is_from_tool
        self.found: list[Any] = []

    def replaced(self, value: Any, depth: int = 0) -> Any:
        """What holds no image is returned itself."""
        is_object = is_dataclass(value) or hasattr(value, "model_dump")
        inner = getattr(value, "__dict__", None) if is_object else value
        if (source := self._source(value if isinstance(value, Image) else inner)) is not None:
            return self.added(source)
        if not isinstance(inner, Mapping | list | tuple) or depth >= MAX_DEPTH:
            return value
        count = len(self.found)
        if isinstance(inner, Mapping):
            own: Any = {key: self.replaced(each, depth + 1) for key, each in inner.items()}
        else:
            own = [each if type(each) is int else self.replaced(each, depth + 1) for each in inner]
        return own if len(self.found) > count else value

    def added(self, source: Any) -> str:
        self.found.append(source)
        return f"{KEY}:{len(self.found) - 1};"

    def pieces(self, text: str) -> list[Piece]:
        """Raises `ImageError` for a damaged image, or for too many."""
        if not self.found:
            return [text]
        first, *rest = STAND_IN_WITH_EDGES.split(text)
        if len(rest) // 3 > MAX_IMAGES:
            found = counted(len(rest) // 3, "image")
            raise ImageError(f"the message has {found}, but the most is {MAX_IMAGES}")
        pieces: list[Piece] = [first]
        for quoted, bare, after in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
            pieces += [self.read(self.found[int(quoted or bare)]), after]
        return [each for each in pieces if each != ""]

    def shown(self, text: str, sees_images: bool | None) -> list[Piece]:
        """For a server's text, which a model that cannot see gets with a note for each image."""
        if sees_images:
            return self.pieces(text)
        noted, count = STAND_IN.subn(NOT_SHOWN, text)
        if count and sees_images is not None:
            warn_of_hidden_images()
        return [noted]

    def image_of(self, value: Any) -> Image:
        """For a value that must be an image."""
        return self.read(value if (source := self._source(value)) is None else source)

    def read(self, source: Any) -> Image:
        """The image holds its bytes, since a file such as `screen.png` changes in every turn."""
        if isinstance(source, Image):
            return source
        if not has_pillow():
            raise MediaError.of_image()
        if is_pil_image(source) and isinstance(unread := getattr(source, "unread", None), Image):
            return unread
        if isinstance(source, Mapping) and not isinstance(held := source.get("image"), str | None):
            return self.read(held)
        if _is_pixel_array(source):
            import PIL.Image

            source = PIL.Image.fromarray(source.cpu().numpy() if hasattr(source, "cpu") else source)
        folders = [Path.cwd()] if _is_image_path(source) else self._folders
        image = image_from(source, folders)
        return replace(image, source=file_content(image))

    def _source(self, value: Any) -> Any:
        """What `read` takes, if the value is an image."""
        if isinstance(value, str):
            if BARE_BASE64.fullmatch(value):
                return self._if_seen(value, "an image's Base64")
            return value if DATA_URL.fullmatch(value) else None
        if isinstance(value, bytes | bytearray):
            return value if media_type_of(bytes(value[:32])) else None
        if isinstance(value, Mapping):
            return self._source_in(value)
        if type(value).__name__ == "Image" and hasattr(value, "to_image_content"):  # of MCP's SDK
            return getattr(value, "path", None) or getattr(value, "data", None)
        if _is_pixel_array(value):
            height, width, _ = value.shape
            is_grid = not height * width or is_grid_of_codes(height, width, value.max())
            return None if is_grid else self._if_seen(value, "an array of pixels")
        if _is_image_path(value) and self._sees_images:
            if not self._is_from_tool:
                return value
            fix = "to show the image, return its bytes"
            _warn_of_text("a tool's path to an image", f"the model may have chosen it; {fix}")
        return value if isinstance(value, Image) or is_pil_image(value) else None

    def _if_seen(self, value: Any, name: str) -> Any:
        if self._sees_images:
            return value
        _warn_of_text(name, _why_unseen())
        return None

    def _source_in(self, part: Mapping[Any, Any]) -> Any:
        kind = part.get("type")
        if isinstance(kind, str) and kind in MEDIA_PARTS:
            keys = {key for key, each in part.items() if each is not None}
            # A listing of files may have their sizes under `bytes`.
            has_content = any(not isinstance(part[key], int) for key in CONTENT_KEYS & keys)
            has_address = self._sees_images and {"type"} < keys <= PART_WITH_ADDRESS
            if is_image_part(part) and (has_content or has_address):
                return part["path"] if isinstance(part.get("path"), Path) else part
            if has_content and self._refuses_other_media:
                raise MediaError(
                    f"the environment or a tool gave the model a part of type `{kind}`, but models "
                    "are given only text and images; describe it in words instead"
                )
        if part.keys() == {"bytes", "path"}:  # of `datasets`
            return self._source(part["bytes"])
        # These are MCP's resources and Gemini's parts.
        for held in map(part.get, ("resource", "inline_data", "inlineData")):
            if isinstance(file := getattr(held, "__dict__", held), Mapping):
                data = file.get("blob") or file.get("data")
                if data and str(file.get("mimeType") or file.get("mime_type")).startswith("image/"):
                    return {"data": data}
        return None


def _is_pixel_array(value: Any) -> bool:
    """An array or a tensor of bytes, by row, column and channel. Any other may be a board."""
    is_bytes = str(getattr(value, "dtype", "")).endswith("uint8")
    return is_bytes and getattr(value, "ndim", 0) == 3 and value.shape[2] in (3, 4)


def _is_image_path(value: Any) -> bool:
    return isinstance(value, Path) and bool(SUFFIX.fullmatch(value.suffix))
