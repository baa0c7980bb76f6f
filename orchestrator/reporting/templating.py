"""The Jinja that the Markdown and the HTML reports share."""

from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from orchestrator.reporting import wording
from orchestrator.wording import counted


def report_jinja(folder: Path, **options: Any) -> Environment:
    jinja = Environment(
        loader=FileSystemLoader(folder),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        **options,
    )
    jinja.filters |= {"number": wording.number, "interval": wording.interval, "counted": counted}
    return jinja
