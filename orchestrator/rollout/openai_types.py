"""The messages of OpenAI's chat API, for both the client and the server."""

import json
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator

from orchestrator.records import Message
from orchestrator.rollout.tool_parsers import read_call


class WireModel(BaseModel):
    """A field that is null counts as left out, and an unknown one is passed over."""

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


class _Function(WireModel):
    name: str
    arguments: dict[str, Any] = {}

    @field_validator("arguments", mode="before")
    @classmethod
    def _read(cls, arguments: Any) -> Any:
        if (call := read_call("", arguments)).fault:
            raise ValueError(call.fault)
        return call.arguments


class _Call(WireModel):
    id: str = ""
    type: Literal["function"] = "function"
    function: _Function


class WireMessage(WireModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content = ""
    name: str = ""
    reasoning_content: str = ""
    tool_calls: list[_Call] = Field(default_factory=list)
    tool_call_id: str = ""

    def read(self) -> Message:
        role = "system" if self.role == "developer" else self.role
        given = {key: value for key, value in self.model_dump().items() if value}
        return given | {"role": role, "content": self.content}


def to_wire_message(message: Message) -> Message:
    """With the arguments of its calls as JSON text."""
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
