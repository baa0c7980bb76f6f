"""Gets an image ready, finds out how it can run here, and opens containers of it."""

import asyncio
import posixpath
import shutil
import uuid
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from orchestrator.config.sandbox import SandboxConfig
from orchestrator.errors import InputError
from orchestrator.runtime.concurrency import clean_up
from orchestrator.sandbox import supervision
from orchestrator.sandbox.base import (
    Sandbox,
    SandboxError,
    command_environment,
    standalone_source,
)
from orchestrator.sandbox.container import host_python, init, privileges
from orchestrator.sandbox.container.apptainer import Apptainer
from orchestrator.sandbox.container.client import spawn_client
from orchestrator.sandbox.container.docker import Docker
from orchestrator.sandbox.container.image_python import ImagePython, python_problem
from orchestrator.sandbox.container.runtime import SCRATCH, Launch, Mount, Runtime
from orchestrator.sandbox.container.sandbox import ContainerSandbox
from orchestrator.sandbox.container.switching import SwitchingSandbox
from orchestrator.sandbox.requirements.build import install_requirements
from orchestrator.sandbox.spec import DEFAULT_SPEC, SandboxSpec

RUNTIMES = ("podman", "docker")
START_DEADLINE_S = 60.0
DEFAULT_PYTHON = SandboxConfig().python
ENVIRONMENT = "/.rlrun-requirements"
RESERVED_FOLDERS = ("/proc", "/sys", "/dev", host_python.TARGET, ENVIRONMENT)
CAVEATS = {
    "memory": "{} has no memory cgroup here, so `memory_mb` limits each process but not their sum.",
    "processes": "{} has no pids cgroup here, so `processes` is not enforced.",
    "cpus": "{} has no cpu cgroup here, so a task's `cpus` is not enforced.",
}
CHANGEABLE_PYTHON = (
    "rlrun's own Python cannot run in containers here, so its checks run on the image's, which a "
    "command in a writable image can change."
)
BARE_PYTHON = (
    f"an image has no `{DEFAULT_PYTHON}` of version 3.10 or later, so Python code that is graded "
    "there runs on rlrun's Python, with only its standard library."
)


class ContainerBackend:
    def __init__(
        self, config: SandboxConfig, hidden: Sequence[Path] = (), spec: SandboxSpec = DEFAULT_SPEC
    ) -> None:
        self._config, self._spec = config, spec
        installed = next((each for each in RUNTIMES if shutil.which(each)), RUNTIMES[0])
        name = config.runtime or installed
        self._runtime: Runtime = Apptainer() if name == Apptainer.name else Docker(name)
        self._launch: Launch | None = None
        self._python: Sequence[str] = [config.python]
        self._open: set[ContainerSandbox] = set()
        self.caveats: list[str] = []

    async def build(self) -> None:
        config, spec = self._config, self._spec
        if not shutil.which(self._runtime.name):
            wanted = config.runtime or " or ".join(RUNTIMES)
            raise InputError(f"the `container` sandbox needs {wanted}; install it, or use `local`")
        if not config.image and not spec.build_context:
            raise InputError("the `container` sandbox needs an image; set `sandbox.image`")
        _check_spec(spec)
        launch = Launch(config, spec, await self._runtime.image(config, spec), (config.python,))
        if own := await host_python.host_python():
            launch = replace(launch, interpreter=own.command, mounts=(own.mount,))
        if environment := await install_requirements(
            spec, ImagePython(launch, self._open_container)
        ):
            launch = replace(
                launch, mounts=(*launch.mounts, Mount(environment.folder, ENVIRONMENT))
            )
            self._python = [f"{ENVIRONMENT}/bin/python"]
        self._launch = launch

    async def start(self) -> None:
        assert self._launch
        self._launch, sandbox = await self._first_container(self._launch)
        try:
            await self._choose_python(self._launch, sandbox)
        except SandboxError as error:
            raise InputError(f"{self._runtime.name} cannot run {self._label}: {error}") from None
        finally:
            await clean_up(sandbox.close(), "a sandbox")
        missing = [limit for limit, holds in sandbox.enforced.items() if not holds]
        self.caveats += [CAVEATS[limit].format(self._runtime.name) for limit in missing]
        self.caveats += self._runtime.caveats(self._launch)
        if self._spec.is_writable and _is_on_image(self._launch):
            self.caveats.append(CHANGEABLE_PYTHON)

    async def open(self) -> Sandbox:
        assert self._launch
        container = await self._open_container(self._launch)
        if not self._spec.is_writable:
            return container
        return SwitchingSandbox(container, self._runtime, self._launch, self._open_container)

    async def close(self) -> None:
        await asyncio.gather(*(each.close() for each in self._open))

    @property
    def _label(self) -> str:
        context = self._spec.build_context
        return f"the image of {context}" if context else f"`{self._config.image}`"

    async def _first_container(self, launch: Launch) -> tuple[Launch, ContainerSandbox]:
        """Starts a container with all the limits that the runtime accepts here."""
        options = self._runtime.limit_options(launch)
        if options and (found := await self._attempt(launch, *chain(*options))):
            return found
        # Without a controller, some runtimes ignore its limit and others refuse to start.
        try:
            best = launch, await self._open_container(launch)
        except SandboxError as error:
            on_image = replace(
                launch,
                interpreter=(self._config.python,),
                mounts=tuple(each for each in launch.mounts if each.target != host_python.TARGET),
            )
            if launch == on_image:
                raise InputError(
                    f"{self._runtime.name} cannot run {self._label}, which here needs, as "
                    f"`sandbox.python`, Python 3.10 or later with ctypes: {error}"
                ) from None
            try:  # as where the runtime is on another machine, which lacks this one's files
                return await self._first_container(on_image)
            except InputError:
                message = f"{self._runtime.name} cannot run {self._label}: {error}"
                raise InputError(message) from None
        for option in options:
            if found := await self._attempt(best[0], *option):
                await best[1].close()
                best = found
        return best

    async def _attempt(self, launch: Launch, *more: str) -> tuple[Launch, ContainerSandbox] | None:
        launch = replace(launch, limits=(*launch.limits, *more))
        try:
            return launch, await self._open_container(launch)
        except SandboxError:
            return None

    async def _choose_python(self, launch: Launch, sandbox: ContainerSandbox) -> None:
        if not (problem := await python_problem(sandbox, self._python[0])):
            return
        if self._python != [DEFAULT_PYTHON] or _is_on_image(launch):
            raise InputError(
                f"{self._label} needs, as `sandbox.python`, Python 3.10 or later; "
                f"`{self._config.python}` gives: {problem}"
            )
        self._python = launch.interpreter
        self.caveats += [BARE_PYTHON] * (not self._spec.is_writable)

    async def _open_container(self, launch: Launch) -> ContainerSandbox:
        name, runtime = f"rlrun-{uuid.uuid4().hex}", self._runtime
        source = standalone_source(supervision.__name__, privileges.__name__, init.__name__)
        command = runtime.run_command(name, launch, ["-I", "-S", "-B", "-X", "utf8", "-c", source])
        settings = _init_settings(launch) | runtime.init_settings(launch)
        client = await spawn_client(command, runtime.client_variables)
        removal = runtime.remove_command(name)
        sandbox = ContainerSandbox(name, client, self._python, removal, self._open.discard)
        self._open.add(sandbox)
        try:
            await sandbox.start(settings, START_DEADLINE_S)
        except BaseException:
            await clean_up(sandbox.close(), "a sandbox")
            raise
        return sandbox


