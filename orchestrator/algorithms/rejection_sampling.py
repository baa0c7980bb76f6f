"""Decides which of a task's sampled episodes become rows: the best ones for SFT, and the best with
the worst as a preference pair."""

import json
import math
from array import array
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby, islice, pairwise
from typing import Any, Self

from orchestrator.config.environment import EnvironmentConfig
from orchestrator.config.graders import OWN_REWARD, GraderConfig, without_relative
from orchestrator.data.prompts import RowError
from orchestrator.data.sft import SAMPLED_TOKEN_IDS, is_trained_on, sft_messages
from orchestrator.records import Message, Rollout, Task, rewards_differ
from orchestrator.redaction import redact_data
from orchestrator.store.files import fields_of

Row = dict[str, Any]

FULL_SCORE = 1.0
ROUNDING = 1e-9
FEW_LEVELS = 3
"""Rewards with no more distinct values than this are marks, such as wrong, well formed and right.
The highest that was seen may then still be a wrong answer's."""
WIDE_GAP = 0.25
"""A gap between rewards of over this share of their range is taken to part right from wrong, as
when one function adds a small bonus to its check of the answer."""


@dataclass(frozen=True)
class Candidate:
    """An episode that may become a row."""

    rollout: Rollout
    positions: list[int]
    """For each turn, the index of its message. A prompt may have assistant messages of its own."""
    token_ids: list[list[int]]
    """What was sampled in each turn. Empty if the engine gives no tokens."""

    @staticmethod
    def to_saved(rollout: Rollout) -> Row:
        """The rollout as a run saves it, and where its replies are."""
        # Only text is redacted, and the tokens would still spell the secret.
        segments = rollout.segments if redact_data(rollout.messages) == rollout.messages else []
        return fields_of(rollout) | {"segments": segments, "replies": _reply_positions(rollout)}

    @classmethod
    def from_saved(cls, saved: Row) -> Self:
        rollout = Rollout.from_saved(saved)
        rollout.tools = saved["tools"]
        for turn, position in zip(rollout.turns, saved["replies"], strict=True):
            turn.message = rollout.messages[position]
        sampled = (
            token
            for each in saved["segments"]
            for token, is_sampled in zip(each["response_token_ids"], each["loss_mask"], strict=True)
            if is_sampled
        )
        ids = [list(islice(sampled, turn.token_count)) for turn in rollout.turns]
        return cls(rollout, saved["replies"], ids if all(ids) else [])

    @property
    def reward(self) -> float:
        return self.rollout.grade.reward or 0.0

    @property
    def absolute_reward(self) -> float:
        """Relative scores rank a task's replies, but cannot say which of them are right."""
        return self.rollout.grade.absolute or 0.0

    @property
    def scores(self) -> dict[str, float]:
        """By grader, with the whole of the environment's own reward as one more."""
        own = self.rollout.own_grade
        given = {OWN_REWARD: own.absolute or 0.0} if own else {}
        return self.rollout.grade.components | given

    @property
    def is_scored(self) -> bool:
        return self.rollout.grade.reward is not None

    @property
    def has_own_score(self) -> bool:
        """A failed or skipped reply only takes the lowest reward of those beside it."""
        return self.rollout.grade.status == "ok" and not self.rollout.grade.is_skipped

    @cached_property
    def conversations(self) -> list[Row]:
        """A row for SFT from each context, up to its last reply. An episode has several contexts
        if its environment resets the conversation."""
        rollout, rows = self.rollout, []
        for start, own in groupby(enumerate(rollout.turns), lambda each: each[1].context_start):
            turns = [number for number, _ in own]
            replies = [self.positions[number] for number in turns]
            messages = [
                each | {"weight": 0} if each["role"] == "assistant" and n not in replies else each
                for n, each in enumerate(rollout.messages[start : replies[-1] + 1], start)
            ]
            row: Row = {"messages": messages, **({"tools": rollout.tools} if rollout.tools else {})}
            if self.token_ids:
                row[SAMPLED_TOKEN_IDS] = [self.token_ids[number] for number in turns]
            rows.append(row)
        return rows

    @property
    def replies(self) -> list[Message]:
        return [self.rollout.messages[position] for position in self.positions]

    @cached_property
    def wording(self) -> str:
        """Is equal for two episodes whose replies differ only in their calls' ids, or in the white
        space at their ends."""
        turns = [
            (turn.thinking, turn.answer, [(call.name, call.arguments) for call in turn.tool_calls])
            for turn in self.rollout.turns
        ]
        return json.dumps(turns, sort_keys=True)

    @property
    def is_readable(self) -> bool:
        try:
            return all(sft_messages(Task("", row)) for row in self.conversations)
        except RowError:
            return False

    def flaw(self, allows_cut_off: bool) -> str | None:
        """Why the episode must not be learned from, whatever its reward is."""
        rollout, turns = self.rollout, self.rollout.turns
        is_cut_off = rollout.truncated or rollout.stop_reason == "max_turns"
        flaws = {
            "outage": not self.is_scored,
            "failed": rollout.grade.status == "failed",
            "skipped": rollout.grade.is_skipped,
            "cut_off": is_cut_off and not allows_cut_off,
            "unfinished": any(turn.has_unfinished_thinking for turn in turns),
            "malformed_call": any(call.fault for turn in turns for call in turn.tool_calls),
            "empty": not (turns and all(turn.answer or turn.tool_calls for turn in turns)),
        }
        found = next((name for name, has_it in flaws.items() if has_it), None)
        return found or (None if self.is_readable else "unreadable")


