"""The charts of one run."""

from collections.abc import Iterable, Sequence
from typing import Any

from orchestrator.reporting.metrics import by_environment
from orchestrator.reporting.pages.charts import LineChart, Point, Series
from orchestrator.reporting.stages import StageHistory
from orchestrator.store.results import Line


def metric_points(metrics: Iterable[Line], key: str) -> list[Point]:
    return [Point(line["step"], line[key]) for line in metrics if line.get(key) is not None]


def score_points(scores: Iterable[dict[str, Any]], set_name: str) -> list[Point]:
    """From the `evaluations` of a summary."""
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
    charts = _supervised(stage) if stage.kind == "sft" else _reinforced(stage.metrics)
    return [chart for chart in charts if chart]


def _supervised(stage: StageHistory) -> list[LineChart]:
    losses = [
        Series("training", metric_points(stage.metrics, "loss")),
        Series("validation", [Point(*each) for each in stage.validation_losses.items()]),
    ]
    return [
        LineChart("Loss", losses, "The mean over the assistant's tokens.", includes=[0]),
        _plain(stage.metrics, "grad_norm", "Gradient norm", "Before clipping."),
        _plain(stage.metrics, "learning_rate", "Learning rate"),
    ]


def _reinforced(metrics: list[Line]) -> list[LineChart]:
    lengths = [Point(m["step"], m["completion_tokens"] / m["rollouts"]) for m in metrics]
    shares = {
        "groups without signal": "no_signal_rate",
        "truncated": "truncated_rate",
        "errors": "error_rate",
        "failed replies": "failure_rate",
        "failed tool calls": "tool_error_rate",
        "clipped tokens": "clip_fraction",
    }
    rates = [Series(label, metric_points(metrics, key)) for label, key in shares.items()]
    return [
        _plain(metrics, "reward_mean", "Training reward", "Mean per rollout."),
        LineChart("Reward by environment", _by_environment(metrics), includes=[0]),
        LineChart("Reward components", _components(metrics), "Before weighting.", includes=[0]),
        LineChart("Turns", _turns(metrics), "Per rollout.", includes=[0]),
        LineChart("Length", [Series("Length", lengths)], "Tokens per rollout.", includes=[0]),
        _plain(metrics, "entropy", "Entropy", "Of the sampled tokens, in nats."),
        _plain(metrics, "kl", "KL", "Per token, to the stage's first weights."),
        _plain(metrics, "grad_norm", "Gradient norm", "Before clipping."),
        _plain(metrics, "logprob_gap_max", "Logprob gap", "The largest, sampler against trainer."),
        LineChart("Rates", rates, "Shares of each step.", includes=[0, 1], is_percent=True),
        _plain(metrics, "loss", "Loss", "Near 0 is normal on policy."),
        _plain(metrics, "learning_rate", "Learning rate"),
    ]


def _plain(metrics: list[Line], key: str, title: str, note: str = "") -> LineChart:
    return LineChart(title, [Series(title, metric_points(metrics, key))], note, includes=[0])


def _components(metrics: list[Line]) -> list[Series]:
    points: dict[str, list[Point]] = {}
    for line in metrics:
        for name, value in line["components"].items():
            points.setdefault(name, []).append(Point(line["step"], value))
    return [Series(name, each) for name, each in points.items()]


def _by_environment(metrics: list[Line]) -> list[Series]:
    series = by_environment(metrics).items()
    return [Series(name, metric_points(lines, "reward_mean")) for name, lines in series]


def _turns(metrics: list[Line]) -> list[Series]:
    counts = {"replies": "turns_mean", "tool calls": "tool_calls_mean"}
    if not any(line.get("turns_mean", 0) > 1 or line.get("tool_calls_mean") for line in metrics):
        return []
    return [Series(label, metric_points(metrics, key)) for label, key in counts.items()]
