"""Turns evaluations into one score for each task, and those into means and differences.

Evaluations that are compared are scored on the same tasks, and their failed replies all get the
same lowest score. A rollout that got no reward is left out of the mean. The interval then stretches
from the case that all such rollouts had the lowest score to the case that they all had the highest.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from itertools import islice
from statistics import NormalDist, fmean, variance
from typing import Any

from orchestrator.config.run import Config, GradingConfig, weights_in_results
from orchestrator.records import Group, Rollout, grader_of
from orchestrator.reporting.confidence_intervals import (
    CONFIDENCE,
    Clusters,
    Interval,
    mean_interval,
    paired_interval,
    pass_at,
    student_quantile,
)
from orchestrator.reporting.metrics import commonest_failure, rollout_metrics
from orchestrator.store.results import Line, ResultFiles
from orchestrator.store.run_folder import RunFolder
from orchestrator.wording import clipped

Evaluation = dict[str, Any]
"""A line of `evaluations.jsonl`."""
History = Sequence[Evaluation]
"""The evaluations of one set in one run, in order."""
Samples = dict[str, list[float | None]]
"""The score of each rollout that got a reward, by task. None marks a reply that failed."""


@dataclass(frozen=True)
class TaskScores:
    """One metric of one evaluation, with its value on each task."""

    value: float
    """The mean over the tasks that were scored, or NaN if none was."""
    by_task: dict[str, float]
    """This is empty for a metric that is not recorded for each task."""
    is_change: bool = False
    bounds: dict[str, tuple[float, float]] = field(default_factory=dict)
    """The lowest and highest score that each task could have, if any rollout is unscored."""
    tasks: int = 0
    """The number of tasks, whether or not they were scored."""
    unscored: int = 0
    """The number of rollouts that got no reward."""
    overlap: int = 0
    """How many tasks were also trained on. They are left out unless there are no others."""
    is_held_out: bool = True
    with_overlap: "TaskScores | None" = None
    """The scores on all tasks, if some were left out because they were trained on."""
    clusters: Mapping[str, str] = field(default_factory=dict)
    """For each task that shares its images with another, the hash of those."""
    about_trained_images: int = 0
    """How many of the tasks have only images that were trained on, with other text."""

    def at_bound(self, sign: int) -> "TaskScores":
        """Gives every unscored rollout the highest score (1) or the lowest score (-1)."""
        if not self.bounds:
            return self
        by_task = {task: ends[sign > 0] for task, ends in self.bounds.items()}
        return replace(self, value=_mean(by_task), by_task=by_task, bounds={})

    def on(self, tasks: Sequence[str]) -> "TaskScores":
        """Keeps only these tasks, which must all have been scored."""
        by_task = {task: self.by_task[task] for task in tasks}
        return replace(self, value=_mean(by_task), by_task=by_task, tasks=len(by_task))

    def within(self, tasks: Sequence[str]) -> "TaskScores":
        """Keeps those of these tasks that it has. `unscored` then counts tasks, not rollouts."""
        own = [task for task in tasks if task in self.by_task or task in self.bounds]
        by_task = {task: self.by_task[task] for task in own if task in self.by_task}
        bounds = {task: self.bounds[task] for task in own if task in self.bounds}
        unscored = sum(low != high for low, high in bounds.values())
        part = replace(
            self, value=_mean(by_task), by_task=by_task, tasks=len(own), with_overlap=None
        )
        return replace(part, bounds=bounds if unscored else {}, unscored=unscored)

    def clusters_of(self, tasks: Iterable[str]) -> Clusters:
        return [self.clusters.get(task, task) for task in tasks] if self.clusters else ()

    def scored_only(self) -> "TaskScores":
        return replace(self, bounds={}, unscored=0)

    def minus(self, earlier: "TaskScores") -> "TaskScores":
        def gains(late: TaskScores, early: TaskScores) -> dict[str, float]:
            return {t: v - early.by_task[t] for t, v in late.by_task.items() if t in early.by_task}

        by_task, unscored = gains(self, earlier), self.unscored + earlier.unscored
        least, most = (gains(self.at_bound(sign), earlier.at_bound(-sign)) for sign in (-1, 1))
        bounds = {task: (least[task], most[task]) for task in least if unscored}
        changes = replace(self, value=_mean(by_task), by_task=by_task, is_change=True)
        late, early = self.with_overlap, earlier.with_overlap
        whole = late.minus(early) if late and early else None
        return replace(changes, bounds=bounds, unscored=unscored, with_overlap=whole)


def last_task_scores(
    histories: Sequence[History], metric: str = "mean_reward", grader: str | None = None
) -> list[TaskScores]:
    """Returns the metric at the last evaluation of each history."""
    lasts = [history[-1] for history in histories]
    if metric in ("mean_tokens", "truncated_rate"):
        return [
            TaskScores(each[metric], {}, tasks=len(each["rewards"]), unscored=each["errors"])
            for each in lasts
        ]
    if metric == "improvement":
        both = aligned_task_scores([*(history[0] for history in histories), *lasts], grader)
        return [late.minus(early) for early, late in zip(both, both[len(lasts) :], strict=False)]
    return aligned_task_scores(lasts, grader, is_pass_rate=metric == "pass_at_k")


def aligned_task_scores(
    evaluations: Sequence[Evaluation], grader: str | None = None, is_pass_rate: bool = False
) -> list[TaskScores]:
    """Scores each evaluation on the tasks that all of them have and none was trained on.

    The score is the reward, one grader's score, or whether any sample passed.
    """
    shared = [t for t in evaluations[0]["rewards"] if all(t in e["rewards"] for e in evaluations)]
    trained = {task for each in evaluations for task in each.get("overlap", ())}
    held_out = [task for task in shared if task not in trained]
    overlap, tasks = len(shared) - len(held_out), held_out or shared
    if grader and any(_lacks_scores(each, grader) for each in evaluations):
        means = (each["components"].get(grader, math.nan) for each in evaluations)
        found = [TaskScores(mean, {}, tasks=len(tasks)) for mean in means]
    elif is_pass_rate:
        found = [_task_scores(each, _passes(each), tasks, (0, 1), 0, max) for each in evaluations]
    else:
        span, worst = _span(evaluations, grader), failure_score(evaluations, grader)
        found = [
            _task_scores(e, _samples(e, grader), tasks, span, worst, fmean) for e in evaluations
        ]
    if held_out and overlap:
        wholes = aligned_task_scores(
            [e | {"overlap": ()} for e in evaluations], grader, is_pass_rate
        )
        found = [replace(own, with_overlap=whole) for own, whole in zip(found, wholes, strict=True)]
    clusters = {task: own for each in evaluations for task, own in each.get("clusters", {}).items()}
    familiar = {task for each in evaluations for task in each.get("trained_images", ())}
    return [
        replace(
            each,
            overlap=overlap,
            is_held_out=bool(held_out),
            clusters=clusters,
            about_trained_images=len(familiar.intersection(held_out)),
        )
        for each in found
    ]


def grader_names(evaluations: Sequence[Evaluation]) -> list[str]:
    """Lists the graders, and the reward components that an environment names itself."""
    tables = (each.get(key, {}) for each in evaluations for key in ("weights", "components"))
    return list(dict.fromkeys(name for table in tables for name in table))


def grader_sign(evaluations: Sequence[Evaluation], grader: str | None) -> int:
    """Returns 1 if a higher score is better, and otherwise -1.

    Higher is better for a grader of weight 0, which monitors something that training should not
    harm. A named score goes the way of its grader.
    """
    owner = grader and grader_of(grader)
    return -1 if any(each.get("weights", {}).get(owner, 1) < 0 for each in evaluations) else 1


def failure_score(evaluations: Sequence[Evaluation], grader: str | None) -> float:
    """Returns the score that a failed reply gets: the worst of 0 and every score seen.

    All the compared evaluations count. Otherwise a model that always fails would beat one whose
    rewards are negative.
    """
    worst = min if grader_sign(evaluations, grader) > 0 else max
    return worst(_seen(evaluations, grader))


def grade_score(grade: Mapping[str, Any], grader: str | None) -> float | None:
    """Returns the reward or one grader's score, or None if the reply failed before getting it."""
    if grade.get("is_skipped") and not grader:
        return None
    blamed = grade.get("failed_components", ())
    if grader and grader_of(grader) in blamed:  # with a weight of 0, the status is still `ok`
        return None
    if grade["status"] == "failed" and not (grader and blamed):
        return None
    return float(grade["components"].get(grader, 0.0) if grader else grade["reward"])


