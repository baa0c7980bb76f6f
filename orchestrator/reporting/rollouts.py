"""Reads, filters and exports a run's saved rollouts, and counts what regrading changed."""

import heapq
import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import count, dropwhile, groupby, islice, pairwise
from typing import Literal

from orchestrator.data.messages import whole_text
from orchestrator.errors import InputError, did_you_mean
from orchestrator.images.messages import Piece, pieces_of
from orchestrator.records import Grade, Image, Message, rewards_differ
from orchestrator.reporting.evaluations import meets_threshold
from orchestrator.store.results import Line
from orchestrator.store.run_folder import RunFolder
from orchestrator.thinking import assistant_parts


def turn_credit(turns: list[Line]) -> Iterator[tuple[str, str]]:
    """Yields `credit_of_turn` for each turn that has a reward or an advantage of its own."""
    for number, turn in enumerate(turns, 1):
        has_own = len(turns) > 1 and (turn.get("reward") or turn.get("advantage"))
        if has_own or turn.get("token_rewards"):
            yield credit_of_turn(number, turn)


def credit_of_turn(number: int, turn: Line) -> tuple[str, str]:
    """A line with the turn's reward and advantage, and a list of its rewarded tokens. The second
    is the model's text."""
    facts = f"turn {number}: reward {turn.get('reward', 0):.3f}"
    facts += "" if turn.get("advantage") is None else f", advantage {turn['advantage']:+.3f}"
    texts = map(repr, turn["token_texts"]) if turn.get("token_texts") else None
    rewards = turn.get("token_rewards") or ()
    named = zip(texts or (f"token {n}" for n in count(1)), rewards, strict=False)
    return facts, ", ".join(f"{name} {reward:+.3g}" for name, reward in named if reward)


def is_cut(rollout: Line) -> bool:
    """Checks whether a token limit cut off any of the rollout's replies."""
    reasons = [rollout["stop_reason"], *(turn["finish_reason"] for turn in rollout["turns"])]
    return "length" in reasons


def conversations(rollout: Line) -> list[list[Message]]:
    """Splits a rollout wherever its conversation was reset. Each part ends with a reply."""
    starts = sorted({turn.get("context_start", 0) for turn in rollout["turns"]})
    parts = (rollout["messages"][start:end] for start, end in pairwise([*starts, None]))
    return [list(dropwhile(_is_no_reply, reversed(part)))[::-1] for part in parts]


def replies(rollout: Line) -> str:
    """Returns a single reply's text, or else the conversation from the first reply on."""
    return _as_text(reply_pieces(rollout))


def reply_pieces(rollout: Line) -> list[Piece]:
    """Like `replies`, with the images of later observations in their places."""
    if len(turns := rollout["turns"]) == 1:
        last: Message = next(dropwhile(_is_no_reply, reversed(rollout["messages"])), {})
        return [text_of(last) if last.get("reasoning_content") else str(turns[0]["text"])]
    pieces: list[Piece] = []
    for message in dropwhile(_is_no_reply, rollout["messages"]):
        pieces += ["\n" * bool(pieces), f"{message['role']}: ", *shown_pieces(message)]
    runs = groupby(pieces, lambda each: isinstance(each, str))
    return [each for is_text, run in runs for each in ([_as_text(run)] if is_text else run)]


def image_label(image: Image) -> str:
    """The start of the hash tells images apart, and finds the file in `images/`."""
    return f"[image {image.width}x{image.height} {image.sha256[:8]}]"


def shown_pieces(message: Message) -> list[Piece]:
    """Like `text_of`, with the images in their places. A reply has none."""
    return pieces_of(message) if message.get("images") else [text_of(message)]


def _as_text(pieces: Iterable[Piece]) -> str:
    return "".join(each if isinstance(each, str) else image_label(each) for each in pieces)


def text_of(message: Message) -> str:
    """Returns a message as text. Tool calls and other structured content become JSON."""
    if message.get("images"):
        message = message | {"content": _as_text(pieces_of(message))}
    calls = [call.get("function", call) for call in message.get("tool_calls") or ()]
    return "\n".join(
        part if isinstance(part, str) else json.dumps(part, ensure_ascii=False)
        for part in (whole_text(message), *calls)
        if part
    )


def _is_no_reply(message: Message) -> bool:
    return bool(message["role"] != "assistant")


@dataclass(frozen=True)
class RolloutFilter:
    """The options of `rlrun show` and `rlrun regrade` that select rollouts."""

    set_name: str | None = None
    """None selects the training rollouts, or every set's in a run without training."""
    stage: str | None = None
    steps: range | None = None
    task: str | None = None
    status: str | None = None
    min_reward: float | None = None
    max_reward: float | None = None
    rank: Literal["best", "worst"] | None = None
    limit: int | None = None

    def matches(self, rollout: Line) -> bool:
        reward = rollout["grade"]["reward"]
        if self.task not in (None, rollout["task_id"]):
            return False
        truncation = "truncated" if is_cut(rollout) else None
        if self.status not in (None, rollout["grade"]["status"], truncation):
            return False
        if reward is None:
            return self.rank is None and self.min_reward is None and self.max_reward is None
        return (self.min_reward is None or meets_threshold(reward, self.min_reward)) and (
            self.max_reward is None or meets_threshold(self.max_reward, reward)
        )


