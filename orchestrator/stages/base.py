"""What a kind of stage implements.

A stage that trains is a `TrainingStage`, which holds its config keys, and a `TrainingMethod`,
which supplies batches and updates the models. The loop in `loop.py` does everything else. A stage
that does not train is a `StandaloneStage`.

Validation imports every kind that a config names, so this module and the kinds' own import torch
only inside functions.
"""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NamedTuple, TypeVar

from orchestrator.config.checks import Access, CheckContext, requires
from orchestrator.config.issues import Issue
from orchestrator.config.section import Product
from orchestrator.config.settings import Settings
from orchestrator.config.stages import POLICY, TASKS, ModelRole, StageConfig
from orchestrator.config.training import ALTERNATIVES, TrainingConfig
from orchestrator.errors import RunError
from orchestrator.records import Group

if TYPE_CHECKING:
    from orchestrator.planning.plan import Job
    from orchestrator.rollout.collector import RolloutCollector
    from orchestrator.stages.models import Sampler
    from orchestrator.stages.resources import Resources
    from orchestrator.store.run_folder import TrainProgress
    from orchestrator.training.spec import TrainerSpec
    from orchestrator.training.trainer import Trainer

Batch = TypeVar("Batch")

REQUIRED_METRICS = ("loss", "grad_norm", "learning_rate", "skipped_updates")
"""The logger and the reports read these from every step."""


@dataclass(frozen=True)
class TrainingContext:
    """What the loop gives a method, once the models are loaded and a checkpoint is restored."""

    job: "Job"
    resources: "Resources"
    trainers: "Mapping[str, Trainer]"
    """One for each of the stage's `roles`, by name."""
    sampler: "Sampler | None"
    """Set if the stage `samples_rollouts`. The loop sends it the new weights after each step."""
    start: "TrainProgress"
    """Where the stage resumes. In a new run, both counts are 0, and there is no state."""
    _state_getters: dict[str, Callable[[], Any]] = field(default_factory=dict, init=False)

    @property
    def settings(self) -> Settings:
        """The run's settings, with the stage's overrides."""
        return self.resources.settings

    @property
    def policy(self) -> "Trainer":
        return self.trainers[POLICY.name]

    def keep_state(self, name: str, getter: Callable[[], Any]) -> None:
        """Has checkpoints keep the JSON data that `getter` returns after their step. A resume finds
        it in `start.state`, under this name."""
        self._state_getters[name] = getter

    def state(self) -> dict[str, Any]:
        """Returns a copy, since a checkpoint may be saved when the next step has begun."""
        state = {}
        for name, getter in self._state_getters.items():
            value = getter()
            try:
                state[name] = json.loads(json.dumps(value))
            except (TypeError, ValueError, RecursionError) as error:
                raise RunError(f"the state `{name}` must be JSON data: {error}") from None
        return state

    def rollout_collector(
        self, has_signal: Callable[[Group], bool] | None = None
    ) -> "RolloutCollector":
        """Makes a collector that samples and grades groups as `[rollout]` says, and continues
        from where the stage resumes. The method must close it in `aclose`. By default, a group
        has signal if its rewards differ."""
        from orchestrator.rollout.collector import RolloutCollector

        if self.sampler is None:
            raise RunError("to collect rollouts, the stage must set `samples_rollouts = True`")
        collector = RolloutCollector(
            self.job.name,
            self.settings.model_copy(update={"training": self.policy.spec.training}),
            self.resources.environments,
            self.sampler.runner,
            self.resources.episode_limits(self.settings.rollout),
            self.resources.progress,
            self.start.tasks_drawn,
            has_signal,
            self.start.state.get("curriculum"),
            self.resources.resolved.is_control,
        )
        self.keep_state("curriculum", collector.state)
        return collector


@dataclass(frozen=True)
class StepOutput:
    """What a method reports about one step."""

    metrics: Mapping[str, float | None]
    """For `metrics.jsonl`. It must include those of the trainer's `UpdateResult.metrics()`."""
    groups: Sequence[Group] = ()
    """The rollouts that the step sampled. They are saved, and their metrics are added."""
    tasks_drawn: int = 0
    """A position in the data. A checkpoint keeps it, and a resume gets it in `context.start`."""
    has_signal: bool | None = None
    """Whether a step with rollouts had something to learn from, for `rollout.max_no_signal_steps`.
    By default it had, unless no group had signal and the gradient was 0."""

    def __post_init__(self) -> None:
        # A line that reached `metrics.jsonl` without these would break every later report.
        if missing := [name for name in REQUIRED_METRICS if name not in self.metrics]:
            raise RunError(
                f"the step's metrics lack `{missing[0]}`; start from those of the trainer's "
                "update, as in `StepOutput(result.metrics() | own_metrics)`"
            )
        for name, value in self.metrics.items():
            if not isinstance(value, int | float | None):
                raise RunError(
                    f"the metric `{name}` has the type {type(value).__name__}; "
                    "convert it with `float`"
                )


class HeldOutRow(NamedTuple):
    prompt: str
    """An id that is the same in every run. Rows that share it count once in an interval."""
    figures: Mapping[str, float]
    """By the keys of the stage's `figures` and of their baselines."""
    is_trained_on: bool = False


