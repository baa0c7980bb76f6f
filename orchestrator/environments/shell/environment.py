"""Runs a shell episode: the model works in one sandbox, and its outputs are verified in another."""

import logging
import re
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from posixpath import normpath

from orchestrator.data.prompts import PromptBuilder, RowError
from orchestrator.environments.base import Environment, InitialObservation, Session
from orchestrator.environments.shell.checks.scores import WARNING, verifier_mistake
from orchestrator.environments.shell.commands import (
    as_observation,
    describe_execution,
    has_failed,
    run_command,
)
from orchestrator.environments.shell.guard import Guard, Snapshot
from orchestrator.environments.shell.loading import LoadedTask, TaskLoader
from orchestrator.environments.shell.session import ShellToolSession
from orchestrator.environments.shell.tasks import ShellTask, ShellTaskReader, is_pattern
from orchestrator.environments.shell.verifier import Verifier
from orchestrator.environments.shell.workspace import (
    LEFT_OUT,
    Changes,
    Submission,
    as_patterns,
    collect_changes,
    put_task_files,
    snapshot_of,
    state_after_setup,
    with_runnable_scripts,
)
from orchestrator.errors import GraderError, InputError
from orchestrator.records import Grade, Message, Task, ToolCall
from orchestrator.runtime.concurrency import timeout_paused
from orchestrator.sandbox.base import CommandResult, Sandbox, SandboxError, SandboxFileError
from orchestrator.sandbox.pool import REMOTE_CONCURRENCY, SandboxPool
from orchestrator.sandbox.spec import SandboxSpec
from orchestrator.sandbox.trees import Tree, TreeTooLargeError
from orchestrator.sandbox.trees_guest import matches

log = logging.getLogger(__name__)

