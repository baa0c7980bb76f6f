"""Turns the model's replies into OpenEnv actions, and the server's observations into text."""

import json
import re
from dataclasses import dataclass
from typing import Any

from orchestrator.data.row_templates import row_template
from orchestrator.data.rows import list_columns
from orchestrator.data.tools import tool_name
from orchestrator.environments.image_finder import stands_for_image
from orchestrator.environments.tools import BadCallError, call_error
from orchestrator.errors import InputError, describe_error, did_you_mean
from orchestrator.integrations.openenv.client import ErrorReply
from orchestrator.plain_data import to_plain_data, to_text
from orchestrator.records import Message, ToolCall
from orchestrator.thinking import after_thinking

ACT = "act"
MCP_TITLES = ("Action", "CallToolAction", "ListToolsAction")
MCP_FIELDS = frozenset({"metadata", "type", "tool_name", "arguments"})
ECHO_DEPTH = 8
"""The server may echo an action this deep inside its reply, which must still be readable."""
SCALARS = ("integer", "number", "boolean")
SCALAR = re.compile(r"true|false|-?(0|[1-9][0-9]{0,17})(\.[0-9]{1,18})?")

MCP_OUTAGES = ("transport_error", "timeout")

Json = dict[str, Any]


@dataclass(frozen=True)
class ActionSettings:
    """The config's keys of the same names."""

    actions: str | None
    text_field: str | None
    fixed_action: Json
    rejections: list[str]


@dataclass(frozen=True)
class TextActions:
    """The model's reply fills one field of the action."""

    field: str
    is_scalar: bool
    fixed: Json

    def action_for(self, reply: str) -> Json:
        value: Any = after_thinking(reply).strip()
        if self.is_scalar and SCALAR.fullmatch(value):
            value = json.loads(value)
        return self.fixed | {self.field: value}


@dataclass(frozen=True)
class ToolActions:
    """Each tool call is an action. The tools are `act`, or else the server's own MCP tools."""

    tools: list[Json]
    fixed: Json
    is_mcp: bool = False

    def action_for(self, call: ToolCall) -> Json:
        if mistake := call_error(call, list(map(tool_name, self.tools))):
            raise BadCallError(mistake)
        try:
            to_plain_data(call.arguments, ECHO_DEPTH)
        except ValueError:
            raise BadCallError("the arguments are nested too deeply") from None
        if self.is_mcp:
            return {"type": "call_tool", "tool_name": call.name, "arguments": call.arguments}
        if "metadata" in call.arguments:  # some servers take settings from it
            raise BadCallError("`metadata`: Extra inputs are not permitted")
        return call.arguments | self.fixed


def is_mcp(schema: Json) -> bool:
    return schema.get("title") in MCP_TITLES and MCP_FIELDS.issuperset(schema["properties"])


def mcp_actions(listed: list[Json], settings: ActionSettings) -> ToolActions:
    if settings.actions == "text" or settings.text_field or settings.fixed_action:
        raise InputError("it has MCP tools; remove `actions`, `text_field` and `fixed_action`")
    tools = [_tool(t["name"], t.get("description") or "", t["input_schema"]) for t in listed]
    if not tools:
        raise InputError("it lists no tools, and its actions have no fields")
    return ToolActions(tools, {}, is_mcp=True)


def schema_actions(schema: Json, settings: ActionSettings) -> TextActions | ToolActions:
    """Chooses between text and tools, from the JSON Schema of the server's actions."""
    known, fixed, field = schema.get("properties", {}), settings.fixed_action, settings.text_field
    for name in filter(None, [*fixed, field]):
        if name not in known:
            raise InputError(f"its actions have no field `{name}`{did_you_mean(name, known)}")
    free = {name: each for name, each in known.items() if name not in (*fixed, "metadata")}
    needed = [name for name in schema.get("required", ()) if name in free]
    candidates = [field] if field else needed or list(free)
    is_plain = len(candidates) == 1 and _field_type(known[candidates[0]], schema) in (
        "string",
        *SCALARS,
    )
    if settings.actions == "tools" or not (settings.actions or field or is_plain):
        parameters = {"type": "object", "properties": free, "required": needed}
        parameters |= {"$defs": schema["$defs"]} if "$defs" in schema else {}
        description = schema.get("description") or "Takes an action."
        return ToolActions([_tool(ACT, description, parameters)], fixed)
    if len(candidates) != 1 or set(needed) - set(candidates):
        raise InputError(
            f"its actions have the fields {', '.join(free)}; name one as `text_field` and set "
            'the others that it needs in `fixed_action`, or set actions = "tools"'
        )
    return TextActions(candidates[0], _field_type(known[candidates[0]], schema) in SCALARS, fixed)


