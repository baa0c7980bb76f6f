"""The tuned path's sampler on the simulated GPU, against the same on the CPU."""

import asyncio
import copy

import pytest
import torch

from orchestrator.errors import RunError
from orchestrator.inference.builtin import (
    compilation,
    gpu_memory,
    paged_attention,
    paged_decoder,
    paged_scheduler,
)
from orchestrator.inference.builtin.engine import BuiltinEngine
from orchestrator.inference.builtin.paged_decoder import PagedDecoder
from orchestrator.inference.builtin.sampling import pick_tokens
from orchestrator.inference.builtin.token_budget import sampling_memory
from orchestrator.inference.engine import EpisodeCache, SamplingParams
from orchestrator.models.self_check import outcomes
from orchestrator.records import ModelInput
from tests import tiny
from tests.gpu import graphs, kernels
from tests.gpu.simulated import GPU, SimulatedGpu
from tests.inference.test_in_flight_updates import halved, logprobs_across
from tests.inference.watching import assert_exact, greedy, passes_of, started, tokens
from tests.models.test_fused import assert_as_plain, build, run_episodes

PAGE = 8
PROMPT = tokens(21)
GROUPS = [
    (prompt, SamplingParams(4 + 5 * n, temperature=n / 2, top_p=(1, 0.7)[n % 2], seed=n))
    for prompt in (PROMPT, [*PROMPT[:12], 2, 3], [0])
    for n in range(4)
]


@pytest.fixture(autouse=True)
def _as_with_long_sequences(monkeypatch):
    monkeypatch.setattr(gpu_memory, "PAGE_TOKENS", PAGE)
    monkeypatch.setattr(gpu_memory, "MAX_PAGE_READS", 256)
    monkeypatch.setattr(gpu_memory, "PREFILL_TOKENS", 16)
    monkeypatch.setattr(gpu_memory, "SAMPLED_LOGITS", 8 * len(tiny.VOCABULARY))
    monkeypatch.setattr(paged_attention, "PLAIN_CHUNK_ELEMENTS", 2**13)


@pytest.fixture(autouse=True)
def _with_nothing_checked():
    earlier = dict(outcomes)
    outcomes.clear()
    yield
    paged_attention.choose_kernel.cache_clear()
    outcomes.clear()
    outcomes.update(earlier)


def on_gpu(model, dtype=torch.float32):
    return copy.deepcopy(model).to(GPU, dtype)


def leave_room_for(pages, model, monkeypatch):
    memory = sampling_memory(model)
    needed = memory.paged_workspace(gpu_memory.MAX_ROWS)
    needed += (pages + 0.5) * PAGE * memory.cache_per_token
    monkeypatch.setattr(paged_scheduler, "free_memory", lambda _: needed / gpu_memory.USABLE_SHARE)


def replies_of(model, requests=GROUPS):
    return tiny.sample_together(BuiltinEngine(model, tiny.detokenize), requests)


def assert_same(replies, expected):
    assert [each.token_ids for each in replies] == [each.token_ids for each in expected]
    for reply, other in zip(replies, expected, strict=True):
        assert reply.logprobs == pytest.approx(other.logprobs, abs=1e-4)


def assert_close_in_bfloat16(model, replies):
    gaps = [
        torch.tensor(reply.logprobs)
        - tiny.plain_logprobs(model, prompt, reply.token_ids, params.temperature or 1)
        for (prompt, params), reply in zip(GROUPS, replies, strict=True)
    ]
    assert torch.cat(gaps).abs().mean() < 0.03


@pytest.mark.parametrize("variant", ["biased", "lora on some"])
def test_tokens_and_logprobs_are_the_cpus(gpu, variant):
    model = build(variant)
    assert_same(replies_of(on_gpu(model)), replies_of(model))


def test_float32_is_decoded_without_copying_pages(gpu, monkeypatch):
    model = build("llama")
    expected = replies_of(model, GROUPS[:2])
    replies_of(on_gpu(model), GROUPS[:1])
    assert outcomes[paged_attention.FLOAT32_SELF_CHECK] is None
    monkeypatch.setattr(torch, "einsum", None)  # which only the plain kernel uses
    assert_same(replies_of(on_gpu(model), GROUPS[:2]), expected)


@pytest.mark.parametrize("pages", [12, 200])
def test_episodes_are_exact_whether_or_not_their_caches_are_evicted(gpu, monkeypatch, pages):
    model = build("llama")
    leave_room_for(pages, model, monkeypatch)
    assert_as_plain(model, run_episodes(on_gpu(model), seed=9))


