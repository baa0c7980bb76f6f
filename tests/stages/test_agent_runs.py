"""The example agent is trained, moved, resumed and used to generate rows."""

import shutil

import pytest

from orchestrator.rollout import lockstep
from tests import tiny
from tests.environments.agents import CLIENT, running_in
from tests.project import Project, Run, read_lines, rlrun
from tests.teachers import save_teacher

SMALL = "training.steps=1", "evaluation.instances=2", "rollout.prompts_per_step=1"
TWO_TURNS = """
from scoring import score
messages = [{"role": "user", "content": row["prompt"]}]
messages += [{"role": "assistant", "content": ask(messages)}, {"role": "user", "content": "more"}]
reward(score(ask(messages)))
"""
SCORING = "def score(text): return sum(map(ord, text)) % 7 / 6\n"


@pytest.fixture
def own(tmp_path, tiny_model):
    (folder := tmp_path / "first").mkdir()
    project = Project(folder, tiny_model)
    (folder / "agent.py").write_text(CLIENT + TWO_TURNS)
    (folder / "scoring.py").write_text(SCORING)
    table = '[environment]\nkind = "agent"\ncommand = ["python", "agent.py"]\ntrain = "train.jsonl"'
    limits = "[rollout]\ngroup_size = 4\nmax_new_tokens = 4"
    project.config.write_text(f'model.base = "{tiny_model}"\n{table}\n{limits}\n')
    return project


def test_it_trains_on_exact_tokens_and_resumes_from_its_own_files_after_a_move(
    own, tmp_path, monkeypatch
):
    monkeypatch.setattr(lockstep, "HARNESS_WAIT_S", 3600)  # it would hide a deadlock
    run = own.run(*SMALL, "environment.max_episodes=3")
    assert run.metrics[0]["grad_norm"] > 0
    assert {len(each["turns"]) for each in run.rollouts("train")} == {2}
    tiny.assert_logprobs_reproduce(own.model, run.rollouts("train"))

    moved = own.folder.rename(tmp_path / "second")
    run = Run(moved / run.path.name)
    (moved / "scoring.py").write_text(SCORING.replace("7", "8"))
    assert "scoring.py: line 1" in run.resume("--set", "training.steps=2", expect=2).stderr
    (moved / "scoring.py").write_text(SCORING)
    run.resume("--set", "training.steps=2")

    run = Run(shutil.move(run.path, tmp_path / "alone"))
    shutil.rmtree(moved)
    run.resume("--set", "training.steps=3")
    assert [line["errors"] for line in run.metrics] == [0, 0, 0]
    assert running_in(moved) == []


def test_it_generates_rows(own):
    (own.folder / "scoring.py").write_text("def score(text): return 1")
    rows = own.folder / "train.jsonl"
    rows.write_text("".join(rows.read_text().splitlines(keepends=True)[:3]))
    output = own.folder / "out.jsonl"
    flags = "--run-dir", own.folder / "run", "--samples", 1, "--keep-cut-off"
    result = rlrun("generate", own.config, "-o", output, *flags)
    assert result.exit_code == 0, result.output
    assert {len(row["messages"]) for row in read_lines(output)} == {4}


def test_an_agent_without_rewards_serves_the_stages_that_need_none(own, tmp_path):
    (own.folder / "agent.py").write_text(CLIENT + "print(ask(row['prompt']))")
    rows = own.folder / "train.jsonl"
    rows.write_text("".join(rows.read_text().splitlines(keepends=True)[:4]))
    ungraded = "environment.own_reward=false"
    assert "without rewards" in own.run(ungraded, expect=2).result.output

    command = "generate", "-o", own.folder / "out.jsonl", "--samples", 1, "--keep-cut-off"
    own.run(ungraded, command=command)
    assert {"reward" in row for row in read_lines(own.folder / "out.jsonl")} == {False}

    stage = f"stages=[{{kind='distill', teacher='{save_teacher(tmp_path / 'teacher')}'}}]"
    run = own.run(ungraded, stage, "rollout.group_size=1", *SMALL)
    assert (run.metrics[0]["reward_mean"], run.metrics[0]["errors"]) == (None, 0)
    assert run.metrics[0]["grad_norm"] > 0
