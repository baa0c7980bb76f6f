"""A sandbox on a service that only runs a shell script and returns its output as text."""

import asyncio
import math
import re
import secrets
import shlex
from base64 import b64decode
from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

from orchestrator.config.sandbox import SandboxConfig
from orchestrator.sandbox import supervision
from orchestrator.sandbox.base import (
    PYTHON,
    CommandResult,
    ResourceLimit,
    Sandbox,
    SandboxError,
    StdlibSource,
    last_line,
    standalone_source,
)
from orchestrator.sandbox.remote import supervisor
from orchestrator.sandbox.remote.installing import environment_folder
from orchestrator.sandbox.remote.supervisor import ENDED, SPILLED, STARTED
from orchestrator.sandbox.spec import SandboxSpec
from orchestrator.sandbox.supervision import CANNOT_EXECUTE, KILLED

SUPPORTED_FIELDS = (
    "image",
    "requirements",
    "workdir",
    "folders",
    "is_writable",
    "user",
    "variables",
    "has_network",
    "cpus",
)
DEFAULT_IMAGE = "python:3.12-slim"
# A script reaches the guest's shell as one argument, which Linux caps at 128 KiB.
MAX_SCRIPT_BYTES = 96 * 2**10
TRANSFER_DEADLINE_S = PROBE_DEADLINE_S = 30
# The service's own timeout loses the output, so it is set later than the supervisor's.
GRACE_S = 5
OWN_UIDS = range(50_000, 60_000)  # no image is likely to have one of these
REPORT = re.compile(rf"{ENDED},(timeout|\d{{1,3}}),([01]),([\w+/=]*),([\w+/=]*),{ENDED}\s*\Z")

# It needs a module that is not built in, and a folder by its full path, as most code does.
PROBE = """
import base64, os, tempfile
tempfile.TemporaryFile(dir=os.environ.get("TMPDIR")).close()
print(os.getuid(), os.getppid())
"""
SAME_USER = (
    "Code runs as the image's own user, like its supervisor, and can change that user's files. "
    "`processes` is approximate, or no limit for root, and code that kills the supervisor may "
    "leave processes until its sandbox is closed."
)
ROOT_PROCESSES = "`processes` does not limit a task that runs as root in a virtual machine."


class GuestError(Exception):
    """The service works, but one of rlrun's scripts failed in the guest."""


class CrashError(SandboxError):
    """The machine went down in a way that the code in it can cause."""

    def __init__(self, message: str, exceeded: ResourceLimit | None = None) -> None:
        super().__init__("crashed", message)
        self.exceeded = exceeded


class RemoteMachine(Protocol):
    """A virtual machine of a service. A failure of the service is a `SandboxError`."""

    max_timeout_s: float
    max_reported_bytes: int
    """How much of a command's output fits in what `run` returns, before Base64."""

    async def run(self, script: str, timeout_s: int) -> tuple[int | None, str]:
        """Returns the exit code, which is None after a timeout, and stdout and stderr together."""

    async def upload(self, folder: str, name: str, content: bytes) -> None:
        """Makes the folder, a word of the shell, and a file in it. Raises `GuestError`."""

    async def set_network(self, has_network: bool) -> None:
        """Returns once the change is in force. Raises `InputError` if there is no such thing."""

    async def delete(self) -> None:
        """It may be called twice."""


