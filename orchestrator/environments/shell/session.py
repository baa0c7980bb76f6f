"""The part of an episode in which the model works with the `shell` tool."""

from abc import abstractmethod
from contextlib import AsyncExitStack

from orchestrator.data.prompts import PromptBuilder
from orchestrator.environments.base import InitialObservation, Session, StepResult
from orchestrator.environments.shell.commands import as_observation
from orchestrator.environments.shell.tasks import Command
from orchestrator.environments.tools import Toolbox
from orchestrator.errors import describe_error
from orchestrator.records import Task, Turn
from orchestrator.runtime.concurrency import timeout_paused
from orchestrator.runtime.user_calls import FunctionCaller
from orchestrator.sandbox.base import CommandResult


class LostSandboxError(ConnectionError):
    """A `ConnectionError`, so that the `Toolbox` reports an outage and not a bad call."""


class ShellToolSession(Session):
    """A subclass opens its sandbox on `exit_stack`, runs the commands and grades what they left."""

    grades_actions = True

    def __init__(self, task: Task, prompt_builder: PromptBuilder, max_output_bytes: int) -> None:
        self.task, self._prompt_builder = task, prompt_builder
        self._max_output_bytes = max_output_bytes
        self.toolbox, self.exit_stack = Toolbox([self.shell]), AsyncExitStack()

    def initial_observation(self) -> InitialObservation:
        messages = self._prompt_builder.messages(self.task)
        return InitialObservation.continuing(messages, self.toolbox.schemas)

    @abstractmethod
    async def run(self, command: str) -> CommandResult: ...

    async def shell(self, command: Command) -> str:
        """Run a command with `sh -c`. Files persist between commands; variables, the working
        folder and processes do not."""
        try:
            with timeout_paused():
                result = await self.run(command)
        except Exception as error:
            raise LostSandboxError(describe_error(error)) from error
        return as_observation(result, self._max_output_bytes)

    async def advance(self, turn: Turn) -> StepResult:
        return await self.toolbox.answer(turn.tool_calls, self.task, FunctionCaller())

    async def close(self) -> None:
        await self.exit_stack.aclose()
