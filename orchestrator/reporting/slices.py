"""Gives the scores on each slice of a set, for a run's summary and for a comparison."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from orchestrator.reporting.evaluations import History, mean_over_seeds, shared_tasks
from orchestrator.reporting.verdict import Change, changes_on, has_measure

SliceScore = dict[str, Any]


def run_slices(
    histories: Mapping[str, History], details: dict[str, Any] | None
) -> list[SliceScore]:
    """Compares each set's last evaluation with its first. `details` are those of the verdict."""
    scores = []
    for name, history in histories.items():
        if history[-1].get("slices") and has_measure(history):
            change = next(changes_on(name, [history[:1]], [history], is_goal=False))
            unpaired = dict.fromkeys(("before", "delta", "ci95") if len(history) == 1 else ())
            scores += [each | unpaired for each in slice_scores([change], details)]
    return scores


def slice_scores(changes: Iterable[Change], details: dict[str, Any] | None) -> Iterator[SliceScore]:
    worse = [(each["set"], each.get("slice")) for each in (details["worse"] if details else ())]
    for change in (part for whole in changes for part in whole.by_slice):
        measure, estimates = change.measure, dict.fromkeys(("before", "after", "delta", "ci95"))
        if shared_tasks([*change.before, *change.after]):
            estimates = {key: value for key, value in change.figures().items() if key in estimates}
        is_scored = bool(shared_tasks(change.after))
        yield {
            "set": change.set,
            **measure["slice"],
            "n": change.after[0].tasks,
            **estimates,
            "after_ci95": mean_over_seeds(change.after)[1] if is_scored else None,
            "is_worse": (change.set, measure["slice"]) in worse,
        }
