"""The process that runs the tests and gives the verdict. It never runs the model's code."""

import ctypes
import json
import os
import random
import sys
from collections.abc import Callable
from contextlib import suppress
from types import CoroutineType, ModuleType
from typing import Any

from orchestrator.graders.code.harness.candidate import become_candidate
from orchestrator.graders.code.harness.solution import Solution

PR_SET_DUMPABLE = 4
TESTS_FILE = "tests.py"


class Namespace(dict[str, Any]):
    """The tests' globals. The reply's names are fetched when they are first used."""

    def __init__(self, solution: Solution, own: list[str]) -> None:
        super().__init__(
            __name__="tests", __solution__=solution.named, __method__=_method, __finish__=_finish
        )
        self._solution, self._own = solution, own

    def __missing__(self, name: str) -> Any:
        if name not in self._own:
            raise KeyError(name)
        return self.setdefault(name, self._solution.named(name))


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


def check() -> None:
    sys.path[:] = [folder for folder in sys.path if folder]  # the candidate can write here
    if sys.platform == "linux":  # closes this process's memory and descriptors to the candidate
        ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 0, 0, 0, 0)
    # Before the tests are read, so that the candidate has no copy of them.
    (theirs_in, ours_out), (ours_in, theirs_out) = os.pipe(), os.pipe()
    if (pid := os.fork()) == 0:
        os.close(ours_in)
        os.close(ours_out)
        become_candidate(theirs_in, theirs_out)
    os.close(theirs_in)
    os.close(theirs_out)
    job, verdicts = json.loads(sys.stdin.buffer.read()), os.dup(1)
    nothing = os.open(os.devnull, os.O_RDWR)
    for stream in (0, 1):
        os.dup2(nothing, stream)

    def tell(event: str, detail: str = "") -> None:
        os.write(verdicts, f"\n{job['secret']} {json.dumps([event, detail[:300]])}\n".encode())

    _run_steps(job, Solution(ours_in, ours_out, job, lambda: tell("started")), tell)
    with suppress(OSError):
        os.kill(pid, 9)
    os._exit(0)


def _run_steps(job: dict[str, Any], solution: Solution, tell: Callable[[str, str], None]) -> None:
    namespace = Namespace(solution, job["own"])
    module = sys.modules["solution"] = ModuleType("solution")  # for `from solution import f`
    vars(module).update(__getattr__=solution.named, __path__=[])
    random.seed(job["seed"])
    for source, role in job["steps"]:
        try:
            exec(compile(source, TESTS_FILE, "exec", dont_inherit=True), namespace)
            failure = solution.failure
        except BaseException as error:
            failure = solution.failure or _describe(error, source)
        if role == "given":  # it may hold a stub of what the reply is to define
            for name in job["own"]:
                namespace.pop(name, None)
        if failure:
            tell("failed", failure)
            if role != "test" or not job["goes_on"] or solution.failure:
                return
        elif role == "test":
            tell("passed", "")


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
