import json

import pytest

from tests.project import rlrun, write_lines
from tests.reporting.synthetic import SyntheticRun, improving_run, rollout, step_line


def export(tmp_path, rewards, *options, failed=(), relative=()):
    """Each reward is that of another task."""
    run = SyntheticRun(tmp_path / "run")
    run.steps = 1
    rollouts = [rollout(1, f"task-{n}", reward) for n, reward in enumerate(rewards)]
    for number in failed:
        rollouts[number]["grade"]["status"] = "failed"
    for each, part in zip(rollouts, relative, strict=False):
        each["grade"]["relative"] = part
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


def test_a_relative_score_lifts_no_wrong_reply_over_the_lowest_reward(tmp_path):
    tasks = export(tmp_path, [1, 1, 1.5], "--min-reward", 1, relative=[1, 0, 0.5])[1]
    assert tasks == ["task-2", "task-1"]


def test_relative_scores_alone_choose_nothing_unless_asked(tmp_path):
    result, tasks = export(tmp_path, [1, 0], relative=[1, 0])
    assert (result.exit_code, tasks) == (2, [])
    assert "pass --min-reward 0" in " ".join(result.stderr.split())


def test_a_run_that_trains_never_exports_its_held_out_tasks(tmp_path):
    path = improving_run(tmp_path / "run").path
    tasks = [json.loads(line)["task_id"] for line in rlrun("export-rollouts", path).stdout.splitlines()]  # fmt: skip
    assert sorted(tasks) == sorted(f"sum-{step}" for step in range(1, 11))
    assert "are held out" in rlrun("export-rollouts", path, "--eval", "sums").stderr

    early = SyntheticRun(tmp_path / "early").evaluate(8).end("killed")
    early.folder.plan.write_text(json.dumps({"jobs": [{"kind": "rl", "steps": 10}], "stages": []}))
    assert "has no training rollout" in rlrun("export-rollouts", early.path).stderr


@pytest.mark.extras
def test_an_evaluation_exports_the_best_of_each_tasks_samples(project):
    run = project.run("evaluation.samples=8", "evaluation.temperature=1.0", command=("eval",))
    finished = [each for each in run.rollouts("eval") if each["turns"][0]["text"].strip()]
    best = {}
    for number, each in enumerate(finished):  # a random model's replies are cut off
        each["stop_reason"], each["turns"][0]["finish_reason"] = "done", "stop"
        each["grade"]["reward"] = best[each["task_id"]] = number + 1
    (file,) = (run.path / "rollouts" / "eval").rglob("*.jsonl")
    write_lines(file, finished)
    result = rlrun("export-rollouts", run.path, "--min-reward", 0, "--eval", "dataset")
    rows = [json.loads(line) for line in result.stdout.splitlines()]
    assert len(rows) == 8
    assert {row["task_id"]: row["reward"] for row in rows} == best
    assert {tuple(m["role"] for m in row["messages"]) for row in rows} == {("user", "assistant")}
