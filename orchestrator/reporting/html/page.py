"""Renders a template that extends `base.html.j2`."""

import hashlib
from base64 import b64encode
from typing import Any

from markupsafe import Markup

from orchestrator.bundled import TEMPLATES
from orchestrator.reporting import text
from orchestrator.reporting.text import report_jinja
from orchestrator.wording import clipped, printable

FOLDER = TEMPLATES / "report"


def render_page(template: str, **context: Any) -> str:
    """Every value is escaped. The page's policy also lets it load nothing, and run no script but
    its own."""
    jinja = report_jinja(FOLDER, autoescape=True, finalize=_visible)
    jinja.filters |= {
        "tasks_words": text.tasks_words,
        "duration": text.duration,
        "clipped": clipped,
    }
    script = _joined("*.js")
    digest = b64encode(hashlib.sha256(script.encode()).digest()).decode()
    page = jinja.get_template(template)
    return page.render(styles=_joined("*.css"), script=script, script_digest=digest, **context)


def _joined(pattern: str) -> Markup:
    return Markup("\n".join(file.read_text("utf-8") for file in sorted(FOLDER.glob(pattern))))


def _visible(value: object) -> object:
    return printable(value) if type(value) is str else value
