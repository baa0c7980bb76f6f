"""Decides whether a model or a setting is better, worse, mixed or unclear against another."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean
from typing import Any, Literal, NamedTuple

from orchestrator.records import Slice, rewards_differ
from orchestrator.reporting.collapse import find_collapse
from orchestrator.reporting.evaluations import (
    Estimate,
    Evaluation,
    History,
    TaskScores,
    aligned_task_scores,
    difference_over_seeds,
    failure_score,
    grade_score,
    grader_names,
    grader_sign,
    last_task_scores,
    seat_evaluation,
    seat_measures,
    shared_tasks,
)
from orchestrator.reporting.gain import cut_off_share, divide_change, is_mostly_cut_off
from orchestrator.reporting.text import cut_off_lines, figures_line, measure_name
from orchestrator.store.results import Line
from orchestrator.wording import counted

Verdict = Literal["better", "worse", "mixed", "unclear"]
NO_VERDICT = {"verdict": None, "verdict_details": None}
NO_CLEAR_CHANGE = "No clear change was found"
NO_MEASURE = "The reward on {} measures nothing, since an evaluation leaves out relative scores"
FROM_CUT_OFF = "mostly from replies that had been cut off"
MIN_SLICE_TASKS = 8
"""A smaller slice could hardly show a loss, and would make it harder for the others to."""


class TrainedAgainst(NamedTuple):
    """The reward models within a score that training also used, and so may have exploited."""

    graders: Sequence[str]
    others: Sequence[str]
    """The score's other graders."""

    @property
    def words(self) -> str:
        extent = "partly" if self.others else "only"
        return f"measured {extent} by the reward model that was trained against"


@dataclass(frozen=True, eq=False)
class Change:
    """One metric before and after, with the task scores of each seed."""

    set: str | None
    grader: str | None
    before: Sequence[TaskScores]
    after: Sequence[TaskScores]
    sign: int = 1
    """This is 1 if higher is better, and otherwise -1."""
    is_goal: bool = False
    """Whether a gain here can make the verdict `better`. A loss counts against it anywhere."""
    metric: str | None = None
    """The metric's name, unless it is the reward or a grader's score."""
    trained_against: TrainedAgainst | None = None
    qualifier: str = ""
    """Words that the headline adds to a gain here."""
    caveat: str = ""
    """A sentence that is said of its set beside the verdict."""
    seat: str | None = None
    slices: Sequence[Slice] = ()
    """Those of its set, if it is the set's reward."""
    slice: Slice | None = None
    """The only part of its set that it covers."""

    @property
    def measure(self) -> dict[str, Any]:
        seat = {"seat": self.seat} if self.seat else {}
        own = self.slice
        part = {"slice": {"column": own.column, "value": own.value}} if own else {}
        return {"set": self.set, "grader": self.grader, "metric": self.metric, **seat, **part}

    @property
    def name(self) -> str:
        return measure_name(self.measure)

    @property
    def unscored(self) -> int:
        return sum(each.unscored for each in (*self.before, *self.after))

    @cached_property
    def estimate(self) -> Estimate:
        return difference_over_seeds(self.before, self.after)

    @cached_property
    def with_overlap(self) -> "Change | None":
        """Returns the change on all tasks, if some were left out because they were trained on."""
        before, after = (
            [r.with_overlap for r in side if r.with_overlap] for side in (self.before, self.after)
        )
        return replace(self, before=before, after=after) if before and after else None

    @cached_property
    def by_slice(self) -> "list[Change]":
        """The change on each slice that has any of its tasks."""
        parts = []
        for each in self.slices:
            before, after = ([r.within(each.tasks) for r in s] for s in (self.before, self.after))
            if after[0].tasks:
                parts.append(Change(self.set, None, before, after, self.sign, slice=each))
        return parts

    def direction(self, comparisons: float = 1) -> int:
        """Returns 1 if the score is clearly better, -1 if it is clearly worse, and otherwise 0."""
        alone = self._side(self.estimate)
        if not alone or comparisons == 1:
            return alone
        return self._side(difference_over_seeds(self.before, self.after, comparisons=comparisons))

    def is_clear(self, comparisons: int) -> bool:
        return self.after[0].is_held_out and self.direction(comparisons) != 0

    def may_hide_a_loss(self, comparisons: float) -> bool:
        """Checks whether only missing scores keep this from being clearly worse."""
        delta, interval = self.estimate
        if interval is None or math.isnan(delta):
            return math.isnan(delta) or self.sign * delta < 0
        if not self.unscored:
            return False
        before, after = ([r.scored_only() for r in side] for side in (self.before, self.after))
        scored = replace(self, before=before, after=after)
        return scored.direction(comparisons) < 0 or scored.may_hide_a_loss(comparisons)

    def figures(self) -> dict[str, Any]:
        """Returns the change as JSON. The means cover the tasks that were scored both times."""
        delta, ci95 = self.estimate
        tasks = shared_tasks([*self.before, *self.after])
        before, after = (
            fmean(fmean(r.by_task[task] for task in tasks) if tasks else r.value for r in side)
            for side in (self.before, self.after)
        )
        return self.measure | {"before": before, "after": after, "delta": delta, "ci95": ci95}

    def _side(self, estimate: Estimate) -> int:
        delta, interval = estimate
        if interval is None or math.isnan(delta):
            return 0
        low, high = sorted(self.sign * end for end in interval)
        return (low > 0) - (high < 0)


