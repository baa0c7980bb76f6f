"""Builds one run's `report.html`: its curves and where its time went."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from orchestrator.config.figures import Curve
from orchestrator.redaction import redact_settings
from orchestrator.reporting import text
from orchestrator.reporting.evaluations import mean_of_models
from orchestrator.reporting.history import StageHistory, stage_histories
from orchestrator.reporting.html import samples
from orchestrator.reporting.html.charts import Estimate, IntervalPlot, LineChart, Point, Series
from orchestrator.reporting.html.pictures import EmbeddedPictures, Pictures
from orchestrator.reporting.jinja import render_page
from orchestrator.reporting.metrics import ABSOLUTE_REWARD, by_environment, by_seat
from orchestrator.store.results import Line
from orchestrator.store.run_folder import RunFolder


def metric_points(metrics: Iterable[Line], key: str) -> list[Point]:
    return [Point(line["step"], line[key]) for line in metrics if line.get(key) is not None]


def score_points(scores: Iterable[dict[str, Any]], set_name: str) -> list[Point]:
    """Takes one set's points from the `evaluations` of a summary."""
    own = (each for each in scores if each["set"] == set_name and each["mean_reward"] is not None)
    points = (Point(each["step"], each["mean_reward"], each["ci95"]) for each in own)
    return sorted(points, key=lambda point: point.x)


def evaluation_chart(scores: Sequence[dict[str, Any]], stages: Sequence[StageHistory]) -> LineChart:
    sets = dict.fromkeys(each["set"] for each in scores)
    return LineChart(
        "Held-out reward",
        [Series(name, score_points(scores, name)) for name in sets],
        note="The band is each score's 95% interval.",
        marks={stage.name: stage.first_step for stage in stages} if len(stages) > 1 else {},
    )


def stage_charts(stage: StageHistory) -> list[LineChart]:
    charts = _rl_charts(stage.metrics) if stage.has_rollouts else _supervised_charts(stage)
    own = [_own_chart(stage, curve) for curve in stage.curves]
    return [chart for chart in (charts[0], *own, *charts[1:]) if chart]


def _own_chart(stage: StageHistory, curve: Curve) -> LineChart:
    """Draws a curve that the stage declares, with the held-out figure of the same name."""
    measured = stage.held_out.curve(curve.key).items()
    series = [
        Series("training", metric_points(stage.metrics, curve.key)),
        Series("held out", [Point(step, *mean_of_models([each])) for step, each in measured]),
    ]
    drawn, ends = [each for each in series if each.points], [0, 1] if curve.is_share else [0]
    return LineChart(curve.title, drawn, curve.note, includes=ends, is_percent=curve.is_share)


def _supervised_charts(stage: StageHistory) -> list[LineChart]:
    losses = [
        Series("training", metric_points(stage.metrics, "loss")),
        Series("validation", [Point(*each) for each in stage.validation_losses.items()]),
    ]
    return [
        LineChart("Loss", losses, includes=[0]),
        _metric_chart(stage.metrics, "grad_norm", "Gradient norm", "Before clipping."),
        _metric_chart(stage.metrics, "learning_rate", "Learning rate"),
    ]


def _rl_charts(metrics: list[Line]) -> list[LineChart]:
    lengths = [Point(m["step"], m["completion_tokens"] / m["rollouts"]) for m in metrics]
    shares = {
        "groups without signal": "no_signal_rate",
        "repeated tasks": "repeat_rate",
        "truncated": "truncated_rate",
        "errors": "error_rate",
        "failed replies": "failure_rate",
        "failed tool calls": "tool_error_rate",
        "clipped tokens": "clip_fraction",
        "masked tokens": "importance_masked_fraction",
    }
    rates = [Series(label, metric_points(metrics, key)) for label, key in shares.items()]
    return [
        _reward_chart(metrics),
        LineChart("Reward by environment", _rewards(by_environment(metrics)), includes=[0]),
        LineChart("Reward by seat", _rewards(by_seat(metrics)), SELF_PLAY_NOTE, includes=[0]),
        LineChart("Reward components", _components(metrics), "Before weighting.", includes=[0]),
        LineChart("Turns", _turns(metrics), "Per rollout.", includes=[0]),
        LineChart("Length", [Series("Length", lengths)], "Tokens per rollout.", includes=[0]),
        _metric_chart(metrics, "entropy", "Entropy", "Of the sampled tokens, in nats."),
        _metric_chart(metrics, "kl", "KL", "Per token, to the stage's first weights."),
        _metric_chart(metrics, "grad_norm", "Gradient norm", "Before clipping."),
        _metric_chart(
            metrics, "logprob_gap_max", "Logprob gap", "The largest, sampler against trainer."
        ),
        LineChart("Rates", rates, "Shares of each step.", includes=[0, 1], is_percent=True),
        _metric_chart(metrics, "loss", "Loss", "Near 0 is normal on policy."),
        _metric_chart(metrics, "learning_rate", "Learning rate"),
    ]


