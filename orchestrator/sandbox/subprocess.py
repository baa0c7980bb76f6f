"""The `subprocess` backend: ordinary processes in a temporary folder, with no isolation.

A command's process group is killed when it ends, so a process that leaves the group survives it.
"""

import asyncio
import errno
import math
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from subprocess import PIPE, Popen

from orchestrator.config.sandbox import SandboxConfig
from orchestrator.errors import InputError
from orchestrator.runtime.concurrency import clean_up, finishes_within
from orchestrator.runtime.reaper import Reaper, kill_group, remove_folder
from orchestrator.sandbox.base import (
    PYTHON,
    CommandResult,
    Sandbox,
    SandboxError,
    command_environment,
)
from orchestrator.sandbox.requirements.build import install_requirements
from orchestrator.sandbox.spec import DEFAULT_SPEC, SandboxSpec
from orchestrator.sandbox.supervision import CANNOT_EXECUTE, KILLED, CommandPipes, shell_exit_code

START_DEADLINE_S = 60.0
KILL_DEADLINE_S = 60.0
# The shell sets the limits and then becomes the command, which spares a threaded parent from
# running Python after a fork. Its `read` holds the command back until the reaper knows of it.
LAUNCH = 'read -r _ && cd "$HOME" || exit 126; unset OLDPWD; {{ {limits}; }} 2>&-; exec "$@"'
SHOW_LIMITS = "from resource import *; print(getrlimit(RLIMIT_FSIZE)[0], getrlimit(RLIMIT_AS)[0])"


class SubprocessBackend:
    def __init__(
        self, config: SandboxConfig, hidden: Sequence[Path] = (), spec: SandboxSpec = DEFAULT_SPEC
    ) -> None:
        self._config, self._spec = config, spec
        self._reaper: Reaper | None = None
        self._folder = Path()
        self._python = Path(sys.executable)
        self._limits = ""
        self._open: set[SubprocessSandbox] = set()
        self.caveats: list[str] = []

    async def build(self) -> None:
        self._spec.refuse_all_but("subprocess", "requirements")
        if environment := await install_requirements(self._spec):
            self._python = environment.python

    async def start(self) -> None:
        if os.name != "posix":
            raise InputError("the `subprocess` sandbox needs Linux or macOS; on Windows, use WSL")
        making = asyncio.create_task(asyncio.to_thread(tempfile.mkdtemp, prefix="rlrun-sandboxes-"))
        if not await finishes_within(making, START_DEADLINE_S):
            raise InputError(f"no temporary folder within {START_DEADLINE_S:g} s; check TMPDIR")
        if making.exception():
            raise InputError("no temporary folder can be made; set TMPDIR to one that is writable")
        self._folder = Path(os.path.realpath(making.result()))  # noqa: ASYNC240
        self._reaper = Reaper(self._folder)
        limits_memory = await self._choose_limits()
        self.caveats = [
            "`subprocess` does not isolate: a model's code can read and change your files, use "
            "the network, find its tests and signal your programs, and a process that leaves its "
            "group is not killed.",
            "`processes` is not enforced, `disk_mb` limits each file but not the scratch folder, "
            "and `memory_mb` "
            + ("limits each process but not their sum." if limits_memory else "is not enforced."),
        ]

    async def open(self) -> Sandbox:
        if not self._reaper:
            raise SandboxError("open", "the backend is not running")
        try:
            scratch = tempfile.mkdtemp(dir=self._folder)
        except OSError as error:
            raise SandboxError("open", f"no scratch folder: {error}") from None
        sandbox = SubprocessSandbox(
            scratch, self._python, self._limits, self._reaper, self._open.discard
        )
        self._open.add(sandbox)
        return sandbox

    async def close(self) -> None:
        await asyncio.gather(*(each.close() for each in self._open), return_exceptions=True)
        reaper, self._reaper = self._reaper, None
        if reaper:
            await asyncio.to_thread(reaper.close)

    async def _choose_limits(self) -> bool:
        """Returns whether memory is limited, which macOS refuses.

        Shells differ in the unit of `ulimit -f`, so this measures it.
        """
        memory = f"ulimit -c 0; ulimit -v {self._config.memory_mb * 1024}"
        self._limits = f"{memory}; ulimit -f 1"
        sandbox = await self.open()
        result = await sandbox.exec([PYTHON, "-S", "-c", SHOW_LIMITS], START_DEADLINE_S)
        await sandbox.close()
        if result.exit_code:
            reason = result.stderr.decode(errors="replace").strip()[-500:]
            raise InputError(f"Python does not start; try a larger `sandbox.memory_mb`: {reason}")
        block_bytes, memory_bytes = map(int, result.stdout.split())
        self._limits = f"{memory}; ulimit -f {self._config.disk_mb * 2**20 // block_bytes}"
        return 0 < memory_bytes <= self._config.memory_mb * 2**20


