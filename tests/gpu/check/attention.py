"""Compares variable-length attention with masked attention, on trees of a real pass's size."""

from functools import partial

import torch

from orchestrator.models.fused.attention import attention_blocks, tree_attention
from orchestrator.models.fused.varlen_attention import varlen_blocks
from orchestrator.models.token_tree import TokenTree
from tests.gpu.check.setup import Setup
from tests.gpu.shapes import SHAPES

MAX_ERROR = 0.02


def trees(context):
    with Setup(context) as setup:
        tokens = setup.sizes.long_sequence
        cases = {
            "groups": _tree(groups=4, prompt=tokens // 64, replies=4, reply=tokens // 17),
            # The copies of its prefix take several calls of the kernel.
            "a long prefix": _tree(groups=1, prompt=tokens // 4, replies=tokens // 80 + 1, reply=9),
        }
        for name, tree in cases.items():
            with context.part(name):
                _compare(setup, name, tree)


def _tree(groups, prompt, replies, reply):
    tree = TokenTree()
    for group in range(groups):
        for index in range(replies):
            tree.add([group] * prompt + [index] * reply)
    return tree


def _compare(setup, name, tree):
    shape = SHAPES["qwen3-0.6b"]
    heads, kv_heads = shape["num_attention_heads"], shape["num_key_value_heads"]
    inputs = [
        torch.randn(len(tree), count, shape["head_dim"], device=setup.device).bfloat16()
        for count in (heads, kv_heads, kv_heads, heads)
    ]
    exact_inputs = [each.float() for each in inputs]
    exact = _attend(exact_inputs, list(attention_blocks(tree.branches, exact_inputs[0])))
    kinds = {"masked": list(attention_blocks(tree.branches, inputs[0]))}
    if setup.is_gpu:
        kinds["varlen"] = list(varlen_blocks(tree.branches, setup.device))
    for kind, blocks in kinds.items():
        pairs = zip(_attend(inputs, blocks), exact, strict=True)
        error = float(torch.stack([(ours - e).norm() / e.norm() for ours, e in pairs]).max())
        milliseconds = 1000 * setup.seconds(partial(_attend, inputs, blocks))
        figures = {"error": error, "calls": len(blocks), "milliseconds": milliseconds}
        setup.context.record(f"{name}, {kind}", figures)
        setup.context.require(error <= MAX_ERROR, f"{name}, {kind}: its error is {error:.2g}")


def _attend(inputs, blocks):
    """The result, and the gradients of the queries, keys and values."""
    *leaves, gradient = inputs
    leaves = [each.detach().requires_grad_() for each in leaves]
    result = tree_attention(*leaves, blocks)
    return [result.detach(), *torch.autograd.grad(result, leaves, gradient.flatten(1))]
