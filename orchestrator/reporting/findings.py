"""Detects what went wrong in training or evaluation, and suggests a setting to try."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from operator import itemgetter
from statistics import fmean, variance

from orchestrator.config.graders import ADD_A_MEASURE
from orchestrator.records import ROUNDING_ERROR, Group, Rollout
from orchestrator.reporting import advice
from orchestrator.reporting.evaluations import Evaluation, History
from orchestrator.reporting.history import StageHistory, stage_histories
from orchestrator.reporting.metrics import ABSOLUTE_REWARD, reward_key
from orchestrator.reporting.no_signal import (
    NEARLY_ALL,
    NoSignal,
    is_near_best,
    positive_weights,
    saved_weights,
)
from orchestrator.reporting.text import dropped_settings_note, finding_line, interval
from orchestrator.reporting.verdict import has_measure
from orchestrator.store.results import Line, ResultFiles
from orchestrator.store.run_folder import RunFolder
from orchestrator.wording import clipped, counted

log = logging.getLogger(__name__)

WINDOW = 5
"""The number of steps that a symptom must last before it is reported."""
NO_SIGNAL_RATE = 0.9
TRUNCATED_RATE = 0.5
FAILURE_RATE = 0.1
# A short task that is learned well loses nine tenths of its entropy, so a fall alone says little.
COLLAPSED_ENTROPY, COLLAPSED_SHARE = 0.05, 0.2
# Well above bfloat16's rounding, which can reach a few tenths on an unlikely token.
ALARMING_LOGPROB_GAP = 1.0
# Older weights differ by far more on single tokens, so stale steps are judged by the mean.
ALARMING_STALE_MEAN_GAP = 0.5
FEWEST_STEPS_PER_THIRD, STANDARD_ERRORS = 3, 3
FEWEST_SOLVED_STEPS = 3
UNREADABLE_RATE = 0.5
SOLVED = "Nothing left to learn"
WHEN_SOLVED = (
    "If that is the best reward there is, train for fewer steps, or use harder tasks. If not, "
    "add easier tasks or partial credit. Read some replies, to see that no grader was gamed."
)


@dataclass(frozen=True)
class Finding:
    """A problem with a run, with its evidence and what to try."""

    kind: str
    stage: str | None
    """This is None for an evaluation of weights that the run did not train."""
    title: str
    evidence: str
    advice: str


@dataclass(frozen=True)
class StepWindow:
    """The metrics of some consecutive steps of one stage."""

    steps: Sequence[Line]
    first_steps: Sequence[Line]
    """The stage's first steps."""
    results: ResultFiles
    seen_rewards: set[float] = field(default_factory=set)
    """Read when they are first needed. The windows of a stage share them, so that a stage whose
    tasks are solved does not read its rollouts again at every step."""

    def mean(self, key: str) -> float:
        return _mean(self.steps, key)

    def rollouts(self, step: Line) -> list[Rollout]:
        saved = self.results.training_rollouts(step["stage"], step["step"])
        return list(map(Rollout.from_saved, saved))

    def last_rollouts(self) -> list[Rollout]:
        """Those that got a reward, in the last step that has any."""
        graded = (line for line in reversed(self.steps) if line["reward_mean"] is not None)
        return Group(self.rollouts(next(graded, self.steps[-1]))).scored

    @property
    def full_reward(self) -> float:
        """The reward if every grader gave 1. Their weights are saved with the evaluations."""
        own = saved_weights(self.results)
        names, stage = self.steps[-1].get("environments") or own, self.steps[-1]["stage"]
        tables = [positive_weights(own, name, stage) for name in names]
        return fmean([sum(weights.values()) or 1.0 for weights in tables] or [1.0])

    @property
    def has_learned_all(self) -> bool:
        """Whether the reward has risen to nearly the best, while some groups may still have
        signal. A mean above the full reward shows that the best is not known."""
        full, key = self.full_reward, reward_key(self.steps[-1])
        start, now = _mean(self.first_steps, key), self.mean(key)
        if not start < NEARLY_ALL * full <= now <= full + ROUNDING_ERROR:
            return False
        for line in () if self.seen_rewards else (*self.first_steps, self.steps[-1]):
            self.seen_rewards.update(Group(self.rollouts(line)).rewards)
        return bool(self.seen_rewards) and is_near_best(now, [*self.seen_rewards], full)

    def finding(self, kind: str, title: str, evidence: str, advice: str) -> Finding:
        first, last = self.steps[0], self.steps[-1]
        span = (
            f"step {last['step']}" if first is last else f"steps {first['step']} to {last['step']}"
        )
        where = f"In {span} of {last['stage']}"
        return Finding(kind, last["stage"], title, f"{where}, {evidence}", advice)


