"""Puts a wave of requests together again, which HTTP has scattered."""

import asyncio
import logging
from dataclasses import dataclass, field

log = logging.getLogger(__name__)

PATIENCE_S = 5.0


@dataclass
class _Wave:
    members: list[tuple[int, asyncio.Future[None]]] = field(default_factory=list)
    giving_up: asyncio.TimerHandle | None = None


class Gathering:
    def __init__(self) -> None:
        self._waves: dict[str, _Wave] = {}

    async def join(self, name: str, size: int, position: int) -> None:
        """All members go on in one turn of the event loop, in order of position: once the last is
        here, or none has come for `PATIENCE_S`."""
        loop, wave = asyncio.get_running_loop(), self._waves.setdefault(name, _Wave())
        release = loop.create_future()
        wave.members.append((position, release))
        if wave.giving_up:
            wave.giving_up.cancel()
        # Never at once: the last to arrive must wait for its turn like the others.
        delay_s = PATIENCE_S if len(wave.members) < size else 0
        wave.giving_up = loop.call_later(delay_s, self._release, name, size)
        await release

    def _release(self, name: str, size: int) -> None:
        members = self._waves.pop(name).members
        if len(members) < size:
            log.warning("only %d of a wave of %d requests came", len(members), size)
        for _, release in sorted(members, key=lambda member: member[0]):
            if not release.cancelled():
                release.set_result(None)
