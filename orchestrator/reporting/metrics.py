"""Computes the metrics of a batch of rollouts."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import compress
from statistics import fmean
from typing import Any

from orchestrator.config.graders import OWN_REWARD
from orchestrator.records import Group, Rollout, split_by_seat

NO_ROLLOUTS = dict.fromkeys(
    ("reward_mean", "clip_fraction", "logprob_gap_max", "logprob_gap_mean", "error_rate",
     "failure_rate", "truncated_rate", "no_signal_rate", "staleness_max")
)  # fmt: skip
"""These nulls give a supervised step the keys that every line of `metrics.jsonl` has."""
PER_ENVIRONMENT = (
    "reward_mean",
    "components",
    "rollouts",
    "error_rate",
    "failure_rate",
    "truncated_rate",
    "turns_mean",
)
"""The metrics that are also reported for each environment."""
ABSOLUTE_REWARD = "absolute_reward_mean"
QUOTED = re.compile(r"""'[^']*'|"[^"]*"|\d+""")


def rollout_metrics(groups: Sequence[Group]) -> dict[str, Any]:
    rollouts = [rollout for group in groups for rollout in group.rollouts]
    scored = [rollout for group in groups for rollout in group.scored]
    failures = sum(rollout.grade.status == "failed" for rollout in rollouts)
    components = defaultdict(list)
    for rollout in scored:
        for name, value in rollout.grade.components.items():
            components[name].append(value)
    for name in components.keys() & {"turns", OWN_REWARD}:  # these are left out where they are 0
        components[name] = [rollout.grade.components.get(name, 0.0) for rollout in scored]
    return {
        "reward_mean": _mean(reward for group in groups for reward in group.rewards),
        "components": {name: fmean(values) for name, values in components.items()},
        "rollouts": len(rollouts),
        "completion_tokens": sum(rollout.token_count for rollout in rollouts),
        "errors": len(rollouts) - len(scored),
        "error_rate": 1 - len(scored) / len(rollouts),
        "failures": failures,
        "failure_rate": failures / len(rollouts),
        "truncated_rate": fmean(rollout.truncated for rollout in rollouts),
        **episode_metrics(rollouts),
        **grader_metrics(rollouts),
    }


def grader_metrics(rollouts: Sequence[Rollout]) -> dict[str, Any]:
    """Only TRL's reward functions cause these, so each is left out where there is nothing."""
    logged = defaultdict(list)
    for rollout in rollouts:
        for name, value in rollout.grade.metrics.items():
            logged[name].append(value)
    found = {
        "skipped": sum(rollout.grade.is_skipped for rollout in rollouts),
        "logged": {name: fmean(values) for name, values in logged.items()},
    }
    return {key: value for key, value in found.items() if value}


def episode_metrics(rollouts: Sequence[Rollout]) -> dict[str, Any]:
    turns = [turn for rollout in rollouts for turn in rollout.turns]
    calls = sum(len(turn.tool_calls) for turn in turns)
    failed = sum(
        errors
        if isinstance(errors := turn.info.get("tool_errors"), int)
        else sum(bool(call.fault) for call in turn.tool_calls)
        for turn in turns
    )
    return {
        "turns_mean": len(turns) / len(rollouts),
        "tool_calls_mean": calls / len(rollouts),
        "tool_error_rate": failed / calls if calls else None,
        "stop_reasons": dict(sorted(Counter(r.stop_reason for r in rollouts).items())),
    }


def training_metrics(
    groups: Sequence[Group], weights_version: int, has_curriculum: bool = False
) -> dict[str, Any]:
    sampled = [rollout for group in groups for rollout in group.rollouts if rollout.turns]
    return rollout_metrics(groups) | {
        **_without_relative_scores(groups),
        "environments": _per_environment(groups),
        **({"seats": seats} if (seats := _per_seat(groups)) else {}),
        **signal_metrics(groups, lambda group: group.has_signal, has_curriculum),
        "staleness_max": max((weights_version - r.weights_version for r in sampled), default=0),
        "entropy": _mean(
            -logprob
            for rollout in sampled
            for segment in rollout.segments
            for logprob in compress(segment.logprobs, segment.loss_mask)
        ),
    }


