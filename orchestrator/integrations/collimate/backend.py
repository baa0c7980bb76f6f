"""The `collimate` sandbox backend: each sandbox is a session on a Collimate node."""

import asyncio
import logging
import math
import re
import secrets
import shlex
import time
from base64 import b64decode, b64encode
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from pathlib import Path

from orchestrator.config.sandbox import SandboxConfig
from orchestrator.errors import InputError, did_you_mean
from orchestrator.integrations.collimate import supervisor
from orchestrator.integrations.collimate.client import DAEMON, GATEWAY, CollimateNode
from orchestrator.integrations.collimate.supervisor import ENDED, SPILLED, STARTED
from orchestrator.runtime.http import HttpError, read_api_key
from orchestrator.sandbox import supervision
from orchestrator.sandbox.base import (
    PYTHON,
    CommandResult,
    Sandbox,
    SandboxError,
    standalone_source,
)
from orchestrator.sandbox.spec import DEFAULT_SPEC, SandboxSpec
from orchestrator.sandbox.supervision import CANNOT_EXECUTE, KILLED

# A script reaches the guest's shell as one argument, which Linux caps at 128 KiB.
MAX_SCRIPT_BYTES = 96 * 2**10
CHUNK_BYTES = MAX_SCRIPT_BYTES * 3 // 4
TRANSFER_DEADLINE_S = 30
# The service's own timeout loses the output, so it is set later than the supervisor's.
GRACE_S = 5
MAX_TIMEOUT_S = 3600 - GRACE_S
SERVICE_TIMED_OUT = -1
REPORT = re.compile(rf"{ENDED},(timeout|\d{{1,3}}),([01]),([\w+/=]*),([\w+/=]*),{ENDED}\s*\Z")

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
    def __init__(
        self, config: SandboxConfig, hidden: Sequence[Path] = (), spec: SandboxSpec = DEFAULT_SPEC
    ) -> None:
        self._config, self._spec = config, spec
        self._api = GATEWAY if config.gateway else DAEMON
        self._nodes: list[CollimateNode] = []
        self._avoided_until: dict[CollimateNode, float] = {}
        self._creating: set[asyncio.Task[Sandbox]] = set()
        self._sessions: set[tuple[CollimateNode, str]] = set()
        self._is_closed = False
        self.caveats: Sequence[str] = CAVEATS

    async def build(self) -> None:
        self._spec.refuse_all_but("collimate", "image")

    async def start(self) -> None:
        config = self._config
        if not (config.urls and config.template):
            raise InputError("the `collimate` sandbox needs `sandbox.urls` and `sandbox.template`")
        if config.gateway and not config.api_key_env:
            raise InputError("the gateway needs a key; name its variable in `sandbox.api_key_env`")
        key = read_api_key(config.api_key_env) if config.gateway else ""
        self._nodes = [CollimateNode(url, self._api, key) for url in config.urls]
        errors = list(filter(None, await asyncio.gather(*map(self._health_error, self._nodes))))
        if len(errors) == len(self._nodes):
            raise InputError(f"{'; '.join(errors)}; start Collimate, or correct `sandbox.urls`")
        for error in errors:
            log.warning("sandbox: %s; using the other nodes for now", error)
        await self._probe()

    async def open(self) -> Sandbox:
        if self._is_closed:
            raise SandboxError("closed", "the backend is closed")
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
        templates, wanted = health.get("templates"), self._config.template or ""
        if not self._config.gateway and isinstance(templates, list) and wanted not in templates:
            advice = did_you_mean(wanted, map(str, templates)) or "; load it there"
            raise InputError(f"{node.url} has no template `{wanted}`{advice}")
        return None

    async def _probe(self) -> None:
        """Runs one command, which tests the key, the template and the interpreter."""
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
            raise InputError(
                f"Collimate cannot run code: {error}; {self._suggest_fix(error)}"
            ) from None
        if result.stdout.strip() == b"True":
            self.caveats = (*CAVEATS, SAME_USER)

    def _suggest_fix(self, error: SandboxError) -> str:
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

    async def _create_on(self, node: CollimateNode) -> Sandbox:
        session = await node.create(self._config.template or "")
        self._sessions.add((node, session))
        run, delete = partial(self._run, node, session), partial(self._delete, node, session)
        return CollimateSandbox(self._config, run, delete)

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