def select_rollouts(folder: RunFolder, selection: RolloutFilter) -> Iterator[Line]:
    """Yields the matching rollouts, oldest first, or newest step first if there is a limit.

    Each rollout gains the key `set`, which is None in training.
    """
    batches = _batches(folder, selection)
    ordered = reversed(batches) if selection.limit else batches
    rollouts = filter(selection.matches, (each for b in ordered for each in _read(folder, b)))
    if selection.rank and selection.limit:
        extreme = heapq.nlargest if selection.rank == "best" else heapq.nsmallest
        return iter(extreme(selection.limit, rollouts, key=lambda each: each["grade"]["reward"]))
    return islice(rollouts, selection.limit)


def select_groups(folder: RunFolder, selection: RolloutFilter) -> Iterator[list[Line]]:
    """Yields each whole group that has a matching rollout. The limit then counts groups, and they
    are ranked by their best or worst match."""
    batches = _batches(folder, selection)
    groups = (
        list(group)
        for batch in (reversed(batches) if selection.limit else batches)
        for _, group in groupby(_read(folder, batch), lambda each: each["group"])
    )
    matching = (group for group in groups if any(map(selection.matches, group)))
    if not (selection.rank and selection.limit):
        return islice(matching, selection.limit)
    sign = 1 if selection.rank == "best" else -1

    def extreme(group: list[Line]) -> float:
        return max(sign * float(r["grade"]["reward"]) for r in filter(selection.matches, group))

    return iter(heapq.nlargest(selection.limit, matching, key=extreme))


def _batches(folder: RunFolder, selection: RolloutFilter) -> list[Line]:
    """Finds the steps or evaluations by their summary lines.

    Those are written after the rollouts, so a live run's unfinished files are not read.
    """
    batches = [line for line in folder.results.metrics() if line.get("rollouts")]
    if selection.set_name is not None or not batches:
        batches = folder.results.evaluations()
    if selection.set_name is None:
        chunks = folder.results.sample_chunks()
        batches = [each for each in chunks if each["stage"] == selection.stage] or batches or chunks
    for key, wanted in (("set", selection.set_name), ("stage", selection.stage)):
        names = {each[key] for each in batches if each.get(key)}
        if wanted is not None and wanted not in names:
            raise InputError(f"no {key} named `{wanted}` has rollouts{did_you_mean(wanted, names)}")
        batches = [each for each in batches if wanted in (None, each.get(key))]
    return [each for each in batches if selection.steps is None or each["step"] in selection.steps]


def _read(folder: RunFolder, batch: Line) -> Iterator[Line]:
    if name := batch.get("set"):
        rollouts = folder.results.evaluation_rollouts(name, batch["step"])
    elif "file" in batch:
        rollouts = folder.results.read_rollouts(batch["file"])
    else:
        rollouts = folder.results.training_rollouts(batch["stage"], batch["step"])
    return ({"set": name} | rollout for rollout in rollouts)


def best_rollouts(
    folder: RunFolder,
    stage: str | None,
    min_reward: float | None,
    per_task: int,
    set_name: str | None = None,
) -> list[Line]:
    """Returns the best rollouts as SFT rows, best first.

    Without `min_reward`, only those with the run's best reward are kept. A run that trains gives
    only its training rollouts, since training on its held-out tasks would spoil the evaluation.
    A run that only evaluates gives those of `set_name`, or of every set.
    """
    by_task: dict[tuple[str, str, str | None], dict[str, Line]] = defaultdict(dict)
    lowest = math.inf
    for rollout in filter(_is_complete, _scored(folder, stage, set_name)):
        lowest = min(lowest, _absolute_reward(rollout))
        task = by_task[rollout["environment"], rollout["task_id"], rollout.get("seat")]
        task[json.dumps([turn["text"] for turn in rollout["turns"]])] = _without_tokens(rollout)
        if len(task) > per_task:
            del task[min(task, key=lambda text: _rank_key(task[text]))]
    if not (rollouts := [rollout for task in by_task.values() for rollout in task.values()]):
        kind = "training " * _trains(folder)
        raise InputError(f"{folder.path} has no {kind}rollout that was finished and graded")
    rows = [row for each in sorted(rollouts, key=_rank_key, reverse=True) for row in _rows(each)]
    best = rows[0]["reward"]
    if min_reward is None and not _is_better(best, lowest):
        if any(each["grade"].get("relative") is not None for each in rollouts):
            raise InputError(
                f"without its relative scores, every finished rollout has a reward of {best:g}; "
                f"to take each task's best by those scores, pass --min-reward {best:g}"
            )
        raise InputError(
            f"every finished rollout has a reward of {best:g}, so none is better than another or "
            "worth learning from; check the graders with `rlrun show`"
        )
    floor = best if min_reward is None else min_reward
    if not (kept := [row for row in rows if meets_threshold(row["reward"], floor)]):
        raise InputError(f"no finished rollout has a reward of {floor:g}; the best has {best:g}")
    return kept


