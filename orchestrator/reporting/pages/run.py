"""`report.html` of one run."""

from collections.abc import Iterator
from typing import Any

from orchestrator.redaction import redact_settings
from orchestrator.reporting import wording
from orchestrator.reporting.pages import curves, samples
from orchestrator.reporting.pages.charts import Estimate, IntervalPlot
from orchestrator.reporting.pages.rendering import render_page
from orchestrator.reporting.pages.timing import time_spent
from orchestrator.reporting.stages import stage_histories
from orchestrator.store.run_folder import RunFolder

MOST_SCORE_ROWS = 100


def render_run_page(folder: RunFolder, summary: dict[str, Any]) -> str:
    run, results, histories = folder.run(), folder.results, stage_histories(folder)
    trained = [stage for stage in histories.values() if stage.metrics]
    metrics = [line for stage in trained for line in stage.metrics]
    scores, change = summary["evaluations"], summary["improvement"]
    resumes = [f"Changed at a resume: {line}" for line in summary["changes"]]
    return render_page(
        "run.html.j2",
        summary=summary,
        run=run,
        status=wording.status_line(summary),
        headline=wording.headline(summary) if summary["verdict"] else None,
        change=_leading_change(summary),
        gains=_gains(summary),
        exceptions=wording.exception_lines(summary) if summary["verdict"] else [],
        remarks=wording.detail_lines(summary, with_gains=False) + resumes,
        gates=[(gate["passed"], wording.gate_line(gate)) for gate in summary["gates"]],
        evaluation_chart=curves.evaluation_chart(scores, trained),
        scores=samples.evenly_spaced(scores, MOST_SCORE_ROWS),
        stages=[(stage, curves.stage_charts(stage)) for stage in trained],
        time_spent=time_spent(run, histories),
        pairs=samples.answer_pairs(folder, change) if change else [],
        samples={
            "training": samples.training_sample(results, metrics),
            "held-out": samples.evaluation_sample(results),
        },
        config=redact_settings(folder.saved_config(), folder.settings()),
    )


def _leading_change(summary: dict[str, Any]) -> dict[str, Any] | None:
    """That of the first set, unless it is another set that makes the run better."""
    name = summary["verdict"] == "better" and summary["verdict_details"]["better"][0]["set"]
    named = (change for change in summary["improvements"] if change["set"] == name)
    change: dict[str, Any] | None = next(named, summary["improvement"])
    return change


def _gains(summary: dict[str, Any]) -> IntervalPlot:
    stages = [stage for stage in summary["stages"] if stage["steps"]]
    estimates = list(_estimates(summary, ""))
    for stage in stages if len(stages) > 1 else ():
        estimates += _estimates(stage, f", in {stage['name']}")
    return IntervalPlot(estimates)


def _estimates(result: dict[str, Any], suffix: str) -> Iterator[Estimate]:
    """Each set's change and each grader that got worse, coloured as the verdict saw them."""
    details = result["verdict_details"] or {"better": [], "worse": []}
    named = [(key, each) for key in ("better", "worse") for each in details[key]]
    verdicts = {each["set"]: key for key, each in named if not each["grader"]}
    for each in result["improvements"]:
        verdict = verdicts.get(each["set"], "unclear")
        yield Estimate(each["set"] + suffix, each["delta"], each["ci95"], verdict)
    for each in (each for each in details["worse"] if each["grader"]):
        label = f"{each['set']}: {each['grader']}{suffix}"
        yield Estimate(label, each["delta"], each["ci95"], "worse")
