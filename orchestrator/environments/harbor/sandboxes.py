"""Decides which sandboxes a task gets, from what it asks for and what the config allows."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from orchestrator.config.sandbox import IMAGE_KEYS, SandboxConfig
from orchestrator.environments.harbor.files import TaskError
from orchestrator.environments.harbor.schema import NetworkMode
from orchestrator.environments.harbor.tasks import HarborTask, TaskImage
from orchestrator.environments.harbor.without_image import Layout, layout_of
from orchestrator.sandbox.spec import SandboxSpec

Network = Literal["none", "verifier", "all"]

TESTS, SOLUTION, LOGS = "/tests", "/solution", "/logs"
VERIFIER_LOGS, AGENT_LOGS, ARTIFACTS = "/logs/verifier", "/logs/agent", "/logs/artifacts"
FOLDERS = ("/app", LOGS, TESTS, SOLUTION)
IMAGE_LIMITS = {"disk_mb": 10240, "processes": 1024}
"""These replace the defaults of `[sandbox]`, which are meant for one small program."""
HOST_VARIABLE = re.compile(r"\$\{([^}:]+)(?::-(.*))?\}")


@dataclass(frozen=True)
class SandboxPlan:
    spec: SandboxSpec
    image: TaskImage
    checksum: str
    """The task's."""
    layout: Layout | None
    """What stands in for the image, on a backend that has none."""


@dataclass(frozen=True)
class TaskPlan:
    task: HarborTask
    agent: SandboxPlan
    verifier: SandboxPlan
    """If the verifier shares the model's sandbox, this differs only in its user and network."""
    verifier_variables: dict[str, str]
    solution_variables: dict[str, str]

    @property
    def has_own_verifier(self) -> bool:
        return self.task.verifier_image is not None


@dataclass(frozen=True)
class Planner:
    sandbox: SandboxConfig
    network: Network
    pass_env: tuple[str, ...]
    force_build: bool

    def plan(self, task: HarborTask) -> TaskPlan:
        """Raises `TaskError` if the task cannot be run with these settings."""
        agent, verifier = task.settings.agent, task.settings.verifier
        own = self._sandbox(task, task.image)
        other = own
        if task.verifier_image:  # it needs room for the artifacts
            other = self._sandbox(task, task.verifier_image, own.spec.folders)
        return TaskPlan(
            task,
            self._for_phase(own, agent.user, agent.network_mode, self.network == "all"),
            self._for_phase(other, verifier.user, verifier.network_mode, self.network != "none"),
            self._filled_in(verifier.env),
            self._filled_in(task.settings.solution.env),
        )

    def _sandbox(
        self, task: HarborTask, image: TaskImage, folders: tuple[str, ...] = FOLDERS
    ) -> SandboxPlan:
        settings, variables = image.settings, self._filled_in(image.settings.env)
        spec = SandboxSpec(memory_mb=settings.memory_mb, is_workspace=True)
        if self.sandbox.backend not in IMAGE_KEYS:
            layout = layout_of(image, task.folder)
            wanted = {*folders, *layout.folders}
            spec = replace(
                spec,
                workdir=layout.workdir,
                folders=tuple(sorted(f for f in wanted if wanted.isdisjoint(_parents(f)))),
                variables=tuple((layout.variables | variables).items()),
                disk_mb=settings.storage_mb,
            )
            return SandboxPlan(spec, image, task.checksum, layout)
        is_built = image.dockerfile is not None and (self.force_build or not settings.docker_image)
        spec = replace(
            spec,
            image=None if is_built else settings.docker_image,
            build_context=str(image.folder) if is_built else None,
            build_timeout_s=settings.build_timeout_sec if is_built else None,
            workdir=settings.workdir,
            folders=FOLDERS,
            is_writable=True,
            variables=tuple(variables.items()),
            disk_mb=settings.storage_mb or self._image_limit("disk_mb"),
            processes=self._image_limit("processes"),
            cpus=settings.cpus,
        )
        return SandboxPlan(spec, image, task.checksum, None)

    def _image_limit(self, key: str) -> int | None:
        is_default = getattr(self.sandbox, key) == SandboxConfig.model_fields[key].default
        return IMAGE_LIMITS[key] if is_default else None

    def _for_phase(
        self, plan: SandboxPlan, user: str | None, mode: NetworkMode | None, may_connect: bool
    ) -> SandboxPlan:
        """A task's file can take the network away, and never give it."""
        mode = mode or plan.image.settings.network_mode
        if may_connect and mode == "allowlist":
            raise TaskError("it allows only some hosts, and `network` would open them all")
        if plan.layout and user not in (None, "root", "0"):
            raise TaskError(f'it runs as the user `{user}`; set sandbox.backend to "container"')
        user, has_network = None if plan.layout else user, may_connect and mode == "public"
        return replace(plan, spec=replace(plan.spec, user=user, has_network=has_network))

    def _filled_in(self, variables: Mapping[str, str]) -> dict[str, str]:
        return {name: self._value(text) for name, text in variables.items()}

    def _value(self, text: str) -> str:
        if not (found := HOST_VARIABLE.fullmatch(text)):
            return text
        name, default = found.groups()
        if name in self.pass_env:
            return os.environ.get(name, default or "")
        if default is None:
            raise TaskError(
                f"it asks for this machine's variable {name}; `pass_env` can allow that"
            )
        return default


def _parents(folder: str) -> list[str]:
    return list(map(str, Path(folder).parents))
