"""Evaluations as one score for each task, on a footing that lets them be compared.

Evaluations that are read together are scored on the same tasks, and their failed replies get the
same worst score. A rollout that got no reward is left out of the score, and sets its bounds.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

Evaluation = dict[str, Any]
"""A line of `evaluations.jsonl`."""
History = Sequence[Evaluation]
"""The evaluations of one set in one run, in order."""
Samples = dict[str, list[float | None]]
"""By task, the score of each rollout that got a reward. None stands for a reply that failed."""


@dataclass(frozen=True)
class Reading:
    value: float
    """The mean over the tasks that were scored, or NaN if none was."""
    by_task: dict[str, float]
    """Empty for a metric that is not kept for each task."""
    is_change: bool = False
    bounds: dict[str, tuple[float, float]] = field(default_factory=dict)
    """The least and the most that each task could have scored. Empty if nothing is unscored."""
    tasks: int = 0
    """How many it is about, scored or not."""
    unscored: int = 0
    """Their rollouts that got no reward."""
    overlap: int = 0
    """The tasks that were also trained on. They are left out, unless there are no others."""
    is_held_out: bool = True
    with_overlap: "Reading | None" = None
    """The same on all tasks, if some were left out for having been trained on."""

    def at_bound(self, sign: int) -> "Reading":
        """As if every unscored rollout had got the highest score (1) or the lowest (-1)."""
        if not self.bounds:
            return self
        by_task = {task: ends[sign > 0] for task, ends in self.bounds.items()}
        return replace(self, value=_mean(by_task), by_task=by_task, bounds={})

    def scored_only(self) -> "Reading":
        return replace(self, bounds={}, unscored=0)

    def minus(self, earlier: "Reading") -> "Reading":
        def gains(late: Reading, early: Reading) -> dict[str, float]:
            return {t: v - early.by_task[t] for t, v in late.by_task.items() if t in early.by_task}

        by_task, unscored = gains(self, earlier), self.unscored + earlier.unscored
        least, most = (gains(self.at_bound(sign), earlier.at_bound(-sign)) for sign in (-1, 1))
        bounds = {task: (least[task], most[task]) for task in least if unscored}
        changes = replace(self, value=_mean(by_task), by_task=by_task, is_change=True)
        late, early = self.with_overlap, earlier.with_overlap
        whole = late.minus(early) if late and early else None
        return replace(changes, bounds=bounds, unscored=unscored, with_overlap=whole)


def last_readings(
    histories: Sequence[History], metric: str = "mean_reward", grader: str | None = None
) -> list[Reading]:
    """For each history, the metric at its last evaluation."""
    lasts = [history[-1] for history in histories]
    if metric in ("mean_tokens", "truncated_rate"):
        return [
            Reading(each[metric], {}, tasks=len(each["rewards"]), unscored=each["errors"])
            for each in lasts
        ]
    if metric == "improvement":
        both = read_together([*(history[0] for history in histories), *lasts], grader)
        return [late.minus(early) for early, late in zip(both, both[len(lasts) :], strict=False)]
    return read_together(lasts, grader, is_pass_rate=metric == "pass_at_k")


def read_together(
    evaluations: Sequence[Evaluation], grader: str | None = None, is_pass_rate: bool = False
) -> list[Reading]:
    """The reward, a grader's score, or whether any sample passed, on the tasks that all the
    evaluations have and that none of their models was trained on."""
    shared = [t for t in evaluations[0]["rewards"] if all(t in e["rewards"] for e in evaluations)]
    trained = {task for each in evaluations for task in each.get("overlap", ())}
    held_out = [task for task in shared if task not in trained]
    overlap, tasks = len(shared) - len(held_out), held_out or shared
    if grader and any(_lacks_scores(each, grader) for each in evaluations):
        means = (each["components"].get(grader, math.nan) for each in evaluations)
        found = [Reading(mean, {}, tasks=len(tasks)) for mean in means]
    elif is_pass_rate:
        found = [_reading(each, _passes(each), tasks, (0, 1), 0, max) for each in evaluations]
    else:
        span, worst = _span(evaluations, grader), failure_score(evaluations, grader)
        found = [_reading(e, _samples(e, grader), tasks, span, worst, fmean) for e in evaluations]
    if held_out and overlap:
        wholes = read_together([e | {"overlap": ()} for e in evaluations], grader, is_pass_rate)
        found = [replace(own, with_overlap=whole) for own, whole in zip(found, wholes, strict=True)]
    return [replace(each, overlap=overlap, is_held_out=bool(held_out)) for each in found]


def grader_names(evaluations: Sequence[Evaluation]) -> list[str]:
    """The graders, and the parts of a reward that an environment names itself."""
    tables = (each.get(key, {}) for each in evaluations for key in ("weights", "components"))
    return list(dict.fromkeys(name for table in tables for name in table))


def grader_sign(evaluations: Sequence[Evaluation], grader: str | None) -> int:
    """1 if a higher score is better. That holds also for a grader of weight 0, which is there to
    watch something that training should not harm."""
    return -1 if any(each.get("weights", {}).get(grader, 1) < 0 for each in evaluations) else 1


def failure_score(evaluations: Sequence[Evaluation], grader: str | None) -> float:
    """What a failed reply counts as: the worst of 0 and every score in these evaluations. With only
    its own evaluation's, a model that always fails would beat one whose rewards are negative."""
    worst = min if grader_sign(evaluations, grader) > 0 else max
    return worst(_seen(evaluations, grader))


