"""The constants and settings that the host and the fork server share."""

SCRATCH = "/tmp/work"
# With namespaces: where this package is, where a workspace's disk is divided, and who commands are.
GUEST_ROOT = "/opt/rlrun"
DISK = "/opt/rlrun/disk"
UID = 1000
PRELOAD_FAILED = "cannot be imported: "
PACKED_VARIABLES = "RLRUN_VARIABLES"
FORK, DEFINE, READY, RUN, KILL = b"fork", b"define", b"ready", b"run", b"kill"
# Waiting for a core does not count, until the wall-clock time is this many times the timeout.
MAX_STRETCH = 4


class Settings:
    control_fd: int
    preload: list[str]
    memory_bytes: int
    processes: int
    disk_bytes: int
    open_files: int
    environment: str
    """The folder of the virtual environment to use, or nothing for the server's own."""

    def __init__(self, **settings: object) -> None:
        vars(self).update(settings)
