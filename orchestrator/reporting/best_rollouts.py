"""A run's best training rollouts, as rows for a supervised stage."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator

from orchestrator.errors import InputError, did_you_mean
from orchestrator.records import rewards_differ
from orchestrator.reporting.readings import reaches
from orchestrator.reporting.transcripts import conversations, is_cut
from orchestrator.store.results import Line
from orchestrator.store.run_folder import RunFolder


def best_rollouts(
    folder: RunFolder, stage: str | None, min_reward: float | None, per_task: int
) -> list[Line]:
    """Best first. Without `min_reward`, those with the best reward of all.
    Held-out tasks are never among them, since training on those would spoil the evaluation."""
    by_task: dict[tuple[str, str], dict[str, Line]] = defaultdict(dict)
    lowest = math.inf
    for rollout in filter(_is_whole, _scored(folder, stage)):
        lowest = min(lowest, rollout["grade"]["reward"])
        task = by_task[rollout["environment"], rollout["task_id"]]
        task[json.dumps([turn["text"] for turn in rollout["turns"]])] = _without_tokens(rollout)
        if len(task) > per_task:
            del task[min(task, key=lambda text: _merit(task[text]))]
    if not (rollouts := [rollout for task in by_task.values() for rollout in task.values()]):
        raise InputError(f"{folder.path} has no training rollout that was finished and graded")
    rows = [row for each in sorted(rollouts, key=_merit, reverse=True) for row in _rows(each)]
    best = rows[0]["reward"]
    if min_reward is None and not _is_better(best, lowest):
        raise InputError(
            f"every finished rollout has a reward of {best:g}, so none is better than another or "
            "worth learning from; check the graders with `rlrun show`"
        )
    floor = best if min_reward is None else min_reward
    if not (kept := [row for row in rows if reaches(row["reward"], floor)]):
        raise InputError(f"no finished rollout has a reward of {floor:g}; the best has {best:g}")
    return kept


def _scored(folder: RunFolder, stage: str | None) -> Iterator[Line]:
    steps = [line for line in folder.results.metrics() if line.get("rollouts")]
    if stage and stage not in (names := {line["stage"] for line in steps}):
        raise InputError(f"no stage named `{stage}` has rollouts{did_you_mean(stage, names)}")
    for line in (line for line in steps if stage in (None, line["stage"])):
        rollouts = folder.results.training_rollouts(line["stage"], line["step"])
        yield from (each for each in rollouts if each["grade"]["reward"] is not None)


def _is_better(reward: float, lowest: float) -> bool:
    """Than another rollout, or than nothing: a run may have solved every task."""
    return reward > 0 or rewards_differ([reward, lowest])


def _is_whole(rollout: Line) -> bool:
    """A reply that failed is no example, and one that was cut off would teach the model to stop
    in mid-sentence."""
    if rollout["grade"]["status"] == "failed":
        return False
    return not is_cut(rollout) and any(turn["text"].strip() for turn in rollout["turns"])


def _without_tokens(rollout: Line) -> Line:
    return {key: value for key, value in rollout.items() if key != "segments"}


def _rows(rollout: Line) -> Iterator[Line]:
    origin = {key: rollout[key] for key in ("environment", "task_id", "stage", "step")}
    tools = {"tools": rollout["tools"]} if rollout.get("tools") else {}
    for messages in conversations(rollout):
        yield {"messages": messages, **tools, "reward": rollout["grade"]["reward"], **origin}


def _merit(rollout: Line) -> tuple[float, int]:
    return rollout["grade"]["reward"], rollout["step"]
