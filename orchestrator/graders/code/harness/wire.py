"""Sends plain data between the checker and the candidate, as lines of JSON.

Whatever a line holds, decoding it makes only values of built-in types, which compare honestly.

A mutable value is mirrored: each process has a copy, known by a number. Every message carries the
contents of the copies that its sender has changed, so both sides behave as if they shared it.
"""

import ctypes
import json
import operator
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from itertools import count
from typing import Any

MAX_LINE_BYTES = 2**26
LARGE_INT = 2**64
COLLECTIONS: dict[str, Any] = {"tuple": tuple, "frozenset": frozenset}
VIEWS: dict[type[Any], str] = {
    type(getattr({}, name)()): name for name in ("keys", "values", "items")
}
NUMBERS = {"Decimal": "decimal", "Fraction": "fractions"}
DATE_TYPES = ("date", "time", "datetime")
PLAIN_DTYPES = "biufcSU"

# A subclass comes before its base.
CONTAINERS: dict[str, Any] = {
    "list": list, "OrderedDict": OrderedDict, "Counter": Counter, "defaultdict": defaultdict,
    "dict": dict, "set": set, "deque": deque, "bytearray": bytearray,
}  # fmt: skip
POINTER_BYTES = ctypes.sizeof(ctypes.c_void_p)
LONG_LIST = 64


class Wire:
    """Immutable data is copied, and mutable data is mirrored. Any other object stays on its own
    side, and the other side gets a proxy."""

    is_checker = False

    def __init__(self, reader: int, writer: int, make_proxy: Callable[[int], Any]) -> None:
        self._reader, self._writer = open(reader, "rb"), open(writer, "wb")  # noqa: SIM115
        self._make_proxy = make_proxy
        self._own: dict[int, Any] = {}
        self._proxies: dict[int, Any] = {}
        self._numbers: dict[int, int] = {}
        """By the `id` of each proxy."""
        self._mirrors = Mirrors(self.is_checker)
        self._unannounced: list[Any] = []
        """How to make the other side's copies of new mirrors."""
        self._unsent: list[int] = []
        """The mirrors whose contents the next message has to carry."""
        self.takes_arrays = False
        """Whether the tests use NumPy. If not, they get an array as a list."""
        self._decoder = json.JSONDecoder(object_hook=self._decode)

    def encode(self, *message: Any) -> bytes:
        """The line has the new mirrors, the contents of those that are new or have changed, the
        message, and the mirrors to drop. It is read in that order, so values may form cycles."""
        mirrors = self._mirrors.by_number
        self._unsent = [number for number, mirror in mirrors.items() if mirror.has_changed()]
        parts = [self._encode(part) for part in message]
        # The list grows as the contents are encoded.
        fills = [self._encode_contents(number) for number in self._unsent]
        for number in self._unsent:
            mirrors[number].synced = mirrors[number].contents()
        new, self._unannounced = self._unannounced, []
        # Inner values are filled first, since the hash of a key may depend on its attributes.
        return json.dumps([new, fills[::-1], parts, self._mirrors.drop_unused()]).encode() + b"\n"

    def send(self, line: bytes) -> None:
        self._writer.write(line)
        self._writer.flush()

    def receive(self) -> Any:
        if not (line := self._reader.readline(MAX_LINE_BYTES)):
            raise EOFError
        _, _, message, dropped = self._decoder.decode(line.decode())
        for number in dropped:
            self._mirrors.drop(number)
        return message

    def _encode_contents(self, number: int) -> Any:
        contents = self._mirrors.by_number[number].contents()
        return {"fill": [number, [self._encode(item) for item in contents]]}

    def _encode(self, value: Any) -> Any:
        kind = type(value)
        if value is None or issubclass(kind, (str, float, bool)):
            return value
        if issubclass(kind, int):  # Python refuses to read long decimals
            return value if -LARGE_INT < value < LARGE_INT else {"int": hex(value)}
        if (number := self._mirrors.number_of(value)) is not None:
            return {"mirror": number}
        if kind.__module__ == "solution" and any(map(_is_method, vars(kind).items())):
            return self._encode_object(value)
        for name, container in CONTAINERS.items():
            if issubclass(kind, container):
                return self._mirror(value, name, *_arguments(value, name))
        for name, collection in COLLECTIONS.items():
            if issubclass(kind, collection):
                return {name: [self._encode(item) for item in value]}
        return self._encode_rare(value)

    def _mirror(self, value: Any, kind: str, *arguments: Any) -> Any:
        """`arguments` say how to make an empty one."""
        encoded = [self._encode(argument) for argument in arguments]
        number = self._mirrors.add(value, kind)
        self._unannounced.append({"new": [number, kind, *encoded]})
        self._unsent.append(number)
        return {"mirror": number}

    def _encode_rare(self, value: Any) -> Any:
        kind = type(value)
        if issubclass(kind, bytes):
            return {"bytes": value.hex()}
        if issubclass(kind, complex):
            return {"complex": [value.real, value.imag]}
        if kind is range:
            return {"range": [value.start, value.stop, value.step]}
        for view, name in VIEWS.items():
            if issubclass(kind, view):
                return {name: [self._encode(item) for item in value]}
        if NUMBERS.get(kind.__name__) == kind.__module__:
            return {kind.__name__: str(value)}
        if kind.__module__ == "numpy" and hasattr(kind, "tolist"):
            return self._encode_array(value)
        if kind.__module__ == "datetime" and kind.__name__ in DATE_TYPES:
            return {kind.__name__: value.isoformat()}
        return self._encode_object(value)

    def _encode_array(self, value: Any) -> Any:
        if not (value.ndim and self.takes_arrays):
            return self._encode(value.tolist())
        if value.dtype.kind in PLAIN_DTYPES:
            return self._mirror(value, "ndarray", value.shape, value.dtype.str)
        return {"array": self._encode(_as_tuples(value.tolist()))}

    def _encode_object(self, value: Any) -> Any:
        if id(value) in self._numbers:
            return {"yours": self._numbers[id(value)]}
        self._own[id(value)] = value
        return {"mine": id(value)}

    def _decode(self, tagged: dict[str, Any]) -> Any:
        ((tag, content),) = tagged.items()
        if tag in COLLECTIONS:
            return COLLECTIONS[tag](content)
        if tag in NUMBERS:
            return getattr(__import__(NUMBERS[tag]), tag)(content)
        if tag in DATE_TYPES:
            return getattr(__import__("datetime"), tag).fromisoformat(content)
        match tag:
            case "new":
                number, kind, *arguments = content
                return self._mirrors.add(self._empty(kind, arguments), kind, number)
            case "fill":
                return self._mirrors.by_number[content[0]].fill(content[1])
            case "mirror":
                return self._mirrors.by_number[content].value
            case "int":
                return int(content, 16)
            case "bytes":
                return bytes.fromhex(content)
            case "complex":
                return complex(*content)
            case "range":
                return range(*content)
            case "keys":
                return dict.fromkeys(content).keys()
            case "values":
                return dict(enumerate(content)).values()
            case "items":
                return dict(content).items()
            case "array" if self.takes_arrays:
                return __import__("numpy").array(content)
            case "yours":
                return self._own[content]
            case "mine":
                return self._proxy(content)
        raise ValueError(tag)

    def _empty(self, kind: str, arguments: list[Any]) -> Any:
        if kind == "ndarray" and self.takes_arrays:
            return __import__("numpy").zeros(*arguments)
        return CONTAINERS[kind](*arguments)

    def _proxy(self, number: int) -> Any:
        if number not in self._proxies:
            self._proxies[number] = self._make_proxy(number)
            self._numbers[id(self._proxies[number])] = number
        return self._proxies[number]


