"""Checks the evaluation sets against their sizes and against what is trained on."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from orchestrator.config.issues import Issue
from orchestrator.config.resolved_stage import ResolvedStage
from orchestrator.data.overlap import OverlapIndex
from orchestrator.data.splits import BASE_MODEL
from orchestrator.environments.history import SplitHistory
from orchestrator.validation.data_findings import Source


@dataclass(frozen=True)
class Selection:
    """The tasks on one side of a source."""

    key: str
    source: Source
    indices: Sequence[int]
    """Into the prompts of the source's scan."""
    identity: Hashable
    related: tuple[str, ...]
    split: Hashable = None
    """The identity of the split that it is a side of."""

    def place(self, index: int) -> str:
        return self.source.place(self.source.scan.numbers[index])

    def located(self, view: ResolvedStage) -> "Selection":
        """With its keys as the file has them."""
        finding = view.located(Issue(self.key, "", related=self.related))
        return replace(self, key=finding.key, related=finding.related)

    @cached_property
    def overlap(self) -> OverlapIndex:
        return OverlapIndex(self.source.scan.prompts, self.indices)


@dataclass(frozen=True)
class Sides:
    """Of one stage."""

    trained: list[Selection]
    evaluated: list[Selection]
    held_out: list[Selection]
    """All that a split holds out, of which `instances` may evaluate only some."""


def both_sides(
    key: str,
    source: Source,
    sides: tuple[Sequence[int], Sequence[int]],
    identity: Hashable,
    related: tuple[str, ...],
) -> tuple[Selection, Selection]:
    return (
        Selection(f"{key}.train", source, sides[0], (identity, "train"), related, identity),
        Selection(f"{key}.eval", source, sides[1], (identity, "eval"), related, identity),
    )


def overlaps(
    stages: Sequence[tuple[ResolvedStage, Sides]], history: SplitHistory, trains: bool
) -> Iterator[Issue]:
    """Across all stages, and against the training of the run that made the base model."""
    trained, evaluated, held_out = (
        _distinct([each.located(view) for view, sides in stages for each in getattr(sides, side)])
        for side in ("trained", "evaluated", "held_out")
    )
    for train in trained if trains else ():
        for chosen in held_out:
            pairs = _pairs(chosen, train)
            rows = {row for _, row in pairs}
            is_environment = train.source.file and not train.source.usage.demands.is_demonstration
            prompts, count = train.source.scan.prompts, len(train.indices)
            if is_environment and history.can_withhold(prompts, rows, count):
                yield _withheld(chosen, train, pairs)
                train = replace(train, indices=[i for i in train.indices if i not in rows])
        for tasks in evaluated:
            if pairs := _pairs(tasks, train):
                yield _overlap(tasks, train, pairs)
    if base := history.own.trained.get(BASE_MODEL):
        for tasks in evaluated:
            if shared := sorted({index for index, _ in tasks.overlap.pairs(base)}):
                message = (
                    f"{_share(len(shared), tasks)} also trained on, by the run that made the model "
                    f"(such as {tasks.place(shared[0])}), which flatters the score; evaluate on "
                    "other rows"
                )
                yield Issue(tasks.key, message, "warning", (*tasks.related, "model.base"))


def _distinct(selections: list[Selection]) -> list[Selection]:
    """Stages often share their tasks."""
    first: dict[Hashable, Selection] = {}
    for each in selections:
        first.setdefault((each.identity, each.key), each)
    return list(first.values())


def _pairs(tasks: Selection, train: Selection) -> list[tuple[int, int]]:
    """The index of a task, and that of a training row like it."""
    if tasks.split is not None and tasks.split == train.split:
        return []  # a split never has a prompt on both sides
    rows = train.source.scan.prompts.at(train.indices)
    return sorted((index, train.indices[n]) for index, n in tasks.overlap.pairs(rows))


def _overlap(tasks: Selection, train: Selection, pairs: list[tuple[int, int]]) -> Issue:
    is_one_file = tasks.source.file and tasks.source.file == train.source.file
    fix = "evaluate on another file, or on a held-out split" if is_one_file else None
    message = (
        f"{_share(len(dict(pairs)), tasks)} also trained on in `{train.key}` "
        f"({_example(tasks, train, pairs)}), which flatters the score; "
        f"{fix or 'remove them from one side'}"
    )
    return Issue(tasks.key, message, "warning", _related(tasks, train))


def _withheld(tasks: Selection, train: Selection, pairs: list[tuple[int, int]]) -> Issue:
    is_one_file = tasks.source.file == train.source.file
    fix = "give both the same `held_out`" if is_one_file else "remove them from one side"
    message = (
        f"{_share(len(dict(pairs)), tasks)} also among the training rows of `{train.key}` "
        f"({_example(tasks, train, pairs)}), so those rows are not trained on; {fix}"
    )
    return Issue(tasks.key, message, "warning", _related(tasks, train))


def _share(count: int, tasks: Selection) -> str:
    return f"{count:,} of {len(tasks.indices):,} evaluation prompts {'is' if count == 1 else 'are'}"


def _example(tasks: Selection, train: Selection, pairs: list[tuple[int, int]]) -> str:
    if tasks.source.file and tasks.source.file == train.source.file:
        return f"both read {tasks.source.name}"
    return f"{tasks.place(pairs[0][0])} is {train.place(pairs[0][1])}"


def _related(tasks: Selection, train: Selection) -> tuple[str, ...]:
    return tuple(key for key in dict.fromkeys(tasks.related + train.related) if key != tasks.key)


def too_few(key: str, wanted: int, name: str, count: int, related: tuple[str, ...]) -> Issue:
    return Issue(
        key,
        f"{wanted:,} tasks are asked for, but `{name}` has {count:,} to evaluate on; "
        f"set it to {count} or less, or add rows",
        "warning",
        related,
    )