NAMES_TESTS = re.compile(r"(?<![a-z])(tests?|testing|specs?)(?![a-z])")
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
    loader: TaskLoader
    verifier: Verifier
    max_output_bytes: int
    _has_warned: bool = False

    async def start(self) -> None:
        for image in (None, *self.images):
            await self.sandboxes.start(SandboxSpec(image, is_workspace=True))

    def check_task(self, task: Task) -> InitialObservation:
        self.read_task(task)
        return ShellSession(self, task).initial_observation()

    async def load(self, task: Task) -> LoadedTask:
        return await self.loader.load(self.read_task(task), self.read_task.folder_of(task))

    async def sandbox_specs(self, task: Task) -> Sequence[SandboxSpec]:
        loaded = await self.load(task)
        return loaded.spec, loaded.verifier_spec

    async def self_test(self, task: Task) -> None:
        settings = self.read_task(task)
        try:
            for spec in await self.sandbox_specs(task):
                await self.sandboxes.start(spec)
            idle = await self._attempt(task, is_solved=False)
            has_solution = settings.solution or settings.patch
            solved = await self._attempt(task, is_solved=True) if has_solution else None
        except (InputError, GraderError, SandboxError, SandboxFileError) as error:
            raise RowError(task, str(error)) from None
        if mistake := verifier_mistake(settings, idle, solved):
            raise RowError(task, mistake)
        if warning := (solved or idle).extras.get(WARNING):
            log.warning("%s: %s", task.origin, warning)
        if not solved and (missing := _missing_program(settings, idle)):
            raise RowError(task, f"`verify` runs `{missing}`, which its sandbox does not have")
        if solved and solved.reward != 1:
            column = "solution" if settings.solution else "patch"
            fix = "list what it must change in `editable`, " * (LEFT_OUT in solved.detail)
            raise RowError(
                task, f"`{column}` fails ({solved.detail}); {fix}fix the row, or remove it"
            )
        if solved and idle.reward == 1:
            raise RowError(task, "doing nothing passes `verify`; make it check the task")
        if idle.reward == 1 and not self._has_warned:  # the task may be to leave something alone
            self._has_warned = True
            log.warning("%s: doing nothing passes `verify`, as it may in other rows", task.origin)

    def open(self, task: Task, group_seed: int, seed: int) -> Session:
        return ShellSession(self, task)

    async def _attempt(self, task: Task, is_solved: bool) -> Grade:
        """Grades a scripted episode. The output of the row's `solution` stands for its reply."""
        session, reply, failure = ShellSession(self, task), "", ""
        try:
            messages = (await session.prepare()).messages
            if is_solved:
                await session.apply_solution_patch()
            if is_solved and (command := self.read_task(task).solution):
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
    _loaded: LoadedTask
    _sandbox: Sandbox
    _snapshot: Snapshot
    _start: Tree
    """The verifier's copy of the task's files, to which the episode's changes are applied."""

    def __init__(self, environment: ShellEnvironment, task: Task) -> None:
        super().__init__(task, environment.prompt_builder, environment.max_output_bytes)
        self._environment = environment

    async def prepare(self) -> InitialObservation:
        environment = self._environment
        with timeout_paused():
            self._loaded = loaded = await environment.load(self.task)
        settings, lasting = loaded.settings, environment.sandboxes.lasting(loaded.spec)
        self._sandbox = await self.exit_stack.enter_async_context(lasting)
        await put_task_files(self._sandbox, loaded.files)
        # A repository's tests need all of it, whatever the outputs are.
        needed = None if settings.repository else self._outputs
        files, listing = loaded.files, loaded.listing
        if settings.setup:
            result = await run_command(self._sandbox, settings.setup, settings.setup_timeout_s)
            if has_failed(result):
                raise GraderError(f"`setup` {describe_execution(result)}")
        if settings.setup and needed != []:
            try:
                files, listing = await state_after_setup(
                    self._sandbox, files, listing, self._max_bytes, needed
                )
            except SandboxFileError as error:
                raise GraderError(f"after `setup`, {_with_key(error)}") from None
        self._snapshot, self._start = snapshot_of(listing, files), files
        if needed is not None:
            listed = {path: entry for path, entry in files.items() if matches(path, needed)}
            self._start = with_runnable_scripts(listed)
        return self.initial_observation()

    async def run(self, command: str) -> CommandResult:
        return await run_command(self._sandbox, command, self._loaded.settings.timeout_s)

    async def apply_solution_patch(self) -> None:
        patch = await self._loaded.solution_patch()
        await put_task_files(self._sandbox, patch.written, patch.deleted)

    async def grade(self, messages: list[Message]) -> Grade:
        loaded, changes = self._loaded, Changes()
        with timeout_paused():
            if self._outputs != []:
                guard = await self._guard()
                try:
                    changes = await collect_changes(
                        self._sandbox, guard, self._max_bytes, outputs=self._outputs
                    )
                except SandboxFileError as error:
                    return Grade.failed(_with_key(error))
            await self.close()
            submission = Submission(
                loaded.verifier_spec, self._start, loaded.verifier_files, changes
            )
            grade = await self._environment.verifier.grade(loaded.settings, submission, messages)
        return changes.annotate(grade)

    async def _guard(self) -> Guard:
        loaded, settings = self._loaded, self._loaded.settings
        installed: frozenset[str] = frozenset()
        if settings.outputs is None or any(map(is_pattern, settings.outputs)):
            installed = await self._environment.loader.installed_modules(loaded.verifier_spec)
        # An output is asked for, unless it is a pattern that says nothing of tests or hidden files.
        asked = (normpath(each) for each in settings.outputs or ())
        editable = [each for each in asked if not is_pattern(each) or each.startswith(".")]
        editable += [each for each in self._outputs or () if NAMES_TESTS.search(each)]
        commands = settings.verify
        if settings.fail_to_pass and "--doctest-modules" not in "".join(commands):
            commands = [*commands, " ".join(["pytest", *settings.named_test_files])]
        return Guard(
            self._snapshot,
            loaded.verifier_files.written,
            commands,
            installed,
            protected=[*as_patterns(settings.protected), *loaded.verifier_files.deleted],
            editable=[*editable, *as_patterns(settings.editable)],
        )

    @property
    def _outputs(self) -> list[str] | None:
        outputs = self._loaded.settings.outputs
        return None if outputs is None else as_patterns(outputs)

    @property
    def _max_bytes(self) -> int:
        own = self._loaded.settings.max_workspace_mb
        return int((own or self._environment.sandboxes.config.disk_mb) * 2**20)


def _with_key(error: SandboxFileError) -> str:
    is_too_large = isinstance(error, TreeTooLargeError)
    return f"the changes exceed `max_workspace_mb`: {error}" if is_too_large else str(error)
