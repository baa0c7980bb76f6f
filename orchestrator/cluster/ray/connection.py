"""The driver's connection to Ray.

Ray takes over signals and streams, blocks without a deadline, and exits the process when its node
dies. So a child process, the agent, talks to Ray. The driver exchanges pickled messages with it
over a socket that only the two of them hold.
"""

import asyncio
import itertools
import os
import pickle
import socket
import subprocess
import sys
import tempfile
from collections.abc import Awaitable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

from orchestrator.cluster.ray import env_vars
from orchestrator.cluster.ray.installation import require_ray
from orchestrator.cluster.ray.sizing import NodeSize
from orchestrator.errors import InputError, RunError, describe_error
from orchestrator.runtime.child_processes import ChildLog, quote_last_lines
from orchestrator.runtime.concurrency import finishes_within
from orchestrator.runtime.reaper import Reaper, mark_process
from orchestrator.sandbox.base import SandboxError

LENGTH_BYTES = 8

BOOT = "import sys; from orchestrator.cluster.ray.agent import main; main(int(sys.argv[1]))"
CONNECT_DEADLINE_S = 120.0
LEAVE_DEADLINE_S = 10.0
LONGEST_TEMPORARY_FOLDER = 16  # Ray's sockets are deep in it, and their paths are limited


class NodeLostError(RunError):
    """A node, or the connection to it, was lost."""


class CallResult(NamedTuple):
    """The value or the error of a call. If the error were raised, Ray would wrap it in a
    traceback."""

    value: Any = None
    error: Exception | None = None

    @classmethod
    async def of(cls, work: Awaitable[Any]) -> Self:
        try:
            return cls(await work)
        except (InputError, RunError, SandboxError) as error:
            return cls(error=error)
        except Exception as error:  # unpickling one of Ray's errors would import Ray
            return cls(error=RunError(describe_error(error)))

    def result(self) -> Any:
        if self.error:
            raise self.error
        return self.value


def send_message(writer: asyncio.StreamWriter, message: object) -> None:
    data = pickle.dumps(message)
    if not writer.is_closing():
        writer.write(len(data).to_bytes(LENGTH_BYTES) + data)


async def receive_message(reader: asyncio.StreamReader) -> Any:
    """Returns None once the other side has gone."""
    try:
        length = int.from_bytes(await reader.readexactly(LENGTH_BYTES))
        return pickle.loads(await reader.readexactly(length))
    except (EOFError, OSError):
        return None


class RayConnection:
    def __init__(
        self,
        streams: tuple[asyncio.StreamReader, asyncio.StreamWriter],
        agent: subprocess.Popen[bytes],
        log: ChildLog,
        reaper: Reaper,
    ) -> None:
        self._reader, self._writer = streams
        self._agent, self._log, self._reaper = agent, log, reaper
        self._numbers = itertools.count()
        self._waiting: dict[int, asyncio.Future[CallResult]] = {}
        self._listening = asyncio.create_task(self._listen())

    @classmethod
    async def open(cls, where: str | NodeSize) -> Self:
        """Connects to the cluster at an address, or starts one of the given size on this
        machine."""
        require_ray()
        ours, theirs = socket.socketpair()
        with theirs:
            streams = await asyncio.open_connection(sock=ours)
            connection = cls(streams, *_spawn(where, theirs.fileno()))
        try:
            request = ("join", where) if isinstance(where, str) else ("start_cluster", where)
            await connection.ask_within(CONNECT_DEADLINE_S, *request)
        except BaseException as error:
            await connection.close(grace_s=0)
            if not isinstance(error, RunError):
                raise
            raise InputError(_unreachable(where, error)) from None
        return connection

    async def ask(self, request: str, *arguments: object) -> Any:
        """Calls the method of `RayAgent` that `request` names."""
        if self._listening.done():
            raise NodeLostError(self._listening.result())
        number = next(self._numbers)
        answer = self._waiting[number] = asyncio.get_running_loop().create_future()
        send_message(self._writer, (number, request, arguments))
        try:
            return (await answer).result()
        finally:
            if self._waiting.pop(number).cancelled():
                send_message(self._writer, (number, None, ()))

    async def ask_within(self, seconds: float, request: str, *arguments: object) -> Any:
        asking = asyncio.create_task(self.ask(request, *arguments))
        try:
            if await finishes_within(asking, seconds):
                return asking.result()
        finally:
            asking.cancel()
        raise RunError(f"Ray did not answer within {seconds:g} s. {self._last_lines()}")

    async def close(self, grace_s: float = LEAVE_DEADLINE_S) -> None:
        """Lets the agent release its reservation, and then kills it. If it cannot, Ray does the
        releasing."""
        try:
            with suppress(OSError):
                self._writer.write_eof()
            await finishes_within(self._listening, grace_s)
        finally:
            self._agent.kill()
            self._writer.close()
            await asyncio.to_thread(self._reaper.close)
            await self._listening
            self._agent.poll()
            self._log.close()

    async def _listen(self) -> str:
        while message := await receive_message(self._reader):
            number, result = message
            if (answer := self._waiting.get(number)) and not answer.done():
                answer.set_result(result)
        reason = f"the connection to Ray ended. {self._last_lines()}"
        for answer in self._waiting.values():
            if not answer.done():
                answer.set_result(CallResult(error=NodeLostError(reason)))
        return reason

    def _last_lines(self) -> str:
        return quote_last_lines(self._log.last_lines())


def _spawn(where: str | NodeSize, channel: int) -> tuple[subprocess.Popen[bytes], ChildLog, Reaper]:
    if isinstance(where, str):
        reaper, own = Reaper(), env_vars.env_for_joining(where)
    else:
        is_short = len(os.fsencode(tempfile.gettempdir())) <= LONGEST_TEMPORARY_FOLDER
        home = Path(tempfile.mkdtemp(prefix="rlrun-", dir=None if is_short else "/tmp"))
        reaper, own = Reaper(home), env_vars.env_for_starting(home)
        own |= {"RAY_AUTH_MODE": "token"}  # or this machine's other users could run code in it
    log = ChildLog()
    agent = subprocess.Popen(
        [sys.executable, "-P", "-c", BOOT, str(channel)],
        cwd="/",  # Ray puts it on its workers' import path
        env=os.environ | env_vars.python_path_env() | own,
        stdin=subprocess.DEVNULL,
        stdout=log.fileno(),
        stderr=log.fileno(),
        pass_fds=[channel],
        start_new_session=True,
    )
    mark_process(reaper.marks, agent.pid)
    return agent, log, reaper


def _unreachable(where: str | NodeSize, error: RunError) -> str:
    if isinstance(where, NodeSize):
        return f"compute.executor: a Ray cluster could not be started on this machine: {error}"
    return (
        f"compute.ray.address: cannot join the Ray cluster at {where}; check `ray status`, and "
        f"that this machine is one of its nodes. {error}"
    )
