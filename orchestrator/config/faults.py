"""Puts Pydantic's errors in the words and keys of the config file."""

import re
from collections.abc import Iterator
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from orchestrator.errors import did_you_mean

# Names that are reserved for features to come, and so are no typos.
RESERVED = frozenset(
    {
        "stages", "sweep", "tools", "judge", "unit_tests", "io_tests", "property", "script",
        "python", "wordle", "sokoban", "shell", "synth_env", "synth_task_app", "verifiers",
        "openenv",
    }
)  # fmt: skip


def explain(error: ValidationError, document: dict[str, Any], schema: type[BaseModel]) -> list[str]:
    faults: dict[str, str] = {}
    for detail in error.errors():
        # A union reports once per member, and the first says enough.
        faults.setdefault(_key(detail, document), _reason(detail, schema))
    return [f"{key}: {reason}" if key else reason for key, reason in faults.items()]


def _key(detail: ErrorDetails, document: dict[str, Any]) -> str:
    """The location without the parts that Pydantic adds, such as a union's tag."""
    parts = []
    node: Any = document
    for part in detail["loc"]:
        in_table = isinstance(node, dict) and part in node
        if in_table or (isinstance(node, list) and isinstance(part, int)):
            parts.append(str(part))
            node = node[part]
    if detail["type"] == "missing":
        parts.append(str(detail["loc"][-1]))
    elif detail["type"].startswith("union_tag"):
        parts.append("kind")
    return ".".join(parts)


def _reason(detail: ErrorDetails, schema: type[BaseModel]) -> str:
    context = detail.get("ctx", {})
    match detail["type"]:
        case "extra_forbidden":
            return _unknown_key(detail["loc"], schema)
        case "missing" | "union_tag_not_found":
            return "is required"
        case "value_error":
            return str(context["error"])
        case "literal_error" | "union_tag_invalid":
            given = str(context.get("tag", detail["input"]))
            if given in RESERVED:
                return f"`{given}` is not supported yet"
            choices = re.findall(r"'(\w+)'", context.get("expected") or context["expected_tags"])
            return f"`{given}` is not known{did_you_mean(given, choices)}"
        case "model_type" | "model_attributes_type" | "dict_type":
            return "should be a table"
        case "string_pattern_mismatch":
            return "may hold only letters, digits and _ . + -"
    return f"{detail['msg'].removeprefix('Input ')}, not {detail['input']!r:.80}"


def _unknown_key(location: tuple[int | str, ...], schema: type[BaseModel]) -> str:
    *path, key = (part for part in location if isinstance(part, str))
    if key in RESERVED:
        return "is not supported yet"
    candidates = [schema]
    for part in path:
        if len(candidates) > 1:
            candidates = [
                c for c in candidates if part in get_args(c.model_fields["kind"].annotation)
            ]
        else:
            candidates = list(_sections(candidates[0].model_fields[part].annotation))
    homes = [
        name
        for name, field in schema.model_fields.items()
        if [name] != path[:1] and any(key in s.model_fields for s in _sections(field.annotation))
    ]
    if len(homes) == 1:
        return f"unknown key here; did you mean `{homes[0]}.{key}`?"
    return f"unknown key{did_you_mean(key, candidates[0].model_fields)}"


def _sections(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _sections(argument)
