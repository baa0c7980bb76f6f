"""The trainer's passes on the simulated GPU: their results, kernels and waits."""

import asyncio
import copy
import random

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from orchestrator.algorithms.losses import PolicyLoss, cross_entropy
from orchestrator.models import self_check
from orchestrator.models.architecture import uses_fused_path
from orchestrator.models.fused import varlen_attention
from orchestrator.models.fused.attention import attention_blocks, tree_attention
from orchestrator.models.fused.varlen_attention import has_varlen_attention, varlen_blocks
from orchestrator.models.loading import trained_weights
from orchestrator.models.token_tree import TokenTree
from orchestrator.models.tree_forward import tree_forward
from orchestrator.training.activation_checkpointing import enable_activation_checkpointing
from orchestrator.training.output_head import logit_transform
from orchestrator.training.packing import micro_batches
from tests import tiny
from tests.gpu.simulated import GPU, SimulatedGpu
from tests.inference.watching import tokens
from tests.trainers import data_of, flat, trainer, with_random_lora

LAYERS = tiny.SHAPE["num_hidden_layers"]
PER_TOKEN = ("old_logprobs", "reference_logprobs", "sampler_logprobs")
DATA = data_of(
    tiny.rollout(tokens(5) + tokens(10 * group, group), tokens(3 + 5 * index, 7 * group + index))
    for group in range(3)
    for index in range(4)
)


@pytest.fixture(autouse=True)
def _unchecked():
    has_varlen_attention.cache_clear()
    yield
    has_varlen_attention.cache_clear()


def build(architecture, lora=False, dtype=torch.bfloat16):
    model = tiny.model(architecture, initializer_range=0.1).to(dtype)
    return with_random_lora(model) if lora else model


def logprobs_and_gradient(model):
    forward = None if uses_fused_path(model) else tree_forward(model)
    ((layout, _),) = micro_batches(DATA, model, 1000, logit_transform(model), forward)
    logprobs = layout.logprobs(model, 0.7)
    logprobs.backward(torch.linspace(-1, 2, len(logprobs)).to(model.device))
    return logprobs.detach().cpu(), flat(p.grad for p in trained_weights(model).values()).cpu()


def assert_close(results, expected, share):
    for got, wanted in zip(results, expected, strict=True):
        assert (got.float().cpu() - wanted).norm() < share * (wanted - wanted.mean()).norm()


def kernels(gpu):
    return {call.kernel for call in gpu.attention}


@pytest.mark.parametrize(
    ("architecture", "lora", "checkpointing", "version"),
    [("qwen3", False, False, "2.11"), ("qwen2", True, True, None), ("llama", True, False, None)],
)
def test_in_bfloat16_a_pass_gives_what_the_cpu_does_in_float32(
    architecture, lora, checkpointing, version
):
    model = build(architecture, lora)
    expected = logprobs_and_gradient(copy.deepcopy(model).float())
    if checkpointing:
        enable_activation_checkpointing(model)
    with SimulatedGpu(torch_version=version) as gpu:
        assert_close(logprobs_and_gradient(model.to(GPU)), expected, 0.03)
    assert "varlen" in kernels(gpu)
    assert self_check.outcomes[varlen_attention.SELF_CHECK] is None


@pytest.mark.parametrize("architecture", ["qwen3", "gemma2-wide-window", "bloom"])
def test_in_float32_a_pass_gives_what_the_cpu_does(architecture, gpu, caplog):
    model = build(architecture, dtype=torch.float32)
    expected = logprobs_and_gradient(copy.deepcopy(model))
    assert_close(logprobs_and_gradient(model.to(GPU)), expected, 1e-4)
    assert "varlen" not in kernels(gpu)
    assert not caplog.text


def attend(blocks, states, gradient):
    inputs = [each.detach().requires_grad_() for each in states]
    result = tree_attention(*inputs, list(blocks))
    return [result.detach(), *torch.autograd.grad(result, inputs, gradient)]


def assert_as_masked_attention(tree, blocks):
    torch.manual_seed(0)
    states = [torch.randn(len(tree), heads, 8).bfloat16().float() for heads in (4, 2, 2)]
    gradient = torch.ones(len(tree), 32)
    expected = attend(attention_blocks(tree.branches, gradient), states, gradient)
    *states, gradient = (each.to(GPU, torch.bfloat16) for each in (*states, gradient))
    assert_close(attend(blocks, states, gradient), expected, 0.02)


@pytest.mark.parametrize("longest", [7, float("inf")])
def test_a_long_and_much_shared_prefix_takes_several_calls(longest, gpu, monkeypatch):
    monkeypatch.setattr(varlen_attention, "MIN_GATHERED_KEYS", 0)
    rng, tree = random.Random(0), TokenTree()
    for index in range(60):
        tree.add([0] * 20 + [index] * rng.randint(1, 2))
    blocks = list(varlen_blocks(tree.branches, GPU, longest))
    assert len(blocks) > 1
    assert all(block.size <= longest for block in blocks)
    assert all(block.key_offsets[-1] <= max(22, 4 * min(longest, len(tree))) for block in blocks)
    assert_as_masked_attention(tree, blocks)


