"""`report.md`."""

import math
import re
from itertools import islice
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from orchestrator.bundled import TEMPLATES
from orchestrator.reporting import wording
from orchestrator.store.run_folder import RunFolder

MAX_STEP_ROWS = 40
EXAMPLES = 3
MAX_EXAMPLE_CHARACTERS = 2000


def render_report(folder: RunFolder, summary: dict[str, Any]) -> str:
    jinja = Environment(
        loader=FileSystemLoader(TEMPLATES),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    jinja.filters |= {
        "text": inline_text,
        "fenced": fenced,
        "number": wording.number,
        "interval": wording.interval,
    }
    metrics = folder.metrics()
    stride = max(1, math.ceil(len(metrics) / MAX_STEP_ROWS))
    return jinja.get_template("report.md.j2").render(
        summary=summary,
        results=wording.result_lines(summary),
        run=folder.run(),
        metrics=metrics,
        shown_metrics=metrics[::-stride][::-1],
        examples=_examples(folder, summary["improvement"]),
    )


def inline_text(value: object) -> str:
    """Text that can't become markup, a link or a table's next cell."""
    one_line = " ".join(str(value).split())
    return re.sub(r"[\\`*_\[\]<>|#&~$]|:(?=//)", r"\\\g<0>", one_line)


def fenced(text: str) -> str:
    if len(text) > MAX_EXAMPLE_CHARACTERS:
        text = text[:MAX_EXAMPLE_CHARACTERS] + " [...]"
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", text))])
    return f"{fence}text\n{text}\n{fence}"


def _examples(folder: RunFolder, change: dict[str, Any] | None) -> list[tuple[Any, Any]]:
    """The first tasks of the set, whatever became of them: nothing is picked."""
    if not change:
        return []
    pairs = zip(
        folder.evaluation_rollouts(change["set"], change["from_step"]),
        folder.evaluation_rollouts(change["set"], change["to_step"]),
        strict=True,
    )
    answered = ((a, b) for a, b in pairs if a["sample"] == 0 and a["turns"] and b["turns"])
    return list(islice(answered, EXAMPLES))
