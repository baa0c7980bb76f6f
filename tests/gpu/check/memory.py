"""Compares peak memory with the plan. A GPU that another process uses spoils these figures."""

import asyncio
import math
from dataclasses import replace

import torch

from orchestrator.api import load
from orchestrator.inference.builtin.gpu_memory import PAGE_TOKENS, USABLE_SHARE
from orchestrator.inference.builtin.token_budget import sampling_memory
from orchestrator.inference.engine import SamplingParams
from orchestrator.models.device import free_memory
from tests import tiny
from tests.gpu.check.agreement import TEMPERATURE, compare_turns, in_float32
from tests.gpu.check.launches import project, step_workload, used_bytes
from tests.gpu.check.setup import LORA, Setup, update

RESIDENT = {"offload_optimizer": False}
CASES = {
    "all weights": ({}, RESIDENT),
    "offloaded, 8-bit": ({}, {"offload_optimizer": True, "optimizer": "adamw_8bit"}),
    "LoRA, checkpointing": ({"lora": LORA}, RESIDENT | {"gradient_checkpointing": True}),
    "QLoRA": ({"lora": LORA, "quantization": "nf4"}, RESIDENT),
}
"""The keys of `[model]` and `[training]`."""
CACHE_MARGIN = 1.1


def against_the_plan(context):
    with Setup(context) as setup:
        workload = replace(step_workload(setup, steps=2), prompts=2, group_size=4)
        workload = replace(workload, new_tokens=setup.sizes.long_sequence // 4)
        config = project(workload, context.folder)
        for name, (model, training) in CASES.items():
            with context.part(name):
                overrides = {f"model.{key}": value for key, value in model.items()}
                overrides |= {f"training.{key}": value for key, value in training.items()}
                plan = load(config, overrides).plan()
                data = setup.groups([plan["prompt_tokens"]] * 2, [workload.new_tokens] * 4)
                setup.free()
                _train(setup.trainer(setup.spec("qwen3", model, training)), data)
                _compare(setup, name, _peak_bytes(setup), plan["peak_memory_bytes"])
        for part in (_sample_freely, _sample_in_little_memory):
            with context.part("sampling"):
                setup.free()
                part(setup, setup.spec("qwen3"))


def _train(trainer, data):
    """Only the second update has the optimizer's whole state beside its passes."""
    for _ in range(2):
        update(trainer, data)


def _sample_freely(setup, spec):
    """The plan counts the least with which sampling works. With more memory at hand, the engine
    should take what the batch needs, and no more."""
    model, rows = setup.model(spec), setup.sizes.decoding_rows[-1]
    tokens, memory = setup.sizes.decoding_tokens, sampling_memory(model)
    setup.free()
    before = _peak_bytes(setup)
    _sample(setup, model, rows, tokens)
    cache = (rows + math.ceil(rows / 8)) * tokens * memory.cache_per_token
    allowed = before + CACHE_MARGIN * cache + memory.paged_workspace(rows)
    _compare(setup, "sampling", _peak_bytes(setup), allowed)


def _sample_in_little_memory(setup, spec):
    """With the GPU filled up, replies must wait or be preempted, and still be right."""
    model, exact_model = setup.model(spec), setup.model(in_float32(spec))
    rows, tokens, memory = 16, setup.sizes.decoding_tokens + 8, sampling_memory(model)
    cache = (rows + 8) * PAGE_TOKENS * memory.cache_per_token  # the replies need two pages each
    room = (cache + memory.paged_workspace(rows)) / USABLE_SHARE
    setup.free()
    filled = max(0, int(free_memory(setup.device) - room)) if setup.is_gpu else 0
    ballast = torch.empty(filled, dtype=torch.uint8, device=setup.device)
    turns = _sample(setup, model, rows, tokens)
    del ballast
    name = "sampling in little memory"
    setup.context.record(name, compare_turns(setup, name, turns, model, exact_model))


def _sample(setup, model, rows, tokens):
    """Groups of eight rows share a prompt, which is as long as their replies."""
    engine, prompts = setup.engine(model, rows), [setup.tokens(tokens) for _ in range(0, rows, 8)]
    prompts = [prompts[row // 8] for row in range(rows)]
    params = (SamplingParams(tokens, TEMPERATURE, seed=row) for row in range(rows))
    replies = tiny.sample_together(engine, list(zip(prompts, params, strict=True)))
    asyncio.run(engine.sleep())
    return list(zip(prompts, replies, strict=True))


def _peak_bytes(setup):
    """torch's peak, and what the CUDA context and its libraries take beside it."""
    if not setup.is_gpu:
        return 0
    return torch.cuda.max_memory_reserved() + used_bytes(setup) - torch.cuda.memory_reserved()


def _compare(setup, name, peak, planned):
    figures = {"peak_gb": peak / 1e9 if setup.is_gpu else None, "planned_gb": planned / 1e9}
    setup.context.record(name, figures)
    failure = f"{name}: its peak is {peak / 1e9:.1f} GB, and {planned / 1e9:.1f} were planned"
    setup.context.require(peak <= planned, failure)
