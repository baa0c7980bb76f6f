"""The simulated GPU must notice what a real one would, or the tests that use it prove nothing."""

import copy
import inspect

import pytest
import torch
from torch.nn import functional
from torch.nn.attention import varlen

from orchestrator.models.device import device_kind, free_memory, upload
from tests import tiny
from tests.gpu.simulated import GPU, SimulatedGpu
from tests.gpu.tracing import TracedGpu

MIB = 2**20
needs_pages = pytest.mark.skipif(torch.__version__ < "2.12", reason="it has no block tables")


@pytest.fixture(params=[SimulatedGpu, TracedGpu])
def either(request):
    with request.param(capacity=64 * MIB) as gpu:
        yield gpu


def test_values_and_gradients_are_the_hosts(gpu):
    def run(device):
        weight = torch.linspace(-1, 1, 12).view(3, 4).to(device).requires_grad_()
        hidden = functional.rms_norm(weight.T @ weight, [4], weight[0], 1e-6).clone()
        hidden[1:3].mul_(2)
        hidden.unsqueeze_(0).sin()[0, [0, 2]].sum().backward()
        return hidden.detach().cpu(), weight.grad.cpu()

    assert device_kind(GPU) == "gpu"
    assert not torch.ones(1, device=GPU).is_cpu
    torch.testing.assert_close(run(GPU), run("cpu"))


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x + torch.ones(4),
        lambda x: torch.cat([x, torch.ones(4)]),
        lambda x: torch.stack([x[0], torch.tensor(1.0)]),
        lambda x: torch.tensor(0.0).add_(x[0]),
        lambda x: torch.ones(4)[x.long()],
        lambda x: x.index_select(0, torch.tensor([1])),
        lambda x: x.index_put_((x.long(),), torch.ones(4)),
        lambda x: functional.embedding(torch.tensor([0]), x[None]),
    ],
)
def test_mixed_devices_are_refused(either, mistake):
    with pytest.raises(RuntimeError, match="same device"):
        mistake(torch.ones(4, device=GPU))


def test_a_missing_copy_to_the_host_is_refused(either):
    with pytest.raises(TypeError, match="cpu"):
        torch.ones(4, device=GPU).numpy()


@pytest.mark.parametrize(
    ("cause", "action"),
    [
        ("item", lambda x: x[0].item()),
        ("item", lambda x: bool(x.any())),
        ("item", lambda x: float(x[0])),
        ("item", lambda x: x[: x[1]]),
        ("download", lambda x: x.tolist()),
        ("download", lambda x: x.cpu()),
        ("download", lambda x: torch.empty(4).copy_(x)),
        ("equal", lambda x: torch.equal(x, x)),
        ("nonzero", lambda x: x.nonzero()),
        ("_unique2", lambda x: x.unique()),
        ("masked_select", lambda x: x.masked_select(x > 1)),
        ("repeat_interleave", lambda x: x.repeat_interleave(x)),
        ("boolean index", lambda x: x[x > 1]),
        ("upload", lambda x: torch.tensor([1], device=GPU)),
        ("upload", lambda x: x.new_tensor([1])),
        ("upload", lambda x: torch.ones(4).to(GPU)),
        ("upload", lambda x: x[[0, 1]]),
        ("upload", lambda x: x[torch.tensor([0, 1])]),
        ("upload", lambda x: x.__setitem__(x.flip(0), 1)),
        ("upload", lambda x: x.__setitem__(0, 1)),
        ("synchronize", lambda x: torch.cuda.synchronize()),
        (None, lambda x: upload([1, 2], GPU)),
        (None, lambda x: x.to("cpu", non_blocking=True)),
        (None, lambda x: x[x] * torch.tensor(2)),
        (None, lambda x: x.repeat_interleave(2)),
        (None, lambda x: x.repeat_interleave(x, output_size=6)),
        (None, lambda x: x.__setitem__(x > 1, 0)),
        (None, lambda x: x.__setitem__(slice(2), 0)),
    ],
)
def test_a_wait_is_counted_at_its_line(either, cause, action):
    action(torch.arange(4, device=GPU))
    line = f"tests/gpu/test_simulated.py:{action.__code__.co_firstlineno}"
    assert either.waits == ({f"{line} {cause}": 1} if cause else {})


