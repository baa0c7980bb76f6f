"""`report.md`, and an exported model's card."""

import math
import re
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

from jinja2 import Template

from orchestrator.bundled import TEMPLATES
from orchestrator.config.run import Config
from orchestrator.reporting import wording
from orchestrator.reporting.metrics import by_environment
from orchestrator.reporting.scores import Evaluation, by_set, improvement, score
from orchestrator.reporting.stages import stage_histories
from orchestrator.reporting.templating import report_jinja
from orchestrator.reporting.transcripts import replies
from orchestrator.store.run_folder import RunFolder
from orchestrator.wording import printable

MAX_STEP_ROWS = 40
EXAMPLES = 3
MAX_EXAMPLE_CHARACTERS = 2000


def render_report(folder: RunFolder, summary: dict[str, Any]) -> str:
    return _template("report.md.j2").render(
        summary=summary,
        results=wording.result_lines(summary),
        status=wording.status_line(summary),
        run=folder.run(),
        stages=[stage for stage in stage_histories(folder).values() if stage.metrics],
        examples=_examples(folder, summary["improvement"]),
    )


def render_model_card(folder: RunFolder, config: Config, export: str) -> str:
    """It tells only of the stages before the export, and names no path of this machine."""
    histories, base = stage_histories(folder), Path(config.model.base)
    earlier = takewhile(lambda staged: staged.name != export, config.staged)
    step = histories[export].first_step
    measured = by_set(each for each in folder.results.evaluations() if each["step"] <= step)
    current = [history for history in measured.values() if history[-1]["step"] == step]
    return _template("model-card.md.j2").render(
        config=config,
        is_on_hub=not base.is_absolute(),
        base=base.name if base.is_absolute() else config.model.base,
        version=folder.run()["versions"].get("rlrun", ""),
        stages=[(staged, histories[staged.name]) for staged in earlier if staged.trains],
        results=list(map(_outcome, current)),
    )


def _outcome(history: list[Evaluation]) -> str:
    change = improvement(history[0], history[-1])
    return wording.improvement_line(change) if change else wording.score_line(score(history[-1]))


def _template(name: str) -> Template:
    jinja = report_jinja(TEMPLATES)
    jinja.filters |= {
        "text": inline_text,
        "fenced": fenced,
        "thinned": _thinned,
        "by_environment": by_environment,
        "replies": replies,
    }
    return jinja.get_template(name)


def _thinned(metrics: list[dict[str, Any]]) -> list[dict[str, Any]]:
    stride = math.ceil(len(metrics) / MAX_STEP_ROWS)
    return metrics[::-stride][::-1]


def inline_text(value: object) -> str:
    """Text that can't become markup, a link or a table's next cell."""
    one_line = printable(" ".join(str(value).split()))
    return re.sub(r"[\\`*_\[\]<>|#&~$]|:(?=//)", r"\\\g<0>", one_line)


def fenced(text: str) -> str:
    if len(text) > MAX_EXAMPLE_CHARACTERS:
        text = text[:MAX_EXAMPLE_CHARACTERS] + " [...]"
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", text))])
    return f"{fence}text\n{printable(text)}\n{fence}"


def _examples(folder: RunFolder, change: dict[str, Any] | None) -> list[tuple[Any, Any]]:
    """The first tasks of the set, whatever became of them: nothing is picked."""
    if not change:
        return []
    before, after = (
        (r for r in folder.results.evaluation_rollouts(change["set"], step) if r["sample"] == 0)
        for step in (change["from_step"], change["to_step"])
    )
    pairs = (pair for pair in zip(before, after, strict=False) if all(r["turns"] for r in pair))
    return list(islice(((a, b) for a, b in pairs if a["task_id"] == b["task_id"]), EXAMPLES))
