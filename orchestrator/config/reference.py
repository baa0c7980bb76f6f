"""The config reference, written from the schemas so that it can't drift from them."""

import json
from collections.abc import Iterator
from typing import Any

from orchestrator.config.fields import Schema, kind_of, sections_in
from orchestrator.config.json_schema import json_schema
from orchestrator.config.run import Config

INTRODUCTION = """# Config reference

Every key. `rlrun schema --markdown` writes this page from the schemas.
[The config file](config/README.md) says how files are read."""
TYPES = {"string": "text", "integer": "whole number", "boolean": "true or false", "object": "table"}
BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}


def reference_page() -> str:
    schema = json_schema()
    seen: dict[Schema, str] = {}
    _collect(Config, "", seen)
    blocks = [INTRODUCTION]
    for section, key in seen.items():
        described = schema["$defs"].get(section.__name__, schema)
        kind = f' with `kind = "{kind_of(section)}"`' if kind_of(section) else ""
        heading = f"`{key}`{kind}" if key else "Top level"
        rows = "\n".join(_rows(section, described))
        blocks.append(f"## {heading}\n\n{described['description']}\n\n{rows}")
    return "\n\n".join(blocks)


def _collect(section: Schema, key: str, seen: dict[Schema, str]) -> None:
    """Each section once, under the first key that takes it."""
    seen[section] = key
    for name, field in section.model_fields.items():
        for inner in sections_in(field.annotation):
            if inner not in seen:
                _collect(inner, f"{key}.{name}".removeprefix("."), seen)


def _rows(section: Schema, described: dict[str, Any]) -> Iterator[str]:
    yield "| Key | Takes | Default | Meaning |\n|---|---|---|---|"
    for name, field in described["properties"].items():
        own = section.model_fields.get(name)
        default = field.get("default")
        shown = "" if default in (None, [], {}) else f"`{json.dumps(default)}`"
        if isinstance(default, list) and default and isinstance(default[0], dict):
            shown = f"`{default[0]['kind']}`"
        if own and own.is_required():
            shown = "required"
        if name != "kind":
            shown = "" if (section, name) == (Config, "name") else shown
            yield f"| `{name}` | {_takes(field)} | {shown} | {field['description']} |"


def _takes(field: dict[str, Any]) -> str:
    if "enum" in field:
        return ", ".join(f"`{choice}`" for choice in field["enum"])
    if "const" in field:
        return f"`{json.dumps(field['const'])}`"
    if "anyOf" in field:
        return " or ".join(dict.fromkeys(map(_takes, field["anyOf"])))
    if field.get("type") == "array":
        return f"list of {_takes(field['items'])}"
    kind = str(field.get("type", "object"))
    bounds = (f"{sign} {field[key]:g}" for key, sign in BOUNDS.items() if key in field)
    return f"{TYPES.get(kind, kind)} {', '.join(bounds)}".strip()
