"""Tells whether two tasks are the same."""

from typing import Any
from unicodedata import normalize

from orchestrator.records import Message

ID_COLUMNS = ("task_id", "id")


def fingerprint(messages: list[Message]) -> int:
    """Equal, within one process, for prompts that read the same however they were saved."""
    return hash(tuple([(m["role"], _as_read(m["content"])) for m in messages]))


def row_fingerprint(row: dict[str, Any]) -> int:
    """For tasks that hold more than their prompt shows. An id alone doesn't make two differ."""
    return hash(repr(sorted((key, repr(row[key])) for key in row if key not in ID_COLUMNS)))


def _as_read(text: str) -> str:
    return normalize("NFC", text).replace("\N{NO-BREAK SPACE}", " ").strip()
