"""Reads and checks the keys that a sweep varies, and expands them into trials."""

import hashlib
import json
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

from orchestrator.config.issues import Issue
from orchestrator.config.keys import Parts, is_within, join_key, split_key, with_environment_index
from orchestrator.config.sweep import MAX_TRIALS, SweepConfig
from orchestrator.errors import did_you_mean

RANGE_KEYS = ("low", "high", "log")
SEED = "seed"
SHUFFLE = "algorithm.shuffle_rewards"


MAX_NAME = 120
PLAIN_WORD = re.compile(r"(?!true$|false$)[a-z][a-z0-9_.-]*")
VAGUE_NAMES = ("name", "kind", "type", "base", "weight")

Setting = dict[str, Any]
"""A value for each key that is swept."""


@dataclass(frozen=True)
class SweepAxis:
    key: str
    values: Any
    """A list of values or, in a search, possibly a range."""
    written_at: Parts

    @property
    def ends(self) -> list[Any]:
        values = self.values
        return [values["low"], values["high"]] if isinstance(values, dict) else list(values)

    def issue(self, message: str) -> Issue:
        return Issue(join_key(self.written_at), message)


@dataclass(frozen=True)
class SweepSpace:
    dimensions: list[list[SweepAxis]]
    """The axes within one dimension are zipped, and the dimensions are crossed."""
    ranges: list[SweepAxis]
    seeds: SweepAxis | None
    exclusions: list[list[SweepAxis]]
    """Combinations to leave out. Each axis here has a single value in `values`."""
    has_control: bool = False

    @property
    def axes(self) -> list[SweepAxis]:
        seeds = [self.seeds] if self.seeds else []
        return [*(axis for axes in self.dimensions for axis in axes), *self.ranges, *seeds]


def read_sweep_space(sweep: SweepConfig, written: dict[str, Any]) -> SweepSpace:
    grid = list(_axes(sweep.grid, ("sweep", "grid")))
    zipped = [list(_axes(table, at)) for at, table in _tables(written, "zip")]
    ranges = list(_axes(sweep.search.ranges, ("sweep", "search", "ranges"))) if sweep.search else []
    seeds = SweepAxis(SEED, sweep.seeds, ("sweep", "seeds")) if sweep.seeds else None
    if not seeds and (seeds := next((axis for axis in grid if axis.key == SEED), None)):
        grid.remove(seeds)
    dimensions = [[axis] for axis in grid] + [axes for axes in zipped if axes]
    keys = {axis.key for axes in dimensions for axis in axes}
    exclusions = [list(_axes(table, at, keys)) for at, table in _tables(written, "exclude")]
    return SweepSpace(dimensions, ranges, seeds, exclusions, sweep.control)


def _tables(written: dict[str, Any], name: str) -> list[tuple[Parts, dict[str, Any]]]:
    tables = written.get(name, [])
    if isinstance(tables, dict):
        return [(("sweep", name), tables)]
    return [(("sweep", name, str(number)), table) for number, table in enumerate(tables)]


def _axes(
    table: dict[str, Any], at: Parts, known: set[str] | None = None, outer: Parts = ()
) -> Iterator[SweepAxis]:
    """Treats a dotted key in quotes the same as nested tables."""
    for name, value in table.items():
        parts = (*outer, *split_key(name))
        is_nested = isinstance(value, dict) and value and not value.keys() & set(RANGE_KEYS)
        if is_nested and join_key(parts) not in (known or ()):
            yield from _axes(value, (*at, name), known, parts)
        else:
            yield SweepAxis(join_key(parts), value, (*at, name))


def sweep_space_issues(space: SweepSpace, sweep: SweepConfig) -> list[Issue]:
    issues = [axis.issue(problem) for axis in space.axes if (problem := _axis_problem(axis, space))]
    return issues or [*_shape_issues(space, sweep), *_exclusion_issues(space)]


def _axis_problem(axis: SweepAxis, space: SweepSpace) -> str | None:
    parts, values = split_key(axis.key), axis.values
    if parts[:1] in ((), ("sweep",), ("extends",)):
        return "cannot be swept; name a setting, or a template's variable as `var.NAME`"
    for other in space.axes[: space.axes.index(axis)]:
        if is_within(with_environment_index(split_key(other.key)), with_environment_index(parts)):
            return f"would replace the values of `{join_key(other.written_at)}`; keep one of them"
    if axis in space.ranges and isinstance(values, dict):
        return _range_problem(values)
    if not isinstance(values, list) or not values:
        elsewhere = "; a range belongs in [sweep.search.ranges]" * isinstance(values, dict)
        return f"should be a list of the values to try, as in [1e-5, 2e-5]{elsewhere}"
    return None


def _range_problem(bounds: dict[str, Any]) -> str | None:
    for key in bounds.keys() - set(RANGE_KEYS):
        return f"has the unknown key `{key}`{did_you_mean(key, RANGE_KEYS)}"
    low, high, log = bounds.get("low"), bounds.get("high"), bounds.get("log", False)
    ends = [end for end in (low, high) if type(end) in (int, float) and math.isfinite(end or 0)]
    if len(ends) < 2 or not isinstance(log, bool):
        return "is not a range; write it like { low = 1e-6, high = 1e-4, log = true }"
    if bounds["low"] >= bounds["high"]:
        return "needs `low` to be below `high`"
    return "needs `low` above 0 for `log`" if log and bounds["low"] <= 0 else None