def _reply_positions(rollout: Rollout) -> list[int]:
    """Searches from the end, since a prompt's example may equal a reply."""
    positions, end = [], len(rollout.messages)
    for _, own in groupby(reversed(rollout.turns), lambda turn: turn.context_start):
        for turn in own:
            end = next(n for n in reversed(range(end)) if rollout.messages[n] == turn.message)
            positions.append(end)
        end = turn.context_start  # a new context may repeat the replies of the one before
    return positions[::-1]


# What counts as a pass


@dataclass
class Spread:
    """The range of some scores, and their distinct values if those are few."""

    lowest: float = math.inf
    highest: float = -math.inf
    levels: set[float] = field(default_factory=set)

    def add(self, score: float) -> None:
        self.lowest, self.highest = min(self.lowest, score), max(self.highest, score)
        if len(self.levels) <= FEW_LEVELS:
            self.levels.add(round(score, 9))

    @property
    def is_pass_or_fail(self) -> bool:
        """A grader whose best is below a full score gives a bonus, unless it never gave any."""
        return len(self.levels) <= 2 and not 0 < self.highest < FULL_SCORE


@dataclass
class SeenScores:
    """The scores of all the samples of one environment."""

    rewards: Spread = field(default_factory=Spread)
    graders: dict[str, Spread] = field(default_factory=lambda: defaultdict(Spread))
    has_own_reward: bool = False
    """Whether the environment gave a reward, if it is of a kind that can."""
    _every_reward: "array[float]" = field(default_factory=lambda: array("d"))

    def add(self, candidate: Candidate) -> None:
        if candidate.has_own_score:
            own = candidate.rollout.own_grade
            self.has_own_reward |= not (own and own.is_skipped)
            self.rewards.add(candidate.absolute_reward)
            self._every_reward.append(candidate.absolute_reward)
            for name, score in candidate.scores.items():
                self.graders[name].add(score)

    def highest_gap(self) -> float | None:
        """The middle of the highest wide gap between the rewards, if they have one."""
        wide = WIDE_GAP * (self.rewards.highest - self.rewards.lowest) + ROUNDING
        neighbours = pairwise(sorted(self._every_reward, reverse=True))
        return next(((high + low) / 2 for high, low in neighbours if high - low > wide), None)


@dataclass(frozen=True)
class PassRule:
    """Tells right replies from wrong ones. With neither field set, rewards only rank replies."""

    min_reward: float | None = None
    min_scores: Mapping[str, float] = field(default_factory=dict)
    """By grader. `min_reward` then applies only to a reply that none of them has scored."""
    is_estimated: bool = False
    """Whether the rule is guessed from the rewards that were seen, for want of a pass mark."""

    @classmethod
    def inferred(cls, environment: EnvironmentConfig, seen: SeenScores) -> Self:
        """The rule for a config that states none. A reward of 1 would not do: a bonus for format
        can lift a wrong answer to it, and a penalty for length keeps a right one below it."""
        weighted = [each for each in without_relative(environment.graders) if each.weight]
        # Before any sample, an environment that may have a reward of its own is taken to have one.
        has_own = environment.has_own_reward and (not seen.rewards.levels or seen.has_own_reward)
        if has_own and not environment.graders:
            return cls(FULL_SCORE)
        if has_own:
            checkers = (e.name or e.kind for e in weighted if e.weight > 0 and e.checks_answer)
            return cls(FULL_SCORE, dict.fromkeys([OWN_REWARD, *checkers], FULL_SCORE))
        if all(each.checks_answer is False for each in weighted):
            return cls()
        rewarding = {each.name or each.kind: each for each in weighted if each.weight > 0}
        checks = {name: FULL_SCORE for name, each in rewarding.items() if each.checks_answer}
        if checks := checks or _pass_or_fail_graders(rewarding, seen):
            return cls(FULL_SCORE, checks)
        rewards = seen.rewards
        if len(rewards.levels) <= FEW_LEVELS:
            return cls(FULL_SCORE)
        mark = FULL_SCORE if rewards.highest == FULL_SCORE else seen.highest_gap()
        return cls(mark, is_estimated=True)

    @property
    def only_ranks(self) -> bool:
        return self.min_reward is None

    def passes(self, candidate: Candidate) -> bool:
        is_unfinished = any(turn.has_unfinished_thinking for turn in candidate.rollout.turns[-1:])
        return candidate.has_own_score and not is_unfinished and self._is_met(candidate)

    def _is_met(self, candidate: Candidate) -> bool:
        scores = candidate.scores
        if checked := [name for name in self.min_scores if name in scores]:
            return all(scores[name] >= self.min_scores[name] - ROUNDING for name in checked)
        return self.min_reward is None or candidate.absolute_reward >= self.min_reward - ROUNDING


