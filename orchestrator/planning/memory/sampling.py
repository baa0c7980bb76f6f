"""The memory of an inference engine."""

import math

from orchestrator.inference.builtin import gpu_memory
from orchestrator.inference.builtin.gpu_memory import CPU_PREFILL_TOKENS, SPARE_TOKENS
from orchestrator.planning.memory.passes import layer_activations
from orchestrator.planning.memory.vision import encoding
from orchestrator.planning.memory.workload import Bytes, Workload

SAMPLER_LOGIT_COPIES = 4


def replica_memory(work: Workload) -> Bytes:
    """One device of a sampler that has its own copy of the weights."""
    parts = decoding_memory(work) + Bytes(weights=work.model_bytes)
    return Bytes({part: size // work.tensor_parallel for part, size in parts.items()})


def decoding_memory(work: Workload) -> Bytes:
    """What a sampler needs besides its weights, for the most expensive of its batches."""
    tower = Bytes(tower=encoding(work) if work.sampling else 0)
    if work.device.is_gpu and not work.has_paged_cache:
        return _builtin_on_gpu(work) + tower if work.sampling else Bytes()
    shape, prompt, memory = work.shape, work.prompt_tokens, work.sampling_memory
    replicas = max(1, work.inference_gpus // work.tensor_parallel, work.cpu_replicas)
    batches = [Bytes()]
    for episodes, group_size, length in work.sampling:
        rows = work.seats * math.ceil(min(episodes, work.concurrency) / replicas)
        groups = math.ceil(rows / group_size)
        prefilled, states = groups * prompt, 1
        if work.has_paged_cache:  # it queues what does not fit, so one episode is enough
            cached, prefilled = length + SPARE_TOKENS, prompt
        elif work.is_fused:  # a buffer exists twice while it is being filled or grown
            cached = 2 * (prefilled + rows * (length - prompt + SPARE_TOKENS))
            prefilled = min(prefilled, CPU_PREFILL_TOKENS)
        else:  # the batch is copied together from the prompts' caches, or from the episodes'
            states = rows + (rows if work.is_multi_turn else groups)
            cached = rows * (length + SPARE_TOKENS)
            cached += cached if work.is_multi_turn else prefilled
            prefilled = min(prefilled, max(prompt, CPU_PREFILL_TOKENS))
        batches.append(
            Bytes(
                kv_cache=cached * memory.cache_per_token + states * memory.state_per_row,
                activations=prefilled * layer_activations(work),
                logits=rows * shape.vocabulary * 4 * SAMPLER_LOGIT_COPIES,
            )
        )
    return max(batches, key=Bytes.total) + Bytes(packed_weights=_packed_copy(work)) + tower


def _packed_copy(work: Workload) -> int:
    if work.device.is_gpu or work.dtype != "float32" or not work.sampling:
        return 0
    head = 4 * work.shape.embedding_parameters
    if work.is_quantized:  # quantized layers are not packed
        return head
    return work.model_bytes if work.is_fused else head + 4 * work.shape.linear_parameters


def _builtin_on_gpu(work: Workload) -> Bytes:
    """The least that works. The engine queues what does not fit, so one episode is enough, and it
    uses more memory if there is any."""
    memory = work.sampling_memory
    length = max(batch.tokens for batch in work.sampling)
    if work.is_fused:
        rows = min(work.concurrency, gpu_memory.MAX_ROWS)
        cache = gpu_memory.page_count(length) * gpu_memory.PAGE_TOKENS * memory.cache_per_token
        workspace = memory.paged_workspace(rows)
    else:
        rows, cache = 1, (length + SPARE_TOKENS) * memory.cache_per_token
        cache += memory.state_per_row
        prefill = (
            length if work.is_multi_turn else work.prompt_tokens
        ) * memory.activations_per_token
        workspace = memory.padded_batch(rows, length, cache) - cache + prefill
    logits = memory.logits(rows)
    margin = math.ceil((cache + workspace) * (1 / gpu_memory.USABLE_SHARE - 1))
    return Bytes(kv_cache=cache, activations=workspace - logits, logits=logits, runtime=margin)
