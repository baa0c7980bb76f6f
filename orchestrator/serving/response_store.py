"""Keeps earlier replies, for clients that refer to them by id instead of sending them back."""

import json
import threading
from collections import OrderedDict
from typing import Any

from orchestrator.serving.http_server import MAX_BODY_BYTES, ApiError

MAX_STORED_BYTES = 64 * 2**20


class ResponseStore:
    """Holds values as JSON, and drops the least recently used. Any thread may use it."""

    def __init__(self) -> None:
        self._values: OrderedDict[str, bytes] = OrderedDict()
        self._size = 0
        self._lock = threading.RLock()

    def put(self, name: str, value: Any) -> None:
        content = json.dumps(value, ensure_ascii=False).encode(errors="surrogatepass")
        with self._lock:
            self.remove(name)
            self._values[name] = content
            self._size += len(content)
            while self._size > MAX_STORED_BYTES:
                self.remove(next(iter(self._values)))

    def get(self, name: str) -> bytes | None:
        with self._lock:
            if name in self._values:
                self._values.move_to_end(name)
            return self._values.get(name)

    def remove(self, name: str) -> None:
        with self._lock:
            self._size -= len(self._values.pop(name, b""))


def limit_recalled(size: int) -> None:
    """A small request could otherwise stand for a conversation of any size."""
    if size > MAX_BODY_BYTES:
        message = f"what the request refers to is larger than {MAX_BODY_BYTES:,} bytes"
        raise ApiError(413, message, "request_too_large")
