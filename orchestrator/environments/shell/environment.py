"""Runs a shell episode: the model works in one sandbox, and its outputs are verified in another."""

import logging
import re
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace

from orchestrator.data.prompts import PromptBuilder, RowError
from orchestrator.environments.base import Environment, InitialObservation, Session
from orchestrator.environments.shell.checks.scores import WARNING, verifier_mistake
from orchestrator.environments.shell.commands import (
    as_observation,
    describe_execution,
    has_failed,
    run_command,
)
from orchestrator.environments.shell.session import ShellToolSession
from orchestrator.environments.shell.tasks import ShellTask, ShellTaskReader
from orchestrator.environments.shell.verifier import Verifier
from orchestrator.environments.shell.workspace import Files, collect_outputs, put_task_files
from orchestrator.errors import GraderError, InputError
from orchestrator.records import Grade, Message, Task, ToolCall
from orchestrator.runtime.concurrency import timeout_paused
from orchestrator.sandbox.base import CommandResult, Sandbox, SandboxError, SandboxFileError
from orchestrator.sandbox.pool import REMOTE_CONCURRENCY, SandboxPool
from orchestrator.sandbox.spec import SandboxSpec

log = logging.getLogger(__name__)

# A container comes with the runtime's processes, and a remote session counts against a quota.
DEFAULT_CAPACITY = {
    "local": 256,
    "subprocess": 256,
    "container": 32,
    "collimate": REMOTE_CONCURRENCY,
    "prime": REMOTE_CONCURRENCY,
}


def default_capacity(sandboxes: SandboxPool) -> int:
    return max(DEFAULT_CAPACITY[sandboxes.backend], sandboxes.concurrency)


@dataclass(eq=False)
class ShellEnvironment(Environment):
    name: str
    train_tasks: Sequence[Task]
    eval_tasks: Sequence[Task]
    _: KW_ONLY
    capacity: int | None
    sandboxes: SandboxPool
    images: tuple[str | None, ...]
    """The images that the config names, which are checked at the start."""
    prompt_builder: PromptBuilder
    read_task: ShellTaskReader
    shared_files: Files
    """The config's `task_files`."""
    verifier: Verifier
    max_output_bytes: int
    _has_warned: bool = False

    async def start(self) -> None:
        for image in (None, *self.images):
            await self.sandboxes.start(SandboxSpec(image))

    def check_task(self, task: Task) -> InitialObservation:
        self.read_task(task)
        return ShellSession(self, task).initial_observation()

    async def self_test(self, task: Task) -> None:
        settings = self.read_task(task)
        try:
            for image in (settings.image, settings.verifier_image):
                await self.sandboxes.start(SandboxSpec(image))
            idle = await self._attempt(task, None)
            solved = await self._attempt(task, settings.solution) if settings.solution else None
        except (InputError, GraderError, SandboxError) as error:
            raise RowError(task, str(error)) from None
        if mistake := verifier_mistake(settings, idle, solved):
            raise RowError(task, mistake)
        if warning := (solved or idle).extras.get(WARNING):
            log.warning("%s: %s", task.origin, warning)
        if not solved and (missing := _missing_program(settings, idle)):
            raise RowError(task, f"`verify` runs `{missing}`, which its sandbox does not have")
        if solved and solved.reward != 1:
            raise RowError(task, f"`solution` fails ({solved.detail}); fix the row, or remove it")
        if solved and idle.reward == 1:
            raise RowError(task, "doing nothing passes `verify`; make it check the task")
        if idle.reward == 1 and not self._has_warned:  # the task may be to leave something alone
            self._has_warned = True
            log.warning("%s: doing nothing passes `verify`, as it may in other rows", task.origin)

    def open(self, task: Task, group_seed: int, seed: int) -> Session:
        return ShellSession(self, task)

    async def _attempt(self, task: Task, command: str | None) -> Grade:
        """Grades a scripted episode that runs the command, if any, and replies with its output."""
        session, reply, failure = ShellSession(self, task), "", ""
        try:
            messages = (await session.prepare()).messages
            if command:
                result = await session.run(command)
                call = {"name": "shell", "arguments": {"command": command}}
                calls = [{"id": "solution", "type": "function", "function": call}]
                shown = as_observation(result, self.max_output_bytes)
                messages.append({"role": "assistant", "content": "", "tool_calls": calls})
                messages.append(ToolCall("shell", id="solution").result(shown))
                reply = result.stdout.decode(errors="replace").strip()
                failure = f"it {describe_execution(result)}; " * has_failed(result)
            grade = await session.grade([*messages, {"role": "assistant", "content": reply}])
        finally:
            await session.close()
        return replace(grade, detail=failure + grade.detail)


def _missing_program(task: ShellTask, grade: Grade) -> str | None:
    """A program that `verify` runs from the PATH and did not find, so no output could pass."""
    found = re.search(r"exit code 127: .*: ([^\s/:]+): (?:command )?not found", grade.detail)
    checks = " ".join(task.verify)
    return found[1] if found and found[1] in checks.split() and "PATH" not in checks else None


class ShellSession(ShellToolSession):
    _settings: ShellTask
    _sandbox: Sandbox

    def __init__(self, environment: ShellEnvironment, task: Task) -> None:
        super().__init__(task, environment.max_output_bytes)
        self._environment = environment

    def initial_observation(self) -> InitialObservation:
        return InitialObservation.continuing(
            self._environment.prompt_builder.messages(self.task), self.toolbox.schemas
        )

    async def prepare(self) -> InitialObservation:
        environment = self._environment
        self._settings = settings = environment.read_task(self.task)
        lasting = environment.sandboxes.lasting(SandboxSpec(settings.image))
        self._sandbox = await self.exit_stack.enter_async_context(lasting)
        await put_task_files(self._sandbox, environment.shared_files, settings.task_files)
        if settings.setup:
            result = await run_command(self._sandbox, settings.setup, settings.setup_timeout_s)
            if has_failed(result):
                raise GraderError(f"`setup` {describe_execution(result)}")
        return self.initial_observation()

    async def run(self, command: str) -> CommandResult:
        return await run_command(self._sandbox, command, self._settings.timeout_s)

    async def grade(self, messages: list[Message]) -> Grade:
        settings, verifier = self._settings, self._environment.verifier
        task_paths = [*self._environment.shared_files, *settings.task_files]
        verifier_paths = [*verifier.shared_files, *settings.verifier_files]
        with timeout_paused():
            try:
                outputs = await collect_outputs(
                    self._sandbox, settings.outputs, task_paths, verifier_paths
                )
            except SandboxFileError as error:
                return Grade.failed(str(error))
            await self.close()
            grade = await verifier.grade(settings, outputs.files, messages)
        if outputs.left_out and grade.reward != 1:
            names = ", ".join(outputs.left_out)
            return replace(grade, detail=f"{grade.detail}; left out of the outputs: {names:.200}")
        return grade
