"""Sampling from prompts with images on the simulated GPU."""

import asyncio

import pytest

from orchestrator.inference.builtin import gpu_memory, paged_attention
from orchestrator.inference.builtin.paged_decoder import PagedDecoder
from orchestrator.inference.engine import SamplingParams
from tests.gpu.simulated import GPU
from tests.gpu.test_paged_sampling import PAGE, leave_room_for
from tests.inference.seeing import TWIN, WIDE, Checkpoint, engine_for, sample_all, tower_passes


@pytest.fixture(autouse=True)
def _as_with_long_sequences(monkeypatch):
    monkeypatch.setattr(gpu_memory, "PAGE_TOKENS", PAGE)
    monkeypatch.setattr(gpu_memory, "MAX_PAGE_READS", 256)
    monkeypatch.setattr(gpu_memory, "PREFILL_TOKENS", 31)
    yield
    paged_attention.choose_kernel.cache_clear()


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl", "gemma3"])
def test_episodes_are_exact_and_sleep_frees_what_the_images_took(gpu, tmp_path, family):
    saved = Checkpoint(tmp_path, family)
    model = saved.load().to(GPU)
    engine, encoded, weights = engine_for(model), tower_passes(model), gpu.live_bytes
    saved.assert_exact(saved.play(engine))
    assert len(encoded) == 3
    asyncio.run(engine.sleep())
    assert gpu.live_bytes == weights


def test_a_preempted_reply_continues_with_its_own_image(gpu, tmp_path, monkeypatch):
    saved, lengths, prefill = Checkpoint(tmp_path, "idefics3"), [], PagedDecoder.prefill
    model, prompts = saved.load().to(GPU), [saved.prompt(each, "?") for each in (WIDE, TWIN)]

    def watched(self, prompts, rows):
        lengths.extend(len(prompt.tokens) for prompt in prompts)
        return prefill(self, prompts, rows)

    monkeypatch.setattr(PagedDecoder, "prefill", watched)
    leave_room_for(2 * gpu_memory.page_count(len(prompts[0])) + 1, model, monkeypatch)
    saved.assert_exact(sample_all(engine_for(model), prompts, SamplingParams(3 * PAGE)))
    assert max(lengths) > len(prompts[0])
