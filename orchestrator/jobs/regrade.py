"""Grades saved rollouts again, with no model."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

from orchestrator.config.algorithm import OverlongPenalty
from orchestrator.config.environment import EnvironmentConfig
from orchestrator.config.run import GradingConfig
from orchestrator.environments.building import build_environment
from orchestrator.environments.protocol import Environment, Session
from orchestrator.environments.saved_tasks import SavedTasks
from orchestrator.errors import RunError, describe
from orchestrator.grading.triage import grade_all
from orchestrator.heartbeat import beat
from orchestrator.jobs.shared import Shared
from orchestrator.processes.clock import Allowance
from orchestrator.records import Grade, Rollout, Task, settle_failures
from orchestrator.reporting.regrading import Regraded
from orchestrator.sandbox.pool import Sandboxes
from orchestrator.seeding import derive_seed
from orchestrator.training.algorithms.overlong import penalize_overlong

Line = dict[str, Any]
PLAYED = "the environment grades its episodes as it plays them"
ORIGIN = ("set", "stage", "step", "group", "sample", "environment", "task_id")


@dataclass(frozen=True)
class Terms:
    """What the rollouts of one environment, in one stage or set, are graded under."""

    environment: EnvironmentConfig
    """The run's tasks with the new graders, and without tools, which must not run again."""
    is_training: bool
    sampled_under: GradingConfig
    graded_under: GradingConfig
    penalty: OverlongPenalty | None


async def regrade(
    rollouts: Iterator[Line],
    terms_of: Callable[[Line], Terms | None],
    hidden: Sequence[Path],
    report: Callable[[Regraded], None],
) -> None:
    """Reports each rollout, in order. `hidden` is what sandboxes must not see."""
    markers: dict[tuple[str | None, ...], _Marker | None] = {}

    async with Shared() as shared:
        # A step or an evaluation at a time, since a failed reply gets the lowest score among them.
        for _, lines in groupby(rollouts, itemgetter("set", "stage", "step")):
            batch, results = list(lines), dict[int, Grade | str]()
            for source in dict.fromkeys(map(_source, batch)):
                own = {n: saved for n, saved in enumerate(batch) if _source(saved) == source}
                if source not in markers:
                    terms = terms_of(next(iter(own.values())))
                    markers[source] = await _marker(terms, shared, hidden) if terms else None
                marker = markers[source]
                results |= await marker.grade(own) if marker else dict.fromkeys(own, PLAYED)
            for position, saved in enumerate(batch):
                origin, old = {key: saved[key] for key in ORIGIN}, Grade(**saved["grade"])
                if isinstance(result := results[position], str):
                    report(Regraded(**origin, old=old, new=None, skipped=result))
                else:
                    report(Regraded(**origin, old=old, new=result))


def _source(saved: Line) -> tuple[str | None, ...]:
    return saved["set"], None if saved["set"] else saved["stage"], saved["environment"]


async def _marker(terms: Terms, shared: Shared, hidden: Sequence[Path]) -> "_Marker":
    settings = terms.graded_under.sandbox
    sandboxes = shared.get(lambda: Sandboxes(settings, hidden), settings)
    environment = shared.get(
        lambda: build_environment(terms.environment, sandboxes), terms.environment, settings
    )
    await environment.start()
    return _Marker(terms, environment)


class _Marker:
    def __init__(self, terms: Terms, environment: Environment) -> None:
        self.terms = terms
        self._environment = environment
        self._tasks = SavedTasks(environment, terms.is_training)

    async def grade(self, batch: dict[int, Line]) -> dict[int, Grade | str]:
        """For each rollout its new grade, or why it can't be graded."""
        found = {position: self._episode(saved) for position, saved in batch.items()}
        skipped = {position: each for position, each in found.items() if isinstance(each, str)}
        episodes = {position: each for position, each in found.items() if isinstance(each, tuple)}
        width = self.terms.graded_under.rollout.concurrency
        grades = await grade_all(lambda each: self._grade(*each), list(episodes.values()), width)
        return {**skipped, **dict(zip(episodes, settle_failures(grades), strict=True))}

    def _episode(self, saved: Line) -> tuple[Rollout, Task, int] | str:
        beat()
        if not saved["turns"]:
            return "there is no reply"
        if saved.get("failed_operation") not in (None, "grade"):
            return "the episode was interrupted"
        if not (task := self._tasks.find(saved["task_id"], saved["messages"])):
            return "the task is no longer in the data"
        opening = self._environment.check(task)
        if opening and saved["messages"][: len(opening.messages)] != opening.messages:
            return "the task's row no longer gives the same prompt"
        if (group_seed := self._group_seed(saved)) is None:
            return "the run had another seed at the time"
        return Rollout.from_saved(saved), task, group_seed

    async def _grade(self, rollout: Rollout, task: Task, group_seed: int) -> Grade:
        rollout.grade = await self._replay(rollout, task, group_seed)
        if penalty := self.terms.penalty:
            penalize_overlong(rollout, penalty, self.terms.sampled_under.rollout.max_new_tokens)
        return rollout.grade

    def _group_seed(self, saved: Line) -> int | None:
        """It isn't saved, but the rollout's own seed derives from it, and so vouches for it."""
        seed, task = self.terms.sampled_under.seed, (saved["environment"], saved["task_id"])
        names: list[tuple[int | str, ...]]
        if self.terms.is_training:
            repeats = range(1, saved["group"] + 2)  # a task may come several times in a step
            names = [(saved["stage"], saved["step"], *task, n) for n in repeats]
        else:
            names = [("eval", *task)]
        seeds = (derive_seed(own, *each) for each in names for own in (seed, 0))  # 0 if greedy
        return next((s for s in seeds if derive_seed(s, saved["sample"]) == saved["seed"]), None)

    async def _replay(self, rollout: Rollout, task: Task, group_seed: int) -> Grade:
        timeout_s = self.terms.graded_under.rollout.timeout_s
        session = self._environment.open(task, group_seed, rollout.seed)
        assert isinstance(session, Session)
        allowance = Allowance(timeout_s)
        try:
            async with allowance.running():
                await session.prepare()
                for turn in rollout.turns:
                    await session.advance(turn)
                grade = (await session.grade(rollout.messages)).if_finite()
        except RunError:
            raise
        except Exception as error:
            late = f"over rollout.timeout_s ({timeout_s:g})"
            return Grade.error(late if allowance.has_run_out else describe(error))
        finally:
            await session.close()
        return grade
