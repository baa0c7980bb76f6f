"""Where a run keeps what it has replaced, when that may still be of value to the user."""

from itertools import chain, count
from pathlib import Path


def superseded_path(run: Path, path: Path) -> Path:
    """A free place under `superseded/` for a path within the run folder. Its parent is made."""
    first = run / "superseded" / path.relative_to(run)
    first.parent.mkdir(parents=True, exist_ok=True)
    numbered = (first.with_name(f"{first.name}.{number}") for number in count(2))
    return next(place for place in chain([first], numbered) if not place.exists())