def pass_counts(evaluation: Evaluation) -> list[tuple[int, int]]:
    """Returns, for each task, how many samples were scored and how many passed."""
    return [(len(own), own.count(1.0)) for own in _passes(evaluation).values()]


def meets_threshold(value: float, threshold: float) -> bool:
    """Compares with allowance for rounding, since 0.7 + 0.2 + 0.1 is just under 1."""
    return value >= threshold or math.isclose(value, threshold)


def _task_scores(
    evaluation: Evaluation,
    samples: Samples,
    tasks: list[str],
    span: tuple[float, float],
    worst: float,
    combine: Callable[[list[float]], float],
) -> TaskScores:
    scores = {task: [worst if each is None else each for each in samples[task]] for task in tasks}
    by_task = {task: combine(own) for task, own in scores.items() if own}
    missing = {task: evaluation["samples"] - len(own) for task, own in scores.items()}
    unscored = sum(missing.values())

    def bound(task: str, end: float) -> float:
        return combine(scores[task] + [end] * missing[task])

    bounds = {task: (bound(task, span[0]), bound(task, span[1])) for task in tasks if unscored}
    return TaskScores(_mean(by_task), by_task, bounds=bounds, tasks=len(tasks), unscored=unscored)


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
    """Checks for an older run whose rollouts were deleted, which leaves only the mean."""
    return grader in evaluation["components"] and grader not in evaluation["grader_scores"]


