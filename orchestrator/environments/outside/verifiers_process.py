"""The process that a `verifiers` package runs in."""

import asyncio
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import asdict
from itertools import count
from typing import Any

import orchestrator
from orchestrator.config.environments.verifiers import MAX_TASKS, VerifiersConfig, module_of
from orchestrator.environments.outside.verifiers_variables import worker_variables
from orchestrator.environments.outside.verifiers_worker.package import Order
from orchestrator.environments.protocol import ChatAccess
from orchestrator.errors import InputError
from orchestrator.processes.clock import finishes
from orchestrator.processes.restarts import ChildLog, how_it_ended

EXIT_S = 5.0
MAX_LINE_BYTES = 64 * 2**20
MIN_SECRET_CHARACTERS = 8
# With rlrun's folder on its path, the package would get rlrun's libraries in place of its own.
BOOTSTRAP = """
import sys
del sys.path[0]
if sys.version_info < (3, 11):
    sys.exit("it needs Python 3.11 or later")
from importlib.util import module_from_spec, spec_from_file_location
sys.modules["orchestrator"] = module_from_spec(spec_from_file_location("orchestrator", sys.argv[1]))
from orchestrator.environments.outside.verifiers_worker.main import main
main(int(sys.argv[2]), int(sys.argv[3]), sys.argv[4])
"""

Answer = asyncio.Future[dict[str, Any] | None]
"""None if the worker has ended."""


class Worker:
    def __init__(self, config: VerifiersConfig) -> None:
        python, variables = config.python or sys.executable, worker_variables(config)
        if not shutil.which(python):
            raise InputError(
                f"`python`: there is no interpreter {python}; make one with `python3 -m venv venv "
                f"&& venv/bin/pip install verifiers {config.package}`"
            )
        self._config, self._numbers = config, count()
        self._answers: dict[int | None, Answer] = {}
        self._log, self._scratch = ChildLog(), tempfile.mkdtemp(prefix="rlrun-verifiers-")
        self._channel, theirs = socket.socketpair()
        command = [python, "-c", BOOTSTRAP, orchestrator.__file__, theirs.fileno(), os.getpid()]
        with theirs:
            self._process = subprocess.Popen(
                [*map(str, command), self._scratch],
                stdin=subprocess.DEVNULL,
                stdout=self._log.fileno(),
                stderr=self._log.fileno(),
                pass_fds=[theirs.fileno()],
                cwd=self._scratch,
                env=variables | {"HOME": self._scratch, "TMPDIR": self._scratch},
                start_new_session=True,  # out of reach of the terminal's Ctrl-C
            )
        self._writer: asyncio.StreamWriter | None = None
        self.fate = ""
        """How it ended, once it has."""

    async def load(self) -> dict[str, list[int]]:
        """A digest of each task, by side."""
        config, module = self._config, module_of(self._config.package)
        reader, self._writer = await asyncio.open_connection(
            sock=self._channel, limit=MAX_LINE_BYTES
        )
        self._listening = asyncio.create_task(self._listen(reader))
        settings = config.arguments, config.eval_arguments, config.env, config.max_tasks
        answer = self._ask(None, asdict(Order(config.package, module, *settings, MAX_TASKS)))
        if not await finishes(answer, config.load_timeout_s):
            self.kill("did not load")
            fault = f"it has not loaded after {config.load_timeout_s:g} s; raise `load_timeout_s`"
        elif (reply := answer.result()) is None:
            fault = f"its worker {self.fate} while it loaded\n{self.last_lines()}".strip()
        elif not (fault := reply.get("fault", "")):
            return dict(reply["tasks"])
        raise InputError(f"the verifiers package `{config.package}`: {self.redact(fault)}")

    def play(self, side: str, index: int, chat: ChatAccess) -> tuple[int, Answer]:
        number = next(self._numbers)
        return number, self._ask(
            number, {"id": number, "task": [side, index], "chat": asdict(chat)}
        )

    def cancel(self, number: int) -> None:
        self._send({"id": number})

    def last_lines(self) -> str:
        return self.redact(self._log.last_lines())

    def redact(self, text: str) -> str:
        for name in self._config.pass_env:
            if len(value := os.environ.get(name, "")) >= MIN_SECRET_CHARACTERS:
                text = text.replace(value, f"[{name}]")
        return text

    def kill(self, fate: str) -> None:
        if not self.fate:
            self.fate = fate
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
        while self._answers:
            self._answers.popitem()[1].set_result(None)

    async def close(self) -> None:
        """The end of its input lets it stop its tool servers and containers."""
        try:
            if self._writer:
                self._writer.close()
                self._listening.cancel()
            await self._exit_code(EXIT_S)
        finally:
            self.kill("was closed")
            self._channel.close()
            self._log.close()
            shutil.rmtree(self._scratch, ignore_errors=True)
        await self._exit_code(EXIT_S)

    def _ask(self, number: int | None, message: object) -> Answer:
        answer = self._answers[number] = asyncio.get_running_loop().create_future()
        self._send(message)
        if self.fate:
            self.kill(self.fate)
        return answer

    def _send(self, message: object) -> None:
        if self._writer and not self._writer.is_closing():
            self._writer.write(f"{json.dumps(message)}\n".encode())

    async def _listen(self, reader: asyncio.StreamReader) -> None:
        with suppress(OSError, ValueError, KeyError):
            while line := await reader.readline():
                reply = json.loads(line)
                self._answers.pop(reply.get("id")).set_result(reply)
        self.kill(how_it_ended(await self._exit_code(EXIT_S)))

    async def _exit_code(self, seconds: float) -> int | None:
        for _ in range(int(seconds / 0.01)):
            if self._process.poll() is not None:
                break
            await asyncio.sleep(0.01)
        return self._process.returncode
