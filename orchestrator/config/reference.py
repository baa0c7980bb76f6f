"""Generates the JSON Schema and the config reference from the Pydantic models."""

import ast
import inspect
import json
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from orchestrator.config.fields import Schema, all_keys, sections_at, sections_in
from orchestrator.config.kind import kind_of
from orchestrator.config.run import Config
from orchestrator.config.section import Section

DRAFT = "https://json-schema.org/draft/2020-12/schema"


def json_schema() -> dict[str, Any]:
    """Describes a TOML file, as an editor sees it, rather than a loaded config."""
    schema = _for_toml(Config.model_json_schema())
    definitions, properties = schema["$defs"], schema["properties"]
    for section in {inner for parts in ((), *all_keys()) for inner in sections_at(parts)}:
        described, docstrings = definitions.get(section.__name__, schema), _docstrings(section)
        for name, field in described["properties"].items():
            inner = definitions.get(field.get("$ref", "").rpartition("/")[2], {})
            usual = described["description"] if name == "kind" else inner.get("description")
            field["description"] = " ".join((docstrings.get(name) or usual).split())
            if name in ("environment", "stop"):  # a single value stands for a list of one
                listed = {key: field.pop(key) for key in ("type", "items")}
                field["anyOf"] = [listed["items"], listed]
            if name == "lora":
                field["anyOf"] = [{"$ref": field.pop("$ref")}, {"const": False}]
    properties["extends"] = {
        "type": "string",
        "description": "A config to start from. Tables merge key by key; lists, and tables of "
        "another `kind`, are replaced.",
    }
    return {"$schema": DRAFT, **schema, "title": "rlrun config"}


def _docstrings(section: Schema) -> dict[str, str]:
    """The string under each field. Pydantic can read these too, but would do so on every start."""
    found = {}
    for owner in reversed(section.__mro__):
        if issubclass(owner, Section):
            (definition,) = ast.parse(inspect.getsource(owner)).body
            for pair in pairwise(ast.iter_child_nodes(definition)):
                match pair:
                    case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                        found[name] = text
    return found


def _for_toml(node: Any) -> Any:
    """TOML has no null. No key is required either, since the file may extend one that has it, and
    without `kind` several members of a union may match."""
    if isinstance(node, list):
        return [_for_toml(item) for item in node if item != {"type": "null"}]
    if not isinstance(node, dict):
        return node
    node = {
        "anyOf" if key == "oneOf" else key: _for_toml(value)
        for key, value in node.items()
        if value is not None and key not in ("required", "discriminator", "title")
    }
    if len(node.get("anyOf", ())) == 1:
        node = node.pop("anyOf")[0] | node
    return node


INTRODUCTION = """# Config reference

Every key. `rlrun schema --markdown` writes this page from the schemas.
[The config file](reference/config.md) says how files are read."""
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
    """Finds every section once, under the first key that accepts it."""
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
    bounds = (f"{sign} {field[key]:,.16g}" for key, sign in BOUNDS.items() if key in field)
    return f"{TYPES.get(kind, kind)} {', '.join(bounds)}".strip()
