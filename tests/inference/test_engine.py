"""What every engine must do, then what is special to the built-in one."""

import asyncio
import copy
from collections import Counter
from contextlib import closing

import pytest
import torch

from orchestrator.errors import InputError, RunError
from orchestrator.inference.builtin.engine import BuiltinEngine
from orchestrator.inference.builtin.sampling import pick_tokens
from orchestrator.inference.engine import SamplingParams
from orchestrator.records import Image, ImageSpan, ModelInput
from tests import tiny
from tests.inference.over_http import OverHttp
from tests.inference.watching import passes_of

PROMPT = tiny.PROMPTS[0]


@pytest.fixture(params=["here", "over HTTP"])
def any_engine(request, engine, model):
    if request.param == "here":
        yield engine
    else:
        with closing(OverHttp(model)) as served:
            yield served


def sample(engine, **params):
    return tiny.sample_together(engine, [(PROMPT, SamplingParams(**params))])[0]


def test_greedy_replies_equal_those_of_generate(any_engine, model):
    model.generation_config.eos_token_id = None
    expected = model.generate(torch.tensor([PROMPT]), max_new_tokens=50, do_sample=False)
    reply = sample(any_engine, max_new_tokens=50, temperature=0)
    assert reply.token_ids == expected[0, len(PROMPT) :].tolist()
    assert reply.finish_reason == "length"


def test_a_reply_depends_on_its_seed_and_not_on_its_neighbours(any_engine):
    own = (PROMPT, SamplingParams(12, seed=5))
    others = [
        (p, SamplingParams(9, temperature=i / 2, top_p=0.5)) for i, p in enumerate(tiny.PROMPTS)
    ]
    alone = tiny.sample_together(any_engine, [own])[0]
    assert tiny.sample_together(any_engine, [*others, own])[-1].token_ids == alone.token_ids
    assert sample(any_engine, max_new_tokens=12, seed=6).token_ids != alone.token_ids


def test_the_sampling_defaults_of_a_model_are_not_used(any_engine, model):
    before = sample(any_engine, max_new_tokens=12)
    model.generation_config.update(do_sample=True, top_k=1, temperature=0.1, repetition_penalty=9.0)
    assert sample(any_engine, max_new_tokens=12) == before


def test_any_stop_token_ends_a_reply_and_is_kept_even_at_the_limit(any_engine):
    free = sample(any_engine, max_new_tokens=12).token_ids
    for token in free[3:6]:
        end = free.index(token) + 1
        reply = sample(any_engine, max_new_tokens=end, stop_token_ids=frozenset({999, token}))
        assert (reply.token_ids, reply.finish_reason) == (free[:end], "stop")


def test_a_stop_string_may_span_tokens(any_engine):
    free = sample(any_engine, max_new_tokens=12).token_ids
    reply = sample(any_engine, max_new_tokens=12, stop=("never", tiny.detokenize(free[4:7])))
    assert (reply.token_ids, reply.finish_reason) == (free[:7], "stop")


def test_published_weights_are_sampled_from_after_sleep_and_wake(any_engine, model, tmp_path):
    weights = {name: p.detach() * 0.5 for name, p in model.named_parameters()}
    params = SamplingParams(6)
    halved = copy.deepcopy(model)
    halved.load_state_dict(weights, strict=False)
    halved.save_pretrained(tmp_path)

    async def scenario():
        before = await any_engine.sample(ModelInput.from_tokens(PROMPT), params)
        await any_engine.sleep()
        waiting = asyncio.ensure_future(any_engine.sample(ModelInput.from_tokens(PROMPT), params))
        for _ in range(20):
            await asyncio.sleep(0)
        assert not waiting.done()
        await any_engine.update_weights(
            weights if isinstance(any_engine, BuiltinEngine) else tmp_path, 1
        )
        await any_engine.wake()
        return before, await waiting

    before, after = asyncio.run(scenario())
    assert (before.weights_version, after.weights_version) == (0, 1)
    assert all(torch.equal(p, weights[name]) for name, p in model.named_parameters())
    fresh = tiny.plain_logprobs(model, PROMPT, after.token_ids)
    assert after.logprobs == pytest.approx(fresh.tolist(), abs=1e-4)


