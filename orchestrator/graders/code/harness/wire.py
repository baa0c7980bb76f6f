"""Plain data between the checker and the candidate, as lines of JSON.

Whatever a line holds, reading it makes only values of built-in types, which compare honestly.
"""

import json
from collections.abc import Callable
from typing import Any

from orchestrator.graders.code.harness.mirrors import CONTAINERS, Mirrors

MAX_LINE_BYTES = 2**26
LARGE_INT = 2**64
COLLECTIONS: dict[str, Any] = {"tuple": tuple, "frozenset": frozenset}
VIEWS: dict[type[Any], str] = {
    type(getattr({}, name)()): name for name in ("keys", "values", "items")
}
NUMBERS = {"Decimal": "decimal", "Fraction": "fractions"}
MOMENTS = ("date", "time", "datetime")
PLAIN_DTYPES = "biufcSU"


class Wire:
    """Immutable data is copied, and mutable data is mirrored. Any other object stays on its own
    side, and crosses as a number that stands for it."""

    is_checker = False

    def __init__(self, reader: int, writer: int, stand_in: Callable[[int], Any]) -> None:
        self._reader, self._writer = open(reader, "rb"), open(writer, "wb")  # noqa: SIM115
        self._make_stand_in = stand_in
        self._own: dict[int, Any] = {}
        self._stand_ins: dict[int, Any] = {}
        self._numbers: dict[int, int] = {}
        """By the `id` of each stand-in."""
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
            mirrors[number].agreed = mirrors[number].contents()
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
        if kind.__module__ == "datetime" and kind.__name__ in MOMENTS:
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
        if tag in MOMENTS:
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
                return self._stand_in(content)
        raise ValueError(tag)

    def _empty(self, kind: str, arguments: list[Any]) -> Any:
        if kind == "ndarray" and self.takes_arrays:
            return __import__("numpy").zeros(*arguments)
        return CONTAINERS[kind](*arguments)

    def _stand_in(self, number: int) -> Any:
        if number not in self._stand_ins:
            self._stand_ins[number] = self._make_stand_in(number)
            self._numbers[id(self._stand_ins[number])] = number
        return self._stand_ins[number]


def _arguments(container: Any, kind: str) -> tuple[Any, ...]:
    if kind == "defaultdict":
        return (container.default_factory,)
    return ((), container.maxlen) if kind == "deque" else ()


def _as_tuples(value: Any) -> Any:
    """A list would still be empty when the array is made from it."""
    return tuple(map(_as_tuples, value)) if type(value) is list else value


def _is_method(member: tuple[str, Any]) -> bool:
    return callable(member[1]) and not member[0].startswith("_")
