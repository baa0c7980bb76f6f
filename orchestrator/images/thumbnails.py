"""Makes small copies of images for a browser, which hold nothing of the file but its pixels."""

from io import BytesIO
from typing import NamedTuple

from orchestrator.errors import describe_error
from orchestrator.images.files import ImageError, pixels
from orchestrator.records import Image

THUMBNAIL_SIDE, LARGE_SIDE = 256, 1600
JPEG_QUALITY = 80
MOST_PNG_COLOURS = 4096


class Thumbnail(NamedTuple):
    media_type: str
    content: bytes


def thumbnail(image: Image, side: int = THUMBNAIL_SIDE) -> Thumbnail:
    """Fits the picture into a square, and never enlarges it. Raises `ImageError`."""
    try:
        picture = pixels(image, needed_side=side)
    except ImageError:
        raise
    except Exception as error:  # a folder from elsewhere may hold a file that was never checked
        raise ImageError(f"the image cannot be decoded ({describe_error(error)})") from None
    picture.thumbnail((side, side))
    jpeg, png = BytesIO(), BytesIO()
    picture.save(jpeg, "JPEG", quality=JPEG_QUALITY)
    if picture.getcolors(MOST_PNG_COLOURS):  # a drawing stays sharp, unless that costs much
        picture.save(png, "PNG")
        if png.tell() <= 2 * jpeg.tell():
            return Thumbnail("image/png", png.getvalue())
    return Thumbnail("image/jpeg", jpeg.getvalue())
