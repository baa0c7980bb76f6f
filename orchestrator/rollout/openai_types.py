"""The messages of OpenAI's chat API, for both the client and the server."""

import json
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    field_validator,
    model_validator,
)

from orchestrator.records import Message


class WireModel(BaseModel):
    """A JSON object in which a null field counts as missing, and an unknown field is ignored."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            raise ValueError("must be an object")
        return {key: each for key, each in value.items() if each is not None}


def _joined(content: Any) -> Any:
    return "\n".join(map(_text_of, content)) if isinstance(content, list) else content


def _text_of(part: Any) -> str:
    match part:
        case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": str(kind)} if kind != "text":
            raise ValueError(f"a part of type `{kind:.40}` is not supported; send only text")
    raise ValueError('each part must be {"type": "text", "text": "..."}')


Content = Annotated[str, BeforeValidator(_joined)]


class WireFunction(WireModel):
    name: str = ""
    arguments: Any = ""
    """JSON text, though some clients and servers send the object itself."""


class WireToolCall(WireModel):
    id: str = ""
    type: Any = "function"
    function: WireFunction
    extra_content: Any = None


class RequestMessage(WireModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content = ""
    name: str = ""
    reasoning_content: str = ""
    tool_calls: list[WireToolCall] = Field(default_factory=list)
    tool_call_id: str = ""


class ReplyMessage(WireModel):
    """The assistant's message. Providers disagree on where they put its reasoning."""

    content: Content | None = None
    refusal: str | None = None
    reasoning: Any = None
    reasoning_content: Any = None
    reasoning_details: Any = None
    extra_content: Any = None
    tool_calls: list[WireToolCall] = Field(default_factory=list)

    @field_validator("content", mode="before")
    @classmethod
    def _without_thinking(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return content
        return [p for p in content if not (isinstance(p, dict) and p.get("type") == "thinking")]


class Choice(WireModel):
    message: ReplyMessage
    finish_reason: str = "stop"


class Usage(WireModel):
    prompt_tokens: NonNegativeInt = 0
    completion_tokens: NonNegativeInt | None = None

    def with_total(self) -> dict[str, int]:
        total = self.prompt_tokens + (self.completion_tokens or 0)
        return self.model_dump() | {"total_tokens": total}


class ChatCompletion(WireModel):
    choices: list[Choice] = Field(min_length=1)
    usage: Usage = Usage()


def to_wire_message(message: Message) -> Message:
    """Returns the message with the arguments of its tool calls as JSON text."""
    if not (calls := message.get("tool_calls")):
        return message
    return message | {
        "content": message.get("content") or None,
        "tool_calls": [call | {"function": _with_text(call["function"])} for call in calls],
    }


def _with_text(function: dict[str, Any]) -> dict[str, Any]:
    arguments = function.get("arguments", {})
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return function | {"arguments": text}
