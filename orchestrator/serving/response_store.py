"""Keeps earlier replies, for clients that refer to them by id instead of sending them back."""

import json
import secrets
from typing import Any, NamedTuple

from orchestrator.records import Image
from orchestrator.serving.client_images import file_size
from orchestrator.serving.http_server import MAX_BODY_BYTES, ApiError, Json
from orchestrator.sized_cache import SizedCache

MAX_STORED_BYTES = 64 * 2**20
MAX_STORED_IMAGE_BYTES = 256 * 2**20
_IMAGE_KEY = secrets.token_hex(8)
"""The key of a reference to an image, which no client's own data has."""


class Stored(NamedTuple):
    value: Any
    size: int
    """That of its JSON, without its images."""


class ResponseStore:
    """Holds values as JSON and each of their images once, and drops the least recently used. Any
    thread may use it."""

    def __init__(self) -> None:
        self._values = SizedCache[str, bytes](MAX_STORED_BYTES, len)
        self._images = SizedCache[str, Image](MAX_STORED_IMAGE_BYTES, file_size)

    def put(self, name: str, value: Any) -> None:
        text = json.dumps(value, ensure_ascii=False, default=self._reference)
        self._values.put(name, text.encode(errors="surrogatepass"))

    def get(self, name: str) -> Stored | None:
        """A value is gone as soon as one of its images is."""
        if (content := self._values.get(name)) is None:
            return None
        try:
            return Stored(json.loads(content, object_hook=self._resolved), len(content))
        except LookupError:
            return None

    def remove(self, name: str) -> None:
        self._values.remove(name)

    def _reference(self, image: Image) -> Json:
        self._images.put(image.sha256, image)
        return {_IMAGE_KEY: image.sha256}

    def _resolved(self, value: Json) -> Json | Image:
        if _IMAGE_KEY not in value:
            return value
        if not (image := self._images.get(value[_IMAGE_KEY])):
            raise LookupError
        return image


def limit_recalled(size: int) -> None:
    """A small request could otherwise stand for a conversation of any size."""
    if size > MAX_BODY_BYTES:
        message = f"what the request refers to is larger than {MAX_BODY_BYTES:,} bytes"
        raise ApiError(413, message, "request_too_large")
