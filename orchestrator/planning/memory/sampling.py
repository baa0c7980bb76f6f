"""The memory of an inference engine."""

import math

from orchestrator.inference.builtin import gpu_memory
from orchestrator.planning.memory.passes import layer_activations
from orchestrator.planning.memory.workload import Bytes, Workload

SPARE_CACHE_TOKENS = 32
CPU_PREFILL_TOKENS = 1024
SAMPLER_LOGIT_COPIES = 4


def replica_memory(work: Workload) -> Bytes:
    """One device of a sampler that has its own copy of the weights."""
    parts = decoding_memory(work) + Bytes(weights=work.model_bytes)
    return Bytes({part: size // work.tensor_parallel for part, size in parts.items()})


def decoding_memory(work: Workload) -> Bytes:
    """What a sampler needs besides its weights, for the most expensive of its batches."""
    if work.device.is_gpu and not work.has_paged_cache:
        return _builtin_on_gpu(work) if work.sampling else Bytes()
    shape, prompt = work.shape, work.prompt_tokens
    replicas = max(1, work.inference_gpus // work.tensor_parallel, work.cpu_replicas)
    batches = [Bytes()]
    for episodes, group_size, length in work.sampling:
        rows = math.ceil(min(episodes, work.concurrency) / replicas)
        cached = rows * (length + SPARE_CACHE_TOKENS)
        prefilled = math.ceil(rows / group_size) * prompt
        if work.has_paged_cache:  # it queues what does not fit, so one episode is enough
            cached, prefilled = length + SPARE_CACHE_TOKENS, prompt
        elif work.is_fused:  # a buffer exists twice while it is being filled or grown
            cached = 2 * (prefilled + rows * (length - prompt + SPARE_CACHE_TOKENS))
            prefilled = min(prefilled, CPU_PREFILL_TOKENS)
        elif work.is_multi_turn:  # each turn copies the episodes' caches into a new batch
            cached *= 2
        batches.append(
            Bytes(
                kv_cache=cached * work.sampling_memory.cache_per_token,
                activations=prefilled * layer_activations(work),
                logits=rows * shape.vocabulary * 4 * SAMPLER_LOGIT_COPIES,
            )
        )
    is_packed = work.is_fused and not work.device.is_gpu and work.dtype == "float32"
    # Quantized layers are not packed, which leaves only the output head.
    copied = 4 * shape.embedding_parameters if work.is_quantized else work.model_bytes
    packed = Bytes(packed_weights=copied if is_packed and work.sampling else 0)
    return max(batches, key=Bytes.total) + packed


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
        rows, cache = 1, (length + SPARE_CACHE_TOKENS) * memory.cache_per_token
        prefill = (
            length if work.is_multi_turn else work.prompt_tokens
        ) * memory.activations_per_token
        workspace = memory.padded_batch(rows, length, cache) - cache + prefill
    logits = memory.logits(rows)
    margin = math.ceil((cache + workspace) * (1 / gpu_memory.USABLE_SHARE - 1))
    return Bytes(kv_cache=cache, activations=workspace - logits, logits=logits, runtime=margin)
