"""Checks the evaluation sets against their sizes and against what is trained on."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

from orchestrator.checks.data_cache import Cache
from orchestrator.checks.data_findings import Source
from orchestrator.config.findings import Finding


@dataclass(frozen=True)
class Selection:
    """The tasks on one side of a source."""

    key: str
    source: Source
    indices: Sequence[int]
    """Into the prompts of the source's scan."""
    identity: Hashable
    related: tuple[str, ...]


def both_sides(
    key: str,
    source: Source,
    sides: tuple[Sequence[int], Sequence[int]],
    identity: Hashable,
    related: tuple[str, ...],
) -> tuple[Selection, Selection]:
    return (
        Selection(f"{key}.train", source, sides[0], (identity, "train"), related),
        Selection(f"{key}.eval", source, sides[1], (identity, "eval"), related),
    )


def overlaps(
    held_out: Selection, instances: int | None, trained: Sequence[Selection], cache: Cache
) -> Iterator[Finding]:
    for train in trained:
        if train.source is held_out.source:  # a split never has a prompt on both sides
            continue
        if finding := _overlap(held_out, instances, train, cache):
            yield finding


def _overlap(
    held_out: Selection, instances: int | None, train: Selection, cache: Cache
) -> Finding | None:
    ours, theirs, evaluated = held_out.source, train.source, held_out.indices[:instances]

    def compare() -> tuple[int, int, int]:
        lines = {theirs.scan.prompts[i]: theirs.scan.numbers[i] for i in reversed(train.indices)}
        shared = [i for i in evaluated if ours.scan.prompts[i] in lines]
        if not shared:
            return 0, 0, 0
        return len(shared), ours.scan.numbers[shared[0]], lines[ours.scan.prompts[shared[0]]]

    count, our_line, their_line = cache.get((held_out.identity, instances, train.identity), compare)
    if not count:
        return None
    if ours.file and ours.file == theirs.file:
        example, fix = f"both read {ours.name}", "evaluate on another file, or on a held-out split"
    else:
        example = f"{ours.place(our_line)} is {theirs.place(their_line)}"
        fix = "remove them from one side"
    return Finding(
        held_out.key,
        f"{count:,} of {len(evaluated):,} evaluation prompts {'is' if count == 1 else 'are'} also "
        f"trained on in `{train.key}` ({example}), which flatters the score; {fix}",
        "warning",
        tuple(
            key for key in dict.fromkeys(held_out.related + train.related) if key != held_out.key
        ),
    )


def too_few(key: str, wanted: int, name: str, count: int, related: tuple[str, ...]) -> Finding:
    return Finding(
        key,
        f"{wanted:,} tasks are asked for, but `{name}` has {count:,} to evaluate on; "
        f"set it to {count} or less, or add rows",
        "warning",
        related,
    )