def decide_verdict(changes: Sequence[Change], pairs: int = 1) -> dict[str, Any]:
    """Returns the keys `verdict` and `verdict_details`.

    Intervals get a Bonferroni correction: for a gain by the number of goals, and for a loss by the
    number of all scores. The first goal is the primary one, and gets the smaller correction in both
    directions. `pairs` is the number of pairs of settings that are being compared.
    Slices are corrected for their own number, so that asking for them can hide no other loss. Only
    a loss counts there, so their test is one-sided, though never laxer than the interval shown.

    A gain counts only on tasks that were never trained on. A loss counts on those or on all tasks.
    """
    every, changes = changes, _deciding(changes)
    goals = [each for each in changes if each.is_goal and each.after[0].is_held_out]
    primary = next((each for each in (*goals, *changes) if each.is_goal), None)
    on_all_tasks = {each: each.with_overlap for each in changes if each.with_overlap}
    for_gain, for_loss = max(len(goals), 1) * pairs, (len(changes) + len(on_all_tasks)) * pairs
    better = [each for each in goals if each.direction(for_gain) > 0]
    if any(each.trained_against for each in better):
        for_loss = for_gain  # a sign of exploitation needs no more evidence than the gain had
    worse = {c: c for c in changes if c.direction(for_gain if c is primary else for_loss) < 0}
    on_all = {
        c: own for c, own in on_all_tasks.items() if c not in worse and own.direction(for_loss) < 0
    }
    worse |= on_all
    others = [each for each in changes if each not in better and each not in worse]
    undetermined = [each for each in others if each.may_hide_a_loss(for_loss)]
    slices = _judged_slices(changes)
    for_slice = max(len(slices) * pairs / 2, 1)
    for each in slices:
        if each.direction(for_slice) < 0:
            worse[each] = each
        elif each.may_hide_a_loss(for_slice):
            undetermined.append(each)
        else:
            others.append(each)
    is_gain_safe = bool(worse) or not undetermined
    verdict = _verdict(primary in worse, bool(worse), bool(better) and is_gain_safe)
    reasons = [
        *[NO_CLEAR_CHANGE] * (bool(goals) and not better and not worse),
        *(f"Too few scores are known to rule out that {c.name} got worse" for c in undetermined),
        *map(_loss_on_all_tasks, on_all.values()),
        *_near_misses([each for each in others if each not in undetermined], goals),
        *_exceptions(every, changes),
    ]
    details = {
        "better": [each.figures() for each in better],
        "worse": [each.figures() for each in worse.values()],
        "qualifiers": list(filter(None, dict.fromkeys(map(_qualifier, better)))),
        "reasons": reasons,
        "comparisons": for_loss,
    }
    return {"verdict": verdict, "verdict_details": details}


