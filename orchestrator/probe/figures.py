"""The figures of a sample: its signal, pass rates, failures and lengths."""

import math
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any

from orchestrator.probe.signal import groups_with_signal, passes
from orchestrator.probe.stage import Sample, StageProbe
from orchestrator.records import Rollout
from orchestrator.reporting.confidence_intervals import mean_interval
from orchestrator.reporting.metrics import rollout_metrics

MOST_REPLIES = 0.9
SHARED_METRICS = ("rollouts", "components", "truncated_rate", "failure_rate", "error_rate")


def sample_figures(stage: StageProbe, sample: Sample) -> dict[str, Any]:
    metrics, signals = rollout_metrics(sample.groups), groups_with_signal(stage, sample)
    passed, room = passes(stage, sample) or [], sample.with_room
    return {
        "name": sample.name,
        "tasks": "training" if sample.is_training else "held-out",
        "groups": len(sample.groups),
        "group_size": sample.group_size,
        **{key: metrics[key] for key in (*SHARED_METRICS, "turns_mean")},
        "reward_mean": mean_reward(sample.rollouts),
        "signal_rate": _mean(signals or ()),
        "signal_ci95": mean_interval(list(map(float, signals))) if signals else None,
        "pass_rate": _mean(each for own in passed for each in own),
        "any_pass_rate": _mean(map(any, passed)),
        "all_pass_rate": _mean(map(all, passed)),
        **_lengths(sample),
        "with_room": room and _lengths(room) | {"reward_mean": mean_reward(room.rollouts)},
    }


def _lengths(sample: Sample) -> dict[str, Any]:
    return {
        "max_new_tokens": sample.limits.sampling.max_new_tokens,
        "truncated_rate": truncated_rate(sample),
        "median_tokens": tokens_needed(sample, 0.5),
        "tokens_needed": tokens_needed(sample, MOST_REPLIES),
    }


def tokens_needed(sample: Sample, share: float) -> int | None:
    """The limit within which this share of the rollouts end each of their replies. None if too many
    were cut off to tell."""
    lengths = sorted(
        math.inf if each.truncated else max(turn.token_count for turn in each.turns)
        for each in sample.rollouts
        if each.turns
    )
    needed = lengths[math.ceil(share * len(lengths)) - 1] if lengths else math.inf
    return None if needed == math.inf else int(needed)


def truncated_rate(sample: Sample) -> float:
    return _mean(each.truncated for each in sample.rollouts if each.turns) or 0.0


def mean_reward(rollouts: Sequence[Rollout]) -> float | None:
    """It leaves out relative scores, whose mean says nothing of the model."""
    return _mean(reward for each in rollouts if (reward := each.grade.absolute) is not None)


def _mean(values: Iterable[float]) -> float | None:
    values = list(values)
    return fmean(values) if values else None
