"""Divides a set's tasks by the values of a column, for `evaluation.slices`.

The division depends only on the rows, and never on a score."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from orchestrator.data.rows import ABSENT, column_value, list_names
from orchestrator.errors import closest_match
from orchestrator.records import Slice, Task
from orchestrator.redaction import redact
from orchestrator.wording import clipped

MAX_VALUES = 64
"""In a column with more, the rarest values share one slice."""
MAX_NUMBERS, RANGES = 20, 5
"""A column with more distinct numbers than the first is divided into at most so many ranges."""
MAX_NAME_CHARACTERS = 80
MISSING, OTHERS = "(missing)", "(other values)"

TasksByValue = dict[str, list[str]]


def slice_tasks(tasks: Iterable[Task], columns: Sequence[str]) -> list[Slice]:
    """A column that no task has gives no slices. A list puts its task into each item's slice."""
    by_column: dict[str, TasksByValue] = {column: defaultdict(list) for column in columns}
    present = set()
    for task in tasks:
        for column, by_value in by_column.items():
            if (cell := column_value(task.row, column)) is not ABSENT:
                present.add(column)
            for value in _values(cell):
                by_value[value].append(task.id)
    return [
        Slice(column, name, list(dict.fromkeys(ids)))
        for column, by_value in by_column.items()
        if column in present
        for name, ids in _named_apart(_divided(by_value))
    ]


def no_such_column(column: str, known: Iterable[str], tasks: str = "held-out task") -> str:
    """The message for a column that no evaluation set has."""
    names = list(dict.fromkeys(known))
    meant = closest_match(column, names)
    hint = f"did you mean `{meant}`?" if meant else f"they have {list_names(names)}"
    return f"no {tasks} has a column `{column:.60}`; {hint}"


def _values(cell: Any) -> list[str]:
    items = cell if isinstance(cell, list | tuple) else [cell]
    texts = (_text(item) for item in items if item is not ABSENT and item is not None)
    return list(dict.fromkeys(filter(None, texts))) or [MISSING]


def _text(item: Any) -> str:
    """A number reads the same from JSON, from CSV and from a column that pandas made floats."""
    if isinstance(item, str):
        return item.strip()
    if isinstance(item, float) and item.is_integer():
        return str(int(item))
    return json.dumps(item, ensure_ascii=False, sort_keys=True, default=str)


def _divided(by_value: TasksByValue) -> list[tuple[str, list[str]]]:
    missing = [(MISSING, by_value.pop(MISSING))] if MISSING in by_value else []
    numbers = _numbers(by_value)
    values = sorted(by_value, key=numbers.__getitem__) if numbers else sorted(by_value)
    if len(numbers) > MAX_NUMBERS:
        return [*_ranges(values, by_value), *missing]
    if len(values) <= MAX_VALUES:
        return [*((value, by_value[value]) for value in values), *missing]
    shared = (value for value in values if len(by_value[value]) > 1)
    kept = set(sorted(shared, key=lambda value: -len(by_value[value]))[:MAX_VALUES])
    others = [task for value in values if value not in kept for task in by_value[value]]
    return [*((v, by_value[v]) for v in values if v in kept), (OTHERS, others), *missing]


def _numbers(values: Iterable[str]) -> dict[str, float]:
    """It is empty unless every value is a number."""
    with suppress(ValueError):
        numbers = {value: float(value) for value in values}
        if all(map(math.isfinite, numbers.values())):
            return numbers
    return {}


def _ranges(
    values: Sequence[str], by_value: Mapping[str, list[str]]
) -> Iterator[tuple[str, list[str]]]:
    """The ranges have about equal numbers of tasks, and no value is in two."""
    total, passed = sum(map(len, by_value.values())), 0
    ranges = defaultdict(list)
    for value in values:
        ranges[passed * RANGES // total].append(value)
        passed += len(by_value[value])
    for own in ranges.values():
        name = f"{own[0]} to {own[-1]}" if len(own) > 1 else own[0]
        yield name, [task for value in own for task in by_value[value]]


def _named_apart(parts: list[tuple[str, list[str]]]) -> Iterator[tuple[str, list[str]]]:
    """Two values may look alike once they are shortened."""
    taken = set()
    for number, (value, ids) in enumerate(parts, start=1):
        name = clipped(" ".join(redact(value).split()), MAX_NAME_CHARACTERS)
        yield f"{name} ({number})" if name in taken else name, ids
        taken.add(name)
