"""Makes the environments and evaluation sets that a config describes."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from orchestrator.config.environment import EnvironmentConfig
from orchestrator.config.environments.prompted import DatasetConfig, PromptedConfig
from orchestrator.config.evaluation import Measurement
from orchestrator.environments.dataset import dataset_tasks
from orchestrator.environments.generated import generated_tasks
from orchestrator.environments.prompted import PromptedEnvironment
from orchestrator.environments.prompts import Prompter
from orchestrator.environments.protocol import Environment
from orchestrator.environments.task_list import TaskList
from orchestrator.environments.tools import Toolbox
from orchestrator.grading.rubric import Rubric
from orchestrator.plugins import load_function
from orchestrator.records import Task
from orchestrator.sandbox.pool import Sandboxes


@dataclass(frozen=True)
class HeldOutSet:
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


def build_environment(config: EnvironmentConfig, sandboxes: Sandboxes) -> Environment:
    """Only the chosen kind is imported."""
    match config.kind:
        case "dataset" | "arithmetic" | "coding":
            return _prompted(config, sandboxes)
        case "wordle":
            from orchestrator.environments.games.wordle import WordleEnvironment

            return WordleEnvironment(config)
        case "sokoban":
            from orchestrator.environments.games.sokoban import SokobanEnvironment

            return SokobanEnvironment(config)
        case "shell":
            from orchestrator.environments.shell.environment import ShellEnvironment

            return ShellEnvironment(config, sandboxes)
        case "python":
            from orchestrator.environments.python import PythonEnvironment

            return PythonEnvironment(config)
        case "synth_env":
            from orchestrator.environments.outside.synth_env import SynthEnvironment

            return SynthEnvironment(config)
        case "synth_task_app":
            from orchestrator.environments.outside.task_app import TaskAppEnvironment

            return TaskAppEnvironment(config)
        case "verifiers":
            from orchestrator.environments.outside.verifiers import VerifiersEnvironment

            return VerifiersEnvironment(config)
        case "openenv":
            from orchestrator.environments.outside.openenv import OpenEnvEnvironment

            return OpenEnvEnvironment(config)


def _prompted(config: PromptedConfig, sandboxes: Sandboxes) -> Environment:
    prompter = Prompter(config.prompt, config.system)
    if isinstance(config, DatasetConfig):
        train, held_out = dataset_tasks(config, prompter)
    else:
        train, held_out = generated_tasks(config)
    rubric, toolbox = Rubric(config.graders, sandboxes), Toolbox(map(load_function, config.tools))
    return PromptedEnvironment(config.label, train, held_out, prompter, rubric, toolbox)