def _passes(evaluation: Evaluation) -> Samples:
    bar = evaluation["pass_reward"]
    return {
        task: [float(reward is not None and meets_threshold(reward, bar)) for reward in rewards]
        for task, rewards in _samples(evaluation, None).items()
    }


def _span(evaluations: Sequence[Evaluation], grader: str | None) -> tuple[float, float]:
    """Returns the range in which an unscored rollout's score is assumed to lie.

    It covers 0 to 1, every score that was seen, and whatever the weights allow for graders that
    score from 0 to 1.
    """
    ends = [1.0, *_seen(evaluations, grader)]
    for each in () if grader else evaluations:
        weights = each.get("weights", {}).values()
        ends += [sum(w for w in weights if w < 0), sum(w for w in weights if w > 0)]
    return min(ends), max(ends)


def _seen(evaluations: Sequence[Evaluation], grader: str | None) -> list[float]:
    """Lists every score in the evaluations, and 0."""
    if grader:
        tables = [each["grader_scores"].get(grader, {}) for each in evaluations]
    else:
        tables = [each["rewards"] for each in evaluations]
    scores = (v for table in tables for own in table.values() for v in own if v is not None)
    # An opponent's rewards count too, or a model that fails wherever it would lose would gain.
    of_seats = (v for each in evaluations if not grader for v in each.get("reward_range", ()))
    return [0.0, *scores, *of_seats]


def _mean(by_task: dict[str, float]) -> float:
    return fmean(by_task.values()) if by_task else math.nan


Estimate = tuple[float, Interval | None]
"""A value and its confidence interval."""


def mean_over_seeds(runs: Sequence[TaskScores]) -> Estimate:
    """Estimates a setting's mean, allowing for the choice of both tasks and seeds."""
    return _in_worst_case(_mean_over_seeds, runs)


def mean_of_models(runs: Sequence[TaskScores]) -> Estimate:
    """Estimates the mean of exactly these models, so with no allowance for seeds."""
    return _in_worst_case(_mean_of_models, runs)


