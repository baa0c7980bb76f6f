"""Keeps episodes in lockstep, so that timing cannot change which requests share a batch."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

log = logging.getLogger(__name__)

HARNESS_WAIT_S = 5.0


class LockstepBarrier:
    """Holds each episode's next request until all have one or are done, then lets them go
    together, in rollout order."""

    def __init__(self, episodes: int) -> None:
        self._active = episodes
        self._sampling = 0
        self._waiting: dict[int, asyncio.Future[None]] = {}
        self._giving_up: asyncio.TimerHandle | None = None
        self.has_harness = False
        """A harness may play only so many episodes at once, and then no wave would fill."""
        self.is_broken = False
        self.ended = asyncio.Event()
        """Set once no episode will sample again."""

    @asynccontextmanager
    async def turn(self, position: int) -> AsyncIterator[None]:
        loop = asyncio.get_running_loop()
        release = self._waiting[position] = loop.create_future()
        # Not at once: the last to arrive must wait for its turn like the others.
        loop.call_soon(self._release_if_complete)
        try:
            await release
        finally:
            self._waiting.pop(position, None)
        self._sampling += 1
        try:
            yield
        finally:
            self._sampling -= 1
            self._watch()

    def leave(self) -> None:
        self._active -= 1
        if not self._active:
            self.ended.set()
        self._release_if_complete()

    def _release_if_complete(self) -> None:
        if self.is_broken or len(self._waiting) >= self._active:
            for _, release in sorted(self._waiting.items()):
                if not release.cancelled():
                    release.set_result(None)
            self._waiting.clear()
        self._watch()

    def _watch(self) -> None:
        if self._giving_up:
            self._giving_up.cancel()
        if self.has_harness and self._waiting and not self._sampling:
            self._giving_up = asyncio.get_running_loop().call_later(HARNESS_WAIT_S, self._break)

    def _break(self) -> None:
        log.info(
            "a harness has left a wave unfilled for %g s, so its requests are served as they come",
            HARNESS_WAIT_S,
        )
        self.is_broken = True
        self._release_if_complete()
