"""Adds the scores of an environment's graders to its own reward, for every kind of environment.

The graders that see a whole group run once every episode has ended. No episode then waits for
another while it holds a slot, and a batch does not depend on the order in which its episodes
finished."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

from orchestrator.config.rollout import DEFAULT_CONCURRENCY
from orchestrator.environments.base import Environment, last_reply
from orchestrator.graders.base import TaskAttempt
from orchestrator.graders.environment import EnvironmentGraders
from orchestrator.records import Attempt, Grade, Rollout, Task, TrainerState
from orchestrator.redaction import redact
from orchestrator.rollout.episode import Episode, EpisodeResult, SessionError
from orchestrator.runtime.concurrency import map_concurrently

GradeGroups = Callable[[Sequence[Sequence[TaskAttempt]]], Awaitable[list[Grade]]]


async def add_grades(episode: Episode, result: EpisodeResult, gives_reward: bool) -> None:
    """Runs the graders that score one reply at a time, in what is left of the episode's time."""
    request = result.request
    graders = request.environment.graders
    for rollout in (each for each in result.rollouts if each.turns and not result.error):
        own = rollout.grade
        if (graders and graders.has_own_reward) or request.environment.has_group_rewards:
            has_none = not gives_reward and not any(turn.reward for turn in rollout.turns)
            rollout.own_grade = replace(own, is_skipped=has_none)
        if not graders:
            continue
        try:
            rollout.grade = await episode.wait_for(
                "grade", graded(graders, request.task, request.group_seed, rollout, own)
            )
        except SessionError as error:
            result.break_off(error, (rollout.seat,))
            return


async def graded(
    graders: EnvironmentGraders, task: Task, group_seed: int, rollout: Rollout, own: Grade
) -> Grade:
    """The environment's `own` grade, with the graders that score one reply at a time."""
    if own.reward is None:
        return own
    grade = await graders.grade(task, _attempt(rollout, group_seed))
    return graders.joined(own, _as_earned(grade, rollout))


def _attempt(rollout: Rollout, group_seed: int) -> Attempt:
    return Attempt(
        last_reply(rollout.messages) if rollout.completion is None else rollout.completion,
        rollout.messages,
        rollout.token_count,
        group_seed,
        rollout.seed,
        tuple(token for turn in rollout.turns for token in turn.special_tokens),
    )


def _as_earned(grade: Grade, rollout: Rollout) -> Grade:
    """What an agent prints need not show that the model's thinking never ended."""
    grade = replace(grade, detail=redact(grade.detail))
    return grade.without_gain() if rollout.turns[-1].has_unfinished_thinking else grade


@dataclass(frozen=True)
class EndedGroup:
    task: Task
    seed: int
    trainer_state: TrainerState
    rollouts: Sequence[Rollout]
    is_evaluation: bool = False

    @property
    def gradable(self) -> list[Rollout]:
        """Leaves out the episodes that broke off, or never had a reply."""
        return [r for r in self.rollouts if r.turns and r.failed_operation in (None, "grade")]

    def attempts(self) -> list[TaskAttempt]:
        return [(self.task, self._attempt(rollout)) for rollout in self.gradable]

    def _attempt(self, rollout: Rollout) -> Attempt:
        ids = [token for segment in rollout.segments for token in segment.response_token_ids]
        return replace(
            _attempt(rollout, self.seed),
            token_ids=ids or None,
            trainer_state=self.trainer_state,
            prompt_length=prompt_length(rollout),
            turns=rollout.turns,
            grade=rollout.grade,
        )


def prompt_length(rollout: Rollout) -> int:
    """How many messages come before the first reply. A prompt may hold examples of replies, so the
    model's own are counted from the end."""
    messages, turns = rollout.messages, rollout.turns
    first_context = [turn for turn in turns if turn.context_start == turns[0].context_start]
    end = turns[len(first_context)].context_start if len(first_context) < len(turns) else None
    replies = [n for n, each in enumerate(messages[:end]) if each["role"] == "assistant"]
    return min(replies[-len(first_context) :], default=0)


async def add_group_grades(
    environment: Environment, groups: Sequence[EndedGroup], retry_delays_s: Sequence[float] = ()
) -> None:
    """Groups that met an outage are graded again after each of the delays. An evaluation gets no
    relative scores."""
    if environment.has_group_rewards:
        add = partial(_add_own_group_reward, environment)
        await map_concurrently(add, groups, DEFAULT_CONCURRENCY)
    if not (graders := environment.graders) or not graders.grades_groups:
        return
    for is_evaluation in {group.is_evaluation for group in groups}:
        own = [group for group in groups if group.is_evaluation == is_evaluation]
        grade_groups = partial(graders.grade_groups, with_relative=not is_evaluation)
        grades = await _grade(grade_groups, own)
        for delay_s in retry_delays_s:
            if lost := [n for n, each in enumerate(grades) if any(g.reward is None for g in each)]:
                await asyncio.sleep(delay_s)
                again = await _grade(grade_groups, [own[n] for n in lost])
                for position, each in zip(lost, again, strict=True):
                    grades[position] = each
        for group, each in zip(own, grades, strict=True):
            for rollout, grade in zip(group.gradable, each, strict=True):
                rollout.grade = rollout.grade.joined(_as_earned(grade, rollout))


async def _grade(grade_groups: GradeGroups, groups: Sequence[EndedGroup]) -> list[list[Grade]]:
    attempts = [group.attempts() for group in groups]
    grades = iter(await grade_groups(attempts))
    return [list(islice(grades, len(own))) for own in attempts]


async def _add_own_group_reward(environment: Environment, group: EndedGroup) -> None:
    rollouts = [] if group.is_evaluation else group.gradable
    grades = await environment.grade_group([each.seed for each in rollouts]) if rollouts else []
    environment.forget([each.seed for each in group.rollouts])
    for rollout, given in zip(rollouts, grades, strict=True):
        grade = _as_earned(replace(given, relative=given.reward), rollout)
        if own := rollout.own_grade:
            rollout.own_grade = replace(own.joined(grade), is_skipped=own.is_skipped)
        graders = environment.graders
        rollout.grade = rollout.grade.joined(graders.named_apart(grade) if graders else grade)
