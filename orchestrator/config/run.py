"""The whole config, and the defaults that cross sections."""

from collections.abc import Iterator
from typing import Annotated, Any, Self

from pydantic import Field, ModelWrapValidatorHandler, model_validator

from orchestrator.config.algorithm import AlgorithmConfig
from orchestrator.config.environment import Environments
from orchestrator.config.environments.base import USUAL_TURNS, RowsConfig
from orchestrator.config.environments.prompted import PromptedConfig
from orchestrator.config.environments.synth import SynthConfig
from orchestrator.config.evaluation import EvaluationConfig
from orchestrator.config.graders import GraderConfig
from orchestrator.config.merging import overrides_of, stage_document
from orchestrator.config.model import ModelConfig
from orchestrator.config.placement import ComputeConfig, TopologyConfig
from orchestrator.config.rollout import RolloutConfig
from orchestrator.config.sandbox import SandboxConfig
from orchestrator.config.section import Section, Text, left_out
from orchestrator.config.staged import Staged
from orchestrator.config.stages import EvaluateStage, RlStage, SftStage, Stage
from orchestrator.config.sweep import SweepConfig
from orchestrator.config.tracking import TrackingConfig
from orchestrator.config.training import TrainingConfig

GSPO_UPDATES_PER_STEP = 4
USUAL_IMPORTANCE_CAP = 2.0
MAX_STAGES = 100
RL, EVALUATE = RlStage.model_construct(kind="rl"), EvaluateStage.model_construct(kind="evaluate")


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
    rollout: RolloutConfig = left_out()
    training: TrainingConfig = left_out()
    evaluation: EvaluationConfig = left_out()
    sandbox: SandboxConfig = left_out()
    compute: ComputeConfig = left_out()
    topology: TopologyConfig = left_out()
    tracking: TrackingConfig = left_out()
    stages: Annotated[list[Stage], Field(max_length=MAX_STAGES)] = []
    """What runs, in order, each from the weights of the one before. Left out: one stage of RL."""
    sweep: SweepConfig | None = None
    tags: dict[str, str | bool | int | float] = {}
    """Your own labels, which are copied into the summary."""
    _staged: list[Staged[Self]] | None = None

    @property
    def staged(self) -> list[Staged[Self]]:
        return self._staged or [Staged("rl", RL, self)]

    @property
    def views(self) -> list[Staged[Self]]:
        """Every set of settings that some job runs under: first the one that measures the run's
        own sets."""
        if not self.stages:
            return self.staged
        return [Staged("", EVALUATE, self.model_copy(update={"stages": [EVALUATE]})), *self.staged]

    @property
    def has_rl_stage(self) -> bool:
        return not self.stages or any(stage.kind == "rl" for stage in self.stages)

    @property
    def sft_stages(self) -> list[tuple[str, SftStage]]:
        """Each with its key."""
        stages = enumerate(self.stages)
        return [(f"stages.{n}", stage) for n, stage in stages if isinstance(stage, SftStage)]

    @property
    def set_names(self) -> list[str]:
        """The evaluation sets: each environment's held-out tasks, then the named ones."""
        return [env.label for env in self.environment if env.has_tasks] + [
            evaluation_set.name for evaluation_set in self.evaluation.sets
        ]

    @property
    def runs_rl(self) -> bool:
        has_tasks = any(environment.has_training_tasks for environment in self.environment)
        return has_tasks and self.has_rl_stage and self.topology.engine != "openai"

    @property
    def max_turns(self) -> int:
        """The most that an episode can really have."""
        is_single_turn = all(each.is_single_turn for each in self.environment) and not any(
            each.tools for each in self.evaluation.sets
        )
        return 1 if is_single_turn else self.rollout.max_turns

    @property
    def importance_cap(self) -> float | None:
        may_differ = self.rollout.max_staleness or self.topology.engine == "vllm"
        return self.algorithm.importance_cap or (USUAL_IMPORTANCE_CAP if may_differ else None)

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
        if "max_turns" not in self.rollout.model_fields_set:
            usual = [USUAL_TURNS for each in evaluation.sets if each.tools]
            self.rollout.max_turns = max([1, *usual, *(e.usual_turns for e in self.environment)])
        if evaluation.max_new_tokens is None:
            evaluation.max_new_tokens = self.rollout.max_new_tokens
        if evaluation.stop is None:
            evaluation.stop = self.rollout.stop
        evaluation.sets = [
            each.model_copy(update=dict(evaluation.measurement(each))) for each in evaluation.sets
        ]
        for environment in self.environment:
            if isinstance(environment, RowsConfig) and not environment.eval:
                environment.held_out = environment.held_out or evaluation.instances
            if isinstance(environment, SynthConfig) and not environment.held_out_count:
                wanted = evaluation.instances
                environment.eval.count = wanted and evaluation.skip + wanted
        return self

    @model_validator(mode="wrap")
    @classmethod
    def _keep_served_name(cls, given: Any, handler: ModelWrapValidatorHandler[Self]) -> Self:
        """An endpoint's name for its model is no path, whatever it looks like."""
        run = handler(given)
        match given:
            case {"model": {"base": str(name)}} if run.model and run.topology.is_remote:
                run.model.base = str(name)
        return run

    @model_validator(mode="wrap")
    @classmethod
    def _apply_overrides(cls, given: Any, handler: ModelWrapValidatorHandler[Self]) -> Self:
        """A stage's tables are validated merged, since alone they may lack a required key."""
        if not isinstance(given, dict) or not isinstance(given.get("stages"), list):
            return handler(given)
        written = [overrides_of(stage) for stage in given["stages"]]
        documents = [stage_document(given, overrides) for overrides in written]
        stages = [
            stage | {key: document[key] for key in overrides} if overrides else stage
            for stage, overrides, document in zip(given["stages"], written, documents, strict=True)
        ]
        run = handler(given | {"stages": stages})
        run._staged = [
            run._stage(number, cls.model_validate(document), written[number])
            for number, document in enumerate(documents)
        ]
        return run

    def _stage(self, number: int, config: Self, overrides: dict[str, Any]) -> Staged[Self]:
        stage = self.stages[number]
        config.stages = [stage]
        # One split for the whole run, or a stage could train on what another holds out.
        for own, given in zip(
            config.environment, stage.environment or self.environment, strict=False
        ):
            if isinstance(own, RowsConfig) and isinstance(given, RowsConfig) and not own.eval:
                own.held_out = given.held_out or self.evaluation.instances
        count = sum(each.kind == stage.kind for each in self.stages[: number + 1])
        name = stage.name or (f"{stage.kind}-{count}" if count > 1 else stage.kind)
        return Staged(name, stage, config, number, overrides)


class Config(GradingConfig):
    """One run of rlrun."""

    model: ModelConfig
