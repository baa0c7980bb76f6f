"""Makes a tool's JSON Schema from the type hints and the docstring of a Python function."""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, get_type_hints

from pydantic import BaseModel, ConfigDict, Field, create_model
from pydantic.json_schema import GenerateJsonSchema

from orchestrator.errors import InputError, describe_error


@dataclass(frozen=True)
class ToolSignature:
    """A tool's JSON Schema, and the Pydantic model that validates its arguments."""

    name: str
    schema: dict[str, Any]
    arguments: type[BaseModel]
    takes_task: bool

    def keywords(self, given: dict[str, Any]) -> dict[str, Any]:
        """Raises `ValidationError`. An argument that is left out keeps the function's default."""
        valid, fields = self.arguments.model_validate(given), self.arguments.model_fields
        return {str(fields[key].alias): getattr(valid, key) for key in valid.model_fields_set}


_signature_cache: dict[object, tuple[object, ToolSignature]] = {}
"""By a function's code and name: the result of `_declared`, and the signature made from it."""


def signature_of(function: Callable[..., Any]) -> ToolSignature:
    """Cached by the function's code, since each episode may bring new methods or closures."""
    name = getattr(function, "__name__", "")
    if not inspect.isroutine(function) or not re.fullmatch(r"[A-Za-z_]\w{0,63}", name, re.ASCII):
        raise InputError(f"a tool must be a function with a name, unlike {function!r:.80}")
    key = getattr(inspect.unwrap(function), "__code__", function), name
    declared = _declared(function)
    if key not in _signature_cache or _signature_cache[key][0] != declared:
        try:
            _signature_cache[key] = declared, _read_signature(function, name)
        except Exception as error:
            reason = describe_error(error).partition("\n")[0]
            raise InputError(f"the tool `{name}` has no schema: {reason}") from error
    return _signature_cache[key][1]


def _declared(function: Callable[..., Any]) -> object:
    """What may differ between closures of the same code. `repr` lets array defaults compare."""
    inner = inspect.unwrap(function)
    defaults = [getattr(inner, name, None) for name in ("__defaults__", "__kwdefaults__")]
    types = getattr(function, "__annotations__", None)
    return (
        function.__doc__,
        types,
        repr([types, defaults, getattr(function, "__signature__", None)]),
    )


def _read_signature(function: Callable[..., Any], name: str) -> ToolSignature:
    from docstring_parser import parse

    docs, hints = (
        parse(inspect.getdoc(function) or ""),
        get_type_hints(function, include_extras=True),
    )
    descriptions = {each.arg_name: each.description for each in docs.params if each.description}
    parameters = dict(inspect.signature(function).parameters)
    takes_task = "task" in parameters and parameters["task"].kind is inspect.Parameter.KEYWORD_ONLY
    if takes_task:
        del parameters["task"]
    # By alias, since a parameter may be named like an attribute of Pydantic's models.
    fields: dict[str, Any] = {}
    for number, (key, parameter) in enumerate(parameters.items()):
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise InputError(f"`{key}` cannot be passed by name")
        if key == "self" and key not in hints:
            raise InputError(
                f"it is not bound to an object; set `self.tools = [self.{name}]` in `__init__`"
            )
        if key not in hints:
            raise InputError(f"`{key}` has no type; write it like `{key}: str`")
        field = (
            Field(alias=key, description=descriptions[key])
            if key in descriptions
            else Field(alias=key)
        )
        default = ... if parameter.default is parameter.empty else parameter.default
        fields[f"field_{number}"] = Annotated[hints[key], field], default
    arguments = create_model(name, __config__=ConfigDict(extra="forbid"), **fields)
    schema = arguments.model_json_schema(schema_generator=_WithoutTitles)
    del schema["title"], schema["additionalProperties"]
    described = {
        "name": name,
        "description": (docs.description or "").strip(),
        "parameters": schema,
    }
    return ToolSignature(name, {"type": "function", "function": described}, arguments, takes_task)


class _WithoutTitles(GenerateJsonSchema):
    """Leaves out the titles of fields, which would cost tokens and add nothing."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False