def _without_relative_scores(groups: Sequence[Group]) -> dict[str, float | None]:
    """The mean of relative scores says nothing of progress, so a step that has any also gives its
    reward without them."""
    grades = [(rollout.grade, group.weight) for group in groups for rollout in group.scored]
    if all(grade.relative is None for grade, _ in grades):
        return {}
    return {ABSOLUTE_REWARD: _weighted_mean([(g.absolute or 0.0, weight) for g, weight in grades])}


def signal_metrics(
    groups: Sequence[Group], has_signal: Callable[[Group], bool], has_curriculum: bool
) -> dict[str, float | None]:
    """A curriculum repeats tasks that are neither easy nor hard, which biases every mean. The
    unbiased ones estimate what the step would have measured without it."""
    lacking = [(not has_signal(group), group.weight) for group in groups]
    metrics: dict[str, float | None] = {"no_signal_rate": _mean(lacks for lacks, _ in lacking)}
    if not has_curriculum:
        return metrics
    return metrics | {
        "repeat_rate": fmean(not group.weight for group in groups),
        "repeat_no_signal_rate": _mean(lacks for lacks, weight in lacking if not weight),
        "unbiased_no_signal_rate": _weighted_mean(lacking),
        "unbiased_reward_mean": _weighted_mean([(r, g.weight) for g in groups for r in g.rewards]),
    }


def reward_key(line: dict[str, Any]) -> str:
    """Names the step's reward that may be compared with that of another step or run."""
    return "unbiased_reward_mean" if "unbiased_reward_mean" in line else "reward_mean"


def by_environment(metrics: Iterable[dict[str, Any]]) -> dict[str, list[dict[str, Any]]]:
    """Returns each environment's metrics by step, or nothing if there is only one."""
    own = defaultdict(list)
    for line in metrics:
        for name, share in line.get("environments", {}).items():
            own[name].append(share | {"step": line["step"]})
    return dict(sorted(own.items())) if len(own) > 1 else {}


def _per_environment(groups: Sequence[Group]) -> dict[str, dict[str, Any]]:
    own = defaultdict(list)
    for group in groups:
        own[group.rollouts[0].environment].append(group)
    metrics = {name: rollout_metrics(own[name]) for name in sorted(own)}
    return {name: {key: each[key] for key in PER_ENVIRONMENT} for name, each in metrics.items()}


def _per_seat(groups: Sequence[Group]) -> dict[str, dict[str, Any]]:
    """The mean reward of zero-sum self-play is 0 whatever is learned, and a seat's is not. A seat
    is named `ENVIRONMENT/SEAT`."""
    own = defaultdict(list)
    for group in split_by_seat(groups):
        if (first := group.rollouts[0]).seat is not None:
            own[f"{first.environment}/{first.seat}"].append(group)
    metrics = {name: rollout_metrics(each) for name, each in own.items()}
    return {name: {key: each[key] for key in PER_ENVIRONMENT} for name, each in metrics.items()}


def by_seat(metrics: Iterable[dict[str, Any]]) -> dict[str, list[dict[str, Any]]]:
    own = defaultdict(list)
    for line in metrics:
        for name, share in line.get("seats", {}).items():
            own[name].append(share | {"step": line["step"]})
    return dict(own)


def commonest_error(groups: Sequence[Group]) -> str:
    return _commonest_cause(groups, "error")


def commonest_failure(groups: Sequence[Group]) -> str:
    return _commonest_cause(groups, "failed")


def _commonest_cause(groups: Sequence[Group], status: str) -> str:
    """Finds the most frequent cause. Those that differ only in what they quote count as one."""
    causes = defaultdict(list)
    for grade in (rollout.grade for group in groups for rollout in group.rollouts):
        if grade.status == status:
            causes[QUOTED.sub("", grade.detail)].append(grade.detail)
    return max(causes.values(), key=len, default=[""])[0]


def _mean(values: Iterable[float]) -> float | None:
    values = list(values)
    return fmean(values) if values else None


def _weighted_mean(pairs: Sequence[tuple[float, int]]) -> float | None:
    total = sum(weight for _, weight in pairs)
    return sum(value * weight for value, weight in pairs) / total if total else None


def is_wasted_step(line: dict[str, Any]) -> bool:
    """Whether every rollout met an outage, or the gradient was not finite."""
    return bool(line["error_rate"] == 1 or line["grad_norm"] is None)
