"""Chooses the rows to hold out of training."""

import random
from array import array
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import NamedTuple

from orchestrator.config.stages import MAX_USUAL_VALIDATION_ROWS, USUAL_VALIDATION_SHARE, SftStage
from orchestrator.environments.fingerprints import Fingerprints
from orchestrator.environments.overlap import Overlap

USUAL_SHARE = 0.1
KEY_RANGE = 2**64
INDEXED_AT_ONCE = 50_000
NOTHING_TO_HOLD_OUT = (
    "every row gives the same prompt, so none can be held out; "
    "add rows, check `prompt`, or name an `eval` file"
)


class Split(NamedTuple):
    """Indices of rows."""

    train: Sequence[int]
    held_out: Sequence[int]
    """One row for each prompt, in the order in which they are evaluated."""


class Earlier(NamedTuple):
    """What earlier runs did with these rows."""

    held_out: Fingerprints | None = None
    trained: Sequence[Fingerprints] = ()


NO_EARLIER = Earlier()


def split_rows(
    rows: Fingerprints, size: float | None, earlier: Earlier = NO_EARLIER, most: int | None = None
) -> Split:
    """`size` is a count of prompts or, below 1, a share. Rows with one prompt stay on one side,
    and at least one prompt and at most half are held out.

    A share takes the prompts whose keys are in that share of all possible keys, so no row's side
    depends on another row. A count takes the lowest keys. What an earlier run held out comes
    first, and the rest is made up from rows that no earlier run trained on."""
    size = size or USUAL_SHARE
    keys = _keys_by_prompt(rows)
    first_rows = dict(zip(reversed(keys), reversed(range(len(keys))), strict=True))
    if len(first_rows) < 2:
        return Split(range(len(rows)), ())
    kept = _still_there(rows, keys, earlier.held_out)
    room = min(max(len(first_rows) // 2, len(kept)), len(first_rows) - 1, most or len(rows))
    count = min(int(size), room)
    free = sorted(key for key in first_rows if key not in kept)
    if size < 1:
        wanted = free[: bisect_left(free, size * KEY_RANGE)]
        chosen = [*kept, *_never_trained(wanted, first_rows, rows, earlier)][:room]
    else:
        chosen = list(kept)[:count]
    if (missing := max(count, 1) - len(chosen)) > 0:
        chosen += islice(_never_trained(free, first_rows, rows, earlier), missing)
        # If every row has been trained on, there is still a set, and its overlap is reported.
        chosen = chosen or free[:missing]
    taken = set(chosen)
    train = array("q", (index for index, key in enumerate(keys) if key not in taken))
    return Split(train, array("q", (first_rows[key] for key in chosen)))


def split_demonstrations(
    rows: Fingerprints, stage: SftStage, earlier: Earlier = NO_EARLIER
) -> Split:
    if not stage.held_out(len(set(rows.column("prompt")))):
        return Split(range(len(rows)), ())
    if stage.validation_rows:
        return split_rows(rows, stage.validation_rows, earlier)
    return split_rows(rows, 1 / USUAL_VALIDATION_SHARE, earlier, MAX_USUAL_VALIDATION_ROWS)


def hold_out(prompts: Sequence[int], wanted: int | None) -> Split:
    """Splits by position, for tasks that a package numbers and for the runs that split rows so."""
    distinct = list(dict.fromkeys(prompts))
    random.Random(0).shuffle(distinct)
    count = min(wanted or max(1, len(distinct) // 10), len(distinct) // 2)
    first_rows = dict.fromkeys(distinct[:count], -1)
    train = array("q")
    for index, prompt in enumerate(prompts):
        if prompt not in first_rows:
            train.append(index)
        elif first_rows[prompt] < 0:
            first_rows[prompt] = index
    return Split(train, array("q", first_rows.values()))


def _keys_by_prompt(rows: Fingerprints) -> Sequence[int]:
    """A template may make one prompt of different values. Those rows take their lowest key."""
    prompts, lowest = rows.column("prompt"), dict[int, int]()
    for prompt, key in zip(prompts, rows.column("key"), strict=True):
        lowest[prompt] = min(key, lowest.get(prompt, key))
    return array("Q", map(lowest.__getitem__, prompts))


def _still_there(
    rows: Fingerprints, keys: Sequence[int], held_out: Fingerprints | None
) -> dict[int, None]:
    """The keys of the rows that were held out before, in their order. A row is known by its key
    or, if the template now reads other columns, by its cells."""
    if not held_out:
        return {}
    places: dict[int, int] = {}
    for place, row in enumerate(held_out):  # several stages may have held out one row
        places.setdefault(row.key, place)
        places.setdefault(row.row, place)
    found = (
        (places[each], key)
        for field in ("key", "row")
        for each, key in zip(rows.column(field), keys, strict=True)
        if each in places
    )
    return dict.fromkeys(key for _, key in sorted(found))


def _never_trained(
    keys: list[int], first_rows: dict[int, int], rows: Fingerprints, earlier: Earlier
) -> Iterator[int]:
    if not earlier.trained:
        yield from keys
        return
    known = {key for trained in earlier.trained for key in trained.column("key")}
    unknown = (key for key in keys if key not in known)
    while some := list(islice(unknown, INDEXED_AT_ONCE)):
        overlap = Overlap(rows, (first_rows[key] for key in some))
        seen = {index for index, _ in overlap.pairs(chain(*earlier.trained))}
        yield from (key for key in some if first_rows[key] not in seen)
