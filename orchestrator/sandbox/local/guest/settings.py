"""What the host and the server agree on."""

SCRATCH = "/tmp/work"
PRELOAD_FAILED = "can't be imported: "
READY, RUN, KILL = b"ready", b"run", b"kill"
# Waiting for a core is not held against a command, up to this many times its time.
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
