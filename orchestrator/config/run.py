"""The config of a whole run: its stages, each with its own settings, and its saved form."""

from collections.abc import Iterator
from typing import Annotated, Any, Self

import tomli_w
from pydantic import Field, ModelWrapValidatorHandler, model_validator

from orchestrator.config.algorithm import AlgorithmConfig
from orchestrator.config.compute import ComputeConfig, TopologyConfig
from orchestrator.config.environment import Environments
from orchestrator.config.environments.base import USUAL_TURNS, RowsConfig
from orchestrator.config.environments.prompted import PromptedConfig
from orchestrator.config.environments.synth import SynthConfig
from orchestrator.config.evaluation import EvaluationConfig
from orchestrator.config.graders import GraderConfig
from orchestrator.config.merging import overrides_of, stage_document
from orchestrator.config.model import ModelConfig
from orchestrator.config.resolved_stage import ResolvedStage
from orchestrator.config.rollout import RolloutConfig
from orchestrator.config.sandbox import SandboxConfig
from orchestrator.config.section import Section, Text, empty_table
from orchestrator.config.stages import STAGE_SECTIONS, EvaluateStage, RlStage, SftStage, StageConfig
from orchestrator.config.sweep import SweepConfig
from orchestrator.config.tracking import TrackingConfig
from orchestrator.config.training import TrainingConfig

GSPO_UPDATES_PER_STEP = 4
DEFAULT_IMPORTANCE_CAP = 2.0
MAX_STAGES = 100
RL, EVALUATE = RlStage.model_construct(kind="rl"), EvaluateStage.model_construct(kind="evaluate")


class GradingConfig(Section):
    """A config that may lack a model, which is enough to grade given completions."""

    name: Annotated[Text, Field(max_length=200)] = "run"
    """Names the run and its folder. Left out: the config file's name."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """With the config and the machine, it fixes the run bit for bit on a CPU."""
    model: ModelConfig | None = None
    algorithm: AlgorithmConfig = empty_table()
    environment: Environments = []
    """The tasks: one `[environment]`, or several `[[environment]]`."""
    rollout: RolloutConfig = empty_table()
    training: TrainingConfig = empty_table()
    evaluation: EvaluationConfig = empty_table()
    sandbox: SandboxConfig = empty_table()
    compute: ComputeConfig = empty_table()
    topology: TopologyConfig = empty_table()
    tracking: TrackingConfig = empty_table()
    stages: Annotated[list[StageConfig], Field(max_length=MAX_STAGES)] = []
    """What runs, in order, each from the weights of the one before. Left out: one stage of RL."""
    sweep: SweepConfig | None = None
    tags: dict[str, str | bool | int | float] = {}
    """Your own labels, which are copied into the summary."""
    _staged: list[ResolvedStage[Self]] | None = None

    @property
    def staged(self) -> list[ResolvedStage[Self]]:
        return self._staged or [ResolvedStage("rl", RL, self)]

    @property
    def views(self) -> list[ResolvedStage[Self]]:
        """Every set of settings that some job runs under: first the one that measures the run's
        own sets."""
        if not self.stages:
            return self.staged
        return [
            ResolvedStage("", EVALUATE, self.model_copy(update={"stages": [EVALUATE]})),
            *self.staged,
        ]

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
        return self.algorithm.importance_cap or (DEFAULT_IMPORTANCE_CAP if may_differ else None)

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

    def _stage(self, number: int, config: Self, overrides: dict[str, Any]) -> ResolvedStage[Self]:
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
        return ResolvedStage(name, stage, config, number, overrides)


class Config(GradingConfig):
    """One run of rlrun."""

    model: ModelConfig


def grader_weights(config: GradingConfig, set_name: str) -> dict[str, float]:
    """By the grader's name. It is empty for an environment that grades its own episodes, since
    the parts of such a reward are known only once it has run."""
    named = next((each for each in config.evaluation.sets if each.name == set_name), None)
    graders = named.graders if named else None
    for environment in config.environment[:1] if named else config.environment:
        if isinstance(environment, PromptedConfig) and (named or environment.label == set_name):
            graders = graders or environment.graders
    return {grader.name or grader.kind: grader.weight for grader in graders or ()}


def weights_in_results(config: GradingConfig, set_name: str) -> dict[str, float]:
    """The same for a set's name in the results, which is `SET@STAGE` if a stage changes it."""
    label, _, stage = set_name.partition("@")
    for view in config.views:
        if label in view.config.set_names and stage in ("", view.name):
            return grader_weights(view.config, label)
    return {}


def to_toml(config: Config) -> str:
    return tomli_w.dumps(to_document(config))


def to_document(config: Config) -> dict[str, Any]:
    """The config with every default and path resolved. It loads back to the same settings."""
    document = config.model_dump(exclude_none=True, exclude={"stages", "sweep"})
    stages = [_stage_table(each, document) for each in config.staged if config.stages]
    if len(document["environment"]) == 1:
        (document["environment"],) = document["environment"]
    return document | {"stages": stages}


def _stage_table(staged: ResolvedStage[Config], run: dict[str, Any]) -> dict[str, Any]:
    """What it inherits is left out, so that a later change to the run's value still reaches it."""
    own = staged.config.model_dump(exclude_none=True, include=set(STAGE_SECTIONS))
    overrides = _differences(own, run, staged.overrides)
    if "lora" in run["model"] and not staged.config.model.lora:
        overrides.setdefault("model", {})["lora"] = False
    settings = staged.stage.model_dump(exclude_none=True, exclude=set(STAGE_SECTIONS))
    return {"name": staged.name} | settings | overrides


def _differences(own: dict[str, Any], run: dict[str, Any], written: Any) -> dict[str, Any]:
    written = written if isinstance(written, dict) else {}
    return {
        key: _differences(value, run[key], written.get(key))
        if isinstance(value, dict) and isinstance(run.get(key), dict)
        else value
        for key, value in own.items()
        if key in written or value != run.get(key)
    }
