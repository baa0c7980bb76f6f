"""Starts the fork server inside bubblewrap, and asks it for sandboxes."""

import asyncio
import os
import select
import shutil
import socket
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from orchestrator.config.sandbox import SandboxConfig
from orchestrator.sandbox.local import seccomp, view
from orchestrator.sandbox.local.channel import memory_file, receive, socket_pair
from orchestrator.sandbox.local.guest.settings import PRELOAD_FAILED, READY, Settings
from orchestrator.sandbox.local.sandbox import LocalSandbox
from orchestrator.sandbox.protocol import Sandbox, SandboxError, last_line

START_DEADLINE_S = 100.0
STOP_DEADLINE_S = 10.0
BUSY_PAUSE_S = 0.002
ISOLATION = (
    "--unshare-pid", "--unshare-net", "--unshare-ipc", "--unshare-uts", "--unshare-cgroup-try",
    "--hostname", "sandbox", "--as-pid-1", "--new-session", "--chdir", "/",
)  # fmt: skip
ROOT_CAPABILITIES = ("CAP_SYS_ADMIN", "CAP_SETUID", "CAP_SETGID", "CAP_DAC_READ_SEARCH")
BOOT = (
    f"import sys; sys.path[0] = {view.GUEST_ROOT!r}; "
    "from orchestrator.sandbox.local.guest.server import main; main(**eval(sys.argv[1]))"
)


class Server:
    def __init__(self) -> None:
        self._control, self._theirs = socket_pair()
        self._process: subprocess.Popen[bytes] | None = None

    async def start(self, config: SandboxConfig, hidden: Sequence[Path]) -> None:
        with self._theirs, os.fdopen(memory_file(b""), "w+b") as errors:
            try:
                self._process = self._spawn(config, hidden, errors.fileno())
                self._theirs.close()
                async with asyncio.timeout(START_DEADLINE_S):
                    if await receive(self._control) == READY:
                        return
            except TimeoutError:
                errors.write(f"no start within {START_DEADLINE_S:g} s".encode())
            except OSError as error:
                errors.write(str(error).encode())
            self.stop()
            errors.seek(0)
            said = errors.read()
        kind = "preload" if PRELOAD_FAILED.encode() in said else "start"
        raise SandboxError(kind, last_line(said) or "its server stopped")

    def is_well(self) -> bool:
        """It sends nothing once it is ready, so anything to read is its end."""
        if self._control.fileno() < 0:
            return False
        events = select.poll()
        events.register(self._control, select.POLLIN)
        return not events.poll(0)

    async def fork(self) -> Sandbox:
        with ExitStack() as on_failure:
            try:
                ours, theirs = socket_pair()
                on_failure.callback(ours.close)
                with theirs:
                    await self._hand_over(theirs)
            except OSError as error:
                raise SandboxError("open", f"no sandbox could be asked for: {error}") from None
            if (reply := await receive(ours)) != READY:
                raise SandboxError("open", reply.decode() or "the sandbox's server stopped")
            on_failure.pop_all()
        return LocalSandbox(ours, self.is_well)

    def stop(self) -> None:
        self._control.close()
        if self._process:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(STOP_DEADLINE_S)
            self._process.kill()
            self._process.wait()

    async def _hand_over(self, channel: socket.socket) -> None:
        while True:
            with suppress(BlockingIOError):
                socket.send_fds(self._control, [b"+"], [channel.fileno()])
                return
            await asyncio.sleep(BUSY_PAUSE_S)

    def _spawn(
        self, config: SandboxConfig, hidden: Sequence[Path], errors: int
    ) -> subprocess.Popen[bytes]:
        if (bubblewrap := shutil.which("bwrap")) is None:
            raise OSError("bubblewrap is not installed")
        settings = Settings(
            control_fd=self._theirs.fileno(),
            clone_number=seccomp.call_number("clone"),
            preload=config.preload,
            memory_bytes=config.memory_mb * 2**20,
            processes=config.processes,
            disk_bytes=config.disk_mb * 2**20,
            under_tmp=view.under_tmp(),
        )
        privileges = ["--unshare-user"]
        if os.geteuid() == 0:  # the server gives these up, with the uid, before it forks
            privileges = [word for name in ROOT_CAPABILITIES for word in ("--cap-add", name)]
        with os.fdopen(memory_file(b""), "rb") as rules:
            seccomp.write_filter(rules.fileno())
            os.lseek(rules.fileno(), 0, os.SEEK_SET)
            options = [*ISOLATION, *privileges, "--seccomp", str(rules.fileno())]
            python = [sys.executable, "-s", "-c", BOOT, repr(vars(settings))]
            return subprocess.Popen(
                [bubblewrap, *options, *view.mounts(hidden), *python],
                stdin=subprocess.DEVNULL,
                stdout=errors,
                stderr=errors,
                env=view.environment(),
                pass_fds=(settings.control_fd, rules.fileno()),
                start_new_session=True,  # out of reach of the terminal's Ctrl-C
            )
