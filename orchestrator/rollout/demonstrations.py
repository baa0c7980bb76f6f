"""Encodes a written conversation as if the model had sampled each reply."""

from dataclasses import dataclass
from typing import Any

from orchestrator.data.prompts import RowError
from orchestrator.data.sft import is_trained_on, sft_messages
from orchestrator.errors import describe_error
from orchestrator.graders.thinking import THINK_OPEN
from orchestrator.inference.engine import Sample
from orchestrator.records import Message, Segment, Task
from orchestrator.redaction import redact_data
from orchestrator.rollout.chat_templates import Renderer, calls_as_text
from orchestrator.rollout.tape import Tape


@dataclass(frozen=True, slots=True)
class Demonstration:
    segments: list[Segment]

    @property
    def token_count(self) -> int:
        """Of those that are learned."""
        return sum(sum(segment.loss_mask) for segment in self.segments)


def encode_demonstration(chat: Renderer, row: Task) -> Demonstration:
    """Each reply is learned from the prompt that it would be sampled from, up to its EOS."""
    messages, tape = redact_data(sft_messages(row)), Tape(chat)
    tools = redact_data(row.row["tools"]) if isinstance(row.row.get("tools"), list) else []
    try:
        for index in (index for index, message in enumerate(messages) if is_trained_on(message)):
            prompt = _render(chat, messages[:index], tools, is_open=True)
            ids = _reply_ids(chat, prompt, messages[: index + 1], tools)
            if not (context := tape.context_for(prompt)) or not ids:
                raise ValueError("a prompt or a reply comes out empty")
            tape.record(prompt, context, Sample(ids, [0.0] * len(ids), "stop", 0))
    except Exception as error:
        reason = f"the chat template or the tokenizer fails: {describe_error(error)}"
        raise RowError(row, reason) from error
    return Demonstration(tape.segments)


def _render(chat: Renderer, messages: list[Message], tools: list[Any], is_open: bool) -> str:
    """Nothing is parsed here, so any format of the template's own will do."""
    has_calls = any(message.get("tool_calls") for message in messages)
    if (has_calls or tools) and chat.tool_support.writes_calls:
        return chat.render_as_given(messages, tools, is_open)
    if tools and chat.tool_support.shows_tools:
        return chat.render_as_given(calls_as_text(messages), tools, is_open)
    return chat.render(messages, tools, is_open)


def _reply_ids(chat: Renderer, prompt: str, messages: list[Message], tools: list[Any]) -> list[int]:
    closed = _render(chat, messages, tools, is_open=False)
    content = messages[-1].get("content") or ""
    if not chat.tokenizer.chat_template:
        return _continuation(chat, prompt, closed[len(prompt) :].removeprefix("\n\n")) + chat.ending
    if not closed.startswith(prompt):  # as where only a live reply opens with its thinking
        if messages[-1].get("tool_calls"):
            raise ValueError("it writes a past tool call otherwise than it asks for one")
        if prompt.rstrip().endswith(THINK_OPEN):
            content = content.lstrip().removeprefix(THINK_OPEN).lstrip()
        written = [token for token in chat.encode(closed) if token in chat.eos_ids]
        return _continuation(chat, prompt, content) + (written[-1:] or chat.ending)
    ids = _continuation(chat, prompt, closed[len(prompt) :])
    ends = [index for index, token in enumerate(ids) if token in chat.eos_ids]
    return ids[: ends[-1] + 1] if ends else ids + chat.ending


def _continuation(chat: Renderer, prompt: str, text: str) -> list[int]:
    """Encoded alone, a text gets a leading space from some tokenizers."""
    before, whole = chat.encode(prompt), chat.encode(prompt + text)
    return whole[len(before) :] if whole[: len(before)] == before else chat.encode(text)
