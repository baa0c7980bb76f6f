"""Closing that a cancellation can't cut short."""

import asyncio
import logging
from collections.abc import Awaitable

from orchestrator.errors import describe
from orchestrator.heartbeat import expected

log = logging.getLogger(__name__)

CLEANUP_DEADLINE_S = 30.0


async def clean_up(work: Awaitable[None], what: str) -> None:
    """Runs to its end or its deadline, however often the caller is cancelled meanwhile.
    A failure is logged, since it must not change a reward."""
    loop, task = asyncio.get_running_loop(), asyncio.ensure_future(work)
    deadline, cancellation = loop.time() + CLEANUP_DEADLINE_S, None
    while not task.done() and (left := deadline - loop.time()) > 0:
        try:
            with expected(left):
                await asyncio.wait([task], timeout=left)
        except asyncio.CancelledError as error:
            cancellation = error
    if task.cancel():
        log.warning("%s was not cleaned up within %g s", what, CLEANUP_DEADLINE_S)
    elif not task.cancelled() and (failure := task.exception()):
        log.warning("%s was not cleaned up: %s", what, describe(failure))
    if cancellation:
        raise cancellation