def difference_over_seeds(
    first: Sequence[TaskScores],
    second: Sequence[TaskScores],
    among: int = 2,
    comparisons: float = 1,
) -> Estimate:
    """Estimates the second minus the first, paired by task.

    If the two were picked from `among` settings, or this is one of several `comparisons`, a
    Bonferroni correction makes all the intervals hold at once.
    """
    confidence = 1 - (1 - CONFIDENCE) / (math.comb(among, 2) * comparisons)
    delta, interval = _difference(first, second, confidence)
    if not any(run.bounds for run in (*first, *second)):
        return delta, interval
    extremes = (
        _difference([r.at_bound(-s) for r in first], [r.at_bound(s) for r in second], confidence)
        for s in (-1, 1)
    )
    return delta, _spanning(interval, [each for _, each in extremes])


def _in_worst_case(
    estimate: Callable[[Sequence[TaskScores]], Estimate], runs: Sequence[TaskScores]
) -> Estimate:
    mean, interval = estimate(runs)
    if not any(run.bounds for run in runs):
        return mean, interval
    extremes = [estimate([run.at_bound(sign) for run in runs])[1] for sign in (-1, 1)]
    return mean, _spanning(interval, extremes)


def _spanning(scored: Interval | None, extremes: list[Interval | None]) -> Interval | None:
    ends = [end for interval in (scored, *extremes) for end in interval or ()]
    return (min(ends), max(ends)) if all(extremes) else None


def _mean_over_seeds(runs: Sequence[TaskScores]) -> Estimate:
    mean, tasks = fmean(run.value for run in runs), shared_tasks(runs)
    margin = _seed_margin([runs], tasks)
    if not tasks:
        return mean, (mean - margin, mean + margin) if margin else None
    scores, clusters = _task_means(runs, tasks), runs[0].clusters_of(tasks)
    if runs[0].is_change:
        interval = paired_interval([0.0] * len(scores), scores, clusters=clusters)
        return mean, _widen(fmean(scores), interval, margin)
    interval = _widen(fmean(scores), mean_interval(scores, clusters=clusters), margin)
    if interval and min(scores) >= 0 and max(scores) <= 1:
        return mean, (max(0, interval[0]), min(1, interval[1]))
    return mean, interval


def _mean_of_models(runs: Sequence[TaskScores]) -> Estimate:
    mean, tasks = fmean(run.value for run in runs), shared_tasks(runs)
    clusters = runs[0].clusters_of(tasks)
    return mean, mean_interval(_task_means(runs, tasks), clusters=clusters) if tasks else None


def _difference(
    first: Sequence[TaskScores], second: Sequence[TaskScores], confidence: float
) -> Estimate:
    if tasks := shared_tasks([*first, *second]):
        before, after = _task_means(first, tasks), _task_means(second, tasks)
        interval = paired_interval(before, after, confidence, second[0].clusters_of(tasks))
        delta = fmean(after) - fmean(before)
        return delta, _widen(delta, interval, _seed_margin([first, second], tasks, confidence))
    if any(run.by_task or math.isnan(run.value) for run in (*first, *second)):
        return math.nan, None  # no task was scored on both sides
    (a, around_a), (b, around_b) = _mean_over_seeds(first), _mean_over_seeds(second)
    if not around_a or not around_b:
        return b - a, None
    stretch = _normal_quantile(confidence) / _normal_quantile(CONFIDENCE)
    margin = stretch * math.hypot(around_a[1] - a, around_b[1] - b)
    return b - a, (b - a - margin, b - a + margin)


def shared_tasks(runs: Sequence[TaskScores]) -> list[str]:
    return [task for task in runs[0].by_task if all(task in run.by_task for run in runs)]


def _task_means(runs: Sequence[TaskScores], tasks: list[str]) -> list[float]:
    return [math.fsum(run.by_task[task] for run in runs) / len(runs) for task in tasks]


