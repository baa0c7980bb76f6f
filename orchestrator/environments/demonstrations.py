"""The rows of a supervised stage, and the order in which it meets them."""

import random
from array import array
from collections.abc import Sequence
from functools import lru_cache
from itertools import islice

from orchestrator.config.data import HubData
from orchestrator.config.run import Config
from orchestrator.config.stages import SftStage
from orchestrator.environments.fingerprints import demonstration_fingerprint
from orchestrator.environments.games.solving import won_games
from orchestrator.environments.split import NO_EARLIER, Earlier, split_demonstrations
from orchestrator.environments.task_list import RowStore, TaskList
from orchestrator.records import Task
from orchestrator.seeding import derive_seed
from orchestrator.tables.reader import Table


class Demonstrations:
    def __init__(self, stage: SftStage, config: Config, earlier: Earlier = NO_EARLIER) -> None:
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


def _written(stage: SftStage, earlier: Earlier) -> tuple[Sequence[Task], Sequence[Task]]:
    assert stage.data
    store = _read(stage.data, is_split=True)
    kept, held_out = split_demonstrations(store.fingerprints, stage, earlier)
    return TaskList(store, kept), TaskList(store, held_out)


def _played(stage: SftStage, config: Config) -> tuple[Sequence[Task], Sequence[Task]]:
    """Split by game and not by prompt, since all of Wordle's open alike."""
    assert stage.demonstrations
    games = list(islice(won_games(config.environment, config.seed), stage.demonstrations))
    held_out = stage.held_out(len(games))
    return games[held_out:], games[:held_out]


@lru_cache(maxsize=1)
def _order(rows: int, seed: int) -> Sequence[int]:
    return array("q", random.Random(seed).sample(range(rows), rows))


def _read(source: str | HubData, is_split: bool = False) -> RowStore:
    return RowStore(Table(source, ["messages"]), "sft", demonstration_fingerprint, is_split)