def test_a_small_cache_gives_the_same_replies_by_queueing_and_preempting(gpu, monkeypatch):
    model, contexts, prefill = build("llama"), [], PagedDecoder.prefill

    def watched(self, prompts, rows):
        contexts.extend(prompt.tokens for prompt in prompts)
        return prefill(self, prompts, rows)

    monkeypatch.setattr(PagedDecoder, "prefill", watched)
    leave_room_for(5, model, monkeypatch)
    assert_same(replies_of(on_gpu(model)), replies_of(model))
    assert set(contexts) > {tuple(prompt) for prompt, _ in GROUPS}  # some replies were resumed


def test_only_a_request_that_outgrows_the_whole_cache_fails(gpu, monkeypatch):
    model = build("llama")
    engine = BuiltinEngine(on_gpu(model), tiny.detokenize)
    leave_room_for(3, model, monkeypatch)
    free = replies_of(model, [([0], greedy(4))])[0].token_ids
    stops_early = SamplingParams(10**6, 0, stop_token_ids=frozenset(free[-1:]))
    requests = [(tokens(25), greedy(1)), (PROMPT, greedy(5)), (PROMPT, greedy(4)), ([0], stops_early)]  # fmt: skip

    async def scenario():
        calls = (engine.sample(ModelInput.from_tokens(p), params) for p, params in requests)
        return await asyncio.gather(*calls, return_exceptions=True)

    long_prompt, long_reply, exact_fit, short = asyncio.run(scenario())
    assert isinstance(long_prompt, RunError)
    assert "prompt of 25 tokens and its reply of 0 so far do not fit" in str(long_prompt)
    assert "reply of 4 so far do not fit in the GPU's KV cache, which has room for 24" in str(long_reply)  # fmt: skip
    assert_exact(model, PROMPT, exact_fit)
    assert short.finish_reason == "stop"


def test_a_full_gpu_is_named_and_the_engine_recovers(gpu, monkeypatch):
    model = build("llama")
    engine = BuiltinEngine(on_gpu(model), tiny.detokenize)
    leave_room_for(0, model, monkeypatch)
    with pytest.raises(RunError, match="before any KV cache"):
        tiny.sample_together(engine, GROUPS)
    leave_room_for(8, model, monkeypatch)
    assert_exact(model, PROMPT, tiny.sample_together(engine, [(PROMPT, greedy(3))])[0])


