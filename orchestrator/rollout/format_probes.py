"""Learns a model's chat format, by having its template render conversations of sentinel texts."""

import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import takewhile
from typing import Any

from orchestrator.images.messages import with_text_part
from orchestrator.records import Message, ToolCall
from orchestrator.rollout.chat_format import ChatFormat, ThinkingFormat, ThinkingKey
from orchestrator.rollout.chat_model import call_as_dict
from orchestrator.rollout.template_messages import (
    with_system_message,
    with_thinking_at,
)
from orchestrator.rollout.tool_calls.support import Render
from orchestrator.thinking import OTHER_TAGS, THINK_CLOSE, THINK_OPEN

# Lower-case words, which any tokenizer can write and no template holds.
SYSTEM, QUESTION, THOUGHT, ANSWER = "mind the weir", "count otters", "try the holt", "nine swam"
FOLLOW_UP, RIVER, RESULT = "and beavers", "upper wye", "nine seen"

CALL = ToolCall("look_up_otters", {"river": RIVER}, id="call00001")
TOOL = {
    "type": "function",
    "function": {
        "name": CALL.name,
        "description": "counts them",
        "parameters": {
            "type": "object",
            "properties": {"river": {"type": "string", "description": "its name"}},
            "required": ["river"],
        },
    },
}
ASKING: Message = {"role": "user", "content": QUESTION}
ANSWERING: Message = {"role": "assistant", "content": ANSWER}
_FOLLOWING_UP: Message = {"role": "user", "content": FOLLOW_UP}

TAG = r"<[^<>\s]{1,60}>|\[/?[A-Z_]{2,60}\]"
"""Matches a mark, whether or not the tokenizer has a token for it."""
_NAMES_THINKING = re.compile("think|thought|reason", re.IGNORECASE)
_KEYS: tuple[ThinkingKey, ...] = ("reasoning_content", "thinking", "reasoning", "part")
_KEYS_FOR_OTHER_THINGS = {"role", "content", "name", "type", "text", "refusal", "tool_calls"}
_LOOKUP = re.compile(r"""(?:\w\.|\[['"]|\.get\(['"])([a-z_]+)\b(?!\()""")
MIN_END_CHARACTERS = 3
"""A shorter end of plain text, such as a full stop, would also stop a reply in its middle."""


def calling(*calls: ToolCall, content: str = "") -> Message:
    return {"role": "assistant", "content": content, "tool_calls": [*map(call_as_dict, calls)]}


class Marks:
    """Divides a template's text into marks and words, so that neither is cut in two."""

    def __init__(self, added_tokens: Iterable[str]) -> None:
        self.tokens = {each for each in added_tokens if re.match(r"[^\w\s].", each)}
        untagged = (each for each in self.tokens if not re.fullmatch(TAG, each))
        marks = "|".join([*map(re.escape, sorted(untagged, key=len, reverse=True)), TAG])
        self._mark, self._piece = re.compile(marks), re.compile(rf"{marks}|\w+|\S")

    def within(self, text: str) -> list[str]:
        return self._mark.findall(text)

    def leading(self, text: str) -> str:
        """The mark that the text starts with, after any whitespace, or else ""."""
        return found[0] if (found := self._mark.match(text.lstrip())) else ""

    def common_start(self, first: str, second: str) -> str:
        """Returns the start of `first` that `second` has too. Whitespace within it may differ."""
        ends = 0, 0
        for one, other in zip(*map(self._piece.finditer, (first, second)), strict=False):
            if one[0] != other[0]:
                break
            ends = one.end(), other.end()
        rests = zip(first[ends[0] :], second[ends[1] :], strict=False)
        spaces = takewhile(lambda pair: pair[0] == pair[1] and pair[0].isspace(), rests)
        return first[: ends[0] + len(list(spaces))]


