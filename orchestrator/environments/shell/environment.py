"""Runs a shell episode: the model works in one sandbox, and its outputs are verified in another."""

import logging
import re
from contextlib import AsyncExitStack
from dataclasses import replace

from orchestrator.config.environments.shell import Command, ShellConfig
from orchestrator.data.prompts import PromptBuilder, RowError
from orchestrator.data.tasks import row_tasks
from orchestrator.environments.base import Environment, InitialObservation, Session, StepResult
from orchestrator.environments.shell import verifier as commands
from orchestrator.environments.shell import verifier as files
from orchestrator.environments.shell.tasks import SHELL_COLUMNS, ShellTask, ShellTaskReader
from orchestrator.environments.shell.verifier import Verifier, collect_outputs
from orchestrator.environments.tools import Toolbox
from orchestrator.errors import GraderError, InputError, describe_error
from orchestrator.records import Grade, Message, Task, ToolCall, Turn
from orchestrator.runtime.concurrency import timeout_paused
from orchestrator.runtime.user_calls import FunctionCaller
from orchestrator.sandbox.base import CommandResult, Sandbox, SandboxError, SandboxFileError
from orchestrator.sandbox.pool import REMOTE_CONCURRENCY, SandboxPool

log = logging.getLogger(__name__)

# A container comes with the runtime's processes, and a remote session counts against a quota.
DEFAULT_CAPACITY = {
    "local": 256,
    "subprocess": 256,
    "container": 32,
    "collimate": REMOTE_CONCURRENCY,
}


class LostSandboxError(ConnectionError):
    """An outage to a `Toolbox`, which tells the model of any other exception."""


class ShellEnvironment(Environment):
    def __init__(self, config: ShellConfig, sandboxes: SandboxPool) -> None:
        self.name, self.config, self.sandboxes = config.label, config, sandboxes
        usual = max(DEFAULT_CAPACITY[sandboxes.backend], sandboxes.concurrency)
        self.capacity = config.capacity or usual
        self.prompter = PromptBuilder(config.prompt, config.system)
        self.read = ShellTaskReader.of(config, sandboxes.backend)
        self.shared_files = files.load_files(config.task_files)
        self.verifier = Verifier(sandboxes, files.load_files(config.verifier_files))
        self.train_tasks, self.eval_tasks = row_tasks(
            config, [*self.prompter.columns, *SHELL_COLUMNS]
        )
        self._has_warned = False

    async def start(self) -> None:
        for image in (None, self.config.image, self.config.verifier_image):
            await self.sandboxes.start(image)

    def check(self, task: Task) -> InitialObservation:
        self.read(task)
        return ShellSession(self, task).opening()

    async def rehearse(self, task: Task) -> None:
        read = self.read(task)
        try:
            for image in (read.image, read.verifier_image):
                await self.sandboxes.start(image)
            idle = await self._attempt(task, None)
            solved = await self._attempt(task, read.solution) if read.solution else None
        except (InputError, GraderError, SandboxError) as error:
            raise RowError(task, str(error)) from None
        if not solved and (missing := _missing_program(read, idle)):
            raise RowError(task, f"`verify` runs `{missing}`, which its sandbox does not have")
        if solved and solved.reward != 1:
            raise RowError(task, f"`solution` fails ({solved.detail}); mend the row, or remove it")
        if solved and idle.reward == 1:
            raise RowError(task, "doing nothing passes `verify`; make it check the task")
        if idle.reward == 1 and not self._has_warned:  # the task may be to leave something alone
            self._has_warned = True
            log.warning("%s: doing nothing passes `verify`, as it may in other rows", task.origin)

    def open(self, task: Task, group_seed: int, seed: int) -> Session:
        return ShellSession(self, task)

    async def _attempt(self, task: Task, command: str | None) -> Grade:
        """As a model that runs the command, if any, and replies with what it printed."""
        session, reply, trouble = ShellSession(self, task), "", ""
        try:
            messages = (await session.prepare()).messages
            if command:
                result = await session.run(command)
                call = {"name": "shell", "arguments": {"command": command}}
                calls = [{"id": "solution", "type": "function", "function": call}]
                shown = commands.as_observation(result, self.config.max_output_bytes)
                messages.append({"role": "assistant", "content": "", "tool_calls": calls})
                messages.append(ToolCall("shell", id="solution").result(shown))
                reply = result.stdout.decode(errors="replace").strip()
                trouble = f"it {commands.describe_execution(result)}; " * commands.has_failed(
                    result
                )
            grade = await session.grade([*messages, {"role": "assistant", "content": reply}])
        finally:
            await session.close()
        return Grade(grade.reward, detail=trouble + grade.detail)


def _missing_program(task: ShellTask, grade: Grade) -> str | None:
    """A program that `verify` names and looks for on the PATH, where no output can supply it."""
    found = re.search(r"exit code 127: .*: ([^\s/:]+): (?:command )?not found", grade.detail)
    checks = " ".join(task.verify)
    return found[1] if found and found[1] in checks.split() and "PATH" not in checks else None


class ShellSession(Session):
    _read: ShellTask
    _sandbox: Sandbox

    def __init__(self, environment: ShellEnvironment, task: Task) -> None:
        self._environment, self._task = environment, task
        self._toolbox, self._held = Toolbox([self.shell]), AsyncExitStack()

    def opening(self) -> InitialObservation:
        return InitialObservation(
            self._environment.prompter.messages(self._task), self._toolbox.schemas
        )

    async def prepare(self) -> InitialObservation:
        environment = self._environment
        self._read = read = environment.read(self._task)
        lasting = environment.sandboxes.lasting(read.image)
        self._sandbox = await self._held.enter_async_context(lasting)
        await files.put_task_files(self._sandbox, environment.shared_files, read.task_files)
        if read.setup:
            result = await commands.run_command(self._sandbox, read.setup, read.setup_timeout_s)
            if commands.has_failed(result):
                raise GraderError(f"`setup` {commands.describe_execution(result)}")
        return self.opening()

    async def shell(self, command: Command) -> str:
        """Run a command with `sh -c`. Files persist between commands; variables, the working
        folder and processes do not."""
        try:
            result = await self.run(command)
        except Exception as error:
            raise LostSandboxError(describe_error(error)) from error
        return commands.as_observation(result, self._environment.config.max_output_bytes)

    async def run(self, command: str) -> CommandResult:
        with timeout_paused():
            return await commands.run_command(self._sandbox, command, self._read.timeout_s)

    async def advance(self, turn: Turn) -> StepResult:
        return await self._toolbox.answer(turn.tool_calls, self._task, FunctionCaller())

    async def grade(self, messages: list[Message]) -> Grade:
        read, verifier = self._read, self._environment.verifier
        given = [*self._environment.shared_files, *read.task_files]
        verifiers = [*verifier.shared_files, *read.verifier_files]
        with timeout_paused():
            try:
                outputs = await collect_outputs(self._sandbox, read.outputs, given, verifiers)
            except SandboxFileError as error:
                return Grade.failed(str(error))
            await self.close()
            grade = await verifier.grade(read, outputs.files, messages)
        if outputs.left_out and grade.reward != 1:
            names = ", ".join(outputs.left_out)
            return replace(grade, detail=f"{grade.detail}; left out of the outputs: {names:.200}")
        return grade

    async def close(self) -> None:
        await self._held.aclose()
