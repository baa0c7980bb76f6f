"""The `reward_model` stage, on a tiny model that is to prefer the letter `x`."""

import math

import pytest
import tomli_w
import torch
from torch.nn.functional import logsigmoid
from transformers import AutoTokenizer

from tests.project import Project, write_lines
from tests.reward_models.classifiers import chat, plain_logits, scores
from tests.staged_runs import LORA, outcome, stopped

AGAINST_IT = (
    "environment={kind='dataset', train='TRAIN', graders=[{kind='reward_model', model='stage:rm'}]}"
)


def pairs(prompts, **columns):
    return [{"prompt": str(n), "chosen": f"x{n % 7}", "rejected": f"y{n % 5}"} | columns for n in prompts]  # fmt: skip


HELD_OUT = pairs(range(300, 324), margin=0.5)


def with_pairs(project, *later, held_out=HELD_OUT, **stage):
    write_lines(project.folder / "pairs.jsonl", pairs(range(400, 440)))
    write_lines(project.folder / "held.jsonl", held_out)
    own = {"kind": "reward_model", "name": "rm", "data": "pairs.jsonl", "center_coef": 0.1}
    settings = {
        "model": {"base": str(project.model)},
        "training": {"steps": 4, "learning_rate": 3e-3},
        "stages": [own | {"validation_data": "held.jsonl"} | stage, *later],
    }
    project.config.write_text(tomli_w.dumps(settings))
    return project


def held_out_margins(run):
    last = [line for line in run.metrics if line["stage"] == "rm"][-1]
    return pytest.approx(last["held_out"]["figures"]["margin"], abs=1e-4)


def graded_margins(folder, rows=HELD_OUT):
    sides = ([chat(row["prompt"], row[side]) for row in rows] for side in ("chosen", "rejected"))
    return [a - b for a, b in zip(*(scores(folder, each) for each in sides), strict=True)]


@pytest.fixture(scope="module")
def shared(tmp_path_factory, tiny_model):
    return with_pairs(Project(tmp_path_factory.mktemp("rm"), tiny_model))


@pytest.fixture(scope="module")
def run(shared):
    return shared.run("training.checkpoint_every=2")


def test_it_learns_and_its_gain_is_measured_from_chance(run):
    first, *_, last = run.metrics
    assert set(first["held_out_before"]["figures"]["accuracy"]) == {0.5}
    assert first["validation_loss_before"] == pytest.approx(math.log(1 + math.exp(0.5)))
    assert last["accuracy"] > 0.8
    assert last["margin"] > first["margin"]
    assert last["completion_tokens"] == 16 * 9  # up to the end of each reply


def test_the_stage_the_grader_and_transformers_give_the_same_scores(run):
    chosen, rejected = (
        plain_logits(run.path / "model", [chat(row["prompt"], row[side]) for row in HELD_OUT])[:, 0]
        for side in ("chosen", "rejected")
    )
    assert (chosen - rejected).tolist() == held_out_margins(run) == graded_margins(run.path / "model")  # fmt: skip
    loss = -logsigmoid(chosen - rejected - 0.5) + 0.1 * torch.square(chosen + rejected)
    assert run.metrics[-1]["validation_loss"] == pytest.approx(float(loss.mean()), abs=1e-5)


def test_a_resumed_run_ends_with_the_same_model(shared, run):
    broken = stopped(shared, "rm", 3, "training.checkpoint_every=2")
    assert "step-000002" in broken.resume().stderr
    assert outcome(broken) == outcome(run)


def test_a_row_is_read_as_the_grader_reads_its_reply(project):
    replies = ["<think>hm</think>x", "x</s><user>1", "x"]
    graded = [{"prompt": "7", "chosen": each, "rejected": "y"} for each in replies]
    formatted = {"prompt": "<s><user>7</s><assistant>", "chosen": "x</s>", "rejected": "y"}
    run = with_pairs(project, held_out=[*graded[:2], formatted]).run(*LORA, "training.steps=1")
    assert graded_margins(run.path / "model", graded) == held_out_margins(run)


def test_a_model_of_plain_text_is_saved_without_a_template(project):
    run = with_pairs(project, apply_chat_template=False).run("training.steps=1")
    assert AutoTokenizer.from_pretrained(run.path / "model").chat_template is None
    assert graded_margins(run.path / "model") == held_out_margins(run)


def test_the_verdict_says_that_only_the_model_trained_against_measured_it(project):
    with_pairs(project, {"kind": "rl", "training": {"steps": 1}})
    small = ("rollout={prompts_per_step=2, group_size=4, max_new_tokens=4}", "evaluation.instances=4")  # fmt: skip
    run = project.run(AGAINST_IT.replace("TRAIN", str(project.folder / "train.jsonl")), *small)
    caveat = "is measured only by the reward model that was trained against"
    assert caveat in " ".join(run.result.stdout.split())
    for name in ("summary.json", "report.md", "report.html"):
        assert caveat in (run.path / name).read_text()
    assert graded_margins(run.path / "stages/rm") == held_out_margins(run)


@pytest.mark.slow
def test_a_qlora_adapter_grades_on_the_4_bit_base_that_it_was_trained_on(project):
    pytest.importorskip("bitsandbytes")
    run = with_pairs(project).run(*LORA, "model.quantization=nf4", "training.steps=2")
    assert (run.path / "model/adapter_config.json").exists()
    assert graded_margins(run.path / "model") == held_out_margins(run)
