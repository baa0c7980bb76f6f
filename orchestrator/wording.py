"""Formats numbers, lists and quoted text for messages."""

import re
from collections.abc import Iterable

from orchestrator.redaction import redact

# With the characters that reorder text or break its lines, and halves of surrogate pairs.
CONTROL_CHARACTERS = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
)


def printable(text: str) -> str:
    """Makes text safe to log or show, by redacting secrets and escaping control characters."""
    return CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], redact(text))


def clipped(text: str, most: int) -> str:
    """Shortens text by dropping its middle, since a reply's answer comes last."""
    if len(text) > most:
        text = redact(text)  # the cut could fall within a secret
    if len(text) <= most:
        return text
    return f"{text[: most // 2]} [{len(text) - most:,} characters left out] {text[-most // 2 :]}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def either(values: Iterable[object]) -> str:
    *others, last = map(str, values)
    return f"{', '.join(others)} or {last}" if others else last


def size(byte_count: float) -> str:
    if byte_count >= 1e9:
        return f"{byte_count / 1e9:,.1f} GB"
    return f"{byte_count / 1e6:.0f} MB" if byte_count >= 1e6 else f"{byte_count / 1e3:.0f} kB"
