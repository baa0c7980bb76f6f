"""The tables that a job runs under, and the defaults that depend on more than one of them."""

from collections.abc import Iterator
from typing import Annotated, Any, Self

from pydantic import Field, ModelWrapValidatorHandler, model_validator

from orchestrator.config.algorithm import AlgorithmConfig
from orchestrator.config.compute import ComputeConfig, TopologyConfig
from orchestrator.config.environment import (
    DEFAULT_MAX_TURNS,
    EnvironmentConfig,
    Environments,
)
from orchestrator.config.evaluation import EvaluationConfig
from orchestrator.config.graders import GraderConfig, LocalModel, without_relative
from orchestrator.config.kind import Needs
from orchestrator.config.model import ModelConfig
from orchestrator.config.rollout import (
    DEFAULT_CONCURRENCY,
    MIN_CONCURRENCY_PER_REPLICA,
    RolloutConfig,
)
from orchestrator.config.sandbox import SandboxConfig
from orchestrator.config.seats import FixedSeat, SeatsConfig
from orchestrator.config.section import Section, Text, empty_table
from orchestrator.config.tools import runs_tools, tool_needs
from orchestrator.config.tracking import TrackingConfig
from orchestrator.config.training import TrainingConfig
from orchestrator.config.traits import Trait

GSPO_UPDATES_PER_STEP = 4
DEFAULT_IMPORTANCE_CAP = 2.0