def training_verdict(runs: Sequence[Mapping[str, History]]) -> dict[str, Any]:
    """Compares the last evaluations with the first, for one run or for one setting's seeds.

    Each run is given as its histories by set. The verdict is None unless a set was evaluated twice.
    A run that has collapsed is never simply better.
    """
    names = [name for name in runs[0] if all(len(run.get(name, ())) > 1 for run in runs)]
    # A grader of weight 0 can still show a loss.
    names = [n for n in names if any(has_measure(r[n]) or grader_names(r[n]) for r in runs)]
    end = max((runs[0][name][-1]["step"] for name in names), default=0)
    changes: list[Change] = []
    for name in names:
        histories = [run[name] for run in runs]
        # A gain on an earlier stage's set says nothing of the weights that the run ended with.
        is_goal = name == names[0] or histories[0][-1]["step"] == end
        changes += changes_on(name, [each[:1] for each in histories], histories, is_goal)
    if not changes:
        return dict(NO_VERDICT)
    result = decide_verdict(changes)
    details = result["verdict_details"]
    for name in (each["set"] for each in details["better"]):
        histories = [run[name] for run in runs]
        divided = [divide_change(each[0], each[-1]) for each in histories]
        if is_mostly_cut_off(divided):
            owner = f"on {name}, " * (len(details["better"]) > 1)
            details["qualifiers"].append(owner + FROM_CUT_OFF)
            share, more_room = cut_off_share(divided), more_room_change(histories)
            details["reasons"] += cut_off_lines(name, share, more_room)
    by_run = [[own for name in names if (own := find_collapse(run[name]))] for run in runs]
    if fallen := [own for own in by_run if own]:
        result["verdict"] = "mixed" if result["verdict"] == "better" else result["verdict"]
        details["collapses"] = [collapse for own in fallen for collapse in own]
        details["reasons"] = [each for each in details["reasons"] if each != NO_CLEAR_CHANGE]
        if len(runs) > 1:
            details["reasons"].append(f"It collapsed with {len(fallen)} of its {len(runs)} seeds")
    return result


def is_gain_from_cut_off_replies(first: Evaluation, last: Evaluation) -> bool:
    """Whether a set's gain is clear by itself, and mostly where replies had been cut off."""
    early, late = aligned_task_scores([first, last])
    is_clear = late.is_held_out and Change(first["set"], None, [early], [late]).direction() > 0
    is_gain = is_clear and not self_play_caveat([first, last])
    return is_gain and is_mostly_cut_off([divide_change(first, last)])


def more_room_change(histories: Sequence[History]) -> dict[str, Any] | None:
    """Compares each seed's last evaluation with its first as that went with more tokens."""
    if not all("more_room" in each[0] for each in histories):
        return None
    again = [each[0]["more_room"] for each in histories]
    firsts = (history[0] | own for history, own in zip(histories, again, strict=True))
    found = aligned_task_scores([*firsts, *(each[-1] for each in histories)])
    if not shared_tasks(found):
        return None
    figures = Change(again[0]["set"], None, found[: len(again)], found[len(again) :]).figures()
    return {
        **{key: again[0][key] for key in ("step", "max_new_tokens")},
        **{key: figures[key] for key in ("before", "after", "delta", "ci95")},
        **{key: sum(each[key] for each in again) for key in ("sampled", "cut_off")},
    }


def changes_on(
    name: str,
    before: Sequence[History],
    after: Sequence[History],
    is_goal: bool,
    metric: str = "mean_reward",
) -> Iterator[Change]:
    """Yields the change in a set's reward, and then in each grader's score and each seat's."""
    lasts = [history[-1] for history in (*before, *after)]
    self_play = self_play_caveat(lasts)
    for grader in (None, *_separate_graders(lasts)):
        found = last_task_scores([*before, *after], metric, grader)
        early, late = found[: len(before)], found[len(before) :]
        sign, is_own_goal = grader_sign(lasts, grader), is_goal and not (grader or self_play)
        caveat = self_play if has_measure(lasts) else NO_MEASURE.format(name)
        change = Change(name, grader, early, late, sign, is_own_goal, caveat=caveat)
        slices = () if grader or not has_measure(lasts) else slices_of(lasts)
        yield replace(change, trained_against=trained_against(lasts, grader), slices=slices)
    if metric == "mean_reward" and not self_play:
        # A seat's win rate says much the same as its reward, so only one is a comparison.
        changes = _seat_changes(name, lasts, len(before))
        yield from (each for each in changes if not (each.seat and each.metric == "win_rate"))


