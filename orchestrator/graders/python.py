"""The `python` grader: calls the user's own reward function."""

import asyncio
import copy
import inspect
import re
import sys
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any, SupportsFloat

from orchestrator.config.graders import GRADER_KEYWORDS, PythonGraderConfig, unknown_keyword
from orchestrator.data.rows import as_variable, find_column
from orchestrator.errors import GraderTimeoutError, InputError, NoScoreError
from orchestrator.graders.base import Grader
from orchestrator.plugins import load_function
from orchestrator.records import Attempt, Grade, Task
from orchestrator.runtime.concurrency import holding_slot
from orchestrator.runtime.user_calls import AbortedCallError, CallTimeoutError, FunctionCaller

UNEXPECTED_KEYWORD = re.compile(r"got an unexpected keyword argument '(.*?)'")


class PythonGrader(Grader):
    """A user's function, plain or async, called with the keywords that it names."""

    def __init__(self, config: PythonGraderConfig) -> None:
        self._function = load_function(config.function)
        self._keywords, self._takes_any = _keywords_of(self._function, config.function)
        self._withheld = set(self._function.keywords if isinstance(self._function, partial) else ())
        self._timeout_s = config.timeout_s
        is_async = inspect.iscoroutinefunction(self._function)
        # A plain function may not be safe to call from two threads.
        self._slots = asyncio.Semaphore(config.concurrency or (sys.maxsize if is_async else 1))

    async def grade(self, task: Task, attempt: Attempt) -> Grade:
        while True:
            arguments = self._arguments(task, attempt)
            try:
                # Copies, so that one call can't change what the next one sees.
                return await self._call(copy.deepcopy(arguments))
            except TypeError as error:
                # A decorator takes any keyword, but the function within it may not.
                refused = UNEXPECTED_KEYWORD.search(str(error))
                if not refused or refused[1] not in arguments.keys() - self._keywords:
                    raise
                self._withheld.add(refused[1])

    async def _call(self, arguments: dict[str, Any]) -> Grade:
        async with holding_slot(self._slots):
            try:
                with closing(FunctionCaller()) as caller:
                    async with caller.time_limit(self._timeout_s):
                        reward = await caller.call(self._function, **arguments)
            except AbortedCallError as error:
                raise NoScoreError(str(error)) from None
            except CallTimeoutError:
                late = f"no result within timeout_s ({self._timeout_s:g})"
                raise GraderTimeoutError(late) from None
        if isinstance(reward, str) or not isinstance(reward, SupportsFloat):
            fix = "; end every branch with a `return` of one" * (reward is None)
            raise NoScoreError(f"returned {reward!r:.80} instead of a number{fix}")
        return Grade(float(reward))

    def _arguments(self, task: Task, attempt: Attempt) -> dict[str, Any]:
        """A keyword that is none of rlrun's own names a column of the row."""
        names = list(self._keywords)
        if self._takes_any:
            names += [*GRADER_KEYWORDS, *task.row, *filter(None, map(as_variable, task.row))]
        names = [name for name in names if name not in self._withheld]
        own = {"completion": attempt.completion, "task": task.row, "messages": attempt.messages}
        columns = {name: find_column(task.row, name) for name in names}
        arguments = {name: task.row[key] for name, key in columns.items() if key is not None}
        return arguments | {name: own[name] for name in names if name in own}


def _keywords_of(function: Callable[..., Any], import_path: str) -> tuple[list[str], bool]:
    """Those that it names, and whether it takes any others."""
    parameters, keywords = inspect.signature(function).parameters.values(), []
    for each in parameters:
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            continue
        is_keyword = each.kind is not each.POSITIONAL_ONLY
        if each.default is each.empty and not (is_keyword and each.name in GRADER_KEYWORDS):
            raise InputError(f"{import_path} {unknown_keyword(each.name)}")
        keywords += [each.name] * is_keyword
    return keywords, any(each.kind is each.VAR_KEYWORD for each in parameters)
