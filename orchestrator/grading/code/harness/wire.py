"""Plain data between the checker and the candidate, as lines of JSON.

Whatever a line holds, reading it makes only values of built-in types, which compare honestly.
"""

import json
from collections import deque
from collections.abc import Callable
from typing import Any

MAX_LINE_BYTES = 2**26
LARGE_INT = 2**64
COLLECTIONS: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset, "deque": deque}
NUMBERS = {"Decimal": "decimal", "Fraction": "fractions"}
MOMENTS = ("date", "time", "datetime")


class Wire:
    """Any other object stays on its own side, and crosses as a number that stands for it."""

    def __init__(self, reader: int, writer: int, stand_in: Callable[[int], Any]) -> None:
        self._reader, self._writer = open(reader, "rb"), open(writer, "wb")  # noqa: SIM115
        self._make_stand_in = stand_in
        self._own: dict[int, Any] = {}
        self._stand_ins: dict[int, Any] = {}
        self._numbers: dict[int, int] = {}
        """By the `id` of each stand-in."""
        self.takes_arrays = False
        self._decoder = json.JSONDecoder(object_hook=self._decode)

    def encode(self, *message: Any) -> bytes:
        return json.dumps([self._encode(part) for part in message]).encode() + b"\n"

    def send(self, line: bytes) -> None:
        self._writer.write(line)
        self._writer.flush()

    def receive(self) -> Any:
        if not (line := self._reader.readline(MAX_LINE_BYTES)):
            raise EOFError
        return self._decoder.decode(line.decode())

    def _encode(self, value: Any) -> Any:
        kind = type(value)
        if value is None or issubclass(kind, (str, float, bool)):
            return value
        if issubclass(kind, int):  # Python refuses to read long decimals
            return value if -LARGE_INT < value < LARGE_INT else {"int": hex(value)}
        if kind.__module__ == "solution" and any(map(_is_method, vars(kind).items())):
            return self._encode_object(value)
        if issubclass(kind, list):
            return [self._encode(item) for item in value]
        if issubclass(kind, dict):
            return {"dict": [[self._encode(k), self._encode(v)] for k, v in value.items()]}
        for name, collection in COLLECTIONS.items():
            if issubclass(kind, collection):
                return {name: [self._encode(item) for item in value]}
        return self._encode_rare(value)

    def _encode_rare(self, value: Any) -> Any:
        kind = type(value)
        if issubclass(kind, (bytes, bytearray)):
            return {"bytes": value.hex()}
        if issubclass(kind, complex):
            return {"complex": [value.real, value.imag]}
        if kind is range:
            return {"range": [value.start, value.stop, value.step]}
        if NUMBERS.get(kind.__name__) == kind.__module__:
            return {kind.__name__: str(value)}
        if kind.__module__ == "numpy" and hasattr(kind, "tolist"):
            plain = self._encode(value.tolist())
            return {"array": plain} if value.ndim else plain
        if kind.__module__ == "datetime" and kind.__name__ in MOMENTS:
            return {kind.__name__: value.isoformat()}
        return self._encode_object(value)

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
        if tag in MOMENTS:
            return getattr(__import__("datetime"), tag).fromisoformat(content)
        match tag:
            case "dict":
                return dict(content)
            case "int":
                return int(content, 16)
            case "bytes":
                return bytes.fromhex(content)
            case "complex":
                return complex(*content)
            case "range":
                return range(*content)
            case "array":
                return __import__("numpy").array(content) if self.takes_arrays else content
            case "yours":
                return self._own[content]
            case "mine":
                return self._stand_in(content)
        raise ValueError(tag)

    def _stand_in(self, number: int) -> Any:
        if number not in self._stand_ins:
            self._stand_ins[number] = self._make_stand_in(number)
            self._numbers[id(self._stand_ins[number])] = number
        return self._stand_ins[number]


def _is_method(member: tuple[str, Any]) -> bool:
    return callable(member[1]) and not member[0].startswith("_")
