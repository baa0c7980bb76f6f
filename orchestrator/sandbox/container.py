"""The `container` backend: one podman or docker container for each sandbox.

Commands go to the container's first process, not through the runtime's `exec`, whose exit codes
a command can imitate and which cannot enter the container to end a fork bomb.
"""

import asyncio
import json
import posixpath
import resource
import shutil
import sys
import uuid
from asyncio.subprocess import PIPE, Process
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from orchestrator.config.sandbox import SandboxConfig
from orchestrator.errors import InputError
from orchestrator.runtime.concurrency import clean_up, finishes_within
from orchestrator.runtime.reaper import unmark_process
from orchestrator.sandbox import container_init, supervision
from orchestrator.sandbox.base import (
    PYTHON,
    CommandResult,
    Sandbox,
    SandboxError,
    command_environment,
    standalone_source,
)
from orchestrator.sandbox.container_init import KILL, LENGTH_BYTES, RUN, frame
from orchestrator.sandbox.spec import DEFAULT_SPEC, SandboxSpec
from orchestrator.sandbox.supervision import KILLED, MAX_OUTPUT_BYTES

# When memory runs out, podman's monitor leaves a file `oom` in its folder, if it can write there.
CLIENT_FOLDER = "/proc" if sys.platform == "linux" else None
WAIT_THEN_EXEC = ("/bin/sh", "-c", 'read -r _ && exec "$@"', "sh")
ANSWER_DEADLINE_S = 60.0

GRACE_S = 20.0
RUNTIME_FAILED = 125

RUNTIMES = ("podman", "docker")
SCRATCH = "/scratch"
START_DEADLINE_S = 60.0
LARGEST_ULIMIT = 2**15  # podman lowers its own limit on processes to pid_max, which may be this
ISOLATION = (
    *("--network=none", "--read-only", "--user=65534:65534", "--cap-drop=ALL"),
    *("--security-opt=no-new-privileges", "--init=false", "--no-healthcheck"),
    "--log-driver=none",  # or all output would also go to the host's disk
)
PODMAN_ISOLATION = ("--read-only-tmpfs=false", "--http-proxy=false", "--image-volume=ignore")
CAVEATS = {
    "memory": "{} has no memory cgroup here, so `memory_mb` limits each process but not their sum.",
    "processes": "{} has no pids cgroup here, so `processes` is not enforced.",
}


class ContainerBackend:
    def __init__(
        self, config: SandboxConfig, hidden: Sequence[Path] = (), spec: SandboxSpec = DEFAULT_SPEC
    ) -> None:
        self._config, self._spec = config, spec
        installed = next((each for each in RUNTIMES if shutil.which(each)), RUNTIMES[0])
        self._runtime: str = config.runtime or installed
        self._limits: list[str] = []
        self._volume_covers: list[str] = []
        self._open: set[ContainerSandbox] = set()
        self.caveats: list[str] = []

    async def build(self) -> None:
        self._spec.refuse_all_but("container", "image")

    async def start(self) -> None:
        config, runtime = self._config, self._runtime
        description = await self._inspect_image()
        if runtime == "docker":
            self._volume_covers = _volume_covers(description)
        memory = [f"--memory={config.memory_mb}m", f"--memory-swap={config.memory_mb}m"]
        processes = [f"--pids-limit={config.processes}"]
        # Without a controller, some runtimes ignore its limit and others refuse to start.
        for limits in (memory + processes, processes, memory, []):
            self._limits = limits
            try:
                sandbox = await self.open()
                break
            except SandboxError as error:
                if not limits:
                    raise InputError(
                        f"{runtime} cannot run `{config.image}`, which needs `sh` and, as "
                        f"`sandbox.python`, Python 3.10 or later with ctypes: {error}"
                    ) from None
        await sandbox.close()
        missing = [limit for limit, holds in sandbox.enforced.items() if not holds]
        self.caveats = [CAVEATS[limit].format(runtime) for limit in missing]

    async def open(self) -> "ContainerSandbox":
        name = f"rlrun-{uuid.uuid4().hex}"
        client = await _spawn_client(self._run_command(name))
        remove_command = [self._runtime, "rm", "--force", "--volumes", name]
        sandbox = ContainerSandbox(client, self._config.python, remove_command, self._open.discard)
        self._open.add(sandbox)
        try:
            await sandbox.await_start(START_DEADLINE_S)
        except BaseException:
            await clean_up(sandbox.close(), "a sandbox")
            raise
        return sandbox

    async def close(self) -> None:
        await asyncio.gather(*(each.close() for each in self._open))

    async def _inspect_image(self) -> bytes:
        image, runtime = self._config.image, self._runtime
        if not shutil.which(runtime):
            wanted = self._config.runtime or " or ".join(RUNTIMES)
            raise InputError(f"the `container` sandbox needs {wanted}; install it, or use `local`")
        if not image:
            raise InputError("the `container` sandbox needs an image; set `sandbox.image`")
        description, missing = await _ask([runtime, "image", "inspect", "--", image])
        if missing:
            if broken := (await _ask([runtime, "info"]))[1]:
                raise InputError(f"{runtime} does not work; `{runtime} info` says: {broken}")
            raise InputError(
                f"{runtime} has no image `{image}`, and rlrun pulls none; get it with "
                f"`{runtime} pull {image}` ({missing})"
            )
        return description

    def _run_command(self, name: str) -> list[str]:
        config = self._config
        sizes = config.memory_mb * 2**20, config.processes, config.disk_mb * 2**20
        source = standalone_source(supervision.__name__, container_init.__name__)
        return [
            *(self._runtime, "run", "--rm", "--interactive", "--pull=never", f"--name={name}"),
            *ISOLATION,
            *(PODMAN_ISOLATION if self._runtime == "podman" else self._volume_covers),
            *self._limits,
            *_ulimit_options(),
            f"--tmpfs={SCRATCH}:rw,exec,nosuid,nodev,mode=1777,size={config.disk_mb}m",
            f"--shm-size={config.disk_mb}m",
            f"--workdir={SCRATCH}",
            *(f"--env={key}={value}" for key, value in command_environment(SCRATCH).items()),
            *(f"--entrypoint={config.python}", "--", str(config.image)),
            *("-I", "-S", "-X", "utf8", "-c", source, *map(str, sizes)),
        ]


