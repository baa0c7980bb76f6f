"""Opens sessions on an OpenEnv server, which may have room for only one."""

import asyncio
import logging
import random
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from orchestrator.config.environments.openenv import OpenEnvConfig
from orchestrator.environments.outside.openenv_socket import RefusedError, Socket, Step
from orchestrator.environments.outside.service import FIRST_DELAY_S, RETRIES, Service, may_pass
from orchestrator.heartbeat import expected
from orchestrator.http import HttpError
from orchestrator.wording import counted

log = logging.getLogger(__name__)

FULL = "CAPACITY_REACHED"
FULL_POLL_S = 0.1

Result = TypeVar("Result")


class Server:
    def __init__(self, config: OpenEnvConfig, set_capacity: Callable[[int], None]) -> None:
        self.config, self.service, self._set_capacity = config, Service(config), set_capacity
        self._open: set[Socket] = set()

    async def measure(self) -> None:
        """No route tells the limit, and a wave of more episodes than it allows could not fill."""
        wanted = self.config.max_episodes or self.config.connections
        try:
            await self._begin(_greet, self.config.health_timeout_s)
            while len(self._open) < wanted:
                await self._begin(_greet, patience_s=3 * FULL_POLL_S)
        except RefusedError as error:
            if error.code != FULL or not self._open:
                raise
        finally:
            room = len(self._open)
            await asyncio.gather(*map(self.end, list(self._open)))
        level = logging.WARNING if room < (self.config.max_episodes or 0) else logging.INFO
        log.log(level, "%s takes %s at once", self.service.url, counted(room, "session"))
        self._set_capacity(room)

    async def begin(self, kind: str, data: dict[str, Any]) -> tuple[Socket, Step]:
        """A new session, and its answer to a first message. Give it to `end`."""
        try:
            return await self._begin(lambda new: new.step(kind, data), self.config.outage_timeout_s)
        except RefusedError as error:
            if error.code == FULL:  # another client holds the rest
                self._set_capacity(max(1, len(self._open)))
            raise

    async def end(self, socket: Socket) -> None:
        self._open.discard(socket)
        await socket.close()

    async def _begin(
        self, first: Callable[[Socket], Awaitable[Result]], patience_s: float
    ) -> tuple[Socket, Result]:
        """A session that fails here has had no action, so another may take its place."""
        began, tries = time.monotonic(), 0
        while True:
            socket = Socket(self.config, self.service)
            try:
                result = await first(socket)
                self._open.add(socket)
                return socket, result
            except HttpError as error:
                if error.code == FULL and time.monotonic() - began < patience_s:
                    pause_s = FULL_POLL_S
                elif isinstance(error, RefusedError) or tries == RETRIES or not may_pass(error):
                    raise
                else:
                    pause_s, tries = random.uniform(0, FIRST_DELAY_S * 2**tries), tries + 1
            finally:
                if socket not in self._open:
                    await socket.close()
            with expected(pause_s):
                await asyncio.sleep(pause_s)


async def _greet(socket: Socket) -> None:
    """Any answer but a refusal of the session shows that it has a place."""
    try:
        await socket.ask({"type": "state"})
    except RefusedError as error:
        if error.code not in ("EXECUTION_ERROR", "VALIDATION_ERROR", "UNKNOWN_TYPE"):
            raise
