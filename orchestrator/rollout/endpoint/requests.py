"""The body of a chat request."""

import json
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, TypeVar

from pydantic import BeforeValidator, Field, PositiveInt, ValidationError

from orchestrator.inference.protocol import SamplingParams
from orchestrator.plain_data import MAX_DEPTH, plain
from orchestrator.rollout.endpoint.errors import ApiError, invalid, unsupported
from orchestrator.rollout.endpoint.messages import Wire, WireMessage
from orchestrator.rollout.policy import ChatRequest

MAX_CHOICES = 128
MAX_MESSAGES = 2**15
"""Or as many as the context has tokens, where that is known to be more."""
MAX_STOPS, MAX_STOP_CHARACTERS = 16, 256
SMALLEST = 1e-6
"""A lower temperature or top-p would overflow, or leave no token, and fail the whole batch."""

UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "audio": (),
    "frequency_penalty": (0,),
    "function_call": ("none",),
    "functions": ([],),
    "logit_bias": ({},),
    "logprobs": (False,),
    "modalities": (["text"],),
    "prediction": (),
    "presence_penalty": (0,),
    "reasoning_effort": (),
    "response_format": ({"type": "text"},),
    "store": (False,),
    "top_logprobs": (0,),
    "verbosity": ("medium",),
    "web_search_options": (),
}
"""Standard parameters, each with the values that ask for nothing."""

Shape = TypeVar("Shape", bound=Wire)
_Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_CHARACTERS)]


class Sampled(Wire):
    """What a request for a chat and one for tokens have in common."""

    temperature: float = Field(1.0, ge=0, le=100)
    top_p: float = Field(1.0, ge=0, le=1)
    stop: Annotated[
        list[_Stop], BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop)
    ] = Field(default_factory=list, max_length=MAX_STOPS)
    seed: int | None = None

    def sampling(self, max_tokens: int) -> SamplingParams:
        temperature = self.temperature if self.temperature >= SMALLEST else 0.0
        return SamplingParams(max_tokens, temperature, max(self.top_p, SMALLEST), tuple(self.stop))


class _StreamOptions(Wire):
    include_usage: bool = False


class _Body(Sampled):
    messages: list[WireMessage] = Field(min_length=1)
    tools: list[dict[str, Any]] = Field(default_factory=list)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    max_tokens: PositiveInt = sys.maxsize
    max_completion_tokens: PositiveInt = sys.maxsize
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()


@dataclass(frozen=True, slots=True)
class Asked:
    chat: ChatRequest
    seed: int | None
    choices: int
    allows_several_calls: bool
    streams: bool
    streams_usage: bool
    unsupported: list[str]
    """The parameters that ask for what no policy can do."""
    response_format: Any = None


def read_request(content: bytes, context_length: int = 0) -> Asked:
    """Raises `ApiError`."""
    fields = read_json(content, partial(_limit_messages, max(MAX_MESSAGES, context_length)))
    body = validated(_Body, fields)
    sampling = body.sampling(min(body.max_tokens, body.max_completion_tokens))
    return Asked(
        _chat_request(body, sampling),
        body.seed,
        body.n,
        body.parallel_tool_calls,
        body.stream,
        body.stream_options.include_usage,
        _unsupported(fields, body),
        fields.get("response_format"),
    )


def validated(shape: type[Shape], fields: Any) -> Shape:
    try:
        return shape.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        param = ".".join(map(str, first["loc"])) or "body"
        raise invalid(param, first["msg"].removeprefix("Value error, ")) from None


def read_json(content: bytes, check_size: Callable[[Any], None] = lambda _: None) -> Any:
    """`check_size` may refuse the value before the slow work on each of its parts."""
    try:
        value = json.loads(content, parse_float=_finite, parse_constant=_finite)
    except ValueError as error:
        raise ApiError(400, f"the body is not valid JSON: {error}", "invalid_json") from None
    except RecursionError:
        raise _too_deep() from None
    check_size(value)
    try:
        return plain(value)
    except ValueError:
        raise _too_deep() from None


def _limit_messages(most: int, fields: Any) -> None:
    match fields:
        case {"messages": list(messages)} if len(messages) > most:
            message = f"there are more than {most:,}"
            raise ApiError(400, message, "context_length_exceeded", "messages")


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text:.20} is not a finite number")
    return number


def _too_deep() -> ApiError:
    return ApiError(400, f"the body is nested more than {MAX_DEPTH} deep", "invalid_json")


def _chat_request(body: _Body, sampling: SamplingParams) -> ChatRequest:
    names = [_name_of(tool, f"tools.{number}") for number, tool in enumerate(body.tools)]
    messages = [message.read() for message in body.messages]
    match body.tool_choice:
        case "auto" | "none":
            return ChatRequest(messages, sampling, body.tools, body.tool_choice)
        case "required" if names:
            return ChatRequest(messages, sampling, body.tools, "required")
        case {"function": {"name": str(name)}} if name in names:
            return ChatRequest(messages, sampling, body.tools, "required", name)
        case "required" | {"function": {"name": str()}}:
            raise invalid("tool_choice", "it requires a function that is not among `tools`")
    raise invalid("tool_choice", "must be `auto`, `none`, `required` or a named function")


def _name_of(tool: dict[str, Any], param: str) -> str:
    match tool:
        case {"type": kind} if kind != "function":
            raise unsupported(f"{param}.type", "only `function` is supported")
        case {"function": {"name": str(name)}} if name:
            return name
    raise invalid(param, 'must be {"type": "function", "function": {"name": "...", ...}}')


def _unsupported(fields: dict[str, Any], body: _Body) -> list[str]:
    names = [name for name, idle in UNSUPPORTED.items() if fields.get(name) not in (None, *idle)]
    is_strict = any(tool["function"].get("strict") for tool in body.tools)
    return names + ["tools.function.strict"] * is_strict
