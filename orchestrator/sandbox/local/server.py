"""Starts the fork server inside bubblewrap, and asks it for sandboxes."""

import asyncio
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from orchestrator.config.sandbox import SandboxConfig
from orchestrator.heartbeat import expected
from orchestrator.processes.clock import finishes
from orchestrator.processes.restarts import ChildLog, how_it_ended
from orchestrator.processes.table import children_of
from orchestrator.sandbox.local import seccomp, view
from orchestrator.sandbox.local.channel import memory_file, receive, socket_pair
from orchestrator.sandbox.local.guest.settings import PRELOAD_FAILED, READY, Settings
from orchestrator.sandbox.local.sandbox import LocalSandbox
from orchestrator.sandbox.protocol import Sandbox, SandboxError, last_line

START_DEADLINE_S = 100.0
FORK_DEADLINE_S = 60.0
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
        self._log = ChildLog()
        self.fate = self.last_lines = ""
        """Known once it has stopped."""

    async def start(self, config: SandboxConfig, hidden: Sequence[Path]) -> None:
        try:
            with self._theirs:
                self._process = self._spawn(config, hidden, self._log.fileno())
            async with asyncio.timeout(START_DEADLINE_S):
                with expected(START_DEADLINE_S):
                    if await receive(self._control) == READY:
                        return
        except TimeoutError:
            self._kill(f"did not start within {START_DEADLINE_S:g} s")
        except OSError as error:
            self.fate = f"could not be started: {error}"
        fault = self.fate
        self.stop()
        kind = "preload" if PRELOAD_FAILED in self.last_lines else "start"
        said = "" if fault else last_line(self.last_lines.encode())
        raise SandboxError(kind, said or f"its server {self.fate}")

    def is_well(self) -> bool:
        """It sends nothing once it is ready, so anything to read is its end."""
        if self.fate:
            return False
        events = select.poll()
        events.register(self._control, select.POLLIN)
        return not events.poll(0)

    async def fork(self) -> Sandbox:
        forking = asyncio.create_task(self._fork())
        try:
            if await finishes(forking, FORK_DEADLINE_S):
                return forking.result()
        finally:
            forking.cancel()
        self._kill(f"gave no sandbox within {FORK_DEADLINE_S:g} s")
        raise SandboxError("open", f"the sandbox's server {self.fate}")

    def stop(self) -> None:
        if self._control.fileno() < 0:
            return
        with self._control, suppress(OSError):
            self._control.shutdown(socket.SHUT_RDWR)  # a fork of rlrun may hold a copy
        if not self._has_ended():
            self._kill(f"did not end within {STOP_DEADLINE_S:g} s")
        self.fate = self.fate or how_it_ended(self._process.poll() if self._process else None)
        self.last_lines = self._log.last_lines()
        self._log.close()

    def _has_ended(self) -> bool:
        try:
            if self._process:
                self._process.wait(STOP_DEADLINE_S)
        except subprocess.TimeoutExpired:
            return False
        return True

    def _kill(self, fate: str) -> None:
        self.fate = self.fate or fate
        if self._process and self._process.poll() is None:
            for server in children_of(self._process.pid):  # it would outlive bubblewrap
                server.send(signal.SIGKILL)
            self._process.kill()
            self._has_ended()

    async def _fork(self) -> Sandbox:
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
