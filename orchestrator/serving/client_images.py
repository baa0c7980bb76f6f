"""Reads the images in a client's request. Only Base64 is read, and never a URL or a file."""

import hashlib
import json
import re
from typing import Any

from orchestrator.errors import InputError
from orchestrator.images.files import file_content
from orchestrator.images.values import image_of_part, is_image_part
from orchestrator.records import Image
from orchestrator.serving.http_server import MAX_BODY_BYTES, ApiError, Json, invalid_value
from orchestrator.sized_cache import SizedCache

MAX_BYTES_WITH_IMAGES = 64 * 2**20
MAX_IMAGES = 500
MAX_TOTAL_PIXELS = 512_000_000
"""A small file can hold many pixels, each of which takes time to decode."""
PLAIN_DETAILS = (None, "auto", "high")

_BASE64 = re.compile(rb'(?:;base64,|"data":\s*")[^"]*')


def file_size(image: Image) -> int:
    return len(file_content(image))


# A client sends a conversation's images again with every turn.
_recent = SizedCache[bytes, Image](128 * 2**20, file_size)


class ClientImages:
    """The images of one request, and their limits. Its methods raise `ApiError`."""

    def __init__(self, body: bytes) -> None:
        """Refuses a body that is far too large before it is parsed, which takes much memory."""
        self._text_bytes, self._count, self._pixels = len(body), 0, 0
        self.ignored: set[str] = set()
        """The parameters of image parts that have no effect."""
        if len(body) > MAX_BODY_BYTES:
            _limit_text(len(body) - sum(m.end() - m.start() for m in _BASE64.finditer(body)))

    def read(self, fields: Any) -> None:
        """Puts an `Image` into each image part of the parsed body, in any of the chat APIs."""
        for key in ("messages", "input") if isinstance(fields, dict) else ():
            self._visit(fields.get(key), key)
        _limit_text(self._text_bytes)

    def _visit(self, value: Any, path: str) -> None:
        if isinstance(value, list):
            for number, each in enumerate(value):
                self._visit(each, f"{path}.{number}")
        elif is_image_part(value):
            self._read_part(value, path)
        elif isinstance(value, dict):
            if listed := "role" in value and value.get("images"):  # as Ollama has them
                values = listed if isinstance(listed, list) else [listed]
                value["images"] = [{"type": "image", "image": each} for each in values]
            for key in ("content", "output", "images"):
                if isinstance(inner := value.get(key), list | dict):
                    self._visit(inner, f"{path}.{key}")

    def _read_part(self, part: Json, path: str) -> None:
        if (count := self._count + 1) > MAX_IMAGES:
            raise _too_large(f"the request has more than {MAX_IMAGES} images")
        written = json.dumps(part).encode()
        if not (image := _recent.get(key := hashlib.sha256(written).digest())):
            try:
                _recent.put(key, image := image_of_part(part))
            except InputError as error:
                raise invalid_value(path, str(error)) from None
        self._count, self._pixels = count, self._pixels + image.width * image.height
        self._text_bytes -= len(written)
        if self._pixels > MAX_TOTAL_PIXELS:
            raise _too_large(f"the request's images have more than {MAX_TOTAL_PIXELS:,} pixels")
        holder = inner if isinstance(inner := part.get("image_url"), dict) else part
        if holder.get("detail") not in PLAIN_DETAILS:
            self.ignored.add("detail")
        kind = part["type"]
        part.clear()
        part |= {"type": kind, "image": image}


def _limit_text(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise _too_large(f"the body is larger than {MAX_BODY_BYTES:,} bytes, apart from any images")


def _too_large(message: str) -> ApiError:
    return ApiError(413, message, "request_too_large")
