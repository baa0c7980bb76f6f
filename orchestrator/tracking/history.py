"""Turns a run's metrics and evaluations into the points that a tracker logs."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from orchestrator.config.figures import validation_name
from orchestrator.reporting.evaluations import (
    Evaluation,
    complete_evaluations,
    evaluation_score,
    mean_of_models,
)
from orchestrator.reporting.figures import measurements, prompt_scores
from orchestrator.store.results import Line
from orchestrator.store.run_folder import RunFolder


@dataclass(frozen=True)
class TrackedPoint:
    series: str
    """`train`, `eval/SET`, or `eval/STAGE/validation` for the rows that a stage holds out."""
    step: int
    """The step, counted over all stages."""
    values: dict[str, float]
    """The values by their full names, such as `train/loss`."""
    rollouts: Callable[[], Iterator[Line]]
    """Reads the rollouts that the values come from."""


class Tracker(Protocol):
    """Whenever a tracker is opened, it is given the whole run, from the first point on."""

    def log(self, point: TrackedPoint) -> None: ...

    def close(self, succeeded: bool) -> None: ...


class RunHistory:
    def __init__(self, folder: RunFolder) -> None:
        self._metrics, self._evaluations = folder.results.tails()
        self._folder, self._steps = folder, 0

    def new_points(self) -> list[TrackedPoint]:
        """The points that were written since the last call, in order of step."""
        # Evaluations are read first, so that none can be ahead of the steps.
        complete = complete_evaluations(self._evaluations.new_lines(), self._folder)
        evaluations = list(map(self._evaluation, complete))
        lines = list(enumerate(self._metrics.new_lines(), start=self._steps + 1))
        steps = [self._training(step, line) for step, line in lines]
        self._steps += len(steps)
        figures = [point for step, line in lines for point in _held_out(step, line)]
        return sorted([*steps, *figures, *evaluations], key=lambda point: point.step)

    def was_rewound(self) -> bool:
        """Whether a resume has dropped results, which it will produce again."""
        return self._metrics.was_replaced() or self._evaluations.was_replaced()

    def close(self) -> None:
        self._metrics.close()
        self._evaluations.close()

    def _training(self, step: int, line: Line) -> TrackedPoint:
        rollouts = partial(self._folder.results.training_rollouts, line["stage"], line["step"])
        return _point("train", step, line | {"stage_step": line["step"]}, rollouts)

    def _evaluation(self, evaluation: Evaluation) -> TrackedPoint:
        name, step, scored = evaluation["set"], evaluation["step"], evaluation_score(evaluation)
        low, high = scored["ci95"] or (None, None)
        rollouts = partial(self._folder.results.evaluation_rollouts, name, step)
        return _point(f"eval/{name}", step, scored | {"ci95_low": low, "ci95_high": high}, rollouts)


def _held_out(step: int, line: Line) -> Iterator[TrackedPoint]:
    series = f"eval/{validation_name(line['stage'])}"
    for own_step, measured in measurements(line):
        values: dict[str, Any] = {}
        for key in measured["figures"]:
            if scores := prompt_scores(measured, key):
                mean, ci95 = mean_of_models([scores])
                low, high = ci95 or (None, None)
                values |= {key: mean, f"{key}_ci95_low": low, f"{key}_ci95_high": high}
        yield _point(series, step - line["step"] + own_step, values, lambda: iter(()))


def _point(
    series: str, step: int, values: dict[str, Any], rollouts: Callable[[], Iterator[Line]]
) -> TrackedPoint:
    return TrackedPoint(series, step, dict(_numbers(series, values | {"step": None})), rollouts)


def _numbers(name: str, value: Any) -> Iterator[tuple[str, float]]:
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _numbers(f"{name}/{key}", inner)
    elif isinstance(value, int | float):
        yield name, value