def _seed_margin(
    groups: Sequence[Sequence[TaskScores]], tasks: list[str], confidence: float = CONFIDENCE
) -> float:
    """Returns the margin for variation between seeds.

    It comes from the pooled variance of the runs' means, less the part that the interval over tasks
    already covers.
    """
    freedom = sum(len(runs) - 1 for runs in groups)
    if not freedom or any(math.isnan(run.value) for runs in groups for run in runs):
        return 0.0
    spread = noise = 0.0
    for runs in (runs for runs in groups if len(runs) > 1):
        weight = (len(runs) - 1) / freedom
        means = [fmean(run.by_task[t] for t in tasks) if tasks else run.value for run in runs]
        spread += weight * variance(means)
        if len(tasks) > 1:
            usual, overall = _task_means(runs, tasks), fmean(means)
            residuals = (
                run.by_task[task] - mean - usual[index] + overall
                for run, mean in zip(runs, means, strict=True)
                for index, task in enumerate(tasks)
            )
            noise += sum(r * r for r in residuals) / (len(tasks) - 1) / len(tasks) / freedom
    share = sum(1 / len(runs) for runs in groups)
    t, z = student_quantile(freedom, confidence), _normal_quantile(confidence)
    return math.sqrt(max(0.0, t**2 * spread - z**2 * noise) * share)


def _normal_quantile(confidence: float) -> float:
    return NormalDist().inv_cdf((1 + confidence) / 2)


def _widen(center: float, interval: Interval | None, margin: float) -> Interval | None:
    if interval is None or not margin:
        return interval
    low, high = interval
    return center - math.hypot(center - low, margin), center + math.hypot(high - center, margin)


MAX_CAUSE_CHARACTERS = 300
LOOKS = "looks"
"""In the evaluations of a set that is watched for a collapse: how many of them the run can have."""
NOT_IN_SCORE = (
    LOOKS,
    "rewards",
    "failed",
    "grader_scores",
    "weights",
    "overlap",
    "rows_hash",
    "image_hashes",
    "clusters",
    "trained_images",
    "seats",
    "reward_range",
    "slices",
    "faults",
    "tells_unreadable",
    "more_room",
)


def evaluation_record(
    set_name: str,
    step: int,
    groups: Sequence[Group],
    pass_reward: float,
    weights: dict[str, float] | None = None,
) -> Evaluation:
    """Builds a line of `evaluations.jsonl`."""
    metrics = rollout_metrics(groups)
    grades = {g.rollouts[0].task_id: [asdict(r.grade) for r in g.scored] for g in groups}
    return {
        "set": set_name,
        "step": step,
        "samples": len(groups[0].rollouts),
        "pass_reward": pass_reward,
        **{key: metrics[key] for key in ("errors", "error_rate", "failures", "failure_rate")},
        "failure_cause": clipped(commonest_failure(groups), MAX_CAUSE_CHARACTERS) or None,
        **{key: metrics[key] for key in ("truncated_rate", "components")},
        "mean_tokens": metrics["completion_tokens"] / metrics["rollouts"],
        **{key: metrics[key] for key in ("turns_mean", "tool_calls_mean", "stop_reasons")},
        **{key: metrics[key] for key in ("skipped", "logged") if key in metrics},
        "weights": weights or {},
        **rewards_record(groups),
        "grader_scores": _grader_scores(grades),
        "faults": _faults({group.rollouts[0].task_id: group.scored for group in groups}),
    }


def _faults(scored: Mapping[str, Sequence[Rollout]]) -> dict[str, Any]:
    """By task, the positions among its rewards of the replies that were cut off, of those that
    have no answer at all, and of those that each grader could not read."""

    def positions(is_so: Callable[[Rollout], bool]) -> dict[str, list[int]]:
        found = {task: [n for n, r in enumerate(own) if is_so(r)] for task, own in scored.items()}
        return {task: numbers for task, numbers in found.items() if numbers}

    def unreadable_to(name: str) -> dict[str, list[int]]:
        return positions(lambda rollout: name in rollout.grade.unreadable_components)

    names = (n for own in scored.values() for r in own for n in r.grade.unreadable_components)
    return {
        "cut_off": positions(lambda rollout: rollout.truncated),
        "no_answer": positions(lambda rollout: rollout.has_no_answer),
        "unreadable": {name: unreadable_to(name) for name in dict.fromkeys(names)},
    }


def rewards_record(groups: Sequence[Group]) -> dict[str, Any]:
    """By task, the rewards, and the positions of those among them that stand for a failure."""
    failed = {
        group.rollouts[0].task_id: [
            number
            for number, rollout in enumerate(group.scored)
            if rollout.grade.status == "failed" or rollout.grade.is_skipped
        ]
        for group in groups
    }
    return {
        "rewards": {group.rollouts[0].task_id: group.rewards for group in groups},
        "failed": {task: numbers for task, numbers in failed.items() if numbers},
    }


