"""Sets up Jinja for the Markdown and HTML reports."""

import hashlib
from base64 import b64encode
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from orchestrator.bundled import TEMPLATES
from orchestrator.reporting import text
from orchestrator.reporting.text import interval, number
from orchestrator.wording import clipped, counted, printable

FOLDER = TEMPLATES / "report"


def report_jinja(folder: Path, **options: Any) -> Environment:
    jinja = Environment(
        loader=FileSystemLoader(folder),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        **options,
    )
    jinja.filters |= {"number": number, "interval": interval, "counted": counted}
    jinja.filters |= {"dropped_words": text.dropped_words, "pass_lines": text.pass_lines}
    return jinja


def render_page(template: str, **context: Any) -> str:
    """Renders a template that extends `base.html.j2`.

    Every value is escaped. The page's content security policy also lets it load nothing and run
    only its own script.
    """
    script = _joined("*.js")
    digest = b64encode(hashlib.sha256(script.encode()).digest()).decode()
    page = _page_jinja().get_template(template)
    return page.render(styles=_joined("*.css"), script=script, script_digest=digest, **context)


@cache  # it keeps the templates that it has compiled
def _page_jinja() -> Environment:
    jinja = report_jinja(FOLDER, autoescape=True, finalize=_visible)
    jinja.filters |= {
        "tasks_words": text.tasks_words,
        "metric_words": text.metric_words,
        "duration": text.duration,
        "clipped": clipped,
    }
    return jinja


def _joined(pattern: str) -> Markup:
    return Markup("\n".join(file.read_text("utf-8") for file in sorted(FOLDER.glob(pattern))))


def _visible(value: object) -> object:
    return printable(value) if type(value) is str else value
