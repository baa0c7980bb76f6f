"""Measures the earlier model with more tokens, where a gain may only be that replies got shorter.

Only the episodes that were cut off run again, with the seeds that they had. The result is kept
apart from the evaluations, so no curve, gate or count of theirs changes."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from typing import TYPE_CHECKING

from orchestrator.planning.plan import Job
from orchestrator.records import Group, Rollout, settle_rollouts
from orchestrator.reporting.evaluations import Evaluation, by_set, read_evaluations, rewards_record
from orchestrator.reporting.gain import MORE_ROOM
from orchestrator.reporting.verdict import is_gain_from_cut_off_replies
from orchestrator.stages.outputs import starting_step

if TYPE_CHECKING:
    from orchestrator.environments.evaluation_sets import EvalSet
    from orchestrator.rollout.episode import EpisodeLimits
    from orchestrator.stages.resources import Resources

log = logging.getLogger(__name__)


def sets_to_measure(
    job: Job, resources: "Resources"
) -> Iterator[tuple["EvalSet", Evaluation, Job]]:
    """Yields each set that this job evaluates for the last time, and that needs the measurement,
    with its first evaluation and this job as it would be with the weights of that one."""
    plan, folder = resources.plan, resources.folder
    later = {name for each in plan.after(job) for name in each.sets.values()}
    histories = by_set(read_evaluations(folder)) if job.weights else {}
    for eval_set in resources.eval_sets:
        name = job.sets.get(eval_set.name, "")
        if name in later or not (history := histories.get(name)) or "more_room" in history[0]:
            continue
        if is_gain_from_cut_off_replies(history[0], history[-1]):
            jobs = (e for e in plan.in_order() if name in e.sets.values() and not e.trains)
            if starting_step(earlier := next(jobs), plan, folder) == history[0]["step"]:
                yield eval_set, history[0], replace(job, weights=earlier.weights)


def with_more_room(limits: "EpisodeLimits", context_length: int) -> "EpisodeLimits":
    total = min(MORE_ROOM * limits.max_total_tokens, context_length)
    reply = min(MORE_ROOM * limits.sampling.max_new_tokens, total)
    sampling = replace(limits.sampling, max_new_tokens=reply)
    return replace(limits, sampling=sampling, max_total_tokens=total, save_state=None)


def cut_off_episodes(saved: list[Rollout]) -> dict[str, set[int]]:
    """The numbers of those episodes, by task."""
    episodes: dict[str, set[int]] = {}
    for rollout in saved:
        if rollout.truncated:
            episodes.setdefault(rollout.task_id, set()).add(rollout.sample)
    return episodes


def more_room_record(
    first: Evaluation, saved: list[Rollout], again: list[Group], limits: "EpisodeLimits"
) -> Evaluation:
    """The first evaluation's rewards, with those of the episodes that ran again in their place."""
    new = {(r.task_id, r.sample, r.seat): r for group in again for r in group.rollouts}
    rollouts = [new.get((r.task_id, r.sample, r.seat), r) for r in saved]
    settle_rollouts(rollouts)
    groups = [Group(list(own)) for _, own in groupby(rollouts, lambda each: each.task_id)]
    return {
        **{key: first[key] for key in ("set", "stage", "step")},
        "max_new_tokens": limits.sampling.max_new_tokens,
        "sampled": len(new),
        "cut_off": sum(each.truncated for each in new.values()),
        **rewards_record(groups),
    }
