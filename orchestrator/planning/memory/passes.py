"""The memory of a trainer's forward and backward passes."""

from orchestrator.planning.memory.workload import Bytes, Workload

LOGIT_CHUNK_BYTES = {"cpu": 16 * 2**20, "gpu": 512 * 2**20}


def backward_pass(work: Workload) -> Bytes:
    """What one rank needs on top of its state. Models are updated one at a time."""
    shape, shards, tokens = work.shape, max(1, work.training_gpus), work.forward_tokens
    per_layer = layer_activations(work)
    per_token = shape.layers * per_layer
    if work.gradient_checkpointing:
        per_token = shape.layers * shape.hidden * work.dtype_bytes + per_layer
    predicted = max(work.reply_tokens, tokens - work.prompt_tokens)
    logits = 2 * predicted * shape.vocabulary * work.dtype_bytes  # with their gradient
    gradients = 4 * work.trained_parameters // shards
    if shards > 1 and not work.lora_rank:  # FSDP's buffers for the largest unit
        gradients += 8 * max(shape.layer_parameters, shape.embedding_parameters)
    if work.is_fused:
        logits = LOGIT_CHUNK_BYTES[work.device_type]
        per_token += (work.prompt_tokens + work.reply_tokens) * work.dtype_bytes  # attention masks
        gradients += 0 if work.lora_rank else shape.embedding_parameters * work.dtype_bytes
    return Bytes(gradients=gradients, activations=tokens * per_token, logits=logits)


def frozen_rank(work: Workload) -> Bytes:
    return Bytes(
        weights=max(1, work.frozen_models) * work.model_bytes // max(1, work.reference_gpus),
        activations=work.forward_tokens * layer_activations(work),
        logits=work.forward_tokens * work.shape.vocabulary * work.dtype_bytes,
    )


def layer_activations(work: Workload) -> int:
    """The bytes that one layer keeps of one token for the backward pass."""
    shape = work.shape
    mlp = shape.mlp_width * shape.active_experts
    numbers = 6 * shape.hidden + 5 * shape.query_width + 4 * mlp
    if work.is_fused:
        numbers = 2 * shape.hidden + 3 * shape.query_width + 3 * shape.kv_width + 2 * mlp
    elif work.lora_rank and not work.device.is_gpu:
        # The freed output of each adapter fragments the heap.
        numbers += 2 * shape.hidden + shape.query_width + 2 * shape.kv_width + 2 * mlp
    # A bfloat16 layer's input is copied to float32 for each adapter on it.
    copies = 5 * shape.hidden + shape.query_width + mlp
    is_copied = bool(work.lora_rank) and work.dtype == "bfloat16"
    return numbers * work.dtype_bytes + 4 * copies * is_copied
