"""The whole config: defaults that cross sections, and the rules that do."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from orchestrator.config.algorithm import AlgorithmConfig
from orchestrator.config.environment import DatasetConfig, Environments
from orchestrator.config.evaluation import EvaluationConfig
from orchestrator.config.model import ModelConfig
from orchestrator.config.placement import ComputeConfig, SandboxConfig, TopologyConfig
from orchestrator.config.rollout import RolloutConfig
from orchestrator.config.section import Section, Text, require_distinct
from orchestrator.config.stages import SftStage
from orchestrator.config.training import TrainingConfig
from orchestrator.errors import did_you_mean

GSPO_UPDATES_PER_STEP = 4


class GradingConfig(Section):
    """A config that may lack a model, which is enough to grade given completions."""

    name: Annotated[Text, Field(max_length=200)] = "run"
    """Left out: the config file's name."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    model: ModelConfig | None = None
    algorithm: AlgorithmConfig = Field(default_factory=AlgorithmConfig)
    environment: Environments = []
    stages: list[SftStage] = []
    rollout: RolloutConfig = Field(default_factory=RolloutConfig)
    training: TrainingConfig = Field(default_factory=TrainingConfig)
    evaluation: EvaluationConfig = Field(default_factory=EvaluationConfig)
    sandbox: SandboxConfig = Field(default_factory=SandboxConfig)
    compute: ComputeConfig = Field(default_factory=ComputeConfig)
    topology: TopologyConfig = Field(default_factory=TopologyConfig)
    tags: dict[str, str | bool | int | float] = {}


class Config(GradingConfig):
    model: ModelConfig

    @property
    def set_names(self) -> list[str]:
        """The evaluation sets: each environment's held-out tasks, then the named ones."""
        return [env.label for env in self.environment if env.has_tasks] + [
            evaluation_set.name for evaluation_set in self.evaluation.sets
        ]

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

    @model_validator(mode="after")
    def _batch_divides(self) -> Self:
        size, updates = self.rollout.batch_size, self.training.updates_per_step
        if size % updates:
            nearby = range(max(1, updates - 64), updates + 64)
            fits = sorted((n for n in nearby if size % n == 0), key=lambda n: abs(n - updates))
            suggestion = " or ".join(map(str, fits[:2] or [1]))
            raise ValueError(
                f"training.updates_per_step: {updates} does not divide the {size} rollouts of a "
                f"step (prompts_per_step x group_size); {suggestion} would"
            )
        return self

    @model_validator(mode="after")
    def _penalty_fits(self) -> Self:
        penalty, limit = self.algorithm.overlong_penalty, self.rollout.max_new_tokens
        if penalty and penalty.buffer_tokens > limit:
            raise ValueError(
                f"algorithm.overlong_penalty.buffer_tokens: {penalty.buffer_tokens} is more than "
                f"rollout.max_new_tokens ({limit})"
            )
        return self

    @model_validator(mode="after")
    def _evaluation_is_coherent(self) -> Self:
        require_distinct(self.set_names, "evaluation sets or environments")
        self.evaluation.refuse_idle_sampling("evaluation")
        for each in self.evaluation.sets:
            each.refuse_idle_sampling(f"evaluation set `{each.name}`")
        gate = self.evaluation.gate
        if gate and gate.set and gate.set not in self.set_names:
            hint = did_you_mean(gate.set, self.set_names)
            raise ValueError(f"evaluation.gate.set: no set is named `{gate.set}`{hint}")
        return self