def seat_evaluation(evaluation: Evaluation, seat: str | None, is_win_rate: bool) -> Evaluation:
    """An evaluation as if it had had only one of its seats, or had rewarded only wins."""
    seats: dict[str, Evaluation] = evaluation["seats"]
    own = evaluation | (seats[seat] if seat else {})
    if not is_win_rate:
        return own
    counted = [seats[seat]] if seat else seats.values()
    wins = {task: [w for each in counted for w in each["wins"][task]] for task in own["rewards"]}
    return own | {"rewards": wins, "failed": {}, "weights": {}, "reward_range": ()}


def seat_measures(evaluations: Sequence[Evaluation]) -> list[tuple[str | None, bool]]:
    """The arguments with which `seat_evaluation` gives what all these evaluations have."""
    tables = [list(each.get("seats", ())) for each in evaluations]
    if not tables[0] or any(table != tables[0] for table in tables):
        return []
    if not all(each["opponent"] for each in evaluations):
        return [(seat, False) for seat in tables[0]]
    return [(None, True), *((seat, is_wins) for seat in tables[0] for is_wins in (False, True))]


def read_evaluations(folder: RunFolder) -> list[Evaluation]:
    evaluations, plan = complete_evaluations(folder.results.evaluations(), folder), folder.planned()
    if any(stage.get("is_control") for stage in plan["stages"]):  # it has no model worth saving
        return evaluations
    # To watch a set costs a checkpoint, so only the run's first and each stage's first are watched.
    histories = by_set(evaluations)
    tables = (histories, *(stage["sets"].values() for stage in plan["stages"]))
    for name in {name for names in tables for name in islice(names, 1)} & histories.keys():
        for each in histories[name]:
            each[LOOKS] = max(len(histories[name]), plan.get("evaluations", 0))
    return evaluations


def complete_evaluations(evaluations: Iterable[Evaluation], folder: RunFolder) -> list[Evaluation]:
    """Adds what the folder keeps in other files, and the keys that an older folder lacks."""
    run, slices, found = folder.run(), folder.results.slices(), []
    overlap, trained_images = run.get("overlap", {}), run.get("trained_images", {})
    more_room = {(each["set"], each["step"]): each for each in folder.results.more_room()}
    config: Config | None = None
    for line in evaluations:
        added = {"overlap": [t for t in overlap.get(line["set"], ()) if t in line["rewards"]]}
        found.append(evaluation := {"failures": 0, "failure_rate": 0.0} | line | added)
        if familiar := trained_images.get(line["set"], ()):
            evaluation["trained_images"] = familiar
        if hashes := line.get("image_hashes"):
            trained = {*added["overlap"], *familiar}
            evaluation["clusters"] = _image_clusters(hashes, trained, len(line["rewards"]))
        if line["set"] in slices:
            evaluation["slices"] = slices[line["set"]]
        if again := more_room.get((line["set"], line["step"])):
            evaluation["more_room"] = again
        if "faults" not in line:
            evaluation["faults"] = _FromRollouts(folder.results, line, _saved_faults)
        if "grader_scores" not in line:
            config = config or GradingConfig.model_validate(folder.settings())
            evaluation["weights"] = weights_in_results(config, line["set"])
            evaluation["grader_scores"] = _FromRollouts(folder.results, line, _saved_scores)
    return found


def _image_clusters(hashes: Mapping[str, str], trained: set[str], tasks: int) -> dict[str, str]:
    """The questions about one new image are not independent. An image that is trained on, or that
    most of the set asks about, is not a sample of others, so there only the questions are."""
    new = {task: checksum for task, checksum in hashes.items() if task not in trained}
    sizes = Counter(new.values())
    return {task: checksum for task, checksum in new.items() if 1 < sizes[checksum] <= tasks / 2}