class ContainerSandbox(Sandbox):
    def __init__(
        self,
        client: Process,
        python: str,
        remove_command: list[str],
        on_close: Callable[["ContainerSandbox"], None],
    ) -> None:
        assert client.stdin
        assert client.stdout
        assert client.stderr
        self._client, self._input, self._output = client, client.stdin, client.stdout
        self._python, self._remove_command, self._on_close = python, remove_command, on_close
        self._stderr = asyncio.create_task(client.stderr.read())
        self._reading: asyncio.Task[Any] | None = None
        self._closing: asyncio.Task[None] | None = None
        self._has_begun = False
        self._fatal_result: CommandResult | None = None
        """Set when a command has killed the container. Later ones fail the same way."""
        self.enforced: dict[str, bool] = {}

    async def await_start(self, deadline_s: float) -> None:
        self._reading = greeting = asyncio.create_task(self._receive())
        if not await finishes_within(greeting, deadline_s):
            raise SandboxError("open", f"no container within {deadline_s:g} s")
        self._check_open()
        if (enforced := greeting.result()) is None:
            raise SandboxError("open", await self._describe_end())
        self.enforced = json.loads(enforced)

    async def exec(
        self, command: Sequence[str], timeout_s: float, stdin: bytes = b""
    ) -> CommandResult:
        if self._fatal_result:
            return self._fatal_result
        self._check_open()
        program, *arguments = command
        words = json.dumps([self._python if program == PYTHON else program, *arguments])
        request = map(frame, (str(timeout_s).encode(), words.encode(), stdin))
        self._send(b"".join([RUN, *request]))
        self._has_begun = False
        self._reading = reply = asyncio.create_task(self._reply())
        try:
            is_answered = await finishes_within(reply, timeout_s + GRACE_S)
        except asyncio.CancelledError:
            self._send(KILL)
            await clean_up(self._discard(reply), "a sandbox")
            raise
        self._check_open()
        if is_answered:
            return reply.result()
        await clean_up(self.close(), "a sandbox")
        if not self._has_begun:
            raise SandboxError("exec", "the container does not answer")
        self._fatal_result = CommandResult(KILLED, exceeded="time")  # it starved the first process
        return self._fatal_result

    async def close(self) -> None:
        self._closing = self._closing or asyncio.create_task(self._shut_down())
        await asyncio.shield(self._closing)

    def _check_open(self) -> None:
        if self._closing:
            raise SandboxError("closed", "the sandbox is closed")

    def _send(self, data: bytes) -> None:
        if not self._input.is_closing():
            self._input.write(data)

    async def _receive(self) -> bytes | None:
        try:
            length = int.from_bytes(await self._output.readexactly(LENGTH_BYTES), "big")
            if length > MAX_OUTPUT_BYTES:
                raise SandboxError("runtime", "something in the image wrote to stdout at start-up")
            return await self._output.readexactly(length)
        except asyncio.IncompleteReadError:
            return None

    async def _reply(self) -> CommandResult:
        self._has_begun = await self._receive() is not None
        result, stdout, stderr = [await self._receive() for _ in range(3)]
        if result and stdout is not None and stderr is not None:
            code, is_truncated, exceeded = json.loads(result)
            return CommandResult(code, stdout, stderr, is_truncated, exceeded)
        reason, code = await self._describe_end(), await self._client.wait()
        # A command can end the first process, say by using up the memory that they share. That
        # must count against it, or it could trade a bad reward for none.
        if not self._has_begun or code <= 0 or code == RUNTIME_FAILED:
            raise SandboxError("runtime", reason)
        self._fatal_result = CommandResult(KILLED, stderr=reason.encode())
        return self._fatal_result

    async def _discard(self, reply: asyncio.Task[CommandResult]) -> None:
        """Waits for a cancelled command's reply, which the next command would read as its own."""
        if not await finishes_within(reply, GRACE_S):
            await self.close()
        elif not reply.cancelled():
            reply.exception()

    async def _describe_end(self) -> str:
        code, stderr = await self._client.wait(), await asyncio.shield(self._stderr)
        return f"the container ended with code {code}: {_excerpt(stderr)}".removesuffix(": ")

    async def _shut_down(self) -> None:
        if self._reading:
            self._reading.cancel()
            await asyncio.gather(self._reading, return_exceptions=True)
        self._input.close()  # which ends the first process, and `--rm` does the rest
        drained = asyncio.gather(self._output.read(), self._stderr, self._client.wait())
        if not await finishes_within(drained, GRACE_S / 2) or self._client.returncode:
            if self._client.returncode is None:
                self._client.kill()
            await _ask(self._remove_command)
        self._on_close(self)


