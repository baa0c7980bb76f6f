"""What a verdict may cost, and the ways reading and comparing can end."""

from enum import StrEnum

WINDOW_CHARACTERS = 8_000
MAX_ANSWER_CHARACTERS = 1_000
MAX_ANSWER_DEPTH = 20
MAX_ANSWERS = 12

# For each question to the worker. With the worker's start, this stays within two seconds.
CPU_SECONDS = 0.7
MEMORY_BYTES = 512 * 2**20


class NoAnswerError(Exception):
    """A text commits to no answer; the message says why."""


class MathResult(StrEnum):
    YES = "yes"
    NO = "no"
    OUT_OF_TIME = "ran out of time"
    OUT_OF_MEMORY = "ran out of memory"
    CRASHED = "crashed"
