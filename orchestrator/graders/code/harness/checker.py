"""The process that runs the tests and reports the results. It never runs the model's code."""

import builtins
import copy
import ctypes
import json
import os
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from types import BuiltinFunctionType, CoroutineType, FunctionType, MethodDescriptorType, ModuleType
from typing import Any

from orchestrator.graders.code.harness.candidate import become_candidate
from orchestrator.graders.code.harness.wire import Wire

PR_SET_DUMPABLE = 4
TESTS_FILE = "tests.py"


class CandidateLost(BaseException):
    """The candidate exited or broke the protocol. A test's `except Exception` cannot hide it."""


class CheckerWire(Wire):
    """Sends the tests' own objects, such as the nodes of a list, as mirrors."""

    is_checker = True

    def _encode_object(self, value: Any) -> Any:
        if isinstance(value, type) and value.__module__ == "builtins":
            return {"builtin": value.__name__}
        if type(value).__module__ == "tests" and not callable(value):
            vars(value)  # raises now if it has only slots, which would spoil every later message
            return self._mirror(value, "instance", type(value).__name__)
        if isinstance(value, Iterator) and type(value) is not RemoteObject:
            return {"iterator": self._encode(lambda: tuple(islice(value, 1)))}
        return super()._encode_object(value)


class Solution:
    """The model's code as the tests see it, at the other end of the wire."""

    def __init__(
        self, reader: int, writer: int, job: dict[str, Any], on_start: Callable[[], None]
    ) -> None:
        self._wire = CheckerWire(reader, writer, lambda _: RemoteObject(self))
        self._wire.takes_arrays = any("numpy" in source for source, _ in job["steps"])
        self.job = job
        self._on_start = on_start
        self.has_started = False
        self.failure = ""

    def lookup(self, name: str) -> Any:
        """Loads the reply on first use, so that any earlier failure is an error of the tests."""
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
            raise CandidateLost(self.failure) from None

    def ask(self, *request: Any) -> Any:
        line = self._wire.encode(*request)
        while True:
            kind, value, more = self._exchange(line)
            if kind == "raised":
                raise _builtin_exception(value, more)
            if kind == "returned":
                return value if more is None else request[2][more]  # one of the arguments
            if type(value) not in (FunctionType, BuiltinFunctionType, MethodDescriptorType, type):
                raise TypeError(f"the tests cannot pass the reply a {type(value).__name__}")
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
        raise CandidateLost(self.failure)


class RemoteObject:
    """A proxy for one of the candidate's objects.

    It has no comparison or arithmetic, which would show the candidate the expected value and let it
    decide whether the test passes.
    """

    __slots__ = ("__ask", "__job")

    def __init__(self, solution: Solution) -> None:
        object.__setattr__(self, "_RemoteObject__ask", solution.ask)
        object.__setattr__(self, "_RemoteObject__job", solution.job)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if self.__job["in_place"]:
            return self.__ask("call", self, arguments, *keywords.items())
        copies, keywords = tuple(map(_copied, arguments)), _copied(keywords)
        # A function that returns nothing was called for its effect on the arguments.
        if (result := self.__ask("call", self, copies, *keywords.items())) is None:
            _update(arguments, copies)
        return result

    def __deepcopy__(self, memo: Any) -> "RemoteObject":
        return self

    def __getattr__(self, name: str) -> Any:
        # Libraries ask for special names to learn how to compare.
        if name.startswith("__") or name in self.__job["refused_attributes"]:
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


def _builtin_exception(kinds: list[str], message: str) -> Exception:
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


class TestGlobals(dict[str, Any]):
    """The tests' globals. The reply's names are fetched when they are first used."""

    def __init__(self, solution: Solution, own: list[str]) -> None:
        super().__init__(
            __name__="tests", __solution__=solution.lookup, __method__=_method, __finish__=_finish
        )
        self._solution, self._own = solution, own

    def __missing__(self, name: str) -> Any:
        if name not in self._own:
            raise KeyError(name)
        return self.setdefault(name, self._solution.lookup(name))


def _method(owner: Any, name: str) -> None:
    """Runs one test of a class, as unittest or pytest would."""
    unittest = sys.modules.get("unittest")
    if unittest and issubclass(owner, unittest.TestCase):
        result = unittest.TestSuite([owner(name)]).run(unittest.TestResult())
        for _, report in result.errors + result.failures:
            raise AssertionError(report.strip().rpartition("\n\n")[2][-150:])
        return
    instance = owner()
    getattr(instance, "setup_method", lambda: None)()
    _finish(getattr(instance, name)())


def _finish(result: Any) -> None:
    if isinstance(result, CoroutineType):
        __import__("asyncio").run(result)


def _set_inspectable(is_inspectable: bool) -> None:
    if sys.platform == "linux":
        ctypes.pythonapi.prctl(PR_SET_DUMPABLE, is_inspectable, 0, 0, 0)


def check() -> None:
    sys.path[:] = [folder for folder in sys.path if folder]  # the candidate can write here
    _set_inspectable(False)  # closes this process's memory and descriptors to the candidate
    # Before the tests are read, so that the candidate has no copy of them.
    (theirs_in, ours_out), (ours_in, theirs_out) = os.pipe(), os.pipe()
    if (pid := os.fork()) == 0:
        os.close(ours_in)
        os.close(ours_out)
        _set_inspectable(True)  # as any other program is
        become_candidate(theirs_in, theirs_out)
    os.close(theirs_in)
    os.close(theirs_out)
    job, results = json.loads(sys.stdin.buffer.read()), os.dup(1)
    nothing = os.open(os.devnull, os.O_RDWR)
    for stream in (0, 1):
        os.dup2(nothing, stream)

    def report(event: str, detail: str = "") -> None:
        os.write(results, f"\n{job['secret']} {json.dumps([event, detail[:300]])}\n".encode())

    _run_steps(job, Solution(ours_in, ours_out, job, lambda: report("started")), report)
    with suppress(OSError):
        os.kill(pid, 9)
    os._exit(0)


def _run_steps(job: dict[str, Any], solution: Solution, report: Callable[[str, str], None]) -> None:
    namespace = TestGlobals(solution, job["reply_names"])
    module = sys.modules["solution"] = ModuleType("solution")  # for `from solution import f`
    vars(module).update(__getattr__=solution.lookup, __path__=[])
    random.seed(job["seed"])
    for source, role in job["steps"]:
        try:
            exec(compile(source, TESTS_FILE, "exec", dont_inherit=True), namespace)
            failure = solution.failure
        except BaseException as error:
            failure = solution.failure or _describe(error, source)
        if role == "given":  # it may hold a stub of what the reply is to define
            for name in job["reply_names"]:
                namespace.pop(name, None)
        if failure:
            report("failed", failure)
            if role != "test" or not job["continue_after_failure"] or solution.failure:
                return
        elif role == "test":
            report("passed", "")


def _describe(error: BaseException, source: str) -> str:
    line, frame = 0, error.__traceback__
    while frame:
        if frame.tb_frame.f_code.co_filename == TESTS_FILE:
            line = frame.tb_lineno
        frame = frame.tb_next
    statement = "".join(source.split("\n")[line - 1 : line]).strip()
    try:
        reason = f"{type(error).__name__}: {error}".removesuffix(": ")
    except BaseException:
        reason = type(error).__name__
    return f"{reason[:160]} at `{statement[:120]}`" if statement else reason
