"""Writes a given reply as the model would sample it, so that the renderer reads the same back."""

import logging
import re
from collections.abc import Iterator
from functools import cache
from typing import Any

from orchestrator.records import Message
from orchestrator.rollout.chat_templates import Renderer
from orchestrator.rollout.format_probes import ASKING, QUESTION
from orchestrator.rollout.template_messages import REASONING, message_parts, with_parts
from orchestrator.thinking import THINK_OPEN, split_thinking

log = logging.getLogger(__name__)

_CURSOR = "continuefromhere"


def write_reply(renderer: Renderer, messages: list[Message], tools: list[Any]) -> str:
    """Returns the last message as text to follow its generation prompt, without the end of turn.

    That is the template's own text if it reads back as the message. Many templates show a past
    reply differently from a new one, and then it is put together from the learned marks."""
    prompt = renderer.render(messages[:-1], tools)
    reply = _normalized(renderer, messages[-1])
    thinking, answer, is_unfinished = message_parts(reply)
    names = [call["function"]["name"] for call in reply.get("tool_calls") or ()]
    marks, inexact = renderer.format.thinking, []
    if thinking.strip() and marks.is_closed_by(prompt):
        _warn_once(
            "the chat template's prompt closes the thinking, so a reply's thinking follows it as a "
            "second block; to have the prompt leave it open, set model.chat_template_kwargs, such "
            "as `enable_thinking = true`"
        )
    opened = marks.opened_by(prompt)
    expected = opened.removeprefix(marks.opening.strip()) + thinking
    for candidate in _candidates(renderer, prompt, [*messages[:-1], reply], tools):
        text = renderer.unescape(candidate)
        read = renderer.read(opened + text, tools if names else None)
        if [None if call.fault else call.name for call in read.calls] != names:
            continue
        parts = split_thinking(read.content)
        is_same = _is_same(parts.thinking, expected) and _is_same(parts.answer, answer)
        if is_same and parts.is_unfinished == is_unfinished:
            return text
        inexact.append(text)
    if not inexact:
        raise ValueError(f"its call to `{names[0]}` cannot be written so that it is read back")
    if names:
        _warn_once("the chat format has no place for text beside a tool call, so it is not learned")
    return inexact[-1]


def reply_ids(renderer: Renderer, prompt: str, text: str, has_calls: bool) -> list[int]:
    """Encodes a reply and its end of turn, as they follow the prompt."""
    end = renderer.format.call_end if has_calls else renderer.format.answer_end
    ids = renderer.encode_after(prompt, renderer.escape(text) + end)
    return ids if end else ids + renderer.default_ending


def reply_start(renderer: Renderer, messages: list[Message], tools: list[Any]) -> str:
    """Returns the last message as the start of a reply, to follow its generation prompt.

    It ends within the thinking if that is left open, or if the message has nothing else."""
    started = messages[-1]
    if started["role"] != "assistant" or started.get("tool_calls"):
        raise ValueError("only an assistant's message without tool calls can be continued")
    thinking, answer, is_unfinished = message_parts(started)
    if is_unfinished or (thinking and not started["content"]):
        thinking, answer = thinking + _CURSOR, "."
    elif started["content"]:
        answer += _CURSOR
    else:
        return ""
    if not started.get(REASONING):
        thinking, answer = renderer.format.thinking.unpadded(thinking, answer)
    whole = write_reply(renderer, [*messages[:-1], with_parts(started, thinking, answer)], tools)
    return renderer.escape(whole.rpartition(_CURSOR)[0])


def render_prompt(
    renderer: Renderer, messages: list[Message], tools: list[Any], continue_final_message: bool
) -> str:
    if not continue_final_message:
        return renderer.render(messages, tools)
    return renderer.render(messages[:-1], tools) + reply_start(renderer, messages, tools)


def _normalized(renderer: Renderer, reply: Message) -> Message:
    """A row may hold the model's own marks, or space `<think>` tags as another model does."""
    marks = renderer.format.thinking
    has_spacing = marks.opening != THINK_OPEN and message_parts(reply).thinking
    if marks.has_think_tags and not marks.key and not has_spacing:
        return reply
    content = reply.get("content") or ""
    if marks.opening.strip() in content:
        content = renderer.read(content).content
    thinking, answer, is_unfinished = message_parts(reply | {"content": content})
    if is_unfinished:
        return with_parts(reply, "", THINK_OPEN + thinking)
    if answer == content:
        return reply
    return with_parts(reply, thinking.strip("\n"), answer.lstrip("\n"))


def _candidates(
    renderer: Renderer, prompt: str, messages: list[Message], tools: list[Any]
) -> Iterator[str]:
    """Yields ways to write the last message, the closest to the template's own first."""
    learned, reply = renderer.format, messages[-1]
    if renderer.tokenizer.chat_template:
        closed = renderer.render(messages, tools, add_generation_prompt=False)
        if closed.startswith(prompt):
            yield _without_end(renderer, closed[len(prompt) :], reply)
    thinking, answer, is_unfinished = message_parts(reply)
    opened = learned.thinking.opened_by(prompt)
    if is_unfinished:
        yield thinking.lstrip() if opened else learned.thinking.opening + thinking
        return
    start = learned.thinking.write(thinking, prompt)
    content = reply.get("content") or ""
    if learned.thinking.has_think_tags and answer != content and not reply.get(REASONING):
        start = content.removesuffix(answer).lstrip().removeprefix(THINK_OPEN)
        start = start.lstrip() if opened else THINK_OPEN + start
    wrapped = "" if start and learned.answer_opening.isspace() else learned.answer_opening
    wrapped += answer
    if not reply.get("tool_calls"):
        yield start + wrapped + learned.answer_closing
        return
    yield start + _turn_alone(renderer, with_parts(reply, "", answer), tools)
    calls = _turn_alone(renderer, with_parts(reply, "", ""), tools)
    separator = learned.thinking.separator
    between = learned.thinking.closing + separator if separator else learned.answer_closing
    yield start + wrapped + (between or "\n") + calls
    yield start + calls


def _turn_alone(renderer: Renderer, reply: Message, tools: list[Any]) -> str:
    """Has the template write a reply that has no thinking, as the first of a conversation."""
    prompt = renderer.render([ASKING], tools).partition(QUESTION)[2]
    closed = renderer.render([ASKING, reply], tools, add_generation_prompt=False)
    closed = closed.partition(QUESTION)[2]
    text = closed.removeprefix(renderer.marks.common_start(closed, prompt))
    marks = renderer.format.thinking
    opening, closing = (re.escape(mark.strip()) for mark in (marks.opening, marks.closing))
    text = re.sub(rf"\A(\s*({opening})?\s*{closing})?\n*", "", text)
    return _without_end(renderer, text, reply)


def _without_end(renderer: Renderer, text: str, reply: Message) -> str:
    """Cuts the template's text at the first end of turn that the reply does not itself hold."""
    ends = re.compile("|".join(map(re.escape, renderer.end_texts)) or "(?!)")
    arguments = (str(call["function"]["arguments"]) for call in reply.get("tool_calls") or ())
    own = " ".join([reply.get(REASONING, ""), reply["content"], *arguments])
    found = list(ends.finditer(text))[len(ends.findall(own)) :]
    return text[: found[0].start()] if found else text


def _is_same(first: str, second: str) -> bool:
    """Templates differ in the whitespace that they keep."""
    return "".join(first.split()) == "".join(second.split())


@cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)
