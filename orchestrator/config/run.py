"""The whole config, and the defaults that cross sections."""

from collections.abc import Iterator
from typing import Annotated, Self

from pydantic import Field, model_validator

from orchestrator.config.algorithm import AlgorithmConfig
from orchestrator.config.environment import DatasetConfig, Environments, PromptedConfig
from orchestrator.config.evaluation import EvaluationConfig
from orchestrator.config.graders import GraderConfig
from orchestrator.config.model import ModelConfig
from orchestrator.config.placement import ComputeConfig, TopologyConfig
from orchestrator.config.rollout import RolloutConfig
from orchestrator.config.sandbox import SandboxConfig
from orchestrator.config.section import Section, Text, left_out
from orchestrator.config.stages import SftStage
from orchestrator.config.training import TrainingConfig

GSPO_UPDATES_PER_STEP = 4


class GradingConfig(Section):
    """A config that may lack a model, which is enough to grade given completions."""

    name: Annotated[Text, Field(max_length=200)] = "run"
    """Names the run and its folder. Left out: the config file's name."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """With the config and the machine, it fixes the run bit for bit on a CPU."""
    model: ModelConfig | None = None
    algorithm: AlgorithmConfig = left_out()
    environment: Environments = []
    """The tasks: one `[environment]`, or several `[[environment]]`."""
    stages: list[SftStage] = []
    """What runs, in order. Left out: one stage of RL."""
    rollout: RolloutConfig = left_out()
    training: TrainingConfig = left_out()
    evaluation: EvaluationConfig = left_out()
    sandbox: SandboxConfig = left_out()
    compute: ComputeConfig = left_out()
    topology: TopologyConfig = left_out()
    tags: dict[str, str | bool | int | float] = {}
    """Your own labels, which are copied into the summary."""

    @property
    def set_names(self) -> list[str]:
        """The evaluation sets: each environment's held-out tasks, then the named ones."""
        return [env.label for env in self.environment if env.has_tasks] + [
            evaluation_set.name for evaluation_set in self.evaluation.sets
        ]

    @property
    def runs_rl(self) -> bool:
        has_tasks = any(environment.has_training_tasks for environment in self.environment)
        return has_tasks and not self.stages and self.topology.engine != "openai"

    @property
    def max_turns(self) -> int:
        """The most that an episode can really have."""
        is_single_turn = all(isinstance(each, PromptedConfig) for each in self.environment)
        return 1 if is_single_turn else self.rollout.max_turns

    @property
    def training_gpus(self) -> int:
        is_split = self.topology.type != "colocated"
        return (self.topology.gpus_for_training if is_split else self.compute.gpu_count) or 0

    @property
    def inference_gpus(self) -> int:
        is_split = self.topology.type != "colocated"
        return (self.topology.gpus_for_inference if is_split else self.compute.gpu_count) or 0

    def grader_lists(self) -> Iterator[tuple[str, list[GraderConfig]]]:
        """Each with its key."""
        for number, environment in enumerate(self.environment):
            if isinstance(environment, PromptedConfig):
                yield f"environment.{number}.graders", environment.graders
        for number, each in enumerate(self.evaluation.sets):
            if each.graders:
                yield f"evaluation.sets.{number}.graders", each.graders

    @model_validator(mode="after")
    def _fill_in_defaults(self) -> Self:
        evaluation = self.evaluation
        if (
            self.algorithm.name == "gspo"
            and "updates_per_step" not in self.training.model_fields_set
        ):
            self.training.updates_per_step = GSPO_UPDATES_PER_STEP
        if evaluation.max_new_tokens is None:
            evaluation.max_new_tokens = self.rollout.max_new_tokens
        if evaluation.stop is None:
            evaluation.stop = self.rollout.stop
        evaluation.sets = [
            each.model_copy(update=dict(evaluation.measurement(each))) for each in evaluation.sets
        ]
        for environment in self.environment:
            if isinstance(environment, DatasetConfig) and not environment.eval:
                environment.held_out = environment.held_out or evaluation.instances
        return self


class Config(GradingConfig):
    """One run of rlrun."""

    model: ModelConfig
