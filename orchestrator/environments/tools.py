"""An episode's tools, and how the model's calls to them are run."""

import asyncio
import copy
import inspect
import json
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import lru_cache, partial, wraps
from typing import Any, cast

from pydantic import ValidationError

from orchestrator.data.tools import read_schemas, require_distinct, tool_name
from orchestrator.environments.base import StepResult, ToolRun
from orchestrator.environments.image_finder import MediaError
from orchestrator.environments.observations import result_pieces
from orchestrator.environments.tool_signatures import ToolSignature, signature_of
from orchestrator.errors import InputError, RunError, describe_error, did_you_mean, user_traceback
from orchestrator.graders.failures import http_status, is_network_error
from orchestrator.graders.json_schema import JsonSchema
from orchestrator.images.messages import Piece, with_pieces
from orchestrator.images.nested import with_pil_images
from orchestrator.records import Task, ToolCall
from orchestrator.redaction import redact
from orchestrator.runtime.user_calls import CallTimeoutError, FunctionCaller

log = logging.getLogger(__name__)
MAX_CALLS = 16
TOO_MANY_CALLS = f"a reply may make at most {MAX_CALLS} calls"
OUTAGE_ERRORS = (ConnectionError, TimeoutError, MemoryError, ImportError)
BAD_ARGUMENT_STATUSES = (400, 404, 410, 413, 414, 422)
_warned_of: set[tuple[str, object]] = set()


class BadCallError(Exception):
    """An invalid call. The model is shown the error, and the episode continues."""


class ToolUnavailableError(Exception):
    """A tool could not reach what it needs. The episode ends, and the model is not told."""

    def __init__(self, tool: str, is_crash: bool = False) -> None:
        super().__init__(tool)
        self.tool, self.is_crash = tool, is_crash


@dataclass(frozen=True)
class CallContext:
    """What an episode's calls run under."""

    task: Task
    caller: FunctionCaller
    timeout_s: float | None
    sees_images: bool

    def row(self) -> Any:
        return with_pil_images(copy.deepcopy(self.task.row))


ToolResult = tuple[ToolRun, list[Piece]]


class Tool(ABC):
    schema: dict[str, Any]
    """In OpenAI's format."""

    @abstractmethod
    async def run(self, call: ToolCall, context: CallContext) -> ToolResult:
        """Raises `BadCallError` if the call cannot be made."""


class FunctionTool(Tool):
    """A function, whose type hints and docstring give its schema."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = _as_function(function)
        self._signature = signature_of(self._function)
        self.schema = self._signature.schema

    async def run(self, call: ToolCall, context: CallContext) -> ToolResult:
        keywords = _keywords(self._signature, call)
        if self._signature.takes_task:
            keywords["task"] = context.row()
        return await _run_tool(call.name, partial(self._function, **keywords), context)


class SchemaTool(Tool):
    """A JSON schema, whose calls go to the user's `call_tool` once they agree with it."""

    def __init__(self, schema: dict[str, Any], call_tool: Callable[..., Any]) -> None:
        self.schema, self._call_tool = schema, call_tool
        self._takes_task = check_call_tool(call_tool)
        try:
            self._parameters = _validator(json.dumps(schema["function"].get("parameters", {})))
        except InputError as error:
            reason = str(error).replace("`json_schema`", "`parameters`", 1)
            raise InputError(f"the tool `{tool_name(schema)}`: {reason}") from None

    async def run(self, call: ToolCall, context: CallContext) -> ToolResult:
        try:
            violation = await asyncio.to_thread(self._parameters.violation, call.arguments)
        except TimeoutError as error:
            violation = str(error)
        if violation:
            raise BadCallError(violation.removeprefix("$: ").removeprefix("$."))
        row = {"task": context.row()} if self._takes_task else {}
        function = partial(self._call_tool, call.name, copy.deepcopy(call.arguments), **row)
        return await _run_tool(call.name, function, context)


@lru_cache(maxsize=4096)
def _validator(parameters: str) -> JsonSchema:
    return JsonSchema(json.loads(parameters))


def check_call_tool(call_tool: Callable[..., Any]) -> bool:
    """Returns whether it takes the row. Raises `InputError` if its parameters do not fit."""
    signature = inspect.signature(call_tool)
    row = {"task": None} if "task" in signature.parameters else {}
    try:
        signature.bind("name", "arguments", **row)
    except TypeError:
        raise InputError(
            f"`call_tool` takes ({', '.join(signature.parameters)}), but is called with the "
            "tool's name and a dict of its arguments, and with `task` if it has that keyword"
        ) from None
    return bool(row)