def invalid_action_reason(reply: ErrorReply, action: Json, phrases: list[str]) -> str:
    """Why the server rejected the action, or an empty string if the server itself failed.

    An observation that fails the server's validation has the same error code, but its `input` is
    not part of the action."""
    if reply.code == "EXECUTION_ERROR" and any(each in reply.message for each in phrases):
        return f"{reply.message:.300}"
    if reply.code != "VALIDATION_ERROR":
        return ""
    if not all(_contains(action, error.get("input", action)) for error in reply.errors):
        return ""
    places = ((".".join(map(str, e.get("loc") or ["action"])), e.get("msg")) for e in reply.errors)
    return "; ".join([f"`{at:.80}`: {why}" for at, why in places][:5]) or "the action is invalid"


def _contains(value: Any, part: Any) -> bool:
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return value == part or any(_contains(each, part) for each in inner)


def _field_type(field: Json, schema: Json) -> object:
    """Follows the `$ref` of an enumeration, and the `anyOf` of an optional field."""
    field = next(iter(field.get("anyOf", ())), field)
    return schema.get("$defs", {}).get(field.get("$ref", "").rpartition("/")[2], field).get("type")


def _tool(name: str, description: str, parameters: Json) -> Json:
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


def _is_part(part: Any) -> bool:
    """An `ImageFinder` has replaced an image by text."""
    return isinstance(part, dict) or stands_for_image(part)


class ObservationFormatter:
    """Renders observations with the config's templates: `system`, `prompt` and `observation`."""

    def __init__(self, **sources: str | None) -> None:
        self._templates = {key: row_template(text, key) for key, text in sources.items() if text}

    def initial_messages(self, observation: dict[str, Any]) -> list[Message]:
        if "prompt" in self._templates:
            prompt = self._render("prompt", observation)
        elif "observation" in self._templates or observation.keys() - {"metadata"}:
            prompt = self.text(observation)
        else:  # as with MCP tools, where only the metadata can hold the task
            prompt = to_text(observation.get("metadata", {}))
        messages = [{"role": "user", "content": prompt}]
        if "system" in self._templates:
            messages.insert(0, {"role": "system", "content": self._render("system", observation)})
        return messages

    def text(self, observation: dict[str, Any]) -> str:
        """Leaves out the metadata, where servers keep what the model must not see."""
        if "observation" in self._templates:
            return self._render("observation", observation)
        shown = {name: value for name, value in observation.items() if name != "metadata"}
        match list(shown.values()):
            case [str(text)]:
                return text
        return to_text(shown)

    def tool_result(self, observation: dict[str, Any]) -> str:
        match observation:
            case {"error": {"error_type": kind}} if kind in MCP_OUTAGES:
                raise ConnectionError(f"the server could not run its tool: {kind}")
            case {"error": {"message": message}}:
                raise BadCallError(message)
            case _ if "observation" in self._templates:
                return self.text(observation)
            case {"result": {"content": [*parts]}} if all(map(_is_part, parts)):
                texts = (p if isinstance(p, str) else p.get("text", "[not text]") for p in parts)
                return "\n".join(map(to_text, texts))
            case {"result": result}:
                return to_text(result)
        return self.text(observation)

    def _render(self, key: str, observation: dict[str, Any]) -> str:
        try:
            return self._templates[key].render(observation)
        except Exception as error:
            has = f"the observation has {list_columns(observation)}"
            raise InputError(f"cannot fill in `{key}`: {describe_error(error)}; {has}") from None
