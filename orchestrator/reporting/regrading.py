"""What grading again has changed."""

import heapq
import math
from collections import Counter
from dataclasses import dataclass, field

from orchestrator.records import Grade, rewards_differ

LARGEST_KEPT = 10


@dataclass(frozen=True)
class Regraded:
    set: str | None
    stage: str | None
    step: int
    group: int
    sample: int
    environment: str
    task_id: str
    old: Grade
    new: Grade | None
    skipped: str | None = None
    """Why there is no new grade."""

    @property
    def change(self) -> float:
        """Infinite where a reward came or went."""
        if self.new is None:
            return 0.0
        old, new = self.old.reward, self.new.reward
        if old is None or new is None:
            return 0.0 if old is new else math.inf
        return new - old if rewards_differ([old, new]) else 0.0


@dataclass
class Tally:
    """Its size doesn't grow with the rollouts."""

    graded: int = 0
    skipped: Counter[str] = field(default_factory=Counter)
    changes: Counter[str] = field(default_factory=Counter)
    paired: int = 0
    """The rollouts with a reward both times, which the totals are over."""
    old_total: float = 0.0
    new_total: float = 0.0
    errors: int = 0
    first_error: str = ""
    failures: int = 0
    first_failure: str = ""
    largest: list[Regraded] = field(default_factory=list)

    def add(self, result: Regraded) -> None:
        if result.new is None:
            self.skipped[str(result.skipped)] += 1
            return
        self.graded += 1
        old, new = result.old.reward, result.new.reward
        if new is None:
            self.errors += 1
            self.first_error = self.first_error or result.new.detail
        if result.new.status == "failed":
            self.failures += 1
            self.first_failure = self.first_failure or result.new.detail
        if old is None or new is None:
            if result.change:
                self.changes["lost their reward" if new is None else "gained a reward"] += 1
            return
        self.paired += 1
        self.old_total += old
        self.new_total += new
        if result.change:
            self.changes["up" if result.change > 0 else "down"] += 1
            candidates = [*self.largest, result]
            self.largest = heapq.nlargest(LARGEST_KEPT, candidates, key=lambda r: abs(r.change))