def no_signal(window: StepWindow) -> Finding | None:
    rate, reward = window.mean("no_signal_rate"), window.mean(reward_key(window.steps[-1]))
    # A group whose rollouts failed has no signal either, but that is another finding.
    if not rate >= NO_SIGNAL_RATE or window.mean("error_rate") > 0.5:
        return None
    if ABSOLUTE_REWARD in window.steps[-1]:  # its mean says nothing of how hard the tasks are
        return solved(window) or window.finding(
            "no_signal",
            "No learning signal",
            f"{rate:.0%} of the groups gave no signal: all their rollouts got the same reward, "
            "relative scores included, which teaches nothing.",
            "If a group's replies are alike, raise rollout.temperature. If they differ, make the "
            "rubric or the function tell them apart.",
        )
    if found := solved(window):
        return found
    if window.has_learned_all:
        evidence = f"the mean reward had risen to {reward:.3f}, and {rate:.0%} of the groups "
        return window.finding("solved", SOLVED, f"{evidence}gave no signal.", WHEN_SOLVED)
    return window.finding(
        "no_signal",
        "No learning signal",
        f"{rate:.0%} of the groups gave no signal: all their rollouts got the same reward, which "
        f"teaches nothing. The mean reward was {reward:.3f}.",
        advice.for_no_signal(window.last_rollouts(), reward, window.full_reward),
    )


def solved(window: StepWindow) -> Finding | None:
    """Detects that the signal has run out because the stage has learned all that it rewards."""
    ends = [s for s in window.steps[-WINDOW:] if s.get("no_signal_steps", 0) >= FEWEST_SOLVED_STEPS]
    if not ends:
        return None
    results = window.results
    found = NoSignal(results.metrics(ends[-1]["stage"])[: ends[-1]["step"]], results)
    if found.is_settled:
        return StepWindow(found.steps, window.first_steps, results).finding(
            "no_signal",
            "Self-play has settled",
            "all the games of a group ended alike, which teaches nothing. The model may play "
            "well, or repeat one mistake, so the stage was not stopped.",
            "The evaluation shows which. If it plays badly, vary how the episodes start, or set "
            "algorithm.entropy_coef.",
        )
    if not found.is_solved:
        return None
    return StepWindow(found.steps, window.first_steps, results).finding(
        "solved",
        SOLVED,
        f"no group gave any signal. The mean reward had risen to {found.reward:.3f}, at or near "
        "the best that the stage has seen, so the stage was not stopped.",
        WHEN_SOLVED,
    )


def entropy_collapse(window: StepWindow) -> Finding | None:
    entropy, at_first = window.mean("entropy"), _mean(window.first_steps, "entropy")
    if not (entropy < COLLAPSED_ENTROPY and entropy < COLLAPSED_SHARE * at_first):
        return None
    if window.has_learned_all:  # a model that knows each answer has no need to explore
        return None
    return window.finding(
        "entropy_collapse",
        "Entropy collapse",
        f"entropy was {entropy:.3f} a token, down from {at_first:.3f} at the start: the model "
        "gives nearly the same reply each time, and has stopped exploring.",
        "Unless the task is solved, lower training.learning_rate, or raise algorithm.kl_coef.",
    )


def mostly_truncated(window: StepWindow) -> Finding | None:
    is_graded = not math.isnan(window.mean("reward_mean"))
    if not ((rate := window.mean("truncated_rate")) > TRUNCATED_RATE and is_graded):
        return None
    return window.finding(
        "mostly_truncated",
        "Mostly truncated",
        f"{rate:.0%} of the replies were cut off by a token limit, so the graders saw them "
        "unfinished.",
        advice.for_truncation(window.last_rollouts(), window.full_reward),
    )


def logprob_drift(window: StepWindow) -> Finding | None:
    fresh = [line for line in window.steps if not line.get("staleness_max")]
    stale = [line for line in window.steps if line.get("staleness_max")]
    rounding = 'Set model.dtype to "float32", to see whether rounding is the cause.'
    lag = "Lower rollout.max_staleness."
    for steps, key, what, limit, fix in (
        (fresh, "logprob_gap_max", "a token's logprob", ALARMING_LOGPROB_GAP, rounding),
        (stale, "logprob_gap_mean", "the average token's logprob", ALARMING_STALE_MEAN_GAP, lag),
    ):
        if apart := [line for line in steps if (line.get(key) or 0) > limit]:
            worst = max(apart, key=itemgetter(key))
            return window.finding(
                "logprob_drift",
                "Sampler and trainer drifting apart",
                f"they disagreed on {what} by more than {limit:g} in "
                f"{counted(len(apart), 'step')}, and by {worst[key]:.2f} in step {worst['step']}. "
                "The model is then trained on replies that it would not have given.",
                fix,
            )
    return None