def _pass_or_fail_graders(
    graders: Mapping[str, GraderConfig], seen: SeenScores
) -> dict[str, float]:
    """Of the graders that may or may not check the answer, takes those that can add the most to
    the reward. If their scores say pass or fail, returns the score of a pass for each."""
    spreads = {
        name: seen.graders[name]
        for name, each in graders.items()
        if each.checks_answer is None and name in seen.graders
    }
    best = {
        name: max(spread.highest, FULL_SCORE) if spread.is_pass_or_fail else spread.highest
        for name, spread in spreads.items()
    }
    worth = {name: graders[name].weight * score for name, score in best.items()}
    leading = [name for name in worth if worth[name] == max(worth.values())]
    return {name: best[name] for name in leading if spreads[name].is_pass_or_fail}


# Choosing


@dataclass(frozen=True)
class Selection:
    """What one task's episodes give."""

    kept: list[Candidate]
    """The best first."""
    dropped: list[str]
    """The reason for each of the others."""


def select_best(
    candidates: Sequence[Candidate], rule: PassRule, keep: int | None, allows_cut_off: bool
) -> Selection:
    """Equal rewards go in the order of sampling, which favours no length or style."""
    kept: dict[str, Candidate] = {}
    dropped = []
    for each in sorted(candidates, key=lambda each: -each.reward):
        if flaw := each.flaw(allows_cut_off):
            dropped.append(flaw)
        elif not rule.passes(each):
            dropped.append("below_pass")
        elif each.wording in kept:
            dropped.append("duplicate")
        elif len(kept) == keep:
            dropped.append("surplus")
        else:
            kept[each.wording] = each
    return Selection(list(kept.values()), dropped)


def sft_rows(candidate: Candidate, has_rewards: bool) -> Iterator[Row]:
    reward = {"reward": candidate.reward} if has_rewards else {}
    return (_source(candidate) | reward | row for row in candidate.conversations)


def preference_pair(
    chosen: Candidate, candidates: Sequence[Candidate], rule: PassRule, min_gap: float | None
) -> Row | None:
    """Pairs the chosen episode with the worst one, in TRL's conversational format.

    Where graders check the answer, a second right reply that is a little longer is not worse in
    any way worth learning. So by default, the rejected reply must be wrong."""

    def is_worse(other: Candidate) -> bool:
        gap = chosen.reward - other.reward
        if gap <= 0 or not rewards_differ([chosen.reward, other.reward]):
            return False
        if min_gap is not None:
            return gap >= min_gap - ROUNDING
        return not (rule.min_scores and rule.passes(other))

    if not (sides := _sides(chosen)):
        return None
    prompt, reply = sides
    # Of equally bad replies, a finished one is taken, so that pairs differ in more than length.
    for other in sorted(candidates, key=lambda each: (each.reward, each.rollout.truncated)):
        is_usable = other.has_own_score and other.wording != chosen.wording and is_worse(other)
        if is_usable and (own := _sides(other)) and own[0] == prompt:
            tools = {"tools": chosen.rollout.tools} if chosen.rollout.tools else {}
            rewards = {"chosen_reward": chosen.reward, "rejected_reward": other.reward}
            pair = {"prompt": prompt, "chosen": reply, "rejected": own[1]}
            return _source(chosen) | rewards | pair | tools
    return None


def _sides(candidate: Candidate) -> tuple[list[Message], list[Message]] | None:
    """The prompt and what follows it, if the episode is one conversation without empty replies."""
    if len(candidate.conversations) != 1 or not all(map(is_trained_on, candidate.replies)):
        return None
    messages, positions = candidate.rollout.messages, candidate.positions
    prompt = messages[candidate.rollout.turns[0].context_start : positions[0]]
    return (prompt, messages[positions[0] : positions[-1] + 1]) if candidate.is_readable else None


def _source(candidate: Candidate) -> Row:
    rollout = candidate.rollout
    seat = {} if rollout.seat is None else {"seat": rollout.seat}
    return {"environment": rollout.environment, "task_id": rollout.task_id, **seat}