def test_the_cache_is_kept_until_sleep_and_grows_once_if_it_proves_short(gpu):
    model = build("llama")
    engine = BuiltinEngine(on_gpu(model), tiny.detokenize)
    weights, held = gpu.live_bytes, []
    for requests in ([([0], greedy(2))], [([7], greedy(2))], GROUPS[:4], GROUPS):
        assert_same(tiny.sample_together(engine, requests), replies_of(model, requests))
        held.append((gpu.live_bytes - weights) // (PAGE * sampling_memory(model).cache_per_token))
    assert held[0] == held[1] < 5
    assert held[2:] == pytest.approx([gpu_memory.MAX_PAGE_READS] * 2, abs=3)
    asyncio.run(engine.sleep())
    assert gpu.live_bytes == weights


def test_a_group_computes_and_holds_its_prompt_once_even_if_it_arrives_apart(gpu, monkeypatch):
    model, prompt = on_gpu(build("llama")), tokens(10 * PAGE - 3)
    leave_room_for(10 + 6, model, monkeypatch)
    engine, passes = BuiltinEngine(model, tiny.detokenize, max_batch=4), passes_of(model)

    async def scenario():
        tasks = [await started(engine, prompt, greedy(PAGE + 2)) for _ in range(4)]
        assert not tasks[0].done()
        return await asyncio.gather(*tasks)

    assert len({tuple(reply.token_ids) for reply in asyncio.run(scenario())}) == 1
    assert [width for _, width in passes if width != 8] == [16] * 4 + [13] + [1] * 3


def test_a_later_turn_computes_only_what_is_new_until_the_weights_change(gpu):
    model, cache = build("llama"), EpisodeCache()
    copied = on_gpu(model)
    engine, passes = BuiltinEngine(copied, tiny.detokenize), passes_of(copied)
    (first,) = tiny.sample_together(engine, [(PROMPT[:5], greedy(5), "", cache)])
    prompt = PROMPT[:5] + first.token_ids + tokens(3)
    for computed in (4, len(prompt)):
        passes.clear()
        (reply,) = tiny.sample_together(engine, [(prompt, greedy(2), "", cache)])
        assert passes[0] == (1, computed)
        assert_exact(model, prompt, reply)
        asyncio.run(engine.update_weights({}, version=0))


@pytest.mark.parametrize("is_graphed", [False, True])
def test_an_update_reaches_running_replies_and_no_old_page_reaches_new_ones(
    gpu, monkeypatch, is_graphed
):
    old, heard = build("llama"), []
    new = copy.deepcopy(old)
    new.load_state_dict(halved(old))
    engine = BuiltinEngine(on_gpu(old), tiny.detokenize, max_batch=4)
    if is_graphed:
        graphs.use_graphs(gpu, monkeypatch)

    async def scenario():
        prompt = ModelInput.from_tokens(PROMPT)
        early = asyncio.create_task(engine.sample(prompt, greedy(9), on_token=heard.append))
        for _ in range(6):
            await asyncio.sleep(0)
        drawn_by_old = len(heard)
        await engine.update_weights(halved(old), version=1)
        return await engine.sample(prompt, greedy(3)), await early, drawn_by_old

    late, early, drawn_by_old = asyncio.run(scenario())
    assert 2 < drawn_by_old < 8
    assert (early.weights_version, late.weights_version) == (0, 1)
    expected = logprobs_across(old, new, PROMPT, early.token_ids, drawn_by_old)
    assert early.logprobs == pytest.approx(expected, abs=1e-4)
    assert_exact(new, PROMPT, late)


def test_a_failed_prefill_spares_the_running_rows_and_leaves_nothing_to_share(gpu):
    model = build("llama")
    engine = BuiltinEngine(on_gpu(model), tiny.detokenize, max_batch=8)

    async def scenario():
        running = await started(engine, [0, 7], greedy(20))
        with pytest.raises(IndexError):
            await engine.sample(ModelInput.from_tokens([*PROMPT[:12], 999]), greedy(2))
        return await engine.sample(ModelInput.from_tokens(PROMPT), greedy(2)), await running

    later, running = asyncio.run(scenario())
    assert_exact(model, PROMPT, later)
    assert_exact(model, [0, 7], running)


def test_the_error_of_a_failed_request_does_not_keep_the_cache_after_sleep(gpu, monkeypatch):
    def run_out_of_memory(*_):
        raise torch.OutOfMemoryError

    engine = BuiltinEngine(on_gpu(build("llama")), tiny.detokenize)
    monkeypatch.setattr(paged_decoder, "tree_attention", run_out_of_memory)
    weights = gpu.live_bytes
    with pytest.raises(torch.OutOfMemoryError) as kept:
        tiny.sample_together(engine, [(PROMPT, greedy(1000))])
    asyncio.run(engine.sleep())
    assert kept.value.__traceback__
    assert gpu.live_bytes - weights < 100 * sampling_memory(build("llama")).cache_per_token


def test_broken_weights_are_reported(gpu):
    model = build("llama")
    model.lm_head.weight.data[5] = torch.nan
    with pytest.raises(RunError, match="not finite"):
        replies_of(on_gpu(model))


def test_in_bfloat16_a_layer_is_one_call_of_the_kernel_that_torch_2_11_has():
    model = build("qwen3")
    with SimulatedGpu(torch_version="2.11") as gpu:
        assert_close_in_bfloat16(model, replies_of(on_gpu(model, torch.bfloat16)))
        assert outcomes[paged_attention.SELF_CHECK] is None
        engine = BuiltinEngine(on_gpu(model, torch.bfloat16), tiny.detokenize)
        gpu.reset()
        tiny.sample_together(engine, [(PROMPT[:9], greedy(11))] * 3)
    assert {call.kernel for call in gpu.attention} == {"varlen"}
    assert gpu.attention.total() == 11 * model.config.num_hidden_layers
    assert gpu.waits.total() == 11


def test_a_kernel_that_ignores_the_lengths_steps_aside(gpu, monkeypatch, caplog):
    flash = paged_attention.flash_kernel

    def faulty(queries, keys, values, reads):
        return flash(queries, keys, values, reads._replace(lengths=reads.lengths.clamp(min=PAGE)))

    monkeypatch.setattr(paged_attention, "flash_kernel", faulty)
    model = build("qwen3")
    assert_close_in_bfloat16(model, replies_of(on_gpu(model, torch.bfloat16)))
    assert "paged flash attention is turned off" in caplog.text


def test_a_head_size_that_flash_attention_lacks_takes_the_plain_kernel(gpu):
    model = tiny.model("qwen3", head_dim=6)
    assert_close_in_bfloat16(model, replies_of(on_gpu(model, torch.bfloat16)))
    assert str(kernels.MAX_HEAD_SIZE) in outcomes[paged_attention.SELF_CHECK]


@pytest.mark.parametrize("kernel", [paged_attention.flash_kernel, paged_attention.plain_kernel])
def test_attention_scores_are_not_rounded_to_bfloat16(gpu, kernel):
    """The raw scores are 1,024 and 1,026, which bfloat16 cannot tell apart."""
    queries, keys, values = torch.zeros(1, 1, 8), torch.zeros(PAGE, 1, 8), torch.zeros(PAGE, 1, 8)
    queries[..., :2], keys[..., 0], keys[1, 0, 1], values[1] = 1, 1024, 2, 1
    reads = paged_attention.PageReads(
        torch.tensor([0], device=GPU),
        *(torch.tensor(each, dtype=torch.int32, device=GPU) for each in ([2], [0, 0])),
    )
    inputs = (each.to(GPU, torch.bfloat16) for each in (queries, keys, values))
    result = paged_attention.paged_attention(kernel, paged_attention.merge_pages, *inputs, reads)
    assert result.mean().item() == pytest.approx(
        torch.tensor(2 / 8**0.5).sigmoid().item(), abs=0.01
    )


def test_a_few_graphs_decode_every_step(gpu, monkeypatch):
    model, captured = build("lora"), graphs.use_graphs(gpu, monkeypatch)
    assert_same(replies_of(on_gpu(model)), replies_of(model))
    assert outcomes[compilation.GRAPH_SELF_CHECK] is None
    assert len(captured) == 2
    assert sum(graph.replays for graph in captured) == 18


@pytest.mark.parametrize("fault", ["wrong", "fails later"])
def test_a_faulty_graph_steps_aside(gpu, monkeypatch, caplog, fault):
    model, replay = build("llama"), graphs.Graph.replay

    def faulty(graph):
        replay(graph)
        if fault == "wrong":
            graph.calls[-1][-1][0].zero_()
        elif graph.replays > 2:
            raise RuntimeError("the launch failed")

    graphs.use_graphs(gpu, monkeypatch)
    monkeypatch.setattr(graphs.Graph, "replay", faulty)
    assert_same(replies_of(on_gpu(model), GROUPS[:3]), replies_of(model, GROUPS[:3]))
    assert caplog.text.count("CUDA graphs is turned off") == 1


def test_a_graph_is_compared_with_the_kernels_that_it_captured(gpu, monkeypatch):
    """The first call of a compiled function gives the plain result, which rounds differently."""
    graphs.use_graphs(gpu, monkeypatch)
    ones, factors = torch.ones(4, device=GPU), iter([1.01])
    compilation.CudaGraphs(GPU, torch.float32).run("size", lambda: ones * next(factors, 1.0))
    assert outcomes[compilation.GRAPH_SELF_CHECK] is None


def test_decoding_goes_on_where_compiling_fails(gpu, monkeypatch, caplog):
    def compile_as_in_torch_2_11(function, *, fullgraph, dynamic):
        return lambda *_: 1 / 0

    monkeypatch.setattr(compilation, "COMPILED_ON", (GPU.type,))
    monkeypatch.setattr(torch, "compile", compile_as_in_torch_2_11)
    model = build("llama")
    assert_same(replies_of(on_gpu(model), GROUPS[:3]), replies_of(model, GROUPS[:3]))
    assert caplog.text.count("torch.compile of") == 3


@pytest.mark.slow
def test_the_compiled_decoder_gives_the_same(monkeypatch):
    """Dynamo cannot trace the simulated GPU's tensors, so the paged decoder runs on the CPU."""
    compile_ = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda f, **given: compile_(f, backend="aot_eager", **given)
    )
    monkeypatch.setattr(compilation, "COMPILED_ON", ("cpu",))
    monkeypatch.setattr(paged_decoder, "choose_kernel", lambda *_: paged_attention.plain_kernel)
    monkeypatch.setattr("orchestrator.inference.builtin.engine.device_kind", lambda _: "gpu")
    model = build("lora on some")
    leave_room_for(200, model, monkeypatch)
    for seed in range(2):
        assert_as_plain(model, run_episodes(model, seed))
    assert list(outcomes.values()) == [None] * 3


def test_a_token_without_weight_is_never_drawn_though_parallel_sums_round_unevenly(
    gpu, monkeypatch
):
    cumsum = torch.Tensor.cumsum

    def uneven(self, dim):
        sums = cumsum(self, dim)
        drift = 1 + 1e-3 * torch.arange(self.shape[dim], device=self.device)
        return sums * drift if self.is_floating_point() else sums

    monkeypatch.setattr(torch.Tensor, "cumsum", uneven)
    logits = torch.tensor([0.1, 0.5, 0.0, 0.4, 0.0], device=GPU).log().expand(2001, -1)
    ones, uniforms = torch.ones(2001, device=GPU), torch.linspace(0, 1, 2001, device=GPU)
    drawn = pick_tokens(logits, ones, ones * 0.8, uniforms)[0].tolist()
    assert set(drawn) == {1, 3}
    assert drawn.count(1) / len(drawn) == pytest.approx(5 / 9, abs=1e-3)