def evaluation_score(evaluation: Evaluation) -> dict[str, Any]:
    """Summarises an evaluation over all its tasks, including any that were trained on."""
    (task_scores,) = aligned_task_scores([evaluation | {"overlap": ()}])
    mean, ci95 = mean_of_models([task_scores])
    scored = {
        "set": evaluation["set"],
        "step": evaluation["step"],
        "mean_reward": mean if task_scores.by_task else None,
        "n": task_scores.tasks,
        "ci95": ci95,
        "unscored_tasks": task_scores.tasks - len(task_scores.by_task),
        "overlap": len(evaluation.get("overlap", ())),
    }
    seats = [evaluation | each for each in evaluation.get("seats", {}).values()] or [evaluation]
    if seats[0]["samples"] > 1:
        scored |= {"avg_at_k": scored["mean_reward"], "pass_at_k": _pass_rates(seats)}
    if measures := seat_measures([evaluation]):
        scored["by_seat"] = [_seat_score(evaluation, *each) for each in measures]
    rest = {key: value for key, value in evaluation.items() if key not in NOT_IN_SCORE}
    return scored | rest | {"samples": seats[0]["samples"]}


def _seat_score(evaluation: Evaluation, seat: str | None, is_win_rate: bool) -> dict[str, Any]:
    own = seat_evaluation(evaluation, seat, is_win_rate)
    (task_scores,) = aligned_task_scores([own | {"overlap": ()}])
    mean, ci95 = mean_of_models([task_scores])
    metric, value = "win_rate" if is_win_rate else "reward", mean if task_scores.by_task else None
    return {"seat": seat, "metric": metric, "value": value, "ci95": ci95}


def by_set(evaluations: Iterable[Evaluation]) -> dict[str, list[Evaluation]]:
    histories: dict[str, list[Evaluation]] = {}
    for evaluation in sorted(evaluations, key=lambda each: each["step"]):
        histories.setdefault(evaluation["set"], []).append(evaluation)
    return histories


def _pass_rates(seats: Sequence[Evaluation]) -> dict[str, float]:
    """Returns pass@k for powers of two and for all samples, over tasks with k scored samples.
    Each seat of a task counts by itself."""
    samples, counts = seats[0]["samples"], [each for own in seats for each in pass_counts(own)]
    rates = {}
    for k in sorted({samples, *(2**power for power in range(samples.bit_length()))}):
        if chances := [pass_at(k, scored, passes) for scored, passes in counts if scored >= k]:
            rates[str(k)] = fmean(chances)
    return rates


def _grader_scores(grades: Mapping[str, list[Line]]) -> dict[str, Samples]:
    names = dict.fromkeys(name for own in grades.values() for g in own for name in g["components"])
    return {
        name: {task: [grade_score(grade, name) for grade in own] for task, own in grades.items()}
        for name in names
    }


SavedRollouts = Mapping[str, list[Line]]
"""The rollouts that got a reward, by task."""


def _saved_scores(saved: SavedRollouts) -> dict[str, Samples]:
    return _grader_scores({task: [each["grade"] for each in own] for task, own in saved.items()})


def _saved_faults(saved: SavedRollouts) -> dict[str, Any]:
    return _faults({task: list(map(Rollout.from_saved, own)) for task, own in saved.items()})


class _FromRollouts(Mapping[str, Any]):
    """A table that an older run folder's evaluation lacks, and that its rollouts can give. It is
    empty if they are gone. Rollout files are large, so they are read only when it is needed."""

    def __init__(
        self,
        results: ResultFiles,
        evaluation: Evaluation,
        build: Callable[[SavedRollouts], dict[str, Any]],
    ) -> None:
        self._results, self._evaluation, self._build = results, evaluation, build

    @cached_property
    def _table(self) -> dict[str, Any]:
        line, saved = self._evaluation, defaultdict[str, list[Line]](list)
        for rollout in self._results.evaluation_rollouts(line["set"], line["step"]):
            if rollout["grade"]["reward"] is not None:
                saved[rollout["task_id"]].append(rollout)
        is_whole = all(len(saved[task]) == len(own) for task, own in line["rewards"].items())
        return self._build(saved) if is_whole else {}

    def __getitem__(self, name: str) -> Any:
        return self._table[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._table)

    def __len__(self) -> int:
        return len(self._table)
