"""Renders the successive prompts of a conversation, with its tool calls as they were sampled."""

import json
from dataclasses import dataclass
from typing import Any

from orchestrator.records import Message
from orchestrator.rollout.chat_templates import Renderer
from orchestrator.rollout.template_messages import message_parts


@dataclass(frozen=True, slots=True)
class _Exchange:
    messages: list[Message]
    """The conversation up to and including the reply."""
    tools: list[Any]
    prompt: str
    text: str
    """The reply as it follows the prompt, without the end of turn."""


class History:
    """A template would respace a past call, and so the tokens on the tape would no longer be the
    start of the next prompt. Instead, only what the template writes after the turn is added.
    If the template does rewrite the past, as by dropping thinking, its own text is used."""

    def __init__(self, renderer: Renderer) -> None:
        self._renderer = renderer
        self._last: _Exchange | None = None

    def prompt(self, messages: list[Message], tools: list[Any]) -> str:
        return self._extended(messages, tools) or self._renderer.render(messages, tools)

    def add(self, messages: list[Message], tools: list[Any], prompt: str, text: str) -> None:
        """Records that the last message was the reply `text` to the prompt."""
        has_calls = any(message.get("tool_calls") for message in messages)
        escaped = self._renderer.escape(text)
        self._last = _Exchange(messages, tools, prompt, escaped) if has_calls else None

    def _extended(self, messages: list[Message], tools: list[Any]) -> str | None:
        if not (last := self._last) or tools != last.tools:
            return None
        count = len(last.messages)
        if list(map(_key, messages[:count])) != list(map(_key, last.messages)):
            return None
        if len(self._renderer.tool_support.split_parallel_calls(last.messages[-1:])) > 1:
            return None  # the template has no way to show this turn as one
        outlines = [*map(_outline, messages[:count]), *messages[count:]]
        before = self._renderer.render(outlines[: count - 1], tools)
        after, reply = self._renderer.render(outlines, tools), last.messages[-1]
        if not reply.get("tool_calls"):
            is_kept = after.startswith(before + last.text)
            return last.prompt + after[len(before) :] if is_kept else None
        ends, start = self._renderer.end_texts, len(before.rstrip())
        if not after.startswith(before.rstrip()) or any(end in last.text for end in ends):
            return None
        end = min((after.index(each, start) for each in ends if each in after[start:]), default=0)
        thoughts = message_parts(reply).thinking.strip().splitlines()  # it may have thought twice
        kept = *thoughts, reply["tool_calls"][0]["function"]["name"]
        if not all(self._renderer.escape(each) in after[start:end] for each in kept):
            return None
        return last.prompt + last.text + after[end:]


def _outline(message: Message) -> Message:
    """Keeps of a turn with calls what the text after it can depend on. Its arguments could hold an
    end of turn, and some templates write its answer after the results."""
    if not (calls := message.get("tool_calls")):
        return message
    bare = [call | {"function": call["function"] | {"arguments": {}}} for call in calls]
    content = (message.get("content") or "").removesuffix(message_parts(message).answer)
    return message | {"content": content, "tool_calls": bare}


def _key(message: Message) -> object:
    """A client may trim a reply before it sends that back."""
    if message["role"] != "assistant":
        return message
    calls = [(call.get("id"), call.get("function")) for call in message.get("tool_calls") or ()]
    thinking, answer, _ = message_parts(message)
    return thinking.strip(), answer.strip(), json.dumps(calls, sort_keys=True)
