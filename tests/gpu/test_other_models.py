"""A stage's other models on the simulated GPU, and their traced memory against the plan's."""

import asyncio
import json
from dataclasses import replace

import pytest
import torch

from orchestrator.config.graders import LocalModel
from orchestrator.models.loading import add_lora
from orchestrator.models.source import ModelSource
from orchestrator.models.value_head import meta_classifier
from orchestrator.records import Segment
from orchestrator.reward_models.classifier import Classifier
from orchestrator.reward_models.encoding import Encoded
from orchestrator.training.datum import Datum
from orchestrator.training.trainer import local_trainers
from orchestrator.validation.runner import load_config
from tests.configs import plan, write
from tests.gpu.shapes import SHAPES, model_config
from tests.gpu.simulated import GPU
from tests.gpu.tracing import TracedGpu, traced_model
from tests.project import write_lines
from tests.reward_models.classifiers import save
from tests.trainers import GivenModel

FEW_LAYERS = {"num_hidden_layers": 4}
PROMPT, REPLY = 64, 4032
LORA, CHECKPOINTING = "model.lora.rank=16", "training.gradient_checkpointing=true"
CONFIG = f"""
    model = {{ base = "./qwen3-0.6b" }}
    environment = {{ kind = "dataset", train = "rows.jsonl", graders = [{{ kind = "exact" }}] }}
    compute = {{ gpu_count = 1, gpu_type = "H100" }}
    training = {{ offload_optimizer = false, micro_batch_tokens = 16384 }}
    [rollout]
    prompts_per_step = 1
    concurrency = 1
    max_prompt_tokens = {PROMPT}
    max_new_tokens = {REPLY}
"""


@pytest.mark.parametrize("dtype", ["float32", "auto"])
def test_a_reward_model_scores_as_on_the_cpu(gpu, dtype, tmp_path):
    rows = [Encoded((0, 2, 9, 10, 3, 11)), Encoded((0, 2, 12))]
    model = LocalModel(str(save(tmp_path)), None, dtype, None, 4096)
    on_gpu, on_cpu = (Classifier(model, str(each), {}) for each in (GPU, "cpu"))
    assert gpu.live_bytes
    tolerance = 1e-5 if dtype == "float32" else 0.1
    for own, expected in zip(on_gpu.logits(rows), on_cpu.logits(rows), strict=True):
        assert own == pytest.approx(expected, abs=tolerance)


def traced_role(role, settings):
    name = (role.source or settings.model).base.rpartition("/")[2]
    if role.has_value_head:
        model = meta_classifier(model_config(name, **FEW_LAYERS)).to(GPU, torch.bfloat16).eval()
    else:
        model = traced_model(name, **FEW_LAYERS)
    if role.is_trained and settings.model.lora:
        model = add_lora(model, settings.model.lora, None, 0)
    return GivenModel(
        role.source or settings.model,
        settings.training,
        ModelSource(name),
        frozen=not role.is_trained,
        has_value_head=role.has_value_head,
        given=model if role.is_trained else model.requires_grad_(False),
    )


def summed(batch, totals):
    return batch.logprobs.sum(), {}


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        ("algorithm.name=ppo",),
        ("stages=[{kind='distill', teacher='FOLDER/qwen3-8b'}]", LORA, CHECKPOINTING),
        ("algorithm={name='ppo', critic.model='FOLDER/qwen3-8b'}", LORA),
        ("stages=[{kind='dpo', data='FOLDER/rows.jsonl', batch_size=4, max_tokens=4096}]",),
        (
            "stages=[{kind='reward_model', data='FOLDER/rows.jsonl', batch_size=4, max_tokens=4096}]",
        ),
    ],
)
def test_the_plan_covers_the_peak_of_all_roles(overrides, tmp_path):
    for name, shape in SHAPES.items():
        write(tmp_path / name / "config.json", json.dumps(shape | FEW_LAYERS))
    texts = {"answer": "1", "chosen": "yes " * REPLY, "rejected": "not " * REPLY}
    write_lines(tmp_path / "rows.jsonl", [{"prompt": f"{n} " + "word " * PROMPT} | texts for n in range(20)])  # fmt: skip
    file = write(tmp_path / "config.toml", CONFIG)
    overrides = [each.replace("FOLDER", str(tmp_path)) for each in overrides]
    (estimate,) = plan(file, *overrides)["memory"]
    (stage,) = load_config(file, overrides).resolved_stages

    # Eight sequences fill two passes, of which the second also holds the first's gradients.
    segments = [Segment([0] * PROMPT, [n] * REPLY, [1] * REPLY, [0.0] * REPLY) for n in range(8)]
    data = [Datum.from_segments([each], unit=n // 2) for n, each in enumerate(segments)]
    with TracedGpu(estimate["capacity_bytes"]) as gpu:
        specs = {}
        for role in stage.roles:
            is_copy = not role.is_trained and not role.source
            specs[role.name] = (
                replace(specs["policy"], frozen=True)
                if is_copy
                else traced_role(role, stage.settings)
            )
        for trainer in [*local_trainers(specs, GPU).values()] * 2:
            work = trainer.forward(data) if trainer.spec.frozen else trainer.update(data, summed, 1)
            asyncio.run(work)
    planned = estimate["peak_bytes"] - estimate["parts"]["runtime"]
    print(f"traced {gpu.peak_bytes / planned:.0%} of the planned {planned / 1e9:.1f} GB")
    assert 0.7 * planned < gpu.peak_bytes <= planned
