"""The tool calls of Qwen3-Coder, Qwen3.5 and later, in which every argument is text."""

import json
import re
from dataclasses import replace
from typing import Any

from orchestrator.records import ToolCall
from orchestrator.rollout.tool_formats import HERMES, Tools, malformed, read_call

SHAPE = "<function=TOOL><parameter=NAME>VALUE</parameter></function>"
FUNCTION = re.compile(r"\s*<function=([^<>\n]+)>")
PARAMETER = re.compile(r"\s*<parameter=([^<>\n]+)>\n?")
END = re.compile(r"\s*</function>\s*(</tool_call>|$)")
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


class QwenXml:
    name = "Qwen XML"

    def opening(self, tool: str | None) -> str:
        return f"{HERMES.OPEN}\n<function=" + (f"{tool}>\n" if tool else "")

    def parse(self, answer: str, tools: Tools) -> tuple[str, list[ToolCall]]:
        text, calls = "", []
        while HERMES.OPEN in answer:
            before, _, body = answer.partition(HERMES.OPEN)
            call, answer = _read(body)
            calls.append(_typed(call, tools))
            text += before + HERMES.OPEN * bool(call.fault)
        return text + answer, calls

    def before_calls(self, answer: str) -> str:
        return HERMES.before_calls(answer)


QWEN_XML = QwenXml()


def _read(body: str) -> tuple[ToolCall, str]:
    if not (function := FUNCTION.match(body)):
        return malformed("it names no function", SHAPE), body
    arguments, rest = {}, body[function.end() :]
    while parameter := PARAMETER.match(rest):
        value, is_closed, rest = rest[parameter.end() :].partition("</parameter>")
        if not is_closed:
            return malformed("a parameter is not closed", SHAPE), body
        arguments[parameter[1]] = value.removesuffix("\n")
    if not (end := END.match(rest)):
        return malformed("the function is not closed", SHAPE), body
    return ToolCall(function[1], arguments), rest[end.end() :]


def _typed(call: ToolCall, tools: Tools) -> ToolCall:
    """Only the schema says whether 12 is a number."""
    functions = (tool.get("function", tool) for tool in tools)
    schema = next((f.get("parameters") for f in functions if f.get("name") == call.name), None)
    properties = schema.get("properties") if isinstance(schema, dict) else None
    if not isinstance(properties, dict):
        return call
    typed = {key: _value(text, properties.get(key)) for key, text in call.arguments.items()}
    return replace(call, arguments=typed)


def _value(text: str, schema: Any) -> Any:
    if not isinstance(schema, dict) or _takes_text(schema):
        return text
    read = read_call("", f'{{"value": {PYTHON_WORDS.get(text.strip(), text)}}}')
    return text if read.fault else read.arguments["value"]


def _takes_text(schema: dict[str, Any]) -> bool:
    kinds = [
        schema.get("type"),
        *(e.get("type") for e in schema.get("anyOf", ()) if isinstance(e, dict)),
    ]
    return '"string"' in json.dumps(kinds)
