"""The sampler's memory and host waits, traced at real sizes."""

import pytest
import torch

from orchestrator.inference.builtin import gpu_memory, sampling
from orchestrator.inference.builtin.compilation import CudaGraphs
from orchestrator.inference.builtin.engine import BuiltinEngine
from orchestrator.inference.builtin.token_budget import sampling_memory
from orchestrator.inference.engine import SamplingParams
from tests import tiny
from tests.gpu.tracing import TracedGpu, traced_model


def groups(count, size, prompt_tokens, params):
    return [([group + 1] * prompt_tokens, params) for group in range(count) for _ in range(size)]


def test_256_replies_of_1000_tokens_take_their_cache_and_one_wait_a_token(monkeypatch):
    """Every step is scheduled and uploaded. The operators of its forward pass and of its draw depend
    only on its size, so they are traced once for each size."""
    sizes, pick_tokens = {}, sampling.pick_tokens

    def once(_, size, compute):
        if size not in sizes:
            sizes[size] = compute()
        return sizes[size]

    def pick_once(logits, *settings):
        return once(None, len(logits), lambda: pick_tokens(logits, *settings))

    monkeypatch.setattr(CudaGraphs, "run", once)
    monkeypatch.setattr(sampling, "pick_tokens", pick_once)
    with TracedGpu() as gpu:
        model = traced_model("qwen3-0.6b")
        tiny.sample_together(BuiltinEngine(model, None), [([1], SamplingParams(1))])  # self-checks
        sizes.clear()
        gpu.reset()
        weights, engine = gpu.live_bytes, BuiltinEngine(model, None, max_batch=256)
        replies = tiny.sample_together(engine, groups(32, 8, 100, SamplingParams(1000)))
    assert {len(reply.token_ids) for reply in replies} == {1000}
    needed = (32 * 100 + 256 * 1000) * 2 * 28 * 8 * 128 * 2
    assert needed <= gpu.peak_bytes - weights <= 1.1 * needed
    assert gpu.waits.total() == 1000
    assert [size for size in sizes if isinstance(size, tuple)] == [(256, 1024), (256, 2048)]


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, pytest.param(torch.float32, marks=pytest.mark.slow)]
)
def test_thousands_of_long_prompts_fit_in_little_more_than_the_workspace(dtype):
    with TracedGpu() as gpu:
        model = traced_model("qwen3-8b", dtype, num_hidden_layers=1)
        memory = sampling_memory(model)
        least = memory.paged_workspace(gpu_memory.MAX_ROWS) + 2**18 * memory.cache_per_token
        gpu.capacity = gpu.live_bytes + int(least / gpu_memory.USABLE_SHARE)
        requests = groups(8, 256, 2000, SamplingParams(2, top_p=0.9))
        replies = tiny.sample_together(BuiltinEngine(model, None, max_batch=2048), requests)
    assert {len(reply.token_ids) for reply in replies} == {2}
