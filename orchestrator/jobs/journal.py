"""Times, records and announces the steps of an RL stage, and stops one that can't recover."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from orchestrator.jobs.batches import Batch
from orchestrator.jobs.health import Health, is_wasted
from orchestrator.jobs.keeper import Keeper
from orchestrator.jobs.profiling import profiled_if_due
from orchestrator.jobs.workspace import Workspace
from orchestrator.processes.signals import uninterrupted
from orchestrator.reporting.lookout import Lookout
from orchestrator.reporting.metrics import commonest_failure, training_metrics
from orchestrator.reporting.wording import number
from orchestrator.store.checkpoints import Position
from orchestrator.training.learner import Metrics
from orchestrator.training.stopwatch import Stopwatch
from orchestrator.wording import counted

log = logging.getLogger(__name__)

PHASES = ("sampling", "generating", "training", "publishing")
RATES = ("no_signal_rate", "truncated_rate", "failure_rate", "error_rate")


class _Entry(NamedTuple):
    position: Position
    batch: Batch
    metrics: dict[str, Any]
    updates: int


class Journal:
    def __init__(
        self, workspace: Workspace, stage: str, keeper: Keeper, stopwatch: Stopwatch
    ) -> None:
        self._workspace, self._stage = workspace, stage
        self._keeper, self._stopwatch = keeper, stopwatch
        config, history = workspace.config, workspace.folder.results.metrics(stage)
        self._health = Health(config.rollout, config.training.steps, history)
        self.lookout = Lookout(workspace.folder, stage)
        self._entries: dict[int, _Entry] = {}
        self._has_shown_failure = False

    @contextmanager
    def step(self, step: int) -> Iterator[None]:
        """Once it is noted, a step counts, even if the samplers never get its weights."""
        with profiled_if_due(self._workspace, self._stage, step):
            self._stopwatch.reset()
            try:
                yield
            finally:
                if step in self._entries:
                    with uninterrupted():
                        self._record(self._entries[step])
        entry = self._entries.pop(step)
        self.lookout.after_step(entry.metrics)
        self._health.check(entry.metrics, entry.batch.sampled)

    async def note(self, position: Position, batch: Batch, update: Metrics) -> None:
        metrics = {
            "stage": self._stage,
            "step": position.step,
            **training_metrics(batch.sampled, weights_version=position.step - 1),
            "stale_dropped": batch.stale_dropped,
            **update,
        }
        updates = await self._keeper.updates()
        self._entries[position.step] = _Entry(position, batch, metrics, updates)

    def _record(self, entry: _Entry) -> None:
        metrics, progress = entry.metrics, self._workspace.progress
        metrics |= self._stopwatch.metrics(*PHASES)
        self._workspace.folder.results.add_step(metrics, entry.batch.sampled)
        self._keeper.reach(entry.position, is_wasted(metrics), entry.updates)
        tokens_per_second = metrics["completion_tokens"] / metrics["step_seconds"]
        progress.finish_step(metrics["step"], metrics["reward_mean"], tokens_per_second)
        log.info(
            "%s  grad norm %s  no signal %.0f%%  truncated %.0f%%  failed %.0f%%  errors %.0f%%",
            progress,
            number(metrics["grad_norm"], ".2f"),
            *(100 * metrics[key] for key in RATES),
        )
        if metrics["failures"] and not self._has_shown_failure:
            self._has_shown_failure = True
            log.warning(
                "%s failed and scored lowest. The commonest cause: %s",
                counted(metrics["failures"], "rollout"),
                commonest_failure(entry.batch.sampled),
            )
