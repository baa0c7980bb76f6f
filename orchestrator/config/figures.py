"""What a kind of stage reports besides its loss. The plan saves these, for the reports to read."""

from dataclasses import dataclass, replace
from typing import Any, Self

VALIDATION = "/validation"


@dataclass(frozen=True)
class Curve:
    """A metric of each training step that the reports draw. One that no step has is left out."""

    key: str
    title: str
    note: str = ""
    is_share: bool = False
    """Whether it lies between 0 and 1, and is shown as a percentage."""
    in_progress: bool = False
    """Whether the progress line shows it."""

    def format(self, value: float | None) -> str:
        return "-" if value is None else format(value, ".0%" if self.is_share else "z.3f")


@dataclass(frozen=True)
class Figure:
    """A number that a stage measures on each of its held-out rows, before and after training."""

    key: str
    title: str
    note: str = ""
    sign: int = 1
    """This is 1 if higher is better, -1 if lower is, and 0 if neither is."""
    is_goal: bool = False
    """Whether it decides the verdict, and ranks runs, where there is no evaluation set."""
    qualifier: str = ""
    """A few words that the headline adds, where a gain in the figure gives the verdict."""
    caveat: str = ""
    """What a gain in the figure does not show. It is said wherever there is one."""
    warning: str = ""
    """What it means if the figure clearly got worse. It is said beside the verdict."""
    tolerance: float | None = None
    """If set, getting worse by more than this share of its value counts against the verdict."""
    baselines: tuple[tuple[str, str], ...] = ()
    """Rules that need no training: the key of each one's score in a row, and its description."""
    depends_on_loss: bool = False
    """Whether two runs can be compared by it only if their stages' `loss_settings` are equal."""

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        return replace(cls(**saved), baselines=tuple(map(tuple, saved["baselines"])))


def validation_name(stage: str) -> str:
    """The name of a stage's held-out rows. No evaluation set has such a name."""
    return stage + VALIDATION
