"""The blocks of Python in a reply, fenced as models fence them."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from orchestrator.grading.thinking import after_thinking

PYTHON_TAG = re.compile(r"(?i)[{.]*(py|python)[\d.]*\b")
OPENING = re.compile(r"(?P<before>[^`~]*+)(?P<fence>`{3,}+|~{3,}+)[ \t]*+(?P<tag>[^`]*+)")
INLINE = re.compile(r"```(?:py(?:thon)?3? )?([^`\n]++)```")
WRAPPER = re.compile(r"(?im)^[<\[](?:answer|code|python)[>\]]|[<\[]/(?:answer|code|python)[>\]]$")
STARTS_CODE = re.compile(r"(?m)^(?:def \w|class \w|import \w|from [\w.]++ import |@\w)")
SENTENCE = re.compile(r"[A-Z][a-z']*+[,!:]?(?: [^=\n]*+)?(?<=[.:!])")


class Block(NamedTuple):
    tag: str
    text: str


def code_blocks(completion: str) -> list[Block]:
    """Without any fence, the reply is one block."""
    reply = WRAPPER.sub("", after_thinking(completion).replace("\r\n", "\n"))
    return [
        block
        for block in list(_fenced(reply)) or [Block("", _without_prose(reply))]
        if (not block.tag or PYTHON_TAG.match(block.tag))
        and block.text.strip()
        and not block.text.lstrip().startswith(">>>")
    ]


def _fenced(reply: str) -> Iterator[Block]:
    """One that is never closed runs to the end, as in a reply that was cut off."""
    lines = iter(reply.split("\n"))
    passed: list[str] = []
    is_first = True
    for line in lines:
        opening = OPENING.fullmatch(line)
        before, fence, tag = opening.groups() if opening else ("", "", "")
        if not fence or (before.strip() and not PYTHON_TAG.fullmatch(tag.strip())):
            passed.append(line)  # perhaps with a mention of a fence, or a string that holds one
        elif is_first and not tag and _is_code("\n".join(passed)):  # the prompt opened it
            is_first = False
            yield Block("", "\n".join(passed).rstrip() + "\n")
        else:
            is_first, indent = False, before if before.isspace() else ""
            content = [tag] if STARTS_CODE.match(tag) else []
            tag = "" if content else tag.strip()
            yield Block(tag, "\n".join([*content, *_until(fence, indent, lines)]).rstrip() + "\n")


def _until(fence: str, indent: str, lines: Iterator[str]) -> Iterator[str]:
    for line in (each.removeprefix(indent) for each in lines):
        if line.rstrip().endswith(fence) and not line.startswith("    " + fence):
            yield line.rstrip().rstrip(fence[0])
            return
        yield line


def _is_code(text: str) -> bool:
    text = text.lstrip("\n")
    is_body = text.startswith(("  ", "\t", "return ")) and not text.isspace()
    return is_body or bool(STARTS_CODE.match(text))


def _without_prose(reply: str) -> str:
    if inline := INLINE.fullmatch(reply.strip()):
        return inline[1]
    kept: list[str] = []
    has_code, quotes = False, 0
    for line in reply.split("\n"):
        if quotes % 2 == 0 and SENTENCE.fullmatch(line.rstrip()):
            if has_code:
                break
            continue
        kept.append(line)
        has_code = has_code or bool(line.strip())
        quotes += line.count('"""') + line.count("'''")
    return "\n".join(kept)
