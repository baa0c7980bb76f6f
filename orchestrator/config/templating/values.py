"""A template's values, spelled as TOML or as text."""

import json
from datetime import date, time
from typing import Any

from jinja2 import Undefined

from orchestrator.errors import InputError


def check_data(value: Any) -> None:
    """Anything else would be printed with its address, which differs from run to run."""
    if isinstance(value, Undefined):
        value._fail_with_undefined_error()
    if isinstance(value, dict | list | tuple):
        for item in value.items() if isinstance(value, dict) else value:
            check_data(item)
    elif not isinstance(value, str | int | float | date | time | None):
        raise InputError("this is not a value; call a macro or a method with ()")


def as_toml(value: Any) -> str:
    """Always one line."""
    match value:
        case str():
            return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
        case bool():
            return str(value).lower()
        case int() | float():
            return repr(value)
        case date() | time():
            return value.isoformat()
        case list() | tuple():
            return f"[{', '.join(map(as_toml, value))}]"
        case dict():
            pairs = (f"{as_toml(as_text(key))} = {as_toml(item)}" for key, item in value.items())
            return f"{{{', '.join(pairs)}}}"
    check_data(value)
    raise InputError("TOML has no empty value; leave the key out with {% if ... %}")


def as_text(value: Any) -> str:
    if type(value) is Undefined:  # from `a if b` with no `else`; a missing name is a subclass
        return ""
    return value if isinstance(value, str) else as_toml(value)
