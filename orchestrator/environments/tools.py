"""Typed Python functions as tools."""

import copy
import inspect
import logging
from collections.abc import Callable, Iterable, Sequence
from typing import Any
from urllib.error import URLError

from pydantic import ValidationError

from orchestrator.environments.protocol import Outcome
from orchestrator.environments.signatures import Signature, signature_of
from orchestrator.errors import InputError, describe, did_you_mean
from orchestrator.plain_data import as_text
from orchestrator.processes.calls import Caller
from orchestrator.records import Task, ToolCall

log = logging.getLogger(__name__)

MAX_CALLS = 16
TOO_MANY_CALLS = f"a reply may make at most {MAX_CALLS} calls"
OUTAGES = (ConnectionError, TimeoutError, URLError, MemoryError, ImportError)
CAUSED_BY_ARGUMENTS = (400, 404, 410, 413, 414, 422)
NETWORK_LIBRARIES = frozenset({"aiohttp", "httpx", "openai", "requests", "socket", "urllib3"})

_warned_of: set[tuple[str, type]] = set()


class BadCallError(Exception):
    """The model is told, and the episode goes on."""


class Toolbox:
    def __init__(self, functions: Iterable[Callable[..., Any]] = ()) -> None:
        self._tools: dict[str, tuple[Callable[..., Any], Signature]] = {}
        for function in functions:
            signature = signature_of(function)
            if signature.name in self._tools:
                raise InputError(f"two tools are named `{signature.name}`; rename one")
            self._tools[signature.name] = function, signature
        self.schemas = [signature.schema for _, signature in self._tools.values()]

    async def answer(self, calls: Sequence[ToolCall], task: Task, caller: Caller) -> Outcome:
        """Runs the calls in order. A reply without any ends the episode."""
        if not calls or not self._tools:
            return Outcome(done=True)
        results, errors = [], 0
        for number, call in enumerate(calls):
            try:
                if number >= MAX_CALLS:
                    raise BadCallError(TOO_MANY_CALLS)
                results.append(call.result(await self._run(call, task, caller)))
            except BadCallError as error:
                results.append(call.result(f"Error: {error}"))
                errors += 1
        return Outcome(results, done=False, info={"tool_errors": errors})

    async def _run(self, call: ToolCall, task: Task, caller: Caller) -> str:
        if call.fault:
            raise BadCallError(call.fault)
        if call.name not in self._tools:
            hint = did_you_mean(call.name, self._tools)
            raise BadCallError(f"there is no tool `{call.name:.80}`{hint}")
        function, signature = self._tools[call.name]
        try:
            keywords = _keywords(signature, call)
            if signature.takes_task:
                keywords["task"] = copy.deepcopy(task.row)
            result = await caller.call(function, **keywords)
            if inspect.isgenerator(result):
                result = await caller.call(list, result)
            elif inspect.isasyncgen(result):
                result = [each async for each in result]
            return as_text(result)
        except Exception as error:
            if isinstance(error, BadCallError) or _is_outage(error):
                raise
            _warn_once(call.name, error)
            raise BadCallError(f"{type(error).__name__}: {error}") from None


def _keywords(signature: Signature, call: ToolCall) -> dict[str, Any]:
    try:
        return signature.keywords(copy.deepcopy(call.arguments))
    except ValidationError as error:
        faults = (f"`{'.'.join(map(str, e['loc'])):.80}`: {e['msg']}" for e in error.errors()[:5])
        raise BadCallError("; ".join(faults)) from None


def _is_outage(error: BaseException) -> bool:
    if _http_status(error) in CAUSED_BY_ARGUMENTS:
        return False
    libraries = {kind.__module__.partition(".")[0] for kind in type(error).__mro__}
    return isinstance(error, OUTAGES) or not NETWORK_LIBRARIES.isdisjoint(libraries)


def _http_status(error: BaseException) -> object:
    own = getattr(error, "status", None)  # of urllib and aiohttp
    return getattr(getattr(error, "response", None), "status_code", own)


def _warn_once(tool: str, error: Exception) -> None:
    """It may be a bug, of which otherwise only the model would hear."""
    if (tool, type(error)) not in _warned_of:
        _warned_of.add((tool, type(error)))
        log.warning("the tool `%s` raised, and the model is told so: %.300r", tool, describe(error))
