"""Runs a Harbor episode: the model works in the task's sandbox, and then its test.sh runs."""

import asyncio
import logging
import posixpath
import re
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cached_property, partial
from importlib.metadata import version
from pathlib import Path

from orchestrator.config.requirements_file import read_requirements
from orchestrator.data.prompts import PromptBuilder, RowError
from orchestrator.environments.base import Environment, InitialObservation, Session, StepResult
from orchestrator.environments.harbor.files import checksum
from orchestrator.environments.harbor.folders import CHECKSUM
from orchestrator.environments.harbor.preflight import Attempt, refusal
from orchestrator.environments.harbor.rewards import read_reward, reward_files
from orchestrator.environments.harbor.sandboxes import (
    ARTIFACTS,
    FOLDERS,
    SOLUTION,
    TESTS,
    Network,
    SandboxPlan,
    TaskPlan,
)
from orchestrator.environments.harbor.schema import ArtifactTable
from orchestrator.environments.harbor.undo import (
    Baseline,
    Changes,
    call,
    read_paths,
    take_baseline,
    undo,
)
from orchestrator.environments.harbor.uploads import (
    script_input,
    solution_of,
    staged_spec,
    task_sandbox,
    tests_of,
)
from orchestrator.environments.shell.checks.run import UNPROTECTED, Check, CheckResult, run_check
from orchestrator.environments.shell.commands import describe_execution, has_failed
from orchestrator.environments.shell.session import ShellToolSession
from orchestrator.environments.shell.tasks import Command
from orchestrator.errors import GraderError, InputError, RunError
from orchestrator.records import Grade, Message, Task, Turn
from orchestrator.runtime.concurrency import timeout_paused
from orchestrator.sandbox.base import CommandResult, Sandbox, SandboxError, SandboxFileError
from orchestrator.sandbox.cache import cache_folder
from orchestrator.sandbox.pool import SandboxPool
from orchestrator.sandbox.spec import SandboxSpec
from orchestrator.sandbox.supervision import KILLED
from orchestrator.sandbox.trees import Entry, Tree, write_tree
from orchestrator.wording import clipped, counted, printable

log = logging.getLogger(__name__)

DEFAULT_COMMAND_TIMEOUT_S = 600.0
IN_BASH = 'command -v bash >/dev/null && exec bash -c -- "$1"; exec sh -c -- "$1"'
PROGRESS_LINES = 20
ROOT = "0"


