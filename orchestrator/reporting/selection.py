"""Picks saved rollouts, holding no more of them in memory than were asked for."""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Literal

from orchestrator.errors import InputError, did_you_mean
from orchestrator.reporting.readings import reaches
from orchestrator.reporting.transcripts import is_cut
from orchestrator.store.results import Line
from orchestrator.store.run_folder import RunFolder


@dataclass(frozen=True)
class Selection:
    set_name: str | None = None
    """Left out: the training rollouts or, in a run that has none, every set's."""
    stage: str | None = None
    steps: range | None = None
    task: str | None = None
    status: str | None = None
    min_reward: float | None = None
    max_reward: float | None = None
    rank: Literal["best", "worst"] | None = None
    limit: int | None = None

    def admits(self, rollout: Line) -> bool:
        reward = rollout["grade"]["reward"]
        if self.task not in (None, rollout["task_id"]):
            return False
        truncation = "truncated" if is_cut(rollout) else None
        if self.status not in (None, rollout["grade"]["status"], truncation):
            return False
        if reward is None:
            return self.rank is None and self.min_reward is None and self.max_reward is None
        return (self.min_reward is None or reaches(reward, self.min_reward)) and (
            self.max_reward is None or reaches(self.max_reward, reward)
        )


def select(folder: RunFolder, selection: Selection) -> Iterator[Line]:
    """In order of time, but with a limit the newest steps come first. Each rollout gains `set`,
    which is None in training."""
    batches = _batches(folder, selection)
    ordered = reversed(batches) if selection.limit else batches
    rollouts = filter(selection.admits, (each for b in ordered for each in _read(folder, b)))
    if selection.rank and selection.limit:
        extreme = heapq.nlargest if selection.rank == "best" else heapq.nsmallest
        return iter(extreme(selection.limit, rollouts, key=lambda each: each["grade"]["reward"]))
    return islice(rollouts, selection.limit)


def _batches(folder: RunFolder, selection: Selection) -> list[Line]:
    """Found by the lines that sum them up, which in a live run come after the rollouts."""
    batches = [line for line in folder.results.metrics() if line.get("rollouts")]
    if selection.set_name is not None or not batches:
        batches = folder.results.evaluations()
    for key, wanted in (("set", selection.set_name), ("stage", selection.stage)):
        names = {each[key] for each in batches if each.get(key)}
        if wanted is not None and wanted not in names:
            raise InputError(f"no {key} named `{wanted}` has rollouts{did_you_mean(wanted, names)}")
        batches = [each for each in batches if wanted in (None, each.get(key))]
    return [each for each in batches if selection.steps is None or each["step"] in selection.steps]


def _read(folder: RunFolder, batch: Line) -> Iterator[Line]:
    if name := batch.get("set"):
        rollouts = folder.results.evaluation_rollouts(name, batch["step"])
    else:
        rollouts = folder.results.training_rollouts(batch["stage"], batch["step"])
    return ({"set": name} | rollout for rollout in rollouts)
