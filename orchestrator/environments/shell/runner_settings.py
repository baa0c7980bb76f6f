"""Keeps the task's settings for its test runner in files that also hold other settings."""

import json
import re
import tomllib
from contextlib import suppress
from typing import Any

import tomli_w

MAX_BYTES = 2**20
PYTHON_SETTINGS = ("pyproject.toml", "setup.cfg", "tox.ini")
NODE_SETTINGS = "package.json"
INI_SECTION = re.compile(r"pytest|^(tox|testenv|coverage)\b")
KEYS: dict[str, list[tuple[str, ...]]] = {
    "pyproject.toml": [("tool", "pytest"), ("tool", "tox"), ("tool", "coverage")],
    NODE_SETTINGS: [
        *(("scripts", name) for name in ("pretest", "test", "posttest")),
        *((runner,) for runner in ("jest", "mocha", "ava")),
    ],
}


def with_given_settings(name: str, given: bytes, edited: bytes) -> bytes | None:
    """The edited file with the runner's settings as they were given, or None if it is not valid.

    An edit that leaves them alone is returned byte for byte."""
    if len(edited) > MAX_BYTES:
        return None
    if name not in KEYS:
        (_, own), (others, edited_own) = _split_ini(given), _split_ini(edited)
        is_same = [*filter(str.strip, own.splitlines())] == [
            *filter(str.strip, edited_own.splitlines())
        ]
        return edited if is_same else f"{others}\n{own}".encode(errors="surrogateescape")
    loads, dumps = (
        (json.loads, json.dumps) if name == NODE_SETTINGS else (tomllib.loads, tomli_w.dumps)
    )
    before: Any = {}
    with suppress(ValueError, RecursionError):  # the task may be to repair it
        before = loads(given.decode())
    try:
        after = loads(edited.decode())
        differing = [keys for keys in KEYS[name] if _at(before, keys) != _at(after, keys)]
        for keys in differing:
            table = after.setdefault(keys[0], {}) if len(keys) > 1 else after
            table[keys[-1]] = _at(before, keys)
            if table[keys[-1]] is None:
                del table[keys[-1]]
        return dumps(after).encode() if differing else edited
    except (ValueError, TypeError, AttributeError, RecursionError):
        return None


def has_runner_settings(name: str, given: bytes) -> bool:
    empty = b"{}" if name == NODE_SETTINGS else b""
    return with_given_settings(name, given, empty) != empty


def _at(document: Any, keys: tuple[str, ...]) -> Any:
    for key in keys:
        document = document.get(key) if isinstance(document, dict) else None
    return document


def _split_ini(content: bytes) -> tuple[str, str]:
    """The other sections, and the runner's.

    Sections begin exactly where they do for pytest, which `configparser` does not agree with."""
    parts, is_own = (list[str](), list[str]()), False
    for line in content.decode(errors="surrogateescape").removeprefix("\ufeff").splitlines(True):
        header = re.split("[#;]", line)[0].rstrip()
        if header.startswith("[") and header.endswith("]"):
            is_own = bool(INI_SECTION.search(header[1:-1]))
        parts[is_own].append(line)
    return "".join(parts[0]), "".join(parts[1])