def test_a_cancelled_request_leaves_the_others_alone(any_engine):
    async def scenario():
        doomed = asyncio.ensure_future(
            any_engine.sample(ModelInput.from_tokens(PROMPT), SamplingParams(200))
        )
        other = asyncio.ensure_future(
            any_engine.sample(ModelInput.from_tokens(PROMPT), SamplingParams(12))
        )
        for _ in range(4):
            await asyncio.sleep(0)
        doomed.cancel()
        return await other

    assert asyncio.run(scenario()).token_ids == sample(any_engine, max_new_tokens=12).token_ids


def test_a_listener_hears_each_token_before_the_next_is_computed(engine, model):
    events = []
    model.get_input_embeddings().register_forward_pre_hook(lambda *_: events.append("forward"))
    reply = asyncio.run(
        engine.sample(ModelInput.from_tokens(PROMPT), SamplingParams(5), on_token=events.append)
    )
    assert events == [event for token in reply.token_ids for event in ("forward", token)]


def test_broken_weights_raise_instead_of_hanging(any_engine, model):
    model.lm_head.weight.data[5] = torch.nan
    with pytest.raises(RunError, match="not finite"):
        sample(any_engine, max_new_tokens=4)


def test_a_prompt_is_prefilled_once_and_finished_rows_are_dropped(engine, model):
    shapes = passes_of(model)
    tiny.sample_together(engine, [(PROMPT, SamplingParams(n, seed=n)) for n in (1, 2, 3, 3)])
    assert [rows * width for rows, width in shapes] == [len(PROMPT), 3, 2]


@pytest.mark.parametrize(
    ("temperature", "top_p", "expected"),
    [
        (1.0, 1.0, [0.2, 0.0, 0.5, 0.3, 0.0]),
        (0.5, 1.0, [4 / 38, 0.0, 25 / 38, 9 / 38, 0.0]),
        (1.0, 0.6, [0.0, 0.0, 5 / 8, 3 / 8, 0.0]),
        (0.0, 1.0, [0.0, 0.0, 1.0, 0.0, 0.0]),
    ],
)
def test_tokens_are_drawn_in_proportion(temperature, top_p, expected):
    logits = torch.tensor([0.2, 0.0, 0.5, 0.3, 0.0]).log().expand(1001, -1)
    uniforms = torch.linspace(0, 1, 1001)  # with 1.0, which a draw can round up to
    ones = torch.ones(1001)
    tokens, logprobs = pick_tokens(logits, ones * temperature, ones * top_p, uniforms)
    counts = Counter(tokens.tolist())
    assert [counts[token] / 1001 for token in range(5)] == pytest.approx(expected, abs=2e-3)
    assert all(expected[token] > 0 for token in counts)
    assert torch.allclose(logprobs, (logits[0] / (temperature or 1)).log_softmax(-1)[tokens])


@pytest.mark.parametrize(
    ("temperature", "top_p", "expected"),
    [(1.0, 1.0, [0.2, 0, 0.5, 0.3]), (1.0, 0.6, [0, 0, 5 / 8, 3 / 8]), (0.0, 1.0, [0, 0, 1, 0])],
)
def test_a_banned_token_leaves_the_others_their_proportions_and_logprobs(
    temperature, top_p, expected
):
    logits = torch.tensor([0.2, 1.0, 0.5, 0.3]).log() + torch.tensor([0, 500, 0, 0])
    uniforms, ones = torch.linspace(0, 1, 1001), torch.ones(1001)
    tokens, logprobs = pick_tokens(
        logits.expand(1001, -1),
        ones * temperature,
        ones * top_p,
        uniforms,
        banned_ids=torch.tensor([1]),
    )
    assert (tokens.bincount(minlength=4) / 1001).tolist() == pytest.approx(expected, abs=2e-3)
    assert 1 not in tokens
    assert torch.allclose(logprobs, logits.log_softmax(-1)[tokens])


def test_an_image_is_refused_and_the_engine_keeps_working():
    engine = BuiltinEngine(tiny.model(), tiny.detokenize)
    prompt = ModelInput((0, 2, 2), (ImageSpan(Image("ab", "image/png", 1, 1, b""), 1, 3),))
    with pytest.raises(InputError, match="`llama` model cannot read images"):
        asyncio.run(engine.sample(prompt, SamplingParams(1)))
    (sample,) = tiny.sample_together(engine, [([0, 2], SamplingParams(1))])
    assert len(sample.token_ids) == 1
