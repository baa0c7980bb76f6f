"""Reads the JSON schemas of tools from a config, a file or a row."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from orchestrator.config.tools import ToolTable
from orchestrator.data.messages import MessageError, Tool, read_tools
from orchestrator.data.prompts import RowError
from orchestrator.data.rows import column_value
from orchestrator.errors import InputError, did_you_mean
from orchestrator.plain_data import finite_float, to_plain_data
from orchestrator.records import Task
from orchestrator.text_files import open_text

FUNCTION_KEYS = ("name", "description", "parameters", "input_schema", "inputSchema", "strict")
STARTS_AS_SCHEMA = re.compile(r"""\s*(\[\s*)?\{\s*["']""")


def tool_name(schema: Tool) -> str:
    return str(schema["function"]["name"])


def read_schemas(value: Any) -> list[Tool]:
    """Reads one tool or a list of them into OpenAI's format. Raises `InputError`."""
    try:
        schemas = read_tools(to_plain_data(value))
    except ValueError as error:
        raise InputError(str(error)) from None
    for function in (each["function"] for each in schemas):
        where = f"the tool `{function['name']:.80}`"
        if not isinstance(function.get("description", ""), str):
            raise InputError(f"{where}: `description` must be text")
        parameters = function.get("parameters", {})
        if not isinstance(parameters, dict) or not isinstance(
            parameters.get("properties", {}), dict
        ):
            raise InputError(f"{where}: `parameters` must be the JSON Schema of an object")
    require_distinct(map(tool_name, schemas))
    return schemas


def require_distinct(names: Iterable[str]) -> None:
    seen = set()
    for name in names:
        if name in seen:
            raise InputError(f"two tools are named `{name}`; rename one")
        seen.add(name)


def configured_schemas(source: str | ToolTable) -> list[Tool]:
    """The tools of a table, or of a JSON file, in a config's `tools`."""
    if isinstance(source, ToolTable):
        return _with_known_keys(read_schemas(source.model_dump()))
    with open_text(Path(source)) as file:
        text = file.read()
    try:
        content = json.loads(text, parse_float=finite_float, parse_constant=finite_float)
        if isinstance(content, dict) and "name" not in content:
            content = content.get("tools", content)  # a request, or a server's list of tools
        if not (schemas := read_schemas(content)):
            raise InputError("has no tools")
        return _with_known_keys(schemas)
    except (ValueError, RecursionError) as error:
        reason = "nested too deeply" if isinstance(error, RecursionError) else error
        raise InputError(f"{source}: not valid JSON ({reason})") from None
    except InputError as error:
        raise InputError(f"{source}: {error}") from None


def _with_known_keys(schemas: list[Tool]) -> list[Tool]:
    """Under a misspelt `parameters`, a tool would seem to take no arguments."""
    for function in (each["function"] for each in schemas):
        unknown = [key for key in function if key not in FUNCTION_KEYS]
        if unknown and "parameters" not in function:
            raise InputError(
                f"the tool `{function['name']:.80}` has the key `{unknown[0]:.80}` and no "
                f"`parameters`{did_you_mean(unknown[0], FUNCTION_KEYS)}"
            )
    return schemas


def row_schemas(task: Task) -> list[Tool]:
    """The tools in the row's `tools`. A column of that name may also hold mere words."""
    value = column_value(task.row, "tools")
    first = value[0] if isinstance(value, list) and value else value
    if not (isinstance(first, dict) or (isinstance(first, str) and STARTS_AS_SCHEMA.match(first))):
        return []
    try:
        return read_schemas(value)
    except InputError as error:
        fix = "; if the column is not for the model, set `row_tools = false`"
        raise RowError(task, f"{error}{fix * isinstance(error, MessageError)}") from None
