"""Reads image files, and checks them before anything depends on them."""

import base64
import hashlib
import os
import stat
from functools import lru_cache
from importlib.util import find_spec
from io import BytesIO
from pathlib import Path
from typing import TYPE_CHECKING, SupportsBytes

from orchestrator.errors import InputError, describe_error, require_extra
from orchestrator.images.colors import as_seen, orientation
from orchestrator.images.formats import (
    FORMATS,
    media_type_of,
    why_unreadable,
    without_metadata,
)
from orchestrator.records import Image

if TYPE_CHECKING:
    import PIL.Image

MAX_BYTES = 32 * 2**20
MAX_PIXELS = 64_000_000
MAX_ASPECT_RATIO = 200
"""Qwen's processors refuse more, and the others would shrink a side to nothing."""
TOO_MANY_PIXELS = f"is too large, with over {MAX_PIXELS:,} pixels; scale it down"


class ImageError(InputError):
    """An image is missing, damaged or too large. The caller adds where it came from."""


def has_pillow() -> bool:
    return find_spec("PIL") is not None


def read_image(source: "bytes | Path | PIL.Image.Image") -> Image:
    """Checks the whole file. An image that is read from a path keeps only the path."""
    require_extra("vision", "PIL")
    if not isinstance(source, bytes | Path):
        source = encode_png(source)
    data = _content(source)
    sha256, media_type = _identify(data, source)
    return Image(sha256, media_type, *_checked_size(data, source), source)


def identify_image(source: bytes | Path) -> Image:
    """Checks what can be checked without Pillow. The width and the height are 0."""
    return Image(*_identify(_content(source), source), 0, 0, source)


def file_content(image: Image) -> bytes:
    data = _content(image.source)
    if isinstance(image.source, Path) and hashlib.sha256(data).hexdigest() != image.sha256:
        raise ImageError(f"{image.source} has changed since it was read")
    return data


def pixels(image: Image, needed_side: int | None = None) -> "PIL.Image.Image":
    """The picture in RGB, upright, and on white where it is transparent. Of an animation or a file
    with several pages, it is the first. With `needed_side`, a JPEG file is decoded faster, at a
    size that is no less than that."""
    picture = _open(file_content(image))
    if picture.width * picture.height > MAX_PIXELS:  # a run folder's file was never checked here
        raise _fault(image.source, TOO_MANY_PIXELS)
    if needed_side:
        picture.draft(None, (needed_side, needed_side))
    return as_seen(picture)


def encode_png(picture: "PIL.Image.Image") -> bytes:
    buffer = BytesIO()
    try:
        as_seen(picture).save(buffer, "PNG", compress_level=3)
    except Exception as error:  # Pillow reads a picture's file only now
        raise ImageError(f"the image cannot be decoded ({describe_error(error)})") from None
    return buffer.getvalue()


@lru_cache(maxsize=8)  # a group's requests send the same images
def data_url(image: Image) -> str:
    """For another program, which is to see the same `pixels`, and none of the file's metadata."""
    picture = _open(data := file_content(image))
    is_plain = picture.mode in ("RGB", "L", "P") and not picture.has_transparency_data
    if is_plain and orientation(picture) == 1 and (bare := without_metadata(data)):
        return as_data_url(image.media_type, bare)
    return as_data_url("image/png", encode_png(picture))


def as_data_url(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def data_url_content(url: str) -> bytes:
    """Any other URL is refused, and never fetched."""
    header, _, payload = url.partition(",")
    if not (header.lower().startswith("data:") and header.lower().endswith(";base64")):
        raise ImageError("an image must be a `data:` URL in Base64, since rlrun fetches no URL")
    return decode_base64(payload)


def decode_base64(text: str) -> bytes:
    """Also takes the alphabet for URLs, line breaks, and a lack of padding."""
    try:
        return base64.b64decode(text + "==", altchars=b"-_")
    except ValueError as error:
        raise ImageError(f"the image's Base64 is damaged ({error})") from None


def _fault(source: object, problem: str) -> ImageError:
    name = f"the image {source}" if isinstance(source, Path) else "the image"
    return ImageError(f"{name} {problem}")


def _content(source: SupportsBytes) -> bytes:
    data = _read_file(source) if isinstance(source, Path) else bytes(source)
    if len(data) > MAX_BYTES:
        raise _fault(source, f"is too large, at over {MAX_BYTES >> 20} MiB; scale it down")
    return data


def _read_file(path: Path) -> bytes:
    try:
        # Opening or reading a pipe or a device might never end.
        if not stat.S_ISREG((status := os.stat(path)).st_mode):  # noqa: PTH116
            raise _fault(path, "is a folder, a pipe or a device; name a file")
        with path.open("rb") as file:
            return file.read(min(status.st_size, MAX_BYTES) + 1)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise ImageError(f"cannot read the image {path}: {reason}") from None


def _identify(data: bytes, source: bytes | Path) -> tuple[str, str]:
    if not (media_type := media_type_of(data)):
        raise _fault(source, why_unreadable(data))
    return hashlib.sha256(data).hexdigest(), media_type


def _open(data: bytes) -> "PIL.Image.Image":
    import PIL.Image

    return PIL.Image.open(BytesIO(data), formats=list(FORMATS))


def _checked_size(data: bytes, source: bytes | Path) -> tuple[int, int]:
    """Decodes all of the file, since one that is cut short has a sound header."""
    from PIL.Image import DecompressionBombError, DecompressionBombWarning

    try:
        picture = _open(data)
        width, height = picture.size
        if width * height <= MAX_PIXELS:
            picture.draft(None, (1, 1))  # a JPEG file is then decoded at an eighth of its size
            picture.load()
    except (DecompressionBombError, DecompressionBombWarning):
        raise _fault(source, TOO_MANY_PIXELS) from None
    except Exception as error:  # each of Pillow's decoders raises its own kinds
        is_header = type(error).__name__ == "UnidentifiedImageError"
        reason = "its header is not valid" if is_header else describe_error(error)
        raise _fault(source, f"is damaged, and cannot be decoded ({reason})") from None
    if width * height > MAX_PIXELS:
        raise _fault(source, TOO_MANY_PIXELS)
    if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
        raise _fault(
            source,
            f"is {width:,} by {height:,} pixels, and one side may be at most {MAX_ASPECT_RATIO} "
            "times the other; crop or pad it",
        )
    if picture.format == "TIFF":  # Pillow turns this format upright as it loads it
        return picture.size
    return (height, width) if orientation(picture) > 4 else (width, height)