SELF_PLAY_NOTE = "Where seats compete, only the evaluation shows whether the model plays better."


def _reward_chart(metrics: list[Line]) -> LineChart:
    if absolute := metric_points(metrics, ABSOLUTE_REWARD):
        whole = metric_points(metrics, "reward_mean")
        series = [Series("without relative scores", absolute), Series("as trained on", whole)]
        note = "Relative scores only compare a group's rollouts, so their mean shows no progress."
        return LineChart("Training reward", series, note, includes=[0])
    if not (unbiased := metric_points(metrics, "unbiased_reward_mean")):
        return _metric_chart(metrics, "reward_mean", "Training reward", "Mean per rollout.")
    series = [
        Series("without repeats", unbiased),
        Series("as sampled", metric_points(metrics, "reward_mean")),
    ]
    note = "The curriculum's repeats bias the sampled reward, and the charts that follow."
    return LineChart("Training reward", series, note, includes=[0])


def _metric_chart(metrics: list[Line], key: str, title: str, note: str = "") -> LineChart:
    return LineChart(title, [Series(title, metric_points(metrics, key))], note, includes=[0])


def _components(metrics: list[Line]) -> list[Series]:
    points: dict[str, list[Point]] = {}
    for line in metrics:
        for name, value in line["components"].items():
            points.setdefault(name, []).append(Point(line["step"], value))
    return [Series(name, each) for name, each in points.items()]


def _rewards(series: dict[str, list[Line]]) -> list[Series]:
    return [Series(name, metric_points(lines, "reward_mean")) for name, lines in series.items()]


def _turns(metrics: list[Line]) -> list[Series]:
    counts = {"replies": "turns_mean", "tool calls": "tool_calls_mean"}
    if not any(line.get("turns_mean", 0) > 1 or line.get("tool_calls_mean") for line in metrics):
        return []
    return [Series(label, metric_points(metrics, key)) for label, key in counts.items()]


TRAINING_PHASES = {
    "scoring without gradients": "scoring",
    "forward": "forward",
    "backward": "backward",
    "optimiser": "optimizer",
    "publishing": "publishing",
}


def time_spent(run: dict[str, Any], stages: dict[str, StageHistory]) -> dict[str, float]:
    """Returns the seconds spent on each activity, in the order of the jobs.

    Time outside training steps is known only for a finished job's last attempt.
    """
    jobs = {name: job["job_seconds"] for name, job in run["finished_jobs"].items()}
    spent: dict[str, float] = {}
    for name in dict.fromkeys([*jobs, *stages]):
        if name in stages and stages[name].metrics:
            parts = _step_seconds(stages[name])
            parts["loading, saving, evaluating"] = jobs.get(name, 0) - sum(parts.values())
            spent |= {f"{name}: {part}": seconds for part, seconds in parts.items()}
        else:
            spent[name] = jobs.get(name, 0)
    return {activity: seconds for activity, seconds in spent.items() if seconds > 0}


def _step_seconds(stage: StageHistory) -> dict[str, float]:
    def total(phase: str) -> float:
        return sum(line.get(f"{phase}_seconds", 0.0) for line in stage.metrics)

    training = total("training" if stage.has_rollouts else "step")
    if not all("forward_seconds" in line for line in stage.metrics):  # an older rlrun's steps
        return {"sampling and grading": total("sampling"), "training": training}
    parts = {label: total(phase) for label, phase in TRAINING_PHASES.items()}
    # Sampling that runs ahead generates during training too, which costs no time.
    generating = min(total("generating"), total("sampling"))
    return {
        "generating": generating,
        "environments and graders": total("sampling") - generating,
        **parts,
        "rest of training": training - sum(parts.values()),
    }


MOST_SCORE_ROWS = 100


def render_run_page(folder: RunFolder, summary: dict[str, Any]) -> str:
    pictures, results = EmbeddedPictures(), folder.results
    context = run_page_context(folder, summary, pictures)
    metrics = [line for stage, _ in context["stages"] for line in stage.metrics]
    sampled = {
        "training": samples.training_sample(results, metrics, pictures),
        "held-out": samples.evaluation_sample(results, pictures),
    }
    return render_page("run.html.j2", samples=sampled, **context)


