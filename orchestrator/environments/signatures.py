"""What a function's types and docstring say of it as a tool."""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, get_type_hints

from pydantic import BaseModel, ConfigDict, Field, create_model
from pydantic.json_schema import GenerateJsonSchema

from orchestrator.errors import InputError, describe


@dataclass(frozen=True)
class Signature:
    name: str
    schema: dict[str, Any]
    arguments: type[BaseModel]
    takes_task: bool

    def keywords(self, given: dict[str, Any]) -> dict[str, Any]:
        """Raises `ValidationError`. What is left out keeps the function's own default."""
        valid, fields = self.arguments.model_validate(given), self.arguments.model_fields
        return {str(fields[key].alias): getattr(valid, key) for key in valid.model_fields_set}


class _WithoutTitles(GenerateJsonSchema):
    """They would cost tokens and say nothing."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


_known: dict[object, tuple[object, Signature]] = {}
"""By a function's code and name: what it last declared, and the signature of that."""


def signature_of(function: Callable[..., Any]) -> Signature:
    """Every episode may bring its own methods or closures, so their code is the key."""
    name = getattr(function, "__name__", "")
    if not inspect.isroutine(function) or not re.fullmatch(r"[A-Za-z_]\w{0,63}", name, re.ASCII):
        raise InputError(f"a tool must be a function with a name, unlike {function!r:.80}")
    key = getattr(inspect.unwrap(function), "__code__", function), name
    declared = _declared(function)
    if key not in _known or _known[key][0] != declared:
        try:
            _known[key] = declared, _read(function, name)
        except Exception as error:
            reason = describe(error).partition("\n")[0]
            raise InputError(f"the tool `{name}` has no schema: {reason}") from error
    return _known[key][1]


def _declared(function: Callable[..., Any]) -> object:
    """What may differ between closures of one code. Defaults, as arrays, may not compare."""
    inner = inspect.unwrap(function)
    defaults = [getattr(inner, name, None) for name in ("__defaults__", "__kwdefaults__")]
    types = getattr(function, "__annotations__", None)
    return function.__doc__, types, repr([types, defaults])


def _read(function: Callable[..., Any], name: str) -> Signature:
    from docstring_parser import parse

    docs, hints = (
        parse(inspect.getdoc(function) or ""),
        get_type_hints(function, include_extras=True),
    )
    said = {each.arg_name: each.description for each in docs.params if each.description}
    parameters = dict(inspect.signature(function).parameters)
    takes_task = "task" in parameters and parameters["task"].kind is inspect.Parameter.KEYWORD_ONLY
    if takes_task:
        del parameters["task"]
    # By alias, since a parameter may be named like an attribute of Pydantic's models.
    fields: dict[str, Any] = {}
    for number, (key, parameter) in enumerate(parameters.items()):
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise InputError(f"`{key}` can't be passed by name")
        if key == "self" and key not in hints:
            raise InputError(f"it is of no object; set `self.tools = [self.{name}]` in `__init__`")
        if key not in hints:
            raise InputError(f"`{key}` has no type; write it like `{key}: str`")
        field = Field(alias=key, description=said[key]) if key in said else Field(alias=key)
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
    return Signature(name, {"type": "function", "function": described}, arguments, takes_task)
