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


def report_jinja(*folders: Path, **options: Any) -> Environment:
    jinja = Environment(
        loader=FileSystemLoader(folders),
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
    script = joined_files(FOLDER, "*.js")
    digest = b64encode(hashlib.sha256(script.encode()).digest()).decode()
    page, styles = page_jinja().get_template(template), joined_files(FOLDER, "*.css")
    return page.render(styles=styles, script=script, script_digest=digest, **context)


@cache  # it keeps the templates that it has compiled
def page_jinja(*more_folders: Path) -> Environment:
    """A report's template extends `layout`, so that `rlrun ui` can put it in a page of its own."""
    jinja = report_jinja(FOLDER, *more_folders, autoescape=True, finalize=_visible)
    jinja.globals |= {"layout": "base.html.j2", "is_live": False}
    jinja.filters |= {
        "tasks_words": text.tasks_words,
        "metric_words": text.metric_words,
        "duration": text.duration,
        "clipped": clipped,
    }
    return jinja


def joined_files(folder: Path, pattern: str) -> Markup:
    return Markup("\n".join(file.read_text("utf-8") for file in sorted(folder.glob(pattern))))


def _visible(value: object) -> object:
    return printable(value) if type(value) is str else value
