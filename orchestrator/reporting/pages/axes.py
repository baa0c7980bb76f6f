"""A linear axis with round ticks."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

MOST_INTERVALS = 5


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    spacing: float
    is_percent: bool = False

    @classmethod
    def around(cls, values: Iterable[float], is_percent: bool = False) -> Self:
        """From a tick at or below the least value, to one at or above the greatest."""
        values = list(values)
        low, high = min(values, default=0), max(values, default=0)
        if math.isclose(low, high, rel_tol=1e-4, abs_tol=1e-30):
            low, high = (min(0, low), max(0, high)) if abs(high) > 1e-30 else (0, 1)
        spacing = _round_spacing(high - low)
        first, last = math.floor(low / spacing + 1e-9), math.ceil(high / spacing - 1e-9)
        return cls(first * spacing, last * spacing, spacing, is_percent)

    @classmethod
    def across(cls, values: Iterable[float]) -> Self:
        """Just wide enough for the values, with ticks at whole numbers if they all are."""
        values = list(values)
        low, high = min(values, default=0), max(values, default=0)
        low, high = (low - 1, high + 1) if low == high else (low, high)
        spacing = _round_spacing(high - low)
        return cls(low, high, max(1, spacing) if all(v == int(v) for v in values) else spacing)

    def place(self, value: float) -> float:
        """In percent of the axis."""
        return round(100 * (value - self.low) / (self.high - self.low), 2)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        """Each one's place and label."""
        first = math.ceil(self.low / self.spacing - 1e-9)
        last = math.floor(self.high / self.spacing + 1e-9)
        values = (count * self.spacing for count in range(first, last + 1))
        return [(self.place(value), self.label(value, digits=6)) for value in values]

    def label(self, value: float, digits: int = 3) -> str:
        if self.is_percent:
            return f"{100 * value:.{digits}g}%"
        if 1000 <= abs(value) < 1e6:
            return f"{value:,.0f}"
        return re.sub(r"e\+?(-?)0?", r"e\1", f"{value:.{digits}g}")


def _round_spacing(span: float) -> float:
    power = 10.0 ** math.floor(math.log10(span / MOST_INTERVALS))
    return next(k * power for k in (1, 2, 5, 10) if span / (k * power) <= MOST_INTERVALS + 1e-9)
