"""Finds out what a chat template can do with tools, and fits conversations to that."""

import hashlib
import json
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import product, takewhile
from typing import Any, Literal, get_args

from orchestrator.records import Message, ToolCall
from orchestrator.rollout.tool_calls import plain_text
from orchestrator.rollout.tool_calls.learning import (
    FIRST,
    SECOND,
    TEXT,
    TOOLS,
    Probe,
    escaped,
    learn_parser,
    reads_back,
)
from orchestrator.rollout.tool_calls.marks import fill
from orchestrator.rollout.tool_calls.parser import HERMES, NAMED_ID, ToolParser

Render = Callable[[list[Message], list[Any], bool], str]
IdStyle = Literal["any", "nine characters", "with name"]

_QUESTION: Message = {"role": "user", "content": "How many are there"}
_RESULT = "Nineteen"


@dataclass(frozen=True)
class ToolSupport:
    """What a chat template can do with tools. Whatever it cannot do is done in plain text."""

    parser: ToolParser = HERMES
    is_native: bool = False
    """Whether the format of calls is the template's own."""
    takes_system: bool = False
    shows_tools: bool = False
    needs_descriptions: bool = False
    writes_calls: bool = False
    arguments_as_text: bool = False
    id_style: IdStyle = "any"
    numbers_each_turn_anew: bool = False
    shows_lone_results: bool = False
    """Whether it shows a result that follows no call, as the answer to a malformed call does."""

    def adapt(self, messages: list[Message], tools: list[Any]) -> tuple[list[Message], list[Any]]:
        """Returns the messages and tools to give to the template."""
        messages = self._with_ids(self.split_parallel_calls(messages))
        messages = [self._with_calls(each) if each.get("tool_calls") else each for each in messages]
        if not self.shows_lone_results:
            messages = plain_text.lone_results_as_text(messages)
        if tools and not self.shows_tools:
            return plain_text.describe_tools(messages, tools, self.parser, self.takes_system), []
        return messages, [_described(tool) for tool in tools] if self.needs_descriptions else tools

    def split_parallel_calls(self, messages: list[Message]) -> list[Message]:
        """Gives each call its own turn, followed by its result, if a turn can hold only one."""
        if not self.writes_calls or self.parser.between is not None:
            return messages
        split: list[Message] = []
        position = 0
        while position < len(messages):
            message, position = messages[position], position + 1
            if len(calls := message.get("tool_calls") or ()) < 2:
                split.append(message)
                continue
            results = list(takewhile(lambda each: each["role"] == "tool", messages[position:]))
            position += len(results)
            ids = [call.get("id") for call in calls]
            if all(result.get("tool_call_id") in ids for result in results):
                results.sort(key=lambda result: ids.index(result.get("tool_call_id")))
            weight = {key: message[key] for key in ("weight",) if key in message}
            for number, call in enumerate(calls):
                turn = {"role": "assistant", "content": "", **weight} if number else message
                split += [turn | {"tool_calls": [call]}, *results[number : number + 1]]
            split += results[len(calls) :]
        return split

    def _with_calls(self, message: Message) -> Message:
        functions = [call.get("function", call) for call in message["tool_calls"]]
        calls = [(each["name"], _arguments(each)) for each in functions]
        if not self.writes_calls:
            parts = [message.get("content"), self.parser.write_all(calls)]
            rest = {key: value for key, value in message.items() if key != "tool_calls"}
            return rest | {"content": "\n".join(filter(None, parts))}
        written = [
            {"id": given.get("id", ""), "type": "function", "function": self._function(*call)}
            for given, call in zip(message["tool_calls"], calls, strict=True)
        ]
        return message | {"content": message.get("content") or "", "tool_calls": written}

    def _function(self, name: str, arguments: Any) -> dict[str, Any]:
        if isinstance(arguments, dict):
            arguments = escaped(self.parser, ToolCall(name, arguments)).arguments
        if self.arguments_as_text and not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        return {"name": name, "arguments": arguments}

    def _with_ids(self, messages: list[Message]) -> list[Message]:
        if self.id_style == "any":
            return messages
        issued: list[str] = []
        known: dict[Any, str] = {}

        def new_id(old: Any, name: str) -> str:
            if self.id_style == "with name":
                stem = f"functions.{name}:"
                issued.append(old if str(old).startswith(stem) else f"{stem}{len(issued)}")
            elif re.fullmatch("[A-Za-z0-9]{9}", str(old)):
                issued.append(old)
            else:
                issued.append(hashlib.sha256(ascii(old).encode()).hexdigest()[:9])
            known[old] = issued[-1]
            return issued[-1]

        def restyled(message: Message) -> Message:
            if message["role"] == "tool":
                old = message.get("tool_call_id")
                new = known.get(old) or new_id(old, message.get("name", ""))
                return message | {"tool_call_id": new}
            if self.numbers_each_turn_anew:
                issued.clear()
            calls = [
                call | {"id": new_id(call.get("id"), call.get("function", call)["name"])}
                for call in message.get("tool_calls") or ()
            ]
            return message | {"tool_calls": calls} if calls else message

        return [restyled(message) for message in messages]


