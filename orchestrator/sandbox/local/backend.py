import asyncio
import platform
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from orchestrator.config.sandbox import SandboxConfig
from orchestrator.errors import InputError
from orchestrator.processes.restarts import Restarts
from orchestrator.sandbox.local.server import START_DEADLINE_S, Server
from orchestrator.sandbox.protocol import PYTHON, Sandbox, SandboxError, last_line

REMEDY = (
    "It needs Linux 5.3 or later, bubblewrap and libseccomp (`apt install bubblewrap "
    "libseccomp2`), and unprivileged user namespaces, which Docker's defaults and Ubuntu's "
    "kernel.apparmor_restrict_unprivileged_userns forbid. Or set sandbox.backend to "
    '"container", or to "subprocess", which does not isolate.'
)


class LocalBackend:
    def __init__(self, config: SandboxConfig, hidden: Sequence[Path]) -> None:
        self._config = config
        self._hidden = hidden
        self._server: Server | None = None
        self._restarting = asyncio.Lock()
        self._restarts = Restarts("the sandbox's fork server")

    @property
    def caveats(self) -> Sequence[str]:
        release = tuple(map(int, re.findall(r"\d+", platform.release())[:2]))
        shared = "before Linux 5.14, sandbox.processes counts all processes of the same user"
        return [shared] * (release < (5, 14))

    async def start(self) -> None:
        try:
            if sys.platform != "linux":
                raise SandboxError("start", f"this is {platform.system()}")
            sandbox = await self.open()
            try:
                probe = await sandbox.exec([PYTHON, "-c", "open('probe', 'w')"], START_DEADLINE_S)
            finally:
                await sandbox.close()
            if probe.exit_code:
                raise SandboxError("start", last_line(probe.stderr) or f"exit {probe.exit_code}")
        except SandboxError as error:
            if error.kind == "preload":
                raise InputError(f"sandbox.preload: {error}; install it beside rlrun") from None
            raise InputError(f"the local sandbox can't isolate here ({error}). {REMEDY}") from None

    async def open(self) -> Sandbox:
        async with self._restarting:
            if (lost := self._server) and not lost.is_well():
                await self.close()
                self._restarts.record(lost.fate, lost.last_lines)
            if self._server is None:
                self._restarts.check()
                self._server = Server()
                await self._server.start(self._config, self._hidden)
        return await self._server.fork()

    async def close(self) -> None:
        server, self._server = self._server, None
        if server:
            server.stop()
