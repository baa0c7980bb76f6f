"""Records and logs each training step, and stops a run that cannot recover."""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from orchestrator.config.figures import Curve
from orchestrator.config.rollout import RolloutConfig
from orchestrator.errors import RunError
from orchestrator.progress import Progress
from orchestrator.records import Group
from orchestrator.reporting.findings import FindingMonitor
from orchestrator.reporting.metrics import (
    NO_ROLLOUTS,
    commonest_error,
    commonest_failure,
    reward_key,
    training_metrics,
)
from orchestrator.reporting.no_signal import NoSignal
from orchestrator.reporting.text import metric_words, number
from orchestrator.store.results import Line, ResultFiles
from orchestrator.store.run_folder import RunFolder
from orchestrator.wording import counted

if TYPE_CHECKING:
    from orchestrator.models.profiling import Stopwatch

log = logging.getLogger(__name__)

ROLLOUT_PHASES = ("sampling", "generating", "training", "publishing")
LOGGED_RATES = ("no_signal_rate", "truncated_rate", "failure_rate", "error_rate")
PATIENCE_STEPS = 3
MAX_MEAN_LOGPROB_GAP = 0.2
"""Per token, between the sampler and the trainer, at temperature 1. Rounding to bfloat16 alone
gives a few hundredths."""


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


class NoSignalMonitor:
    """Stops a stage that has had no signal for `limit` steps in a row, unless it has learned to
    solve its tasks, or its self-play has settled. The count is in each line of the metrics, and so
    survives a resume.

    A control is stopped only if it never had signal, as the real run then is. If it has drifted to
    where it has none, that is its result, and it must reach its evaluation."""

    def __init__(self, limit: int, stage: str, results: ResultFiles, is_control: bool) -> None:
        self._is_control = is_control
        self._limit, self._stage, self._results = limit, stage, results
        lines = results.metrics(stage)
        self._steps: int = lines[-1].get("no_signal_steps", 0) if lines else 0
        self._due_at = limit

    def count(self, line: Line, has_signal: bool | None) -> int:
        """A step that an outage has wasted shows nothing, and leaves the count as it was."""
        if has_signal is None:
            has_signal = line["no_signal_rate"] < 1 or line["grad_norm"] != 0
        if line["error_rate"] == 1:
            return self._steps
        if has_signal:
            self._steps, self._due_at = 0, self._limit
        else:
            self._steps += 1
        return self._steps

    def check(self) -> None:
        if not self._limit or self._steps < self._due_at:
            return
        found = NoSignal(self._results.metrics(self._stage), self._results)
        has_drifted = self._is_control and found.steps[0]["step"] > 1
        if has_drifted or found.is_solved or found.is_settled:
            self._due_at = self._steps + self._limit
            return
        summary = (
            f"`{self._stage}` has had no learning signal for {counted(self._steps, 'step')} in a "
            "row, so it was stopped."
        )
        advice = (
            "Read the replies with `rlrun show`. To go on as it is, resume with --set "
            "rollout.max_no_signal_steps=N, where 0 never stops."
        )
        raise RunError("\n".join([summary, *found.causes(), advice]))


class DivergenceMonitor:
    """Stops a stage once a fatal symptom has lasted for several steps in a row."""

    def __init__(self, rollout: RolloutConfig, steps: int, history: Iterable[Line]) -> None:
        """`history` has the lines from before a resume, which count toward the streaks."""
        self._max_error_rate = rollout.max_error_rate
        # A low temperature magnifies rounding errors in the logits.
        self._max_gap = MAX_MEAN_LOGPROB_GAP / min(rollout.temperature, 1)
        self._patience = min(PATIENCE_STEPS, steps)
        self._streaks: Counter[str] = Counter()
        self._has_scored = False
        for line in history:
            self._update_streaks(line)

    def check(self, line: Line, groups: Sequence[Group]) -> None:
        step, symptoms = line["step"], self._update_streaks(line)
        if "errors" in symptoms:
            raise RunError(
                f"errors persist: {line['error_rate']:.0%} of step {step}'s rollouts got no "
                f"reward, and {self._patience} steps in a row were past rollout.max_error_rate. "
                f"The commonest cause: {commonest_error(groups)}"
            )
        if "failures" in symptoms:
            raise RunError(
                f"every reply of the first {counted(step, 'step')} has failed, so there is nothing "
                f"to learn from. The commonest cause: {commonest_failure(groups)}"
            )
        if "not finite" in symptoms:
            raise RunError(f"the gradient was not finite for {self._patience} steps in a row")
        if "logprob gap" in symptoms:
            raise RunError(
                "the sampler does not compute the trainer's model: on on-policy rollouts, their "
                f"logprobs differed by over {self._max_gap:g} per token for {self._patience} steps "
                f"in a row ({_on_policy_gap(line):.2f} in step {step}). The sampler may have "
                "loaded only part of a weight update, or be quantized. Try topology.engine = "
                '"builtin", or model.dtype = "float32" to rule out rounding'
            )

    def _update_streaks(self, line: Line) -> set[str]:
        """Returns the symptoms whose streak has just reached a multiple of the patience. A run
        that was stopped and then resumed thus gets that many steps again."""
        error_rate = line["error_rate"] or 0
        failures = line.get("failures", 0)
        self._has_scored |= failures + line.get("errors", 0) < line.get("rollouts", 0)
        present = {
            "failures": failures and not self._has_scored,
            "errors": error_rate > self._max_error_rate or error_rate == 1,
            "not finite": line["grad_norm"] is None,
            "logprob gap": _on_policy_gap(line) > self._max_gap,
        }
        self._streaks = Counter(
            {name: self._streaks[name] + 1 for name in present if present[name]}
        )
        return {name for name, steps in self._streaks.items() if steps % self._patience == 0}


def _on_policy_gap(line: Line) -> float:
    """Stale rollouts differ from the trainer by their age alone, so their gap proves nothing."""
    return line.get("fresh_logprob_gap" if line["staleness_max"] else "logprob_gap_mean") or 0
