"""Whole runs in which some tasks, or all of them, give no signal."""

from statistics import fmean

import pytest

from tests.project import read_lines, rlrun, write_lines
from tests.staged_runs import outcome, stopped

SHORT = ("rollout.max_no_signal_steps=3", "training.steps=5", "evaluation.instances=2")
VARIED = "sum(map(ord, completion)) % 2"


def reward_by_step(project, early, late):
    """`early` is the reward of the first two steps."""
    (project.folder / "rewards.py").write_text(
        "def score(completions, trainer_state, **_):\n"
        f"    early = trainer_state.global_step < 2\n"
        f"    return [{early} if early else {late} for completion in completions]\n"
    )


def test_a_curriculum_resumes_exactly_and_its_reports_leave_out_the_repeats(project):
    project.reward(f"return {VARIED} if task['answer'] == 'x' else 1")
    write_lines(project.folder / "train.jsonl", read_lines(project.folder / "train.jsonl")[:12])
    settings = ("rollout.curriculum=true", "training={steps=8, checkpoint_every=2}")
    settings += ("rollout.prompts_per_step=4", "evaluation.instances=2")
    whole, broken = project.run(*settings), stopped(project, "rl", 5, *settings)
    broken.resume()
    assert outcome(broken) == outcome(whole)

    late = [each["task_id"] for each in whole.rollouts("train") if each["step"] > 4]
    teaching = {each["task_id"] for each in whole.rollouts("train") if each["advantage"]}
    assert fmean(task in teaching for task in late) > 0.65
    line = next(m for m in whole.metrics if m["unbiased_reward_mean"] != m["reward_mean"])
    row = f"| {line['step']} | {line['unbiased_reward_mean']:.3f} |"
    assert row in (whole.path / "report.md").read_text()
    assert "without repeats" in (whole.path / "report.html").read_text()


@pytest.mark.parametrize(
    ("reward", "settings", "cause"),
    [
        ("0", ("algorithm={kl_coef=0.1, entropy_coef=0.01}",), "all were wrong"),
        ("0.5", ("algorithm.name=ppo",), "constant: every reply got 0.5"),
        ("task['answer'] == 'x'", (), "depended only on the task"),
        ("0", ("rollout.max_new_tokens=1",), "cut off by a token limit"),
        (VARIED, ("rollout.top_p=0.001",), "replies were identical"),
        (VARIED, ("algorithm.mask_truncated=true", "rollout.max_new_tokens=1"), "all masked"),
    ],
)
def test_a_run_without_signal_fails_and_says_why(project, reward, settings, cause):
    project.reward(f"return {reward}")
    run = project.run(*SHORT, *settings, expect=1)
    assert [line["no_signal_steps"] for line in run.metrics] == [1, 2, 3]
    assert run.summary["status"] == "failed"
    for text in (run.result.stderr, run.summary["error"], (run.path / "report.md").read_text()):
        assert "no learning signal for 3 steps" in text
        assert cause in text
    assert (run.path / "checkpoints/rl/step-000003/index.json").exists()
    assert not (run.path / "model").exists()


def test_the_count_survives_a_resume_and_a_changed_limit_lets_the_run_finish(project):
    project.reward("return 0")
    run = stopped(project, "rl", 2, *SHORT, "training.steps=3", "training.checkpoint_every=1")
    run.resume(expect=1)
    assert [line["no_signal_steps"] for line in run.metrics] == [1, 2, 3]
    assert "no learning signal" in run.resume(expect=1).stderr  # though no step is left
    assert "failed" in rlrun("status", run.path).stdout
    run.resume("--set", "rollout.max_no_signal_steps=0")
    assert run.summary["status"] == "succeeded"


def test_a_stage_that_has_learned_to_solve_its_tasks_goes_on(project):
    reward_by_step(project, f"-5 + {VARIED}", -4)
    run = project.run(*SHORT, "stages=[{kind='rl'}, {kind='export'}]")
    assert [line["no_signal_steps"] for line in run.metrics] == [0, 0, 1, 2, 3]
    assert (run.path / "exports/export/model.safetensors").exists()
    assert {"solved", "no_signal"} & {each["kind"] for each in run.summary["findings"]} == {
        "solved"
    }
    assert "Nothing left to learn" in (run.path / "report.md").read_text()


def test_a_stage_that_has_lost_what_it_had_fails(project):
    reward_by_step(project, VARIED, 0)
    assert "all were wrong" in project.run(*SHORT, expect=1).summary["error"]


def test_a_critic_learns_from_a_single_rollout_but_a_curriculum_needs_groups(project):
    single = (*SHORT, "algorithm.name=ppo", "rollout.prompts_per_step=1", "rollout.group_size=1")
    assert {line["no_signal_steps"] for line in project.run(*single).metrics} == {0}
    refused = project.run(*single, "rollout.curriculum=true", expect=2)
    assert "raise rollout.group_size" in refused.result.stderr