def test_queued_work_is_unfinished_until_the_host_waits(gpu):
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    copied = torch.ones(2, device=GPU).to("cpu", non_blocking=True)
    end.record()
    assert copied.isnan().all()
    with pytest.raises(RuntimeError, match="completed"):
        start.elapsed_time(end)
    end.synchronize()
    assert copied.tolist() == [1, 1]
    assert start.elapsed_time(end) >= 0
    assert torch.empty(2, device=GPU).isnan().all()


def test_memory_is_counted_until_its_last_view_is_gone(either):
    first = torch.zeros(MIB, device=GPU)
    view = (first + 1)[:1]
    first.mul_(2)
    assert either.live_bytes == 8 * MIB
    del first
    small = view.bfloat16()
    assert (either.live_bytes, either.peak_bytes) == (4 * MIB + 512, 8 * MIB)
    del view, small
    assert (either.live_bytes, free_memory(GPU)) == (0, 64 * MIB)
    assert either.operators == {"aten.zeros": 1, "aten.add": 1, "aten.mul_": 1, "aten._to_copy": 1}
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(17 * MIB, device=GPU)
    assert either.live_bytes == 0


def test_an_operator_with_a_kernel_is_not_split_into_parts(either):
    values = torch.zeros(MIB, device=GPU)
    torch.ops.aten.silu_backward(values, values)
    assert either.peak_bytes == 8 * MIB


def test_what_the_backward_pass_needs_is_counted(either):
    weight = torch.zeros(MIB, device=GPU, requires_grad=True)
    loss = weight.exp().exp().exp().sum()
    assert either.live_bytes == 16 * MIB + 512
    loss.backward()
    assert either.live_bytes == 8 * MIB + 512


def test_a_model_moves_and_copies_with_its_weights_tied(gpu):
    model = tiny.model("qwen3", tie_word_embeddings=True)
    before = model.lm_head.weight.detach().clone()
    copied = copy.deepcopy(model.to(GPU))
    assert gpu.live_bytes > 2 * 4 * model.num_parameters()
    for each in (copied, model.to("cpu")):
        assert each.lm_head.weight is each.model.embed_tokens.weight
        assert isinstance(each.lm_head.weight, torch.nn.Parameter)
        assert torch.equal(each.lm_head.weight.cpu(), before)
    assert (copied.device, model.device.type) == (GPU, "cpu")


def test_torch_is_left_as_it_was():
    def parts():
        return [dict(vars(each)) for each in (torch.cuda, torch.Tensor, functional, varlen)]

    before = parts()
    with SimulatedGpu(torch_version="2.11"):
        assert "enable_gqa" not in inspect.signature(varlen.varlen_attn).parameters
        assert not hasattr(varlen, "varlen_attn_out")
    assert parts() == before


@pytest.mark.parametrize(
    ("kernel", "dtype", "key_heads", "is_masked"),
    [
        ("flash", torch.bfloat16, 2, False),
        ("efficient", torch.bfloat16, 4, True),
        ("efficient", torch.float32, 4, False),
        ("math", torch.bfloat16, 2, True),
    ],
)
def test_attention_takes_the_kernel_that_cuda_would(gpu, kernel, dtype, key_heads, is_masked):
    torch.manual_seed(0)
    tensors = [torch.randn(1, heads, 5, 8, dtype=dtype) for heads in (4, key_heads, key_heads)]
    tensors += [torch.ones(5, 5, dtype=torch.bool).tril()] * is_masked
    got = functional.scaled_dot_product_attention(*(t.to(GPU) for t in tensors), enable_gqa=True)
    expected = functional.scaled_dot_product_attention(*tensors, enable_gqa=True)
    torch.testing.assert_close(got.cpu(), expected, atol=0.02, rtol=0.02)
    assert gpu.attention == {(kernel, (1, 4, 5, 8), (1, key_heads, 5, 8)): 1}


