"""Makes the environments and evaluation sets that a config describes."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from orchestrator.config.environment import EnvironmentConfig
from orchestrator.config.environments.prompted import DatasetConfig, PromptedConfig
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
    match config.kind:
        case "dataset" | "arithmetic" | "coding":
            return _prompted(config, sandboxes)
        case "wordle":
            from orchestrator.integrations.games.wordle import WordleEnvironment

            return WordleEnvironment(config)
        case "sokoban":
            from orchestrator.integrations.games.sokoban import SokobanEnvironment

            return SokobanEnvironment(config)
        case "shell":
            from orchestrator.environments.shell.environment import ShellEnvironment

            return ShellEnvironment(config, sandboxes)
        case "python":
            from orchestrator.environments.python import PythonEnvironment

            return PythonEnvironment(config)
        case "synth_env":
            from orchestrator.integrations.synth.env_service import SynthEnvironment

            return SynthEnvironment(config)
        case "synth_task_app":
            from orchestrator.integrations.synth.task_app import TaskAppEnvironment

            return TaskAppEnvironment(config)
        case "verifiers":
            from orchestrator.integrations.verifiers.environment import VerifiersEnvironment

            return VerifiersEnvironment(config)
        case "openenv":
            from orchestrator.integrations.openenv.environment import OpenEnvEnvironment

            return OpenEnvEnvironment(config)


def _prompted(config: PromptedConfig, sandboxes: SandboxPool) -> Environment:
    prompter = PromptBuilder(config.prompt, config.system)
    if isinstance(config, DatasetConfig):
        train, held_out = dataset_tasks(config, prompter)
    else:
        train, held_out = generated_tasks(config)
    rubric, toolbox = (
        WeightedGraders(config.graders, sandboxes),
        Toolbox(map(load_function, config.tools)),
    )
    return PromptedEnvironment(config.label, train, held_out, prompter, rubric, toolbox)
