"""The manual's pages, and the examples in them."""

import re
import shlex
from dataclasses import dataclass
from functools import cache

from markdown_it import MarkdownIt

from tests.project import ROOT

DOCS = ROOT / "docs"
PAGES = ["../README.md", *sorted(path.relative_to(DOCS).as_posix() for path in DOCS.rglob("*.md"))]


@dataclass(frozen=True)
class Block:
    page: str
    line: int
    language: str
    text: str

    def __str__(self):
        return f"{self.page}:{self.line}"

    @property
    def shell_lines(self):
        return self.text.replace("\\\n", " ").splitlines()


@cache
def tokens(path):
    return MarkdownIt().enable("table").parse(path.read_text(encoding="utf-8"))


def spans(page):
    """The links, images and pieces of code in a page's prose and tables."""
    return [child for token in tokens(DOCS / page) for child in token.children or ()]


def blocks(*languages, pages=PAGES):
    found = [
        Block(page, token.map[0] + 1, token.info, token.content)
        for page in pages
        for token in tokens(DOCS / page)
        if token.type in ("fence", "code_block")
    ]
    return [block for block in found if not languages or block.language in languages]


def example(page, holding):
    """The text of the page's one block that holds those words."""
    (text,) = (block.text for block in blocks(pages=[page]) if holding in block.text)
    return text


def rlrun_arguments(line):
    """Those of a shell line that calls rlrun, or else None."""
    words = shlex.split(line, comments=True)
    while words and re.match(r"\w+=", words[0]):
        del words[0]
    if words[:1] != ["rlrun"]:
        return None
    return words[1 : words.index(">") if ">" in words else None]