def learn_format(
    render: Render,
    source: str,
    marks: Marks,
    eos_texts: Collection[str],
    response_template: Mapping[str, Any] | None = None,
) -> ChatFormat:
    """`source` is the template's text, and `response_template` is the tokenizer's, if any."""
    probes = _Probes(render, marks, eos_texts)
    thinking, answer_opening, closed = probes.rendered_thinking(source)
    if not thinking:
        thinking = probes.inline_thinking(source, response_template or {})
        answer_opening = probes.answer_opening(probes.prompt, thinking)
    if (start := probes.prompt.rfind(thinking.opening.strip())) >= 0:
        prefill = probes.prompt[start:]
        thinking = replace(thinking, prefill="" if thinking.closing.strip() in prefill else prefill)
    learned = ChatFormat(
        thinking,
        answer_opening,
        header_marks=probes.header_marks(),
        needs_parts=probes.needs_parts,
        needs_system=probes.needs_system,
        takes_system=probes.takes_system(),
        keeps_system_after_calls=probes.keeps_system_after_calls(),
        takes_text_beside_calls=probes.takes_text_beside_calls(thinking.key),
    )
    learned = probes.with_answer_end(learned, closed)
    call_end = probes.call_end(learned)
    ends = tuple(filter(None, dict.fromkeys([*learned.ends, call_end])))
    return replace(learned, call_end=call_end, ends=ends)


