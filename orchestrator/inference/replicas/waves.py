"""Numbers the requests of one turn of the event loop, so that a server can admit them as one."""

import asyncio
import secrets
from dataclasses import dataclass, field
from typing import Any


@dataclass
class _Wave:
    id: str = field(default_factory=lambda: secrets.token_hex(8))
    size: int = 0


class WaveTickets:
    def __init__(self, max_size: int) -> None:
        """No more than there are connections, or the first would wait for the last in vain."""
        self._max_size = max_size
        self._open: _Wave | None = None

    async def join(self) -> dict[str, Any]:
        if not self._open or self._open.size == self._max_size:
            self._open = _Wave()
        wave, position = self._open, self._open.size
        wave.size += 1
        try:
            await asyncio.sleep(0)  # for the rest of this turn's requests
        finally:
            if self._open is wave:
                self._open = None
        return {"id": wave.id, "size": wave.size, "position": position}
