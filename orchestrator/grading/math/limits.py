"""What one symbolic question may use, and the ways it can end."""

from enum import StrEnum

CPU_SECONDS = 0.7
MEMORY_BYTES = 512 * 2**20


class Outcome(StrEnum):
    YES = "yes"
    NO = "no"
    OUT_OF_TIME = "ran out of time"
    OUT_OF_MEMORY = "ran out of memory"
    CRASHED = "crashed"
