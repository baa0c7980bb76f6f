"""Finds the code in a reply. It is never parsed here: that is for the sandbox."""

import re
import textwrap
from collections.abc import Collection
from typing import NamedTuple

from orchestrator.grading.code.blocks import STARTS_CODE, code_blocks

DECLARATION = re.compile(r"$|[\s#)\]}@]|(?:async def|def|class|import|from) |\w++ = ")
READS_INPUT = re.compile(r"\binput\(|\bstdin\b|\bopen\(0")
STUB = re.compile(r"def [^\n]*+(?<=\.\.\.)\s*+|def [^\n]*+\s++(?:\.\.\.|pass)\s*+")


class Code(NamedTuple):
    """What the sandbox runs for a reply, in this order."""

    given: list[str]
    helpers: list[str]
    """The reply's other blocks. Some are only examples, so their errors don't count."""
    answers: list[str]
    """Of these, the last that compiles."""


def extract_function(completion: str, names: Collection[str], starter: str, given: str) -> Code:
    """`starter` ends in the function's head, and `given` is the same made whole."""
    blocks = [_dedented(block.text, names) for block in code_blocks(completion)]
    answers = [text for text in blocks if defines(text, names)]
    others = [text for text in blocks if text not in answers]
    if answers:
        answers = [text for text in answers if not STUB.fullmatch(text)] or answers
        return Code([given], [text for text in others if STARTS_CODE.search(text)], answers)
    bodies = [text for text in others if "return" in text] or others
    if starter and bodies:
        return Code([], [], continuations(starter, bodies[-1]))
    return Code([given], [], bodies[-1:])


def extract_program(completion: str) -> str:
    """The last block that reads input, or else the longest, after the declarations before it."""
    blocks = code_blocks(completion)
    texts = [textwrap.dedent(block.text) for block in blocks]
    if not texts:
        return ""
    readers = [number for number, text in enumerate(texts) if READS_INPUT.search(text)]
    by_weight = sorted(range(len(texts)), key=lambda n: (bool(blocks[n].tag), len(texts[n])))
    chosen = (readers or by_weight)[-1]
    declared = [text for text in texts[:chosen] if _only_declares(text)]
    return "\n".join([*declared, texts[chosen]])


def defines(code: str, names: Collection[str]) -> bool:
    is_body = re.search(r"(?m)^return\b", code)
    assigned = [] if is_body else re.findall(r"(?m)^(\w++) *=", code)
    declared = re.findall(r"(?m)^(?:async def|def|class) +(\w+)", code)
    return any(name in names for name in (*declared, *assigned))


def continuations(starter: str, body: str) -> list[str]:
    """The body under the starter's last function. One that is not indented has lost either all
    of its indentation or, by being stripped, that of its first line. The likelier comes last."""
    head, body = starter.rstrip() + "\n", body.lstrip("\n")
    if body[:1] in (" ", "\t"):
        return [head + body]
    usual = re.search(r"(?m)^(?: {1,4}|\t)(?=\S)", starter.rpartition("def ")[2])
    indent = usual[0] if usual else "    "
    first, *rest = body.split("\n")
    readings = [head + indent + body, head + textwrap.indent(body, indent)]
    depths = [len(line) - len(line.lstrip()) for line in rest if line.strip()]
    opens_a_block = first.partition("#")[0].rstrip().endswith(":")
    was_stripped = depths and 0 not in depths and depths[0] > len(indent) * opens_a_block
    return readings[::-1] if was_stripped else readings


def _dedented(text: str, names: Collection[str]) -> str:
    """Unless it is a function's body."""
    flush = textwrap.dedent(text)
    return flush if defines(flush, names) else text


def _only_declares(code: str) -> bool:
    lines = code.rstrip().split("\n")
    is_whole = STARTS_CODE.search(code) and not lines[-1].endswith(":")
    return bool(is_whole and all(map(DECLARATION.match, lines)) and not READS_INPUT.search(code))
