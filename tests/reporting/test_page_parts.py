import pytest

from orchestrator.reporting.history import StageHistory, stage_histories
from orchestrator.reporting.html import samples
from orchestrator.reporting.html.charts import MOST_POINTS, Axis, LineChart, Point, Series
from orchestrator.reporting.html.pictures import EmbeddedPictures
from orchestrator.reporting.html.run_report import stage_charts, time_spent
from tests.project import rlrun
from tests.reporting.synthetic import SyntheticRun, step_line


@pytest.mark.parametrize(
    ("values", "labels"),
    [
        ([0.06, 0.59], ["0", "0.2", "0.4", "0.6"]),
        ([-3e-8, 1e-8], ["-3e-8", "-2e-8", "-1e-8", "0", "1e-8"]),
        ([0, 2900], ["0", "1,000", "2,000", "3,000"]),
        ([3, 3], ["0", "1", "2", "3"]),
        ([0, 0], ["0", "0.2", "0.4", "0.6", "0.8", "1"]),
    ],
)
def test_an_axis_has_round_ticks_around_its_values(values, labels):
    axis = Axis.around(values)
    assert [label for _, label in axis.ticks] == labels
    assert all(0 <= axis.place(value) <= 100 for value in values)


def test_steps_get_whole_ticks():
    assert Axis.across([1, 2, 3]).ticks == [(0, "1"), (50, "2"), (100, "3")]


def test_a_chart_places_lines_and_bands():
    chart = LineChart("t", [Series("none", []), Series("a", [Point(0, 1, (0, 2)), Point(8, 3, (2, 4))])])  # fmt: skip
    (trace,) = chart.traces
    assert (trace.line, trace.band) == ("0,75 100,25", "0,100 100,50 100,0 0,50")
    assert trace.readings[1] == (100, "8", "3 (2 to 4)")
    assert not LineChart("t", [Series("none", [])])


def test_thinning_keeps_a_spike_in_sight():
    chart = LineChart("t", [Series("a", [Point(x, 100 * (x == 777)) for x in range(10_000)])])
    assert (len(chart.traces[0].readings), chart.stride, chart.y.high) == (MOST_POINTS, 40, 100)


def test_dozens_of_series_look_different():
    chart = LineChart("t", [Series(str(n), [Point(0, n)]) for n in range(24)])
    assert len({trace.classes for trace in chart.traces}) == 24


def test_the_masked_share_is_charted_if_the_run_has_one():
    def rates(**metrics):
        stage = StageHistory("rl", "rl", {}, 0, [step_line(1, **metrics)], [])
        chart = next(each for each in stage_charts(stage) if each.title == "Rates")
        return {trace.label: trace.readings[0][2] for trace in chart.traces}

    assert rates(importance_masked_fraction=0.25)["masked tokens"] == "25%"
    assert "masked tokens" not in rates()


def test_time_is_split_by_activity_and_adds_up(tmp_path):
    folder = SyntheticRun(tmp_path / "run").train(5).end().folder
    for name, seconds in (("preflight", 2), ("rl", 27), ("evaluate-after", 6)):
        folder.finish_job(name, finished_at=folder.run()["started_at"], job_seconds=seconds)
    assert list(time_spent(folder.run(), stage_histories(folder)).items()) == [
        ("preflight", 2), ("rl: sampling and grading", 15), ("rl: training", 5),
        ("rl: loading, saving, evaluating", 7), ("evaluate-after", 6),
    ]  # fmt: skip


def test_a_sample_spans_the_run_and_says_that_it_is_one(tmp_path, monkeypatch):
    run = SyntheticRun(tmp_path / "run").train(21).end()
    rlrun("report", run.path)
    assert "All 84 training rollouts" in run.folder.page.read_text()
    monkeypatch.setattr(samples, "TRAINING", samples.PageBudget(rollouts=10, size=10**6, steps=5))
    sample = samples.training_sample(
        run.folder.results, run.folder.results.metrics(), EmbeddedPictures()
    )
    assert [each["step"] for each in sample.rollouts] == [1, 1, 6, 6, 11, 11, 16, 16, 21, 21]
    rlrun("report", run.path)
    assert "A sample:</b> 10 of 84 training rollouts" in run.folder.page.read_text()


def test_long_replies_that_escape_badly_keep_the_page_under_10_mb(tmp_path):
    run, text = SyntheticRun(tmp_path / "run"), '"' * 4000 + "the end"
    run.evaluate(1, tasks=300, text=text).train(45, text=text, rollouts=30)
    rlrun("report", run.evaluate(2, tasks=300, text=text).end().path)
    assert run.folder.page.stat().st_size < 10**7
    assert "1,007 characters left out" in run.folder.page.read_text()
    assert "the end</pre>" in run.folder.page.read_text()