@dataclass(eq=False)
class HarborEnvironment(Environment):
    name: str
    train_tasks: Sequence[Task]
    eval_tasks: Sequence[Task]
    _: KW_ONLY
    capacity: int | None
    sandboxes: SandboxPool
    plans: Mapping[str, TaskPlan]
    """By the task's checksum."""
    prompt_builder: PromptBuilder
    network: Network
    editable: Sequence[str]
    timeout_s: float | None
    max_output_bytes: int
    _checked: set[str] = field(default_factory=set)
    _warnings: set[str] = field(default_factory=set)

    advice = "fix those tasks, or list them in `exclude`"

    async def start(self) -> None:
        if any(plan.agent.layout for plan in self.plans.values()):
            await self.sandboxes.start(SandboxSpec(folders=FOLDERS, is_workspace=True))
            self._warn_once(
                f"the `{self.sandboxes.backend}` sandbox is not using the tasks' images; they get "
                "their files and variables, with this machine's programs and sandbox.requirements"
            )
        if count := sum(not plan.task.solution_script for plan in self.plans.values()):
            tasks = counted(count, "task")
            self._warn_once(
                f"nothing shows that {tasks} without a solution.sh or solve.sh can be passed"
            )

    def plan_of(self, task: Task) -> TaskPlan:
        if plan := self.plans.get(task.row.get(CHECKSUM, "")):
            return plan
        raise RowError(task, f"its `{CHECKSUM}` is not that of any task in the folders")

    async def sandbox_specs(self, task: Task) -> Sequence[SandboxSpec]:
        plan = self.plan_of(task)
        sandboxes = [plan.agent, *[plan.verifier] * plan.has_own_verifier]
        return [await asyncio.to_thread(staged_spec, each) for each in sandboxes]

    def check_task(self, task: Task) -> InitialObservation:
        return HarborSession(self, task).initial_observation()

    def open(self, task: Task, group_seed: int, seed: int) -> Session:
        return HarborSession(self, task)

    async def self_test(self, task: Task) -> None:
        """A task that has passed is not tried again until it or its sandbox changes."""
        plan = self.plan_of(task)
        key = plan.task.checksum, plan.agent.spec, plan.verifier.spec, self._settings
        passed = cache_folder("checked-tasks") / checksum([*key, plan.verifier_variables])
        try:
            for spec in await self.sandbox_specs(task):
                await self.sandboxes.start(spec)
            if not passed.exists():
                await self._try(task, plan)
                passed.touch()
        except (InputError, GraderError, SandboxError, SandboxFileError) as error:
            raise error if isinstance(error, RowError) else RowError(task, str(error)) from None
        finally:
            self._checked.add(plan.task.checksum)
            done, total = len(self._checked), len(self.plans)
            if done % max(total // PROGRESS_LINES, 1) == 0 or done == total:
                log.info("%s: checked %s of %s", self.name, f"{done:,}", counted(total, "task"))

    async def _try(self, task: Task, plan: TaskPlan) -> None:
        idle, script = await self._attempt(task, None), plan.task.solution_script
        solved = await self._attempt(task, script) if script and not idle.has_full_marks else None
        if reason := refusal(plan, self.network, idle, solved):
            raise RowError(task, reason)

    async def _attempt(self, task: Task, solution: Path | None) -> Attempt:
        session, solved = HarborSession(self, task), CommandResult(0)
        try:
            await session.prepare()
            solved = await session.run_solution(solution) if solution else solved
            grade = await session.grade([])
        finally:
            await session.close()
        if has_failed(solved):
            grade = replace(grade, detail=f"it {describe_execution(solved)}; {grade.detail}")
        if not (check := session.check):
            raise RowError(task, grade.detail)
        if check.is_unprotected:
            self._warn_once(UNPROTECTED, f"{task.origin}: ")
        return Attempt(grade, _output(solved), _output(check.command), bool(check.sessions))

    @cached_property
    def _settings(self) -> object:
        """What else decides how a task fares."""
        config = self.sandboxes.config
        packages = config.requirements and read_requirements(Path(config.requirements)).text
        sandbox = config.model_dump(exclude={"concurrency", "requirements"})
        return version("rlrun"), sandbox, packages, self.editable

    def _warn_once(self, message: str, place: str = "") -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            log.warning("%s%s", place or f"{self.name}: ", message)


def _output(result: CommandResult) -> str:
    return (result.stdout + result.stderr).decode(errors="replace")


class HarborSession(ShellToolSession):
    check: CheckResult | None = None
    """Set once the verifier has run."""
    _plan: TaskPlan
    _sandbox: Sandbox
    _baseline: Baseline
    _tests: Tree

    def __init__(self, environment: HarborEnvironment, task: Task) -> None:
        super().__init__(task, environment.prompt_builder, environment.max_output_bytes)
        self._environment, self._seconds_left = environment, float("inf")

    async def prepare(self) -> InitialObservation:
        self._plan = plan = self._environment.plan_of(self.task)
        task = plan.task
        self._seconds_left = task.settings.agent.timeout_sec or float("inf")
        with timeout_paused():
            if await asyncio.to_thread(lambda: task.has_changed):
                raise RunError(
                    f"{task.folder} has changed since the run began, so its scores would not be "
                    "comparable; put it back, or resume with --force"
                )
            self._tests = {} if task.has_tests_in_image else await asyncio.to_thread(tests_of, task)
            await self._open(plan.agent)
        return self.initial_observation()

    async def shell(self, command: Command) -> str:
        """Run a command with bash. Files persist between commands; variables, the working folder
        and processes do not."""
        return await super().shell(command)

    async def run(self, command: str) -> CommandResult:
        if self._seconds_left <= 0:
            return CommandResult(KILLED, exceeded="time")
        own_limit = self._plan.task.settings.agent.timeout_sec
        limit = self._environment.timeout_s or own_limit or DEFAULT_COMMAND_TIMEOUT_S
        words = ["sh", "-c", IN_BASH, "sh", command]
        result = await self._sandbox.exec(words, min(limit, self._seconds_left))
        self._seconds_left -= result.duration_s
        return result

    async def advance(self, turn: Turn) -> StepResult:
        """As in Harbor, what the model has done when its time is up is still verified."""
        step = await super().advance(turn)
        return replace(step, done=True) if self._seconds_left <= 0 else step

    async def run_solution(self, script: Path) -> CommandResult:
        plan = self._plan
        await write_tree(self._sandbox, solution_of(plan.task, script), SOLUTION)
        variables = {"DEBIAN_FRONTEND": "noninteractive"} | plan.solution_variables
        limit = plan.task.settings.agent.timeout_sec or DEFAULT_COMMAND_TIMEOUT_S
        stdin = script_input(f"{SOLUTION}/solve.sh", variables)
        return await self._sandbox.exec(["sh", "-s"], limit, stdin)

    async def grade(self, messages: list[Message]) -> Grade:
        with timeout_paused():
            try:
                undone, code = await self._hand_over()
            except SandboxFileError as error:
                return Grade(0.0, detail=f"the sandbox cannot be verified: {printable(str(error))}")
            plan, texts = self._plan, (entry.content for entry in self._tests.values())
            check = Check(
                ["sh", "-s"],
                plan.task.settings.verifier.timeout_sec,
                stdin=script_input(f"{TESTS}/test.sh", plan.verifier_variables),
                own_files=[TESTS],
                changed_files=code,
                reward_files=() if plan.task.is_older_layout else reward_files(texts),
            )
            self.check = await run_check(self._sandbox, check)
            await self.close()
        grade = _grade_of(self.check, plan.task.is_older_layout)
        notes = ["the model's commands used up the task's time"] * (self._seconds_left <= 0)
        if undone:
            notes.append(f"changes were undone in {clipped(printable(', '.join(undone)), 300)}")
        return replace(grade, detail="; ".join([grade.detail, *notes]))

    async def _open(self, plan: SandboxPlan) -> None:
        environment = self._environment
        opened = task_sandbox(environment.sandboxes, plan)
        self._sandbox = await self.exit_stack.enter_async_context(opened)
        self._baseline = await take_baseline(
            self._sandbox, plan, self._plan.task.instruction, self._tests, environment.editable
        )

    async def _hand_over(self) -> Changes:
        """Makes the verifier's sandbox ready."""
        plan = self._plan
        await self._run_collectors()
        if plan.has_own_verifier:
            await self._move_artifacts()
        here = plan.verifier if plan.has_own_verifier else plan.agent
        is_switched = here.spec != plan.verifier.spec
        if is_switched:
            await self._sandbox.switch(ROOT, here.spec.has_network)
        open_untouched = partial(task_sandbox, self._environment.sandboxes, here)
        changes = await undo(self._sandbox, self._baseline, open_untouched)
        await write_tree(self._sandbox, self._tests, TESTS)
        if plan.task.has_tests_in_image:
            await self._sandbox.exec(["chmod", "+x", f"{TESTS}/test.sh"], DEFAULT_COMMAND_TIMEOUT_S)
        if is_switched:
            await self._sandbox.switch(plan.verifier.spec.user, plan.verifier.spec.has_network)
        return changes

    async def _run_collectors(self) -> None:
        """They write down state for the verifier, which is left to judge if one fails."""
        agent = self._plan.agent
        for each in self._plan.task.settings.verifier.collect:
            is_switched = not agent.layout and each.user != agent.spec.user
            if is_switched:
                await self._sandbox.switch(each.user, agent.spec.has_network)
            await self._sandbox.exec(["sh", "-c", IN_BASH, "sh", each.command], each.timeout_sec)
            if is_switched:
                await self._sandbox.switch(agent.spec.user, agent.spec.has_network)

    async def _move_artifacts(self) -> None:
        """Ends the model's sandbox, and gives the verifier's only what the task names."""
        artifacts, sources = dict[str, Entry](), []
        for each in (ArtifactTable(source=ARTIFACTS), *self._plan.task.settings.artifacts):
            source = posixpath.normpath(posixpath.join(self._baseline.workdir, each.source))
            is_wanted = partial(_is_kept, patterns=each.exclude)
            if found := await read_paths(self._sandbox, [source], is_wanted):
                artifacts |= found
                sources.append(source)
        await self.close()
        await self._open(self._plan.verifier)
        await call(self._sandbox, "remove", sources, [])
        await write_tree(self._sandbox, artifacts, "/")


def _is_kept(path: str, patterns: Sequence[str]) -> bool:
    """As with `tar --exclude`, a pattern may match any run of whole names in the path."""
    plain = (pattern.removeprefix("./").strip("/") for pattern in patterns)
    return not any(fnmatchcase(f"/{path}/", f"*/{pattern}/*") for pattern in plain)


def _grade_of(check: CheckResult, is_by_exit_code: bool) -> Grade:
    """Whatever keeps a verifier from giving a reward may be the model's doing, so it scores 0."""
    reward, detail = float(check.has_passed and is_by_exit_code), ""
    if check.fault:
        return Grade(0.0, detail=f"the verifier failed: {check.describe()}", extras=check.extras)
    if not is_by_exit_code:
        try:
            reward, named = read_reward(check.rewards)
            detail = clipped(", ".join(f"{name} {value:g}" for name, value in named.items()), 300)
        except ValueError as error:
            detail = str(error)
    if reward >= 1:
        return Grade(reward, detail=printable(detail) or "passed")
    parts = filter(None, [printable(detail), re.sub("^it ", "the verifier ", check.describe())])
    return Grade(reward, detail="; ".join(parts), extras=check.extras)
