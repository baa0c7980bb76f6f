"""The memory that `rlrun plan` estimates, against a traced training step at real sizes."""

import json
from types import SimpleNamespace

import pytest
import torch

from orchestrator.models.loading import add_lora
from orchestrator.models.quantization import QuantizedLinear
from orchestrator.records import Group
from orchestrator.training.chunked_logprobs import LogitTransform
from orchestrator.validation.runner import load_config
from tests import tiny
from tests.configs import plan, write
from tests.gpu.shapes import SHAPES
from tests.gpu.simulated import GPU
from tests.gpu.tracing import TracedGpu, traced_model
from tests.project import write_lines
from tests.trainers import Rl

pytestmark = pytest.mark.slow

PROMPT, SHORT_REPLY = 64, 1024
LORA, CHECKPOINTING = "model.lora.rank=16", "training.gradient_checkpointing=true"
OFFLOADING = "training.offload_optimizer=true"
PADDED_FAMILY = {"model_type": "mistral", "sliding_window": None}
CONFIG = """
    model = { base = "./model" }
    environment = { kind = "dataset", train = "train.jsonl", graders = [{ kind = "exact" }] }
    compute = { gpu_count = 1 }
    rollout = { prompts_per_step = 1, concurrency = 1 }
    training = { offload_optimizer = false }
"""


def group(longest, prompt):
    """Short replies fill the first pass. The second, which also holds the first's gradients, has
    the longest reply and is filled up too."""
    count = max(6, longest * 3 // 2 // SHORT_REPLY)
    lengths = [SHORT_REPLY] * count + [longest - prompt] + [SHORT_REPLY] * (count // 3 - 1)
    return Group([tiny.rollout([0] * prompt, [n] * size, reward=n) for n, size in enumerate(lengths)])  # fmt: skip


def quantize(model):
    """Gives the layers what loading in 4 bits would, since a trace has no weights to load."""
    pytest.importorskip("bitsandbytes")
    for name, layer in list(model.model.named_modules()):
        if type(layer) is torch.nn.Linear:
            count = layer.weight.numel()
            codes = torch.empty(count // 2, 1, dtype=torch.uint8, device=GPU)
            scales = torch.empty(count // 64, device=GPU)
            state = SimpleNamespace(shape=layer.weight.shape, blocksize=64, quant_type="nf4", absmax=scales, nested=False)  # fmt: skip
            weight = SimpleNamespace(data=codes, quant_state=state)
            loaded = SimpleNamespace(weight=weight, bias=None, source_cls=torch.nn.Linear)
            model.model.set_submodule(name, QuantizedLinear(loaded))


def assert_planned(folder, shape, card, longest, *overrides, prompt=PROMPT, **changes):
    rollouts = group(longest, prompt)
    write(folder / "model" / "config.json", json.dumps(SHAPES[shape] | changes))
    rows = [{"prompt": f"{n} " + "word " * prompt, "answer": "1"} for n in range(20)]
    write_lines(folder / "train.jsonl", rows)
    file = write(folder / "config.toml", CONFIG)
    overrides = (
        f"compute.gpu_type={card}",
        f"rollout.group_size={len(rollouts.rollouts)}",
        f"rollout.max_new_tokens={longest - prompt}",
        f"rollout.max_prompt_tokens={prompt}",
        *overrides,
    )
    (estimate,) = plan(file, *overrides)["memory"]
    config = load_config(file, overrides)
    with TracedGpu(estimate["capacity_bytes"]) as gpu:
        model = traced_model(shape, **changes)
        if config.model.quantization:
            quantize(model)
            gpu.reset()
        if config.model.lora:
            model = add_lora(model, config.model.lora, None, 0)
        Rl(model, config).step([rollouts], 1)
    planned = estimate["peak_bytes"] - estimate["parts"]["runtime"]
    assert 0.7 * planned < gpu.peak_bytes <= planned


@pytest.mark.parametrize(
    ("shape", "card", "longest", "overrides"),
    [
        ("qwen3-8b", "H100", 16_384, (LORA, CHECKPOINTING)),
        ("qwen3-8b", "H100", 16_384, (OFFLOADING, CHECKPOINTING)),
        ("qwen3-8b", "RTX-4090", 16_384, (LORA, CHECKPOINTING, "model.quantization=nf4")),
        ("qwen3-8b", "L40S", 2048, (LORA,)),  # here the free memory decides the size of a pass
        ("qwen3-0.6b", "H100", 16_384, ()),
        ("qwen3-0.6b", "L4", 16_384, (CHECKPOINTING, "algorithm.kl_coef=0.1")),
    ],
)
def test_the_plan_covers_a_steps_peak(tmp_path, shape, card, longest, overrides):
    assert_planned(tmp_path, shape, card, longest, *overrides)


def test_the_plan_covers_the_copies_of_a_long_shared_prompt(tmp_path):
    assert_planned(tmp_path, "qwen3-0.6b", "H100", 16_384, LORA, CHECKPOINTING, prompt=8192)


def test_the_plan_covers_a_models_own_forward_pass(tmp_path, monkeypatch):
    # The trainer learns this from the values of logits, which a trace does not have.
    monkeypatch.setattr("orchestrator.training.worker.logit_transform", lambda _: LogitTransform())
    assert_planned(tmp_path, "qwen3-0.6b", "H100", 16_384, CHECKPOINTING, **PADDED_FAMILY)
