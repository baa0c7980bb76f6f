"""Keeps samples and changes to the server apart."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager


class Gate:
    def __init__(self) -> None:
        self._open, self._empty = asyncio.Event(), asyncio.Event()
        self._open.set()
        self._empty.set()
        self._users: Counter[str] = Counter()

    def open(self) -> None:
        self._open.set()

    async def shut(self) -> None:
        """Holds new samples, and waits for those under way, each of which has a deadline."""
        self._open.clear()
        await self._empty.wait()

    async def wait(self) -> None:
        while not self._open.is_set():  # it may have shut again before this task's turn
            await self._open.wait()

    @contextmanager
    def using(self, model: str) -> Iterator[None]:
        self._users[model] += 1
        self._empty.clear()
        try:
            yield
        finally:
            self._users -= Counter([model])
            if not self._users:
                self._empty.set()

    def is_used(self, model: str) -> bool:
        return model in self._users
