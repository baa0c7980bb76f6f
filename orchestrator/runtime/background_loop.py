"""An event loop on a thread of its own, for connections that must stay responsive.

A forward pass or a training step may hold the run's loop for minutes. A server would meanwhile get
no answer to its pings, and time limits would run out on replies that have long arrived."""

import asyncio
import os
import threading
from collections.abc import Coroutine
from functools import cache
from typing import Any, TypeVar

Result = TypeVar("Result")


@cache
def background_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="connections", daemon=True).start()
    return loop


def in_background(work: Coroutine[Any, Any, Result]) -> asyncio.Future[Result]:
    """Starts `work` there, after all that was handed over before. Cancelling the future cancels the
    work, but does not wait for its end."""
    return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, background_loop()))


os.register_at_fork(after_in_child=background_loop.cache_clear)