def grade_score(grade: Mapping[str, Any], grader: str | None) -> float | None:
    """The reward or a grader's score. None if the reply failed on it, or before it was graded."""
    if grade["status"] == "failed":
        blamed = grade.get("failed_components")
        if not grader or not blamed or grader in blamed:
            return None
    return float(grade["components"].get(grader, 0.0) if grader else grade["reward"])


def pass_counts(evaluation: Evaluation) -> list[tuple[int, int]]:
    """For each task, how many of its samples were scored and how many passed."""
    return [(len(own), own.count(1.0)) for own in _passes(evaluation).values()]


def reaches(value: float, threshold: float) -> bool:
    """Allows for rounding: weights of 0.7, 0.2 and 0.1 add up to a hair under 1."""
    return value >= threshold or math.isclose(value, threshold)


def _reading(
    evaluation: Evaluation,
    samples: Samples,
    tasks: list[str],
    span: tuple[float, float],
    worst: float,
    combine: Callable[[list[float]], float],
) -> Reading:
    scores = {task: [worst if each is None else each for each in samples[task]] for task in tasks}
    by_task = {task: combine(own) for task, own in scores.items() if own}
    missing = {task: evaluation["samples"] - len(own) for task, own in scores.items()}
    unscored = sum(missing.values())

    def bound(task: str, end: float) -> float:
        return combine(scores[task] + [end] * missing[task])

    bounds = {task: (bound(task, span[0]), bound(task, span[1])) for task in tasks if unscored}
    return Reading(_mean(by_task), by_task, bounds=bounds, tasks=len(tasks), unscored=unscored)


def _samples(evaluation: Evaluation, grader: str | None) -> Samples:
    if grader and grader in evaluation["components"]:
        return dict(evaluation["grader_scores"][grader])
    failed: Mapping[str, list[int]] = evaluation.get("failed", {})
    # A part of the reward that no reply earned was worth 0 to each.
    return {
        task: [
            None if number in failed.get(task, ()) else 0.0 if grader else reward
            for number, reward in enumerate(rewards)
        ]
        for task, rewards in evaluation["rewards"].items()
    }


def _lacks_scores(evaluation: Evaluation, grader: str) -> bool:
    """Only the mean is left where an older folder's rollouts have been deleted."""
    return grader in evaluation["components"] and grader not in evaluation["grader_scores"]


def _passes(evaluation: Evaluation) -> Samples:
    bar = evaluation["pass_reward"]
    return {
        task: [float(reward is not None and reaches(reward, bar)) for reward in rewards]
        for task, rewards in _samples(evaluation, None).items()
    }


def _span(evaluations: Sequence[Evaluation], grader: str | None) -> tuple[float, float]:
    """The range that an unscored rollout is taken to lie in: from 0 to 1 at least, and as far as
    any score that was seen, or as the weights allow for graders that score from 0 to 1."""
    ends = [1.0, *_seen(evaluations, grader)]
    for each in () if grader else evaluations:
        weights = each.get("weights", {}).values()
        ends += [sum(w for w in weights if w < 0), sum(w for w in weights if w > 0)]
    return min(ends), max(ends)


def _seen(evaluations: Sequence[Evaluation], grader: str | None) -> list[float]:
    """0 and every score."""
    if grader:
        tables = [each["grader_scores"].get(grader, {}) for each in evaluations]
    else:
        tables = [each["rewards"] for each in evaluations]
    return [0.0, *(v for table in tables for own in table.values() for v in own if v is not None)]


def _mean(by_task: dict[str, float]) -> float:
    return fmean(by_task.values()) if by_task else math.nan
