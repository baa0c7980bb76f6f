"""Whole runs in which some tasks, or all of them, give no signal."""

from statistics import fmean

import pytest

from orchestrator import api
from orchestrator.errors import RunError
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


def graders(project, **more):
    """Adds graders to the project's own, each with its score and its weight."""
    tables = ["{kind='python', function='./rewards.py:score'}"]
    with (project.folder / "rewards.py").open("a") as file:
        for name, (score, weight) in more.items():
            file.write(f"def {name}(completion, task):\n    return {score}\n")
            tables.append(f"{{kind='python', function='./rewards.py:{name}', weight={weight}}}")
    return f"environment.graders=[{', '.join(tables)}]".replace("./", f"{project.folder}/")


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
        ("task['answer'] == 'x'", ("algorithm.name=ppo",), "depended only on the task"),
        ("0", ("rollout.max_new_tokens=1",), "cut off by a token limit"),
        (VARIED, ("rollout.top_p=0.001",), "replies were identical"),
        (VARIED, ("algorithm.mask_truncated=true", "rollout.max_new_tokens=1"), "all masked"),
    ],
)
def test_a_run_without_signal_fails_and_says_why(project, reward, settings, cause):
    project.reward(f"return {reward}")
    run = project.run(*SHORT, *settings, expect=1)
    assert [line["no_signal_steps"] for line in run.metrics] == [1, 2, 3]
    assert {line["no_signal_rate"] == 1 for line in run.metrics} == {cause != "all masked"}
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


@pytest.mark.soak
def test_the_stop_fails_a_sweeps_trial_and_raises_in_python(project):
    project.reward("return 0")
    project.config.write_text(
        project.config.read_text().replace("[rollout]", "[rollout]\nmax_no_signal_steps = 1")
    )
    (sweep := project.folder / "sweep.toml").write_text(
        "extends = 'config.toml'\nsweep.seeds = [0]"
    )
    result = rlrun("sweep", sweep, "--run-dir", project.folder / "sweep")
    assert result.exit_code == 1
    assert "no learning signal" in result.output
    with pytest.raises(RunError, match="no learning signal"):
        api.load(project.config).launch(project.folder / "api")
    assert api.read(project.folder / "api").status == "failed"


def test_a_stage_that_has_learned_to_solve_its_tasks_goes_on(project):
    reward_by_step(project, f"4 + {VARIED}", 5)
    run = project.run(
        *SHORT, graders(project, zero=("0", -1)), "stages=[{kind='rl'}, {kind='export'}]"
    )
    assert [line["no_signal_steps"] for line in run.metrics] == [0, 0, 1, 2, 3]
    assert (run.path / "exports/export/model.safetensors").exists()
    assert {"solved", "no_signal"} & {each["kind"] for each in run.summary["findings"]} == {
        "solved"
    }
    assert "Nothing left to learn" in (run.path / "report.md").read_text()


def test_a_stage_that_has_lost_what_it_had_fails(project):
    reward_by_step(project, VARIED, 0)
    assert "all were wrong" in project.run(*SHORT, expect=1).summary["error"]


@pytest.mark.parametrize(
    ("early", "late", "more", "cause"),
    [
        (f"{VARIED} / 10", 0.1, {}, "every reply got 0.1"),
        (f"{VARIED} - 1", 0, {}, "all were wrong"),
        (VARIED, 1, {"right": ("0", 2)}, "none had a score from `right`"),
    ],
    ids=["partial credit", "no penalty", "only the format"],
)
def test_a_stage_that_is_stuck_on_a_part_of_the_reward_fails(project, early, late, more, cause):
    reward_by_step(project, early, late)
    run = project.run(*SHORT, graders(project, **more), expect=1)
    assert cause in run.summary["error"]
    assert "solved" not in {each["kind"] for each in run.summary["findings"]}


def test_a_stage_that_has_fallen_from_its_peak_fails(project, monkeypatch):
    monkeypatch.setattr("orchestrator.reporting.no_signal.STEPS_READ", 1)
    top = "(5 if trainer_state.global_step == 1 else 1)"
    reward_by_step(
        project, f"{VARIED} * {top}", f"{VARIED} if trainer_state.global_step < 3 else 1"
    )
    run = project.run(*SHORT, "training.steps=6", expect=1)
    assert [line["no_signal_steps"] for line in run.metrics] == [0, 0, 0, 1, 2, 3]


def test_scores_that_cancel_once_normalized_are_named_as_the_cause(project):
    project.reward(f"return {VARIED} * 1e12")  # at this size, the divisor's epsilon is lost
    opposed = graders(project, opposite=(f"{VARIED} * -3e12", 1))
    run = project.run(*SHORT, opposed, "algorithm.normalize_graders=true", expect=1)
    assert "cancelled out" in run.summary["error"]
    assert "masked" not in run.summary["error"]


def test_a_critic_learns_from_a_single_rollout_but_a_curriculum_needs_groups(project):
    single = (*SHORT, "algorithm.name=ppo", "rollout.prompts_per_step=1", "rollout.group_size=1")
    assert {line["no_signal_steps"] for line in project.run(*single).metrics} == {0}
    refused = project.run(*single, "rollout.curriculum=true", expect=2)
    assert "raise rollout.group_size" in refused.result.stderr
