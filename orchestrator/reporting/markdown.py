"""Renders `report.md` and the model card of an export."""

import math
import re
from dataclasses import replace
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

from jinja2 import Template

from orchestrator.bundled import TEMPLATES
from orchestrator.config.run import Config
from orchestrator.config.section import Product
from orchestrator.reporting import text as wording
from orchestrator.reporting.evaluations import (
    Evaluation,
    by_set,
    evaluation_score,
    read_evaluations,
)
from orchestrator.reporting.history import StageHistory, stage_histories
from orchestrator.reporting.jinja import report_jinja
from orchestrator.reporting.metrics import by_environment
from orchestrator.reporting.rollouts import replies, text_of
from orchestrator.reporting.verdict import improvement, training_verdict
from orchestrator.store.run_folder import RunFolder
from orchestrator.wording import printable

MAX_STEP_ROWS = 40
EXAMPLES = 3
MAX_EXAMPLE_CHARACTERS = 2000


def render_report(folder: RunFolder, summary: dict[str, Any]) -> str:
    return _template("report.md.j2").render(
        summary=summary,
        results=wording.result_lines(summary | {"collapse": None}, with_slices=False),
        commands=wording.recovery_commands(summary["collapse"]),  # apart, since they stay unescaped
        status=wording.status_line(summary),
        run=folder.run(),
        stages=[stage for stage in stage_histories(folder).values() if stage.metrics],
        examples=_examples(folder, summary["improvement"]),
    )


def render_model_card(
    folder: RunFolder, config: Config, made_by: str | None, checkpoint_step: int | None = None
) -> str:
    """Describes only the stages that the weights went through, and includes no local paths. The
    weights are the output of the stage `made_by`, or its checkpoint at that step of the run."""
    histories, base = stage_histories(folder), Path(config.model.base)
    jobs, lineage = {job["name"]: job for job in folder.planned()["jobs"]}, list[StageHistory]()
    while made_by:
        lineage.insert(0, histories[made_by])
        made_by = jobs[made_by]["weights"]
    if checkpoint_step:
        last = lineage[-1]
        lineage[-1] = replace(last, metrics=last.metrics[: checkpoint_step - last.first_step])
    step = lineage[-1].first_step + len(lineage[-1].metrics) if lineage else 0
    is_reward_model = bool(lineage) and lineage[-1].produces is Product.REWARD_MODEL
    on_rows = wording.verdict_lines(lineage[-1].rows_outcome()) if lineage else []
    # The cause of a failure may quote a path, or a reply.
    no_cause: Evaluation = {"failure_cause": None}
    measured = by_set(each | no_cause for each in read_evaluations(folder) if each["step"] <= step)
    control = {"control": [each.name for each in lineage if each.is_control]}
    return _template("model-card.md.j2").render(
        config=config,
        is_on_hub=not base.is_absolute(),
        base=base.name if base.is_absolute() else config.model.base,
        version=folder.run()["versions"].get("rlrun", ""),
        is_reward_model=is_reward_model,
        checkpoint_step=checkpoint_step,
        stages=[(config.stage_named(each.name), each) for each in lineage],
        results=[*wording.control_lines(control), *(_card_results(measured, step) or on_rows)],
    )


def _card_results(histories: dict[str, list[Evaluation]], step: int) -> list[str]:
    """States the verdict as of the exported weights, if they were evaluated."""
    current = [history for history in histories.values() if history[-1]["step"] == step]
    if not current:
        return []
    changes = {name: improvement(each[0], each[-1]) for name, each in histories.items()}
    result = training_verdict([histories]) | {"improvements": list(filter(None, changes.values()))}
    scores = (evaluation_score(each[-1]) for each in current if not changes[each[-1]["set"]])
    return [*wording.verdict_lines(result), *map(wording.score_line, scores)]


@cache
def _template(name: str) -> Template:
    jinja = report_jinja(TEMPLATES)
    jinja.filters |= {
        "text": inline_text,
        "fenced": fenced,
        "thinned": _thinned,
        "by_environment": by_environment,
        "replies": replies,
        "text_of": text_of,
    }
    return jinja.get_template(name)


def _thinned(metrics: list[dict[str, Any]]) -> list[dict[str, Any]]:
    stride = math.ceil(len(metrics) / MAX_STEP_ROWS)
    return metrics[::-stride][::-1]


def inline_text(value: object) -> str:
    """Escapes text so that it cannot become markup, a link or a table's next cell."""
    one_line = printable(" ".join(str(value).split()))
    return re.sub(r"[\\`*_\[\]<>|#&~$]|:(?=//)", r"\\\g<0>", one_line)


def fenced(text: str) -> str:
    if len(text) > MAX_EXAMPLE_CHARACTERS:
        text = text[:MAX_EXAMPLE_CHARACTERS] + " [...]"
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", text))])
    return f"{fence}text\n{printable(text)}\n{fence}"


def _examples(folder: RunFolder, change: dict[str, Any] | None) -> list[tuple[Any, Any]]:
    """Takes the set's first tasks, whatever their results, so that nothing is cherry-picked."""
    if not change:
        return []
    before, after = (
        (r for r in folder.results.evaluation_rollouts(change["set"], step) if r["sample"] == 0)
        for step in (change["from_step"], change["to_step"])
    )
    pairs = (pair for pair in zip(before, after, strict=False) if all(r["turns"] for r in pair))
    return list(islice(((a, b) for a, b in pairs if a["task_id"] == b["task_id"]), EXAMPLES))
