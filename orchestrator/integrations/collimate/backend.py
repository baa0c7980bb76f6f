"""The `collimate` sandbox backend: each sandbox is a session on a Collimate node."""

import asyncio
import logging
import time
from base64 import b64encode
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from pathlib import Path

from orchestrator.config.sandbox import SandboxConfig
from orchestrator.errors import InputError, did_you_mean
from orchestrator.integrations.collimate.client import DAEMON, GATEWAY, CollimateNode
from orchestrator.integrations.collimate.templates import bake, image_of, is_image
from orchestrator.runtime.http import HttpError, read_api_key
from orchestrator.sandbox.base import Sandbox, SandboxError
from orchestrator.sandbox.remote.installing import install_requirements
from orchestrator.sandbox.remote.sandbox import (
    DEFAULT_IMAGE,
    GRACE_S,
    MAX_SCRIPT_BYTES,
    SUPPORTED_FIELDS,
    TRANSFER_DEADLINE_S,
    RemoteSandbox,
    probe,
    transferred,
)
from orchestrator.sandbox.spec import DEFAULT_SPEC, SandboxSpec

log = logging.getLogger(__name__)

CHUNK_BYTES = MAX_SCRIPT_BYTES * 3 // 4
MAX_TIMEOUT_S = 3600
SERVICE_TIMED_OUT = -1
AVOID_S = 30.0
CAVEATS = (
    "Collimate applies `memory_mb` to each process and `disk_mb` to each file; only the "
    "template's size bounds their sums, and it sets the number of cores.",
    f"Collimate ends any command after {MAX_TIMEOUT_S - GRACE_S:,} s.",
)
OPEN_NETWORK = (
    "Collimate refuses to block the network, so its own settings decide what code reaches."
)


