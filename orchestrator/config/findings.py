"""What a check has to say, by key. `diagnostics` turns that into files and lines."""

from dataclasses import dataclass
from typing import Literal

Severity = Literal["error", "warning", "note"]


@dataclass(frozen=True)
class Finding:
    key: str
    """Where to point. An environment always has its number: `environment.0.train`."""
    message: str
    """The reason, a semicolon, and the fix."""
    severity: Severity = "error"
    """A note is no fault: it says what was not checked, or what this version can't run."""
    related: tuple[str, ...] = ()
    """The other keys that it rests on. If one of those is faulty, the finding is dropped."""
    file: str | None = None
    """Set where the fault is in a data file, not in the config."""
    line: int | None = None
    blocks_launch: bool = False
    """For a warning or note: the config can be checked and planned, but not run."""
