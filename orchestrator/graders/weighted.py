"""Combines an environment's graders into one reward, their weighted sum."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain

from orchestrator.config.graders import GraderConfig
from orchestrator.errors import GraderError, InputError
from orchestrator.graders.base import BatchGrader, Grader, TaskAttempt
from orchestrator.graders.batches import RetryingBatchGrader, grade_in_batches
from orchestrator.graders.failures import RetryingGrader
from orchestrator.heartbeat import beat
from orchestrator.records import Attempt, Grade, Task, named_score
from orchestrator.sandbox.pool import SandboxPool

NO_GRADER_APPLIES = "no grader applies, since each returned None"


class WeightedGraders:
    """A reply's grade has two parts, which `Grade.joined` adds up: that of `grade`, and that of
    `grade_groups`."""

    def __init__(self, configs: Sequence[GraderConfig], sandboxes: SandboxPool) -> None:
        self._configs = {config.name or config.kind: config for config in configs}
        self._graders: dict[str, Grader] = {
            name: config.build(sandboxes) for name, config in self._configs.items()
        }
        self._weighted = {name for name, config in self._configs.items() if config.weight}
        graders = self._graders.items()
        self._batched = {
            n: RetryingBatchGrader(g) for n, g in graders if isinstance(g, BatchGrader)
        }
        self._retrying = {n: RetryingGrader(g) for n, g in graders if n not in self._batched}

    @property
    def grades_groups(self) -> bool:
        return bool(self._batched)

    def read_columns(self, tasks: Callable[[], Iterable[Task]]) -> None:
        for name, grader in self._graders.items():
            try:
                grader.read_columns(tasks())
            except GraderError as error:
                raise InputError(f"grader `{name}`: {error}") from None

    def check(self, task: Task) -> None:
        for name, grader in self._graders.items():
            with _reporting_origin(name, task):
                grader.check(task)

    async def self_test(self, task: Task) -> None:
        for name, grader in self._graders.items():
            with _reporting_origin(name, task):
                await grader.self_test(task)

    async def start(self) -> None:
        for grader in self._graders.values():
            await grader.start()

    async def grade(self, task: Task, attempt: Attempt) -> Grade:
        """The sum of the graders that score one reply at a time. Raises only `RunError`."""
        grades = {name: await each.grade(task, attempt) for name, each in self._retrying.items()}
        beat()
        return self._total(grades, attempt, self._weighted)

    async def grade_groups(
        self, groups: Sequence[Sequence[TaskAttempt]], with_relative: bool = True
    ) -> list[Grade]:
        """The sum of the batch graders, for each reply in order. Raises only `RunError`."""
        names = [n for n, each in self._configs.items() if with_relative or not each.is_relative]
        batched = {name: self._batched[name] for name in names if name in self._batched}
        weighted = self._weighted.intersection(names)
        grades = await grade_in_batches(batched, groups, weighted)
        return [
            self._total({name: grades[name][number] for name in batched}, attempt, weighted)
            for number, (_, attempt) in enumerate(chain(*groups))
        ]

    def _total(self, grades: dict[str, Grade], attempt: Attempt, weighted: set[str]) -> Grade:
        """If any grader fails, so does the sum, since a part misleads."""
        skipped = {name for name, grade in grades.items() if grade.is_skipped}
        scores = {
            n: g.reward for n, g in grades.items() if g.reward is not None and n not in skipped
        }
        named = {named_score(n, k): v for n, g in grades.items() for k, v in g.components.items()}
        failed = [name for name, grade in grades.items() if grade.status == "failed"]
        unscored = [name for name, grade in grades.items() if grade.reward is None]
        shown = {name: grades[name] for name in [*failed, *unscored] or grades}
        terms = [self._configs[name].weight * value for name, value in scores.items()]
        # A reply in which a penalty or a monitor finds nothing is none the worse for it.
        unread = [n for n, g in grades.items() if g.is_unreadable and self._configs[n].weight > 0]
        total = Grade(
            sum(terms, 0.0),
            detail="; ".join(f"{name}: {g.detail}" for name, g in shown.items() if g.detail),
            components=scores | named,
            traceback=next(filter(None, (grade.traceback for grade in shown.values())), ""),
            failed_components=failed,
            unreadable_components=unread,
            extras={named_score(n, k): v for n, g in grades.items() for k, v in g.extras.items()},
            metrics={k: v for grade in grades.values() for k, v in grade.metrics.items()},
        )
        # A grader of weight 0 is only monitored, so its failure costs the reply only that score.
        if weighted.intersection(failed):
            total = replace(total, reward=min(sum(terms), 0.0), status="failed")
        elif unscored:
            total = replace(total, reward=None, status="error", failed_components=[])
        elif weighted and weighted <= skipped:
            total = replace(total, detail=NO_GRADER_APPLIES, is_skipped=True)
        if relative := [name for name in grades if self._configs[name].is_relative]:
            parts = [self._configs[name].weight * scores.get(name, 0.0) for name in relative]
            total = replace(total, relative=sum(parts))
        if attempt.has_unfinished_thinking:
            return total.if_finite().without_gain(sum(min(term, 0.0) for term in terms))
        return total.if_finite()

    async def close(self) -> None:
        for grader in self._graders.values():
            await grader.close()


@contextmanager
def _reporting_origin(name: str, task: Task) -> Iterator[None]:
    try:
        yield
    except GraderError as error:
        raise InputError(f"{task.origin}: grader `{name}`: {error}") from None
