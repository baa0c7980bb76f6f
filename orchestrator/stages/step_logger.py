"""Records and logs each training step, and shows it to the monitors."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from orchestrator.config.figures import Curve
from orchestrator.config.rollout import RolloutConfig
from orchestrator.progress import Progress
from orchestrator.records import Group
from orchestrator.reporting.findings import FindingMonitor
from orchestrator.reporting.metrics import (
    NO_ROLLOUTS,
    commonest_failure,
    reward_key,
    training_metrics,
)
from orchestrator.reporting.text import metric_words, number
from orchestrator.stages.monitors import DivergenceMonitor, NoSignalMonitor
from orchestrator.store.results import Line
from orchestrator.store.run_folder import RunFolder
from orchestrator.wording import counted

if TYPE_CHECKING:
    from orchestrator.models.profiling import Stopwatch

log = logging.getLogger(__name__)

ROLLOUT_PHASES = ("sampling", "generating", "training", "publishing")
LOGGED_RATES = ("no_signal_rate", "truncated_rate", "failure_rate", "error_rate")


class StepLogger:
    """Writes a stage's lines of `metrics.jsonl`, and watches them for signs of trouble."""

    def __init__(
        self,
        stage: str,
        folder: RunFolder,
        progress: Progress,
        rollout: RolloutConfig,
        steps: int,
        curves: Iterable[Curve] = (),
        is_control: bool = False,
    ) -> None:
        self._shown = [curve for curve in curves if curve.in_progress]
        self._stage, self._results, self._progress = stage, folder.results, progress
        self._monitor = DivergenceMonitor(rollout, steps, folder.results.metrics(stage))
        self._no_signal = NoSignalMonitor(
            rollout.max_no_signal_steps, stage, folder.results, is_control
        )
        self._has_curriculum = rollout.curriculum
        self._findings = FindingMonitor(folder, stage)
        self._last_line: Line = {}
        self._last_groups: Sequence[Group] = ()
        self._has_shown_failure = False

    def record(
        self,
        step: int,
        metrics: Mapping[str, float | None],
        groups: Sequence[Group],
        validation: Mapping[str, object],
        stopwatch: "Stopwatch",
        has_signal: bool | None = None,
    ) -> Line:
        """Saves the step's line and its rollouts, logs the step, and returns the line."""
        line: Line = {"stage": self._stage, "step": step}
        if groups:
            line |= training_metrics(groups, step - 1, self._has_curriculum) | dict(metrics)
            line["no_signal_steps"] = self._no_signal.count(line, has_signal)
            line |= {key: value for key, value in validation.items() if value is not None}
        else:
            line |= {**NO_ROLLOUTS, **metrics, **validation}
        line |= _seconds(stopwatch, ROLLOUT_PHASES if groups else ())
        self._results.add_step(line, groups or None)
        self._last_line, self._last_groups = line, groups

        tokens = line.get("completion_tokens")
        speed = None if tokens is None else tokens / line["step_seconds"]
        own = [
            f"{metric_words(curve.key)} {curve.format(line[curve.key])}"
            for curve in self._shown
            if line.get(curve.key) is not None
        ]
        self._progress.finish_step(step, line[reward_key(line)], speed, own)
        log.info(
            "%s  %s", self._progress, _rollout_summary(line) if groups else _loss_summary(line)
        )
        if line.get("failures") and not self._has_shown_failure:
            self._has_shown_failure = True
            log.warning(
                "%s failed and scored lowest. The commonest cause: %s",
                counted(line["failures"], "rollout"),
                commonest_failure(groups),
            )
        return line

    def check_last_step(self) -> None:
        """Logs any new findings. Raises `RunError` if training cannot recover."""
        if self._last_groups:
            self._findings.after_step(self._last_line)
        self._monitor.check(self._last_line, self._last_groups)
        self.check_signal()

    def check_signal(self) -> None:
        """Raises `RunError` if the stage has had nothing to learn from for too long."""
        self._no_signal.check()

    def check_evaluations(self) -> None:
        """Logs a finding if the held-out reward does not follow the training reward."""
        self._findings.after_evaluation()


def _seconds(stopwatch: "Stopwatch", phases: Sequence[str]) -> dict[str, float]:
    """The validation loss is computed within a step, but does not count toward its time."""
    seconds = stopwatch.metrics(*phases, "validating")
    validating = seconds.pop("validating_seconds")
    for key in seconds.keys() & {"training_seconds", "step_seconds"}:
        seconds[key] -= validating
    return seconds


def _rollout_summary(line: Line) -> str:
    no_signal, truncated, failed, errors = (line[key] for key in LOGGED_RATES)
    seats = line["seats"] if len(line.get("seats", ())) > 1 else {}
    rewards = (f"{name} {number(own['reward_mean'])}  " for name, own in seats.items())
    return (
        "".join(rewards)
        + (
            f"grad norm {number(line['grad_norm'], '.2f')}  no signal {no_signal:.0%}  "
            f"truncated {truncated:.0%}  failed {failed:.0%}  errors {errors:.0%}"
        )
        + (f"  repeats {line['repeat_rate']:.0%}" if "repeat_rate" in line else "")
    )


def _loss_summary(line: Line) -> str:
    summary = f"loss {number(line['loss'])}  grad norm {number(line['grad_norm'], '.2f')}"
    if line["validation_loss"] is not None:
        summary += f"  validation loss {line['validation_loss']:.3f}"
    return summary
