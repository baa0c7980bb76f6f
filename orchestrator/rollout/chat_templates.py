"""Turns messages into tokens with the model's chat template, and tokens back into text."""

import json
import logging
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from os.path import commonprefix
from typing import TYPE_CHECKING, Any

from orchestrator.graders.thinking import THINK_OPEN
from orchestrator.records import Message, ToolCall
from orchestrator.rollout.chat_model import cut_at_stop
from orchestrator.rollout.tool_parsers import HERMES, LLAMA, QWEN_XML, ToolParser, parse_tool_calls

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


Render = Callable[[list[Message], list[Any], bool], str]

TOOL_PARSERS: tuple[ToolParser, ...] = (HERMES, QWEN_XML, LLAMA)
TOOL_INSTRUCTIONS = """You can call these tools:
{tools}

To call one, reply like this, with your own values:
{example}"""
EXAMPLE_VALUES: dict[str, Any] = {
    "integer": 1,
    "number": 1,
    "boolean": True,
    "array": [],
    "object": {},
}

_CALL = ToolCall("look_up_otters", {"river": "Wye"}, id="call00001")
_FUNCTION = {"name": _CALL.name, "arguments": _CALL.arguments}
_PARAMETERS = {
    "type": "object",
    "properties": {"river": {"type": "string", "description": "Its name."}},
    "required": ["river"],
}
_TOOL = {
    "type": "function",
    "function": {"name": _CALL.name, "description": "Counts them.", "parameters": _PARAMETERS},
}
_QUESTION = {"role": "user", "content": "How many?"}
_REPLY = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": _CALL.id, "type": "function", "function": _FUNCTION}],
}


@dataclass(frozen=True)
class ToolSupport:
    own_format: ToolParser | None
    """None where the template has none that can be read here."""
    shows_tools: bool
    writes_calls: bool
    takes_system: bool


def probe_tool_support(render: Render, endings: Iterable[str]) -> ToolSupport:
    """Has the template write a call, and sees which format reads it back."""

    def attempt(messages: list[Message], tools: list[Any], is_open: bool = True) -> str:
        try:
            return render(messages, tools, is_open)
        except Exception:  # a template raises what it likes
            return ""

    prompt, closed = attempt([_QUESTION], [_TOOL]), attempt([_QUESTION, _REPLY], [_TOOL], False)
    written = closed[len(commonprefix([prompt, closed])) :]  # noqa: RUF071 (no paths)
    for ending in endings:
        written = written.partition(ending)[0]
    answered = [_QUESTION, {"role": "assistant", "content": "Wait."}, _CALL.result("Nineteen")]
    is_whole = _CALL.name in prompt and "Nineteen" in attempt(answered, [_TOOL])
    expected = [ToolCall(_CALL.name, _CALL.arguments)]
    formats = (
        form for form in TOOL_PARSERS if parse_tool_calls(form, written, [_TOOL])[1] == expected
    )
    system = attempt([{"role": "system", "content": "Mind the weir."}, _QUESTION], [])
    # Some ask for calls, and leave it to the messages' text to hold them.
    asked_for = HERMES if HERMES.OPEN in prompt and _CALL.name not in written else None
    own_format = next(formats, asked_for) if is_whole else None
    return ToolSupport(own_format, _CALL.name in prompt, _CALL.name in written, "weir" in system)


def calls_as_text(messages: list[Message]) -> list[Message]:
    return [_message_as_text(each) if each.get("tool_calls") else each for each in messages]


def _message_as_text(message: Message) -> Message:
    calls = (each.get("function", each) for each in message.get("tool_calls") or ())
    written = [HERMES.write(call["name"], _arguments(call)) for call in calls]
    content = "\n".join(filter(None, [message.get("content"), *written]))
    return {"role": message["role"], "content": content}


def tools_as_text(messages: list[Message], tools: list[Any], takes_system: bool) -> list[Message]:
    """The same conversation in words alone."""
    plain: list[Message] = []
    for number, message in enumerate(messages):
        role, content = message["role"], _message_as_text(message)["content"]
        if role == "tool":
            role, content = "user", f"<tool_response>\n{content}\n</tool_response>"
        # Some templates insist that the roles alternate.
        if number and role == "user" and messages[number - 1]["role"] == "tool":
            plain[-1]["content"] += f"\n{content}"
        else:
            plain.append({"role": role, "content": content})
    if not tools:
        return plain
    functions = [tool.get("function", tool) for tool in tools]
    listed = "\n".join(json.dumps(function, ensure_ascii=False) for function in functions)
    instructions = TOOL_INSTRUCTIONS.format(tools=listed, example=_example_call(functions[0]))
    if plain[0]["role"] == "system":
        plain[0]["content"] += f"\n\n{instructions}"
    elif takes_system:
        plain.insert(0, {"role": "system", "content": instructions})
    else:
        plain[0]["content"] = f"{instructions}\n\n{plain[0]['content']}"
    return plain