def states(*shape, dtype=torch.bfloat16):
    return torch.randn(*shape, device=GPU).to(dtype)


def int32(*values):
    return torch.tensor(values, dtype=torch.int32, device=GPU)


def plain_attention(queries, keys, values):
    """The queries are those of the sequence's last tokens."""
    mask = torch.ones(len(queries), len(keys), dtype=torch.bool).tril(len(keys) - len(queries))
    tensors = (each.cpu().float().transpose(0, 1) for each in (queries, keys, values))
    return functional.scaled_dot_product_attention(*tensors, mask, enable_gqa=True).transpose(0, 1)


def test_varlen_attention_is_causal_from_the_lower_right():
    with SimulatedGpu(torch_version="2.11") as gpu:
        torch.manual_seed(0)
        q, k, v = inputs = [states(n, heads, 8).requires_grad_() for n, heads in ((5, 4), (9, 2), (9, 2))]  # fmt: skip
        got = varlen.varlen_attn(q, k, v, int32(0, 3, 5), int32(0, 3, 9), 3, 6, window_size=(-1, 0))
        expected = torch.cat([plain_attention(q[:3], k[:3], v[:3]), plain_attention(q[3:], k[3:], v[3:])])  # fmt: skip
        results = [
            [each.float().cpu() for each in (out, *torch.autograd.grad(out.sin().sum(), inputs))]
            for out in (got, expected)
        ]
        torch.testing.assert_close(*results, atol=0.03, rtol=0.02)
        assert gpu.attention == {("varlen", (5, 4, 8), (9, 2, 8)): 1}


@needs_pages
def test_varlen_attention_reads_only_the_used_part_of_its_pages(gpu):
    torch.manual_seed(0)
    q, pool = states(2, 4, 8), torch.empty(2, 3, 256, 2, 8, dtype=torch.bfloat16, device=GPU)
    long, short = states(2, 260, 2, 8), states(2, 3, 2, 8)
    pool[:, 2], pool[:, 0, :4], pool[:, 1, :3] = long[:, :256], long[:, 256:], short
    paging = {"seqused_k": int32(260, 3), "block_table": int32([2, 0], [1, 99])}
    got = varlen.varlen_attn(q, *pool, int32(0, 1, 2), None, 1, 512, enable_gqa=True, **paging)
    expected = torch.cat([plain_attention(q[:1], *long), plain_attention(q[1:], *short)])
    torch.testing.assert_close(got.cpu().float(), expected, atol=0.02, rtol=0.02)


@pytest.mark.parametrize(
    ("message", "changes"),
    [
        ("only float16 and bfloat16", lambda: {"query": states(4, 2, 8, dtype=torch.float32)}),
        ("multiple of 8", lambda: dict.fromkeys(("query", "key", "value"), states(4, 2, 12))),
        ("last dimension", lambda: {"key": states(4, 8, 2).mT}),
        ("int32", lambda: {"cum_seq_q": int32(0, 4).long()}),
        ("same device", lambda: {"cum_seq_k": int32(0, 4).cpu()}),
        ("max_q", lambda: {"max_q": 3}),
        ("out of bounds", lambda: {"seqused_k": int32(5), "max_k": 5}),
        pytest.param("multiple of 256", lambda: dict.fromkeys(("key", "value"), states(1, 16, 2, 8)) | {"seqused_k": int32(4), "block_table": int32([0])}, marks=needs_pages),
    ],
)  # fmt: skip
def test_varlen_attention_refuses_what_the_kernel_cannot_do(either, message, changes):
    arguments = dict.fromkeys(("query", "key", "value"), states(4, 2, 8))
    arguments |= {"cum_seq_q": int32(0, 4), "cum_seq_k": int32(0, 4), "max_q": 4, "max_k": 4}
    arguments |= {"dropout_p": 0.0, "is_causal": True, "return_debug_mask": False}
    torch.ops.aten._flash_attention_forward(**arguments)
    with pytest.raises(RuntimeError, match=message):
        torch.ops.aten._flash_attention_forward(**(arguments | changes()))