def slices_of(evaluations: Sequence[Evaluation]) -> list[Slice]:
    """For each column, the slices of the first of these evaluations of one set that has it."""
    by_column: dict[str, list[Slice]] = {}
    for own in (each.get("slices", ()) for each in evaluations):
        for column in dict.fromkeys(each.column for each in own):
            by_column.setdefault(column, [each for each in own if each.column == column])
    return [each for own in by_column.values() for each in own]


def _judged_slices(changes: Sequence[Change]) -> list[Change]:
    """Leaves out the small slices, and any that is its whole set."""
    return [
        part
        for whole in changes
        for part in whole.by_slice
        if MIN_SLICE_TASKS <= part.after[0].tasks < whole.after[0].tasks
    ]


def _seat_changes(name: str, evaluations: Sequence[Evaluation], earlier: int) -> Iterator[Change]:
    """The first `earlier` evaluations are compared with the rest."""
    for seat, is_win_rate in seat_measures(evaluations):
        found = aligned_task_scores([seat_evaluation(e, seat, is_win_rate) for e in evaluations])
        metric = "win_rate" if is_win_rate else "reward"
        yield Change(name, None, found[:earlier], found[earlier:], metric=metric, seat=seat)


def self_play_caveat(evaluations: Sequence[Evaluation]) -> str:
    """Says why a set cannot show a gain, if the model played against itself on it."""
    return next(
        (
            f"On {each['set']}, the model played seats with different rewards against itself, so "
            "their mean can't show a gain; give the environment a fixed `opponent`"
            for each in evaluations
            if each.get("seats_compete")
        ),
        "",
    )


def has_measure(evaluations: Sequence[Evaluation]) -> bool:
    """Whether any of them had a reward, once the relative scores were left out."""
    return not all(each.get("only_relative") for each in evaluations)


def trained_against(evaluations: Sequence[Evaluation], grader: str | None) -> TrainedAgainst | None:
    """Finds them in one grader's score, or else in the set's reward."""
    for each in evaluations:
        weighted = (name for name, weight in each.get("weights", {}).items() if weight)
        names = [grader] if grader else list(weighted)
        if own := [name for name in names if name in each.get("trained_against", ())]:
            return TrainedAgainst(own, [name for name in names if name not in own])
    return None


def improvement(first: Evaluation, last: Evaluation) -> dict[str, Any] | None:
    """Returns the change in a set's reward, or None if no task was scored both times."""
    early, late = aligned_task_scores([first, last])
    if first is last or not (scored := shared_tasks([early, late])):
        return None
    change = Change(first["set"], None, [early], [late])
    figures = change.figures()
    seats = _seat_changes(first["set"], [first, last], 1)
    by_seat = [each.figures() for each in seats if shared_tasks([*each.before, *each.after])]
    return {
        **({"opponent": last["opponent"], "by_seat": by_seat} if by_seat else {}),
        **{key: figures[key] for key in ("delta", "ci95", "set", "before", "after")},
        "n": late.tasks,
        "from_step": first["step"],
        "to_step": last["step"],
        "errors": change.unscored,
        "unscored_tasks": late.tasks - len(scored),
        "overlap": late.overlap,
        "held_out": late.is_held_out,
        "failures": [each.get("failures", 0) for each in (first, last)],
        "failure_cause": last.get("failure_cause") or first.get("failure_cause"),
    }


def reply_comparer(
    evaluations: Sequence[Evaluation],
) -> Callable[[Line, Line], tuple[str, list[str]]]:
    """Returns a function that compares a reply's grade with an earlier reply's.

    Its result is a verdict, `same` or `not graded`, with the graders whose score got worse.
    """
    graders = _separate_graders(evaluations)
    worst = {name: failure_score(evaluations, name) for name in (None, *graders)}

    def gain(before: Line, after: Line, grader: str | None) -> float:
        scores = (grade_score(grade, grader) for grade in (before, after))
        early, late = (worst[grader] if score is None else score for score in scores)
        return grader_sign(evaluations, grader) * (late - early) * rewards_differ([early, late])

    def compare_replies(before: Line, after: Line) -> tuple[str, list[str]]:
        if None in (before["reward"], after["reward"]):
            return "not graded", []
        reward, worse = (
            gain(before, after, None),
            [g for g in graders if gain(before, after, g) < 0],
        )
        verdict = _verdict(reward < 0, bool(worse), reward > 0)
        return "same" if verdict == "unclear" else verdict, worse

    return compare_replies


