"""Chooses the node for each session, and sees to it that each is deleted."""

import asyncio
import logging
import time
from collections.abc import Sequence
from functools import partial

from orchestrator.config.sandbox import SandboxConfig
from orchestrator.errors import InputError, did_you_mean
from orchestrator.http import HttpError, read_key
from orchestrator.sandbox.collimate.node import DAEMON, GATEWAY, Node
from orchestrator.sandbox.collimate.session import MAX_TIMEOUT_S, Session
from orchestrator.sandbox.protocol import PYTHON, Sandbox, SandboxError

log = logging.getLogger(__name__)

AVOID_S = 30.0
PROBE_DEADLINE_S = 30.0
PROBE = "import os; print(os.stat('..').st_uid == os.getuid())"
CAVEATS = (
    "Collimate applies `memory_mb` to each process and `disk_mb` to each file; only the "
    "template's size bounds their sums.",
    "Collimate's own settings decide whether code can reach a network; rlrun does not block it.",
    f"Collimate ends any command after {MAX_TIMEOUT_S:,} s.",
)
SAME_USER = (
    "The template does not run as root, so code shares a user with its supervisor: `processes` "
    "is approximate, and code that kills the supervisor can leave processes until its sandbox "
    "is closed."
)


class CollimateBackend:
    def __init__(self, config: SandboxConfig) -> None:
        self._config = config
        self._dialect = GATEWAY if config.gateway else DAEMON
        self._nodes: list[Node] = []
        self._avoided_until: dict[Node, float] = {}
        self._creating: set[asyncio.Task[Sandbox]] = set()
        self._sessions: set[tuple[Node, str]] = set()
        self._is_closed = False
        self.caveats: Sequence[str] = CAVEATS

    async def start(self) -> None:
        config = self._config
        if not (config.urls and config.template):
            raise InputError("the `collimate` sandbox needs `sandbox.urls` and `sandbox.template`")
        if config.gateway and not config.api_key_env:
            raise InputError("the gateway needs a key; name its variable in `sandbox.api_key_env`")
        key = read_key(config.api_key_env) if config.gateway else ""
        self._nodes = [Node(url, self._dialect, key) for url in config.urls]
        faults = list(filter(None, await asyncio.gather(*map(self._fault, self._nodes))))
        if len(faults) == len(self._nodes):
            raise InputError(f"{'; '.join(faults)}; start Collimate, or correct `sandbox.urls`")
        for fault in faults:
            log.warning("sandbox: %s; using the other nodes for now", fault)
        await self._rehearse()

    async def open(self) -> Sandbox:
        if self._is_closed:
            raise SandboxError("closed", "the back end is closed")
        # Shielded, since a session whose id never arrives can't be deleted.
        creating = asyncio.create_task(self._create())
        self._creating.add(creating)
        creating.add_done_callback(self._creating.discard)
        return await asyncio.shield(creating)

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

    async def _fault(self, node: Node) -> str | None:
        """Why the node is of no use for now. What waiting won't mend is raised."""
        try:
            health = await node.health()
        except HttpError as error:
            self._avoid(node)
            return str(error)
        if health.get("status") == "draining":
            self._avoid(node)
            return f"{node.url} is draining"
        templates, wanted = health.get("templates"), self._config.template or ""
        if not self._config.gateway and isinstance(templates, list) and wanted not in templates:
            advice = did_you_mean(wanted, map(str, templates)) or "; load it there"
            raise InputError(f"{node.url} has no template `{wanted}`{advice}")
        return None

    async def _rehearse(self) -> None:
        """Only a real session proves the key, the template and the interpreter."""
        try:
            sandbox = await self.open()
            try:
                result = await sandbox.exec([PYTHON, "-c", PROBE], PROBE_DEADLINE_S)
            finally:
                await sandbox.close()
            if result.exit_code:
                reason = result.stderr.decode(errors="replace").strip()[-200:]
                raise SandboxError("guest", reason or f"exit code {result.exit_code}")
        except SandboxError as error:
            raise InputError(f"Collimate can't run code: {error}; {self._remedy(error)}") from None
        if result.stdout.strip() == b"True":
            self.caveats = (*CAVEATS, SAME_USER)

    def _remedy(self, error: SandboxError) -> str:
        match error.kind:
            case "unauthorized" | "forbidden" | "http_401" | "http_403":
                if self._config.gateway:
                    return f"check the key in {self._config.api_key_env}"
                return "for the gateway, set `sandbox.gateway` and `sandbox.api_key_env`"
            case "no_template" | "not_found" | "bad_request" | "http_404":
                return "check `sandbox.template` and `sandbox.gateway`"
            case "guest":
                return (
                    "set `sandbox.python` to a Python, 3.10 or later, that any user there can run"
                )
        return "check the service's capacity and your quota"

    async def _create(self) -> Sandbox:
        now = time.monotonic()
        *others, last = sorted(self._nodes, key=lambda n: self._avoided_until.get(n, 0) > now)
        chosen = others[0] if others else last
        self._nodes.remove(chosen)  # to the back of the line
        self._nodes.append(chosen)
        try:
            for node in others:
                try:
                    return await self._create_on(node)
                except HttpError as error:
                    self._avoid(node)
                    if not self._dialect.never_started(error):
                        raise
            return await self._create_on(last)
        except HttpError as error:
            raise _failure(error) from None

    async def _create_on(self, node: Node) -> Sandbox:
        session = await node.create(self._config.template or "")
        self._sessions.add((node, session))
        run, delete = partial(self._run, node, session), partial(self._delete, node, session)
        return Session(self._config, run, delete)

    async def _run(self, node: Node, session: str, script: str, timeout_s: int) -> tuple[int, str]:
        try:
            return await node.run(session, script, timeout_s)
        except HttpError as error:
            if self._dialect.never_started(error):
                self._avoid(node)
            raise _failure(error) from None

    async def _delete(self, node: Node, session: str) -> None:
        """One that fails stays on the books, for `close` to try again."""
        if (node, session) in self._sessions:
            try:
                await node.delete(session)
            except HttpError as error:
                raise _failure(error) from None
            self._sessions.discard((node, session))

    async def _delete_all(self) -> list[BaseException]:
        deletions = [self._delete(node, session) for node, session in self._sessions]
        return list(filter(None, await asyncio.gather(*deletions, return_exceptions=True)))

    def _avoid(self, node: Node) -> None:
        """For a while only: a node that drains for an upgrade comes back."""
        self._avoided_until[node] = time.monotonic() + AVOID_S


def _failure(error: HttpError) -> SandboxError:
    kind = error.code or (f"http_{error.status}" if error.status else error.kind)
    return SandboxError(kind, str(error))
