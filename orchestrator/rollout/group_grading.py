"""Adds the scores of the graders that see a whole group.

They run once every episode has ended. No episode then waits for another while it holds a slot, and
a batch does not depend on the order in which its episodes finished."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

from orchestrator.environments.base import Environment, last_reply
from orchestrator.records import Attempt, Grade, Rollout, Task, TrainerState


@dataclass(frozen=True)
class EndedGroup:
    task: Task
    seed: int
    trainer_state: TrainerState
    rollouts: Sequence[Rollout]

    @property
    def gradable(self) -> list[Rollout]:
        """Leaves out the episodes that broke off, or never had a reply."""
        return [r for r in self.rollouts if r.turns and r.failed_operation in (None, "grade")]

    def attempts(self) -> list[tuple[Task, Attempt]]:
        return [(self.task, self._attempt(rollout)) for rollout in self.gradable]

    def _attempt(self, rollout: Rollout) -> Attempt:
        ids = [token for segment in rollout.segments for token in segment.response_token_ids]
        return Attempt(
            last_reply(rollout.messages) if rollout.completion is None else rollout.completion,
            rollout.messages,
            rollout.token_count,
            self.seed,
            rollout.seed,
            tuple(token for turn in rollout.turns for token in turn.special_tokens),
            token_ids=ids or None,
            trainer_state=self.trainer_state,
        )


async def add_group_grades(
    environment: Environment, groups: Sequence[EndedGroup], retry_delays_s: Sequence[float] = ()
) -> None:
    """Groups that met an outage are graded again after each of the delays."""
    grades = await _grade(environment, groups)
    for delay_s in retry_delays_s:
        if lost := [n for n, own in enumerate(grades) if any(g.reward is None for g in own)]:
            await asyncio.sleep(delay_s)
            again = await _grade(environment, [groups[n] for n in lost])
            for position, own in zip(lost, again, strict=True):
                grades[position] = own
    for group, own in zip(groups, grades, strict=True):
        for rollout, grade in zip(group.gradable, own, strict=True):
            rollout.grade = rollout.grade.joined(grade)


async def _grade(environment: Environment, groups: Sequence[EndedGroup]) -> list[list[Grade]]:
    attempts = [group.attempts() for group in groups]
    grades = iter(await environment.grade_groups(attempts))
    return [list(islice(grades, len(own))) for own in attempts]
