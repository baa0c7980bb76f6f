"""Finds the code in a reply. It is never parsed here: that is for the sandbox."""

import re
import textwrap
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from orchestrator.grading.thinking import after_thinking

PYTHON_TAG = re.compile(r"(?i)[{.]*(py|python)[\d.]*\b")
OPENING = re.compile(r"(?P<before>[^`~]*+)(?P<fence>`{3,}+|~{3,}+)[ \t]*+(?P<tag>[^`]*+)")
INLINE = re.compile(r"```(?:py(?:thon)?3? )?([^`\n]++)```")
STARTS_CODE = re.compile(r"(?m)^(?:def \w|class \w|import \w|from [\w.]++ import |@\w)")
DECLARATION = re.compile(r"$|[\s#)@]|(?:async def|def|class|import|from) |[A-Z_][A-Z\d_]*+ = ")


@dataclass(frozen=True)
class Block:
    tag: str
    text: str


def extract_code(completion: str, names: Collection[str] = ()) -> str:
    """The last block that defines one of the names, with the blocks of helpers around it.
    Where none does, the last block that is marked as Python, or else that looks like code."""
    reply = after_thinking(completion).replace("\r\n", "\n")
    fenced = list(_blocks(reply))
    if not fenced:
        return _unfenced(reply, names)
    blocks = [block for block in fenced if not block.tag or PYTHON_TAG.match(block.tag)]
    blocks = [block for block in blocks if block.text.strip()]
    texts = [_dedented(block.text, names) for block in blocks]
    if defining := [n for n, text in enumerate(texts) if defines(text, names)]:
        last = defining[-1]
        return "\n".join(t for n, t in enumerate(texts) if n == last or _only_declares(t))
    # A function's body has `return`, a program has calls, and an example's output has neither.
    ranked = [
        (bool(names) and "return" in text, bool(block.tag), "(" in text, number, text)
        for number, (block, text) in enumerate(zip(blocks, texts, strict=True))
    ]
    return max(ranked)[-1] if ranked else ""


def defines(code: str, names: Collection[str]) -> bool:
    either = "|".join(map(re.escape, names))
    pattern = rf"(?m)^(?:(?:async def|def|class) +(?:{either})\b|(?:{either}) *= *lambda\b)"
    return bool(names and re.search(pattern, code))


def continued(starter: str, body: str) -> str:
    """The body under the starter's last function, whether or not it kept its indentation."""
    first, *rest = body.lstrip("\n").split("\n")
    depths = [len(line) - len(line.lstrip()) for line in rest if line.strip()]
    usual = re.findall(r"(?m)^[ \t]++(?=\S)", starter.rpartition("def ")[2])[:1] or ["    "]
    indent = usual[0] if len(usual[0]) <= 4 else "    "
    opens_a_block = first.rstrip().endswith(":")
    if first[:1] in " \t":
        lines = [first, *rest]
    elif depths and 0 not in depths and depths[0] >= len(indent) * (1 + opens_a_block):
        lines = [indent + first, *rest]  # the reply was stripped, so only its first line lost it
    else:
        lines = [indent + line for line in (first, *rest)]
    return starter.rstrip() + "\n" + "\n".join(lines) + "\n"


def _blocks(reply: str) -> Iterator[Block]:
    """One that is never closed runs to the end, as in a reply that was cut off."""
    lines = iter(reply.split("\n"))
    passed: list[str] = []
    for line in lines:
        if not (opening := OPENING.fullmatch(line)):
            passed.append(line)
            continue
        before, fence, tag = opening["before"], opening["fence"], opening["tag"].strip()
        if before.strip() and not PYTHON_TAG.fullmatch(tag):  # a mention, or a string in code
            passed.append(line)
            continue
        content = []
        for inner in lines:
            inner = inner.removeprefix(before) if before.isspace() else inner
            if inner.rstrip().endswith(fence) and not inner.startswith("    " + fence):
                content.append(inner.rstrip().rstrip(fence[0]))
                break
            content.append(inner)
        else:
            if not tag and _is_code(passed):  # it closes a fence that the prompt opened
                content = passed
        passed = []
        yield Block(tag, "\n".join(content).rstrip() + "\n")


def _is_code(lines: list[str]) -> bool:
    text = "\n".join(lines).lstrip("\n")
    return bool(text[:1] in (" ", "\t") or STARTS_CODE.match(text) or text.startswith("return "))


def _unfenced(reply: str, names: Collection[str]) -> str:
    if inline := INLINE.fullmatch(reply.strip()):
        return inline[1]
    start = STARTS_CODE.search(reply)
    is_introduced = start and re.fullmatch(r"[A-Z][^=(#]*[:.!]\s*", reply[: start.start()])
    return _dedented(reply[start.start() :] if start and is_introduced else reply, names)


def _dedented(text: str, names: Collection[str]) -> str:
    """Unless it is a function's body."""
    flush = textwrap.dedent(text)
    return flush if not names or defines(flush, names) else text


def _only_declares(code: str) -> bool:
    return bool(STARTS_CODE.search(code)) and all(map(DECLARATION.match, code.split("\n")))
