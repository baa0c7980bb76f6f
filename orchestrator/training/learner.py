"""A model in training, wherever it lives: in the run's own process, or spread over ranks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Concatenate, Literal, NamedTuple, ParamSpec, Protocol, TypeVar

import torch

from orchestrator.config.run import Config
from orchestrator.config.training import TrainingConfig
from orchestrator.models.device import choose_dtype
from orchestrator.models.loading import (
    Model,
    add_lora,
    load_model,
    merged,
    restore_weights,
    save_model,
)
from orchestrator.models.source import ModelSource
from orchestrator.records import Group
from orchestrator.rollout.demonstration import Demonstration
from orchestrator.training.supervised import SupervisedTrainer
from orchestrator.training.trainer import Trainer

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Metrics = dict[str, float | None]

OPTIMIZER = "optimizer/state.safetensors"


@dataclass(frozen=True)
class Recipe:
    """All that it takes to make the same learner in any process."""

    kind: Literal["rl", "sft"]
    config: Config
    training: TrainingConfig
    weights: ModelSource
    lora_seed: int


class Update(NamedTuple):
    metrics: Metrics
    advantages: list[list[float | None]]
    """For each group, one for each of its rollouts."""


class Learner:
    def __init__(self, recipe: Recipe, device: torch.device) -> None:
        self.model = _load_trainable(recipe, device)
        self._trainer = (
            Trainer(self.model, recipe.config)
            if recipe.kind == "rl"
            else SupervisedTrainer(self.model, recipe.training)
        )

    def reinforce(self, groups: Sequence[Group], probe: Group, step: int) -> Update:
        """The logprob gap is measured on `probe` if there is nothing to train on."""
        trainer = self._trainer
        assert isinstance(trainer, Trainer)
        trainer.stopwatch.reset()
        metrics = trainer.step(groups, step)
        if metrics["logprob_gap_max"] is None:
            metrics["logprob_gap_max"] = trainer.logprob_gap(probe.rollouts)
        seconds = trainer.stopwatch.phases("scoring", "forward", "backward", "optimizer")
        advantages = [[rollout.advantage for rollout in group.rollouts] for group in groups]
        return Update(metrics | seconds, advantages)

    def imitate(self, rows: Sequence[Demonstration], step: int) -> Metrics:
        trainer = self._trainer
        assert isinstance(trainer, SupervisedTrainer)
        trainer.stopwatch.reset()
        return trainer.step(rows, step) | trainer.stopwatch.phases(
            "forward", "backward", "optimizer"
        )

    def loss(self, rows: Sequence[Demonstration]) -> float | None:
        assert isinstance(self._trainer, SupervisedTrainer)
        return self._trainer.loss(rows)

    def updates(self) -> int:
        """Those that it has begun, each of which changes the weights."""
        return self._trainer.optimizer.updates

    def save(self, folder: Path, merge: bool = False) -> None:
        """With LoRA, the adapter. To merge that into the weights uses the learner up."""
        save_model(merged(self.model) if merge else self.model, folder)

    def save_checkpoint(self, folder: Path) -> None:
        self.save(folder)
        self._trainer.optimizer.save(folder / OPTIMIZER)

    def restore(self, checkpoint: Path) -> None:
        restore_weights(self.model, checkpoint)
        self._trainer.optimizer.load(checkpoint / OPTIMIZER)


class Learners(Protocol):
    async def call(
        self,
        method: Callable[Concatenate[Learner, Arguments], Result],
        /,
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> Result:
        """Every rank runs it with the same arguments, and this is the first one's result."""

    async def close(self) -> None: ...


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

    async def close(self) -> None:
        """There is no process to end."""


def _load_trainable(recipe: Recipe, device: torch.device) -> Model:
    """With LoRA, a new adapter, or the one that the stage before has left."""
    source, settings = recipe.weights, recipe.config.model
    model = load_model(source.base, device, choose_dtype(settings, device))
    if not settings.lora:
        return model
    model = add_lora(model, settings.lora, source.base.revision, recipe.lora_seed)
    if source.is_adapter:
        restore_weights(model, Path(source.location))
    return model