def _shape_issues(space: SweepSpace, sweep: SweepConfig) -> Iterator[Issue]:
    if not space.axes and not space.has_control:
        yield Issue("sweep", "varies nothing; add `seeds`, [sweep.grid] or [sweep.search.ranges]")
    elif sweep.search and not space.ranges:
        yield Issue("sweep.search", "has nothing to search; add [sweep.search.ranges]")
    elif sweep.search and space.dimensions:
        yield space.dimensions[0][0].issue(
            "cannot be combined with a search; list it in its `ranges`"
        )
    for first, *others in [*space.dimensions, *([[space.seeds]] if space.seeds else [])]:
        if uneven := [axis for axis in others if len(axis.values) != len(first.values)]:
            yield uneven[0].issue(
                f"has {len(uneven[0].values)} values and `{first.key}` has {len(first.values)}; "
                "keys that are zipped need equally many"
            )
            continue
        rows = list(
            map(canonical_json, zip(*(axis.values for axis in (first, *others)), strict=True))
        )
        if len(set(rows)) < len(rows):
            yield first.issue("repeats a value, which would repeat its trials; remove one")
    sizes = [len(axes[0].values) for axes in space.dimensions]
    sizes += [sweep.search.trials] if sweep.search else []
    sizes += [len(space.seeds.values)] if space.seeds else []
    sizes += [2] * space.has_control
    if (count := math.prod(sizes)) > MAX_TRIALS:
        yield Issue(
            "sweep",
            f"has {f'{count:,}' if count < 10**30 else 'countless'} trials, before exclusions, "
            f"and the limit is {MAX_TRIALS:,}; try fewer values, or [sweep.search]",
        )


def _exclusion_issues(space: SweepSpace) -> Iterator[Issue]:
    swept = {axis.key: axis for axis in space.axes if axis not in space.ranges}
    if [] in space.exclusions:
        yield Issue("sweep.exclude", "has an empty table, which would leave out every trial")
    for condition in (each for conditions in space.exclusions for each in conditions):
        if condition.key not in swept:
            yield condition.issue(f"is not a key of the grid{did_you_mean(condition.key, swept)}")
        elif canonical_json(condition.values) not in map(
            canonical_json, swept[condition.key].values
        ):
            yield condition.issue("is none of that key's values, so it would leave nothing out")


def canonical_json(value: Any) -> str:
    """Returns text that is equal for 1 and 1.0, but not for 1 and true."""

    def plain(text: str) -> float:
        return int(number) if (number := float(text)).is_integer() else number

    return json.dumps(json.loads(json.dumps(value, default=str), parse_float=plain), sort_keys=True)


@dataclass(frozen=True)
class Trial:
    name: str
    """The name of its folder. It depends only on the trial's own values, so a sweep can grow."""
    setting: str
    """The name without the seed."""
    overrides: Setting
    control_of: str | None = None
    """For a control, the name of the real trial."""


def grid_settings(space: SweepSpace) -> Iterator[Setting]:
    for picks in product(*(range(len(axes[0].values)) for axes in space.dimensions)):
        pairs = zip(space.dimensions, picks, strict=True)
        yield {axis.key: axis.values[pick] for axes, pick in pairs for axis in axes}


def edge_settings(space: SweepSpace) -> Iterator[Setting]:
    """Yields the extremes at which a search is validated: all ranges low, all high, and each end or
    choice on its own."""
    lowest = {axis.key: axis.ends[0] for axis in space.ranges}
    singles = (lowest | {axis.key: end} for axis in space.ranges for end in axis.ends[1:])
    highest = {axis.key: axis.ends[-1] for axis in space.ranges}
    yield from {canonical_json(each): each for each in (lowest, *singles, highest)}.values()


def trials_of(settings: Iterable[Setting], space: SweepSpace) -> list[Trial]:
    labels = _labels([axis.key for axis in space.axes])
    exclusions = [
        {each.key: canonical_json(each.values) for each in rule} for rule in space.exclusions
    ]
    seeds = [{SEED: seed} for seed in space.seeds.values] if space.seeds else [{}]
    trials = []
    for setting, seed in product(settings, seeds):
        overrides = setting | seed
        if not any(
            all(canonical_json(overrides[k]) == v for k, v in x.items()) for x in exclusions
        ):
            name, ending = _trial_name(setting, labels), _trial_name(seed, labels)
            trials.append(real := Trial(_joined(name, ending), _joined(name), overrides))
            if space.has_control:
                names = _joined(name, "control", ending), _joined(name, "control")
                trials.append(Trial(*names, overrides | {SHUFFLE: True}, real.name))
    return trials


def _joined(*parts: str) -> str:
    return ",".join(filter(None, parts)) or "base"


def _labels(keys: list[str]) -> dict[str, str]:
    """Shortens each key to its last part, where that is unambiguous."""
    endings = {}
    for key in keys:
        parts = split_key(key)
        is_vague = parts[-1] in VAGUE_NAMES or parts[-1].isdecimal()
        endings[key] = ".".join(parts[-2:] if is_vague else parts[-1:])
    counts = list(endings.values())
    return {key: end if counts.count(end) == 1 else key for key, end in endings.items()}


def _trial_name(setting: Setting, labels: dict[str, str]) -> str:
    texts = {
        key: v if isinstance(v, str) else json.dumps(v, default=str) for key, v in setting.items()
    }
    name = ",".join(f"{_safe(labels[key])}={_safe(text)}" for key, text in texts.items())
    # "8" and 8 read alike, and some file systems take "A" for "a".
    is_exact = all(
        _safe(text) == text and (not isinstance(setting[key], str) or PLAIN_WORD.fullmatch(text))
        for key, text in texts.items()
    )
    if is_exact and len(name) <= MAX_NAME:
        return name
    return f"{name[:MAX_NAME]}-{hashlib.sha256(canonical_json(setting).encode()).hexdigest()[:6]}"


def _safe(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.+-]+", "-", text).lstrip(".").rstrip("-")[-48:] or "_"
