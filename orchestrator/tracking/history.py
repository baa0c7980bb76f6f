"""A run's metrics and evaluations as points on one axis."""

from collections.abc import Iterator
from typing import Any

from orchestrator.reporting.readings import Evaluation
from orchestrator.reporting.scores import completed, score
from orchestrator.store.run_folder import RunFolder
from orchestrator.tracking.protocol import Point


class History:
    def __init__(self, folder: RunFolder) -> None:
        self._metrics, self._evaluations = folder.results.tails()
        self._folder, self._steps = folder, 0

    def new_points(self) -> list[Point]:
        """In order of time."""
        # Evaluations are read first, so that none can be ahead of the steps.
        evaluations = list(map(_evaluation, completed(self._evaluations.new_lines(), self._folder)))
        lines = enumerate(self._metrics.new_lines(), start=self._steps + 1)
        steps = [_training(step, line) for step, line in lines]
        self._steps += len(steps)
        return sorted([*steps, *evaluations], key=lambda point: point.step)

    def was_rewound(self) -> bool:
        """Whether a resume has dropped something, to make it again."""
        return self._metrics.was_replaced() or self._evaluations.was_replaced()

    def close(self) -> None:
        self._metrics.close()
        self._evaluations.close()


def _training(step: int, line: dict[str, Any]) -> Point:
    return _point("train", step, line | {"stage_step": line["step"]})


def _evaluation(evaluation: Evaluation) -> Point:
    scored = score(evaluation)
    low, high = scored["ci95"] or (None, None)
    values = scored | {"ci95_low": low, "ci95_high": high}
    return _point(f"eval/{evaluation['set']}", evaluation["step"], values)


def _point(series: str, step: int, values: dict[str, Any]) -> Point:
    return Point(series, step, dict(_numbers(series, values | {"step": None})))


def _numbers(name: str, value: Any) -> Iterator[tuple[str, float]]:
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _numbers(f"{name}/{key}", inner)
    elif isinstance(value, int | float):
        yield name, value
