"""Turns a client's calls, which may overlap, be given up on and be retried, into single turns."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable

from orchestrator.rollout.chat_model import ChatRequest, Reply

MANY_ABANDONED_CALLS = 16


class ClientCalls:
    def __init__(self) -> None:
        self._lock = asyncio.Lock()
        self._abandoned = 0
        self._replies: dict[int, Reply] = {}
        self._unanswered: Counter[int] = Counter()

    @property
    def keeps_giving_up(self) -> bool:
        """Such a client makes no turns, so no limit on those would ever stop it."""
        return self._abandoned >= MANY_ABANDONED_CALLS

    async def answer(self, request: ChatRequest, sample: Callable[[], Awaitable[Reply]]) -> Reply:
        """Calls `sample` for one request at a time. A retry gets the reply that was made for an
        earlier try, if there is one, since that is already a turn."""
        key = request.key
        try:
            async with self._lock:
                if request.is_retry and self._unanswered[key]:
                    self._unanswered[key] -= 1
                elif request.is_retry and key in self._replies:
                    return self._replies[key]
                reply = self._replies[key] = await sample()
                return reply
        except BaseException as error:
            self._unanswered[key] += 1
            self._abandoned += isinstance(error, asyncio.CancelledError)
            raise
