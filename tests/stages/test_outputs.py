"""Runs in which a stage uses the rows or the reward model of an earlier one."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from orchestrator import api
from tests.docs import programs
from tests.project import Project, Run, read_lines, rlrun, write_lines
from tests.staged_runs import (
    GENERATE,
    LORA,
    REWARD_MODEL_GRADER,
    outcome,
    staged,
    stopped,
    whole_pipeline,
)

EXPORT_REWARD_MODEL = "kind='export', name='scorer', source='stage:reward_model'"


def copied(run, folder):
    return Run(shutil.copytree(run.path, folder / "copy"))


def reward_model_stage(project):
    rows = [{"prompt": str(n), "chosen": "x x", "rejected": "y"} for n in range(500, 520)]
    pairs = write_lines(project.folder / "pairs.jsonl", rows)
    return f"kind='reward_model', data='{pairs}', batch_size=4"


@pytest.fixture(scope="module")
def shared(tmp_path_factory, tiny_model):
    return Project(tmp_path_factory.mktemp("pipeline"), tiny_model)


@pytest.fixture(scope="module")
def whole(shared):
    return shared.run(*whole_pipeline(shared, EXPORT_REWARD_MODEL))


def test_rl_is_rewarded_by_the_exported_reward_model(whole):
    folder = whole.path / "exports/scorer"
    model = AutoModelForSequenceClassification.from_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    rollouts = [each for each in whole.rollouts("train") if each["stage"] == "rl"]
    assert len(rollouts) == 24
    # The grader breaks up any special token that a reply has.
    plain = [each for each in rollouts if "<" not in each["messages"][-1]["content"]]
    assert len(plain) > 12
    for rollout in plain:
        tokens = tokenizer.apply_chat_template(rollout["messages"], return_tensors="pt")
        with torch.no_grad():
            assert rollout["grade"]["reward"] == pytest.approx(
                float(model(**tokens).logits), abs=1e-4
            )


def test_only_the_stages_that_train_the_policy_have_a_gain(whole):
    stages = {each["name"]: each for each in whole.summary["stages"]}
    spans = {
        name: [(each["set"], each["from_step"], each["to_step"]) for each in stage["improvements"]]
        for name, stage in stages.items()
    }
    assert spans["generate"] == []
    assert [each for each in spans["reward_model"] if "validation" not in each[0]] == []
    assert spans["sft"] == [("dataset", 0, 3)]
    assert spans["rl"] == [("dataset", 3, 9), ("dataset@rl", 3, 9)]


def test_each_export_describes_the_stages_that_its_weights_went_through(whole):
    policy, scorer = (
        (whole.path / "exports" / name / "README.md").read_text() for name in ("export", "scorer")
    )
    assert ("| sft |" in policy, "| rl |" in policy, "| reward" in policy) == (True, True, False)
    assert ("| sft |" in scorer, "| rl |" in scorer, "| reward" in scorer) == (True, False, True)
    assert "rl used the output of the stage reward" in policy
    assert "pipeline_tag: text-classification" in scorer
    assert api.read(whole.path).outputs.keys() == {"generate", "sft", "reward_model", "rl"}


def test_a_moved_run_that_lost_its_rows_makes_them_again_and_ends_the_same(shared, whole, tmp_path):
    broken = stopped(shared, "reward_model", 2, *whole_pipeline(shared, EXPORT_REWARD_MODEL))
    moved = Run(broken.path.rename(tmp_path / "elsewhere"))
    shutil.rmtree(moved.path / "stages/generate")
    log = moved.resume().stderr
    assert "sft: already done" in log
    assert "reward_model/step-000001" in log
    assert outcome(moved) == outcome(whole)


def test_outputs_that_no_job_needs_may_be_deleted(whole, tmp_path):
    run = copied(whole, tmp_path)
    shutil.rmtree(run.path / "stages/generate")
    assert "generate: already done" in run.resume("--set", "stages.3.training.steps=4").stderr
    assert len(run.metrics) == 10


@pytest.mark.soak
def test_other_rows_make_the_later_stages_start_again(shared, whole, tmp_path):
    run, change = copied(whole, tmp_path), "stages.0.min_reward=0.8"
    run.resume("--force", "--set", change)
    fresh = shared.run(*whole_pipeline(shared, EXPORT_REWARD_MODEL), change)
    assert outcome(run) == outcome(fresh) != outcome(whole)
    assert (run.path / "superseded/checkpoints/rl/step-000003").is_dir()


def graded_by_a_later_stage(project):
    return (
        staged(project, "kind='sft', DEMOS", reward_model_stage(project), "kind='rl'"),
        f"environment.graders={REWARD_MODEL_GRADER}",
        "training={steps=2, learning_rate=3e-3, schedule='constant'}",
        "evaluation={instances=4, every=1}",
        *LORA,
    )


@pytest.fixture(scope="module")
def waited(shared):
    return shared.run(*graded_by_a_later_stage(shared))


def test_an_evaluation_that_waited_measures_the_earlier_weights(waited, tiny_model, tmp_path):
    scores = {each["step"]: each["mean_reward"] for each in waited.summary["evaluations"]}
    assert list(scores) == [0, 2, 5, 6]
    assert scores[0] != scores[2]
    for step, model in ((0, tiny_model), (2, waited.path / "stages/sft")):
        again = Run(tmp_path / str(step))
        result = rlrun(
            "eval", waited.path / "config.toml", "--model", model, "--run-dir", again.path
        )
        assert result.exit_code == 0, result.output
        assert again.summary["evaluations"][0]["mean_reward"] == scores[step]


def test_rl_continues_the_policy_from_before_the_reward_model(waited):
    first, last = (
        load_file(waited.path / n / "adapter_model.safetensors") for n in ("stages/sft", "model")
    )
    assert first.keys() == last.keys()
    # Each of Adam's two steps moves a weight by about the learning rate at most.
    assert 0 < max(float((first[name] - last[name]).abs().max()) for name in first) < 3 * 3e-3


def test_regrade_and_grade_find_the_reward_model_of_the_run(waited, tmp_path):
    lines = [
        json.loads(line) for line in rlrun("regrade", waited.path, "--json").stdout.splitlines()
    ]
    assert lines
    assert [e["new"]["reward"] for e in lines] == pytest.approx([e["old"]["reward"] for e in lines], abs=1e-4)  # fmt: skip
    rows = write_lines(tmp_path / "rows.jsonl", [{"prompt": "1", "completion": "x"}])
    assert rlrun("grade", waited.path / "config.toml", rows).exit_code == 0
    result = rlrun("grade", shutil.copy(waited.path / "config.toml", tmp_path), rows)
    assert (result.exit_code, "is made by a launch" in result.stderr) == (2, True)


def test_a_longer_reward_model_redoes_all_that_used_it(shared, waited, tmp_path):
    run, longer = copied(waited, tmp_path), "stages.1.training.steps=3"
    assert "the stages after it start again" in run.resume("--set", longer, expect=2).stderr
    assert "sft: already done" in run.resume("--force", "--set", longer).stderr
    fresh = shared.run(*graded_by_a_later_stage(shared), longer)
    assert outcome(run) == outcome(fresh)
    assert "under other graders" in rlrun("compare", waited.path, fresh.path).stdout


def test_a_reward_model_alone_is_the_runs_model_and_then_a_grader_in_a_folder(project):
    run = project.run(staged(project, reward_model_stage(project), "kind='export'"), "evaluation.every=1")  # fmt: skip
    saved, exported = (load_file(run.path / f"{n}/model.safetensors") for n in ("model", "exports/export"))  # fmt: skip
    assert "score.weight" in saved
    assert all(saved[name].equal(exported[name]) for name in saved)
    assert not (run.path / "evaluations.jsonl").exists()
    assert "none of its stages trains the policy" in rlrun("serve", run.path).stderr

    user = project.run(f"environment.graders=[{{kind='reward_model', model='{run.path}/model'}}]")
    run.resume("--set", "training.steps=3")
    assert "model: the model's files differ" in user.resume(expect=2).stderr


def test_filtered_tasks_are_mapped_once_and_keep_the_held_out_set(project):
    (project.folder / "prepare.py").write_text(
        "def row(row):\n return {'prompt': row['prompt'] + '?'}"
    )
    run = project.run(
        staged(project, f"{GENERATE}, max_pass_rate=0.5", "kind='rl', environment.train='stage:generate'"),
        f"environment.map='{project.folder}/prepare.py:row'",
        "evaluation.every=1",
    )  # fmt: skip
    kept = {row["prompt"] for row in read_lines(run.path / "stages/generate/tasks.jsonl")}
    trained = {each["messages"][0]["content"] for each in run.rollouts("train")}
    assert len(trained) == 4
    assert trained < kept
    evaluations = read_lines(run.path / "evaluations.jsonl")
    assert [(each["set"], each["step"]) for each in evaluations] == [
        ("dataset", n) for n in range(3)
    ]
    assert len({each["rows_hash"] for each in evaluations}) == 1
    regraded = rlrun("regrade", run.path, "--json").stdout.splitlines()
    assert {line["new"] == line["old"] for line in map(json.loads, regraded)} == {True}


@pytest.mark.soak
def test_rejection_sampling_resumes_exactly_in_its_second_round(project):
    (project.folder / "prepare.py").write_text("def row(row):\n return row")
    (project.folder / "npo.py").write_text(programs.NPO)
    sft = f"kind='sft', map='{project.folder}/prepare.py:row', validation_rows=2"
    stages = staged(
        project,
        GENERATE,
        f"{sft}, data='stage:generate'",
        GENERATE,
        f"{sft}, data='stage:generate-2'",
        f"kind='{project.folder}/npo.py:Npo', data='stage:generate'",
    )
    settings = stages, "training.checkpoint_every=1", "evaluation.instances=2"
    unbroken, broken = project.run(*settings), stopped(project, "sft", 2, *settings)
    broken.resume()
    assert outcome(broken) == outcome(unbroken)
    assert "from the weights of sft" in unbroken.result.stderr


def test_what_needs_no_output_is_checked_before_anything_trains(project):
    rl = f"kind='rl', rollout.max_prompt_tokens=2, environment.graders={REWARD_MODEL_GRADER}"
    run = project.run(staged(project, reward_model_stage(project), rl), expect=2)
    assert "rollout.max_prompt_tokens (2)" in run.result.stderr
    assert not run.path.exists()


def test_rows_are_checked_once_they_exist_and_a_refusal_keeps_them(project):
    later = "kind='reward_model', data='stage:generate/replies'"
    run = project.run(staged(project, GENERATE, later), expect=1)
    assert "stages/generate/replies.jsonl:1" in run.result.stderr
    log = run.resume("--force", "--set", "stages.1.data='stage:generate'").stderr
    assert "generate: already done" in log


def test_generated_rows_that_are_also_evaluated_on_are_not_held_out(project):
    sft = "kind='sft', data='stage:generate', validation_rows=0"
    seen = f"evaluation.sets=[{{name='seen', data='{project.folder}/train.jsonl', instances=40}}]"
    run = project.run(staged(project, GENERATE, sft), seen)
    rows = read_lines(run.path / "stages/generate/replies.jsonl")
    prompts = {row["messages"][0]["content"] for row in rows}
    overlap = sum(f"{n} {'xy'[n % 2]}" in prompts for n in range(100, 140))
    assert len(run.record["overlap"]["seen"]) == overlap > 0
