"""The built-in engine changes its weights between two tokens, without waiting for replies."""

import asyncio
import copy

import pytest
import torch

from orchestrator.errors import RunError
from orchestrator.inference.engine import EpisodeCache, SamplingParams
from orchestrator.models.architecture import cache_keyword
from orchestrator.records import ModelInput
from tests.inference.watching import assert_exact, greedy, passes_of, started, tokens

PROMPT = tokens(12)


def halved(model):
    return {name: p.detach() * 0.5 for name, p in model.named_parameters()}


@torch.no_grad()
def logprobs_across(old, new, prompt, reply, drawn_by_old):
    """The definition: the new weights continue on the keys and values of the old ones."""
    output, logprobs = old(input_ids=torch.tensor([prompt]), use_cache=True), []
    for count, token in enumerate(reply, start=1):
        logprobs.append(output.logits[0, -1].log_softmax(-1)[token].item())
        cache = {cache_keyword(old): output[cache_keyword(old)]}
        model = old if count < drawn_by_old else new
        output = model(input_ids=torch.tensor([[token]]), use_cache=True, **cache)
    return logprobs


def test_a_reply_under_way_continues_and_a_later_one_has_only_the_new_weights(engine, model):
    old, heard = copy.deepcopy(model), []

    async def scenario():
        prompt = ModelInput.from_tokens(PROMPT)
        early = asyncio.create_task(
            engine.sample(prompt, SamplingParams(12), on_token=heard.append)
        )
        for _ in range(6):
            await asyncio.sleep(0)
        drawn_by_old = len(heard)
        await engine.update_weights(halved(model), version=1)
        assert len(heard) == drawn_by_old
        late = await engine.sample(prompt, SamplingParams(3))
        assert not early.done()
        return await early, late, drawn_by_old

    early, late, drawn_by_old = asyncio.run(scenario())
    assert drawn_by_old > 2
    assert (early.weights_version, late.weights_version) == (0, 1)
    expected = logprobs_across(old, model, PROMPT, early.token_ids, drawn_by_old)
    assert early.logprobs == pytest.approx(expected, abs=1e-4)
    assert_exact(model, PROMPT, late)


def test_a_turn_that_spans_an_update_leaves_nothing_for_the_next(engine, model):
    cache = EpisodeCache()

    async def scenario():
        first = await started(engine, PROMPT, greedy(6), cache)
        await engine.update_weights(halved(model), version=1)
        prompt, passes = PROMPT + (await first).token_ids, passes_of(model)
        second = await engine.sample(ModelInput.from_tokens(prompt), greedy(3), cache=cache)
        return prompt, second, passes[0]

    prompt, second, first_pass = asyncio.run(scenario())
    assert first_pass == (1, len(prompt))
    assert_exact(model, prompt, second)


def test_nothing_is_sampled_from_weights_that_were_half_copied(engine, model):
    weights = halved(model)
    broken = weights | {list(weights)[3]: torch.zeros(3, 5, 7)}

    async def scenario():
        running = await started(engine, PROMPT, greedy(20))
        with pytest.raises(RuntimeError):
            await engine.update_weights(broken, version=1)
        for doomed in (running, engine.sample(ModelInput.from_tokens(PROMPT), greedy(2))):
            with pytest.raises(RunError, match="a weight update failed"):
                await doomed
        await engine.update_weights(weights, version=1)
        return await engine.sample(ModelInput.from_tokens(PROMPT), greedy(4))

    assert_exact(model, PROMPT, asyncio.run(scenario()))
