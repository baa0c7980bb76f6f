"""Keeps out of a translation what no native file may hold: secrets, and unwritable values."""

import re
from collections.abc import Iterator
from typing import Any

from orchestrator.config.findings import Finding
from orchestrator.config.keys import Parts, join_key

MAX_NESTING = 32
SECRET_NAME = re.compile(
    r"(?i)(?:^|[_-])(?:headers|authorization|cookie|(?:api|access|secret|private)[_-]?keys?"
    r"|secrets?|password|credentials?|(?<![be]os_)(?<!pad_)(?<!stop_)token)$"
)
# A bearer token, a provider's key, or a URL with a login or a key in its query.
SECRET_TEXT = re.compile(
    r"(?i)^bearer \S+$|^(?:sk|gsk|hf)[_-][\w-]{20,}$"
    r"|^\w+://(?:[^/]*@|[^?]*\?.*(?:key|token|secret|password)=)"
)
SECRET = "it may hold a secret, and secrets are never copied"
UNWRITABLE = "it is too large a number or too deep a table"


def leaves(document: dict[str, Any]) -> Iterator[tuple[Parts, Any]]:
    """Each value that is not a table with entries, in order. An array is one value."""
    pending: list[tuple[Parts, Any]] = [((), document)]
    while pending:
        parts, value = pending.pop()
        if isinstance(value, dict) and value:
            pending.extend(((*parts, name), value[name]) for name in reversed(value))
        elif parts:
            yield parts, value


def screen(document: dict[str, Any]) -> tuple[dict[str, Any], dict[Parts, str], list[Finding]]:
    """A copy without such leaves, why each was withheld, and what to say of them."""
    kept: dict[str, Any] = {}
    withheld: dict[Parts, str] = {}
    findings: dict[Finding, None] = {}
    for parts, value in leaves(document):
        if reason := _objection(parts, value):
            withheld[parts] = reason
            findings[_finding(parts, reason)] = None
            continue
        table = kept
        for part in parts[:-1]:
            table = table.setdefault(part, {})
        table[parts[-1]] = {} if isinstance(value, dict) else value
    return kept, withheld, list(findings)


def _objection(parts: Parts, value: Any) -> str | None:
    pending = [(len(parts), any(map(SECRET_NAME.search, parts)), value)]
    while pending:
        depth, is_named_secret, item = pending.pop()
        if isinstance(item, str) and (is_named_secret or SECRET_TEXT.search(item)):
            return SECRET
        if depth > MAX_NESTING or (isinstance(item, int) and item.bit_length() > 63):
            return UNWRITABLE
        if isinstance(item, list):
            pending.extend((depth + 1, is_named_secret, each) for each in item)
        elif isinstance(item, dict):
            pending.extend(
                (depth + 1, is_named_secret or bool(SECRET_NAME.search(name)), each)
                for name, each in item.items()
            )
    return None


def _finding(parts: Parts, reason: str) -> Finding:
    if reason == UNWRITABLE:
        return Finding(join_key(parts), f"is not applied: {reason}; correct it")
    # A diagnostic quotes its line, so this one points at the table around the secret.
    depth = next((n for n, part in enumerate(parts) if SECRET_NAME.search(part)), len(parts) - 1)
    is_address = parts[-1].endswith("url")  # without which another server might be asked
    return Finding(
        join_key(parts[:depth]),
        f"`{join_key(parts[: depth + 1])}` is not applied: {reason}; keep it in an environment "
        "variable, and name that in `environment.api_key_env` or `topology.api_key_env`",
        "error" if is_address else "warning",
    )