def _is_on_image(launch: Launch) -> bool:
    """Whether the first process runs on the image's Python."""
    return launch.interpreter == (launch.config.python,)


def _init_settings(launch: Launch) -> dict[str, Any]:
    """They go over stdin, since other users can read a command line."""
    config, spec, image = launch.config, launch.spec, launch.image
    fixed = command_environment(SCRATCH)
    has_requirements = any(mount.target == ENVIRONMENT for mount in launch.mounts)
    asked = {"VIRTUAL_ENV": ENVIRONMENT} if has_requirements else {}
    asked |= dict(spec.variables)
    settings = {
        "memory_bytes": config.memory_mb * 2**20,
        "file_bytes": config.disk_mb * 2**20,
        "processes": config.processes,
        "cpus": spec.cpus,
        "first_on_path": [f"{ENVIRONMENT}/bin"] * has_requirements,
        "owner_of": next((mount.target for mount in launch.mounts if mount.is_writable), None),
    }
    if spec.is_writable:
        return settings | {
            "user": spec.user or image.user,
            "folders": spec.folders,
            "workdir": spec.workdir or image.workdir or "/",
            "defaults": {key: value for key, value in fixed.items() if value != SCRATCH},
            "variables": {**image.variables, **asked},
        }
    own = {k: v for k, v in image.variables.items() if not k.lower().endswith("_proxy")}
    variables = own | fixed | asked
    return settings | {"workdir": spec.workdir or SCRATCH, "defaults": {}, "variables": variables}


def _check_spec(spec: SandboxSpec) -> None:
    for folder in (*spec.folders, *filter(None, [spec.workdir])):
        if not folder.startswith("/") or "\0" in folder:
            raise InputError(f"a sandbox's folder must be an absolute path, unlike {folder!r}")
    for folder in spec.folders:
        path = posixpath.normpath("/" + folder.lstrip("/"))
        if any(f"{path}/".startswith(f"{each}/") for each in RESERVED_FOLDERS):
            raise InputError(f"a container cannot have {folder!r} as a folder of its own")
        if not spec.is_writable and (path == "/" or ":" in path):
            raise InputError(f"a read-only container cannot have {folder!r} as a writable folder")
    if spec.user and not spec.is_writable:
        raise InputError("only a writable container can run its commands as a user of the image")
    for name, value in spec.variables:
        if not name or "=" in name or "\0" in name + value:
            raise InputError(f"{name!r} cannot be set as an environment variable")
