"""Makes the environments and evaluation sets that a config describes."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from orchestrator.config.environment import EnvironmentConfig, PromptedConfig
from orchestrator.config.environments.games import SokobanConfig, WordleConfig
from orchestrator.config.environments.openenv import OpenEnvConfig
from orchestrator.config.environments.prompted import DatasetConfig, GeneratedConfig
from orchestrator.config.environments.python import PythonEnvironmentConfig
from orchestrator.config.environments.shell import ShellConfig
from orchestrator.config.environments.synth import SynthEnvConfig, SynthTaskAppConfig
from orchestrator.config.environments.verifiers import VerifiersConfig
from orchestrator.config.evaluation import Measurement
from orchestrator.data.prompts import PromptBuilder
from orchestrator.data.tasks import TaskList
from orchestrator.environments.base import Environment
from orchestrator.environments.dataset import dataset_tasks
from orchestrator.environments.generated import generated_tasks
from orchestrator.environments.prompted import PromptedEnvironment
from orchestrator.environments.tools import Toolbox
from orchestrator.graders.weighted import WeightedGraders
from orchestrator.plugins import load_function
from orchestrator.records import Task
from orchestrator.sandbox.pool import SandboxPool


@dataclass(frozen=True)
class EvalSet:
    environment: Environment
    measurement: Measurement
    left_out: set[int] = field(default_factory=set)
    """The rows of its file whose golds can't be read. No other row takes their place."""

    @property
    def name(self) -> str:
        return self.environment.name

    @property
    def tasks(self) -> Sequence[Task]:
        tasks = self.environment.eval_tasks[self.measurement.skip :][: self.measurement.instances]
        return tasks.without(self.left_out) if isinstance(tasks, TaskList) else tasks


def build_environment(config: EnvironmentConfig, sandboxes: SandboxPool) -> Environment:
    """Only the chosen kind is imported."""
    match config:
        case PromptedConfig():
            return _prompted(config, sandboxes)
        case WordleConfig():
            from orchestrator.integrations.games.wordle import WordleEnvironment

            return WordleEnvironment(config)
        case SokobanConfig():
            from orchestrator.integrations.games.sokoban import SokobanEnvironment

            return SokobanEnvironment(config)
        case ShellConfig():
            from orchestrator.environments.shell.environment import ShellEnvironment

            return ShellEnvironment(config, sandboxes)
        case PythonEnvironmentConfig():
            from orchestrator.environments.python import PythonEnvironment

            return PythonEnvironment(config)
        case SynthEnvConfig():
            from orchestrator.integrations.synth.env_service import SynthEnvironment

            return SynthEnvironment(config)
        case SynthTaskAppConfig():
            from orchestrator.integrations.synth.task_app import TaskAppEnvironment

            return TaskAppEnvironment(config)
        case VerifiersConfig():
            from orchestrator.integrations.verifiers.environment import VerifiersEnvironment

            return VerifiersEnvironment(config)
        case OpenEnvConfig():
            from orchestrator.integrations.openenv.environment import OpenEnvEnvironment

            return OpenEnvEnvironment(config)
    raise TypeError(config.kind)


def _prompted(config: PromptedConfig, sandboxes: SandboxPool) -> Environment:
    prompter = PromptBuilder(config.prompt, config.system)
    if isinstance(config, DatasetConfig):
        train, held_out = dataset_tasks(config, prompter)
    else:
        assert isinstance(config, GeneratedConfig)
        train, held_out = generated_tasks(config)
    rubric, toolbox = (
        WeightedGraders(config.graders, sandboxes),
        Toolbox(map(load_function, config.tools)),
    )
    return PromptedEnvironment(config.label, train, held_out, prompter, rubric, toolbox)
