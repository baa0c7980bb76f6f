from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class Point:
    series: str
    """`train`, or `eval/SET`."""
    step: int
    """The steps of all stages so far."""
    values: dict[str, float]
    """By their full names, such as `train/loss`."""


class Tracker(Protocol):
    """Each time that one is opened it is given the whole run, from the first point on."""

    def log(self, point: Point) -> None: ...

    def close(self, succeeded: bool) -> None: ...