def _arguments(call: dict[str, Any]) -> Any:
    """OpenAI's own rows hold them as JSON text."""
    arguments = call.get("arguments") or {}
    try:
        return json.loads(arguments) if isinstance(arguments, str) else arguments
    except ValueError:
        return arguments


def _example_call(function: dict[str, Any]) -> str:
    """A valid call, since a small model copies whatever it is shown."""
    match function:
        case {"parameters": {"properties": dict(properties), "required": list(required)}}:
            arguments = {
                key: _example_value(each) for key, each in properties.items() if key in required
            }
        case _:
            arguments = {}
    return HERMES.write(str(function.get("name")), arguments)


def _example_value(schema: Any) -> Any:
    match schema:
        case {"enum": [first, *_]}:
            return first
        case {"type": str(kind)} if kind in EXAMPLE_VALUES:
            return EXAMPLE_VALUES[kind]
    return "..."


log = logging.getLogger(__name__)

MAX_TOKEN_CHARACTERS = 64
"""Spares encoding all of a flood that is to be cut."""


class Renderer:
    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerBase",
        template_kwargs: Mapping[str, Any],
        declared_eos_ids: Iterable[int] = (),
    ) -> None:
        self.tokenizer = tokenizer
        self._template_kwargs = template_kwargs
        own_eos = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        self.eos_ids = frozenset([*declared_eos_ids, *own_eos])
        self.ending = own_eos or sorted(self.eos_ids)[:1]
        """What ends a reply where the template doesn't say."""

    @cached_property
    def tool_support(self) -> ToolSupport:
        support = probe_tool_support(
            self.render_as_given, [self.decode([token]) for token in self.eos_ids]
        )
        if support.own_format:
            log.info("tool calls are read in the %s format", support.own_format.name)
        else:
            log.info(
                "the chat template has no tool calls that can be read, so the fallback is used"
            )
        return support

    @property
    def tool_format(self) -> ToolParser:
        return self.tool_support.own_format or HERMES

    def render(self, messages: list[Message], tools: list[Any], is_open: bool = True) -> str:
        """If open, the text that the model's next reply continues."""
        has_tools = tools or any(message.get("tool_calls") for message in messages)
        if has_tools and not self.tool_support.own_format:
            messages, tools = tools_as_text(messages, tools, self.tool_support.takes_system), []
        elif has_tools and not self.tool_support.writes_calls:
            messages = calls_as_text(messages)
        return self.render_as_given(messages, tools, is_open)

    def render_as_given(self, messages: list[Message], tools: list[Any], is_open: bool) -> str:
        if not self.tokenizer.chat_template:
            return "\n\n".join(message["content"] for message in messages)
        return str(
            self.tokenizer.apply_chat_template(
                messages,
                tools=tools or None,
                add_generation_prompt=is_open,
                tokenize=False,
                **self._template_kwargs,
            )
        )

    def encode_prompt(self, text: str) -> list[int]:
        """A template writes its own BOS. Without one, the tokenizer adds it."""
        if self.tokenizer.chat_template:
            return self.encode(text)
        ids: list[int] = self.tokenizer.encode(text, verbose=False)
        return ids[:-1] if len(ids) > 1 and ids[-1] in self.eos_ids else ids

    def encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def decode(self, ids: Sequence[int]) -> str:
        """Special tokens stay, since some models mark thinking and tool calls with them."""
        return str(self.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))

    def observed(self, message: Message, max_tokens: int | None) -> Message:
        """Cut to the limit, and with no special token: its text must not end a message."""
        content = message["content"]
        if max_tokens is not None:
            content = content[: MAX_TOKEN_CHARACTERS * max_tokens]
        content = self._special_tokens.sub("\\g<0>\N{ZERO WIDTH SPACE}", content)
        if max_tokens is not None and len(ids := self.encode(content)) > max_tokens:
            content = self.decode(ids[:max_tokens])
        return message | {"content": content}

    @cached_property
    def _special_tokens(self) -> re.Pattern[str]:
        """Matches the first character of any."""
        added = self.tokenizer.added_tokens_decoder.values()
        texts = [each.content for each in added if each.special and len(each.content) > 1]
        return re.compile(f"(?={'|'.join(map(re.escape, texts)) or '(?!)'}).", re.DOTALL)

    def reply_text(
        self,
        ids: Sequence[int],
        prompt: str,
        stop: Sequence[str],
        kept_stop: Sequence[str] = (),
        opening: str = "",
    ) -> str:
        """`opening` is the start of the reply, where the prompt ends with it."""
        text = self.decode(ids[:-1] if ids[-1] in self.eos_ids else ids)
        if prompt.rstrip().endswith(THINK_OPEN):  # graders must see that the thinking was opened
            opening += prompt[prompt.rindex(THINK_OPEN) :]
        return cut_at_stop(text, stop, kept_stop, opening)
