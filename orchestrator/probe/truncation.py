"""Finds the length that replies need, and whether the token limit is a fault."""

import math
from contextlib import suppress
from dataclasses import replace
from statistics import fmean
from typing import Any

from orchestrator.data.prompts import RowError
from orchestrator.data.sft import is_trained_on, sft_messages
from orchestrator.planning.episodes import longest_episode
from orchestrator.planning.placement import samples_in_driver
from orchestrator.probe.figures import MOST_REPLIES, mean_reward, tokens_needed, truncated_rate
from orchestrator.probe.sampling import sample_again
from orchestrator.probe.signal import groups_with_signal, passes
from orchestrator.probe.stage import Sample, StageProbe
from orchestrator.reporting.confidence_intervals import mean_interval
from orchestrator.reporting.findings import TRUNCATED_RATE
from orchestrator.reporting.text import number
from orchestrator.stages.sft import SftStage

MORE_ROOM = 4
LEAST_ROOM = 128
"""The replies of an episode share this many tokens, since each turn adds to the probe's time."""
NEARLY_ALL, FEW = 0.95, 0.25
MARGIN, ROUND_TO = 1.25, 16
DEMONSTRATIONS_READ = 32


async def sample_with_room(stage: StageProbe, sample: Sample) -> None:
    """Samples the tasks whose replies were cut off with a higher limit. It raises that once more if
    the stage cannot learn as it is, and most replies still do not end."""
    rate = truncated_rate(sample)
    if rate <= 1 - MOST_REPLIES:
        return
    if not stage.has_own_weights and (rate < 1 or _demonstrated_lengths(stage)):
        return
    pairs = zip(sample.tasks, sample.groups, strict=True)
    tasks = [task for task, group in pairs if any(each.truncated for each in group.rollouts)]
    limits, total = sample.limits, _longest_possible(stage)
    episodes = len(sample.groups) * sample.group_size
    least = LEAST_ROOM * episodes // max(sum(len(r.turns) for r in sample.rollouts), episodes)
    for _ in range(2 if stage.has_own_weights and _is_stuck(stage, sample) else 1):
        now = limits.sampling.max_new_tokens
        room = min(max(MORE_ROOM * now, least), total - _longest_prompt(stage, sample))
        if room <= now and total <= limits.max_total_tokens:
            return
        sampling = replace(limits.sampling, max_new_tokens=max(room, now))
        limits = replace(limits, sampling=sampling, max_total_tokens=total)
        again = await sample_again(stage, sample, tasks, limits)
        if not any(each.turns for each in again.rollouts):  # an endpoint may refuse such a limit
            return
        sample.with_room = again
        if truncated_rate(again) <= TRUNCATED_RATE:
            return


def report_truncation(stage: StageProbe, sample: Sample, may_stop: bool) -> None:
    """Most replies may be cut off in a run that learns, as when it continues a text or is to teach
    brevity. So the limit stops a run only if it cuts off nearly all, and that costs the reward."""
    rate, room = truncated_rate(sample), sample.with_room
    is_graded = not sample.config or sample.config.has_rewards
    if not is_graded:
        return
    if not stage.has_own_weights and not _room_pays(stage, sample):
        _report_cut_demonstrations(stage, sample)
        return
    if rate <= TRUNCATED_RATE:
        _report_cut_evaluation(stage, sample)
        return
    evidence = (
        f"On {sample.name}, {rate:.0%} of the replies were cut off by a token limit, so the "
        "graders saw them unfinished."
    )
    key = f"{sample.table}.max_new_tokens"
    suggested = _higher_limits(stage, sample, room) if room else {}
    if room:
        evidence += (
            f" With {room.limits.sampling.max_new_tokens:,} tokens, {truncated_rate(room):.0%} "
            f"were cut off, and the mean reward was {number(mean_reward(room.rollouts))} against "
            f"{number(mean_reward(sample.rollouts))}."
        )
    stops = may_stop and stage.has_own_weights and is_cut_short(stage, sample)
    if room and not suggested:
        advice = (
            "Most do not end with more room either. That is harmless if the model continues a "
            "text, or the graders need only a reply's start. If not, ask for shorter replies, set "
            f"{sample.table}.stop, or raise {key}."
        )
    elif stops or not stage.job.trains:
        advice = f"Raise {key}, or ask for shorter replies."
    elif room and (mean_reward(room.rollouts) or 0) <= (mean_reward(sample.rollouts) or 0):
        advice = f"That is harmless if the graders need only a reply's start. If not, raise {key}."
    else:
        advice = f"Raise {key}, or much of what the model learns may only be to end sooner."
    stage.report(
        "mostly_truncated",
        "Mostly truncated",
        evidence,
        advice,
        stops=stops,
        environment=sample.name,
        suggested=suggested,
    )


def _report_cut_evaluation(stage: StageProbe, sample: Sample) -> None:
    """The evaluation may have a lower limit than the one that training's replies end within."""
    limit, own = stage.settings.evaluation.max_new_tokens, sample.limits.sampling.max_new_tokens
    is_evaluated = sample.is_training and sample.config and sample.config.is_evaluated
    if is_evaluated and limit and (median := tokens_needed(sample, 0.5) or 0) > limit:
        stage.report(
            "mostly_truncated",
            "Mostly truncated in the evaluation",
            f"On {sample.name}, half of the replies take {median:,} tokens or more, and the "
            f"evaluation cuts them off at {limit:,}.",
            "Raise evaluation.max_new_tokens, or the verdict will mostly measure brevity.",
            environment=sample.name,
            suggested={"evaluation.max_new_tokens": own},
        )