class SubprocessSandbox(Sandbox):
    def __init__(
        self,
        scratch: str,
        python: Path,
        limits: str,
        reaper: Reaper,
        on_close: Callable[["SubprocessSandbox"], None],
    ) -> None:
        self._scratch, self._python = scratch, python
        self._launch = ["/bin/sh", "-c", LAUNCH.format(limits=limits), "sh"]
        self._reaper, self._on_close = reaper, on_close
        self._running: tuple[int, asyncio.Future[CommandResult]] | None = None
        self._is_closed = False

    async def exec(
        self, command: Sequence[str], timeout_s: float, stdin: bytes = b""
    ) -> CommandResult:
        self._check_open()
        try:
            process = self._spawn(command)
        except (OSError, ValueError) as error:
            if isinstance(error, OSError) and error.errno != errno.E2BIG:
                raise SandboxError("exec", f"no process could be started: {error}") from None
            return CommandResult(CANNOT_EXECUTE, stderr=str(error).encode())
        self._reaper.add_group(process.pid)
        result = _supervise(process, b"\n" + stdin, timeout_s)
        result.add_done_callback(lambda _: self._reaper.forget_group(process.pid))
        self._running = process.pid, result
        try:
            if not await finishes_within(result, timeout_s + KILL_DEADLINE_S):
                # Raising would give no reward, and so let the code escape a score of 0.
                return CommandResult(KILLED, stderr=b"it could not be killed", exceeded="time")
        except asyncio.CancelledError:
            await clean_up(self._stop(), "a sandbox")
            raise
        self._check_open()
        return result.result()

    async def close(self) -> None:
        self._is_closed = True
        await self._stop()
        try:
            os.rmdir(self._scratch)  # noqa: PTH106 (an empty one is not worth a thread)
        except OSError:
            await asyncio.to_thread(remove_folder, Path(self._scratch))
        self._on_close(self)

    def _check_open(self) -> None:
        if self._is_closed:
            raise SandboxError("closed", "the sandbox is closed")

    def _spawn(self, command: Sequence[str]) -> Popen[bytes]:
        program, *arguments = command
        path = os.pathsep.join([str(self._python.parent), "/usr/local/bin:/usr/bin:/bin"])
        return Popen(
            [*self._launch, str(self._python) if program == PYTHON else program, *arguments],
            bufsize=0,
            stdin=PIPE,
            stdout=PIPE,
            stderr=PIPE,
            env=command_environment(self._scratch) | {"PATH": path},
            start_new_session=True,
        )

    async def _stop(self) -> None:
        if self._running and not self._running[1].done():
            group, result = self._running
            kill_group(group)
            await asyncio.wait([result])


def _supervise(
    process: Popen[bytes], stdin: bytes, timeout_s: float
) -> asyncio.Future[CommandResult]:
    """Waits for the leader of a process group. To end it early, kill the group.

    This uses threads because a forward pass can block the event loop for seconds, and the command
    must neither wait for that nor be charged for the time.
    """
    threads = ThreadPoolExecutor(2)  # a shared pool would make commands queue
    ended, ending = os.pipe()
    threads.submit(_await_exit, process, ending)
    result = threads.submit(_collect, process, ended, stdin, timeout_s)
    threads.shutdown(wait=False)
    return asyncio.wrap_future(result)


def _await_exit(process: Popen[bytes], ending: int) -> None:
    process.wait()
    kill_group(process.pid)
    os.close(ending)


def _collect(process: Popen[bytes], ended: int, stdin: bytes, timeout_s: float) -> CommandResult:
    assert process.stdin
    assert process.stdout
    assert process.stderr
    deadline, is_late = time.monotonic() + timeout_s, False
    with process, open(ended, "rb", buffering=0):
        pipes = CommandPipes(process.stdout.fileno(), process.stderr.fileno())
        pipes.feed(process.stdin, stdin)
        while not pipes.pump(math.inf if is_late else max(deadline - time.monotonic(), 0), ended):
            if not is_late and time.monotonic() >= deadline:
                is_late = True
                kill_group(process.pid)
        pipes.drain()
    return CommandResult(
        shell_exit_code(process.returncode),
        bytes(pipes.stdout.data),
        bytes(pipes.stderr.data),
        pipes.is_truncated,
        "time" if is_late and process.returncode == -signal.SIGKILL else None,
    )
