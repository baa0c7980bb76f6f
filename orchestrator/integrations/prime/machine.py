"""One sandbox of Prime's, from the request that creates it to the one that deletes it."""

import asyncio
import logging
import secrets
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

from prime_sandboxes import AsyncSandboxProcess, CreateSandboxRequest

from orchestrator.integrations.prime.service import PrimeService
from orchestrator.runtime.concurrency import clean_up, finishes_within
from orchestrator.runtime.retries import pause
from orchestrator.sandbox.base import SandboxError
from orchestrator.sandbox.remote.sandbox import (
    GRACE_S,
    TRANSFER_DEADLINE_S,
    CrashError,
    transferred,
)
from orchestrator.sandbox.supervision import MAX_OUTPUT_BYTES

log = logging.getLogger(__name__)

LABEL = "rlrun"
# Both fit in the time that a cleanup gets.
LATE_REPLY_S, DELETE_DEADLINE_S = 5.0, 10.0
RECONNECT_DEADLINE_S = 120.0  # the package tries for 92 s
NETWORK_DEADLINE_S = 60.0
STATUS_POLLS, POLL_S = 3, 1.0
CHUNK_BYTES = 2**20
MAX_TEXT_BYTES = 3 * MAX_OUTPUT_BYTES  # both streams in Base64