def _report_cut_demonstrations(stage: StageProbe, sample: Sample) -> None:
    """After SFT, replies will be about as long as its rows. It only warns, since those rows may be
    of other tasks."""
    lengths, limit = _demonstrated_lengths(stage), sample.limits.sampling.max_new_tokens
    if not lengths or min(lengths) <= limit or truncated_rate(sample) <= TRUNCATED_RATE:
        return
    room = stage.resources.context_length - _longest_prompt(stage, sample)
    higher = min(_with_margin(max(lengths)), room)
    stage.report(
        "mostly_truncated",
        "Mostly truncated",
        f"On {sample.name}, the limit of {limit:,} tokens cuts off {truncated_rate(sample):.0%} of "
        f"the base model's replies, and the replies that SFT will teach take {min(lengths):,} to "
        f"{max(lengths):,}.",
        "Raise rollout.max_new_tokens.",
        environment=sample.name,
        suggested={"rollout.max_new_tokens": higher} if higher > limit else {},
    )


def _demonstrated_lengths(stage: StageProbe) -> list[int]:
    """If SFT will make the stage's weights, the longest reply of each of its first rows."""
    plan = stage.resources.plan
    planned = plan.job_named(stage.job.name)
    if not (earlier := planned and plan.job_named(planned.weights)):
        return []
    resources = stage.resources.run.for_stage(earlier.stage)
    if not isinstance(resources.stage, SftStage) or resources.is_waiting:
        return []
    lengths = []
    for row in resources.stage.dataset(resources).train[:DEMONSTRATIONS_READ]:
        with suppress(RowError):  # the stage leaves such a row out
            texts = (each["content"] or "" for each in filter(is_trained_on, sft_messages(row)))
            lengths.append(1 + max(map(len, map(resources.renderer.encode, texts)), default=0))
    return lengths


def is_cut_short(stage: StageProbe, sample: Sample) -> bool:
    """Whether nearly every reply is cut off and that leaves no signal, or every one is and that
    costs most of the reward."""
    rate = truncated_rate(sample)
    return (rate >= NEARLY_ALL and _is_stuck(stage, sample)) or _room_pays(stage, sample)


def _is_stuck(stage: StageProbe, sample: Sample) -> bool:
    """Whether no group has signal, for another reason than that every reply earns its reward."""
    signals = groups_with_signal(stage, sample)
    if signals is None or any(signals):
        return False
    passed = passes(stage, sample)
    return not (stage.job.trains and passed and all(map(all, passed)))


def _room_pays(stage: StageProbe, sample: Sample) -> bool:
    """Whether no reply ends as it is, and with more room most do, and earn twice as much. The few
    replies with room need not prove that if few groups have signal anyway."""
    room = sample.with_room
    if not room or truncated_rate(sample) < 1 or truncated_rate(room) > TRUNCATED_RATE:
        return False
    short, long = (
        [r.grade.absolute or 0.0 for g in s.groups for r in g.scored] for s in (sample, room)
    )
    if not (short and long and (interval := mean_interval(long))):
        return False
    lowest, before, after = min(*short, *long), fmean(short), fmean(long)
    is_clear = interval[0] > before and truncated_rate(room) <= FEW
    is_scarce = fmean(groups_with_signal(stage, sample) or [True]) <= FEW
    return after - lowest > 2 * (before - lowest) and (is_clear or is_scarce)


def _higher_limits(stage: StageProbe, sample: Sample, room: Sample) -> dict[str, Any]:
    """The settings with which most replies end, in training and in the evaluation."""
    if truncated_rate(room) > TRUNCATED_RATE:
        return {}
    settings, tried = stage.settings, room.limits.sampling.max_new_tokens
    needed = tokens_needed(room, MOST_REPLIES) or tried
    limit, suggested = min(_with_margin(needed), tried), {}
    if limit > sample.limits.sampling.max_new_tokens:
        suggested[f"{sample.table}.max_new_tokens"] = limit
        if sample.is_training and (settings.evaluation.max_new_tokens or 0) < limit:
            suggested["evaluation.max_new_tokens"] = limit
    if total := settings.rollout.max_total_tokens:
        seen = (len(each.token_ids) for rollout in room.rollouts for each in rollout.segments)
        longest = max(_longest_prompt(stage, sample) + limit, *seen, 0)
        if longest > total:
            wanted = min(_with_margin(longest), room.limits.max_total_tokens)
            suggested["rollout.max_total_tokens"] = wanted
    return suggested


def _with_margin(tokens: int) -> int:
    return math.ceil(MARGIN * tokens / ROUND_TO) * ROUND_TO


def _longest_possible(stage: StageProbe) -> int:
    """The most tokens that the engine takes. A server is started for the config's own limits."""
    settings = stage.settings
    is_server = not (samples_in_driver(settings) or settings.topology.is_remote)
    return (is_server and longest_episode(settings)) or stage.resources.context_length


def _longest_prompt(stage: StageProbe, sample: Sample) -> int:
    """A limit that does not fit beside every prompt would be refused by preflight."""
    checked = stage.resources.longest_first_turn - sample.limits.sampling.max_new_tokens
    seen = (len(r.segments[0].prompt_token_ids) for r in sample.rollouts if r.segments)
    return max(checked, stage.settings.rollout.max_prompt_tokens or 0, *seen)
