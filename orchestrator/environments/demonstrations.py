"""The rows of a supervised stage, and the order in which it meets them."""

import random
from array import array
from collections.abc import Sequence
from functools import lru_cache
from itertools import islice

from orchestrator.config.run import Config
from orchestrator.config.section import HubData
from orchestrator.config.stages import SftStage
from orchestrator.data.fingerprints import sft_fingerprint
from orchestrator.data.readers import RowReader
from orchestrator.data.splits import NO_EARLIER_SPLIT, EarlierSplit, split_sft_rows
from orchestrator.data.tasks import RowStore, TaskList
from orchestrator.integrations.games.solving import solver_demonstrations
from orchestrator.records import Task
from orchestrator.seeding import derive_seed


class SftDataset:
    def __init__(
        self, stage: SftStage, config: Config, earlier: EarlierSplit = NO_EARLIER_SPLIT
    ) -> None:
        sides = _written(stage, earlier) if stage.data else _played(stage, config)
        self.train, self.validation = sides
        if stage.validation_data:
            self.validation = TaskList.whole(_read(stage.validation_data))
        self.steps_per_epoch = stage.steps_per_epoch(len(self.train))
        self._batch_size = stage.batch_size

    def batch(self, step: int, seed: int) -> list[Task]:
        """An epoch has each row once, so its last batch may be smaller."""
        epoch, number = divmod(step - 1, self.steps_per_epoch)
        order, start = _order(len(self.train), derive_seed(seed, epoch)), number * self._batch_size
        return [self.train[index] for index in order[start : start + self._batch_size]]


def _written(stage: SftStage, earlier: EarlierSplit) -> tuple[Sequence[Task], Sequence[Task]]:
    assert stage.data
    store = _read(stage.data, is_split=True)
    kept, held_out = split_sft_rows(store.fingerprints, stage, earlier)
    return TaskList(store, kept), TaskList(store, held_out)


def _played(stage: SftStage, config: Config) -> tuple[Sequence[Task], Sequence[Task]]:
    """Split by game and not by prompt, since all of Wordle's open alike."""
    assert stage.demonstrations
    games = list(
        islice(solver_demonstrations(config.environment, config.seed), stage.demonstrations)
    )
    held_out = stage.held_out(len(games))
    return games[held_out:], games[:held_out]


@lru_cache(maxsize=1)
def _order(rows: int, seed: int) -> Sequence[int]:
    return array("q", random.Random(seed).sample(range(rows), rows))


def _read(source: str | HubData, is_split: bool = False) -> RowStore:
    return RowStore(RowReader(source, ["messages"]), "sft", sft_fingerprint, is_split)