class Validation(NamedTuple):
    """What a method measures on the rows that it holds out."""

    loss: float | None = None
    rows: Sequence[HeldOutRow] = ()

    def metrics(self, suffix: str = "") -> dict[str, Any]:
        """Its keys in a line of `metrics.jsonl`, where a resume rewinds them with their step."""
        loss = {f"validation_loss{suffix}": self.loss}
        if not self.rows:
            return loss
        columns = {key: [row.figures[key] for row in self.rows] for key in self.rows[0].figures}
        held_out = {
            "prompts": [row.prompt for row in self.rows],
            "overlap": sorted({row.prompt for row in self.rows if row.is_trained_on}),
            "figures": {
                key: [float(value) if math.isfinite(value) else None for value in values]
                for key, values in columns.items()
            },
        }
        return loss | {f"held_out{suffix}": held_out}


class TrainingMethod(ABC, Generic[Batch]):
    """Supplies the batches of a stage, and updates its models on them.

    For a resumed run to equal an uninterrupted one, a step may depend only on its number, the
    models, `tasks_drawn` and the state that it keeps with `context.keep_state`. The global random
    generators are seeded anew before each step.
    """

    @abstractmethod
    async def batch(self, step: int) -> Batch:
        """Returns the batch for a step. Steps count from 1. A signal may cancel this call."""

    @abstractmethod
    async def update(self, batch: Batch, step: int) -> StepOutput:
        """Trains on the batch. A signal waits until this has returned."""

    async def validation_loss(self) -> float | None:
        """Is called before the first step, at each evaluation and after the last step. The
        checkpoint with the lowest value is kept as the best."""
        return None

    async def validate(self, step: int) -> Validation:
        """Override this in place of `validation_loss` to report the stage's `figures` too. `step`
        counts the steps done. A sampler may be asleep, and still lack that step's weights."""
        return Validation(await self.validation_loss())

    async def aclose(self) -> None:
        """Stops any work in the background, however the stage ends."""


class TrainingStage(StageConfig):
    """The base class of every kind of stage that trains."""

    @abstractmethod
    def build(self, context: TrainingContext) -> TrainingMethod[Any]: ...

    def schedule(self, resources: "Resources") -> TrainingConfig:
        """Returns the `[training]` settings to use. Override it if the data decide the steps."""
        settings = resources.settings
        environments = resources.environments if settings.training.epochs else []
        tasks = sum(len(each.train_tasks) for each in environments)
        steps = self.count_steps(settings, {TASKS: tasks})
        assert steps
        return settings.training.scheduled(steps)

    def tokenizer_saver(self, resources: "Resources") -> Callable[[Path], object]:
        """Returns what writes the tokenizer beside the weights, and into each checkpoint."""
        return resources.renderer.save

    def trainer_spec(self, role: ModelRole, policy: "TrainerSpec") -> "TrainerSpec":
        """Says how to load the model of a role. One without a `source` starts as the policy."""
        from orchestrator.models.source import ModelSource

        spec = replace(policy, frozen=not role.is_trained, has_value_head=role.has_value_head)
        if role.learning_rate is not None:
            training = spec.training.model_copy(update={"learning_rate": role.learning_rate})
            spec = replace(spec, training=training)
        if role.source:
            return replace(spec, model=role.source, weights=ModelSource.of(role.source))
        return spec

    @requires(Access.CONFIG)
    def check_roles(self, context: CheckContext) -> Iterator[Issue]:
        if not any(r.name == POLICY.name and r.is_trained for r in self.roles(context.settings)):
            yield context.error(".kind", f"`{self.label}.roles` must include `POLICY`")

    @requires(Access.CONFIG)
    def check_length(self, context: CheckContext) -> Iterator[Issue]:
        training, key = context.settings.training, "training.epochs"
        for unused, other in ALTERNATIVES.items():
            if unused in training.model_fields_set and getattr(training, other) is not None:
                message = f"has no effect when `{other}` is set; remove one of them"
                yield context.error(f"training.{unused}", message, f"training.{other}")
        if not (training.epochs and context.trains) or self.counts_epochs:
            return
        if not self.samples_rollouts:
            message = f"a stage of kind `{self.label}` does not count epochs; set training.steps"
            yield context.error(key, message, ".kind")
            return
        for number, environment in enumerate(context.settings.environment):
            if environment.is_endless:
                message = (
                    f"`{environment.label}` makes a new task from every seed, so a pass over its "
                    "tasks has no end; set training.steps instead"
                )
                yield context.error(key, message, f"environment.{number}")

    def _check_warmup(self, context: CheckContext) -> Iterator[Issue]:
        training = context.settings.training
        if not training.epochs and training.warmup_steps > training.steps:
            message = f"{training.warmup_steps} is more than `steps`; use {training.steps} or less"
            yield context.error("training.warmup_steps", message, "training.steps")


class StandaloneStage(StageConfig):
    """The base class of the kinds of stage that do not train, and so run outside the loop."""

    trains = False
    produces: ClassVar[Product | None] = None

    @abstractmethod
    async def run(self, job: "Job", resources: "Resources") -> None: ...
