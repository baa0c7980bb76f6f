"""Takes apart answers made of several values: lists, sets, tuples, intervals and matrices."""

import re
from dataclasses import dataclass
from itertools import accumulate

from orchestrator.grading.math.numbers import GROUPED

_BRACKETS = r"(?P<open>[(\[{]|\\langle|\\begin)|(?P<close>[)\]}]|\\rangle|\\end)"
_WHOLE_NUMBER = f"(?P<number>{GROUPED.pattern})"
_LIST_SEPARATOR = rf"{_WHOLE_NUMBER}|[,;]? ?\b(?:and|or)\b|[,;]|\\cup"
_ENCLOSED = re.compile(r"(\\\{|[(\[{]|\\langle)(.*?)(\\\}|[)\]}]|\\rangle)")
_MATRIX = re.compile(r"[(\[]? ?\\begin\{([pb]?matrix)\}(.*)\\end\{\1\} ?[)\]]?")


@dataclass(frozen=True, slots=True)
class Structure:
    kind: str
    """`set` where order does not matter; else `matrix`, `row`, `ratio` or the two brackets."""
    parts: list[str]


def structure_of(text: str) -> Structure | None:
    """None for a single value."""
    if len(parts := _members(text)) > 1:
        return Structure("set", parts)
    if matrix := _MATRIX.fullmatch(text):
        return Structure("matrix", [row for row in split(matrix[2], r"\\\\") if row])
    for kind, separator in (("row", "&"), ("ratio", ":")):
        if len(parts := split(text, separator)) > 1:
            return Structure(kind, parts)
    if not (enclosed := _enclosed(text)):
        return None
    opening, inside, closing = enclosed
    # `(1,200)` is a pair, but `(1,200, 5)` shows that its separators come with a space.
    if len(split(inside, ", ")) == 1:
        inside = ", ".join(split(inside, ","))
    if opening == r"\{" or (opening == "{" and len(_members(inside)) > 1):
        return Structure("set", _members(inside))
    parts = split(inside, f"{_WHOLE_NUMBER}|[,;]")
    kind = "()" if opening == r"\langle" else opening + closing
    return Structure(kind, parts) if len(parts) > 1 else None


def without_grouping(text: str) -> str:
    """Drops brackets that only wrap one value."""
    while (enclosed := _enclosed(text)) and enclosed[0] + enclosed[2] in ("()", "{}"):
        if len(split(enclosed[1], "[,;]")) > 1:
            break
        text = enclosed[1].strip()
    return text


def split(text: str, separator: str) -> list[str]:
    """Splits at the separators that are outside all brackets. A named group is passed over."""
    parts, start, depth = [], 0, 0
    for match in re.finditer(f"{_BRACKETS}|{separator}", text):
        depth += _step(match)
        if depth == 0 and not match.lastgroup:
            parts.append(text[start : match.start()].strip())
            start = match.end()
    return [*parts, text[start:].strip()]


def depths(text: str) -> list[int]:
    """The depth of nesting after each bracket."""
    return list(accumulate(map(_step, re.finditer(_BRACKETS, text))))


def _step(bracket: re.Match[str]) -> int:
    return {"open": 1, "close": -1}.get(bracket.lastgroup or "", 0)


def _enclosed(text: str) -> tuple[str, str, str] | None:
    match = _ENCLOSED.fullmatch(text)
    return (match[1], match[2], match[3]) if match and 0 not in depths(text)[:-1] else None


def _members(text: str) -> list[str]:
    members = []
    for part in split(text, _LIST_SEPARATOR):
        if part.count(r"\pm") == 1:
            members += [part.replace(r"\pm", sign) for sign in "+-"]
        elif part:
            members.append(part)
    return members
