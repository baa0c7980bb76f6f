"""Runs of a tiny model whose rewards are shuffled."""

import json
from statistics import fmean

import pytest

from tests.project import rlrun
from tests.staged_runs import outcome, stopped
from tests.stages.test_rl import LEARNING
from tests.ui.folders import Reader

SHUFFLED = "algorithm.shuffle_rewards=true"


@pytest.mark.parametrize(
    "variant",
    [(), pytest.param(("algorithm.name=ppo", "rollout.group_size=2", "rollout.prompts_per_step=64", "training.steps=60"), marks=pytest.mark.soak)],
    ids=["grpo", "ppo"],
)  # fmt: skip
def test_the_real_run_learns_and_its_control_does_not(project, variant):
    overrides = (*LEARNING, "training.steps=16", *variant)
    real, control = project.run(*overrides), project.run(*overrides, SHUFFLED)
    print([each.summary["improvement"]["delta"] for each in (real, control)])
    assert real.summary["improvement"]["ci95"][0] > 0.3
    assert control.summary["improvement"]["delta"] < 0.05
    assert (real.summary["control"], control.summary["control"]) == ([], ["rl"])

    saved = control.rollouts("train")
    for each in saved:
        is_right = each["turns"][0]["text"] == each["messages"][0]["content"][-1]
        assert each["grade"]["reward"] == is_right
    first = [each["grade"]["reward"] for each in saved if each["step"] == 1]
    assert control.metrics[0]["reward_mean"] == real.metrics[0]["reward_mean"] == fmean(first)
    assert any(each["grade"]["reward"] == 1 and each["advantage"] < 0 for each in saved)

    reports = [(control.path / name).read_text() for name in ("report.md", "report.html")]
    read = Reader(project.folder)
    for said in (control.result.stdout, *reports, read(f"/run/{control.path.name}")):
        assert "Control with shuffled rewards: " in said
        assert "This run is a control: in rl" in said
    assert read("/").count("Control with shuffled rewards") == 1
    assert "control: " in rlrun("status", project.folder).stdout
    assert (
        "a control, trained on shuffled rewards" in rlrun("compare", real.path, control.path).stdout
    )


def test_a_control_resumes_exactly_and_stays_a_control(project):
    overrides = (SHUFFLED, "training.steps=3", "training.checkpoint_every=1", "rollout.curriculum=true")  # fmt: skip
    whole, run = project.run(*overrides), stopped(project, "rl", 2, *overrides)
    refusal = run.resume("--force", "--set", "algorithm.shuffle_rewards=false", expect=2)
    assert "its algorithm.shuffle_rewards cannot change" in refusal.output
    run.resume()
    assert outcome(run) == outcome(whole)


def test_a_control_is_stopped_for_lack_of_signal_only_if_it_never_had_any(project):
    grader = "def score(completions, trainer_state, **_):\n    return [n % 2 * (trainer_state.global_step < {}) * 0.1 for n in range(len(completions))]"  # fmt: skip
    overrides = (SHUFFLED, "training.steps=3", "rollout.max_no_signal_steps=2")
    for steps_with_signal, code in ((1, 0), (0, 1)):
        (project.folder / "rewards.py").write_text(grader.format(steps_with_signal))
        run = project.run(*overrides, expect=code)
        assert run.metrics[-1]["no_signal_steps"] == 2


def test_a_group_of_one_has_nothing_to_shuffle(project):
    result = project.run(SHUFFLED, "algorithm.name=ppo", "rollout.group_size=1", expect=2).result
    assert "a group has no rewards to shuffle" in result.output
    plan = json.loads(rlrun("plan", project.config, "--json", "--set", SHUFFLED).stdout)
    assert sum("with shuffled rewards" in job["description"] for job in plan["jobs"]) == 1
