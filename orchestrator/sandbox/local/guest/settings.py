"""The constants and settings that the host and the fork server share."""

SCRATCH = "/tmp/work"
PRELOAD_FAILED = "cannot be imported: "
READY, RUN, KILL = b"ready", b"run", b"kill"
# Waiting for a core does not count, until the wall-clock time is this many times the timeout.
MAX_STRETCH = 4
MAX_OPEN_FILES = 256


class Settings:
    control_fd: int
    preload: list[str]
    memory_bytes: int
    processes: int
    disk_bytes: int

    def __init__(self, **settings: object) -> None:
        vars(self).update(settings)