def _deciding(changes: Sequence[Change]) -> Sequence[Change]:
    """Leaves out the scores of reward models that were trained against, if another set can show a
    gain. A reward that has other graders too stays, but its gain needs one of those to improve."""
    goals = (each for each in changes if each.is_goal and each.after[0].is_held_out)
    if all(each.trained_against for each in goals):
        return changes

    def counts(change: Change) -> bool:
        if not (against := change.trained_against):
            return True
        others = [c for c in changes if c.set == change.set and c.grader in against.others]
        is_borne_out = change.direction() <= 0 or any(each.direction() > 0 for each in others)
        return bool(against.others) and is_borne_out

    return list(filter(counts, changes))


def _qualifier(change: Change) -> str:
    return change.trained_against.words if change.trained_against else change.qualifier


def _verdict(is_primary_worse: bool, is_any_worse: bool, is_any_better: bool) -> Verdict:
    if is_primary_worse and not is_any_better:
        return "worse"
    return "mixed" if is_any_worse else "better" if is_any_better else "unclear"


def _separate_graders(evaluations: Sequence[Evaluation]) -> list[str]:
    """Lists the graders to compare separately. A single weighted grader is just the reward."""
    graders = grader_names(evaluations)
    weights = (each.get("weights", {}).get(name, 1) for each in evaluations for name in graders)
    return [] if len(graders) == 1 and all(weights) else graders


def _loss_on_all_tasks(change: Change) -> str:
    figures = change.figures()
    return (
        f"On all tasks, with those also trained on, {change.name} went from "
        f"{figures['before']:.3f} to {figures['after']:.3f}"
    )


def _near_misses(unsettled: Sequence[Change], goals: Sequence[Change]) -> Iterator[str]:
    """Explains each 95% interval that excludes 0 but does not survive the correction."""
    for each in unsettled:
        direction = each.direction()
        if direction < 0 and each.slice:
            yield (
                f"{figures_line(each.figures())}. That loss is not clear once the number of slices "
                "is allowed for"
            )
        elif direction < 0 or (direction > 0 and each in goals):
            yield (
                f"The {'gain' if direction > 0 else 'loss'} for {each.name} is not clear once the "
                "number of comparisons is allowed for"
            )


def _exceptions(changes: Sequence[Change], deciding: Sequence[Change]) -> Iterator[str]:
    """Describes each set's reward models, overlap, shared images and unscored rollouts."""
    for name in dict.fromkeys(each.set for each in changes):
        change = next(each for each in changes if each.set == name)
        scores = change.after[0]
        if change.caveat:
            yield change.caveat
        if against := change.trained_against:
            consequence = (
                ". A gain may just exploit that model, so read the replies, and compare with a "
                "grader that training did not use"
                if change in deciding
                else ", so it does not count towards the verdict"
            )
            models = ", ".join(against.graders)
            yield f"The reward on {name} is {against.words} ({models}){consequence}"
        if not scores.is_held_out:
            yield f"Every task of {name} was also trained on, so it can't show a gain"
        elif scores.overlap:
            yield (
                f"The change on {name} is judged on the {counted(scores.tasks, 'task')} never "
                f"trained on, without the {scores.overlap:,} that training also had"
            )
        if scores.about_trained_images:
            yield (
                f"On {name}, {scores.about_trained_images:,} of the tasks ask about images that "
                "were trained on with other text, so they say nothing of new images"
            )
        if shared := [scores.clusters[task] for task in scores.by_task if task in scores.clusters]:
            images = counted(len(set(shared)), "image")
            yield (
                f"On {name}, {len(shared):,} of the tasks are about {images}, and the interval "
                "allows for that"
            )
        if change.unscored:
            yield (
                f"On {name}, {counted(change.unscored, 'rollout')} got no reward, and the interval "
                "allows for the worst case of what went unscored"
            )
