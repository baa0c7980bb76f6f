"""Compares peak memory with the plan. A GPU that another process uses spoils these figures."""

import asyncio
import math
from dataclasses import replace

import torch

from orchestrator.api import load
from orchestrator.inference.builtin.gpu_memory import PAGE_TOKENS, USABLE_SHARE
from orchestrator.inference.builtin.token_budget import sampling_memory
from orchestrator.models.device import free_memory
from tests.gpu.check.agreement import TEMPERATURE, compare_turns, in_float32
from tests.gpu.check.launches import project, step_workload, used_bytes
from tests.gpu.check.setup import LORA, Setup, update
from tests.gpu.check.speed import sample_groups

RESIDENT = {"offload_optimizer": False}
CASES = {
    "all weights": ({}, RESIDENT),
    "offloaded, 8-bit": ({}, {"offload_optimizer": True, "optimizer": "adamw_8bit"}),
    "LoRA, checkpointing": ({"lora": LORA}, RESIDENT | {"gradient_checkpointing": True}),
    "QLoRA": ({"lora": LORA, "quantization": "nf4"}, RESIDENT),
}
"""The keys of `[model]` and `[training]`."""
CACHE_MARGIN = 1.1
LITTLE_MEMORY_BYTES = 18e9
"""The weights and the optimizer's state take 11 GB of it, and a pass of the usual size needs 19."""
KEPT_AFTER_SLEEP_BYTES = 300e6
"""For the workspaces of cuBLAS, and what the allocator cannot return."""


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
        for name, part in {
            "training in little memory": _train_in_little_memory,
            "sampling": _sample_freely,
            "sampling in little memory": _sample_in_little_memory,
        }.items():
            with context.part(name):
                setup.free()
                part(setup, name, setup.spec("qwen3"))


def _train(trainer, data):
    """Only the second update has the optimizer's whole state beside its passes."""
    for _ in range(2):
        update(trainer, data)


def _train_in_little_memory(setup, name, spec):
    """The passes must become small enough by themselves."""
    ballast = _ballast(setup, LITTLE_MEMORY_BYTES)
    _, group_size, reply = setup.sizes.step
    _train(setup.trainer(spec), setup.groups([50] * 4, [reply] * group_size))
    peak = (_peak_bytes(setup) - ballast.nbytes) / 1e9 if setup.is_gpu else None
    setup.context.record(name, {"peak_gb": peak})


def _sample_freely(setup, name, spec):
    """The plan counts the least with which sampling works. With more memory at hand, the engine
    should take what the batch needs, and no more."""
    model, rows = setup.model(spec), setup.sizes.decoding_rows[-1]
    tokens, memory = setup.sizes.decoding_tokens, sampling_memory(model)
    setup.free()
    before, reserved = _peak_bytes(setup), torch.cuda.memory_reserved()
    _sample(setup, model, rows, tokens)
    cache = (rows + math.ceil(rows / 8)) * tokens * memory.cache_per_token
    allowed = before + CACHE_MARGIN * cache + memory.paged_workspace(rows)
    _compare(setup, name, _peak_bytes(setup), allowed)
    kept = torch.cuda.memory_reserved() - reserved
    setup.context.require(kept <= KEPT_AFTER_SLEEP_BYTES, f"asleep, it keeps {kept / 1e9:.1f} GB")


def _sample_in_little_memory(setup, name, spec):
    """With the GPU filled up, replies must wait or be preempted, and still be right."""
    model, exact_model = setup.model(spec), setup.model(in_float32(spec))
    rows, tokens, memory = 16, setup.sizes.decoding_tokens + 8, sampling_memory(model)
    cache = (rows + 8) * PAGE_TOKENS * memory.cache_per_token  # the replies need two pages each
    ballast = _ballast(setup, (cache + memory.paged_workspace(rows)) / USABLE_SHARE)
    turns = _sample(setup, model, rows, tokens)
    del ballast
    setup.context.record(name, compare_turns(setup, name, turns, model, exact_model))


def _sample(setup, model, rows, tokens):
    """Each prompt is as long as its replies."""
    engine = setup.engine(model, rows)
    turns = sample_groups(setup, engine, rows, tokens, tokens, temperature=TEMPERATURE)
    asyncio.run(engine.sleep())
    return turns


def _ballast(setup, room):
    """A tensor that takes all but this much of the GPU's free memory."""
    setup.free()
    size = max(0, int(free_memory(setup.device) - room)) if setup.is_gpu else 0
    return torch.empty(size, dtype=torch.uint8, device=setup.device)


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