class Toolbox:
    """The tools of an episode. `schemas` describes them to the model.

    A tool is a function, a `Tool`, or a JSON schema. Schemas are run by `call_tool`. Without that,
    a call to one ends the episode, and is left for the graders or the environment to judge."""

    def __init__(
        self, tools: Iterable[Any] = (), call_tool: Callable[..., Any] | None = None
    ) -> None:
        self.schemas: list[dict[str, Any]] = []
        self._call_tool = call_tool
        self._tools: dict[str, Tool | None] = {}
        for each in tools:
            if isinstance(each, Mapping):
                for schema in read_schemas(each):
                    self._add(schema, self._runner_of(schema))
            else:
                tool = each if isinstance(each, Tool) else FunctionTool(each)
                self._add(tool.schema, tool)

    def extended(self, tools: Sequence[Tool], schemas: Sequence[dict[str, Any]]) -> "Toolbox":
        """A copy with more tools. A schema with the name of another tool describes that tool."""
        if not tools and not schemas:
            return self
        extended = copy.copy(self)
        extended._tools, extended.schemas = dict(self._tools), list(self.schemas)
        for tool in tools:
            extended._add(tool.schema, tool)
        extended.schemas = merged_schemas(extended.schemas, schemas)
        for schema in schemas:
            if tool_name(schema) not in extended._tools:
                extended._tools[tool_name(schema)] = self._runner_of(schema)
        return extended

    async def answer(
        self,
        calls: Sequence[ToolCall],
        task: Task,
        caller: FunctionCaller,
        timeout_s: float | None = None,
        sees_images: bool | None = None,
    ) -> StepResult:
        """Runs the calls in order. A reply without any ends the episode."""
        if not calls or not any(self._tools.values()):
            return StepResult(done=True)
        context = CallContext(task, caller, timeout_s, bool(sees_images))
        results, runs, errors, is_done = [], [], 0, False
        for number, call in enumerate(calls):
            try:
                if number >= MAX_CALLS:
                    raise BadCallError(TOO_MANY_CALLS)
                if mistake := call_error(call, self._tools):
                    raise BadCallError(mistake)
                if not (tool := self._tools[call.name]):
                    is_done = True
                    continue
                run, result = await tool.run(call, context)
            except BadCallError as error:
                results.append(call.result(f"Error: {error}"))
                errors += 1
                continue
            shown = [f"Error: {run.error}"] if run.error else result
            results.append(with_pieces(call.result(""), shown))
            runs.append(run)
            errors += bool(run.error)
        info: dict[str, Any] = {"tool_errors": errors}
        if raised := [asdict(run) for run in runs if run.error]:
            info["tool_exceptions"] = raised
        return StepResult(results, done=is_done, info=info, tools_run=runs)

    def _runner_of(self, schema: dict[str, Any]) -> Tool | None:
        return SchemaTool(schema, self._call_tool) if self._call_tool else None

    def _add(self, schema: dict[str, Any], tool: Tool | None) -> None:
        require_distinct([*self._tools, tool_name(schema)])
        self._tools[tool_name(schema)] = tool
        self.schemas.append(schema)


def call_error(call: ToolCall, tools: Collection[str]) -> str | None:
    """What to tell the model if its call is malformed, or names none of these tools."""
    if call.fault or call.name in tools:
        return call.fault
    return f"there is no tool `{call.name:.80}`{did_you_mean(call.name, tools)}"


def merged_schemas(
    schemas: Iterable[dict[str, Any]], later: Iterable[dict[str, Any]]
) -> list[dict[str, Any]]:
    """A later schema takes the place of an earlier one with the same name."""
    return list({tool_name(each): each for each in (*schemas, *later)}.values())


def _as_function(tool: Callable[..., Any]) -> Callable[..., Any]:
    """Gives a partial its function's name and description. The model cannot set what it binds."""
    if not isinstance(tool, partial):
        return tool

    async def call_async(**keywords: Any) -> Any:
        return await tool(**keywords)

    def call(**keywords: Any) -> Any:
        return tool(**keywords)

    function: Any = wraps(tool.func)(call_async if inspect.iscoroutinefunction(tool) else call)
    left = [p for p in inspect.signature(tool).parameters.values() if p.name not in tool.keywords]
    function.__signature__ = inspect.Signature(left)
    function.__name__ = getattr(tool, "__name__", function.__name__)
    return cast(Callable[..., Any], function)


async def _run_tool(tool: str, function: Callable[[], Any], context: CallContext) -> ToolResult:
    caller, timeout_s = context.caller, context.timeout_s
    try:
        async with caller.time_limit(timeout_s):
            result = await caller.call(function)
            if inspect.isgenerator(result):
                result = await caller.call(list, result)
            elif inspect.isasyncgen(result):
                result = [each async for each in result]
        return ToolRun(tool), result_pieces(result, context.sees_images)
    except CallTimeoutError:
        return timed_out(tool, timeout_s), []
    except MediaError as error:  # a bad call, since the arguments may decide what is returned
        return ToolRun(tool, f"MediaError: {error}"), []
    except RunError:
        raise
    except Exception as error:
        if _is_outage(error):
            raise ToolUnavailableError(tool) from error
        warn_once(tool, type(error), "raised", describe_error(error))
        message = redact(f"{type(error).__name__}: {error}")
        return ToolRun(tool, message, user_traceback(error)), []


def _keywords(signature: ToolSignature, call: ToolCall) -> dict[str, Any]:
    try:
        return signature.keywords(copy.deepcopy(call.arguments))
    except ValidationError as error:
        errors = (f"`{'.'.join(map(str, e['loc'])):.80}`: {e['msg']}" for e in error.errors()[:5])
        raise BadCallError("; ".join(errors)) from None
    except Exception as error:  # raised by a validator that the user wrote
        raise BadCallError(f"{type(error).__name__}: {error}") from None


def _is_outage(error: BaseException) -> bool:
    if http_status(error) in BAD_ARGUMENT_STATUSES:
        return False
    return isinstance(error, OUTAGE_ERRORS) or is_network_error(error)


def timed_out(tool: str, timeout_s: float | None) -> ToolRun:
    message = f"the call gave no result within {timeout_s:g} s, and was stopped"
    return ToolRun(tool, message, timed_out=True)


def warn_once(tool: str, kind: object, event: str, error: str) -> None:
    """The error may be a bug in the tool, which otherwise only the model would see."""
    if (tool, kind) not in _warned_of:
        _warned_of.add((tool, kind))
        log.warning(
            "the tool `%s` %s, and the model is shown the error: %.300r", tool, event, error
        )
