"""On-policy distillation: a frozen teacher scores the student's own tokens, and each token's
advantage is the teacher's logprob minus the student's.

Both logprobs are taken at temperature 1, since a server gives no others. At a sampling temperature
T, that difference is T times the one between the two tempered distributions, plus a term that does
not depend on the token. So the expected gradient is T times that of the per-token KL from the
tempered student to the tempered teacher, and at any T it vanishes where the two models agree.
"""

import time
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from orchestrator.algorithms.advantage_source import Advantages, AdvantageSource, StepBatch
from orchestrator.algorithms.teachers import MIN_LOGPROB, Teacher
from orchestrator.records import Rollout
from orchestrator.training.datum import Datum, finite_or_none
from orchestrator.training.trainer import Trainer


class Comparison(NamedTuple):
    """What the two models say of one rollout's trained tokens."""

    rollout: Rollout
    student: list[float]
    teacher: list[float]

    @property
    def log_ratios(self) -> list[float]:
        """On samples of temperature 1, each is an unbiased estimate of the KL at its position."""
        pairs = zip(self.student, self.teacher, strict=True)
        return [max(ours, MIN_LOGPROB) - theirs for ours, theirs in pairs]


async def compare(
    student: Trainer, teacher: Teacher, rollouts: Sequence[Rollout]
) -> list[Comparison]:
    """Leaves out the rollouts without a reply. The student's logprobs are the trainer's, because
    the sampler's are tempered, may be stale, and round differently from the teacher's."""
    sampled = [rollout for rollout in rollouts if rollout.token_count]
    theirs = await teacher.logprobs(sampled)
    ours = await student.forward([Datum.from_segments(each.segments) for each in sampled])
    return list(map(Comparison, sampled, (output.logprobs for output in ours), theirs))


class Distillation(AdvantageSource):
    def __init__(self, student: Trainer, teacher: Teacher, coef: float) -> None:
        self._student, self.teacher, self._coef = student, teacher, coef

    async def estimate(self, batch: StepBatch) -> Advantages:
        started = time.perf_counter()
        rollouts = [rollout for group in batch.groups for rollout in group.rollouts]
        compared = await compare(self._student, self.teacher, rollouts)
        batch.seconds += time.perf_counter() - started
        ratios = [ratio for each in compared for ratio in each.log_ratios]
        return Advantages(
            [(each.rollout, [-self._coef * r for r in each.log_ratios]) for each in compared],
            {"teacher_kl": finite_or_none(fmean(ratios)) if ratios else None},
        )