class PrimeMachine:
    max_timeout_s = 30 * 86_400.0  # its lifetime ends first
    max_reported_bytes = 2 * MAX_OUTPUT_BYTES

    def __init__(self, service: PrimeService, settings: dict[str, Any], is_root: bool) -> None:
        """Starts to create it. `is_root` says whether code has the power to make it hang."""
        self._service, self._client, self._is_root = service, service.client, is_root
        self.name, self.id = f"{LABEL}-{secrets.token_hex(8)}", ""
        self.may_exist = True
        self._is_closed = False
        self._process: AsyncSandboxProcess | None = None
        self._deleting = asyncio.Lock()
        request = CreateSandboxRequest(name=self.name, labels=[LABEL, self.name], **settings)
        # A task of its own, so that a cancelled caller still learns which sandbox to delete.
        self._creating = asyncio.create_task(self._create(request))

    async def boot(self, timeout_s: float) -> None:
        """The first use of an image waits while Prime converts it."""
        await asyncio.shield(self._creating)
        booting = self._client.wait_for_creation(self.id, image_build_timeout_seconds=10**6)
        try:
            await self._service.call(booting, timeout_s)
        except SandboxError as error:
            raise SandboxError(
                "boot" if error.kind == "timeout" else error.kind, str(error)
            ) from None

    async def run(self, script: str, timeout_s: int, stdin: bytes = b"") -> tuple[int | None, str]:
        """Prime cannot close a process's stdin, so a script must know how much of it to read."""
        try:
            process = await self._service.call(self._client.open_process(self.id, script))
            self._process = process
            try:
                exit_code, text = await self._follow(process, timeout_s, stdin)
            finally:
                self._process = None
                await clean_up(process.aclose(), "a command")  # ends it, if it still runs
        except SandboxError as error:
            raise await self._why_lost(STATUS_POLLS) or error from None
        # A machine that is going down may first kill its processes.
        if exit_code and not 0 < exit_code <= 128 and (loss := await self._why_lost(1)):
            raise loss
        return exit_code, text

    async def upload(self, folder: str, name: str, content: bytes) -> None:
        script = f"umask 022; mkdir -p {folder} && head -c {len(content)} > {folder}/{name}"
        transferred(*await self.run(script, TRANSFER_DEADLINE_S, content))

    async def set_network(self, has_network: bool) -> None:
        async def apply() -> None:
            allow, deny = (["*"], None) if has_network else (None, ["*"])
            status = await self._client.set_network(self.id, allow=allow, deny=deny)
            while not status.applied:
                await asyncio.sleep(POLL_S / 4)
                status = await self._client.get_network(self.id)

        await self._service.call(apply(), NETWORK_DEADLINE_S)

    async def delete(self) -> None:
        """If this fails, `may_exist` stays true, and it can be called again."""
        self._is_closed = True
        async with self._deleting:
            if self._process:
                await self._process.detach()
            if not await finishes_within(self._creating, LATE_REPLY_S):
                self._creating.cancel()
            await asyncio.gather(self._creating, return_exceptions=True)
            if not self.may_exist:
                return
            client = self._client
            # If no reply came to its creation, only its label can find it.
            request = client.delete(self.id) if self.id else client.bulk_delete(labels=[self.name])
            try:
                reply = await self._service.call(request, DELETE_DEADLINE_S)
            except SandboxError as error:
                if error.kind not in ("http_404", "http_410"):
                    raise
            else:
                if getattr(reply, "failed", None):
                    raise SandboxError("service", f"Prime could not delete {self.name}")
            self.may_exist = False

    async def _create(self, request: CreateSandboxRequest) -> None:
        try:
            sandbox = await self._service.call(self._client.create(request))
        except SandboxError as error:
            self.may_exist = not error.kind.startswith("http_4")
            raise
        self.id = sandbox.id
        if sandbox.pending_image_build_id:
            log.warning(
                "sandbox: Prime is converting %s, which takes minutes", request.docker_image
            )

    async def _follow(
        self, process: AsyncSandboxProcess, timeout_s: int, stdin: bytes
    ) -> tuple[int | None, str]:
        output = _Output(process)
        ending = asyncio.create_task(output.read())
        try:
            try:
                for start in range(0, len(stdin), CHUNK_BYTES):
                    await self._service.call(
                        process.write_stdin(stdin[start : start + CHUNK_BYTES])
                    )
            except SandboxError:
                if not await finishes_within(ending, GRACE_S):  # or it ended without reading
                    raise
            # Output that is still arriving over a slow link is not the command's time.
            received, wait_s = 0, timeout_s
            while not await finishes_within(ending, wait_s) and output.received > received:
                received, wait_s = output.received, GRACE_S
            if is_late := not ending.done():
                # It may have ended while the stream was down. Only the service can tell.
                with suppress(SandboxError):
                    await self._service.call(process.kill())
            exit_code = await self._service.call(ending, RECONNECT_DEADLINE_S)
            return None if is_late and exit_code else exit_code, output.text()
        finally:
            ending.cancel()
            await asyncio.gather(ending, return_exceptions=True)

    async def _why_lost(self, polls: int) -> SandboxError | None:
        """Asks whether the machine has ended, and why. If code brought it down, it is no outage."""
        for poll in range(polls):  # the status may lag behind the broken stream
            await pause(POLL_S * bool(poll))
            if self._is_closed:
                return SandboxError("closed", "the sandbox is closed")
            try:
                sandbox = await self._service.call(self._client.get(self.id))
            except SandboxError:
                break
            if sandbox.error_type == "OOM_KILLED":
                return CrashError("the sandbox ran out of memory", "memory")
            if sandbox.error_type == "SANDBOX_UNRESPONSIVE" and self._is_root:
                return CrashError("the sandbox stopped responding")
            if "TIMEOUT" in (sandbox.status, sandbox.error_type):
                message = (
                    "Prime ended the sandbox at its lifetime; raise `sandbox.lifetime_minutes`"
                )
                return SandboxError("lifetime", message)
            if sandbox.status != "RUNNING":
                reason = self._service.quote(sandbox.error_type or sandbox.status)
                return SandboxError("lost", f"Prime ended the sandbox ({reason})")
        return None


class _Output:
    """Reads a process's streams as they arrive, and keeps the end of each."""

    def __init__(self, process: AsyncSandboxProcess) -> None:
        self._process = process
        self._stdout, self._stderr = bytearray(), bytearray()
        self.received = 0

    async def read(self) -> int:
        """Returns the exit code."""
        process = self._process
        streams = self._keep(process.stdout, self._stdout), self._keep(process.stderr, self._stderr)
        await asyncio.gather(*streams, return_exceptions=True)  # `wait` raises the same error
        return await process.wait()

    def text(self) -> str:
        return (self._stderr + self._stdout).decode(errors="replace")

    async def _keep(self, stream: AsyncIterator[bytes], tail: bytearray) -> None:
        async for chunk in stream:
            self.received += len(chunk)
            tail += chunk
            del tail[:-MAX_TEXT_BYTES]
