"""The schema, checks and factory of the `agent` environment."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Literal

from orchestrator.config.checks import Access, CheckContext, requires
from orchestrator.config.command import CommandSettings
from orchestrator.config.environment import MaxEpisodesConfig, RowsConfig
from orchestrator.config.graders import OptionalGraders
from orchestrator.config.issues import Issue
from orchestrator.config.kind import Needs
from orchestrator.config.seats import SeatsConfig
from orchestrator.config.section import Text
from orchestrator.data.fingerprints import ColumnFingerprinter
from orchestrator.data.tasks import row_tasks
from orchestrator.environments.agent.variables import RESERVED_VARIABLES
from orchestrator.environments.seat_checks import seat_issues

if TYPE_CHECKING:
    from orchestrator.environments.base import Environment

AGENT_MAX_TURNS = 32
AGENT_CONCURRENCY = 32
"""An agent on a Python framework takes 100 to 200 MB."""


class AgentConfig(CommandSettings, SeatsConfig, MaxEpisodesConfig, RowsConfig):
    """Your own program, started for each rollout, and not in a sandbox. It reads its row as JSON
    from stdin and calls the model at `OPENAI_BASE_URL` or `ANTHROPIC_BASE_URL`. What it prints is
    the graders' `completion`."""

    kind: Literal["agent"]
    task_columns: list[Text] = []
    """The columns that state a task. Rows that agree in them stay on one side of the held-out
    split. Default: the first of `messages`, `prompt`, `question` and `problem` that the row has, or
    else all but its id."""
    graders: OptionalGraders = []
    """The reward functions. Without any, the agent must write its reward to `RLRUN_REWARD_FILE`."""
    own_reward: bool = True
    """Whether `RLRUN_REWARD_FILE` is read. With false and no graders, the agent has no rewards, and
    suits only a stage that needs none, such as `distill` or `generate`."""

    writes_own_prompts = True
    may_call_endpoint = True
    default_concurrency = AGENT_CONCURRENCY

    @property
    def has_own_reward(self) -> bool:
        return self.own_reward

    @property
    def default_max_turns(self) -> int:
        return AGENT_MAX_TURNS

    @property
    def needs(self) -> Needs:
        return replace(super().needs, scripts=tuple(self.scripts))

    @property
    def fingerprinter(self) -> ColumnFingerprinter:
        return ColumnFingerprinter(tuple(self.task_columns))

    def expected_columns(self) -> list[str]:
        return [*self.task_columns, *super().expected_columns()]

    def check(self, context: CheckContext) -> Iterator[Issue]:
        if self.continue_final_message:
            message = "has no effect, since an agent writes its own prompts; remove it"
            yield context.error(".continue_final_message", message)
        for key, names in (("env", self.env), ("pass_env", self.pass_env)):
            for name in sorted(RESERVED_VARIABLES.intersection(names)):
                yield context.error(f".{key}", f"rlrun sets {name} for each rollout; remove it")
        if not self.has_rewards and context.needs_rewards:
            message = "leaves the agent without rewards; add [[environment.graders]], or remove it"
            yield context.error(".own_reward", message, ".graders", "stages")
        yield from seat_issues(self, context)

    @requires(Access.FILES)
    def check_files(self, context: CheckContext) -> Iterator[Issue]:
        for key, message in self.command_issues():
            yield context.error(key, message, ".cwd")

    @requires(Access.CLUSTER)
    def check_program(self, context: CheckContext, *_: object) -> Iterator[Issue]:
        for key, message in self.launch_issues():
            yield context.error(key, message)

    def build(self, sandboxes: object) -> "Environment":
        from orchestrator.environments.agent.environment import AgentEnvironment

        tasks = row_tasks(self, self.fingerprinter)
        environment = AgentEnvironment(
            self.label, *tasks, self, self.max_episodes, self.own_reward, bool(self.graders)
        )
        environment.seating = self.seating
        return environment
