"""The built-in engine samples from prompts with images as the plain model would."""

import asyncio
import copy
from dataclasses import replace
from functools import cache

import pytest
import torch

from orchestrator.config.model import LoraConfig
from orchestrator.errors import InputError
from orchestrator.inference.builtin import fused_decoder, scheduler
from orchestrator.inference.builtin.decoders import Batching
from orchestrator.inference.engine import EpisodeCache, LogprobRecord, SamplingParams
from orchestrator.models.loading import add_lora
from orchestrator.models.vision import features
from orchestrator.records import ModelInput
from tests import tiny_vision
from tests.inference.seeing import (
    TALL,
    TWIN,
    WIDE,
    Checkpoint,
    engine_for,
    sample_all,
    tower_passes,
)
from tests.inference.watching import greedy, passes_of

KINDS = ["idefics3", "qwen3_vl", "gemma3"]
"""The fused path, M-RoPE with DeepStack, and attention within an image."""


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    return cache(lambda family: Checkpoint(tmp_path_factory.mktemp(family), family))


@pytest.mark.parametrize("family", tiny_vision.FAMILIES)
def test_episodes_with_several_images_are_exact_and_encode_each_once(checkpoints, family, caplog):
    saved = checkpoints(family)
    model = saved.load()
    encoded = tower_passes(model)
    saved.assert_exact(saved.play(engine_for(model)))
    assert len(encoded) == 3
    assert "turned off" not in caplog.text


@pytest.mark.parametrize("family", [*KINDS, "qwen3_5"])
def test_a_group_computes_its_prompt_once_and_a_later_turn_only_what_is_new(checkpoints, family):
    saved, kept = checkpoints(family), EpisodeCache()
    model, prompt = saved.load(), saved.prompt("look", WIDE, "?")
    engine, passes = engine_for(model), passes_of(model)
    sample_all(engine, [prompt] * 4, greedy(1))
    assert passes == [(1, len(prompt))]
    ((_, reply),) = sample_all(engine, [prompt], cache=kept)
    later = saved.prompt(prompt, reply.token_ids, TALL, "?")
    saved.assert_exact(sample_all(engine, [later], greedy(1), kept))
    assert passes[-1] == (1, len(saved.prompt(TALL, "?")) + 1)


@pytest.mark.parametrize("family", [*KINDS, "qwen3_5"])
def test_the_same_ids_with_another_image_share_no_cache(checkpoints, family):
    saved, kept = checkpoints(family), EpisodeCache()
    engine = engine_for(saved.load())
    one, other = (saved.prompt("a long start " * 6, each, "what?") for each in (WIDE, TWIN))
    assert one.token_ids == other.token_ids
    together = sample_all(engine, [one, other], greedy(2))
    assert together[0][1].logprobs != pytest.approx(together[1][1].logprobs, abs=1e-2)
    ((_, reply),) = sample_all(engine, [one], cache=kept)
    swapped = saved.prompt(other, reply.token_ids, "so?")
    saved.assert_exact(together + sample_all(engine, [swapped], cache=kept))


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_a_pass_that_recomputes_cached_tokens_may_begin_within_an_image(checkpoints, family):
    saved, kept = checkpoints(family), EpisodeCache()
    model, first = saved.load(), saved.prompt("a longer start", WIDE, "?")
    engine, passes = engine_for(model), passes_of(model)
    sample_all(engine, [first], greedy(1), kept)
    later = saved.prompt(first, "so")
    text = saved.prompt("x" * (len(later) - first.images[0].stop + 2))

    async def together():
        calls = engine.sample(later, greedy(2), cache=kept), engine.sample(text, greedy(2))
        return await asyncio.gather(*calls)

    saved.assert_exact(zip((later, text), asyncio.run(together()), strict=True))
    assert passes[1] == (2, len(text))


def test_a_sliding_window_may_be_shorter_than_an_image(tmp_path):
    saved = Checkpoint(tmp_path, "gemma3", sliding_window=3)
    saved.assert_exact(saved.play(engine_for(saved.load())))


def test_a_chunk_of_the_fused_prefill_may_end_within_an_image(checkpoints, monkeypatch):
    monkeypatch.setattr(fused_decoder, "PREFILL_CHUNK_TOKENS", 5)
    saved = checkpoints("idefics3")
    prompts = [saved.prompt("a", WIDE, "b", TALL, "?"), saved.prompt("a", WIDE, "?")]
    saved.assert_exact(sample_all(engine_for(saved.load()), prompts))


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3"])
def test_questions_on_one_image_compute_it_once(checkpoints, family):
    saved = checkpoints(family)
    model, start = saved.load(), saved.prompt("a long start " * 6, WIDE)
    engine, passes = engine_for(model), passes_of(model)
    saved.assert_exact(sample_all(engine, [saved.prompt(start, each) for each in ("x?", "y?")]))
    assert passes[:2] == [(1, len(start)), (2, 2)]


