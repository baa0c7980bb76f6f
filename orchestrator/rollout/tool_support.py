"""What a chat template knows of tools, and the plain messages that stand in where it doesn't."""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any

from orchestrator.records import Message, ToolCall
from orchestrator.rollout.qwen_xml import QWEN_XML
from orchestrator.rollout.tool_formats import HERMES, LLAMA, ToolFormat, split_calls

Render = Callable[[list[Message], list[Any], bool], str]

FORMATS: tuple[ToolFormat, ...] = (HERMES, QWEN_XML, LLAMA)
INSTRUCTIONS = """You can call these tools:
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
    own_format: ToolFormat | None
    """None where the template has none that can be read here."""
    shows_tools: bool
    writes_calls: bool
    takes_system: bool


def probe(render: Render, endings: Iterable[str]) -> ToolSupport:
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
    formats = (form for form in FORMATS if split_calls(form, written, [_TOOL])[1] == expected)
    system = attempt([{"role": "system", "content": "Mind the weir."}, _QUESTION], [])
    # Some ask for calls, and leave it to the messages' text to hold them.
    asked_for = HERMES if HERMES.OPEN in prompt and _CALL.name not in written else None
    own_format = next(formats, asked_for) if is_whole else None
    return ToolSupport(own_format, _CALL.name in prompt, _CALL.name in written, "weir" in system)


def calls_in_words(messages: list[Message]) -> list[Message]:
    return [_in_words(each) if each.get("tool_calls") else each for each in messages]


def _in_words(message: Message) -> Message:
    calls = (each.get("function", each) for each in message.get("tool_calls") or ())
    written = [HERMES.write(call["name"], _arguments(call)) for call in calls]
    content = "\n".join(filter(None, [message.get("content"), *written]))
    return {"role": message["role"], "content": content}


def without_tools(messages: list[Message], tools: list[Any], takes_system: bool) -> list[Message]:
    """The same conversation in words alone."""
    plain: list[Message] = []
    for number, message in enumerate(messages):
        role, content = message["role"], _in_words(message)["content"]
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
    instructions = INSTRUCTIONS.format(tools=listed, example=_example(functions[0]))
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


def _example(function: dict[str, Any]) -> str:
    """A valid call, since a small model copies whatever it is shown."""
    match function:
        case {"parameters": {"properties": dict(properties), "required": list(required)}}:
            arguments = {key: _value(each) for key, each in properties.items() if key in required}
        case _:
            arguments = {}
    return HERMES.write(str(function.get("name")), arguments)


def _value(schema: Any) -> Any:
    match schema:
        case {"enum": [first, *_]}:
            return first
        case {"type": str(kind)} if kind in EXAMPLE_VALUES:
            return EXAMPLE_VALUES[kind]
    return "..."
