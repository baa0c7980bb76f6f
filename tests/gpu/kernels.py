"""Stand-ins for the kernels that torch has only for CUDA. They refuse what the real ones refuse.

Given meta tensors, as in a trace, they check their arguments and return results of the right shape.
"""

import math
from itertools import pairwise

import torch
from torch.nn import functional

HALF_DTYPES = (torch.float16, torch.bfloat16)
MAX_HEAD_SIZE = 256
PAGE_MULTIPLE = 256


def require(condition, message):
    if not condition:
        raise RuntimeError(message)


def flash_forward(
    query, key, value, cum_seq_q, cum_seq_k, max_q, max_k, dropout_p, is_causal, return_debug_mask,
    *, scale=None, window_size_left=None, window_size_right=None, seqused_k=None, alibi_slopes=None,
    block_table=None, num_splits=None,
):  # fmt: skip
    """`aten._flash_attention_forward`, over sequences of different lengths."""
    if cum_seq_q is None or dropout_p or return_debug_mask or alibi_slopes is not None:
        raise NotImplementedError("only variable-length attention without dropout is simulated")
    sequences = _sequences(query, key, value, cum_seq_q, cum_seq_k, max_q, max_k, seqused_k, block_table)  # fmt: skip
    window = _window(is_causal and max_q > 1, window_size_left, window_size_right)
    if max_q == 1 and query.shape[1] > key.shape[-2] and window == (math.inf, math.inf):
        require(len(query) == len(sequences), "decoding takes exactly one query for each sequence")
    # The kernel does not write the rows that belong to no sequence.
    output = torch.full_like(query, math.nan)
    lse = query.new_full((query.shape[1], len(query)), math.nan, dtype=torch.float32)
    for index, (rows, start, length) in enumerate([] if query.is_meta else sequences):
        if block_table is None:
            k, v = key[start : start + length], value[start : start + length]
        else:
            pages = block_table[index, : -(-length // key.shape[1])]
            k, v = (each.index_select(0, pages).flatten(0, 1)[:length] for each in (key, value))
        q, k, v = _by_head(query.shape[1], query[rows], k, v)
        scores = _scores(q, k, scale, window)
        total = scores.logsumexp(-1)
        lse[:, rows] = total.masked_fill(total == -math.inf, math.inf)
        output[rows] = ((scores - lse[:, rows, None]).exp() @ v).transpose(0, 1)
    state = torch.zeros(2, dtype=torch.uint64)
    return output, lse, state, state[0].clone(), query.new_empty(0)


def flash_forward_into(out, query, *args, **kwargs):
    """`aten._flash_attention_forward_no_dropout_inplace`."""
    require(out.dtype == query.dtype, "the output must have the queries' dtype")
    require(out.shape == query.shape and out.stride(-1) == 1, "the output has the wrong layout")
    output, lse, *_ = flash_forward(query, *args, **kwargs)
    out.copy_(output)
    return lse


def flash_backward(
    grad_out, query, key, value, out, logsumexp, cum_seq_q, cum_seq_k, max_q, max_k, dropout_p,
    is_causal, rng_state, unused, *, scale=None, window_size_left=None, window_size_right=None,
):  # fmt: skip
    """`aten._flash_attention_backward`. Like the kernel, it relies on the forward pass's results."""
    require(grad_out.dtype == out.dtype == query.dtype, "the outputs must have the queries' dtype")
    require(grad_out.shape == out.shape == query.shape, "the outputs must have the queries' shape")
    sequences = _sequences(query, key, value, cum_seq_q, cum_seq_k, max_q, max_k)
    window, heads = _window(is_causal, window_size_left, window_size_right), query.shape[1]
    grad_q, grad_k, grad_v = (torch.full_like(each, math.nan) for each in (query, key, value))
    factor = query.shape[-1] ** -0.5 if scale is None else scale
    for rows, start, length in [] if query.is_meta else sequences:
        own = slice(start, start + length)
        q, k, v, o, grad = _by_head(heads, query[rows], key[own], value[own], out[rows], grad_out[rows])  # fmt: skip
        weights = (_scores(q, k, scale, window) - logsumexp[:, rows, None]).exp()
        grad_scores = weights * (grad @ v.mT - (grad * o).sum(-1, keepdim=True)) * factor
        grad_q[rows] = (grad_scores @ k).transpose(0, 1)
        for target, by_head in ((grad_k, grad_scores.mT @ q), (grad_v, weights.mT @ grad)):
            target[own] = by_head.unflatten(0, (key.shape[1], -1)).sum(1).transpose(0, 1)
    return grad_q, grad_k, grad_v


def flash_backward_workspace(grad_out, query, key, value, out, logsumexp, cum_seq_q, *_, **__):
    """The bytes that the kernel allocates for itself: the queries' gradient in float32, with 128
    more rows a sequence, and with grouped queries, key and value gradients for every query head."""
    heads, head_size = query.shape[1:]
    expanded = 2 * len(key) * heads * head_size * key.itemsize if key.shape[1] < heads else 0
    return 4 * (len(query) + 128 * (len(cum_seq_q) - 1)) * heads * head_size + expanded


def efficient_forward(
    query, key, value, bias, cum_seq_q, cum_seq_k, max_q, max_k, dropout_p, custom_mask_type,
    compute_log_sumexp=False, *, scale=None, seqlen_k=None, window_size=None,
):  # fmt: skip
    """`aten._efficient_attention_forward`, over sequences whose numbers of keys are given."""
    if seqlen_k is None or bias is not None or dropout_p or custom_mask_type or window_size:
        raise NotImplementedError("only unmasked attention with `seqlen_k` is simulated")
    require(query.ndim == key.ndim == 4 and len(query) == len(key) == 1, "offsets need a batch of one")  # fmt: skip
    require(key.shape == value.shape and query.shape[2:] == key.shape[2:], "the shapes do not match")  # fmt: skip
    require(query.shape[-1] * query.itemsize % 16 == 0, "the heads are not aligned")
    require(all(each.stride(-1) == 1 for each in (query, key, value)), "the last dimension must be contiguous")  # fmt: skip
    count, heads = len(seqlen_k), query.shape[2]
    for each, size in ((cum_seq_q, count + 1), (cum_seq_k, count + 1), (seqlen_k, count)):
        require(each.dtype == torch.int32 and each.is_contiguous(), "offsets and lengths must be contiguous int32")  # fmt: skip
        require(each.shape == (size,), "offsets and lengths must cover the same sequences")
    # Nothing may rely on the results for a sequence without keys.
    output = torch.full_like(query, math.nan)
    width = -(-max_q // 32) * 32 if compute_log_sumexp else 0
    lse = query.new_full((count, heads, width), math.nan, dtype=torch.float32)
    offsets, starts = cum_seq_q.tolist(), cum_seq_k.tolist()
    for index, length in enumerate([] if query.is_meta else seqlen_k.tolist()):
        if length:
            rows, own = slice(*offsets[index : index + 2]), slice(starts[index], starts[index] + length)  # fmt: skip
            require(own.stop <= key.shape[1], "the keys are out of bounds")
            q, k, v = (t.transpose(0, 1).float() for t in (query[0, rows], key[0, own], value[0, own]))  # fmt: skip
            scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
            output[0, rows] = (scores.softmax(-1) @ v).transpose(0, 1)
            lse[index, :, : q.shape[1]] = scores.logsumexp(-1)[:, :width]
    seed = torch.zeros((), dtype=torch.int64)
    return output, lse, seed, seed.clone(), max_q, 0


def _sequences(query, key, value, cum_seq_q, cum_seq_k, max_q, max_k, seqused_k=None, table=None):
    """Checks the arguments, and returns each sequence's queries, first key and number of keys."""
    require(query.dtype in HALF_DTYPES, "FlashAttention takes only float16 and bfloat16")
    require(query.dtype == key.dtype == value.dtype, "queries, keys and values differ in dtype")
    require(query.ndim == 3 and key.ndim == (3 if table is None else 4), "wrong number of dimensions")  # fmt: skip
    head_size = query.shape[-1]
    require(key.shape == value.shape and key.shape[-1] == head_size, "the shapes do not match")
    require(head_size % 8 == 0 and head_size <= MAX_HEAD_SIZE, "the head size must be a multiple of 8, up to 256")  # fmt: skip
    require(query.shape[1] % key.shape[-2] == 0, "the key heads must divide the query heads")
    require(all(each.stride(-1) == 1 for each in (query, key, value)), "the last dimension must be contiguous")  # fmt: skip
    require(cum_seq_k is not None or table is not None, "cum_seq_k is needed without a block table")
    count = len(cum_seq_q) - 1
    require(count > 0, "there must be at least one sequence")
    for each, size in ((cum_seq_q, count + 1), (cum_seq_k, count + 1), (seqused_k, count)):
        if each is not None:
            require(each.dtype == torch.int32, "offsets and lengths must be int32")
            require(each.shape == (size,), "offsets and lengths must cover the same sequences")
            require(each.is_contiguous(), "offsets and lengths must be contiguous")
    if table is not None:
        require(seqused_k is not None, "a block table needs seqused_k")
        require(table.dtype == torch.int32 and table.stride(-1) == 1, "the block table must be int32, with contiguous rows")  # fmt: skip
        require(table.ndim == 2 and len(table) == count, "the block table needs a row for each sequence")  # fmt: skip
        require(key.shape[1] % PAGE_MULTIPLE == 0, "the page size must be a multiple of 256")

    # The kernel does not check the rest. It would skip tokens, or read other memory.
    rows = [slice(*each) for each in pairwise(cum_seq_q.tolist())]
    starts = cum_seq_k[:-1].tolist() if table is None else [0] * count
    lengths = (cum_seq_k.diff() if seqused_k is None else seqused_k).tolist()
    room = len(key) if table is None else table.shape[1] * key.shape[1]
    require(all(0 <= own.start <= own.stop <= len(query) for own in rows), "cum_seq_q is out of bounds")  # fmt: skip
    require(all(0 <= at <= at + n <= room for at, n in zip(starts, lengths, strict=True)), "the keys are out of bounds")  # fmt: skip
    require(max(own.stop - own.start for own in rows) <= max_q, "max_q is too small")
    require(max(lengths) <= max_k, "max_k is too small")
    return list(zip(rows, starts, lengths, strict=True))


def _window(is_causal, left, right):
    left, right = (math.inf if each is None or each < 0 else each for each in (left, right))
    return left, 0 if is_causal else right


def _by_head(heads, *tensors):
    return [t.float().repeat_interleave(heads // t.shape[1], 1).transpose(0, 1) for t in tensors]


def _scores(queries, keys, scale, window):
    """The mask is aligned at the lower right: the last query is at the last key's position."""
    (_, rows, head_size), columns = queries.shape, keys.shape[1]
    ahead = torch.arange(columns) - torch.arange(columns - rows, columns)[:, None]
    scores = queries @ keys.mT * (head_size**-0.5 if scale is None else scale)
    return scores.masked_fill((ahead < -window[0]) | (ahead > window[1]), -math.inf)


def attention_kernel(query, key, value, mask, is_causal):
    """The kernel that `scaled_dot_product_attention` takes on CUDA, with cuDNN's turned off."""
    head_size = query.shape[-1]
    if any(t.ndim != 4 or t.stride(-1) != 1 or t.shape[-1] != head_size for t in (query, key, value)):  # fmt: skip
        return "math"
    needs_mask = mask is not None or (is_causal and query.shape[2] != key.shape[2])
    if query.dtype in HALF_DTYPES and not needs_mask and head_size <= MAX_HEAD_SIZE:
        return "flash"
    is_aligned = head_size * query.itemsize % 16 == 0
    return "efficient" if is_aligned and query.shape[1] == key.shape[1] else "math"


def fused_attention(query, key, value, mask, is_causal, scale):
    """Like CUDA's fused kernels, the CPU's keeps no scores for the backward pass."""
    if mask is not None:
        if mask.dtype == torch.bool:
            mask = torch.zeros_like(mask, dtype=query.dtype).masked_fill_(~mask, -math.inf)
        require(mask.dtype == query.dtype, "the mask must be boolean, or have the queries' dtype")
        mask = mask[(None,) * (4 - mask.ndim)]
    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    return kernel(query, key, value, 0.0, is_causal, attn_mask=mask, scale=scale)[0]


def product_in(operator):
    """A matrix product with `out_dtype`, which keeps the float32 sums of half-precision inputs."""

    def multiply(*arguments, **scalars):
        *tensors, dtype = arguments
        require(tensors[-1].dtype == tensors[-2].dtype, "the factors must have the same dtype")
        require(dtype in (tensors[-1].dtype, torch.float32), "out_dtype must be float32, or the factors'")  # fmt: skip
        return operator(*(each.float() for each in tensors), **scalars).to(dtype)

    return multiply


def histogram(values, *args, **kwargs):
    """On CUDA, `histc` also counts integers."""
    return torch.histc(values.double(), *args, **kwargs).to(values.dtype)


def _rms_norm(hidden, weight, epsilon):
    scales = (hidden.float().square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return (hidden * scales * weight).to(hidden.dtype).contiguous(), scales


def _rms_norm_backward(gradient, hidden, weight, scales):
    unit, weighted = hidden * scales, gradient.float() * weight
    grad_hidden = (weighted - unit * (weighted * unit).mean(-1, keepdim=True)) * scales
    grad_weight = (gradient * unit).reshape(-1, len(weight)).sum(0)
    return grad_hidden.to(hidden.dtype), grad_weight.to(weight.dtype)


# As operators, each is one kernel, and its intermediate results take no memory on the device.
_library = torch.library.Library("simulated", "DEF")
_library.define("rms_norm(Tensor hidden, Tensor weight, float epsilon) -> (Tensor, Tensor)")
_library.define("rms_norm_backward(Tensor gradient, Tensor hidden, Tensor weight, Tensor scales) -> (Tensor, Tensor)")  # fmt: skip
_library.impl("rms_norm", _rms_norm, "CompositeExplicitAutograd")
_library.impl("rms_norm_backward", _rms_norm_backward, "CompositeExplicitAutograd")
_composite_rms_norm = functional.rms_norm


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden, weight, epsilon):
        result, scales = torch.ops.simulated.rms_norm(hidden, weight, epsilon)
        ctx.save_for_backward(hidden, weight, scales)
        return result

    @staticmethod
    def backward(ctx, gradient):
        return *torch.ops.simulated.rms_norm_backward(gradient, *ctx.saved_tensors), None


def rms_norm(hidden, shape, weight=None, eps=None):
    """CUDA's fused kernel saves only its input and a scale for each row."""
    is_fused = weight is not None and weight.dtype == hidden.dtype and len(shape) == 1
    if hidden.is_cpu or not is_fused or eps is None:
        return _composite_rms_norm(hidden, shape, weight, eps)
    return _RmsNorm.apply(hidden, weight, eps)


aten = torch.ops.aten
KERNELS = {
    "aten._flash_attention_forward.default": flash_forward,
    "aten._flash_attention_forward_no_dropout_inplace.default": flash_forward_into,
    "aten._flash_attention_backward.default": flash_backward,
    "aten._efficient_attention_forward.default": efficient_forward,
    "aten.histc.default": histogram,
    "aten.mm.dtype": product_in(aten.mm),
    "aten.bmm.dtype": product_in(aten.bmm),
    "aten.addmm.dtype": product_in(aten.addmm),
}
"""By name, because not every version of torch has all of these operators."""
