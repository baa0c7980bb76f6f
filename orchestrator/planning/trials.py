"""The trials that a sweep's axes make."""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

from orchestrator.config.keys import split_key
from orchestrator.planning.axes import SEED, Space, identity

MAX_NAME = 120
PLAIN_WORD = re.compile(r"(?!true$|false$)[a-z][a-z0-9_.-]*")
VAGUE_NAMES = ("name", "kind", "type", "base", "weight")

Setting = dict[str, Any]
"""A value for each key that is swept."""


@dataclass(frozen=True)
class Trial:
    name: str
    """Of its folder. It depends on its own values alone, so that a sweep can grow."""
    setting: str
    """The same, without the seed."""
    overrides: Setting


def grid_settings(space: Space) -> Iterator[Setting]:
    for picks in product(*(range(len(axes[0].values)) for axes in space.dimensions)):
        pairs = zip(space.dimensions, picks, strict=True)
        yield {axis.key: axis.values[pick] for axes, pick in pairs for axis in axes}


def edge_settings(space: Space) -> Iterator[Setting]:
    """For checking a search: all ranges low, all high, and each end or choice on its own."""
    lowest = {axis.key: axis.ends[0] for axis in space.ranges}
    singles = (lowest | {axis.key: end} for axis in space.ranges for end in axis.ends[1:])
    highest = {axis.key: axis.ends[-1] for axis in space.ranges}
    yield from {identity(each): each for each in (lowest, *singles, highest)}.values()


def trials_of(settings: Iterable[Setting], space: Space) -> list[Trial]:
    labels = _labels([axis.key for axis in space.axes])
    exclusions = [{each.key: identity(each.values) for each in rule} for rule in space.exclusions]
    seeds = [{SEED: seed} for seed in space.seeds.values] if space.seeds else [{}]
    trials = []
    for setting, seed in product(settings, seeds):
        overrides = setting | seed
        if not any(all(identity(overrides[k]) == v for k, v in x.items()) for x in exclusions):
            name = _name(setting, labels)
            whole = ",".join(filter(None, (name, _name(seed, labels))))
            trials.append(Trial(whole, name or "base", overrides))
    return trials


def _labels(keys: list[str]) -> dict[str, str]:
    """The end of each key, where that tells it apart."""
    endings = {}
    for key in keys:
        parts = split_key(key)
        is_vague = parts[-1] in VAGUE_NAMES or parts[-1].isdecimal()
        endings[key] = ".".join(parts[-2:] if is_vague else parts[-1:])
    counts = list(endings.values())
    return {key: end if counts.count(end) == 1 else key for key, end in endings.items()}


def _name(setting: Setting, labels: dict[str, str]) -> str:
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
    return f"{name[:MAX_NAME]}-{hashlib.sha256(identity(setting).encode()).hexdigest()[:6]}"


def _safe(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.+-]+", "-", text).lstrip(".").rstrip("-")[-48:] or "_"