def _scored(folder: RunFolder, stage: str | None, set_name: str | None) -> Iterator[Line]:
    if _trains(folder):
        if set_name:
            raise InputError(
                "this run trains, so its evaluation tasks are held out, and are not exported; to "
                "sample other tasks for SFT, use `rlrun generate`"
            )
        if not any(line.get("rollouts") for line in folder.results.metrics()):
            return
    for batch in _batches(folder, RolloutFilter(set_name, stage)):
        yield from (each for each in _read(folder, batch) if each["grade"]["reward"] is not None)


def _trains(folder: RunFolder) -> bool:
    """A run that has not taken its first step yet has only evaluations, too."""
    if folder.results.metrics():
        return True
    return any(job["steps"] != 0 for job in folder.planned()["jobs"])


def _is_better(reward: float, lowest: float) -> bool:
    """Checks that a reward is worth imitating. Any positive one is, as all tasks may be solved."""
    return reward > 0 or rewards_differ([reward, lowest])


def _is_complete(rollout: Line) -> bool:
    """Rejects failed replies, and those that would teach the model to stop early."""
    if rollout["grade"]["status"] == "failed":
        return False
    said = (each for each in rollout["messages"] if not _is_no_reply(each))
    if any(assistant_parts(each).is_unfinished for each in said):
        return False
    return not is_cut(rollout) and any(turn["text"].strip() for turn in rollout["turns"])


def _without_tokens(rollout: Line) -> Line:
    return {key: value for key, value in rollout.items() if key != "segments"}


def _rows(rollout: Line) -> Iterator[Line]:
    origin = {key: rollout[key] for key in ("environment", "task_id", "stage", "step")}
    tools = {"tools": rollout["tools"]} if rollout.get("tools") else {}
    for messages in conversations(rollout):
        yield {"messages": messages, **tools, "reward": _absolute_reward(rollout), **origin}


def _absolute_reward(rollout: Line) -> float:
    """The best of a group of wrong replies has a high relative score too."""
    return Grade(**rollout["grade"]).absolute or 0.0


def _rank_key(rollout: Line) -> tuple[float, float, int]:
    return _absolute_reward(rollout), rollout["grade"]["reward"], rollout["step"]


LARGEST_KEPT = 10


@dataclass(frozen=True)
class Regraded:
    """One rollout's old and new grade."""

    set: str | None
    stage: str | None
    step: int
    group: int
    sample: int
    environment: str
    task_id: str
    seat: str | None
    old: Grade
    new: Grade | None
    skipped: str | None = None
    """Why there is no new grade."""

    @property
    def change(self) -> float:
        """Returns the change in reward, which is infinite if the reward appeared or disappeared."""
        if self.new is None:
            return 0.0
        old, new = self.old.reward, self.new.reward
        if old is None or new is None:
            return 0.0 if old is new else math.inf
        return new - old if rewards_differ([old, new]) else 0.0


@dataclass
class RegradeCounts:
    """Running totals of what regrading changed, which take constant memory."""

    graded: int = 0
    skipped: Counter[str] = field(default_factory=Counter)
    changes: Counter[str] = field(default_factory=Counter)
    paired: int = 0
    """The number of rollouts with a reward both times. The totals cover only these."""
    old_total: float = 0.0
    new_total: float = 0.0
    errors: int = 0
    first_error: str = ""
    failures: int = 0
    first_failure: str = ""
    largest: list[Regraded] = field(default_factory=list)

    def add(self, result: Regraded) -> None:
        if result.new is None:
            self.skipped[str(result.skipped)] += 1
            return
        self.graded += 1
        old, new = result.old.reward, result.new.reward
        if new is None:
            self.errors += 1
            self.first_error = self.first_error or result.new.detail
        if result.new.status == "failed":
            self.failures += 1
            self.first_failure = self.first_failure or result.new.detail
        if old is None or new is None:
            if result.change:
                self.changes["lost their reward" if new is None else "gained a reward"] += 1
            return
        self.paired += 1
        self.old_total += old
        self.new_total += new
        if result.change:
            self.changes["up" if result.change > 0 else "down"] += 1
            candidates = [*self.largest, result]
            self.largest = heapq.nlargest(LARGEST_KEPT, candidates, key=lambda r: abs(r.change))
