"""A sandbox out of a service that takes a shell script and gives back one stream of text."""

import asyncio
import math
import re
import secrets
import shlex
from base64 import b64decode, b64encode
from collections.abc import Awaitable, Callable, Sequence
from functools import cache
from importlib.resources import files

from orchestrator.config.sandbox import SandboxConfig
from orchestrator.sandbox.collimate.supervisor import ENDED, SPILLED, STARTED
from orchestrator.sandbox.protocol import MAX_OUTPUT_BYTES, Execution, Sandbox, SandboxError

# A script reaches the guest's shell as one argument, which Linux caps at 128 KiB.
MAX_SCRIPT_BYTES = 96 * 2**10
CHUNK_BYTES = MAX_SCRIPT_BYTES * 3 // 4
TRANSFER_DEADLINE_S = 30
# The service's own timeout loses the output, so it is only the backstop to the supervisor's.
GRACE_S = 5
MAX_TIMEOUT_S = 3600 - GRACE_S
SERVICE_TIMED_OUT, KILLED, CANNOT_RUN = -1, 137, 126
REPORT = re.compile(rf"{ENDED},(timeout|\d{{1,3}}),([01]),([\w+/=]*),([\w+/=]*),{ENDED}\s*\Z")


class _GuestError(Exception):
    """The service is well, but a script of ours failed in the guest."""


class Session(Sandbox):
    def __init__(
        self,
        config: SandboxConfig,
        run: Callable[[str, int], Awaitable[tuple[int, str]]],
        delete: Callable[[], Awaitable[None]],
    ) -> None:
        self._config, self._run, self._delete = config, run, delete
        self._folder = f'"${{TMPDIR:-/tmp}}"/rlrun-{secrets.token_hex(8)}'
        self._user = 50_000 + secrets.randbelow(10_000)  # one that no template is likely to have
        self._one_at_a_time = asyncio.Lock()
        self._has_run = self._is_closed = False

    async def exec(self, command: Sequence[str], timeout_s: float, stdin: bytes = b"") -> Execution:
        if any("\0" in word for word in command):
            return Execution(CANNOT_RUN, stderr=b"an argument holds a null byte\n")
        async with self._one_at_a_time:
            if self._is_closed:
                raise SandboxError("closed", "the sandbox is closed")
            try:
                return await self._exec(command, min(timeout_s, MAX_TIMEOUT_S), stdin)
            except _GuestError as error:
                if not self._has_run:
                    raise SandboxError("guest", str(error)) from None
                # The code may have done this, and must not earn "no reward" by it.
                return Execution(KILLED, stderr=f"{error}\n".encode(errors="replace"))

    async def close(self) -> None:
        self._is_closed = True
        await self._delete()

    async def _exec(self, command: Sequence[str], timeout_s: float, stdin: bytes) -> Execution:
        stem = f"{self._folder}/{secrets.token_hex(8)}"
        # In requests of its own, or it could be read in the command line of the service's shell.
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
            return Execution(KILLED, exceeded="time")
        raise _GuestError(f"the command's supervisor ended with {_ending(exit_code, text)}")

    def _script(self, stem: str, command: Sequence[str], timeout_s: float) -> str:
        config, scratch = self._config, f"{self._folder}/scratch"
        limits = (config.memory_mb * 2**20, config.processes, config.disk_mb * 2**20)
        numbers = (math.ceil(timeout_s * 1000), MAX_OUTPUT_BYTES, self._user, *limits)
        supervisor = shlex.join([config.python, "-I", "-S", "-c", _supervisor_source()])
        return (
            f"umask 022; mkdir -p {scratch} && cd {scratch} && "
            f"exec {supervisor} {stem} {','.join(map(str, numbers))} {shlex.join(command)}"
        )

    async def _read(self, report: re.Match[str], stem: str) -> Execution:
        ending, is_truncated, stdout, stderr = report.groups()
        if stderr == SPILLED:
            stderr = await self._transfer(f"cat {stem}.stderr && rm {stem}.stderr")
        try:
            streams = b64decode(stdout), b64decode(stderr)
        except ValueError:
            raise _GuestError("the command's output came back garbled") from None
        if ending == "timeout":
            return Execution(KILLED, *streams, is_truncated == "1", "time")
        return Execution(int(ending), *streams, is_truncated == "1")

    async def _upload(self, path: str, content: bytes) -> None:
        for start in range(0, len(content), CHUNK_BYTES):
            text = b64encode(content[start : start + CHUNK_BYTES]).decode()
            await self._transfer(
                f"umask 022; mkdir -p {self._folder} && printf %s '{text}' | base64 -d >> {path}"
            )

    async def _transfer(self, script: str) -> str:
        exit_code, text = await self._run(script, TRANSFER_DEADLINE_S)
        if exit_code:
            raise _GuestError(f"moving data ended with {_ending(exit_code, text)}")
        return text


def _ending(exit_code: int, text: str) -> str:
    last_words = " ".join(text[-200:].replace(STARTED, "").split())
    return f"exit code {exit_code}" + (f": {last_words}" if last_words else "")


@cache
def _supervisor_source() -> str:
    return files("orchestrator.sandbox.collimate").joinpath("supervisor.py").read_text("ascii")
