"""Mutable values that both the tests and the solution hold, each in its own process.

Each side has a copy, known by a number. Every message carries the new contents of the copies that
its sender has changed, so both sides behave as if they held one object.
"""

import ctypes
import operator
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from itertools import count
from typing import Any

# A subclass comes before its base.
CONTAINERS: dict[str, Any] = {
    "list": list, "OrderedDict": OrderedDict, "Counter": Counter, "defaultdict": defaultdict,
    "dict": dict, "set": set, "deque": deque, "bytearray": bytearray,
}  # fmt: skip
POINTER_BYTES = ctypes.sizeof(ctypes.c_void_p)
LONG_LIST = 64


class Mirror:
    """This side's copy. Its `kind` is one of `CONTAINERS`, `ndarray` or `instance`."""

    __slots__ = ("agreed", "kind", "value")

    def __init__(self, value: Any, kind: str) -> None:
        self.value, self.kind = value, kind
        self.agreed: list[Any] | None = None
        """The contents that the other side knows of."""

    def contents(self) -> list[Any]:
        """One level deep. Those of a mapping are its keys and then its values."""
        if self.kind == "ndarray":
            return [self.value.tobytes()]
        held = vars(self.value) if self.kind == "instance" else self.value
        return [*held, *held.values()] if isinstance(held, dict) else list(held)

    def has_changed(self) -> bool:
        contents = self.value if type(self.value) is list else self.contents()
        if self.agreed is None or len(contents) != len(self.agreed):
            return True
        if self.kind == "ndarray":
            return bool(contents != self.agreed)
        # Equality would miss a 1 that has become 1.0, or a row that was replaced by its copy.
        if len(contents) < LONG_LIST:
            return any(map(operator.is_not, contents, self.agreed))
        return _addresses(contents) != _addresses(self.agreed)

    def fill(self, contents: list[Any]) -> None:
        value, half = self.value, len(contents) // 2
        if self.kind == "ndarray":
            flat = sys.modules["numpy"].frombuffer(contents[0], value.dtype)
            value[...] = flat.reshape(value.shape)
        elif self.kind == "instance":
            pairs = zip(contents[:half], contents[half:], strict=True)
            vars(value).clear()
            # An attribute that hid a method would let the solution replace the tests' code.
            vars(value).update(p for p in pairs if not callable(getattr(type(value), p[0], None)))
        elif isinstance(value, dict):
            if list(value) != contents[:half]:  # else a loop over it may go on
                value.clear()
            for key, item in zip(contents[:half], contents[half:], strict=True):
                value[key] = item
        else:
            value.clear()
            (value.update if self.kind == "set" else value.extend)(contents)
        self.agreed = self.contents()


def _addresses(items: list[Any]) -> bytes:
    """Those of the items, read from CPython's own array. A loop over them is so much slower that
    a solution which keeps a long list would run out of time when it is called often."""
    field = id(items) + list.__basicsize__ - 2 * POINTER_BYTES  # `ob_item`, the last but one
    return ctypes.string_at(ctypes.c_size_t.from_address(field).value, len(items) * POINTER_BYTES)


class Mirrors:
    def __init__(self, is_checker: bool) -> None:
        self.by_number: dict[int, Mirror] = {}
        self._numbers: dict[int, int] = {}
        """By the `id` of each value."""
        self._unused_numbers = count(int(is_checker), 2)
        self._is_checker = is_checker

    def number_of(self, value: Any) -> int | None:
        return self._numbers.get(id(value))

    def add(self, value: Any, kind: str, number: int | None = None) -> int:
        number = next(self._unused_numbers) if number is None else number
        if number in self.by_number:
            raise ValueError(number)
        self.by_number[number], self._numbers[id(value)] = Mirror(value, kind), number
        return number

    def drop(self, number: int) -> None:
        del self._numbers[id(self.by_number.pop(number).value)]

    def drop_unused(self) -> list[int]:
        """Drops the values that this side no longer holds, and gives their numbers. Otherwise each
        call would have to look for changes in the arguments and results of all earlier calls."""
        dropped, waiting = [], list(reversed(self.by_number))
        while waiting:
            if self._is_unused(number := waiting.pop()):
                inner = map(self._numbers.get, map(id, self.by_number[number].agreed or ()))
                waiting += [each for each in inner if each is not None]
                del inner  # it holds the contents
                self.drop(number)
                dropped.append(number)
        return dropped

    def _is_unused(self, number: int) -> bool:
        mirror = self.by_number.get(number)
        # The solution may yet give an instance back, and only the original has the tests' class.
        if mirror is None or (self._is_checker and mirror.kind == "instance"):
            return False
        return sys.getrefcount(mirror.value) <= 2  # the mirror's reference, and this call's
