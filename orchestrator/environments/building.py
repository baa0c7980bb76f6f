"""Makes the environments and evaluation sets that a config describes."""

from collections.abc import Sequence
from dataclasses import dataclass

from orchestrator.config.environment import DatasetConfig, EnvironmentConfig
from orchestrator.config.evaluation import EvaluationSet, Measurement
from orchestrator.environments.dataset import dataset_tasks
from orchestrator.environments.generated import generated_tasks
from orchestrator.environments.inheritance import NO_GRADERS, owner, require_prompted
from orchestrator.environments.prompts import Prompter
from orchestrator.environments.protocol import Environment
from orchestrator.environments.single_turn import SingleTurnEnvironment
from orchestrator.errors import InputError
from orchestrator.grading.rubric import Rubric
from orchestrator.records import Task
from orchestrator.sandbox.pool import Sandboxes


@dataclass(frozen=True)
class HeldOutSet:
    environment: Environment
    measurement: Measurement

    @property
    def name(self) -> str:
        return self.environment.name

    @property
    def tasks(self) -> Sequence[Task]:
        return self.environment.eval_tasks[self.measurement.skip :][: self.measurement.instances]


def build_environment(config: EnvironmentConfig, sandboxes: Sandboxes) -> Environment:
    config = require_prompted(config)
    prompter = Prompter(config.prompt, config.system)
    if isinstance(config, DatasetConfig):
        train, held_out = dataset_tasks(config, prompter)
    else:
        train, held_out = generated_tasks(config)
    rubric = Rubric(config.graders, sandboxes)
    return SingleTurnEnvironment(config.label, train, held_out, prompter, rubric)


def as_dataset(config: EvaluationSet, defaults: EnvironmentConfig | None) -> DatasetConfig:
    graders = owner("graders", config, defaults).graders
    if not graders:
        raise InputError(f"evaluation set `{config.name}`: {NO_GRADERS}")
    return DatasetConfig(
        kind="dataset",
        name=config.name,
        eval=config.data,
        prompt=owner("prompt", config, defaults).prompt,
        system=owner("system", config, defaults).system,
        graders=graders,
    )
