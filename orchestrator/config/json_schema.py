"""The schemas as one JSON Schema, which describes a TOML file rather than a loaded config."""

import ast
import inspect
from itertools import pairwise
from typing import Any

from orchestrator.config.fields import Schema, all_keys, sections_at
from orchestrator.config.run import Config
from orchestrator.config.section import Section

DRAFT = "https://json-schema.org/draft/2020-12/schema"


def json_schema() -> dict[str, Any]:
    schema = _for_toml(Config.model_json_schema())
    definitions, properties = schema["$defs"], schema["properties"]
    for section in {inner for parts in ((), *all_keys()) for inner in sections_at(parts)}:
        described, docstrings = definitions.get(section.__name__, schema), _docstrings(section)
        for name, field in described["properties"].items():
            inner = definitions.get(field.get("$ref", "").rpartition("/")[2], {})
            usual = described["description"] if name == "kind" else inner.get("description")
            field["description"] = " ".join((docstrings.get(name) or usual).split())
            if name in ("environment", "stop"):  # one may stand for a list of one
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
    """The string under each field. Pydantic can read these, but would at every start."""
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
    """TOML has no null. And no key is required, since the file may extend one that has it;
    without `kind` several members of a union may then match."""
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
