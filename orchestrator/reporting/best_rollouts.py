"""A run's best training rollouts, as rows for a supervised stage."""

import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from orchestrator.errors import InputError, did_you_mean
from orchestrator.reporting.scores import reaches
from orchestrator.store.run_folder import RunFolder

Row = dict[str, Any]


def best_rollouts(
    folder: RunFolder, stage: str | None, min_reward: float | None, per_task: int
) -> list[Row]:
    """Best first. Without `min_reward`, those with the best reward of all.
    Held-out tasks are never among them, since training on those would spoil the evaluation."""
    by_task: dict[str, dict[str, Row]] = defaultdict(dict)
    for rollout in _scored(folder, stage):
        if _is_whole(rollout):
            task = by_task[json.dumps([rollout["environment"], rollout["messages"][:-1]])]
            task[json.dumps(rollout["messages"])] = _row(rollout)
            if len(task) > per_task:
                del task[min(task, key=lambda text: _merit(task[text]))]
    if not (rows := [row for task in by_task.values() for row in task.values()]):
        raise InputError(f"{folder.path} has no training rollout that was finished and graded")
    best = max(row["reward"] for row in rows)
    floor = best if min_reward is None else min_reward
    if not (kept := [row for row in rows if reaches(row["reward"], floor)]):
        raise InputError(f"no finished rollout has a reward of {floor:g}; the best has {best:g}")
    return sorted(kept, key=_merit, reverse=True)


def _scored(folder: RunFolder, stage: str | None) -> Iterator[Row]:
    steps = [line for line in folder.results.metrics() if line.get("rollouts")]
    if stage and stage not in (names := {line["stage"] for line in steps}):
        raise InputError(f"no stage named `{stage}` has rollouts{did_you_mean(stage, names)}")
    for line in (line for line in steps if stage in (None, line["stage"])):
        rollouts = folder.results.training_rollouts(line["stage"], line["step"])
        yield from (each for each in rollouts if each["grade"]["reward"] is not None)


def _is_whole(rollout: Row) -> bool:
    """A reply that was cut off would teach the model to stop in mid-sentence."""
    turns = rollout["turns"]
    is_cut = rollout["stop_reason"] == "length" or any(t["finish_reason"] != "stop" for t in turns)
    return not is_cut and any(turn["text"].strip() for turn in turns)


def _row(rollout: Row) -> Row:
    origin = {key: rollout[key] for key in ("environment", "task_id", "stage", "step")}
    return {"messages": rollout["messages"], "reward": rollout["grade"]["reward"], **origin}


def _merit(row: Row) -> tuple[float, int]:
    return row["reward"], row["step"]
