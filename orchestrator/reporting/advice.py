"""Chooses a finding's advice from what its rollouts show."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from statistics import fmean

from orchestrator.records import OVERLONG_PENALTY, Group, Rollout, rewards_differ

NEAR_AN_END = 0.1
"""A mean reward within this share of 0, or of the full reward, counts as that."""
EASIER = "give partial credit, raise rollout.group_size, or begin with easier tasks or an sft stage"


def for_no_signal(rollouts: Sequence[Rollout], reward: float, full_reward: float) -> str:
    def most(is_so: Callable[[Rollout], object]) -> bool:
        return 2 * sum(1 for each in rollouts if is_so(each)) > len(rollouts)

    if reward >= (1 - NEAR_AN_END) * full_reward:
        return (
            "If that is the best reward there is, the tasks are too easy: use harder ones, or set "
            "rollout.curriculum or algorithm.dynamic_sampling. Read some replies, to see that no "
            "grader was gamed."
        )
    if most(lambda each: each.truncated):
        return (
            "Most replies were cut off, so raise rollout.max_new_tokens, or ask for shorter "
            f"replies. If that does not help, {EASIER}."
        )
    if most(lambda each: each.grade.status == "failed"):
        return f"Most replies failed. {for_failures(rollouts, '')}"
    if most(lambda r: r.has_no_answer or r.grade.unreadable_components):
        return f"The graders could not read most replies. {for_unreadable('')}"
    if reward <= NEAR_AN_END * full_reward:
        return (
            "Almost no reply earns anything. Check that the graders read the model's format. "
            f"Then {EASIER}."
        )
    if rewards_differ(Group(list(rollouts)).rewards):
        return (
            "The reward differs only between tasks. Raise rollout.temperature or "
            "rollout.group_size, or set rollout.curriculum or algorithm.dynamic_sampling."
        )
    return f"Every reply earns the same part of the reward, and none the rest. So {EASIER}."


def for_truncation(rollouts: Sequence[Rollout], full_reward: float) -> str:
    cut_off = Group([each for each in rollouts if each.truncated]).rewards
    if cut_off and fmean(cut_off) >= (1 - NEAR_AN_END) * full_reward:
        return (
            "They earn a high reward even so, and nothing teaches the model to stop. End them with "
            "rollout.stop, or teach brevity with algorithm.overlong_penalty. Raise "
            "rollout.max_new_tokens only if the rest of a reply matters."
        )
    if any(each.grade.components.get(OVERLONG_PENALTY) for each in rollouts):
        return (
            "The overlong penalty has not made them short enough. Raise rollout.max_new_tokens, "
            "or ask for shorter replies."
        )
    return "Raise rollout.max_new_tokens, or teach brevity with algorithm.overlong_penalty."


def for_unreadable(options: str) -> str:
    """`options` are those with which `rlrun show` finds the replies."""
    return (
        f"Read them with `rlrun show RUN{options} --worst`. Then state the form of the answer in "
        "the prompt, make the grader accept the model's form, or teach it with an sft stage."
    )


def for_failures(rollouts: Iterable[Rollout], options: str) -> str:
    fixes = Counter(_fix(each) for each in rollouts if each.grade.status == "failed")
    unknown = "make the grader handle them, or raise the limit that they reach"
    fix = max(fixes, key=fixes.__getitem__, default=None) or unknown
    return (
        f"Read them with `rlrun show RUN{options} --status failed`. If they deserve a better "
        f"score, {fix}."
    )


def _fix(failed: Rollout) -> str | None:
    if failed.stop_reason == "timeout":
        return "raise rollout.timeout_s"
    if failed.truncated:
        return (
            "raise rollout.max_new_tokens, since most were cut off, or make the grader handle that"
        )
    if not failed.grade.traceback:
        return None
    if names := failed.grade.failed_components:
        return f"make the grader {names[0]} return a score for them, where it now raises"
    return "make the environment handle them, where it now raises"
