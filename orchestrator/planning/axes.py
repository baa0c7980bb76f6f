"""What a sweep varies, and the faults in how that is written."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from orchestrator.config.findings import Finding
from orchestrator.config.keys import Parts, is_within, join_key, numbered, split_key
from orchestrator.config.sweep import MAX_TRIALS, SweepConfig
from orchestrator.errors import did_you_mean

RANGE_KEYS = ("low", "high", "log")
SEED = "seed"


@dataclass(frozen=True)
class Axis:
    key: str
    values: Any
    """A list or, in a search, perhaps a range."""
    written_at: Parts

    @property
    def ends(self) -> list[Any]:
        values = self.values
        return [values["low"], values["high"]] if isinstance(values, dict) else list(values)

    def fault(self, message: str) -> Finding:
        return Finding(join_key(self.written_at), message)


@dataclass(frozen=True)
class Space:
    dimensions: list[list[Axis]]
    """The axes of one dimension move in step."""
    ranges: list[Axis]
    seeds: Axis | None
    exclusions: list[list[Axis]]
    """Here `values` is a single value."""

    @property
    def axes(self) -> list[Axis]:
        seeds = [self.seeds] if self.seeds else []
        return [*(axis for axes in self.dimensions for axis in axes), *self.ranges, *seeds]


def read_space(sweep: SweepConfig, written: dict[str, Any]) -> Space:
    grid = list(_axes(sweep.grid, ("sweep", "grid")))
    zipped = [list(_axes(table, at)) for at, table in _tables(written, "zip")]
    ranges = list(_axes(sweep.search.ranges, ("sweep", "search", "ranges"))) if sweep.search else []
    seeds = Axis(SEED, sweep.seeds, ("sweep", "seeds")) if sweep.seeds else None
    if not seeds and (seeds := next((axis for axis in grid if axis.key == SEED), None)):
        grid.remove(seeds)
    dimensions = [[axis] for axis in grid] + [axes for axes in zipped if axes]
    keys = {axis.key for axes in dimensions for axis in axes}
    exclusions = [list(_axes(table, at, keys)) for at, table in _tables(written, "exclude")]
    return Space(dimensions, ranges, seeds, exclusions)


def _tables(written: dict[str, Any], name: str) -> list[tuple[Parts, dict[str, Any]]]:
    tables = written.get(name, [])
    if isinstance(tables, dict):
        return [(("sweep", name), tables)]
    return [(("sweep", name, str(number)), table) for number, table in enumerate(tables)]


def _axes(
    table: dict[str, Any], at: Parts, known: set[str] | None = None, outer: Parts = ()
) -> Iterator[Axis]:
    """A key reads the same with and without quotes around it."""
    for name, value in table.items():
        parts = (*outer, *split_key(name))
        is_nested = isinstance(value, dict) and value and not value.keys() & set(RANGE_KEYS)
        if is_nested and join_key(parts) not in (known or ()):
            yield from _axes(value, (*at, name), known, parts)
        else:
            yield Axis(join_key(parts), value, (*at, name))


def space_faults(space: Space, sweep: SweepConfig) -> list[Finding]:
    faults = [axis.fault(fault) for axis in space.axes if (fault := _axis_fault(axis, space))]
    return faults or [*_shape_faults(space, sweep), *_exclusion_faults(space)]


def _axis_fault(axis: Axis, space: Space) -> str | None:
    parts, values = split_key(axis.key), axis.values
    if parts[:1] in ((), ("sweep",), ("extends",)):
        return "is no key that can be swept; name a setting, or a template's variable as `var.NAME`"
    for other in space.axes[: space.axes.index(axis)]:
        if is_within(numbered(split_key(other.key)), numbered(parts)):
            return f"would replace the values of `{join_key(other.written_at)}`; keep one of them"
    if axis in space.ranges and isinstance(values, dict):
        return _range_fault(values)
    if not isinstance(values, list) or not values:
        elsewhere = "; a range belongs in [sweep.search.ranges]" * isinstance(values, dict)
        return f"should be a list of the values to try, as in [1e-5, 2e-5]{elsewhere}"
    return None


def _range_fault(bounds: dict[str, Any]) -> str | None:
    for key in bounds.keys() - set(RANGE_KEYS):
        return f"has the unknown key `{key}`{did_you_mean(key, RANGE_KEYS)}"
    low, high, log = bounds.get("low"), bounds.get("high"), bounds.get("log", False)
    ends = [end for end in (low, high) if type(end) in (int, float) and math.isfinite(end or 0)]
    if len(ends) < 2 or not isinstance(log, bool):
        return "is no range; write it like { low = 1e-6, high = 1e-4, log = true }"
    if bounds["low"] >= bounds["high"]:
        return "needs `low` to be below `high`"
    return "needs `low` above 0 for `log`" if log and bounds["low"] <= 0 else None


def _shape_faults(space: Space, sweep: SweepConfig) -> Iterator[Finding]:
    if not space.axes:
        yield Finding("sweep", "varies nothing; add `seeds`, [sweep.grid] or [sweep.search.ranges]")
    elif sweep.search and not space.ranges:
        yield Finding("sweep.search", "has nothing to search; add [sweep.search.ranges]")
    elif sweep.search and space.dimensions:
        yield space.dimensions[0][0].fault("can't go with a search; list it in its `ranges`")
    for first, *others in [*space.dimensions, *([[space.seeds]] if space.seeds else [])]:
        if uneven := [axis for axis in others if len(axis.values) != len(first.values)]:
            yield uneven[0].fault(
                f"has {len(uneven[0].values)} values and `{first.key}` has {len(first.values)}; "
                "keys that are zipped need equally many"
            )
            continue
        rows = list(map(identity, zip(*(axis.values for axis in (first, *others)), strict=True)))
        if len(set(rows)) < len(rows):
            yield first.fault("repeats a value, which would repeat its trials; remove one")
    sizes = [len(axes[0].values) for axes in space.dimensions]
    sizes += [sweep.search.trials] if sweep.search else []
    sizes += [len(space.seeds.values)] if space.seeds else []
    if (count := math.prod(sizes)) > MAX_TRIALS:
        yield Finding(
            "sweep",
            f"has {f'{count:,}' if count < 10**30 else 'countless'} trials, before exclusions, "
            f"and the limit is {MAX_TRIALS:,}; try fewer values, or [sweep.search]",
        )


def _exclusion_faults(space: Space) -> Iterator[Finding]:
    swept = {axis.key: axis for axis in space.axes if axis not in space.ranges}
    if [] in space.exclusions:
        yield Finding("sweep.exclude", "has an empty table, which would leave out every trial")
    for condition in (each for conditions in space.exclusions for each in conditions):
        if condition.key not in swept:
            yield condition.fault(f"is not a key of the grid{did_you_mean(condition.key, swept)}")
        elif identity(condition.values) not in map(identity, swept[condition.key].values):
            yield condition.fault("is none of that key's values, so it would leave nothing out")


def identity(value: Any) -> str:
    """Equal for 1 and 1.0, but not for 1 and true."""

    def plain(text: str) -> float:
        return int(number) if (number := float(text)).is_integer() else number

    return json.dumps(json.loads(json.dumps(value, default=str), parse_float=plain), sort_keys=True)
