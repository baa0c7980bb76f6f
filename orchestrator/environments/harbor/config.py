"""The schema, checks and factory of the `harbor` environment."""

import json
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from orchestrator.config.checks import Access, CheckContext, requires
from orchestrator.config.environment import OriginalRows, RowsConfig
from orchestrator.config.issues import Issue
from orchestrator.config.sandbox import IMAGE_KEYS, SandboxConfig
from orchestrator.config.section import (
    DataFolders,
    HubData,
    ListedRows,
    Text,
    VariableName,
    referenced_stage,
)
from orchestrator.config.traits import Trait
from orchestrator.data.prompts import PromptBuilder
from orchestrator.data.tasks import row_tasks
from orchestrator.environments.base import Environment
from orchestrator.environments.harbor.files import TaskError
from orchestrator.environments.harbor.folders import (
    FoundTasks,
    find_tasks,
    matches,
    task_fingerprint,
    task_folders,
)
from orchestrator.environments.harbor.sandboxes import Network, Planner, TaskPlan
from orchestrator.errors import InputError, did_you_mean
from orchestrator.records import Task
from orchestrator.wording import counted

if TYPE_CHECKING:
    from orchestrator.sandbox.pool import SandboxPool

log = logging.getLogger(__name__)

MAX_SHOWN_TASKS = 20


