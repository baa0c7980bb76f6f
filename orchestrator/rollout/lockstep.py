"""Keeps episodes in lockstep.

Floating-point results depend on which requests share a batch, so a seeded run is repeatable only if
timing does not decide that."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

log = logging.getLogger(__name__)

HARNESS_WAIT_S = 5.0


class LockstepBarrier:
    """Holds each episode's next request until every episode has one or has ended, and then releases
    them together, in rollout order."""

    def __init__(self, episodes: int) -> None:
        self._active = episodes
        self._sampling = 0
        self._waiting: dict[int, asyncio.Future[None]] = {}
        self._abandon_timer: asyncio.TimerHandle | None = None
        self.has_harness = False
        """A harness may limit how many episodes it runs at once, and then no batch would fill."""
        self.is_abandoned = False
        self.ended = asyncio.Event()
        """Set once no episode will sample again."""

    @asynccontextmanager
    async def turn(self, position: int) -> AsyncIterator[None]:
        loop = asyncio.get_running_loop()
        release = self._waiting[position] = loop.create_future()
        # Deferred, so that the last episode to arrive is also released in order.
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
            self._reset_timer()

    def leave(self) -> None:
        self._active -= 1
        if not self._active:
            self.ended.set()
        self._release_if_complete()

    def _release_if_complete(self) -> None:
        if self.is_abandoned or len(self._waiting) >= self._active:
            for _, release in sorted(self._waiting.items()):
                if not release.cancelled():
                    release.set_result(None)
            self._waiting.clear()
        self._reset_timer()

    def _reset_timer(self) -> None:
        if self._abandon_timer:
            self._abandon_timer.cancel()
        if self.has_harness and self._waiting and not self._sampling:
            self._abandon_timer = asyncio.get_running_loop().call_later(
                HARNESS_WAIT_S, self._abandon
            )

    def _abandon(self) -> None:
        log.info(
            "a harness has left a batch unfilled for %g s, so its requests are served as they come",
            HARNESS_WAIT_S,
        )
        self.is_abandoned = True
        self._release_if_complete()