def _arguments(container: Any, kind: str) -> tuple[Any, ...]:
    if kind == "defaultdict":
        return (container.default_factory,)
    return ((), container.maxlen) if kind == "deque" else ()


def _as_tuples(value: Any) -> Any:
    """A list would still be empty when the array is made from it."""
    return tuple(map(_as_tuples, value)) if type(value) is list else value


def _is_method(member: tuple[str, Any]) -> bool:
    return callable(member[1]) and not member[0].startswith("_")


class Mirror:
    """This side's copy. Its `kind` is one of `CONTAINERS`, `ndarray` or `instance`."""

    __slots__ = ("kind", "synced", "value")

    def __init__(self, value: Any, kind: str) -> None:
        self.value, self.kind = value, kind
        self.synced: list[Any] | None = None
        """The contents as of the last message."""

    def contents(self) -> list[Any]:
        """The items, one level deep. For a mapping, its keys and then its values."""
        if self.kind == "ndarray":
            return [self.value.tobytes()]
        held = vars(self.value) if self.kind == "instance" else self.value
        return [*held, *held.values()] if isinstance(held, dict) else list(held)

    def has_changed(self) -> bool:
        contents = self.value if type(self.value) is list else self.contents()
        if self.synced is None or len(contents) != len(self.synced):
            return True
        if self.kind == "ndarray":
            return bool(contents != self.synced)
        # Equality would miss a 1 that has become 1.0, or a row that was replaced by its copy.
        if len(contents) < LONG_LIST:
            return any(map(operator.is_not, contents, self.synced))
        return _addresses(contents) != _addresses(self.synced)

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
            if list(value) != contents[:half]:  # clearing would break a loop over it
                value.clear()
            for key, item in zip(contents[:half], contents[half:], strict=True):
                value[key] = item
        else:
            value.clear()
            (value.update if self.kind == "set" else value.extend)(contents)
        self.synced = self.contents()


def _addresses(items: list[Any]) -> bytes:
    """The addresses of a list's items, read from CPython's own array.

    A Python loop is so much slower that a solution with a long list would time out.
    """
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
                inner = map(self._numbers.get, map(id, self.by_number[number].synced or ()))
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
