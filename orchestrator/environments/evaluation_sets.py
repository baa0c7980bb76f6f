"""Evaluation sets, and where each gets its prompt, graders and tools."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeVar

from orchestrator.config.environment import EnvironmentConfig, PromptedConfig, RowsConfig
from orchestrator.config.evaluation import EvaluationSet, Measurement
from orchestrator.config.graders import without_relative
from orchestrator.data.tasks import TaskList
from orchestrator.environments.agent.config import AgentConfig
from orchestrator.environments.dataset import DatasetConfig
from orchestrator.errors import InputError
from orchestrator.records import Task

if TYPE_CHECKING:
    from orchestrator.environments.base import Environment

Rows = TypeVar("Rows", bound=RowsConfig)

NO_GRADERS = (
    "the set has no graders, and cannot inherit any from the first environment; add `graders`"
)


@dataclass(frozen=True)
class EvalSet:
    """The tasks of one evaluation set, and the settings that they are sampled with."""

    environment: "Environment"
    measurement: Measurement
    left_out: set[int] = field(default_factory=set)
    """The indices of the rows whose golds cannot be read. No other row takes their place."""

    @property
    def name(self) -> str:
        return self.environment.name

    @property
    def tasks(self) -> Sequence[Task]:
        tasks = self.environment.eval_tasks[self.measurement.skip :][: self.measurement.instances]
        return tasks.without(self.left_out) if isinstance(tasks, TaskList) else tasks


def agent_of_set(config: EvaluationSet, first: EnvironmentConfig | None) -> AgentConfig | None:
    """The first environment on the set's rows, if that is an agent and the set has no prompt of its
    own. The model alone would be measured on another task than the one it is trained on."""
    own: tuple[object, ...] = config.prompt, config.system, config.continue_final_message
    own += (config.tools, config.call_tool, config.mcp, config.row_tools)
    if not isinstance(first, AgentConfig) or any(each is not None for each in own):
        return None
    rows = {"train": None, "eval": config.data, "held_out": None, "map": map_of_set(config, first)}
    keys = {"name": config.name, "graders": without_relative(config.graders or first.graders)}
    return _with_images(first.for_evaluation().model_copy(update=rows | keys), config, first)


def setting_owner(
    key: str, config: EvaluationSet, first: EnvironmentConfig | None
) -> EvaluationSet | PromptedConfig:
    """The table from which a set takes `prompt`, `system`, `graders`, or a key of its tools.

    A set inherits the keys that it leaves out from the first environment."""
    return first if isinstance(first, PromptedConfig) and getattr(config, key) is None else config


def continues_final_message(config: EvaluationSet, first: EnvironmentConfig | None) -> bool:
    """A set that leaves the key out inherits it from the first environment."""
    if config.continue_final_message is None:
        return first is not None and first.may_continue_replies
    return config.continue_final_message


def row_tools_of_set(config: EvaluationSet, first: EnvironmentConfig | None) -> bool | None:
    if config.row_tools is None and isinstance(first, DatasetConfig):
        return first.row_tools
    return config.row_tools


def map_of_set(config: EvaluationSet, first: EnvironmentConfig | None) -> str | None:
    """A set inherits `map` along with the prompt and the graders that read its columns."""
    if config.map is None and isinstance(first, DatasetConfig | AgentConfig):
        return first.map
    return config.map or None


def _with_images(environment: Rows, config: EvaluationSet, first: EnvironmentConfig | None) -> Rows:
    if config.images is None and isinstance(first, DatasetConfig | AgentConfig):
        return environment if first.images is None else environment.inheriting_images(first.images)
    return environment.model_copy(update={"images": config.images})


def environment_of_set(config: EvaluationSet, defaults: EnvironmentConfig | None) -> RowsConfig:
    """The environment that evaluates a set from `[[evaluation.sets]]`."""
    if agent := agent_of_set(config, defaults):
        return agent
    graders = without_relative(setting_owner("graders", config, defaults).graders or ())
    if not graders:
        raise InputError(f"evaluation set `{config.name}`: {NO_GRADERS}")
    environment = DatasetConfig(
        kind="dataset",
        name=config.name,
        eval=config.data,
        map=map_of_set(config, defaults),
        prompt=setting_owner("prompt", config, defaults).prompt,
        system=setting_owner("system", config, defaults).system,
        graders=graders,
        tools=setting_owner("tools", config, defaults).tools or [],
        call_tool=setting_owner("call_tool", config, defaults).call_tool,
        mcp=setting_owner("mcp", config, defaults).mcp or [],
        row_tools=row_tools_of_set(config, defaults),
        continue_final_message=continues_final_message(config, defaults),
    )
    return _with_images(environment, config, defaults)


def require_graders(config: EnvironmentConfig) -> None:
    """Raises `InputError` unless the environment can grade a reply without an episode."""
    if config.graders:
        return
    if config.has_own_reward:
        raise InputError(
            f"environment `{config.label}`: a `{config.kind}` grades its episodes as it runs "
            "them, so replies cannot be graded on their own"
        )
    raise InputError(f"environment `{config.label}` has no graders; add some to grade replies")