class CollimateSandbox(Sandbox):
    """Builds a sandbox on a service that only runs a shell script and returns one text stream."""

    def __init__(
        self,
        config: SandboxConfig,
        run: Callable[[str, int], Awaitable[tuple[int, str]]],
        delete: Callable[[], Awaitable[None]],
    ) -> None:
        self._config, self._run, self._delete = config, run, delete
        self._folder = f'"${{TMPDIR:-/tmp}}"/rlrun-{secrets.token_hex(8)}'
        self._user = 50_000 + secrets.randbelow(10_000)  # one that no template is likely to have
        self._lock = asyncio.Lock()
        self._has_run = self._is_closed = False

    async def exec(
        self, command: Sequence[str], timeout_s: float, stdin: bytes = b""
    ) -> CommandResult:
        if any("\0" in word for word in command):
            return CommandResult(CANNOT_EXECUTE, stderr=b"an argument holds a null byte\n")
        async with self._lock:
            if self._is_closed:
                raise SandboxError("closed", "the sandbox is closed")
            try:
                return await self._exec(command, min(timeout_s, MAX_TIMEOUT_S), stdin)
            except _GuestError as error:
                if not self._has_run:
                    raise SandboxError("guest", str(error)) from None
                # The model's code may have caused this, and must not escape a score of 0.
                return CommandResult(KILLED, stderr=f"{error}\n".encode(errors="replace"))

    async def close(self) -> None:
        self._is_closed = True
        await self._delete()

    async def _exec(self, command: Sequence[str], timeout_s: float, stdin: bytes) -> CommandResult:
        stem = f"{self._folder}/{secrets.token_hex(8)}"
        # Uploaded separately, or it could be read from the command line of the service's shell.
        await self._upload(f"{stem}.stdin", stdin)
        script = self._script(stem, command, timeout_s)
        if len(script) > MAX_SCRIPT_BYTES or not script.isascii():
            await self._upload(f"{stem}.sh", script.encode(errors="surrogateescape"))
            script = f". {stem}.sh"
        exit_code, text = await self._run(script, math.ceil(timeout_s) + GRACE_S)
        self._has_run |= STARTED in text or exit_code == SERVICE_TIMED_OUT
        if exit_code == 0 and (report := REPORT.search(text)):
            return await self._read(report, stem)
        if exit_code == SERVICE_TIMED_OUT and STARTED not in text:
            return CommandResult(KILLED, exceeded="time")
        raise _GuestError(f"the command's supervisor ended with {_describe_exit(exit_code, text)}")

    def _script(self, stem: str, command: Sequence[str], timeout_s: float) -> str:
        config, scratch = self._config, f"{self._folder}/scratch"
        limits = (config.memory_mb * 2**20, config.processes, config.disk_mb * 2**20)
        numbers = (math.ceil(timeout_s * 1000), self._user, *limits)
        source = standalone_source(supervision.__name__, supervisor.__name__)
        program = shlex.join([config.python, "-I", "-S", "-c", source])
        return (
            f"umask 022; mkdir -p {scratch} && cd {scratch} && "
            f"exec {program} {stem} {','.join(map(str, numbers))} {shlex.join(command)}"
        )

    async def _read(self, report: re.Match[str], stem: str) -> CommandResult:
        ending, is_truncated, stdout, stderr = report.groups()
        if stderr == SPILLED:
            stderr = await self._transfer(f"cat {stem}.stderr && rm {stem}.stderr")
        try:
            streams = b64decode(stdout), b64decode(stderr)
        except ValueError:
            raise _GuestError("the command's output came back garbled") from None
        if ending == "timeout":
            return CommandResult(KILLED, *streams, is_truncated == "1", "time")
        return CommandResult(int(ending), *streams, is_truncated == "1")

    async def _upload(self, path: str, content: bytes) -> None:
        for start in range(0, len(content), CHUNK_BYTES):
            text = b64encode(content[start : start + CHUNK_BYTES]).decode()
            await self._transfer(
                f"umask 022; mkdir -p {self._folder} && printf %s '{text}' | base64 -d >> {path}"
            )

    async def _transfer(self, script: str) -> str:
        exit_code, text = await self._run(script, TRANSFER_DEADLINE_S)
        if exit_code:
            raise _GuestError(f"moving data ended with {_describe_exit(exit_code, text)}")
        return text


class _GuestError(Exception):
    """The service works, but one of rlrun's scripts failed in the guest."""


def _describe_exit(exit_code: int, text: str) -> str:
    output = " ".join(text[-200:].replace(STARTED, "").split())
    return f"exit code {exit_code}" + (f": {output}" if output else "")


def _sandbox_error(error: HttpError) -> SandboxError:
    kind = error.code or (f"http_{error.status}" if error.status else error.kind)
    return SandboxError(kind, str(error))
