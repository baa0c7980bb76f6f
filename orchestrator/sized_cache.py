"""A cache with a limit on the total size of its values."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Generic, TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")


class SizedCache(Generic[Key, Value]):
    """Drops the least recently used values. Any thread may use it."""

    def __init__(self, max_size: int, size_of: Callable[[Value], int] = lambda _: 1) -> None:
        self._max_size, self._size_of = max_size, size_of
        self._values: OrderedDict[Key, Value] = OrderedDict()
        self._size = 0
        self._lock = threading.RLock()

    def put(self, key: Key, value: Value) -> None:
        with self._lock:
            self.remove(key)
            self._values[key] = value
            self._size += self._size_of(value)
            while self._size > self._max_size:
                self.remove(next(iter(self._values)))

    def get(self, key: Key) -> Value | None:
        with self._lock:
            if key in self._values:
                self._values.move_to_end(key)
            return self._values.get(key)

    def remove(self, key: Key) -> None:
        with self._lock:
            if key in self._values:
                self._size -= self._size_of(self._values.pop(key))
