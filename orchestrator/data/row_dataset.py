"""The rows of a stage that trains on its own data: their validation split, and their batches."""

import logging
import random
from array import array
from collections.abc import Callable, Iterable, Sequence
from copy import copy
from functools import lru_cache
from itertools import islice
from typing import ClassVar, NamedTuple, Protocol, runtime_checkable

from orchestrator.config.issues import Severity
from orchestrator.config.section import HubData, ImageColumns
from orchestrator.data.computed import open_rows
from orchestrator.data.fingerprints import Fingerprinter, Fingerprints
from orchestrator.data.overlap import OverlapIndex
from orchestrator.data.splits import NO_EARLIER_SPLIT, EarlierSplit, Split, split_rows
from orchestrator.data.tasks import LEFT_OUT_RULE, RowStore, TaskList, max_left_out
from orchestrator.errors import InputError
from orchestrator.records import Message, Task
from orchestrator.seeding import derive_seed
from orchestrator.wording import counted

log = logging.getLogger(__name__)

MAX_SHOWN_LEFT_OUT = 10


class RowKind(NamedTuple):
    """How one kind of training row is read and split. Its functions raise `RowError`."""

    name: str
    """Starts the id of a row that has none."""
    columns: tuple[str, ...]
    """The columns by which such a row is recognised."""
    messages: Callable[[Task], list[Message]]
    """Returns all of a row's messages."""
    fingerprint: Fingerprinter
    validate_one_in: int
    max_validation_prompts: int
    """With `validate_one_in`, the size of the validation split of a stage that sets none."""
    validates_every_row: bool = False
    """Whether all the rows of a held-out prompt are measured. Otherwise its first row is."""
    passed_over: Callable[[Task], tuple[Severity, str] | None] | None = None
    """Describes columns that bear on the row, and are not read."""


@runtime_checkable
class RowDataSettings(Protocol):
    """The keys of a stage that choose its rows."""

    row_kind: ClassVar[RowKind]
    data: str | HubData | None
    map: str | None
    validation_data: str | HubData | None
    validation_rows: int | None
    batch_size: int

    @property
    def demonstration_count(self) -> int | None: ...

    @property
    def image_columns(self) -> ImageColumns: ...


class RowDataset:
    """The training and validation rows of a stage.

    A stage without `data` takes its rows from `demonstrations`, which may be endless."""

    def __init__(
        self,
        settings: RowDataSettings,
        demonstrations: Iterable[Task] = (),
        earlier: EarlierSplit = NO_EARLIER_SPLIT,
    ) -> None:
        self.train: Sequence[Task]
        self.validation: Sequence[Task]
        if settings.data:
            store = _read(settings.data, settings)
            train, held_out = split_for_validation(store.fingerprints, settings, earlier)
            self.train, self.validation = TaskList(store, train), TaskList(store, held_out)
        else:
            # These are split by episode, since all episodes of a game may share one prompt.
            episodes = list(islice(demonstrations, settings.demonstration_count or 0))
            count = validation_size(settings, len(episodes))
            self.train, self.validation = episodes[count:], episodes[:count]
        if settings.validation_data:
            self.validation = TaskList.whole(_read(settings.validation_data, settings))
        self._batch_size = settings.batch_size
        self._usable: RowDataset | None = None

    @property
    def steps_per_epoch(self) -> int:
        return -(-len(self.train) // self._batch_size)

    def batch(self, step: int, seed: int) -> list[Task]:
        """The rows of a step, counted from 1. An epoch's last batch may be smaller."""
        epoch, number = divmod(step - 1, self.steps_per_epoch)
        order = _shuffled(len(self.train), derive_seed(seed, epoch))
        start = number * self._batch_size
        return [self.train[index] for index in order[start : start + self._batch_size]]

    def usable(self, select: Callable[[Sequence[Task]], Iterable[int]]) -> "RowDataset":
        """Returns a copy in which each side has only the positions that `select` yields for it.
        That may take a tokenizer's pass over all rows, so it is done only once."""
        if self._usable is None:
            usable = copy(self)
            usable.train = _at(self.train, select(self.train))
            usable.validation = _at(self.validation, select(self.validation))
            self._usable = usable
        return self._usable

    def validation_overlap(self) -> set[int]:
        """The positions of the validation rows that are also trained on. A split has none."""
        train, rows = self.train, self.validation
        if not isinstance(train, TaskList) or not isinstance(rows, TaskList):
            return set()
        if rows.store is train.store:
            return set()
        index = OverlapIndex(rows.store.fingerprints, rows.indices)
        shared = {each for each, _ in index.pairs(train.fingerprints())}
        return {position for position, each in enumerate(rows.indices) if each in shared}


def validation_size(settings: RowDataSettings, prompts: int) -> int:
    """How many of this many distinct prompts are held out for validation."""
    kind = settings.row_kind
    if settings.validation_data:
        return 0
    if settings.validation_rows is None:
        return min(prompts // kind.validate_one_in, kind.max_validation_prompts)
    return min(settings.validation_rows, prompts // 2)


def split_for_validation(
    rows: Fingerprints, settings: RowDataSettings, earlier: EarlierSplit = NO_EARLIER_SPLIT
) -> Split:
    kind = settings.row_kind
    if not validation_size(settings, len(set(rows.column("prompt")))):
        return Split(range(len(rows)), ())
    if settings.validation_rows:
        split = split_rows(rows, settings.validation_rows, earlier)
    else:
        split = split_rows(rows, 1 / kind.validate_one_in, earlier, kind.max_validation_prompts)
    if not kind.validates_every_row:
        return split
    return Split(split.train, array("q", sorted(set(range(len(rows))).difference(split.train))))


def _read(source: str | HubData, settings: RowDataSettings) -> RowStore:
    kind = settings.row_kind
    reader = open_rows(source, kind.columns, settings.map, settings.image_columns)
    store = RowStore(reader, kind.name, kind.fingerprint, is_split=True)
    if len(left_out := store.left_out) > max_left_out(len(store) + len(left_out)):
        rule = f"{LEFT_OUT_RULE}; a `map` can drop more"
        raise InputError("\n".join([*left_out[:MAX_SHOWN_LEFT_OUT], f"({rule})"]))
    if left_out:
        rows = counted(len(left_out), "row")
        log.warning("left out %s with nothing to learn, such as %s", rows, left_out[0])
    return store


def _at(rows: Sequence[Task], positions: Iterable[int]) -> Sequence[Task]:
    if isinstance(rows, TaskList):
        return TaskList(rows.store, array("q", (rows.indices[each] for each in positions)))
    return [rows[each] for each in positions]


@lru_cache(maxsize=1)
def _shuffled(rows: int, seed: int) -> Sequence[int]:
    return array("q", random.Random(seed).sample(range(rows), rows))