def test_the_gradient_of_a_token_that_many_share_keeps_growing(gpu):
    """Added up in bfloat16, it would stop at a few hundred times each branch's part."""
    tree = TokenTree()
    for index in range(500):
        tree.add([0, index])
    assert_as_masked_attention(tree, varlen_blocks(tree.branches, GPU))


def test_the_copies_of_a_shared_prompt_are_not_kept_for_the_backward_pass(gpu):
    model = build("qwen3").to(GPU)

    def kept(replies):
        data = data_of(tiny.rollout(tokens(200), [6 + n, 7]) for n in range(replies))
        ((layout, _),) = micro_batches(data, model, 1000)
        before, logprobs = gpu.live_bytes, layout.logprobs(model, 1.0)
        assert logprobs.requires_grad
        return gpu.live_bytes - before

    assert kept(16) < 1.3 * kept(1)


@pytest.mark.parametrize("lora", [False, True])
def test_an_update_waits_once_and_makes_one_attention_call_a_layer(lora, gpu):
    policy = trainer(build("qwen3", lora).to(GPU), micro_batch_tokens=80)
    passes = len(list(micro_batches(DATA, policy.local_model, 80)))
    assert passes > 2
    gpu.reset()
    outputs = asyncio.run(policy.forward(DATA))
    assert gpu.waits.total() == 1
    data = [
        datum.with_fields(advantages=1.0, **dict.fromkeys(PER_TOKEN, output.logprobs))
        for datum, output in zip(DATA, outputs, strict=True)
    ]
    algorithm = tiny.config(algorithm={"kl_coef": 0.1, "entropy_coef": 0.1 * lora}).algorithm
    for step, loss in enumerate([PolicyLoss(algorithm, 20, 2.0), cross_entropy], 1):
        gpu.reset()
        result = asyncio.run(policy.update(data, loss, step))
        assert gpu.waits.total() == 1, gpu.waits
        assert (kernels(gpu), gpu.attention.total()) == ({"varlen"}, LAYERS * passes)
        assert len(gpu.attention) <= passes
        assert (result.outputs == outputs) == (step == 1)
        assert result.grad_norm > 0
        assert min(result.seconds.values()) > 0
    every = [value for output in result.outputs for value in output.logprobs]
    assert result.loss == pytest.approx(-sum(every) / len(every))


class Products(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.dtypes = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm):
            self.dtypes.add(args[-1].dtype)
        return operator(*args, **(kwargs or {}))


@pytest.mark.parametrize("architecture", ["qwen3", "granite", "gpt2"])
def test_lora_multiplies_in_bfloat16_and_its_weights_and_gradients_are_float32(architecture, gpu):
    model = build(architecture, lora=True)
    expected = logprobs_and_gradient(copy.deepcopy(model).float())
    with Products() as products:
        assert_close(logprobs_and_gradient(model.to(GPU)), expected, 0.03)
    assert products.dtypes == {torch.bfloat16}
    assert {(p.dtype, p.grad.dtype) for p in trained_weights(model).values()} == {
        (torch.float32,) * 2
    }


def missing(*_, **__):
    raise RuntimeError("FlashAttention only supports Ampere GPUs or newer")


def without_a_mask(kernel):
    return lambda *args, **options: kernel(*args, **options | {"is_causal": False})


def without_the_values_gradient(kernel):
    return lambda q, k, v, *args, **options: kernel(q, k, v.detach() + 0 * v, *args, **options)


@pytest.mark.parametrize(
    ("breaking", "reason"),
    [
        (lambda _: missing, "Ampere"),
        (without_a_mask, "differ"),
        (without_the_values_gradient, "differ"),
    ],
)
def test_a_faulty_kernel_is_noticed_at_start_up_and_not_used(
    breaking, reason, gpu, monkeypatch, caplog
):
    model, aten = build("qwen3"), torch.ops.aten
    expected = logprobs_and_gradient(copy.deepcopy(model).float())
    monkeypatch.setattr(aten, "_flash_attention_forward", breaking(aten._flash_attention_forward))
    policy = trainer(copy.deepcopy(model).to(GPU))
    assert reason in caplog.text
    gpu.reset()
    asyncio.run(policy.update(DATA, cross_entropy, 1))
    assert gpu.waits.total() == 1
    assert_close(logprobs_and_gradient(model.to(GPU)), expected, 0.03)
    assert "varlen" not in kernels(gpu)
    assert caplog.text.count("variable-length attention is turned off") == 1
