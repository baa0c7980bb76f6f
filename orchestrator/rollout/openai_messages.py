"""What is sent to an OpenAI-compatible endpoint, and what is read of its reply."""

import re
from dataclasses import replace
from typing import Any

from pydantic import Field, NonNegativeInt, field_validator

from orchestrator.plain_data import as_text, plain
from orchestrator.records import Message, ToolCall, Turn
from orchestrator.rollout.endpoint.messages import Content, Wire, written
from orchestrator.rollout.policy import Reply
from orchestrator.rollout.tool_formats import HERMES, read_call
from orchestrator.seeding import derive_seed

CHARACTERS_PER_TOKEN = 4
"""Stands in for a tokenizer."""


def outgoing(messages: list[Message]) -> list[Message]:
    """Endpoints insist that each call, and only a call, is followed at once by its result. So the
    answer to a malformed call, which the assistant's message lacks, is sent as the user's."""
    sent: list[Message] = []
    results: dict[str, Message] = {}
    for message in messages:
        if message["role"] != "tool":
            calls = message.get("tool_calls") or ()
            results = {call["id"]: _empty_result(call["id"]) for call in calls}
            sent += [written(message), *results.values()]
        elif result := results.pop(message.get("tool_call_id", ""), None):
            result["content"] = message["content"]
        else:
            sent.append({"role": "user", "content": message["content"]})
    return sent


def _empty_result(call: str) -> Message:
    return {"role": "tool", "tool_call_id": call, "content": ""}


class _Function(Wire):
    name: str = ""
    arguments: Any = ""


class _Call(Wire):
    id: str = ""
    function: _Function
    extra_content: Any = None


class _Message(Wire):
    content: Content | None = None
    refusal: str | None = None
    reasoning: Any = None
    reasoning_content: Any = None
    reasoning_details: Any = None
    extra_content: Any = None
    tool_calls: list[_Call] = Field(default_factory=list)

    @field_validator("content", mode="before")
    @classmethod
    def _without_thinking(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return content
        return [p for p in content if not (isinstance(p, dict) and p.get("type") == "thinking")]


class _Choice(Wire):
    message: _Message
    finish_reason: str = "stop"


class _Usage(Wire):
    prompt_tokens: NonNegativeInt = 0
    completion_tokens: NonNegativeInt | None = None


class _Completion(Wire):
    choices: list[_Choice] = Field(min_length=1)
    usage: _Usage = _Usage()


def read_reply(body: Any, seed: int) -> Reply:
    """Raises `ValueError`. The seed names the calls that have no id of their own."""
    completion = _Completion.model_validate(plain(body))
    choice, usage = completion.choices[0], completion.usage
    message, is_cut_off = choice.message, choice.finish_reason == "length"
    has_sampled = is_cut_off or message.reasoning or message.reasoning_content
    is_blank = message.content is None and not (
        message.refusal or message.tool_calls or has_sampled
    )
    if is_blank or choice.finish_reason in ("error", "abort", "content_filter"):
        raise ValueError("the model's reply is missing")
    content = text = message.content or message.refusal or ""
    calls: list[ToolCall] = []
    for number, given in enumerate(message.tool_calls):
        is_named = given.id and all(given.id != call.id for call in calls)
        name = given.id if is_named else f"call_{derive_seed(seed, number):014x}"
        calls.append(call := replace(_read(given.function), id=name))
        arguments = as_text(given.function.arguments) if call.fault else call.arguments
        markup = "\n" * bool(text) + HERMES.write(call.name, arguments)
        text += markup
        content += markup * bool(call.fault)
    tokens = usage.completion_tokens
    if tokens is None:
        tokens = -(-len(text) // CHARACTERS_PER_TOKEN)
    turn = Turn(text, tokens, "length" if is_cut_off else "stop", 0, tool_calls=calls)
    return Reply(turn, content, usage.prompt_tokens)


class Thinking:
    """What an endpoint sent of its model's thinking in one conversation. Some refuse a request with
    tools unless that comes back on the same messages. It is kept apart from the episode's
    messages, which a harness may rebuild from the fields that it knows."""

    def __init__(self) -> None:
        self._received: dict[str, _Message] = {}

    def note(self, body: Any, reply: Reply) -> None:
        """`reply` is what `read_reply` has made of `body`."""
        received = _Completion.model_validate(plain(body)).choices[0].message
        calls = zip(received.tool_calls, reply.turn.tool_calls, strict=True)
        received.tool_calls = [given for given, call in calls if not call.fault]
        self._received[_identity(written(reply.message))] = received

    def restored(self, message: Message) -> Message:
        """For one of the `outgoing` messages."""
        if (received := self._received.get(_identity(message))) is None:
            return message
        fields = {"reasoning_content", "reasoning_details", "extra_content"}
        message = message | received.model_dump(include=fields, exclude_none=True)
        if received.tool_calls:
            message["tool_calls"] = [
                call | given.model_dump(include=fields, exclude_none=True)
                for call, given in zip(message["tool_calls"], received.tool_calls, strict=True)
            ]
        return message


def _identity(message: Message) -> str:
    calls = [(c["id"], c["function"]["arguments"]) for c in message.get("tool_calls") or ()]
    return repr((message["role"], (message.get("content") or "").strip(), calls))


def _read(function: _Function) -> ToolCall:
    if not re.fullmatch(r"[\w.-]{1,128}", function.name, re.ASCII):
        return ToolCall(function.name, fault="the call can't be read: it has no valid name")
    return read_call(function.name, function.arguments)
