"""Writes the images of messages as OpenAI's API takes them."""

import math
from collections.abc import Iterable
from io import BytesIO
from typing import Any

from orchestrator.images.files import as_data_url, pixels
from orchestrator.images.messages import Piece, pieces_of, with_content_parts, with_pieces
from orchestrator.records import Image, Message
from orchestrator.sized_cache import SizedCache

LARGE_PHOTO_PIXELS = 1_000_000
"""A larger photo goes as JPEG, since providers would refuse the size of its PNG."""
PHOTO_TYPES = ("image/jpeg", "image/webp")
JPEG_QUALITY = 95

# A group's episodes, and each of their turns, send the same images.
_urls: SizedCache[tuple[Image, int | None], str] = SizedCache(64 * 2**20, len)


def with_image_parts(messages: Iterable[Message], max_pixels: int | None = None) -> list[Message]:
    """Gives each image as a data URL, upright, on white and without its file's metadata."""

    def part(image: Image) -> dict[str, Any]:
        if not (url := _urls.get((image, max_pixels))):
            _urls.put((image, max_pixels), url := _data_url(image, max_pixels))
        return {"type": "image_url", "image_url": {"url": url}}

    return [with_content_parts(each, part) for each in _images_from_the_user(messages)]


def _images_from_the_user(messages: Iterable[Message]) -> list[Message]:
    """The API takes images only from the user, and no message between a call and its result. Any
    other image therefore leaves a label behind, and follows under that label as soon as it may."""
    sent: list[Message] = []
    moved: list[Piece] = []
    count = 0
    for given in messages:
        message, role = given, given["role"]
        if moved and role == "user":
            message, moved = with_pieces(given, [*moved, *pieces_of(given)]), []
        elif moved and role == "assistant":
            sent.append(with_pieces({"role": "user"}, moved))
            moved = []
        if role != "user" and given.get("images"):
            pieces = pieces_of(given)
            for number, piece in enumerate(pieces):
                if isinstance(piece, Image):
                    count += 1
                    pieces[number] = label = f"[image {count}]"
                    moved += [label, piece]
            message = with_pieces(given, pieces)
        sent.append(message)
    return [*sent, with_pieces({"role": "user"}, moved)] if moved else sent


def _data_url(image: Image, max_pixels: int | None) -> str:
    picture, content = pixels(image), BytesIO()
    if max_pixels and picture.width * picture.height > max_pixels:
        scale = math.sqrt(max_pixels / (picture.width * picture.height))
        width, height = (min(max(1, int(side * scale)), max_pixels) for side in picture.size)
        picture = picture.resize((width, height))
    is_large = picture.width * picture.height > LARGE_PHOTO_PIXELS
    kind = "jpeg" if is_large and image.media_type in PHOTO_TYPES else "png"
    picture.save(content, kind, quality=JPEG_QUALITY)
    return as_data_url(f"image/{kind}", content.getvalue())
