import re
from collections import Counter
from itertools import pairwise
from urllib.parse import urlsplit

import pytest

from tests.docs.pages import DOCS, PAGES, spans, tokens
from tests.project import ROOT


def anchors(path):
    """As GitHub makes them, which numbers a heading that comes again."""
    seen = Counter()
    for opening, heading in pairwise(tokens(path)):
        if opening.type == "heading_open":
            words = "".join(child.content for child in heading.children).lower()
            slug = re.sub(r"[^\w\- ]", "", words).replace(" ", "-")
            yield f"{slug}-{seen[slug]}" if seen[slug] else slug
            seen[slug] += 1


def links(page):
    for span in spans(page):
        if target := span.attrs.get("href") or span.attrs.get("src"):
            url = urlsplit(target)
            if not url.scheme:
                path = (DOCS / page).parent / url.path if url.path else DOCS / page
                yield path.resolve(), url.fragment


@pytest.mark.parametrize("page", PAGES)
def test_links_resolve(page):
    broken = [
        f"{path}#{anchor}"
        for path, anchor in links(page)
        if not path.is_file() or (anchor and anchor not in anchors(path))
    ]
    assert broken == []


def test_every_page_is_listed_by_the_readme():
    listed = {path for path, _ in links("../README.md")}
    assert {path.resolve() for path in DOCS.rglob("*.md")} - listed == set()


@pytest.mark.parametrize("page", PAGES)
def test_the_files_that_a_page_names_exist(page):
    text = (DOCS / page).read_text(encoding="utf-8")
    paths = re.findall(r"(?<![\w/])(?:tests|orchestrator)/[\w/.-]*\w", text)
    paths += [module.replace(".", "/") for module in re.findall(r"-m (tests\.[\w.]+)", text)]
    assert [p for p in paths if not (ROOT / p).exists() and not (ROOT / f"{p}.py").exists()] == []


def test_the_pages_that_the_source_names_exist():
    sources = [*ROOT.glob("orchestrator/**/*.py"), *ROOT.glob("templates/**/*.j2")]
    sources += ROOT.glob("configs/**/*.toml")
    texts = (path.read_text(encoding="utf-8") for path in sources)
    named = {name for text in texts for name in re.findall(r"(?<![\w/])docs/[\w/-]+\.md", text)}
    assert [name for name in named if not (ROOT / name).exists()] == []
