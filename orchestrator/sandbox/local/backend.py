"""The `local` backend: picks an isolation that works here, and keeps its fork server running."""

import asyncio
import platform
import shutil
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from orchestrator.config.sandbox import SandboxConfig
from orchestrator.errors import InputError
from orchestrator.runtime.child_processes import RestartCounter
from orchestrator.sandbox.base import PYTHON, Sandbox, SandboxError, TrustedSource, last_line
from orchestrator.sandbox.local import apparmor
from orchestrator.sandbox.local.fork_server import START_DEADLINE_S, ForkServer
from orchestrator.sandbox.local.isolation import Isolation, ServerPlan
from orchestrator.sandbox.local.landlock import Landlock
from orchestrator.sandbox.local.namespaces import Namespaces
from orchestrator.sandbox.requirements.build import install_requirements
from orchestrator.sandbox.spec import DEFAULT_SPEC, SandboxSpec

ISOLATIONS: tuple[Callable[[ServerPlan], Isolation], ...] = (Namespaces, Landlock)
"""The strongest first."""

PROBE = TrustedSource("import os; os.access('.', os.W_OK) and open('probe', 'w')")
OTHER_WAYS = (
    "Landlock needs Linux 5.13 or later and libseccomp. Or set sandbox.backend to "
    '"container", or to "subprocess", which does not isolate.'
)


class NoIsolationError(InputError):
    """None of the isolations works on this machine."""


class LocalBackend:
    def __init__(
        self, config: SandboxConfig, hidden: Sequence[Path] = (), spec: SandboxSpec = DEFAULT_SPEC
    ) -> None:
        self._plan = ServerPlan(config, hidden, spec)
        self._isolation = ISOLATIONS[0](self._plan)
        self._failures: list[str] = []
        """The isolations that do not work here, each with its cause."""
        self._server: ForkServer | None = None
        self._restarting = asyncio.Lock()
        self._restarts = RestartCounter("the sandbox's fork server")

    @property
    def isolation(self) -> str:
        """The name of the one in use. Known after `start`."""
        return self._isolation.name

    @property
    def caveats(self) -> Sequence[str]:
        unlimited = (
            "`local` does not limit a task's CPUs, but counts their time against its timeout"
        )
        fallback = [
            f"`local` isolates with {self._isolation.name}, since it cannot use {failure}. "
            + _how_to_get_namespaces()
            for failure in self._failures
        ]
        return [*fallback, *self._isolation.caveats, *[unlimited] * bool(self._plan.spec.cpus)]

    async def build(self) -> None:
        spec = self._plan.spec
        spec.refuse_all_but("local", "requirements", "workdir", "folders", "variables", "cpus")
        if environment := await install_requirements(spec):
            self._plan = replace(self._plan, environment=environment.folder)

    async def start(self) -> None:
        self._failures = []
        for isolation in ISOLATIONS:
            self._isolation = isolation(self._plan)
            try:
                return await self._probe()
            except SandboxError as error:
                await self.close()
                if error.kind == "preload":
                    has_own = self._plan.environment
                    fix = "add it to the requirements" if has_own else "install it beside rlrun"
                    raise InputError(f"sandbox.preload: {error}; {fix}") from None
                cause = str(error).removeprefix("its server could not be started: ")
                cause = cause.partition(" See <")[0].rstrip(".")  # Debian's bubblewrap adds links
                self._failures.append(f"{self._isolation.name} ({cause})")
        raise NoIsolationError(
            f"the local sandbox cannot isolate here with {' or with '.join(self._failures)}. "
            f"{_how_to_get_namespaces()}. {OTHER_WAYS}"
        )

    async def open(self) -> Sandbox:
        async with self._restarting:
            if (lost := self._server) and not lost.is_alive():
                await self.close()
                self._restarts.record(lost.exit_reason, lost.last_lines)
            if self._server is None:
                self._restarts.check()
                self._server = ForkServer()
                await self._server.start(self._isolation)
        return await self._server.fork()

    async def close(self) -> None:
        server, self._server = self._server, None
        if server:
            server.stop()
        self._isolation.close()

    async def _probe(self) -> None:
        if sys.platform != "linux":
            raise SandboxError("start", f"this is {platform.system()}")
        sandbox = await self.open()
        try:
            probe = await sandbox.exec([PYTHON, "-c", PROBE], START_DEADLINE_S)
        finally:
            await sandbox.close()
        if probe.exit_code:
            raise SandboxError("start", last_line(probe.stderr) or f"exit {probe.exit_code}")


def _how_to_get_namespaces() -> str:
    if not shutil.which("bwrap"):
        return "For namespaces, run `apt install bubblewrap libseccomp2`"
    if apparmor.restricts_namespaces():
        return "AppArmor restricts namespaces here, and `rlrun doctor` says how to allow them"
    return "Namespaces need unprivileged user namespaces, which Docker's defaults forbid"