def run_page_context(
    folder: RunFolder, summary: dict[str, Any], pictures: Pictures
) -> dict[str, Any]:
    """The values of `run.html.j2` that the report and `rlrun ui` share."""
    run, histories = folder.run(), stage_histories(folder)
    trained = [stage for stage in histories.values() if stage.metrics]
    scores, change = summary["evaluations"], summary["improvement"]
    is_of_set = change and not change.get("metric")
    resumes = [f"Changed at a resume: {line}" for line in summary["changes"]]
    return dict(  # noqa: C408
        summary=summary,
        run=run,
        status=text.status_line(summary),
        headline=text.headline(summary) if summary["verdict"] else None,
        control=text.control_lines(summary),
        change=_leading_change(summary),
        gains=_gains(summary),
        exceptions=_exceptions(summary),
        commands=text.recovery_commands(summary["collapse"]),
        gain_caveat=text.gain_caveat(summary),
        source_words=text.SOURCE_WORDS,
        pictures=pictures,
        lost=samples.lost_answers(folder, summary, pictures),
        remarks=text.detail_lines(summary, with_gains=False) + resumes,
        gates=[(gate["passed"], text.gate_line(gate)) for gate in summary["gates"]],
        evaluation_chart=evaluation_chart(scores, trained),
        scores=samples.evenly_spaced(scores, MOST_SCORE_ROWS),
        stages=[(stage, stage_charts(stage)) for stage in trained],
        time_spent=time_spent(run, histories),
        pairs=samples.answer_pairs(folder, change, pictures) if is_of_set else [],
        config=redact_settings(folder.saved_config(), folder.settings()),
    )


def _exceptions(summary: dict[str, Any]) -> list[str]:
    lines = text.exception_lines(summary) if summary["verdict"] else []
    return lines + text.grader_lines(summary) + text.more_room_advice(summary)


def _leading_change(summary: dict[str, Any]) -> dict[str, Any] | None:
    """Picks the change for the headline: the first set's, or that of the set that improved."""
    name = summary["verdict"] == "better" and summary["verdict_details"]["better"][0]["set"]
    named = (change for change in summary["improvements"] if change["set"] == name)
    change: dict[str, Any] | None = next(named, summary["improvement"])
    return change


def _gains(summary: dict[str, Any]) -> IntervalPlot:
    stages = [stage for stage in summary["stages"] if stage["steps"]]
    estimates = list(_estimates(summary, ""))
    if (details := summary["gain_details"]) and (more := details["more_room"]):
        low, high = more["ci95"] or (0, 0)
        verdict = "better" if low > 0 else "worse" if high < 0 else "unclear"
        label = f"{details['set']}, against step {more['step']} with more room"
        estimates.append(Estimate(label, more["delta"], more["ci95"], verdict))
    for each in text.collapses(summary):
        label = f"{each['set']}, from its best"
        estimates.append(Estimate(label, each["delta"], each["ci95"], "worse"))
    for stage in stages if len(stages) > 1 else ():
        own = _estimates(stage, f", in {stage['name']}")
        estimates += [each for each in own if each not in estimates]
    return IntervalPlot(estimates)


def _estimates(result: dict[str, Any], suffix: str) -> Iterator[Estimate]:
    """Yields each set's change, and what else got worse, coloured by the verdict."""
    details = result["verdict_details"] or {"better": [], "worse": []}
    named = [(key, each) for key in ("better", "worse") for each in details[key]]
    whole = [(key, each) for key, each in named if not (each["grader"] or each.get("slice"))]
    verdicts = {(each["set"], each["metric"]): key for key, each in whole}
    for each in result["improvements"]:
        verdict = verdicts.get((each["set"], metric := each.get("metric")), "unclear")
        label = f"{each['set']}: {text.metric_words(metric)}" if metric else each["set"] + suffix
        yield Estimate(label, each["delta"], each["ci95"], verdict)
    for each in (each for each in details["worse"] if each["grader"]):
        label = f"{each['set']}: {each['grader']}{suffix}"
        yield Estimate(label, each["delta"], each["ci95"], "worse")
    for each in [each for each in details["worse"] if each.get("slice")][: text.MAX_SLICE_LINES]:
        label = f"{each['set']}: {each['slice']['column']} = {each['slice']['value']}{suffix}"
        yield Estimate(label, each["delta"], each["ci95"], "worse")
