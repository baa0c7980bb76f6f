"""Stops a training stage that has nothing to learn from, or that cannot recover."""

from collections import Counter
from collections.abc import Iterable, Sequence

from orchestrator.config.rollout import RolloutConfig
from orchestrator.errors import RunError
from orchestrator.records import Group
from orchestrator.reporting.metrics import commonest_error, commonest_failure
from orchestrator.reporting.no_signal import NoSignal
from orchestrator.store.results import Line, ResultFiles
from orchestrator.wording import counted

PATIENCE_STEPS = 3
MAX_MEAN_LOGPROB_GAP = 0.2
"""Per token, between the sampler and the trainer, at temperature 1. Rounding to bfloat16 alone
gives a few hundredths."""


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
