"""The process that runs the model's code. Nothing here is trusted: that code can change it."""

import builtins
import operator
import os
import sys
from contextlib import suppress
from types import ModuleType
from typing import Any, NoReturn

from orchestrator.graders.code.harness.loading import load_solution
from orchestrator.graders.code.harness.wire import Wire

NOBODY = 65534


class CandidateWire(Wire):
    """Also accepts built-in types, and the tests' instances and iterators."""

    def _decode(self, tagged: dict[str, Any]) -> Any:
        if "builtin" in tagged:
            return getattr(builtins, tagged["builtin"])
        if "iterator" in tagged:  # a function that gives the next item in a tuple, if there is one
            return (item for (item,) in iter(tagged["iterator"], ()))
        return super()._decode(tagged)

    def _empty(self, kind: str, arguments: list[Any]) -> Any:
        if kind != "instance":
            return super()._empty(kind, arguments)
        (name,) = arguments
        return object.__new__(vars(sys.modules["solution"]).get(name) or type(name, (), {}))


class Candidate:
    def __init__(self, reader: int, writer: int) -> None:
        self._wire = CandidateWire(reader, writer, lambda number: self._callback())
        self._module = sys.modules["solution"] = ModuleType("solution")

    def serve(self) -> NoReturn:
        while True:
            self._answer(*self._wire.receive())

    def _answer(self, operation: str, target: Any, *operands: Any) -> None:
        try:
            result = self._perform(operation, target, *operands)
            arguments = operands[0] if operation == "call" else ()
            # Even an argument that crossed as a copy must come back as itself.
            position = next((n for n, each in enumerate(arguments) if each is result), None)
            reply = self._wire.encode("returned", result if position is None else None, position)
        except Exception as error:
            kinds = [kind.__name__ for kind in type(error).__mro__]
            reply = self._wire.encode("raised", kinds, str(error)[:200])
        self._wire.send(reply)

    def _perform(self, operation: str, target: Any, *operands: Any) -> Any:
        match operation:
            case "load":
                (self._wire.takes_arrays,) = operands
                load_solution(*target)
                return None
            case "name":
                return vars(self._module)[target]
            case "call":
                return target(*operands[0], **dict(operands[1:]))
            case "next":
                return next(([item] for item in target), [])
        functions: dict[str, Any] = {
            "getattr": getattr, "setattr": setattr, "bool": bool, "len": len, "iter": iter,
            "str": str, "getitem": operator.getitem, "setitem": operator.setitem,
            "delitem": operator.delitem,
        }  # fmt: skip
        return functions[operation](target, *operands)

    def _callback(self) -> Any:
        """A function of the tests, which runs on their side."""

        def callback(*arguments: Any, **keywords: Any) -> Any:
            self._wire.send(self._wire.encode("callback", callback, (arguments, keywords)))
            while (message := self._wire.receive())[0] != "returned":
                self._answer(*message)
            return message[1]

        return callback


def become_candidate(reader: int, writer: int) -> NoReturn:
    try:
        nothing = os.open(os.devnull, os.O_RDWR)
        for stream in (0, 1, 2):
            os.dup2(nothing, stream)
        if os.getuid() == 0 and _anyone_can_read(os.__file__):  # root could read the checker
            with suppress(PermissionError):  # a root without capabilities could not
                os.setgroups([])
                os.setgid(NOBODY)
                os.setuid(NOBODY)
        Candidate(reader, writer).serve()
    finally:
        os._exit(1)


def _anyone_can_read(path: str) -> bool:
    parent = os.path.dirname(path)
    return parent == path or (bool(os.stat(parent).st_mode & 1) and _anyone_can_read(parent))
