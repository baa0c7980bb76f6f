"""A run's progress. Jobs update it, and the terminal display reads it."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import timedelta

from orchestrator.heartbeat import beat

log = logging.getLogger(__name__)

LOG_INTERVAL_S = 60.0
"""During a long wait for rollouts, the progress is logged this often."""


@dataclass
class Progress:
    stage: str = "starting"
    activity: str = ""
    steps: int = 0
    step: int = 0
    reward: float | None = None
    metrics: Sequence[str] = ()
    """The stage's own, each as its name and its value."""
    tokens_per_second: float | None = None
    seconds_left: float | None = None
    rollouts: int = 0
    rollouts_done: int = 0
    rollouts_in_all: int = 0
    _first_step: int = 0
    _started: float = field(default_factory=time.monotonic)
    _last_update: float = field(default_factory=time.monotonic)

    def begin_stage(self, stage: str, steps: int = 0, steps_done: int = 0) -> None:
        self.stage, self.steps = stage, steps
        self.step = self._first_step = steps_done
        self.reward = self.tokens_per_second = self.seconds_left = None
        self.metrics = ()
        self._started = time.monotonic()
        self.begin_activity("")

    def begin_activity(self, activity: str, rollouts: int = 0, done: int = 0) -> None:
        beat()
        self.activity, self.rollouts, self.rollouts_done = activity, rollouts, done
        self._last_update = time.monotonic()

    def finish_rollout(self) -> None:
        beat()
        self.rollouts_done += 1
        self.rollouts_in_all += 1
        if time.monotonic() - self._last_update > LOG_INTERVAL_S:
            self._last_update = time.monotonic()
            log.info("%s", self)

    def finish_step(
        self,
        step: int,
        reward: float | None,
        tokens_per_second: float | None,
        metrics: Sequence[str] = (),
    ) -> None:
        self.metrics = metrics
        self.step, self.reward, self.tokens_per_second = step, reward, tokens_per_second
        pace = (time.monotonic() - self._started) / (step - self._first_step)
        self.seconds_left = pace * (self.steps - step)
        self.begin_activity("")

    def __str__(self) -> str:
        parts = [self.stage]
        if self.steps:
            parts.append(f"step {self.step}/{self.steps}")
        if self.reward is not None:
            parts.append(f"reward {self.reward:.3f}")
        parts += self.metrics
        if self.tokens_per_second is not None:
            parts.append(f"{self.tokens_per_second:,.0f} tokens/s")
        if self.seconds_left is not None:
            parts.append(f"{timedelta(seconds=round(self.seconds_left))} left")
        if self.activity:
            count = f" {self.rollouts_done}/{self.rollouts}" if self.rollouts else ""
            parts.append(self.activity + count)
        return "  ".join(parts)
