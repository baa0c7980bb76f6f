"""Explains, from their saved rollouts, why a stage's last steps had nothing to learn from."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean

from orchestrator.records import OVERLONG_PENALTY, Group, Rollout, rewards_differ, split_by_seat
from orchestrator.store.results import Line, ResultFiles

STEPS_READ = 10
"""How many steps' rollouts are read from each part of the stage."""
NEARLY_ALL = 0.9


class NoSignal:
    """The steps without signal with which a stage's metrics end."""

    def __init__(self, metrics: Sequence[Line], results: ResultFiles) -> None:
        self._results = results
        start = max(
            (line["step"] for line in metrics if not line.get("no_signal_steps")), default=0
        )
        self.steps = metrics[start:]
        self._groups = self._read([s for s in self.steps if s["error_rate"] != 1][-STEPS_READ:])
        self._rollouts = [rollout for group in self._groups for rollout in group.scored]
        taught = [line for line in metrics[:start] if not line.get("no_signal_steps")]
        ends = taught[:STEPS_READ] + taught[STEPS_READ:][-STEPS_READ:]
        self._earlier = [rollout for group in self._read(ends) for rollout in group.scored]

    @property
    def is_solved(self) -> bool:
        """Whether the stage has learned to get the best reward. No grader declares its range, so
        this goes by the rewards that the stage has seen, in each environment."""
        before, now = _rewards(self._earlier), _rewards(self._rollouts)
        everywhere = [reward for rewards in before.values() for reward in rewards]
        if self._is_masked or not now or not rewards_differ(everywhere):
            return False
        for name, rewards in now.items():
            seen = [*(before[name] if rewards_differ(before[name]) else everywhere), *rewards]
            if fmean(rewards) < min(seen) + NEARLY_ALL * (max(seen) - min(seen)):
                return False
        return True

    @property
    def reward(self) -> float:
        return fmean(Group(self._rollouts).rewards)

    @property
    def graders_at_zero(self) -> list[str]:
        """Those that gave no reply anything else, before or during these steps."""
        scores = [each.grade.components for each in (*self._earlier, *self._rollouts)]
        names = {name for own in scores for name in own} - {OVERLONG_PENALTY}
        return sorted(name for name in names if not any(own.get(name) for own in scores))

    def causes(self) -> Iterator[str]:
        """Yields each cause that the rollouts show, with what to change."""
        rollouts, rewards = self._rollouts, Group(self._rollouts).rewards
        if not rollouts:
            return
        if (cut_off := fmean(each.truncated for each in rollouts)) >= NEARLY_ALL:
            yield (
                f"{cut_off:.0%} of the replies were cut off by a token limit. Raise "
                "rollout.max_new_tokens, or ask for shorter replies."
            )
        if (same := fmean(map(_has_identical_replies, self._groups))) >= NEARLY_ALL:
            yield (
                f"In {same:.0%} of the groups, the replies were identical. Raise "
                "rollout.temperature or rollout.top_p. If training made them so, lower "
                "training.learning_rate, or set algorithm.entropy_coef."
            )
        if self._is_masked:
            yield (
                "The rollouts whose rewards differed were all masked out of the loss. Check "
                "algorithm.mask_truncated, the importance masks and rollout.max_staleness."
            )
        elif fmean(each.grade.is_skipped for each in rollouts) >= NEARLY_ALL:
            yield "No grader applied to the replies. Make a reward function return a number."
        elif any(each.grade.relative is not None for each in rollouts):
            yield (
                "The relative scores were equal within each group. If the replies differ, make "
                "the rubric or the function tell them apart."
            )
        elif len({each.seat for each in rollouts}) > 1:
            yield (
                "Within each group, every seat always got the same reward, so self-play has "
                "settled. The last evaluation shows whether it plays well. If not, vary how the "
                "episodes start, or set algorithm.entropy_coef."
            )
        elif rewards_differ(rewards):
            yield (
                f"The reward depended only on the task, and was {self.reward:.3g} on average. "
                "Check that the graders read the reply, and add tasks that the model solves "
                "only sometimes."
            )
        elif rewards[0] <= 0:
            yield (
                f"Every reply got the reward {rewards[0]:g}, so it seems that all were wrong. "
                "Check that the graders read the model's format. Then give partial credit, raise "
                "rollout.group_size, or begin with easier tasks or an sft stage."
            )
        else:
            yield (
                f"The reward was constant: every reply got {rewards[0]:g}. If that is the best, "
                "use harder tasks. If not, make the graders tell better replies from worse."
            )

    @property
    def _is_masked(self) -> bool:
        return any(group.has_signal for group in self._groups)

    def _read(self, steps: Sequence[Line]) -> list[Group]:
        groups = defaultdict(list)
        for line in steps:
            for saved in self._results.training_rollouts(line["stage"], line["step"]):
                groups[line["step"], saved["group"]].append(_without_penalty(saved))
        return split_by_seat(map(Group, groups.values()))


def _without_penalty(saved: Line) -> Rollout:
    """To avoid the overlong penalty solves no task."""
    rollout = Rollout.from_saved(saved)
    if penalty := rollout.grade.components.get(OVERLONG_PENALTY):
        rollout.grade = rollout.grade.plus(OVERLONG_PENALTY, -penalty)
    return rollout


def _rewards(rollouts: Sequence[Rollout]) -> defaultdict[str, list[float]]:
    rewards = defaultdict(list)
    for rollout in rollouts:
        rewards[rollout.environment].append(rollout.grade.absolute or 0.0)
    return rewards


def _has_identical_replies(group: Group) -> bool:
    replies = [tuple(turn.text for turn in rollout.turns) for rollout in group.rollouts]
    return len(replies) > 1 and len(set(replies)) == 1
