"""The `prime` sandbox backend: each sandbox is a virtual machine on Prime Intellect's service."""

import asyncio
import logging
import math
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from orchestrator.config.sandbox import PRIME_KEY_VARIABLE, SandboxConfig
from orchestrator.errors import InputError, missing_extra
from orchestrator.runtime.http import read_api_key
from orchestrator.runtime.retries import retry
from orchestrator.sandbox.base import Sandbox, SandboxError
from orchestrator.sandbox.remote.installing import INSTALL_PYTHON, install_requirements
from orchestrator.sandbox.remote.sandbox import (
    DEFAULT_IMAGE,
    PROBE_DEADLINE_S,
    SUPPORTED_FIELDS,
    RemoteSandbox,
    probe,
)
from orchestrator.sandbox.spec import DEFAULT_SPEC, SandboxSpec

try:
    from orchestrator.integrations.prime.checkpoints import checkpoint_after
    from orchestrator.integrations.prime.machine import PrimeMachine
    from orchestrator.integrations.prime.service import PrimeService
except ModuleNotFoundError:
    raise missing_extra("prime_sandboxes", "prime") from None

log = logging.getLogger(__name__)

IMAGE_DISK_GB = 5  # Prime's default, which must hold the image too
INSTALL_MEMORY_GB, SAVING_MINUTES = 2, 15
RETRY_DELAYS_S = (1.0, 5.0)
DISK_CAVEAT = "Prime applies `disk_mb` to each file; only the machine's disk bounds their sum."


class PrimeBackend:
    def __init__(
        self, config: SandboxConfig, hidden: Sequence[Path] = (), spec: SandboxSpec = DEFAULT_SPEC
    ) -> None:
        self._config, self._spec = config, spec
        self._image = config.image or DEFAULT_IMAGE
        self._key_variable = config.api_key_env or PRIME_KEY_VARIABLE
        self._source: dict[str, Any] = {
            "docker_image": self._image,
            "disk_size_gb": IMAGE_DISK_GB + config.disk_mb // 1024,
        }
        """What machines start from: the image, or a checkpoint of it."""
        self._service: PrimeService | None = None
        self._machines: set[PrimeMachine] = set()
        self._discarding: set[asyncio.Task[None]] = set()
        self._has_own_user = self._is_closed = False
        self.caveats: Sequence[str] = (DISK_CAVEAT,)

    async def build(self) -> None:
        """Also tries a machine, since that is what makes Prime fetch and convert the image."""
        self._spec.refuse_all_but("prime", *SUPPORTED_FIELDS)
        requirements = install_requirements(self._spec, self._config.python)
        self._service = PrimeService.acquire(read_api_key(self._key_variable))
        delays, source = iter(RETRY_DELAYS_S), self._source

        async def attempt() -> None:
            self._source = source
            await self._prepare(requirements)

        try:
            await retry(
                attempt, SandboxError, lambda e: None if self._fix(e) else next(delays, None)
            )
        except SandboxError as error:
            fix = self._fix(error) or "check the service's state and PRIME_API_BASE_URL"
            raise InputError(f"Prime cannot run code in {self._image}: {error}; {fix}") from None

    async def start(self) -> None:
        """`build` has checked all there is."""

    async def open(self) -> Sandbox:
        machine = await self._boot()
        return RemoteSandbox(machine, self._config, self._spec, self._has_own_user)

    async def close(self) -> None:
        self._is_closed = True
        machines, self._machines = self._machines, set()
        errors = await asyncio.gather(*(m.delete() for m in machines), return_exceptions=True)
        await asyncio.gather(*self._discarding)
        if left := sorted(machine.name for machine in machines if machine.may_exist):
            message = "Prime may bill for these sandboxes until their lifetime ends: %s (%s)"
            log.warning(message, ", ".join(left), next(filter(None, errors), ""))
        service, self._service = self._service, None
        if service:
            await service.release()

    async def _prepare(self, requirements: str | None) -> None:
        async with self._temporary() as machine:
            lacks_python = await self._lacks_python(machine)
            if not (lacks_python or requirements):
                return await self._probe(machine)
        if lacks_python:
            await self._install(INSTALL_PYTHON, "Python")
            self.caveats = (DISK_CAVEAT, "An image without Python gets it installed on Prime.")
        if requirements:
            await self._install(requirements, "the requirements")
        async with self._temporary() as machine:
            return await self._probe(machine)

    async def _lacks_python(self, machine: PrimeMachine) -> bool:
        if self._config.python != "python3":
            return False  # the user has named one, and the probe reports it if it is missing
        return (await machine.run("command -v python3", PROBE_DEADLINE_S))[0] == 1

    async def _install(self, script: str, what: str) -> None:
        assert self._service
        timeout_s = math.ceil(self._config.build_timeout_s)
        open_machine = partial(
            self._temporary,
            network_allowlist=None,
            memory_gb=max(INSTALL_MEMORY_GB, self._settings()["memory_gb"]),
            timeout_minutes=timeout_s // 60 + SAVING_MINUTES,
        )
        checkpoint = await checkpoint_after(
            script, what, self._source, self._service, open_machine, timeout_s
        )
        self._source = {"checkpoint_id": checkpoint}

    async def _probe(self, machine: PrimeMachine) -> None:
        self._has_own_user, caveats = await probe(machine, self._config, self._spec)
        self.caveats = (*self.caveats, *caveats)

    def _fix(self, error: SandboxError) -> str | None:
        """What the user can do about the error. None if it may pass by itself."""
        match error.kind:
            case "http_401" | "http_403":
                return f"check the key in {self._key_variable}, and PRIME_TEAM_ID"
            case "http_402":
                return "add credit to the account"
            case "image" | "http_400" | "http_422":
                return "check the image's name, and the limits of your account"
            case "boot":
                return "try again later, or raise `sandbox.build_timeout_s`"
            case "guest":
                return "the image needs bash and, as `sandbox.python`, Python 3.10 or later"
        return None

    def _settings(self) -> dict[str, Any]:
        return self._source | {
            "cpu_cores": math.ceil(self._spec.cpus or 1),
            "memory_gb": math.ceil(self._config.memory_mb / 1024),
            "network_allowlist": None if self._spec.has_network else [],
            "timeout_minutes": self._config.lifetime_minutes,
        }

    async def _boot(self, **settings: Any) -> PrimeMachine:
        if self._is_closed or not self._service:
            raise SandboxError("closed", "the backend is closed")
        is_root = not self._has_own_user
        machine = PrimeMachine(self._service, self._settings() | settings, is_root)
        self._machines = {machine, *(each for each in self._machines if each.may_exist)}
        try:
            await machine.boot(self._config.build_timeout_s)
        except BaseException:
            self._discard(machine)
            raise
        return machine

    @asynccontextmanager
    async def _temporary(self, **settings: Any) -> AsyncIterator[PrimeMachine]:
        machine = await self._boot(**settings)
        try:
            yield machine
        finally:
            discarding = self._discard(machine)
        await asyncio.shield(discarding)

    def _discard(self, machine: PrimeMachine) -> asyncio.Task[None]:
        """Deletes it in the background, where no cancellation reaches."""

        async def delete() -> None:
            with suppress(SandboxError):  # `close` tries again
                await machine.delete()

        task = asyncio.create_task(delete())
        self._discarding.add(task)
        task.add_done_callback(self._discarding.discard)
        return task
