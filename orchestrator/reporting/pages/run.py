"""`report.html` of one run."""

from collections.abc import Sequence
from typing import Any

from orchestrator.reporting import wording
from orchestrator.reporting.pages import curves, samples
from orchestrator.reporting.pages.charts import Estimate, IntervalPlot
from orchestrator.reporting.pages.rendering import render_page
from orchestrator.reporting.pages.timing import time_spent
from orchestrator.reporting.stages import StageHistory, stage_histories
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
        gains=_gains(summary, trained),
        remarks=wording.detail_lines(summary, with_gains=False) + resumes,
        gates=[(gate["passed"], wording.gate_line(gate)) for gate in summary["gates"]],
        evaluation_chart=curves.evaluation_chart(scores, trained),
        scores=samples.evenly_spaced(scores, MOST_SCORE_ROWS),
        stages=[(stage, curves.stage_charts(stage)) for stage in trained],
        time_spent=time_spent(run, histories),
        pairs=samples.answer_pairs(results, change) if change else [],
        samples={
            "training": samples.training_sample(results, metrics),
            "held-out": samples.evaluation_sample(results),
        },
        config=folder.saved_config(),
    )


def _gains(summary: dict[str, Any], trained: Sequence[StageHistory]) -> IntervalPlot:
    changes = [(change["set"], change) for change in summary["improvements"]]
    for stage in trained if len(trained) > 1 else ():
        changes += [(f"{change['set']}, in {stage.name}", change) for change in stage.improvements]
    return IntervalPlot([Estimate(label, each["delta"], each["ci95"]) for label, each in changes])
