"""The model's code as the tests see it: at the far end of a wire."""

import builtins
import copy
from collections.abc import Callable, Iterator
from itertools import islice
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType
from typing import Any

from orchestrator.graders.code.harness.wire import Wire


class Broken(BaseException):
    """The candidate ended or spoke out of turn. No `except Exception` of a test may hide that."""


class CheckerWire(Wire):
    """Sends the tests' own objects, such as the nodes of a list, as mirrors."""

    is_checker = True

    def _encode_object(self, value: Any) -> Any:
        if isinstance(value, type) and value.__module__ == "builtins":
            return {"builtin": value.__name__}
        if type(value).__module__ == "tests" and not callable(value):
            vars(value)  # raises now if it has only slots, which would spoil every later message
            return self._mirror(value, "instance", type(value).__name__)
        if isinstance(value, Iterator) and type(value) is not Remote:
            return {"iterator": self._encode(lambda: tuple(islice(value, 1)))}
        return super()._encode_object(value)


class Solution:
    def __init__(
        self, reader: int, writer: int, job: dict[str, Any], on_start: Callable[[], None]
    ) -> None:
        self._wire = CheckerWire(reader, writer, lambda _: Remote(self))
        self._wire.takes_arrays = any("numpy" in source for source, _ in job["steps"])
        self.job = job
        self._on_start = on_start
        self.has_started = False
        self.failure = ""

    def named(self, name: str) -> Any:
        """The code is run only now, so that whatever fails earlier is the tests' own fault."""
        if not self.has_started:
            self.has_started = True
            self._on_start()
            try:
                self.ask("load", self.job["code"], self._wire.takes_arrays)
            except Exception as error:
                self.failure = f"the code does not load: {type(error).__name__}: {error}"
        try:
            return self.ask("name", name)
        except Exception:
            self.failure = f"the reply does not define `{name}`"
            raise Broken(self.failure) from None

    def ask(self, *request: Any) -> Any:
        line = self._wire.encode(*request)
        while True:
            kind, value, more = self._exchange(line)
            if kind == "raised":
                raise _like(value, more)
            if kind == "returned":
                return value if more is None else request[2][more]  # one of the arguments
            if type(value) not in (FunctionType, BuiltinFunctionType, MethodDescriptorType, type):
                raise TypeError(f"the tests can't hand over a {type(value).__name__}")
            line = self._wire.encode("returned", value(*more[0], **more[1]))

    def _exchange(self, line: bytes) -> tuple[str, Any, Any]:
        if not self.failure:
            try:
                self._wire.send(line)
                kind, value, more = self._wire.receive()
                if kind in ("returned", "raised", "callback"):
                    return kind, value, more
                raise ValueError(kind)
            except (EOFError, BrokenPipeError):
                self.failure = "the code ended its process"
            except Exception:
                self.failure = "the code sent something that is not plain data"
        raise Broken(self.failure)


class Remote:
    """An object of the candidate's. It has no comparison or arithmetic: those would show the
    candidate what is expected, and let it give the verdict."""

    __slots__ = ("__ask", "__job")

    def __init__(self, solution: Solution) -> None:
        object.__setattr__(self, "_Remote__ask", solution.ask)
        object.__setattr__(self, "_Remote__job", solution.job)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if self.__job["in_place"]:
            return self.__ask("call", self, arguments, *keywords.items())
        copies, keywords = tuple(map(_copied, arguments)), _copied(keywords)
        # One that returns nothing was called for what it does to its arguments.
        if (result := self.__ask("call", self, copies, *keywords.items())) is None:
            _update(arguments, copies)
        return result

    def __deepcopy__(self, memo: Any) -> "Remote":
        return self

    def __getattr__(self, name: str) -> Any:
        # Libraries ask for special names to learn how to compare.
        if name.startswith("__") or name in self.__job["refused"]:
            raise AttributeError(name)
        return self.__ask("getattr", self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        self.__ask("setattr", self, name, value)

    def __getitem__(self, key: Any) -> Any:
        return self.__ask("getitem", self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.__ask("setitem", self, key, value)

    def __delitem__(self, key: Any) -> None:
        self.__ask("delitem", self, key)

    def __bool__(self) -> bool:
        return bool(self.__ask("bool", self))

    def __len__(self) -> int:
        return int(self.__ask("len", self))

    def __str__(self) -> str:
        return str(self.__ask("str", self))

    def __repr__(self) -> str:
        return "<an object that is not plain data>"

    def __next__(self) -> Any:
        return next(iter(self.__ask("next", self)))

    def __iter__(self) -> Iterator[Any]:
        iterator = self.__ask("iter", self)
        while items := self.__ask("next", iterator):
            yield items[0]


def _like(kinds: list[str], message: str) -> Exception:
    """The nearest built-in exception, so that a test can expect one."""
    for name in kinds:
        kind = getattr(builtins, name, None)
        # StopIteration would end a test's loop early and unnoticed.
        if isinstance(kind, type) and issubclass(kind, Exception) and "Stop" not in name:
            try:
                return kind(str(message))
            except TypeError:  # it takes other arguments
                continue
    return Exception(str(message))


def _copied(value: Any) -> Any:
    return copy.deepcopy(value) if isinstance(value, (list, dict, set)) else value


def _update(arguments: tuple[Any, ...], copies: tuple[Any, ...]) -> None:
    for own, changed in zip(arguments, copies, strict=True):
        if own is not changed:
            own.clear()
            (own.extend if isinstance(own, list) else own.update)(changed)
