"""Floating-point results depend on what is batched with what. Waves keep timing out of that."""

import asyncio


class Waves:
    """Holds each episode's next request until all have one or are done, then lets them go
    together, in rollout order."""

    def __init__(self, episodes: int) -> None:
        self._active = episodes
        self._waiting: dict[int, asyncio.Future[None]] = {}
        self.ended = asyncio.Event()
        """Set once no episode will sample again."""

    async def join(self, position: int) -> None:
        release = self._waiting[position] = asyncio.get_running_loop().create_future()
        # Not at once: the last to arrive must wait for its turn like the others.
        asyncio.get_running_loop().call_soon(self._release_if_complete)
        await release

    def leave(self) -> None:
        self._active -= 1
        if not self._active:
            self.ended.set()
        self._release_if_complete()

    def _release_if_complete(self) -> None:
        if len(self._waiting) >= self._active:
            for _, release in sorted(self._waiting.items()):
                if not release.cancelled():
                    release.set_result(None)
            self._waiting.clear()