class CollimateBackend:
    def __init__(
        self, config: SandboxConfig, hidden: Sequence[Path] = (), spec: SandboxSpec = DEFAULT_SPEC
    ) -> None:
        self._config, self._spec = config, spec
        self._api = GATEWAY if config.gateway else DAEMON
        self._nodes: list[CollimateNode] = []
        self._avoided_until: dict[CollimateNode, float] = {}
        self._creating: set[asyncio.Task[CollimateMachine]] = set()
        self._sessions: set[tuple[CollimateNode, str]] = set()
        self._template = config.template or ""
        self._blocks_network = not spec.has_network
        self._has_own_user = self._is_closed = False
        self.caveats: Sequence[str] = CAVEATS

    async def build(self) -> None:
        config, spec = self._config, self._spec
        spec.refuse_all_but("collimate", *SUPPORTED_FIELDS)
        script = install_requirements(spec, config.python)
        image = None if spec.image else config.image
        if config.gateway and is_image(self._template):
            image = self._template
        if not (config.urls and (self._template or image or script)):
            raise InputError(
                "the `collimate` sandbox needs `sandbox.urls`, and `sandbox.template` or "
                "`sandbox.image`"
            )
        if config.gateway and not config.api_key_env:
            raise InputError("the gateway needs a key; name its variable in `sandbox.api_key_env`")
        key = read_api_key(config.api_key_env) if config.gateway else ""
        self._nodes = [CollimateNode(url, self._api, key) for url in config.urls]
        if not (image or script):
            return
        if not config.gateway:
            raise InputError(
                "only Collimate's gateway can bake an image or requirements; use it, or load a "
                "template on the daemon and name that in `sandbox.template`"
            )
        gateway = await self._answering_node()
        image = image or (await image_of(gateway, self._template) if self._template else None)
        self._template = await bake(
            gateway, image or DEFAULT_IMAGE, script, spec.has_network, config.build_timeout_s
        )

    async def start(self) -> None:
        errors = list(filter(None, await asyncio.gather(*map(self._health_error, self._nodes))))
        if len(errors) == len(self._nodes):
            raise InputError(f"{'; '.join(errors)}; start Collimate, or correct `sandbox.urls`")
        for error in errors:
            log.warning("sandbox: %s; using the other nodes for now", error)
        await self._probe()

    async def open(self) -> Sandbox:
        machine = await self._open_machine()
        return RemoteSandbox(machine, self._config, self._spec, self._has_own_user)

    async def close(self) -> None:
        self._is_closed = True
        failures = await self._delete_all()  # first, in case a creation outlasts the cleanup
        if self._creating or self._sessions:
            await asyncio.gather(*self._creating, return_exceptions=True)
            failures = await self._delete_all()
        for node in self._nodes:
            await node.close()
        if failures:
            log.warning("Collimate still has %d of our sessions: %s", len(failures), failures[0])

    async def _answering_node(self) -> CollimateNode:
        """The first that is well. If no other is, the last, whose failure is then reported."""
        for node in self._nodes[:-1]:
            if not await self._health_error(node):
                return node
        return self._nodes[-1]

    async def _health_error(self, node: CollimateNode) -> str | None:
        """Returns why the node is unusable for now. Raises an error that waiting will not fix."""
        try:
            health = await node.health()
        except HttpError as error:
            self._avoid(node)
            return str(error)
        if health.get("status") == "draining":
            self._avoid(node)
            return f"{node.url} is draining"
        templates, wanted = health.get("templates"), self._template
        if not self._config.gateway and isinstance(templates, list) and wanted not in templates:
            advice = did_you_mean(wanted, map(str, templates)) or "; load it there"
            raise InputError(f"{node.url} has no template `{wanted}`{advice}")
        return None

    async def _probe(self) -> None:
        """Runs one command, which tests the key, the template and the interpreter."""
        try:
            machine = await self._first_machine()
            try:
                self._has_own_user, caveats = await probe(machine, self._config, self._spec)
            finally:
                await machine.delete()
        except SandboxError as error:
            raise InputError(
                f"Collimate cannot run code: {error}; {self._suggest_fix(error)}"
            ) from None
        self.caveats = (*self.caveats, *caveats)

    async def _first_machine(self) -> "CollimateMachine":
        """A template without a network device refuses a request to block its network."""
        try:
            return await self._open_machine()
        except _BadRequestError as error:
            if not self._blocks_network:
                raise
            self._blocks_network = False
            if "vsock" not in error.server_message:
                self.caveats = (*self.caveats, OPEN_NETWORK)
        return await self._open_machine()

    async def _open_machine(self) -> "CollimateMachine":
        if self._is_closed:
            raise SandboxError("closed", "the backend is closed")
        # Shielded, since a session whose id never arrives can't be deleted.
        creating = asyncio.create_task(self._create())
        self._creating.add(creating)
        creating.add_done_callback(self._creating.discard)
        return await asyncio.shield(creating)

    def _suggest_fix(self, error: SandboxError) -> str:
        match error.kind:
            case "unauthorized" | "forbidden" | "http_401" | "http_403":
                if self._config.gateway:
                    return f"check the key in {self._config.api_key_env}"
                return "for the gateway, set `sandbox.gateway` and `sandbox.api_key_env`"
            case "no_template" | "not_found" | "bad_request" | "http_404":
                return "check `sandbox.template` and `sandbox.gateway`"
            case "guest":
                return "set `sandbox.python` to a Python there, 3.10 or later"
        return "check the service's capacity and your quota"

    async def _create(self) -> "CollimateMachine":
        now = time.monotonic()
        *others, last = sorted(self._nodes, key=lambda n: self._avoided_until.get(n, 0) > now)
        chosen = others[0] if others else last
        self._nodes.remove(chosen)  # round robin
        self._nodes.append(chosen)
        try:
            for node in others:
                try:
                    return await self._create_on(node)
                except HttpError as error:
                    self._avoid(node)
                    if not self._api.never_started(error):
                        raise
            return await self._create_on(last)
        except HttpError as error:
            raise _sandbox_error(error) from None

    async def _create_on(self, node: CollimateNode) -> "CollimateMachine":
        session = await node.create(self._template, self._blocks_network)
        self._sessions.add((node, session))
        run, delete = partial(self._run, node, session), partial(self._delete, node, session)
        return CollimateMachine(run, delete)

    async def _run(
        self, node: CollimateNode, session: str, script: str, timeout_s: int
    ) -> tuple[int, str]:
        try:
            return await node.run(session, script, timeout_s)
        except HttpError as error:
            if self._api.never_started(error):
                self._avoid(node)
            raise _sandbox_error(error) from None

    async def _delete(self, node: CollimateNode, session: str) -> None:
        """If this fails, the session stays in `_sessions`, so that `close` tries again."""
        if (node, session) in self._sessions:
            try:
                await node.delete(session)
            except HttpError as error:
                raise _sandbox_error(error) from None
            self._sessions.discard((node, session))

    async def _delete_all(self) -> list[BaseException]:
        deletions = [self._delete(node, session) for node, session in self._sessions]
        return list(filter(None, await asyncio.gather(*deletions, return_exceptions=True)))

    def _avoid(self, node: CollimateNode) -> None:
        """Tries the node last for a while. A node that drains for an upgrade comes back."""
        self._avoided_until[node] = time.monotonic() + AVOID_S


class CollimateMachine:
    max_timeout_s: float = MAX_TIMEOUT_S
    max_reported_bytes = 11 * 2**20  # the service returns at most 16 MiB

    def __init__(
        self,
        run: Callable[[str, int], Awaitable[tuple[int, str]]],
        delete: Callable[[], Awaitable[None]],
    ) -> None:
        self._run, self._delete = run, delete

    async def run(self, script: str, timeout_s: int) -> tuple[int | None, str]:
        exit_code, text = await self._run(script, timeout_s)
        return None if exit_code == SERVICE_TIMED_OUT else exit_code, text

    async def upload(self, folder: str, name: str, content: bytes) -> None:
        for start in range(0, len(content), CHUNK_BYTES):
            text = b64encode(content[start : start + CHUNK_BYTES]).decode()
            append = f"printf %s '{text}' | base64 -d >> {folder}/{name}"
            script = f"umask 022; mkdir -p {folder} && {append}"
            transferred(*await self.run(script, TRANSFER_DEADLINE_S))

    async def set_network(self, has_network: bool) -> None:
        raise InputError(
            "Collimate cannot change a running sandbox's network; give the model and the "
            'verifier the same, or set sandbox.backend to "container" or "prime"'
        )

    async def delete(self) -> None:
        await self._delete()


class _BadRequestError(SandboxError):
    def __init__(self, kind: str, message: str, server_message: str = "") -> None:
        super().__init__(kind, message)
        self.server_message = server_message


def _sandbox_error(error: HttpError) -> SandboxError:
    kind = error.code or (f"http_{error.status}" if error.status else error.kind)
    if error.status == 400:
        return _BadRequestError(kind, str(error), error.server_message)
    return SandboxError(kind, str(error))