class RemoteSandbox(Sandbox):
    def __init__(
        self, machine: RemoteMachine, config: SandboxConfig, spec: SandboxSpec, has_own_user: bool
    ) -> None:
        """With `has_own_user`, code runs as a user that owns nothing of the image."""
        self._machine, self._config, self._spec = machine, config, spec
        self._folder = f'"${{TMPDIR:-/tmp}}"/rlrun-{secrets.token_hex(8)}'
        self._own_uid = secrets.choice(OWN_UIDS) if has_own_user else None
        self._lock = asyncio.Lock()
        self._was_sent = self._has_run = self._is_closed = False
        self._last_result: CommandResult | None = None
        """What every later command gets, once code has made the machine unusable."""

    async def exec(
        self, command: Sequence[str], timeout_s: float, stdin: bytes = b""
    ) -> CommandResult:
        if any("\0" in word for word in command):
            return CommandResult(CANNOT_EXECUTE, stderr=b"an argument holds a null byte\n")
        timeout_s = min(timeout_s, self._machine.max_timeout_s - GRACE_S)
        async with self._lock:
            if self._is_closed:
                raise SandboxError("closed", "the sandbox is closed")
            # The model's code may have caused these errors, and must not escape a score of 0.
            try:
                return self._last_result or await self._exec(command, timeout_s, stdin)
            except GuestError as error:
                if not self._has_run:
                    raise SandboxError("guest", str(error)) from None
                return _killed(str(error))
            except CrashError as error:
                if not self._was_sent:
                    raise SandboxError(error.kind, str(error)) from None
                self._last_result = replace(_killed(str(error)), exceeded=error.exceeded)
                return self._last_result

    async def switch(self, user: str | None, has_network: bool) -> None:
        async with self._lock:
            if has_network != self._spec.has_network and not self._last_result:
                await self._machine.set_network(has_network)
            self._spec = replace(self._spec, user=user, has_network=has_network)

    async def close(self) -> None:
        self._is_closed = True
        await self._machine.delete()

    async def _exec(self, command: Sequence[str], timeout_s: float, stdin: bytes) -> CommandResult:
        name = secrets.token_hex(8)
        stem = f"{self._folder}/{name}"
        if stdin:  # sent separately, or it could be read from the command line of the shell
            await self._machine.upload(self._folder, f"{name}.stdin", stdin)
        script = self._script(stem, command, timeout_s)
        if len(script) > MAX_SCRIPT_BYTES or not script.isascii():
            content = f"rm {stem}.sh; {script}".encode(errors="surrogateescape")
            await self._machine.upload(self._folder, f"{name}.sh", content)
            script = f". {stem}.sh"
        self._was_sent = True
        exit_code, text = await self._machine.run(script, math.ceil(timeout_s) + GRACE_S)
        has_started = STARTED in text or exit_code is None
        self._has_run |= has_started
        if exit_code == 0 and (report := REPORT.search(text)):
            return await self._read(report, stem)
        if exit_code is None and ENDED in text:
            raise SandboxError("timeout", "the command's output stopped on its way here")
        if has_started and self._spec.is_writable:
            # Its processes may live on, and such a task's tests run in this same sandbox.
            self._last_result = _killed("an earlier command stopped its supervisor")
        if exit_code is None:
            return CommandResult(KILLED, exceeded="time")
        raise GuestError(f"the command's supervisor ended with {describe_exit(exit_code, text)}")

    def _script(self, stem: str, command: Sequence[str], timeout_s: float) -> str:
        config, spec = self._config, self._spec
        environment = environment_folder(spec)
        if command[0] == PYTHON and any(isinstance(word, StdlibSource) for word in command):
            command = [PYTHON, "-I", "-S", *command[1:]]  # no planted module or hook runs in it
        elif command[0] == PYTHON and environment:
            command = [f"{environment}/bin/python", *command[1:]]
        variables = {"VIRTUAL_ENV": environment} if environment else {}
        if spec.is_workspace and self._own_uid:  # /etc/passwd has no name for it
            variables |= {"USER": "sandbox", "LOGNAME": "sandbox"}
        # Node and Java, which such images often have, reserve far more addresses than they use.
        memory = "RLIMIT_DATA" if spec.is_writable else "RLIMIT_AS"
        settings = {
            "timeout_s": timeout_s,
            "max_reported_bytes": self._machine.max_reported_bytes,
            "limits": {
                "RLIMIT_CORE": 0,
                "RLIMIT_NPROC": config.processes,
                "RLIMIT_FSIZE": config.disk_mb * 2**20,
                memory: config.memory_mb * 2**20,
            },
            "own_uid": self._own_uid,
            "user": spec.user,
            "is_writable": spec.is_writable,
            "workdir": spec.workdir,
            "folders": list(spec.folders),
            "variables": variables | dict(spec.variables),
            "programs": environment and f"{environment}/bin",
        }
        source = standalone_source(supervision.__name__, supervisor.__name__)
        program = shlex.join([config.python, "-I", "-S", "-c", f"{source}\nmain(**{settings!a})"])
        return f"umask 022; mkdir -p {self._folder} && exec {program} {stem} {shlex.join(command)}"

    async def _read(self, report: re.Match[str], stem: str) -> CommandResult:
        ending, is_truncated, stdout, stderr = report.groups()
        if stderr == SPILLED:
            script = f"cat {stem}.stderr && rm {stem}.stderr"
            stderr = transferred(*await self._machine.run(script, TRANSFER_DEADLINE_S))
        try:
            streams = b64decode(stdout), b64decode(stderr)
        except ValueError:
            raise GuestError("the command's output came back garbled") from None
        if ending == "timeout":
            return CommandResult(KILLED, *streams, is_truncated == "1", "time")
        return CommandResult(int(ending), *streams, is_truncated == "1")


async def probe(
    machine: RemoteMachine, config: SandboxConfig, spec: SandboxSpec
) -> tuple[bool, tuple[str, ...]]:
    """Returns whether code can have a user of its own, and the caveats of the user that it gets.

    Raises `SandboxError`, whose kind is `guest` if the image cannot run code.
    """
    if not (spec.is_writable or spec.user):
        # It fails where only root can read Python, or where root cannot become another user.
        try:
            if (await _identity(RemoteSandbox(machine, config, spec, True)))[0] in OWN_UIDS:
                return True, ()
        except SandboxError as error:
            if error.kind != "guest":
                raise
    uid, parent = await _identity(RemoteSandbox(machine, config, spec, False))
    if parent == 1 and (spec.is_writable or spec.user):
        return False, () if uid else (ROOT_PROCESSES,)
    return False, (SAME_USER,)


def transferred(exit_code: int | None, text: str) -> str:
    """The output of a script that moves data. Raises `GuestError` if it failed."""
    if exit_code != 0:
        raise GuestError(f"moving data ended with {describe_exit(exit_code, text)}")
    return text


def describe_exit(exit_code: int | None, text: str, max_characters: int = 200) -> str:
    output = " ".join(text[-max_characters:].replace(STARTED, "").split())
    ending = "a timeout" if exit_code is None else f"exit code {exit_code}"
    return f"{ending}: {output}" if output else ending


async def _identity(sandbox: RemoteSandbox) -> tuple[int, int]:
    result = await sandbox.exec([PYTHON, "-I", "-c", PROBE], PROBE_DEADLINE_S)
    if result.exit_code or not (found := re.search(rb"(\d+) (\d+)\s*\Z", result.stdout)):
        raise SandboxError("guest", last_line(result.stderr) or f"exit code {result.exit_code}")
    return int(found[1]), int(found[2])


def _killed(reason: str) -> CommandResult:
    return CommandResult(KILLED, stderr=f"{reason}\n".encode(errors="replace"))