def grader_errors(window: StepWindow) -> Finding | None:
    if not (failing := [line for line in window.steps if line.get("errors")]):
        return None
    worst = max(failing, key=lambda line: line["errors"])
    errors, rollouts = (sum(line[key] for line in window.steps) for key in ("errors", "rollouts"))
    return window.finding(
        "grader_errors",
        "Grader errors",
        f"{errors:,} of {rollouts:,} rollouts got no reward, and were left out of training. "
        + _commonest_cause(window.results, worst, "error"),
        "Fix that cause. For a timeout, raise the grader's timeout_s or rollout.timeout_s. "
        "The run stops if errors stay past rollout.max_error_rate.",
    )


def failed_replies(window: StepWindow) -> Finding | None:
    if not (rate := window.mean("failure_rate")) >= FAILURE_RATE:
        return None
    worst = max(window.steps, key=lambda line: line.get("failures", 0))
    return window.finding(
        "failed_replies",
        "Many replies failed",
        f"{rate:.0%} of the replies failed, and got the lowest score. "
        + _commonest_cause(window.results, worst, "failed"),
        advice.for_failures(window.rollouts(worst), ""),
    )


def _commonest_cause(results: ResultFiles, step: Line, status: str) -> str:
    grades = (each["grade"] for each in results.training_rollouts(step["stage"], step["step"]))
    causes = Counter(grade["detail"] for grade in grades if grade["status"] == status)
    cause = clipped(max(causes, key=causes.__getitem__, default="not recorded"), 300)
    return f"The commonest cause in step {step['step']}: {cause.rstrip('.')}."


