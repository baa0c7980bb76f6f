"""What the server holds for its clients, bounded in number and in idle time."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from orchestrator.serving.http_server import ApiError

Value = TypeVar("Value")


@dataclass(eq=False)
class Entry(Generic[Value]):
    id: str
    run_id: str
    value: Value
    used_at: float = field(default_factory=time.monotonic)
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)


async def _holds_nothing(_: object) -> None:
    pass


class Registry(Generic[Value]):
    """Values by id, from the least to the most recently used."""

    def __init__(
        self,
        noun: str,
        limit: int,
        is_spare: Callable[[Value], bool],
        close: Callable[[Value], Awaitable[None]] = _holds_nothing,
    ) -> None:
        """When it is full, a value that `is_spare` gives way to a new one."""
        self._noun, self._limit, self._is_spare, self._close = noun, limit, is_spare, close
        self.entries: dict[str, Entry[Value]] = {}

    async def add(self, run_id: str, value: Value, name: str | None = None) -> Entry[Value]:
        """The default id cannot be guessed. Raises `ApiError` if there is no room."""
        while len(self.entries) >= self._limit:
            unused = (each for each in self.entries.values() if not each.lock.locked())
            if not (spare := next((e for e in unused if self._is_spare(e.value)), None)):
                message = f"there is no room for another {self._noun}, since {self._limit} are open"
                raise ApiError(429, f"{message}; terminate one, or raise --max-episodes")
            await self.remove([spare])
        entry = Entry(name or str(uuid.uuid4()), run_id, value)
        self.entries[entry.id] = entry
        return entry

    def get(self, name: str) -> Entry[Value]:
        """Counts as a use. Raises `ApiError` for an unknown id."""
        if not (entry := self.entries.pop(name, None)):
            raise ApiError(404, f"there is no {self._noun} `{name:.80}`, or it has been closed")
        self.entries[name], entry.used_at = entry, time.monotonic()
        return entry

    @asynccontextmanager
    async def using(self, name: str) -> AsyncIterator[Entry[Value]]:
        """Requests for one entry take turns. It does not expire during one."""
        async with (entry := self.get(name)).lock:
            self.get(name)  # it may have been removed meanwhile
            try:
                yield entry
            finally:
                entry.used_at = time.monotonic()

    def of_run(self, run_id: str) -> list[Entry[Value]]:
        return [each for each in self.entries.values() if each.run_id == run_id]

    async def remove(self, entries: Iterable[Entry[Value]]) -> None:
        removed = [each for each in list(entries) if self.entries.pop(each.id, None)]
        await asyncio.gather(*(self._close(each.value) for each in removed))

    async def expire(self, idle_s: float) -> None:
        before, entries = time.monotonic() - idle_s, self.entries.values()
        await self.remove(e for e in entries if e.used_at <= before and not e.lock.locked())
