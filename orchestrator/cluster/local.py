"""This machine as a cluster of one node."""

import asyncio
import os
import signal
import socket
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from orchestrator.cluster.base import Host
from orchestrator.errors import RunError
from orchestrator.runtime.child_processes import describe_exit
from orchestrator.runtime.hardware import thread_budget
from orchestrator.sandbox.pool import LocalSandboxNodes

POLL_S = 0.05
STOP_GRACE_S = 5.0


class LocalProcess:
    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        self._process = process
        self._is_stopped = False

    async def ended(self) -> str:
        while self._process.poll() is None:  # noqa: ASYNC110
            await asyncio.sleep(POLL_S)
        return describe_exit(self._process.returncode)

    async def cpu_seconds(self) -> float:
        seconds = 0.0
        for pid in psutil.pids():
            with suppress(OSError, psutil.Error):  # it has ended meanwhile
                if os.getpgid(pid) == self._process.pid:
                    times = psutil.Process(pid).cpu_times()
                    seconds += times.user + times.system
        return seconds

    async def stop(self) -> None:
        if self._is_stopped:  # its pid may have been reused
            return
        for number in (signal.SIGTERM, signal.SIGKILL):
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, number)
            with suppress(TimeoutError):
                await asyncio.wait_for(self.ended(), STOP_GRACE_S)
        self._is_stopped = True


@dataclass
class LocalHost:
    gpus: list[str]
    address: str = "127.0.0.1"
    name: str = field(default_factory=socket.gethostname)
    cores: int = field(default_factory=thread_budget)

    async def free_port(self) -> int:
        with socket.create_server((self.address, 0)) as listener:
            return int(listener.getsockname()[1])

    async def start(
        self, command: Sequence[str], variables: Mapping[str, str], log: Path
    ) -> LocalProcess:
        return LocalProcess(_spawn(command, variables, log))


class LocalCluster(LocalSandboxNodes):
    def __init__(self, gpus: list[str]) -> None:
        self.hosts: Sequence[Host] = [LocalHost(gpus)]

    async def start(self) -> None:
        """This machine needs no starting."""

    async def close(self) -> None:
        """Each child process is stopped by whoever started it."""


def _spawn(
    command: Sequence[str], variables: Mapping[str, str], log: Path
) -> subprocess.Popen[bytes]:
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("ab") as output:
        try:
            return subprocess.Popen(
                command,
                env={**os.environ, **variables},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,  # it must survive Ctrl-C, since the run may need it to save
            )
        except OSError as error:
            raise RunError(f"cannot start {command[0]}: {error.strerror}") from None
