r"""Lifts the contents of `\boxed{...}` out of a text."""

import re

# A box leaves one private-use character behind, so that prose around it can be read as prose.
_FIRST_PLACEHOLDER = 0xE000
PLACEHOLDER = "[\ue000-\uf8ff]"

_BOX = r"\\(?:boxed|fbox|framebox)"
_OPENING = re.compile(_BOX + r" ?\{")
_UNBRACED = re.compile(_BOX + r" (-?[\d.,]*\d)")
_BRACE = re.compile(r"\\.|[{}]")


def lift_boxes(text: str) -> tuple[str, dict[str, str]] | None:
    """The text with placeholders, and what each stands for. None if a box is never closed."""
    text = _UNBRACED.sub(r"\\boxed{\1}", re.sub(PLACEHOLDER, " ", text))
    outside, contents, position = "", dict[str, str](), 0
    while opening := _OPENING.search(text, position):
        end = _closing_brace(text, opening.end())
        if end is None:
            return None
        content = " ".join(_OPENING.sub("{", text[opening.end() : end]).split())
        content = re.sub(r"(?i)^(?:the )?(?:final )?answer(?: is|:) ?", "", content)
        placeholder = chr(_FIRST_PLACEHOLDER + len(contents))
        contents[placeholder] = content.removesuffix(".").strip()
        outside += text[position : opening.start()] + placeholder
        position = end + 1
    return outside + text[position:], contents


def _closing_brace(text: str, start: int) -> int | None:
    depth = 1
    for brace in _BRACE.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return brace.start()
    return None
