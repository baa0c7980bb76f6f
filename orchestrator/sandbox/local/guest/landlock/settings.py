"""What the host tells a fork server that isolates with Landlock."""

from orchestrator.sandbox.local.guest.settings import Settings

# The first versions of Landlock's ABI that have each of these.
ABI_WITH_MOVES, ABI_WITH_TRUNCATE, ABI_WITH_SIGNALS = 2, 3, 6


class LandlockSettings(Settings):
    abi: int
    folder: str
    """It holds each sandbox's folder, which is named by its supervisor's pid."""
    readable: list[str]
    devices: list[str]
    secrets: list[str]
    uids: tuple[int, int] | None
    """The first and the number of the uids for sandboxes, or None if they keep rlrun's."""
    overrides_permissions: bool
    """Whether commands keep CAP_DAC_OVERRIDE, to pass a folder such as /root."""
    late_environment: str
    """A virtual environment that only commands enter, since its wheels are not trusted."""
    seccomp_number: int
    server_filter: bytes
    command_filter: bytes
    brokered: dict[int, str]
    """The names of the calls that `command_filter` sends to the supervisor, by number."""