def held_out_flat(stage: StageHistory, results: ResultFiles) -> Finding | None:
    """Detects a gain in training reward that the held-out interval rules out.

    A set that is too small to show the gain is not evidence against it.
    """
    changes = [change for change in stage.improvements if change["ci95"]]
    if not changes or any(change["ci95"][0] > 0 for change in changes):
        return None
    change = changes[0]
    steps = stage.metrics[: change["to_step"] - stage.first_step]
    means = (line.get(ABSOLUTE_REWARD, line.get(reward_key(line))) for line in steps)
    rewards = [reward for reward in means if reward is not None]
    if (third := len(rewards) // 3) < FEWEST_STEPS_PER_THIRD:
        return None
    early, late = rewards[:third], rewards[-third:]
    noise = STANDARD_ERRORS * math.sqrt((variance(early) + variance(late)) / third)
    if fmean(late) - fmean(early) <= max(noise, change["ci95"][1]):
        return None
    return StepWindow(steps, steps, results).finding(
        "held_out_flat",
        "Training reward rises, held-out reward doesn't",
        f"training reward rose from {fmean(early):.3f} to {fmean(late):.3f}, but {change['set']} "
        f"changed by {change['delta']:+.3f} (95% interval {interval(change['ci95'], '+.3f')}). "
        "The model may be memorising its tasks, gaming a grader, or improving only in ways that "
        "greedy decoding doesn't show.",
        "Read the best rollouts, then add training tasks or raise algorithm.kl_coef. To rule out "
        "decoding, set evaluation.temperature to rollout.temperature.",
    )


def no_measure(stage: StageHistory) -> Finding | None:
    """Detects a stage that trained on relative scores, and that no evaluation can judge."""
    if has_measure(stage.evaluations) or not any(ABSOLUTE_REWARD in s for s in stage.metrics):
        return None
    return Finding(
        "no_measure",
        stage.name,
        "No measure of gain",
        f"{stage.name} was trained on relative scores, which only compare the rollouts of one "
        "group. Their mean can stay flat while the model improves, or rise while it does not, and "
        "no evaluation has another reward.",
        f"{ADD_A_MEASURE}.",
    )


Rule = Callable[[StepWindow], Finding | None]
SUDDEN: tuple[Rule, ...] = (grader_errors, logprob_drift)
"""These are reported after a single step."""
LASTING: tuple[Rule, ...] = (no_signal, entropy_collapse, mostly_truncated, failed_replies)


def stage_findings(stage: StageHistory, results: ResultFiles) -> list[Finding]:
    """Finds the problems of the stage as a whole, or of its last steps.

    A bad start that training overcame is not reported.
    """
    if not stage.has_rollouts:
        return []
    first_steps = stage.metrics[:WINDOW]
    whole = StepWindow(stage.metrics, first_steps, results)
    end = replace(whole, steps=stage.metrics[-WINDOW:])
    found = [rule(whole) or rule(end) for rule in (*SUDDEN, *LASTING)]
    if not any(each and each.kind in ("no_signal", "solved") for each in found):
        found.append(solved(end))
    return list(filter(None, (*found, held_out_flat(stage, results), no_measure(stage))))


def evaluation_findings(histories: Iterable[History], results: ResultFiles) -> Iterator[Finding]:
    """Finds the problems of each set's last evaluation."""
    for last in (history[-1] for history in histories):
        if (rate := last["failure_rate"]) >= FAILURE_RATE:
            cause = (last["failure_cause"] or "not recorded").rstrip(".")
            evidence = (
                f"On {last['set']} at step {last['step']}, {rate:.0%} of the replies failed, and "
                f"got the lowest score. The commonest cause: {cause}."
            )
            saved = results.evaluation_rollouts(last["set"], last["step"])
            fix = advice.for_failures(map(Rollout.from_saved, saved), f" --eval {last['set']}")
            yield Finding("failed_replies", last["stage"], "Many replies failed", evidence, fix)
        if finding := mostly_unreadable(last):
            yield finding
        if dropped := last.get("dropped_settings"):
            yield Finding(
                "dropped_settings",
                last["stage"],
                "Not sampled as the config says",
                f"On {last['set']}, {dropped_settings_note(dropped)}.",
                "The score is that of the endpoint's default. To compare other models with it, "
                f"give them all {' and '.join(f'evaluation.{key} = 1' for key in dropped)}.",
            )


def mostly_unreadable(evaluation: Evaluation) -> Finding | None:
    """Detects a rewarded grader that could not read most replies, although they were finished."""
    if not isinstance(faults := evaluation["faults"], dict):
        return None  # an older run did not record it
    replies, name = sum(map(len, evaluation["rewards"].values())), evaluation["set"]
    for grader, by_task in faults["unreadable"].items():
        count = sum(len({*own} - {*faults["cut_off"].get(t, ())}) for t, own in by_task.items())
        if count > UNREADABLE_RATE * replies:
            return Finding(
                "mostly_unreadable",
                evaluation["stage"],
                "Mostly unreadable",
                f"On {name} at step {evaluation['step']}, the grader {grader} found no answer of "
                f"the form that it reads in {count / replies:.0%} of the replies, although those "
                "were not cut off. The score says little of whether they were right.",
                advice.for_unreadable(f" --eval {name}"),
            )
    return None


def _values(steps: Sequence[Line], key: str) -> list[float]:
    return [line[key] for line in steps if line.get(key) is not None]


def _mean(steps: Sequence[Line], key: str) -> float:
    """Returns NaN if nothing was measured, since NaN passes no threshold."""
    return fmean(_values(steps, key) or [math.nan])


REMINDER_STEPS = 25


class FindingMonitor:
    """Logs findings while a stage trains, and repeats one that lasts every few steps."""

    def __init__(self, folder: RunFolder, stage: str) -> None:
        self._folder, self._stage = folder, stage
        self._steps = folder.results.metrics(stage)
        self._logged_at: dict[str, int] = {}
        self._seen_rewards: set[float] = set()

    def after_step(self, metrics: Line) -> None:
        self._steps.append(metrics)
        steps, results = self._steps, self._folder.results
        recent = StepWindow(steps[-WINDOW:], steps[:WINDOW], results, self._seen_rewards)
        for rule in (*SUDDEN, *LASTING) if len(self._steps) >= WINDOW else SUDDEN:
            if self._is_due(rule.__name__):
                self._log(rule.__name__, rule(recent))

    def after_evaluation(self) -> None:
        if self._is_due(held_out_flat.__name__):
            stage = stage_histories(self._folder)[self._stage]
            self._log(held_out_flat.__name__, held_out_flat(stage, self._folder.results))

    def _is_due(self, rule: str) -> bool:
        return len(self._steps) - self._logged_at.get(rule, -REMINDER_STEPS) >= REMINDER_STEPS

    def _log(self, rule: str, finding: Finding | None) -> None:
        if finding:
            self._logged_at[rule] = len(self._steps)
            log.warning("%s", finding_line(asdict(finding)))