async def _spawn_client(command: Sequence[str]) -> Process:
    """Starts `podman` or `docker` in its own session, where Ctrl-C cannot interrupt it halfway.

    The reaper leaves it alive when rlrun ends, because it is what then removes the container.
    """
    try:
        process = await asyncio.create_subprocess_exec(
            *WAIT_THEN_EXEC,
            *command,
            stdin=PIPE,
            stdout=PIPE,
            stderr=PIPE,
            cwd=CLIENT_FOLDER,
            start_new_session=True,
        )
    except (OSError, ValueError) as error:
        raise SandboxError("runtime", f"{command[0]} could not be started: {error}") from None
    unmark_process(process.pid)
    assert process.stdin
    process.stdin.write(b"\n")
    return process


async def _ask(command: Sequence[str]) -> tuple[bytes, str | None]:
    """Runs a command of the runtime. Returns its output, and its error if it fails."""
    try:
        process = await _spawn_client(command)
    except SandboxError as error:
        return b"", str(error)
    ended = asyncio.create_task(process.communicate())
    try:
        if not await finishes_within(ended, ANSWER_DEADLINE_S):
            return b"", f"no answer within {ANSWER_DEADLINE_S:g} s"
    finally:
        if process.returncode is None:
            process.kill()
    code, (stdout, stderr) = process.returncode, ended.result()
    return stdout, (_excerpt(stderr) or f"exit code {code}") if code else None


def _volume_covers(description: bytes) -> list[str]:
    """Docker gives each `VOLUME` of an image a writable folder on the host's disk, with no limit on
    its size, unless something else is mounted there."""
    try:
        volumes = (json.loads(description)[0].get("Config") or {}).get("Volumes") or {}
    except (ValueError, LookupError, AttributeError, TypeError):
        raise InputError("`docker image inspect` did not describe the image in JSON") from None
    paths = {posixpath.normpath("/" + path.lstrip("/")) for path in volumes}
    return [f"--tmpfs={path}:ro,size=4k" for path in sorted(paths - {SCRATCH, "/dev/shm"})]


def _excerpt(stderr: bytes) -> str:
    return stderr.decode(errors="replace").strip()[-500:]


def _ulimit_options() -> Iterator[str]:
    """Podman's defaults are higher, and it fails where even root may not raise a limit."""
    for name, kind in (("nofile", resource.RLIMIT_NOFILE), ("nproc", resource.RLIMIT_NPROC)):
        most = resource.getrlimit(kind)[1]
        yield f"--ulimit={name}={most if 0 < most < LARGEST_ULIMIT else LARGEST_ULIMIT}"
