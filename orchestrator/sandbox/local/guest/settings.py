"""The constants and settings that the host and the fork server share."""

SCRATCH = "/tmp/work"
PRELOAD_FAILED = "cannot be imported: "
READY, RUN, KILL = b"ready", b"run", b"kill"
# Waiting for a core does not count, until the wall-clock time is this many times the timeout.
MAX_STRETCH = 4


class Settings:
    control_fd: int
    clone_number: int
    preload: list[str]
    memory_bytes: int
    processes: int
    disk_bytes: int
    under_tmp: list[str]
    """Names of the interpreter's folders that a sandbox's own /tmp would cover."""

    def __init__(self, **settings: object) -> None:
        vars(self).update(settings)
