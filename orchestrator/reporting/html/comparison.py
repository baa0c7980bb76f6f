"""Builds the page of a sweep, or of runs that are compared."""

from collections.abc import Callable, Sequence
from operator import methodcaller
from typing import Any

from orchestrator.reporting import comparison_text as text
from orchestrator.reporting.comparison import ComparedRun, Setting
from orchestrator.reporting.html.charts import Estimate, IntervalPlot, LineChart, Point, Series
from orchestrator.reporting.jinja import render_page
from orchestrator.reporting.metrics import reward_key
from orchestrator.store.results import Line

MOST_SETTINGS, MOST_RUNS_DRAWN = 24, 48
CURVES: dict[str, Callable[[Line], float | None]] = {
    "Training reward": lambda line: line[reward_key(line)],
    "Length": lambda line: line.get("rollouts") and line["completion_tokens"] / line["rollouts"],
    "Entropy": lambda line: line.get("entropy"),
    "KL": lambda line: line.get("kl"),
    "Gradient norm": lambda line: line["grad_norm"],
    "Loss on rows": lambda line: None if line.get("rollouts") else line["loss"],
}


def render_sweep_page(summary: dict[str, Any], settings: Sequence[Setting]) -> str:
    return render_page("comparison.html.j2", **sweep_page_context(summary, settings))


def render_comparison_page(comparison: dict[str, Any], settings: Sequence[Setting]) -> str:
    return render_page("comparison.html.j2", **comparison_page_context(comparison, settings))


def sweep_page_context(summary: dict[str, Any], settings: Sequence[Setting]) -> dict[str, Any]:
    return _context(summary, summary["ranking"], text.sweep_lines(summary), settings)


def comparison_page_context(
    comparison: dict[str, Any], settings: Sequence[Setting]
) -> dict[str, Any]:
    return _context(comparison, comparison["settings"], text.comparison_lines(comparison), settings)


def _context(
    result: dict[str, Any], rows: list[text.Row], lines: list[str], settings: Sequence[Setting]
) -> dict[str, Any]:
    measure, top = text.objective_label(result["objective"]), rows[:MOST_SETTINGS]
    # So that green is better, also where less is.
    sign = 1 if result["objective"]["direction"] == "maximize" else -1
    differences = [
        Estimate(
            row["name"],
            sign * change["delta"],
            sorted(sign * e for e in change["ci95"] or ()),
            change["verdict"],
        )
        for row in top
        if (change := row["difference"]) and change["delta"] is not None
    ]
    alike = [row for row, each in zip(top, settings, strict=False) if not each.mismatch]
    with_controls = (each for row in alike for each in (row, row.get("control")) if each)
    drawn = [
        (n, each.name, run) for n, each in enumerate(settings[:MOST_SETTINGS]) for run in each.runs
    ]
    return dict(  # noqa: C408
        result=result,
        rows=rows,
        lines=lines,
        measure=measure,
        is_reversed=sign < 0,
        keys=text.varied_keys(rows),
        shown=text.format_setting,
        caveats=text.own_caveats,
        controls=[row for row in rows if row.get("control")],
        control_meaning=text.control_meaning,
        verdict_cell=text.verdict_cell,
        is_clear=bool(result.get("best")) and text.has_clear_winner(result),
        means=IntervalPlot(
            [Estimate(r["name"], r["mean"], r["ci95"]) for r in with_controls], False
        ),
        differences=IntervalPlot(differences),
        charts=_charts(measure, drawn[:MOST_RUNS_DRAWN]),
        runs_left_out=max(0, sum(len(s.runs) for s in settings) - len(drawn[:MOST_RUNS_DRAWN])),
    )


def _charts(measure: str, runs: list[tuple[int, str, ComparedRun]]) -> list[LineChart]:
    """Draws one line for each run, with one colour for each setting."""
    held_out, training = [], {title: list[Series]() for title in CURVES}
    for style, label, run in runs:
        points = [Point(step, scores.value) for step, scores in sorted(run.scores_by_step.items())]
        held_out.append(Series(label, points, style))
        metrics = run.folder.results.metrics()
        declared = (curve for stage in run.stages.values() for curve in stage.curves)
        own = {curve.title: methodcaller("get", curve.key) for curve in declared}
        for title, read in (CURVES | own).items():
            values = enumerate(map(read, metrics), start=1)
            points = [Point(step, value) for step, value in values if value is not None]
            training.setdefault(title, []).append(Series(label, points, style))
    charts = [LineChart(title, series, includes=[0]) for title, series in training.items()]
    return list(filter(None, [LineChart(f"Held-out {measure}", held_out), *charts]))
