import os
import signal
import threading
import time

POLL_S = 0.1


def end_with_parent(parent: int, number: int = signal.SIGTERM) -> None:
    """Once that process is gone, this one gets the signal. At SIGTERM it saves its work."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(POLL_S)
        os.kill(os.getpid(), number)

    threading.Thread(target=watch, name="parent-watch", daemon=True).start()
