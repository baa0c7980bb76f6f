"""The driver's connection to one rank."""

import asyncio
import logging
import os
import pickle
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client
from pathlib import Path

from orchestrator.cluster.service import Service
from orchestrator.training.ranks.messages import LENGTH, Line, Pulse, Raised, Returned

log = logging.getLogger(__name__)

RETRY_S = 0.05


class Link(asyncio.Protocol):
    """It has no task of its own, so a call that is cancelled leaves it in order."""

    def __init__(
        self, name: str, rank: int, own_log: Path, service: Service, on_news: Callable[[], None]
    ) -> None:
        self.name, self.rank, self.log, self.service = name, rank, own_log, service
        self.answers = 0
        self.answer: Returned | Raised | None = None
        """To the newest call that it has finished."""
        self.is_lost = False
        self.progress = 0
        self.heard_at = time.monotonic()
        self._on_news = on_news
        self._received = bytearray()
        self._transport: asyncio.Transport | None = None

    async def connect(self, address: str, port: int, key: str) -> None:
        """Tries until the rank listens."""
        while not (connection := await asyncio.to_thread(_dial, address, port, key)):  # noqa: ASYNC110
            await asyncio.sleep(RETRY_S)
        loop = asyncio.get_running_loop()
        self._transport, _ = await loop.create_connection(lambda: self, sock=connection)

    def send(self, data: bytes) -> None:
        assert self._transport
        self._transport.write(data)

    def close(self) -> None:
        if self._transport:
            self._transport.abort()

    def data_received(self, data: bytes) -> None:
        self.heard_at = time.monotonic()
        self._received += data
        while len(self._received) >= LENGTH.size:
            end = LENGTH.size + LENGTH.unpack_from(self._received)[0]
            if len(self._received) < end:
                return
            message = pickle.loads(self._received[LENGTH.size : end])
            del self._received[:end]
            if not isinstance(message, Pulse) or message.has_progressed:
                self.progress += 1
            if isinstance(message, Line):
                log.log(message.level, "%s", message.text)
            elif isinstance(message, Returned | Raised):
                self.answers, self.answer = self.answers + 1, message
                self._on_news()

    def connection_lost(self, exc: Exception | None) -> None:
        self.is_lost = True
        self._on_news()


def _dial(address: str, port: int, key: str) -> socket.socket | None:
    with (
        suppress(OSError, EOFError, AuthenticationError),
        Client((address, port), authkey=key.encode()) as connection,
    ):
        return socket.socket(fileno=os.dup(connection.fileno()))
    return None
