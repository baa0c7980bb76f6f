"""`--set a.b=value`."""

import re
import tomllib
from typing import Any

from orchestrator.errors import InputError

KEY_PART = re.compile(r'"([^"]*)"|([^.\[\]"]+)')


def parse_override(override: str) -> tuple[list[str], Any]:
    """The key's parts and the value, which is TOML if it reads as TOML and otherwise text."""
    key, equals, text = override.partition("=")
    parts = [quoted or bare.strip() for quoted, bare in KEY_PART.findall(key)]
    if not equals or not parts:
        raise InputError(f"--set {override}: write it as section.key=value")
    try:
        document = tomllib.loads(f"value = {text}")
    except (ValueError, RecursionError):
        return parts, text
    return parts, document["value"] if len(document) == 1 else text


def assign(document: dict[str, Any], parts: list[str], value: Any) -> None:
    """Set one value, making tables on the way. A number picks an item of a list."""
    node: Any = document
    for depth, part in enumerate(parts):
        where = f"--set {'.'.join(parts)}: `{'.'.join(parts[:depth])}`"
        key: Any = part
        if isinstance(node, list):
            if not part.isdecimal() or int(part) >= len(node):
                raise InputError(
                    f"{where} is a list of {len(node)}; pick an item by number, from 0"
                )
            key = int(part)
        elif not isinstance(node, dict):
            raise InputError(f"{where} is a value, not a table")
        if depth == len(parts) - 1:
            node[key] = value
        else:
            node = node[key] if isinstance(node, list) else node.setdefault(key, {})
