"""Threads that are not waited for without end."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress


class AbandonedAtExit(ThreadPoolExecutor):
    """`asyncio.run` would wait for every `to_thread` call, even one that has timed out."""

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        super().shutdown(wait=False, cancel_futures=True)


def attempt(action: Callable[[], object], seconds: float) -> None:
    """Goes on when it is done, has failed or is late: a pipe may be full, or a disk hung."""

    def run() -> None:
        with suppress(Exception):
            action()

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join(seconds)
