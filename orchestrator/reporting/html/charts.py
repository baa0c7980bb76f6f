"""Lays out line charts and interval plots, in percent, for the macros of `charts.html.j2`."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean
from typing import NamedTuple, Self

MOST_INTERVALS = 5


@dataclass(frozen=True)
class Axis:
    """A linear axis with ticks at round numbers."""

    low: float
    high: float
    spacing: float
    is_percent: bool = False

    @classmethod
    def around(cls, values: Iterable[float], is_percent: bool = False) -> Self:
        """Makes an axis that starts and ends at a tick, and contains the values."""
        values = list(values)
        low, high = min(values, default=0), max(values, default=0)
        if math.isclose(low, high, rel_tol=1e-4, abs_tol=1e-30):
            low, high = (min(0, low), max(0, high)) if abs(high) > 1e-30 else (0, 1)
        spacing = _round_spacing(high - low)
        first, last = math.floor(low / spacing + 1e-9), math.ceil(high / spacing - 1e-9)
        return cls(first * spacing, last * spacing, spacing, is_percent)

    @classmethod
    def across(cls, values: Iterable[float]) -> Self:
        """Makes an axis just wide enough for the values, with whole ticks for whole values."""
        values = list(values)
        low, high = min(values, default=0), max(values, default=0)
        low, high = (low - bool(low), high + 1) if low == high else (low, high)
        spacing = _round_spacing(high - low)
        return cls(low, high, max(1, spacing) if all(v == int(v) for v in values) else spacing)

    def place(self, value: float) -> float:
        """Returns a value's position in percent of the axis."""
        return round(100 * (value - self.low) / (self.high - self.low), 2)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        """Returns each tick's position and label."""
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


MOST_POINTS = 250
MOST_DOTS = 12
COLOURS, DASHES = 8, 3


class Point(NamedTuple):
    x: float
    y: float
    band: Sequence[float] | None = None
    """The low and high end of the shaded band at this point."""


@dataclass(frozen=True)
class Series:
    label: str
    points: Sequence[Point]
    """The points, in order of x."""
    style: int | None = None
    """Series with the same number look alike in every chart. The default is the series' position.
    """


@dataclass(frozen=True)
class Trace:
    """A series as it is drawn, with y measured from the top."""

    label: str
    classes: str
    line: str
    band: str
    dots: list[Point]
    readings: list[tuple[float, str, str]]
    """The hover text: each point's position along x, and its x and y as text."""


@dataclass(frozen=True)
class LineChart:
    """A line chart, which is falsy if it has no points.

    A long series is drawn as the means of neighbouring points.
    """

    title: str
    series: Sequence[Series]
    note: str = ""
    x_label: str = "step"
    marks: Mapping[str, float] = field(default_factory=dict)
    """The x of each labelled vertical line."""
    includes: Sequence[float] = ()
    """Values that the y axis must reach, such as 0."""
    is_percent: bool = False
    has_legend: bool = True

    def __bool__(self) -> bool:
        return any(series.points for series in self.series)

    @cached_property
    def stride(self) -> int:
        """Returns the largest number of points that one drawn point stands for."""
        return max(_stride(series.points) for series in self.series)

    @cached_property
    def x(self) -> Axis:
        return Axis.across(point.x for series in self.series for point in series.points)

    @cached_property
    def y(self) -> Axis:
        values = (y for points in self._thinned for p in points for y in (p.y, *(p.band or ())))
        return Axis.around((*values, *self.includes), self.is_percent)

    @cached_property
    def traces(self) -> list[Trace]:
        return [
            self._trace(series.label, number if series.style is None else series.style, points)
            for number, (series, points) in enumerate(zip(self.series, self._thinned, strict=True))
            if points
        ]

    @cached_property
    def _thinned(self) -> list[list[Point]]:
        return [_thin(series.points, keeps_range=len(self.series) == 1) for series in self.series]

    def _trace(self, label: str, style: int, points: list[Point]) -> Trace:
        def down(y: float) -> float:
            return round(100 - self.y.place(y), 2)

        placed = [
            Point(self.x.place(x), down(y), band and [down(end) for end in band])
            for x, y, band in points
        ]
        lows, highs = ([f"{p.x:g},{p.band[end]:g}" for p in placed if p.band] for end in (0, 1))
        return Trace(
            label,
            style_classes(style),
            line=" ".join(f"{p.x:g},{p.y:g}" for p in placed),
            band=" ".join([*lows, *reversed(highs)]),
            dots=placed if len(placed) <= MOST_DOTS else [],
            readings=[(self.x.place(p.x), self.x.label(p.x, 6), self._words(p)) for p in points],
        )

    def _words(self, point: Point) -> str:
        band = f" ({' to '.join(map(self.y.label, point.band))})" if point.band else ""
        return self.y.label(point.y) + band


class Estimate(NamedTuple):
    label: str
    value: float
    ci95: Sequence[float] | None
    verdict: str = "unclear"
    """This decides the colour of a difference."""


@dataclass(frozen=True)
class IntervalPlot:
    """Estimates with their intervals, one in each row, on a shared axis."""

    estimates: Sequence[Estimate]
    is_difference: bool = True
    """Whether values are signed, and coloured by their verdicts."""

    @cached_property
    def axis(self) -> Axis:
        values = [value for each in self.estimates for value in (each.value, *(each.ci95 or ()))]
        return Axis.around([*values, 0] if self.is_difference else values)


def style_classes(style: int) -> str:
    return f"colour-{style % COLOURS} dash-{style // COLOURS % DASHES}"


def _stride(points: Sequence[Point]) -> int:
    return max(1, math.ceil(len(points) / MOST_POINTS))


def _thin(points: Sequence[Point], keeps_range: bool) -> list[Point]:
    """Averages neighbouring points. With `keeps_range`, a band shows the spikes that this hides."""
    if (stride := _stride(points)) == 1:
        return list(points)
    thinned = []
    for start in range(0, len(points), stride):
        run = points[start : start + stride]
        ys, bands = [p.y for p in run], [p.band for p in run if p.band]
        band = [min(ys), max(ys)] if keeps_range else None
        if bands:
            band = [fmean(ends) for ends in zip(*bands, strict=True)]
        thinned.append(Point(run[len(run) // 2].x, fmean(ys), band))
    return thinned