class _Probes:
    def __init__(self, render: Render, marks: Marks, eos_texts: Collection[str]) -> None:
        self._render, self._marks, self._eos_texts = render, marks, eos_texts
        self.needs_parts = self.needs_system = False
        if not self._attempt([ASKING], is_prompt=True):
            self.needs_system = bool(self._attempt(with_system_message([ASKING]), is_prompt=True))
        if ANSWER not in self._after_question(ANSWERING):
            self.needs_parts = True
            self.needs_parts = ANSWER in self._after_question(ANSWERING)
        self.prompt = self._after_question(is_prompt=True)
        self._closed = self._after_question(ANSWERING)
        past = self._after_question(ANSWERING, _FOLLOWING_UP, is_prompt=True)
        self._after_past_answer = _between(past, ANSWER, FOLLOW_UP)

    def _attempt(self, messages: list[Message], is_prompt: bool) -> str:
        tools = [TOOL] if any("tool_calls" in each for each in messages) else []
        if self.needs_system:
            messages = with_system_message(messages)
        if self.needs_parts:
            messages = [with_text_part(each) for each in messages]
        for form in (messages, [_with_arguments_as_text(each) for each in messages]):
            try:
                return self._render(form, tools, is_prompt)
            except Exception:  # a template may raise anything
                continue
        return ""

    def _after_question(self, *messages: Message, is_prompt: bool = False) -> str:
        """What comes before the question is left out, since it may vary with the other messages."""
        return self._attempt([ASKING, *messages], is_prompt).partition(QUESTION)[2]

    def takes_system(self) -> bool:
        shown = self._attempt([{"role": "system", "content": SYSTEM}, ASKING], is_prompt=True)
        return SYSTEM in shown or QUESTION not in self._attempt([ASKING], is_prompt=True)

    def keeps_system_after_calls(self) -> bool:
        """Some templates show the system message only while the user's turn is the last."""
        system = {"role": "system", "content": SYSTEM}
        shown = self._attempt([system, ASKING, calling(CALL), CALL.result(RESULT)], is_prompt=True)
        return SYSTEM in shown or RESULT not in shown

    def takes_text_beside_calls(self, key: ThinkingKey | None) -> bool:
        """Some templates refuse such text beside thinking, or write it after the tool's result."""
        if not key or RESULT not in self._after_question(calling(CALL), CALL.result(RESULT)):
            return True
        message = with_thinking_at(key, calling(CALL, content=ANSWER), THOUGHT)
        shown = self._after_question(message, CALL.result(RESULT))
        return bool(shown) and ANSWER not in shown.partition(RESULT)[2]

    def header_marks(self) -> tuple[str, ...]:
        header = self._marks.common_start(self.prompt, self._closed)
        return tuple(dict.fromkeys(self._marks.within(header + self._after_past_answer)))

    # Thinking

    def rendered_thinking(self, source: str) -> tuple[ThinkingFormat | None, str, str]:
        """Returns the marks that the template itself writes around thinking, if it does, with the
        opening of an answer, and a whole turn."""
        keys = (*_KEYS, "content", *self._other_thinking_keys(source))
        for reply, sentinel in ((ANSWERING, ANSWER), (calling(CALL), CALL.name)):
            for key in keys:
                shown = self._after_question(with_thinking_at(key, reply, THOUGHT))
                before, gap = shown.partition(THOUGHT)[0], _between(shown, THOUGHT, sentinel)
                is_dumped = key == "part" and re.search("[\"']type[\"']", before)
                is_copied = key == "content" and THINK_CLOSE in gap
                if not gap.strip() or is_dumped or is_copied:
                    continue
                if not (header := self._header(before)) and not before.strip():
                    continue
                thinking = ThinkingFormat(before[len(header) :], gap, key=key, is_native=True)
                if mark := self._marks.leading(gap):
                    rest = gap.partition(mark)[2].lstrip("\n")
                    rest = "" if rest.isspace() else rest
                    thinking = replace(thinking, closing=gap.removesuffix(rest))
                opening = self.answer_opening(header, thinking)
                if sentinel != ANSWER:
                    return thinking, opening, self._closed
                rest = gap.removeprefix(thinking.closing)
                if opening.strip() and rest.endswith(opening):
                    thinking = replace(thinking, separator=rest.removesuffix(opening))
                elif rest:
                    opening = rest
                if thinking.has_think_tags and self._reads_think_tags(key):
                    thinking = replace(thinking, key=None)
                return thinking, opening, shown
        return None, "", self._closed

    def _other_thinking_keys(self, source: str) -> Iterator[ThinkingKey]:
        """Yields the other keys that the template looks up, if they are named like thinking or
        their text comes before the answer, between marks that a reply otherwise lacks."""
        for key in sorted(set(_LOOKUP.findall(source)) - _KEYS_FOR_OTHER_THINGS - set(_KEYS)):
            shown = self._after_question(ANSWERING | {key: THOUGHT})
            sides = shown.partition(THOUGHT)[0], _between(shown, THOUGHT, ANSWER)
            opening, closing = (self._marks.within(side) for side in sides)
            is_enclosed = opening and closing and opening[-1] not in self._closed
            if is_enclosed or _NAMES_THINKING.search(key):
                yield key

    def _header(self, before_thought: str) -> str:
        """What every reply comes after: the generation prompt without any thinking of its own."""
        header = self._marks.common_start(before_thought, self._closed.partition(ANSWER)[0])
        if header.startswith(self.prompt):
            header = self.prompt
        if not before_thought[len(header) :].strip() and (marks := self._marks.within(header)):
            header = header[: header.rindex(marks[-1])]  # even a reply without thinking opens it
        return header

    def _reads_think_tags(self, key: ThinkingKey) -> bool:
        """Whether the template does the same with tags in the content, which then stays whole."""
        for more in ([], [_FOLLOWING_UP]):
            keyed, tagged = (
                self._after_question(with_thinking_at(each, ANSWERING, THOUGHT), *more).split()
                for each in (key, "content")
            )
            if "".join(keyed) != "".join(tagged):
                return False
        return True

    def inline_thinking(self, source: str, response_template: Mapping[str, Any]) -> ThinkingFormat:
        """Finds the marks of a model whose template leaves it to the content to write them."""
        for opening, closing in self._thinking_marks(source, response_template):
            prefill = self.prompt.rpartition(opening)[2] if opening in self.prompt else ""
            if prefill.startswith("\n") or opening[-1].isalnum():
                gap = "\n\n" if closing == THINK_CLOSE else ""
                return ThinkingFormat(f"{opening}\n", f"\n{closing}{gap}", is_native=True)
            return ThinkingFormat(opening, closing, is_native=True)
        return ThinkingFormat()

    def _thinking_marks(
        self, source: str, response_template: Mapping[str, Any]
    ) -> Iterator[tuple[str, str]]:
        """Yields pairs of marks, those with the strongest evidence first."""
        for name, field in response_template.get("fields", {}).items():
            match field:
                case {"open": str(opening) | [str(opening), *_], "close": str(closing)}:
                    if name in _KEYS and opening.strip() and closing.strip():
                        yield opening.strip(), closing.strip()
        common = [(THINK_OPEN, THINK_CLOSE), *OTHER_TAGS]
        yield from (pair for pair in common if any(mark in source for mark in pair))
        prefill = self.prompt.removeprefix(self._marks.common_start(self.prompt, self._closed))
        for mark in dict.fromkeys(self._marks.within(prefill + source)):
            opening, closing = _pair_of(mark)
            is_opened = opening in prefill and _NAMES_THINKING.search(opening)
            if is_opened or (closing in source and self._drops(opening + THOUGHT + closing)):
                yield opening, closing
        tokens = self._marks.tokens
        named = (_pair_of(each) for each in sorted(tokens) if _NAMES_THINKING.search(each))
        yield from (pair for pair in (*common, *named) if pair[1] in tokens)

    def _drops(self, thinking: str) -> bool:
        reply = ANSWERING | {"content": thinking + ANSWER}
        past = self._after_question(reply, _FOLLOWING_UP, is_prompt=True)
        return ANSWER in past and THOUGHT not in past

    def answer_opening(self, header: str, thinking: ThinkingFormat) -> str:
        if ANSWER not in self._closed or not self._closed.startswith(header):
            return ""
        opening = self._closed[len(header) :].partition(ANSWER)[0]
        if thinking.closing.strip() in opening:
            opening = opening.partition(thinking.closing.strip())[2]
            return opening.removeprefix(thinking.separator).lstrip("\n")
        return opening.removeprefix(thinking.opening)  # in some formats, the header opens it

    # The end of a turn

    def with_answer_end(self, learned: ChatFormat, closed: str) -> ChatFormat:
        """A mark that also stands within a turn cannot end one."""
        thinking, past = learned.thinking, self._after_past_answer
        inner = self._marks.within(thinking.closing + thinking.separator + learned.answer_opening)
        whole = closed.partition(ANSWER)[2]
        shared = self._marks.common_start(whole, past)
        tail = shared if shared.strip() else whole
        if marks := [each for each in self._marks.within(tail) if each not in inner]:
            known = [*self._eos_texts, self._user_end()]
            end = next((each for each in marks if each in known), marks[-1])
            past_end = "" if shared.strip() else self._marks.leading(past)
            ends = (end,) if past_end in inner else (end, past_end)
            closing = whole.partition(end)[0]
            return replace(learned, answer_closing=closing, answer_end=end, ends=ends)
        if len(tail.strip()) >= MIN_END_CHARACTERS and not self._marks.within(tail):
            return replace(learned, answer_end=(end := tail.rstrip()), ends=(end,))
        # The template writes no end, so the turn lasts until the next one's header.
        header = past.removeprefix(tail)
        if (mark := self._marks.leading(header)) and mark not in inner:
            closing = past.partition(mark)[0] if not tail.strip() else tail
            return replace(learned, answer_closing=closing, answer_end=mark, ends=(mark,))
        end = (header if tail.strip() else past).rstrip()
        is_distinct = len(end) >= MIN_END_CHARACTERS
        return replace(learned, answer_closing=tail, ends=(end,) if is_distinct else ())

    def _user_end(self) -> str:
        if (ending := self._after_question()) == self.prompt:  # it always writes the prompt
            return self._marks.leading(ending)
        return "".join(self._marks.within(ending)[-1:])

    def call_end(self, learned: ChatFormat) -> str:
        closed = self._after_question(calling(CALL)).partition(RIVER)[2]
        continued = self._after_question(calling(CALL), CALL.result(RESULT))
        continued = _between(continued, RIVER, RESULT)
        if not closed or not continued:
            return learned.answer_end
        ends = [each for each in (*learned.ends, *self._eos_texts) if each]
        # Of two ends, the one that stays when a result follows keeps an episode in one segment.
        for end in sorted((each for each in ends if each in closed), key=closed.index):
            kept = self._marks.leading(continued.removeprefix(closed.partition(end)[0]))
            return kept if kept in ends else end
        last = "".join(self._marks.within(closed)[-1:])
        writes_end = self._closed.partition(ANSWER)[2].strip()
        if writes_end and last and closed.rstrip().endswith(last) and self._ends_calls(last):
            return last
        following = continued.removeprefix(self._marks.common_start(continued, closed))
        return self._marks.leading(following) or learned.answer_end

    def _ends_calls(self, mark: str) -> bool:
        """Tells the end of a turn from a mark that closes each of its calls."""
        second = replace(CALL, id="call00002", arguments={"river": FOLLOW_UP})
        between = _between(self._after_question(calling(CALL, second)), RIVER, FOLLOW_UP)
        next_header = self.prompt.removeprefix(self._marks.leading(self.prompt)).strip()
        return mark not in between or bool(next_header and next_header in between)


def _between(text: str, first: str, second: str) -> str:
    gap, is_found, _ = text.partition(first)[2].partition(second)
    return gap if is_found else ""


def _pair_of(mark: str) -> tuple[str, str]:
    """Returns the opening and the closing mark that go with either."""
    opening = mark.replace("/", "", 1)
    ending = re.sub("(start|begin)|START|BEGIN", lambda word: "end" if word[1] else "END", opening)
    return opening, ending if ending != opening else re.sub(r"(?=\w)", "/", opening, count=1)


def _with_arguments_as_text(message: Message) -> Message:
    calls = [
        call
        | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}}
        for call in message.get("tool_calls", ())
    ]
    return message | {"tool_calls": calls} if calls else message
