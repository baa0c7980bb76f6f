"""Typed Python functions as tools."""

import copy
import inspect
import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

from pydantic import ValidationError

from orchestrator.environments.protocol import Outcome, ToolRun
from orchestrator.environments.returns import MediaError, observation_text
from orchestrator.environments.signatures import Signature, signature_of
from orchestrator.errors import InputError, RunError, describe, did_you_mean, users_traceback
from orchestrator.grading.failures import http_status, is_network_error
from orchestrator.processes.calls import Caller, CallTimeoutError
from orchestrator.records import Task, ToolCall
from orchestrator.redaction import redact

log = logging.getLogger(__name__)

MAX_CALLS = 16
TOO_MANY_CALLS = f"a reply may make at most {MAX_CALLS} calls"
UNAVAILABILITY = (ConnectionError, TimeoutError, MemoryError, ImportError)
CAUSED_BY_ARGUMENTS = (400, 404, 410, 413, 414, 422)

_warned_of: set[tuple[str, type]] = set()


class BadCallError(Exception):
    """The model is told, and the episode goes on."""


class ToolUnavailableError(Exception):
    """A tool could not reach what it needs. The model is not told, and the episode ends."""

    def __init__(self, tool: str) -> None:
        super().__init__(tool)
        self.tool = tool


class Toolbox:
    def __init__(self, functions: Iterable[Callable[..., Any]] = ()) -> None:
        self._tools: dict[str, tuple[Callable[..., Any], Signature]] = {}
        for function in functions:
            signature = signature_of(function)
            if signature.name in self._tools:
                raise InputError(f"two tools are named `{signature.name}`; rename one")
            self._tools[signature.name] = function, signature
        self.schemas = [signature.schema for _, signature in self._tools.values()]

    async def answer(
        self, calls: Sequence[ToolCall], task: Task, caller: Caller, timeout_s: float | None = None
    ) -> Outcome:
        """Runs the calls in order. A reply without any ends the episode."""
        if not calls or not self._tools:
            return Outcome(done=True)
        results, runs, errors = [], [], 0
        for number, call in enumerate(calls):
            try:
                if number >= MAX_CALLS:
                    raise BadCallError(TOO_MANY_CALLS)
                function = self._bind(call, task)
            except BadCallError as error:
                results.append(call.result(f"Error: {error}"))
                errors += 1
                continue
            run, result = await _run(call.name, function, caller, timeout_s)
            results.append(call.result(f"Error: {run.error}" if run.error else result))
            runs.append(run)
            errors += bool(run.error)
        info: dict[str, Any] = {"tool_errors": errors}
        if raised := [asdict(run) for run in runs if run.error]:
            info["tool_exceptions"] = raised
        return Outcome(results, done=False, info=info, tools_run=runs)

    def _bind(self, call: ToolCall, task: Task) -> Callable[[], Any]:
        if call.fault:
            raise BadCallError(call.fault)
        if call.name not in self._tools:
            hint = did_you_mean(call.name, self._tools)
            raise BadCallError(f"there is no tool `{call.name:.80}`{hint}")
        function, signature = self._tools[call.name]
        keywords = _keywords(signature, call)
        if signature.takes_task:
            keywords["task"] = copy.deepcopy(task.row)
        return partial(function, **keywords)


async def _run(
    tool: str, function: Callable[[], Any], caller: Caller, timeout_s: float | None
) -> tuple[ToolRun, str]:
    try:
        async with caller.time_limit(timeout_s):
            result = await caller.call(function)
            if inspect.isgenerator(result):
                result = await caller.call(list, result)
            elif inspect.isasyncgen(result):
                result = [each async for each in result]
        return ToolRun(tool), observation_text(result)
    except CallTimeoutError:
        late = f"the call gave no result within {timeout_s:g} s, and was stopped"
        return ToolRun(tool, late, timed_out=True), ""
    except MediaError as error:  # the arguments may have chosen what it returned
        return ToolRun(tool, f"MediaError: {error}"), ""
    except RunError:
        raise
    except Exception as error:
        if _may_be_unavailable(error):
            raise ToolUnavailableError(tool) from error
        _warn_once(tool, error)
        told = redact(f"{type(error).__name__}: {error}")
        return ToolRun(tool, told, users_traceback(error)), ""


def _keywords(signature: Signature, call: ToolCall) -> dict[str, Any]:
    try:
        return signature.keywords(copy.deepcopy(call.arguments))
    except ValidationError as error:
        faults = (f"`{'.'.join(map(str, e['loc'])):.80}`: {e['msg']}" for e in error.errors()[:5])
        raise BadCallError("; ".join(faults)) from None
    except Exception as error:  # of a validator that the user wrote
        raise BadCallError(f"{type(error).__name__}: {error}") from None


def _may_be_unavailable(error: BaseException) -> bool:
    if http_status(error) in CAUSED_BY_ARGUMENTS:
        return False
    return isinstance(error, UNAVAILABILITY) or is_network_error(error)


def _warn_once(tool: str, error: Exception) -> None:
    """It may be a bug, of which otherwise only the model would hear."""
    if (tool, type(error)) not in _warned_of:
        _warned_of.add((tool, type(error)))
        log.warning("the tool `%s` raised, and the model is told so: %.300r", tool, describe(error))
