"""Explains, from their saved rollouts, why a stage's last steps had nothing to learn from."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from heapq import nlargest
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
        last = [line for line in self.steps if line["error_rate"] != 1][-STEPS_READ:]
        self._groups = self._read(last)
        # Groups that had signal were masked, unless dynamic sampling dropped them because only
        # their overlong penalties differed.
        self._is_masked = any(
            self._rewards_differ or not line["components"].get(OVERLONG_PENALTY)
            for line in last
            if line["no_signal_rate"] < 1
        )
        self._rollouts = [rollout for group in self._groups for rollout in group.scored]
        taught = [line for line in metrics[:start] if not line.get("no_signal_steps")]
        later = [line for line in taught[STEPS_READ:] if line["reward_mean"] is not None]
        best = nlargest(STEPS_READ, later, key=lambda line: line["reward_mean"])
        self._earlier = [r for g in self._read(taught[:STEPS_READ] + best) for r in g.scored]

    @property
    def is_solved(self) -> bool:
        """Whether the stage has learned to get the best reward. No grader declares its range, so
        in each environment this takes the best that the stage has seen, and at least a score of 1.
        In doubt it is not solved, since a run that was stopped can be resumed."""
        before, now = _rewards(self._earlier), _rewards(self._rollouts)
        everywhere = [reward for rewards in before.values() for reward in rewards]
        if self._is_masked or self._rewards_differ or not now or not rewards_differ(everywhere):
            return False
        for name, rewards in now.items():
            seen = [*(before[name] if rewards_differ(before[name]) else everywhere), *rewards]
            full = min(1.0, sum(self._weights(name).values()) or 1.0)
            if not is_near_best(fmean(rewards), seen, full):
                return False
        return not self._graders_at_zero

    @property
    def is_settled(self) -> bool:
        """Whether the model has learned against itself, until every game ends alike. No reward
        shows whether it then plays well, so the stage must reach its evaluation."""
        own = defaultdict(set)
        for rollout in self._earlier:
            own[rollout.environment].add(rollout.seat)
        competing = {
            each.environment
            for each in self._earlier
            if rewards_differ(
                [v for s, v in each.seat_rewards.items() if s in own[each.environment]]
            )
        }
        now = {each.environment for each in self._rollouts}
        return bool(now) and now <= competing and not (self._is_masked or self._rewards_differ)

    @property
    def reward(self) -> float:
        return fmean(Group(self._rollouts).rewards)

    def causes(self) -> Iterator[str]:
        """Yields each cause that the rollouts show, with what to change."""
        return causes_in(self._groups, self._is_masked, self._graders_at_zero)

    @property
    def _rewards_differ(self) -> bool:
        return any(group.has_signal for group in self._groups)

    @property
    def _graders_at_zero(self) -> list[str]:
        """Those with a positive weight that gave every reply 0. A penalty whose weight is positive
        is not among them if it was ever incurred."""
        names = set()
        for environment in {each.environment for each in self._rollouts}:
            now, before = (
                [each.grade.components for each in rollouts if each.environment == environment]
                for rollouts in (self._rollouts, self._earlier)
            )
            for name in self._weights(environment):
                is_penalty = any(scores.get(name, 0) < 0 for scores in before)
                if not is_penalty and {scores[name] for scores in now if name in scores} == {0}:
                    names.add(name)
        return sorted(names)

    def _weights(self, environment: str) -> dict[str, float]:
        return positive_weights(saved_weights(self._results), environment, self.steps[-1]["stage"])

    def _read(self, steps: Sequence[Line]) -> list[Group]:
        groups = defaultdict(list)
        for line in steps:
            for saved in self._results.training_rollouts(line["stage"], line["step"]):
                groups[line["step"], saved["group"]].append(_without_penalty(saved))
        return split_by_seat(map(Group, groups.values()))


def is_near_best(reward: float, seen: Sequence[float], full: float) -> bool:
    """Whether a mean reward is nearly the `full` one, and nearly the best of those `seen`."""
    return reward >= max(min(seen) + NEARLY_ALL * (max(seen) - min(seen)), NEARLY_ALL * full)


def saved_weights(results: ResultFiles) -> dict[str, dict[str, float]]:
    """The graders' weights by evaluation set, which are saved with the evaluations."""
    return {line["set"]: line.get("weights", {}) for line in results.evaluations()}


def positive_weights(
    saved: dict[str, dict[str, float]], environment: str, stage: str
) -> dict[str, float]:
    """Those of the stage's own graders for the environment, or else of the run's."""
    weights = saved.get(f"{environment}@{stage}", saved.get(environment, {}))
    return {name: weight for name, weight in weights.items() if weight > 0}


def causes_in(groups: Sequence[Group], is_masked: bool, at_zero: Sequence[str]) -> Iterator[str]:
    """Yields each reason why these groups have no signal, with what to change. `at_zero` names the
    graders that gave every reply 0."""
    rollouts = [rollout for group in groups for rollout in group.scored]
    rewards = Group(rollouts).rewards
    if not rollouts:
        return
    if (cut_off := fmean(each.truncated for each in rollouts)) >= NEARLY_ALL:
        yield (
            f"{cut_off:.0%} of the replies were cut off by a token limit. Raise "
            "rollout.max_new_tokens, or ask for shorter replies."
        )
    if (same := fmean(map(_has_identical_replies, groups))) >= NEARLY_ALL:
        yield (
            f"In {same:.0%} of the groups, the replies were identical. Raise "
            "rollout.temperature or rollout.top_p. If training made them so, lower "
            "training.learning_rate, or set algorithm.entropy_coef."
        )
    if is_masked:
        yield (
            "The rollouts whose rewards differed were all masked out of the loss. Check "
            "algorithm.mask_truncated, the importance masks and rollout.max_staleness."
        )
    elif any(group.has_signal for group in groups):
        yield (
            "The rewards differed, but the graders' scores cancelled out once each was "
            "normalized, or differed only in being None. Give the graders different weights, "
            "or remove algorithm.normalize_graders."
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
            "settled. Check with `rlrun play` that a seat's moves can change its reward. Then "
            "vary how the episodes start, or begin with an sft stage."
        )
    elif rewards_differ(rewards):
        yield (
            f"The reward depended only on the task, and was {fmean(rewards):.3g} on average. "
            "Check that the graders read the reply, and add tasks that the model solves "
            "only sometimes."
        )
    elif rewards[0] > 0 and at_zero:
        yield (
            f"Every reply got the reward {rewards[0]:g}, and none had a score from "
            f"{', '.join(f'`{name}`' for name in at_zero)}. Check that it reads the model's "
            "format. Then give partial credit, or begin with easier tasks or an sft stage."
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
