import json

import pytest

from tests.project import rlrun
from tests.reporting.synthetic import SyntheticRun, rollout, step_line


def export(tmp_path, rewards, *options, failed=()):
    """Each reward is that of another task."""
    run = SyntheticRun(tmp_path / "run")
    run.steps = 1
    rollouts = [rollout(1, f"task-{n}", reward) for n, reward in enumerate(rewards)]
    for number in failed:
        rollouts[number]["grade"]["status"] = "failed"
    run.write("train/rl", map(json.dumps, rollouts), "metrics.jsonl", step_line(1))
    result = rlrun("export-rollouts", run.end().path, *options)
    return result, [json.loads(line)["task_id"] for line in result.stdout.splitlines()]


@pytest.mark.parametrize(("rewards", "failed"), [([0, 0, 0], []), ([-1, -1], []), ([0, None], []), ([0, -1], [1])])  # fmt: skip
def test_nothing_is_exported_where_no_rollout_is_better(tmp_path, rewards, failed):
    result, tasks = export(tmp_path, rewards, failed=failed)
    assert (result.exit_code, tasks) == (2, [])
    assert f"has a reward of {rewards[0]}, so none is better" in result.stderr


@pytest.mark.parametrize(("rewards", "best"), [([1, 1], [0, 1]), ([-1, 0], [1]), ([-3, -2], [1]), ([0, 0.5], [1])])  # fmt: skip
def test_rollouts_that_beat_another_or_nothing_are_exported(tmp_path, rewards, best):
    assert export(tmp_path, rewards)[1] == [f"task-{n}" for n in best]


def test_a_rollout_that_failed_is_not_exported_whatever_the_lowest_reward_asked_for(tmp_path):
    assert export(tmp_path, [0, 0], "--min-reward", 0, failed=[0])[1] == ["task-1"]