def test_a_common_start_does_not_cut_an_image_whose_tokens_see_each_other(checkpoints):
    saved = checkpoints("gemma3")
    whole = saved.prompt("a long start " * 6, WIDE, "?")
    cut = ModelInput(whole.token_ids[: whole.images[0].stop], whole.images)
    saved.assert_exact(sample_all(engine_for(saved.load()), [whole, cut]))


@pytest.mark.parametrize("use_cache", [True, False])
@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_a_model_that_cannot_be_batched_sees_too(checkpoints, family, use_cache, monkeypatch):
    monkeypatch.setattr(scheduler, "choose_batching", lambda _: Batching(longest=0))
    monkeypatch.setattr(scheduler, "cache_can_be_shared", lambda _: use_cache)
    saved = checkpoints(family)
    model, prompts = saved.load(), [saved.prompt("a", each, "?") for each in (WIDE, TWIN, WIDE)]
    if hasattr(model.model, "rope_deltas"):  # as a pass over other images leaves them
        model.model.rope_deltas = torch.tensor([[-5]])
    texts = [saved.prompt("x" * length) for length in (len(prompts[0]), 3)]
    saved.assert_exact(sample_all(engine_for(model), prompts + texts))


def test_a_bad_image_fails_only_its_own_requests(checkpoints, tmp_path):
    saved = checkpoints("qwen3_vl")
    good, twin = saved.prompt(WIDE, "?"), saved.prompt(TWIN, "?")
    (span,), engine = twin.images, engine_for(saved.load())
    features.forget_features()
    gone = replace(twin, images=(replace(span, image=replace(TWIN, source=tmp_path / "a.png")),))
    short = replace(twin, images=(replace(span, stop=span.stop - 1),))
    *bad, last = sample_all(engine, [gone, gone, short, good])
    for (_, error), cause in zip(bad, ("a.png", "a.png", "placeholders"), strict=True):
        assert isinstance(error, InputError)
        assert cause in str(error)
    saved.assert_exact([last])


def test_more_images_than_the_cache_of_features_holds_are_still_encoded_once(
    checkpoints, monkeypatch
):
    saved = checkpoints("idefics3")
    model, prompts = saved.load(), [saved.prompt(each, "?") for each in (WIDE, TWIN, TALL)]
    monkeypatch.setattr(features.cache, "max_bytes", 1)
    encoded = tower_passes(model)
    saved.assert_exact(sample_all(engine_for(model), [each for each in prompts for _ in range(2)]))
    assert len(encoded) == 3


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl"])
def test_an_image_is_encoded_again_only_after_an_update_of_the_tower(checkpoints, family):
    saved, kept = checkpoints(family), EpisodeCache()
    model, plain, prompt = saved.load(), copy.deepcopy(saved.plain), saved.prompt(WIDE, "?")
    engine, encoded = engine_for(model), tower_passes(model)
    sample_all(engine, [prompt], cache=kept)
    for version, (part, count) in enumerate([("embed_tokens", 1), ("vis", 2)], start=1):
        weights = {name: each.detach() / 2 for name, each in plain.named_parameters() if part in name}  # fmt: skip
        plain.load_state_dict(weights, strict=False)
        asyncio.run(engine.sleep())
        asyncio.run(engine.update_weights(weights, version))
        asyncio.run(engine.wake())
        saved.assert_exact(sample_all(engine, [prompt], cache=kept), plain)
        assert len(encoded) == count


@pytest.mark.parametrize("family", KINDS)
def test_an_adapter_applies_to_an_images_tokens(checkpoints, family):
    saved = checkpoints(family)
    model = add_lora(saved.load(), LoraConfig(rank=2), None, seed=0)
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(std=0.1)
    saved.assert_exact(sample_all(engine_for(model), [saved.prompt(WIDE, "?")]), model)


@pytest.mark.parametrize("family", KINDS)
def test_a_model_that_favors_vision_tokens_never_samples_one(checkpoints, family):
    saved = checkpoints(family)
    marks = [
        each for each in tiny_vision.MARKS[tiny_vision.kind(family)] if "utterance" not in each
    ]
    banned = [saved.prompt(each).token_ids[0] for each in marks]
    model, plain = saved.load(), copy.deepcopy(saved.plain)
    for each in (model, plain):  # one of the first two is then the likeliest by far
        head = each.lm_head.weight = torch.nn.Parameter(each.lm_head.weight.detach().clone())
        head.data[banned] *= 5
        head.data[banned[1]] = -head.data[banned[0]]
    engine, record = engine_for(model), LogprobRecord(alternatives=1000)
    prompts = [saved.prompt(WIDE, "?"), saved.prompt("text alone")]
    for params in (
        replace(greedy(5), record=record),
        SamplingParams(5),
        SamplingParams(5, top_p=0.1),
    ):
        played = sample_all(engine, prompts, params)
        assert not {token for _, reply in played for token in reply.token_ids} & set(banned)
        saved.assert_exact(played, plain)
    for scored in record.tokens:
        assert scored.alternatives[0] == (scored.token, scored.logprob)
        assert len(scored.alternatives) == len(head) - len(banned)
