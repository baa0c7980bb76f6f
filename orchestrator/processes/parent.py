import os
import signal
import threading
import time

POLL_S = 0.1


def end_with_parent(parent: int) -> None:
    """Once that process is gone, this one gets SIGTERM, and so saves its work and ends."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(POLL_S)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=watch, name="parent-watch", daemon=True).start()
