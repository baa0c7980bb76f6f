"""A model in training, wherever it lives: in the run's own process, or spread over ranks."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Concatenate, NamedTuple, ParamSpec, Protocol, TypeVar

import torch

from orchestrator.models.profiling import profiled
from orchestrator.records import Group, Rollout
from orchestrator.rollout.demonstrations import Demonstration
from orchestrator.training import distributed
from orchestrator.training.fsdp import hold
from orchestrator.training.reference import GivenReference, Scores
from orchestrator.training.spec import TrainerSpec
from orchestrator.training.supervised import SupervisedTrainer
from orchestrator.training.trainer import Trainer

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Metrics = dict[str, float | None]

OPTIMIZER = "optimizer/state.safetensors"


class Update(NamedTuple):
    metrics: Metrics
    advantages: list[list[float | None]]
    """For each group, one for each of its rollouts."""


class Learner:
    def __init__(self, recipe: TrainerSpec, device: torch.device) -> None:
        self._recipe, self._device = recipe, device
        self._holding = hold(recipe, device)
        self.model = self._holding.model
        self._given = GivenReference(device)
        self._trainer = self._new_trainer()

    def reinforce(
        self, groups: Sequence[Group], probe: Group, step: int, reference: Scores | None = None
    ) -> Update:
        """The logprob gap is measured on `probe` if there is nothing to train on. `reference` is
        from a reference model that is apart."""
        trainer = self._trainer
        assert isinstance(trainer, Trainer)
        self._given.take(groups, reference or {})
        trainer.stopwatch.reset()
        with self._profiled_if_due(step):
            metrics = trainer.step(groups, step)
        if metrics["logprob_gap_max"] is None:
            metrics |= trainer.logprob_gap(probe.rollouts)
        seconds = trainer.stopwatch.phases("scoring", "forward", "backward", "optimizer")
        advantages = [[rollout.advantage for rollout in group.rollouts] for group in groups]
        return Update(metrics | seconds, advantages)

    def logprob_gap(self, rollouts: Sequence[Rollout]) -> float | None:
        """The mean for a token, between the sampler's logprobs and those of the present weights."""
        assert isinstance(self._trainer, Trainer)
        return self._trainer.logprob_gap(rollouts)["logprob_gap_mean"]

    def imitate(self, rows: Sequence[Demonstration], step: int) -> Metrics:
        trainer = self._trainer
        assert isinstance(trainer, SupervisedTrainer)
        trainer.stopwatch.reset()
        with self._profiled_if_due(step):
            metrics = trainer.step(rows, step)
        return metrics | trainer.stopwatch.phases("forward", "backward", "optimizer")

    def loss(self, rows: Sequence[Demonstration]) -> float | None:
        assert isinstance(self._trainer, SupervisedTrainer)
        return self._trainer.loss(rows)

    def updates(self) -> int:
        """Those that it has begun, each of which changes the weights."""
        return self._trainer.optimizer.updates

    def save(self, folder: Path, merge: bool = False) -> None:
        """With LoRA, the adapter. To merge that into the weights uses the learner up."""
        self._holding.save(folder, merge)

    def save_checkpoint(self, folder: Path) -> None:
        self.save(folder)
        self._holding.save_optimizer(self._trainer.optimizer, folder / OPTIMIZER)

    def restore(self, checkpoint: Path) -> None:
        self._holding.restore(checkpoint)
        self._trainer.optimizer.load(checkpoint / OPTIMIZER)

    def make_room(self) -> None:
        """For a sampler on the same GPUs, which can't use what torch has cached here."""
        torch.cuda.empty_cache()

    def _new_trainer(self) -> Trainer | SupervisedTrainer:
        recipe = self._recipe
        if recipe.kind == "sft":
            return SupervisedTrainer(self.model, recipe.training)
        holds_reference = recipe.config.algorithm.kl_coef and not recipe.is_reference_apart
        reference = self._holding.reference() if holds_reference else self._given
        return Trainer(self.model, recipe.config, reference)

    def _profiled_if_due(self, step: int) -> AbstractContextManager[None]:
        folder = self._recipe.profile
        if (
            folder
            and step == self._recipe.training.profile_step
            and distributed.current_rank() == 0
        ):
            return profiled(step, folder, self._device)
        return nullcontext()


class Learners(Protocol):
    async def call(
        self,
        method: Callable[Concatenate[Learner, Arguments], Result],
        /,
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> Result:
        """Every rank runs it with the same arguments, and this is the first one's result."""


@dataclass(frozen=True)
class InProcess:
    learner: Learner

    async def call(
        self,
        method: Callable[Concatenate[Learner, Arguments], Result],
        /,
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> Result:
        return method(self.learner, *arguments, **keywords)
