"""Records and logs each training step, and stops a run that cannot recover."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from orchestrator.config.rollout import RolloutConfig
from orchestrator.errors import RunError
from orchestrator.models.profiling import Stopwatch
from orchestrator.records import Group
from orchestrator.reporting.findings import FindingMonitor
from orchestrator.reporting.metrics import commonest_error, commonest_failure, training_metrics
from orchestrator.reporting.text import number
from orchestrator.rollout.collector import RolloutBatch
from orchestrator.runtime.signals import uninterrupted
from orchestrator.stages.resources import Resources
from orchestrator.store.run_folder import TrainProgress
from orchestrator.training.checkpointer import Checkpointer
from orchestrator.training.datum import Metrics
from orchestrator.wording import counted

PATIENCE_STEPS = 3
MAX_MEAN_LOGPROB_GAP = 0.2
"""At temperature 1. Rounding to bfloat16 gives a few hundredths."""

StepMetrics = dict[str, Any]


def is_wasted_step(metrics: StepMetrics) -> bool:
    return metrics["error_rate"] == 1 or metrics["grad_norm"] is None


def _fresh_gap(metrics: StepMetrics) -> float:
    """Stale rollouts differ from the trainer by their age alone, so they prove nothing."""
    return metrics.get("fresh_logprob_gap" if metrics["staleness_max"] else "logprob_gap_mean") or 0


class DivergenceMonitor:
    def __init__(self, rollout: RolloutConfig, steps: int, history: Iterable[StepMetrics]) -> None:
        self._max_error_rate = rollout.max_error_rate
        self._max_gap = MAX_MEAN_LOGPROB_GAP / min(rollout.temperature, 1)  # it magnifies rounding
        self._patience = min(PATIENCE_STEPS, steps)
        self._streaks: Counter[str] = Counter()
        self._has_scored = False
        for metrics in history:
            self._persisting(metrics)

    def check(self, metrics: StepMetrics, groups: Sequence[Group] = ()) -> None:
        step, error_rate, symptoms = (
            metrics["step"],
            metrics["error_rate"],
            self._persisting(metrics),
        )
        if "errors" in symptoms:
            raise RunError(
                f"errors persist: {error_rate:.0%} of step {step}'s rollouts got no reward, and "
                f"{self._patience} steps in a row were past rollout.max_error_rate. "
                f"The commonest cause: {commonest_error(groups)}"
            )
        if "failures" in symptoms:
            raise RunError(
                f"every reply of the first {counted(step, 'step')} has failed, so there is nothing "
                f"to learn from. The commonest cause: {commonest_failure(groups)}"
            )
        if "not finite" in symptoms:
            raise RunError(f"the gradient was not finite for {self._patience} steps in a row")
        if "apart" in symptoms:
            raise RunError(
                "the sampler does not compute the trainer's model: their logprobs of fresh "
                f"rollouts were over {self._max_gap:g} a token apart for {self._patience} steps "
                f"in a row ({_fresh_gap(metrics):.2f} in step {step}). The sampler may "
                "have taken only part of an update, or be quantized. Try topology.engine = "
                '"builtin", or model.dtype = "float32" to rule out rounding'
            )

    def _persisting(self, metrics: StepMetrics) -> set[str]:
        """The symptoms that have now lasted another `patience` steps."""
        error_rate = metrics["error_rate"] or 0
        failures = metrics.get("failures", 0)
        self._has_scored |= failures + metrics.get("errors", 0) < metrics.get("rollouts", 0)
        present = {
            "failures": failures and not self._has_scored,
            "errors": error_rate > self._max_error_rate or error_rate == 1,
            "not finite": metrics["grad_norm"] is None,
            "apart": _fresh_gap(metrics) > self._max_gap,
        }
        self._streaks = Counter(
            {name: self._streaks[name] + 1 for name in present if present[name]}
        )
        return {name for name, steps in self._streaks.items() if steps % self._patience == 0}


log = logging.getLogger(__name__)

PHASES = ("sampling", "generating", "training", "publishing")
RATES = ("no_signal_rate", "truncated_rate", "failure_rate", "error_rate")


class _Entry(NamedTuple):
    position: TrainProgress
    batch: RolloutBatch
    metrics: dict[str, Any]
    updates: int


class StepLogger:
    def __init__(
        self, resources: Resources, stage: str, keeper: Checkpointer, stopwatch: Stopwatch
    ) -> None:
        self._resources, self._stage = resources, stage
        self._keeper, self._stopwatch = keeper, stopwatch
        config, history = resources.config, resources.folder.results.metrics(stage)
        self._health = DivergenceMonitor(config.rollout, config.training.steps, history)
        self.lookout = FindingMonitor(resources.folder, stage)
        self._entries: dict[int, _Entry] = {}
        self._has_shown_failure = False

    @contextmanager
    def step(self, step: int) -> Iterator[None]:
        """Once it is noted, a step counts, even if the samplers never get its weights."""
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

    async def note(self, position: TrainProgress, batch: RolloutBatch, update: Metrics) -> None:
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
        metrics, progress = entry.metrics, self._resources.progress
        metrics |= self._stopwatch.metrics(*PHASES)
        self._resources.folder.results.add_step(metrics, entry.batch.sampled)
        self._keeper.reach(entry.position, is_wasted_step(metrics), entry.updates)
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