class Settings(Section):
    """The run's tables, or one stage's after its overrides have been applied to them."""

    name: Annotated[Text, Field(max_length=200)] = "run"
    """The name of the run and its folder. Default: the config file's name."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """The random seed. On a CPU, the same seed, config and machine give the same run bit for
    bit."""
    model: ModelConfig
    algorithm: AlgorithmConfig = empty_table()
    environment: Environments = []
    """The tasks: one `[environment]`, or several `[[environment]]`."""
    rollout: RolloutConfig = empty_table()
    training: TrainingConfig = empty_table()
    evaluation: EvaluationConfig = empty_table()
    sandbox: SandboxConfig = empty_table()
    compute: ComputeConfig = empty_table()
    topology: TopologyConfig = empty_table()
    tracking: Annotated[TrackingConfig, Trait.OPERATIONAL] = empty_table()

    @property
    def set_names(self) -> list[str]:
        """The evaluation sets: each environment's held-out tasks, then the named sets."""
        held_out = [each.label for each in self.environment if each.is_evaluated]
        return held_out + [each.name for each in self.evaluation.sets]

    @property
    def max_turns(self) -> int:
        """The most turns that an episode can have, which is 1 if every task ends after one."""
        is_single_turn = all(each.is_single_turn for each in self.environment) and not any(
            map(runs_tools, self.evaluation.sets)
        )
        return 1 if is_single_turn else self.rollout.max_turns

    def importance_cap(self, on_gpu: bool) -> float | None:
        """The default applies wherever the sampler's logprobs may differ from the trainer's. On a
        GPU, the two use different kernels, which round differently."""
        algorithm, kind = self.algorithm, self.topology.engine_kind
        if algorithm.importance_cap is not None or algorithm.importance_mask_above:
            return algorithm.importance_cap or None
        is_off_policy = on_gpu or self.rollout.max_staleness or not kind.matches_trainer
        return DEFAULT_IMPORTANCE_CAP if is_off_policy else None

    @property
    def training_gpus(self) -> int:
        is_split = self.topology.type != "colocated"
        return (self.topology.gpus_for_training if is_split else self.compute.gpu_count) or 0

    @property
    def inference_gpus(self) -> int:
        is_split = self.topology.type != "colocated"
        return (self.topology.gpus_for_inference if is_split else self.compute.gpu_count) or 0

    @property
    def full_sharding(self) -> bool | None:
        """None leaves it to the plan. FSDP cannot shard quantized weights."""
        return False if self.model.quantization else self.topology.full_sharding

    def concurrency(self, on_gpu: bool) -> int:
        """`rollout.concurrency`, or its default for the place where sampling runs."""
        rollout, topology = self.rollout, self.topology
        bounds = [each.default_concurrency for each in self.environment if each.has_unlimited_calls]
        may_flood = bounds or any(map(runs_tools, self.evaluation.sets))
        if rollout.concurrency or may_flood or not self._batches_continuously(on_gpu):
            return rollout.concurrency or min([DEFAULT_CONCURRENCY, *bounds])
        replicas = max(self.inference_gpus // topology.tensor_parallel, topology.cpu_replicas)
        under_way = rollout.batch_size * (rollout.max_staleness + 1)
        return max(under_way, MIN_CONCURRENCY_PER_REPLICA * replicas)

    def in_lockstep(self, on_gpu: bool) -> bool:
        """Sampling that runs ahead of training depends on timing anyway, so it is never in
        lockstep."""
        asked = self.rollout.deterministic
        wanted = not self._batches_continuously(on_gpu) if asked is None else asked
        return wanted and not self.rollout.max_staleness

    def _batches_continuously(self, on_gpu: bool) -> bool:
        """Whether the engine queues what it has no room for. Its runs do not repeat bit for bit
        even in lockstep, which would only leave it waiting for the longest reply."""
        kind = self.topology.engine_kind
        return kind.has_paged_cache or (on_gpu and not kind.is_remote)

    @property
    def table_needs(self) -> Needs:
        """What the environments, graders, evaluation sets, algorithm and sandbox need."""
        sections = {
            **{f"evaluation.sets.{n}": each for n, each in enumerate(self.evaluation.sets)},
            "algorithm": self.algorithm,
            "sandbox": self.sandbox,
            **({"algorithm.critic": self.algorithm.critic} if self.algorithm.critic else {}),
        }
        of_kinds = (kind.needs.under(key) for key, kind in self.kinds())
        of_sections = (Needs.of(section).under(key) for key, section in sections.items())
        sets = enumerate(self.evaluation.sets)
        of_tools = (tool_needs(each).under(f"evaluation.sets.{n}") for n, each in sets)
        return Needs.union([*of_kinds, *of_sections, *of_tools])

    def kinds(self) -> Iterator[tuple[str, EnvironmentConfig | GraderConfig]]:
        """Every environment and grader, with its key."""
        for number, environment in enumerate(self.environment):
            yield f"environment.{number}", environment
        for key, graders in self.grader_lists():
            for number, grader in enumerate(graders):
                yield f"{key}.{number}", grader

    def grader_models(self) -> Iterator[tuple[str, GraderConfig, LocalModel]]:
        """Every grader that runs a model in the main process, with its key and that model."""
        for key, kind in self.kinds():
            if isinstance(kind, GraderConfig) and (model := kind.local_model):
                yield key, kind, model

    @property
    def policy_seat_count(self) -> int:
        """The most rollouts that one episode of training gives."""
        return max((each.policy_seat_count for each in self.environment), default=1)

    def fixed_seats(self) -> Iterator[tuple[str, FixedSeat]]:
        """Every fixed seat and opponent, with its key."""
        for number, environment in enumerate(self.environment):
            if isinstance(environment, SeatsConfig):
                for key, player in environment.fixed_players():
                    yield f"environment.{number}.{key}", player

    def seat_models(self) -> Iterator[tuple[str, FixedSeat, LocalModel]]:
        """Those of `fixed_seats` that run a model in the main process, with that model."""
        for key, player in self.fixed_seats():
            is_remote = player.is_starting_model and self.topology.is_remote
            if not is_remote and (model := player.local_model(self.model)):
                yield key, player, model

    def local_models(self) -> list[LocalModel]:
        return [model for *_, model in (*self.grader_models(), *self.seat_models())]

    def grader_lists(self) -> Iterator[tuple[str, list[GraderConfig]]]:
        """The graders of each environment and evaluation set, with the list's key."""
        for number, environment in enumerate(self.environment):
            yield f"environment.{number}.graders", environment.graders
        for number, each in enumerate(self.evaluation.sets):
            if each.graders:
                yield f"evaluation.sets.{number}.graders", each.graders

    @model_validator(mode="after")
    def _fill_in_defaults(self) -> Self:
        training, rollout, evaluation = self.training, self.rollout, self.evaluation
        if self.algorithm.name == "gspo" and "updates_per_step" not in training.model_fields_set:
            training.updates_per_step = GSPO_UPDATES_PER_STEP
        if "max_turns" not in rollout.model_fields_set:
            of_sets = [DEFAULT_MAX_TURNS for each in evaluation.sets if runs_tools(each)]
            rollout.max_turns = max(
                [1, *of_sets, *(each.default_max_turns for each in self.environment)]
            )
        if evaluation.max_new_tokens is None:
            evaluation.max_new_tokens = rollout.max_new_tokens
        if evaluation.stop is None:
            evaluation.stop = rollout.stop
        evaluation.sets = [
            each.model_copy(update=dict(evaluation.measurement(each))) for each in evaluation.sets
        ]
        for environment in self.environment:
            environment.apply_evaluation_defaults(evaluation.skip, evaluation.instances)
        return self

    @model_validator(mode="wrap")
    @classmethod
    def _keep_served_name(cls, given: Any, handler: ModelWrapValidatorHandler[Self]) -> Self:
        """An endpoint's name for its model is not a path, even if it looks like one."""
        settings = handler(given)
        match given:
            case {"model": {"base": str(name)}} if settings.topology.is_remote:
                settings.model.base = str(name)
        return settings


def graders_of_set(settings: Settings, set_name: str) -> list[GraderConfig]:
    """An environment's own reward is not among them, since its parts are known only once it has
    run."""
    inherited = settings.environment[0].graders if settings.environment else []
    graders = {each.label: each.graders for each in settings.environment}
    graders |= {each.name: each.graders or inherited for each in settings.evaluation.sets}
    return without_relative(graders.get(set_name, ()))


def grader_weights(settings: Settings, set_name: str) -> dict[str, float]:
    """The weight of each grader of an evaluation set, by name."""
    return {each.name or each.kind: each.weight for each in graders_of_set(settings, set_name)}
