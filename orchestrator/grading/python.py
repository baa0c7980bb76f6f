import asyncio
import copy
import inspect
import sys
from collections.abc import Callable
from contextlib import closing
from typing import Any, SupportsFloat

from orchestrator.config.graders import GRADER_KEYWORDS, PythonGraderConfig, unknown_keyword
from orchestrator.errors import GraderError, InputError
from orchestrator.grading.protocol import Grader
from orchestrator.heartbeat import expected
from orchestrator.plugins import load_function
from orchestrator.processes.calls import AbortedCallError, Caller
from orchestrator.processes.clock import turn
from orchestrator.records import Attempt, Grade, Task


class PythonGrader(Grader):
    """A user's function, plain or async, called with the keywords that it names."""

    def __init__(self, config: PythonGraderConfig) -> None:
        self._function = load_function(config.function)
        self._keywords = _keywords_of(self._function, config.function)
        self._timeout_s = config.timeout_s
        is_async = inspect.iscoroutinefunction(self._function)
        # A plain function may not be safe to call from two threads.
        self._slots = asyncio.Semaphore(config.concurrency or (sys.maxsize if is_async else 1))

    async def grade(self, task: Task, attempt: Attempt) -> Grade:
        offered = {"completion": attempt.completion, "task": task.row, "messages": attempt.messages}
        # Copies, so that one call can't change what the next one sees.
        arguments = {keyword: copy.deepcopy(offered[keyword]) for keyword in self._keywords}
        async with turn(self._slots):
            try:
                async with asyncio.timeout(self._timeout_s) as deadline:
                    with expected(self._timeout_s), closing(Caller()) as caller:
                        reward = await caller.call(self._function, **arguments)
            except AbortedCallError as error:
                raise GraderError(str(error)) from None
            except Exception:
                if deadline.expired():
                    raise GraderError(f"no result within timeout_s ({self._timeout_s:g})") from None
                raise
        if isinstance(reward, str) or not isinstance(reward, SupportsFloat):
            fix = "; end every branch with a `return` of one" * (reward is None)
            raise GraderError(f"returned {reward!r:.80} instead of a number{fix}")
        return Grade(float(reward))


def _keywords_of(function: Callable[..., Any], import_path: str) -> list[str]:
    keywords = []
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            return list(GRADER_KEYWORDS)
        if name in GRADER_KEYWORDS and parameter.kind is not parameter.POSITIONAL_ONLY:
            keywords.append(name)
        elif (
            parameter.default is parameter.empty and parameter.kind is not parameter.VAR_POSITIONAL
        ):
            raise InputError(f"{import_path} {unknown_keyword(name)}")
    return keywords
