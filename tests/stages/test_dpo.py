"""The `dpo` stage, on a tiny model that is to prefer the letter `x`."""

import math
import random
import tomllib

import pytest
import tomli_w
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from orchestrator.config.run import Config, to_toml
from tests import tiny
from tests.project import Project, write_lines
from tests.staged_runs import LORA, outcome, staged, stopped


def pairs(prompts=range(100, 220), chosen="x", rejected="y"):
    return [{"prompt": str(n), "chosen": f"{chosen}{n % 7}", "rejected": f"{rejected}{n % 5}"} for n in prompts]  # fmt: skip


def with_pairs(project, rows, **stage):
    """The project, with one `dpo` stage and no environment."""
    write_lines(project.folder / "pairs.jsonl", rows)
    settings = {
        "model": {"base": str(project.model)},
        "training": {"steps": 4, "learning_rate": 3e-3},
        "stages": [{"kind": "dpo", "data": "pairs.jsonl", "validation_rows": 30} | stage],
    }
    project.config.write_text(tomli_w.dumps(settings))
    return project


@pytest.fixture(scope="module")
def shared(tmp_path_factory, tiny_model):
    return with_pairs(Project(tmp_path_factory.mktemp("dpo"), tiny_model), pairs())


@pytest.fixture(scope="module")
def run(shared):
    return shared.run("training.checkpoint_every=2")


def test_each_step_has_its_accuracy_and_margin(run):
    first, *_, last = run.metrics
    assert (first["accuracy"], first["margin"], first["rows"]) == (0.5, 0, 8)
    assert first["loss"] == pytest.approx(math.log(2)) == first["validation_loss_before"]
    assert (last["accuracy"], last["margin"] > 0) == (1, True)
    assert "step 4/4  accuracy 100%  margin" in run.result.stderr


def test_a_resumed_run_keeps_the_first_weights_as_its_reference(shared, run):
    broken = stopped(shared, "dpo", 3, "training.checkpoint_every=2")
    assert "step-000002" in broken.resume().stderr
    assert outcome(broken) == outcome(run)


def margins(policy, reference, rows):
    """DPO's margins by their definition, from `transformers` alone."""
    tokenizer = tiny.tokenizer()

    def reward(row, column):
        prompt = tokenizer.encode(f"<user>{row['prompt']}</s><assistant>")
        reply = tokenizer.encode(f"{row[column]}</s>", add_special_tokens=False)
        new, old = (tiny.plain_logprobs(each, prompt, reply).sum() for each in (policy, reference))
        return 0.1 * float(new - old)

    with torch.no_grad():
        return [reward(row, "chosen") - reward(row, "rejected") for row in rows]


def test_with_lora_the_reference_is_the_earlier_stages_adapter(project):
    held_out = pairs(range(300, 304))
    write_lines(project.folder / "held.jsonl", held_out)
    dpo = f"kind='dpo', data='{project.folder}/pairs.jsonl', validation_data='{project.folder}/held.jsonl'"
    settings = (*LORA, staged(project, "kind='sft', DEMOS", dpo), "training.checkpoint_every=2")
    run = stopped(with_pairs(project, pairs()), "dpo", 3, *settings)
    run.resume()
    policy, reference = (
        PeftModel.from_pretrained(
            AutoModelForCausalLM.from_pretrained(project.model), run.path / place
        ).eval()
        for place in ("model", "stages/sft")
    )
    saved = run.metrics[-1]["held_out"]["figures"]["margin"]
    assert saved == pytest.approx(margins(policy, reference, held_out), abs=1e-5)
    assert min(map(abs, saved)) > 1e-3


def test_simpo_leaves_out_long_pairs_and_loads_no_reference(project, monkeypatch):
    from orchestrator.stages import models

    roles, load = [], models.local_trainers
    monkeypatch.setattr(models, "local_trainers", lambda s, d: roles.extend(s) or load(s, d))
    rows = [*pairs(range(100, 116)), *pairs([500, 501], rejected="y" * 30)]
    stage = {"loss": "simpo", "max_tokens": 20, "validation_rows": 0, "epochs": 1}
    run = with_pairs(project, rows, **stage).run()
    assert (roles, [line["rows"] for line in run.metrics]) == (["policy"], [8, 8])
    assert "left out 2 of 18 pairs for their length" in run.result.stderr
    assert run.summary["verdict"] is None


def test_preflight_refuses_pairs_that_are_mostly_too_long(project):
    run = with_pairs(project, pairs(chosen="x" * 300)).run(expect=2)
    assert "too long, and at most half are left out" in " ".join(run.result.stderr.split())
    assert not (run.path / "metrics.jsonl").exists()


@pytest.mark.parametrize(
    ("run_wide", "own", "rate"),
    [
        ({}, {}, 1e-6),
        ({}, {"model": {"lora": {"rank": 4}}}, 1e-5),
        ({"training": {"learning_rate": 1e-5}}, {}, 1e-5),
        ({}, {"training": {"learning_rate": 2e-4}}, 2e-4),
    ],
)
def test_the_stage_has_its_own_default_learning_rate(run_wide, own, rate):
    config = Config(model={"base": "m"}, stages=[{"kind": "sft"}, {"kind": "dpo"} | own], **run_wide)  # fmt: skip
    for each in (config, Config.model_validate(tomllib.loads(to_toml(config)))):
        assert [s.settings.training.learning_rate for s in each.resolved_stages] == [1e-5, rate]


def test_a_learned_preference_is_a_gain_without_any_environment(run):
    change = run.summary["improvement"]
    assert (run.summary["verdict"], change["before"], change["n"]) == ("better", 0.5, 30)
    assert change["ci95"][0] > 0
    assert "what the model writes): accuracy 0.500 at step 0" in run.result.stdout
    assert "always preferring" not in run.result.stdout


def test_random_labels_are_no_gain(project):
    rng, rows = random.Random(0), []
    for prompt in range(100, 300):
        chosen, rejected = ("".join(rng.choices("xyzuvw", k=4)) for _ in range(2))
        rows += [{"prompt": str(prompt), "chosen": chosen, "rejected": rejected}]
    run = with_pairs(project, rows, validation_rows=100, batch_size=100).run()
    assert run.metrics[-1]["accuracy"] > 0.6  # it has memorised them
    assert run.summary["verdict"] == "unclear"


def test_a_preference_that_the_model_already_had_is_called_that(run, project):
    again = with_pairs(project, pairs()).run(f"model.base={run.path / 'model'}", "training.steps=1")
    assert "of the reference model's own logprobs, which takes no" in again.result.stdout
    assert "the reference model's own" not in run.result.stdout


def test_a_preference_for_length_is_called_that(project):
    run = with_pairs(project, pairs(chosen="xxx", rejected="x")).run()
    assert "of always preferring the longer reply" in run.result.stdout
