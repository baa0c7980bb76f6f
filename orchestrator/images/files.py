"""Reads image files, and gives their pixels as a person would see them."""

import base64
import hashlib
from io import BytesIO
from pathlib import Path
from typing import TYPE_CHECKING

from orchestrator.errors import InputError, describe_error, require_extra
from orchestrator.records import Image

if TYPE_CHECKING:
    import PIL.Image

MAX_BYTES = 32 * 2**20
MAX_PIXELS = 64_000_000
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")


class ImageError(InputError):
    """An image is missing, damaged or too large. The caller adds where it came from."""


def read_image(source: "bytes | Path | PIL.Image.Image") -> Image:
    """Checks the whole file. An image that is read from a path keeps only the path."""
    require_extra("vision", "PIL")
    if not isinstance(source, bytes | Path):
        source = encode_png(source)
    data = _content(source)
    media_type, picture = _decode(data)
    return Image(hashlib.sha256(data).hexdigest(), media_type, *picture.size, source)


def file_content(image: Image) -> bytes:
    data = _content(image.source)
    if isinstance(image.source, Path) and hashlib.sha256(data).hexdigest() != image.sha256:
        raise ImageError(f"{image.source} has changed since it was read")
    return data


def pixels(image: Image) -> "PIL.Image.Image":
    """The picture in RGB, upright, and on white where it is transparent."""
    return _decode(file_content(image))[1]


def encode_png(picture: "PIL.Image.Image") -> bytes:
    buffer = BytesIO()
    _as_seen(picture).save(buffer, "PNG")
    return buffer.getvalue()


def data_url(image: Image) -> str:
    """For another program, which is to see the same `pixels`."""
    return f"data:image/png;base64,{base64.b64encode(encode_png(pixels(image))).decode()}"


def read_data_url(url: str) -> Image:
    """Any other URL is refused, and never fetched."""
    header, _, payload = url.partition(",")
    if not (header.startswith("data:") and header.endswith(";base64")):
        raise ImageError("an image must be a `data:` URL in Base64, since rlrun fetches no URL")
    try:
        return read_image(base64.b64decode(payload))
    except ValueError as error:
        raise ImageError(f"the image's Base64 is damaged ({error})") from None


def _content(source: bytes | Path) -> bytes:
    if isinstance(source, Path):
        try:
            with source.open("rb") as file:
                source = file.read(MAX_BYTES + 1)
        except OSError as error:
            raise ImageError(f"cannot read the image {source}: {error.strerror}") from None
    if len(source) > MAX_BYTES:
        raise ImageError(f"the image's file is over the limit of {MAX_BYTES >> 20} MiB")
    return source


def _decode(data: bytes) -> tuple[str, "PIL.Image.Image"]:
    import PIL.Image

    try:
        picture = PIL.Image.open(BytesIO(data), formats=FORMATS)
        if picture.width * picture.height <= MAX_PIXELS:
            return picture.get_format_mimetype() or "", _as_seen(picture)
    except Exception as error:  # each of Pillow's decoders raises its own kinds
        raise ImageError(f"the image cannot be decoded ({describe_error(error)})") from None
    raise ImageError(f"the image has over {MAX_PIXELS:,} pixels")


def _as_seen(picture: "PIL.Image.Image") -> "PIL.Image.Image":
    import PIL.Image
    import PIL.ImageOps

    upright = PIL.ImageOps.exif_transpose(picture)
    if not upright.has_transparency_data:
        return upright.convert("RGB")
    white = PIL.Image.new("RGBA", upright.size, "white")
    return PIL.Image.alpha_composite(white, upright.convert("RGBA")).convert("RGB")