class HarborConfig(RowsConfig):
    """Folders of Harbor or Terminal-Bench tasks, which are done with a shell."""

    kind: Literal["harbor"]
    train: DataFolders | None = None  # type: ignore[assignment]
    """The tasks to train on: a folder of task folders, one task's folder, a list of those, or
    `stage:NAME` for the tasks that an earlier stage kept."""
    eval: DataFolders | None = None  # type: ignore[assignment]
    """The tasks to evaluate on. Default: tasks held out of `train`."""
    exclude: list[Text] = []
    """Tasks to leave out, by name or by a pattern such as `gpu-*`."""
    prompt: Text | None = None
    """The user's message, as a Jinja template in which `prompt` is the task's instruction. Default:
    the instruction."""
    system: Text | None = None
    """A system message, as a Jinja template that can use the task's columns."""
    network: Network = "none"
    """Who can reach the network: nobody, the verifier, or the model's commands too. The verifier
    runs what the model wrote. A task that asks for no network never has one."""
    pass_env: list[VariableName] = []
    """The variables of this machine that a task may ask for as `${NAME}`."""
    force_build: bool = False
    """Whether a task's Dockerfile is built even if the task names a `docker_image`."""
    editable: Annotated[list[Text], Trait.GRADING] = []
    """Files whose changes the verifier sees although they look like tests or their settings, as
    paths or patterns. They are absolute, or start in the working folder."""
    timeout_s: PositiveFloat | None = None
    """The time limit for one command. Default: what is left of the task's own limit for all of its
    commands, or 600 if it has none."""
    max_output_bytes: Annotated[int, Field(ge=16, le=2**20)] = 2048
    """How much of the end of a command's stdout, and of its stderr, the model is shown."""
    capacity: PositiveInt | None = None
    """The most concurrent episodes. Default: as for `shell`."""
    _chosen_from: Any = None
    """The folders of the stage that `train` names."""

    uses_sandbox = True
    has_own_images = True

    @property
    def prompt_templates(self) -> tuple[str | None, str | None]:
        return self.prompt, self.system

    @property
    def fingerprinter(self) -> Callable[[Task], Any]:
        return task_fingerprint

    def row_validator(self, sandbox_backend: str) -> Callable[[Task], object]:
        return task_fingerprint  # `check_tasks` reports on the tasks, all at once

    def follow(self, original: OriginalRows) -> None:
        super().follow(original)
        self._chosen_from = original.chosen_from

    def rows_of(self, source: Any) -> str | HubData | ListedRows:
        if self._is_stage_output(source):
            return str(source)
        folders = _as_list(source)
        return find_tasks(folders, self.exclude).rows(" and ".join(folders))

    def folder_checksums(self) -> dict[str, dict[str, str]]:
        checksums = {}
        for folder in (*self._folders(self.train), *self._folders(self.eval)):
            with suppress(InputError):  # validation says why
                tasks = find_tasks([folder], self.exclude).tasks
                checksums[folder] = {task.name: task.checksum for task in tasks}
        return checksums

    def check(self, context: CheckContext) -> Iterator[Issue]:
        has_images = context.settings.sandbox.backend in IMAGE_KEYS
        for key, is_set in (("network", self.network != "none"), ("force_build", self.force_build)):
            if is_set and not has_images:
                message = 'needs images; set sandbox.backend to "container", or remove it'
                yield context.error(f".{key}", message, "sandbox.backend")

    @requires(Access.FILES)
    def check_tasks(self, context: CheckContext) -> Iterator[Issue]:
        names, related = list[str](), (".exclude", ".network", ".pass_env", "sandbox.backend")
        for key, source in ((".train", self.train), (".eval", self.eval)):
            try:
                names += [n for each in self._folders(source) for n, _ in task_folders(Path(each))]
                found = find_tasks(self._folders(source), self.exclude)
            except InputError:
                return  # the scan of the rows reports it
            self._plans(found, context.settings.sandbox)
            for problem in self._problems(found):
                yield context.error(key, problem, *related)
            if found.excluded and not (found.tasks or found.refused):
                yield context.error(".exclude", f"leaves no task in `{key[1:]}`", key)
            elif found.excluded:
                total = len(found.excluded) + len(found.tasks) + len(found.refused)
                message = f"leaves out {len(found.excluded):,} of {counted(total, 'task')}"
                yield context.note(".exclude", f"{message} of `{key[1:]}`")
        for pattern in self.exclude if self._chosen_from is None else ():
            if not any(matches(name, pattern) for name in names):
                message = f"no task matches `{pattern}`{did_you_mean(pattern, names)}"
                yield context.warning(".exclude", message, ".train", ".eval")

    @requires(Access.MACHINE)
    def check_variables(self, context: CheckContext) -> Iterator[Issue]:
        for name in self.pass_env:
            if name not in os.environ:
                message = f"the variable {name} is not set"
                yield context.warning(".pass_env", message, blocks_launch=True)

    def build(self, sandboxes: "SandboxPool") -> Environment:
        from orchestrator.environments.harbor.environment import HarborEnvironment
        from orchestrator.environments.shell.environment import default_capacity

        sources = (self.train, self.eval, self._chosen_from)
        found = find_tasks([f for each in sources for f in self._folders(each)], self.exclude)
        plans = self._plans(found, sandboxes.config)
        if problems := list(self._problems(found)):
            raise InputError("\n".join(problems))
        if found.excluded:
            log.info(
                "%s: `exclude` leaves out %s", self.label, counted(len(found.excluded), "task")
            )
        return HarborEnvironment(
            self.label,
            *row_tasks(self, task_fingerprint),
            capacity=self.capacity or default_capacity(sandboxes),
            sandboxes=sandboxes,
            plans={plan.task.checksum: plan for plan in plans},
            prompt_builder=PromptBuilder(self.prompt, self.system, self.continue_final_message),
            network=self.network,
            editable=self.editable,
            timeout_s=self.timeout_s,
            max_output_bytes=self.max_output_bytes,
        )

    def _is_stage_output(self, source: Any) -> bool:
        is_file = isinstance(source, str) and Path(source).is_file()
        return bool(referenced_stage(source)) or (is_file and self._chosen_from is not None)

    def _folders(self, source: Any) -> list[str]:
        return [] if not source or self._is_stage_output(source) else _as_list(source)

    def _plans(self, found: FoundTasks, sandbox: SandboxConfig) -> list[TaskPlan]:
        """Also moves the tasks that these settings cannot run to `found.refused`."""
        planner = Planner(sandbox, self.network, tuple(self.pass_env), self.force_build)
        plans = []
        for task in found.tasks:
            try:
                plans.append(planner.plan(task))
            except TaskError as error:
                found.refused[task.name] = str(error)
        found.tasks = [plan.task for plan in plans]
        return plans

    def _problems(self, found: FoundTasks) -> Iterator[str]:
        names = sorted(found.refused)
        for name in names[:MAX_SHOWN_TASKS]:
            yield f"the task `{name}` cannot run: {found.refused[name]}"
        if names:
            listed = json.dumps([*self.exclude, *names], ensure_ascii=False)
            count = counted(len(names), "task")
            yield f"to go on without the {count} that cannot run, set exclude = {listed}"


def _as_list(source: str | list[str]) -> list[str]:
    return [source] if isinstance(source, str) else list(dict.fromkeys(source))
