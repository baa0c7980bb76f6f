"""Whole runs on images: what the tower encodes, and how a run that trains it resumes."""

import pytest
import torch
from safetensors.torch import load_file
from transformers.models.idefics3.modeling_idefics3 import Idefics3VisionTransformer

from tests import tiny_vision
from tests.project import write_lines
from tests.staged_runs import outcome, stopped

pytestmark = pytest.mark.soak
ROWS = 8
RUN = (
    "algorithm.kl_coef=0.1",
    "evaluation={instances=2, every=2}",
    "training={steps=4, learning_rate=3e-3, checkpoint_every=2, weight_decay=0.1}",
)


@pytest.fixture
def pictured(project):
    for number in range(ROWS):
        tiny_vision.picture(number).save(project.folder / f"{number}.png")
    rows = [{"prompt": "what is it", "image": f"{n}.png"} for n in range(ROWS)]
    write_lines(project.folder / "train.jsonl", rows)
    return project


def tower_of(folder):
    weights = load_file(folder / "model.safetensors")
    own = sorted(name for name in weights if "vision_model" in name or "connector" in name)
    return torch.cat([weights[name].flatten() for name in own])


def test_a_run_encodes_each_image_once_and_saves_its_tower_as_it_was(pictured, vision_model):
    base, calls = vision_model("idefics3"), []

    def count(module, *_):
        calls.extend([1] * isinstance(module, Idefics3VisionTransformer))

    with torch.nn.modules.module.register_module_forward_hook(count):
        run = pictured.run(f"model.base='{base}'", *RUN)
    assert len(calls) == ROWS
    assert torch.equal(tower_of(run.path / "model"), tower_of(base))


@pytest.mark.parametrize(
    ("family", "lora"), [("idefics3", "false"), ("qwen3_vl", "{rank=4}"), ("gemma3", "false")]
)
def test_a_run_that_trains_its_tower_resumes_exactly(pictured, vision_model, family, lora):
    settings = (f"model={{base='{vision_model(family)}', train_vision=true, lora={lora}}}", *RUN)
    whole, resumed = pictured.run(*settings), stopped(pictured, "rl", 3, *settings)
    resumed.resume()
    assert outcome(resumed) == outcome(whole)
    assert all(each["logprob_gap_max"] < 1e-4 for each in whole.metrics)
    if family == "idefics3":
        assert not torch.equal(tower_of(whole.path / "model"), tower_of(vision_model(family)))


def test_a_base_adapter_needs_layers_in_the_tower_unless_a_stage_merges_it(pictured, vision_model):
    short = "model.lora={rank=2}", "training.steps=1", "evaluation.instances=2"
    first = pictured.run(f"model.base='{vision_model('gemma3')}'", *short)
    base = f"model.base='{first.path / 'model'}'"
    refused = pictured.run(base, *short, "model.train_vision=true", expect=2)
    assert "has no layers in the vision tower" in refused.result.output
    stages = 'stages=[{kind="rl", name="a"}, {kind="rl", name="b", model.train_vision=true}]'
    pictured.run(base, *short, stages)
