"""Divides the change in a set's reward by what was wrong with the earlier replies.

A task whose score fell is `lost`. What any other task gained is shared among its earlier replies,
by how far each was below the task's later score. The parts therefore sum to the change.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from orchestrator.records import rewards_differ
from orchestrator.reporting.evaluations import (
    Evaluation,
    aligned_task_scores,
    failure_score,
    shared_tasks,
)

GAINS = ("cut_off", "unreadable", "wrong")
SOURCES = (*GAINS, "lost")
MORE_ROOM = 4
"""How many times the tokens the earlier model gets, where its replies had been cut off."""


@dataclass(frozen=True)
class DividedChange:
    sources: dict[str, float]
    """The part of the mean change that has each source."""
    tasks: dict[str, int]
    """How many tasks add to each. With several samples, a task may add to more than one."""
    lost: list[dict[str, Any]]
    """The tasks whose score fell, with the largest fall first."""


def divide_change(first: Evaluation, last: Evaluation) -> DividedChange | None:
    """Covers the same tasks as the improvement. It is None if there are none, or if an older run's
    rollouts are gone, which leaves no way to tell what was cut off."""
    early, late = aligned_task_scores([first, last])
    tasks = shared_tasks([early, late])
    if first is last or not tasks or not first.get("faults"):
        return None
    parts: dict[str, list[float]] = {source: [] for source in SOURCES}
    worst, lost = failure_score([first, last], None), []
    for task in tasks:
        before, after = early.by_task[task], late.by_task[task]
        if not rewards_differ([before, after]):
            continue
        if after < before:
            parts["lost"].append(after - before)
            lost.append({"task_id": task, "before": before, "after": after})
            continue
        shortfalls = dict.fromkeys(GAINS, 0.0)
        for source, amount in _shortfalls(first, last, task, after, worst):
            shortfalls[source] += amount
        total = sum(shortfalls.values())
        for source in filter(shortfalls.get, GAINS):
            parts[source].append((after - before) * (shortfalls[source] / total))
    return DividedChange(
        {source: math.fsum(own) / len(tasks) for source, own in parts.items()},
        {source: len(own) for source, own in parts.items()},
        sorted(lost, key=lambda each: each["after"] - each["before"]),
    )


def cut_off_share(changes: Sequence[DividedChange | None]) -> float:
    """The share of all that was gained, before any loss, where a reply had been cut off."""
    known = [each.sources for each in changes if each]
    gained = sum(each[source] for each in known for source in GAINS)
    return sum(each["cut_off"] for each in known) / gained if gained else 0.0


def is_mostly_cut_off(changes: Sequence[DividedChange | None]) -> bool:
    return cut_off_share(changes) > 0.5


def _shortfalls(
    first: Evaluation, last: Evaluation, task: str, after: float, worst: float
) -> Iterator[tuple[str, float]]:
    """Yields how far each earlier reply was below the later score, under its source."""
    faults, failed = first["faults"], first.get("failed", {}).get(task, ())
    for number, reward in enumerate(first["rewards"][task]):
        shortfall = max(0.0, after - (worst if number in failed else reward))
        if number in faults["cut_off"].get(task, ()):
            yield "cut_off", shortfall
        elif number in failed or number in faults["no_answer"].get(task, ()):
            yield "unreadable", shortfall
        else:
            share = _unreadable_share(first, last, task, number)
            yield from (("unreadable", share * shortfall), ("wrong", (1 - share) * shortfall))


def _unreadable_share(first: Evaluation, last: Evaluation, task: str, number: int) -> float:
    """The part of a reply's rise that is from the graders which could not read it. A reply may
    have both the wrong format for one grader and the wrong answer for another."""
    unreadable: Mapping[str, Mapping[str, list[int]]] = first["faults"]["unreadable"]
    if not (blamed := [name for name, own in unreadable.items() if number in own.get(task, ())]):
        return 0.0
    rises = {}
    for name in first["grader_scores"].keys() & last["grader_scores"].keys():
        if "/" not in name:  # a named score is a part of its grader's
            before = first["grader_scores"][name][task][number] or 0.0
            after = fmean(each or 0.0 for each in last["grader_scores"][name][task])
            rises[name] = max(0.0, first["weights"].get(name, 1.0) * (after - before))
    total = math.fsum(rises.values())
    return math.fsum(rises.get(name, 0.0) for name in blamed) / total if total else 0.0