def probe_tool_support(render: Render, endings: Iterable[str]) -> ToolSupport:
    """`endings` are the texts of the tokens that end a turn."""
    template = _Template(render, [ending for ending in endings if ending])
    system = template.render([{"role": "system", "content": "Mind the weir."}, _QUESTION], [])
    fallback = ToolSupport(takes_system="weir" in system)
    prompt = template.render([_QUESTION], TOOLS)
    bare_tool = {"type": "function", "function": {"name": "f", "parameters": _NO_DESCRIPTIONS}}
    support = replace(
        fallback,
        is_native=True,
        shows_tools=FIRST.name in prompt,
        needs_descriptions=not template.render([_QUESTION], [bare_tool]),
    )
    # Some templates ask for Hermes calls, but expect them within a message's text.
    asks_for_hermes = support.shows_tools and HERMES.start.strip() in prompt
    written = template.probe(replace(support, writes_calls=True), "").reply("", FIRST)
    if learned := _learn(template, support):
        support = learned
    elif not asks_for_hermes or FIRST.name in written:
        return fallback
    lone = [_QUESTION, {"role": "assistant", "content": TEXT}, FIRST.result(_RESULT)]
    unchanged = replace(support, shows_lone_results=True)
    if _RESULT in template.render(*unchanged.adapt(lone, TOOLS)):
        return unchanged
    answered = [_QUESTION, _reply("", [FIRST]), FIRST.result(_RESULT)]
    return support if _RESULT in template.render(*unchanged.adapt(answered, TOOLS)) else fallback


_NO_DESCRIPTIONS = {"type": "object", "properties": {"a": {"type": "string"}}, "required": []}


def _learn(template: "_Template", support: ToolSupport) -> ToolSupport | None:
    """Tries each form in which templates expect calls, until one gives a format."""
    for no_text, id_style, as_text in product(("", None), get_args(IdStyle), (False, True)):
        given = replace(support, writes_calls=True, arguments_as_text=as_text, id_style=id_style)
        probe = template.probe(given, no_text)
        long_id = replace(FIRST, id="call_0123456789abcd")
        if not probe.write("", [long_id]) or not (parser := learn_parser(probe)):
            continue
        # Some templates lose a call that has text beside it, or misplace one in a later turn.
        later = template.probe(given, no_text, [_reply("", [SECOND]), SECOND.result(_RESULT)])
        writes_calls = no_text is not None and all(
            reads_back(parser, *trial, [FIRST]) for trial in ((probe, TEXT), (later, ""))
        )
        # A template may make up such an id for a call, and yet take a result's as it is given.
        if NAMED_ID in parser.start:
            is_anew = fill(NAMED_ID, FIRST.name) in later.reply("", FIRST)
            given = replace(given, id_style="with name", numbers_each_turn_anew=is_anew)
        return replace(given, parser=parser, writes_calls=writes_calls)
    return None


@dataclass(frozen=True)
class _Template:
    as_given: Render
    endings: list[str]

    def render(self, messages: list[Message], tools: list[Any], is_prompt: bool = True) -> str:
        try:
            return self.as_given(messages, tools, is_prompt)
        except Exception:  # a template may raise anything
            return ""

    def probe(
        self, support: ToolSupport, no_text: str | None, history: Sequence[Message] = ()
    ) -> Probe:
        # Until the format is known, the messages go to the template with nothing put into text.
        support = replace(support, shows_tools=True, shows_lone_results=True)

        def after_history(*replies: Message) -> str:
            messages, tools = support.adapt([_QUESTION, *history, *replies], TOOLS)
            messages = [each | {"content": each["content"] or no_text} for each in messages]
            text = self.render(messages, tools, is_prompt=not replies)
            return text.partition(_RESULT if history else _QUESTION["content"])[2]

        return Probe(
            lambda text, calls: after_history(_reply(text, calls)), after_history(), self.endings
        )


def _reply(text: str, calls: Sequence[ToolCall]) -> Message:
    written = [{"id": call.id, "name": call.name, "arguments": call.arguments} for call in calls]
    return {"role": "assistant", "content": text} | ({"tool_calls": written} if calls else {})


def _arguments(function: dict[str, Any]) -> Any:
    """Rows in OpenAI's own format hold the arguments as JSON text."""
    arguments = function.get("arguments") or {}
    try:
        return json.loads(arguments) if isinstance(arguments, str) else arguments
    except ValueError:
        return arguments


def _described(tool: dict[str, Any]) -> dict[str, Any]:
    """Adds the empty descriptions and parameters without which some templates fail."""
    function = dict(tool.get("function", tool))
    function.setdefault("description", "")
    parameters = dict(function.get("parameters") or {"type": "object"})
    parameters["properties"] = {
        key: each | {"description": each.get("description", "")} if isinstance(each, dict) else each
        for key, each in (parameters.get("properties") or {}).items()
    }
    return {"type": "function", "function": function | {"parameters": parameters}}
