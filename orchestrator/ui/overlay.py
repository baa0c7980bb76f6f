"""Draws the report's curves for several runs on shared axes, and lists how their configs differ."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from orchestrator.config.sweep import Objective
from orchestrator.reporting.comparison import ComparedRun
from orchestrator.reporting.comparison_text import format_setting
from orchestrator.reporting.history import stage_histories
from orchestrator.reporting.html.charts import LineChart, Point, Series
from orchestrator.reporting.html.run_report import evaluation_chart, stage_charts
from orchestrator.store.run_folder import RunFolder

MOST_BANDS = 3
"""More intervals than this would hide each other."""
TRAINING_REWARD = "Training reward"


class RunCurves(NamedTuple):
    charts: list[LineChart]
    """Each has one series, whose steps count over all stages."""
    settings: dict[str, Any]


def run_curves(folder: RunFolder, summary: dict[str, Any]) -> RunCurves:
    charts = list(_split(evaluation_chart(summary["evaluations"], []), 0))
    for stage in (each for each in stage_histories(folder).values() if each.metrics):
        own = [each for chart in stage_charts(stage) for each in _split(chart, stage.first_step)]
        # The score of a run's only grader is its reward once more.
        first = own[0].series[0].points if own else ()
        charts += own[:1] + [each for each in own[1:] if each.series[0].points != first]
    return RunCurves(charts, ComparedRun("", folder, Objective()).settings)


def overlaid(runs: Sequence[tuple[str, int, RunCurves]]) -> list[LineChart]:
    """Takes each run's label, style and curves. A curve that is 0 in every run is left out."""
    first: dict[str, LineChart] = {}
    series = defaultdict(list)
    for label, style, curves in runs:
        for chart in curves.charts:
            points = chart.series[0].points
            if len(runs) > MOST_BANDS and points[0].band:
                points = [Point(point.x, point.y) for point in points]
            first.setdefault(chart.title, chart if len(runs) <= MOST_BANDS else _unbanded(chart))
            series[chart.title].append(Series(label, points, style))
    charts = [
        replace(chart, series=series[title], has_legend=False)
        for title, chart in first.items()
        if _rank(chart) < 2 or any(point.y for each in series[title] for point in each.points)
    ]
    return sorted(charts, key=_rank)


def differences(runs: Sequence[RunCurves]) -> dict[str, list[str]]:
    """Each run's value of every key on which they differ."""
    keys = dict.fromkeys(key for run in runs for key in run.settings)
    values = {key: [format_setting(run.settings.get(key)) for run in runs] for key in keys}
    return {key: own for key, own in values.items() if len(set(own)) > 1}


def _split(chart: LineChart, first_step: int) -> Iterator[LineChart]:
    for number, series in enumerate(chart.series):
        points = series.points
        if first_step or not math.isfinite(sum(point.y for point in points)):
            points = [p._replace(x=p.x + first_step) for p in points if math.isfinite(p.y)]
        # The first training reward is the one that can be compared between runs.
        is_main = series.label == chart.title or (chart.title == TRAINING_REWARD and not number)
        title = chart.title if is_main else f"{chart.title}: {series.label}"
        note = "" if chart.title == TRAINING_REWARD else chart.note
        if points:
            yield replace(chart, title=title, note=note, series=[Series(title, points)])


def _unbanded(chart: LineChart) -> LineChart:
    return replace(chart, note="") if chart.series[0].points[0].band else chart


def _rank(chart: LineChart) -> int:
    return 0 if chart.title.startswith("Held-out") else 1 if chart.title == TRAINING_REWARD else 2
